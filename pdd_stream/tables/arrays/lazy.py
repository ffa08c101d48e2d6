"""Arrays that give up their rows when sliced: Zarr, dask, torch, SciPy's and the like."""

import math
import sys
from bisect import bisect_right
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays.chunks import ChunkedArray, Fetch
from pdd_stream.tables.arrays.rows import WINDOW, MemoryArray, RowArray


def is_a(data: Any, module: str, *classes: str) -> bool:
    """Test an object's class without importing its library: if unloaded, it made no object."""
    loaded = sys.modules.get(module)
    return loaded is not None and any(isinstance(data, getattr(loaded, one, ())) for one in classes)


def rows_of(data: Any) -> RowArray:
    """Return the reader for any library's array."""
    if isinstance(data, RowArray):
        return data
    if isinstance(data, np.ndarray):
        return MemoryArray(np.asarray(data))
    if is_a(data, "dask.array", "Array"):
        return DaskArray(data)
    if is_a(data, "torch", "Tensor"):
        return TensorArray(data.detach())
    return SlicedArray(data.tocsr() if is_a(data, "scipy.sparse", "spmatrix", "sparray") else data)


class ConvertedArray(RowArray):
    """A column in some library's own layout, converted a slice at a time."""

    seekable = True

    def __init__(self, column: Any, dtype: np.dtype, convert: Callable[..., np.ndarray]) -> None:
        self.column, self.convert = column, convert
        self.shape, self.dtype = (len(column),), dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.convert(self.column[start:stop])

    def gather(self, rows: np.ndarray) -> np.ndarray:
        return self.convert(self.column.take(rows))


class TensorArray(ConvertedArray):
    def __init__(self, tensor: Any) -> None:
        if tensor.layout != sys.modules["torch"].strided:
            raise InputError("A sparse tensor cannot be read; give its to_dense() instead.")
        super().__init__(tensor, _tensor_rows(tensor[:0]).dtype, _tensor_rows)
        self.shape = tuple(tensor.shape)

    def gather(self, rows: np.ndarray) -> np.ndarray:
        return self.convert(self.column[rows])


def _tensor_rows(rows: Any) -> np.ndarray:
    try:
        return rows.numpy(force=True)
    except TypeError:  # bfloat16, float8 and quantised values, all of which float32 holds
        return (rows.dequantize() if rows.is_quantized else rows.float()).numpy(force=True)


class SlicedArray(ChunkedArray):
    access = "read in slices"

    def __init__(self, array: Any) -> None:
        self.array, self.shape = array, tuple(array.shape)
        self.dtype = self._dtype()

    def _dtype(self) -> np.dtype:
        # A wrapper may unpack its values, so its own dtype need not be that of its slices.
        return self.fetch(0, min(1, self.shape[0])).dtype

    def open(self) -> AbstractContextManager[Fetch]:
        return nullcontext(self.fetch)

    def fetch(self, start: int, stop: int, *within: slice) -> np.ndarray:
        return _dense(self.array[start:stop, *within] if within else self.array[start:stop])


def _dense(rows: Any) -> np.ndarray:
    if isinstance(rows, np.ma.MaskedArray):
        return np.ma.filled(rows.astype(np.promote_types(rows.dtype, np.float32)), np.nan)
    return rows.toarray() if hasattr(rows, "toarray") else np.asarray(rows)


class DaskArray(SlicedArray):
    access = "computed chunk by chunk"

    def __init__(self, array: Any) -> None:
        if any(math.isnan(size) for size in array.shape):
            raise InputError(
                "The dask array has chunks of unknown size; call its compute_chunk_sizes() first."
            )
        super().__init__(array)
        self.ends = list(accumulate(array.chunks[0]))
        # The chunks of a band are all held while they are joined.
        self.band_copies = 2 if math.prod(array.numblocks[1:]) > 1 else 1
        self.set_chunks(array.chunksize, 2)

    def _dtype(self) -> np.dtype:
        masked = isinstance(self.array._meta, np.ma.MaskedArray)
        return np.promote_types(self.array.dtype, np.float32) if masked else self.array.dtype

    def band_end(self, start: int, room: int) -> int:
        """End at a chunk's end, though chunks may differ in length."""
        reach = start + min(room, 2 * WINDOW // self.row_bytes)
        last = max(bisect_right(self.ends, start), bisect_right(self.ends, reach) - 1)
        return min(self.ends[last], start + room)

    def fetch(self, start: int, stop: int, *within: slice) -> np.ndarray:
        from dask.base import get_scheduler

        # One chunk at a time, for the budget's sake, unless the user has chosen a scheduler.
        rows = self.array[start:stop, *within].compute(scheduler=get_scheduler() or "synchronous")
        if rows.dtype != self.array.dtype and not np.can_cast(rows.dtype, self.dtype):
            raise InputError(
                f"The dask array claims to be {self.array.dtype} but computes {rows.dtype}; "
                "give it the right dtype."
            )
        return _dense(rows)
