"""Arrow columns as fields, in memory or from a Parquet file, and a frame's own rows as Arrow."""

import ast
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.parallel import PYTHON_PARSER
from pdd_stream.tables.readers.encodings import decode_periods
from pdd_stream.tables.source import (
    LISTS_SAMPLED,
    OTHER,
    TEXT,
    Field,
    Role,
    as_text,
    column_name,
    find_vector_length,
    is_a,
    is_null,
    name_members,
    uneven_lists_error,
)

TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


def make_field(name: str, arrow_type: pa.DataType, list_length: int) -> Field:
    """Return the field of a column, whose `decode` takes any slice of the Arrow column.

    `list_length` is 0 unless the column holds lists of one length.
    """
    plain = get_plain_type(arrow_type)
    if list_length and _find_dtype(plain.value_type).kind in "biuf":
        names, dtype = name_members(name, (list_length,)), _find_dtype(plain.value_type)
        return Field(names, list_length, dtype, decode=partial(_to_vectors, list_length, name))
    field = Field([name], 1, _find_dtype(plain), decode=_to_numpy)
    if types.is_null(plain):
        # This is left out, unless another file or the model has values for it.
        field.dtype, field.blank, field.hint = np.dtype(float), True, Role.OTHER
    if types.is_dictionary(plain):
        field.hint = None if field.dtype.kind in "Mm" else Role.CATEGORY
        plain = plain.value_type
    if types.is_time(plain):
        field.hint = Role.TIME
    if types.is_decimal(plain):
        field.exact = Field([name], 1, TEXT, decode=_to_text)
    field.utc = types.is_timestamp(plain) and plain.tz is not None
    return field


def get_plain_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return the type that holds the values of an extension type, such as a tensor's list."""
    # The bytes of a UUID are kept in their type, which spells them as text.
    if not isinstance(arrow_type, pa.BaseExtensionType) or "uuid" in arrow_type.extension_name:
        return arrow_type
    return pa.bool_() if arrow_type.extension_name == "arrow.bool8" else arrow_type.storage_type


def is_list(arrow_type: pa.DataType) -> bool:
    return isinstance(get_plain_type(arrow_type), _LIST_TYPES)


def measure_lists(cells: Iterable[pa.Scalar]) -> int:
    """Return the length of a column's first lists, or 0 if they have no common one."""
    lengths = (len(getattr(cell, "value", cell)) for cell in cells if cell.is_valid)
    return find_vector_length(list(islice(lengths, LISTS_SAMPLED)))


def _find_dtype(arrow_type: pa.DataType) -> np.dtype:
    plain = get_plain_type(arrow_type)
    if types.is_dictionary(plain):
        return _find_dtype(plain.value_type)
    if types.is_boolean(plain):
        return np.dtype(bool)
    if types.is_integer(plain) or types.is_floating(plain):
        kind = "f" if types.is_floating(plain) else "i" if types.is_signed_integer(plain) else "u"
        return np.dtype(f"{kind}{plain.bit_width // 8}")
    if types.is_decimal(plain):
        return np.dtype(np.float64)
    if types.is_timestamp(plain) or types.is_duration(plain):
        return np.dtype(f"{'M' if types.is_timestamp(plain) else 'm'}8[{plain.unit}]")
    if types.is_date(plain):
        return np.dtype("M8[D]")
    is_bytes = not types.is_nested(plain) and ("binary" in str(plain) or "uuid" in str(plain))
    return TEXT if plain in TEXT_TYPES or types.is_time(plain) or is_bytes else OTHER


def _to_plain_array(column: Any) -> pa.Array:
    """Return a column in one piece, without its extension type or its dictionary."""
    if isinstance(column, pa.ChunkedArray):
        # Arrow fails to join an empty chunk that has come through its C interface.
        column = pa.concat_arrays(list(filter(len, column.chunks)) or [pa.nulls(0, column.type)])
    if isinstance(column, pa.ExtensionArray) and get_plain_type(column.type) != column.type:
        column = column.storage.cast(get_plain_type(column.type))
    if not types.is_dictionary(column.type):
        return column
    labels = column.dictionary
    labels = labels.cast(pa.large_string()) if types.is_string_view(labels.type) else labels
    return labels.take(column.indices)


def _to_numpy(column: Any) -> np.ndarray:
    """Return a column of single values. A null is NaN, NaT or "", and else masked."""
    column = _to_plain_array(column)
    if types.is_decimal(column.type) or types.is_null(column.type):
        # This goes through text, because Arrow's direct cast of decimals is not correctly rounded.
        column = column.cast(pa.string()).cast(pa.float64())
    dtype = _find_dtype(column.type)
    if dtype == TEXT:
        return _to_text(column)
    if dtype.kind in "Mmf" or not column.null_count:
        return np.asarray(column).astype(dtype, copy=False)
    values = np.asarray(column.fill_null(False if dtype.kind == "b" else 0))
    return np.ma.MaskedArray(values, np.asarray(column.is_null()))


def _to_text(column: Any) -> np.ndarray:
    column = _to_plain_array(column)
    return as_text(column if column.type in TEXT_TYPES else np.array(column.to_pylist(), object))


def _to_vectors(width: int, name: str, column: Any) -> np.ndarray:
    column = _to_plain_array(column)
    if pc.any(pc.not_equal(pc.list_value_length(column), width)).as_py():
        raise uneven_lists_error(name)
    values = _to_numpy(column.flatten()).reshape(-1, width)
    if not column.null_count:
        return values
    rows = np.ma.masked_all((len(column), width), values.dtype)
    rows[np.asarray(column.is_valid())] = values
    return rows


def apply_pandas_metadata(fields: list[Field], schema: pa.Schema, rows: int) -> dict[str, range]:
    """Apply what pandas noted about its frame, and return the index if it was kept as a range."""
    metadata = schema.pandas_metadata or {}
    index = metadata.get("index_columns", [])
    columns = {column.get("field_name"): column for column in metadata.get("columns", [])}
    has_levels = len(metadata.get("column_indexes", ())) > 1
    for field, name in zip(fields, schema.names, strict=True):
        field.side, noted = name in index, columns.get(name, {})
        if noted.get("pandas_type") == "categorical" and field.numeric:
            field.hint = Role.CATEGORY
        if str(noted.get("numpy_type")).startswith("period[") and field.numeric:
            decode_periods(field, noted["numpy_type"])
        if name == "__index_level_0__":
            field.names, field.hint = ["index"], None if field.side else Role.ROW_NUMBER
        elif has_levels and field.width == 1 and name.startswith("("):
            with suppress(ValueError, SyntaxError), PYTHON_PARSER:
                field.names = [column_name(ast.literal_eval(name))]
    ranges = {
        str(level["name"] or "index"): range(level["start"], level["stop"], level["step"])
        for level in index
        if isinstance(level, dict)
    }
    # The metadata outlives a slice or a filter of the table.
    return {name: numbers for name, numbers in ranges.items() if len(numbers) == rows}


def to_arrow_table(frame: Any) -> pa.Table:
    """Return an Arrow table for a frame of any library that exports one, such as Polars."""
    try:
        return pa.table(frame)
    except pa.ArrowException as error:
        raise InputError(f"Arrow cannot hold this table ({error}); drop that column.") from error


def slice_originals(originals: Any, rows: slice) -> pa.Table:
    """Return some rows of the `originals` of a `FrameSource`, with their values and types."""
    if isinstance(originals, pa.Table):
        return originals[rows]
    if isinstance(originals, list):
        columns = [_to_arrow(getattr(cells, "iloc", cells)[rows]) for _, cells in originals]
        return pa.table(columns, [name_original(label) for label, _ in originals])
    return _convert_pandas(originals.iloc[rows].copy(deep=False))


def name_original(label: str | int) -> str:
    """Return the name of a column among the original rows, which one without a name needs too."""
    return label if isinstance(label, str) else f"column{label}"


def _convert_pandas(frame: Any) -> pa.Table:
    """Convert a frame, after replacing in place the names and the columns that Arrow refuses."""
    labels, names = frame.columns.tolist(), list[str]()
    for name in map(name_original if labels == list(range(len(labels))) else column_name, labels):
        while name in names:
            name += ".1"
        names.append(name)
    frame.columns = names
    for place, dtype in enumerate(frame.dtypes):
        is_unusual = dtype.kind in "Oc" or hasattr(dtype, "fill_value") or str(dtype)[0] == ">"
        if is_unusual and _try_arrow(frame.iloc[:, place]) is None:
            frame.isetitem(place, _to_arrow(frame.iloc[:, place]).to_numpy(zero_copy_only=False))
    if frame.index.nlevels == 1 and _try_arrow(frame.index) is None:
        frame.index = frame.index.astype(str)
    has_index = frame.index.name is not None or not is_a(frame.index, "pandas", "RangeIndex")
    return pa.Table.from_pandas(frame, preserve_index=has_index, nthreads=1)


def _try_arrow(cells: Any) -> Any:
    with suppress(pa.ArrowException, ValueError, TypeError, OverflowError):
        return pa.array(cells, from_pandas=True)
    return None


def _to_arrow(cells: Any) -> Any:
    """Return any column as Arrow holds it, or as text if it cannot, as with words among numbers."""
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    column = pa.chunked_array(cells) if is_a(cells, "polars", "Series") else _try_arrow(cells)
    if column is None and hasattr(cells, "tolist"):  # sparse, in another byte order, or vectors
        column = _try_arrow(cells.tolist())
    if column is not None:
        return column
    objects = np.fromiter(cells, object)
    missing = np.fromiter(map(is_null, objects), bool)
    return pa.array(as_text(objects).tolist(), pa.string(), missing)
