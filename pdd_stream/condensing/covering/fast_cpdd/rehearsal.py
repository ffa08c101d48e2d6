"""Fast CPDD on a sample of the uncovered rows, in memory, at any theta and without a sweep."""

import math
from dataclasses import replace

import numpy as np

from pdd_stream.condensing.covering.fast_cpdd.draws import WholeDraw
from pdd_stream.condensing.covering.fast_cpdd.driver import HOPELESS
from pdd_stream.condensing.covering.fast_cpdd.rounds import (
    Pace,
    in_memory_batches,
    new_greedy,
    rounds,
)
from pdd_stream.condensing.covering.problem import Problem
from pdd_stream.condensing.covering.prototypes import Prototypes
from pdd_stream.search.live import all_rows
from pdd_stream.search.sampling import StoreSample
from pdd_stream.search.searcher import Searcher
from pdd_stream.store.partition import build_partition

# The share of the tolerance that is spent. The rest lets a sampled `verify` confirm it.
TOLERANCE_SPENT = 0.8
# A cover's growth slows as rows are added, so over a long way it averages this share of its start.
SLOWING = 0.9


class Rehearsal:
    """A `sample` of the rows that `chosen` leaves `uncovered` at the problem's theta.

    Its radii are estimates, until `measure_all` makes them exact.
    """

    def __init__(
        self, problem: Problem, chosen: Prototypes, sample: StoreSample, uncovered: int, seed: int
    ) -> None:
        self.problem, self.chosen, self._seed = problem, chosen, seed
        self.weight, self.exact_up_to = uncovered / len(sample.lots), -math.inf
        store, order = problem.store, np.argsort(sample.positions)
        points, positions = sample.points[order], sample.positions[order]
        self._rows = build_partition(points, positions, store.metric, True, store.run.threads)
        self._radii = np.full(len(order), np.nan)

    def measure_all(self, bound: float) -> None:
        """Find every radius up to `bound`. Up to that theta, a rehearsal is then the real thing."""
        dtype = self.chosen.points.dtype
        points = self._rows.points_at(np.arange(len(self._rows)), dtype)
        self._radii, self.exact_up_to = self.problem.radii_of(points, bound), bound
        self.problem.store.run.candidates += len(points)

    def measured(self, picks: Prototypes, theta: float) -> Prototypes:
        """The picks that are truly inliers, with their exact radii."""
        if theta <= self.exact_up_to:
            return picks
        # In leaf order, consecutive searches read the same rows while they are in the cache.
        nearby = np.argsort(self._rows.slots_of_rows()[self._rows.rows_at(picks.positions)])
        radii = np.empty(len(picks))
        radii[nearby] = self.problem.radii_of(picks.points[nearby], theta)
        self.problem.store.run.candidates += len(picks)
        return replace(picks, radii=radii)[radii <= theta]

    def cover(self, theta: float, most: float = math.inf) -> tuple[Prototypes | None, float]:
        """New prototypes at `theta`, and how many all the uncovered rows are expected to take.

        It gives up, with None, once that is far above `most`.
        """
        store, options = self.problem.store, self.problem.options
        searcher = Searcher(self._rows, store.run.threads, store.plan.scratch_bytes)
        live = all_rows(len(self._rows))
        if theta > self.problem.theta:
            searcher.mark(self.chosen.points, self.chosen.radii, theta, live)
        greedy = new_greedy(theta, self.problem.k, options, store.plan)
        draw = WholeDraw(greedy, searcher, live, [options.seed, self._seed], {})
        allowed = TOLERANCE_SPENT * (options.allowed(store.size) or 0) / self.weight
        batches = in_memory_batches(store.plan)
        pace, pieces, count, lone = Pace(batches.first), [], 0, 0
        exact = theta <= self.exact_up_to
        for picks in rounds(draw, self._radii_at, 0 if exact else allowed, batches, pace):
            pieces.append(picks)
            count, lone = count + len(picks), lone + int(np.count_nonzero(picks.gains == 1))
            # Gains only fall, so this is too low rather than too high.
            expected = self._forecast(count + pace.inliers_left / pace.mean_gain, lone)
            if not pace.done and expected > HOPELESS * most + allowed:
                return None, expected
        picks = Prototypes.joined(pieces)
        if exact:
            picks = _less_weakest(picks, allowed)
        size = self._forecast(len(picks), lone)
        return replace(picks, gains=1 + (picks.gains - 1) * self.weight), size

    def _forecast(self, count: float, lone: int) -> float:
        """A cover grows as a power of the rows.

        One more row needs a prototype about as often as the others needed one to themselves, which
        makes the share of such `lone` prototypes the exponent.
        """
        return count * self.weight ** (SLOWING * lone / max(count, 1))

    def _radii_at(self, slots: np.ndarray, limit: float) -> np.ndarray:
        if len(new := slots[np.isnan(self._radii[slots])]):
            self._radii[new] = self.problem.radii_of.estimate(self._rows.points_at(new))
        return self._radii[slots]


def _less_weakest(picks: Prototypes, rows: float) -> Prototypes:
    """Drop picks of the least gain, latest first, that together newly cover at most `rows`."""
    weakest = np.argsort(-picks.gains, kind="stable")[::-1]
    return picks[np.sort(weakest[np.cumsum(picks.gains[weakest]) > rows])]
