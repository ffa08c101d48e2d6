"""Choosing the reader for an object that is already in the process."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError, optional_module
from pdd_stream.tables.arrays.lazy import is_a, rows_of
from pdd_stream.tables.arrays.memmaps import MappedArray, memmap_behind
from pdd_stream.tables.arrays.rows import WINDOW, MemoryArray, RowArray
from pdd_stream.tables.columns.fields import Source, fields_of
from pdd_stream.tables.formats import frames, npy
from pdd_stream.tables.formats.trees import labelled
from pdd_stream.tables.options import Options


def chunks_of(data: Any) -> Iterator[Any] | None:
    """Return the parts of a frame that is computed part by part; None for anything else."""
    if is_a(data, "dask.dataframe", "DataFrame", "Series"):
        return (part.compute() for part in data.partitions)
    return iter(data.collect_batches()) if is_a(data, "polars", "LazyFrame") else None


def open_object(data: Any, options: Options) -> Source:
    if isinstance(data, list | tuple) and data and is_a(data[0], "torch", "Tensor"):
        data = _one_tensor(data)
    if isinstance(data, np.ndarray | list | tuple):
        return _open_array(data)
    if is_a(data, "h5py", "Dataset", "Group"):
        from pdd_stream.tables.formats.trees import hdf5

        return hdf5.open_node(data, options.dataset)
    if is_a(data, "zarr", "Array", "Group"):
        from pdd_stream.tables.formats.trees import zarr_stores

        return zarr_stores.open_node(data, options.dataset)
    if is_a(data, "pandas", "DataFrame", "Series"):
        return frames.open_frame(data)
    if is_a(data, "xarray", "Dataset", "DataArray"):
        return labelled.open_xarray(data, options.dataset)
    if is_a(data, "anndata", "AnnData"):
        return labelled.open_anndata(data, options.dataset)
    data = data.to_frame() if is_a(data, "polars", "Series") else data
    if hasattr(data, "__arrow_c_stream__") and hasattr(type(data), "columns"):
        optional_module("pyarrow", "parquet", f"Reading a {type(data).__name__}")
        from pdd_stream.tables.formats.columnar import arrow

        return arrow.open_arrow(data)
    if getattr(data, "shape", None) and (hasattr(data, "__getitem__") or hasattr(data, "tocsr")):
        return _source(rows_of(data))
    return _open_array(data)


def _one_tensor(tensors: Any) -> Any:
    """Return rows that are tensors as one, or the features in a data loader's batch."""
    if tensors[0].ndim > 1 and len(tensors) == 1:
        return tensors[0]
    if tensors[0].ndim > 1 or len({getattr(one, "shape", None) for one in tensors}) > 1:
        raise InputError("A batch holds several tensors; give only the one with the features.")
    return sys.modules["torch"].stack(list(tensors))


def _source(array: RowArray) -> Source:
    return Source("array", fields_of(array), array.shape[0])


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
    if array.nbytes > WINDOW and not np.ma.isMA(data) and memmap_behind(array) is not None:
        return _source(npy.flat_in_file(array) or MappedArray(array))
    if array is not data:
        if isinstance(data, np.ma.MaskedArray) and data.dtype.kind in "biuf":
            source = _source(MemoryArray(data))
            source.fields[0].nullable = True
            return source
        # Making an array of a list turns numbers beside words into words, and rounds large
        # integers beside floats.
        if isinstance(data, list | tuple) and (array.dtype.kind == "U" or _has_large(array)):
            array = np.array(data, object)
    if array.dtype.kind == "O" and array.size:
        return frames.open_objects(array)
    return _source(MemoryArray(array))


def _has_large(array: np.ndarray) -> bool:
    return array.dtype == np.float64 and bool((np.abs(array) >= 2**53).any())
