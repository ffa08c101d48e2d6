"""Choosing between the box tree and the plain scan."""

import numpy as np

from pdd_stream.kernels.tree import LEAF
from pdd_stream.runtime.threads import Threads
from pdd_stream.store.partition import build_partition, distances_to_box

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
    leaf_order = build_partition(sample, 0, metric, True, Threads(1)).tree.row_of
    leaves = sample[leaf_order[: len(sample) // LEAF * LEAF]].reshape(-1, LEAF, width)
    probes = sample[:: len(sample) // PROBES]
    # A point is a box too, so this is the distance from each probe to its nearest other row.
    reach = [np.partition(distances_to_box(sample, [p, p], metric), 1)[1] for p in probes]
    visited = [
        distances_to_box(probes, [leaf.min(axis=0), leaf.max(axis=0)], metric) <= reach
        for leaf in leaves
    ]
    return bool(np.mean(visited) <= MOST_LEAVES_VISITED)
