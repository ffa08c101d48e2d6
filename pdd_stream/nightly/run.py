"""One night of a job, step by step. Whatever goes wrong, the last good model stays published.

`run_night` has the steps, which are the same for every job. The job's policy decides the rest:

- "condense" adds the new rows to its model (`gate`). A file with too many rejected rows is *held*:
  nothing is published that night, and later runs learn without it.
- "fit" lists incidents, and fits its window again without the brief, severe ones (`refit`).
- "coreset" scores nothing, and merges the new rows into a running summary (`summary`).

A run may be killed at any moment, so every file is replaced whole. A usual night commits the state
twice, once the alarms are written and once the new model is saved. If it is killed

- before the first commit, the next run withdraws its lists and history, and scores its files again;
- between the two, its alarms stand, and the next run only trains again;
- after the second, the next run copies the model that the state names to `model.h5`.

`OutputFolder.recover` tells the first case by a run number above `State.runs`. A run takes its
number in `Night.begin`, and the next commit stores it. So `--rollback` and `--accept-creep`, which
are committed before anything is scored, come before `begin`.
"""

import os
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from typing import NamedTuple

import numpy as np
from filelock import Timeout
from msgspec.structs import replace

from pdd_stream.model.fitted import Fitted
from pdd_stream.model.storage import read_model
from pdd_stream.nightly import health, wear
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.gate import GatePolicy
from pdd_stream.nightly.inputs import FileTracker, find_inputs
from pdd_stream.nightly.outputs import count_files, replace_with_copy, run_number
from pdd_stream.nightly.policy import Backtest, ModelPolicy, Night, Outcome, Policy
from pdd_stream.nightly.record import Log, RunRecord, send_news, shorten
from pdd_stream.nightly.refit import RefitPolicy
from pdd_stream.nightly.state import load_state
from pdd_stream.nightly.summary import SummaryPolicy
from pdd_stream.runtime.errors import (
    DataWarning,
    InputError,
    explain_failure,
    listing,
    optional_module,
)
from pdd_stream.runtime.paths import as_path
from pdd_stream.tables import TableReader

# The policy for each value of the key `model`.
POLICIES: dict[str, type[Policy]] = {
    "condense": GatePolicy,
    "fit": RefitPolicy,
    "coreset": SummaryPolicy,
}


class Flags(NamedTuple):
    """The operator's flags, such as --accept, as far as they concern one job."""

    accept: Sequence[str] = ()
    rollback: str | None = None
    resume: bool = False
    accept_creep: Sequence[str] = ()


def run_jobs(
    jobs: Sequence[Job],
    log: Log,
    accept: Sequence[str] = (),
    *,
    rollback: str | None = None,
    resume: bool = False,
    accept_creep: Sequence[str] = (),
) -> list[RunRecord]:
    """Run every job, whether or not the others fail, and return their records.

    Parameters
    ----------
    jobs : sequence of Job
        As from `read_config`.
    log : callable
        Takes each line of the log, and whether it reports a failure.
    accept : sequence of str
        Inputs in which every row is declared normal.
    rollback : str, optional
        The name or the number of a run whose model is published again, and pinned.
    resume : bool
        Let a job whose model is pinned learn again.
    accept_creep : sequence of str
        Groups whose present state becomes their reference. "all" stands for every group.

    Raises
    ------
    InputError
        Before any job runs, if a file, a run or a group belongs to none of them.
    """
    if rollback is not None and resume:
        raise InputError("--rollback pins a model and --resume ends that; give only one of them.")
    files, groups = _match_inputs(jobs, accept), _match_groups(jobs, accept_creep)
    runs = _match_run(jobs, rollback)
    return [
        run_job(job, log, Flags(files[job.name], runs.get(job.name), resume, groups[job.name]))
        for job in jobs
    ]


def run_job(job: Job, log: Log, flags: Flags, backtest: Backtest | None = None) -> RunRecord:
    """Run one job under its lock, and give any news to its `notify` command."""
    record, holds_lock = RunRecord(job, log), False
    with ExitStack() as stack:
        try:
            stack.enter_context(job.folder.locked())
            holds_lock = True
            _run_and_record(job, record, flags, backtest)
        except Timeout:
            record.finish("busy", f"Another run is at work in {job.output}; let it finish.")
        except (OSError, InputError) as error:
            if record.status != "error":  # a full disk also refuses the record that tells of it
                record.finish("error", explain_failure(error))
        if job.notify:
            send_news(job, record, holds_lock)
    return record


def _run_and_record(job: Job, record: RunRecord, flags: Flags, backtest: Backtest | None) -> None:
    """Run a night, and keep its record unless there was nothing to do."""
    with warnings.catch_warnings():
        # Every warning, the library's as well as ours, goes into the record.
        warnings.simplefilter("always", DataWarning)
        # The job gives its own, fuller warning of a bad cell.
        warnings.filterwarnings("ignore", "There is .*; such rows are", DataWarning)
        warnings.showwarning = lambda message, *_: record.warn(str(message))  # type: ignore[assignment]
        committed_runs = 0
        try:
            _require_extras(job)
            state = load_state(job.folder.state)
            committed_runs = state.runs
            job.folder.recover(committed_runs)
            night = Night(job, job.folder, state, record, FileTracker(job, state), backtest)
            record.finish(*run_night(night, flags))
        except Exception as error:
            record.finish("error", explain_failure(error))
        except KeyboardInterrupt:
            record.finish("interrupted", "A signal stopped the run; the next one goes on.")
            raise
        finally:
            if record.run is None and record.status != "unchanged":
                record.name_run(committed_runs)
            if record.run is not None:
                record.save()


def run_night(night: Night, flags: Flags) -> Outcome:
    """Take in the new files, score them, and publish the next model if there should be one."""
    files, record, state = night.files, night.record, night.state
    policy = POLICIES[night.job.model](night)

    # 1. Go on from the last commit, and carry out --rollback and --accept-creep.
    if flags.rollback is not None:
        _roll_back(night, flags.rollback)
    current = policy.restore()
    if flags.accept_creep:
        wear.accept_creep(night, flags.accept_creep)
        night.commit()
    if current is not None and state.published is not None:
        record.creep = wear.list_creep(state)
        record.pinned = state.published.run if state.pinned else None
    if not files.present and policy.needs_inputs:
        if policy.stops_at_bad_input or current is None:
            raise files.no_inputs_error()
        record.health = [str(files.no_inputs_error())]
        return "unhealthy", record.health[0]

    # 2. Read the files that are new, and look for machines and folders that have gone missing.
    committed = deepcopy(state)
    current = files.scan(current)
    if files.new or flags.accept or flags.rollback or flags.accept_creep:
        night.begin()
    if flags.resume:
        record.pinned = None  # tonight's rows are scored by the pinned model, but will be learned
    record.health = health.check_deliveries(files) + policy.check_health()
    record.health += health.check_folders(files)

    # 3. Score them with the current model, and commit, so that the alarms stand if training fails.
    scored = None
    if current is not None and files.good(files.new):
        assert isinstance(policy, ModelPolicy)
        scored = _score_new_files(night, policy, current)
    for path in flags.accept:
        files.accept(path)
    if files.new:
        record.new_files = [health.describe_file(files, name) for name in files.new]
        record.save()
    if flags.resume:
        state.pinned = False
    if state != committed:
        night.commit()
        files.delete_old_hashes()
        wear.delete_old_references(night)
    # A bad file cannot be read in full. A held one has too many rejected rows to be learned.
    bad, held = health.check_files(files, record, is_strict=policy.stops_at_bad_input)
    if scored is not None and (held or state.pinned or record.incident_list):
        assert current is not None
        # Only the model that found the incidents can show them: the next has learned those rows.
        night.write_report(current, files.open(held) if held else scored)

    # 4. Learn from the window: the newest good files. `ModelPolicy.learn` trains a model on them,
    # verifies it by brute force, saves it, commits the state again, and then replaces `model.h5`.
    if record.pinned:
        status = "published" if flags.rollback else "scored" if files.new else "unchanged"
        message = "Nothing is learned until you run with --resume."
    elif not policy.may_learn(has_unfit_files=bool(bad or held)):
        status, message = "scored", "Nothing was published."
    else:
        status, message = policy.learn(current)

    # 5. The gravest thing that happened gives the status.
    problems = policy.check_feedback(is_idle=status == "unchanged")
    if bad or problems:
        status = "bad_file"
    elif status != "failed_verification" and (held or record.health):
        status = "drift" if held else "unhealthy"
    causes = [health.explain_file(files, name) for name in bad + held]
    return status, " ".join([*causes, *problems, *shorten(record.health), message])


def _score_new_files(night: Night, policy: ModelPolicy, current: Fitted) -> TableReader:
    """Score the rows that no earlier file had, and return their table."""
    files, record = night.files, night.record
    names = files.good(files.new)
    entries = files.entries(names)
    is_fresh = ~np.concatenate([files.repeats.repeated(entry) for entry in entries])
    table = files.open(names, is_fresh, label=night.backtest.label if night.backtest else None)
    groups = {group for entry in entries for group in entry.groups}
    tally = wear.GroupTally(current, groups, len(is_fresh))

    incident_counts = policy.score(current, names, table, tally.add)
    files.repeats.share_exclusions(entries)
    if not is_fresh.all():
        record.say(f"{np.count_nonzero(~is_fresh):,} rows were delivered before, and count once.")
    record.say(f"{record.alarms:,} alarms in {count_files(names)}: {record.alarm_list}")
    wear.follow_machines(night, current, names, tally, incident_counts)
    return table


def _require_extras(job: Job) -> None:
    optional_module("pyarrow", "csv", "The alarm list")
    if job.report and job.model != "coreset":
        for package in ("jinja2", "matplotlib"):
            optional_module(package, "report", "The report, unless a job sets report = false,")


# The operator's flags. Each `_match` function goes by job name, and refuses what no job has.


def _roll_back(night: Night, run: str) -> None:
    state, path = night.state, night.folder.run_file("models", run)
    if state.published is None:
        raise InputError("The job has published no model yet, so there is none to roll back.")
    read_model(path)  # a damaged model must not become the current one
    # Without settings, it counts as made with other options, so the next is made afresh.
    state.published = replace(state.published, run=run, settings={}, updates=None)
    state.pinned = True
    night.commit()
    replace_with_copy(night.folder.model, path)


def _match_inputs(jobs: Sequence[Job], paths: Sequence[str]) -> dict[str, list[str]]:
    inputs = {job.name: find_inputs(job) if paths else [] for job in jobs}
    known = {os.path.realpath(path) for own in inputs.values() for path in own}
    wanted = {os.path.realpath(as_path(path)): path for path in paths}
    for real_path, path in wanted.items():
        if real_path not in known:
            raise InputError(f"{path} is not an input of any job; accept only files that are.")
    return {
        job: [path for path in own if os.path.realpath(path) in wanted]
        for job, own in inputs.items()
    }


def _match_groups(jobs: Sequence[Job], groups: Sequence[str]) -> dict[str, list[str]]:
    references: dict[str, list[str]] = {job.name: [] for job in jobs}
    for job in jobs if groups else ():
        with suppress(InputError):  # the job's run will say that its state is damaged
            references[job.name] = list(load_state(job.folder.state).references)
    known = {group for own in references.values() for group in own}
    if "all" in groups and "all" not in known:
        groups = [*known, *(group for group in groups if group != "all")]
    for group in set(groups) - known:
        choices = f"one of {listing(sorted(known - {''}))}, or " if any(known) else ""
        raise InputError(f"No job has a reference for the group {group!r}; give {choices}all.")
    return {job: [group for group in own if group in groups] for job, own in references.items()}


def _match_run(jobs: Sequence[Job], wanted: str | None) -> dict[str, str]:
    if wanted is None:
        return {}
    kept = [(job.name, path.stem) for job in jobs for path in job.folder.list_runs("models")]
    number = int(wanted) if wanted.isdecimal() else None
    runs = {job: run for job, run in kept if run == wanted or run_number(run) == number}
    if not runs:
        choices = ", ".join(sorted({run for _, run in kept})) or "none"
        raise InputError(f"No job has kept a model of run {wanted!r}; those kept are {choices}.")
    if len(runs) > 1:
        raise InputError(f"Several jobs have a model of run {wanted!r}; choose one with --job.")
    return runs
