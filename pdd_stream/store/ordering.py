"""Ordering rows so that near ones share a leaf."""

import numpy as np

from pdd_stream.kernels import building
from pdd_stream.kernels.lanes import LANES
from pdd_stream.kernels.tree import LEAF
from pdd_stream.runtime.threads import Threads, slices
from pdd_stream.store.arrays import by_type

ROWS_AT_A_TIME = 16 * LEAF


def arrange(points: np.ndarray, threads: Threads, leaf: int = LEAF) -> np.ndarray:
    """The rows in leaf order. A split depends only on its range, so threads change nothing."""
    size, width = points.shape
    shared = np.arange(size, dtype=np.int32), np.empty(size, np.int32), np.empty(size, np.uint8)
    longest_task = min(max(size // (4 * threads.count), 2**14), 2**20)
    rows = building.TypedRows(*by_type(points))

    def split(span: range) -> list[range]:
        sorter = building.Sorter(
            *shared,
            np.empty(building.BINS, np.int64),
            np.empty((building.MOST_CUTS, 2), np.int64),
            np.empty((4, width)),
            np.empty((32 * building.MOST_CUTS, 2), np.int64),
            leaf,
        )
        step = building.arrange(rows, sorter, span.start, span.stop, len(span) > longest_task)
        return [span[at : at + step] for at in range(0, len(span), step)] if step else []

    spans = [range(size)]
    while spans:
        spans = [part for parts in threads.map(split, spans) for part in parts]
    return shared[0]


def arrange_panels(points: np.ndarray, threads: Threads) -> np.ndarray:
    """Like `arrange`, and then each whole leaf is halved along its widest column, twice."""
    order = arrange(points, threads)
    for part in slices(len(order) // LEAF * LEAF, ROWS_AT_A_TIME):
        for size in (LEAF, 2 * LANES):
            groups = order[part].reshape(-1, size)
            members = points[groups.T]
            widest = members.var(axis=0).argmax(axis=1)
            ranks = members[:, np.arange(len(groups)), widest].T.argsort(axis=1)
            groups[:] = np.take_along_axis(groups, ranks, axis=1)
    return order
