"""Keeping rows out of training: one set to choose theta, and another to set the threshold."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pdd_stream.model.calibration import (
    FEWEST_ALARMS,
    MOST_ROWS,
    most_rows,
    rows_needed,
    threshold_rank,
)
from pdd_stream.preparing.census import MOST_GROUPS, Census, values_at
from pdd_stream.runtime.budget import require_memory
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.threads import slices
from pdd_stream.store.plan import Plan
from pdd_stream.store.transform import Transform
from pdd_stream.tables import Table

THETA_ROWS = 1000
# The threshold rests on up to this many alarms among its rows, as far as the data can spare them.
MOST_ALARMS = 100
# Ordered rows say less each, so blocks take these shares of them: for theta, for the threshold.
BLOCKS, BLOCK_SHARES = 10, (0.05, 0.15)
# A group gets one block for each so many of its rows, since short blocks say too little.
ROWS_PER_BLOCK = 1000
FOLDS = 5
# A held-out row's rank, position, range and score, and their copies while they are sorted.
HELD_ROW_BYTES = 250


class Segments(NamedTuple):
    """Groups as runs of ranks, from each edge to the next. Images are held out `whole`."""

    edges: np.ndarray
    whole: bool = False

    @classmethod
    def of(cls, edges: np.ndarray, images: bool) -> "Segments":
        """Of more images than a census tells apart, long runs are held out, which split few."""
        return cls(edges[[0, -1]] if images and len(edges) > MOST_GROUPS else edges, images)


class HeldOut(NamedTuple):
    """Ascending positions. Long blocks are thinned, so `ranges` may hold more than the two sets."""

    ranges: np.ndarray
    for_theta: np.ndarray
    for_threshold: np.ndarray


NOTHING = HeldOut(np.empty((0, 2), np.int64), np.empty(0, np.int64), np.empty(0, np.int64))


def least_rows(rate: float) -> int:
    """The fewest usable rows that can spare a calibration set, which is at most half of them."""
    return max(2 * rows_needed(rate), 3)


def set_sizes(rows: int, rate: float, kind: str, most: float = math.inf) -> tuple[int, int]:
    """How many of `rows` to hold out for theta, and how many for the threshold."""
    if rows < least_rows(rate):
        raise InputError(
            f"A false-alarm rate of {rate:g} needs at least {least_rows(rate):,} usable rows, "
            f"{rows_needed(rate):,} of them to calibrate on, but there are {rows:,}; give more "
            "rows, a higher false_alarm_rate, separate calibration data, or theta."
        )
    wanted = max(FEWEST_ALARMS / rate, min(rows / 20, MOST_ALARMS / rate, MOST_ROWS))
    # Rows beyond a whole number of alarms would only push the rate below the one asked for.
    alarms = max(threshold_rank(rate, int(min(wanted, rows / 5, most))), 1)
    second = max(math.ceil(round(alarms / rate, 6)) - 1, rows_needed(rate))
    first = theta_rows(rows, kind)
    return first, max(second, int(BLOCK_SHARES[1] * rows)) if kind == "blocks" else second


def sizes_for(census: Census, rate: float, kind: str) -> tuple[int, int]:
    """`set_sizes`, as far as the budget holds the rows. Too few rows is the first complaint."""
    set_sizes(census.size, rate, kind)
    return set_sizes(census.size, rate, kind, affordable_rows(rate, census.run.memory))


def theta_rows(rows: int, kind: str) -> int:
    size = min(max(rows // 10, 1), THETA_ROWS)
    return max(size, int(BLOCK_SHARES[0] * rows)) if kind == "blocks" else size


def affordable_rows(rate: float, memory: int) -> int:
    """The most rows that can be held out within a budget, which is refused if they are too few."""
    require_memory(memory, rows_needed(rate) * HELD_ROW_BYTES, f"a false-alarm rate of {rate:g}")
    return memory // HELD_ROW_BYTES


def hold_out(
    census: Census, sizes: tuple[int, int], rate: float, kind: str, seed: int
) -> tuple[HeldOut, int]:
    """Pick two sets of a table's usable rows, and count the rows so taken. A size may be 0."""
    most = min(most_rows(rate), affordable_rows(rate, census.run.memory))
    segments = Segments.of(census.group_edges, census.table.recipe.channel_axis is not None)
    spans, first, second = held_ranks(segments, sizes, most, kind, seed)
    wanted = [spans[:, 0], spans[:, 1] - 1, first, second]
    found = census.positions(np.concatenate(wanted))
    starts, lasts, first, second = np.split(found, np.cumsum([len(one) for one in wanted[:-1]]))
    return HeldOut(merged(starts, lasts + 1), first, second), int(np.diff(spans).sum())


def held_ranks(
    segments: Segments, sizes: tuple[int, int], most: int, kind: str, seed: int
) -> HeldOut:
    """Pick two sets of ranks, as "random" rows or as "blocks", which are thinned to `most`."""
    edges, rows = segments.edges, int(segments.edges[-1])
    rng = np.random.default_rng([seed, rows])
    if kind != "blocks":
        ranks = _random_ranks(rows, sum(sizes), rng)
        first, second = map(np.sort, np.split(ranks, [sizes[0]]))
        return HeldOut(np.sort(ranks)[:, None] + [0, 1], first, second)
    if segments.whole and len(edges) > FOLDS:
        images = rng.permutation(np.column_stack([edges[:-1], edges[1:]]))
        counts = [math.ceil(size * len(images) / rows) for size in sizes]
        flanks, inner, _ = (np.sort(one, axis=0) for one in np.split(images, np.cumsum(counts)))
        spans = np.sort(np.concatenate([flanks, inner]), axis=0)
    else:
        shares = [np.diff([edge * size // rows for edge in edges.tolist()]) for size in sizes]
        blocks = []
        for (start, stop), first, second in zip(pairwise(edges.tolist()), *shares, strict=True):
            count = BLOCKS if len(edges) == 2 else min((stop - start) // ROWS_PER_BLOCK + 1, BLOCKS)
            blocks.append(
                [start + one for one in blocks_in(stop - start, first, second, count, rng)]
            )
        spans, flanks, inner = map(np.concatenate, zip(*blocks, strict=True))
    return HeldOut(spans, _spread_over(flanks, THETA_ROWS), _spread_over(inner, most))


def folds_of(segments: Segments, kind: str, seed: int) -> np.ndarray:
    """A fold for each rank: at random, or under "blocks" a stretch of each group or some images."""
    edges, rng = segments.edges, np.random.default_rng([seed, int(segments.edges[-1])])
    lengths = np.diff(edges)
    if kind == "blocks" and segments.whole and len(edges) > FOLDS:
        return np.repeat(rng.permutation(len(lengths)) % FOLDS, lengths)
    if kind != "blocks" or lengths.max() < FOLDS:
        return rng.permutation(edges[-1]) % FOLDS
    own_ranks = np.arange(edges[-1]) - np.repeat(edges[:-1], lengths)
    return own_ranks * FOLDS // np.repeat(lengths, lengths)


def points_at(
    table: Table, positions: np.ndarray, transform: Transform, run: Run
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the transformed rows at `positions` with those positions, a batch at a time."""
    for batch in slices(len(positions), Plan(run.memory, table.width).block_rows):
        where = positions[batch]

        def describe(row: int, where: np.ndarray = where) -> str:
            return table.describe_row(where[row])

        yield transform.apply(values_at(table, where, run), describe), where


def _random_ranks(rows: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Distinct ranks in random order."""
    # Once over a fiftieth are wanted, `choice` shuffles a list of all.
    if rows <= 2**20 or count <= rows // 50:
        return rng.choice(rows, count, replace=False)
    edges = np.linspace(0, rows, count + 1).astype(np.int64)
    return rng.permutation(rng.integers(edges[:-1], edges[1:]))


def blocks_in(
    rows: int, first: int, second: int, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One block of ranks somewhere in each equal stretch of the rows, and two sets' spans in them.

    The first set lies at the ends of each block, keeping the second away from training rows.
    """
    first = min(first, rows - second)
    count = min(count, max(first, second))
    ends, middles, gaps = (
        np.diff(np.arange(count + 1) * size // max(count, 1))
        for size in (first, second, rows - first - second)
    )
    stretches = ends + middles + gaps
    starts = np.cumsum(stretches) - stretches + rng.integers(gaps + 1)
    inner, stops = starts + ends // 2, starts + ends + middles
    flanks = np.column_stack([starts, inner, inner + middles, stops]).reshape(-1, 2)
    return np.column_stack([starts, stops]), flanks, np.column_stack([inner, inner + middles])


def _spread_over(spans: np.ndarray, most: int) -> np.ndarray:
    """All the ranks in `spans`, or `most` of them at even steps."""
    ends = np.cumsum(spans[:, 1] - spans[:, 0])
    total = int(ends[-1]) if len(ends) else 0
    picks = np.arange(min(total, most)) * total // max(min(total, most), 1)
    return picks + (spans[:, 1] - ends)[np.searchsorted(ends, picks, side="right")]


def merged(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Ascending ranges, with those that touch joined."""
    edges, times = np.unique(np.concatenate([starts, stops]), return_counts=True)
    return edges[times == 1].reshape(-1, 2)
