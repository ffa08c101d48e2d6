"""Arrays that a library decodes in chunks, read so that each chunk is decoded about once."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

from pdd_stream.tables.arrays.rows import WINDOW, Reader, RowArray
from pdd_stream.tables.arrays.staging import Strip

# Takes a start, a stop, and perhaps a slice for each further axis.
Fetch = Callable[..., np.ndarray]

# Libraries keep some kilobytes for each chunk that one read touches.
MOST_CHUNKS = 256
# The allowance for a text, of which an array's own size counts only the address.
TEXT_BYTES = 2048


class ChunkedArray(RowArray):
    """Read in bands: the rows of whole chunks, across all columns."""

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
        raise NotImplementedError

    def set_chunks(self, chunks: Sequence[int], copies: float, extra: int = 0) -> None:
        """Record the chunk shape, and how many chunks' worth of memory decoding one takes."""
        size = math.prod(chunks) * self.dtype.itemsize
        self.chunks = tuple(max(1, min(pair)) for pair in zip(chunks, self.shape, strict=True))
        self.overhead = int(copies * size) + extra
        self.least_memory = self.overhead + self.band_copies * max(size, self.row_bytes)

    def columns_of_chunks(self) -> Iterator[tuple[slice, ...]]:
        axes = zip(self.shape[1:], self.chunks[1:], strict=False)
        return itertools.product(
            *([slice(at, at + step) for at in range(0, size, step)] for size, step in axes)
        )

    def band_end(self, start: int, room: int) -> int:
        """Return where the band from `start` ends, if `room` rows fit in memory."""
        step = self.chunks[0]
        count = max(1, min(room, 2 * WINDOW // self.row_bytes) // step)
        if len(self.chunks) > 1 or step > 1:
            across = math.prod(self.shape[1:]) // math.prod(self.chunks[1:])
            count = max(1, min(count, MOST_CHUNKS // max(1, across)))
        return min((start // step + count) * step, start + room, self.shape[0])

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

        with ExitStack() as stack:
            fetch = stack.enter_context(self.open())
            # Decoding a band twice is cheaper than a trip to the disk; more often is not.
            if 2 * room < self.chunks[0] and not self.dtype.hasobject:
                fetch = _StagedBands(self, fetch, stack.enter_context(TemporaryFile()))
            yield read


class _StagedBands:
    """Serves slices of bands that are too tall for memory, such as chunks of a whole column."""

    def __init__(self, array: ChunkedArray, fetch: Fetch, stage: IO[bytes]) -> None:
        self.array, self.fetch, self.stage = array, fetch, stage
        self.low = self.high = 0
        self.strips: list[tuple[tuple[slice, ...], Strip]] = []

    def __call__(self, start: int, stop: int) -> np.ndarray:
        if not self.low <= start < stop <= self.high:
            self._stage(start, max(stop, self.array.band_end(start, self.array.chunks[0])))
        rows = np.empty((stop - start, *self.array.shape[1:]), self.array.dtype)
        for within, strip in self.strips:
            rows[:, *within] = strip.read(start - self.low, stop - self.low)
        return rows

    def _stage(self, low: int, high: int) -> None:
        self.low, self.high, self.strips = low, high, []
        self.stage.truncate(0)
        for within in self.array.columns_of_chunks():
            values = self.fetch(low, high, *within)
            self.strips.append((within, Strip(self.stage, values.shape, self.array.dtype)))
            self.strips[-1][1].write(0, values)
            del values
