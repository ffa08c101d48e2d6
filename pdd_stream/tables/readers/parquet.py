"""Parquet files, which pyarrow reads a page of each column at a time."""

import errno
import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from tempfile import TemporaryFile
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.files import FileStat
from pdd_stream.runtime.paths import Url, open_binary
from pdd_stream.tables.arrays import WINDOW
from pdd_stream.tables.readers import arrow
from pdd_stream.tables.readers.parquet_folders import (
    find_key_role,
    find_keys,
    parse_keys,
    refuse_deleted_rows,
)
from pdd_stream.tables.readers.parquet_layout import Footer, measure_pages
from pdd_stream.tables.source import LISTS_SAMPLED, TEXT, Batch, Field, Pick, Role, Source, as_text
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

    def measure_memory(self, file: IO[bytes]) -> None:
        size, start, stored_size = self.largest
        self.memory = min(4 * size, COLUMN_MEMORY)
        if size > WINDOW:
            self.memory = max(self.memory, measure_pages(file, start, stored_size))


class ParquetSource(Source):
    """One Parquet file. Folders such as `site=3` in its path give it further columns."""

    rows: int

    def __init__(self, path: str, folder: str | None = None) -> None:
        """Keys below `folder` are ordinary columns. Other keys are read only when named."""
        super().__init__("Parquet file", [], 0)
        self.path, self.file_stats = path, [FileStat.of(path)]
        self.group_starts: list[int] = []
        self.columns: dict[Field, _Column] = {}
        self.converters: dict[Field, arrow.Converter] = {}
        # The columns that are not stored: a range of numbers, or one value for the whole file.
        self.implied: dict[Field, range | np.ndarray] = {}
        with self._explain_errors():
            schema, columns = self._read_footer()
            for name, arrow_type in zip(schema.names, schema.types, strict=True):
                self.fields.append(self._add_column(columns[name], arrow_type))
            for name, numbers in arrow.apply_pandas_metadata(
                self.fields, schema, self.rows
            ).items():
                self.implied[Field([name], 1, np.dtype(np.int64), side=True)] = numbers
        own_keys = find_keys(os.path.relpath(path, folder)) if folder else {}
        for field, name in zip(self.fields, schema.names, strict=True):
            if name in own_keys and field.numeric:  # some writers store the keys in the files too
                field.hint = find_key_role(name)
        self.keys: dict[str, tuple[Field, str | None]] = {}
        for name, text in find_keys(path).items():
            if name not in schema.names:
                field = Field([name], 1, TEXT, side=name not in own_keys, hint=Role.CATEGORY)
                self.keys[name], self.implied[field] = (field, text), as_text([text])
        self.fields += self.implied

    def _read_footer(self) -> tuple[pa.Schema, dict[str, _Column]]:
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
                column.measure_memory(raw)
        if len(columns) < len(schema.names):
            raise InputError(f"{self.path} repeats a column name; rename its columns.")
        return schema, columns

    def _add_column(self, column: _Column, arrow_type: pa.DataType) -> Field:
        width = self._measure_lists(column, arrow_type) if arrow.is_list(arrow_type) else 0
        converters = arrow.make_fields(column.name, arrow_type, width)
        self.converters |= converters
        self.columns |= dict.fromkeys(converters, column)
        field = next(iter(converters))
        field.nullable = column.nullable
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
        lists: list[pa.Scalar] = []
        for file, _ in self._open_pieces():
            for batch in file.iter_batches(LISTS_SAMPLED, columns=[column.name], use_threads=False):
                lists += [cell for cell in batch[column.name] if cell.is_valid]
                if len(lists) >= LISTS_SAMPLED:
                    return arrow.measure_lists(lists)
        return arrow.measure_lists(lists)

    def learn_from(self, shards: Sequence[Source]) -> None:
        """Check all the files, and type each key to suit all its values. The first file does it."""
        parquets = (shard for shard in shards if isinstance(shard, ParquetSource))
        if next(parquets) is not self:
            return
        files = [self, *parquets]
        refuse_deleted_rows([file.label for file in files])
        for name in {name for file in files for name in file.keys}:
            _type_key(name, [file for file in files if name in file.keys])

    def as_ids(self, picks: Sequence[Pick]) -> list[Pick]:
        return [self._as_id(*pick) for pick in picks]

    def _as_id(self, field: Field, number: int) -> Pick:
        """Read Spark's INT96 times as microseconds, or as nanoseconds if they need those."""
        column = self.columns.get(field)
        if column and column.is_int96 and not field.exact and self._int96_needs_nanoseconds:
            field.exact = self._add_column(column, pa.timestamp("ns"))
            field.exact.names, field.exact.utc = field.names, field.utc
        return super().as_ids([(field, number)])[0]

    @cached_property
    def _int96_needs_nanoseconds(self) -> bool:
        """Whether some time has nanoseconds, and all lie in the six centuries that those reach."""
        columns = (column for field, column in self.columns.items() if field.dtype.kind == "M")
        names = [column.name for column in columns if column.is_int96]

        def iter_times(unit: str) -> Iterator[np.ndarray]:
            for file, _ in self._open_pieces(int96_unit=unit):
                for batch in file.iter_batches(1 << 14, columns=names, use_threads=False):
                    yield from (np.asarray(batch[name].drop_null()).view("i8") for name in names)

        has_nanoseconds = False
        with self._explain_errors():
            for micro, nano in zip(iter_times("us"), iter_times("ns"), strict=True):
                if (nano // 1000 != micro).any():
                    return False
                has_nanoseconds |= bool((nano % 1000).any())
        return has_nanoseconds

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
        stored = [field for field in fields if field in self.columns]
        numbers = max((self.columns[field].memory for field in stored if field.numeric), default=0)
        others = sum(self.columns[field].memory for field in stored if not field.numeric)
        return BASE_MEMORY + FOOTER_COPIES * self.footer.size + numbers + others

    def batches(
        self, fields: Sequence[Field], rows: int, memory: int, span: range | None = None
    ) -> Iterator[Batch]:
        span = span or range(self.rows)
        stored = [field for field in fields if field in self.columns]
        rows = min(rows, self._count_batch_rows(fields))
        start = span.start
        with self._explain_errors():
            for record_batch in self._read_batches(span, stored, rows, memory):
                batch, count = {}, len(record_batch)
                for field in stored:
                    values = self.converters[field](record_batch[self.columns[field].name])
                    batch[field] = field.decode(values)[:, None] if field.decode else values
                for field in self.implied.keys() & fields:
                    batch[field] = _expand(self.implied[field], start, count)[:, None]
                yield batch
                start += count

    def read_originals(self, memory: int) -> Iterator[pa.RecordBatch]:
        stored = [field for field in self.fields if field in self.columns]
        names = [self.columns[field].name for field in stored]
        # This settles the unit of INT96 times.
        stored = [self.as_id(field, 0)[0] if field.dtype.kind == "M" else field for field in stored]
        # A frame's own row numbers are no column, nor is a key above the folder that was named.
        keys = [field for field, _ in self.keys.values()]
        implied = [
            field
            for field in self.fields[len(stored) :]
            if (not field.side if field in keys else field.names != ["index"])
        ]
        rows, start = self._count_batch_rows(self.fields), 0
        with self._explain_errors():
            (metadata,) = [file.schema_arrow.metadata for file, _ in self._open_pieces(0, 1)]
            for batch in self._read_batches(range(self.rows), stored, rows, memory):
                batch = batch.select(names).replace_schema_metadata(metadata)
                for field in implied:
                    column = self._expand_original(field, start, len(batch))
                    batch = batch.append_column(*field.names or (), column)
                yield batch
                start += len(batch)

    def _expand_original(self, field: Field, start: int, count: int) -> pa.Array:
        # Whole numbers such as 007 keep their spelling.
        form = field.exact if field.exact and field.dtype.kind == "i" else field
        values = _expand(self.implied[form], start, count)
        if form.dtype == TEXT:
            return pa.array(values.tolist(), pa.string(), values == "")
        column = pa.array(values)
        return column.cast(pa.timestamp(column.type.unit, "UTC")) if field.utc else column

    def _count_batch_rows(self, fields: Sequence[Field]) -> int:
        """Return how many rows take about two windows, whatever the length of their texts."""
        stored = (field for field in fields if field in self.columns)
        texts = [self.columns[field].total_bytes for field in stored if field.dtype.kind in "UO"]
        row_bytes = 8 * sum(field.width for field in fields) + 128 * len(texts)
        row_bytes += 2 * sum(texts) // (self.rows or 1)
        return max(1, 2 * WINDOW // (row_bytes or 1))

    def _read_batches(
        self, span: range, fields: Sequence[Field], rows: int, memory: int
    ) -> Iterator[pa.RecordBatch]:
        low, high = (bisect_left(self.group_starts, row) for row in (span.start, span.stop))
        *spilled, names = self._plan_passes(fields, memory - self.min_memory([]))
        int96_fields = (field for field in fields if self.columns[field].is_int96)
        in_nanoseconds = any(field.dtype == "M8[ns]" for field in int96_fields)
        for file, groups in self._open_pieces(low, high, "ns" if in_nanoseconds else "us"):
            # Small row groups are read several at a time.
            largest = max([1, *(file.metadata.row_group(group).num_rows for group in groups)])
            step = 1 if spilled else rows // largest + 1
            for first in range(0, len(groups), step):
                yield from _read_in_passes(file, groups[first : first + step], spilled, names, rows)

    def _plan_passes(self, fields: Sequence[Field], memory: int) -> list[list[str]]:
        """Divide the columns into passes that each fit in memory. Usually there is only one."""
        # Only numbers go through the scratch file, so the last pass has all the other columns.
        others = {self.columns[field] for field in fields if not field.numeric}
        passes = [[column.name for column in others]]
        used = sum(column.memory for column in others)
        for column in (self.columns[field] for field in fields):
            if column in others:
                continue
            if used + column.memory > memory:
                passes.insert(0, [])
                used = 0
            passes[0].append(column.name)
            used += column.memory
        return passes

    def _open_pieces(
        self, low: int = 0, high: int = 2**62, int96_unit: str = "us"
    ) -> Iterator[tuple[pq.ParquetFile, range]]:
        """Open the file for each piece of its footer, with its row groups from `low` to `high`."""
        path = self.file_stats[0].path
        with open_binary(path) as raw, _open_stream(path) as stream:
            for number, (first, end) in enumerate(pairwise([*self.footer.first_groups, 2**62])):
                if end <= low or high <= first:
                    continue
                piece = self.footer.read_piece(raw, number)
                file = pq.ParquetFile(
                    stream,
                    metadata=pq.read_metadata(pa.BufferReader(piece)) if piece else None,
                    buffer_size=WINDOW if isinstance(path, Url) else 1 << 16,
                    pre_buffer=False,
                    page_checksum_verification=True,
                    coerce_int96_timestamp_unit=int96_unit,
                )
                yield file, range(max(low - first, 0), min(high - first, file.num_row_groups))

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError):
            raise
        except (pa.ArrowException, OSError, LookupError, ValueError, RecursionError) as error:
            if getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise  # the system's own complaint, such as a full disk
            reason = " ".join(str(error).split())
            raise InputError(
                f"{self.path} cannot be read as Parquet ({reason}); use a good copy."
            ) from error


def _open_stream(path: str) -> pa.NativeFile:
    if isinstance(path, Url):
        return pa.PythonFile(open_binary(path), "r")
    return pa.OSFile(os.fsencode(path))


def _read_in_passes(
    file: pq.ParquetFile, groups: range, spilled: list[list[str]], names: list[str], rows: int
) -> Iterator[pa.RecordBatch]:
    """Yield some row groups. Each list of `spilled` columns is first decoded into a file."""

    def read(columns: list[str]) -> Iterator[pa.RecordBatch]:
        yield from file.iter_batches(rows, groups, columns, use_threads=False)
        pa.default_memory_pool().release_unused()

    if not spilled:
        yield from read(names)
        return
    with TemporaryFile() as scratch:
        offsets = [0]
        for columns in spilled:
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
        for parts in zip(read(names), *map(pa.ipc.open_stream, streams), strict=True):
            yield pa.record_batch(
                {name: part[name] for part in parts for name in part.column_names}
            )


def _type_key(name: str, files: list[ParquetSource]) -> None:
    """Make a key booleans, numbers or times in all files, if its texts spell those."""
    texts = list({file.keys[name][1] or "" for file in files} - {""})
    parsed = parse_keys(texts) if texts else None
    if parsed is None:
        return
    values, zoned = parsed
    places = {text: place for place, text in enumerate(texts)}
    has_gaps = any(file.keys[name][1] is None for file in files)
    # As an id or a category, a key keeps its spelling: `01` and `true` stay as they are.
    keeps_text = values.dtype.kind in "bf" or (
        values.dtype.kind == "i" and values.astype(str).tolist() != texts
    )
    for file in files:
        field, text = file.keys[name]
        if keeps_text:
            field.exact = Field([name], 1, TEXT)
            file.implied[field.exact] = as_text([text])
        field.dtype, field.nullable, field.utc = values.dtype, has_gaps, zoned
        field.hint = find_key_role(name) if field.numeric else None
        file.implied[field] = values[[places[text]]] if text else _make_gap(values.dtype)


def _make_gap(dtype: np.dtype) -> np.ndarray:
    return np.full(1, "NaT", dtype) if dtype.kind == "M" else np.ma.array([0], dtype, mask=True)


def _expand(implied: range | np.ndarray, start: int, count: int) -> np.ndarray:
    if isinstance(implied, range):
        return implied.start + implied.step * np.arange(start, start + count)
    return implied.repeat(count)
