"""Making a table cheap to read many times, and recognising it again in a later run.

Compressed files, CSV, Parquet and iterators cannot be read quickly at any row. `materialize` reads
such a table once into a flat copy, in memory or in the workdir's `ArrayCache`. `fingerprint` names
a table's rows, so that a copy, an index or a checkpoint is used again only for the very same rows.
"""

import io
import secrets
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, repeat
from pathlib import Path
from typing import Any, Self

import numpy as np
from xxhash import xxh3_128

from pdd_stream.runtime.cache import ArrayCache, ArrayFile, digest
from pdd_stream.runtime.files import FileStat
from pdd_stream.runtime.memory import Budget, require_memory
from pdd_stream.runtime.parallel import Task, Threads
from pdd_stream.runtime.plan import READER_PARTS, Plan
from pdd_stream.runtime.run import MAX_STRIPES, Run
from pdd_stream.tables.arrays import WINDOW, FileArray, MemoryArray, RowArray
from pdd_stream.tables.blocks import Block, Extents, usable_mask
from pdd_stream.tables.ids import join_ids, pack_ids, spell_id, to_ids, unpack_ids
from pdd_stream.tables.shard import Shard
from pdd_stream.tables.source import TEXT, Field, Source, make_fields
from pdd_stream.tables.spec import INHERITED_OPTIONS, Column, Condition, ReadSpec
from pdd_stream.tables.table import TableReader

# Less than this is decoded in the time that it takes to send a task to a worker.
MIN_TASK_BYTES = 2**22
# Ids are kept in pages, each in its own type, so a long id widens no others. A page is packed and
# unpacked whole, so long ids get fewer rows.
MAX_PAGE_ROWS, PAGE_BYTES = 2048, 2**21
MAX_PENDING_BLOCKS = 64
COPY_PREFIX = "copy-"
# What a copy takes over from its original, since it cannot be told from the rows.
_INHERITED = ("file_stats", "notes", "spec", "id_names", "column_labels", "declared_categories")

# The name of an array of a copy, and rows to append to it.
Piece = tuple[str, np.ndarray]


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
        tokens = _fingerprint_files(table)
        shared = _choose_folder(folder(), [*tokens, "in parts"])
        copies = scan_on_workers(phase, _copy_on_worker, table, run, repeat((shared, memory)))
        return _open_copy(table, list(copies), tokens)
    with run.progress.phase(phase):
        copy = copy_table(table, folder, memory, to_disk=run.cluster is not None)
    rows = copy.known_rows or 0
    require_memory(run.memory, Plan.min_index_memory(table.width, rows), "this table")
    run.bytes_read += rows * copy.width * copy.dtype.itemsize
    return copy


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


# Fingerprints


def fingerprint(table: TableReader) -> list[str]:
    """Return tokens that change whenever the table's rows could.

    Files are recognised by what the file system says of them, and other rows by their content.
    """
    if table.one_shot:
        return [f"unread iterator {secrets.token_hex(16)}"]
    return _fingerprint_files(table) or [f"content:{_hash_rows(table)}"]


def _fingerprint_files(table: TableReader) -> list[str]:
    """Return a token for each file, or none if some rows are in no file.

    Each is independent of the others, so that an index can grow by files. It holds what is read,
    and not how that was asked for, which differs once a model asks.
    """
    options, tokens = table.options, []
    if isinstance(table, CachedTable):
        return table.tokens and table.tokens + ["no zeros"] * options.skips_zeros
    if table.one_shot or not all(shard.file_stats for shard in table.shards):
        return []
    masks = [np.ones(0, bool)] * len(table.shards)
    if options.mask is not None and table.shape[0]:
        masks = np.split(options.mask, table.origins.starts[1:-1])
    is_skipping = options.missing == "skip"
    rows = (options.where, is_skipping, options.takes_gaps, options.bad_rows, options.skips_zeros)
    for shard, mask in zip(table.shards, masks, strict=True):
        spec, source = shard.spec, shard.source
        ids = {role: column.name for role, column in shard.ids.items()}
        columns = ([*shard.labels], spec.categories, spec.with_categories, ids, len(shard.absent))
        cells = (spec.na_values, options.given(INHERITED_OPTIONS), source.guesses(), spec.guesses)
        files = [file.identity() for file in shard.file_stats]
        arrays = [array.identity() for array in shard.arrays]
        kept = None if mask.all() else np.packbits(mask)
        reading = digest(ascii((columns, cells, rows, source.dataset, files, arrays)), kept)
        tokens.append(f"{shard.file_stats[0].path}:{reading}")
    return tokens


def _hash_rows(table: TableReader) -> str:
    """Hash each member of the blocks apart, so that it does not matter where they are cut."""
    values, skipped, *others = hashes = [xxh3_128() for _ in Block._fields[1:]]
    for block in table.blocks(table.block_rows(), max(table.min_memory, 4 * WINDOW)):
        values.update(block.values.reshape(-1).data)
        if block.usable is not None:
            skipped.update((np.flatnonzero(~block.usable) + block.start).data)
        for checksum, ids in zip(others, block[3:], strict=True):
            if ids is not None and ids.dtype.kind in "UTO":
                cells = ids.ravel().tolist()
                cells = list(map(spell_id, cells)) if ids.dtype.kind == "O" else cells
                checksum.update("\0".join([*cells, ""]).encode(errors="replace"))
            elif ids is not None:
                checksum.update(ids.tobytes())
    names = ascii((table.feature_names, table.category_names, table.id_names))
    return digest(table.width, table.dtype.str, names, [part.digest() for part in hashes])


# Writing a copy


def copy_table(
    table: TableReader, folder: Callable[[], Path], memory: int, to_disk: bool = False
) -> TableReader:
    """Read a table once into a flat copy, which stays in memory while it fits in half of `memory`.

    Beyond that, or with `to_disk`, it goes into `folder()`, where a copy of the same files from an
    earlier run is used instead if it is intact.
    """
    tokens = _fingerprint_files(table)
    return _open_copy(table, [_copy_arrays(table, tokens, folder, memory, to_disk)], tokens)


def _copy_on_worker(
    threads: Threads, part: TableReader, shared: Path, memory: int
) -> dict[str, RowArray]:
    folder = shared / f"{part.span.start}-{part.span.stop}"
    return _copy_arrays(part, _fingerprint_files(part), lambda: folder, memory, to_disk=True)


def _copy_arrays(
    table: TableReader, tokens: list[str], folder: Callable[[], Path], memory: int, to_disk: bool
) -> dict[str, RowArray]:
    table.check_memory(memory)
    reader_memory = max(table.min_memory, memory // 3)
    max_bytes = min(memory // 2, memory - reader_memory)
    expected_bytes = (table.known_rows or 0) * (table.width * table.dtype.itemsize + 1)
    blocks = table.blocks(table.block_rows(min(4 * WINDOW, memory // 32)), reader_memory)
    pieces, held = _flatten(table, blocks), {}
    if not to_disk and expected_bytes <= max_bytes:
        held = _collect(pieces, max_bytes)
        if sum(array.nbytes for array in held.values()) <= max_bytes:
            return {name: MemoryArray(array) for name, array in held.items()}

    cache = ArrayCache(_choose_folder(folder(), tokens))
    kept = cache.reopen()
    released = ((name, held.pop(name)) for name in list(held))
    files = kept[0] if kept else _write(chain(released, pieces), cache)
    return {Path(file.path).name: _open_array(file) for file in files}


def _choose_folder(parent: Path, tokens: list[str]) -> Path:
    """Return the folder for a copy, and remove those of other copies."""
    folder = parent / (COPY_PREFIX + digest(tokens or secrets.token_hex()))
    for other in set(parent.glob(f"{COPY_PREFIX}*")) - {folder}:
        shutil.rmtree(other)
    return folder


def _flatten(table: TableReader, blocks: Iterator[Block]) -> Iterator[Piece]:
    """Turn blocks into pieces of flat arrays. The name of each ends in the number of its segment.

    A new segment begins where the values change their type, as those of an iterator may.
    """
    page_rows = min(PAGE_BYTES // (table.id_bytes + 1) + 1, MAX_PAGE_ROWS)
    blocks = chain([table.gather([])], blocks)  # even a table without rows has its arrays
    for segment, (_, alike) in enumerate(groupby(blocks, lambda block: block.values.dtype)):
        n_columns = len(table.id_types) + len(table.category_names)
        pagers = [_IdPager(f"{number}-{segment}", page_rows) for number in range(n_columns)]
        for block in alike:
            yield f"values-{segment}", block.values
            yield f"usable-{segment}", usable_mask(block)
            if block.usable is not None:
                yield "filtered", np.empty(0)  # only its presence matters
            categories: Any = [] if block.categories is None else block.categories.T
            columns = [*(getattr(block, role) for role in table.id_types), *categories]
            for pager, ids in zip(pagers, columns, strict=True):
                yield from pager.add(ids)
        for pager in pagers:
            yield from pager.finish()
    yield "starts", np.array(table.origins.starts)


def _collect(pieces: Iterator[Piece], max_bytes: int) -> dict[str, np.ndarray]:
    """Join pieces in memory, until there are no more or they exceed `max_bytes`."""
    buffers, lengths = defaultdict[str, io.BytesIO](io.BytesIO), defaultdict[str, int](int)
    layouts, size = {}, 0
    for name, rows in pieces:
        size += buffers[name].write(rows.ravel().view(np.uint8).data)
        lengths[name] += len(rows)
        layouts[name] = (lengths[name], *rows.shape[1:]), rows.dtype
        if size > max_bytes:
            break
    # `getvalue` shares the bytes, and does not copy them.
    return {name: np.ndarray(*layouts[name], buffers[name].getvalue()) for name in buffers}


def _write(pieces: Iterable[Piece], cache: ArrayCache) -> list[ArrayFile]:
    """Write each array as a file, and commit them all. A failure leaves nothing behind."""
    cache.clear()
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, cache.folder)
        writers = {}
        for name, rows in pieces:
            if name not in writers:
                writers[name] = stack.enter_context(cache.writer(name))
                writers[name].add("rows", rows[:0])
            writers[name].append(rows)
        files = [writer.finish() for writer in writers.values()]
    cache.commit(files)
    return files


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


class _IdPager:
    """Packs a column of ids into pages of bytes, which make the array "ids".

    A row of "pages" holds a page's start in "ids", the length of its type's name, its end, and
    its number of rows. Only the last page may have fewer than `page_rows`.
    """

    def __init__(self, suffix: str, page_rows: int) -> None:
        self._suffix, self._page_rows, self._n_bytes = suffix, page_rows, 0
        self._pending: list[np.ndarray] = []

    def add(self, ids: np.ndarray) -> Iterator[Piece]:
        self._pending.append(ids)
        size = self._page_rows
        if sum(map(len, self._pending)) >= size or len(self._pending) > MAX_PENDING_BLOCKS:
            ids = join_ids(self._pending)
            *pages, rest = np.split(ids, range(size, len(ids) + 1, size))
            self._pending = [rest.copy()]
            for page in pages:
                yield from self._pack(page)

    def finish(self) -> Iterator[Piece]:
        return self._pack(join_ids(self._pending))

    def _pack(self, ids: np.ndarray) -> Iterator[Piece]:
        packed, start = pack_ids(to_ids(ids)), self._n_bytes
        self._n_bytes += len(packed["type"]) + len(packed["data"])
        yield f"ids-{self._suffix}", np.concatenate([packed["type"], packed["data"]])
        page = [start, len(packed["type"]), self._n_bytes, len(ids)]
        yield f"pages-{self._suffix}", np.array([page])


# Reading a copy


class CachedTable(TableReader):
    """The flat copy of a table. Its shards read our own arrays, but it describes the original."""

    # The fingerprint of the original's files.
    tokens: list[str]

    def reopened(self, options: ReadSpec) -> Self:
        table = super().reopened(options)
        table.tokens = self.tokens and [*self.tokens, ascii(table.spec)]
        table.resident_bytes, table.id_names = self.resident_bytes, table.id_names | self.id_names
        return table

    def without_categories(self, labels: Sequence[Column]) -> Self:
        kept = tuple(name for name in self.category_names if name not in map(str, labels))
        table = self.reopened(replace(self.options, categories=kept))
        vars(table).update({name: getattr(self, name) for name in _INHERITED})
        table.spec = self.spec.without_categories(labels)
        return table


def _open_copy(
    table: TableReader, copies: Sequence[dict[str, RowArray]], tokens: list[str]
) -> CachedTable:
    """Return a table that reads like `table`, from the arrays of its consecutive parts."""
    is_filtered = any("filtered" in arrays for arrays in copies)
    # No column of the user's has a name that starts with NUL.
    id_columns: dict[str, Any] = {role: f"\0{role}" for role in table.id_types}
    options = ReadSpec(
        # What each column is was decided before, and a name must not reopen the question.
        columns=tuple(range(table.width)) if table.feature_names else None,
        categories=tuple(table.category_names),
        where=(Condition("\0usable", (True,)),) if is_filtered else (),
        missing=table.options.missing,
        bad_rows=table.options.bad_rows,
        with_categories=table.options.with_categories,
        **id_columns,
    )
    names = [*id_columns.values(), *table.category_names]
    types = [*table.id_types.values(), *[TEXT] * len(table.category_names)]

    def open_segment(arrays: dict[str, RowArray], segment: int) -> Shard:
        values = arrays[f"values-{segment}"]
        source = Source("input", make_fields(values, table.feature_names), values.shape[0])
        source.path = table.origins.paths[0]
        for number, (name, dtype) in enumerate(zip(names, types, strict=True)):
            data, pages = arrays[f"ids-{number}-{segment}"], arrays[f"pages-{number}-{segment}"]
            ids = _PagedIds(data, pages, values.shape[0], dtype)
            source.fields.append(
                Field([name], 1, dtype, ids, side=True, utc=name[1:] in table.in_utc)
            )
        if is_filtered:
            usable = arrays[f"usable-{segment}"]
            source.fields.append(Field(["\0usable"], 1, usable.dtype, usable, side=True))
        return Shard(source, options)

    shards = [
        open_segment(arrays, segment)
        for arrays in copies
        for segment in range(sum(name.startswith("values") for name in arrays))
    ]
    copy, starts = CachedTable(shards, options), copies[0]["starts"]
    copy.origins = Extents(table.origins.paths, np.diff(starts.read(0, starts.shape[0])).tolist())
    copy.tokens = tokens
    held = [array.array for array in copies[0].values() if isinstance(array, MemoryArray)]
    copy.resident_bytes = sum(array.nbytes for array in held)
    vars(copy).update({name: getattr(table, name) for name in _INHERITED})
    return copy


def _open_array(file: ArrayFile) -> FileArray:
    dtype, shape, offset = file.layout()
    return FileArray(FileStat.of(file.path), offset, shape, dtype)


class _PagedIds(RowArray):
    """Reads the ids that an `_IdPager` packed."""

    seekable = True

    def __init__(self, data: RowArray, pages: RowArray, rows: int, dtype: np.dtype) -> None:
        self.data, self.pages, self.shape, self.dtype = data, pages, (rows,), dtype
        self.portable, self.file_stats = data.portable, data.file_stats
        self.page_rows = max(int(pages.read(0, 1)[0, -1]), 1)

    def read(self, start: int, stop: int) -> np.ndarray:
        if start == stop:
            return np.empty(0, self.dtype)
        pages = self.pages.read(start // self.page_rows, -(-stop // self.page_rows)).tolist()
        offset = pages[0][0]
        data, pieces = self.data.read(offset, pages[-1][2]), []
        for first, type_length, end, _ in pages:
            page = data[first - offset : end - offset]
            pieces.append(unpack_ids({"type": page[:type_length], "data": page[type_length:]}))
        skipped = start % self.page_rows
        return join_ids(pieces)[skipped : skipped + stop - start]

    def gather(self, rows: np.ndarray) -> np.ndarray:
        by_page = np.split(rows, np.flatnonzero(np.diff(rows // self.page_rows)) + 1)
        return join_ids(
            [self.read(int(some[0]), int(some[-1]) + 1)[some - some[0]] for some in by_page]
        )
