"""Positions: which file, and which row of it, each one stands for."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError


class Extents:
    """Where each shard of a table starts, as far as is known; a pass fills in the rest."""

    def __init__(self, paths: list[str | None], sizes: Sequence[int | None]) -> None:
        self.paths, self.starts = paths, [0]
        for size in sizes:
            if size is None:
                break
            self.starts.append(self.starts[-1] + size)

    @property
    def total(self) -> int | None:
        return self.starts[-1] if len(self.starts) > len(self.paths) else None

    def ends_at(self, number: int, position: int) -> None:
        self.starts[number + 1 : number + 2] = [position]

    def locate(self, position: int) -> tuple[str | None, int]:
        number = self._shard_of(position)
        path = self.paths[number]
        return path, position if path is None else position - self.starts[number]

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yield the number of each shard that a range touches, and the range within that shard."""
        for number in range(self._shard_of(start), self._shard_of(max(start, stop - 1)) + 1):
            first, end = self.starts[number : number + 2]
            yield number, max(start, first) - first, min(stop, end) - first

    def _shard_of(self, position: int) -> int:
        return min(bisect_right(self.starts, position), len(self.paths)) - 1


def checked_positions(positions: Any, rows: int | None) -> np.ndarray:
    """Return positions as a flat int64 array, refusing any that is not a row of the input."""
    flat = np.asarray(positions).ravel()
    if flat.size and flat.dtype.kind not in "iu":
        raise InputError(f"Positions must be whole numbers, not {flat.dtype}.")
    if flat.size and (flat.min() < 0 or (rows is not None and flat.max() >= rows)):
        outside = flat.min() if flat.min() < 0 else flat.max()
        size = "" if rows is None else f", which has {rows:,} rows"
        raise InputError(f"Position {outside} is not in the input{size}; positions count from 0.")
    return flat.astype(np.int64, copy=False)


# Its name in the pickles of version 0.1.0.
Layout = Extents
