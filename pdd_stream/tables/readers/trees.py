"""Finding the table in a tree of groups and arrays, such as HDF5, Zarr, xarray or a .npz file.

A format subclasses `Node` to say how its members are listed and read. `Tree` then finds everything
that could be a table, chooses one, and opens it with the labels that lie beside it.
"""

import math
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.runtime.errors import InputError, listing
from pdd_stream.tables.arrays import RowArray
from pdd_stream.tables.readers import encodings
from pdd_stream.tables.readers.lazy_arrays import SparseArray, as_row_array
from pdd_stream.tables.source import OTHER, Field, Role, Source, as_text, make_fields


class SeveralTablesError(InputError):
    """The file is fine, but does not say which of its tables is meant."""


class Rank(IntEnum):
    """Which table is taken when none is named: the only one of the first rank that has any."""

    MATRIX = 0
    COLUMNS = 1
    VECTOR = 2


class Candidate(NamedTuple):
    """Something that can be read as a table."""

    node: "Node"
    kind: str
    shape: tuple[int, ...]
    rank: Rank
    open: Callable[[], Source]

    @property
    def name(self) -> str:
        return self.node.path or "/"


class Node:
    """An array or a group. This class wraps arrays and dicts of them; `item` is what it wraps."""

    attrs: Mapping[str, Any] = {}
    # The name of each axis, where the format has them.
    axes: Sequence[str] = ()
    # The value that marks a missing one, if no attribute names it.
    fill: Any = None
    # The members that are listed but cannot be opened.
    broken_links: Sequence[str] = ()
    # A hidden group is searched only when it is named. Its members have nothing to do with each
    # other, so they are neither columns of one table nor labels.
    hidden = False

    def __init__(self, item: Any, name: str = "", parent: "Node | None" = None) -> None:
        self.item, self.name, self.parent = item, name, parent
        self.root: Node = parent.root if parent else self
        self.path: str = posixpath.join(parent.path, name) if parent else ""
        self.is_array = hasattr(item, "shape")
        # Rows come first. A group has no shape, nor has an array that holds no values.
        self.shape: tuple[int, ...] = tuple(item.shape or ()) if self.is_array else ()
        self.dtype = item.dtype if isinstance(getattr(item, "dtype", None), np.dtype) else OTHER
        # Two nodes with the same identity are links to the same group.
        self.identity: Any = self.path

    def list_children(self) -> Mapping[str, Any]:
        """Return the library's objects in this group by name."""
        return self.item

    def open_array(self) -> RowArray:
        return as_row_array(self.item)

    def open_vector(self) -> RowArray:
        """Open an array that is a single column, with a row for each value."""
        return self.open_array()

    def load(self) -> np.ndarray:
        """Load a short list, such as names or categories."""
        values = np.asarray(self.stored.item[:])
        if "categories" in self.members:  # these are codes, of which -1 stands for a blank
            return np.append(as_text(self.members["categories"].load()), "")[values]
        return encodings.join_characters(values) if self.holds_characters else values

    def get(self, path: str) -> "Node | None":
        """Return the node at a path below this one, if there is one."""
        node: Node | None = self
        for name in path.split("/"):
            if node and name not in ("", "."):
                node = node.members.get(name)
        return node

    def get_text(self, attribute: str) -> str:
        return encodings.get_text(self.attrs, attribute)

    @cached_property
    def members(self) -> "dict[str, Node]":
        children = {} if self.is_array else self.list_children()
        return {name: type(self)(item, name, self) for name, item in children.items()}

    @property
    def stored(self) -> "Node":
        """The array with a column's values. AnnData groups them with categories or a mask."""
        is_group = self.get_text("encoding-type").startswith(("categorical", "nullable"))
        return self.members["codes" if "codes" in self.members else "values"] if is_group else self

    @property
    def holds_characters(self) -> bool:
        """Whether each row is one text, spelt along the second axis as classic netCDF does."""
        return self.dtype == "S1" and len(self.shape) == len(self.axes) == 2

    @cached_property
    def coordinates(self) -> set[str]:
        """The members that label rows or columns, as a time, a latitude or a cell's name does."""
        nodes = [self, *self.members.values()]
        names = {name for node in nodes for name in node.get_text("coordinates").split()}
        names |= {node.name for node in nodes if node.name in node.axes}
        return names | {self.get_text("_index")}

    @cached_property
    def bounds(self) -> set[str]:
        """The members that give the edges of a coordinate's cells, and are no measurements."""
        names = {name + suffix for name in self.coordinates for suffix in ("_bnds", "_bounds")}
        for node in self.members.values():
            names |= {posixpath.basename(node.get_text(key)) for key in ("bounds", "climatology")}
        return names

    @cached_property
    def length(self) -> int | None:
        """The number of rows if this is a single column, and None otherwise."""
        shape = self.stored.shape
        is_column = self.holds_characters or math.prod(shape[1:]) == 1
        return shape[0] if shape and is_column else None

    def open_column(self) -> list[Field]:
        """Return a single column as a field, or as several if it holds records."""
        fields = make_fields(self.stored.open_vector(), None if self.dtype.shape else [self.name])
        # Early AnnData keeps the categories in a group of their own.
        early = self.parent and self.parent.get(f"__categories/{self.name}")
        categories = self.get("categories") or early
        if categories:
            encodings.decode_categories(fields[0], categories.load())
        elif not self.is_array:
            fields[0].mask, fields[0].nullable = self.members["mask"].open_array(), True
        elif self.holds_characters:
            fields[0].width, fields[0].decode = 1, encodings.join_characters
        elif len(fields) == 1:
            encodings.decode_packing(fields[0], self.attrs, self.fill)
            encodings.decode_enum(fields[0])
            encodings.decode_times(fields[0], self.attrs)
        return fields

    def find_table(self) -> Candidate | None:
        """Return the table that this node is as a whole, such as a matrix, if it is one."""
        if self.shape and (self.dtype.names or self.dtype.base.kind in "biuf"):
            is_vector = self.length is not None and not (self.dtype.shape or self.dtype.names)
            kind = "table of records" if self.dtype.names else "vector" if is_vector else "matrix"
            is_coordinate = self.parent and self.name in self.parent.coordinates
            rank = Rank.VECTOR if is_vector or is_coordinate else Rank.MATRIX
            shape = self.shape + self.dtype.shape
            return Candidate(self, kind, shape, rank, lambda: _open_matrix(self, self.open_array()))
        layout = self.get_text("encoding-type") or self.get_text("h5sparse_format")
        if self.is_array or not layout.startswith(("csr", "csc")):
            return None
        rows, width = map(int, self.attrs.get("shape", self.attrs.get("h5sparse_shape")))
        return self.as_sparse(("data", "indices", "indptr"), (rows, width), layout[:3] == "csc")

    def as_sparse(self, parts: Sequence[str], shape: tuple[int, int], by_column: bool) -> Candidate:
        """Return a group as a sparse matrix, given the names of the parts of a `SparseArray`."""

        def open_sparse() -> Source:
            arrays = [self.members[name].open_array() for name in parts]
            return _open_matrix(self, SparseArray(arrays, shape, by_column))

        return Candidate(self, "sparse matrix", shape, Rank.MATRIX, open_sparse)


class Tree(NamedTuple):
    """A whole file or store. `path` and `kind` name it and its format in messages."""

    root: Node
    path: str
    kind: str

    def list_tables(self) -> list[Candidate]:
        return list(_find_tables(self.root, set()))

    def open(self, dataset: str | None) -> Source:
        """Open the table with this name, or the only one in the group with this name."""
        node = self.root if self.root.is_array else self.root.get(dataset or "")
        if node is None:
            names = [table.name for table in self.list_tables()]
            remedy = f"choose one of {listing(names)}" if names else "it holds no table at all"
            is_link = str(dataset).strip("/") in self.root.broken_links
            link = " (or its link leads nowhere)" if is_link else ""
            raise InputError(f"{self.path} has no data set {dataset!r}{link}; {remedy}.")
        table = self._choose(node, named=bool(dataset))
        source = table.open()
        source.path, source.dataset = self.path, table.name
        source.kind = f"{self.kind} {table.kind}"
        # What is missing might have been another column, or the table that was meant.
        group = table.node.parent if table.node.is_array and table.node is not node else table.node
        if group and group.broken_links:
            links = listing(group.broken_links)
            note = f"Links in {self.path} lead nowhere, and were left out: {links}."
            source.notes = [*source.notes, note]
        return source

    def _choose(self, node: Node, named: bool) -> Candidate:
        tables = list(_find_tables(node, set()))
        if not tables:
            place = f"{node.path} in {self.path}" if node.path else self.path
            raise InputError(f"{place} holds no table of numbers; give one that does.")
        if node is self.root and _get_anndata_frame(node, "obs"):
            tables = [table for table in tables if table.name == "X"] or tables
        elif tables[0].node is node and _outweighs(tables[0], tables[1:], named):
            return tables[0]
        best_rank = min(table.rank for table in tables)
        choices = [table for table in tables if table.rank == best_rank]
        if len(choices) > 1:
            raise SeveralTablesError(
                f"{self.path} holds several tables; set dataset to one of "
                f"{listing(table.name for table in choices)}."
            )
        return choices[0]


def _outweighs(columns: Candidate, others: list[Candidate], named: bool) -> bool:
    """Tell whether a group's own columns are the table, rather than something else in the group.

    Columns that are longer than a matrix beside them cannot be its labels.
    """
    matrices = [table for table in others if table.rank == Rank.MATRIX]
    if named:
        beside = [table for table in matrices if table.node.parent is columns.node]
        return all(max(table.shape) < columns.shape[0] for table in beside)
    if any(table.rank == Rank.COLUMNS for table in others):
        return False
    return all(math.prod(table.shape) < columns.shape[0] for table in matrices)


def _find_tables(node: Node, visited: set[object]) -> Iterator[Candidate]:
    """Yield the tables at and below a node. A group of columns comes before its members."""
    table = node.find_table()
    if table:
        yield table
    elif not node.is_array and node.identity not in visited:
        visited.add(node.identity)
        columns = _find_columns(node)
        if columns:
            shape = columns[0].length or 0, len(columns)
            opener = partial(_open_columns, node, columns)
            yield Candidate(node, "group of columns", shape, Rank.COLUMNS, opener)
        for name, member in node.members.items():
            if name not in node.bounds and not member.hidden:
                yield from _find_tables(member, visited)


def _open_matrix(node: Node, array: RowArray) -> Source:
    fields, rows = make_fields(array), array.shape[0]
    if node.dtype.names:
        for field in fields:
            encodings.decode_enum(field)
    else:
        fields[0].names = _find_feature_names(node, fields[0].width)
        encodings.decode_packing(fields[0], node.attrs, node.fill)
    # Columns of the same length that lie beside the matrix can identify or filter its rows.
    for group in (node.parent, _get_anndata_frame(node.root, "obs")):
        for member in group.members.values() if group and not group.hidden else ():
            if member is not node and member.length == rows:
                fields += [replace(field, side=True) for field in member.open_column()]
    return Source("matrix", fields, rows)


def _find_columns(group: Node) -> list[Node]:
    """Return the members that make a table, if the longest columns are several."""
    vectors = [node for node in group.members.values() if node.length is not None]
    # A list of single characters may be one text, such as the name of a station.
    rows = max((node.length or 0 for node in vectors if node.dtype != "S1"), default=-1)
    order = as_text(group.attrs.get("column-order", [])).ravel().tolist()
    members = map(group.members.get, dict.fromkeys([*order, *group.members]))
    columns = [node for node in members if node and node.length == rows]
    # One n × 1 matrix among 1-D arrays is the data, and they are its labels.
    matrices = sum(len(node.shape) > 1 and not node.holds_characters for node in columns)
    return columns if len(columns) > 1 and matrices != 1 and not group.hidden else []


def _open_columns(group: Node, columns: list[Node]) -> Source:
    source = Source("group of columns", [], columns[0].length)
    for node in columns:
        for field in node.open_column():
            # An axis's own coordinate has no number among the columns, as a frame's index has none.
            field.side = node.name in node.axes or node.name == group.get_text("_index")
            if node.name in group.coordinates and field.hint is not Role.TIME:
                field.hint = Role.COORDINATE
            source.fields.append(field)
    others = [
        name
        for name, node in group.members.items()
        if node.shape and node.length != source.rows and name not in group.coordinates
        if node.length is not None or node.shape[0] != source.rows
    ]
    if others:
        source.notes = [f"Columns without {source.rows:,} rows were left out: {listing(others)}."]
    return source


def _get_anndata_frame(root: Node, path: str) -> Node | None:
    group = root.get(path)
    return group if group and "_index" in group.attrs else None


def _find_feature_names(node: Node, width: int) -> list[str] | None:
    """Take a matrix's column names from an attribute, AnnData's `var`, or a coordinate."""
    choices = [node.attrs.get("feature_names"), node.root.attrs.get("feature_names")]
    if node.path in ("X", "raw/X") or node.path.startswith("layers/"):
        genes = _get_anndata_frame(node.root, "raw/var" if node.path == "raw/X" else "var")
        choices.append(genes and genes.members[genes.get_text("_index")].load())
    axis = node.parent.members.get(node.axes[1]) if node.parent and len(node.axes) == 2 else None
    if axis and axis.length == width and axis.dtype.kind in "iuSUTO":
        # A bare number would be mistaken for a column's place.
        prefix = f"{axis.name}=" if axis.dtype.kind in "iu" else ""
        labels = [prefix + label for label in as_text(axis.load()).ravel().tolist()]
        choices.append(labels if len(set(labels)) == width else None)
    for names in choices:
        if names is not None and np.shape(names) == (width,):
            return as_text(names).tolist()
    return None
