"""Trees of groups and arrays, as HDF5, Zarr, xarray and a dict of arrays all are."""

import math
import posixpath
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays.lazy import rows_of
from pdd_stream.tables.arrays.rows import RowArray
from pdd_stream.tables.arrays.sparse import SparseArray
from pdd_stream.tables.columns.fields import OTHER, Field, Source, as_text, fields_of
from pdd_stream.tables.columns.packing import Categories, decode_column


class Node:
    """An array, or a dict of nodes. A subclass supplies another library's calls."""

    attrs: Mapping[str, Any] = {}
    # The name of each axis, where the format has them.
    axes: Sequence[str] = ()
    # The value that marks a gap, if no attribute names one.
    fill: Any = None
    # Members that are listed but cannot be opened.
    lost: Sequence[str] = ()

    def __init__(self, held: Any, name: str = "", parent: "Node | None" = None) -> None:
        self.held, self.name, self.parent = held, name, parent
        self.root: Node = parent.root if parent else self
        self.path: str = posixpath.join(parent.path, name) if parent else ""
        self.is_array = hasattr(held, "shape")
        # Rows come first. A group has no shape, nor has an array that holds no values.
        self.shape: tuple[int, ...] = tuple(held.shape or ()) if self.is_array else ()
        self.dtype = held.dtype if isinstance(getattr(held, "dtype", 0), np.dtype) else OTHER
        self.identity: Any = self.path

    def children(self) -> Mapping[str, Any]:
        return self.held

    def array(self) -> RowArray:
        return rows_of(self.held)

    def vector(self) -> RowArray:
        """Return an array that is a single column, stood upright."""
        return self.array()

    def whole(self) -> np.ndarray:
        """Load a short list, such as names or categories."""
        return np.asarray(self.held[:]) if self.is_array else self.members["values"].whole()

    def store(self) -> Source:
        """Return the frame that pandas wrote to this group."""
        raise InputError(f"{self.path} is a pandas store outside HDF5; save it as Parquet.")

    def sparse(self) -> tuple[tuple[str, ...], tuple[int, int], bool] | None:
        """Return a sparse matrix's three members, its shape, and whether it lies by column."""
        layout = self.text("encoding-type") or self.text("h5sparse_format")
        if self.is_array or not layout.startswith(("csr", "csc")):
            return None
        rows, width = map(int, self.attrs.get("shape", self.attrs.get("h5sparse_shape")))
        return ("data", "indices", "indptr"), (rows, width), layout.startswith("csc")

    def matrix(self) -> RowArray:
        if (layout := self.sparse()) is None:
            return self.array()
        return SparseArray([self.members[one].array() for one in layout[0]], *layout[1:])

    @cached_property
    def members(self) -> "dict[str, Node]":
        found = {} if self.is_array else self.children()
        return {name: type(self)(held, name, self) for name, held in found.items()}

    def get(self, path: str) -> "Node | None":
        node: Node | None = self
        for name in path.split("/"):
            node = node.members.get(name) if node and name not in ("", ".") else node
        return node

    def text(self, attribute: str) -> str:
        """Return an attribute that holds text, or "" if there is none."""
        value = self.attrs.get(attribute)
        return str(as_text(value)) if isinstance(value, str | bytes) else ""

    @cached_property
    def coordinates(self) -> set[str]:
        """The members that label rows or columns, as a time, a latitude or a cell's name does."""
        nodes = [self, *self.members.values()]
        named = {name for one in nodes for name in one.text("coordinates").split()}
        return named | {one.name for one in nodes if one.name in one.axes} | {self.text("_index")}

    @cached_property
    def length(self) -> int | None:
        """The number of rows, if this is a single column."""
        if self.text("encoding-type").startswith(("categorical", "nullable")):
            return self.members["codes" if "codes" in self.members else "values"].length
        return self.shape[0] if self.shape and math.prod(self.shape[1:]) == 1 else None

    def column(self) -> list[Field]:
        """Return a single column as a field, or as several if it holds records."""
        if self.is_array:
            fields = fields_of(self.vector(), None if self.dtype.shape else [self.name])
            # Early AnnData keeps the categories in a group of their own.
            if self.parent and (known := self.parent.get(f"__categories/{self.name}")):
                Categories.apply(fields[0], known.whole())
            elif len(fields) == 1:
                decode_column(fields[0], self)
            return fields
        if "codes" in self.members:
            (field,) = fields_of(self.members["codes"].array(), [self.name])
            Categories.apply(field, self.members["categories"].whole())
        else:
            (field,) = fields_of(self.members["values"].array(), [self.name])
            field.mask, field.nullable = self.members["mask"].array(), True
        return [field]
