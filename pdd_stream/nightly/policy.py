"""What a policy decides, and the `Night` that it works with. All other steps are in `run`."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from pdd_stream.model import Model, ScoreChunk
from pdd_stream.model.intervals import GapOption
from pdd_stream.model.monitor import Monitor
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.inputs import FileTracker
from pdd_stream.nightly.outputs import OutputFolder, RunRecord
from pdd_stream.nightly.state import InputFile, State, pack_mask, unpack_mask
from pdd_stream.results import write_scores
from pdd_stream.runtime.errors import InputError
from pdd_stream.tables import TableReader

# A status of the record, and the message that goes with it.
Outcome = tuple[str, str]
# Is called with each chunk of scores, and the mask of its alarms.
Observer = Callable[[ScoreChunk, np.ndarray], None]


class BacktestObserver(Protocol):
    """Is shown the scores of every night, beside the column `label`."""

    label: str

    def observe(self, model: Model, table: TableReader, gap: GapOption) -> Observer: ...


@dataclass
class Night:
    """One run of one job, while its folder is locked."""

    job: Job
    folder: OutputFolder
    state: State
    record: RunRecord
    files: FileTracker
    backtest: BacktestObserver | None = None

    def begin(self) -> str:
        """Return the run's name. It gets one, and a record, once it has something to do."""
        if self.record.run is None:
            self.state.runs = self.folder.name_run(self.record, self.state.runs)
            self.write_record()
        return str(self.record.run)

    def write_record(self) -> None:
        record = self.record
        self.folder.write_record(record.summary(), bool(self.job.notify) and record.has_news)

    def commit(self) -> None:
        self.state.save(self.folder.state)

    def write_alarms(
        self,
        model: Model,
        names: list[str],
        table: TableReader,
        observers: list[Observer],
        gap: GapOption = None,
        reserved_bytes: int = 0,
        monitor: Monitor | None = None,
    ) -> np.ndarray:
        """Score a table of the files `names`, and write its alarms to the list and their entries.

        Return how many rows of each file were scored. `gap` is what joins alarms in a backtest.
        """
        edges = self.files.edges(names)
        alarms = np.zeros(edges[-1], bool)
        scored, rejected = np.zeros((2, len(names)), np.int64)
        if self.backtest:
            observers = [*observers, self.backtest.observe(model, table, gap)]

        def observe(chunk: ScoreChunk, alarm: np.ndarray) -> None:
            if chunk.start + len(chunk) > len(alarms):
                raise InputError("An input grew during the run; raise settle_seconds.")
            alarms[chunk.start : chunk.start + len(chunk)] = alarm
            for counts, mask in ((scored, chunk.label != 0), (rejected, chunk.label < 0)):
                counts += np.diff(np.searchsorted(np.flatnonzero(mask), edges - chunk.start))
            for other in observers:
                other(chunk, alarm)

        path = self.folder.run_file("alarms", self.begin())
        write_scores(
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
        for number, entry in enumerate(self.files.entries(names)):
            own = alarms[edges[number] : edges[number + 1]]
            entry.rejected, entry.alarms = int(rejected[number]), int(own.sum())
            entry.alarm_bits = pack_mask(own)
        self.record.alarms, self.record.alarm_list = int(alarms.sum()), str(path)
        return scored


class Candidate(NamedTuple):
    """A new model, which is published if it passes verification on `table`."""

    model: Model
    table: TableReader
    # The files of that table, in order.
    names: list[str]
    # What to publish: the same model, or that with parts of the last one added.
    to_publish: Model
    # How many updates have been made since a model was last made afresh.
    updates: int = 0
    # How many of the files the last model had learned, if this one is an update of it.
    n_old_files: int = 0


class Policy(ABC):
    """How a job treats its new rows, and makes its next model."""

    # Whether nothing is published on a night when some input is bad, held or missing.
    stops_at_bad_input = False

    def __init__(self, night: Night) -> None:
        self.night, self.job, self.state, self.files = night, night.job, night.state, night.files

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return all that shapes the model beside its files, as it is kept in the state."""

    @abstractmethod
    def score(
        self, model: Model, names: list[str], table: TableReader, observer: Observer
    ) -> Counter[str] | None:
        """Write the alarms of the new files, and mark what is not to be learned.

        Return each group's number of incidents, if the policy lists any.
        """

    @abstractmethod
    def train(self, names: list[str], current: Model | None) -> Candidate | None:
        """Make a model of the window's files, newest first, or None if the current one will do."""

    def check_feedback(self) -> list[str]:
        """Return a sentence on each line of feedback that cannot be used."""
        return []

    def check_health(self) -> list[str]:
        """Return a sentence on each thing that has gone wrong with the machines."""
        return []

    def report_options(self) -> dict[str, Any]:
        """Return the options for `write_report`."""
        return {}

    def has_same_keys(self) -> bool:
        """Say whether there is a published model, and it was made with the job's present keys."""
        last = self.state.published
        now = (self.state.reading, self.settings())
        return last is not None and (last.reading, last.settings) == now

    def excluded_rows(self, entry: InputFile) -> np.ndarray:
        """Return the mask of a file's alarms that are not to be learned."""
        return unpack_mask("" if self.job.learn_alarms else entry.excluded_bits, entry.rows)
