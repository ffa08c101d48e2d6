"""Finding the tables in a tree of groups and arrays, as HDF5 and Zarr both are."""

import math
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays import RowArray
from pdd_stream.tables.formats.packing import Categories, text_attribute, unpack
from pdd_stream.tables.formats.sparse import SparseArray
from pdd_stream.tables.options import listing
from pdd_stream.tables.sources import Field, Source, as_text, fields_of


class SeveralTablesError(InputError):
    """The file is fine, but does not say which of its tables is meant."""


class Rank(IntEnum):
    """Which table is taken when none is named: the only one of the first rank that has any."""

    MATRIX = 0
    COLUMNS = 1
    VECTOR = 2


class Entry(NamedTuple):
    """Something that can be read as a table."""

    name: str
    kind: str
    shape: tuple[int, ...]
    rank: Rank
    source: Callable[[], Source]


class Hierarchy:
    """The search, and AnnData's layout. A subclass supplies the library's own calls."""

    kind: str

    def __init__(self, root: Any, path: str) -> None:
        self.root, self.path = root, path

    def is_array(self, node: Any) -> bool:
        raise NotImplementedError

    def children(self, group: Any) -> dict[str, Any]:
        raise NotImplementedError

    def array(self, node: Any, transposed: bool | None = None) -> RowArray:
        raise NotImplementedError

    def is_coordinate(self, name: str, node: Any) -> bool:
        """Whether a 1-D array labels an axis, as netCDF's `time` does."""
        raise NotImplementedError

    def identity(self, group: Any) -> Any:
        return group.name

    def is_transposed(self, node: Any) -> bool:
        return False

    def holds_values(self, node: Any) -> bool:
        return bool(node.shape)

    def default_fill(self, node: Any) -> Any:
        return None

    def open(self, dataset: str | None) -> Source:
        """Open the table with this name, or the only one in the group with this name."""
        name = (dataset or "").strip("/")
        node = self.root.get(name) if name else self.root
        if node is None:
            names = [entry.name for entry in self.entries()]
            remedy = f"choose one of {listing(names)}" if names else "it holds no table at all"
            link = " (or its link leads nowhere)" * (name in self.root)
            raise InputError(f"{self.path} has no data set {dataset!r}{link}; {remedy}.")
        entries = list(self._walk(name, node, set()))
        if not entries:
            place = f"{name} in {self.path}" if name else self.path
            raise InputError(f"{place} holds no table of numbers; give one that does.")
        if dataset and entries[0].name == (name or "/") and entries[0].rank != Rank.COLUMNS:
            entry = entries[0]
        else:
            entry = self._only(entries, name, bool(dataset))
        source = entry.source()
        source.path, source.dataset = self.path, entry.name
        source.kind = f"{self.kind} {entry.kind}"
        return source

    def entries(self) -> list[Entry]:
        return list(self._walk("", self.root, set()))

    def _only(self, entries: list[Entry], home: str, named: bool) -> Entry:
        by_name = {entry.name: entry for entry in entries}
        if not home and "X" in by_name and self._annotations("obs") is not None:
            return by_name["X"]
        inside = [entry for entry in entries if posixpath.dirname(entry.name) == home]
        if named and (own := by_name.get(home or "/")) and all(one.rank for one in inside):
            return own
        best = min(entry.rank for entry in entries)
        choices = [entry for entry in entries if entry.rank == best]
        if len(choices) > 1:
            raise SeveralTablesError(
                f"{self.path} holds several tables; set dataset to one of "
                f"{listing(entry.name for entry in choices)}."
            )
        return choices[0]

    def _walk(self, name: str, node: Any, seen: set[Any]) -> Iterator[Entry]:
        if self.is_array(node):
            if entry := self._array_entry(name, node):
                yield entry
        elif not hasattr(node, "keys") or self.identity(node) in seen:
            return
        elif entry := self.group_entry(name, node):
            yield entry
        else:
            seen.add(self.identity(node))
            children = self.children(node)
            if entry := self._columns_entry(name, node, children):
                yield entry
            bounds = {text_attribute(child, "bounds") for child in children.values()}
            for member, child in children.items():
                if member not in bounds:
                    yield from self._walk(posixpath.join(name, member), child, seen)

    def _shape(self, node: Any) -> tuple[int, ...]:
        return tuple(node.shape[:: -1 if self.is_transposed(node) else 1])

    def _array_entry(self, name: str, node: Any) -> Entry | None:
        dtype = np.dtype(node.dtype)
        if not self.holds_values(node) or not (dtype.names or dtype.base.kind in "biuf"):
            return None
        shape = self._shape(node) + dtype.shape
        flat = self._length(node) is not None and not dtype.shape
        kind = "table of records" if dtype.names else "vector" if flat else "matrix"
        entry = self.matrix_entry(name, kind, shape, node, lambda: self.array(node))
        return entry._replace(rank=Rank.VECTOR) if flat and not dtype.names else entry

    def matrix_entry(
        self, name: str, kind: str, shape: tuple[int, ...], node: Any, array: Callable[[], RowArray]
    ) -> Entry:
        def source() -> Source:
            fields = fields_of(array())
            if fields[0].names is None:
                fields[0].names = self._feature_names(name, node, fields[0].width)
                unpack(fields[0], node, self.default_fill(node) if self.is_array(node) else None)
            return Source(kind, fields + self._beside(name, shape[0]), shape[0])

        return Entry(name or "/", kind, shape, Rank.MATRIX, source)

    def group_entry(self, name: str, group: Any) -> Entry | None:
        """Return the table that a whole group stands for, if it is such a group."""
        layout = text_attribute(group, "encoding-type") or text_attribute(group, "h5sparse_format")
        if not layout.startswith(("csr", "csc")):
            return None
        rows, width = map(int, group.attrs.get("shape", group.attrs.get("h5sparse_shape")))

        def array() -> RowArray:
            data, indices, starts = (
                self.array(group[one]) for one in ("data", "indices", "indptr")
            )
            return SparseArray(data, indices, starts, (rows, width), layout.startswith("csc"))

        return self.matrix_entry(name, "sparse matrix", (rows, width), group, array)

    def _length(self, node: Any) -> int | None:
        """Return the length of a node that is a single column, else None."""
        if not self.is_array(node):
            layout = text_attribute(node, "encoding-type")
            member = "codes" if layout == "categorical" else "values"
            encoded = layout.startswith(("categorical", "nullable"))
            return node[member].shape[0] if encoded else None
        if not self.holds_values(node):
            return None
        # MATLAB has no 1-D arrays, and its vectors lie either way.
        lying = self.is_transposed(node) and len(node.shape) == 2 and 1 in node.shape
        return math.prod(node.shape) if lying or math.prod(node.shape[1:]) == 1 else None

    def _column(self, name: str, node: Any, group: Any) -> list[Field]:
        if self.is_array(node):
            array = self.array(node, transposed=self.is_transposed(node) and node.shape[0] == 1)
            fields = fields_of(array, [name] if not np.dtype(node.dtype).shape else None)
            if "categories" in node.attrs and f"__categories/{name}" in group:
                Categories.apply(fields[0], group[f"__categories/{name}"][:])
            elif len(fields) == 1:
                unpack(fields[0], node, self.default_fill(node))
            return fields
        if "codes" in node:
            (field,) = fields_of(self.array(node["codes"]), [name])
            Categories.apply(field, node["categories"][:])
            return [field]
        (field,) = fields_of(self.array(node["values"]), [name])
        field.mask, field.nullable = self.array(node["mask"]), True
        return [field]

    def _columns_entry(self, name: str, group: Any, children: dict[str, Any]) -> Entry | None:
        lengths = {member: self._length(child) for member, child in children.items()}
        counts = Counter(length for length in lengths.values() if length is not None)
        shared = [length for length, count in counts.items() if count > 1]
        if not shared or max(shared) < max(counts):
            return None
        rows = max(shared)
        order = as_text(group.attrs.get("column-order", [])).ravel().tolist()
        members = [one for one in dict.fromkeys([*order, *lengths]) if lengths.get(one) == rows]
        # One n × 1 matrix among 1-D arrays is the data, and they are its labels.
        if sum(len(getattr(children[one], "shape", ())) > 1 for one in members) == 1:
            return None

        def source() -> Source:
            fields = []
            for member in members:
                child = children[member]
                labels = member == text_attribute(group, "_index")
                for field in self._column(member, child, group):
                    field.side = labels or (
                        self.is_array(child) and self.is_coordinate(member, child)
                    )
                    fields.append(field)
            found = Source("group of columns", fields, rows)
            others = [
                member
                for member, length in lengths.items()
                if length not in (None, rows) and not self.is_coordinate(member, children[member])
            ]
            if others:
                found.notes = [f"Columns without {rows:,} rows were left out: {listing(others)}."]
            return found

        return Entry(name or "/", "group of columns", (rows, len(members)), Rank.COLUMNS, source)

    def _annotations(self, name: str) -> Any:
        """Return one of AnnData's data frames, if the file has it."""
        group = None if self.is_array(self.root) else self.root.get(name)
        return group if group is not None and "_index" in group.attrs else None

    def _beside(self, name: str, rows: int) -> list[Field]:
        """Return the columns of the same length that lie beside an array, for index and where."""
        if not name:
            return []
        home, own = posixpath.split(name)
        groups = [self.root[home] if home else self.root, self._annotations("obs")]
        fields = [
            field
            for group in groups
            if group is not None
            for member, child in self.children(group).items()
            if member != own and self._length(child) == rows
            for field in self._column(member, child, group)
        ]
        for field in fields:
            field.side = True
        return fields

    def _feature_names(self, name: str, node: Any, width: int) -> list[str] | None:
        choices = [node.attrs.get("feature_names"), self.root.attrs.get("feature_names")]
        if name in ("X", "raw/X") or name.startswith("layers/"):
            genes = self._annotations("raw/var" if name == "raw/X" else "var")
            if genes is not None:
                labels = genes[text_attribute(genes, "_index")]
                choices.append((labels if self.is_array(labels) else labels["values"])[:])
        for names in choices:
            if names is not None and np.shape(names) == (width,):
                return as_text(names).tolist()
        return None
