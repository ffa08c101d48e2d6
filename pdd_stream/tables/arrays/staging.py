"""Turning columns into rows through a temporary file, when a band of them outgrows the memory."""

import math
import os
from typing import IO

import numpy as np


class Strip:
    """Some columns of a band of rows, for which room is made at the end of a file."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.file, self.tail, self.dtype = file, shape[1:], dtype
        self.offset, self.row_bytes = (
            file.seek(0, os.SEEK_END),
            math.prod(self.tail) * dtype.itemsize,
        )
        file.truncate(self.offset + shape[0] * self.row_bytes)

    def write(self, start: int, rows: np.ndarray) -> None:
        self.file.seek(self.offset + start * self.row_bytes)
        self.file.write(np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8).data)

    def read(self, start: int, stop: int) -> np.ndarray:
        self.file.seek(self.offset + start * self.row_bytes)
        stored = self.file.read((stop - start) * self.row_bytes)
        return np.frombuffer(stored, self.dtype).reshape(stop - start, *self.tail)
