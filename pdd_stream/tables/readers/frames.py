"""Frames: named columns in memory, from pandas, Arrow, Polars, a dict, or a list of records.

Each of these is only taken apart here. `open_column` then reads all their columns alike.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError, optional_module
from pdd_stream.tables.arrays import WINDOW, MemoryArray, RowArray
from pdd_stream.tables.readers.columns import NUMBERS, Label, find_exact_form, open_column
from pdd_stream.tables.source import Field, Pick, Role, Source, column_name, fields_of, is_a
from pdd_stream.tables.spec import ReadSpec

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
        forms = [find_exact_form(field) for field, _ in picks]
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
            return fields_of(MemoryArray(frame.to_numpy()), labels if is_named else None)
    fields = []
    columns = zip((column for _, column in frame.items()), labels, strict=True)
    for sparse_type, run in groupby(columns, lambda pair: _get_sparse_type(pair[0].dtype)):
        if sparse_type is None:
            fields += [open_column(column, label) for column, label in run]
        else:
            sparse, names = zip(*run, strict=True)
            array = _SparseColumns([column.array for column in sparse])
            fields += fields_of(array, list(names) if is_named else None)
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
        fields[:0] = fields_of(MemoryArray(np.array(plain_columns, float).T), plain_names)
    return FrameSource("event" if len(rows) == 1 else "list of events", fields, len(rows), columns)


def _are_plain(cells: Sequence[Any]) -> bool:
    return all(type(cell) in (float, int) and abs(cell) <= 2**53 for cell in cells)
