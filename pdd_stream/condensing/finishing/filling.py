"""Spending the rest of `max_prototypes` on the inliers that a cover serves worst.

Further prototypes with exact radii can only lower scores towards those of the uncondensed rows,
so every promise still holds. They are drawn as in k-means++, by squared distance.
"""

from itertools import count

import numpy as np

from pdd_stream.condensing.covering.fast_cpdd.draws import draw_uncovered
from pdd_stream.condensing.covering.marking import Coverage
from pdd_stream.condensing.covering.problem import Problem
from pdd_stream.condensing.covering.prototypes import Prototypes
from pdd_stream.search.sampling import StoreSample, seed_key
from pdd_stream.search.scoring import BallScorer
from pdd_stream.store.ledger import fresh_ledger

LEAST_POOL, POOL_PER_PICK = 2048, 8
# Picks within one step do not see each other.
STEPS = 8


def fill(problem: Problem, chosen: Prototypes, most: int) -> Prototypes:
    """Add distinct accepted rows to `chosen` until there are `most`, or no more can be found."""
    store, run, name = problem.store, problem.store.run, problem.name("filled")
    if saved := run.checkpoints.load(name):
        return Prototypes.restored(saved, "chosen")
    with run.progress.phase("filling the model", most) as reach, fresh_ledger(store) as ledger:
        # At limit 0 and radius 0, a prototype covers just its own copies.
        copies, marked = Coverage(store, ledger, 0.0), 0
        size = max(POOL_PER_PICK * (most - len(chosen)), LEAST_POOL)
        for attempt in count():
            if not 0 < len(chosen) < most:
                break
            if attempt:
                new, marked = chosen[marked:], len(chosen)
                copies.add(Prototypes(new.points, 0 * new.radii, new.positions, new.gains))
            size = min(size, max(store.plan.sample_rows // 2, 1))
            pool, unmarked = draw_uncovered(
                copies, size, seed_key(problem.options.seed, 1, attempt)
            )
            rng = np.random.default_rng([problem.options.seed, attempt])
            added = _pick(problem, chosen, pool, most - len(chosen), rng)
            chosen, size = Prototypes.joined([chosen, added]), 4 * size
            reach(len(chosen))
            if unmarked == len(pool.lots) or (attempt and not len(added)):
                break
    run.save(name, chosen.saved("chosen"))
    return chosen


def _pick(
    problem: Problem, chosen: Prototypes, pool: StoreSample, wanted: int, rng: np.random.Generator
) -> Prototypes:
    store, points = problem.store, pool.points
    if not len(points):
        return chosen[:0]

    def least(centres: np.ndarray, radii: np.ndarray | float = 0.0) -> np.ndarray:
        scorer = BallScorer(centres, np.full(len(centres), radii), store.metric)
        return scorer.least(points, store.run.threads)[0]

    # A row's radius is never above its score, so an accepted row is an inlier.
    gaps = np.where(least(chosen.points, chosen.radii) <= problem.theta, least(chosen.points), 0)
    picks, step = np.empty(0, np.int64), -(-min(wanted, len(points)) // STEPS)
    while len(picks) < wanted and len(free := np.flatnonzero(gaps)):
        # The first arrivals in a race of exponential clocks are a weighted sample.
        arrivals = np.log(rng.exponential(size=len(free))) - 2 * np.log(gaps[free])
        new = free[np.argsort(arrivals, kind="stable")[: min(step, wanted - len(picks))]]
        new = new[np.sort(np.unique(points[new], axis=0, return_index=True)[1])]
        picks, gaps = np.concatenate([picks, new]), np.minimum(gaps, least(points[new]))
    radii = problem.radii_of(points[picks], problem.theta) if len(picks) else np.empty(0)
    store.run.candidates += len(picks)
    added = Prototypes(points[picks], radii, pool.positions[picks], np.zeros(len(picks)))
    return added[radii <= problem.theta]
