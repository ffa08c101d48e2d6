"""The least-score reduction over a set of prototypes."""

import numpy as np

from pdd_stream.kernels.jobs.least import Least
from pdd_stream.kernels.lanes import LANES
from pdd_stream.kernels.margins import ROUNDOFF
from pdd_stream.kernels.shortlists import Shortlists
from pdd_stream.kernels.tree import LEAF, Tree
from pdd_stream.runtime.threads import Threads
from pdd_stream.search.searcher import Searcher
from pdd_stream.search.shortlists import queries_to_repay, settled_by, shortlists_of
from pdd_stream.store.partition import (
    Partition,
    build_partition,
    fill_upper_levels,
    frozen,
    narrowest,
)
from pdd_stream.store.route import boxes_prune

SCRATCH_BYTES = 8 * 2**20

# The first four fields of a `Least`.
Radii = tuple[float, np.ndarray, np.ndarray, np.ndarray]


class BallScorer:
    """Prototypes, indexed once. Threads and forked processes can share it.

    `points` may also be a partition that holds them.
    """

    def __init__(
        self,
        points: np.ndarray | Partition,
        radii: np.ndarray,
        metric: str,
        scratch_bytes: int = SCRATCH_BYTES,
    ) -> None:
        self._partition = points if isinstance(points, Partition) else None
        if isinstance(points, np.ndarray) and len(points):
            points = narrowest(np.ascontiguousarray(points))
            boxes = boxes_prune(points, metric)
            self._partition = build_partition(points, 0, metric, boxes, Threads(1))
        self._radii, self._scratch_bytes = np.array(radii, np.float64), scratch_bytes
        self._laid_out: tuple[np.ndarray, Radii] | None = None
        self._shortlists: Shortlists | None = None
        self._lenient_queries = 0

    def least(
        self, points: np.ndarray, threads: Threads, enough: float = -np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each point's least d + r and the earliest prototype that gives it; else inf and -1.

        A point that scores at most `enough` may get any prototype's d + r that is as low as that.
        """
        if self._partition is None:
            return np.full(len(points), np.inf), np.full(len(points), -1, np.int64)
        searcher = Searcher(self._partition, threads, self._scratch_bytes).ready_for(len(points))
        if enough == -np.inf:
            return self._searched(searcher, points, enough)
        # Threads may race here, at the price of building the lists later or twice.
        self._lenient_queries += len(points)
        if self._shortlists is None:
            if self._lenient_queries < queries_to_repay(self._partition):
                return self._searched(searcher, points, enough)
            self._shortlists = shortlists_of(searcher, self._radii[searcher.tree.row_of])
        scores, winners = settled_by(self._shortlists, points, enough, threads)
        if len(rest := np.flatnonzero(winners < 0)):
            scores[rest], winners[rest] = self._searched(searcher, points[rest], enough)
        return scores, winners

    def _searched(
        self, searcher: Searcher, points: np.ndarray, enough: float
    ) -> tuple[np.ndarray, np.ndarray]:
        scores, winners = np.empty(len(points)), np.empty(len(points), np.int64)
        # A wide index is rebuilt once it has seen enough queries, and the radii must follow.
        tree, laid_out = searcher.tree, self._laid_out
        if laid_out is None or laid_out[0] is not tree.row_of:
            laid_out = self._laid_out = tree.row_of, _lay_out(self._radii, tree)
        radii = laid_out[1]

        def make_job(query_slots: int) -> Least:
            return Least(*radii, scores, winners, np.empty(LEAF, np.float32), float(enough))

        searcher.run(points, make_job, k=1)
        return scores, winners


def _lay_out(radii: np.ndarray, tree: Tree) -> Radii:
    by_slot, leaves = radii[tree.row_of], -(-tree.size // LEAF)
    floors = np.full(leaves * LEAF, 1e38, np.float32)
    floors[: tree.size] = np.minimum(by_slot * tree.scale * (1 - 2 * ROUNDOFF), 1e38)
    node_floors = np.full((len(tree.boxes), LANES), 1e38, np.float32)
    if len(tree.boxes):
        node_floors.flat[:leaves] = floors.reshape(-1, LEAF).min(axis=1)
        fill_upper_levels(node_floors, tree.levels, np.minimum)
    return float(by_slot.min()), frozen(by_slot), frozen(floors), frozen(node_floors)
