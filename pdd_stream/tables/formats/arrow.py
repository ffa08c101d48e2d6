"""Arrow tables, and Arrow's types as fields."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.formats.frames import ConvertedArray
from pdd_stream.tables.formats.words import SAMPLE, doubt_about
from pdd_stream.tables.sources import OTHER, TEXT, Field, Role, Source, as_text, spread


def open_arrow(data: Any) -> Source:
    table = pa.table(data)
    fields = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        field = arrow_field(name, column.type, column.slice(0, SAMPLE), "the Arrow table")
        field.nullable = bool(column.null_count) or is_list(column.type)
        field.array = ConvertedArray(column, field.dtype, converter(field, name))
        field.array.shape += (field.width,)
        fields.append(field)
    set_index_aside(fields, table.schema)
    return Source("Arrow table", fields, len(table))


def set_index_aside(fields: list[Field], schema: pa.Schema) -> None:
    """Keep a frame's index, which pandas stores as a column, from becoming a feature."""
    stored = (schema.pandas_metadata or {}).get("index_columns", [])
    for field, name in zip(fields, schema.names, strict=True):
        field.side = name in stored
        if name == "__index_level_0__":
            field.names = ["index"]


def is_list(kind: pa.DataType) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def is_text(kind: pa.DataType) -> bool:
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
    return TEXT if is_text(kind) or types.is_binary(kind) or types.is_time(kind) else OTHER


def arrow_field(name: str, kind: pa.DataType, top: Any, label: str) -> Field:
    if is_list(kind):
        lengths = pc.list_value_length(top).drop_null()
        width = lengths[0].as_py() if len(lengths) else 0
        dtype = _dtype(kind.value_type)
        if width and dtype.kind in "biuf":
            return Field(spread(name, (width,)), width, dtype)
    field = Field(
        [name], 1, _dtype(kind), hint=Role.CATEGORY if types.is_dictionary(kind) else None
    )
    if is_text(kind):
        field.doubt = doubt_about(top.drop_null().to_pylist(), name, label)
    return field


def converter(field: Field, name: str) -> Callable[[Any], np.ndarray]:
    return partial(_to_numpy, dtype=field.dtype, width=field.width, name=name)


def _to_numpy(column: Any, dtype: np.dtype, width: int, name: str) -> np.ndarray:
    """Return (rows, width) values, masked where they are null."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if is_list(column.type):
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
