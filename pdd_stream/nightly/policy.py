"""The `Night` that every step works with, and the policies in which the kinds of job differ."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from pdd_stream.audit.report import write_report
from pdd_stream.audit.trends import Trends
from pdd_stream.audit.verify import verify
from pdd_stream.model import Model, ScoreChunk
from pdd_stream.model.fitted import Fitted, as_fitted
from pdd_stream.model.intervals import GapOption
from pdd_stream.model.monitor import Monitor, count_groups
from pdd_stream.model.storage import read_model
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.health import warn_of_forgotten_files, warn_of_higher_thresholds
from pdd_stream.nightly.inputs import FileTracker, grew_error
from pdd_stream.nightly.outputs import OutputFolder, count_files, replace_with_copy
from pdd_stream.nightly.record import RunRecord
from pdd_stream.nightly.state import InputFile, Published, State, as_stored, pack_mask, unpack_mask
from pdd_stream.results import write_scores
from pdd_stream.runtime.errors import InputError, explain_failure, warn
from pdd_stream.tables import TableReader

# A status of the record, and the message that goes with it.
Outcome = tuple[str, str]
NOTHING_NEW = "unchanged", "There is nothing new."
# Is called with each chunk of scores, and the mask of its alarms.
Observer = Callable[[ScoreChunk, np.ndarray], None]
# A row's label is 1, 0 or -1. This stands in its place if the row is also an alarm.
_ALARM = -2
# Groups beyond this many are batches or the like, which a monitor must not gather for ever.
MAX_MONITORED_GROUPS = 10_000


class Backtest(Protocol):
    """Is shown the scores of every night, beside the column `label`."""

    label: str

    def observe(self, model: Fitted, table: TableReader, gap: GapOption) -> Observer: ...


@dataclass
class Night:
    """One run of one job, while its folder is locked."""

    job: Job
    folder: OutputFolder
    state: State
    record: RunRecord
    files: FileTracker
    backtest: Backtest | None
    # What a policy that lists incidents has to tell `write_report` about them.
    report_options: dict[str, Any] = field(default_factory=dict)

    def begin(self) -> str:
        """Return the run's name. It gets one, and a record, once it has something to do."""
        if self.record.run is None:
            self.state.runs = self.record.name_run(self.state.runs)
            self.record.save()
        return str(self.record.run)

    def commit(self) -> None:
        self.state.save(self.folder.state)

    def resume_monitor(self, model: Fitted, gap: GapOption = None) -> Monitor:
        """Return a monitor with each group's recent rows, open run and ongoing incident."""
        monitor = Model(model).monitor(gap, self.job.min_rows, self.job.once_in)
        if self.state.monitor:
            monitor.restore(self.state.monitor)
        return monitor

    def save_monitor(self, monitor: Monitor) -> None:
        """Keep a monitor for the next run, without the incidents that have ended."""
        monitor.forget_ended()
        is_small = count_groups(monitor) <= MAX_MONITORED_GROUPS
        self.state.monitor = monitor.to_json() if is_small else ""

    def write_report(self, model: Fitted, table: TableReader) -> None:
        """Show how a model scores some rows, alarms and all. A failure here stops nothing."""
        if not self.job.report:
            return
        path, record = self.folder.run_file("reports", self.begin()), self.record
        try:
            trends = Trends(self.folder.read_history(), record.creep)
            options = self.job.resources | self.report_options
            write_report(
                Model(model), path, table, trends=trends, progress=record.progress, **options
            )
            replace_with_copy(self.folder.report, path)
        except (ValueError, KeyError, OSError) as error:  # the history may have been edited
            warn(f"There is no report. {explain_failure(error)}")
        else:
            record.report = str(path)
            self.folder.keep_last("reports", self.job.keep)


class Policy(ABC):
    """What `run_night` leaves to each kind of job."""

    # Whether nothing is published on a night when some input is bad, held or missing.
    stops_at_bad_input = False
    # Whether it is a fault if no file matches the job's patterns.
    needs_inputs = True

    def __init__(self, night: Night) -> None:
        self.night, self.job, self.state, self.files = night, night.job, night.state, night.files
        self.folder, self.record = night.folder, night.record

    @abstractmethod
    def restore(self) -> Fitted | None:
        """Publish again what the state names. Return the model that scores tonight, if any."""

    @abstractmethod
    def learn(self, current: Fitted | None) -> Outcome:
        """Make what is to be published next, commit the state, and publish it."""

    def may_learn(self, has_unfit_files: bool) -> bool:
        """Say whether to learn tonight, given whether some file is bad or held."""
        if self.stops_at_bad_input:
            return not (has_unfit_files or self.state.missing_folders)
        return not has_unfit_files or bool(self.files.good(self.files.present))

    def check_health(self) -> list[str]:
        """Return a sentence on each thing that has gone wrong with the machines."""
        return []

    def check_feedback(self, is_idle: bool) -> list[str]:
        """Return a sentence on each line of feedback that fails this run."""
        return []


class Candidate(NamedTuple):
    """A new model, which is published if it passes verification on `table`."""

    model: Fitted
    table: TableReader
    # The files of that table, in order.
    names: list[str]
    # What to publish: the same model, or that with parts of the last one added.
    to_publish: Fitted
    # How many updates have been made since a model was last made afresh.
    updates: int = 0
    # How many of the files the last model had learned, if this one is an update of it.
    n_old_files: int = 0


class ModelPolicy(Policy):
    """The policy of a job that publishes models. Subclasses say how to score and to train."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return all that shapes the model beside its files."""

    @abstractmethod
    def score(
        self, model: Fitted, names: list[str], table: TableReader, observer: Observer
    ) -> Counter[str] | None:
        """Write the alarms of the new files, and mark what is not to be learned.

        Return each group's number of incidents, if the policy lists any.
        """

    @abstractmethod
    def train(self, names: list[str], current: Fitted | None) -> Candidate | None:
        """Make a model of the window's files, newest first, or None if the current one will do."""

    def restore(self) -> Fitted | None:
        if self.state.published is None:
            return None
        path = self.folder.run_file("models", self.state.published.run)
        try:
            model = read_model(path)
        except InputError as error:
            if "upgrade pdd-stream" in str(error):
                raise
            raise InputError(
                f"The current model {path} is {'damaged' if path.exists() else 'gone'}; "
                f"restore it, for instance from {self.folder.model}."
            ) from error
        self.folder.restore(self.folder.model, path)
        return model

    def learn(self, current: Fitted | None) -> Outcome:
        files, names = self.files, self.files.good(self.files.window())
        if not names and not files.unsettled:
            raise InputError("No input file has rows to learn from; see the warnings for each.")
        # A file that is being rewritten is neither what was learned nor yet fit to learn.
        is_ready = bool(names) and set(names).isdisjoint(files.unsettled)
        try:
            candidate = self.train(names, current) if is_ready else None
        except InputError:
            self._forbid_next_update()
            raise
        if candidate is None:
            if not files.new:
                return NOTHING_NEW
            if is_ready and all(entry.alarms == entry.usable for entry in files.entries(names)):
                return "drift", (
                    "Every row in the window is an alarm, so there is nothing to learn from; if "
                    "they are normal, run with --accept and their files' paths."
                )
            return "scored", "The new files change nothing that the model is made from."

        problems = self._verify(candidate)
        if problems:
            self._forbid_next_update()
            return "failed_verification", " ".join(["The new model was not published.", *problems])
        model = candidate.to_publish
        warn_of_forgotten_files(files, candidate.names)
        if current is not None:
            warn_of_higher_thresholds(current, model)
        if self.record.incidents is None:  # with none to show, the report is of the new model
            shown = files.good(files.new) or candidate.names[candidate.n_old_files :]
            self.night.write_report(model, files.open(shown))
        self._publish(candidate)
        return "published", (
            f"{self.folder.model} has {len(model):,} prototypes of {model.n_training:,} rows "
            f"from {count_files(names)}."
        )

    def _verify(self, candidate: Candidate) -> list[str]:
        """Check a candidate against its rows by brute force, and return what is wrong with it."""
        record, model = self.record, Model(candidate.model)
        record.training_files = list(map(self.folder.path_of, candidate.names))
        record.model = model.summary()
        result = verify(model, candidate.table, progress=record.progress, **self.job.resources)
        record.verification = result.summary()
        self.files.check_unchanged(candidate.names)
        return result.problems + ([] if len(model) else ["It has no prototypes; raise theta."])

    def _publish(self, candidate: Candidate) -> None:
        run = self.night.begin()
        path = self.folder.run_file("models", run)
        Model(candidate.to_publish).save(path)
        self.state.published = Published(
            run=run,
            files=[(name, self.state.files[name].fingerprint()) for name in candidate.names],
            reading=as_stored(self.job.reading),
            settings=as_stored(self.settings()),
            updates=candidate.updates,
        )
        self.night.commit()
        replace_with_copy(self.folder.model, path)
        self.folder.keep_last("models", self.job.keep)

    def _forbid_next_update(self) -> None:
        """Have the next model made afresh, since an update that failed would fail every night."""
        if self.state.published is not None and self.record.training == "update":
            self.state.published.updates = None
            self.night.commit()

    # For subclasses

    def has_same_config(self) -> bool:
        """Say whether there is a published model, and it was made with the present options."""
        last, now = self.state.published, (self.state.reading, as_stored(self.settings()))
        return last is not None and (last.reading, last.settings) == now

    def excluded_rows(self, entry: InputFile) -> np.ndarray:
        """Return the mask of a file's alarms that are not to be learned."""
        return unpack_mask("" if self.job.learn_alarms else entry.excluded_bits, entry.rows)

    def write_alarms(
        self,
        monitor: Monitor,
        names: list[str],
        table: TableReader,
        observers: list[Observer],
        gap: GapOption = None,
        reserved_bytes: int = 0,
    ) -> list[int]:
        """Score a table of the files `names`, and write its alarms to the list and their entries.

        Return how many rows of each file were scored. `gap` is what joins alarms in a backtest.
        """
        model, entries = monitor.model, self.files.entries(names)
        labels = np.zeros(sum(entry.rows for entry in entries), np.int8)
        if self.night.backtest:
            observers = [*observers, self.night.backtest.observe(as_fitted(model), table, gap)]

        def observe(chunk: ScoreChunk, alarm: np.ndarray) -> None:
            if chunk.start + len(chunk) > len(labels):
                raise grew_error()
            labels[chunk.start : chunk.start + len(chunk)] = np.where(alarm, _ALARM, chunk.label)
            for observer in observers:
                observer(chunk, alarm)

        path = self.folder.run_file("alarms", self.night.begin())
        tally = write_scores(
            model,
            table,
            path,
            only_rejected=True,
            min_run=self.job.min_run,
            locate=True,
            observe=observe,
            monitor=monitor,
            memory=self.job.memory - reserved_bytes,
            threads=self.job.threads,
            progress=self.record.progress,
        )
        self.record.alarms, self.record.alarm_list = tally.alarms, str(path)
        by_file = self.files.split(names, labels)
        for entry, own in zip(entries, by_file, strict=True):
            entry.rejected, entry.alarms = int(np.sum(own < 0)), int(np.sum(own == _ALARM))
            entry.alarm_bits = pack_mask(own == _ALARM)
        return list(map(np.count_nonzero, by_file))
