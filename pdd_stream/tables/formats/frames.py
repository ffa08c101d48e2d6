"""pandas frames, and NumPy arrays whose cells are Python objects."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays import MemoryArray, RowArray
from pdd_stream.tables.formats.words import SAMPLE, doubt_about
from pdd_stream.tables.sources import (
    OTHER,
    TEXT,
    Field,
    Role,
    Source,
    as_text,
    column_name,
    fields_of,
    spread,
)

# A frame of one type with at most this many values is copied whole, which is quicker.
SMALL = 1 << 17


class ConvertedArray(RowArray):
    """A column in some library's own layout, converted a slice at a time."""

    seekable = True

    def __init__(self, column: Any, dtype: np.dtype, convert: Callable[[Any], np.ndarray]) -> None:
        self.column, self.convert = column, convert
        self.shape, self.dtype = (len(column),), dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.convert(self.column[start:stop])

    def gather(self, rows: np.ndarray) -> np.ndarray:
        return self.convert(self.column.take(rows))


def open_frame(frame: Any) -> Source:
    frame = frame.to_frame() if frame.ndim == 1 else frame
    labels = frame.columns.tolist()
    names = None if labels == list(range(len(labels))) else [column_name(one) for one in labels]
    dtypes = set(frame.dtypes) if frame.size <= SMALL else set()
    if len(dtypes) == 1 and isinstance(dtype := dtypes.pop(), np.dtype) and dtype.kind in "biuf":
        fields = fields_of(MemoryArray(frame.to_numpy()), names)
    else:
        fields = [
            _field(column, names and [names[at]], names[at] if names else at)
            for at, (_, column) in enumerate(frame.items())
        ]
    for level, name in enumerate(frame.index.names):
        default = "index" if frame.index.nlevels == 1 else f"level_{level}"
        name = default if name is None else column_name(name)
        fields.append(_field(frame.index.get_level_values(level), [name], name))
        fields[-1].side = True
    return Source("data frame", fields, len(frame))


def open_objects(array: np.ndarray) -> Source:
    columns = array.reshape(len(array), -1).T
    return Source("array", [_objects(one, None, at) for at, one in enumerate(columns)], len(array))


def _field(column: Any, names: Sequence[str] | None, name: str | int) -> Field:
    dtype = column.dtype

    def converted(values: Any, target: np.dtype, convert: Callable[[Any], np.ndarray]) -> Field:
        return Field(names, 1, target, ConvertedArray(values, target, convert))

    if type(column).__name__ == "RangeIndex":
        return converted(column, dtype, np.asarray)
    if isinstance(dtype, np.dtype):
        values = column.to_numpy()
        if dtype.kind == "O":
            return _objects(values, names, name)
        return fields_of(MemoryArray(values), names)[0]
    if dtype.name == "category":
        plain = np.dtype(getattr(dtype.categories.dtype, "numpy_dtype", OTHER))
        plain = dtype.categories.dtype if isinstance(dtype.categories.dtype, np.dtype) else plain
        numeric = plain.kind in "biuf"
        field = converted(
            column.array, plain if numeric else TEXT, _masked(plain) if numeric else _text
        )
        field.hint, field.nullable = Role.CATEGORY, True
        return field
    if dtype.kind in "biuf":
        plain = np.dtype(getattr(dtype, "numpy_dtype", None) or dtype.subtype)
        field = converted(column.array, plain, _masked(plain))
        field.nullable = column.hasnans
        return field
    if dtype.kind == "M":
        plain = np.dtype(f"M8[{getattr(dtype, 'unit', 'ns')}]")
        return converted(column.array, plain, lambda part: part.to_numpy(plain))
    field = converted(column.array, TEXT, _text)
    field.doubt = doubt_about(_text(column.array[:SAMPLE]).tolist(), name, "the data frame")
    return field


def _masked(dtype: np.dtype) -> Callable[[Any], np.ndarray]:
    def convert(part: Any) -> np.ndarray:
        missing = np.asarray(part.isna())
        values = np.zeros(len(part), dtype)
        values[~missing] = np.asarray(part[~missing], dtype)
        return np.ma.MaskedArray(values, missing)

    return convert


def _text(part: Any) -> np.ndarray:
    return np.where(part.isna(), "", as_text(np.asarray(part, object)))


def _is_missing(value: Any) -> bool:
    return (
        value is None
        or type(value).__name__ == "NAType"
        or (type(value) is float and value != value)
    )


def _objects(values: np.ndarray, names: Sequence[str] | None, name: str | int) -> Field:
    """Judge a column of objects by its first values that are not missing."""
    present = (value for value in values if not _is_missing(value))
    sample = [value for value, _ in zip(present, range(SAMPLE), strict=False)]
    numbers = sum(isinstance(value, Real | Decimal | np.bool_) for value in sample)
    if sample and all(isinstance(value, np.ndarray | list) for value in sample):
        return _vectors(values, len(sample[0]), name)
    if 2 * numbers < len(sample):
        field = Field(names, 1, TEXT, ConvertedArray(values, TEXT, _object_text))
        field.doubt = doubt_about([str(value) for value in sample], name, "the input")
        return field

    def convert(part: np.ndarray) -> np.ndarray:
        return np.array([_number(value, name) for value in part], np.float64)

    return Field(names, 1, np.dtype(np.float64), ConvertedArray(values, np.dtype(float), convert))


def _object_text(part: np.ndarray) -> np.ndarray:
    return np.array(["" if _is_missing(value) else str(value) for value in part], TEXT)


def _number(value: Any, name: str | int) -> float:
    if _is_missing(value):
        return np.nan
    if not isinstance(value, Real | Decimal | np.bool_):
        raise InputError(
            f"Column {name!r} holds {value!r} among its numbers; repair or exclude it."
        )
    if isinstance(value, Integral) and (abs(int(value)) >> 1023 or float(value) != int(value)):
        raise InputError(
            f"Column {name!r} holds {value}, which float64 cannot hold exactly; "
            "exclude that column, or convert it yourself."
        )
    return float(value)


def _vectors(values: np.ndarray, width: int, name: str | int) -> Field:
    """Spread a column with a vector in each cell, such as embeddings, over several columns."""

    def convert(part: np.ndarray) -> np.ndarray:
        rows = np.full((len(part), width), np.nan)
        for at, cell in enumerate(part):
            if not _is_missing(cell):
                if np.shape(cell) != (width,):
                    raise InputError(
                        f"The lists in column {name!r} differ in length; repair or exclude it."
                    )
                rows[at] = cell
        return rows

    first = next(np.asarray(cell) for cell in values if not _is_missing(cell))
    if first.dtype.kind not in "biuf" or first.ndim != 1 or not width:
        return Field([str(name)], 1, OTHER)
    array = ConvertedArray(values, np.dtype(float), convert)
    return Field(spread(str(name), (width,)), width, array.dtype, array)
