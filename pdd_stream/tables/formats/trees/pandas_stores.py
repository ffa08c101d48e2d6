"""Frames and series that pandas wrote to HDF5, in its fixed and table formats."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays.rows import WINDOW, Reader, RowArray
from pdd_stream.tables.columns.fields import OTHER, TEXT, Field, Source, as_text, column_name
from pdd_stream.tables.columns.packing import Categories
from pdd_stream.tables.formats.trees.hdf5_arrays import read_flag
from pdd_stream.tables.formats.trees.literals import Opaque, literals

_UNLOADED = "A column of the pandas store holds objects that are never loaded; exclude it."


class PandasStore(Source):
    def __init__(self, node: Any) -> None:
        read = _table if "table" in node.text("pandas_type") else _fixed
        try:
            super().__init__("pandas store", *read(node))
        except (KeyError, ValueError, TypeError, IndexError, AttributeError) as error:
            raise InputError(
                f"The pandas store {node.path} in {node.held.file.filename} cannot be read safely "
                f"({error}); save it again with text column names, or as Parquet."
            ) from error

    def sample(self, field: Field) -> list[str]:
        # No budget is known yet, so a large pickle stays where it is.
        with suppress(InputError):
            return super().sample(field) if self.least_memory([field]) < 16 * WINDOW else []
        return []


class _PickledBlock(RowArray):
    """The text columns of a fixed store, which are one pickle and so are loaded together."""

    access = "loaded whole"
    dtype = OTHER

    def __init__(self, node: Any, shape: tuple[int, int]) -> None:
        self.stored, self.shape, self.stamps = node.array(), shape, node.array().stamps
        # The chunk begins with the pickle's length. A Python string takes some 60 bytes more.
        size = int.from_bytes(node.held.id.read_direct_chunk((0,))[1][:4], "little")
        self.least_memory = 5 * size + 200 * shape[0] * shape[1]

    @contextmanager
    def reader(self, memory: int) -> Iterator[Reader]:
        with self.stored.reader(memory) as read:
            try:
                cells = np.array(_items(read(0, 1)), object).reshape(self.shape)
            except (ValueError, TypeError, AttributeError) as error:
                raise InputError(_UNLOADED) from error
        yield lambda start, stop: cells[start:stop]


def _items(stored: Any) -> list[Any]:
    """Return the items of a pickled array of objects, whose state ends with their list."""
    return list(literals(stored[0].tobytes()).state[-1])


@dataclass(frozen=True)
class _BlockSlice:
    """Some adjacent columns of a block, in which pandas keeps all those of one type."""

    member: str | None
    width: int
    dtype: np.dtype
    within: slice | None = None
    # The text that stands for a missing value.
    blank: str | None = None

    def __call__(self, stored: np.ndarray) -> np.ndarray:
        values = stored[self.member] if self.member else stored
        values = values.reshape(len(stored), self.width)[:, self.within or slice(None)]
        if self.dtype != TEXT:
            return values.astype(self.dtype, copy=False)
        if values.dtype.hasobject and any(isinstance(one, Opaque) for one in values.flat):
            raise InputError(_UNLOADED)
        text = as_text(values)
        text[values != values if self.blank is None else text == self.blank] = ""
        return text


def _dtype(stored: np.dtype, meaning: str) -> np.dtype:
    """Return the type that stored values stand for: times are kept as integers."""
    if meaning.startswith(("datetime64", "timedelta64")):
        kind, _, unit = meaning.partition("[")
        return np.dtype(f"{kind}[{unit.rstrip(']').partition(',')[0] or 'ns'}]")
    if stored.kind == "S":
        return TEXT
    plain = stored.kind in "biuf" and meaning != "date" and not meaning.startswith("period")
    return stored.newbyteorder("=") if plain else OTHER


def _value(node: Any, name: str) -> Any:
    """Return an attribute, which PyTables pickles unless it is a number or text."""
    value = node.attrs.get(name)
    if isinstance(value, bytes) and value.endswith(b"."):
        with suppress(ValueError):  # text that happens to end in a full stop
            return literals(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _block(array: RowArray | None, columns: _BlockSlice, zone: Any = None) -> Field:
    return Field(None, columns.width, columns.dtype, array, columns, utc=zone is not None)


def _in_order(labels: list[Any], homes: list[tuple[Field, list[Any]]]) -> list[Field]:
    """Return fields in the frame's column order: a run of numbers in a block, or one column."""
    flat = [part for label in labels for part in (label if type(label) is tuple else (label,))]
    if any(isinstance(part, Opaque) for part in flat):
        raise ValueError("its column names are pickled objects")
    place = {label: (block, at) for block, own in homes for at, label in enumerate(own)}
    if len(place) < sum(len(own) for _, own in homes):
        raise ValueError("its column names repeat")

    def run_of(numbered: tuple[int, Any]) -> tuple[Field, int]:
        block, at = place[numbered[1]]
        return block, at - numbered[0] * block.numeric

    fields, unnamed = [], labels == list(range(len(labels)))
    for _, group in groupby(enumerate(labels), run_of):
        run = [label for _, label in group]
        block, first = place[run[0]]
        names = None if unnamed else [column_name(label) for label in run]
        fields.append(replace(block, names=names, width=len(run)))
        if isinstance(block.decode, _BlockSlice):
            fields[-1].decode = replace(block.decode, within=slice(first, first + len(run)))
    return fields


def _index(field: Field, name: Any) -> Field:
    return replace(field, names=[column_name(name)], side=True)


def _fixed(group: Any) -> tuple[list[Field], int]:
    nodes, series = group.members, group.text("pandas_type") == "series"
    axis = "index" if series else "axis1"
    several = group.text(f"{axis}_variety") == "multi"
    first = nodes[f"{axis}_label0" if several else axis]
    # An empty array is stored as one dummy value, with its true shape in an attribute.
    if "shape" in first.attrs:
        return [Field(None, 1, np.dtype(float))], 0
    rows = len(_level(first)) if first.dtype.hasobject else first.shape[0]

    def block(node: Any, width: int) -> Field:
        if not node.is_array:
            return Field(None, width, OTHER)
        if node.dtype.hasobject:
            return _block(_PickledBlock(node, (rows, width)), _BlockSlice(None, width, TEXT))
        dtype = _dtype(node.dtype, node.text("value_type") or node.text("kind"))
        array = node.array(transposed=not read_flag(node.held, "transposed", True))
        return _block(array, _BlockSlice(None, width, dtype), _value(node, "tz"))

    if series:
        name, fields = _value(group, "name"), [block(nodes["values"], 1)]
        fields[0].names = None if name is None else [column_name(name)]
    else:
        items = [_labels(group, f"block{n}_items") for n in range(group.attrs["nblocks"])]
        homes = [(block(nodes[f"block{n}_values"], len(own)), own) for n, own in enumerate(items)]
        fields = _in_order(_labels(group, "axis0"), homes)
    if not several:
        return [*fields, _index(block(first, 1), _value(first, "name") or "index")], rows
    for level in range(group.attrs[f"{axis}_nlevels"]):
        names, codes = nodes[f"{axis}_level{level}"], block(nodes[f"{axis}_label{level}"], 1)
        Categories.apply(codes, np.array(_level(names)))
        codes.utc = _value(names, "tz") is not None
        fields.append(_index(codes, _value(names, "name") or f"level_{level}"))
    return fields, rows


def _labels(group: Any, key: str) -> list[Any]:
    if group.text(f"{key}_variety") != "multi":
        return _level(group.members[key])
    levels = []
    for level in range(group.attrs[f"{key}_nlevels"]):
        names = _level(group.members[f"{key}_level{level}"])
        levels.append([names[code] for code in group.held[f"{key}_label{level}"][:]])
    return list(zip(*levels, strict=True))


def _level(node: Any) -> list[Any]:
    if node.dtype.hasobject:
        return _items(node.held)
    dtype, values = _dtype(node.dtype, node.text("kind")), node.whole()
    if dtype.kind in "Mm":
        return list(values.astype(dtype))
    return (as_text(values) if dtype == TEXT else values).tolist()


def _table(group: Any) -> tuple[list[Field], int]:
    node, info = group.members["table"], _value(group, "info") or {}
    array = node.array()

    def block(member: str, meaning: Any) -> Field:
        if member not in node.dtype.names:
            return Field(None, 1, OTHER)  # such as dates, in a type that only PyTables has
        stored = node.dtype[member]
        columns = _BlockSlice(member, math.prod(stored.shape), _dtype(stored.base, str(meaning)))
        blank = _value(node, f"{member}_nan_rep") or _value(group, "nan_rep")  # pandas 3.1; older
        field = _block(array, replace(columns, blank=blank), info.get(member, {}).get("tz"))
        if _value(node, f"{member}_meta") == "category":
            known = group.get(f"meta/{member}/meta/table")
            Categories.apply(field, known.held["values"] if known else np.empty(0, TEXT))
        return field

    homes = [
        (block(member, _value(node, f"{member}_dtype")), _value(node, f"{member}_kind"))
        for member in _value(group, "values_cols")
    ]
    levels = _value(group, "levels")
    levels = levels if isinstance(levels, list) else []
    labels = [label for label in _value(group, "non_index_axes")[0][1] if label not in levels]
    fields = _in_order(labels, homes) + [_index(_in_order([one], homes)[0], one) for one in levels]
    name = info.get("index", {}).get("index_name") or "index"
    return [*fields, _index(block("index", _value(node, "index_kind")), name)], node.shape[0]
