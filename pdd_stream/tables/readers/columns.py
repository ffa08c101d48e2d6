"""One column in memory as a field, whichever library holds it.

Only the way in which the values are stored matters here, so the same values are read alike from a
pandas frame, an Arrow table, a dict or a list of events. They are converted a slice at a time.
"""

from collections.abc import Callable, Sequence
from datetime import date
from decimal import Decimal
from functools import partial
from itertools import islice
from numbers import Integral, Real
from operator import length_hint
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError, optional_module
from pdd_stream.tables.arrays import ConvertedArray, MemoryArray, RangeArray, RowArray
from pdd_stream.tables.readers.encodings import decode_categories
from pdd_stream.tables.source import (
    LISTS_SAMPLED,
    OTHER,
    SAMPLE,
    TEXT,
    Field,
    Role,
    as_text,
    fields_of,
    find_vector_length,
    is_a,
    is_null,
    spread,
    uneven_lists,
)
from pdd_stream.tables.times import parse_time
from pdd_stream.tables.values import find_parse_error

NUMBERS = Real | Decimal | np.bool_
# A column's name, or its place if the columns have no names.
Label = str | int


def open_column(column: Any, label: Label, side: bool = False) -> Field:
    """Return a pandas series or index, an Arrow column, a NumPy array or a list as a field."""
    if isinstance(column, range) or type(column).__name__ == "RangeIndex":
        (field,) = fields_of(RangeArray(range(column.start, column.stop, column.step)))
    elif isinstance(column, list | tuple):
        field = _open_list(column, label)
    elif is_a(column, "pandas", "Series", "Index"):
        field = _open_series(column, label)
    elif hasattr(column, "__arrow_c_stream__") or hasattr(column, "__arrow_c_array__"):
        field = _open_arrow(column, label)
    else:
        field = _open_numpy(np.asanyarray(column), label)
    is_named = isinstance(label, str) or field.width > 1
    field.names, field.side = spread(str(label), (field.width,)) if is_named else None, side
    return field


def find_exact_form(field: Field) -> Field | None:
    """Return a column of Python numbers in a type that alters none, if float64 is not that type.

    This looks at every cell, so it is done only for the columns that are ids.
    """
    cells = getattr(field.array, "column", None)
    if not (isinstance(cells, np.ndarray) and field.numeric and field.width == 1):
        return None
    kinds = {type(cell) for cell in cells if not is_null(cell)}
    exact = _make_field(cells, TEXT, _to_text)
    if all(issubclass(kind, Integral | np.bool_) for kind in kinds):
        if all(is_null(cell) or -(2**63) <= int(cell) < 2**63 for cell in cells):
            dtype = np.dtype(bool if kinds <= {bool, np.bool_} else np.int64)
            exact = _make_field(cells, dtype, partial(_to_masked, dtype))
            exact.nullable = True
    elif all(issubclass(kind, Real) for kind in kinds):
        return None
    exact.names = field.names
    return exact


def _make_field(cells: Any, dtype: np.dtype, convert: Callable[..., np.ndarray]) -> Field:
    return Field(None, 1, dtype, ConvertedArray(cells, dtype, convert))


def _open_numpy(values: np.ndarray, label: Label) -> Field:
    if values.dtype.kind == "O" and values.ndim == 1:
        return _open_objects(values, label)
    if values.dtype.names:
        raise InputError(f"Column {label!r} holds records; give each of their members as a column.")
    (field,) = fields_of(MemoryArray(values))
    field.nullable = np.ma.isMaskedArray(values)
    return field


class _ArrowArray(ConvertedArray):
    # Arrow's own take would join all the chunks first, and does not know text views.
    gather = RowArray.gather


def _open_arrow(column: Any, label: Label) -> Field:
    pa = optional_module("pyarrow", "parquet", f"Reading a {type(column).__name__}")
    from pdd_stream.tables.readers import arrow

    column = column if isinstance(column, pa.ChunkedArray | pa.Array) else pa.chunked_array(column)
    holds_lists = arrow.is_list(column.type)
    list_length = arrow.measure_lists(column) if holds_lists else 0
    field = arrow.make_field(str(label), column.type, list_length)
    field.nullable = bool(column.null_count) or holds_lists
    if column.type in arrow.TEXT_TYPES:
        cells = as_text(column[:SAMPLE]).tolist()
        field.parse_error = find_parse_error(cells, str(label), "the data frame")
    for form in filter(None, (field, field.exact)):
        assert form.decode is not None
        form.array, form.decode = _ArrowArray(column, form.dtype, form.decode, (form.width,)), None
    return field


def _open_series(column: Any, label: Label) -> Field:
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        return _open_numpy(column.to_numpy(), label)
    if hasattr(dtype, "pyarrow_dtype"):
        return _open_arrow(column.array.__arrow_array__(), label)
    if dtype.name == "category":
        return _open_categorical(column.array.codes, dtype.categories, label)
    if dtype.kind in "biuf":
        plain = np.dtype(getattr(dtype, "numpy_dtype", None) or dtype.subtype)
        field = _make_field(column.array, plain, partial(_to_masked, plain))
        field.nullable = column.hasnans
    elif dtype.kind == "M":
        plain = np.dtype(f"M8[{getattr(dtype, 'unit', 'ns')}]")
        field = _make_field(column.array, plain, partial(np.asarray, dtype=plain))
        field.utc = hasattr(dtype, "tz")
    else:
        field = _make_field(column.array, TEXT, _to_text)
        cells = _to_text(column.array[:SAMPLE]).tolist()
        field.parse_error = find_parse_error(cells, label, "the data frame")
        field.hint = Role.TIME if dtype.name.startswith("period") else None
    return field


def _open_categorical(codes: np.ndarray, categories: Any, label: Label) -> Field:
    labels = open_column(categories, label)
    is_typed = categories.dtype.kind in "biufMm"
    values = labels.array.read(0, len(categories)) if is_typed and labels.array else None
    field = Field(None, 1, labels.dtype, MemoryArray(codes), utc=labels.utc)
    decode_categories(field, _to_text(categories) if values is None else np.asarray(values))
    return field


def _open_list(cells: Sequence[Any], label: Label) -> Field:
    """Give a list of Python values a NumPy type if they share one."""
    kinds = set(map(type, cells))
    all_floats = all(issubclass(kind, float | np.number) for kind in kinds)
    if cells and (all_floats or all(issubclass(kind, int) for kind in kinds)):
        values = np.array(cells)
        # Integers that fit no single type would be rounded to floats.
        if all_floats or values.dtype.kind != "f":
            return _open_numpy(values, label)
    if any(issubclass(kind, date | np.datetime64) for kind in kinds):
        present = {row: cell for row, cell in enumerate(cells) if not is_null(cell)}
        if present and all(isinstance(cell, date | np.datetime64) for cell in present.values()):
            return _open_times(present, len(cells), label)
    return _open_objects(np.fromiter(cells, object, len(cells)), label)


def _open_times(present: dict[int, Any], rows: int, label: Label) -> Field:
    parsed, zoned = zip(*map(parse_time, present.values()), strict=True)
    if len(set(zoned)) > 1:
        raise InputError(f"Column {label!r} has times with and without a zone; give all a zone.")
    values = np.array(parsed)
    times = np.full(rows, "NaT", values.dtype)
    times[list(present)] = values
    return Field(None, 1, times.dtype, MemoryArray(times), utc=zoned[0])


def _open_objects(cells: np.ndarray, label: Label) -> Field:
    """Judge a column of objects by its first values that are not missing."""
    sample = list(islice((cell for cell in cells if not is_null(cell)), SAMPLE))
    if sample and all(isinstance(cell, np.ndarray | list) for cell in sample):
        first = np.asarray(sample[0], object)
        is_numeric = all(isinstance(value, NUMBERS) or is_null(value) for value in first.flat)
        width = find_vector_length([length_hint(cell) for cell in sample[:LISTS_SAMPLED]])
        if first.ndim != 1 or not width or not is_numeric:
            return Field(None, 1, OTHER)
        field = _make_field(cells, np.dtype(float), partial(_to_vectors, width, label))
        field.width = width
    elif 2 * sum(isinstance(cell, NUMBERS) for cell in sample) < len(sample):
        field = _make_field(cells, TEXT, _to_text)
        field.parse_error = find_parse_error(list(map(str, sample)), label, "the input")
    else:
        field = _make_field(cells, np.dtype(float), partial(_to_floats, label))
        field.blank = not sample
        # A named column without values is left out, unless other rows show what it holds.
        field.hint = Role.OTHER if field.blank and isinstance(label, str) else None
    return field


def _to_masked(dtype: np.dtype, part: Any) -> np.ndarray:
    missing = part.isna() if hasattr(part, "isna") else np.fromiter(map(is_null, part), bool)
    values = np.zeros(len(part), dtype)
    values[~missing] = np.asarray(part[~missing], dtype)
    return np.ma.MaskedArray(values, missing)


def _to_text(part: Any) -> np.ndarray:
    cells = np.array(part, object)
    cells[np.fromiter(map(is_null, cells), bool)] = None
    return as_text(cells)


def _to_floats(label: Label, part: np.ndarray) -> np.ndarray:
    for cell in part:
        if not (isinstance(cell, NUMBERS) or is_null(cell)):
            raise InputError(
                f"Column {label!r} holds {cell!r} among its numbers; repair or exclude it."
            )
        if isinstance(cell, Integral) and (abs(int(cell)) >> 1023 or float(cell) != int(cell)):
            raise InputError(
                f"Column {label!r} holds {cell}, which float64 cannot hold exactly; "
                "exclude that column, or convert it yourself."
            )
    return np.array([np.nan if is_null(cell) else float(cell) for cell in part])


def _to_vectors(width: int, label: Label, part: np.ndarray) -> np.ndarray:
    """Spread a column with a vector in each cell, such as embeddings, over several columns."""
    rows = np.full((len(part), width), np.nan)
    for row, cell in enumerate(part):
        if not is_null(cell):
            if np.shape(cell) != (width,):
                raise uneven_lists(label)
            rows[row] = cell
    return rows
