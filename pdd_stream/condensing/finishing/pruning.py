"""Dropping the prototypes that later ones made redundant, in two sweeps.

The first keeps every prototype that is some row's only coverer. The second goes through the rest,
latest first, and drops each whose rows all have another coverer still standing. It works within
each partition, so beyond memory a few redundant prototypes survive along the borders.
"""

from collections.abc import Iterator

import numpy as np

from pdd_stream.condensing.covering.problem import Problem
from pdd_stream.condensing.covering.prototypes import Prototypes
from pdd_stream.kernels.selection import bitmaps
from pdd_stream.kernels.tree import LEAF
from pdd_stream.search.live import all_rows
from pdd_stream.search.searcher import PAIR_BYTES, Balls, Searcher
from pdd_stream.search.sweep import Visit, ball_reach, reaching, sweep
from pdd_stream.store.store import Store

FEW_DOUBTFUL = 0.15


def prune(
    store: Store, chosen: Prototypes, limits: list[float], kept: np.ndarray | None = None
) -> Prototypes:
    """Keep a subset that covers the same rows at each of `limits`, with all flagged as `kept`."""
    kept = np.zeros(len(chosen), bool) if kept is None else kept.copy()

    def visits(limit: float, flags: np.ndarray) -> Iterator[Visit]:
        reach = ball_reach(chosen.radii, limit)
        for part in range(len(store.parts)):
            near = reaching(store, part, chosen.points, reach)[::-1]
            if not flags[near].all():
                yield Visit(
                    part, (chosen.points[near], chosen.radii[near], limit, flags[near]), near
                )

    total = 2 * len(limits) * len(store.parts)
    with store.run.progress.phase("pruning", total) as progress:
        steps = [(limit, step) for limit in limits for step in (_sole_coverers, _still_needed)]
        for number, (limit, step) in enumerate(steps):
            # Partitions see the flags as they were, so the order of their results is free.
            for visit, needed in sweep(store, step, visits(limit, kept.copy())):
                kept[visit.note[needed]] = True
                progress(number * len(store.parts) + visit.part + 1)
    return chosen[kept]


def prune_cover(problem: Problem, chosen: Prototypes) -> Prototypes:
    """`prune` for prototypes that `problem` chose, whose balls it may remember."""
    limits, own_rows = problem.options.limits(problem.theta), problem.radii_of.own_rows
    if own_rows is None:
        return prune(problem.store, chosen, limits)
    latest_first, kept = chosen[::-1], np.zeros(len(chosen), bool)
    slots, radii = own_rows.partition.rows_at(latest_first.positions), latest_first.radii
    with problem.store.run.progress.phase("pruning"):
        for limit in limits:
            own_rows.learn_balls(slots, radii, limit)
            for step in (_sole_coverers, _still_needed):
                kept[step(own_rows, slots, radii, limit, kept)] = True
    return chosen[kept[::-1]]


def _sole_coverers(
    searcher: Searcher, points: np.ndarray, radii: np.ndarray, limit: float, kept: np.ndarray
) -> np.ndarray:
    # The earliest have the widest balls, and leave the others few rows to look at.
    points, radii, everything = points[::-1], radii[::-1], all_rows(len(searcher.partition))
    once, twice = np.zeros((2, len(everything)), np.int64)
    held, room = [], searcher.memory // (2 * PAIR_BYTES)
    for batch in searcher.balls(points, radii, limit, everything):
        bitmaps.note_cover(batch.leaves, batch.words, once, twice)
        everything &= ~twice  # these rows can tell us nothing more
        if (room := room - len(batch.leaves)) >= 0:
            held.append(Balls(batch.queries, batch.starts, batch.leaves.copy(), batch.words.copy()))
    # Only the balls that there was no room to hold are searched for again.
    sole, alone, done = once & ~twice, np.empty(len(points), bool), 0
    for batch in held:
        hits = np.flatnonzero(batch.words & sole.take(batch.leaves) != 0)
        alone[batch.queries] = np.diff(np.searchsorted(hits, batch.starts)) > 0
        done = batch.queries.stop
    if done < len(points):
        alone[done:] = searcher.gains(points[done:], radii[done:], limit, sole)[0] > 0
    return alone[::-1]


def _still_needed(
    searcher: Searcher, points: np.ndarray, radii: np.ndarray, limit: float, kept: np.ndarray
) -> np.ndarray:
    live, others = all_rows(len(searcher.partition)), np.flatnonzero(~kept)
    if len(others) < FEW_DOUBTFUL * len(kept):
        # Only their rows matter, and the many other searches are quick on so few.
        outside = live.copy()
        searcher.mark(points[others], radii[others], limit, outside)
        live &= ~outside
    if live.any():
        searcher.mark(points[kept][::-1], radii[kept][::-1], limit, live)
    doubtful = (points[others], radii[others], limit, live)
    coverers, needed = np.zeros(len(live) * LEAF, np.int32), np.zeros(len(others), bool)
    last: list[Balls] = []
    for batch in searcher.balls(*doubtful):
        bitmaps.add_coverers(batch.leaves, batch.words, 1, coverers)
        last = [batch]
    # If one batch held them all, nothing has overwritten it.
    for batch in last if last and last[0].queries.start == 0 else searcher.balls(*doubtful):
        bitmaps.drop_redundant(
            batch.starts, batch.leaves, batch.words, coverers, needed[batch.queries]
        )
    return others[needed]
