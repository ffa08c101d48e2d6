"""The rule of `fit`: the distance to a blend of the nearest prototypes.

The weights w add up to 1 and make |y − Σ w x|² + Σ w² c least, where a prototype's cost is
c = ridge |y − x|² + its doubt. With the residual e = y − Σ w x,

    score² = |e|² − |e · slack|² + cost_weight Σ w² c.

So a row between prototypes is as normal as they are, however few were kept. The ridge limits how
far a blend may reach beyond them, and doubt discounts a prototype with few rows around it. The
slack forgives part of a residual, along the axes on which normal rows miss their blends most.
"""

from dataclasses import dataclass

import numpy as np

from pdd_stream.rules.rule import Rule, Scorer
from pdd_stream.runtime.threads import Threads


@dataclass(frozen=True, eq=False, kw_only=True)
class BlendRule(Rule):
    """`doubts` is (prototypes,). `slack` is (dimensions, axes), orthogonal and shorter than 1."""

    name = "blend"

    doubts: np.ndarray
    slack: np.ndarray
    neighbours: int = 10
    ridge: float = 0.2
    cost_weight: float = 0.2

    def over(self, prototypes: np.ndarray, metric: str) -> "Blender":
        return Blender(self, prototypes)

    def expected(self, scorer: Scorer, points: np.ndarray) -> np.ndarray:
        assert isinstance(scorer, Blender)
        return points - scorer.solve(points, scorer.nearest(points, Threads(1)))[1]


class Blender:
    def __init__(self, rule: BlendRule, prototypes: np.ndarray) -> None:
        from pdd_stream.kernels.blend import Blendable, padded_to_steps
        from pdd_stream.search.indexed import IndexedPoints

        # The kernel checks no bounds.
        width, axes = rule.slack.shape
        if (len(rule.doubts), width) != prototypes.shape or rule.neighbours < 1:
            raise ValueError("The rule does not fit its prototypes.")
        slack = np.zeros((width, padded_to_steps(axes)))
        slack[:, :axes] = rule.slack
        points, doubts = (np.array(one, np.float64, order="C") for one in (prototypes, rule.doubts))
        self._prototypes = Blendable(
            points, doubts, slack, *map(float, (rule.ridge, rule.cost_weight))
        )
        self.index = IndexedPoints(points, "euclidean", Threads(1))
        self._neighbours = min(rule.neighbours, len(points))

    def least(
        self, points: np.ndarray, threads: Threads, enough: float = -np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        nearest = self.nearest(points, threads)
        return self.solve(points, nearest)[0], nearest[:, 0]

    def nearest(self, points: np.ndarray, threads: Threads) -> np.ndarray:
        return self.index.nearest(points, self._neighbours, threads)[1]

    def solve(self, points: np.ndarray, nearest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scores and residuals of points, given the prototypes that each may blend."""
        from pdd_stream.kernels.blend import blend, new_solver
        from pdd_stream.store.partition import frozen

        queries = frozen(np.ascontiguousarray(points, np.float64))
        scores, residuals = np.empty(len(queries)), np.zeros(queries.shape)
        solver = new_solver(nearest.shape[1], self._prototypes.axes.shape[1])
        blend(solver, self._prototypes, queries, np.ascontiguousarray(nearest), scores, residuals)
        return scores, residuals
