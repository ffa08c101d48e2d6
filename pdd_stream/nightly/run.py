"""One night of a job, step by step. Whatever goes wrong, the last good model stays published.

A run may be killed at any moment, so every file is replaced whole, and the state is committed
twice: once the alarms are written, and once the new model is saved. The next run goes on from the
last commit, and restores `model.h5` from the model that the state names.

The first of those commits raises `State.runs` to the run's number. The lists and the history of a
run with a higher number are withdrawn, since its files will be scored again. So an operator's
orders, which are committed before anything is scored, must not give the run its number yet.
"""

import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy

import numpy as np
from filelock import Timeout
from msgspec.structs import replace

from pdd_stream.audit.report import write_report
from pdd_stream.audit.trends import Trends
from pdd_stream.audit.verify import verify
from pdd_stream.model import Model, load
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.creep import CreepTracker, describe_creep
from pdd_stream.nightly.gate import GatePolicy
from pdd_stream.nightly.health import (
    check_deliveries,
    describe_file,
    explain_file,
    list_absent_folders,
    list_problem_files,
    warn_of_forgotten_files,
    warn_of_higher_thresholds,
)
from pdd_stream.nightly.history import (
    GroupTally,
    append_history,
    read_history,
    truncate_history,
    write_metrics,
)
from pdd_stream.nightly.inputs import FileTracker, modification_time
from pdd_stream.nightly.notify import send_news
from pdd_stream.nightly.orders import Orders, divide_orders
from pdd_stream.nightly.outputs import (
    Log,
    OutputFolder,
    RunRecord,
    count_files,
    replace_with_copy,
    run_number,
)
from pdd_stream.nightly.policy import BacktestObserver, Candidate, Night, Outcome, Policy
from pdd_stream.nightly.refit import RefitPolicy
from pdd_stream.nightly.state import GOOD, Published, as_stored, load_state
from pdd_stream.nightly.summary import summarise_night
from pdd_stream.runtime.errors import (
    DataWarning,
    InputError,
    explain_failure,
    optional_module,
    warn,
)
from pdd_stream.runtime.files import changed_error
from pdd_stream.tables import TableReader

# The policy for each value of the key `model` that makes a model.
POLICIES: dict[str, type[Policy]] = {"condense": GatePolicy, "fit": RefitPolicy}
MAX_HEALTH_IN_MESSAGE = 10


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
    orders = divide_orders(jobs, Orders(accept, rollback, resume, accept_creep))
    return [run_job(job, log, own) for job, own in zip(jobs, orders, strict=True)]


def run_job(
    job: Job, log: Log, orders: Orders | None = None, backtest: BacktestObserver | None = None
) -> RunRecord:
    """Run one job under its lock, and tell of its news."""
    record = RunRecord(job=job.name, log=log, fails_on_incident=job.fail_on_incident)
    folder, holds_lock = OutputFolder(job.output), False
    with ExitStack() as stack:
        try:
            stack.enter_context(folder.locked())
            holds_lock = True
            _run_and_record(job, folder, record, orders or Orders(), backtest)
        except Timeout:
            record.finish("busy", f"Another run is at work in {job.output}; let it finish.")
        except (OSError, InputError) as error:
            if record.status != "error":  # a full disk also refuses the record that tells of it
                record.finish("error", explain_failure(error))
        if job.notify:
            send_news(job, folder, record, holds_lock)
        if record.notify_error and holds_lock and record.run is not None:
            with suppress(OSError):  # the log and the exit status have said it
                is_unsent = folder.run_file("unsent", record.run).exists()
                folder.write_record(record.summary(), is_unsent)
                write_metrics(folder.metrics, record)
    return record


def _run_and_record(
    job: Job,
    folder: OutputFolder,
    record: RunRecord,
    orders: Orders,
    backtest: BacktestObserver | None,
) -> None:
    """Run a night, and keep its record unless there was nothing to do."""
    with warnings.catch_warnings():
        # Every warning, the library's as well as ours, goes into the record.
        warnings.simplefilter("always", DataWarning)
        # Of a bad cell the job says more itself, and only once.
        warnings.filterwarnings("ignore", "There is .*; such rows are", DataWarning)
        warnings.showwarning = lambda message, *_: record.warn(str(message))  # type: ignore[assignment]
        runs = 0
        try:
            _require_extras(job)
            state = load_state(folder.state)
            runs = state.runs
            _recover(folder, runs)
            night = Night(job, folder, state, record, FileTracker(job, state), backtest)
            is_summary = job.model == "coreset"
            status, message = summarise_night(night) if is_summary else run_night(night, orders)
            record.finish(status, " ".join([*_list_news(record), message]))
        except Exception as error:
            record.finish("error", " ".join([explain_failure(error), *_list_news(record)]))
        except KeyboardInterrupt:
            record.finish("interrupted", "A signal stopped the run; the next one goes on.")
            raise
        finally:
            if record.status != "unchanged" or record.run is not None:
                if record.run is None:
                    folder.name_run(record, runs)
                folder.write_record(record.summary(), bool(job.notify) and record.has_news)
                write_metrics(folder.metrics, record)


def run_night(night: Night, orders: Orders) -> Outcome:
    """Take in the new files, score them, and publish the next model if there should be one."""
    files, record, state = night.files, night.record, night.state
    policy, creep = POLICIES[night.job.model](night), CreepTracker(night)

    # 1. Go on from the last commit, with what the operator has ordered.
    if orders.rollback is not None:
        _roll_back(night, orders.rollback)
    current = night.folder.restore_model(state.published.run) if state.published else None
    if orders.accept_creep:
        creep.accept(orders.accept_creep)
        night.commit()
    record.creep = creep.list_creep()
    record.pinned = state.published.run if state.published and state.pinned else None
    if not files.present:
        return _report_no_inputs(night, policy, current)

    # 2. Read the files that are new, and look for machines and folders that have gone missing.
    committed = deepcopy(state)
    current = files.scan(current)
    if orders.rollback is not None or orders.accept_creep:
        night.begin()  # an order gets a record even if no file is new
    if orders.resume:
        record.pinned = None  # tonight's rows are scored by the pinned model, but will be learned
    record.health = check_deliveries(files) + policy.check_health() + list_absent_folders(night)

    # 3. Score them with the current model. Alarms and report stand, whatever training may bring.
    scored = None
    if files.new or orders.accept:
        scored = _score_new_files(night, policy, creep, current)
        for path in orders.accept:
            files.accept(path)
        record.new_files = [describe_file(night, name) for name in files.new]
        night.write_record()
    if orders.resume:
        state.pinned = False
    if state != committed:
        night.commit()
        files.delete_old_hashes()
        creep.delete_old_models()
    bad, held = list_problem_files(night, policy.stops_at_bad_input)
    if held and current is not None:
        _write_report(night, policy, current, files.open(held))
    elif scored is not None and (state.pinned or record.incidents is not None):
        assert current is not None
        # Only the model that found the incidents can show them: the next has learned those rows.
        _write_report(night, policy, current, scored)

    # 4. Learn from the window, verify the new model, and publish it.
    must_stop = policy.stops_at_bad_input or not files.with_status(files.present, GOOD)
    if state.pinned:
        status = "published" if orders.rollback else "scored" if files.new else "unchanged"
        message = "Nothing is learned until you run with --resume."
    elif (must_stop and (bad or held)) or (policy.stops_at_bad_input and state.away):
        status, message = "scored", "Nothing was published."
    else:
        status, message = _learn(night, policy, current)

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
    causes = [explain_file(night, name) for name in bad + held]
    return status, " ".join([*causes, *problems, *_shorten(record.health), message])


def _recover(folder: OutputFolder, last_commit: int) -> None:
    """Clean up after runs that did not finish. What they scored but never committed comes again."""
    folder.recover(last_commit)
    lists = folder.list_runs("alarms") + folder.list_runs("incidents") if last_commit else []
    uncommitted = [path for path in lists if run_number(path.name) > last_commit]
    if uncommitted:
        truncate_history(folder.history, last_commit)
    for path in uncommitted:
        path.replace(path.with_suffix(".unfinished"))


def _roll_back(night: Night, run: str) -> None:
    state, path = night.state, night.folder.run_file("models", run)
    if state.published is None:
        raise InputError("The job has published no model yet, so there is none to roll back.")
    load(path)  # a damaged model must not become the current one
    # Without settings, it counts as made with other keys, and the next model is made afresh.
    state.published = replace(state.published, run=run, settings={}, updates=None)
    state.pinned = True
    night.commit()
    replace_with_copy(night.folder.model, path)


def _score_new_files(
    night: Night, policy: Policy, creep: CreepTracker, current: Model | None
) -> TableReader | None:
    """Score the rows that no earlier file had, and return their table if there is one.

    This also adds them to each machine's creep and history.
    """
    files, record = night.files, night.record
    night.begin()
    names = files.with_status(files.new, GOOD)
    if current is None or not names:
        return None
    entries, copies = files.entries(names), files.copies
    is_fresh = ~np.concatenate([copies.repeated(entry) for entry in entries])
    table = files.open(names, is_fresh, label=night.backtest.label if night.backtest else None)
    tally = GroupTally(current, {group for e in entries for group in e.groups}, len(is_fresh))
    incidents = policy.score(current, names, table, tally.add)
    copies.share_exclusions(entries)
    if not is_fresh.all():
        record.say(f"{np.count_nonzero(~is_fresh):,} rows were delivered before, and count once.")
    record.say(f"{record.alarms:,} alarms in {count_files(names)}: {record.alarm_list}")

    medians = tally.medians()
    reference_medians = {} if night.backtest else creep.follow(current, names, tally)
    record.creep = creep.list_creep()
    counts: Counter[str] = Counter()
    for group, count in (incidents or {}).items():
        counts[tally.name_of(group)] += count
    record.machines = [
        {
            "group": group,
            "rows": tally.count_rows(group),
            "alarms": tally.alarms[group],
            "incidents": None if incidents is None else counts[group],
            "median_score": medians[group],
            "median_reference_score": reference_medians.get(group),
        }
        for group in tally.groups
    ]
    append_history(night.folder.history, record)
    return table


def _learn(night: Night, policy: Policy, current: Model | None) -> Outcome:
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
    warn_of_forgotten_files(night, candidate.names)
    if current is not None:
        warn_of_higher_thresholds(current, model)
    if record.incidents is None:  # with no incidents to show, the report is of the new model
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
        options["trends"] = Trends(read_history(night.folder.history), record.creep)
        write_report(model, path, table, progress=record.progress, **options)
        replace_with_copy(night.folder.report, path)
    except (ValueError, KeyError, OSError) as error:  # the history may have been edited
        warn(f"There is no report. {explain_failure(error)}")
    else:
        record.report = str(path)
        night.folder.keep_last("reports", night.job.keep)


def _require_extras(job: Job) -> None:
    optional_module("pyarrow", "csv", "The alarm list")
    if job.report and job.model != "coreset":
        for package in ("jinja2", "matplotlib"):
            optional_module(package, "report", "The report, unless a job sets report = false,")


def _report_no_inputs(night: Night, policy: Policy, current: Model | None) -> Outcome:
    error = night.files.no_inputs_error()
    if policy.stops_at_bad_input or current is None:
        raise error
    night.record.health = [str(error)]
    return "unhealthy", str(error)


def _was_feedback_edited(night: Night) -> bool:
    """Say whether the feedback was saved after the last run that left a record."""
    return modification_time(night.job.feedback_path) > modification_time(night.folder.last_run)


def _list_news(record: RunRecord) -> list[str]:
    """Return the sentences that the message of a run has, whatever its status."""
    sentences = _shorten(list(describe_creep(record.creep)))
    if record.fails_on_incident and record.has_incidents:
        kind = "alarms" if record.incidents is None else "incidents"
        sentences.insert(0, f"There are {kind} in {record.incident_list or record.alarm_list}.")
    return sentences + [f"The model of run {record.pinned} is pinned."] * bool(record.pinned)


def _shorten(lines: list[str]) -> list[str]:
    more = len(lines) - MAX_HEALTH_IN_MESSAGE
    return lines if more <= 0 else [*lines[:-more], f"The record lists {more:,} more."]
