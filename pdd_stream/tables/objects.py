"""Choosing the reader for an object that is already in the process."""

import sys
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError, optional_module
from pdd_stream.tables.arrays import WINDOW, MemoryArray, RowArray
from pdd_stream.tables.formats import frames, lazy, npy
from pdd_stream.tables.options import Options
from pdd_stream.tables.sources import Source, fields_of


def open_object(data: Any, options: Options) -> Source:
    if isinstance(data, np.ndarray | list | tuple):
        return _open_array(data)
    if is_a(data, "h5py", "Dataset", "Group"):
        from pdd_stream.tables.formats import hdf5

        return hdf5.open_node(data, options.dataset)
    if is_a(data, "zarr", "Array", "Group"):
        from pdd_stream.tables.formats import zarr_stores

        return zarr_stores.open_node(data, options.dataset)
    if is_a(data, "pandas", "DataFrame", "Series"):
        return frames.open_frame(data)
    if hasattr(data, "__arrow_c_stream__") and hasattr(type(data), "columns"):
        optional_module("pyarrow", "parquet", f"Reading a {type(data).__name__}")
        from pdd_stream.tables.formats import arrow

        return arrow.open_arrow(data)
    if is_a(data, "dask.array", "Array") and data.shape:
        return _source("dask array", lazy.DaskArray(data))
    if is_a(data, "scipy.sparse", "spmatrix", "sparray"):
        return _source("sparse matrix", lazy.SlicedArray(data.tocsr()))
    if getattr(data, "shape", None) and hasattr(data, "__getitem__"):
        return _source("array", lazy.SlicedArray(data))
    return _open_array(data)


def is_a(data: Any, module: str, *classes: str) -> bool:
    """Test an object's class without importing its library: if unloaded, it made no object."""
    loaded = sys.modules.get(module)
    return loaded is not None and any(isinstance(data, getattr(loaded, one, ())) for one in classes)


def _source(kind: str, array: RowArray) -> Source:
    return Source(kind, fields_of(array), array.shape[0])


def _open_array(data: Any) -> Source:
    try:
        array = np.asarray(data)
    except ValueError:
        raise InputError("The rows differ in length; give every row the same columns.") from None
    if array.ndim == 0:
        raise InputError(
            f"An object of type {type(data).__name__} cannot be read as a table; give a path, "
            "an array, a data frame or an iterator of arrays."
        )
    if array is not data:
        if (
            isinstance(data, np.memmap)
            and data.nbytes > WINDOW
            and (flat := npy.flat_in_file(data))
        ):
            return _source("array", flat)
        if isinstance(data, np.ma.MaskedArray) and data.dtype.kind in "biuf":
            source = _source("array", MemoryArray(data))
            source.fields[0].nullable = True
            return source
        # Making an array of a list turns numbers beside words into words, and rounds large
        # integers beside floats.
        if isinstance(data, list | tuple) and (array.dtype.kind == "U" or _has_large(array)):
            array = np.array(data, object)
    if array.dtype.kind == "O" and array.size:
        return frames.open_objects(array)
    return _source("array", MemoryArray(array))


def _has_large(array: np.ndarray) -> bool:
    return array.dtype == np.float64 and bool((np.abs(array) >= 2**53).any())
