"""The pass that gives every row to its nearest chosen one, and samples the rows left far away."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from pdd_stream.coresets.sketches import sketched
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.runtime.threads import Threads
from pdd_stream.search.indexed import IndexedPoints
from pdd_stream.store.rows import listed, usable_points
from pdd_stream.store.transform import Transform
from pdd_stream.tables import Block, Table

# A row's distance to the nearest chosen row, and that one's position. It is -1 for a skipped row.
SERVED = np.dtype([("gap", np.float64), ("owner", np.int64)])
# The share of the budget that these may take before they go to disk.
RESIDENT_SHARE = 0.05


@dataclass
class Assignment:
    """How the rows of each block are served after one round: in memory, or in a `folder`."""

    folder: Path | None
    blocks: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def empty(cls, rows: int, run: Run, number: int) -> Self:
        """For round `number`. It replaces the one before the last, so a task can be run again."""
        size = rows * SERVED.itemsize
        if size <= RESIDENT_SHARE * run.memory and not run.cluster:
            return cls(None)
        folder = run.workdir.folder(f"served-{number % 2}", empty=True)
        run.workdir.require_space(size)
        return cls(folder)

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        starts = self.blocks if self.folder is None else os.listdir(self.folder)
        return ((int(start), self.read(int(start))) for start in starts)

    def read(self, start: int) -> np.ndarray:
        if self.folder is None:
            return self.blocks[start]
        return np.frombuffer((self.folder / str(start)).read_bytes(), SERVED)

    def write(self, start: int, served: np.ndarray) -> None:
        if self.folder is None:
            self.blocks[start] = served
        else:
            (self.folder / str(start)).write_bytes(served.data)


class Far(NamedTuple):
    """Rows drawn with odds in proportion to their squared gaps: those with keys below `cutoff`."""

    positions: np.ndarray
    gaps: np.ndarray
    cutoff: float

    def chances(self, gaps: np.ndarray) -> np.ndarray:
        """How likely rows with these gaps were to be drawn."""
        chances, apart = np.zeros(len(gaps)), gaps > 0
        chances[apart] = np.exp(np.minimum(self.cutoff + 2 * np.log(gaps[apart]), 0))
        return chances


@dataclass
class Serving:
    """Offers the rows at `positions`, which ascend, to all the rows.

    `far` holds one more row than is to be drawn, whose key is the cutoff. Keys are logarithms,
    since a squared gap could vanish.
    """

    table: Table
    transform: Transform
    metric: str
    points: np.ndarray
    positions: np.ndarray
    before: Assignment | None
    after: Assignment | None
    far: BottomK
    seed: int
    by_sketch: bool  # whether `points` are sketches, which the rows must be turned into as well
    index: IndexedPoints | None = None  # shared by the tasks of one process

    def add(self, block: Block, cells: np.ndarray, threads: Threads) -> None:
        points, where = usable_points(self.table, block, self.transform)
        rows = listed(where, len(points)) - block.start
        if self.before is None:
            served = np.full(len(cells), np.array((np.inf, -1), SERVED))
        else:
            served = self.before.read(block.start).copy()
        if len(rows):
            points = sketched(points, self.metric) if self.by_sketch else points
            self._serve(points, rows, served, threads)
        if self.after is not None:
            self.after.write(block.start, served)
        if self.far.size:
            rows = rows[served["gap"][rows] > 0]
            gaps, chances = served["gap"][rows], row_keys(block.start, len(cells), self.seed)
            self.far.offer(np.log1p(-chances[rows]) - 2 * np.log(gaps), block.start + rows, gaps)

    def fresh(self) -> Self:
        return replace(self, far=BottomK(self.far.size, self.far.cutoff))

    def merge(self, later: Self) -> None:
        if found := later.far.result():
            self.far.offer(*found)

    def drawn(self) -> Far:
        keys, positions, gaps = self.far.result() or np.empty((3, 0))
        if 0 < len(keys) == self.far.size:
            return Far(positions[:-1], gaps[:-1], keys[-1])
        return Far(positions, gaps, np.inf)

    def _serve(
        self, points: np.ndarray, rows: np.ndarray, served: np.ndarray, threads: Threads
    ) -> None:
        self.index = self.index or IndexedPoints(self.points, self.metric, threads)
        gaps, owners = served["gap"][rows], served["owner"][rows]
        found, numbers = (one[:, 0] for one in self.index.nearest(points, 1, threads, gaps))
        offered = self.positions[numbers]
        better = (found < gaps) | ((found == gaps) & (offered < owners))
        served["gap"][rows[better]], served["owner"][rows[better]] = found[better], offered[better]
