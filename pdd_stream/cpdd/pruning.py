"""Dropping the prototypes that later ones made redundant, in two sweeps.

The first keeps every prototype that is some row's only coverer. The second goes through the rest,
latest first, and drops each whose rows all have another coverer still standing. It works within
each partition, so beyond memory a few redundant prototypes survive along the borders.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from pdd_stream.cpdd.problem import Problem, Prototypes
from pdd_stream.kernels.selection import bitmaps
from pdd_stream.kernels.tree import LEAF
from pdd_stream.search.bitmaps import all_rows
from pdd_stream.search.partitioned import PartitionedIndex, Visit, ball_reach
from pdd_stream.search.searcher import PAIR_BYTES, Balls, Searcher

# If under this share of the prototypes is undecided, the second sweep looks at their rows only.
FEW_UNDECIDED = 0.15


def prune(
    index: PartitionedIndex, chosen: Prototypes, limits: list[float], n_protected: int = 0
) -> Prototypes:
    """Keep a subset that covers the same rows at each limit, and the first `n_protected` too."""
    kept = np.arange(len(chosen)) < n_protected
    steps = list(product(limits, (_find_sole_coverers, _find_still_needed)))
    with index.run.progress.phase("pruning", len(steps) * len(index.parts)) as report:
        for number, (limit, step) in enumerate(steps):
            # Partitions see the flags as they were, so the order of their results is free.
            for visit, needed in index.sweep(step, _plan_visits(index, chosen, limit, kept.copy())):
                kept[visit.note[needed]] = True
                report(number * len(index.parts) + visit.part + 1)
    return chosen[kept]


def prune_cover(problem: Problem, chosen: Prototypes) -> Prototypes:
    """Prune the prototypes that `problem` chose, reusing their balls if they are cached."""
    limits, searcher = problem.options.limits(problem.theta), problem.radius_finder.caching_searcher
    if searcher is None:
        return prune(problem.index, chosen, limits)
    latest_first, kept = chosen[::-1], np.zeros(len(chosen), bool)
    slots, radii = searcher.partition.rows_at(latest_first.positions), latest_first.radii
    with problem.index.run.progress.phase("pruning"):
        for limit in limits:
            searcher.cache_balls(slots, radii, limit)
            for step in (_find_sole_coverers, _find_still_needed):
                kept[step(searcher, slots, radii, limit, kept)] = True
    return chosen[kept[::-1]]


def _plan_visits(
    index: PartitionedIndex, chosen: Prototypes, limit: float, kept: np.ndarray
) -> Iterator[Visit]:
    """Take the prototypes, latest first, to each partition that an undecided one reaches."""
    reach = ball_reach(chosen.radii, limit)
    for part in range(len(index.parts)):
        near = index.points_in_reach(part, chosen.points, reach)[::-1]
        if not kept[near].all():
            yield Visit(part, (chosen.points[near], chosen.radii[near], limit, kept[near]), near)


def _find_sole_coverers(
    searcher: Searcher, points: np.ndarray, radii: np.ndarray, limit: float, kept: np.ndarray
) -> np.ndarray:
    """Flag the prototypes that cover a row which no other covers."""
    # The earliest have the widest balls, and leave the others few rows to look at.
    points, radii, live = points[::-1], radii[::-1], all_rows(len(searcher.partition))
    once, twice = np.zeros((2, len(live)), np.int64)
    cached, room = [], searcher.memory // (2 * PAIR_BYTES)
    for batch in searcher.balls(points, radii, limit, live):
        bitmaps.note_cover(batch.leaves, batch.words, once, twice)
        live &= ~twice  # these rows can tell us nothing more
        room -= len(batch.leaves)
        if room >= 0:
            cached.append(batch._replace(leaves=batch.leaves.copy(), words=batch.words.copy()))

    only_once, is_sole, n_decided = once & ~twice, np.empty(len(points), bool), 0
    for batch in cached:
        hits = np.flatnonzero(batch.words & only_once.take(batch.leaves) != 0)
        is_sole[batch.queries] = np.diff(np.searchsorted(hits, batch.starts)) > 0
        n_decided = batch.queries.stop
    # Only the balls that there was no room to cache are searched for again.
    if n_decided < len(points):
        gains, _ = searcher.gains(points[n_decided:], radii[n_decided:], limit, only_once)
        is_sole[n_decided:] = gains > 0
    return is_sole[::-1]


def _find_still_needed(
    searcher: Searcher, points: np.ndarray, radii: np.ndarray, limit: float, kept: np.ndarray
) -> np.ndarray:
    """Drop undecided prototypes in turn, and return the numbers of those that must stay."""
    live, undecided = all_rows(len(searcher.partition)), np.flatnonzero(~kept)
    if len(undecided) < FEW_UNDECIDED * len(kept):
        # Only their rows matter, and the many other searches are quick on so few.
        outside = live.copy()
        searcher.mark(points[undecided], radii[undecided], limit, outside)
        live &= ~outside
    if live.any():
        searcher.mark(points[kept][::-1], radii[kept][::-1], limit, live)

    query = (points[undecided], radii[undecided], limit, live)
    n_coverers, needed = np.zeros(len(live) * LEAF, np.int32), np.zeros(len(undecided), bool)
    last: Balls | None = None
    for last in searcher.balls(*query):
        bitmaps.add_coverers(last.leaves, last.words, 1, n_coverers)
    # Each batch overwrites the one before, so the balls are at hand only if there was just one.
    batches = [last] if last and last.queries.start == 0 else searcher.balls(*query)
    for batch in batches:
        flags = needed[batch.queries]
        bitmaps.drop_redundant(batch.starts, batch.leaves, batch.words, n_coverers, flags)
    return undecided[needed]
