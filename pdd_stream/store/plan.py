"""The shares of the budget that a store and its searches get.

Every size here follows from the budget and from the values of the rows. None depends on threads,
file layout or timing, which is what makes a model reproducible.
"""

import math
from dataclasses import dataclass

from pdd_stream.kernels.tree import LEAF
from pdd_stream.runtime.budget import MEGABYTE, Budget

# Slots are int32, and a single split should answer Ctrl-C in time.
MOST_SLOTS = 2**26
# Per row, beside its values: position, slot, sort keys, and the counters of CPDD or of pruning.
ROW_OVERHEAD = 36
HANDLE_BYTES = 1500
READER_PARTS, SCRATCH_PARTS = 4, 32


@dataclass(frozen=True)
class Plan:
    memory: int
    width: int
    itemsize: int = 8  # 4 if float32 holds every training value exactly

    @staticmethod
    def least_memory(width: int, rows: int = 0) -> int:
        """Enough for partitions of two leaves, and for a tenth to hold all partitions' handles."""
        plan = Plan(0, width)
        smallest = 2 * MEGABYTE + 8 * 2 * LEAF * plan.block_row_bytes
        # There are about 8 * rows * row_bytes / memory partitions.
        for_handles = math.isqrt(10 * 8 * rows * plan.row_bytes * HANDLE_BYTES)
        return plan.budget.least(max(smallest, for_handles))

    @property
    def budget(self) -> Budget:
        return Budget(self.memory)

    def share(self, parts: float) -> int:
        return self.budget.share(parts)

    @property
    def row_bytes(self) -> int:
        """The exact row, its float32 copy in a panel, and its part of the boxes."""
        return int((self.itemsize + 4.2) * self.width) + ROW_OVERHEAD

    @property
    def block_row_bytes(self) -> int:
        """A row on its way in: as read, filtered, transformed and packed."""
        return 28 * self.width + ROW_OVERHEAD

    @property
    def resident_rows(self) -> int:
        """Up to this many training rows are one partition, in memory."""
        return min(self.share(1.7) // self.row_bytes, MOST_SLOTS)

    @property
    def partition_rows(self) -> int:
        return min(self.share(6) // self.row_bytes, MOST_SLOTS)

    @property
    def block_rows(self) -> int:
        """Rows read at a time; where neither boxes nor codes serve, also those of a partition."""
        return min(self.share(8), 128 * MEGABYTE) // self.block_row_bytes

    @property
    def sample_rows(self) -> int:
        """Rows in a sample of the store: witnesses, or the reference that brackets radii."""
        return min(self.share(10) // (self.row_bytes + 2 * self.itemsize * self.width), 2**20)

    @property
    def reference_rows(self) -> int:
        """Rows of a regrouped store that stay in memory, without positions, to estimate radii."""
        return min(self.share(7) // (self.row_bytes - ROW_OVERHEAD + 8), 2**22)

    @property
    def batch_rows(self) -> int:
        """The most candidates in one round, and the most that wait in the queue."""
        return min(self.share(12) // (16 * self.width + 200), 2**18)

    @property
    def reader_bytes(self) -> int:
        """For decoding input. Half of it may stay in use, as a small table's spool."""
        return self.share(READER_PARTS)

    @property
    def scratch_bytes(self) -> int:
        """For the kernels of one partition; as much again for its balls or its results."""
        return self.share(SCRATCH_PARTS)

    @property
    def merge_bytes(self) -> int:
        """For the running result of a reduction over all partitions."""
        return self.share(5)
