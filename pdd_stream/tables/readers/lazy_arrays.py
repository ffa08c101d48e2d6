"""Other libraries' arrays as `RowArray`s: dask, torch, sparse matrices, and whatever slices."""

import math
import sys
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import accumulate
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays import (
    WINDOW,
    ChunkedArray,
    ConvertedArray,
    Fetch,
    MemoryArray,
    Reader,
    RowArray,
)
from pdd_stream.tables.source import is_a

# The stored entries of a sparse matrix that are handled at a time. Each takes about 50 bytes.
SPARSE_ENTRIES = 1 << 15
_BAD_INDICES = "The sparse matrix has indices that do not fit its shape; use a good copy."


def as_row_array(data: Any) -> RowArray:
    """Wrap any library's array."""
    if isinstance(data, RowArray):
        return data
    if isinstance(data, np.ndarray):
        return MemoryArray(np.asarray(data))
    if is_a(data, "dask.array", "Array"):
        return DaskArray(data)
    if is_a(data, "torch", "Tensor"):
        if data.layout != sys.modules["torch"].strided:
            raise InputError("A sparse tensor cannot be read; give its to_dense() instead.")
        dtype = _tensor_to_numpy(data[:0]).dtype
        return ConvertedArray(data, dtype, _tensor_to_numpy, tuple(data.shape[1:]))
    return SlicedArray(data.tocsr() if is_a(data, "scipy.sparse", "spmatrix", "sparray") else data)


def _tensor_to_numpy(rows: Any) -> np.ndarray:
    rows = rows.detach()
    try:
        return rows.numpy(force=True)
    except TypeError:  # bfloat16, float8 and quantised values, all of which float32 holds
        return (rows.dequantize() if rows.is_quantized else rows.float()).numpy(force=True)


class SlicedArray(ChunkedArray):
    """Any object that has a shape, and gives rows when it is sliced."""

    access = "read in slices"

    def __init__(self, array: Any, dtype: np.dtype | None = None) -> None:
        self.array, self.shape = array, tuple(array.shape)
        # A wrapper may unpack its values, so its own dtype need not be that of its slices.
        self.dtype = self.fetch(0, min(1, self.shape[0])).dtype if dtype is None else dtype

    def open(self) -> AbstractContextManager[Fetch]:
        return nullcontext(self.fetch)

    def fetch(self, start: int, stop: int, *columns: slice) -> np.ndarray:
        return _to_dense(self.array[start:stop, *columns] if columns else self.array[start:stop])


def _to_dense(rows: Any) -> np.ndarray:
    if isinstance(rows, np.ma.MaskedArray):
        return np.ma.filled(rows.astype(np.promote_types(rows.dtype, np.float32)), np.nan)
    return rows.toarray() if hasattr(rows, "toarray") else np.asarray(rows)


class DaskArray(SlicedArray):
    """A dask array, whose chunks may differ in length."""

    access = "computed chunk by chunk"

    def __init__(self, array: Any) -> None:
        if any(math.isnan(size) for size in array.shape):
            raise InputError(
                "The dask array has chunks of unknown size; call its compute_chunk_sizes() first."
            )
        dtype = array.dtype
        if isinstance(array._meta, np.ma.MaskedArray):
            dtype = np.promote_types(dtype, np.float32)
        super().__init__(array, dtype)
        self.chunk_ends = list(accumulate(array.chunks[0]))
        # The chunks of a band are all held while they are joined.
        self.band_copies = 2 if math.prod(array.numblocks[1:]) > 1 else 1
        self.set_chunks(array.chunksize, copies=2)

    def find_band_end(self, start: int, max_rows: int) -> int:
        ends = self.chunk_ends
        furthest = start + min(max_rows, 2 * WINDOW // self.row_bytes)
        last = max(bisect_right(ends, start), bisect_right(ends, furthest) - 1)
        return min(ends[last], start + max_rows)

    def fetch(self, start: int, stop: int, *columns: slice) -> np.ndarray:
        from dask.base import get_scheduler

        # One chunk at a time keeps the budget, unless the user has chosen a scheduler.
        rows = self.array[start:stop, *columns].compute(scheduler=get_scheduler() or "synchronous")
        if rows.dtype != self.array.dtype and not np.can_cast(rows.dtype, self.dtype):
            raise InputError(
                f"The dask array claims to be {self.array.dtype} but computes {rows.dtype}; "
                "give it the right dtype."
            )
        return _to_dense(rows)


class SparseArray(ChunkedArray):
    """A CSR or CSC matrix on disk. Every band of a CSC matrix takes a pass over all its entries."""

    def __init__(self, parts: list[RowArray], shape: tuple[int, int], by_column: bool) -> None:
        """`parts` are the values, their indices, and where each row or column starts."""
        self.parts, self.by_column = parts, by_column
        self.shape, self.dtype = shape, parts[0].dtype.newbyteorder("=")
        self.access = f"expanded from sparse {'columns' if by_column else 'rows'}"
        self.derive_from(*parts)
        self.overhead = 2 * WINDOW + sum(map(_part_memory, parts)) + 16 * shape[1] * by_column
        self.min_memory = self.overhead + max(WINDOW, self.row_bytes)

    def find_band_end(self, start: int, max_rows: int) -> int:
        if self.by_column:
            return min(start + max_rows, self.shape[0])
        return super().find_band_end(start, max_rows)

    @contextmanager
    def open(self) -> Iterator[Reader]:
        with ExitStack() as stack:
            readers = [stack.enter_context(part.reader(_part_memory(part))) for part in self.parts]
            yield lambda start, stop: self._expand(start, stop, *readers)

    def _expand(
        self, start: int, stop: int, read_values: Reader, read_indices: Reader, read_starts: Reader
    ) -> np.ndarray:
        """Return dense rows. A line is a row of a CSR matrix, or a column of a CSC matrix."""
        band = np.zeros((stop - start, self.shape[1]), self.dtype)
        first_line, end_line = (0, self.shape[1]) if self.by_column else (start, stop)
        if end_line >= self.parts[2].shape[0]:
            raise InputError(_BAD_INDICES)
        starts = read_starts(first_line, end_line + 1).astype(np.int64)
        entries = min(part.shape[0] for part in self.parts[:2])
        if starts[0] < 0 or starts[-1] > entries or (np.diff(starts) < 0).any():
            raise InputError(_BAD_INDICES)
        for low in range(int(starts[0]), int(starts[-1]), SPARSE_ENTRIES):
            high = min(low + SPARSE_ENTRIES, int(starts[-1]))
            indices = read_indices(low, high)
            if indices.min() < 0 or indices.max() >= self.shape[0 if self.by_column else 1]:
                raise InputError(_BAD_INDICES)
            if self.by_column:
                wanted = np.flatnonzero((start <= indices) & (indices < stop))
            else:
                wanted = np.arange(high - low)
            if not len(wanted):
                continue
            line = np.searchsorted(starts, wanted + low, side="right") - 1
            across = indices[wanted].astype(np.int64)
            row, column = (across - start, line) if self.by_column else (line, across)
            # Repeated entries add up, as they do in SciPy.
            values = read_values(low, high)[wanted]
            np.add.at(band.reshape(-1), row * self.shape[1] + column, values)
        return band


def _part_memory(part: RowArray) -> int:
    return part.min_memory + WINDOW // 2
