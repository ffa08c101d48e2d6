"""Arrow tables in memory, and Parquet files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays import WINDOW
from pdd_stream.tables.formats.frames import ConvertedArray
from pdd_stream.tables.formats.words import SAMPLE, doubt_about
from pdd_stream.tables.sources import OTHER, TEXT, Batch, Field, Source, as_text, spread
from pdd_stream.tables.stamps import Stamp

# What a column's reader holds at most: a page and a dictionary, each as stored and as decoded.
COLUMN_MEMORY = 4 * WINDOW


def open_arrow(data: Any) -> Source:
    table = pa.table(data)
    fields = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        field = _field(name, column.type, column.slice(0, SAMPLE), "the Arrow table")
        field.nullable = bool(column.null_count) or _is_list(column.type)
        field.array = ConvertedArray(column, field.dtype, _converter(field, name))
        field.array.shape += (field.width,)
        fields.append(field)
    _set_index_aside(fields, table.schema)
    return Source("Arrow table", fields, len(table))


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
                field = _field(name, kind, self._top(file, name, kind), path)
                leaves = (
                    [name]
                    if name in stored
                    else [one for one in stored if one.startswith(f"{name}.")]
                )
                self.columns[field] = name
                self.needs[field] = sum(min(4 * stored[one][0], COLUMN_MEMORY) for one in leaves)
                field.nullable = any(stored[one][1] for one in leaves)
        super().__init__("Parquet file", list(self.columns), metadata.num_rows)
        _set_index_aside(self.fields, schema)

    def _top(self, file: pq.ParquetFile, name: str, kind: pa.DataType) -> pa.Array:
        """Read the first values of a column, where its type alone does not say how to read it."""
        if _is_list(kind) or _is_text(kind):
            rows = 16 if _is_list(kind) else SAMPLE
            for batch in file.iter_batches(rows, columns=[name], use_threads=False):
                if batch.column(name).null_count < len(batch) or _is_text(kind):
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
            reason = " ".join(str(error).split())
            raise InputError(
                f"{self.path} cannot be read as Parquet ({reason}); use a good copy."
            ) from error

    def access(self, fields: Sequence[Field]) -> str:
        return "read page by page"

    def least_memory(self, fields: Sequence[Field]) -> int:
        return 8 * WINDOW + sum(self.needs[field] for field in fields)

    def batches(self, fields: Sequence[Field], rows: int, memory: int) -> Iterator[Batch]:
        names = [self.columns[field] for field in fields]
        size = max(2 * WINDOW, (memory - self.least_memory(fields)) // 8)
        rows = min(rows, max(1, size // (8 * sum(field.width for field in fields))))
        with self._opened() as file:
            for group in range(file.num_row_groups):
                for batch in file.iter_batches(rows, [group], names, use_threads=False):
                    yield {
                        field: _converter(field, name)(batch.column(name))
                        for field, name in zip(fields, names, strict=True)
                    }
                    pa.default_memory_pool().release_unused()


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


def _set_index_aside(fields: list[Field], schema: pa.Schema) -> None:
    """Keep a frame's index, which pandas stores as a column, from becoming a feature."""
    stored = (schema.pandas_metadata or {}).get("index_columns", [])
    for field, name in zip(fields, schema.names, strict=True):
        field.side = name in stored
        if name == "__index_level_0__":
            field.names = ["index"]


def _is_list(kind: pa.DataType) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _is_text(kind: pa.DataType) -> bool:
    return types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)


def _dtype(kind: pa.DataType) -> np.dtype:
    if types.is_dictionary(kind):
        return _dtype(kind.value_type)
    if types.is_boolean(kind):
        return np.dtype(bool)
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return np.dtype(f"{letter}{kind.bit_width // 8}")
    if types.is_decimal(kind):
        return np.dtype(np.float64)
    if types.is_timestamp(kind) or types.is_duration(kind):
        return np.dtype(f"{'M' if types.is_timestamp(kind) else 'm'}8[{kind.unit}]")
    if types.is_date(kind):
        return np.dtype("M8[D]")
    return TEXT if _is_text(kind) or types.is_binary(kind) or types.is_time(kind) else OTHER


def _field(name: str, kind: pa.DataType, top: Any, label: str) -> Field:
    if _is_list(kind):
        lengths = pc.list_value_length(top).drop_null()
        width = lengths[0].as_py() if len(lengths) else 0
        dtype = _dtype(kind.value_type)
        if width and dtype.kind in "biuf":
            return Field(spread(name, (width,)), width, dtype)
    field = Field([name], 1, _dtype(kind), label=types.is_dictionary(kind))
    if _is_text(kind):
        field.doubt = doubt_about(top.drop_null().to_pylist(), name, label)
    return field


def _converter(field: Field, name: str) -> Callable[[Any], np.ndarray]:
    return partial(_to_numpy, dtype=field.dtype, width=field.width, name=name)


def _to_numpy(column: Any, dtype: np.dtype, width: int, name: str) -> np.ndarray:
    """Return (rows, width) values, masked where they are null."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if _is_list(column.type):
        if pc.any(pc.not_equal(pc.list_value_length(column), width)).as_py():
            raise InputError(
                f"The lists in column {name!r} differ in length; repair or exclude it."
            )
        values = _to_numpy(column.flatten(), dtype, 1, name).reshape(-1, width)
        if not column.null_count:
            return values
        rows = np.ma.masked_all((len(column), width), dtype)
        rows[as_numpy(column.is_valid())] = values
        return rows
    if types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if dtype == TEXT:
        return as_text(np.array(column.to_pylist(), object))[:, None]
    if types.is_decimal(column.type):
        # Through text, because Arrow's direct cast is not correctly rounded.
        column = column.cast(pa.string()).cast(pa.float64())
    if dtype.kind in "Mmf" or not column.null_count:
        return as_numpy(column).astype(dtype, copy=False)[:, None]
    values = as_numpy(column.fill_null(False if dtype.kind == "b" else 0))
    return np.ma.MaskedArray(values, as_numpy(column.is_null()))[:, None]


def as_numpy(column: pa.Array) -> np.ndarray:
    return column.to_numpy(zero_copy_only=False)
