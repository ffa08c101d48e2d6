"""FS-EOCC's two rounds of clusters: their centres, and the rows that belong to each."""

import math
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import minimum_spanning_tree
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from pdd_stream.estimators.training import read_points
from pdd_stream.runtime.arrays import group_rows
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.search.index import Index
from pdd_stream.search.neighbours import knn
from pdd_stream.training.preparation import Training

# K-means sees a uniform sample: this many rows for each cluster, and no fewer in all.
ROWS_PER_CLUSTER, MIN_SAMPLE_ROWS = 40, 10_000
# Drawing the sample holds up to twice its rows, and then a copy of those.
SAMPLE_COPIES = 4
# The centres only share out the rows, so they need not converge.
ITERATIONS = 30
# The distances between centres, as lists, as a matrix and as a graph.
CENTRE_PAIR_BYTES = 64

# The centres of one round's clusters, and their sizes.
Round = tuple[np.ndarray, np.ndarray]


def count_clusters(rows: int, complexity: float, min_rows: int) -> int:
    """Return the first round's number of clusters, for a learner that costs rows ** complexity."""
    cheapest = (complexity - 1) ** (1 / complexity) * rows ** (1 - 1 / complexity)
    # Clusters are uneven, so the mean must be well above the smallest that a learner can use.
    return max(min(round(cheapest), math.isqrt(rows), rows // (2 * min_rows)), 1)


def find_rounds(training: Training, count: int, min_rows: int, seed: int) -> list[Round]:
    """Return both rounds of clusters, or only the first if that is a single cluster."""
    plan = training.plan
    room = plan.share(2) // (SAMPLE_COPIES * (8 * plan.width + 16))
    size = min(max(ROWS_PER_CLUSTER * count, MIN_SAMPLE_ROWS), room)
    sample = sample_points(training, size, seed).astype(np.float64, copy=False)

    def find_clusters(count: int, start: np.ndarray | str) -> Round:
        k_means = KMeans(count, init=start, n_init=1, max_iter=ITERATIONS, random_state=seed)
        # One thread, because the order of its sums, and so the centres, would depend on the number.
        with threadpool_limits(1):
            k_means.fit(sample)
        return _drop_small(training, k_means.cluster_centers_, min_rows)

    max_count = math.isqrt(plan.share(4) // CENTRE_PAIR_BYTES)
    first = find_clusters(min(count, len(np.unique(sample, axis=0)), max_count), "k-means++")
    if len(first[0]) == 1:
        return [first]
    midpoints = _find_midpoints(first[0], plan.memory)
    return [first, find_clusters(len(midpoints), midpoints)]


def sample_points(training: Training, size: int, seed: int) -> np.ndarray:
    """Return up to `size` training points, drawn uniformly."""
    sample = BottomK(size)
    for points, positions in read_points(training, "sampling"):
        keys = row_keys(int(positions[0]), int(positions[-1] - positions[0]) + 1, seed)
        sample.offer(keys[positions - positions[0]], points)
    return sample.result()[1]


def assign(training: Training, centres: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the number of each point's nearest centre, the earliest on a tie."""
    return Index(centres).min_score(points, training.run.threads)[1]


def write_clusters(
    training: Training, centres: np.ndarray, sizes: np.ndarray, folder: Path
) -> list[Path]:
    """Write each cluster's points, in input order, to a .npy file of its own."""
    rows, width = training.rows, training.plan.width
    dtype = rows.transform.apply(np.empty((0, width), rows.table.dtype)).dtype
    training.run.workdir.require_space(int(sizes.sum()) * width * dtype.itemsize)
    paths = [folder / f"{number}.npy" for number in range(len(centres))]
    for path, size in zip(paths, sizes.tolist(), strict=True):
        with path.open("wb") as file:
            header = {"descr": dtype.str, "fortran_order": False, "shape": (size, width)}
            np.lib.format.write_array_header_1_0(file, header)
    for points, _ in read_points(training, "sharing out the rows"):
        for cluster, own in group_rows(assign(training, centres, points)):
            with paths[cluster].open("ab") as file:
                file.write(points[own].data)
    return paths


def _drop_small(training: Training, centres: np.ndarray, min_rows: int) -> Round:
    """Drop the centres with too few rows, which then go to their next nearest."""
    sizes = np.zeros(len(centres), np.int64)
    for points, _ in read_points(training, "measuring clusters"):
        sizes += np.bincount(assign(training, centres, points), minlength=len(centres))
    kept = sizes >= min(min_rows, sizes.max())
    return (centres, sizes) if kept.all() else _drop_small(training, centres[kept], min_rows)


def _find_midpoints(centres: np.ndarray, memory: int) -> np.ndarray:
    """Return the middle of each edge of the centres' minimum spanning tree."""
    count = len(centres)
    distances, others = knn(centres, centres, count, memory=memory, threads=1)
    # Sparse, because SciPy reads a dense distance below 1e-8 as a missing edge.
    # Before 1.17 it takes only int32 indices.
    starts = np.arange(count + 1, dtype=np.int32) * count
    graph = csr_array((distances.ravel(), others.ravel().astype(np.int32), starts))
    ends = minimum_spanning_tree(graph).nonzero()
    return (centres[ends[0]] + centres[ends[1]]) / 2
