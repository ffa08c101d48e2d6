"""Making freed memory leave the process, so that the budget bounds its resident size.

glibc learns to keep freed blocks of up to 32 MB, and twice that at the top of each thread's heap.
While a job runs we lower both limits in proportion to its budget, and afterwards set them to where
glibc's own tuning ends up. With another C library this does nothing.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
SMALLEST, LARGEST = 2**17, 2**25

_limits: list[int] = []


@contextmanager
def prompt_freeing(memory: int) -> Iterator[None]:
    limit = min(max(memory // 100, SMALLEST), LARGEST)
    _limits.append(limit)
    _apply()
    try:
        yield
    finally:
        _limits.remove(limit)
        _apply()


def _apply() -> None:
    if glibc := _glibc():
        limit = min(_limits, default=LARGEST)
        glibc.mallopt(M_MMAP_THRESHOLD, limit)
        glibc.mallopt(M_TRIM_THRESHOLD, 2 * limit)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
