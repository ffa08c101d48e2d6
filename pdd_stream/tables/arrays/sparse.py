"""Sparse matrices on disk, and sparse columns of a frame, read as dense bands of rows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays.chunks import ChunkedArray
from pdd_stream.tables.arrays.rows import WINDOW, Reader, RowArray

# Stored entries handled at a time; each takes about 50 bytes of temporaries.
ENTRIES = 1 << 15


class SparseArray(ChunkedArray):
    """CSR or CSC. Every band of a CSC matrix takes a pass over all its entries."""

    def __init__(self, members: list[RowArray], shape: tuple[int, int], by_column: bool) -> None:
        """`members` are the values, their indices, and where each row or column starts."""
        self.members, self.by_column = members, by_column
        self.shape, self.dtype = shape, members[0].dtype.newbyteorder("=")
        self.access = f"expanded from sparse {'columns' if by_column else 'rows'}"
        self.stamps = [stamp for member in self.members for stamp in member.stamps]
        self.notes = [note for member in self.members for note in member.notes]
        self.problem = next((one.problem for one in self.members if one.problem), None)
        self.overhead = 2 * WINDOW + sum(map(_share, self.members)) + 16 * shape[1] * by_column
        self.least_memory = self.overhead + max(WINDOW, self.row_bytes)

    def band_end(self, start: int, room: int) -> int:
        return min(start + room, self.shape[0]) if self.by_column else super().band_end(start, room)

    @contextmanager
    def open(self) -> Iterator[Reader]:
        with ExitStack() as stack:
            readers = [stack.enter_context(one.reader(_share(one))) for one in self.members]
            yield lambda start, stop: self._dense(start, stop, *readers)

    def _dense(
        self, start: int, stop: int, data: Reader, indices: Reader, pointers: Reader
    ) -> np.ndarray:
        band = np.zeros((stop - start, self.shape[1]), self.dtype)
        lines = (0, self.shape[1]) if self.by_column else (start, stop)
        if lines[1] >= self.members[2].shape[0]:
            raise _damaged()
        starts = pointers(lines[0], lines[1] + 1).astype(np.int64)
        entries = min(member.shape[0] for member in self.members[:2])
        if starts[0] < 0 or starts[-1] > entries or (np.diff(starts) < 0).any():
            raise _damaged()
        for low in range(int(starts[0]), int(starts[-1]), ENTRIES):
            high = min(low + ENTRIES, int(starts[-1]))
            within = indices(low, high)
            if within.min() < 0 or within.max() >= self.shape[0 if self.by_column else 1]:
                raise _damaged()
            if self.by_column:
                wanted = np.flatnonzero((start <= within) & (within < stop))
            else:
                wanted = np.arange(high - low)
            if not len(wanted):
                continue
            line = np.searchsorted(starts, wanted + low, side="right") - 1
            across = within[wanted].astype(np.int64)
            row, column = (across - start, line) if self.by_column else (line, across)
            # Repeated entries add up, as they do in SciPy.
            np.add.at(band.reshape(-1), row * self.shape[1] + column, data(low, high)[wanted])
        return band


class SparseColumns(RowArray):
    """Sparse columns of one type in pandas, which is very slow to slice them."""

    seekable = True

    def __init__(self, columns: list[Any]) -> None:
        self.shape, self.fill = (len(columns[0]), len(columns)), columns[0].fill_value
        self.dtype = np.result_type(columns[0].dtype.subtype, self.fill)
        rows = [one.sp_index.to_int_index().indices.astype(np.int64) for one in columns]
        cells = np.concatenate([row * len(columns) + at for at, row in enumerate(rows)])
        order = np.argsort(cells)
        self.cells = cells[order]
        self.values = np.concatenate([one.sp_values for one in columns])[order]

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.gather(np.arange(start, stop))

    def gather(self, rows: np.ndarray) -> np.ndarray:
        width = self.shape[1]
        low, high = np.searchsorted(self.cells, [rows * width, (rows + 1) * width])
        row = np.repeat(np.arange(len(rows)), high - low)
        entries = np.arange(len(row)) + (high - np.cumsum(high - low))[row]
        band = np.full((len(rows), width), self.fill, self.dtype)
        band[row, self.cells[entries] % width] = self.values[entries]
        return band


def _share(member: RowArray) -> int:
    return member.least_memory + WINDOW // 2


def _damaged() -> InputError:
    return InputError("The sparse matrix has indices that do not fit its shape; use a good copy.")
