"""Finding equal float32 or float64 rows. No filter can tell them apart, so they slow searches."""

import math

import numpy as np

from pdd_stream.kernels.building import group_by_cell
from pdd_stream.kernels.copies import number_rows
from pdd_stream.runtime.threads import Threads, slices
from pdd_stream.store.arrays import frozen

# Copies are looked for in earnest only if so many evenly spaced rows hold some.
GLANCE_ROWS, GLANCE_COPIES = 256, 3
VALUES_AT_A_TIME = 2**14
# Rows are mostly copies if there are this many for each distinct one, and this many in all.
ROWS_PER_DISTINCT, LEAST_ROWS = 8, 2**15
# Each piece that a thread looks through has a table of its own.
MOST_PIECES = 4

# The numbers of some rows, ascending, and for every row which of those it equals.
Kinds = tuple[np.ndarray, np.ndarray]


def has_many_copies(points: np.ndarray) -> bool:
    if len(points) <= GLANCE_COPIES or points.dtype not in (np.float32, np.float64):
        return False
    return _copies_among(points, GLANCE_ROWS) >= GLANCE_COPIES


def distinct(points: np.ndarray) -> Kinds:
    kinds = _kinds(points, len(points))
    assert kinds is not None
    return kinds


def few_distinct(points: np.ndarray, threads: Threads) -> Kinds | None:
    """`distinct`, if the rows are mostly copies."""
    # Then 2 sqrt(n) rows are expected to hold at least twice ROWS_PER_DISTINCT equal pairs.
    glance = 2 * math.isqrt(len(points))
    if len(points) < LEAST_ROWS or _copies_among(points, glance) < ROWS_PER_DISTINCT:
        return None
    most = len(points) // ROWS_PER_DISTINCT
    parts = slices(len(points), -(-len(points) // min(threads.count, MOST_PIECES)))
    pieces = [one for one in threads.map(lambda part: _kinds(points[part], most), parts) if one]
    if len(pieces) < len(parts):
        return None
    firsts = [part.start + piece[0] for part, piece in zip(parts, pieces, strict=True)]
    originals = np.concatenate(firsts)
    if (merged := _kinds(points.take(originals, axis=0), most)) is None:
        return None
    renumberings = np.split(merged[1], np.cumsum(list(map(len, firsts)))[:-1])
    which = [own.take(piece[1]) for own, piece in zip(renumberings, pieces, strict=True)]
    return originals[merged[0]], np.concatenate(which)


def first_copies(points: np.ndarray, most: int) -> np.ndarray:
    """The numbers of the rows, ascending, less those that come after `most` equal ones."""
    _, which = distinct(points)
    counts = np.bincount(which)
    starts = np.cumsum(counts) - counts
    ranks = np.arange(len(points)) - np.repeat(starts, counts)
    return np.sort(grouped(which, starts)[ranks < most])


def grouped(which: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The rows in an order in which those of each kind ascend from its place in `starts`."""
    order = np.empty(len(which), np.int32)
    group_by_cell(which, starts.copy(), order)
    return order


def _kinds(points: np.ndarray, most: int) -> Kinds | None:
    words, table = _words(points), np.zeros(2 * most + 1, np.int32)
    originals, which = np.empty(most, np.int32), np.empty(len(points), np.int32)
    count = number_rows(frozen(words), _weights(words.shape[1]), table, originals, which)
    return None if count < 0 else (originals[:count], which)


def _copies_among(points: np.ndarray, count: int) -> int:
    """About how many of `count` evenly spaced rows equal an earlier one of them."""
    few = points[:: -(-len(points) // count)]
    hashes, weights = np.empty(len(few), np.uint64), _weights(few[0].nbytes // 4)
    for part in slices(len(few), VALUES_AT_A_TIME // few.shape[1]):
        hashes[part] = _words(few[part]) @ weights
    hashes.sort()
    return int(np.count_nonzero(hashes[1:] == hashes[:-1]))


def _words(points: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(points).view(np.uint32)


def _weights(count: int) -> np.ndarray:
    return np.full(count, 0x9E3779B97F4A7C15, np.uint64).cumprod()
