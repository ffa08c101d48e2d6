"""How a memory budget is shared out among the rows of a table and the searches over them.

Every size here follows from the budget and from the values of the rows. None depends on threads,
file layout or timing, which is what makes a model reproducible.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from pdd_stream.runtime.memory import FIXED_BYTES, MEGABYTE, Budget

# Slots are int32, and a single split of a tree should answer Ctrl-C in time.
MAX_PARTITION_ROWS = 2**26
MIN_PARTITION_ROWS = 128  # two leaves of a tree
# Per row, beside its values: position, slot, sort keys, and the counters of CPDD or of pruning.
ROW_OVERHEAD = 36
# What stays in memory for each partition that is on disk.
HANDLE_BYTES = 1500
READER_PARTS, SCRATCH_PARTS = 4, 32


@dataclass(frozen=True)
class Plan(Budget):
    """A budget for rows of a known width, which says how many of them each step may hold."""

    set_aside: int = field(default=FIXED_BYTES, kw_only=True)
    width: int = 1
    itemsize: int = 8  # 4 if float32 holds every training value exactly

    @staticmethod
    def min_index_memory(width: int, rows: int = 0) -> int:
        """Return the smallest budget in which a table of this shape can be indexed."""
        plan = Plan(0, width)
        for_partitions = 2 * MEGABYTE + 8 * MIN_PARTITION_ROWS * plan.block_row_bytes
        # There are about 8 * rows * row_bytes / memory partitions, and their handles get a tenth.
        for_handles = math.isqrt(10 * 8 * rows * plan.row_bytes * HANDLE_BYTES)
        return plan.set_aside + max(for_partitions, for_handles)

    @property
    def dtype(self) -> np.dtype:
        """The type in which the rows' exact values are kept."""
        return np.dtype(f"f{self.itemsize}")

    @property
    def row_bytes(self) -> int:
        """The size of an indexed row: its exact values, their float32 copy, and its boxes."""
        return int((self.itemsize + 4.2) * self.width) + ROW_OVERHEAD

    @property
    def block_row_bytes(self) -> int:
        """The size of a row while it is read, filtered, transformed and packed."""
        return 28 * self.width + ROW_OVERHEAD

    @property
    def resident_rows(self) -> int:
        """The largest number of training rows that stay in memory as a single partition."""
        return min(self.share(1.7) // self.row_bytes, MAX_PARTITION_ROWS)

    @property
    def partition_rows(self) -> int:
        """The largest number of rows in a partition on disk."""
        return min(self.share(6) // self.row_bytes, MAX_PARTITION_ROWS)

    @property
    def block_rows(self) -> int:
        """The number of rows that are read at a time."""
        return min(self.share(8), 128 * MEGABYTE) // self.block_row_bytes

    @property
    def sample_rows(self) -> int:
        """The largest sample of the training rows that a step may draw and index."""
        return min(self.share(10) // (self.row_bytes + 2 * self.itemsize * self.width), 2**20)

    @property
    def reference_rows(self) -> int:
        """The number of rows that stay in memory to estimate the radii of rows on disk."""
        return min(self.share(7) // (self.row_bytes - ROW_OVERHEAD + 16), 2**22)

    @property
    def batch_rows(self) -> int:
        """The largest number of candidates in one round of a cover, and in its queue."""
        return min(self.share(12) // (16 * self.width + 200), 2**18)

    @property
    def reader_bytes(self) -> int:
        """The memory for decoding input. Half of it may stay in use, as a small table's copy."""
        return self.share(READER_PARTS)

    @property
    def scratch_bytes(self) -> int:
        """The memory for the kernels on one partition. Their results may take as much again."""
        return self.share(SCRATCH_PARTS)

    @property
    def merge_bytes(self) -> int:
        """The memory for a result that is being merged over all partitions."""
        return self.share(5)
