"""Work on coverage bitmaps and on balls: marking, drawing rows at random, and pruning.

Balls are in compressed rows: ball b is the pairs `starts[b]` to `starts[b + 1]`.
"""

import numpy as np

from pdd_stream.kernels.jit import inline, kernel
from pdd_stream.kernels.lanes import drop_first_bit, first_bit, prefetch
from pdd_stream.kernels.tree import LEAF


@inline
def _scramble(number: int) -> np.int64:
    """A bijection on 64-bit words that looks random (the SplitMix64 finaliser)."""
    word = np.uint64(number)
    word = (word ^ word >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ word >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.int64(word ^ word >> np.uint64(31))


@kernel
def draw_shuffled(
    live: np.ndarray, keys: np.ndarray, cursor: np.ndarray, slots: np.ndarray, batch: np.ndarray
) -> int:
    """Fill `slots` with the next live ones in a shuffle of all slots, and return how many.

    The shuffle is a bijection made from the uint64 `keys`, so it is never stored. `cursor[0]` is
    the place reached in it, and the int32 `batch` is scratch space.
    """
    if not len(live):
        return 0
    bits = 6
    while 1 << bits < len(live) * LEAF:
        bits += 1
    mask, half = np.uint32((1 << bits) - 1), np.uint32((bits + 1) // 2)
    place, count = cursor[0], 0
    while count < len(slots) and place < 1 << bits:
        # A loop of its own over 32-bit words is compiled to SIMD.
        for at in range(len(batch)):
            word = np.uint32(place + at)
            for turn in range(4):
                word = (
                    np.uint32(word * np.uint32(keys[turn] | 1) + np.uint32(keys[turn + 4])) & mask
                )
                word = np.uint32(word ^ word >> half)
            batch[at] = word
        for slot in batch[: (1 << bits) - place]:
            leaf = np.uint32(min(slot >> 6, len(live) - 1))
            slots[np.uint64(count)] = slot
            count += (live[leaf] >> (slot & (LEAF - 1)) & 1) & (leaf == slot >> 6)
            place += 1
            if count == len(slots):
                break
    cursor[0] = place
    return count


@kernel
def draw_in_key_range(
    live: np.ndarray,
    first: int,
    seed: int,
    after: int,
    up_to: int,
    slots: np.ndarray,
    keys: np.ndarray,
) -> int:
    """List the live slots whose key is in (after, up_to]. Return how many are above `after`.

    `live` starts at leaf `first`. A key is a hash of `seed` and the slot. The list ends with -1.
    """
    count = remaining = 0
    for leaf in range(len(live)):
        word = live[leaf]
        while word:
            slot = (first + leaf) * LEAF + first_bit(word)
            word = drop_first_bit(word)
            key = _scramble(seed ^ slot)
            remaining += key > after
            slots[count], keys[count] = slot, key
            count += (key > after) & (key <= up_to)
    slots[count] = -1
    return remaining


@kernel
def move_pairs(
    leaves: np.ndarray, words: np.ndarray, starts: np.ndarray, lengths: np.ndarray, to: int
) -> None:
    """Close the gaps between balls, given in the order in which they lie, from `to` on."""
    for ball in range(len(starts)):
        ahead = starts[min(ball + 8, len(starts) - 1)]
        prefetch(leaves, ahead)
        prefetch(words, ahead)
        prefetch(words, ahead + 8)
        for pair in range(starts[ball], starts[ball] + lengths[ball]):
            leaves[to], words[to] = leaves[pair], words[pair]
            to += 1


@kernel
def note_cover(leaves: np.ndarray, words: np.ndarray, once: np.ndarray, twice: np.ndarray) -> None:
    """Add balls to the bitmaps of rows covered at least once and at least twice."""
    for pair in range(len(leaves)):
        twice[leaves[pair]] |= once[leaves[pair]] & words[pair]
        once[leaves[pair]] |= words[pair]


@kernel
def add_coverers(leaves: np.ndarray, words: np.ndarray, step: int, coverers: np.ndarray) -> None:
    """Add `step` to the count, by slot, of each row in the balls."""
    for pair in range(len(leaves)):
        word = words[pair]
        while word:
            coverers[leaves[pair] * LEAF + first_bit(word)] += step
            word = drop_first_bit(word)


@kernel
def drop_redundant(
    starts: np.ndarray,
    leaves: np.ndarray,
    words: np.ndarray,
    coverers: np.ndarray,
    kept: np.ndarray,
) -> None:
    """In order, drop each ball whose rows all have another coverer; flag the others in `kept`."""
    for ball in range(len(kept)):
        first, last = starts[ball], starts[ball + 1]
        kept[ball] = False
        for pair in range(first, last):
            word = words[pair]
            while word:
                kept[ball] |= coverers[leaves[pair] * LEAF + first_bit(word)] == 1
                word = drop_first_bit(word)
        if not kept[ball]:
            add_coverers(leaves[first:last], words[first:last], np.int64(-1), coverers)
