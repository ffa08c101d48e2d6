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
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

# Returned pages cost a fault when they are next used, so a job may grow by the first share of its
# budget between two returns. Above the second, its threads also return what each keeps for itself.
SLACK_SHARE, TIGHT_SHARE = 1 / 32, 1 / 4
LARGEST_KEPT_BLOCK = 31 * 2**20


@dataclass(eq=False)
class _Watch:
    memory: int
    start: int  # the resident size when the job began
    least: int  # and the least since pages were last returned


_watches: list[_Watch] = []


@contextmanager
def prompt_freeing(memory: int) -> Iterator[None]:
    """Within this block, the functions below work for a job with this budget."""
    size = _resident()
    _watches.append(watch := _Watch(memory, size, size))
    try:
        yield
    finally:
        _watches.remove(watch)


def return_freed_memory() -> None:
    """Hand free pages back to the system if some job has grown by more than its slack."""
    if not _watches or not (glibc := _glibc()):
        return
    size, watches = _resident(), _watches.copy()
    if grown := any(size - watch.least > SLACK_SHARE * watch.memory for watch in watches):
        glibc.malloc_trim(0)
        return_threads_memory()
        size = _resident()
    for watch in watches:
        watch.least = size if grown else min(watch.least, size)


def return_threads_memory() -> None:
    """Hand back the free end of this thread's own heap, which `malloc_trim` never touches."""
    if not _watches or not (glibc := _glibc()):
        return
    size = _resident()
    tight = [one.memory for one in _watches.copy() if size - one.start > TIGHT_SHARE * one.memory]
    length = min(max(tight, default=0) // 2, LARGEST_KEPT_BLOCK)
    # A large block is cut from that end, and while it is ours we may drop its pages.
    if length > 2 * mmap.PAGESIZE and (block := glibc.malloc(length)):
        lead = -block % mmap.PAGESIZE
        pages = (length - lead) // mmap.PAGESIZE
        glibc.madvise(block + lead, pages * mmap.PAGESIZE, mmap.MADV_DONTNEED)
        glibc.free(block)


def _resident() -> int:
    # This is asked between any two pieces of work, so it makes no file object.
    try:
        file = os.open("/proc/self/statm", os.O_RDONLY)
    except OSError:
        return 0
    try:
        return int(os.read(file, 100).split()[1]) * mmap.PAGESIZE
    finally:
        os.close(file)


@cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    glibc = ctypes.CDLL(None)
    glibc.malloc.argtypes, glibc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    glibc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    glibc.free.argtypes, glibc.free.restype = [ctypes.c_void_p], None
    return glibc
