"""Giving each row to its nearest chosen row, and adding up the weights that those receive."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pdd_stream.runtime.cache import ArrayCache, ArrayFile
from pdd_stream.runtime.run import Run, blocks_of

# A row's distance to the nearest chosen row, that one's position or else -1, and its own weight.
NEAREST = np.dtype([("distance", np.float64), ("position", np.int64), ("weight", np.float64)])
# The share of the budget that these may take before they go to disk.
RESIDENT_SHARE = 0.05
FOLDER, ROWS_AT_ONCE = "assignment", 2**14


def unassigned(n_rows: int, max_distance: float = np.inf) -> np.ndarray:
    """Return the records of rows that have no chosen row yet."""
    return np.full(n_rows, np.array((max_distance, -1, 0), NEAREST))


@dataclass(frozen=True, eq=False)
class Assignment:
    """A record for every row of a table, in memory or in a scratch file that tasks can share.

    Records only ever improve, so a task that is run twice does no harm.
    """

    records: np.ndarray | ArrayFile
    n_rows: int

    @classmethod
    def create(cls, n_rows: int, run: Run, max_distance: float = np.inf) -> Self:
        size = n_rows * NEAREST.itemsize
        if size <= RESIDENT_SHARE * run.memory and not run.cluster:
            return cls(unassigned(n_rows, max_distance), n_rows)
        cache = ArrayCache(run.workdir.folder(FOLDER, empty=True))
        run.workdir.require_space(size)
        file = cache.reserve("nearest", NEAREST, n_rows)
        for span in blocks_of(range(n_rows), ROWS_AT_ONCE):
            file.write(span.start, unassigned(len(span), max_distance))
        return cls(file, n_rows)

    def read(self, start: int, stop: int) -> np.ndarray:
        if isinstance(self.records, ArrayFile):
            return self.records.read(start, stop)
        return self.records[start:stop].copy()

    def write(self, start: int, records: np.ndarray) -> None:
        if isinstance(self.records, ArrayFile):
            self.records.write(start, records)
        else:
            self.records[start : start + len(records)] = records

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        for span in blocks_of(range(self.n_rows), ROWS_AT_ONCE):
            yield span.start, self.read(span.start, span.stop)

    def discard(self, run: Run) -> None:
        if isinstance(self.records, ArrayFile):
            run.workdir.keep_only(FOLDER, [])


@dataclass
class Tally:
    """The weights that the chosen rows at ascending `positions` have received so far.

    If `firsts` is given, it follows the first row that each has received, for as long as all rows
    are copies of their chosen ones. After that it is None.
    """

    positions: np.ndarray
    weights: np.ndarray
    firsts: np.ndarray | None = None

    def add(self, start: int, records: np.ndarray) -> None:
        rows = np.flatnonzero(records["position"] >= 0)
        owners = np.searchsorted(self.positions, records["position"][rows])
        np.add.at(self.weights, owners, records["weight"][rows].astype(self.weights.dtype))
        if self.firsts is not None and not records["distance"][rows].any():
            np.minimum.at(self.firsts, owners, start + rows)
        else:
            self.firsts = None

    def fork(self) -> Self:
        firsts = None if self.firsts is None else self.positions.copy()
        return replace(self, weights=np.zeros_like(self.weights), firsts=firsts)

    def merge(self, later: Self) -> None:
        self.weights += later.weights
        if self.firsts is not None and later.firsts is not None:
            np.minimum(self.firsts, later.firsts, out=self.firsts)
        else:
            self.firsts = None
