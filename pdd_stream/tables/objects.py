"""Opening objects that are already in the process: arrays, data frames and lazy arrays."""

import sys
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays import MemoryArray
from pdd_stream.tables.options import Options
from pdd_stream.tables.sources import Source, fields_of


def open_object(data: Any, options: Options) -> Source:
    if type(data) is not np.ndarray and is_a(data, "h5py", "Dataset", "Group"):
        from pdd_stream.tables.hdf5 import open_node

        return open_node(data, options)
    return _from_array(data)


def is_a(data: Any, module: str, *classes: str) -> bool:
    """Test an object's class without importing its library: if unloaded, it made no object."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(data, tuple(getattr(loaded, one) for one in classes))


def _from_array(data: Any) -> Source:
    try:
        array = np.asarray(data)
    except ValueError:
        raise InputError("The rows differ in length; give every row the same columns.") from None
    if array.ndim == 0:
        raise InputError(f"Cannot read a {type(data).__name__} as a table; give a path or array.")
    return Source("array", fields_of(MemoryArray(array)), len(array))
