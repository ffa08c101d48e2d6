"""The pass of `coreset` that gives each row to its nearest chosen row, and samples remote ones."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from pdd_stream.runtime.cache import ArrayCache
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.search.index import Index
from pdd_stream.search.rows import usable_points
from pdd_stream.search.transform import Transform
from pdd_stream.tables import Block, TableReader
from pdd_stream.training.kmeans import sketch
from pdd_stream.training.passes import TrainingData, usable_rows

# A row's distance to the nearest chosen row, and that one's position, which is -1 if it is skipped.
NEAREST = np.dtype([("distance", np.float64), ("position", np.int64)])
# The share of the budget that these may take before they go to disk.
RESIDENT_SHARE = 0.05


@dataclass
class Assignment:
    """Every row's nearest chosen row after one round, by block: in memory, or in a `cache`."""

    cache: ArrayCache | None
    blocks: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def empty(cls, n_rows: int, run: Run, round_number: int) -> Self:
        """It replaces that of the round before the last, so that a task can be run again."""
        size = n_rows * NEAREST.itemsize
        if size <= RESIDENT_SHARE * run.memory and not run.cluster:
            return cls(None)
        folder = run.workdir.folder(f"assignment-{round_number % 2}", empty=True)
        run.workdir.require_space(size)
        return cls(ArrayCache(folder))

    def read(self, start: int) -> np.ndarray:
        if self.cache is None:
            return self.blocks[start]
        saved = self.cache.load(str(start))
        if saved is None:
            raise OSError(f"A scratch file in {self.cache.folder} was removed or damaged.")
        return saved["nearest"]

    def write(self, start: int, nearest: np.ndarray) -> None:
        if self.cache is None:
            self.blocks[start] = nearest
        else:
            self.cache.save(str(start), {"nearest": nearest})

    def iterate(self, n_rows: int) -> Iterator[tuple[int, np.ndarray]]:
        start = 0
        while start < n_rows:
            nearest = self.read(start)
            yield start, nearest
            start += len(nearest)


class RemoteRows(NamedTuple):
    """Rows drawn with odds in proportion to their squared distances from the chosen rows."""

    positions: np.ndarray
    distances: np.ndarray
    # Rows were drawn if their keys lay below this. It is infinite if all were.
    cutoff: float

    def chances(self, distances: np.ndarray) -> np.ndarray:
        """Return how likely rows at these distances were to be drawn."""
        chances, apart = np.zeros(len(distances)), distances > 0
        chances[apart] = np.exp(np.minimum(self.cutoff + 2 * np.log(distances[apart]), 0))
        return chances


def assign_rows(
    data: TrainingData,
    transform: Transform,
    chosen: Index,
    positions: np.ndarray,
    n_remote: int,
    rng: np.random.Generator,
    before: Assignment | None = None,
    after: Assignment | None = None,
) -> RemoteRows:
    """Make a pass that improves on `before` with the rows chosen at ascending `positions`.

    Return `n_remote` of the rows that are still far away. Without an `after` to fill, distances
    may be rough, and `chosen` holds sketches.
    """
    # One more row is kept than is drawn, and its key is the cutoff.
    remote, seed = BottomK(n_remote and n_remote + 1), int(rng.integers(2**62))
    assigner = _Assigner(data.table, transform, chosen, positions, before, after, remote, seed)
    data.reduce(assigner, "looking for remote rows" if after is None else "weighing the rows")
    keys, found, distances = remote.result() or np.empty((3, 0))
    if 0 < len(keys) == remote.size:
        return RemoteRows(found[:-1], distances[:-1], keys[-1])
    return RemoteRows(found, distances, np.inf)


@dataclass
class _Assigner:
    table: TableReader
    transform: Transform
    chosen: Index
    positions: np.ndarray
    before: Assignment | None
    after: Assignment | None
    remote: BottomK
    seed: int

    def add(self, block: Block, raw: np.ndarray, threads: Threads) -> None:
        points, rows = usable_points(self.table, block, self.transform)[0], usable_rows(block)
        if self.before is None:
            nearest = np.full(len(raw), np.array((np.inf, -1), NEAREST))
        else:
            nearest = self.before.read(block.start).copy()
        if len(rows):
            points = sketch(points, self.chosen.metric) if self.after is None else points
            self._improve(nearest, rows, points, threads)
        if self.after is not None:
            self.after.write(block.start, nearest)
        if self.remote.size:
            rows = rows[nearest["distance"][rows] > 0]
            distances = nearest["distance"][rows]
            # Keys are logarithms, since a squared distance could vanish.
            uniform = row_keys(block.start, len(raw), self.seed)[rows]
            keys = np.log1p(-uniform) - 2 * np.log(distances)
            self.remote.offer(keys, block.start + rows, distances)

    def fork(self) -> Self:
        return replace(self, remote=BottomK(self.remote.size, self.remote.cutoff))

    def merge(self, later: Self) -> None:
        if later.remote.result():
            self.remote.offer(*later.remote.result())

    def _improve(
        self, nearest: np.ndarray, rows: np.ndarray, points: np.ndarray, threads: Threads
    ) -> None:
        old_distances, old_positions = nearest["distance"][rows], nearest["position"][rows]
        distances, numbers = self.chosen.nearest(points, 1, threads, old_distances)
        distances, positions = distances[:, 0], self.positions[numbers[:, 0]]
        is_better = distances < old_distances
        is_better |= (distances == old_distances) & (positions < old_positions)
        nearest["distance"][rows[is_better]] = distances[is_better]
        nearest["position"][rows[is_better]] = positions[is_better]
