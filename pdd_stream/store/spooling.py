"""Reading a table once into a flat copy that is cheap to read again, in memory or on disk."""

import hashlib
import io
import json
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from xxhash import xxh3_128

from pdd_stream.runtime.budget import require_memory
from pdd_stream.runtime.checksums import is_intact, seal
from pdd_stream.runtime.stamps import Stamp
from pdd_stream.store.fingerprints import ContentHash, fingerprint, is_on_disk
from pdd_stream.tables.arrays.rows import WINDOW, FileArray, MemoryArray, RowArray
from pdd_stream.tables.blocks import Block
from pdd_stream.tables.columns.fields import TEXT, Field, Source, fields_of
from pdd_stream.tables.ids import ids_of, joined_ids, pack_ids, unpack_ids
from pdd_stream.tables.options import Options
from pdd_stream.tables.positions import Extents
from pdd_stream.tables.shards import Shard
from pdd_stream.tables.table import Table

# Part of a spool's name, so that a spool in another layout is never picked up.
VERSION = 2
# Ids are kept in pages of this many rows, each in its own type, so a long one widens no other.
PAGE_ROWS = 2048


class Spool(Table):
    """A table's copy, which answers to the fingerprint of its original."""

    tokens: list[str]

    def reopened(self, options: Options) -> Table:
        table = super().reopened(options)
        assert isinstance(table, Spool)
        table.tokens = [*self.tokens, ascii(table.recipe)]
        table.resident_bytes = self.resident_bytes
        table.side_names |= self.side_names
        return table


@fingerprint.register
def _(table: Spool) -> list[str]:
    return table.tokens + ["no zeros"] * table.options.skips_zeros


class _GrowingArray:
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


class _Pager:
    """Packs a column of ids into `data`, and notes in `pages` where each page's two halves lie."""

    def __init__(self) -> None:
        self.data, self.pages = _GrowingArray(np.uint8), _GrowingArray(np.int64, (3,))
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


class _PagedIds(RowArray):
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


def spool(table: Table, folder: Callable[[], Path], memory: int, to_disk: bool = False) -> Table:
    """Read a table once into a seekable copy, kept in memory while it fits `memory // 2`."""
    require_memory(
        memory, table.least_memory, f"decoding a chunk of {table.shards[0].source.label}"
    )
    reader_memory = max(table.least_memory, memory // 3)
    room = 0 if to_disk else min(memory // 2, memory - reader_memory)
    tokens = fingerprint(table) if is_on_disk(table) or isinstance(table, Spool) else None
    content = ContentHash(table)
    columns = {"values": _GrowingArray(table.dtype, (table.width,)), "usable": _GrowingArray(bool)}
    pagers = [_Pager() for _ in range(len(table.id_types) + len(table.category_names))]
    for number, pager in enumerate(pagers):
        columns |= {f"ids-{number}": pager.data, f"pages-{number}": pager.pages}
    expected = (table.known_rows or 0) * (table.width * table.dtype.itemsize + 1)
    blocks = table.blocks(table.block_rows(min(4 * WINDOW, memory // 32)), reader_memory)
    partial, filtered = None, False
    with ExitStack() as cleanup:
        while True:
            size = max(expected, sum(column.file.tell() for column in columns.values()))
            if partial is None and (to_disk or size > room):
                home = Path(folder())
                if tokens and is_intact(home / _name(tokens)):
                    return _from_folder(table, home / _name(tokens), tokens)
                # Any that is here holds other rows, or is damaged.
                for old in home.glob("spool[-.]*"):
                    shutil.rmtree(old) if old.is_dir() else old.unlink()
                (partial := home / "spool.partial").mkdir()
                cleanup.callback(shutil.rmtree, partial, ignore_errors=True)
                for name, column in columns.items():
                    cleanup.callback(lambda one: one.file.close(), column)
                    column.rewrite(partial / name, column.dtype)
            if (block := next(blocks, None)) is None:
                break
            usable = np.ones(len(block.values), bool) if block.usable is None else block.usable
            columns["values"].append(block.values)
            columns["usable"].append(usable)
            for pager, ids in zip(pagers, _id_columns(table, block), strict=True):
                pager.append(ids)
            if tokens is None:
                content.add(block)
            filtered = filtered or block.usable is not None
            del block
        for pager in pagers:
            pager.append(np.empty(0), last=True)
        tokens = tokens or content.tokens()
        if not filtered:
            columns.pop("usable").file.close()
        if partial is None:
            arrays = {name: column.array() for name, column in columns.items()}
            copy = _copy_of(table, dict(arrays), table.origins, tokens)
            copy.resident_bytes = sum(one.array.nbytes for one in arrays.values())
            return copy
        _seal(partial, columns, table.origins.starts)
        finished = partial.rename(partial.with_name(_name(tokens)))
    return _from_folder(table, finished, tokens)


def _id_columns(table: Table, block: Block) -> list[np.ndarray]:
    categories: Any = [] if block.categories is None else block.categories.T
    return [*(getattr(block, side) for side in table.id_types), *categories]


def _name(tokens: list[str]) -> str:
    return f"spool-{VERSION}-{hashlib.sha256(ascii(tokens).encode()).hexdigest()[:24]}"


def _seal(folder: Path, columns: dict[str, _GrowingArray], starts: list[int]) -> None:
    arrays = {name: [[one.rows, *one.tail], one.dtype.str] for name, one in columns.items()}
    (folder / "spool.json").write_text(json.dumps({"starts": starts, "arrays": arrays}))
    for column in columns.values():
        column.file.close()
    seal(folder, {name: column.checksum.hexdigest() for name, column in columns.items()})


def _from_folder(table: Table, folder: Path, tokens: list[str]) -> Table:
    record: dict[str, Any] = json.loads((folder / "spool.json").read_text())
    arrays: dict[str, RowArray] = {
        name: FileArray(Stamp.of(str(folder / name)), 0, tuple(shape), np.dtype(dtype))
        for name, (shape, dtype) in record["arrays"].items()
    }
    origins = Extents(table.origins.paths, np.diff(record["starts"]).tolist())
    return _copy_of(table, arrays, origins, tokens)


def _copy_of(
    table: Table, arrays: dict[str, RowArray], origins: Extents, tokens: list[str]
) -> Table:
    rows, fields = arrays["values"].shape[0], fields_of(arrays["values"], table.feature_names)
    # No column of the user's has a name that starts with NUL.
    sides: dict[str, Any] = {side: f"\0{side}" for side in table.id_types}
    types = [*table.id_types.values(), *[TEXT] * len(table.category_names)]
    for number, name in enumerate([*sides.values(), *table.category_names]):
        ids = _PagedIds(arrays[f"ids-{number}"], arrays[f"pages-{number}"], rows, types[number])
        fields.append(Field([name], 1, ids.dtype, ids, side=True, utc=name[1:] in table.in_utc))
    options = Options(missing=table.options.missing, mixed=table.options.mixed, **sides)
    # What each column is was decided before, and a name must not reopen the question.
    listed = tuple(range(table.width)) if table.feature_names else None
    options = replace(options, columns=listed, categories=tuple(table.category_names))
    if "usable" in arrays:
        fields.append(Field(["\0usable"], 1, np.dtype(bool), arrays["usable"], side=True))
        options = replace(options, where=(("\0usable", (True,)),))
    source = Source("input", fields, rows)
    source.path = origins.paths[0]
    copy = Spool([Shard(source, options)], options)
    copy.origins, copy.tokens = origins, tokens
    for name in _INHERITED:
        setattr(copy, name, getattr(table, name))
    return copy


_INHERITED = ("stamps", "notes", "recipe", "side_names", "column_labels", "declared_categories")
