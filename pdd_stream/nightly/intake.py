"""The input files: finding them, reading the new ones through, scoring them, and the drift gate."""

import glob
import os
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pdd_stream.model import Model, ScoreChunk
from pdd_stream.model.reading import Reading, points_of, table_for
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.folder import Folder
from pdd_stream.nightly.state import EMPTY, GOOD, HELD, UNREAD, UNREADABLE, InputFile, State
from pdd_stream.results import write_scores
from pdd_stream.runtime.errors import InputError, MissingFileError
from pdd_stream.runtime.messages import explain_failure
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.runtime.stamps import Stamp
from pdd_stream.tables import open_table

# A file drifts when it has this many times the calibrated rate of rejected rows ...
DRIFT_FACTOR = 5
# ... and more than this many, since in a short file a few are no evidence.
LEAST_DRIFTING_ROWS = 10


def find_inputs(job: Job) -> list[str]:
    """Return the paths that the job's patterns match, newest first."""
    folder, found = Folder(job.output), set()
    for pattern in map(os.path.expanduser, job.input):
        literal = os.path.lexists(job.base / pattern)
        matches = [pattern] if literal else glob.glob(pattern, root_dir=job.base, recursive=True)
        found |= {os.path.normpath(job.base / match) for match in matches}
    paths = [path for path in found if not (folder.owns(path) or job.workdir in Path(path).parents)]
    return sorted(paths, key=lambda path: (_modified(path), path), reverse=True)


def _modified(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0.0  # a dangling link, which reading will report


@dataclass
class Intake:
    """One run's view of the input files. It revises `state.files` but does not save them."""

    job: Job
    folder: Folder
    state: State
    # All of these hold names as the state has them. `present` is newest first.
    present: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)
    unsettled: list[str] = field(default_factory=list)

    def survey(self, model: Model | None) -> None:
        """Read through whatever is new or changed, and try again what could not be read."""
        paths = find_inputs(self.job)
        if not paths:
            raise MissingFileError(
                f"No file matches {', '.join(self.job.input)} from {self.job.base}; check the "
                "pattern, and that the disk is mounted."
            )
        known, self.state.files = self.state.files, {}
        self.present = [self.folder.name_of(path) for path in paths]
        first_run, room = not known, self.job.window or len(paths)
        for name, path in zip(self.present, paths, strict=True):
            entry = known.get(name)
            same = entry is not None and self.is_unchanged(entry)
            if not same and 0 <= time.time() - _modified(path) < self.job.settle_seconds:
                self.unsettled.append(name)
                if entry is not None:
                    self.state.files[name] = entry
                continue
            if first_run and room <= 0:
                entry = InputFile(status=UNREAD, stamps={name: self._stamp(name)})
            elif entry is None or not same or (room > 0 and entry.status in (UNREADABLE, UNREAD)):
                was_unreadable = entry is not None and same and entry.status == UNREADABLE
                entry = self._read_through(name, model)
                if not (was_unreadable and entry.status == UNREADABLE):
                    self.new.append(name)
            self.state.files[name] = entry
            room -= entry.status == GOOD
        self.new.sort()

    def is_unchanged(self, entry: InputFile) -> bool:
        return all(self._stamp(name) == stamp for name, stamp in entry.stamps.items())

    def with_status(self, status: str, names: Collection[str]) -> list[str]:
        files = self.state.files
        return [name for name in names if name in files and files[name].status == status]

    def window(self) -> list[str]:
        """Return the newest files, as far back as it takes to fill the window with good ones."""
        good = self.with_status(GOOD, self.present)
        if self.job.window is None or len(good) < self.job.window:
            return self.present
        return self.present[: self.present.index(good[self.job.window - 1]) + 1]

    def score(self, model: Model, alarm_list: Path, progress: ProgressOption) -> None:
        """Write the alarms of the new, readable files, and note them in each file's entry."""
        names = self.with_status(GOOD, self.new)
        entries = [self.state.files[name] for name in names]
        edges = np.cumsum([0, *(entry.rows for entry in entries)])
        alarms, rejected = np.zeros(edges[-1], bool), np.zeros(len(names), np.int64)

        def observe(chunk: ScoreChunk, alarm: np.ndarray) -> None:
            if chunk.start + len(chunk) > len(alarms):
                raise InputError("An input grew during the run; raise settle_seconds.")
            alarms[chunk.start : chunk.start + len(chunk)] = alarm
            rejected[:] += np.diff(
                np.searchsorted(np.flatnonzero(chunk.label < 0), edges - chunk.start)
            )

        write_scores(
            model,
            open_table([self.folder.path_of(name) for name in names], **self.job.reading),
            alarm_list,
            only_rejected=True,
            min_run=self.job.min_run,
            locate=True,
            observe=observe,
            progress=progress,
            **self.job.resources,
        )
        for number, entry in enumerate(entries):
            entry.rejected = int(rejected[number])
            entry.set_alarms(alarms[edges[number] : edges[number + 1]])

    def hold_drifting(self, model: Model) -> None:
        """Keep out of training every new file with far too many rejected rows."""
        limit = self.job.drift_limit
        if limit is None and model.calibration is not None:
            rate = model.calibration.false_alarm_rate
            limit = min(DRIFT_FACTOR * rate, (1 + rate) / 2)
        for name in self.with_status(GOOD, self.new):
            entry = self.state.files[name]
            if limit and entry.rejected > max(limit * entry.usable, LEAST_DRIFTING_ROWS):
                entry.status = HELD
                entry.problem = (
                    f"{entry.rejected:,} of its {entry.usable:,} rows "
                    f"({entry.rejected / entry.usable:.1%}) were rejected, above the drift limit "
                    f"of {100 * limit:g}%; if they are normal, run with --accept and its path."
                )

    def accept(self, path: str) -> None:
        """Take every row of a file as normal, on the operator's word."""
        entry = self.state.files.get(name := self.folder.name_of(path))
        if entry is None or name in self.unsettled:
            raise InputError(f"{path} is still being written; accept it once it has settled.")
        if entry.status in (GOOD, HELD):
            entry.status, entry.problem, entry.alarms, entry.alarm_bits = GOOD, "", 0, ""

    def _stamp(self, name: str) -> str:
        try:
            return Stamp.of(self.folder.path_of(name)).state
        except OSError:
            return ""

    def _read_through(self, name: str, model: Model | None) -> InputFile:
        """Read one file on its own, so that a fault in it cannot spoil the others' alarm list."""
        entry = InputFile(status=UNREADABLE, stamps={name: self._stamp(name)})
        try:
            table = open_table(self.folder.path_of(name), **self.job.reading)
            entry.stamps |= {self.folder.name_of(path): stamp for path, stamp in table.stamps}
            table = table if model is None else table_for(model, table)
            rows = usable = 0
            for block in Reading.within(table, self.job.memory, "reading").blocks(Progress(), ""):
                if model is not None:
                    points_of(model, table, block, block.usable)  # refuses what cannot be scored
                rows += len(block.values)
                usable += len(block.values) if block.usable is None else int(block.usable.sum())
        except Exception as error:  # a damaged file can make its format's library raise anything
            entry.problem = explain_failure(error)
        else:
            entry.status, entry.rows, entry.usable = GOOD if usable else EMPTY, rows, usable
        return entry
