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
    """A job's `memory`. It sets aside what it holds throughout, and sizes the rest in shares."""

    memory: int
    set_aside: int = FIXED_BYTES

    def less(self, size: int) -> "Budget":
        return Budget(self.memory, self.set_aside + size)

    @property
    def free(self) -> int:
        return self.memory - self.set_aside

    def share(self, parts: float) -> int:
        """One of so many parts of what is free."""
        return int(self.free / parts)

    def least(self, size: int = 0, parts: float = 1) -> int:
        """The smallest `memory` whose `share(parts)` is `size`."""
        return self.set_aside + math.ceil(size * parts)

    def require(self, job: str, size: int = 0, parts: float = 1, advice: str = "") -> None:
        require_memory(self.memory, self.least(size, parts), job, advice)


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


def require_memory(memory: int, least: int, job: str, advice: str = "") -> None:
    """Refuse a budget below `least`, naming the smallest that works."""
    if memory < least:
        given = f"{memory / MEGABYTE:.3g}MB" if memory >= MEGABYTE / 10 else f"{memory:,} bytes"
        raise InputError(
            f"A memory budget of {given} is too small for {job}; "
            f"give at least {format_size(least)}{advice}."
        )
