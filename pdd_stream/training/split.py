"""Which rows a model learns from, and which are kept from it to choose theta and the threshold.

Rows are picked by *rank*, which counts usable rows only, so that a set has the size asked for
however many rows are skipped or filtered.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pdd_stream.model.calibration import MIN_ALARMS, max_rows, rows_needed, threshold_rank
from pdd_stream.model.features import IS_REPEAT, NUMBER, row_feature
from pdd_stream.runtime.arrays import within
from pdd_stream.runtime.memory import require_memory
from pdd_stream.training.dependence import find_originals, looks_ordered
from pdd_stream.training.options import Options
from pdd_stream.training.passes import TrainingData
from pdd_stream.training.sampling import Rows, read_first_rows

FOLDS = 5
MAX_THETA_ROWS = 1000
# The threshold rests on up to this many alarms among its rows, as far as the data can spare them.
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
    spans: np.ndarray
    for_theta: np.ndarray
    for_threshold: np.ndarray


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
    its rows for the rate. With separate calibration rows, only those `for_theta` are held out.
    """
    if data.is_temporal:
        return _fold_by_time(sampled, data.table.width)
    is_whole = sampled.size == total
    original_of = find_originals(sampled.raw, data.table.width, sampled.size / total)
    originals = None if original_of is None else np.unique(original_of)
    rows = sampled if originals is None else sampled.select(originals)
    order = _choose_order(data, options, rows, for_theta and not is_whole)
    edges = _find_strata(data, rows) if order == "blocks" else np.array([0, rows.size])
    has_images = data.table.spec.channel_axis is not None and len(edges) > FOLDS
    rng = np.random.default_rng([options.seed, rows.size])

    def hold_out(is_held: np.ndarray, for_theta: np.ndarray, for_threshold: np.ndarray) -> Split:
        if original_of is not None and originals is not None:
            is_held = is_held[np.searchsorted(originals, original_of)]
        ranges = _to_ranges(sampled.positions, is_held)
        n_held = int(is_held.sum()) if is_whole else None
        if not is_whole and total == data.known_rows:
            n_held = int(np.diff(ranges).sum())
        sets = rows.positions[for_theta], rows.positions[for_threshold]
        return Split(order, ranges, n_held, *sets, originals=originals)

    is_separate = options.calibration == "separate"
    is_small = is_whole and rows.size < max(min_rows, FOLDS * rows_needed(options.rate))
    if is_separate or is_small:
        sizes = (_count_theta_rows(rows.size, order) if for_theta else 0, 0)
        ranks = _pick_ranks(edges, sizes, 0, order, has_images, rng)
        # A single row can be left out of its own score and still be trained on; a block cannot.
        is_held = within(ranks.spans, np.arange(rows.size)) & (order == "blocks") & (not is_small)
        numbers = _assign_folds(edges, order, has_images, rng)
        masks = [numbers == number for number in np.unique(numbers)]
        folds = (hold_out(mask, _no_positions(), mask) for mask in masks)
        return replace(hold_out(is_held, *ranks[1:]), folds=tuple(folds))

    rate = max(options.rate, FOLDS / total)
    can_read_again = not (data.per_group or data.table.one_shot)
    # Only the sample tells copies apart, so for those it must do as long as it can set the rate.
    needed = MIN_ALARMS / rate if originals is None else rows_needed(rate)
    if is_whole or not can_read_again or 3 * needed <= rows.size:
        population = total * rows.size // sampled.size
        sizes = _size_sets(population, rows.size, rate, order, for_theta, rows.size // 3)
        ranks = _pick_ranks(edges, sizes, max_rows(rate), order, has_images, rng)
        return hold_out(within(ranks.spans, np.arange(rows.size)), *ranks[1:])

    memory = data.run.memory
    require_memory(
        memory, rows_needed(rate) * HELD_OUT_ROW_BYTES, f"a false-alarm rate of {rate:g}"
    )
    affordable = memory // HELD_OUT_ROW_BYTES
    sizes = _size_sets(total, total, rate, order, for_theta, affordable)
    edges = edges * total // rows.size
    ranks = _pick_ranks(edges, sizes, min(max_rows(rate), affordable), order, has_images, rng)
    return replace(_hold_out_unsampled(data, total, ranks), order=order, originals=originals)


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


def _size_sets(
    population: int, n_ranks: int, rate: float, order: str, for_theta: bool, limit: int
) -> tuple[int, int]:
    """Return how many of `n_ranks`, which stand for `population` rows, each set takes."""
    wanted = max(MIN_ALARMS / rate, min(population / 20, MAX_ALARMS / rate, max_rows(1)))
    # Rows beyond a whole number of alarms would only push the rate below the one asked for.
    alarms = max(threshold_rank(rate, int(min(wanted, population / 5, limit))), 1)
    for_threshold = min(max(math.ceil(round(alarms / rate, 6)) - 1, rows_needed(rate)), limit)
    if order == "blocks":
        for_threshold = max(for_threshold, int(THRESHOLD_SHARE * n_ranks))
    return _count_theta_rows(n_ranks, order) if for_theta else 0, for_threshold


def _count_theta_rows(n_ranks: int, order: str) -> int:
    size = min(max(n_ranks // 10, 1), MAX_THETA_ROWS)
    return max(size, int(THETA_SHARE * n_ranks)) if order == "blocks" else size


def _pick_ranks(
    edges: np.ndarray,
    sizes: tuple[int, int],
    max_scored: int,
    order: str,
    has_images: bool,
    rng: np.random.Generator,
) -> _Ranks:
    """Pick the two sets as single ranks, as whole images, or as blocks within each stratum."""
    n_ranks = int(edges[-1])
    if order != "blocks":
        ranks = _draw_ranks(n_ranks, sum(sizes), rng)
        return _Ranks(np.sort(ranks)[:, None] + [0, 1], *map(np.sort, np.split(ranks, sizes[:1])))
    if has_images:
        images = rng.permutation(np.column_stack([edges[:-1], edges[1:]]))
        counts = [math.ceil(size * len(images) / n_ranks) for size in sizes]
        first, second, _ = (np.sort(part, axis=0) for part in np.split(images, np.cumsum(counts)))
        spans = np.sort(np.concatenate([first, second]), axis=0)
    else:
        shares = [np.diff([edge * size // n_ranks for edge in edges.tolist()]) for size in sizes]
        blocks = []
        for (start, stop), *own in zip(pairwise(edges.tolist()), *shares, strict=True):
            count = BLOCKS if len(edges) == 2 else min((stop - start) // ROWS_PER_BLOCK + 1, BLOCKS)
            blocks.append([start + part for part in _place_blocks(stop - start, own, count, rng)])
        spans, first, second = map(np.concatenate, zip(*blocks, strict=True))
    return _Ranks(spans, _spread_over(first, MAX_THETA_ROWS), _spread_over(second, max_scored))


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


def _hold_out_unsampled(data: TrainingData, total: int, ranks: _Ranks) -> Split:
    """Turn ranks among all the usable rows into positions. Skipped rows make that take a pass."""
    parts = [ranks.spans[:, 0], ranks.spans[:, 1] - 1, ranks.for_theta, ranks.for_threshold]
    if total != data.known_rows:
        wanted, found, n_before = np.unique(np.concatenate(parts)), [], 0
        for usable in data.usable_positions("counting the rows"):
            first, last = np.searchsorted(wanted, [n_before, n_before + len(usable)])
            found.append(usable[wanted[first:last] - n_before])
            n_before += len(usable)
        positions = np.concatenate(found)
        parts = [positions[np.searchsorted(wanted, part)] for part in parts]
    starts, lasts, for_theta, for_threshold = parts
    n_held_out = int(np.diff(ranks.spans).sum())
    return Split("", merge_ranges(starts, lasts + 1), n_held_out, for_theta, for_threshold)
