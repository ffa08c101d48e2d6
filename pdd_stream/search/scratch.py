"""The scratch space of one thread, for each traversal."""

import numpy as np

from pdd_stream.kernels.lanes import LANES, STRIP
from pdd_stream.kernels.margins import PROBE, Work
from pdd_stream.kernels.traversals.filters import TILE
from pdd_stream.kernels.traversals.stages import GROUP, FilterBuffer
from pdd_stream.kernels.tree import LEAF
from pdd_stream.store.arrays import aligned_empty


def new_work(query_slots: int, width: int) -> Work:
    depth = 8  # 16**8 leaves are more than a partition can hold
    return Work(
        np.empty(query_slots, PROBE),
        np.empty((query_slots, width), np.float32),
        aligned_empty((TILE, LEAF)),
        np.empty((query_slots + TILE) * width, np.float32),
        np.empty((depth, LANES), np.float32),
        np.empty((depth, 3), np.int64),
        np.empty(width),
    )


def new_filter_buffer(query_slots: int, nodes: int) -> FilterBuffer:
    return FilterBuffer(
        np.zeros((nodes, query_slots), np.uint16),
        np.empty((LANES, query_slots), np.int32),
        np.empty(LANES, np.int64),
        np.empty(query_slots, np.int32),
        aligned_empty((query_slots, STRIP)),
        aligned_empty((GROUP, STRIP)),
    )


def filter_buffer_bytes(nodes: int) -> int:
    """What a query slot takes of a buffer."""
    return 2 * nodes + 4 * (LANES + STRIP + 1)
