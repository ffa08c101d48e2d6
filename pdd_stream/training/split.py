"""Which rows a model learns from, and which are kept from it to choose theta and the threshold.

Rows are picked by *rank*, which counts usable rows only, so that a set has the size asked for
however many rows are skipped or filtered.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.model.calibration import (
    MIN_ALARMS,
    max_rows,
    require_rows,
    rows_needed,
    threshold_rank,
)
from pdd_stream.model.features import IS_REPEAT, NUMBER, row_feature
from pdd_stream.runtime.arrays import within
from pdd_stream.runtime.errors import InputError, MissingFileError
from pdd_stream.runtime.memory import require_memory
from pdd_stream.runtime.parameters import HOLD_OUTS
from pdd_stream.runtime.run import Run
from pdd_stream.tables import TableReader, as_table
from pdd_stream.tables.cache import materialize
from pdd_stream.training.dependence import find_originals, looks_ordered
from pdd_stream.training.options import Options
from pdd_stream.training.passes import TrainingData
from pdd_stream.training.sampling import Rows, read_first_rows

FOLDS = 5
MAX_THETA_ROWS = 1000
# As far as the data can spare them, enough rows are held out that so many lie above the threshold.
MAX_ALARMS = 100
# Ordered rows say less each, so their blocks take these shares of them.
THETA_SHARE, THRESHOLD_SHARE = 0.05, 0.15
# A stratum gets one block for each so many of its rows, since short blocks say too little.
BLOCKS, ROWS_PER_BLOCK = 10, 1000
# A held-out row's rank, position, range and score, and their copies while they are sorted.
HELD_OUT_ROW_BYTES = 240


def _no_positions() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Split:
    """Rows kept from training, as ascending positions. By default there are none.

    Attributes:
        order: "random" if single rows are held out, and "blocks" for long runs of them.
        held_out: [start, stop) ranges that hold the two sets below and the copies of their rows.
            Long blocks are thinned, so the ranges may hold other rows too.
        n_held_out: The usable rows in those ranges, or None if only a pass could count them.
        for_theta: Rows to choose theta on. Those that `held_out` lacks are trained on too.
        for_threshold: Rows to set the threshold on.
        folds: For a table too small to spare rows, splits that hold out each row once.
        originals: If some sampled rows are copies of others, the numbers of the rest.
    """

    order: str = ""
    held_out: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    n_held_out: int | None = 0
    for_theta: np.ndarray = field(default_factory=_no_positions)
    for_threshold: np.ndarray = field(default_factory=_no_positions)
    folds: tuple["Split", ...] = ()
    originals: np.ndarray | None = None

    @property
    def kind(self) -> str:
        """Where the threshold comes from, as a `Calibration` records it."""
        return "folds" if self.folds else self.order

    def is_training(self, positions: np.ndarray) -> np.ndarray:
        return ~within(self.held_out, positions)


class _Ranks(NamedTuple):
    """The [start, stop) spans of ranks to hold out, and the ranks of the two sets in them."""

    spans: np.ndarray
    for_theta: np.ndarray
    for_threshold: np.ndarray


def open_calibration_rows(
    calibration: Any, table: TableReader, options: Options, run: Run | None = None
) -> TableReader | None:
    """Open separate calibration rows as `table` was read; None if rows are to be held out.

    With a `run`, they are read at once, so that unfit ones are refused before the long work.
    """
    if options.calibration != "separate":
        return None
    choices = f"calibration must be {', '.join(HOLD_OUTS)} or normal data"
    if calibration is None or isinstance(calibration, Number):
        raise InputError(f"{choices}, not {calibration!r}.")
    try:
        rows = options.select_rows(as_table(calibration, like=table.spec))
    except MissingFileError as error:
        raise MissingFileError(f"{choices}: {error}") from None
    if run is not None:
        rows = materialize(rows, run, "calibration rows")
        positions = TrainingData((rows,), run).usable_positions("checking the rows")
        require_rows(options.rate, sum(map(len, positions)))
    return rows


def split_rows(
    data: TrainingData,
    options: Options,
    sampled: Rows,
    total: int,
    *,
    for_theta: bool = False,
    min_rows: int = 0,
) -> Split:
    """Choose the rows to hold out, given a uniform sample of the `total` usable rows.

    A table is cut into folds instead if it has fewer than `min_rows`, or cannot spare a fifth of
    its rows for the rate. With separate calibration rows, none are held out for the threshold,
    and those `for_theta` only if they are blocks of a large table.
    """
    if data.is_temporal:
        return _fold_by_time(sampled, data.table.width)
    splitter = _Splitter(data, options, sampled, total, for_theta)
    n_ranks, is_whole = splitter.rows.size, sampled.size == total
    is_small = is_whole and n_ranks < max(min_rows, FOLDS * rows_needed(options.rate))
    if is_small or options.calibration == "separate":
        return splitter.cut_into_folds(is_small)

    rate = max(options.rate, FOLDS / total)
    # Only the sample tells copies apart, so for those it must do as long as it can set the rate.
    needed = MIN_ALARMS / rate if splitter.originals is None else rows_needed(rate)
    can_read_again = not (data.per_group or data.table.one_shot)
    if is_whole or 3 * needed <= n_ranks or not can_read_again:
        return splitter.hold_out_sampled(rate)
    return splitter.hold_out_unsampled(rate)


class _Splitter:
    """The three ways to split, and what they need to know of the rows.

    Attributes:
        rows: The sampled rows without copies, which are those numbered `originals`.
        edges: The ranks among `rows` at which one stratum or image ends and the next begins.
    """

    def __init__(
        self, data: TrainingData, options: Options, sampled: Rows, total: int, for_theta: bool
    ) -> None:
        self.data, self.sampled, self.total, self.for_theta = data, sampled, total, for_theta
        self.rows, self.originals = sampled, None
        # For each sampled row, the rank of the row that it is a copy of.
        self.rank_of: np.ndarray | slice = slice(None)
        original_of = find_originals(sampled.raw, data.table.width, sampled.size / total)
        if original_of is not None:
            self.originals, self.rank_of = np.unique(original_of, return_inverse=True)
            self.rows = sampled.select(self.originals)
        self.order = _choose_order(data, options, self.rows, for_theta and sampled.size < total)
        self.edges = np.array([0, self.rows.size])
        if self.order == "blocks":
            self.edges = _find_strata(data, self.rows)
        self.has_images = data.table.spec.channel_axis is not None and len(self.edges) > FOLDS
        self.rng = np.random.default_rng([options.seed, self.rows.size])

    def cut_into_folds(self, is_small: bool) -> Split:
        """Hold out no rows for the threshold, but make folds that hold out each row once.

        A table with separate calibration rows is split like this whatever its size. Its folds set
        no threshold, but show `fit` which kinds of novelty are common.
        """
        ranks = self._pick_ranks(self.edges, (self._count_theta_rows(self.rows.size), 0), 0)
        # A single row can be left out of its own score and still be trained on; a block cannot.
        is_held = within(ranks.spans, np.arange(self.rows.size))
        is_held &= self.order == "blocks" and not is_small
        numbers = _assign_folds(self.edges, self.order, self.has_images, self.rng)
        masks = [numbers == number for number in np.unique(numbers)]
        folds = tuple(self._make_split(mask, _no_positions(), mask) for mask in masks)
        return replace(self._make_split(is_held, ranks.for_theta, ranks.for_threshold), folds=folds)

    def hold_out_sampled(self, rate: float) -> Split:
        """Take both sets from the sample, of which the threshold gets at most a third."""
        n_ranks = self.rows.size
        population = self.total * n_ranks // self.sampled.size
        sizes = self._size_sets(population, n_ranks, rate, n_ranks // 3)
        ranks = self._pick_ranks(self.edges, sizes, max_rows(rate))
        is_held = within(ranks.spans, np.arange(n_ranks))
        return self._make_split(is_held, ranks.for_theta, ranks.for_threshold)

    def hold_out_unsampled(self, rate: float) -> Split:
        """Take both sets from all the usable rows, for a rate that is too low for the sample."""
        memory, total = self.data.run.memory, self.total
        needed = rows_needed(rate) * HELD_OUT_ROW_BYTES
        require_memory(memory, needed, f"a false-alarm rate of {rate:g}")
        affordable = memory // HELD_OUT_ROW_BYTES
        sizes = self._size_sets(total, total, rate, affordable)
        edges = self.edges * total // self.rows.size
        spans, *sets = self._pick_ranks(edges, sizes, min(max_rows(rate), affordable))
        parts = [spans[:, 0], spans[:, 1] - 1, *sets]
        if total != self.data.known_rows:
            parts = _find_positions(self.data, parts)
        starts, lasts, for_theta, for_threshold = parts
        ranges, n_held = merge_ranges(starts, lasts + 1), int(np.diff(spans).sum())
        return Split(self.order, ranges, n_held, for_theta, for_threshold, (), self.originals)

    def _make_split(
        self, is_held: np.ndarray, for_theta: np.ndarray, for_threshold: np.ndarray
    ) -> Split:
        """Turn a mask and two sets of ranks into positions. Copies are held out together."""
        is_held = is_held[self.rank_of]
        ranges, n_held = _to_ranges(self.sampled.positions, is_held), None
        if self.sampled.size == self.total:
            n_held = int(is_held.sum())
        elif self.total == self.data.known_rows:
            n_held = int(np.diff(ranges).sum())
        sets = self.rows.positions[for_theta], self.rows.positions[for_threshold]
        return Split(self.order, ranges, n_held, *sets, originals=self.originals)

    def _size_sets(self, population: int, n_ranks: int, rate: float, limit: int) -> tuple[int, int]:
        """Return how many of `n_ranks`, which stand for `population` rows, each set takes."""
        wanted = max(MIN_ALARMS / rate, min(population / 20, MAX_ALARMS / rate, max_rows(1)))
        # Rows beyond a whole number of alarms would only push the rate below the one asked for.
        alarms = max(threshold_rank(rate, int(min(wanted, population / 5, limit))), 1)
        for_threshold = min(max(math.ceil(round(alarms / rate, 6)) - 1, rows_needed(rate)), limit)
        if self.order == "blocks":
            for_threshold = max(for_threshold, int(THRESHOLD_SHARE * n_ranks))
        return self._count_theta_rows(n_ranks), for_threshold

    def _count_theta_rows(self, n_ranks: int) -> int:
        if not self.for_theta:
            return 0
        size = min(max(n_ranks // 10, 1), MAX_THETA_ROWS)
        return max(size, int(THETA_SHARE * n_ranks)) if self.order == "blocks" else size

    def _pick_ranks(self, edges: np.ndarray, sizes: tuple[int, int], max_scored: int) -> _Ranks:
        """Pick the two sets as single ranks, as whole images, or as blocks within each stratum."""
        if self.order != "blocks":
            ranks = _draw_ranks(int(edges[-1]), sum(sizes), self.rng)
            first, second = np.split(ranks, sizes[:1])
            return _Ranks(np.sort(ranks)[:, None] + [0, 1], np.sort(first), np.sort(second))
        pick = _pick_images if self.has_images else _pick_blocks
        spans, first, second = pick(edges, sizes, self.rng)
        return _Ranks(spans, _spread_over(first, MAX_THETA_ROWS), _spread_over(second, max_scored))


def merge_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return ascending ranges, with those that touch joined."""
    edges, times = np.unique(np.concatenate([starts, stops]), return_counts=True)
    return edges[times == 1].reshape(-1, 2)


def _to_ranges(positions: np.ndarray, is_held: np.ndarray) -> np.ndarray:
    starts, stops = np.flatnonzero(np.diff(is_held, prepend=0, append=0)).reshape(-1, 2).T
    return np.column_stack([positions[starts], positions[stops - 1] + 1])


def _fold_by_time(sampled: Rows, width: int) -> Split:
    """Cut each group's time into folds, for a temporal model. A repeated row counts once."""
    originals = np.flatnonzero(row_feature(sampled.raw, width, IS_REPEAT) == 0)
    order = np.lexsort((row_feature(sampled.raw, width, NUMBER), sampled.groups))
    order = order[np.isin(order, originals)]
    edges = np.flatnonzero(np.diff(sampled.groups[order], prepend=-1, append=-1))
    numbers = np.full(sampled.size, -1)
    numbers[order] = _assign_folds(edges, "blocks", False, np.random.default_rng(0))
    masks = [numbers == number for number in np.unique(numbers[order])]
    positions = sampled.positions
    folds = (
        Split("blocks", _to_ranges(positions, own), for_threshold=positions[own]) for own in masks
    )
    has_repeats = len(originals) < sampled.size
    return Split("blocks", folds=tuple(folds), originals=originals if has_repeats else None)


def _choose_order(data: TrainingData, options: Options, rows: Rows, trains_unsampled: bool) -> str:
    if options.calibration in ("random", "blocks"):
        return options.calibration
    # Rolling features are smooth by their making, and an image's patches resemble each other.
    if data.history.rolling or data.table.spec.channel_axis is not None:
        return "blocks"

    def is_ordered(rows: Rows) -> bool:
        values, scaled = rows.raw[:, : data.table.width], bool(options.scaling)
        return looks_ordered(values, rows.groups, rows.times, scaled, options.seed)

    # A thin sample has no neighbours left, but whoever trains on all the rows meets them.
    if is_ordered(rows) or (trains_unsampled and is_ordered(read_first_rows(data))):
        return "blocks"
    return "random"


def _find_strata(data: TrainingData, rows: Rows) -> np.ndarray:
    """Return the ranks between groups or categories that follow each other, with both ends.

    Each such stratum gets blocks of its own, so that none is missing from training.
    """
    edges = [np.array([0, rows.size])]
    for codes in (rows.groups, *data.split_raw(rows.raw)[1].T):
        starts, stops, counts = find_spans(codes)
        # A value that is scattered thinly, such as a blank, does not join the others.
        density = counts / (stops - starts)
        is_dense = density >= np.median(density) / 20
        starts, stops = starts[is_dense], stops[is_dense]
        edges.append(starts[1:][starts[1:] >= np.maximum.accumulate(stops)[:-1]])
    return np.unique(np.concatenate(edges))


def find_spans(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each distinct value's first place, the place after its last, and its count."""
    _, starts, counts = np.unique(codes, return_index=True, return_counts=True)
    stops = len(codes) - np.unique(codes[::-1], return_index=True)[1]
    order = np.argsort(starts)
    return starts[order], stops[order], counts[order]


def _pick_images(
    edges: np.ndarray, sizes: tuple[int, int], rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the spans of random images for both sets together, and for each of them."""
    images = rng.permutation(np.column_stack([edges[:-1], edges[1:]]))
    counts = [math.ceil(size * len(images) / int(edges[-1])) for size in sizes]
    first, second, _ = np.split(images, np.cumsum(counts))
    return [np.sort(spans, axis=0) for spans in (images[: sum(counts)], first, second)]


def _pick_blocks(
    edges: np.ndarray, sizes: tuple[int, int], rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the spans of blocks in every stratum for both sets together, and for each of them."""
    n_ranks, blocks = int(edges[-1]), []
    shares = [np.diff([edge * size // n_ranks for edge in edges.tolist()]) for size in sizes]
    for (start, stop), *own_sizes in zip(pairwise(edges.tolist()), *shares, strict=True):
        count = BLOCKS if len(edges) == 2 else min((stop - start) // ROWS_PER_BLOCK + 1, BLOCKS)
        blocks.append([start + part for part in _place_blocks(stop - start, own_sizes, count, rng)])
    return [np.concatenate(parts) for parts in zip(*blocks, strict=True)]


def _draw_ranks(n_ranks: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return distinct ranks in random order."""
    # Once over a fiftieth are wanted, `choice` shuffles a list of all.
    if n_ranks <= 2**20 or count <= n_ranks // 50:
        return rng.choice(n_ranks, count, replace=False)
    edges = np.linspace(0, n_ranks, count + 1).astype(np.int64)
    return rng.permutation(rng.integers(edges[:-1], edges[1:]))


def _place_blocks(
    n_ranks: int, sizes: list[int], count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return one block somewhere in each equal part of the ranks, and the two sets' spans in them.

    The first set lies at the ends of each block, keeping the second away from training rows.
    """
    first, second = min(sizes[0], n_ranks - sizes[1]), sizes[1]
    count = min(count, max(first, second))
    ends, middles, free = (
        np.diff(np.arange(count + 1) * size // max(count, 1))
        for size in (first, second, n_ranks - first - second)
    )
    lengths = ends + middles + free
    starts = np.cumsum(lengths) - lengths + rng.integers(free + 1)
    inner, stops = starts + ends // 2, starts + ends + middles
    flanks = np.column_stack([starts, inner, inner + middles, stops]).reshape(-1, 2)
    return np.column_stack([starts, stops]), flanks, np.column_stack([inner, inner + middles])


def _spread_over(spans: np.ndarray, max_count: int) -> np.ndarray:
    """Return all the ranks in `spans`, or `max_count` of them at even steps."""
    ends = np.cumsum(spans[:, 1] - spans[:, 0])
    total = int(ends[-1]) if len(ends) else 0
    count = min(total, max_count)
    picks = np.arange(count) * total // max(count, 1)
    return picks + (spans[:, 1] - ends)[np.searchsorted(ends, picks, side="right")]


def _assign_folds(
    edges: np.ndarray, order: str, has_images: bool, rng: np.random.Generator
) -> np.ndarray:
    """Return a fold for each rank: at random, by whole images, or as a fifth of each stratum."""
    lengths = np.diff(edges)
    if order == "blocks" and has_images:
        return np.repeat(rng.permutation(len(lengths)) % FOLDS, lengths)
    if order != "blocks" or lengths.max() < FOLDS:
        return rng.permutation(edges[-1]) % FOLDS
    ranks_in_stratum = np.arange(edges[-1]) - np.repeat(edges[:-1], lengths)
    return ranks_in_stratum * FOLDS // np.repeat(lengths, lengths)


def _find_positions(data: TrainingData, parts: list[np.ndarray]) -> list[np.ndarray]:
    """Make a pass to turn arrays of ranks among all the usable rows into positions."""
    wanted, found, n_before = np.unique(np.concatenate(parts)), [], 0
    for usable in data.usable_positions("counting the rows"):
        first, last = np.searchsorted(wanted, [n_before, n_before + len(usable)])
        found.append(usable[wanted[first:last] - n_before])
        n_before += len(usable)
    positions = np.concatenate(found)
    return [positions[np.searchsorted(wanted, part)] for part in parts]
