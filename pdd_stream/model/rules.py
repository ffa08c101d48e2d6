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

        b = |e|² − |e · residual_axes|² + cost_weight Σ w² c + (nearest_weight d)²
        score² = b + r h / (r + h) + gap_weight Σ g².

    So a row between prototypes is nearly as normal as they are, however few were kept. In the
    second term r is the nearest prototype's remoteness, and h = max(ceiling − b, 0). It ranks a
    row that resembles only remote training rows high, since those may have been faults, but never
    lifts it beyond the ceiling, since they may be a rare normal state. In the third term g is how
    deep a coordinate lies in a gap, so that one bad column among many is seen. It is doubled
    between two states, where the blend is of no help.

    Attributes:
        penalties: (prototypes,), which discount a prototype that has few rows around it.
        residual_axes: (dimensions, axes), orthogonal and shorter than 1. They forgive part of a
            residual along the directions in which normal rows miss their blends most.
        ridge: limits how far a blend may reach beyond its prototypes.
        nearest_weight: catches a row midway between two distant states, which a blend of both
            would reproduce exactly.
        remoteness: (prototypes,), how far each lies from the bulk of the rows, or None.
        gaps: (3, gaps), the coordinate and the two ends of each stretch in which training had no
            value, or None. Those beyond the lowest and the highest value have an infinite end.
    """

    name = "blend"

    penalties: np.ndarray
    residual_axes: np.ndarray
    neighbours: int = 8  # as many as the kernel adds in one step
    ridge: float = 0.2
    cost_weight: float = 0.1
    nearest_weight: float = 0.2
    remoteness: np.ndarray | None = None
    ceiling: float = 0.0
    gaps: np.ndarray | None = None
    gap_weight: float = 0.0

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
        self._rule, self._middle = rule, self.points.mean(axis=0)

    def min_score(
        self, points: np.ndarray, threads: Threads, enough: float = -np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's score and its nearest prototype. It never stops early."""
        distances, nearest = self.index.nearest(points, self._neighbours, threads)
        blended = self.solve(points, nearest)[0]
        # Unlike hypot, a square root rounds alike on every processor.
        squares = blended**2 + (self._rule.nearest_weight * distances[:, 0]) ** 2
        squares += self._measure_lifts(squares, nearest)
        rows, _, terms = self._find_cells_in_gaps(points)
        np.add.at(squares, rows, terms)
        return np.sqrt(squares), nearest[:, 0]

    def explain(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the point expected for each point, and each coordinate's part of its score².

        The expected point is the blend. But a point between two distant states is its own blend,
        so where the nearest prototype adds more to the score, and in a gap, that is expected.
        """
        nearest = self.index.nearest(points, self._neighbours, Threads(1))[1]
        blended, residuals = self.solve(points, nearest)
        prototypes = self.points[nearest[:, 0]]
        from_prototype = np.square(self._rule.nearest_weight * (points - prototypes))
        parts = _share_out(blended**2, residuals) + from_prototype
        if self._rule.remoteness is not None:
            lifts = self._measure_lifts(blended**2 + from_prototype.sum(axis=1), nearest)
            parts += _share_out(lifts, points - self._middle)
        rows, coordinates, terms = self._find_cells_in_gaps(points)
        parts[rows, coordinates] += terms

        is_between = from_prototype.sum(axis=1) > np.square(residuals).sum(axis=1)
        expected = np.where(is_between[:, None], prototypes, points - residuals)
        expected[rows, coordinates] = prototypes[rows, coordinates]
        return expected, parts

    def _measure_lifts(self, squares: np.ndarray, nearest: np.ndarray) -> np.ndarray:
        """Return what the remoteness of the nearest prototypes adds to these squared scores."""
        if self._rule.remoteness is None:
            return np.zeros(len(squares))
        remoteness = self._rule.remoteness[nearest[:, 0]]
        room = np.maximum(self._rule.ceiling - squares, 0)
        return room * (remoteness / np.maximum(remoteness + room, np.finfo(float).tiny))

    def _find_cells_in_gaps(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the row and the coordinate of each cell in a gap, and its term of the score²."""
        columns, low, high = np.empty((3, 0)) if self._rule.gaps is None else self._rule.gaps
        columns = columns.astype(np.int64)
        values = points.take(columns, axis=1)
        rows, gaps = np.divmod(np.flatnonzero((low < values) & (values < high)), len(columns))
        values = values[rows, gaps]
        depths = np.minimum(values - low[gaps], high[gaps] - values)
        depths *= 1 + np.isfinite(high - low)[gaps]
        return rows, columns[gaps], self._rule.gap_weight * depths**2

    def solve(self, points: np.ndarray, nearest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Blend the prototypes numbered `nearest` (points, count) for each point.

        Return the root of b without its term for the nearest prototype, and the residuals.
        """
        from pdd_stream.kernels.blend import blend, new_solver
        from pdd_stream.search.trees import frozen

        queries = frozen(np.ascontiguousarray(points, np.float64))
        scores, residuals = np.empty(len(queries)), np.zeros(queries.shape)
        solver = new_solver(nearest.shape[1], self._prototypes.axes.shape[1])
        blend(solver, self._prototypes, queries, np.ascontiguousarray(nearest), scores, residuals)
        return scores, residuals


def _share_out(amounts: np.ndarray, differences: np.ndarray) -> np.ndarray:
    """Divide each row's amount among its coordinates, as their squared differences or evenly."""
    squares = np.square(differences)
    squares[~squares.any(axis=1)] = 1
    return amounts[:, None] * (squares / squares.sum(axis=1, keepdims=True))
