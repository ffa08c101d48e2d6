"""One night of a job, step by step. Whatever goes wrong, the last good model stays published.

A run may be killed at any moment, so every file is replaced whole, and the state is committed
twice: once the alarms are written, and once the new model is saved. The next run goes on from the
last commit, and restores `model.h5` from the model that the state names.
"""

import os
import warnings
from collections.abc import Sequence
from copy import deepcopy

import numpy as np
from filelock import Timeout

from pdd_stream.audit.report import write_report
from pdd_stream.audit.verify import verify
from pdd_stream.model import Model
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.gate import GatePolicy
from pdd_stream.nightly.health import check_deliveries
from pdd_stream.nightly.inputs import FileTracker, find_inputs, modification_time
from pdd_stream.nightly.outputs import Log, OutputFolder, RunRecord, count_files, replace_with_copy
from pdd_stream.nightly.policy import BacktestObserver, Candidate, Night, Policy
from pdd_stream.nightly.refit import RefitPolicy
from pdd_stream.nightly.state import GOOD, HELD, UNREADABLE, Published, as_stored, load_state
from pdd_stream.runtime.errors import (
    DataWarning,
    InputError,
    MissingFileError,
    explain_failure,
    listing,
    optional_module,
    warn,
)
from pdd_stream.runtime.files import changed_error
from pdd_stream.tables import TableReader

# The policy for each value of the key `model`.
POLICIES: dict[str, type[Policy]] = {"condense": GatePolicy, "fit": RefitPolicy}
MAX_THRESHOLD_GROWTH = 3
MAX_HEALTH_IN_MESSAGE = 10

# A status of the record, and the message that goes with it.
Outcome = tuple[str, str]


def run_jobs(jobs: Sequence[Job], log: Log, accept: Sequence[str] = ()) -> list[RunRecord]:
    """Run every job, whether or not the others fail. `accept` are inputs declared normal."""
    wanted = {os.path.realpath(path): path for path in accept}
    accepted = [
        [path for path in find_inputs(job) if os.path.realpath(path) in wanted] if wanted else []
        for job in jobs
    ]
    claimed = {os.path.realpath(path) for paths in accepted for path in paths}
    for real_path, path in wanted.items():
        if real_path not in claimed:
            raise InputError(f"{path} is not an input of any job; accept only files that are.")
    return [run_job(job, log, paths) for job, paths in zip(jobs, accepted, strict=True)]


def run_job(
    job: Job, log: Log, accept: Sequence[str] = (), backtest: BacktestObserver | None = None
) -> RunRecord:
    """Run one job under its lock, and keep a record unless there was nothing to do."""
    record, folder, runs = RunRecord(job=job.name, log=log), OutputFolder(job.output), 0
    try:
        with folder.locked(), warnings.catch_warnings():
            # Every warning, the library's as well as ours, goes into the record.
            warnings.simplefilter("always", DataWarning)
            # Of a bad cell the job says more itself, and only once.
            warnings.filterwarnings("ignore", "There is .*; such rows are", DataWarning)
            warnings.showwarning = lambda message, *_: record.warn(str(message))  # type: ignore[assignment]
            try:
                _require_extras(job)
                state = load_state(folder.state)
                runs = state.runs
                night = Night(job, folder, state, record, FileTracker(job, state), backtest)
                record.finish(*run_night(night, accept))
            except Exception as error:
                record.finish("error", explain_failure(error))
            except KeyboardInterrupt:
                record.finish("interrupted", "A signal stopped the run; the next one goes on.")
                raise
            finally:
                if record.status != "unchanged":
                    if record.run is None:
                        folder.name_run(record, runs)
                    folder.write_record(record.summary())
    except Timeout:
        record.finish("busy", f"Another run is at work in {job.output}; let it finish.")
    except (OSError, InputError) as error:
        if record.status != "error":  # a full disk also refuses the record that tells of it
            record.finish("error", explain_failure(error))
    return record


def run_night(night: Night, accept: Sequence[str]) -> Outcome:
    """Take in the new files, score them, and publish the next model if there should be one."""
    files, record, state = night.files, night.record, night.state
    policy = POLICIES[night.job.model](night)

    # 1. Go on from the last commit.
    night.folder.recover()
    current = night.folder.restore_model(state.published.run) if state.published else None
    if not files.present:
        return _report_no_inputs(night, policy, current)

    # 2. Read the files that are new, and look for machines and folders that have gone missing.
    committed = deepcopy(state)
    current = files.scan(current)
    record.health = check_deliveries(files) + policy.check_health() + _list_absent_folders(night)

    # 3. Score them with the current model. The alarms are committed whatever training may bring.
    scored = None
    if files.new or accept:
        scored = _score_new_files(night, policy, current)
        for path in accept:
            files.accept(path)
        record.new_files = [_describe_file(night, name) for name in files.new]
        night.folder.write_record(record.summary())
    if state != committed:
        night.commit()
        files.delete_old_hashes()
    bad, held = _list_problem_files(night, policy)
    if held and current is not None:
        _write_report(night, policy, current, files.open(held))

    # 4. Learn from the window, verify the new model, and publish it.
    must_stop = policy.stops_at_bad_input or not files.with_status(files.present, GOOD)
    if (must_stop and (bad or held)) or (policy.stops_at_bad_input and state.away):
        status, message = "scored", "Nothing was published."
    else:
        status, message = _learn(night, policy, current, scored)

    # 5. The gravest thing that happened gives the status.
    problems = policy.check_feedback()
    if status == "unchanged" and not _was_feedback_edited(night):
        # Like a bad file, a bad line of feedback fails only the run in which it turns up.
        for problem in problems:
            warn(problem)
        problems = []
    if bad or problems:
        status = "bad_file"
    elif status != "failed_verification" and (held or record.health):
        status = "drift" if held else "unhealthy"
    causes = [_explain_file(night, name) for name in bad + held]
    return status, " ".join([*causes, *problems, *_shorten(record.health), message])


def _score_new_files(night: Night, policy: Policy, current: Model | None) -> TableReader | None:
    """Score the rows that no earlier file had, and return their table if there is one."""
    files, record = night.files, night.record
    night.begin()
    names = files.with_status(files.new, GOOD)
    if current is None or not names:
        return None
    entries, copies = files.entries(names), files.copies
    is_fresh = ~np.concatenate([copies.repeated(entry) for entry in entries])
    table = files.open(names, is_fresh, label=night.backtest.label if night.backtest else None)
    policy.score(current, names, table)
    copies.share_exclusions(entries)
    if not is_fresh.all():
        record.say(f"{np.count_nonzero(~is_fresh):,} rows were delivered before, and count once.")
    record.say(f"{record.alarms:,} alarms in {count_files(names)}: {record.alarm_list}")
    return table


def _learn(
    night: Night, policy: Policy, current: Model | None, scored: TableReader | None
) -> Outcome:
    files, record = night.files, night.record
    names = files.with_status(files.window(), GOOD)
    if not names and not files.unsettled:
        raise InputError("No input file has rows to learn from; see the warnings for each.")
    # A file that is being rewritten is neither what was learned nor yet fit to learn.
    is_ready = bool(names) and set(names).isdisjoint(files.unsettled)
    try:
        candidate = policy.train(names, current) if is_ready else None
    except InputError:
        _forbid_next_update(night)
        raise
    if candidate is None:
        if not files.new:
            return "unchanged", "There is nothing new."
        if is_ready and all(entry.alarms == entry.usable for entry in files.entries(names)):
            return "drift", (
                "Every row in the window is an alarm, so there is nothing to learn from; if they "
                "are normal, run with --accept and their files' paths."
            )
        return "scored", "The new files change nothing that the model is made from."

    problems = _verify(night, candidate)
    if problems:
        _forbid_next_update(night)
        return "failed_verification", " ".join(["The new model was not published.", *problems])
    model = candidate.to_publish
    _warn_of_forgotten_files(night, candidate.names)
    if current is not None:
        _warn_of_higher_thresholds(current, model)
    if record.incidents is not None and current is not None and scored is not None:
        # Only the model that found the incidents can show them: the next has learned those rows.
        _write_report(night, policy, current, scored)
    else:
        shown = files.with_status(files.new, GOOD) or candidate.names[candidate.n_old_files :]
        _write_report(night, policy, model, files.open(shown))
    _publish(night, policy, candidate)
    return "published", (
        f"{night.folder.model} has {len(model):,} prototypes of {model.n_training:,} rows "
        f"from {count_files(names)}."
    )


def _verify(night: Night, candidate: Candidate) -> list[str]:
    """Check a candidate against its rows by brute force, and return what is wrong with it."""
    record, model = night.record, candidate.model
    record.training_files = [night.folder.path_of(name) for name in candidate.names]
    record.model = model.summary()
    verification = verify(model, candidate.table, progress=record.progress, **night.job.resources)
    record.verification = verification.summary()
    for name in candidate.names:
        if not night.files.is_unchanged(night.state.files[name]):
            raise changed_error(night.folder.path_of(name))
    return verification.problems + ([] if len(model) else ["It has no prototypes; raise theta."])


def _publish(night: Night, policy: Policy, candidate: Candidate) -> None:
    run, folder, state = night.begin(), night.folder, night.state
    path = folder.run_file("models", run)
    candidate.to_publish.save(path)
    state.published = Published(
        run=run,
        files=[(name, state.files[name].fingerprint()) for name in candidate.names],
        reading=as_stored(night.job.reading),
        settings=policy.settings(),
        updates=candidate.updates,
    )
    night.commit()
    replace_with_copy(folder.model, path)
    folder.keep_last("models", night.job.keep)


def _forbid_next_update(night: Night) -> None:
    """Have the next model made afresh, since an update that failed would fail every night."""
    if night.state.published is not None and night.record.training == "update":
        night.state.published.updates = None
        night.commit()


def _write_report(night: Night, policy: Policy, model: Model, table: TableReader) -> None:
    """Show how a model scores some rows, alarms and all. A failure here stops nothing."""
    if not night.job.report:
        return
    path, record = night.folder.run_file("reports", night.begin()), night.record
    try:
        options = night.job.resources | policy.report_options()
        write_report(model, path, table, progress=record.progress, **options)
        replace_with_copy(night.folder.report, path)
    except (InputError, OSError) as error:
        warn(f"There is no report. {explain_failure(error)}")
    else:
        record.report = str(path)
        night.folder.keep_last("reports", night.job.keep)


def _require_extras(job: Job) -> None:
    optional_module("pyarrow", "csv", "The alarm list")
    if job.report:
        for package in ("jinja2", "matplotlib"):
            optional_module(package, "report", "The report, unless a job sets report = false,")


def _report_no_inputs(night: Night, policy: Policy, current: Model | None) -> Outcome:
    message = (
        f"No file matches {', '.join(night.job.patterns)} from {night.job.base}; check the "
        "pattern, and that the disk is mounted."
    )
    if policy.stops_at_bad_input or current is None:
        raise MissingFileError(message)
    night.record.health = [message]
    return "unhealthy", message


def _list_absent_folders(night: Night) -> list[str]:
    return [
        f"The folder {night.folder.path_of(name)} has vanished; restore it, or change input."
        for name in night.state.away
    ]


def _list_problem_files(night: Night, policy: Policy) -> tuple[list[str], list[str]]:
    """Return the new files that are bad and those that are held, and mention all lesser trouble.

    A file fails only the run in which it turns up. Later runs warn, and go on without it.
    """
    files, record = night.files, night.record
    for name in files.unsettled:
        record.say(f"{night.folder.path_of(name)} is too fresh, and waits for a later run.")
    for status in (HELD, UNREADABLE):
        for name in files.with_status(files.window(), status):
            record.left_out.append(_describe_file(night, name))
            if name not in files.new:
                warn(_explain_file(night, name, "is still"))
    new = [name for name in files.new if name not in files.rescored]
    bad = files.with_status(new, UNREADABLE)
    for name in files.with_status(new, GOOD):
        if night.state.files[name].problem:
            if policy.stops_at_bad_input or name in files.incomplete:
                bad.append(name)
            else:
                warn(_explain_file(night, name))
    return bad, files.with_status(new, HELD)


def _explain_file(night: Night, name: str, verb: str = "is") -> str:
    entry = night.state.files[name]
    status = "flawed" if entry.status == GOOD else entry.status
    return f"{night.folder.path_of(name)} {verb} {status}: {entry.problem}"


def _describe_file(night: Night, name: str) -> dict[str, object]:
    entry, keys = (
        night.state.files[name],
        ("status", "rows", "usable", "rejected", "alarms", "problem"),
    )
    return {"path": night.folder.path_of(name)} | {key: getattr(entry, key) for key in keys}


def _was_feedback_edited(night: Night) -> bool:
    """Say whether the feedback was saved after the last run that left a record."""
    return modification_time(night.job.feedback_path) > modification_time(night.folder.last_run)


def _warn_of_forgotten_files(night: Night, names: list[str]) -> None:
    """Name the files that the last model learned, that are gone, and that nothing has replaced."""
    published, files = night.state.published, night.state.files
    if published is None or (night.job.window is not None and len(names) >= len(published.files)):
        return
    kept = {entry.fingerprint() for entry in files.values()}
    gone = [name for name, mark in published.files if name not in files and mark not in kept]
    if gone:
        warn(
            f"The new model has forgotten {count_files(gone)} that the last one learned and that "
            f"the job no longer finds: {listing(map(night.folder.path_of, gone))}. To keep what "
            "they taught, restore them or add their new place to input."
        )


def _warn_of_higher_thresholds(current: Model, model: Model) -> None:
    if model.rule != current.rule:
        return
    before = _measure_thresholds(current)
    for group, new in _measure_thresholds(model).items():
        if group in before and new > MAX_THRESHOLD_GROWTH * before[group]:
            whose = "" if group is None else f" of {group!r}"
            warn(
                f"The threshold{whose} more than tripled, from {before[group]:.3g} to {new:.3g} in "
                "the data's units, so faults may now pass; check the new files for one that was "
                "learned."
            )


def _measure_thresholds(model: Model) -> dict[str | None, float]:
    """Return each group's threshold in the units of the data, as scaling hides a wider spread."""
    thresholds = {}
    for detector in model._detectors[1:] if model.groups else model._detectors:
        divisor = detector.preprocessor.transform.divisor
        scale = 1.0 if divisor is None else float(np.sqrt(np.mean(np.square(divisor))))
        thresholds[detector.group] = model.threshold * detector.unit * scale
    return thresholds


def _shorten(lines: list[str]) -> list[str]:
    more = len(lines) - MAX_HEALTH_IN_MESSAGE
    return lines if more <= 0 else [*lines[:-more], f"The record lists {more:,} more."]
