"""Frames: named columns in memory, from pandas, Arrow, Polars, a dict, or a list of records.

Each of these is only taken apart into its columns. `open_column` then looks at nothing but how a
column is stored, so the same values are read alike whichever library holds them. They are
converted a slice at a time.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from decimal import Decimal
from functools import partial
from itertools import groupby, islice
from numbers import Integral, Real
from operator import length_hint
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError, optional_module
from pdd_stream.tables.arrays import WINDOW, ConvertedArray, MemoryArray, RangeArray, RowArray
from pdd_stream.tables.readers.encodings import decode_categories
from pdd_stream.tables.source import (
    LISTS_SAMPLED,
    OTHER,
    SAMPLE,
    TEXT,
    Field,
    Pick,
    Role,
    Source,
    as_text,
    column_name,
    find_vector_length,
    is_a,
    is_null,
    make_fields,
    name_members,
    uneven_lists_error,
)
from pdd_stream.tables.spec import ReadSpec
from pdd_stream.tables.times import parse_time
from pdd_stream.tables.values import find_parse_error

NUMBERS = Real | Decimal | np.bool_
# A column's name, or its place if the columns have no names.
Label = str | int
# A frame of one type with at most this many values is copied whole, which is quicker.
MAX_COPIED_VALUES = 1 << 17


class FrameSource(Source):
    """Columns in memory, of which some may hold Python objects.

    `originals` is what they came from: a pandas frame, an Arrow table, or a list that has a label
    and the cells for each column. It is None if the fields hold all there is.
    """

    def __init__(self, kind: str, fields: list[Field], rows: int, originals: Any) -> None:
        super().__init__(kind, fields, rows)
        self.originals = originals

    def as_ids(self, picks: Sequence[Pick]) -> list[Pick]:
        forms = [_find_exact_form(field) for field, _ in picks]
        pairs = zip(forms, super().as_ids(picks), strict=True)
        return [(form, 0) if form else pick for form, pick in pairs]

    def read_originals(self, memory: int) -> Iterator[Any] | None:
        if self.originals is None:
            return None
        from pdd_stream.tables.readers.arrow import slice_originals

        row_bytes = sum(8 * field.width if field.numeric else 256 for field in self.fields)
        step = max(1, WINDOW // max(1, row_bytes))
        starts = range(0, self.rows or 0, step)
        tables = (slice_originals(self.originals, slice(at, at + step)) for at in starts)
        return (batch for table in tables for batch in table.to_batches())


def open_pandas(frame: Any) -> FrameSource:
    """Open a data frame or a series. Its index is read only when it is asked for by name."""
    frame = frame.to_frame() if frame.ndim == 1 else frame
    fields, index = open_pandas_columns(frame), frame.index
    for level, name in enumerate(index.names):
        if name is None:
            name = "index" if index.nlevels == 1 else f"level_{level}"
        fields.append(open_column(index.get_level_values(level), column_name(name), side=True))
    return FrameSource("data frame", fields, len(frame), frame)


def open_pandas_columns(frame: Any) -> list[Field]:
    """Return the fields of a data frame without its index."""
    labels = frame.columns.tolist()
    is_named = labels != list(range(len(labels)))
    labels = list(map(column_name, labels)) if is_named else labels
    dtypes = set(frame.dtypes) if frame.size <= MAX_COPIED_VALUES else set()
    if len(dtypes) == 1:
        dtype = dtypes.pop()
        if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
            return make_fields(MemoryArray(frame.to_numpy()), labels if is_named else None)
    fields = []
    columns = zip((column for _, column in frame.items()), labels, strict=True)
    for sparse_type, run in groupby(columns, lambda pair: _get_sparse_type(pair[0].dtype)):
        if sparse_type is None:
            fields += [open_column(column, label) for column, label in run]
        else:
            sparse, names = zip(*run, strict=True)
            array = _SparseColumns([column.array for column in sparse])
            fields += make_fields(array, list(names) if is_named else None)
    return fields


def _get_sparse_type(dtype: Any) -> str | None:
    fill = getattr(dtype, "fill_value", None)
    return dtype.name if dtype.kind in "biuf" and isinstance(fill, NUMBERS) else None


class _SparseColumns(RowArray):
    """Sparse columns of one type from pandas, which is very slow to slice them."""

    seekable = True

    def __init__(self, columns: list[Any]) -> None:
        self.shape, self.fill = (len(columns[0]), len(columns)), columns[0].fill_value
        self.dtype = np.result_type(columns[0].dtype.subtype, self.fill)
        rows = [column.sp_index.to_int_index().indices.astype(np.int64) for column in columns]
        # The stored cells are numbered row by row, and kept in that order.
        cells = np.concatenate([row * len(columns) + at for at, row in enumerate(rows)])
        order = np.argsort(cells)
        self.cells = cells[order]
        self.values = np.concatenate([column.sp_values for column in columns])[order]

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.gather(np.arange(start, stop))

    def gather(self, rows: np.ndarray) -> np.ndarray:
        width = self.shape[1]
        low, high = np.searchsorted(self.cells, [rows * width, (rows + 1) * width])
        row = np.repeat(np.arange(len(rows)), high - low)
        entries = np.arange(len(row)) + (high - np.cumsum(high - low))[row]
        band = np.full((len(rows), width), self.fill, self.dtype)
        band[row, self.cells[entries] % width] = self.values[entries]
        return band


def open_arrow(frame: Any) -> Source:
    """Open an Arrow table, or a frame that exports one, as that of Polars does."""
    optional_module("pyarrow", "parquet", f"Reading a {type(frame).__name__}")
    from pdd_stream.tables.readers import arrow

    table = arrow.to_arrow_table(frame)
    fields = list(map(open_column, table.columns, table.column_names))
    ranges = arrow.apply_pandas_metadata(fields, table.schema, len(table))
    fields += [open_column(numbers, name, side=True) for name, numbers in ranges.items()]
    return FrameSource("Arrow table", fields, len(table), table)


def open_dict(columns: Mapping[Any, Any]) -> Source:
    """Open a dict of equally long columns."""
    if len({len(column) for column in columns.values()}) > 1:
        raise InputError(
            "The columns in the dict differ in length; give each a value for each row."
        )
    indexes = [column.index for column in columns.values() if is_a(column, "pandas", "Series")]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise InputError("The series in the dict differ in their index; join them in a data frame.")
    named = [(column_name(name), column) for name, column in columns.items()]
    return open_columns("dict of columns", named)


def open_columns(kind: str, columns: list[tuple[Any, Any]]) -> Source:
    """Open pairs of a label and a column, all of one length."""
    fields = [open_column(cells, label) for label, cells in columns]
    return FrameSource(kind, fields, len(columns[0][1]) if columns else 0, columns)


def open_records(
    names: Sequence[str] | None,
    rows: Sequence[Sequence[Any]],
    options: ReadSpec | None = None,
    index_fields: int = 0,
) -> Source:
    """Open rows of Python values. The first `index_fields` values of each are a frame's index."""
    labels: Sequence[Label] = range(len(rows[0]) if rows else 0) if names is None else names
    if any(len(row) != len(labels) for row in rows):
        raise InputError("The rows differ in length; give every row the same columns.")
    columns = list(zip(labels, list(zip(*rows, strict=True)) or [()] * len(labels), strict=True))
    roles = options.like.roles if options and options.like else {}
    fields, plain_names, plain_columns = [], [], []
    for place, (label, cells) in enumerate(columns):
        if isinstance(label, str) and roles.get(label) is Role.NUMBER and _are_plain(cells):
            plain_names.append(label)
            plain_columns.append(cells)
        else:
            fields.append(open_column(cells, label, side=place < index_fields))
    if plain_names:
        # A model's plain numbers share one field, since a field costs more than scoring a row.
        fields[:0] = make_fields(MemoryArray(np.array(plain_columns, float).T), plain_names)
    return FrameSource("event" if len(rows) == 1 else "list of events", fields, len(rows), columns)


def _are_plain(cells: Sequence[Any]) -> bool:
    return all(type(cell) in (float, int) and abs(cell) <= 2**53 for cell in cells)


def open_column(column: Any, label: Label, side: bool = False) -> Field:
    """Return a pandas series or index, an Arrow column, a NumPy array or a list as a field."""
    if isinstance(column, range) or type(column).__name__ == "RangeIndex":
        (field,) = make_fields(RangeArray(range(column.start, column.stop, column.step)))
    elif isinstance(column, list | tuple):
        field = _open_list(column, label)
    elif is_a(column, "pandas", "Series", "Index"):
        field = _open_series(column, label)
    elif hasattr(column, "__arrow_c_stream__") or hasattr(column, "__arrow_c_array__"):
        field = _open_arrow(column, label)
    else:
        field = _open_numpy(np.asanyarray(column), label)
    is_named = isinstance(label, str) or field.width > 1
    field.names, field.side = name_members(str(label), (field.width,)) if is_named else None, side
    return field


def _find_exact_form(field: Field) -> Field | None:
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
    (field,) = make_fields(MemoryArray(values))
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
                raise uneven_lists_error(label)
            rows[row] = cell
    return rows
