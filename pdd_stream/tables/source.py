"""What every format is opened as: a `Source` of typed fields, read in batches of rows.

The functions at the end make the fields of an array, and treat names and cells alike for all
readers.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum
from functools import cached_property, partial
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.files import FileStat
from pdd_stream.tables.arrays import Decoder, RowArray

# The type of a text field. Its values are `STRINGS`, in which one long cell widens no other.
TEXT = np.dtype(str)
STRINGS = np.dtypes.StringDType()
OTHER = np.dtype(object)
# How many values from the top of a column show what it holds.
SAMPLE = 1000
# How many lists from the top of a column show whether they are vectors. If a column has fewer
# than half as many, its lists are taken for vectors.
LISTS_SAMPLED = 16


class Role(StrEnum):
    """What a column is. Formats only hint at it; `find_role` decides."""

    NUMBER = "number"
    CATEGORY = "category"
    TIME = "time"
    TEXT = "text"
    COORDINATE = "coordinate"
    ROW_NUMBER = "row number"
    OTHER = "other"


@dataclass(slots=True, eq=False)
class Field:
    """Adjacent columns of one type: a whole matrix, or a single column."""

    names: Sequence[str] | None
    width: int
    # Of the decoded values: numbers, datetime64, TEXT, or OTHER for what cannot be used at all.
    dtype: np.dtype
    array: RowArray | None = None
    # Turns stored rows into values; the result is a masked array if `nullable` and any is missing.
    decode: Decoder | None = None
    nullable: bool = False
    # A side field (labels beside a matrix, a frame's index) is read only when asked for by name.
    side: bool = False
    # Flags stored apart, true where a value is missing.
    mask: RowArray | None = None
    # What the file says the column means, beyond its type: an enum, a coordinate, encoded times.
    hint: Role | None = None
    # The error for leaving out text that looks like numbers with a stray word among them.
    parse_error: str | None = None
    # Times that had a zone, and are given as the same instants in UTC.
    utc: bool = False
    # The column has no values and so no type of its own; it reads as NaN.
    blank: bool = False
    # The same single column read as an id, where `dtype` would alter it or hide its meaning.
    exact: "Field | None" = None

    @property
    def numeric(self) -> bool:
        return self.dtype.kind in "biuf"

    def to_values(self, stored: Any, mask: np.ndarray | None = None) -> np.ndarray:
        """Decode stored rows into values of the shape (rows, width)."""
        values = stored if self.decode is None else self.decode(stored)
        values = values if mask is None else np.ma.MaskedArray(values, mask)
        return values if values.ndim == 2 else values.reshape(len(values), self.width)


Batch = dict[Field, np.ndarray]
# A field, and a column's number within it.
Pick = tuple[Field, int]


class Source:
    """One file or object, as fields of equal length. `rows` is None if only a pass can count them.

    This class reads fields that have arrays. A format that is a stream, such as CSV or Parquet,
    overrides `batches`, `min_memory` and `access`.
    """

    path: str | None = None
    dataset: str | None = None
    file_stats: Sequence[FileStat] = ()
    notes: Sequence[str] = ()
    # The error for column names that could not be decoded, if such a column turns out to be used.
    garbled = ""
    # For feature maps: the side field that is the default group, and how many images and axes.
    group: str | None = None
    images = 0
    map_axes: int | None = None
    # Whether the format stores every cell as text, so that times are recognised by their spelling.
    is_untyped = False

    def __init__(self, kind: str, fields: list[Field], rows: int | None) -> None:
        self.kind, self.fields, self.rows = kind, fields, rows

    @property
    def label(self) -> str:
        return self.path or f"the {self.kind}"

    @property
    def has_names(self) -> bool:
        return any(field.names and not field.side for field in self.fields)

    @cached_property
    def memo(self) -> dict[Any, Any]:
        """What passes over its columns have found, so that reopening does not repeat them."""
        return {}

    def learn_from(self, shards: Sequence["Source"]) -> None:
        """Settle what this source leaves in doubt by the others that are read with it."""

    def guesses(self) -> dict[str, Any]:
        """Return, as JSON, what had to be guessed. It comes back in `ReadSpec.guesses`."""
        return {}

    def as_ids(self, picks: Sequence[Pick]) -> list[Pick]:
        """Return columns as they are read for an index, a group, a label, a filter or a category.

        They are asked for together because some formats need a pass over the rows to tell.
        """
        return [(field.exact, 0) if field.exact else (field, number) for field, number in picks]

    def narrowed(
        self, field: Field, numbers: list[int], tolerant: bool = False
    ) -> tuple[Field, list[int]]:
        """Return where to read some columns of a field, for a format that can skip the others.

        With `tolerant`, a word among the numbers is read as infinity, and is no error.
        """
        return field, numbers

    def as_bytes(self, pick: Pick) -> Pick:
        """Return a text column that gives UTF-8 bytes, for a format that has those at hand."""
        return pick

    def read_originals(self, memory: int) -> Iterator[Any] | None:
        """Return all rows with every column as Arrow batches, or None if the fields hold it all."""
        return None

    def sample(self, field: Field) -> list[str]:
        """Return the first cells of a text field."""
        if any(array.problem for array in list_arrays([field])):
            return []
        return next((cells.tolist() for cells in self.read_column((field, 0), SAMPLE)), [])

    def read_column(self, pick: Pick, rows: int) -> Iterator[np.ndarray]:
        """Yield the cells of one column, at most `rows` at a time, in the least memory."""
        field, number = pick
        for batch in self.batches([field], rows, self.min_memory([field])):
            yield batch[field][:, number]

    def access(self, fields: Sequence[Field]) -> str:
        """Say how `fields` are read."""
        return ", ".join(dict.fromkeys(array.access for array in list_arrays(fields)))

    def min_memory(self, fields: Sequence[Field]) -> int:
        """Return the fewest bytes in which `batches` can read `fields`."""
        return sum(array.min_memory for array in list_arrays(fields))

    def entries(self, fields: Sequence[Field]) -> Sequence[int]:
        """Return the rows where another process can begin to read `fields`; none if it cannot."""
        arrays = list_arrays(fields)
        if not arrays or not all(array.portable for array in arrays):
            return ()
        return range(0, self.rows or 1, max(array.chunk_rows for array in arrays))

    def batches(
        self, fields: Sequence[Field], rows: int, memory: int, span: range | None = None
    ) -> Iterator[Batch]:
        """Yield the decoded `fields`, at most `rows` rows at a time.

        A `span` leads from one of the `entries` to another, or to the end.
        """
        span = span or range(self.rows or 0)
        arrays = list_arrays(fields)
        spare = memory - self.min_memory(fields)
        row_bytes = sum(array.row_bytes for array in arrays) or 1
        with ExitStack() as stack:
            readers = {}
            for array in arrays:
                share = array.min_memory + spare * 3 // 4 * array.row_bytes // row_bytes
                readers[array] = stack.enter_context(array.reader(share))
            for start in span[::rows]:
                stop = min(start + rows, span.stop)
                stored = {array: read(start, stop) for array, read in readers.items()}
                yield decode_batch(fields, stored)
                del stored  # freed before the next rows are read


def list_arrays(fields: Sequence[Field]) -> list[RowArray]:
    """Return the arrays behind `fields`, each once: the fields of a record share theirs."""
    return list({array: None for field in fields for array in (field.array, field.mask) if array})


def decode_batch(fields: Sequence[Field], stored: dict[Any, np.ndarray]) -> Batch:
    """Turn the rows read from each array into (rows, width) values for each field."""
    return {field: field.to_values(stored[field.array], stored.get(field.mask)) for field in fields}


def make_fields(array: RowArray, names: Sequence[str] | None = None) -> list[Field]:
    """Return the fields of a plain array (one) or of an array of records (one per member)."""
    if array.dtype.names is None:
        return [_build_field(array, array.dtype, names, ())]
    fields = []
    for path, dtype in _list_members(array.dtype, ()):
        names = name_members(".".join(path), array.shape[1:] + dtype.shape)
        fields.append(_build_field(array, dtype, names, path))
    return fields


def _take_member(path: tuple[str, ...], is_text: bool, values: np.ndarray) -> np.ndarray:
    """Take one member, perhaps nested, out of records."""
    for name in path:
        values = values[name]
    return as_text(values) if is_text else values


def _list_members(
    dtype: np.dtype, path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], np.dtype]]:
    if dtype.names is None:
        yield path, dtype
    for name in dtype.names or ():
        yield from _list_members(dtype[name], (*path, name))


def _build_field(
    array: RowArray, dtype: np.dtype, names: Sequence[str] | None, path: tuple[str, ...]
) -> Field:
    width = math.prod(array.shape[1:] + dtype.shape)
    dtype = dtype.base
    if dtype.kind in "biufMm":
        decode = partial(_take_member, path, False) if path else None
        return Field(names, width, dtype if dtype.isnative else dtype.newbyteorder(), array, decode)
    # h5py marks references and ragged arrays, which are objects too, in the metadata.
    plain = not dtype.metadata or dtype.metadata.get("vlen") in (str, bytes)
    text = dtype.kind in "SUT" or (dtype.kind == "O" and plain)
    return Field(names, width, TEXT if text else OTHER, array, partial(_take_member, path, text))


def name_members(name: str, shape: tuple[int, ...]) -> list[str]:
    """Name the columns of a member that holds an array of this shape in each row."""
    width = math.prod(shape)
    return [name] if width == 1 else [f"{name}[{number}]" for number in range(width)]


def column_name(label: Any) -> str:
    """Write a frame's column label as text, joining the levels of a nested one with dots."""
    return ".".join(map(str, label)) if isinstance(label, tuple) else str(label)


def is_a(data: Any, module: str, *classes: str) -> bool:
    """Test an object's class without importing its library: if unloaded, it made no object."""
    loaded = sys.modules.get(module)
    if loaded is None:
        return False
    return isinstance(data, tuple([getattr(loaded, name, ()) for name in classes]))


def is_null(cell: Any) -> bool:
    """Tell whether a Python object stands for a missing value."""
    if isinstance(cell, float | Decimal):
        return cell != cell
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def as_text(values: Any) -> np.ndarray:
    """Return bytes, text or objects as `STRINGS`. What is not valid text is shown in escapes."""
    values = np.asarray(values)
    texts = [
        cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else cell
        for cell in values.ravel().tolist()
    ]
    texts = ["" if text is None else str(text) for text in texts]
    try:
        return np.array(texts, STRINGS).reshape(values.shape)
    except UnicodeEncodeError:
        encoded = [text.encode(errors="backslashreplace") for text in texts]
        return as_text(np.array(encoded, object)).reshape(values.shape)


def find_vector_length(lengths: Sequence[int]) -> int:
    """Return the length of a column's vectors, given those of its first lists, or 0 for none.

    Lists of many lengths, such as tags or tokens, are no vectors. A few odd ones are damage, which
    is refused when they are read.
    """
    n_usual = max(map(lengths.count, lengths), default=0)
    is_ragged = 2 * len(lengths) >= LISTS_SAMPLED and 4 * n_usual <= 3 * len(lengths)
    return lengths[0] if lengths and not is_ragged else 0


def uneven_lists_error(name: str | int) -> InputError:
    return InputError(f"The lists in column {name!r} differ in length; repair or exclude it.")
