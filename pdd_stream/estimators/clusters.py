"""FS-EOCC's two rounds of clusters: their centres, and the rows that belong to each."""

import math
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import minimum_spanning_tree
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from pdd_stream.estimators.training import Training
from pdd_stream.model.preprocessing import group_rows
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.search.index import Index
from pdd_stream.search.neighbours import knn

# K-means sees a uniform sample: this many rows for each cluster, and no fewer in all.
ROWS_PER_CLUSTER, MIN_SAMPLE_ROWS = 40, 10_000
# Drawing the sample holds up to twice its rows, and then a copy of those.
SAMPLE_COPIES = 4
# The centres only share out the rows, so they need not converge.
ITERATIONS = 30
# The distances between centres, as lists, as a matrix and as a graph.
CENTRE_PAIR_BYTES = 64


def count_clusters(rows: int, complexity: float, min_rows: int) -> int:
    """Return the first round's number of clusters, for a learner that costs rows ** complexity."""
    cheapest = (complexity - 1) ** (1 / complexity) * rows ** (1 - 1 / complexity)
    # Clusters are uneven, so the mean must be well above the smallest that a learner can use.
    return max(min(round(cheapest), math.isqrt(rows), rows // (2 * min_rows)), 1)


class Clustering:
    """Finds clusters of the training rows and shares the rows out, within the budget."""

    def __init__(self, training: Training) -> None:
        self.read_blocks, self.rows = training.read_blocks, training.rows
        self.run, self.plan = training.run, training.plan

    def find_rounds(
        self, count: int, min_rows: int, seed: int
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the centres and sizes of each round. A single cluster needs no second round."""
        room = self.plan.share(2) // (SAMPLE_COPIES * (8 * self.plan.width + 16))
        size = min(max(ROWS_PER_CLUSTER * count, MIN_SAMPLE_ROWS), room)
        sample = self.sample(size, seed).astype(np.float64, copy=False)
        distinct = len(np.unique(sample, axis=0))
        count = min(count, distinct, math.isqrt(self.plan.share(4) // CENTRE_PAIR_BYTES))
        first = self._drop_small(_run_k_means(sample, count, "k-means++", seed), min_rows)
        if len(first[0]) == 1:
            return [first]
        starts = self._find_midpoints(first[0])
        return [first, self._drop_small(_run_k_means(sample, len(starts), starts, seed), min_rows)]

    def sample(self, size: int, seed: int) -> np.ndarray:
        """Return up to `size` points, drawn uniformly."""
        sample = BottomK(size)
        for points, positions in self.read_blocks("sampling"):
            keys = row_keys(int(positions[0]), int(positions[-1] - positions[0]) + 1, seed)
            sample.offer(keys[positions - positions[0]], points)
        return sample.result()[1]

    def assign(self, centres: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return the number of each point's nearest centre, the earliest on a tie."""
        return Index(centres).min_score(points, self.run.threads)[1]

    def gather(self, centres: np.ndarray, sizes: np.ndarray, name: str) -> list[Path]:
        """Write each cluster's points, in input order, to a .npy file in the folder `name`."""
        width = self.plan.width
        dtype = self.rows.transform.apply(np.empty((0, width), self.rows.table.dtype)).dtype
        self.run.workdir.require_space(int(sizes.sum()) * width * dtype.itemsize)
        paths = [self.run.workdir.folder(name) / f"{number}.npy" for number in range(len(centres))]
        for path, size in zip(paths, sizes.tolist(), strict=True):
            with path.open("wb") as file:
                header = {"descr": dtype.str, "fortran_order": False, "shape": (size, width)}
                np.lib.format.write_array_header_1_0(file, header)
        for points, _ in self.read_blocks("sharing out the rows"):
            for cluster, rows in group_rows(self.assign(centres, points)):
                with paths[cluster].open("ab") as file:
                    file.write(points[rows].data)
        return paths

    def _find_midpoints(self, centres: np.ndarray) -> np.ndarray:
        """Return the middle of each edge of the centres' minimum spanning tree."""
        count = len(centres)
        distances, others = knn(centres, centres, count, memory=self.run.memory, threads=1)
        # Sparse, because SciPy reads a dense distance below 1e-8 as a missing edge.
        # Before 1.17 it takes only int32 indices.
        starts = np.arange(count + 1, dtype=np.int32) * count
        graph = csr_array((distances.ravel(), others.ravel().astype(np.int32), starts))
        ends = minimum_spanning_tree(graph).nonzero()
        return (centres[ends[0]] + centres[ends[1]]) / 2

    def _drop_small(self, centres: np.ndarray, min_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Drop the centres with too few rows, which go to their next nearest. Return sizes too."""
        sizes = self._count_rows(centres)
        kept = sizes >= min(min_rows, sizes.max())
        return (centres, sizes) if kept.all() else self._drop_small(centres[kept], min_rows)

    def _count_rows(self, centres: np.ndarray) -> np.ndarray:
        sizes = np.zeros(len(centres), np.int64)
        for points, _ in self.read_blocks("measuring clusters"):
            sizes += np.bincount(self.assign(centres, points), minlength=len(centres))
        return sizes


def _run_k_means(sample: np.ndarray, count: int, start: np.ndarray | str, seed: int) -> np.ndarray:
    # One thread, because the order of its sums, and so the centres, would depend on the number.
    with threadpool_limits(1):
        k_means = KMeans(count, init=start, n_init=1, max_iter=ITERATIONS, random_state=seed)
        return k_means.fit(sample).cluster_centers_
