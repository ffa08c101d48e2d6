"""Turning columns into rows through a temporary file, when a band of them outgrows the memory."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np


class Strip:
    """Some columns of a band of rows, at a fixed place in the file."""

    def __init__(
        self, file: IO[bytes], offset: int, tail: tuple[int, ...], dtype: np.dtype
    ) -> None:
        self.file, self.offset, self.tail, self.dtype = file, offset, tail, dtype
        self.row_bytes = math.prod(tail) * dtype.itemsize

    def write(self, start: int, rows: np.ndarray) -> None:
        self.file.seek(self.offset + start * self.row_bytes)
        self.file.write(np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8).data)

    def read(self, start: int, stop: int) -> np.ndarray:
        self.file.seek(self.offset + start * self.row_bytes)
        stored = self.file.read((stop - start) * self.row_bytes)
        return np.frombuffer(stored, self.dtype).reshape(stop - start, *self.tail)


class Staging:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.end = file, 0

    def clear(self) -> None:
        self.end = 0

    def strip(self, shape: tuple[int, ...], dtype: np.dtype) -> Strip:
        strip = Strip(self.file, self.end, shape[1:], dtype)
        self.end += shape[0] * strip.row_bytes
        return strip


@contextmanager
def staging() -> Iterator[Staging]:
    with tempfile.TemporaryFile() as file:
        yield Staging(file)
