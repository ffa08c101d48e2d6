"""Points that fit in memory, indexed once and searched many times."""

import numpy as np

from pdd_stream.runtime.threads import Threads
from pdd_stream.search.scoring import SCRATCH_BYTES, BallScorer
from pdd_stream.search.searcher import Searcher
from pdd_stream.store.partition import build_partition, narrowest
from pdd_stream.store.route import boxes_prune

# With fewer queries than this, building a tree takes longer than scanning.
LEAST_QUERIES_FOR_BOXES = 256


class IndexedPoints:
    """At least one point. Threads and forked processes can share it.

    `queries` is about how many will be asked in all, which decides how much building is worth.
    """

    def __init__(
        self,
        points: np.ndarray,
        metric: str,
        threads: Threads,
        queries: float = np.inf,
        scratch_bytes: int = SCRATCH_BYTES,
    ) -> None:
        points = narrowest(np.ascontiguousarray(points))
        boxes = queries >= LEAST_QUERIES_FOR_BOXES and boxes_prune(points, metric)
        self.partition = build_partition(points, 0, metric, boxes, threads)
        self.scratch_bytes = scratch_bytes
        self._scorer = BallScorer(self.partition, np.zeros(len(points)), metric, scratch_bytes)

    def __len__(self) -> int:
        return len(self.partition)

    def searcher(self, threads: Threads) -> Searcher:
        return Searcher(self.partition, threads, self.scratch_bytes)

    def nearest(
        self, queries: np.ndarray, k: int, threads: Threads, bounds: np.ndarray | float = np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """The distances and numbers (queries, k) of the nearest; inf and -1 beyond `bounds`."""
        if k == 1 and np.all(bounds == np.inf):  # the least score needs no lists, and is quicker
            distances, numbers = self._scorer.least(queries, threads)
            return distances[:, None], numbers[:, None]
        distances, slots = self.searcher(threads).nearest(queries, k, bounds)
        return distances, np.where(slots < 0, -1, self.partition.positions_at(slots))

    def kth_distance(
        self, queries: np.ndarray, k: int, threads: Threads, bounds: np.ndarray | float = np.inf
    ) -> np.ndarray:
        """The distance to the k-th nearest point; inf where it is beyond `bounds`."""
        if k == 1:
            return self.nearest(queries, k, threads, bounds)[0][:, 0]
        return self.searcher(threads).kth_distance(queries, k, bounds)

    def gaps_beyond(self, queries: np.ndarray, reach: float, threads: Threads) -> np.ndarray:
        """The distance to the nearest point if that is beyond `reach`; else no more than it."""
        return self._scorer.least(queries, threads, reach)[0]
