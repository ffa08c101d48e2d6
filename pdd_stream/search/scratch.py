"""The scratch space of one thread, for each traversal."""

import numpy as np

from pdd_stream.kernels.lanes import LANES, STRIP
from pdd_stream.kernels.margins import PROBE, Work
from pdd_stream.kernels.traversals.filters import TILE
from pdd_stream.kernels.traversals.stages import GROUP, Sieve
from pdd_stream.kernels.tree import LEAF
from pdd_stream.store.arrays import aligned_empty


def new_work(seats: int, width: int) -> Work:
    depth = 8  # 16**8 leaves are more than a partition can hold
    return Work(
        np.empty(seats, PROBE),
        np.empty((seats, width), np.float32),
        aligned_empty((TILE, LEAF)),
        np.empty((seats + TILE) * width, np.float32),
        np.empty((depth, LANES), np.float32),
        np.empty((depth, 3), np.int64),
        np.empty(width),
    )


def new_sieve(seats: int, nodes: int) -> Sieve:
    return Sieve(
        np.zeros((nodes, seats), np.uint16),
        np.empty((LANES, seats), np.int32),
        np.empty(LANES, np.int64),
        np.empty(seats, np.int32),
        aligned_empty((seats, STRIP)),
        aligned_empty((GROUP, STRIP)),
    )


def sieve_bytes(nodes: int) -> int:
    """What a seat takes of a sieve."""
    return 2 * nodes + 4 * (LANES + STRIP + 1)
