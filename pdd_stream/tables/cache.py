"""Making a table cheap to read many times, and recognising it again in a later run.

Compressed files, CSV, Parquet and iterators cannot be read quickly at any row. `materialize` reads
such a table once into a flat copy, in memory or in the workdir. `fingerprint` names a table's rows,
so that a copy, an index or a checkpoint is used again only for the very same rows.
"""

import hashlib
import io
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, Self

import numpy as np
from xxhash import xxh3_128

from pdd_stream.runtime.cache import ArrayCache, ArrayFile, ArrayWriter, Committed, digest
from pdd_stream.runtime.files import FileStat
from pdd_stream.runtime.memory import Budget, require_memory
from pdd_stream.runtime.parallel import Task, Threads, slices
from pdd_stream.runtime.plan import READER_PARTS, Plan
from pdd_stream.runtime.run import MAX_STRIPES, Run
from pdd_stream.tables.arrays import WINDOW, FileArray, MemoryArray, RowArray
from pdd_stream.tables.blocks import Block, Extents
from pdd_stream.tables.ids import ids_of, joined_ids, pack_ids, spelling, unpack_ids
from pdd_stream.tables.shard import Shard
from pdd_stream.tables.source import TEXT, Field, Source, fields_of
from pdd_stream.tables.spec import Condition, ReadSpec
from pdd_stream.tables.table import TableReader

# Less than this is decoded in the time that it takes to send a task to a worker.
MIN_TASK_BYTES = 2**22
# Ids are kept in pages of this many rows, each in its own type, so a long id widens no others.
PAGE_ROWS = 2048
MAX_PENDING_BLOCKS = 64
COPY_PREFIX = "copy-"
# What a copy takes over from its original, since it cannot be told from the rows.
_INHERITED = ("file_stats", "notes", "spec", "id_names", "column_labels", "declared_categories")


class CachedTable(TableReader):
    """The flat copy of a table. Its fingerprint is that of the original."""

    tokens: list[str]

    def reopened(self, options: ReadSpec) -> Self:
        table = super().reopened(options)
        table.tokens = [*self.tokens, ascii(table.spec)]
        table.resident_bytes = self.resident_bytes
        table.id_names |= self.id_names
        return table


def materialize(table: TableReader, run: Run, role: str = "input") -> TableReader:
    """Return the table itself if the run can read it at any row, and otherwise a flat copy.

    This also refuses a budget that is too small for the table, and makes the run notice if the
    table's files change. `role` names the table in progress reports and in the workdir.
    """
    for_rows = Plan.min_index_memory(table.width, table.known_rows or 0)
    for_reader = Budget(run.memory).min_memory(table.min_memory, READER_PARTS)
    require_memory(run.memory, max(for_rows, for_reader), "this table", table.width_advice)
    run.guards.append(table.check_unchanged)
    if run.cluster:
        run.cluster.check_visible([run.workdir.root, *(table.paths if table.portable else [])])
    if table.seekable and (table.portable or not run.cluster):
        return table

    phase, memory = f"reading the {role}", Plan(run.memory, table.width).reader_bytes
    folder = partial(run.workdir.folder, f"table-{role.replace(' ', '-')}")
    if workers_can_decode(table, run):
        return _copy_on_workers(table, folder(), memory, phase, run)
    with run.progress.phase(phase):
        copy = copy_table(table, folder, memory, to_disk=run.cluster is not None)
    rows = copy.known_rows or 0
    require_memory(run.memory, Plan.min_index_memory(table.width, rows), "this table")
    run.bytes_read += rows * copy.width * copy.dtype.itemsize
    return copy


def fingerprint(table: TableReader) -> list[str]:
    """Return tokens that change whenever the table's rows could.

    Files are recognised by what the file system says of them, and rows in memory by their content.
    """
    if isinstance(table, CachedTable):
        return table.tokens + ["no zeros"] * table.options.skips_zeros
    if table.one_shot:
        return [f"unread iterator {secrets.token_hex(16)}"]
    if _is_on_disk(table):
        return _fingerprint_files(table)
    content = _ContentHash(table)
    for block in table.blocks(table.block_rows(), max(table.min_memory, 4 * WINDOW)):
        content.add(block)
    return content.tokens()


def _is_on_disk(table: TableReader) -> bool:
    return not table.one_shot and all(shard.file_stats for shard in table.shards)


def _fingerprint_files(table: TableReader) -> list[str]:
    """Return a token for each file, independent of the others, so that an index can grow by files.

    A token holds what is read, and not how that was asked for, which differs once a model asks.
    """
    tokens, options = [], table.options
    for shard, mask in zip(table.shards, table.shard_masks(), strict=True):
        spec = shard.spec
        columns = (list(shard.labels), spec.categories, shard.id_names, options.channel_axis)
        cells = (spec.na_values, spec.text_options, shard.source.guesses(), dict(spec.guesses))
        rows = (options.where, options.missing == "skip", options.bad_rows, options.skips_zeros)
        how = (columns, cells, rows, spec.with_categories, options.takes_gaps, bool(shard.absent))
        files = [file.identity() for file in shard.file_stats]
        arrays = [array.identity() for array in shard.arrays]
        reading = hashlib.sha256(ascii((how, shard.source.dataset, files, arrays)).encode())
        reading.update(b"" if mask is None or mask.all() else np.packbits(mask).data)
        tokens.append(f"{shard.file_stats[0].path}:{reading.hexdigest()[:32]}")
    return tokens


class _ContentHash:
    """A fingerprint of rows that does not depend on how they were cut into blocks."""

    def __init__(self, table: TableReader) -> None:
        names = (table.feature_names, table.category_names, table.id_names)
        columns = (table.width, table.dtype.str, names)
        self._hashes = [xxh3_128(ascii(columns).encode()) for _ in Block._fields[1:]]

    def add(self, block: Block) -> None:
        values, skipped, *others = self._hashes
        values.update(block.values.reshape(-1).data)
        if block.usable is not None:
            skipped.update((np.flatnonzero(~block.usable) + block.start).data)
        for checksum, ids in zip(others, block[3:], strict=True):
            if ids is not None and ids.dtype.kind in "UTO":
                cells = ids.ravel().tolist()
                cells = list(map(spelling, cells)) if ids.dtype.kind == "O" else cells
                checksum.update("\0".join([*cells, ""]).encode(errors="replace"))
            elif ids is not None:
                checksum.update(ids.tobytes())

    def tokens(self) -> list[str]:
        digests = b"".join(checksum.digest() for checksum in self._hashes)
        return [f"content:{hashlib.sha256(digests).hexdigest()}"]


def copy_table(
    table: TableReader, folder: Callable[[], Path], memory: int, to_disk: bool = False
) -> TableReader:
    """Read a table once into a flat copy, which stays in memory while it fits in half of `memory`.

    Beyond that, or with `to_disk`, it goes into `folder()`, where a copy of the same files from an
    earlier run is used instead if it is intact.
    """
    label = table.shards[0].source.label
    require_memory(memory, table.min_memory, f"decoding a chunk of {label}")
    reader_memory = max(table.min_memory, memory // 3)
    max_bytes = min(memory // 2, memory - reader_memory)
    expected_bytes = (table.known_rows or 0) * (table.width * table.dtype.itemsize + 1)
    # Rows that are in no file are hashed as they pass, so as not to read them twice.
    tokens = fingerprint(table) if _is_on_disk(table) or isinstance(table, CachedTable) else None
    content = _ContentHash(table)
    blocks = table.blocks(table.block_rows(min(4 * WINDOW, memory // 32)), reader_memory)

    with ExitStack() as cleanup, ExitStack() as open_files:
        writer, cache = _TableWriter(table, open_files), None
        while True:
            if cache is None and (to_disk or max(expected_bytes, writer.nbytes) > max_bytes):
                cache = ArrayCache(_name_copy(folder(), tokens))
                if tokens and (kept := cache.reopen()):
                    return _open_copy(table, [kept], tokens)
                _remove_other_copies(cache.folder)
                cache.clear()
                cleanup.callback(_remove_if_empty, cache.folder)
                writer.move_to(cache)
            block = next(blocks, None)
            if block is None:
                break
            writer.append(block)
            if tokens is None:
                content.add(block)
            del block  # before the next is read
        arrays = writer.finish()

    tokens = tokens or content.tokens()
    if cache is not None:
        metadata = {"starts": table.origins.starts, "filtered": writer.filtered}
        cache.commit(writer.files, metadata)
        return _open_copy(table, [(writer.files, metadata)], tokens)
    if not writer.filtered:
        del arrays["usable"]
    copy = _assemble(table, [arrays], writer.filtered, table.origins, tokens)
    copy.resident_bytes = sum(array.shape[0] * array.row_bytes for array in arrays.values())
    return copy


def _name_copy(parent: Path, tokens: list[str] | None) -> Path:
    return Path(parent) / (COPY_PREFIX + (digest(tokens) if tokens else secrets.token_hex(10)))


def _remove_other_copies(copy: Path) -> None:
    for other in set(copy.parent.glob(f"{COPY_PREFIX}*")) - {copy}:
        shutil.rmtree(other)


def _remove_if_empty(folder: Path) -> None:
    """A copy that failed has removed its unfinished files, and left only their folder."""
    with suppress(OSError):
        folder.rmdir()


def workers_can_decode(table: TableReader, run: Run) -> bool:
    """Whether the table is in files that a cluster's workers can read, though not at any row."""
    return bool(run.cluster and table.portable and not table.seekable and table.known_rows)


def scan_on_workers(
    phase: str, task: Task, table: TableReader, run: Run, each: Iterable[tuple[Any, ...]]
) -> Iterator[Any]:
    """Make one pass in which each task decodes a part of the table, given as a table of its own.

    Yield `task(threads, part, *arguments)` in order, taking each part's arguments from `each`.
    """
    assert table.known_rows
    row_bytes = max(table.width, 1) * table.dtype.itemsize
    rows = max(table.known_rows // MAX_STRIPES, MIN_TASK_BYTES // row_bytes) + 1
    parts = list(table.split(rows))
    calls = (
        (len(part.span) * row_bytes, (part, *arguments))
        for part, arguments in zip(parts, each, strict=False)
    )
    with run.progress.phase(phase, table.known_rows) as reach:
        for part, result in zip(parts, run.map(task, calls), strict=True):
            reach(part.span.stop)
            yield result


def _copy_on_workers(
    table: TableReader, folder: Path, memory: int, phase: str, run: Run
) -> TableReader:
    """Have workers copy the parts of a table, or find them again, and join those copies."""
    tokens = fingerprint(table)
    shared = _name_copy(folder, [*tokens, "in parts"])
    _remove_other_copies(shared)
    parts = list(scan_on_workers(phase, _copy_part, table, run, repeat((shared, memory))))
    return _open_copy(table, parts, tokens)


def _copy_part(threads: Threads, part: TableReader, shared: Path, memory: int) -> Committed:
    folder = shared / f"{part.span.start}-{part.span.stop}"
    copy_table(part, lambda: folder, memory, to_disk=True)
    committed = ArrayCache(_name_copy(folder, fingerprint(part))).reopen(verify=False)
    assert committed is not None
    return committed


def _open_copy(table: TableReader, parts: list[Committed], tokens: list[str]) -> TableReader:
    """Return the table whose consecutive parts are in these files of the cache."""
    arrays = [{Path(file.path).name: _open_array(file) for file in files} for files, _ in parts]
    metadata = [part_metadata for _, part_metadata in parts]
    origins = Extents(table.origins.paths, np.diff(metadata[0]["starts"]).tolist())
    return _assemble(table, arrays, any(part["filtered"] for part in metadata), origins, tokens)


def _open_array(file: ArrayFile) -> FileArray:
    dtype, shape, offset = file.layout()
    return FileArray(FileStat.of(file.path), offset, shape, dtype)


def _assemble(
    table: TableReader,
    parts: Sequence[Mapping[str, RowArray]],
    filtered: bool,
    origins: Extents,
    tokens: list[str],
) -> CachedTable:
    """Return a table that reads like `table`, from the arrays that `_TableWriter` made of it."""
    # No column of the user's has a name that starts with NUL.
    id_columns: dict[str, Any] = {role: f"\0{role}" for role in table.id_types}
    types = [*table.id_types.values(), *[TEXT] * len(table.category_names)]
    options = ReadSpec(
        # What each column is was decided before, and a name must not reopen the question.
        columns=tuple(range(table.width)) if table.feature_names else None,
        categories=tuple(table.category_names),
        where=(Condition("\0usable", (True,)),) if filtered else (),
        missing=table.options.missing,
        bad_rows=table.options.bad_rows,
        with_categories=table.options.with_categories,
        **id_columns,
    )

    shards = []
    for arrays in parts:
        rows, fields = arrays["values"].shape[0], fields_of(arrays["values"], table.feature_names)
        for number, name in enumerate([*id_columns.values(), *table.category_names]):
            ids = _PagedIds(arrays[f"ids-{number}"], arrays[f"pages-{number}"], rows, types[number])
            fields.append(Field([name], 1, ids.dtype, ids, side=True, utc=name[1:] in table.in_utc))
        if filtered:
            fields.append(Field(["\0usable"], 1, np.dtype(bool), arrays["usable"], side=True))
        source = Source("input", fields, rows)
        source.path = origins.paths[0]
        shards.append(Shard(source, options))

    copy = CachedTable(shards, options)
    copy.origins, copy.tokens = origins, tokens
    for name in _INHERITED:
        setattr(copy, name, getattr(table, name))
    return copy


class _TableWriter:
    """Collects a table's blocks as flat arrays: the values, which rows are usable, and the ids."""

    def __init__(self, table: TableReader, open_files: ExitStack) -> None:
        self._id_roles = list(table.id_types)
        self._pagers = [_IdPager() for _ in [*table.id_types, *table.category_names]]
        self._arrays = {
            "values": _GrowingArray(table.dtype, (table.width,)),
            "usable": _GrowingArray(bool),
        }
        for number, pager in enumerate(self._pagers):
            self._arrays |= {f"ids-{number}": pager.data, f"pages-{number}": pager.pages}
        for array in self._arrays.values():
            open_files.push(array.open_file)
        self.filtered = False  # whether any row was not usable

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    @property
    def files(self) -> list[ArrayFile]:
        return [array.file for array in self._arrays.values() if array.file is not None]

    def move_to(self, cache: ArrayCache) -> None:
        for name, array in self._arrays.items():
            array.move_to(cache, name)

    def append(self, block: Block) -> None:
        self.filtered |= block.usable is not None
        usable = np.ones(len(block.values), bool) if block.usable is None else block.usable
        self._arrays["values"].append(block.values)
        self._arrays["usable"].append(usable)
        categories: Any = [] if block.categories is None else block.categories.T
        columns = [*(getattr(block, role) for role in self._id_roles), *categories]
        for pager, ids in zip(self._pagers, columns, strict=True):
            pager.append(ids)

    def finish(self) -> dict[str, RowArray]:
        for pager in self._pagers:
            pager.append(np.empty(0), last=True)
        return {name: array.finish() for name, array in self._arrays.items()}


class _GrowingArray:
    """An array that rows are appended to. It is in memory until it is moved to a cache."""

    def __init__(self, dtype: Any, row_shape: tuple[int, ...] = ()) -> None:
        self.dtype, self.row_shape = np.dtype(dtype), row_shape
        self.rows = self.nbytes = 0
        self.open_file = ExitStack()
        self.file: ArrayFile | None = None  # once it is finished on disk
        self._buffer = io.BytesIO()
        self._place: tuple[ArrayCache, str] | None = None
        self._writer: ArrayWriter | None = None

    def append(self, rows: np.ndarray) -> None:
        # An iterator may give float32 at first, and float64 later.
        wider = np.promote_types(self.dtype, rows.dtype)
        if wider != self.dtype:
            self._rewrite(wider)
        rows = np.ascontiguousarray(rows, self.dtype)
        if self._writer is None:
            self._buffer.write(rows.reshape(-1).view(np.uint8).data)
        else:
            self._writer.append(rows)
        self.rows += len(rows)
        self.nbytes += rows.nbytes

    def move_to(self, cache: ArrayCache, name: str) -> None:
        self._place = cache, name
        self._rewrite(self.dtype)

    def finish(self) -> RowArray:
        if self._writer is None:
            values = np.frombuffer(self._buffer.getvalue(), self.dtype)  # shared, not copied
            return MemoryArray(values.reshape(self.rows, *self.row_shape))
        with self.open_file:
            self.file = self._writer.finish()
        return _open_array(self.file)

    def _rewrite(self, dtype: np.dtype) -> None:
        """Start again in the present place, with the rows so far as `dtype`."""
        old = self.finish()
        self.dtype, self.rows, self.nbytes, self._buffer = dtype, 0, 0, io.BytesIO()
        if self._place is not None:
            cache, name = self._place
            self._writer = self.open_file.enter_context(cache.writer(name))
            self._writer.add("rows", np.empty((0, *self.row_shape), dtype))
        for part in slices(old.shape[0], WINDOW // (2 * old.row_bytes)):
            self.append(old.read(part.start, part.stop))


class _IdPager:
    """Packs a column of ids into pages of bytes.

    Each row of `pages` holds a page's start in `data`, the length of its type's name, and its end.
    """

    def __init__(self) -> None:
        self.data, self.pages = _GrowingArray(np.uint8), _GrowingArray(np.int64, (3,))
        self._pending: list[np.ndarray] = []

    def append(self, ids: np.ndarray, last: bool = False) -> None:
        self._pending.append(ids)
        is_full = sum(map(len, self._pending)) >= PAGE_ROWS
        if last or is_full or len(self._pending) > MAX_PENDING_BLOCKS:
            ids = joined_ids(self._pending)
            end = len(ids) if last else len(ids) // PAGE_ROWS * PAGE_ROWS
            for start in range(0, end, PAGE_ROWS):
                packed, first = pack_ids(ids_of(ids[start : start + PAGE_ROWS])), self.data.rows
                self.data.append(np.concatenate([packed["type"], packed["data"]]))
                self.pages.append(np.array([[first, len(packed["type"]), self.data.rows]]))
            self._pending = [ids[end:].copy()]


class _PagedIds(RowArray):
    """Reads the ids that an `_IdPager` packed."""

    seekable = True

    def __init__(self, data: RowArray, pages: RowArray, rows: int, dtype: np.dtype) -> None:
        self.data, self.pages, self.shape, self.dtype = data, pages, (rows,), dtype
        self.portable, self.file_stats = data.portable, data.file_stats

    def read(self, start: int, stop: int) -> np.ndarray:
        if start == stop:
            return np.empty(0, self.dtype)
        pages = self.pages.read(start // PAGE_ROWS, -(-stop // PAGE_ROWS)).tolist()
        offset = pages[0][0]
        data, pieces = self.data.read(offset, pages[-1][2]), []
        for first, type_length, end in pages:
            page = data[first - offset : end - offset]
            pieces.append(unpack_ids({"type": page[:type_length], "data": page[type_length:]}))
        skipped = start % PAGE_ROWS
        return joined_ids(pieces)[skipped : skipped + stop - start]

    def gather(self, rows: np.ndarray) -> np.ndarray:
        by_page = np.split(rows, np.flatnonzero(np.diff(rows // PAGE_ROWS)) + 1)
        return joined_ids(
            [self.read(int(some[0]), int(some[-1]) + 1)[some - some[0]] for some in by_page]
        )
