"""Changing the size of a finished cover: pruning it, or filling it up to `max_prototypes`.

Pruning drops the prototypes that later ones made redundant, in two sweeps. The first keeps every
prototype that is some row's only coverer. The second goes through the rest, latest first, and drops
each whose rows all have another coverer still standing. It works within each partition, so beyond
memory a few redundant prototypes survive along the borders.

Filling adds the inliers that a cover serves worst, drawn by squared distance as in k-means++.
Further prototypes with exact radii can only lower scores towards those of the uncondensed rows, so
every promise still holds.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import numpy as np

from pdd_stream.cpdd.coverage import Coverage, RowSample, RowSampler, open_scratch
from pdd_stream.cpdd.problem import Problem, Prototypes
from pdd_stream.kernels.selection import bitmaps
from pdd_stream.kernels.tree import LEAF
from pdd_stream.runtime.parallel import Threads
from pdd_stream.search.balls import PAIR_BYTES, BallBatch, BallCache, Balls, all_rows
from pdd_stream.search.index import Index
from pdd_stream.search.partitioned import Arguments, PartitionedIndex, Step

# If under this share of the prototypes is undecided, the second sweep looks at their rows only.
FEW_UNDECIDED = 0.15
# The prototypes that fill a cover are picked from a random pool of rows, of about this size.
MIN_POOL_ROWS, POOL_ROWS_PER_PICK = 2048, 8
# They are picked in this many steps. The picks within one step do not see each other.
STEPS = 8


def prune(
    index: PartitionedIndex,
    chosen: Prototypes,
    limits: list[float],
    n_protected: int = 0,
    cache: BallCache | None = None,
) -> Prototypes:
    """Keep a subset that covers the same rows at each limit, and the first `n_protected` too.

    A `cache` may be given if the prototypes are rows of the index, with their exact radii.
    """
    kept, n_parts, done = np.arange(len(chosen)) < n_protected, len(index.parts), 0
    with index.run.progress.phase("pruning", 2 * len(limits) * n_parts) as report:
        for limit in limits:
            balls = chosen.balls(limit)
            if cache is not None:
                balls = cache.find_balls(chosen.positions, chosen.radii, limit)
            for step in (_find_sole_coverers, _find_still_needed):
                # Partitions see the flags as they were, so the order of their results is free.
                for part, needed in _sweep_undecided(step, index, balls, kept.copy()):
                    kept[needed] = True
                    report(done + part + 1)
                done += n_parts
    return chosen[kept]


def _sweep_undecided(
    step: Step, index: PartitionedIndex, balls: Balls, kept: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Take the balls, latest first, to each partition that an undecided one reaches.

    Yield the partition's number, and the numbers of the balls that the step needs there.
    """
    reach, sent = balls.reach, {}

    def arguments(part: int) -> Arguments | None:
        near = index.find_in_reach(part, balls.centres, reach)[::-1]
        if kept[near].all():
            return None
        sent[part] = near
        return balls[near], kept[near]

    for part, needed in index.sweep(step, arguments):
        yield part, sent.pop(part)[needed]


def _find_sole_coverers(partition: Index, balls: Balls, kept: np.ndarray) -> np.ndarray:
    """Flag the balls that hold a row which no other holds."""
    # The earliest are the widest, and leave the others few rows to look at.
    balls, live = balls[::-1], all_rows(len(partition))
    once, twice = np.zeros((2, len(live)), np.int64)
    cached, room = [], partition.scratch_bytes // (2 * PAIR_BYTES)
    for batch in balls.find(partition, live):
        bitmaps.note_cover(batch.leaves, batch.words, once, twice)
        live &= ~twice  # these rows can tell us nothing more
        room -= len(batch.leaves)
        if room >= 0:
            cached.append(batch._replace(leaves=batch.leaves.copy(), words=batch.words.copy()))

    only_once, is_sole, n_decided = once & ~twice, np.empty(len(balls), bool), 0
    for batch in cached:
        hits = np.flatnonzero(batch.words & only_once.take(batch.leaves) != 0)
        is_sole[batch.which] = np.diff(np.searchsorted(hits, batch.starts)) > 0
        n_decided = batch.which.stop
    # Only the balls that there was no room to cache are searched for again.
    if n_decided < len(balls):
        is_sole[n_decided:] = balls[n_decided:].count(partition, only_once)[0] > 0
    return is_sole[::-1]


def _find_still_needed(partition: Index, balls: Balls, kept: np.ndarray) -> np.ndarray:
    """Try to drop each ball not `kept` in turn, and return the numbers of those that stay."""
    live, undecided = all_rows(len(partition)), balls[~kept]
    if len(undecided) < FEW_UNDECIDED * len(balls):
        # Only their rows matter, and the many other searches are quick on so few.
        outside = live.copy()
        undecided.mark(partition, outside)
        live &= ~outside
    if live.any():
        balls[kept][::-1].mark(partition, live)

    n_coverers, needed = np.zeros(len(live) * LEAF, np.int32), np.zeros(len(undecided), bool)
    last: BallBatch | None = None
    for last in undecided.find(partition, live):
        bitmaps.add_coverers(last.leaves, last.words, 1, n_coverers)
    # Each batch overwrites the one before, so the balls are at hand only if there was just one.
    for batch in [last] if last and last.which.start == 0 else undecided.find(partition, live):
        flags = needed[batch.which]
        bitmaps.drop_redundant(batch.starts, batch.leaves, batch.words, n_coverers, flags)
    return np.flatnonzero(~kept)[needed]


def fill(problem: Problem, chosen: Prototypes, max_size: int) -> Prototypes:
    """Add distinct inliers to `chosen` until there are `max_size`, or no more can be found."""
    return problem.step("filled", lambda: _add_from_pools(problem, chosen, max_size))


def _add_from_pools(problem: Problem, chosen: Prototypes, max_size: int) -> Prototypes:
    index, run, seed = problem.index, problem.index.run, problem.options.seed
    with (
        run.progress.phase("filling the model", max_size) as report,
        open_scratch(index) as scratch,
    ):
        # Further pools leave out the copies of prototypes: all that they cover at limit 0.
        copies, n_marked = Coverage(index, 0.0, scratch), 0
        pool_size = max(POOL_ROWS_PER_PICK * (max_size - len(chosen)), MIN_POOL_ROWS)
        for attempt in count():
            if not 0 < len(chosen) < max_size:
                break
            if attempt:
                unmarked, n_marked = chosen[n_marked:], len(chosen)
                copies.add(replace(unmarked, radii=np.zeros(len(unmarked))))
            pool_size = min(pool_size, max(index.plan.sample_rows // 2, 1))
            (pool,) = copies.sample(RowSampler(pool_size, [seed, 1, attempt]))
            rng = np.random.default_rng([seed, attempt])
            added = _pick_from_pool(problem, chosen, pool, max_size - len(chosen), rng)
            chosen, pool_size = Prototypes.concatenate([chosen, added]), 4 * pool_size
            report(len(chosen))
            if pool.population == len(pool.keys) or (attempt and not len(added)):
                break
    return chosen


def _pick_from_pool(
    problem: Problem, chosen: Prototypes, pool: RowSample, n_wanted: int, rng: np.random.Generator
) -> Prototypes:
    index, points = problem.index, pool.points
    if not len(points):
        return chosen[:0]

    def score_pool(centres: np.ndarray, radii: np.ndarray | None = None) -> np.ndarray:
        """Return each pool row's least distance to a centre, with its radius added if given."""
        centres_index = Index(centres, index.metric, Threads(1), radii=radii)
        return centres_index.min_score(points, index.run.threads)[0]

    # A row's radius is never above its score, so a covered row is an inlier.
    is_covered = score_pool(chosen.points, chosen.radii) <= problem.theta
    distances = np.where(is_covered, score_pool(chosen.points), 0)
    picks, step_size = np.empty(0, np.int64), math.ceil(min(n_wanted, len(points)) / STEPS)
    while len(picks) < n_wanted and distances.any():
        # The least of some exponential draws, each divided by its weight, are a weighted sample.
        eligible = np.flatnonzero(distances)
        keys = np.log(rng.exponential(size=len(eligible))) - 2 * np.log(distances[eligible])
        new = eligible[np.argsort(keys, kind="stable")[: min(step_size, n_wanted - len(picks))]]
        new = new[np.sort(np.unique(points[new], axis=0, return_index=True)[1])]
        picks = np.concatenate([picks, new])
        distances = np.minimum(distances, score_pool(points[new]))
    radii = problem.radius_finder(points[picks], problem.theta) if len(picks) else np.empty(0)
    index.run.candidates += len(picks)
    added = Prototypes(points[picks], radii, pool.positions[picks], np.zeros(len(picks)))
    return added[radii <= problem.theta]
