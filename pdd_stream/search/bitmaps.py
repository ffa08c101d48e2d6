"""Bitmaps of a partition's rows, with an int64 word for each leaf and a bit for each slot.

A row whose bit is set is *live*: it is still of interest, usually because nothing covers it yet.
"""

import numpy as np

from pdd_stream.kernels.selection import bitmaps
from pdd_stream.kernels.tree import LEAF


def all_rows(size: int) -> np.ndarray:
    """Return a bitmap in which all of `size` slots are live."""
    live = np.full(-(-size // LEAF), -1, np.int64)
    if size % LEAF:
        live[-1] = (1 << size % LEAF) - 1
    return live


def count_live(live: np.ndarray) -> int:
    return int(np.bitwise_count(live.view(np.uint64)).sum())


def live_slots(live: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` of the live slots, spread over the whole bitmap."""
    return next_live(live, shuffle_keys(0), np.zeros(1, np.int64), max_count)


def next_live(live: np.ndarray, keys: np.ndarray, cursor: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` live slots in a shuffled order, and advance `cursor[0]` in it."""
    slots = np.empty(max_count, np.int64)
    return slots[: bitmaps.draw_shuffled(live, keys, cursor, slots, np.empty(256, np.int32))]


def shuffle_keys(*seeds: int) -> np.ndarray:
    """Return the keys that define a shuffle for `next_live`."""
    return np.random.SeedSequence([len(seeds), *seeds]).generate_state(8, np.uint64)


def clear_slots(live: np.ndarray, slots: np.ndarray) -> None:
    np.bitwise_and.at(live, slots // LEAF, ~(1 << slots.astype(np.int64) % LEAF))


def is_live(live: np.ndarray, slots: np.ndarray) -> np.ndarray:
    return (live[slots // LEAF] >> slots % LEAF & 1).astype(bool)
