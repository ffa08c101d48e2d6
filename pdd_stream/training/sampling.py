"""The pass that counts the usable rows of an input, and keeps a uniform sample of them.

Each row gets a random key from its position, and the rows with the lowest keys are kept. So the
sample is the same however the input is cut into blocks, files or tasks.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from pdd_stream.model.calibration import MIN_ALARMS
from pdd_stream.model.features import IS_REPEAT, NUMBER, hash_categories, row_feature
from pdd_stream.model.intervals import number_groups
from pdd_stream.runtime.arrays import group_rows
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
# `coreset` and `deduplicate` fit only a scale on their sample.
SMALL_SAMPLE_ROWS = 20_000
# For them, a long table with nothing to count is sampled from so many short runs, to save a pass.
MIN_ROWS_TO_SKIM, SKIMMED_RUNS, RUN_ROWS = 2**22, 2500, 8
# A sample is trimmed when it outgrows its room by this factor.
OVERFLOW = 1.25
# The first guess at the share of rows to keep is this much too high if some may be filtered or
# sampled together, and otherwise by so many standard deviations.
GUESS_MARGIN, GUESS_DEVIATIONS = 1.5, 6
MAX_PARTS = 1000
# The name of the only group or class of a table that has none.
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

    def has(self, positions: np.ndarray) -> np.ndarray:
        """Tell whether each position is among these rows. `np.isin` would sort them all again."""
        find = self.positions.searchsorted
        return find(positions, "right") > find(positions, "left")

    def select(self, which: np.ndarray | slice) -> "Rows":
        return Rows(*(array[which] for array in self))


def join_rows(parts: list[Rows]) -> Rows:
    return Rows(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass
class Sample:
    """Up to `room` rows, and at most `group_room` of a group. Groups get equal shares of the room.

    Attributes:
        in_stretches: Whether a group's consecutive rows share their key.
        repeating: If set, rows are keyed by their values, so that copies are sampled together.
            Only the rows with these hashes, which repeat by nature, are still keyed by position.
        cutoffs: For each group, the key from which rows are no longer kept.
        counts, weights: The number and the weight of the usable rows of each group under
            `per_group`, and otherwise of each value of the `by` column.
        n_rows: The number of rows, including those that were skipped.
    """

    room: int
    group_room: int
    per_group: bool
    seed: int
    in_stretches: bool
    repeating: np.ndarray | None = None
    cutoffs: dict[str, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    weights: Counter[str] = field(default_factory=Counter)
    n_rows: int = 0
    _parts: list[Rows] = field(default_factory=list)

    @classmethod
    def empty(cls, data: TrainingData, options: Options) -> Self:
        # A third of the sample may set the threshold, for which a low rate takes many rows.
        usual = MAX_TEMPORAL_ROWS if data.is_temporal else MAX_SAMPLE_ROWS
        max_rows = min(max(usual, 3 * round(MIN_ALARMS / options.rate)), 2 * MAX_SAMPLE_ROWS)
        room = max(data.sample_room(data.n_raw_features), 1)
        return cls(room, max_rows, data.per_group, options.seed, data.is_temporal)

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
        groups = np.concatenate([part.groups for part in self._parts])
        rows_by_hash, names = dict(group_rows(groups)), sorted(self.counts)
        found = (rows_by_hash.get(code, np.empty(0, np.int64)) for code in hash_categories(names))
        return dict(zip(names, found, strict=True))

    def add(self, block: Block, raw: np.ndarray, threads: Threads) -> np.ndarray:
        """Consider a block's rows, and return the positions of those that were taken."""
        names, numbers = number_groups(block.group if self.per_group else block.by, len(raw))
        self._count(block, names, numbers)
        keys, cutoffs = self._make_keys(block, raw), self.cutoffs.get(UNGROUPED, 1.0)
        if self.per_group:
            cutoffs = np.array([self.cutoffs.get(name, 1.0) for name in names])[numbers]
        wanted = keys < cutoffs
        rows = np.flatnonzero(wanted if block.usable is None else wanted & block.usable)
        if len(rows):
            self._keep([Rows.from_block(block, raw, rows, keys[rows])])
        return block.start + rows

    def fork(self) -> Self:
        cutoffs = dict(self.cutoffs)
        return replace(self, cutoffs=cutoffs, counts=Counter(), weights=Counter(), _parts=[])

    def merge(self, later: Self) -> None:
        self.counts.update(later.counts)
        self.weights.update(later.weights)
        self.n_rows = later.n_rows
        self._keep(later._parts)

    def trim(self) -> None:
        """Keep what there is room for. The quota can only fall, so it never matters when."""
        sizes = list(self.counts.values()) if self.per_group else [self.total]
        quota = min(_fair_share(sizes, self.room), self.group_room)
        if max(sizes, default=0) <= quota or not self._parts:
            return
        keys, kept = np.concatenate([part.keys for part in self._parts]), np.ones(self.size, bool)
        for name, rows in self.by_group().items():
            if len(rows) > quota:
                self.cutoffs[name] = np.partition(keys[rows], quota)[quota]
                kept[rows] = keys[rows] < self.cutoffs[name]
        # Part by part, each copy can take the memory that the one before it has freed.
        ends = np.cumsum([part.size for part in self._parts])
        for number, mask in enumerate(np.split(kept, ends[:-1])):
            if not mask.all():
                self._parts[number] = self._parts[number].select(np.flatnonzero(mask))

    def drop_features(self, columns: list[int]) -> None:
        self._parts = [self.rows._replace(raw=np.delete(self.rows.raw, columns, axis=1))]

    def draw_or_resume(self, data: TrainingData, draw: Callable[[], "Sample"]) -> Self:
        """Fill this empty sample from the workdir, or else with the rows that `draw` returns."""

        def save() -> Arrays:
            drawn = draw()
            if not drawn.total:
                raise no_rows_error(data.table)
            sums = {
                "counts": np.array([*drawn.counts.values(), drawn.n_rows]),
                "weights": np.array([drawn.weights[name] for name in drawn.counts], float),
            }
            return pack_ids(np.array(list(drawn.counts), object)) | sums | drawn.rows._asdict()

        saved = data.run.step("sample", save)
        names, (*counts, self.n_rows) = unpack_ids(saved).tolist(), saved["counts"].tolist()
        self.counts.update(dict(zip(names, counts, strict=True)))
        self.weights.update(dict(zip(names, saved["weights"].tolist(), strict=True)))
        self._parts = [Rows(*(saved[name] for name in Rows._fields))]
        return self

    def _count(self, block: Block, names: list[str], numbers: np.ndarray) -> None:
        usable = slice(None) if block.usable is None else block.usable
        self.n_rows, numbers = block.start + len(numbers), numbers[usable]
        counts = np.bincount(numbers) if len(names) > 1 else np.array([len(numbers)])
        weights = counts if block.weights is None else np.bincount(numbers, block.weights[usable])
        for name, count, weight in zip(names, counts.tolist(), weights.tolist(), strict=False):
            if count:
                self.counts[name] += count
                self.weights[name] += weight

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
        return np.where(np.isin(hashes, self.repeating), keys, _to_keys(hashes))

    def _keep(self, parts: list[Rows]) -> None:
        self._parts += parts
        if len(self._parts) > MAX_PARTS:
            self._parts = [self.rows]
        n_groups = len(self.counts) if self.per_group else 1
        if self.size > OVERFLOW * min(self.room, self.group_room * n_groups):
            self.trim()


def sample_rows(data: TrainingData, options: Options) -> Sample:
    """Draw the sample that a model is made from, or find it in the workdir.

    If it is not all the rows and shows copies, it is drawn again in a further pass, so that it
    holds all the copies of each of its rows, and a split can keep them on one side.
    """
    empty = Sample.empty(data, options)

    def draw() -> Sample:
        sample = _draw(data, empty, data.known_rows)
        repeating = _find_repeating_rows(sample, data.table.width)
        if repeating is None:
            return sample
        del sample
        return _draw(data, replace(empty, repeating=repeating), data.known_rows)

    return empty.draw_or_resume(data, draw)


def sample_few_rows(data: TrainingData, options: Options) -> Sample:
    """Draw a sample that is just enough to fit a scale, or find it in the workdir."""
    empty, table = replace(Sample.empty(data, options), group_room=SMALL_SAMPLE_ROWS), data.table
    has_only_numbers = not (table.category_names or {"by", "weights"} & set(table.id_names))
    if has_only_numbers and table.keeps_every_row and (table.known_rows or 0) >= MIN_ROWS_TO_SKIM:
        return empty.draw_or_resume(data, lambda: _skim(data, empty))
    return empty.draw_or_resume(data, lambda: _draw(data, empty))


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


def hash_to_keys(groups: np.ndarray, numbers: np.ndarray, seed: int) -> np.ndarray:
    """Return a uniform number in [0, 1) for each pair of a group's code and a number."""
    return _to_keys(hash_rows(np.column_stack([groups, numbers]), seed))


def _to_keys(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(11)) / 2**53


def _draw(data: TrainingData, empty: Sample, expected_rows: int | None = None) -> Sample:
    """Make the pass. If it took fewer rows than it should, because of a guess, make it again."""
    sample, room, guess = empty.fork(), min(empty.room, empty.group_room), None
    # Tasks that start together learn no cutoff from each other, and would each keep a sample.
    if expected_rows and data.is_read_in_tasks and not data.per_group:
        is_even = empty.repeating is None and all(table.keeps_every_row for table in data.tables)
        margin = 1 + GUESS_DEVIATIONS / math.sqrt(room) if is_even else GUESS_MARGIN
        sample.cutoffs[UNGROUPED] = guess = margin * room / expected_rows
    data.collect(sample, "sampling the rows")
    sample.trim()
    is_short = sample.size < min(room, sample.total)
    if expected_rows and guess and is_short and sample.cutoffs[UNGROUPED] == guess:
        return _draw(data, empty, min(sample.total, expected_rows // 2))
    return sample


def _skim(data: TrainingData, empty: Sample) -> Sample:
    """Sample a table of plain numbers, all usable, without reading most of it."""
    sample, n_rows, rng = empty.fork(), data.known_rows or 0, np.random.default_rng(empty.seed)
    for start in np.unique(rng.integers(n_rows // RUN_ROWS, size=SKIMMED_RUNS)) * RUN_ROWS:
        block = data.table.read(int(start), int(start) + RUN_ROWS, ids=())
        sample.add(block, block.values, data.run.threads)
    sample.counts[UNGROUPED] = sample.weights[UNGROUPED] = sample.n_rows = n_rows
    sample.trim()
    return sample


def _find_repeating_rows(sample: Sample, width: int) -> np.ndarray | None:
    """Return the hashes of the rows that repeat by nature, or None if the sample will do as is."""
    if sample.size == sample.total:
        return None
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
