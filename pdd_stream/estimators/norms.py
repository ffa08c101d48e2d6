"""NNDD's score: a norm of the distances from a point to its k nearest reference rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.threads import Threads, slices
from pdd_stream.search.neighbours import MERGE_BYTES, nearest_in_store
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.store.partition import Partition, build_partition, narrowest
from pdd_stream.store.parts import ResidentPart
from pdd_stream.store.plan import Plan
from pdd_stream.store.route import boxes_prune
from pdd_stream.store.store import Store

NORMS = (1, 2, np.inf)


@dataclass(frozen=True)
class NeighbourNorm:
    k: int
    norm: float

    def __post_init__(self) -> None:
        if isinstance(self.norm, bool) or self.norm not in NORMS:
            raise InputError(f"norm must be 1, 2 or float('inf'), not {self.norm!r}.")

    def of(self, distances: np.ndarray) -> np.ndarray:
        """The norm of ascending `distances` (..., k).

        Sums run in order, so that the result does not depend on the batch, and never falls when
        a distance grows. CNNDD's consistency rests on that.
        """
        largest = distances[..., -1]
        if self.norm == 1:
            return distances.cumsum(axis=-1)[..., -1]
        if self.norm == 2:
            # Squares can vanish, but no norm is below the largest distance.
            return np.maximum(np.sqrt(np.square(distances).cumsum(axis=-1)[..., -1]), largest)
        return largest

    @property
    def slope(self) -> float:
        """The most that a score can rise for each unit that its point moves."""
        return float(self.k ** (1 / self.norm))

    def scores(self, store: Store, points: np.ndarray) -> np.ndarray:
        """Each point's score against all the rows of a store."""
        if self.norm == np.inf:
            return RadiusFinder(store, self.k)(points)
        scores = np.empty(len(points))
        for batch in self.batches(store.plan, len(points)):
            scores[batch] = self.of(nearest_in_store(store, points[batch], self.k)[0])
        return scores

    def batches(self, plan: Plan, count: int) -> list[slice]:
        """Slices of `count` points whose lists of neighbours fit the budget."""
        return slices(count, plan.merge_bytes // (MERGE_BYTES * self.k))


def indexed(points: np.ndarray, metric: str, threads: Threads) -> Partition:
    """At least one point, ready to be searched."""
    return build_partition(narrowest(points), 0, metric, boxes_prune(points, metric), threads)


class HeldPoints:
    """Reference points in memory. Their index is built on first use and never pickled."""

    def __init__(self, points: np.ndarray, metric: str) -> None:
        self.points, self.metric = points, metric
        self._partition: Partition | None = None

    def store(self, run: Run) -> Store:
        if self._partition is None:
            self._partition = indexed(self.points, self.metric, run.threads)
        plan = Plan(run.memory, self.points.shape[1])
        return Store([ResidentPart(self._partition)], self.metric, plan, run)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.points, self.metric)
