"""The intake of a job with `model = "fit"`, which knows files by their bytes and their times."""

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from pdd_stream.features.codes import rows_by_number
from pdd_stream.model import Model
from pdd_stream.model.alarms.gaps import NO_TIME, has_times, microseconds
from pdd_stream.nightly.inputs.intake import Intake, modified
from pdd_stream.nightly.outputs.state import (
    DUPLICATE,
    EMPTY,
    GOOD,
    HELD,
    UNREADABLE,
    Contents,
    InputFile,
    Sighting,
    digest,
)
from pdd_stream.runtime.disk.checksums import file_checksum
from pdd_stream.runtime.errors import InputError
from pdd_stream.tables import Block, Table
from pdd_stream.tables.ids import coded

DAY = 86_400 * 10**6
# A time this far ahead of the clock is a slip, and must not push everything out of the window.
FUTURE = 30 * DAY
# So is one that lies this many days after most of its file, with nothing in between.
STRAY_DAYS = 3
# Groups beyond this many in a file are not machines, and are followed as one.
MOST_GROUPS = 5000
# A column has gone blank if it is so for this many of a group's last rows, and this share of them.
BLANK_ROWS, BLANK_SHARE = 10, 0.1
_DATE = re.compile(r"((?:19|20)\d\d)[-_/]?([01]\d)[-_/]?([0-3]\d)")


def groups_in(group: np.ndarray | None, rows: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Divide some row numbers by group. Without a group column, all belong to ""."""
    if group is None or not len(rows):
        return [("", rows)] if len(rows) else []
    names, numbers = coded(group[rows])
    return [(names[number], rows[own]) for number, own in rows_by_number(numbers)]


class _Sightings:
    """Notes each group's rows, times and blank columns while one file is read."""

    def __init__(self, needs_times: bool) -> None:
        self.needs_times, self.horizon = needs_times, int(time.time() * 1e6) + FUTURE
        self.groups: dict[str, Sighting] = {}
        self.blank_runs: dict[str, np.ndarray] = {}
        self.columns: Sequence[object] = ()
        self.days: Counter[int] = Counter()

    def see(self, table: Table, block: Block) -> None:
        if self.needs_times and not has_times(table):
            raise InputError(
                f"The window is a time, but the index {table.index_name!r} does not hold times; "
                "write them as 2026-03-05 14:30:00, or give the window as a count of files."
            )
        self.columns, times = table.column_labels, microseconds(block.index)
        if times is not None:
            days, counts = np.unique(times[times != NO_TIME] // DAY, return_counts=True)
            self.days.update(dict(zip(days.tolist(), counts.tolist(), strict=True)))
        group = None if table.recipe.channel_axis is not None else block.group
        for name, rows in groups_in(group, np.arange(len(block.values))):
            name = name if name in self.groups or len(self.groups) < MOST_GROUPS else ""
            seen = self.groups.setdefault(name, Sighting())
            seen.rows += len(rows)
            if times is not None:
                self._widen(seen, times[rows])
            if np.isnan(block.values[rows[-1]]).any():
                filled = ~np.isnan(block.values[rows[::-1]])
                longer = self.blank_runs.get(name, 0) + len(rows)
                self.blank_runs[name] = np.where(filled.any(axis=0), filled.argmax(axis=0), longer)
            else:
                self.blank_runs.pop(name, None)

    def _widen(self, seen: Sighting, times: np.ndarray) -> None:
        times = np.append(
            times, [one for one in (seen.first, seen.last) if one is not None] or NO_TIME
        )
        if len(times := times[times != NO_TIME]):
            times = past if len(past := times[times <= self.horizon]) else times
            seen.first, seen.last = int(times.min()), int(times.max())

    def _end(self) -> int | None:
        """The end of the last day before any stray times, if there are some."""
        rows, half = 0, self.days.total() / 2
        for day, following in pairwise(sorted(self.days)):
            if (rows := rows + self.days[day]) > half and following - day >= STRAY_DAYS:
                return (day + 1) * DAY - 1
        return None

    def result(self) -> dict[str, Sighting]:
        if (end := self._end()) is not None:
            for seen in self.groups.values():
                if seen.first is not None and seen.last is not None:
                    seen.first, seen.last = min(seen.first, end), min(seen.last, end)
        for name, runs in self.blank_runs.items():
            least = max(BLANK_ROWS, BLANK_SHARE * self.groups[name].rows)
            self.groups[name].blank = [
                str(self.columns[at]) for at in np.flatnonzero(runs >= least).tolist()
            ]
        return self.groups


@dataclass
class Deliveries(Intake):
    """Once stock is taken, `present` goes by what the files hold, not by when they were written."""

    checksums: dict[str, str] = field(default_factory=dict)
    # Whose verdict stands for the bytes with each checksum.
    owners: dict[str, str] = field(default_factory=dict)

    def take_stock(self, current: Model | None, warn: Callable[[str], None]) -> Model | None:
        for name, entry in self.state.files.items():
            if entry.contents is not None and entry.status in (GOOD, EMPTY):
                self.owners[entry.contents.checksum] = name
        model = super().take_stock(current, warn)
        self.present.sort(key=self._age(), reverse=True)
        arrived = set(self.new)
        self.new = [name for name in reversed(self.present) if name in arrived]
        return model

    def contents(self, name: str) -> Contents:
        found = self.state.files[name].contents
        assert found is not None
        return found

    def newest(self) -> int | None:
        """The latest time in any file that has rows to learn from."""
        lasts = (self.contents(name).last for name in self.with_status(GOOD, self.present))
        return max((one for one in lasts if one is not None), default=None)

    def start(self) -> int | None:
        """The earliest time in a window of time. Just after a pause it keeps the days before."""
        if (span := self.job.span) is None or (end := self.newest()) is None:
            return None
        good = self.with_status(GOOD, self.present)
        files = [(self.contents(one).last or end, self.state.files[one].usable) for one in good]
        paused = max((last for last, _ in files if last <= end - span), default=end)
        now, before = (
            sum(rows for last, rows in files if stop - span < last <= stop)
            for stop in (end, paused)
        )
        # Under half a day's rows are too few to replace a model.
        return (paused if 2 * now < before * min(DAY / span, 0.5) else end) + 1 - span

    def window(self) -> list[str]:
        if (start := self.start()) is None:
            return super().window()
        good = self.with_status(GOOD, self.present)
        inside = [name for name in good if (self.contents(name).last or start) >= start]
        return self.present[: self.present.index(inside[-1]) + 1]

    def _room(self) -> int:
        return len(self.present)  # only reading a file tells how old it is

    def _age(self) -> Callable[[str], tuple[object, ...]]:
        """Order files by their times, else by dates or numbers in their names, else as written."""
        files, names = self.state.files, self.present
        contents = {name: one for name in names if (one := name in files and files[name].contents)}
        written = {name: modified(self.folder.path_of(name)) for name in names}
        written |= {name: one.modified for name, one in contents.items()}
        lasts = {name: one.last for name, one in contents.items() if one.last is not None}
        if lasts:
            # A file without times goes with the latest of those that were written before it.
            last = min(lasts.values())
            for name in sorted(names, key=lambda name: (written[name], name not in lasts)):
                last = max(last, lasts.get(name, last))
                lasts.setdefault(name, last)
            return lambda name: (lasts[name], written[name], name)
        good = self.with_status(GOOD, names)
        if all(map(_DATE.search, good)):
            return lambda name: (_DATE.findall(name)[-1:], written[name], name)
        if len({re.sub(r"\d+", "0", name) for name in good}) == 1:
            return lambda name: (list(map(int, re.findall(r"\d+", name))), name)
        return lambda name: (written[name], name)

    def _recognised(self, name: str, unchanged: InputFile | None) -> InputFile | None:
        if unchanged is not None and unchanged.status != DUPLICATE:
            # There is no drift gate, but what one held earlier stays out until it is accepted.
            return unchanged
        stamp = {name: self._stamp(name)}
        checksum = unchanged.contents.checksum if unchanged and unchanged.contents else None
        self.checksums[name] = checksum = checksum or self._checksum(name)
        if (owner := self.owners.get(checksum)) is None:
            return None
        entry = self.state.files.get(owner) or self.known[owner]
        if entry.contents is None or entry.contents.checksum != checksum:
            entry = self.known[owner]
        others = {path: state for path, state in entry.stamps.items() if path != owner}
        if any(self._stamp(path) != state for path, state in others.items()):
            return None
        if owner != name and owner in self.present and self._still_holds(owner, checksum):
            contents = Contents(checksum=checksum, run=self.state.runs, modified=0)
            return InputFile(status=DUPLICATE, stamps=stamp, contents=contents)
        self.owners[checksum] = name
        return replace(entry, stamps=stamp | others)

    def _still_holds(self, name: str, checksum: str) -> bool:
        entry = self.state.files.get(name) or self.known[name]
        if entry.contents is not None and self.is_unchanged(entry):
            return entry.contents.checksum == checksum
        return self._checksum(name) == checksum

    def _verdict(
        self, name: str, old: InputFile | None, model: Model | None, wanted: bool, stale: bool
    ) -> InputFile:
        # A job that used condense until now has yet to look at its files in this way.
        stale |= old is not None and old.contents is None
        if old is not None and old.status == HELD and old.contents is None:
            entry = self._read_through(name, model)
            return replace(old, contents=entry.contents) if entry.status == GOOD else entry
        entry = super()._verdict(name, old, model, wanted, stale)
        if old is not None and entry is not old and entry.contents and name not in self.new:
            before = old.contents or replace(entry.contents, severe_bits=old.alarm_bits)
            entry.contents = replace(before, groups=entry.contents.groups)
        return entry

    def _read_through(
        self, name: str, model: Model | None, see: Callable[[Table, Block], None] | None = None
    ) -> InputFile:
        checksum = self.checksums.get(name) or self._checksum(name)
        watch = _Sightings(needs_times=self.job.span is not None)
        entry = super()._read_through(name, model, watch.see)
        if entry.status != UNREADABLE:
            entry.contents = Contents(
                checksum=checksum,
                run=self.state.runs,
                modified=modified(self.folder.path_of(name)),
                groups=watch.result(),
            )
            self.owners[checksum] = name
        return entry

    def _checksum(self, name: str) -> str:
        path = Path(self.folder.path_of(name))
        try:
            files = sorted(one for one in path.rglob("*") if one.is_file()) or [path]
            # Folders such as machine=7 are part of what a file says.
            keys = [part for part in Path(name).parts[:-1] if "=" in part]
            places = [os.fspath(one.relative_to(path)) for one in files]
            return digest([keys, places, list(map(file_checksum, files))])
        except OSError:
            return ""  # reading it will say why
