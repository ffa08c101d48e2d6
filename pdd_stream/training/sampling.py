"""The first pass of every verb: count the usable rows, and keep a uniform sample of them.

Each row gets a random key from its position, and the rows with the lowest keys are kept. So the
sample is the same however the input is cut into blocks, files or tasks.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from pdd_stream.model.calibration import MIN_ALARMS
from pdd_stream.model.history_layout import IS_REPEAT, NUMBER, row_feature
from pdd_stream.model.intervals import number_groups
from pdd_stream.model.novelty import hash_categories
from pdd_stream.model.preprocessing import group_rows
from pdd_stream.runtime.cache import Arrays
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.sampling import row_keys
from pdd_stream.tables import Block, no_rows_error
from pdd_stream.tables.ids import factorize, pack_ids, unpack_ids
from pdd_stream.training.dependence import find_originals, hash_rows
from pdd_stream.training.options import Options
from pdd_stream.training.passes import TrainingData, usable_rows

# A larger sample would only tighten radii, and the rest of the rows get a pass of their own.
MAX_SAMPLE_ROWS = 2**19
# A temporal model samples stretches of consecutive rows, and scores them all for its threshold.
MAX_TEMPORAL_ROWS, STRETCH_ROWS = 2**17, 32
# A sample is trimmed when it outgrows its room by this factor.
OVERFLOW = 1.25
# The first guess at the share of rows to keep is this much too high, in case some are filtered.
GUESS_MARGIN = 1.5
MAX_PARTS = 1000
# The name of the only group when rows are not sampled by group.
UNGROUPED = ""


class Rows(NamedTuple):
    """Usable rows by ascending position. Sorted by key, they are in a random order."""

    raw: np.ndarray
    positions: np.ndarray
    keys: np.ndarray
    groups: np.ndarray  # hashes of the names; all 0 without a group column
    times: np.ndarray  # in seconds; NaN unless the index holds times

    @classmethod
    def from_block(cls, block: Block, raw: np.ndarray, rows: np.ndarray, keys: np.ndarray) -> Self:
        groups, times = np.zeros(len(rows)), np.full(len(rows), np.nan)
        if block.group is not None and len(rows):
            names, numbers = factorize(block.group[rows])
            groups = hash_categories(names)[numbers]
        if block.index is not None and block.index.dtype.kind == "M":
            times = (block.index[rows] - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        return cls(raw[rows], block.start + rows, keys, groups, times)

    @property
    def size(self) -> int:
        return len(self.positions)

    def select(self, which: np.ndarray | slice) -> "Rows":
        return Rows(*(array[which] for array in self))


def join_rows(parts: list[Rows]) -> Rows:
    return Rows(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass
class Sample:
    """Up to `room` rows, and at most `group_room` of a group. Groups get equal shares of the room.

    `counts` has the usable rows of each group, and `n_rows` counts skipped rows too. If
    `repeating` is set, rows are keyed by their values, so that copies are sampled together. Only
    the rows with these hashes, which repeat by nature, are still keyed by position. If
    `in_stretches`, a group's consecutive rows share their key.
    """

    room: int
    group_room: int
    per_group: bool
    seed: int
    repeating: np.ndarray | None = None
    in_stretches: bool = False
    cutoffs: dict[str, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    n_rows: int = 0
    _parts: list[Rows] = field(default_factory=list)

    @classmethod
    def empty(cls, data: TrainingData, options: Options, max_rows: int | None = None) -> Self:
        is_temporal = data.history.smoothing is not None
        if max_rows is None:
            # A third of the sample may set the threshold, for which a low rate takes many rows.
            wanted = 3 * round(MIN_ALARMS / options.rate)
            max_rows = min(
                max(wanted, MAX_TEMPORAL_ROWS if is_temporal else MAX_SAMPLE_ROWS),
                2 * MAX_SAMPLE_ROWS,
            )
        room = max(data.sample_room(data.n_raw_features), 1)
        return cls(room, max_rows, data.per_group, options.seed, in_stretches=is_temporal)

    @property
    def rows(self) -> Rows:
        if len(self._parts) > 1:
            self._parts = [join_rows(self._parts)]
        return self._parts[0]

    @property
    def size(self) -> int:
        return sum(part.size for part in self._parts)

    @property
    def total(self) -> int:
        """The number of usable rows, sampled or not."""
        return self.counts.total()

    def by_group(self) -> dict[str, np.ndarray]:
        """Return the numbers of each group's rows, by name."""
        if not self.per_group:
            return {UNGROUPED: np.arange(self.size)}
        rows_by_hash, names = dict(group_rows(self.rows.groups)), sorted(self.counts)
        found = (rows_by_hash.get(code, np.empty(0, np.int64)) for code in hash_categories(names))
        return dict(zip(names, found, strict=True))

    def add(self, block: Block, raw: np.ndarray, threads: Threads) -> np.ndarray:
        """Consider a block's rows, and return the positions of those that were taken."""
        keys = self._make_keys(block, raw)
        usable = slice(None) if block.usable is None else block.usable
        self.n_rows = block.start + len(raw)
        if self.per_group and block.group is not None:
            names, numbers = factorize(block.group)
            counts = zip(names, np.bincount(numbers[usable]).tolist(), strict=False)
            self.counts.update({name: rows for name, rows in counts if rows})
            wanted = keys < np.array([self.cutoffs.get(name, 1.0) for name in names])[numbers]
        else:
            self.counts[UNGROUPED] += len(keys[usable])
            wanted = keys < self.cutoffs.get(UNGROUPED, 1.0)
        rows = np.flatnonzero(wanted if block.usable is None else wanted & block.usable)
        if len(rows):
            self._keep([Rows.from_block(block, raw, rows, keys[rows])])
        return block.start + rows

    def fork(self) -> Self:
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
        keys, kept = self.rows.keys, np.ones(self.size, bool)
        for name, rows in self.by_group().items():
            if len(rows) > quota:
                self.cutoffs[name] = np.partition(keys[rows], quota)[quota]
                kept[rows] = keys[rows] < self.cutoffs[name]
        self._parts = [self.rows.select(kept)]

    def drop_features(self, columns: list[int]) -> None:
        self._parts = [self.rows._replace(raw=np.delete(self.rows.raw, columns, axis=1))]

    def to_arrays(self) -> Arrays:
        names = pack_ids(np.array(list(self.counts), object))
        counts = {"counts": np.array([*self.counts.values(), self.n_rows], np.int64)}
        return names | counts | (self.rows._asdict() if self._parts else {})

    def restore(self, saved: Arrays) -> None:
        *counts, self.n_rows = saved["counts"].tolist()
        self.counts = Counter(dict(zip(unpack_ids(saved).tolist(), counts, strict=True)))
        self._parts = [Rows(*(saved[name] for name in Rows._fields))] if "keys" in saved else []

    def _make_keys(self, block: Block, raw: np.ndarray) -> np.ndarray:
        if self.in_stretches:
            names, numbers = number_groups(block.group, len(raw))
            width = block.values.shape[1]
            stretches = row_feature(raw, width, NUMBER) // STRETCH_ROWS
            keys = hash_to_keys(hash_categories(names)[numbers], stretches, self.seed)
            # Repeats teach nothing, so they are the first to go when there is too little room.
            return np.where(row_feature(raw, width, IS_REPEAT) == 0, keys, np.nextafter(1.0, 0))
        keys = row_keys(block.start, len(raw), self.seed)
        if self.repeating is None:
            return keys
        hashes = hash_rows(raw, self.seed)
        return np.where(np.isin(hashes, self.repeating), keys, (hashes >> np.uint64(11)) / 2**53)

    def _keep(self, parts: list[Rows]) -> None:
        self._parts += parts
        if len(self._parts) > MAX_PARTS:
            self._parts = [self.rows]
        if self.size > OVERFLOW * min(self.room, self.group_room * len(self.counts)):
            self.trim()


def hash_to_keys(groups: np.ndarray, numbers: np.ndarray, seed: int) -> np.ndarray:
    """Return a uniform number in [0, 1) for each pair of a group's code and a number."""
    return (hash_rows(np.column_stack([groups, numbers]), seed) >> np.uint64(11)) / 2**53


def sample_rows(
    data: TrainingData, options: Options, max_rows: int | None = None, join_copies: bool = True
) -> Sample:
    """Draw a sample with at most `max_rows` of a group, or find it in the workdir.

    If it is not all the rows and shows copies, `join_copies` draws it again in a further pass, so
    that it holds all the copies of each of its rows, and a split can keep them on one side.
    """
    sample = Sample.empty(data, options, max_rows)

    def draw() -> Arrays:
        drawn = _draw(data, sample, data.known_rows)
        if join_copies and drawn.size < drawn.total:
            repeating = _find_repeating_rows(drawn, data.table.width)
            if repeating is not None:
                del drawn
                drawn = _draw(data, replace(sample, repeating=repeating), data.known_rows)
        return drawn.to_arrays()

    sample.restore(data.run.step("sample", draw))
    if not sample.total:
        raise no_rows_error(data.table)
    return sample


def read_first_rows(data: TrainingData, max_values: int = 2**17) -> Rows:
    """Return some consecutive usable rows from the start, which takes no whole pass."""
    room = data.sample_room(data.n_raw_features) // 4
    parts, wanted = [], max(min(max_values // data.n_raw_features, room), 2)
    for block, raw in data.blocks("checking the rows"):
        rows = usable_rows(block)[:wanted]
        parts.append(Rows.from_block(block, raw, rows, np.zeros(len(rows))))
        wanted -= len(rows)
        if not wanted:
            break
    if not any(part.size for part in parts):
        raise no_rows_error(data.table)
    return join_rows(parts)


def _draw(data: TrainingData, empty: Sample, expected_rows: int | None) -> Sample:
    sample, room = empty.fork(), min(empty.room, empty.group_room)
    # Tasks that start together learn no cutoff from each other, and would each keep a sample.
    if not expected_rows or data.per_group or not data.is_read_in_tasks:
        expected_rows = None
    else:
        sample.cutoffs[UNGROUPED] = GUESS_MARGIN * room / expected_rows
    first_cutoff = sample.cutoffs.get(UNGROUPED)
    data.reduce(sample, "sampling the rows")
    sample.trim()
    is_short = (
        sample.size < min(room, sample.total) and sample.cutoffs.get(UNGROUPED) == first_cutoff
    )
    if expected_rows and is_short:
        return _draw(data, empty, min(sample.total, expected_rows // 2))
    return sample


def _find_repeating_rows(sample: Sample, width: int) -> np.ndarray | None:
    """Return the hashes of the rows that repeat by nature, or None if no row is a mere copy."""
    raw = sample.rows.raw
    originals = find_originals(raw, width, sample.size / sample.total)
    if originals is None:
        return None
    hashes, counts = np.unique(
        hash_rows(raw, sample.seed)[np.unique(originals)], return_counts=True
    )
    # A thin sample shows too few of a row's copies, so some seem to be two observations.
    return hashes[counts > 2]


def _fair_share(counts: list[int], room: int) -> int:
    """Return the most rows that each group may keep, if smaller ones leave theirs to the others."""
    ascending = np.sort(np.array(counts, np.int64))
    before = np.cumsum(ascending) - ascending
    return int(((room - before) // np.arange(len(counts), 0, -1)).max(initial=0))
