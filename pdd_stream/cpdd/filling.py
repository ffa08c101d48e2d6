"""Spending the rest of `max_prototypes` on the inliers that a cover serves worst.

Further prototypes with exact radii can only lower scores towards those of the uncondensed rows,
so every promise still holds. They are drawn as in k-means++, by squared distance.
"""

import math
from dataclasses import replace
from itertools import count

import numpy as np

from pdd_stream.cpdd.coverage import Coverage
from pdd_stream.cpdd.problem import Problem, Prototypes
from pdd_stream.runtime.parallel import Threads
from pdd_stream.search.index import Index
from pdd_stream.search.partitioned import open_partition_state
from pdd_stream.search.sampling import RowSample, seed_key

# The new prototypes are picked from a random pool of rows, of about this size.
MIN_POOL_ROWS, POOL_ROWS_PER_PICK = 2048, 8
# They are picked in this many steps. The picks within one step do not see each other.
STEPS = 8


def fill(problem: Problem, chosen: Prototypes, max_size: int) -> Prototypes:
    """Add distinct inliers to `chosen` until there are `max_size`, or no more can be found."""
    return problem.step("filled", lambda: _add_from_pools(problem, chosen, max_size))


def _add_from_pools(problem: Problem, chosen: Prototypes, max_size: int) -> Prototypes:
    index, run, seed = problem.index, problem.index.run, problem.options.seed
    with (
        run.progress.phase("filling the model", max_size) as report,
        open_partition_state(index) as state,
    ):
        # Further pools leave out the copies of prototypes: all that they cover at limit 0.
        copies, n_marked = Coverage(index, state, 0.0), 0
        pool_size = max(POOL_ROWS_PER_PICK * (max_size - len(chosen)), MIN_POOL_ROWS)
        for attempt in count():
            if not 0 < len(chosen) < max_size:
                break
            if attempt:
                unmarked, n_marked = chosen[n_marked:], len(chosen)
                copies.add(replace(unmarked, radii=np.zeros(len(unmarked))))
            pool_size = min(pool_size, max(index.plan.sample_rows // 2, 1))
            pool, n_rows = copies.sample_uncovered(pool_size, seed_key(seed, 1, attempt))
            rng = np.random.default_rng([seed, attempt])
            added = _pick_from_pool(problem, chosen, pool, max_size - len(chosen), rng)
            chosen, pool_size = Prototypes.concatenate([chosen, added]), 4 * pool_size
            report(len(chosen))
            if n_rows == len(pool.keys) or (attempt and not len(added)):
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
