"""Files of plain arrays: .npy, .npz, MATLAB before v7.3, and safetensors.

Opening reads only the shapes. An array that lies flat is then streamed, and the others are loaded
whole.
"""

import io
import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any, Literal

import numpy as np
from numpy.lib import format as npy

from pdd_stream.runtime.errors import InputError, refusing_damage
from pdd_stream.runtime.files import FileStat
from pdd_stream.runtime.parallel import PYTHON_PARSER
from pdd_stream.runtime.paths import open_binary
from pdd_stream.tables.arrays import FileArray, Reader, RowArray, WholeArray
from pdd_stream.tables.source import Source, make_fields

MATLAB_NUMBERS = ("double", "single", "int", "uint", "logical", "sparse")
MATLAB_HEADER_BYTES = 128
# A variable's name and shape lie within so many of its first bytes, also when it is compressed.
MATLAB_VARIABLE_HEAD_BYTES = 1 << 12
TENSOR_TYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}


def open_npy(path: str) -> Source:
    """Open a .npy file, whose values lie flat behind its header."""
    stat = FileStat.of(path)
    with refusing_damage(path, "save plain numbers again"), open_binary(path) as file:
        shape, is_fortran, dtype = _read_npy_header(file)
        array = FileArray(stat, file.tell(), shape, dtype, "F" if is_fortran else "C")
        if dtype.hasobject or file.seek(0, os.SEEK_END) < _find_end(array):
            raise ValueError("it is cut short or holds pickled objects")
    if not shape:
        raise InputError(f"{path} holds a single value; give an array of rows.")
    return Source("NumPy file", make_fields(array), shape[0])


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, whether it is in Fortran's order, and the type."""
    version, _ = npy.read_magic(file)
    header = file.read(int.from_bytes(file.read(2 if version == 1 else 4), "little"))
    # NumPy has no public reader of version 3, which differs from version 2 only in its encoding.
    header = header.decode().encode("ascii", "backslashreplace") if version == 3 else header
    with PYTHON_PARSER:
        return npy.read_array_header_2_0(io.BytesIO(len(header).to_bytes(4, "little") + header))


def _find_end(array: FileArray) -> int:
    return array.offset + math.prod(array.shape) * array.dtype.itemsize


def _open_whole(path: str, shape: Any, dtype: Any, read: Callable[..., Any]) -> WholeArray:
    """Return an array that `read` takes out of the open file."""
    stat = FileStat.of(path)
    array = WholeArray(partial(_load, stat.path, read), shape, dtype)
    array.file_stats = [stat]
    return array


def _load(path: str, read: Callable[..., Any]) -> np.ndarray:
    with refusing_damage(path), open_binary(path) as file:
        array = read(file)
    if array.dtype.kind == "c":
        raise InputError(f"{path} holds complex numbers; save their two parts as columns.")
    return array


def list_matlab(path: str) -> dict[str, RowArray]:
    """Return the numeric, logical and sparse variables of a MATLAB file by name."""
    remedy = "use a good copy, or save it with the -v7.3 option"
    with refusing_damage(path, remedy), open_binary(path) as file:
        variables = list(_iter_matlab_variables(file))
    arrays: dict[str, RowArray] = {}
    for name, shape, kind in variables:
        # MATLAB's vectors lie either way; one that is as long as another variable is a column.
        is_row = len(shape) == 2 and shape[0] == 1
        if is_row and sum(shape[1] in other for _, other, _ in variables) > 1:
            shape = shape[::-1]
        if kind.startswith(MATLAB_NUMBERS) and all(shape):
            dtype = {"logical": bool, "sparse": float}.get(kind, kind)
            arrays[name] = _open_whole(path, shape, dtype, partial(_load_matlab, name))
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


def _load_matlab(name: str, file: IO[bytes]) -> np.ndarray:
    from scipy.io import loadmat

    variable = loadmat(file, variable_names=[name])[name]
    return variable.toarray() if hasattr(variable, "toarray") else variable


def list_npz(path: str) -> dict[str, RowArray]:
    """Return the arrays of a .npz file by name."""
    arrays: dict[str, RowArray] = {}
    with refusing_damage(path), open_binary(path) as file, zipfile.ZipFile(file) as archive:
        for member in archive.namelist():
            with archive.open(member) as stream:
                shape, _, dtype = _read_npy_header(stream)
            if shape:
                name = member.removesuffix(".npy")
                arrays[name] = _open_whole(path, shape, dtype, partial(_load_npz, member))
    return arrays


def _load_npz(member: str, file: IO[bytes]) -> np.ndarray:
    with PYTHON_PARSER, np.load(file, allow_pickle=False) as archive:
        return archive[member]


def list_safetensors(path: str) -> dict[str, RowArray]:
    """Return the tensors of a safetensors file by name. They lie flat behind a list in JSON."""
    stat = FileStat.of(path)
    arrays: dict[str, RowArray] = {}
    with refusing_damage(path), open_binary(path) as file:
        tensors = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, size = file.tell(), file.seek(0, os.SEEK_END)
        tensors.pop("__metadata__", None)
        for name, tensor in sorted(tensors.items()):
            if tensor["shape"] and tensor["dtype"] in TENSOR_TYPES:
                low, high = tensor["data_offsets"]
                dtype = np.dtype(TENSOR_TYPES[tensor["dtype"]])
                array = FileArray(stat, start + low, tuple(tensor["shape"]), dtype)
                if not start <= array.offset <= _find_end(array) == start + high <= size:
                    raise ValueError(f"{name} is cut short")
                arrays[name] = _Bfloat16Array(array) if tensor["dtype"] == "BF16" else array
    return arrays


class _Bfloat16Array(RowArray):
    """Numbers that are stored as the upper half of a float32."""

    access = "read in slices"
    dtype = np.dtype(np.float32)

    def __init__(self, halves: FileArray) -> None:
        self.halves, self.shape, self.file_stats = halves, halves.shape, halves.file_stats
        self.min_memory = halves.min_memory

    @contextmanager
    def reader(self, memory: int) -> Iterator[Reader]:
        with self.halves.reader(memory) as read:
            yield lambda start, stop: np.left_shift(read(start, stop), 16, dtype="u4").view("f4")


# For each format of named arrays, the function that lists them.
LISTERS = {"MATLAB": list_matlab, "npz": list_npz, "safetensors": list_safetensors}
