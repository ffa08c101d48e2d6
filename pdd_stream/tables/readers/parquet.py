"""Parquet files, which pyarrow reads a page of each column at a time.

Left to itself, pyarrow holds the whole footer and a page of every column, whatever their size. To
keep the budget, a long footer is handed over in pieces, and columns that do not fit side by side
are decoded in several passes, which meet in a temporary file.
"""

import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from tempfile import TemporaryFile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pdd_stream.runtime.errors import InputError, refusing_damage
from pdd_stream.runtime.files import FileStat
from pdd_stream.runtime.paths import Url, open_binary
from pdd_stream.tables.arrays import WINDOW, RangeArray
from pdd_stream.tables.readers import arrow
from pdd_stream.tables.readers.parquet_folders import (
    Key,
    find_key_role,
    find_keys,
    open_key,
    refuse_deleted_rows,
    type_keys,
)
from pdd_stream.tables.readers.parquet_layout import Footer, measure_pages
from pdd_stream.tables.source import LISTS_SAMPLED, TEXT, Batch, Field, Pick, Source
from pdd_stream.tables.values import find_parse_error

# What a column's reader holds with the usual pages: one and a dictionary, as stored and decoded.
COLUMN_MEMORY = 4 * WINDOW
# The allowance for a batch on its way out, and for what Arrow's allocator keeps.
BASE_MEMORY = 12 * WINDOW
# pyarrow's objects take this many times the bytes of the footer that they come from.
FOOTER_COPIES = 12


@dataclass(eq=False)
class _Column:
    """What the footer says of a stored column, over all row groups."""

    name: str
    is_int96: bool = False
    nullable: bool = False
    values: int = 0
    total_bytes: int = 0
    # The decoded bytes of its largest chunk, and that chunk's offset and size in the file.
    largest: tuple[int, int, int] = (0, 0, 0)
    # The bytes that reading it holds.
    memory: int = 0

    def add(self, chunk: pq.ColumnChunkMetaData) -> None:
        counts, size = chunk.statistics, chunk.total_uncompressed_size
        self.is_int96 = chunk.physical_type == "INT96"
        self.nullable |= counts is None or not counts.has_null_count or counts.null_count > 0
        self.values += chunk.num_values
        self.total_bytes += size
        if size > self.largest[0]:
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            self.largest = size, start, chunk.total_compressed_size


class ParquetSource(Source):
    """One Parquet file.

    A field in `columns` decodes slices of a stored column. The other fields decode row numbers:
    they are a frame's range index, and the keys of folders such as `site=3` in the file's path.
    """

    rows: int
    # The unit of Spark's INT96 times, which is found when they are first used.
    int96_unit: str | None = None

    def __init__(self, path: str, folder: str | None = None) -> None:
        """Keys below `folder` are ordinary columns. Other keys are read only when named."""
        super().__init__("Parquet file", [], 0)
        self.path, self.file_stats = path, [FileStat.of(path)]
        self.group_starts: list[int] = []
        self.columns: dict[Field, _Column] = {}
        with refusing_damage(self.label):
            schema, columns = self._read_footer()
            self.fields = list(map(self._open_column, columns, schema.types))
            ranges = arrow.apply_pandas_metadata(self.fields, schema, self.rows)
        for name, numbers in ranges.items():
            decode = RangeArray(numbers).gather
            self.fields.append(Field([name], 1, RangeArray.dtype, decode=decode, side=True))
        own_keys = find_keys(os.path.relpath(path, folder)) if folder else {}
        for field, name in zip(self.fields, schema.names, strict=False):
            if name in own_keys and field.numeric:  # some writers store the keys in the files too
                field.hint = find_key_role(name)
        for name, text in find_keys(path).items():
            if name not in schema.names:
                self.fields.append(open_key(name, text, side=name not in own_keys))

    def _read_footer(self) -> tuple[pa.Schema, list[_Column]]:
        with open_binary(self.file_stats[0].path) as raw:
            self.footer = Footer(raw)
            columns: dict[str, _Column] = {}
            for file, groups in self._open_pieces():
                schema = file.schema_arrow
                columns = columns or {name: _Column(name) for name in schema.names}
                # A nested column is stored as leaves, whose paths begin with its name.
                leaves = [columns[path[0]] for path in file.reader.column_paths]
                for group in map(file.metadata.row_group, groups):
                    self.group_starts.append(self.rows)
                    self.rows += group.num_rows
                    for number, column in enumerate(leaves):
                        column.add(group.column(number))
            for column in columns.values():
                size, start, stored_size = column.largest
                pages = measure_pages(raw, start, stored_size) if size > WINDOW else 0
                column.memory = max(pages, min(4 * size, COLUMN_MEMORY))
        if len(columns) < len(schema.names):
            raise InputError(f"{self.path} repeats a column name; rename its columns.")
        return schema, list(columns.values())

    def _open_column(self, column: _Column, arrow_type: pa.DataType) -> Field:
        list_length = self._measure_lists(column, arrow_type) if arrow.is_list(arrow_type) else 0
        field = arrow.make_field(column.name, arrow_type, list_length)
        field.nullable = column.nullable
        self.columns[field] = self.columns[field.exact or field] = column
        if arrow_type in arrow.TEXT_TYPES:
            field.parse_error = find_parse_error(self.sample(field), column.name, self.label)
        return field

    def _measure_lists(self, column: _Column, arrow_type: pa.DataType) -> int:
        """Find the length of a column's lists, if possible without decoding a giant page."""
        plain = arrow.get_plain_type(arrow_type)
        if pa.types.is_fixed_size_list(plain):
            return int(plain.list_size)
        if column.memory > COLUMN_MEMORY and self.rows and column.values % self.rows == 0:
            return column.values // self.rows
        batches = self._read_batches([[column.name]], LISTS_SAMPLED)
        return arrow.measure_lists(cell for batch in batches for cell in batch[column.name])

    def learn_from(self, shards: Sequence[Source]) -> None:
        """Check all the files, and type each key to suit all its values. The first file does it."""
        parquets = (shard for shard in shards if isinstance(shard, ParquetSource))
        if next(parquets) is self:
            files = [self, *parquets]
            refuse_deleted_rows([file.label for file in files])
            type_keys(field for file in files for field in file.fields if isinstance(field, Key))

    def as_ids(self, picks: Sequence[Pick]) -> list[Pick]:
        self._settle_int96_unit([field for field, _ in picks])
        return super().as_ids(picks)

    def _settle_int96_unit(self, wanted: Sequence[Field]) -> None:
        """Read INT96 times as nanoseconds if some have those, and all lie within their range."""
        times = {
            field: column.name
            for field, column in self.columns.items()
            if column.is_int96 and field.dtype.kind == "M"
        }
        if self.int96_unit or times.keys().isdisjoint(wanted):
            return

        def iter_counts(unit: str) -> Iterator[np.ndarray]:
            for batch in self._read_batches([list(times.values())], 1 << 14, int96_unit=unit):
                yield from (np.asarray(column.drop_null()).view("i8") for column in batch.columns)

        unit = "us"
        for micro, nano in zip(iter_counts("us"), iter_counts("ns"), strict=True):
            if (nano // 1000 != micro).any():
                unit = "us"
                break
            unit = "ns" if (nano % 1000).any() else unit
        self.int96_unit = unit
        for field in times:
            field.dtype = np.dtype(f"M8[{unit}]")

    def sample(self, field: Field) -> list[str]:
        # No budget is known yet, and pages this large hold neither numbers nor dates.
        is_giant = field in self.columns and self.columns[field].memory > 3 * COLUMN_MEMORY
        return [] if is_giant else super().sample(field)

    def access(self, fields: Sequence[Field]) -> str:
        return "read page by page"

    def entries(self, fields: Sequence[Field]) -> Sequence[int]:
        return self.group_starts or [0]

    def min_memory(self, fields: Sequence[Field]) -> int:
        """Return the memory for reading the numbers one column at a time, and the rest together."""
        numbers, others = self._split_columns(fields)
        largest = max((column.memory for column in numbers), default=0)
        columns = largest + sum(column.memory for column in others)
        return BASE_MEMORY + FOOTER_COPIES * self.footer.size + columns

    def _split_columns(self, fields: Sequence[Field]) -> tuple[list[_Column], set[_Column]]:
        """Return the stored columns that can wait in a temporary file, and those that cannot.

        Only numbers can, since text may come with a dictionary that would stay in memory.
        """
        stored = [(field, self.columns[field]) for field in fields if field in self.columns]
        others = {column for field, column in stored if not field.numeric}
        return [column for _, column in stored if column not in others], others

    def batches(
        self, fields: Sequence[Field], rows: int, memory: int, span: range | None = None
    ) -> Iterator[Batch]:
        start, rows = span.start if span else 0, min(rows, self._count_batch_rows(fields))
        for stored in self._read_batches(self._plan_passes(fields, memory), rows, span):
            batch, numbers = {}, np.arange(start, start + len(stored))
            with refusing_damage(self.label):
                for field in fields:
                    column = self.columns.get(field)
                    batch[field] = field.to_values(stored[column.name] if column else numbers)
            yield batch
            start += len(stored)

    def read_originals(self, memory: int) -> Iterator[pa.RecordBatch]:
        self._settle_int96_unit(self.fields)
        names = [self.columns[field].name for field in self.fields if field in self.columns]
        # A frame's own row numbers are no column, nor is a key above the folder that was named.
        implied = [
            field
            for field in self.fields[len(names) :]
            if (not field.side if isinstance(field, Key) else field.names != ["index"])
        ]
        with refusing_damage(self.label):
            (metadata,) = [file.schema_arrow.metadata for file, _ in self._open_pieces(0, 1)]
        passes, start = self._plan_passes(self.fields, memory), 0
        for batch in self._read_batches(passes, self._count_batch_rows(self.fields)):
            batch = batch.select(names).replace_schema_metadata(metadata)
            for field in implied:
                column = _make_column(field, np.arange(start, start + len(batch)))
                batch = batch.append_column(*field.names or (), column)
            yield batch
            start += len(batch)

    def _count_batch_rows(self, fields: Sequence[Field]) -> int:
        """Return how many rows take about two windows, whatever the length of their texts."""
        stored = (field for field in fields if field in self.columns)
        texts = [self.columns[field].total_bytes for field in stored if field.dtype.kind in "UO"]
        row_bytes = 8 * sum(field.width for field in fields) + 128 * len(texts)
        row_bytes += 2 * sum(texts) // (self.rows or 1)
        return max(1, 2 * WINDOW // (row_bytes or 1))

    def _plan_passes(self, fields: Sequence[Field], memory: int) -> list[list[str]]:
        """Divide the columns into passes that each fit in memory. Usually there is only one."""
        numbers, others = self._split_columns(fields)
        passes = [[column.name for column in others]]
        room, used = memory - self.min_memory([]), sum(column.memory for column in others)
        for column in numbers:
            if used + column.memory > room:
                passes.append([])
                used = 0
            passes[-1].append(column.name)
            used += column.memory
        return passes

    def _read_batches(
        self, passes: list[list[str]], rows: int, span: range | None = None, int96_unit: str = ""
    ) -> Iterator[pa.RecordBatch]:
        span = span or range(self.rows)
        low, high = (bisect_left(self.group_starts, row) for row in (span.start, span.stop))
        with refusing_damage(self.label):
            for file, groups in self._open_pieces(low, high, int96_unit or self.int96_unit):
                # Small row groups are read several at a time.
                largest = max([1, *(file.metadata.row_group(group).num_rows for group in groups)])
                step = 1 if len(passes) > 1 else rows // largest + 1
                for first in range(0, len(groups), step):
                    yield from _read_in_passes(file, groups[first : first + step], passes, rows)

    def _open_pieces(
        self, low: int = 0, high: int = 2**62, int96_unit: str | None = None
    ) -> Iterator[tuple[pq.ParquetFile, range]]:
        """Open the file for each piece of its footer, with its row groups from `low` to `high`."""
        path = self.file_stats[0].path
        with open_binary(path) as raw, _open_stream(path) as stream:
            for first, piece in self.footer.read_pieces(raw, low, high):
                file = pq.ParquetFile(
                    stream,
                    metadata=piece and pq.read_metadata(pa.BufferReader(piece)),
                    buffer_size=WINDOW if isinstance(path, Url) else 1 << 16,
                    pre_buffer=False,
                    page_checksum_verification=True,
                    coerce_int96_timestamp_unit=int96_unit or "us",
                )
                yield file, range(max(low - first, 0), min(high - first, file.num_row_groups))


def _open_stream(path: str) -> pa.NativeFile:
    if isinstance(path, Url):
        return pa.PythonFile(open_binary(path), "r")
    return pa.OSFile(os.fsencode(path))


def _read_in_passes(
    file: pq.ParquetFile, groups: range, passes: list[list[str]], rows: int
) -> Iterator[pa.RecordBatch]:
    """Yield some row groups. The columns of all passes but the first wait in a temporary file."""

    def read(columns: list[str]) -> Iterator[pa.RecordBatch]:
        yield from file.iter_batches(rows, groups, columns, use_threads=False)
        pa.default_memory_pool().release_unused()

    if len(passes) == 1:
        yield from read(passes[0])
        return
    with TemporaryFile() as scratch:
        offsets = [0]
        for columns in passes[1:]:
            writer = None
            for batch in read(columns):
                writer = writer or pa.ipc.new_stream(scratch, batch.schema)
                writer.write_batch(batch)
            if writer is None:
                return  # the row group is empty
            writer.close()
            offsets.append(scratch.tell())
        whole = pa.PythonFile(scratch, "r")
        streams = [whole.get_stream(low, high - low) for low, high in pairwise(offsets)]
        for parts in zip(read(passes[0]), *map(pa.ipc.open_stream, streams), strict=True):
            columns_by_name = {name: part[name] for part in parts for name in part.column_names}
            yield pa.record_batch(columns_by_name)


def _make_column(field: Field, numbers: np.ndarray) -> pa.Array:
    """Return a field that is not stored as an Arrow column, for the rows with these numbers."""
    # Whole numbers such as 007 keep their spelling.
    form = field.exact if field.exact and field.dtype.kind == "i" else field
    values = form.to_values(numbers)[:, 0]
    if form.dtype == TEXT:
        return pa.array(values.tolist(), pa.string(), values == "")
    column = pa.array(values)
    return column.cast(pa.timestamp(column.type.unit, "UTC")) if field.utc else column
