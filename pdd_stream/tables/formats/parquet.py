"""Parquet files, read page by page."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays import WINDOW
from pdd_stream.tables.formats.arrow import (
    arrow_field,
    converter,
    is_list,
    is_text,
    set_index_aside,
)
from pdd_stream.tables.formats.words import SAMPLE
from pdd_stream.tables.sources import Batch, Field, Source
from pdd_stream.tables.staging import Staging, staging
from pdd_stream.tables.stamps import Stamp

# What a column's reader holds at most: a page and a dictionary, each as stored and as decoded.
COLUMN_MEMORY = 4 * WINDOW
# For a batch on its way out, and what Arrow's allocator keeps.
BASE_MEMORY = 12 * WINDOW


class Parquet(Source):
    def __init__(self, path: str) -> None:
        self.path, self.stamps = path, [Stamp.of(path)]
        self.columns: dict[Field, str] = {}
        self.needs: dict[Field, int] = {}
        with self._opened() as file:
            schema, metadata = file.schema_arrow, file.metadata
            if len(set(schema.names)) < len(schema.names):
                raise InputError(f"{path} repeats a column name; rename its columns.")
            stored = _stored_columns(metadata)
            for name, kind in zip(schema.names, schema.types, strict=True):
                field = arrow_field(name, kind, self._top(file, name, kind), path)
                leaves = (
                    [name]
                    if name in stored
                    else [one for one in stored if one.startswith(f"{name}.")]
                )
                self.columns[field] = name
                self.needs[field] = sum(min(4 * stored[one][0], COLUMN_MEMORY) for one in leaves)
                field.nullable = any(stored[one][1] for one in leaves)
        super().__init__("Parquet file", list(self.columns), metadata.num_rows)
        set_index_aside(self.fields, schema)

    def _top(self, file: pq.ParquetFile, name: str, kind: pa.DataType) -> pa.Array:
        """Read the first values of a column, where its type alone does not say how to read it."""
        if is_list(kind) or is_text(kind):
            rows = 16 if is_list(kind) else SAMPLE
            for batch in file.iter_batches(rows, columns=[name], use_threads=False):
                if batch.column(name).null_count < len(batch) or is_text(kind):
                    return batch.column(name)
        return pa.nulls(0, kind)

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        try:
            with (
                pa.OSFile(self.stamps[0].path) as stream,
                pq.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False) as file,
            ):
                yield file
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
            if getattr(error, "errno", None):
                raise  # the system's own complaint, such as a full disk
            reason = " ".join(str(error).split())
            raise InputError(
                f"{self.path} cannot be read as Parquet ({reason}); use a good copy."
            ) from error

    def access(self, fields: Sequence[Field]) -> str:
        return "read page by page"

    def least_memory(self, fields: Sequence[Field]) -> int:
        staged = max((self.needs[field] for field in fields if field.numeric), default=0)
        return BASE_MEMORY + staged + sum(self.needs[one] for one in fields if not one.numeric)

    def batches(self, fields: Sequence[Field], rows: int, memory: int) -> Iterator[Batch]:
        rows = min(rows, max(1, 2 * WINDOW // (8 * sum(field.width for field in fields) or 1)))
        together = memory >= BASE_MEMORY + sum(self.needs[field] for field in fields)
        with self._opened() as file:
            for group in range(file.num_row_groups):
                if together:
                    yield from self._pages(file, group, fields, rows)
                else:
                    with staging() as stage:
                        yield from self._staged(file, group, fields, rows, stage)

    def _pages(
        self, file: pq.ParquetFile, group: int, fields: Sequence[Field], rows: int
    ) -> Iterator[Batch]:
        names = [self.columns[field] for field in fields]
        for batch in file.iter_batches(rows, [group], names, use_threads=False):
            yield {
                field: converter(field, name)(batch.column(name))
                for field, name in zip(fields, names, strict=True)
            }
        pa.default_memory_pool().release_unused()

    def _staged(
        self, file: pq.ParquetFile, group: int, fields: Sequence[Field], rows: int, stage: Staging
    ) -> Iterator[Batch]:
        """Decode the numbers a column at a time, when a page of each is more than memory holds."""
        size, strips = file.metadata.row_group(group).num_rows, {}
        for field in (field for field in fields if field.numeric):
            values = stage.strip((size, field.width), field.dtype)
            mask = stage.strip((size, field.width), np.dtype(bool)) if field.nullable else None
            strips[field], start = (values, mask), 0
            for batch in self._pages(file, group, [field], max(1, WINDOW // (8 * field.width))):
                values.write(start, np.asarray(batch[field]))
                if mask:
                    mask.write(start, np.ma.getmaskarray(batch[field]))
                start += len(batch[field])
        others = [field for field in fields if not field.numeric]
        pages, start = self._pages(file, group, others, rows), 0
        while start < size:
            batch = next(pages) if others else {}
            stop = start + len(batch[others[0]]) if others else min(start + rows, size)
            for field, (values, mask) in strips.items():
                batch[field] = values.read(start, stop)
                if mask:
                    batch[field] = np.ma.MaskedArray(batch[field], mask.read(start, stop))
            yield batch
            start = stop


def _stored_columns(metadata: pq.FileMetaData) -> dict[str, tuple[int, bool]]:
    """Return for each stored column its largest chunk in bytes, and whether it may hold nulls."""
    found: dict[str, tuple[int, bool]] = {}
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            size, nulls = found.get(chunk.path_in_schema, (0, False))
            counts = chunk.statistics
            nulls |= counts is None or not counts.has_null_count or counts.null_count > 0
            found[chunk.path_in_schema] = max(size, chunk.total_uncompressed_size), nulls
    return found
