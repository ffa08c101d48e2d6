"""Arrays that the caller has mapped from a file, read without leaving their pages resident."""

import mmap
import sys
from contextlib import suppress

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pdd_stream.runtime.disk.stamps import changed
from pdd_stream.tables.arrays.rows import WINDOW, RowArray, gather_in_runs

MADV_PAGEOUT = 21
# Touching a page maps its neighbours too, up to this far away.
REACH = 2**21


class MappedArray(RowArray):
    """Any view of an `np.memmap`. It has no stamp, since writes to a map need not show in one."""

    access = "memory-mapped"
    seekable = True

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.dtype = np.asarray(array), array.shape, array.dtype
        self._whole = memmap_behind(array)

    def __getstate__(self) -> dict[str, object]:
        # A pickle holds the values themselves.
        return vars(self) | {"_whole": None}

    def read(self, start: int, stop: int) -> np.ndarray:
        rows = self.array[start:stop]
        copy = np.empty(rows.shape, self.dtype)
        self._copy(rows, copy)
        return copy

    def gather(self, rows: np.ndarray) -> np.ndarray:
        return gather_in_runs(self, rows, abs(self.array.strides[0]), self.read)

    def _copy(self, source: np.ndarray, target: np.ndarray) -> None:
        """Copy in pieces that each lie within a window of the file, whatever the strides."""
        low, high = byte_bounds(source)
        if self._whole is None or not source.size:
            target[...] = source
        elif high - low > WINDOW and source.size > 1:
            axis = int(np.argmax(np.abs(source.strides) * (np.array(source.shape) > 1)))
            for halves in zip(*(np.array_split(a, 2, axis) for a in (source, target)), strict=True):
                self._copy(*halves)
        else:
            whole, mapping = self._whole, self._whole.base
            assert isinstance(mapping, mmap.mmap)
            if mapping.size() < whole.offset + whole.nbytes:  # touching it would kill us
                raise changed(str(whole.filename))
            target[...] = source
            first = whole.ctypes.data - whole.offset % mmap.ALLOCATIONGRANULARITY
            _release(mapping, low - first, high - first, private=whole.mode == "c")


def memmap_behind(array: np.ndarray) -> np.memmap | None:
    """The whole map of which `array` is a view, if it is one."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) else None


def _release(mapping: mmap.mmap, low: int, high: int, private: bool) -> None:
    """Drop pages from the resident set. No value changes, and no write is lost."""
    if sys.platform == "linux":
        start = max(low - REACH, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        # A private map holds its changes in these very pages, so they cannot just be dropped.
        advice = MADV_PAGEOUT if private else mmap.MADV_DONTNEED
        with suppress(OSError):  # an older kernel, or locked pages
            mapping.madvise(advice, start, high + REACH - start)
