"""HDF5 files, and the marks by which MATLAB, netCDF and pandas say what a node is."""

import math
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import h5py

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays.rows import RowArray
from pdd_stream.tables.columns.fields import Source, as_text
from pdd_stream.tables.formats.trees.hdf5_arrays import Readable, array_of
from pdd_stream.tables.formats.trees.hdf5_storage import opened
from pdd_stream.tables.formats.trees.hierarchy import Hierarchy
from pdd_stream.tables.formats.trees.nodes import Node
from pdd_stream.tables.formats.trees.pandas_stores import PandasStore

MATLAB_NUMBERS = ("double", "single", "logical", "int", "uint")


@contextmanager
def hdf5_file(path: str) -> Iterator[Hierarchy]:
    with opened(path) as file:
        try:
            yield Hierarchy(Hdf5Node(file), path, "HDF5")
        except (OSError, RuntimeError, KeyError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"{path} is damaged ({error}); use a good copy.") from error


def open_node(node: h5py.Dataset | h5py.Group, dataset: str | None) -> Source:
    """Open the caller's own data set or group."""
    if not node:
        raise InputError("The HDF5 file is closed; keep it open, or give its path instead.")
    name = str(as_text(node.name))
    name = posixpath.join(name, dataset) if dataset and isinstance(node, h5py.Group) else name
    return Hierarchy(_CallersNode(node.file), node.file.filename, "HDF5").open(name)


class Hdf5Node(Node):
    keep_open = False

    def __init__(self, held: Any, name: str = "", parent: Node | None = None) -> None:
        if isinstance(held, h5py.Dataset):
            held = Readable(held.id)
        super().__init__(held, name, parent)
        self.attrs, self.identity = held.attrs, held.id
        self.lengths: dict[h5py.Dataset, int] = getattr(parent, "lengths", {})
        self.transposed = self.is_array and "MATLAB_class" in held.attrs
        if self.transposed:
            marks = {"MATLAB_empty", "MATLAB_object_decode"} & set(held.attrs) or self.dtype.names
            numbers = self.text("MATLAB_class").startswith(MATLAB_NUMBERS) and not marks
            self.shape = self.shape[::-1] if numbers else ()
        elif self.text("NAME").startswith("This is a netCDF dimension but not"):
            self.shape = ()
        elif self.shape:
            self._read_netcdf_marks()

    def _read_netcdf_marks(self) -> None:
        held, scales = self.held, []
        if held.is_scale:
            self.axes, scales = [self.name], [held]
        elif "DIMENSION_LIST" in self.attrs:
            with suppress(KeyError, ValueError, RuntimeError, IndexError, TypeError):
                scales = [held.file[ones[0]] for ones in self.attrs["DIMENSION_LIST"]]
                self.axes = [posixpath.basename(scale.name) for scale in scales]
        if "_NCProperties" not in self.root.attrs and "_Netcdf4Dimid" not in self.attrs:
            return
        defined = held.id.get_create_plist().fill_value_defined()
        # netCDF's convention spares bytes, since any of their values may be meant.
        if self.dtype.kind in "iuf" and self.dtype.itemsize > 1:
            self.fill = held.fillvalue if defined == h5py.h5d.FILL_VALUE_USER_DEFINED else None
        if scales and held.maxshape[0] is None and self.shape[0] and self.fill is not None:
            # An unlimited dimension is as long as the longest variable along it.
            lengths, scale = self.lengths, scales[0]
            if scale not in lengths:
                uses = scale.attrs.get("REFERENCE_LIST", ())
                lengths[scale] = max([len(scale), *(held.file[one].shape[at] for one, at in uses)])
            self.shape = (max(self.shape[0], lengths[scale]), *self.shape[1:])

    def children(self) -> dict[str, Any]:
        found = {str(as_text(name)): self.held.get(name) for name in self.held}
        self.lost = [name for name, one in found.items() if one is None]
        return {
            name: one
            for name, one in found.items()
            if isinstance(one, h5py.Dataset)
            # MATLAB and PyTables keep their own bookkeeping in groups with these names.
            or (isinstance(one, h5py.Group) and not name.startswith(("#", "_i_")))
        }

    def array(self, transposed: bool | None = None) -> RowArray:
        transposed = self.transposed if transposed is None else transposed
        array = array_of(self.held, transposed, self.keep_open)
        array.shape = (self.shape[0], *array.shape[1:]) if self.fill is not None else array.shape
        return array

    @cached_property
    def length(self) -> int | None:
        # MATLAB has no 1-D arrays, and its vectors lie either way.
        lying = self.transposed and len(self.shape) == 2 and 1 in self.shape
        return math.prod(self.shape) if lying else super().length

    def vector(self) -> RowArray:
        return self.array(self.transposed and self.shape[1:] == (1,))

    def store(self) -> Source:
        return PandasStore(self)

    def sparse(self) -> tuple[tuple[str, ...], tuple[int, int], bool] | None:
        if "MATLAB_sparse" not in self.attrs or "data" not in self.members:
            return super().sparse()
        shape = int(self.attrs["MATLAB_sparse"]), len(self.held["jc"]) - 1
        return ("data", "ir", "jc"), shape, True


class _CallersNode(Hdf5Node):
    """Read through the caller's own handle, which may see more than the disk holds."""

    keep_open = True
