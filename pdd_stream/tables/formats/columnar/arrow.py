"""Arrow and polars tables, and Arrow's types as fields."""

import ast
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.host.python_parser import PYTHON_PARSER
from pdd_stream.tables.arrays.lazy import ConvertedArray
from pdd_stream.tables.arrays.rows import RowArray
from pdd_stream.tables.columns.fields import (
    OTHER,
    SAMPLE,
    TEXT,
    Field,
    Role,
    Source,
    as_text,
    column_name,
    spread,
    uneven_lists,
)
from pdd_stream.tables.columns.words import doubt_about

TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())


def open_arrow(data: Any) -> Source:
    try:
        table = pa.table(data)
    except pa.ArrowException as error:
        raise InputError(f"Arrow cannot hold this table ({error}); drop that column.") from error
    columns = zip(table.column_names, table.columns, strict=True)
    fields = [memory_field(name, column, "the Arrow table") for name, column in columns]
    for name, numbers in follow_pandas(fields, table.schema, len(table)).items():
        array = _ArrowColumn(numbers, np.dtype(np.int64), np.asarray)
        fields.append(Field([name], 1, array.dtype, array, side=True))
    return Source("Arrow table", fields, len(table))


class _ArrowColumn(ConvertedArray):
    # Arrow's own take would join all the chunks first, and does not know text views.
    gather = RowArray.gather


def memory_field(name: str, column: pa.ChunkedArray, label: str) -> Field:
    width, top = 0, column.slice(0, SAMPLE)
    if is_list(column.type):
        width = next((len(cell) for cell in column if cell.is_valid), 0)
    field = arrow_field(name, column.type, width)
    field.nullable = bool(column.null_count) or is_list(column.type)
    if column.type in TEXT_TYPES:
        field.doubt = doubt_about(_to_numpy(top, TEXT, 1, name).ravel().tolist(), name, label)
    for one in filter(None, (field, field.exact)):
        one.array = _ArrowColumn(column, one.dtype, converter(one, name))
        one.array.shape += (one.width,)
    return field


def follow_pandas(fields: list[Field], schema: pa.Schema, rows: int) -> dict[str, range]:
    """Apply what pandas noted about its frame, and return an index that it kept as a range."""
    notes = schema.pandas_metadata or {}
    index = notes.get("index_columns", [])
    columns = {one.get("field_name"): one for one in notes.get("columns", [])}
    for field, name in zip(fields, schema.names, strict=True):
        field.side, noted = name in index, columns.get(name, {})
        if noted.get("pandas_type") == "categorical" and field.numeric:
            field.hint = Role.CATEGORY
        if str(noted.get("numpy_type")).startswith("period"):
            field.hint = Role.TIME
        if name == "__index_level_0__":
            field.names, field.hint = ["index"], None if field.side else Role.ROW_NUMBER
        elif len(notes.get("column_indexes", ())) > 1 and field.width == 1 and name[:1] == "(":
            with suppress(ValueError, SyntaxError), PYTHON_PARSER:
                field.names = [column_name(ast.literal_eval(name))]
    ranges = {
        str(one["name"] or "index"): range(one["start"], one["stop"], one["step"])
        for one in index
        if isinstance(one, dict)
    }
    # The note outlives a slice or a filter of the table.
    return {name: numbers for name, numbers in ranges.items() if len(numbers) == rows}


def is_list(kind: pa.DataType) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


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
    spelt = not types.is_nested(kind) and ("binary" in str(kind) or "uuid" in str(kind))
    return TEXT if kind in TEXT_TYPES or types.is_time(kind) or spelt else OTHER


def arrow_field(name: str, kind: pa.DataType, width: int) -> Field:
    """Return the field for a type. `width` is the length of its lists, if it has any."""
    if width and _dtype(kind.value_type).kind in "biuf":
        return Field(spread(name, (width,)), width, _dtype(kind.value_type))
    if types.is_null(kind):
        # Left out, unless another shard or the model has values for it.
        return Field([name], 1, np.dtype(float), blank=True, hint=Role.OTHER)
    field = Field([name], 1, _dtype(kind))
    if types.is_dictionary(kind):
        field.hint, kind = None if field.dtype.kind in "Mm" else Role.CATEGORY, kind.value_type
    field.hint = Role.TIME if types.is_time(kind) else field.hint
    field.utc = types.is_timestamp(kind) and kind.tz is not None
    field.exact = Field([name], 1, TEXT) if types.is_decimal(kind) else None
    return field


def converter(field: Field, name: str) -> "partial[np.ndarray]":
    return partial(_to_numpy, dtype=field.dtype, width=field.width, name=name)


def _to_numpy(column: Any, dtype: np.dtype, width: int, name: str) -> np.ndarray:
    """Return (rows, width) values, masked where they are null."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if is_list(column.type):
        if pc.any(pc.not_equal(pc.list_value_length(column), width)).as_py():
            raise uneven_lists(name)
        values = _to_numpy(column.flatten(), dtype, 1, name).reshape(-1, width)
        if not column.null_count:
            return values
        rows = np.ma.masked_all((len(column), width), dtype)
        rows[np.asarray(column.is_valid())] = values
        return rows
    if types.is_dictionary(column.type):
        known = column.dictionary
        known = known.cast(pa.large_string()) if types.is_string_view(known.type) else known
        column = known.take(column.indices)
    if column.type in TEXT_TYPES:
        return as_text(np.asarray(column))[:, None]
    if dtype == TEXT:
        return as_text(np.array(column.to_pylist(), object))[:, None]
    if types.is_decimal(column.type) or types.is_null(column.type):
        # Through text, because Arrow's direct cast of decimals is not correctly rounded.
        column = column.cast(pa.string()).cast(pa.float64())
    if dtype.kind in "Mmf" or not column.null_count:
        return np.asarray(column).astype(dtype, copy=False)[:, None]
    values = np.asarray(column.fill_null(False if dtype.kind == "b" else 0))
    return np.ma.MaskedArray(values, np.asarray(column.is_null()))[:, None]
