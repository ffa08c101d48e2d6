"""Finding equal float32 or float64 rows. No filter can tell them apart, so they slow searches."""

import numpy as np

from pdd_stream.runtime.threads import slices

# Copies are looked for in earnest only if so many evenly spaced rows hold some.
GLANCE_ROWS, GLANCE_COPIES = 256, 3
VALUES_AT_A_TIME = 2**14


def has_many_copies(points: np.ndarray) -> bool:
    if len(points) <= GLANCE_COPIES or points.dtype not in (np.float32, np.float64):
        return False
    hashes = np.sort(_hashes(points[:: -(-len(points) // GLANCE_ROWS)]))
    return int(np.count_nonzero(hashes[1:] == hashes[:-1])) >= GLANCE_COPIES


def distinct(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of some rows, ascending, and for every row which of those it equals."""
    order, firsts = _runs(points)
    original = np.empty(len(points), np.int64)
    original[order] = order[firsts]
    is_original = original == np.arange(len(points))
    return np.flatnonzero(is_original), (np.cumsum(is_original) - 1)[original]


def first_copies(points: np.ndarray, most: int) -> np.ndarray:
    """The numbers of the rows, ascending, less those that come after `most` equal ones."""
    order, firsts = _runs(points)
    return np.sort(order[np.arange(len(points)) - firsts < most])


def _runs(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An order with equal rows in ascending runs, and for each place where its run begins.

    Neighbours are compared in full, so a collision of hashes can only cut a run in two.
    """
    order, firsts = np.argsort(_hashes(points), kind="stable"), np.arange(len(points))
    for part in slices(len(points) - 1, VALUES_AT_A_TIME // points.shape[1]):
        rows = points.take(order[part.start : part.stop + 1], axis=0)
        firsts[1:][part] *= (rows[1:] != rows[:-1]).any(axis=1)
    return order, np.maximum.accumulate(firsts)


def _hashes(points: np.ndarray) -> np.ndarray:
    hashes, words = np.empty(len(points), np.uint64), points.shape[1] * points.itemsize // 4
    weights = np.full(words, 0x9E3779B97F4A7C15, np.uint64).cumprod()
    for part in slices(len(points), VALUES_AT_A_TIME // points.shape[1]):
        hashes[part] = np.ascontiguousarray(points[part]).view(np.uint32) @ weights
    return hashes
