"""The memory budget: reading it, sharing it out, and refusing one that is too small."""

import math
from dataclasses import dataclass
from numbers import Real

from pdd_stream.runtime.errors import InputError

MEGABYTE = 10**6
# Python objects, thread stacks and allocator slack, whatever the job.
FIXED_BYTES = 2 * MEGABYTE


@dataclass(frozen=True)
class Budget:
    """A job's `memory` in bytes, of which it has `set_aside` what it holds throughout.

    Blocks, batches and buffers are each sized as a share of what is left.
    """

    memory: int
    set_aside: int = FIXED_BYTES

    def less(self, size: int) -> "Budget":
        """Return this budget with `size` more bytes set aside."""
        return Budget(self.memory, self.set_aside + size)

    @property
    def free(self) -> int:
        return self.memory - self.set_aside

    def share(self, parts: float) -> int:
        """Return the bytes in one of so many equal parts of what is free."""
        return int(self.free / parts)

    def min_memory(self, size: int = 0, parts: float = 1) -> int:
        """Return the smallest `memory` whose `share(parts)` is `size`."""
        return self.set_aside + math.ceil(size * parts)

    def require(self, job: str, size: int = 0, parts: float = 1, advice: str = "") -> None:
        """Refuse a budget whose `share(parts)` is less than `size`."""
        require_memory(self.memory, self.min_memory(size, parts), job, advice)


def parse_memory(memory: str | float) -> int:
    """Return the bytes in a budget such as "512MB", "2GiB" or 10**9."""
    from dask.utils import parse_bytes

    try:
        size = int(memory) if isinstance(memory, Real) else parse_bytes(memory)
    except (ValueError, TypeError, AttributeError, OverflowError):
        size = 0
    if size <= 0 or not any(map(str.isdigit, str(memory))):
        raise InputError(f"memory must be a size such as '512MB' or '2GB', not {memory!r}.")
    return size


def format_size(size: float) -> str:
    """Write a byte count in the units that `parse_memory` reads, rounded up."""
    if size >= 10_000 * MEGABYTE:
        return f"{math.ceil(size / (1000 * MEGABYTE))}GB"
    return f"{math.ceil(size / MEGABYTE)}MB"


def require_memory(memory: int, min_memory: int, job: str, advice: str = "") -> None:
    """Refuse a budget below `min_memory`, naming the smallest that works."""
    if memory < min_memory:
        given = f"{memory / MEGABYTE:.3g}MB" if memory >= MEGABYTE / 10 else f"{memory:,} bytes"
        raise InputError(
            f"A memory budget of {given} is too small for {job}; "
            f"give at least {format_size(min_memory)}{advice}."
        )
