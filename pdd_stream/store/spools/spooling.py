"""Reading a table once into a flat copy that is cheap to read again, in memory or on disk."""

import hashlib
import json
import secrets
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from pdd_stream.runtime.budget import require_memory
from pdd_stream.runtime.disk.checksums import is_intact, seal
from pdd_stream.runtime.disk.stamps import Stamp
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.threads import Threads
from pdd_stream.store.fingerprints import ContentHash, fingerprint, is_on_disk
from pdd_stream.store.spools.decoding import scan_stretches
from pdd_stream.store.spools.spool_columns import GrowingArray, PagedIds, Pager
from pdd_stream.tables.arrays.rows import WINDOW, FileArray, RowArray
from pdd_stream.tables.blocks import Block
from pdd_stream.tables.columns.fields import TEXT, Field, Source, fields_of
from pdd_stream.tables.options import Options
from pdd_stream.tables.positions import Extents
from pdd_stream.tables.shards import Shard
from pdd_stream.tables.stretches import Stretch
from pdd_stream.tables.table import Table

# Part of a spool's name, so that a spool in another layout is never picked up.
VERSION = 3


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


def spool(table: Table, folder: Callable[[], Path], memory: int, to_disk: bool = False) -> Table:
    """Read a table once into a seekable copy, kept in memory while it fits `memory // 2`."""
    require_memory(
        memory, table.least_memory, f"decoding a chunk of {table.shards[0].source.label}"
    )
    reader_memory = max(table.least_memory, memory // 3)
    room = 0 if to_disk else min(memory // 2, memory - reader_memory)
    tokens = fingerprint(table) if is_on_disk(table) or isinstance(table, Spool) else None
    content = ContentHash(table)
    columns = {"values": GrowingArray(table.dtype, (table.width,)), "usable": GrowingArray(bool)}
    pagers = [Pager() for _ in range(len(table.id_types) + len(table.category_names))]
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
                    return _from_folders(table, [home / _name(tokens)], tokens)
                _clear(home)
                # A worker may still be writing the one of a run that was stopped.
                (partial := home / f"spool.{secrets.token_hex(4)}.partial").mkdir()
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
        if partial is None:
            arrays = {name: column.array() for name, column in columns.items()}
            if not filtered:
                del arrays["usable"]
            copy = _copy_of(table, [arrays], filtered, table.origins, tokens)
            copy.resident_bytes = sum(one.array.nbytes for one in arrays.values())
            return copy
        _seal(partial, columns, filtered, table.origins.starts)
        finished = partial.rename(partial.with_name(_name(tokens)))
    return _from_folders(table, [finished], tokens)


def spool_on_workers(table: Table, home: Path, memory: int, phase: str, run: Run) -> Table:
    """Have each stretch of a table spooled by a worker, or found again, and join the copies."""
    tokens = fingerprint(table)
    _clear(home, but=(shared := home / f"{_name(tokens)}.stretches"))
    folders = scan_stretches(phase, _spool_stretch, table, run, repeat((shared, memory)))
    return _from_folders(table, list(folders), tokens)


def _spool_stretch(threads: Threads, stretch: Stretch, shared: Path, memory: int) -> Path:
    shared.mkdir(exist_ok=True)
    (home := shared / f"{stretch.span.start}-{stretch.span.stop}").mkdir(exist_ok=True)
    spool(stretch, lambda: home, memory, to_disk=True)
    return home / _name(fingerprint(stretch))


def _clear(home: Path, but: Path | None = None) -> None:
    """Remove spools that hold other rows, or are damaged."""
    for old in set(home.glob("spool[-.]*")) - {but}:
        shutil.rmtree(old) if old.is_dir() else old.unlink()


def _id_columns(table: Table, block: Block) -> list[np.ndarray]:
    categories: Any = [] if block.categories is None else block.categories.T
    return [*(getattr(block, side) for side in table.id_types), *categories]


def _name(tokens: list[str]) -> str:
    return f"spool-{VERSION}-{hashlib.sha256(ascii(tokens).encode()).hexdigest()[:24]}"


def _seal(
    folder: Path, columns: dict[str, GrowingArray], filtered: bool, starts: list[int]
) -> None:
    arrays = {name: [[one.rows, *one.tail], one.dtype.str] for name, one in columns.items()}
    record = {"starts": starts, "filtered": filtered, "arrays": arrays}
    (folder / "spool.json").write_text(json.dumps(record))
    for column in columns.values():
        column.file.close()
    seal(folder, {name: column.checksum.hexdigest() for name, column in columns.items()})


def _from_folders(table: Table, folders: list[Path], tokens: list[str]) -> Table:
    records = [json.loads((folder / "spool.json").read_text()) for folder in folders]
    pieces = [
        {
            name: FileArray(Stamp.of(str(folder / name)), 0, tuple(shape), np.dtype(dtype))
            for name, (shape, dtype) in record["arrays"].items()
        }
        for folder, record in zip(folders, records, strict=True)
    ]
    origins = Extents(table.origins.paths, np.diff(records[0]["starts"]).tolist())
    return _copy_of(table, pieces, any(record["filtered"] for record in records), origins, tokens)


def _copy_of(
    table: Table,
    pieces: Sequence[Mapping[str, RowArray]],
    filtered: bool,
    origins: Extents,
    tokens: list[str],
) -> Table:
    # No column of the user's has a name that starts with NUL.
    sides: dict[str, Any] = {side: f"\0{side}" for side in table.id_types}
    types = [*table.id_types.values(), *[TEXT] * len(table.category_names)]
    options = Options(missing=table.options.missing, mixed=table.options.mixed, **sides)
    # What each column is was decided before, and a name must not reopen the question.
    listed = tuple(range(table.width)) if table.feature_names else None
    options = replace(options, columns=listed, categories=tuple(table.category_names))
    if filtered:
        options = replace(options, where=(("\0usable", (True,)),))

    def shard_of(arrays: Mapping[str, RowArray]) -> Shard:
        rows, fields = arrays["values"].shape[0], fields_of(arrays["values"], table.feature_names)
        for number, name in enumerate([*sides.values(), *table.category_names]):
            ids = PagedIds(arrays[f"ids-{number}"], arrays[f"pages-{number}"], rows, types[number])
            fields.append(Field([name], 1, ids.dtype, ids, side=True, utc=name[1:] in table.in_utc))
        if filtered:
            fields.append(Field(["\0usable"], 1, np.dtype(bool), arrays["usable"], side=True))
        source = Source("input", fields, rows)
        source.path = origins.paths[0]
        return Shard(source, options)

    copy = Spool(list(map(shard_of, pieces)), options)
    copy.origins, copy.tokens = origins, tokens
    for name in _INHERITED:
        setattr(copy, name, getattr(table, name))
    return copy


_INHERITED = ("stamps", "notes", "recipe", "side_names", "column_labels", "declared_categories")
