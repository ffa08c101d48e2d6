"""One run of each job, step by step. Whatever goes wrong, the last good model stays published."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict

from filelock import Timeout

from pdd_stream.audit.report import write_report
from pdd_stream.audit.verification import verify
from pdd_stream.model import Model
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.gating import Gating
from pdd_stream.nightly.inputs.intake import find_inputs, modified
from pdd_stream.nightly.outputs.folder import Folder, replace_with_copy
from pdd_stream.nightly.outputs.record import Log, RunRecord, count_of_files
from pdd_stream.nightly.outputs.state import GOOD, HELD, UNREADABLE, State
from pdd_stream.nightly.policy import Judge, Policy
from pdd_stream.nightly.refitting.policy import Refitting
from pdd_stream.runtime.disk.stamps import changed
from pdd_stream.runtime.errors import DataWarning, InputError, MissingFileError, optional_module
from pdd_stream.runtime.messages import explain_failure

# A status of the record, and the message that goes with it.
Outcome = tuple[str, str]

POLICIES: dict[str, Callable[..., Policy]] = {"condense": Gating, "fit": Refitting}
LEAP = 3
MOST_IN_A_MESSAGE = 10


def run_jobs(jobs: Sequence[Job], log: Log, accept: Sequence[str] = ()) -> list[RunRecord]:
    """Run every job, whether or not the others fail. `accept` are inputs declared normal."""
    wanted = {os.path.realpath(path): path for path in accept}
    accepted = [
        [path for path in find_inputs(job) if os.path.realpath(path) in wanted] if wanted else []
        for job in jobs
    ]
    claimed = {os.path.realpath(path) for paths in accepted for path in paths}
    for real, path in wanted.items():
        if real not in claimed:
            raise InputError(f"{path} is not an input of any job; accept only files that are.")
    return [run_job(job, log, paths) for job, paths in zip(jobs, accepted, strict=True)]


def run_job(job: Job, log: Log, accept: list[str], judge: Judge | None = None) -> RunRecord:
    record, folder = RunRecord(job=job.name, log=log), Folder(job.output)
    try:
        with folder.locked(), warnings.catch_warnings():
            warnings.simplefilter("always", DataWarning)
            warnings.showwarning = lambda message, *more: record.warn(str(message))  # type: ignore[assignment]
            _Steps(job, folder, record, judge).recorded(accept)
    except Timeout:
        record.finish("busy", f"Another run is at work in {job.output}; let it finish.")
    except (OSError, InputError) as error:
        if record.status != "error":  # a full disk also refuses the record that tells of it
            record.finish("error", explain_failure(error))
    return record


class _Steps:
    """The steps of one job, taken while its folder is locked."""

    def __init__(self, job: Job, folder: Folder, record: RunRecord, judge: Judge | None) -> None:
        self.job, self.folder, self.record, self.progress = job, folder, record, record.progress
        self.state, self.judge = State(), judge

    def recorded(self, accept: list[str]) -> None:
        """Take the steps, and leave a record of them unless there was nothing to do."""
        try:
            self.record.finish(*self._steps(accept))
        except Exception as error:
            self.record.finish("error", explain_failure(error))
        except KeyboardInterrupt:
            self.record.finish("interrupted", "A signal stopped the run; the next one goes on.")
            raise
        finally:
            if self.record.status != "unchanged":
                self._begin(write=False)
                self.folder.write_record(self.record.summary())

    def _steps(self, accept: list[str]) -> Outcome:
        optional_module("pyarrow", "csv", "The alarm list")
        for package in ("jinja2", "matplotlib") * self.job.report:
            optional_module(package, "report", "The report, unless a job sets report = false,")
        self.state = state = State.load(self.folder.state)
        if killed := self.folder.recover():
            self.record.warn(f"Run {killed} was killed before it finished.")
        self.policy = policy = POLICIES[self.job.model](self.job, self.folder, state, self.record)
        self.intake = intake = policy.intake
        before = asdict(state)
        current = self.folder.current_model(state, self.record.warn)
        try:
            current = intake.take_stock(current, self.record.warn)
        except MissingFileError as error:
            if policy.is_cautious or current is None:
                raise
            self.record.health = [str(error)]
            return "unhealthy", str(error)
        faults = policy.prepare()
        self.record.health = policy.health() + [
            f"The folder {self.folder.path_of(name)} has vanished; restore it, or change input."
            for name in state.away
        ]
        if intake.new or accept:
            self._score_new(current, accept)
        elif before != asdict(state) and (before["reading"] is not None or state.to_judge):
            state.save(self.folder.state)
        self._mention_left_out()

        failed = [name for name in intake.new if name not in intake.retried]
        held, unreadable = (intake.with_status(status, failed) for status in (HELD, UNREADABLE))
        causes = [self._cause(name) for name in unreadable + held]
        if held and current is not None:
            self._report(current, held)
        is_bare = not intake.with_status(GOOD, intake.present)
        if (policy.is_cautious and (causes or state.away)) or (causes and is_bare):
            status, message = "scored", "Nothing was published."
        else:
            status, message = self._learn(current)
        if status == "unchanged":
            for fault in faults:
                self.record.warn(fault)
        # A bad file fails the run in which it turns up; later runs go on without it.
        faults = [] if status == "unchanged" and not self._is_edited() else faults
        if unreadable or faults:
            status = "bad_file"
        elif status != "failed_verification" and (held or self.record.health):
            status = "drift" if held else "unhealthy"
        return status, " ".join([*causes, *faults, *_first_few(self.record.health), message])

    def _learn(self, current: Model | None) -> Outcome:
        intake, files = self.intake, self.state.files
        names = intake.with_status(GOOD, intake.window())
        if not names and not intake.unsettled:
            raise InputError("No input file has rows to learn from; see the warnings for each.")
        # A file that is being rewritten is neither what was learned nor yet fit to learn.
        is_ready = names and not set(names) & set(intake.unsettled)
        if is_ready and self.policy.has_to_learn(names):
            return self._train(names, current)
        if is_ready and intake.new and all(files[one].alarms == files[one].usable for one in names):
            return "drift", (
                "Every row in the window is an alarm, so there is nothing to learn from; if they "
                "are normal, run with --accept and their files' paths."
            )
        if intake.new:
            return "scored", "The new files change nothing that the model is made from."
        return "unchanged", "There is nothing new."

    def _is_edited(self) -> bool:
        """Whether the feedback was saved after the last run that left a record."""
        return modified(str(self.job.feedback_path)) > modified(str(self.folder.last_run))

    def _cause(self, name: str) -> str:
        entry = self.state.files[name]
        return f"{self.folder.path_of(name)} is {entry.status}: {entry.problem}"

    def _begin(self, write: bool = True) -> str:
        """Name the run, now that it has something to do."""
        if self.record.run is None:
            self.record.run = self.folder.new_run(self.state, self.record.started[:10])
            if write:
                self.folder.write_record(self.record.summary())
        return self.record.run

    def _score_new(self, current: Model | None, accept: list[str]) -> None:
        """Score the new files, judge them, and commit the verdicts whatever training may bring."""
        run, intake, record = self._begin(), self.intake, self.record
        scored = intake.with_status(GOOD, intake.new) if current is not None else []
        if current is not None and scored:
            alarm_list = self.folder.of_run("alarms", run)
            self.policy.score(current, scored, run, self.judge)
            record.alarm_list = str(alarm_list)
            record.alarms = sum(self.state.files[name].alarms for name in scored)
            record.say(f"{record.alarms:,} alarms in {count_of_files(scored)}: {alarm_list}")
        for path in accept:
            intake.accept(path)
        record.new_files = [self._about(name) for name in intake.new]
        self.folder.write_record(record.summary())  # so that a kill cannot lose what was found
        self.state.save(self.folder.state)

    def _mention_left_out(self) -> None:
        intake = self.intake
        for name in intake.unsettled:
            self.record.say(f"{self.folder.path_of(name)} is too fresh, and waits for a later run.")
        for status in (HELD, UNREADABLE):
            for name in intake.with_status(status, intake.window()):
                self.record.left_out.append(about := self._about(name))
                if name not in intake.new:
                    self.record.warn(f"{about['path']} is still {status}: {about['problem']}")

    def _train(self, names: list[str], current: Model | None) -> Outcome:
        run, record = self._begin(), self.record
        try:
            model, names, table = self.policy.train(names, current)
        except InputError:
            self._next_afresh()
            raise
        record.training_files = [self.folder.path_of(name) for name in names]
        record.model = model.summary()
        found = verify(model, table, progress=self.progress, **self.job.resources)
        record.verification = found.summary()
        problems = found.problems + ["It has no prototypes; raise theta."] * (not len(model))
        if problems:
            self._next_afresh()
            return "failed_verification", " ".join(["The new model was not published.", *problems])
        for name in names:
            if not self.intake.is_unchanged(self.state.files[name]):
                raise changed(self.folder.path_of(name))

        model, published = self.policy.published(model, current, run)
        if current is not None:
            self._warn_of_leaps(current, model)
        # With fit, the model that scored the night tells it: the next has learned those rows.
        new = self.intake.with_status(GOOD, self.intake.new)
        has_scored = current is not None and new and not self.policy.is_cautious
        last = self.state.published
        earlier = last.files if last and record.training == "update" else []
        added = names[len(earlier) :]
        self._report(current if current is not None and has_scored else model, new or added)
        model.save(kept := self.folder.of_run("models", run))
        self.state.published = published
        self.state.save(self.folder.state)
        replace_with_copy(self.folder.model, kept)
        self.folder.keep_last("models", self.job.keep)
        return "published", (
            f"{self.folder.model} has {len(model):,} prototypes of {model.n_training:,} rows "
            f"from {count_of_files(names)}."
        )

    def _warn_of_leaps(self, current: Model, model: Model) -> None:
        before = {one.group: one.unit * current.threshold for one in current.detectors}
        for one in model.detectors[bool(model.groups) :] if model.rule == current.rule else ():
            old, new = before.get(one.group, math.inf), one.unit * model.threshold
            if new > LEAP * old:
                whose = "" if one.group is None else f" of {one.group!r}"
                self.record.warn(
                    f"The threshold{whose} more than tripled, from {old:.3g} to {new:.3g}, so "
                    "faults may now pass; check the new files for one that was learned."
                )

    def _next_afresh(self) -> None:
        """An update that failed would fail the same way every night."""
        if self.state.published is not None and self.record.training == "update":
            self.state.published.updates = None
            self.state.save(self.folder.state)

    def _report(self, model: Model, names: list[str]) -> None:
        """Show how a model scores some files, alarms and all. A failure here stops nothing."""
        if not self.job.report:
            return
        path = self.folder.of_run("reports", self._begin())
        try:
            table = self.intake.opener.open(names)
            options = self.job.resources | self.policy.report_options()
            write_report(model, path, table, progress=self.progress, **options)
            replace_with_copy(self.folder.report, path)
        except (InputError, OSError) as error:
            self.record.warn(f"There is no report. {explain_failure(error)}")
        else:
            self.record.report = str(path)
            self.folder.keep_last("reports", self.job.keep)

    def _about(self, name: str) -> dict[str, object]:
        entry = self.state.files[name]
        facts = ("status", "rows", "usable", "rejected", "alarms", "problem")
        return {"path": self.folder.path_of(name)} | {fact: getattr(entry, fact) for fact in facts}


def _first_few(lines: list[str]) -> list[str]:
    more = len(lines) - MOST_IN_A_MESSAGE
    return lines[:MOST_IN_A_MESSAGE] + [f"The record lists {more:,} more."] * (more > 0)
