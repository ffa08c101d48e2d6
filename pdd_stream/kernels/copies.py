"""Numbering equal rows alike, by a hash table."""

import numpy as np

from pdd_stream.kernels.jit import kernel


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
    for row in range(len(words)):
        own, mixed = words[row], np.uint64(0)
        for at in range(len(own)):
            mixed += own[at] * weights[at]
        mixed = (mixed ^ mixed >> np.uint64(32)) * weights[0]
        place = (mixed >> np.uint64(32)) * np.uint64(len(table)) >> np.uint64(32)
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
