"""The first pass: count the rows, and keep all of them or a uniform sample of each group."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from pdd_stream.features.codes import codes_of, rows_by_number
from pdd_stream.fitting.limits import Limits
from pdd_stream.fitting.source import Passes
from pdd_stream.runtime.disk.workdir import Arrays
from pdd_stream.runtime.sampling import row_keys
from pdd_stream.runtime.threads import Threads
from pdd_stream.tables import Block
from pdd_stream.tables.ids import coded, pack_ids, unpack_ids

# A sample is trimmed when it outgrows its room by this factor. The first guess at the share of
# rows to keep is generous by the second, in case some are filtered out.
SLACK, GENEROSITY = 1.25, 1.5
EVERY_ROW = ""


class Rows(NamedTuple):
    """Usable rows by ascending position. Sorted by key, they are in a random order."""

    cells: np.ndarray
    positions: np.ndarray
    keys: np.ndarray
    groups: np.ndarray  # codes; all 0 without a group column

    def picked(self, which: np.ndarray) -> "Rows":
        return Rows(*(array[which] for array in self))


@dataclass
class Sample:
    """The rows with the lowest keys. Under `per_group` each group gets an equal share of the room.

    `counts` has the usable rows of each group, or of `EVERY_ROW`.
    """

    room: int
    group_room: int
    per_group: bool
    seed: int
    cutoffs: dict[str, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    n_rows: int = 0
    _parts: list[Rows] = field(default_factory=list)

    @property
    def rows(self) -> Rows:
        if len(self._parts) > 1:
            self._parts = [Rows(*map(np.concatenate, zip(*self._parts, strict=True)))]
        return self._parts[0]

    @property
    def held(self) -> int:
        return sum(len(part.keys) for part in self._parts)

    def by_group(self) -> dict[str, np.ndarray]:
        """The numbers of each group's rows, by name."""
        if not self.per_group:
            return {EVERY_ROW: np.arange(self.held)}
        own, names = dict(rows_by_number(self.rows.groups)), sorted(self.counts)
        none = np.empty(0, np.int64)
        return {
            name: own.get(code, none) for name, code in zip(names, codes_of(names), strict=True)
        }

    def add(self, block: Block, cells: np.ndarray, threads: Threads) -> np.ndarray:
        """Return the positions of the rows that were taken."""
        keys = row_keys(block.start, len(cells), self.seed)
        usable = slice(None) if block.usable is None else block.usable
        self.n_rows = block.start + len(cells)
        if self.per_group and block.group is not None:
            names, numbers = coded(block.group)
            for name, rows in zip(names, np.bincount(numbers[usable]).tolist(), strict=False):
                if rows:
                    self.counts[name] += rows
            wanted = keys < np.array([self.cutoffs.get(name, 1.0) for name in names])[numbers]
        else:
            self.counts[EVERY_ROW] += len(keys[usable])
            wanted = keys < self.cutoffs.get(EVERY_ROW, 1.0)
        rows = np.flatnonzero(wanted if block.usable is None else wanted & block.usable)
        codes = np.zeros(len(rows))
        if block.group is not None and len(rows):
            names, numbers = coded(block.group[rows])
            codes = codes_of(names)[numbers]
        if len(rows):
            self._keep([Rows(cells[rows], block.start + rows, keys[rows], codes)])
        return block.start + rows

    def fresh(self) -> Self:
        return replace(self, cutoffs=dict(self.cutoffs), counts=Counter(), _parts=[])

    def merge(self, later: Self) -> None:
        self.counts.update(later.counts)
        self.n_rows = later.n_rows
        self._keep(later._parts)

    def trim(self) -> None:
        """Keep what there is room for. The quota can only fall, so it never matters when."""
        quota = min(_fair_share(list(self.counts.values()), self.room), self.group_room)
        if max(self.counts.values(), default=0) <= quota or not self._parts:
            return
        keys, kept = self.rows.keys, np.ones(self.held, bool)
        for name, own in self.by_group().items():
            if len(own) > quota:
                self.cutoffs[name] = np.partition(keys[own], quota)[quota]
                kept[own] = keys[own] < self.cutoffs[name]
        self._parts = [self.rows.picked(kept)]

    def without_cells(self, columns: list[int]) -> None:
        self._parts = [self.rows._replace(cells=np.delete(self.rows.cells, columns, axis=1))]

    def saved(self) -> Arrays:
        names = pack_ids(np.array(list(self.counts), object))
        counts = {"counts": np.array([*self.counts.values(), self.n_rows], np.int64)}
        return names | counts | (self.rows._asdict() if self._parts else {})

    def restore(self, saved: Arrays) -> None:
        *counts, self.n_rows = saved["counts"].tolist()
        self.counts = Counter(dict(zip(unpack_ids(saved).tolist(), counts, strict=True)))
        self._parts = [Rows(*(saved[name] for name in Rows._fields))] if "keys" in saved else []

    def _keep(self, parts: list[Rows]) -> None:
        self._parts += parts
        room = min(self.room, self.group_room * len(self.counts))
        if len(self._parts) > 1000:
            self._parts = [self.rows]
        if self.held > SLACK * room:
            self.trim()


def empty_sample(limits: Limits, seed: int, most: int | None = None) -> Sample:
    wanted = most or limits.group_rows
    return Sample(limits.sample_rows(limits.cells), wanted, limits.per_group, seed)


def draw(source: Passes, seed: int, most: int | None = None) -> Sample:
    """Sample the source, with at most `most` rows of a group, or find its sample in the workdir."""
    limits, empty = source.limits, empty_sample(source.limits, seed, most)
    room = min(empty.room, empty.group_room)

    def drawn(usable: int | None) -> Sample:
        sample = empty.fresh()
        # Tasks that start together learn no cutoff from each other, and would each keep a sample.
        if usable and not limits.per_group and source.in_tasks:
            sample.cutoffs[EVERY_ROW] = GENEROSITY * room / usable
        source.feed(sample, "sampling the rows", limits.cells)
        sample.trim()
        if usable and not limits.per_group and sample.held < min(room, sample.counts.total()):
            return drawn(min(sample.counts.total(), usable // 2))
        return sample

    empty.restore(source.run.step("sample", lambda: drawn(source.known_rows).saved()))
    return empty


def _fair_share(counts: list[int], room: int) -> int:
    """The most rows that each group may keep, if those with fewer leave theirs to the others."""
    ascending = np.sort(np.array(counts, np.int64))
    before = np.cumsum(ascending) - ascending
    return int(((room - before) // np.arange(len(counts), 0, -1)).max(initial=0))
