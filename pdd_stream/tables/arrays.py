"""Stored arrays that are read by ranges of rows: in memory, or flat in a file."""

import math
import mmap
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from io import FileIO

import numpy as np

from pdd_stream.tables.stamps import Stamp, changed

if sys.platform != "win32":
    import fcntl

Reader = Callable[[int, int], np.ndarray]

# Reads of this size run at full speed, and smaller ones are cheaper to copy than to map.
WINDOW = 1 << 20
# Each mapping holds a file descriptor, so a caller who keeps many blocks gets copies instead.
MOST_MAPPINGS = 64
# Reading through a gap this small costs less than another system call.
SMALL_GAP = 1 << 14
MADV_POPULATE_READ = 22

_mappings: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


class RowArray:
    """An array whose first axis counts rows."""

    shape: tuple[int, ...]
    dtype: np.dtype
    access = "in memory"
    seekable = False
    portable = False
    least_memory = 0
    stamps: Sequence[Stamp] = ()
    notes: Sequence[str] = ()
    # Why it cannot be read; an error only if one of its columns is wanted.
    problem: Exception | None = None

    @property
    def row_bytes(self) -> int:
        return max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return a range of rows (seekable arrays only)."""
        raise NotImplementedError

    def gather(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows with these ascending numbers (seekable arrays only)."""
        raise NotImplementedError

    def reader(self, memory: int) -> AbstractContextManager[Reader]:
        """Open the array for reading consecutive ranges, holding at most `memory` bytes."""
        return nullcontext(self.read)


class MemoryArray(RowArray):
    seekable = True

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.array[start:stop]

    def gather(self, rows: np.ndarray) -> np.ndarray:
        return self.array[rows]


class FileArray(RowArray):
    """An array that lies flat in a file. It pickles small and keeps nothing open."""

    access = "memory-mapped"
    seekable = True
    portable = True

    def __init__(
        self, stamp: Stamp, offset: int, shape: tuple[int, ...], dtype: np.dtype, order: str = "C"
    ) -> None:
        self.stamps, self.offset, self.shape, self.dtype = [stamp], offset, shape, dtype
        self.by_column = order == "F" and math.prod(shape[1:]) > 1
        if self.by_column:
            self.access = "read column by column"

    def read(self, start: int, stop: int) -> np.ndarray:
        with self._open() as file:
            large = (stop - start) * self.row_bytes >= WINDOW
            if large and not self.by_column and len(_mappings) < MOST_MAPPINGS:
                return self._map(file, start, stop)
            return self._copy(file, start, stop)

    def gather(self, rows: np.ndarray) -> np.ndarray:
        # Copied, because touching one mapped row makes its neighbours resident too.
        found = np.empty((len(rows), *self.shape[1:]), self.dtype)
        stride = self.dtype.itemsize if self.by_column else self.row_bytes
        window = rows // max(1, WINDOW // self.row_bytes)
        apart = (np.diff(rows) * stride > SMALL_GAP) | (np.diff(window) > 0)
        low = 0
        with self._open() as file:
            for high in np.append(np.flatnonzero(apart) + 1, len(rows)):
                first, last = int(rows[low]), int(rows[high - 1])
                found[low:high] = self._copy(file, first, last + 1)[rows[low:high] - first]
                low = high
        return found

    @contextmanager
    def _open(self) -> Iterator[FileIO]:
        self.stamps[0].check()
        with FileIO(self.stamps[0].path) as file:
            if sys.platform != "win32":
                # HDF5's own lock, which keeps writers out for as long as a mapping lives.
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            yield file

    def _map(self, file: FileIO, start: int, stop: int) -> np.ndarray:
        """Map just these rows, so that their pages leave memory with the last view of them."""
        first = self.offset + start * self.row_bytes
        lead = first % mmap.ALLOCATIONGRANULARITY
        size = lead + (stop - start) * self.row_bytes
        try:
            window = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=first - lead)
        except ValueError:
            raise changed(self.stamps[0].path) from None
        _mappings.add(window)
        if sys.platform == "linux":
            try:
                window.madvise(MADV_POPULATE_READ)
            except OSError:
                # Either an older kernel, or a truncated file that would kill us when touched.
                self.stamps[0].check()
        return np.ndarray((stop - start, *self.shape[1:]), self.dtype, window, lead)

    def _copy(self, file: FileIO, start: int, stop: int) -> np.ndarray:
        shape = (stop - start, *self.shape[1:])
        if not self.by_column:
            rows = np.empty(shape, self.dtype)
            self._fill(file, start * self.row_bytes, rows)
            return rows
        columns = np.empty((math.prod(shape[1:]), shape[0]), self.dtype)
        for number, column in enumerate(columns):
            self._fill(file, (number * self.shape[0] + start) * self.dtype.itemsize, column)
        return columns.reshape(shape[::-1]).T

    def _fill(self, file: FileIO, offset: int, target: np.ndarray) -> None:
        rest = target.reshape(-1).view(np.uint8).data
        file.seek(self.offset + offset)
        while len(rest):
            count = file.readinto(rest)
            if not count:
                raise changed(self.stamps[0].path)
            rest = rest[count:]
