"""One run of each job, step by step. Whatever goes wrong, the last good model stays published."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from filelock import Timeout

from pdd_stream.audit.report import write_report
from pdd_stream.audit.verification import verify
from pdd_stream.model import Model
from pdd_stream.model.reading import table_for
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.folder import Folder, replace_with_copy
from pdd_stream.nightly.intake import Intake, find_inputs
from pdd_stream.nightly.record import Log, Record
from pdd_stream.nightly.state import GOOD, HELD, UNREADABLE, State
from pdd_stream.nightly.training import Training, as_stored
from pdd_stream.runtime.errors import DataWarning, InputError, optional_module
from pdd_stream.runtime.messages import explain_failure
from pdd_stream.runtime.stamps import changed
from pdd_stream.tables import open_table

# A status of the record, and the message that goes with it.
Outcome = tuple[str, str]


def run_jobs(jobs: Sequence[Job], log: Log, accept: Sequence[str] = ()) -> list[Record]:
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
    return [_run_job(job, log, paths) for job, paths in zip(jobs, accepted, strict=True)]


def _run_job(job: Job, log: Log, accept: list[str]) -> Record:
    record, folder = Record(job=job.name, log=log), Folder(job.output)
    try:
        with folder.locked(), warnings.catch_warnings():
            warnings.simplefilter("always", DataWarning)
            warnings.showwarning = lambda message, *more: record.warn(str(message))  # type: ignore[assignment]
            _Run(job, folder, record).recorded(accept)
    except Timeout:
        record.finish("busy", f"Another run is at work in {job.output}; let it finish.")
    except (OSError, InputError) as error:
        if record.status != "error":  # a full disk also refuses the record that tells of it
            record.finish("error", explain_failure(error))
    return record


class _Run:
    """The steps of one job, taken while its folder is locked."""

    def __init__(self, job: Job, folder: Folder, record: Record) -> None:
        self.job, self.folder, self.record, self.progress = job, folder, record, record.progress
        self.state = State()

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
        current = self._if_it_fits(self.folder.current_model(state, self.record.warn))
        self.intake = intake = Intake(self.job, self.folder, state)
        intake.survey(current)
        if intake.new or accept:
            self._screen(current, accept)
        self._mention_left_out()
        if failure := self._failed_files(current):
            return failure

        names = intake.with_status(GOOD, intake.window())
        if not names and not intake.unsettled:
            raise InputError("No input file has rows to learn from; see the warnings for each.")
        # A file that is being rewritten is neither what was learned nor yet fit to learn.
        training = None
        if names and not set(names) & set(intake.unsettled):
            training = Training.plan(self.job, self.folder, state, names)
        if training is not None:
            return self._train(training, current)
        if intake.new:
            return "scored", "The new files change nothing that the model is made from."
        return "unchanged", "There is nothing new."

    def _begin(self, write: bool = True) -> str:
        """Name the run, now that it has something to do."""
        if self.record.run is None:
            self.record.run = self.folder.new_run(self.state, self.record.started[:10])
            if write:
                self.folder.write_record(self.record.summary())
        return self.record.run

    def _if_it_fits(self, model: Model | None) -> Model | None:
        """Return the model, unless the job has been told to read other columns since."""
        published = self.state.published
        if model is None or published is None or published.reading == as_stored(self.job.reading):
            return model
        for path in find_inputs(self.job):
            try:
                table = open_table(path, **self.job.reading)
            except (InputError, OSError):
                continue
            with suppress(InputError):
                table_for(model, table)
                return model
            self.record.warn("The job now reads other columns, so new files cannot be scored.")
            return None
        return model

    def _screen(self, current: Model | None, accept: list[str]) -> None:
        """Score the new files, judge them, and commit the verdicts whatever training may bring."""
        run, intake, record = self._begin(), self.intake, self.record
        scored = intake.with_status(GOOD, intake.new) if current is not None else []
        if current is not None and scored:
            alarm_list = self.folder.of_run("alarms", run)
            intake.score(current, alarm_list, self.progress)
            intake.hold_drifting(current)
            record.alarm_list = str(alarm_list)
            record.alarms = sum(self.state.files[name].alarms for name in scored)
            record.say(f"{record.alarms:,} alarms in {_files(scored)}: {alarm_list}")
        for path in accept:
            intake.accept(path)
        record.new_files = [self._about(name) for name in intake.new]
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

    def _failed_files(self, current: Model | None) -> Outcome | None:
        """A bad file fails the run in which it turns up; later runs go on without it."""
        held, unreadable = (self.intake.with_status(s, self.intake.new) for s in (HELD, UNREADABLE))
        if not held and not unreadable:
            return None
        if held and current is not None:
            self._report(current, held)
        causes = [
            f"{self.folder.path_of(name)} is {entry.status}: {entry.problem}"
            for name in unreadable + held
            for entry in [self.state.files[name]]
        ]
        return "bad_file" if unreadable else "drift", " ".join([*causes, "Nothing was published."])

    def _train(self, training: Training, current: Model | None) -> Outcome:
        run, record, names = self._begin(), self.record, training.old + training.new
        record.training = "update" if training.old else "condense"
        record.training_files = [self.folder.path_of(name) for name in names]
        record.say(f"{'adding' if training.old else 'condensing'} {_files(training.new)}")
        try:
            model = training.make(current, self.progress)
        except InputError:
            self._next_afresh()
            raise
        # An update keeps theta, so it can only stay under a ceiling by luck.
        if training.old and len(model) > (model.settings.get("max_prototypes") or len(model)):
            return self._train(replace(training, old=[], new=sorted(names)), current)
        record.model = model.summary()
        found = verify(model, training.table(names), progress=self.progress, **self.job.resources)
        record.verification = found.summary()
        problems = found.problems + ["It has no prototypes; raise theta."] * (not len(model))
        if problems:
            self._next_afresh()
            return "failed_verification", " ".join(["The new model was not published.", *problems])
        for name in names:
            if not self.intake.is_unchanged(self.state.files[name]):
                raise changed(self.folder.path_of(name))

        self._report(model, self.intake.with_status(GOOD, self.intake.new) or training.new)
        model.save(kept := self.folder.of_run("models", run))
        self.state.published = training.published_as(run)
        self.state.save(self.folder.state)
        replace_with_copy(self.folder.model, kept)
        self.folder.keep_last("models", self.job.keep)
        return "published", (
            f"{self.folder.model} has {len(model):,} prototypes of {model.n_training:,} rows "
            f"from {_files(names)}."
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
            table = open_table([self.folder.path_of(name) for name in names], **self.job.reading)
            write_report(model, path, table, progress=self.progress, **self.job.resources)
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


def _files(names: list[str]) -> str:
    return "1 file" if len(names) == 1 else f"{len(names):,} files"
