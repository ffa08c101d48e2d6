"""The input files: finding them, reading the new ones through, and scoring them."""

import glob
import os
import re
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np

from pdd_stream.model import Model, ScoreChunk
from pdd_stream.model.reading import Reading, describer, points_of, table_for
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.inputs.opener import Opener
from pdd_stream.nightly.outputs.folder import Folder
from pdd_stream.nightly.outputs.state import (
    EMPTY,
    GOOD,
    HELD,
    UNREAD,
    UNREADABLE,
    InputFile,
    State,
    as_stored,
)
from pdd_stream.results import write_scores
from pdd_stream.runtime.disk.stamps import Stamp
from pdd_stream.runtime.errors import InputError, MissingFileError
from pdd_stream.runtime.messages import explain_failure
from pdd_stream.runtime.progress import Progress
from pdd_stream.tables import Block, Table, no_rows_error

# A folder that has been away for so many runs with new files is taken to be gone for good.
PATIENCE = 7
_is_dated = re.compile(r"(19|20)\d\d").search

Observer = Callable[[ScoreChunk, np.ndarray], None]


def find_inputs(job: Job) -> list[str]:
    """Return the paths that the job's patterns match, newest first."""
    if job.arrived is not None:
        return list(reversed(job.arrived))
    folder, found = Folder(job.output), set()
    for pattern in map(os.path.expanduser, job.input):
        literal = os.path.lexists(job.base / pattern)
        matches = [pattern] if literal else glob.glob(pattern, root_dir=job.base, recursive=True)
        found |= {os.path.normpath(job.base / match) for match in matches}
    found.discard(os.path.normpath(job.feedback_path))
    paths = [path for path in found if not (folder.owns(path) or job.workdir in Path(path).parents)]
    return sorted(paths, key=lambda path: (modified(path), path), reverse=True)


def modified(path: str) -> float:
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
    # Those among the new that were held under other reading keys.
    retried: list[str] = field(default_factory=list)
    # The verdicts as the last run left them, and whether a folder has come back since.
    known: dict[str, InputFile] = field(default_factory=dict)
    has_returned: bool = False

    def __post_init__(self) -> None:
        self.opener = Opener(self.job)

    def take_stock(self, current: Model | None, warn: Callable[[str], None]) -> Model | None:
        """Read through what is new or changed, and try again what could not be read.

        Return the current model, unless the job has been told to read other columns since.
        """
        state, paths = self.state, find_inputs(self.job)
        self.present = [self.folder.name_of(path) for path in paths]
        self.known, state.files = state.files, {}
        if not paths:
            state.files = self.known
            raise MissingFileError(
                f"No file matches {', '.join(self.job.input)} from {self.job.base}; check the "
                "pattern, and that the disk is mounted."
            )
        reading = as_stored(self.job.reading)
        before = state.reading if state.reading is not None else self._published_reading()
        state.reading, model = reading, self._choose_columns(current)
        if model is not current:
            warn("The job now reads other columns, so new files cannot be scored.")
        if before != reading:
            state.to_judge = [name for name, one in self.known.items() if one.status == HELD]
        room = self._room()
        for name, path in zip(self.present, paths, strict=True):
            entry = self.known.get(name)
            same = entry is not None and self.is_unchanged(entry)
            if not same and 0 <= time.time() - modified(path) < self.job.settle_seconds:
                self.unsettled.append(name)
                if entry is not None:
                    state.files[name] = entry
                continue
            entry = self._recognised(name, entry if same else None)
            if not self.known and room <= 0:
                entry = InputFile(status=UNREAD, stamps={name: self._stamp(name)})
            else:
                entry = self._verdict(name, entry, model, room > 0, before != reading)
            state.files[name] = entry
            room -= entry.status == GOOD
        self.new.sort()
        state.to_judge = [name for name in state.to_judge if name not in self.new]
        self._keep_what_is_away()
        return model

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

    def score(
        self, model: Model, names: list[str], table: Table, *observers: Observer, **options: Any
    ) -> None:
        """Write the alarms of the files that make up `table`, and note them in each one's entry."""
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
            for observer in observers:
                observer(chunk, alarm)

        options |= {"only_rejected": True, "min_run": self.job.min_run, "locate": True}
        write_scores(model, table, observe=observe, **options)
        for number, entry in enumerate(entries):
            entry.rejected = int(rejected[number])
            entry.set_alarms(alarms[edges[number] : edges[number + 1]])

    def blocks(self, table: Table) -> Iterator[Block]:
        return Reading.within(table, self.job.memory, "reading").blocks(Progress(), "")

    def accept(self, path: str) -> None:
        """Take every row of a file as normal, on the operator's word."""
        entry = self.state.files.get(name := self.folder.name_of(path))
        if entry is None or name in self.unsettled:
            raise InputError(f"{path} is still being written; accept it once it has settled.")
        if entry.status in (GOOD, HELD):
            entry.status, entry.problem, entry.alarms, entry.alarm_bits = GOOD, "", 0, ""
            if entry.contents is not None:
                entry.contents.severe_bits = entry.contents.later_bits = ""

    def _room(self) -> int:
        """How many good files are worth reading, from the newest on."""
        return self.job.window or len(self.present)

    def _recognised(self, name: str, unchanged: InputFile | None) -> InputFile | None:
        """The verdict that stands for a file, if there is one."""
        if unchanged is not None and unchanged.contents is not None:
            # The job had `model = "fit"`, and learned what was not severe.
            status = unchanged.status if unchanged.status in (GOOD, EMPTY) else UNREAD
            return replace(unchanged, contents=None, status=status)
        return unchanged

    def _verdict(
        self, name: str, old: InputFile | None, model: Model | None, wanted: bool, stale: bool
    ) -> InputFile:
        """`stale` says that the `old` verdict was reached under other reading keys."""
        if old is None:
            self.new.append(name)
            return self._read_through(name, model)
        is_retried = name in self.state.to_judge and old.status == HELD and model is not None
        is_open = wanted and old.status in (UNREADABLE, UNREAD)
        if not (is_retried or is_open or (stale and old.status in (GOOD, EMPTY))):
            return old
        entry = self._read_through(name, model)
        if old.status == entry.status == GOOD and old.rows == entry.rows:
            # Scoring it again would repeat its alarms, with a model that has learned it.
            entry.rejected, entry.alarms = old.rejected, old.alarms
            entry.alarm_bits = old.alarm_bits
        elif old.status != entry.status or entry.status == GOOD:
            self.new.append(name)
            self.retried += [name] * is_retried
        return entry

    def _published_reading(self) -> dict[str, Any] | None:
        return self.state.published.reading if self.state.published else None

    def _choose_columns(self, model: Model | None) -> Model | None:
        """Keep the model's columns while the keys stand. Return the model if it can score."""
        if model is not None and self._published_reading() == as_stored(self.job.reading):
            self.opener = Opener(self.job, model.recipe)
            if model.recipe.mixed == (self.job.model == "fit"):
                return model
        self.opener = Opener(self.job).chosen_from(self.present[: self._room()])
        if model is None or (recipe := self.opener.recipe) is None:
            return model
        wanted = (*model.recipe.columns, *model.recipe.categories)
        if model.recipe.names is None or recipe.names is None:
            return model if model.width == recipe.width else None
        return model if {*wanted} <= {*recipe.columns, *recipe.categories} else None

    def _keep_what_is_away(self) -> None:
        """Hold on to the verdicts in a folder that has vanished with files that were learned."""
        state, names = self.state, list(self.known)
        learned = {name for name, _ in state.published.files} if state.published else set()
        folders = {os.path.dirname(name) for name in self.present}
        moved = {
            _likeness(name, one) for name, one in state.files.items() if name not in self.known
        }
        last_kept = max((at for at, name in enumerate(names) if name in state.files), default=-1)
        away: dict[str, int] = {}
        for at, name in enumerate(names):
            folder = os.path.dirname(name)
            path = self.folder.path_of(name)
            if folder in folders or os.path.lexists(path) or not _could_match(self.job, path):
                continue
            is_moved = _likeness(name, self.known[name]) in moved
            # Clearing away the oldest of some dated folders is housekeeping.
            has_expired = at > last_kept and _is_dated(folder)
            if folder in state.away or (name in learned and not (is_moved or has_expired)):
                away[folder] = state.away.get(folder, 0) + bool(self.new)
        self.has_returned = not folders.isdisjoint(state.away)
        state.away = {folder: runs for folder, runs in away.items() if runs <= PATIENCE}
        state.files |= {
            name: one for name, one in self.known.items() if os.path.dirname(name) in state.away
        }

    def _stamp(self, name: str) -> str:
        try:
            return Stamp.of(self.folder.path_of(name)).state
        except OSError:
            return ""

    def _read_through(
        self, name: str, model: Model | None, see: Callable[[Table, Block], None] | None = None
    ) -> InputFile:
        """Read one file on its own, so that a fault in it cannot spoil the others' alarm list."""
        entry = InputFile(status=UNREADABLE, stamps={name: self._stamp(name)})
        try:
            table = self.opener.announced(name)
            entry.stamps |= {self.folder.name_of(path): stamp for path, stamp in table.stamps}
            scored = table if model is None else table_for(model, table)
            if model is not None and scored.side_names != table.side_names:
                # The model supplies an index or a group that the job no longer has.
                for block in self.blocks(scored):
                    _refuse_what_cannot_be_scored(model, scored, block)
                model, scored = None, table
            rows = usable = 0
            for block in self.blocks(scored):
                if model is not None:
                    _refuse_what_cannot_be_scored(model, scored, block)
                if see is not None:
                    see(scored, block)
                rows += len(block.values)
                usable += len(block.values) if block.usable is None else int(block.usable.sum())
            if rows and not usable and see is None:
                self._refuse_blank(table)
        except Exception as error:  # a damaged file can make its format's library raise anything
            entry.problem = explain_failure(error)
        else:
            entry.status, entry.rows, entry.usable = GOOD if usable else EMPTY, rows, usable
        return entry

    def _refuse_blank(self, table: Table) -> None:
        """A day that `where` leaves empty is fine, but not one that is lost to missing values."""
        with_gaps = table.reopened(replace(table.options, missing=None)).mixed()
        for block in self.blocks(with_gaps):
            if block.usable is None or block.usable.any():
                raise no_rows_error(table)


def _could_match(job: Job, path: str) -> bool:
    """Whether the job still asks for a file that is not there. In doubt, it does."""
    whole = (os.path.normpath(job.base / os.path.expanduser(one)) for one in job.input)
    # Brackets may be a set of letters or part of a name, and ** may stand for no folder at all.
    return any(fnmatch(path, re.sub(r"\[.*?]|\*\*[/\\]", "*", one)) for one in whole)


def _likeness(name: str, entry: InputFile) -> object:
    """What a file keeps when it is moved to another folder."""
    return entry.contents.checksum if entry.contents else (Path(name).name, entry.stamps[name])


def _refuse_what_cannot_be_scored(model: Model, table: Table, block: Block) -> None:
    if model.rule == "ball":
        points_of(model, table, block, block.usable)
    elif len(values := block.values if block.usable is None else block.values[block.usable]):
        rows = None if block.usable is None else np.flatnonzero(block.usable)
        transform, width = model.transform, model.width
        if transform.divisor is not None and transform.centre is not None:
            own = {"centre": transform.centre[:width], "divisor": transform.divisor[:width]}
            transform = replace(transform, **own)
        transform.apply(np.where(values == values, values, 1), describer(table, block, rows))
