"""Stored arrays that are read by ranges of rows: in memory, flat in a file, or in chunks."""

import math
import mmap
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from io import FileIO
from typing import Any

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


class ChunkedArray(RowArray):
    """An array whose library decodes whole chunks, so it is read in bands of whole chunks.

    A band too large for the memory is read in as few slices as fit, each decoding it again.
    """

    access = "read along its chunks"
    # The rows of one chunk, and the bytes that the library holds while decoding one.
    chunk_rows = 1
    overhead = 0
    # How many times over a band is held while it is made.
    band_copies = 1

    def open(self) -> AbstractContextManager[Reader]:
        raise NotImplementedError

    def set_chunks(self, chunks: Sequence[int], copies: float) -> None:
        """Record the chunk shape, and how many chunks' worth of memory decoding one takes."""
        chunk_bytes = math.prod(chunks) * self.dtype.itemsize
        self.chunk_rows = max(1, min(chunks[0], self.shape[0]))
        self.overhead = int(copies * chunk_bytes)
        self.least_memory = self.overhead + self.band_copies * max(chunk_bytes, self.row_bytes)

    def band_end(self, start: int, room: int) -> int:
        """Return where the band from `start` ends, if `room` rows fit in memory."""
        step = self.chunk_rows
        chunks = max(1, min(room, 2 * WINDOW // self.row_bytes) // step)
        return min((start // step + chunks) * step, start + room, self.shape[0])

    @contextmanager
    def reader(self, memory: int) -> Iterator[Reader]:
        room = max(1, (memory - self.overhead) // (self.band_copies * self.row_bytes))
        band: Any = None
        low = high = 0

        def read(start: int, stop: int) -> np.ndarray:
            nonlocal band, low, high
            rows = np.empty((stop - start, *self.shape[1:]), self.dtype)
            at = start
            while at < stop:
                if not low <= at < high:
                    band = None  # freed before the next one is made
                    low, high = at, self.band_end(at, room)
                    band = fetch(low, high)
                end = min(stop, high)
                rows[at - start : end - start] = band[at - low : end - low]
                at = end
            return rows

        with self.open() as fetch:
            yield read
