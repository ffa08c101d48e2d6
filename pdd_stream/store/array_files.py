"""Scratch files of named arrays, one after another, which are read by mapping them."""

import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np

from pdd_stream.runtime.disk.checksums import Checksum
from pdd_stream.runtime.disk.files import atomic_path
from pdd_stream.runtime.errors import InputError
from pdd_stream.store.arrays import frozen

READ_AHEAD = 2**20  # Linux cuts a longer request short

# Each array's dtype, shape and offset, as JSON can hold them.
Places = dict[str, Any]


def write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> tuple[Places, int, str]:
    """Return where the arrays are, and the file's length and checksum."""
    places, checksum = {}, Checksum()
    # A task may be run twice, so the file is never cut short under a reader of the first.
    with atomic_path(path, durable=False) as partial, open(partial, "wb") as file:
        for name, array in arrays.items():
            places[name] = (array.dtype.str, array.shape, file.tell())
            for piece in (array.reshape(-1).data, bytes(-array.nbytes % 64)):
                file.write(piece)
                checksum.update(piece)
        return places, file.tell(), checksum.hexdigest()


def map_arrays(path: str, places: Places, length: int) -> dict[str, np.ndarray]:
    """The mapping, and with it the resident pages, goes when the arrays do."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size < length:
            raise InputError(f"The scratch file {path} was cut short; run again.")
        mapping = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ)
    return {
        name: frozen(np.ndarray(tuple(shape), dtype, mapping, offset))
        for name, (dtype, shape, offset) in places.items()
    }


def read_ahead(path: str, length: int) -> None:
    if hasattr(os, "posix_fadvise"):
        with open(path, "rb") as file:
            for start in range(0, length, READ_AHEAD):
                os.posix_fadvise(file.fileno(), start, READ_AHEAD, os.POSIX_FADV_WILLNEED)
