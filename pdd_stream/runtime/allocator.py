"""Making freed memory leave the process, so that the budget bounds its resident size.

glibc keeps freed blocks of up to 32 MB for use again, and so a job's later steps would pile on top
of its earlier ones. Its settings belong to the host program, and cannot be put back once changed.
So a job watches its resident size instead, and has the free pages returned when that has grown.
With another C library this does nothing.
"""

import ctypes
import mmap
import os
import platform
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

# Returned pages cost a fault when they are next used, so a job may grow by the first share of its
# budget between two returns. Above the second, its threads also return what each keeps for itself.
SLACK_SHARE, TIGHT_SHARE = 1 / 32, 1 / 4
MAX_KEPT_BLOCK, UNMAPPED_BLOCK = 31 * 2**20, 120 * 2**10
# No process touches fresh memory faster, so its size need not be asked for more often.
BYTES_PER_SECOND = 10**10


class _Watch:
    """A job's budget, the resident size when it began, and the lowest since pages were returned."""

    def __init__(self, memory: int) -> None:
        self._file = os.open("/proc/self/statm", os.O_RDONLY)
        # Another job's thread may still be reading it when this job ends.
        weakref.finalize(self, os.close, self._file)
        self.memory, self.due = memory, 0.0
        self.start = self.lowest = self.resident()

    def resident(self) -> int:
        return int(os.pread(self._file, 100, 0).split()[1]) * mmap.PAGESIZE


_watches: list[_Watch] = []
# A forked child would otherwise watch its parent.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_watches.clear)


@contextmanager
def prompt_freeing(memory: int) -> Iterator[None]:
    """Within this block, `return_freed_memory` keeps a job with this budget close to its size."""
    own: list[_Watch] = []
    with suppress(OSError):
        own += [_Watch(memory)] if _glibc() else []
    _watches.extend(own)
    try:
        yield
    finally:
        for watch in set(own).intersection(_watches.copy()):
            _watches.remove(watch)


@contextmanager
def reusing_freed_memory(memory: int) -> Iterator[None]:
    """Within this block, what this thread frees stays for its next arrays, up to a job's slack.

    Dask sets glibc to map each large array afresh, and the page faults can double a task's time.
    But a gap within the heap is used first, so one is held open by a small block above it.
    """
    glibc = _glibc()
    if not glibc:
        yield
        return
    gap = min(int(SLACK_SHARE * memory), MAX_KEPT_BLOCK)
    *below, above = (glibc.malloc(UNMAPPED_BLOCK) for _ in range(gap // UNMAPPED_BLOCK + 1))
    for block in below:
        glibc.free(block)
    try:
        yield
    finally:
        glibc.free(above)
        glibc.malloc_trim(0)


def return_freed_memory() -> None:
    """Hand free pages back to the system if some job has grown by more than its slack."""
    watches, glibc, now = _watches.copy(), _glibc(), time.monotonic()
    if not glibc or all(now < watch.due for watch in watches):
        return
    size = watches[-1].resident()
    grown = any(size - watch.lowest > SLACK_SHARE * watch.memory for watch in watches)
    if grown:
        glibc.malloc_trim(0)
        return_threads_memory()
        size = watches[-1].resident()
    for watch in watches:
        watch.lowest = size if grown else min(watch.lowest, size)
        watch.due = now + SLACK_SHARE * watch.memory / BYTES_PER_SECOND


def return_threads_memory() -> None:
    """Hand back the free end of this thread's own heap, which `malloc_trim` never touches."""
    watches, glibc = _watches.copy(), _glibc()
    if not glibc or not watches:
        return
    size = watches[-1].resident()
    tight = [job.memory for job in watches if size - job.start > TIGHT_SHARE * job.memory]
    length = min(max(tight, default=0) // 2, MAX_KEPT_BLOCK)
    # A large block is cut from that end, and while it is ours we may drop its pages.
    if length > 2 * mmap.PAGESIZE and (block := glibc.malloc(length)):
        lead = -block % mmap.PAGESIZE
        pages = (length - lead) // mmap.PAGESIZE
        glibc.madvise(block + lead, pages * mmap.PAGESIZE, mmap.MADV_DONTNEED)
        glibc.free(block)


@cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    glibc = ctypes.CDLL(None)
    glibc.malloc.argtypes, glibc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    glibc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    glibc.free.argtypes, glibc.free.restype = [ctypes.c_void_p], None
    return glibc
