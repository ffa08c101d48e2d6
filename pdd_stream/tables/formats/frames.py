"""pandas frames, and NumPy arrays whose cells are Python objects."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from itertools import groupby, islice
from numbers import Integral, Real
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays.lazy import ConvertedArray
from pdd_stream.tables.arrays.rows import MemoryArray
from pdd_stream.tables.arrays.sparse import SparseColumns
from pdd_stream.tables.columns.fields import (
    OTHER,
    SAMPLE,
    TEXT,
    Field,
    Pick,
    Role,
    Source,
    as_text,
    column_name,
    fields_of,
    spread,
    uneven_lists,
)
from pdd_stream.tables.columns.packing import Categories
from pdd_stream.tables.columns.words import doubt_about

# A frame of one type with at most this many values is copied whole, which is quicker.
SMALL = 1 << 17
NUMBERS = Real | Decimal | np.bool_

Names = Sequence[str] | None


class FrameSource(Source):
    def as_id(self, field: Field, at: int) -> Pick:
        """Keep a column of objects exact, in a type that only all its cells can tell."""
        cells = getattr(field.array, "column", None)
        if not (isinstance(cells, np.ndarray) and field.numeric and field.width == 1):
            return super().as_id(field, at)
        kinds = {type(cell) for cell in cells if not _is_missing(cell)}
        dtype = np.dtype(bool if kinds <= {bool, np.bool_} else np.int64)
        if all(issubclass(kind, Integral | np.bool_) for kind in kinds):
            if all(_is_missing(cell) or -(2**63) <= cell < 2**63 for cell in cells):
                return _converted(field.names, cells, dtype, partial(_masked, dtype=dtype), True), 0
        elif all(issubclass(kind, Real) for kind in kinds):
            return field, at
        return _converted(field.names, cells, TEXT, _text), 0


def open_frame(frame: Any) -> Source:
    frame = frame.to_frame() if frame.ndim == 1 else frame
    labels = frame.columns.tolist()
    names = None if labels == list(range(len(labels))) else [column_name(one) for one in labels]
    dtypes = set(frame.dtypes) if frame.size <= SMALL else set()
    if len(dtypes) == 1 and isinstance(dtype := dtypes.pop(), np.dtype) and dtype.kind in "biuf":
        fields = fields_of(MemoryArray(frame.to_numpy()), names)
    else:
        fields, columns = [], [column for _, column in frame.items()]
        for sparse, group in groupby(range(len(columns)), lambda at: _sparse_type(columns[at])):
            run = list(group)
            if sparse is None:
                fields += [column_field(columns[at], names and [names[at]], at) for at in run]
            else:
                array = SparseColumns([columns[at].array for at in run])
                fields += fields_of(array, names and [names[at] for at in run])
    for level, name in enumerate(frame.index.names):
        default = "index" if frame.index.nlevels == 1 else f"level_{level}"
        name = default if name is None else column_name(name)
        fields.append(column_field(frame.index.get_level_values(level), [name]))
        fields[-1].side = True
    return FrameSource("data frame", fields, len(frame))


def open_objects(array: np.ndarray) -> Source:
    columns = array.reshape(len(array), -1).T
    return FrameSource(
        "array", [_objects(one, None, at) for at, one in enumerate(columns)], len(array)
    )


def _sparse_type(column: Any) -> Any:
    fill = getattr(column.dtype, "fill_value", "")
    return column.dtype.name if column.dtype.kind in "biuf" and isinstance(fill, NUMBERS) else None


def _converted(
    names: Names, cells: Any, dtype: np.dtype, convert: Callable[..., Any], nullable: bool = False
) -> Field:
    return Field(names, 1, dtype, ConvertedArray(cells, dtype, convert), nullable=nullable)


def column_field(column: Any, names: Names, place: int = 0) -> Field:
    """Return a Series or an Index as a field."""
    dtype, name = column.dtype, names[0] if names else place
    if type(column).__name__ == "RangeIndex":
        return _converted(names, column, dtype, np.asarray)
    if isinstance(dtype, np.dtype):
        values = column.to_numpy()
        if dtype.kind == "O":
            return _objects(values, names, name)
        return fields_of(MemoryArray(values), names)[0]
    if hasattr(dtype, "pyarrow_dtype"):
        from pdd_stream.tables.formats.columnar.arrow import memory_field

        field = memory_field(str(name), column.array.__arrow_array__(), "the data frame")
        field.names = field.names if names or field.width > 1 else None
    elif dtype.name == "category":
        known, values = column_field(dtype.categories, names), dtype.categories
        typed = known.array if values.dtype.kind in "biufMm" else None
        values = typed.read(0, len(values)) if typed else _text(values)
        field = Field(names, 1, known.dtype, MemoryArray(column.array.codes), utc=known.utc)
        Categories.apply(field, np.asarray(values).ravel())
    elif dtype.kind in "biuf":
        plain = np.dtype(getattr(dtype, "numpy_dtype", None) or dtype.subtype)
        field = _converted(
            names, column.array, plain, partial(_masked, dtype=plain), column.hasnans
        )
    elif dtype.kind == "M":
        plain = np.dtype(f"M8[{getattr(dtype, 'unit', 'ns')}]")
        field = _converted(names, column.array, plain, partial(np.asarray, dtype=plain))
        field.utc = hasattr(dtype, "tz")
    else:
        field = _converted(names, column.array, TEXT, _text)
        field.doubt = doubt_about(_text(column.array[:SAMPLE]).tolist(), name, "the data frame")
        field.hint = Role.TIME if dtype.name.startswith("period") else None
    return field


def _masked(part: Any, dtype: np.dtype) -> np.ndarray:
    missing = part.isna() if hasattr(part, "isna") else np.fromiter(map(_is_missing, part), bool)
    values = np.zeros(len(part), dtype)
    values[~missing] = np.asarray(part[~missing], dtype)
    return np.ma.MaskedArray(values, missing)


def _is_missing(value: Any) -> bool:
    if isinstance(value, float | Decimal):
        return value != value
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _text(part: Any) -> np.ndarray:
    cells = np.array(part, object)
    cells[np.fromiter(map(_is_missing, cells), bool)] = None
    return as_text(cells)


def _objects(values: np.ndarray, names: Names, name: str | int) -> Field:
    """Judge a column of objects by its first values that are not missing."""
    sample = list(islice((value for value in values if not _is_missing(value)), SAMPLE))
    if sample and all(isinstance(value, np.ndarray | list) for value in sample):
        first = np.asarray(sample[0], object)
        numbers = (isinstance(one, NUMBERS) or _is_missing(one) for one in first.flat)
        if first.ndim != 1 or not len(first) or not all(numbers):
            return Field([str(name)], 1, OTHER)
        convert = partial(_vectors, width=len(first), name=name)
        field = _converted(spread(str(name), first.shape), values, np.dtype(float), convert)
        field.width = len(first)
    elif 2 * sum(isinstance(value, NUMBERS) for value in sample) < len(sample):
        field = _converted(names, values, TEXT, _text)
        field.doubt = doubt_about([str(value) for value in sample], name, "the input")
    else:
        field = _converted(names, values, np.dtype(float), partial(_numbers, name=name))
        field.blank, field.hint = not sample, None if sample or not names else Role.OTHER
    return field


def _numbers(part: np.ndarray, name: str | int) -> np.ndarray:
    for value in part:
        if not (isinstance(value, NUMBERS) or _is_missing(value)):
            raise InputError(
                f"Column {name!r} holds {value!r} among its numbers; repair or exclude it."
            )
        if isinstance(value, Integral) and (abs(int(value)) >> 1023 or float(value) != int(value)):
            raise InputError(
                f"Column {name!r} holds {value}, which float64 cannot hold exactly; "
                "exclude that column, or convert it yourself."
            )
    return np.array([np.nan if _is_missing(value) else float(value) for value in part])


def _vectors(part: np.ndarray, width: int, name: str | int) -> np.ndarray:
    """Spread a column with a vector in each cell, such as embeddings, over several columns."""
    rows = np.full((len(part), width), np.nan)
    for at, cell in enumerate(part):
        if not _is_missing(cell):
            if np.shape(cell) != (width,):
                raise uneven_lists(name)
            rows[at] = cell
    return rows


# Its name in the pickles of version 0.1.0.
_object_text = _text
