"""The two rules by which prototypes give a score. Neither knows how the prototypes were chosen.

The ball rule is the paper's, and serves `condense`. The blend rule serves `fit`. Kernels are
imported only when a scorer is built, so that opening a model does not load Numba.
"""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from pdd_stream.runtime.arrays import unshared
from pdd_stream.runtime.parallel import Threads


class Scorer(Protocol):
    """A rule over indexed prototypes. It never changes, so threads and forks can share it."""

    def min_score(
        self, points: np.ndarray, threads: Threads, enough: float = -np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's score, and the number of the prototype that decides it.

        The search may stop early for a point that scores at most `enough`, and then returns some
        score that is also at most `enough`.
        """


@dataclass(frozen=True, eq=False, kw_only=True)
class Rule:
    """What both rules hold.

    Attributes:
        radii: (prototypes,), the distance from each to its k-th nearest training row.
        theta: the score within which `condense` covered the training inliers. It is the threshold
            of a model that is not calibrated.
    """

    name: ClassVar[str]

    radii: np.ndarray
    k: int
    theta: float = 0.0

    def __post_init__(self) -> None:
        radii = unshared(self.radii, np.float64)
        vars(self).update(radii=radii, k=int(self.k), theta=float(self.theta))

    def build_scorer(self, prototypes: np.ndarray, metric: str) -> Scorer:
        """Index the points of the prototypes."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class BallRule(Rule):
    """A point's score is the smallest distance + radius over the prototypes."""

    name = "ball"

    def build_scorer(self, prototypes: np.ndarray, metric: str) -> Scorer:
        from pdd_stream.search.index import Index

        return Index(prototypes, metric, Threads(1), radii=self.radii)


@dataclass(frozen=True, eq=False, kw_only=True)
class BlendRule(Rule):
    """A point's score is its distance from the best weighted mean of its nearest prototypes.

    For a point y, each of the `neighbours` nearest prototypes x has the cost
    c = ridge |y − x|² + its penalty. The weights w add up to 1 and minimise |e|² + Σ w² c, where
    e = y − Σ w x is the residual. With d the distance to the nearest prototype,

        score² = |e|² − |e · residual_axes|² + cost_weight Σ w² c + (nearest_weight d)².

    So a row between prototypes is nearly as normal as they are, however few were kept.

    Attributes:
        penalties: (prototypes,), which discount a prototype that has few rows around it.
        residual_axes: (dimensions, axes), orthogonal and shorter than 1. They forgive part of a
            residual along the directions in which normal rows miss their blends most.
        ridge: limits how far a blend may reach beyond its prototypes.
        nearest_weight: catches a row midway between two distant states, which a blend of both
            would reproduce exactly. At 0.3 it cost no detection on 55 real tables.
    """

    name = "blend"

    penalties: np.ndarray
    residual_axes: np.ndarray
    neighbours: int = 10
    ridge: float = 0.2
    cost_weight: float = 0.2
    nearest_weight: float = 0.3

    def build_scorer(self, prototypes: np.ndarray, metric: str) -> "BlendScorer":
        return BlendScorer(self, prototypes)


class BlendScorer:
    """The blend rule over indexed prototypes. Angles are measured as chords, so it is Euclidean."""

    def __init__(self, rule: BlendRule, prototypes: np.ndarray) -> None:
        from pdd_stream.kernels.blend import Blendable, padded_to_steps
        from pdd_stream.search.index import Index

        # The kernel checks no bounds.
        dimensions, n_axes = rule.residual_axes.shape
        if (len(rule.penalties), dimensions) != prototypes.shape or rule.neighbours < 1:
            raise ValueError("The rule does not fit its prototypes.")
        axes = np.zeros((dimensions, padded_to_steps(n_axes)))
        axes[:, :n_axes] = rule.residual_axes
        self.points = np.array(prototypes, np.float64, order="C")
        self.index = Index(self.points, "euclidean", Threads(1))
        penalties = np.array(rule.penalties, np.float64, order="C")
        constants = float(rule.ridge), float(rule.cost_weight)
        self._prototypes = Blendable(self.points, penalties, axes, *constants)
        self._neighbours = min(rule.neighbours, len(self.points))
        self._nearest_weight = rule.nearest_weight

    def min_score(
        self, points: np.ndarray, threads: Threads, enough: float = -np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's score and its nearest prototype. It never stops early."""
        distances, nearest = self.index.nearest(points, self._neighbours, threads)
        scores = self.solve(points, nearest)[0]
        if self._nearest_weight:
            # Unlike hypot, a square root rounds alike on every processor.
            scores = np.sqrt(scores**2 + (self._nearest_weight * distances[:, 0]) ** 2)
        return scores, nearest[:, 0]

    def explain(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the point expected for each point, and each coordinate's squared distance.

        The expected point is the blend. But a point between two distant states is its own blend,
        so where the nearest prototype adds more to the score than the residual, that is expected.
        """
        nearest = self.index.nearest(points, self._neighbours, Threads(1))[1]
        blends, prototypes = points - self.solve(points, nearest)[1], self.points[nearest[:, 0]]
        from_blend = np.square(points - blends)
        from_prototype = np.square(self._nearest_weight * (points - prototypes))
        is_between = from_prototype.sum(axis=1) > from_blend.sum(axis=1)
        return np.where(is_between[:, None], prototypes, blends), from_blend + from_prototype

    def solve(self, points: np.ndarray, nearest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Blend the prototypes numbered `nearest` (points, count) for each point.

        Return the scores without their term for the nearest prototype, and the residuals.
        """
        from pdd_stream.kernels.blend import blend, new_solver
        from pdd_stream.search.trees import frozen

        queries = frozen(np.ascontiguousarray(points, np.float64))
        scores, residuals = np.empty(len(queries)), np.zeros(queries.shape)
        solver = new_solver(nearest.shape[1], self._prototypes.axes.shape[1])
        blend(solver, self._prototypes, queries, np.ascontiguousarray(nearest), scores, residuals)
        return scores, residuals
