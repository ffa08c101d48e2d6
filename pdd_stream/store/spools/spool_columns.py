"""The columns of a spool: arrays that grow, and ids packed in pages."""

import io
from pathlib import Path
from typing import IO, Any

import numpy as np
from xxhash import xxh3_128

from pdd_stream.tables.arrays.rows import WINDOW, MemoryArray, RowArray
from pdd_stream.tables.ids import ids_of, joined_ids, pack_ids, unpack_ids

# Ids are kept in pages of this many rows, each in its own type, so a long one widens no other.
PAGE_ROWS = 2048


class GrowingArray:
    """A growing array, in memory until it is moved to a file."""

    def __init__(self, dtype: Any, tail: tuple[int, ...] = ()) -> None:
        self.dtype, self.tail, self.rows = np.dtype(dtype), tail, 0
        self.file: IO[bytes] = io.BytesIO()
        self.path: Path | None = None
        self.checksum = xxh3_128()

    def append(self, rows: np.ndarray) -> None:
        if (wider := np.promote_types(self.dtype, rows.dtype)) != self.dtype:
            self.rewrite(self.path, wider)
        self._write(rows)
        self.rows += len(rows)

    def _write(self, rows: np.ndarray) -> None:
        data = np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8).data
        self.file.write(data)
        self.checksum.update(data)

    def rewrite(self, path: Path | None, dtype: np.dtype) -> None:
        """Move what is there to `path`, as `dtype`: a wider type may have turned up."""
        fresh, before = path and path.with_suffix(".new"), self.dtype
        with self.file as old:
            self.file = fresh.open("w+b") if fresh else io.BytesIO()
            self.path, self.dtype, self.checksum = path, dtype, xxh3_128()
            old.seek(0)
            while piece := old.read(WINDOW // dtype.itemsize * before.itemsize):
                self._write(np.frombuffer(piece, before))
        if fresh and path:
            self.file.close()
            self.file = fresh.replace(path).open("a+b")

    def array(self) -> MemoryArray:
        assert isinstance(self.file, io.BytesIO)
        # Shares the buffer rather than copying it.
        values = np.frombuffer(self.file.getvalue(), self.dtype)
        return MemoryArray(values.reshape(self.rows, *self.tail))


class Pager:
    """Packs a column of ids into `data`, and notes in `pages` where each page's two halves lie."""

    def __init__(self) -> None:
        self.data, self.pages = GrowingArray(np.uint8), GrowingArray(np.int64, (3,))
        self.held: list[np.ndarray] = []

    def append(self, ids: np.ndarray, last: bool = False) -> None:
        self.held.append(ids)
        if last or sum(map(len, self.held)) >= PAGE_ROWS or len(self.held) > 64:
            ids = joined_ids(self.held)
            end = len(ids) if last else len(ids) // PAGE_ROWS * PAGE_ROWS
            for start in range(0, end, PAGE_ROWS):
                packed, first = pack_ids(ids_of(ids[start : start + PAGE_ROWS])), self.data.rows
                self.data.append(np.concatenate([packed["type"], packed["data"]]))
                self.pages.append(np.array([[first, len(packed["type"]), self.data.rows]]))
            self.held = [ids[end:].copy()]


class PagedIds(RowArray):
    seekable = True

    def __init__(self, data: RowArray, pages: RowArray, rows: int, dtype: np.dtype) -> None:
        self.data, self.pages, self.shape, self.dtype = data, pages, (rows,), dtype
        self.portable, self.stamps = data.portable, data.stamps

    def read(self, start: int, stop: int) -> np.ndarray:
        number, pieces = start // PAGE_ROWS, []
        if start == stop:
            return np.empty(0, self.dtype)
        pages = self.pages.read(number, -(-stop // PAGE_ROWS)).tolist()
        data, offset = self.data.read(pages[0][0], pages[-1][2]), pages[0][0]
        for first, head, end in pages:
            page = data[first - offset : end - offset]
            pieces.append(unpack_ids({"type": page[:head], "data": page[head:]}))
        return joined_ids(pieces)[start - number * PAGE_ROWS : stop - number * PAGE_ROWS]

    def gather(self, rows: np.ndarray) -> np.ndarray:
        pages = np.split(rows, np.flatnonzero(np.diff(rows // PAGE_ROWS)) + 1)
        return joined_ids([self.read(int(one[0]), int(one[-1]) + 1)[one - one[0]] for one in pages])
