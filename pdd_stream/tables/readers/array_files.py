"""Files of plain arrays: .npy, .npz, MATLAB before v7.3, and safetensors.

Opening reads only the shapes. A .npy file is then streamed, and the others are loaded whole.
"""

import io
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.lib import format as npy

from pdd_stream.runtime.errors import InputError, optional_module, refusing_damage
from pdd_stream.runtime.files import FileStat
from pdd_stream.runtime.parallel import PYTHON_PARSER
from pdd_stream.tables.arrays import WINDOW, FileArray, Reader, RowArray
from pdd_stream.tables.source import Source, fields_of

MATLAB_NUMBERS = ("double", "single", "int", "uint", "logical", "sparse")
MATLAB_HEADER_BYTES = 128
# A variable's name and shape lie within so many of its first bytes, also when it is compressed.
MATLAB_VARIABLE_HEAD_BYTES = 1 << 12
TENSOR_TYPES = {"BOOL": "?", "BF16": "f4"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}


def open_npy(path: str) -> Source:
    """Open a .npy file, whose values lie flat behind its header."""
    stat = FileStat.of(path)
    try:
        with PYTHON_PARSER:
            mapped = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError, SyntaxError) as error:
        raise InputError(
            f"{path} is cut short or holds pickled objects ({error}); save plain numbers again."
        ) from error
    if not mapped.shape:
        raise InputError(f"{path} holds a single value; give an array of rows.")
    order = "C" if mapped.flags.c_contiguous else "F"
    array = FileArray(stat, mapped.offset, mapped.shape, mapped.dtype, order)
    return Source("NumPy file", fields_of(array), len(mapped))


class WholeArray(RowArray):
    """An array that its library loads in one piece, once the budget is known to hold it."""

    access = "loaded whole"

    def __init__(self, path: str, shape: Any, dtype: Any, load: Callable[[str], Any]) -> None:
        self.file_stats, self.load = [FileStat.of(path)], load
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        # The library holds a copy while it decodes.
        self.min_memory = WINDOW + 2 * shape[0] * self.row_bytes

    @contextmanager
    def reader(self, memory: int) -> Iterator[Reader]:
        path = self.file_stats[0].path
        with refusing_damage(path):
            array = self.load(path).reshape(self.shape)
        if array.dtype.kind == "c":
            raise InputError(f"{path} holds complex numbers; save their two parts as columns.")
        yield lambda start, stop: array[start:stop].astype(self.dtype)


def list_matlab(path: str) -> dict[str, RowArray]:
    """Return the numeric, logical and sparse variables of a MATLAB file by name."""
    remedy = "use a good copy, or save it with the -v7.3 option"
    with refusing_damage(path, remedy), open(path, "rb") as file:
        variables = list(_iter_matlab_variables(file))
    arrays: dict[str, RowArray] = {}
    for name, shape, kind in variables:
        # MATLAB's vectors lie either way; one that is as long as another variable is a column.
        is_row = len(shape) == 2 and shape[0] == 1
        if is_row and sum(shape[1] in other for _, other, _ in variables) > 1:
            shape = shape[::-1]
        if kind.startswith(MATLAB_NUMBERS) and all(shape):
            dtype = {"logical": bool, "sparse": float}.get(kind, kind)
            arrays[name] = WholeArray(path, shape, dtype, partial(_load_matlab, name))
    return arrays


def _iter_matlab_variables(file: IO[bytes]) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """Yield the name, shape and class of each of the user's variables.

    SciPy's `whosmat` fails on a whole file that holds a string, a datetime or a table, which have
    no shape. So it is shown one variable at a time.
    """
    from scipy.io import whosmat

    header = file.read(MATLAB_HEADER_BYTES)
    order: Literal["little", "big"] = "little" if header.endswith(b"IM") else "big"
    start, size = MATLAB_HEADER_BYTES, file.seek(0, os.SEEK_END)
    while start < size:
        file.seek(start)
        head = file.read(MATLAB_VARIABLE_HEAD_BYTES)
        length = 8 + int.from_bytes(head[4:8], order)
        start += length
        with suppress(TypeError):
            name, shape, kind = whosmat(io.BytesIO(header + head[:length]))[0]
            # MATLAB keeps the state of functions and objects in a variable without a name.
            if name != "__function_workspace__":
                yield name, shape, kind
    if start > size:
        raise EOFError("it is cut short")


def _load_matlab(name: str, path: str) -> np.ndarray:
    from scipy.io import loadmat

    variable = loadmat(path, appendmat=False, variable_names=[name])[name]
    return variable.toarray() if hasattr(variable, "toarray") else variable


def list_npz(path: str) -> dict[str, RowArray]:
    """Return the arrays of a .npz file by name."""
    arrays: dict[str, RowArray] = {}
    with refusing_damage(path), zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file, PYTHON_PARSER:
                is_old = npy.read_magic(file) == (1, 0)
                read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
                shape, _, dtype = read_header(file)
            if shape:
                name = member.removesuffix(".npy")
                arrays[name] = WholeArray(path, shape, dtype, partial(_load_npz, member))
    return arrays


def _load_npz(member: str, path: str) -> np.ndarray:
    with PYTHON_PARSER, np.load(path, allow_pickle=False) as archive:
        return archive[member]


def list_safetensors(path: str) -> dict[str, RowArray]:
    """Return the tensors of a safetensors file by name."""
    safetensors = optional_module("safetensors", "safetensors", f"Reading {path}")
    arrays: dict[str, RowArray] = {}
    with refusing_damage(path), safetensors.safe_open(path, "numpy") as file:
        for name in file.keys():  # noqa: SIM118
            tensor = file.get_slice(name)
            shape, dtype = tensor.get_shape(), TENSOR_TYPES.get(tensor.get_dtype())
            if shape and dtype:
                arrays[name] = WholeArray(path, shape, dtype, partial(_load_tensor, name))
                arrays[name].min_memory += 2 * os.path.getsize(path)
    return arrays


def _load_tensor(name: str, path: str) -> np.ndarray:
    from safetensors import deserialize

    tensor = dict(deserialize(Path(path).read_bytes()))[name]
    if tensor["dtype"] == "BF16":  # the upper half of a float32
        return np.left_shift(np.frombuffer(tensor["data"], "<u2"), 16, dtype="u4").view("f4")
    return np.frombuffer(tensor["data"], TENSOR_TYPES[tensor["dtype"]])


# For each format of named arrays, the function that lists them.
LISTERS = {"MATLAB": list_matlab, "npz": list_npz, "safetensors": list_safetensors}
