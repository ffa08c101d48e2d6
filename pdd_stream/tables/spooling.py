"""Reading a table once into a flat copy that is cheap to read again, in memory or on disk."""

import hashlib
import io
import json
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from pdd_stream.runtime.budget import require_memory
from pdd_stream.runtime.files import sync
from pdd_stream.tables.arrays import WINDOW, FileArray, MemoryArray, RowArray
from pdd_stream.tables.options import Options
from pdd_stream.tables.parts import Part
from pdd_stream.tables.positions import Layout
from pdd_stream.tables.sources import Source, fields_of
from pdd_stream.tables.stamps import Stamp
from pdd_stream.tables.table import Table

# Part of a spool's name, so that a spool in another layout is never picked up.
VERSION = 1


class _Column:
    """A growing array, in memory until it is moved to a file."""

    def __init__(self, dtype: np.dtype, tail: tuple[int, ...] = ()) -> None:
        self.dtype, self.tail = dtype, tail
        self.file: IO[bytes] = io.BytesIO()
        self.path: Path | None = None

    def append(self, rows: np.ndarray) -> None:
        wider = np.promote_types(self.dtype, rows.dtype) if self.file.tell() else rows.dtype
        if wider != self.dtype:
            self.rewrite(self.path, wider)
        self.file.write(np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8).data)

    def rewrite(self, path: Path | None, dtype: np.dtype) -> None:
        """Move what is there to `path`, as `dtype`: longer text or a wider type has turned up."""
        fresh = path and path.with_suffix(".new")
        with self.file as old:
            self.file = fresh.open("w+b") if fresh else io.BytesIO()
            old.seek(0)
            count = max(1, WINDOW // max(1, dtype.itemsize))
            while piece := old.read(count * self.dtype.itemsize):
                self.file.write(np.frombuffer(piece, self.dtype).astype(dtype).tobytes())
        if fresh and path:
            self.file.close()
            self.file = fresh.replace(path).open("a+b")
        self.path, self.dtype = path, dtype

    def array(self) -> np.ndarray:
        assert isinstance(self.file, io.BytesIO)
        # Shares the buffer rather than copying it.
        return np.frombuffer(self.file.getvalue(), self.dtype).reshape(-1, *self.tail)


def spool(table: Table, folder: Callable[[], Path], memory: int, to_disk: bool) -> Table:
    """See `Table.spool`."""
    require_memory(memory, table.least_memory, f"decoding a chunk of {table.parts[0].source.label}")
    reader_memory = max(table.least_memory, memory // 3)
    room = 0 if to_disk else min(memory // 2, memory - reader_memory)
    tokens = table.fingerprint() if table.on_disk else table.tokens
    content = table.content_hash()
    columns = {"values": _Column(table.dtype, (table.width,)), "usable": _Column(np.dtype(bool))}
    if table.index_name is not None:
        columns["index"] = _Column(np.dtype(np.int64))
    expected = (table.known_rows or 0) * (table.width * table.dtype.itemsize + 1)
    blocks = table.blocks(table.block_rows(min(4 * WINDOW, memory // 32)), reader_memory)
    partial, rows, filtered = None, 0, False
    with ExitStack() as cleanup:
        while True:
            size = max(expected, sum(column.file.tell() for column in columns.values()))
            if partial is None and (to_disk or size > room):
                home = Path(folder())
                if tokens and (home / _name(tokens)).is_dir():
                    return _from_folder(table, home / _name(tokens), tokens)
                partial = home / "spool.partial"
                _remove_spools(home)  # of other rows; an iterator's is made again in any case
                partial.mkdir()
                cleanup.callback(shutil.rmtree, partial, ignore_errors=True)
                for name, column in columns.items():
                    cleanup.callback(lambda one: one.file.close(), column)
                    column.rewrite(partial / name, column.dtype)
            if (block := next(blocks, None)) is None:
                break
            count = len(block.values)
            columns["values"].append(block.values)
            columns["usable"].append(np.ones(count, bool) if block.usable is None else block.usable)
            if block.index is not None:
                columns["index"].append(block.index)
            if tokens is None:
                content.add(*block)
            rows, filtered = rows + count, filtered or block.usable is not None
            del block
        tokens = tokens or content.tokens()
        if not filtered:
            columns.pop("usable").file.close()
        if partial is None:
            arrays = {name: one.array() for name, one in columns.items() if name != "values"}
            values = columns["values"].array() if rows else np.empty((0, table.width), table.dtype)
            arrays["values"] = values
            kept: dict[str, RowArray] = {name: MemoryArray(one) for name, one in arrays.items()}
            copy = _copy_of(table, kept, table.origins, tokens)
            copy.resident_bytes = sum(one.nbytes for one in arrays.values())
            return copy
        _seal(partial, columns, rows, table.origins.starts)
        finished = partial.rename(partial.with_name(_name(tokens)))
    return _from_folder(table, finished, tokens)


def _remove_spools(home: Path) -> None:
    for old in home.glob("spool[-.]*"):
        shutil.rmtree(old)


def _name(tokens: list[str]) -> str:
    return f"spool-{VERSION}-{hashlib.sha256(repr(tokens).encode()).hexdigest()[:24]}"


def _seal(folder: Path, columns: dict[str, _Column], rows: int, starts: list[int]) -> None:
    record = {
        "starts": starts,
        "arrays": {name: [[rows, *one.tail], one.dtype.str] for name, one in columns.items()},
    }
    (folder / "spool.json").write_text(json.dumps(record))
    for column in columns.values():
        column.file.close()
    for path in folder.iterdir():
        sync(path)


def _from_folder(table: Table, folder: Path, tokens: list[str]) -> Table:
    record: dict[str, Any] = json.loads((folder / "spool.json").read_text())
    arrays: dict[str, RowArray] = {
        name: FileArray(Stamp.of(str(folder / name)), 0, tuple(shape), np.dtype(dtype))
        for name, (shape, dtype) in record["arrays"].items()
    }
    origins = Layout(table.origins.paths, np.diff(record["starts"]).tolist())
    return _copy_of(table, arrays, origins, tokens)


def _copy_of(
    table: Table, arrays: dict[str, RowArray], origins: Layout, tokens: list[str]
) -> Table:
    fields = fields_of(arrays["values"], table.feature_names)
    # No column of the user's has a name that starts with NUL.
    for name in ("usable", "index"):
        if name in arrays:
            (field,) = fields_of(arrays[name], [f"\0{name}"])
            field.side, field.decode = True, None
            fields.append(field)
    options = Options(
        index="\0index" if "index" in arrays else None,
        where=(("\0usable", (True,)),) if "usable" in arrays else (),
    )
    source = Source("input", fields, arrays["values"].shape[0])
    source.path = origins.paths[0]
    copy = Table([Part(source, options)], options)
    copy.origins, copy.tokens, copy.stamps = origins, tokens, table.stamps
    copy.index_name, copy.notes = table.index_name, table.notes
    return copy
