"""Frames and series that pandas wrote to HDF5, in its fixed and table formats."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays import RowArray
from pdd_stream.tables.formats.hierarchy import Entry, Hierarchy, Rank
from pdd_stream.tables.formats.literals import Opaque, literals
from pdd_stream.tables.formats.packing import Categories, text_attribute
from pdd_stream.tables.sources import OTHER, TEXT, Field, Source, as_text, column_name


def pandas_entry(tree: Hierarchy, name: str, group: Any) -> Entry:
    table = "table" in text_attribute(group, "pandas_type")
    try:
        fields, rows = (_table if table else _fixed)(tree, group)
        problem = None
    except (KeyError, ValueError, TypeError, IndexError) as error:
        fields, rows, problem = [], 0, error

    def source() -> Source:
        if problem:
            raise InputError(
                f"The pandas store {name} in {tree.path} has a layout that cannot be read safely "
                f"({problem}); save it again with text column names, or as Parquet."
            ) from problem
        return Source("pandas store", fields, rows)

    width = sum(field.width for field in fields if not field.side)
    kind = f"pandas {'table' if table else 'fixed'} store"
    return Entry(name or "/", kind, (rows, width), Rank.MATRIX, source)


@dataclass(frozen=True)
class _Block:
    """Where pandas keeps some columns of one type, and how to get them out."""

    array: RowArray | None
    member: str | None
    dtype: np.dtype
    width: int
    categories: Any = None

    def field(self, names: Sequence[str] | None, first: int = 0, width: int = 1) -> Field:
        decode = _Columns(self.member, self.width, slice(first, first + width), self.dtype)
        field = Field(names, width, self.dtype, self.array, decode)
        if self.categories is not None:
            Categories.apply(field, self.categories)
        return field


@dataclass(frozen=True)
class _Columns:
    member: str | None
    width: int
    within: slice
    dtype: np.dtype

    def __call__(self, stored: np.ndarray) -> np.ndarray:
        values = stored[self.member] if self.member else stored
        values = values.reshape(len(stored), self.width)[:, self.within]
        return as_text(values) if self.dtype == TEXT else values.astype(self.dtype, copy=False)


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
        try:
            return literals(value)
        except ValueError:
            pass  # text that happens to end in a full stop
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _in_order(labels: list[Any], homes: list[tuple[_Block, list[Any]]]) -> list[Field]:
    """Return fields in the frame's column order, one for each run within a block."""
    flat = [part for label in labels for part in (label if type(label) is tuple else (label,))]
    if any(isinstance(part, Opaque) for part in flat):
        raise ValueError("its column names are pickled objects")
    place = {
        label: (number, at) for number, (_, own) in enumerate(homes) for at, label in enumerate(own)
    }
    if len(place) < sum(len(own) for _, own in homes):
        raise ValueError("its column names repeat")
    unnamed = labels == list(range(len(labels)))
    fields = []
    for _, group in groupby(
        enumerate(labels), key=lambda one: (place[one[1]][0], place[one[1]][1] - one[0])
    ):
        run = [label for _, label in group]
        number, first = place[run[0]]
        names = None if unnamed else [column_name(label) for label in run]
        fields.append(homes[number][0].field(names, first, len(run)))
    return fields


def _side(field: Field) -> Field:
    field.side = True
    return field


def _fixed(tree: Hierarchy, group: Any) -> tuple[list[Field], int]:
    series = text_attribute(group, "pandas_type") == "series"
    axis = "index" if series else "axis1"
    several = text_attribute(group, f"{axis}_variety") == "multi"
    first = group[f"{axis}_label0" if several else axis]
    # An empty array is stored as one dummy value, with its true shape in an attribute.
    if "shape" in first.attrs:
        return [_Block(None, None, np.dtype(float), 1).field(None)], 0

    def block(node: Any, width: int) -> _Block:
        if not tree.is_array(node) or node.dtype.hasobject:
            return _Block(None, None, OTHER, width)
        meaning = text_attribute(node, "value_type") or text_attribute(node, "kind")
        array = tree.array(node, transposed=not node.attrs.get("transposed", True))
        return _Block(array, None, _dtype(node.dtype, meaning), width)

    if series:
        name = _value(group, "name")
        fields = [block(group["values"], 1).field(None if name is None else [column_name(name)])]
    else:
        items = [_labels(group, f"block{n}_items") for n in range(group.attrs["nblocks"])]
        homes = [(block(group[f"block{n}_values"], len(own)), own) for n, own in enumerate(items)]
        fields = _in_order(_labels(group, "axis0"), homes)
    if not several:
        index = block(first, 1).field([column_name(_value(first, "name") or "index")])
        return [*fields, _side(index)], len(first)
    for level in range(group.attrs[f"{axis}_nlevels"]):
        names = group[f"{axis}_level{level}"]
        name = column_name(_value(names, "name") or f"level_{level}")
        index = block(group[f"{axis}_label{level}"], 1).field([name])
        Categories.apply(index, np.array(_level(names)))
        fields.append(_side(index))
    return fields, len(first)


def _labels(group: Any, key: str) -> list[Any]:
    if text_attribute(group, f"{key}_variety") != "multi":
        return _level(group[key])
    levels = []
    for level in range(group.attrs[f"{key}_nlevels"]):
        names = _level(group[f"{key}_level{level}"])
        levels.append([names[code] for code in group[f"{key}_label{level}"][:]])
    return list(zip(*levels, strict=True))


def _level(node: Any) -> list[Any]:
    if node.dtype.hasobject:
        # A pickled array of objects, whose state ends with the list of its items.
        return list(literals(node[0].tobytes()).state[-1])
    dtype = _dtype(node.dtype, text_attribute(node, "kind"))
    if dtype.kind in "Mm":
        return list(node[:].astype(dtype))
    return (as_text(node[:]) if dtype == TEXT else node[:]).tolist()


def _table(tree: Hierarchy, group: Any) -> tuple[list[Field], int]:
    node = group["table"]
    array = tree.array(node)

    def block(member: str, meaning: str) -> _Block:
        stored, categories = node.dtype[member], None
        if _value(node, f"{member}_meta") == "category":
            known = group.get(f"meta/{member}/meta/table")
            categories = np.empty(0, TEXT) if known is None else known["values"]
        width = stored.shape[0] if stored.shape else 1
        return _Block(array, member, _dtype(stored.base, meaning), width, categories)

    homes = [
        (block(member, str(_value(node, f"{member}_dtype"))), _value(node, f"{member}_kind"))
        for member in _value(group, "values_cols")
    ]
    levels = _value(group, "levels")
    levels = levels if isinstance(levels, list) else []
    labels = [label for label in _value(group, "non_index_axes")[0][1] if label not in levels]
    fields = _in_order(labels, homes) + [_side(one) for one in _in_order(levels, homes)]
    info = (_value(group, "info") or {}).get("index", {})
    index = block("index", str(_value(node, "index_kind")))
    return [*fields, _side(index.field([column_name(info.get("index_name") or "index")]))], len(
        node
    )
