"""Files of named arrays: MATLAB before v7.3, .npz and safetensors. Opening reads only shapes."""

import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from pdd_stream.runtime.disk.stamps import Stamp
from pdd_stream.runtime.errors import optional_module, refusing_damage
from pdd_stream.runtime.host.python_parser import PYTHON_PARSER
from pdd_stream.tables.arrays.rows import WINDOW, Reader, RowArray

MATLAB_TYPES = ("double", "single", "int", "uint", "logical", "sparse")
TENSOR_TYPES = {"BOOL": "?", "BF16": "f4"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}


class WholeArray(RowArray):
    """An array that its library loads in one piece, once the budget is known to hold it."""

    access = "loaded whole"

    def __init__(self, path: str, shape: Any, dtype: Any, load: Callable[[str], Any]) -> None:
        self.stamps, self.shape, self.dtype = [Stamp.of(path)], tuple(shape), np.dtype(dtype)
        # The library holds a copy while it decodes.
        self.load, self.least_memory = load, WINDOW + 2 * shape[0] * self.row_bytes

    @contextmanager
    def reader(self, memory: int) -> Iterator[Reader]:
        with refusing_damage(path := self.stamps[0].path):
            array = self.load(path).reshape(self.shape)
            if array.dtype.kind == "c":
                raise TypeError("it holds complex numbers")
        yield lambda start, stop: array[start:stop].astype(self.dtype)


def matlab_arrays(path: str) -> dict[str, RowArray]:
    scipy_io = optional_module("scipy.io", "matlab", f"Reading {path}")
    with refusing_damage(path, "use a good copy, or save it with the -v7.3 option"):
        listed = scipy_io.whosmat(path, appendmat=False)
    arrays: dict[str, RowArray] = {}
    for name, shape, kind in listed:
        # MATLAB's vectors lie either way; one as long as another variable is a column.
        if shape[0] == 1 and len(shape) == 2 and sum(shape[1] in one[1] for one in listed) > 1:
            shape = shape[::-1]
        if kind.startswith(MATLAB_TYPES) and all(shape):
            dtype = {"logical": bool, "sparse": float}.get(kind, kind)
            arrays[name] = WholeArray(path, shape, dtype, partial(_variable, name))
    return arrays


def _variable(name: str, path: str) -> np.ndarray:
    from scipy.io import loadmat

    found = loadmat(path, appendmat=False, variable_names=[name])[name]
    return found.toarray() if hasattr(found, "toarray") else found


def npz_arrays(path: str) -> dict[str, RowArray]:
    arrays: dict[str, RowArray] = {}
    with refusing_damage(path), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as file, PYTHON_PARSER:
                old = npy.read_magic(file) == (1, 0)
                read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
                shape, _, dtype = read_header(file)
            if shape:
                arrays[name[:-4]] = WholeArray(path, shape, dtype, partial(_member, name))
    return arrays


def _member(name: str, path: str) -> np.ndarray:
    with PYTHON_PARSER, np.load(path, allow_pickle=False) as archive:
        return archive[name]


def tensor_arrays(path: str) -> dict[str, RowArray]:
    safetensors = optional_module("safetensors", "safetensors", f"Reading {path}")
    arrays: dict[str, RowArray] = {}
    with refusing_damage(path), safetensors.safe_open(path, "numpy") as file:
        for name in file.keys():  # noqa: SIM118
            shape, kind = (one := file.get_slice(name)).get_shape(), one.get_dtype()
            if shape and kind in TENSOR_TYPES:
                arrays[name] = WholeArray(path, shape, TENSOR_TYPES[kind], partial(_tensor, name))
                arrays[name].least_memory += 2 * os.path.getsize(path)
    return arrays


def _tensor(name: str, path: str) -> np.ndarray:
    from safetensors import deserialize

    tensor = dict(deserialize(Path(path).read_bytes()))[name]
    if tensor["dtype"] == "BF16":  # the upper half of a float32
        return np.left_shift(np.frombuffer(tensor["data"], "<u2"), 16, dtype="u4").view("f4")
    return np.frombuffer(tensor["data"], TENSOR_TYPES[tensor["dtype"]])


READERS = {"MATLAB": matlab_arrays, "npz": npz_arrays, "safetensors": tensor_arrays}
