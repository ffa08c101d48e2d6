"""Choosing the reader for an object that is already in the process."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError, listing
from pdd_stream.tables.arrays import WINDOW, MappedArray, MemoryArray, RowArray, find_memmap
from pdd_stream.tables.readers import frames
from pdd_stream.tables.readers.encodings import default_netcdf_fill
from pdd_stream.tables.readers.lazy_arrays import as_row_array
from pdd_stream.tables.readers.trees import Node, Tree
from pdd_stream.tables.source import Field, Source, is_a, make_fields
from pdd_stream.tables.spec import ReadSpec

_LIMITS = ("valid_range", "valid_min", "valid_max")
_PACKING = ("scale_factor", "add_offset", "_Unsigned")


def compute_partitions(data: Any) -> Iterator[Any] | None:
    """Return the parts of a lazy frame, each computed on demand, or None for anything else."""
    if is_a(data, "dask.dataframe", "DataFrame", "Series"):
        frame = data.to_frame() if data.ndim == 1 else data
        # The graph must be optimised as a whole, as `compute` does. Picking partitions before
        # that gives other rows, since the optimiser splits, joins and reseeds them.
        return (partition.compute() for partition in frame.to_delayed())
    return iter(data.collect_batches()) if is_a(data, "polars", "LazyFrame") else None


def open_object(data: Any, options: ReadSpec) -> Source:
    """Open an array, a frame, a library's open file, or events: rows as dicts or named tuples."""
    model = options.like
    data = _as_single_row(data, model) if model else data
    if type(data) is np.ndarray:  # scoring a few rows at a time must not pay for the other tests
        return _open_array(data)
    if _is_event(data, model):
        return _open_events([data], options)
    if isinstance(data, list | tuple):
        if data and all(_is_event(item, model) for item in data):
            return _open_events(data, options)
        if not (data and is_a(data[0], "torch", "Tensor")):
            return _open_array(data)
        data = _stack_tensors(data)
    if is_a(data, "h5py", "Dataset", "Group"):
        from pdd_stream.tables.readers.hdf5 import open_h5py_object

        return open_h5py_object(data, options.dataset)
    if is_a(data, "zarr", "Array", "Group"):
        from pdd_stream.tables.readers.zarr_stores import open_zarr_object

        return open_zarr_object(data, options.dataset)
    if is_a(data, "xarray", "Dataset", "DataArray"):
        return _open_xarray(data, options.dataset)
    if is_a(data, "anndata", "AnnData"):
        return _open_anndata(data, options.dataset)
    if is_a(data, "pandas", "DataFrame", "Series"):
        return frames.open_pandas(data)
    if isinstance(data, dict):
        return frames.open_dict(data)
    data = data.to_frame() if is_a(data, "polars", "Series") else data
    if hasattr(data, "__arrow_c_stream__") and hasattr(type(data), "columns"):
        return frames.open_arrow(data)
    can_slice = hasattr(data, "__getitem__") or hasattr(data, "tocsr")
    if can_slice and getattr(data, "shape", None) and not isinstance(data, np.ndarray):
        return _open_rows(as_row_array(data))
    return _open_array(data)


def _as_single_row(data: Any, model: ReadSpec) -> Any:
    """Return a vector as wide as the model as one row, and anything else unchanged."""
    width = model.width + len(model.categories)
    if isinstance(data, list | tuple) and data and not _is_event(data, model):
        if model.categories and len(data) == width > 1 and all(map(_is_cell, data)):
            return data if all(isinstance(cell, str) for cell in data) else [data]
        data = np.asarray(data) if isinstance(data[0], Real | np.bool_) else data
    if width > 1 and isinstance(data, np.ndarray):
        return data[None] if data.shape == (width,) and data.dtype.names is None else data
    if width > 1 and is_a(data, "pandas", "Series"):
        if model.names and model.names[0] in data.index and data.index.is_unique:
            return data.to_dict()
        return data.to_frame().T.infer_objects() if data.shape == (width,) else data
    return data


def _is_event(data: Any, model: ReadSpec | None) -> bool:
    """Tell one row with named cells from a dict of columns, or a tuple whose names mean nothing."""
    if isinstance(data, Mapping) and not hasattr(type(data), "attrs"):
        has_vector = model and any(f"{name}[0]" in model.roles for name in data)
        if has_vector and all(np.ndim(value) < 2 for value in data.values()):
            return True
        return any(map(_is_cell, data.values()))
    if not (isinstance(data, tuple) and hasattr(data, "_fields") and model):
        return False
    known = {str(name).partition("[")[0].casefold() for name in model.roles}
    return any(name.casefold() in known for name in data._fields)


def _is_cell(value: Any) -> bool:
    return isinstance(value, str | bytes | np.generic) or not hasattr(value, "__len__")


def _open_events(events: Sequence[Any], options: ReadSpec) -> Source:
    rows = [event if isinstance(event, Mapping) else event._asdict() for event in events]
    keys = dict.fromkeys(key for row in rows for key in row)
    cells = [[row.get(key) for key in keys] for row in rows]
    return frames.open_records(list(map(str, keys)), cells, options)


def _stack_tensors(tensors: Any) -> Any:
    """Return rows that are tensors as one tensor, or the features in a data loader's batch."""
    if tensors[0].ndim > 1 and len(tensors) == 1:
        return tensors[0]
    if tensors[0].ndim > 1 or len({getattr(tensor, "shape", None) for tensor in tensors}) > 1:
        raise InputError("A batch holds several tensors; give only the one with the features.")
    return sys.modules["torch"].stack(list(tensors))


def _open_rows(array: RowArray) -> Source:
    return Source("array", make_fields(array), array.shape[0])


def _open_array(data: Any) -> Source:
    """Open a NumPy array, or whatever NumPy can make one of."""
    try:
        array = np.asarray(data)
    except ValueError:
        raise InputError("The rows differ in length; give every row the same columns.") from None
    if array.ndim == 0:
        raise InputError(
            f"An object of type {type(data).__name__} cannot be read as a table; give a path, "
            "an array, a data frame or an iterator of arrays."
        )
    if isinstance(data, np.ma.MaskedArray) and data.dtype.kind in "biuf":
        source = _open_rows(MemoryArray(data))
        source.fields[0].nullable = True
        return source
    if array.nbytes > WINDOW and find_memmap(array) is not None:
        return _open_rows(MappedArray(array))
    # Making an array of a list turns numbers beside words into words, and rounds large integers
    # beside floats.
    if isinstance(data, list | tuple) and (array.dtype.kind == "U" or _may_be_rounded(array)):
        array = np.array(data, object)
    if array.dtype.kind == "O" and array.size:
        return frames.open_columns("array", list(enumerate(array.reshape(len(array), -1).T)))
    return _open_rows(MemoryArray(array))


def _may_be_rounded(array: np.ndarray) -> bool:
    return array.dtype == np.float64 and bool((np.abs(array) >= 2**53).any())


class _XarrayNode(Node):
    """An xarray data set, or one of its variables."""

    def __init__(self, item: Any, name: str = "", parent: Node | None = None) -> None:
        super().__init__(item, name, parent)
        if parent is None:
            self.attrs, self.coordinates = item.attrs, set(map(str, item.coords))
            return
        self.axes, encoding = item.dims, item.encoding
        # xarray unpacks values but not their limits, and keeps the limits through any arithmetic.
        # They hold only for values that are known to be as they were stored.
        is_as_stored = "dtype" in encoding and not any(key in encoding for key in _PACKING)
        self.attrs = dict(item.attrs)
        if not any(key in self.attrs for key in _PACKING):
            for key in self.attrs.keys() & _LIMITS:
                limit = np.asarray(self.attrs.pop(key))
                if is_as_stored and limit.dtype.kind in "iuf":
                    self.attrs[key] = limit.astype(np.promote_types(limit.dtype, np.float32))
        if is_as_stored and self.dtype.kind == "f" and "_FillValue" not in encoding:
            self.fill = default_netcdf_fill(self.dtype)

    def list_children(self) -> Mapping[str, Any]:
        return {str(name): variable for name, variable in self.item.variables.items()}

    def open_array(self) -> RowArray:
        return as_row_array(self.item.data if self.item.chunks else self.item)

    def open_column(self) -> list[Field]:
        if self.dtype.kind != "O" or self.item.chunks or len(self.shape) > 1:
            return super().open_column()
        return [frames.open_column(sys.modules["pandas"].Series(self.item.data), self.name)]


def _open_xarray(data: Any, dataset: str | None) -> Source:
    if is_a(data, "xarray", "DataArray"):
        dataset = "the values"
        data = data.to_dataset(name=dataset)
    source = Tree(_XarrayNode(data), "the xarray data set", "xarray").open(dataset)
    source.path = None
    return source


def _open_anndata(data: Any, dataset: str | None) -> Source:
    """Open a part of an AnnData object by the name that it would have in a file."""
    groups = {"layers": data.layers, "obsm": data.obsm, "raw": [] if data.raw is None else ["X"]}
    names = ["X", "obs", *(f"{group}/{key}" for group in groups for key in groups[group] if key)]
    name = (dataset or "X").strip("/")
    if name not in names or (name == "X" and data.X is None):
        raise InputError(
            f"The AnnData object has no {name!r}; set dataset to one of {listing(names)}."
        )
    source = frames.open_pandas(data.obs.rename_axis(data.obs.index.name or "_index"))
    source.kind, source.dataset = "AnnData object", name
    if name == "obs":
        return source
    source.originals = None
    for field in source.fields:
        field.side = True
    group, _, key = name.rpartition("/")
    owner = data.raw if group == "raw" else data
    matrix = groups[group][key] if group in ("layers", "obsm") else owner.X
    if is_a(matrix, "pandas", "DataFrame"):
        source.fields[:0] = frames.open_pandas_columns(matrix)
    else:
        genes = None if group == "obsm" else list(map(str, owner.var_names))
        source.fields[:0] = make_fields(as_row_array(matrix), genes)
    return source
