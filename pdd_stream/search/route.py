"""Choosing between the box tree and the plain scan. The choice changes no result."""

import numpy as np

from pdd_stream.kernels.tree import LEAF
from pdd_stream.runtime.threads import Threads
from pdd_stream.search.searcher import Searcher
from pdd_stream.store.partition import build_partition

ALWAYS_BOXES, NEVER_BOXES = 10, 96  # columns
SAMPLE_ROWS, PROBES = 4096, 24
# A walk takes about three times a scan's time on each leaf, but prunes better on more rows.
MOST_LEAVES_VISITED = 0.45


def boxes_prune(points: np.ndarray, metric: str) -> bool:
    """Whether boxes are worth walking on rows like these, by counting pruned leaves on a sample."""
    size, width = points.shape
    if width <= ALWAYS_BOXES or width > NEVER_BOXES or size <= 4 * LEAF:
        return width <= ALWAYS_BOXES
    sample = np.ascontiguousarray(points[:: -(-size // SAMPLE_ROWS)], np.float64)
    partition = build_partition(sample, 0, metric, True, Threads(1))
    tree, probes = partition.tree, sample[:: len(sample) // PROBES]
    reach = Searcher(partition, Threads(1), 0).kth_distance(probes, 2) * tree.scale
    corners = tree.boxes[: tree.levels[1]].transpose(1, 0, 3, 2).reshape(2, -1, width)
    low, high = corners[:, : partition.leaves]
    visited = [
        (box_distances((probe - tree.origin) * tree.scale, low, high, metric) <= limit).mean()
        for probe, limit in zip(probes, reach, strict=True)
    ]
    return bool(np.mean(visited) <= MOST_LEAVES_VISITED)


def box_distances(points: np.ndarray, low: np.ndarray, high: np.ndarray, metric: str) -> np.ndarray:
    """The distance from points to boxes; the arguments broadcast along all but the last axis."""
    gaps = np.maximum(np.maximum(low - points, points - high), 0)
    return np.linalg.norm(gaps, {"manhattan": 1, "chebyshev": np.inf}.get(metric), axis=-1)
