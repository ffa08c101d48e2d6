"""Frames and series that pandas wrote to HDF5, in its fixed and table formats.

pandas pickles column names and text, and its own `read_hdf` runs whatever a pickle asks for. Here
only the plain values are taken out of a pickle; nothing that it names is imported or called.
"""

import io
import math
import pickle
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from itertools import groupby
from typing import Any

import h5py
import numpy as np

from pdd_stream.runtime.errors import InputError, refusing_damage
from pdd_stream.tables.arrays import WINDOW, RowArray, WholeArray
from pdd_stream.tables.readers.encodings import WEEKDAYS, decode_categories, decode_periods
from pdd_stream.tables.readers.hdf5_arrays import load_filters
from pdd_stream.tables.source import OTHER, TEXT, Field, Source, as_text, column_name

_NOT_LOADED = "A column of the pandas store holds objects that are never loaded; exclude it."
# The classes by which pandas pickles the frequency of periods, and its names for them.
_FREQUENCIES = {"YearEnd": "Y", "QuarterEnd": "Q", "MonthEnd": "M", "Week": "W", "BusinessDay": "B"}
_FREQUENCIES |= {"Day": "D", "Hour": "h", "Minute": "min", "Second": "s"}
_FREQUENCIES |= {"Milli": "ms", "Micro": "us", "Nano": "ns"}


class Placeholder:
    """Stands where a pickle would have made an object, and keeps what that would be given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "Placeholder":
        return Placeholder(*arguments)


def _make_scalar(dtype: Placeholder, stored: bytes) -> Any:
    plain = np.dtype(dtype.state[1] + dtype.arguments[0])
    return np.frombuffer(stored, plain).item() if plain.kind in "biufU" else Placeholder()


_CONSTRUCTORS = {
    "scalar": _make_scalar,
    "encode": lambda text, _: text.encode("latin-1"),
    "date": date,
    "NA": None,
    **{name: type(name, (Placeholder,), {}) for name in _FREQUENCIES},
}


# The unpickler in C allocates a table as large as any number that the pickle states.
class _LiteralUnpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _CONSTRUCTORS.get(name, Placeholder)


def load_literals(pickled: bytes) -> Any:
    """Return the value in a pickle, with a `Placeholder` for each object that is not plain."""
    try:
        return _LiteralUnpickler(io.BytesIO(pickled), encoding="latin-1").load()
    except Exception as error:  # bad bytes can raise nearly anything
        raise ValueError("malformed pickle") from error


def _load_objects(stored: np.ndarray) -> list[Any]:
    """Return the items of a pickled array of objects, whose state ends with their list."""
    return list(load_literals(stored[0].tobytes()).state[-1])


def _get_attribute(node: Any, name: str) -> Any:
    """Return an attribute, which PyTables pickles unless it is a number or text."""
    value = node.attrs.get(name)
    if isinstance(value, bytes) and value.endswith(b"."):
        with suppress(ValueError):  # text that happens to end in a full stop
            return load_literals(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class PandasStore(Source):
    """The frame or series in one group. pandas keeps the columns of each type in a block."""

    def __init__(self, group: Any) -> None:
        read = _open_table if "table" in group.get_text("pandas_type") else _open_fixed
        label = f"The pandas store {group.path} in {group.item.file.filename}"
        with refusing_damage(label, "save it again with text column names, or as Parquet"):
            super().__init__("pandas store", *read(group))

    def sample(self, field: Field) -> list[str]:
        # No budget is known yet, so a large pickle stays where it is.
        if self.min_memory([field]) < 16 * WINDOW:
            with suppress(InputError):
                return super().sample(field)
        return []


def _open_pickled(node: Any, shape: tuple[int, int]) -> WholeArray:
    """Open the text columns of a fixed store, which are one pickle and so are loaded together."""
    stored = node.open_array()
    array = WholeArray(partial(_load_pickled, stored, shape), shape, OTHER)
    array.derive_from(stored)
    # A Python string takes some 60 bytes beyond its text.
    array.min_memory = 5 * _measure_pickle(node.item) + 200 * math.prod(shape)
    return array


def _load_pickled(stored: RowArray, shape: tuple[int, int]) -> np.ndarray:
    with stored.reader(stored.min_memory) as read:
        try:
            return np.array(_load_objects(read(0, 1)), object).reshape(shape)
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            raise InputError(_NOT_LOADED) from error


def _measure_pickle(dataset: h5py.Dataset) -> int:
    """Return the length of a pickle without loading it.

    The data set's chunk holds 16 bytes for the pickle: its length, and where it is kept. The
    chunk may be compressed, so it is copied into a data set of plain bytes that HDF5 can decode.
    """
    load_filters(dataset)
    skipped_filters, chunk = dataset.id.read_direct_chunk((0,))
    stored, properties = dataset.id.get_create_plist(), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    for at in range(stored.get_nfilters()):
        properties.set_filter(*stored.get_filter(at)[:3])
    with h5py.File(io.BytesIO(), "w") as file:
        copy = file.create_dataset(
            "x", dataset.chunks, "V16", chunks=dataset.chunks, dcpl=properties
        )
        copy.id.write_direct_chunk((0,), chunk, skipped_filters)
        copy.id.close()  # HDF5 would not see which filters were skipped until it is reopened
        return int.from_bytes(file["x"][0].tobytes()[:4], "little")


@dataclass(frozen=True, eq=False)
class _Block:
    """A block of columns, or an index, and what pandas noted about its values."""

    width: int
    dtype: np.dtype = OTHER
    array: RowArray | None = None
    # Its name among the members of a table's records.
    member: str | None = None
    # The text that stands for a missing value.
    blank: str | None = None
    zoned: bool = False
    # The frequency, if the values are periods.
    frequency: str = ""
    categories: np.ndarray | None = None

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biuf" and self.categories is None and not self.frequency

    def make_field(self, names: list[str] | None, first: int = 0, width: int = 1) -> Field:
        decode = partial(self._decode, slice(first, first + width))
        field = Field(names, width, self.dtype, self.array, decode, utc=self.zoned)
        if self.categories is not None:
            decode_categories(field, self.categories)
        if self.frequency:
            decode_periods(field, self.frequency)
        return field

    def make_index(self, name: Any) -> Field:
        return replace(self.make_field([column_name(name)]), side=True)

    def _decode(self, columns: slice, stored: np.ndarray) -> np.ndarray:
        values = stored[self.member] if self.member else stored
        values = values.reshape(len(stored), self.width)[:, columns]
        if self.dtype != TEXT:
            return values.astype(self.dtype, copy=False)
        if values.dtype.hasobject and any(isinstance(cell, Placeholder) for cell in values.flat):
            raise InputError(_NOT_LOADED)
        text = as_text(values)
        text[values != values if self.blank is None else text == self.blank] = ""
        return text


def _find_dtype(stored: np.dtype, meaning: str) -> np.dtype:
    """Return the type that stored values stand for. Times are stored as integers."""
    if meaning.startswith(("datetime64", "timedelta64")):
        kind, _, unit = meaning.partition("[")
        return np.dtype(f"{kind}[{unit.rstrip(']').partition(',')[0] or 'ns'}]")
    if stored.kind == "S":
        return TEXT
    return stored.newbyteorder("=") if stored.kind in "biuf" and meaning != "date" else OTHER


def _find_frequency(meaning: str, offset: Any) -> str:
    """Return the frequency of periods, or "". A column's type names it; an index pickles it."""
    if meaning.startswith("period["):
        return meaning
    frequency = _FREQUENCIES.get(type(offset).__name__, "") if meaning == "integer" else ""
    return f"W-{WEEKDAYS[offset.arguments[-1]]}" if frequency == "W" else frequency


def _order_columns(labels: list[Any], blocks: list[tuple[_Block, list[Any]]]) -> list[Field]:
    """Return fields in the order of `labels`, given each block and the labels of its columns.

    Numbers that are adjacent both in the frame and in a block become one field.
    """
    parts = [part for label in labels for part in (label if type(label) is tuple else (label,))]
    if any(isinstance(part, Placeholder) for part in parts):
        raise ValueError("its column names are pickled objects")
    places = {label: (block, at) for block, own in blocks for at, label in enumerate(own)}
    if len(places) < sum(len(own) for _, own in blocks):
        raise ValueError("its column names repeat")

    def find_run(position: int) -> tuple[_Block, int]:
        block, at = places[labels[position]]
        return block, at - position if block.is_numeric else at

    fields, is_unnamed = [], labels == list(range(len(labels)))
    for _, positions in groupby(range(len(labels)), find_run):
        run = [labels[position] for position in positions]
        block, first = places[run[0]]
        names = None if is_unnamed else [column_name(label) for label in run]
        fields.append(block.make_field(names, first, len(run)))
    return fields


def _open_fixed(group: Any) -> tuple[list[Field], int]:
    """Return the fields and the length of a fixed store, which has an array for each block."""
    nodes, is_series = group.members, group.get_text("pandas_type") == "series"
    axis = "index" if is_series else "axis1"
    has_levels = group.get_text(f"{axis}_variety") == "multi"
    index = nodes[f"{axis}_label0" if has_levels else axis]
    # An empty array is stored as one dummy value, with its true shape in an attribute.
    if "shape" in index.attrs:
        return [Field(None, 1, np.dtype(float))], 0
    rows = len(_load_labels(index)) if index.dtype.hasobject else index.shape[0]
    if is_series:
        name = _get_attribute(group, "name")
        names = None if name is None else [column_name(name)]
        fields = [_open_fixed_block(nodes["values"], rows, 1).make_field(names)]
    else:
        blocks = []
        for number in range(group.attrs["nblocks"]):
            own = _load_axis(group, f"block{number}_items")
            blocks.append((_open_fixed_block(nodes[f"block{number}_values"], rows, len(own)), own))
        fields = _order_columns(_load_axis(group, "axis0"), blocks)
    if not has_levels:
        name = _get_attribute(index, "name") or "index"
        return [*fields, _open_fixed_block(index, rows, 1).make_index(name)], rows
    for number in range(group.attrs[f"{axis}_nlevels"]):
        level = nodes[f"{axis}_level{number}"]
        codes = _use_level(_open_fixed_block(nodes[f"{axis}_label{number}"], rows, 1), level)
        fields.append(codes.make_index(_get_attribute(level, "name") or f"level_{number}"))
    return fields, rows


def _open_fixed_block(node: Any, rows: int, width: int) -> _Block:
    if not node.is_array:
        return _Block(width)
    if node.dtype.hasobject:
        return _Block(width, TEXT, _open_pickled(node, (rows, width)))
    meaning = node.get_text("value_type") or node.get_text("kind")
    array = node.open_array(transposed=not _read_flag(node.item, "transposed"))
    block = _Block(width, _find_dtype(node.dtype, meaning), array)
    if meaning == "category":
        return _use_level(block, node.parent.members[f"{node.name}_categories"])
    return _apply_time_notes(replace(block, blank=node.get_text("nan_rep") or None), node, meaning)


def _read_flag(dataset: h5py.Dataset, name: str) -> bool:
    """Return an attribute that is true by default. HDF5 cannot convert PyTables's booleans."""
    if name not in dataset.attrs:
        return True
    attribute = dataset.attrs.get_id(name)
    value = np.empty(attribute.shape, attribute.dtype)
    attribute.read(value, attribute.get_type())
    return bool(value)


def _apply_time_notes(block: _Block, node: Any, meaning: str) -> _Block:
    frequency = _find_frequency(meaning, _get_attribute(node, "freq"))
    return replace(block, zoned=_get_attribute(node, "tz") is not None, frequency=frequency)


def _use_level(codes: _Block, level: Any) -> _Block:
    """Return a block of codes that stand for the labels in another array."""
    block = replace(codes, categories=np.array(_load_labels(level)))
    return _apply_time_notes(block, level, level.get_text("kind"))


def _load_axis(group: Any, key: str) -> list[Any]:
    """Return column labels, which are tuples if they have several levels."""
    if group.get_text(f"{key}_variety") != "multi":
        return _load_labels(group.members[key])
    levels = []
    for number in range(group.attrs[f"{key}_nlevels"]):
        labels = _load_labels(group.members[f"{key}_level{number}"])
        levels.append([labels[code] for code in group.members[f"{key}_label{number}"].load()])
    return list(zip(*levels, strict=True))


def _load_labels(node: Any) -> list[Any]:
    if "shape" in node.attrs:
        return []
    values, meaning = node.load(), node.get_text("kind")
    if node.dtype.hasobject:
        return _load_objects(values)
    if meaning == "category":
        categories = _load_labels(node.parent.members[f"{node.name}_categories"])
        return [categories[code] for code in values]
    dtype = _find_dtype(node.dtype, meaning)
    if dtype.kind in "Mm":
        return list(values.astype(dtype))
    return (as_text(values) if dtype == TEXT else values).tolist()


def _open_table(group: Any) -> tuple[list[Field], int]:
    """Return the fields and the length of a table store, whose records have a member per block."""
    table, info = group.members["table"], _get_attribute(group, "info") or {}
    array = table.open_array()

    def open_block(member: str, meaning: str) -> _Block:
        if member not in table.dtype.names:
            return _Block(1)  # such as dates, in a type that only PyTables has
        stored, noted, categories = table.dtype[member], info.get(member, {}), None
        # Before version 3.1, pandas used the same text for all columns.
        blank = _get_attribute(table, f"{member}_nan_rep") or _get_attribute(group, "nan_rep")
        if _get_attribute(table, f"{member}_meta") == "category":
            listed = group.get(f"meta/{member}/meta/table")
            categories = listed.load()["values"] if listed else np.empty(0, TEXT)
        width, dtype = math.prod(stored.shape), _find_dtype(stored.base, meaning)
        zoned, frequency = noted.get("tz") is not None, _find_frequency(meaning, noted.get("freq"))
        return _Block(width, dtype, array, member, blank, zoned, frequency, categories)

    blocks = []
    for member in _get_attribute(group, "values_cols"):
        block = open_block(member, str(_get_attribute(table, f"{member}_dtype")))
        blocks.append((block, _get_attribute(table, f"{member}_kind")))
    # The levels of a MultiIndex are stored as ordinary columns.
    levels = _get_attribute(group, "levels")
    levels = levels if isinstance(levels, list) else []
    labels = _get_attribute(group, "non_index_axes")[0][1]
    fields = _order_columns([label for label in labels if label not in levels], blocks)
    for level in levels:
        (field,) = _order_columns([level], blocks)
        fields.append(replace(field, names=[column_name(level)], side=True))
    index = open_block("index", str(_get_attribute(table, "index_kind")))
    fields.append(index.make_index(info.get("index", {}).get("index_name") or "index"))
    return fields, table.shape[0]
