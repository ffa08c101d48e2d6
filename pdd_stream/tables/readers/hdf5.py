"""HDF5 files as trees, with the marks by which MATLAB, netCDF and pandas say what a node is."""

import math
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import h5py
import numpy as np

from pdd_stream.runtime.errors import InputError, refusing_damage
from pdd_stream.runtime.paths import Url
from pdd_stream.tables.arrays import RowArray
from pdd_stream.tables.readers.encodings import default_netcdf_fill
from pdd_stream.tables.readers.hdf5_arrays import (
    Dataset,
    DatasetArray,
    load_filters,
    open_dataset,
    open_file,
)
from pdd_stream.tables.readers.pandas_stores import PandasStore
from pdd_stream.tables.readers.trees import Candidate, Node, Rank, Tree
from pdd_stream.tables.source import Source, as_text

MATLAB_NUMBERS = ("double", "single", "logical", "int", "uint")


@contextmanager
def open_hdf5(path: str) -> Iterator[Tree]:
    """Open an HDF5 file for as long as it takes to choose a table. Arrays reopen it to read."""
    with open_file(path) as file, refusing_damage(path, "use a good copy, or save it again"):
        root = Hdf5Node(file)
        root.url = path if isinstance(path, Url) else None
        yield Tree(root, path, "HDF5")


def open_h5py_object(item: h5py.Dataset | h5py.Group, dataset: str | None) -> Source:
    """Open the caller's own data set or group."""
    if not item:
        raise InputError("The HDF5 file is closed; keep it open, or give its path instead.")
    name = str(as_text(item.name))
    if dataset and isinstance(item, h5py.Group):
        name = posixpath.join(name, dataset)
    root = Hdf5Node(item.file)
    root.keep_open = True
    return Tree(root, item.file.filename, "HDF5").open(name)


class Hdf5Node(Node):
    """An h5py data set or group."""

    root: "Hdf5Node"
    # Of the root: the file's URL if it is remote, and whether it is read through the caller's own
    # handle, which may see more than the disk has.
    url: Url | None = None
    keep_open = False
    # MATLAB stores an array with its axes reversed.
    transposed = False

    def __init__(self, item: Any, name: str = "", parent: Node | None = None) -> None:
        super().__init__(Dataset(item.id) if isinstance(item, h5py.Dataset) else item, name, parent)
        self.attrs, self.identity = item.attrs, item.id
        # The lengths of netCDF's unlimited dimensions, which all nodes of a file share.
        self.dimension_lengths: dict[h5py.Dataset, int] = getattr(parent, "dimension_lengths", {})
        if not self.is_array:
            # MATLAB and PyTables keep their own bookkeeping in groups with these names.
            self.hidden = name.startswith(("#", "_i_"))
        elif h5py.check_ref_dtype(self.dtype) is h5py.Reference and self.shape:
            # A field of a MATLAB struct array, or a cell array, is a list of other arrays.
            self.is_array, self.hidden, self.shape = False, True, ()
        elif "MATLAB_class" in self.attrs:
            self._read_matlab_marks()
        elif self.get_text("NAME").startswith("This is a netCDF dimension but not"):
            self.shape = ()
        elif self.shape:
            self._read_netcdf_marks()

    def _read_matlab_marks(self) -> None:
        is_special = "MATLAB_empty" in self.attrs or "MATLAB_object_decode" in self.attrs
        is_numeric = self.get_text("MATLAB_class").startswith(MATLAB_NUMBERS)
        is_complex = bool(self.dtype.names)
        self.transposed = True
        self.shape = self.shape[::-1] if is_numeric and not (is_special or is_complex) else ()

    def _read_netcdf_marks(self) -> None:
        dataset, dimensions = self.item, []
        if dataset.is_scale:
            self.axes, dimensions = [self.name], [dataset]
            if self.dtype == "S1" and len(self.shape) == 2:
                self.axes.append("characters")  # a coordinate does not list its further axes
        elif "DIMENSION_LIST" in self.attrs:
            with suppress(KeyError, ValueError, RuntimeError, IndexError, TypeError):
                dimensions = [dataset.file[scales[0]] for scales in self.attrs["DIMENSION_LIST"]]
                self.axes = [posixpath.basename(dimension.name) for dimension in dimensions]
        if "_NCProperties" not in self.root.attrs and "_Netcdf4Dimid" not in self.attrs:
            return
        self.fill = default_netcdf_fill(self.dtype)
        if self.fill is None:
            return
        if dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
            self.fill = dataset.fillvalue
        if dimensions and dataset.maxshape[0] is None and self.shape[0]:
            self.shape = (max(self.shape[0], self._measure(dimensions[0])), *self.shape[1:])

    def _measure(self, dimension: h5py.Dataset) -> int:
        """Return the length of an unlimited dimension, which is that of its longest variable."""
        if dimension not in self.dimension_lengths:
            uses = dimension.attrs.get("REFERENCE_LIST", ())
            lengths = [dimension.file[variable].shape[axis] for variable, axis in uses]
            self.dimension_lengths[dimension] = max([len(dimension), *lengths])
        return self.dimension_lengths[dimension]

    def list_children(self) -> dict[str, Any]:
        if isinstance(self.item, h5py.Dataset):
            references = enumerate(self.item[...].ravel())
            return {str(at): self.item.file[target] for at, target in references if target}
        children = {str(as_text(name)): self._follow_link(name) for name in self.item}
        self.broken_links = [name for name, child in children.items() if child is None]
        kinds = h5py.Dataset | h5py.Group
        return {name: child for name, child in children.items() if isinstance(child, kinds)}

    def _follow_link(self, name: str) -> Any:
        # For a link out of a remote file, HDF5 would look into that same file again.
        if self.root.url and isinstance(self.item.get(name, getlink=True), h5py.ExternalLink):
            return None
        return self.item.get(name)

    def open_array(self, transposed: bool | None = None) -> RowArray:
        transposed = self.transposed if transposed is None else transposed
        array = open_dataset(self.item, self.root.url, transposed, self.root.keep_open)
        if isinstance(array, DatasetArray) and self.fill is not None:
            # A netCDF variable may be stored shorter than its unlimited dimension.
            array.shape, array.fill = (self.shape[0], *array.shape[1:]), self.fill
        return array

    def open_vector(self) -> RowArray:
        return self.open_array(self.transposed and self.shape[1:] == (1,))

    def load(self) -> np.ndarray:
        load_filters(self.stored.item)
        return super().load()

    @cached_property
    def length(self) -> int | None:
        # MATLAB has no 1-D arrays, and its vectors lie either way.
        is_vector = self.transposed and len(self.shape) == 2 and 1 in self.shape
        return math.prod(self.shape) if is_vector else super().length

    def find_table(self) -> Candidate | None:
        if "MATLAB_sparse" in self.attrs and "data" in self.members:
            shape = int(self.attrs["MATLAB_sparse"]), len(self.item["jc"]) - 1
            return self.as_sparse(("data", "ir", "jc"), shape, by_column=True)
        if self.is_array or not self.get_text("pandas_type"):
            return super().find_table()
        shape = 0, 0
        with suppress(InputError):  # raised again if this table is chosen
            store = PandasStore(self)
            shape = store.rows or 0, sum(field.width for field in store.fields if not field.side)
        kind = f"pandas {'table' if 'table' in self.get_text('pandas_type') else 'fixed'} store"
        return Candidate(self, kind, shape, Rank.MATRIX, partial(PandasStore, self))
