"""NumPy's own files, and arrays that the caller has mapped from a file."""

import math
import os

import numpy as np

from pdd_stream.runtime.disk.stamps import Stamp
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.host.python_parser import PYTHON_PARSER
from pdd_stream.tables.arrays.memmaps import memmap_behind
from pdd_stream.tables.arrays.rows import FileArray
from pdd_stream.tables.columns.fields import Source, fields_of


def open_npy(path: str) -> Source:
    stamp = Stamp.of(path)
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
    array = FileArray(stamp, mapped.offset, mapped.shape, mapped.dtype, order)
    return Source("NumPy file", fields_of(array), len(mapped))


def flat_in_file(array: np.ndarray) -> FileArray | None:
    """Return the file region behind a read-only map, whose pages can then be released as we go."""
    whole = memmap_behind(array)
    flat = array.flags.c_contiguous or array.flags.f_contiguous
    if whole is None or not (whole.mode == "r" and flat and whole.filename):
        return None
    path = os.fspath(whole.filename)
    if not math.prod(array.shape) or not _is_mapped_from(whole, path):
        return None
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    order = "C" if array.flags.c_contiguous else "F"
    return FileArray(Stamp.of(path), offset, array.shape, array.dtype, order)


def _is_mapped_from(array: np.memmap, path: str) -> bool:
    """Whether the path still names the mapped file, and not one that has replaced it."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            for line in maps:
                span, _, _, _, inode = line.split()[:5]
                low, high = (int(end, 16) for end in span.split(b"-"))
                if low <= array.ctypes.data < high:
                    return int(inode) == os.stat(path).st_ino
    except OSError:
        pass  # no such list on this system, or the file is gone: the map itself is still good
    return False
