"""Numbering equal rows alike, by a hash table."""

import numpy as np

from pdd_stream.kernels.jit import inline, kernel
from pdd_stream.kernels.lanes import prefetch

AHEAD = 8


@inline
def _place(words: np.ndarray, weights: np.ndarray, places: int) -> np.uint64:
    mixed = np.uint64(0)
    for at in range(len(words)):
        mixed += words[at] * weights[at]
    mixed = (mixed ^ mixed >> np.uint64(32)) * weights[0]
    return (mixed >> np.uint64(32)) * np.uint64(places) >> np.uint64(32)


@kernel
def number_rows(
    words: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    originals: np.ndarray,
    which: np.ndarray,
) -> int:
    """List the first of each kind of row in `originals`, and give each row's kind in `which`.

    Return how many kinds there are, or -1 if `originals` cannot hold them. Rows are uint32 `words`.
    The zeroed `table` is longer than `originals`.
    """
    count = 0
    # Until a row has its kind, `which` holds its place in the table, so that both the place and
    # the row to compare with can be fetched ahead.
    for row in range(-2 * AHEAD, len(words)):
        if row + 2 * AHEAD < len(words):
            which[row + 2 * AHEAD] = _place(words[row + 2 * AHEAD], weights, len(table))
            prefetch(table, which[row + 2 * AHEAD])
        if row < 0:
            continue
        if row + AHEAD < len(words) and table[which[row + AHEAD]]:
            rival = np.int64(originals[table[which[row + AHEAD]] - 1])
            prefetch(words, rival * len(weights))
            prefetch(words, (rival + 1) * len(weights) - 1)
        own, place = words[row], np.uint64(which[row])
        while table[place]:
            other, differing = words[originals[table[place] - 1]], np.uint32(0)
            for at in range(len(own)):
                differing |= own[at] ^ other[at]
            if not differing:
                break
            place = place - np.uint64(1) if place else np.uint64(len(table) - 1)
        if not table[place]:
            if count == len(originals):
                return -1
            originals[count] = row
            table[place] = count = count + 1
        which[row] = table[place] - 1
    return count
