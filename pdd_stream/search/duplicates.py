"""Finding equal float32 or float64 rows, so that each is searched once.

No filter can tell equal rows apart, so without this they would all need an exact distance.
"""

import math
from typing import NamedTuple

import numpy as np

from pdd_stream.kernels.building import group_by_cell
from pdd_stream.kernels.copies import number_rows
from pdd_stream.runtime.parallel import slices
from pdd_stream.search.trees import frozen

# Duplicates are looked for in earnest only if this many evenly spaced rows hold a few.
SAMPLE_ROWS, MIN_SAMPLE_DUPLICATES = 256, 3
VALUES_AT_A_TIME = 2**14
# Rows are mostly duplicates if there are this many for each distinct row, and this many in all.
ROWS_PER_DISTINCT, MIN_ROWS = 8, 2**15


class Distinct(NamedTuple):
    """As from `np.unique`: `points[firsts][inverse]` equals `points`. The `firsts` ascend."""

    firsts: np.ndarray
    inverse: np.ndarray


def find_distinct(points: np.ndarray) -> Distinct | None:
    """Find the distinct rows, or return None if a sample shows too few duplicates to repay it."""
    if len(points) <= MIN_SAMPLE_DUPLICATES or points.dtype not in (np.float32, np.float64):
        return None
    if _count_duplicates(points, SAMPLE_ROWS) < MIN_SAMPLE_DUPLICATES:
        return None
    return _find_at_most(points, len(points))


def find_distinct_if_few(points: np.ndarray) -> Distinct | None:
    """Find the distinct rows if the rows are mostly duplicates, and otherwise give up early."""
    # If they are, 2 sqrt(n) rows are expected to hold twice ROWS_PER_DISTINCT equal pairs.
    sample_size = 2 * math.isqrt(len(points))
    if len(points) < MIN_ROWS or _count_duplicates(points, sample_size) < ROWS_PER_DISTINCT:
        return None
    return _find_at_most(points, len(points) // ROWS_PER_DISTINCT)


def keep_first_copies(inverse: np.ndarray, max_copies: int) -> np.ndarray:
    """Return the rows' numbers, ascending, without those that follow `max_copies` equal rows."""
    counts = np.bincount(inverse)
    starts = np.cumsum(counts) - counts
    ranks = np.arange(len(inverse)) - np.repeat(starts, counts)
    return np.sort(group_duplicates(inverse, starts)[ranks < max_copies])


def group_duplicates(inverse: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Order the rows so that the copies of distinct row i follow each other from `starts[i]` on."""
    order = np.empty(len(inverse), np.int32)
    group_by_cell(inverse, starts.copy(), order)
    return order


def _find_at_most(points: np.ndarray, limit: int) -> Distinct | None:
    words, table = _as_words(points), np.zeros(2 * limit + 1, np.int32)
    firsts, inverse = np.empty(limit, np.int32), np.empty(len(points), np.int32)
    count = number_rows(frozen(words), _hash_weights(words.shape[1]), table, firsts, inverse)
    return None if count < 0 else Distinct(firsts[:count], inverse)


def _count_duplicates(points: np.ndarray, sample_size: int) -> int:
    """Estimate how many of some evenly spaced rows equal an earlier one of them."""
    sample = points[:: -(-len(points) // sample_size)]
    hashes, weights = np.empty(len(sample), np.uint64), _hash_weights(sample[0].nbytes // 4)
    for part in slices(len(sample), VALUES_AT_A_TIME // sample.shape[1]):
        hashes[part] = _as_words(sample[part]) @ weights
    hashes.sort()
    return int(np.count_nonzero(hashes[1:] == hashes[:-1]))


def _as_words(points: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(points).view(np.uint32)


def _hash_weights(count: int) -> np.ndarray:
    return np.full(count, 0x9E3779B97F4A7C15, np.uint64).cumprod()
