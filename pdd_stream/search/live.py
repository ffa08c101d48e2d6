"""Bitmaps of live rows: one int64 word for each leaf, one bit for each slot."""

import numpy as np

from pdd_stream.kernels.selection import bitmaps
from pdd_stream.kernels.tree import LEAF


def all_rows(size: int) -> np.ndarray:
    """A bitmap with every one of `size` slots live."""
    live = np.full(-(-size // LEAF), -1, np.int64)
    if size % LEAF:
        live[-1] = (1 << size % LEAF) - 1
    return live


def count_live(live: np.ndarray) -> int:
    return int(np.bitwise_count(live.view(np.uint64)).sum())


def live_slots(live: np.ndarray, most: int) -> np.ndarray:
    """Up to `most` of the live slots, spread over the whole bitmap."""
    return next_live(live, shuffle_keys(0), np.zeros(1, np.int64), most)


def next_live(live: np.ndarray, keys: np.ndarray, cursor: np.ndarray, most: int) -> np.ndarray:
    """Up to `most` live slots from `cursor[0]` on, in the shuffle that `keys` stand for."""
    slots = np.empty(most, np.int64)
    return slots[: bitmaps.draw_shuffled(live, keys, cursor, slots, np.empty(256, np.int32))]


def shuffle_keys(*seeds: int) -> np.ndarray:
    return np.random.SeedSequence([len(seeds), *seeds]).generate_state(8, np.uint64)


def strike(live: np.ndarray, slots: np.ndarray) -> None:
    """Clear the bits of `slots`."""
    np.bitwise_and.at(live, slots // LEAF, ~(1 << slots.astype(np.int64) % LEAF))


def is_live(live: np.ndarray, slots: np.ndarray) -> np.ndarray:
    return (live[slots // LEAF] >> slots % LEAF & 1).astype(bool)
