"""HDF5 files, and the marks by which MATLAB, netCDF and pandas say what a node is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays import RowArray
from pdd_stream.tables.formats.hdf5_arrays import array_of, opened
from pdd_stream.tables.formats.hierarchy import Entry, Hierarchy
from pdd_stream.tables.formats.packing import text_attribute
from pdd_stream.tables.formats.pandas_stores import pandas_entry
from pdd_stream.tables.formats.sparse import SparseArray
from pdd_stream.tables.sources import Source

MATLAB_NUMBERS = ("double", "single", "logical", "int", "uint")


@contextmanager
def hdf5_file(path: str) -> Iterator[Hierarchy]:
    with opened(path) as file:
        try:
            yield Hdf5(file, path, keep_open=False)
        except (OSError, RuntimeError, KeyError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"{path} is damaged ({error}); use a good copy.") from error


def open_node(node: h5py.Dataset | h5py.Group, dataset: str | None) -> Source:
    """Open the caller's own data set or group."""
    if not node:
        raise InputError("The HDF5 file is closed; keep it open, or give its path instead.")
    tree = Hdf5(node.file, node.file.filename, keep_open=True)
    if isinstance(node, h5py.Dataset) or dataset is None:
        return tree.open(node.name)
    return tree.open(dataset if dataset.startswith("/") else f"{node.name}/{dataset}")


class Hdf5(Hierarchy):
    kind = "HDF5"

    def __init__(self, file: h5py.File, path: str, keep_open: bool) -> None:
        super().__init__(file, path)
        self.keep_open = keep_open

    def is_array(self, node: Any) -> bool:
        return isinstance(node, h5py.Dataset)

    def children(self, group: Any) -> dict[str, Any]:
        # MATLAB and PyTables keep their own bookkeeping under these names.
        nodes = {name: group.get(name) for name in group if not name.startswith(("#", "_i_"))}
        return {
            name: one for name, one in nodes.items() if isinstance(one, h5py.Dataset | h5py.Group)
        }

    def identity(self, group: Any) -> Any:
        return group.id

    def array(self, node: Any, transposed: bool | None = None) -> RowArray:
        transposed = self.is_transposed(node) if transposed is None else transposed
        return array_of(node, transposed, self.keep_open)

    def is_transposed(self, node: Any) -> bool:
        return "MATLAB_class" in node.attrs

    def holds_values(self, node: Any) -> bool:
        if "MATLAB_class" in node.attrs:
            numbers = text_attribute(node, "MATLAB_class").startswith(MATLAB_NUMBERS)
            marks = {"MATLAB_empty", "MATLAB_object_decode"} & set(node.attrs)
            return numbers and not marks and node.dtype.names is None
        placeholder = text_attribute(node, "NAME").startswith("This is a netCDF dimension but not")
        return bool(node.shape) and not placeholder

    def is_coordinate(self, name: str, node: Any) -> bool:
        return node.is_scale

    def default_fill(self, node: Any) -> Any:
        marks = ("_NCProperties" in self.root.attrs, "_Netcdf4Dimid" in node.attrs)
        defined = node.id.get_create_plist().fill_value_defined()
        # netCDF's convention spares bytes, since any of their values may be meant.
        if any(marks) and defined == h5py.h5d.FILL_VALUE_USER_DEFINED and node.dtype.itemsize > 1:
            return node.fillvalue
        return None

    def group_entry(self, name: str, group: Any) -> Entry | None:
        if "pandas_type" in group.attrs:
            return pandas_entry(self, name, group)
        if "MATLAB_sparse" in group.attrs and "data" in group:
            shape = int(group.attrs["MATLAB_sparse"]), len(group["jc"]) - 1

            def array() -> RowArray:
                data, rows, starts = (self.array(group[one]) for one in ("data", "ir", "jc"))
                return SparseArray(data, rows, starts, shape, by_column=True)

            return self.matrix_entry(name, "sparse matrix", shape, group, array)
        return super().group_entry(name, group)
