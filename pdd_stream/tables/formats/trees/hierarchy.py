"""Finding the tables in a tree of nodes, and choosing one."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from pdd_stream.runtime.errors import InputError, listing
from pdd_stream.tables.columns.fields import Role, Source, as_text, fields_of
from pdd_stream.tables.columns.packing import name_enum, unpack
from pdd_stream.tables.formats.trees.nodes import Node


class SeveralTablesError(InputError):
    """The file is fine, but does not say which of its tables is meant."""


class Rank(IntEnum):
    """Which table is taken when none is named: the only one of the first rank that has any."""

    MATRIX = 0
    COLUMNS = 1
    VECTOR = 2


class Entry(NamedTuple):
    """Something that can be read as a table."""

    node: Node
    kind: str
    shape: tuple[int, ...]
    rank: Rank
    source: Callable[[], Source]

    @property
    def name(self) -> str:
        return self.node.path or "/"


class Hierarchy(NamedTuple):
    root: Node
    path: str
    kind: str

    def entries(self) -> list[Entry]:
        return list(_walk(self.root, set()))

    def open(self, dataset: str | None) -> Source:
        """Open the table with this name, or the only one in the group with this name."""
        node = self.root if self.root.is_array else self.root.get(dataset or "")
        if node is None:
            names = [entry.name for entry in self.entries()]
            remedy = f"choose one of {listing(names)}" if names else "it holds no table at all"
            link = " (or its link leads nowhere)" * (str(dataset).strip("/") in self.root.lost)
            raise InputError(f"{self.path} has no data set {dataset!r}{link}; {remedy}.")
        entry = self._only(node, bool(dataset))
        source = entry.source()
        source.path, source.dataset = self.path, entry.name
        source.kind = f"{self.kind} {entry.kind}"
        # What is missing might have been another column, or the table that was meant.
        home = entry.node.parent if entry.node.is_array and entry.node is not node else entry.node
        if home and home.lost:
            note = f"Links in {self.path} lead nowhere, and were left out: {listing(home.lost)}."
            source.notes = [*source.notes, note]
        return source

    def _only(self, node: Node, named: bool) -> Entry:
        entries = list(_walk(node, set()))
        if not entries:
            place = f"{node.path} in {self.path}" if node.path else self.path
            raise InputError(f"{place} holds no table of numbers; give one that does.")
        first = entries[0]
        if node is self.root and _annotations(node, "obs"):
            entries = [entry for entry in entries if entry.name == "X"] or entries
        elif first.node is node:
            # Series longer than a matrix beside them cannot be its labels.
            rivals = [one for one in entries[1:] if one.node.parent is node or not named]
            size = max if named else math.prod
            if all(one.rank or size(one.shape) < first.shape[0] for one in rivals) and (
                named or [one.rank for one in entries].count(Rank.COLUMNS) == 1
            ):
                return first
        best = min(entry.rank for entry in entries)
        choices = [entry for entry in entries if entry.rank == best]
        if len(choices) > 1:
            raise SeveralTablesError(
                f"{self.path} holds several tables; set dataset to one of "
                f"{listing(entry.name for entry in choices)}."
            )
        return choices[0]


def _walk(node: Node, seen: set[object]) -> Iterator[Entry]:
    if node.is_array:
        if node.shape and (node.dtype.names or node.dtype.base.kind in "biuf"):
            flat = node.length is not None and not (node.dtype.shape or node.dtype.names)
            kind = "table of records" if node.dtype.names else "vector" if flat else "matrix"
            labels = node.parent and node.name in node.parent.coordinates
            rank = Rank.VECTOR if flat or labels else Rank.MATRIX
            yield Entry(node, kind, node.shape + node.dtype.shape, rank, partial(_matrix, node))
    elif layout := node.sparse():
        yield Entry(node, "sparse matrix", layout[1], Rank.MATRIX, partial(_matrix, node))
    elif layout_name := node.text("pandas_type"):
        shape: tuple[int, ...] = 0, 0
        with suppress(InputError):  # raised again if this table is chosen
            store = node.store()
            shape = store.rows or 0, sum(one.width for one in store.fields if not one.side)
        kind = f"pandas {'table' if 'table' in layout_name else 'fixed'} store"
        yield Entry(node, kind, shape, Rank.MATRIX, node.store)
    elif node.identity not in seen:
        seen.add(node.identity)
        if columns := _columns_of(node):
            shape = columns[0].length or 0, len(columns)
            yield Entry(node, "group of columns", shape, Rank.COLUMNS, partial(_columns, node))
        bounds = {member.text("bounds") for member in node.members.values()}
        for name, member in node.members.items():
            if name not in bounds:
                yield from _walk(member, seen)


def _matrix(node: Node) -> Source:
    array = node.matrix()
    fields, rows = fields_of(array), array.shape[0]
    if fields[0].names is None:
        fields[0].names = _feature_names(node, fields[0].width)
        unpack(fields[0], node)
    if node.dtype.names:
        fields = list(map(name_enum, fields))
    # Columns of the same length that lie beside the matrix can identify or filter its rows.
    for group in filter(None, (node.parent, _annotations(node.root, "obs"))):
        for member in group.members.values():
            if member is not node and member.length == rows:
                fields += (replace(field, side=True) for field in member.column())
    return Source("matrix", fields, rows)


def _columns_of(group: Node) -> list[Node]:
    """Return the members that make a table, if the longest columns are several."""
    lengths = [one.length for one in group.members.values() if one.length is not None]
    rows = max(lengths, default=-1)
    order = as_text(group.attrs.get("column-order", [])).ravel().tolist()
    members = map(group.members.get, dict.fromkeys([*order, *group.members]))
    columns = [one for one in members if one and one.length == rows]
    # One n × 1 matrix among 1-D arrays is the data, and they are its labels.
    labelled = sum(len(one.shape) > 1 for one in columns) == 1
    return columns if len(columns) > 1 and not labelled else []


def _columns(group: Node) -> Source:
    columns = _columns_of(group)
    source = Source("group of columns", [], columns[0].length)
    for node in columns:
        for field in node.column():
            # An axis's own coordinate has no number among the columns, as a frame's index has none.
            field.side = node.name in node.axes or node.name == group.text("_index")
            if node.name in group.coordinates and field.hint is not Role.TIME:
                field.hint = Role.COORDINATE
            source.fields.append(field)
    others = [
        name
        for name, one in group.members.items()
        if one.shape and one.length != source.rows and name not in group.coordinates
        if one.length is not None or one.shape[0] != source.rows
    ]
    if others:
        source.notes = [f"Columns without {source.rows:,} rows were left out: {listing(others)}."]
    return source


def _annotations(root: Node, path: str) -> Node | None:
    """Return one of AnnData's data frames, if the tree has it."""
    group = root.get(path)
    return group if group and "_index" in group.attrs else None


def _feature_names(node: Node, width: int) -> list[str] | None:
    choices = [node.attrs.get("feature_names"), node.root.attrs.get("feature_names")]
    if node.path in ("X", "raw/X") or node.path.startswith("layers/"):
        genes = _annotations(node.root, "raw/var" if node.path == "raw/X" else "var")
        choices.append(genes and genes.members[genes.text("_index")].whole())
    axis = node.parent.members.get(node.axes[1]) if node.parent and len(node.axes) == 2 else None
    if axis and axis.shape == (width,) and axis.dtype.kind in "iuSUTO":
        # A bare number would be mistaken for a column's place.
        prefix = f"{axis.name}=" * (axis.dtype.kind in "iu")
        labels = [prefix + label for label in as_text(axis.whole()).tolist()]
        choices.append(labels if len(set(labels)) == width else None)
    found = (names for names in choices if names is not None and np.shape(names) == (width,))
    return next((as_text(names).tolist() for names in found), None)
