"""Stored arrays that are read by ranges of rows: in memory, or flat in a file."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from io import FileIO

import numpy as np

from pdd_stream.runtime.disk.stamps import Stamp, changed

if sys.platform != "win32":
    import fcntl

Reader = Callable[[int, int], np.ndarray]

# Reads of this size run at full speed.
WINDOW = 1 << 20
# Reading through a gap this small costs less than another system call.
SMALL_GAP = 1 << 14
# So many pieces of a flat array, of this size, go into its fingerprint.
GLANCES, GLANCE_BYTES = 16, 256


class RowArray:
    """An array whose first axis counts rows."""

    shape: tuple[int, ...]
    dtype: np.dtype
    access = "in memory"
    seekable = False
    # Whether another process can read it from a pickle, which does not hold the values.
    portable = False
    least_memory = 0
    # Rows are gathered by reading ranges no longer than this.
    run_rows = 4096
    stamps: Sequence[Stamp] = ()
    notes: Sequence[str] = ()
    # Why it cannot be read; an error only if one of its columns is wanted.
    problem: Exception | None = None

    @property
    def row_bytes(self) -> int:
        return max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)

    @property
    def chunk_rows(self) -> int:
        """Reading may begin at any multiple of this without decoding a row in vain."""
        return 1

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return a range of rows (seekable arrays only)."""
        raise NotImplementedError

    def gather(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows with these ascending numbers (seekable arrays only)."""
        runs = np.split(rows, np.flatnonzero(np.diff(rows // self.run_rows)) + 1)
        found = [self.read(int(one[0]), int(one[-1]) + 1)[one - one[0]] for one in runs if len(one)]
        masked = any(map(np.ma.isMaskedArray, found))
        return (np.ma if masked else np).concatenate(found or [self.read(0, 0)])

    def reader(self, memory: int) -> AbstractContextManager[Reader]:
        """Open the array for reading consecutive ranges, holding at most `memory` bytes."""
        return nullcontext(self.read)

    def identity(self) -> object:
        """What tells it from other arrays with the same stamps."""
        return self.shape, self.dtype


class MemoryArray(RowArray):
    seekable = True

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.array[start:stop]

    def gather(self, rows: np.ndarray) -> np.ndarray:
        return self.array[rows]


class FileArray(RowArray):
    """An array that lies flat in a file. It pickles small and keeps nothing open.

    Blocks are copied out, because a mapped one would kill the process if the file were cut short.
    """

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
            return self._copy(file, start, stop)

    def gather(self, rows: np.ndarray) -> np.ndarray:
        stride = self.dtype.itemsize if self.by_column else self.row_bytes
        with self._open() as file:
            return gather_in_runs(self, rows, stride, partial(self._copy, file))

    def identity(self) -> object:
        # A program that writes the file through a map need not change its stamp.
        size = math.prod(self.shape) * self.dtype.itemsize
        glances = np.empty((GLANCES, min(GLANCE_BYTES, size)), np.uint8)
        with self._open() as file:
            for number, glance in enumerate(glances):
                self._fill(file, (size - len(glance)) * number // (GLANCES - 1), glance)
        return self.shape, self.dtype, self.offset, self.by_column, glances.tobytes()

    @contextmanager
    def _open(self) -> Iterator[FileIO]:
        self.stamps[0].check()
        with FileIO(self.stamps[0].path) as file:
            if sys.platform != "win32":
                # HDF5's own lock, which keeps writers out while we read.
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            yield file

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


def gather_in_runs(array: RowArray, rows: np.ndarray, stride: int, read: Reader) -> np.ndarray:
    """The rows with these ascending numbers, `stride` bytes apart, reading near ones together."""
    found = np.empty((len(rows), *array.shape[1:]), array.dtype)
    window = rows // max(1, WINDOW // array.row_bytes)
    apart = (np.diff(rows) * stride > SMALL_GAP) | (np.diff(window) > 0)
    low = 0
    for high in np.append(np.flatnonzero(apart) + 1, len(rows)) if len(rows) else ():
        first, last = int(rows[low]), int(rows[high - 1])
        found[low:high] = read(first, last + 1)[rows[low:high] - first]
        low = high
    return found
