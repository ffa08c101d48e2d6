"""Parquet files, read page by page."""

import errno
import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from tempfile import TemporaryFile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pdd_stream.runtime.disk.stamps import Stamp
from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays.rows import WINDOW
from pdd_stream.tables.arrays.staging import Strip
from pdd_stream.tables.columns.fields import TEXT, Batch, Field, Role, Source, as_text
from pdd_stream.tables.columns.words import doubt_about
from pdd_stream.tables.formats.columnar.arrow import (
    TEXT_TYPES,
    arrow_field,
    converter,
    follow_pandas,
    is_list,
)
from pdd_stream.tables.formats.columnar.parquet_layout import Footer, page_memory
from pdd_stream.tables.formats.columnar.partitions import keys_of, type_keys

# What a column's reader holds with the usual pages: one and a dictionary, as stored and decoded.
COLUMN_MEMORY = 4 * WINDOW
# For a batch on its way out, and what Arrow's allocator keeps.
BASE_MEMORY = 12 * WINDOW


@dataclass
class _Stored:
    """What the footer says of a column, over all row groups."""

    # The bytes of its largest chunk when decoded, and that chunk's place and size in the file.
    largest: tuple[int, int, int] = (0, 0, 0)
    values: int = 0
    total: int = 0
    nullable: bool = False
    memory: int = 0

    def add(self, chunk: pq.ColumnChunkMetaData) -> None:
        counts, size = chunk.statistics, chunk.total_uncompressed_size
        self.nullable |= counts is None or not counts.has_null_count or counts.null_count > 0
        self.values, self.total = self.values + chunk.num_values, self.total + size
        if size > self.largest[0]:
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            self.largest = size, start, chunk.total_compressed_size


class Parquet(Source):
    rows: int

    def __init__(self, path: str, folder: str | None = None) -> None:
        """Folders such as `site=3` in `path` are columns: ordinary ones if below `folder`."""
        super().__init__("Parquet file", [], 0)
        self.path, self.stamps = path, [Stamp.of(path)]
        self.columns: dict[Field, tuple[str, _Stored]] = {}
        # Columns that are not stored: a range of numbers, or one value for the whole file.
        self.implied: dict[Field, range | str | None] = {}
        with self._explained(), open(self.stamps[0].path, "rb") as raw:
            self.footer, stored = Footer(raw), dict[str, _Stored]()
            self.group_starts: list[int] = []
            for file, _ in self._pieces():
                schema = file.schema_arrow
                for group in map(file.metadata.row_group, range(file.num_row_groups)):
                    self.group_starts.append(self.rows)
                    self.rows += group.num_rows
                    for chunk in map(group.column, range(group.num_columns)):
                        stored.setdefault(chunk.path_in_schema, _Stored()).add(chunk)
            for one in stored.values():
                one.memory = min(4 * one.largest[0], COLUMN_MEMORY)
                if one.largest[0] > WINDOW:
                    one.memory = max(one.memory, page_memory(raw, *one.largest[1:]))
            if len(set(schema.names)) < len(schema.names):
                raise InputError(f"{path} repeats a column name; rename its columns.")
            for name, kind in zip(schema.names, schema.types, strict=True):
                leaves = (one for leaf, one in stored.items() if leaf.startswith(f"{name}."))
                self._add(name, kind, stored.get(name) or next(leaves, _Stored()))
            for name, numbers in follow_pandas(self.fields, schema, self.rows).items():
                self.implied[Field([name], 1, np.dtype(np.int64), side=True)] = numbers
        own = keys_of(os.path.relpath(path, folder)) if folder else {}
        for field, name in zip(self.fields, schema.names, strict=True):
            # Some writers store the keys in the files too.
            field.hint = Role.CATEGORY if name in own and field.numeric else field.hint
        self.keys = {key: value for key, value in keys_of(path).items() if key not in schema.names}
        for key, value in self.keys.items():
            self.implied[Field([key], 1, TEXT, side=key not in own, hint=Role.CATEGORY)] = value
        self.fields += self.implied

    def learn_from(self, shards: Sequence[Source]) -> None:
        keyed = (shard for shard in shards if isinstance(shard, Parquet) and shard.keys)
        if self.keys and next(keyed) is self:
            implied = (pair for shard in (self, *keyed) for pair in shard.implied.items())
            type_keys([pair for pair in implied if not isinstance(pair[1], range)])

    def _add(self, name: str, kind: pa.DataType, stored: _Stored) -> None:
        field = arrow_field(name, kind, self._width(name, kind, stored) if is_list(kind) else 0)
        field.nullable = stored.nullable
        self.fields.append(field)
        self.columns |= dict.fromkeys(filter(None, (field, field.exact)), (name, stored))
        if kind in TEXT_TYPES:
            field.doubt = doubt_about(self.sample(field), name, self.label)

    def _width(self, name: str, kind: pa.DataType, stored: _Stored) -> int:
        """Find the length of a column's lists, if possible without decoding a giant page."""
        if pa.types.is_fixed_size_list(kind):
            return int(kind.list_size)
        if stored.memory > COLUMN_MEMORY and self.rows and stored.values % self.rows == 0:
            return stored.values // self.rows
        for file, _ in self._pieces():
            for batch in file.iter_batches(16, columns=[name], use_threads=False):
                for cell in batch.column(name).drop_null():
                    return len(cell)
        return 0

    def sample(self, field: Field) -> list[str]:
        # No budget is known yet, and pages this large hold neither numbers nor dates.
        giant = field in self.columns and self.columns[field][1].memory > 3 * COLUMN_MEMORY
        return [] if giant else super().sample(field)

    @contextmanager
    def _explained(self) -> Iterator[None]:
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

    def _pieces(self, low: int = 0, high: int = 2**62) -> Iterator[tuple[pq.ParquetFile, range]]:
        """Open the file for each piece of its footer, with its row groups from `low` to `high`."""
        firsts = [group for _, group in self.footer.cuts[:-1]] or [0]
        with (
            open(self.stamps[0].path, "rb") as raw,
            pa.OSFile(os.fsencode(self.stamps[0].path)) as stream,
        ):
            for number, (first, end) in enumerate(pairwise([*firsts, 2**62])):
                if end <= low or high <= first:
                    continue
                piece = len(self.footer.cuts) > 1 and self.footer.piece(raw, number)
                file = pq.ParquetFile(
                    stream,
                    metadata=pq.read_metadata(pa.BufferReader(piece)) if piece else None,
                    buffer_size=1 << 16,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
                yield file, range(max(low - first, 0), min(high - first, file.num_row_groups))

    def access(self, fields: Sequence[Field]) -> str:
        return "read page by page"

    def _memory(self, fields: Sequence[Field]) -> int:
        return sum(self.columns[field][1].memory for field in fields if field in self.columns)

    def least_memory(self, fields: Sequence[Field]) -> int:
        staged = max((self._memory([field]) for field in fields if field.numeric), default=0)
        others = self._memory([field for field in fields if not field.numeric])
        return BASE_MEMORY + 12 * self.footer.size + staged + others

    def entries(self, fields: Sequence[Field]) -> Sequence[int]:
        return self.group_starts or [0]

    def batches_in(
        self, span: range, fields: Sequence[Field], rows: int, memory: int
    ) -> Iterator[Batch]:
        stored, start = [field for field in fields if field in self.columns], span.start
        low, high = (bisect_left(self.group_starts, row) for row in (span.start, span.stop))
        texts = [self.columns[field][1].total for field in stored if field.dtype == TEXT]
        size = 8 * sum(field.width for field in fields) + 2 * sum(texts) // (self.rows or 1)
        rows = min(rows, max(1, 2 * WINDOW // (size + 128 * len(texts) or 1)))
        together = memory >= self.least_memory([]) + self._memory(stored)
        read = self._pages if together else self._staged
        with self._explained():
            for file, groups in self._pieces(low, high):
                # Small row groups are read several at a time.
                step = (
                    rows // max([1, *(file.metadata.row_group(at).num_rows for at in groups)]) + 1
                )
                for first in range(0, len(groups), step):
                    for count, batch in read(file, groups[first : first + step], stored, rows):
                        for field in self.implied.keys() & fields:
                            batch[field] = _implied(field, self.implied[field], start, count)
                        yield batch
                        start += count

    def _pages(
        self, file: pq.ParquetFile, groups: range, fields: Sequence[Field], rows: int
    ) -> Iterator[tuple[int, Batch]]:
        names = {field: self.columns[field][0] for field in fields}
        for batch in file.iter_batches(rows, groups, list({*names.values()}), use_threads=False):
            values = {one: converter(one, name)(batch.column(name)) for one, name in names.items()}
            yield len(batch), values
        pa.default_memory_pool().release_unused()

    def _staged(
        self, file: pq.ParquetFile, groups: range, fields: Sequence[Field], rows: int
    ) -> Iterator[tuple[int, Batch]]:
        """Decode the numbers a column at a time, when a page of each is more than memory holds."""
        size, strips = sum(file.metadata.row_group(at).num_rows for at in groups), {}
        with TemporaryFile() as stage:
            for field in (field for field in fields if field.numeric):
                values = Strip(stage, (size, field.width), field.dtype)
                mask = Strip(stage, (size, field.width), np.dtype(bool)) if field.nullable else None
                strips[field], start = (values, mask), 0
                for count, batch in self._pages(
                    file, groups, [field], WINDOW // 8 // field.width + 1
                ):
                    values.write(start, np.asarray(batch[field]))
                    if mask:
                        mask.write(start, np.ma.getmaskarray(batch[field]))
                    start += count
            others, start = [field for field in fields if not field.numeric], 0
            for count, batch in self._pages(file, groups, others, rows):
                for field, (values, mask) in strips.items():
                    batch[field] = values.read(start, start + count)
                    if mask:
                        batch[field] = np.ma.MaskedArray(
                            batch[field], mask.read(start, start + count)
                        )
                yield count, batch
                start += count


def _implied(field: Field, value: range | str | None, start: int, count: int) -> np.ndarray:
    if isinstance(value, range):
        return value.start + value.step * np.arange(start, start + count)[:, None]
    if field.dtype == TEXT:
        return np.full((count, 1), as_text(value))
    if value is None and field.numeric:
        return np.ma.MaskedArray(np.zeros((count, 1), field.dtype), True)
    return np.full((count, 1), np.array(value or "NaT").astype(field.dtype))
