"""Arrays that are read by ranges of rows, within a memory budget.

A `RowArray` hides where the values are kept. Those in memory, in a flat file or in a memory map
are seekable: any rows can be read at any time. The others are read from front to back through a
`reader`, which loads a `WholeArray` at once and decodes a `ChunkedArray` a few chunks at a time.
"""

import itertools
import math
import mmap
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from io import RawIOBase
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pdd_stream.runtime.files import FileStat, changed_error
from pdd_stream.runtime.paths import MAX_RANGE, Url, open_unbuffered

if sys.platform != "win32":
    import fcntl

# Takes a start and a stop, and returns those rows.
Reader = Callable[[int, int], np.ndarray]
# Like a Reader, but may also be given a slice for each further axis.
Fetch = Callable[..., np.ndarray]
# Turns rows as they are stored into values.
Decoder = Callable[[Any], np.ndarray]

# Reads of this many bytes run at full speed.
WINDOW = 1 << 20
# Reading through this many unwanted bytes costs less than another system call.
MAX_SKIPPED_BYTES = 1 << 14
# The number and size of the pieces of a flat file that go into its fingerprint.
FINGERPRINT_PIECES, FINGERPRINT_PIECE_BYTES = 16, 256
# Libraries keep some kilobytes for each chunk that one read touches.
MAX_CHUNKS_PER_READ = 256
# The allowance for a text, of which an array's own size counts only the address.
TEXT_BYTES = 2048
# Touching a mapped page also maps its neighbours, up to this many bytes away.
READ_AHEAD = 2**21
MADV_PAGEOUT = 21


class RowArray:
    """An array whose first axis counts rows."""

    shape: tuple[int, ...]
    dtype: np.dtype
    # How it is read, in the words that `pdd-stream info` prints.
    access = "in memory"
    seekable = False
    # Whether another process can read it from a pickle, which does not hold the values.
    portable = False
    # The bytes that its reader needs.
    min_memory = 0
    # The bytes from one row to the next in its file, or 0 if it is not read from one.
    stride = 0
    file_stats: Sequence[FileStat] = ()
    # These become warnings, and `problem` is raised, only if one of its columns is used.
    notes: Sequence[str] = ()
    problem: Exception | None = None

    @property
    def row_bytes(self) -> int:
        return max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)

    @property
    def max_range(self) -> int:
        """The bytes to fetch at a time if it is remote. A table may have hundreds of arrays."""
        return min(MAX_RANGE, self.row_bytes << 15)

    @property
    def chunk_rows(self) -> int:
        """Reading may begin at any multiple of this without decoding a row in vain."""
        return 1

    @property
    def gather_rows(self) -> int:
        """Scattered rows are gathered by reading ranges of at most this many rows."""
        return max(1, WINDOW // self.row_bytes) if self.stride else 4096

    def derive_from(self, *parts: "RowArray") -> None:
        """Take over the files, notes and problems of the arrays that this one is made of."""
        self.file_stats = [stat for part in parts for stat in part.file_stats]
        self.notes = [note for part in parts for note in part.notes]
        self.problem = next((part.problem for part in parts if part.problem), None)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return a range of rows. Only seekable arrays can."""
        raise NotImplementedError

    def gather(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows with these ascending numbers. Only seekable arrays can."""
        if not len(rows):
            return self.read(0, 0)
        ranges = rows // self.gather_rows
        apart = (np.diff(ranges) > 0) | (np.diff(rows) * self.stride > MAX_SKIPPED_BYTES)
        pieces = []
        with self.reader(0) as read:
            for low, high in itertools.pairwise([0, *(np.flatnonzero(apart) + 1), len(rows)]):
                first, last = int(rows[low]), int(rows[high - 1])
                pieces.append(read(first, last + 1)[rows[low:high] - first])
        if any(map(np.ma.isMaskedArray, pieces)):
            return np.ma.concatenate(pieces)
        return np.concatenate(pieces, dtype=pieces[0].dtype)

    def reader(self, memory: int) -> AbstractContextManager[Reader]:
        """Open the array for reading consecutive ranges, holding at most `memory` bytes."""
        return nullcontext(self.read)

    def identity(self) -> object:
        """Return a value that tells this array from others in the same files."""
        return self.shape, self.dtype


class MemoryArray(RowArray):
    """A NumPy array."""

    seekable = True

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.array[start:stop]

    def gather(self, rows: np.ndarray) -> np.ndarray:
        return self.array[rows]


class ConvertedArray(RowArray):
    """A column in some library's own layout, which `convert` turns into NumPy a slice at a time."""

    seekable = True

    def __init__(
        self, column: Any, dtype: np.dtype, convert: Decoder, row_shape: tuple[int, ...] = ()
    ) -> None:
        self.column, self.convert = column, convert
        self.shape, self.dtype = (len(column), *row_shape), dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.convert(self.column[start:stop])

    def gather(self, rows: np.ndarray) -> np.ndarray:
        return self.convert(self.column[rows])


class RangeArray(RowArray):
    """Evenly spaced whole numbers, such as a frame's default index."""

    seekable = portable = True
    dtype = np.dtype(np.int64)

    def __init__(self, numbers: range) -> None:
        self.numbers, self.shape = numbers, (len(numbers),)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.gather(np.arange(start, stop))

    def gather(self, rows: np.ndarray) -> np.ndarray:
        return self.numbers.start + self.numbers.step * rows.astype(np.int64)


class FileArray(RowArray):
    """An array that lies flat in a file. It pickles small and keeps nothing open.

    Rows are copied out, because mapped ones would kill the process if the file were cut short.
    """

    access = "memory-mapped"
    seekable = True
    portable = True

    def __init__(
        self, file: FileStat, offset: int, shape: tuple[int, ...], dtype: np.dtype, order: str = "C"
    ) -> None:
        self.file_stats, self.offset, self.shape, self.dtype = [file], offset, shape, dtype
        self.by_column = order == "F" and math.prod(shape[1:]) > 1
        self.stride = dtype.itemsize if self.by_column else self.row_bytes
        if self.by_column:
            self.access = "read column by column"
        if isinstance(file.path, Url):
            # A request for each scattered row would take far longer than a pass over them all.
            self.access, self.seekable = "read by ranges", False
            self.min_memory = 2 * self.max_range

    @contextmanager
    def reader(self, memory: int) -> Iterator[Reader]:
        with self._open() as file:
            yield partial(self._read_from, file)

    def read(self, start: int, stop: int) -> np.ndarray:
        with self._open() as file:
            return self._read_from(file, start, stop)

    def identity(self) -> object:
        # A program that writes the file through a map need not change its size or time.
        size = math.prod(self.shape) * self.dtype.itemsize
        pieces = np.empty((FINGERPRINT_PIECES, min(FINGERPRINT_PIECE_BYTES, size)), np.uint8)
        with self._open() as file:
            for number, piece in enumerate(pieces):
                self._fill(file, (size - len(piece)) * number // (len(pieces) - 1), piece)
        return self.shape, self.dtype, self.offset, self.by_column, pieces.tobytes()

    @contextmanager
    def _open(self) -> Iterator[RawIOBase]:
        self.file_stats[0].check()
        with open_unbuffered(self.file_stats[0].path, self.max_range) as file:
            if sys.platform != "win32":
                # This is HDF5's own lock, which keeps writers out while we read.
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            yield file

    def _read_from(self, file: RawIOBase, start: int, stop: int) -> np.ndarray:
        shape = (stop - start, *self.shape[1:])
        if not self.by_column:
            rows = np.empty(shape, self.dtype)
            self._fill(file, start * self.row_bytes, rows)
            return rows
        columns = np.empty((math.prod(shape[1:]), shape[0]), self.dtype)
        for number, column in enumerate(columns):
            self._fill(file, (number * self.shape[0] + start) * self.dtype.itemsize, column)
        return columns.reshape(shape[::-1]).T

    def _fill(self, file: RawIOBase, offset: int, target: np.ndarray) -> None:
        rest = target.reshape(-1).view(np.uint8).data
        file.seek(self.offset + offset)
        while len(rest):
            count = file.readinto(rest)
            if not count:
                raise changed_error(self.file_stats[0].path)
            rest = rest[count:]


class MappedArray(RowArray):
    """Any view of the caller's `np.memmap`, read without leaving its pages resident."""

    access = "memory-mapped"
    seekable = True

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.dtype = np.asarray(array), array.shape, array.dtype
        self.stride, self._memmap = abs(array.strides[0]), find_memmap(array)

    def __getstate__(self) -> dict[str, object]:
        # A pickle holds the values themselves.
        return vars(self) | {"_memmap": None}

    def read(self, start: int, stop: int) -> np.ndarray:
        rows = self.array[start:stop]
        copy = np.empty(rows.shape, self.dtype)
        self._copy(rows, copy)
        return copy

    def _copy(self, source: np.ndarray, target: np.ndarray) -> None:
        """Copy in pieces that each lie within a window of the file, whatever the strides."""
        low, high = byte_bounds(source)
        if self._memmap is None or not source.size:
            target[...] = source
        elif high - low > WINDOW and source.size > 1:
            axis = int(np.argmax(np.abs(source.strides) * (np.array(source.shape) > 1)))
            sources, targets = np.array_split(source, 2, axis), np.array_split(target, 2, axis)
            for halves in zip(sources, targets, strict=True):
                self._copy(*halves)
        else:
            memmap, mapping = self._memmap, self._memmap.base
            assert isinstance(mapping, mmap.mmap)
            if mapping.size() < memmap.offset + memmap.nbytes:  # touching it would kill us
                raise changed_error(str(memmap.filename))
            target[...] = source
            first = memmap.ctypes.data - memmap.offset % mmap.ALLOCATIONGRANULARITY
            _release_pages(mapping, low - first, high - first, private=memmap.mode == "c")


def find_memmap(array: np.ndarray) -> np.memmap | None:
    """Return the whole map of which `array` is a view, if it is one."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) else None


def _release_pages(mapping: mmap.mmap, low: int, high: int, private: bool) -> None:
    """Drop pages from the resident set. No value changes, and no write is lost."""
    if sys.platform == "linux":
        start = max(low - READ_AHEAD, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        # A private map holds its changes in these very pages, so they cannot just be dropped.
        advice = MADV_PAGEOUT if private else mmap.MADV_DONTNEED
        with suppress(OSError):  # an older kernel, or locked pages
            mapping.madvise(advice, start, high + READ_AHEAD - start)


class WholeArray(RowArray):
    """An array that comes in one piece. It is loaded only when the budget is known to hold it."""

    access = "loaded whole"

    def __init__(self, load: Callable[[], np.ndarray], shape: Sequence[int], dtype: Any) -> None:
        self.load, self.shape, self.dtype = load, tuple(shape), np.dtype(dtype)
        # A library holds a copy while it decodes.
        self.min_memory = WINDOW + 2 * shape[0] * self.row_bytes

    def reader(self, memory: int) -> AbstractContextManager[Reader]:
        array = self.load().reshape(self.shape)
        return nullcontext(lambda start, stop: array[start:stop].astype(self.dtype))


class ChunkedArray(RowArray):
    """An array that a library decodes in chunks.

    It is read in bands, which are the rows of whole chunks across all columns, so that each chunk
    is decoded about once. A subclass supplies `open`.
    """

    access = "read along its chunks"
    chunks: tuple[int, ...] = (1,)
    # The bytes that the library holds while it decodes a chunk.
    overhead = 0
    # How many times over a band is held while it is made.
    band_copies = 1

    @property
    def row_bytes(self) -> int:
        return super().row_bytes + TEXT_BYTES * self.dtype.hasobject * math.prod(self.shape[1:])

    @property
    def chunk_rows(self) -> int:
        return self.chunks[0]

    def open(self) -> AbstractContextManager[Fetch]:
        """Open the library's array, and give the function that reads from it."""
        raise NotImplementedError

    def set_chunks(self, chunks: Sequence[int], copies: float, extra: int = 0) -> None:
        """Record the chunk shape, and how many chunks' worth of memory decoding one takes."""
        size = math.prod(chunks) * self.dtype.itemsize
        self.chunks = tuple(max(1, min(pair)) for pair in zip(chunks, self.shape, strict=True))
        self.overhead = int(copies * size) + extra
        self.min_memory = self.overhead + self.band_copies * max(size, self.row_bytes)

    def iter_chunk_columns(self) -> Iterator[tuple[slice, ...]]:
        """Yield the slices of the further axes that cut a band into its chunks."""
        axes = zip(self.shape[1:], self.chunks[1:], strict=False)
        return itertools.product(
            *([slice(at, at + step) for at in range(0, size, step)] for size, step in axes)
        )

    def find_band_end(self, start: int, max_rows: int) -> int:
        """Return where the band from `start` ends, if `max_rows` rows fit in memory."""
        step = self.chunks[0]
        count = max(1, min(max_rows, 2 * WINDOW // self.row_bytes) // step)
        if len(self.chunks) > 1 or step > 1:
            across = math.prod(self.shape[1:]) // math.prod(self.chunks[1:])
            count = max(1, min(count, MAX_CHUNKS_PER_READ // max(1, across)))
        return min((start // step + count) * step, start + max_rows, self.shape[0])

    @contextmanager
    def reader(self, memory: int) -> Iterator[Reader]:
        max_rows = max(1, (memory - self.overhead) // (self.band_copies * self.row_bytes))
        band: Any = None
        low = high = 0

        def read(start: int, stop: int) -> np.ndarray:
            nonlocal band, low, high
            rows = np.empty((stop - start, *self.shape[1:]), self.dtype)
            at = start
            while at < stop:
                if not low <= at < high:
                    band = None  # freed before the next one is made
                    low, high = at, self.find_band_end(at, max_rows)
                    band = fetch(low, high)
                end = min(stop, high)
                rows[at - start : end - start] = band[at - low : end - low]
                at = end
            return rows

        with ExitStack() as stack:
            fetch = stack.enter_context(self.open())
            # Decoding a band twice is cheaper than a trip to the disk; more often is not.
            if 2 * max_rows < self.chunks[0] and not self.dtype.hasobject:
                fetch = _BandOnDisk(self, fetch, stack.enter_context(TemporaryFile())).read
            yield read


class _BandOnDisk:
    """A band too tall for memory, such as chunks of whole columns, decoded into a file."""

    def __init__(self, array: ChunkedArray, fetch: Fetch, file: IO[bytes]) -> None:
        self.array, self.fetch, self.file = array, fetch, file
        self.low = self.high = 0
        # For each chunk, the columns that it covers and its offset in the file.
        self.offsets: list[tuple[tuple[slice, ...], int]] = []

    def read(self, start: int, stop: int) -> np.ndarray:
        if not self.low <= start < stop <= self.high:
            self._write(start, max(stop, self.array.find_band_end(start, self.array.chunks[0])))
        rows = np.empty((stop - start, *self.array.shape[1:]), self.array.dtype)
        for columns, offset in self.offsets:
            target = rows[:, *columns]
            self.file.seek(offset + (start - self.low) * (target.nbytes // len(target)))
            stored = self.file.read(target.nbytes)
            target[...] = np.frombuffer(stored, rows.dtype).reshape(target.shape)
        return rows

    def _write(self, low: int, high: int) -> None:
        self.low, self.high, self.offsets = low, high, []
        self.file.truncate(0)
        for columns in self.array.iter_chunk_columns():
            self.offsets.append((columns, self.file.seek(0, os.SEEK_END)))
            values = np.ascontiguousarray(self.fetch(low, high, *columns), self.array.dtype)
            self.file.write(values.reshape(-1).view(np.uint8).data)
            del values  # freed before the next chunk is decoded
