"""`PartitionedIndex`: all the training rows of a run, as partitions in memory or on disk.

Every search over it is a *sweep*: a step runs on each partition that it concerns, on this machine
or on a cluster, and the caller merges the results. `search.building` makes such an index.
"""

import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.kernels.margins import SUM_ROUNDING
from pdd_stream.runtime.cache import ArrayCache
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.plan import Plan
from pdd_stream.runtime.run import TASKS_AT_ONCE, Run
from pdd_stream.search.duplicates import find_distinct, has_many_duplicates
from pdd_stream.search.index import Index
from pdd_stream.search.partitions import Partition
from pdd_stream.search.searcher import Searcher
from pdd_stream.search.trees import distances_to_box

# For each neighbour of a query: the search's lists, its results, and the copies of a merge.
MERGE_BYTES = 80
STATE_PREFIX = "state-"


class Part:
    """A small handle from which a partition can be loaded, here or on a worker.

    Attributes:
        size: The number of rows.
        box: The corners (2, width) around the rows, or None if every query must visit them.
    """

    size: int
    box: np.ndarray | None = None

    def load(self, threads: Threads) -> Partition:
        raise NotImplementedError

    def cost(self, positions: bool) -> int:
        """Return the bytes that a visit reads, with or without looking up positions."""
        return 0

    def prefetch(self) -> None:
        """Start reading ahead of a visit, where that is possible."""


class ResidentPart(Part):
    """A partition that stays in memory."""

    def __init__(self, partition: Partition) -> None:
        self.partition, self.size = partition, len(partition)

    def load(self, threads: Threads) -> Partition:
        return self.partition


class Visit(NamedTuple):
    """One call of a sweep's step. The `note` is not sent, and comes back with the result."""

    part: int
    arguments: tuple[Any, ...]
    note: Any = None


@dataclass(frozen=True, eq=False)
class PartitionedIndex:
    """The training rows of a run, searched exactly and within its budget however many they are."""

    parts: Sequence[Part]
    metric: str
    plan: Plan
    run: Run

    @classmethod
    def from_index(cls, index: Index, run: Run) -> "PartitionedIndex":
        """Search the points of an `Index` within a run's budget, as a single partition."""
        part = ResidentPart(index.searcher(run.threads).partition)
        return cls([part], index.metric, Plan(run.memory, index.points.shape[1]), run)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def resident(self) -> Partition | None:
        """All the rows, if they are a single partition in memory."""
        if len(self.parts) == 1 and isinstance(self.parts[0], ResidentPart):
            return self.parts[0].partition
        return None

    @property
    def is_regrouped(self) -> bool:
        """Whether the partitions are regions of space, and not ranges of the input."""
        return all(part.box is not None for part in self.parts)

    @property
    def has_boxes(self) -> bool:
        """Whether searches walk boxes. If not, each query is compared with every row."""
        return self.is_regrouped or (self.resident is not None and self.resident.has_boxes)

    def searcher(self, partition: Partition) -> Searcher:
        """Return a searcher of any partition, with this run's threads and scratch space."""
        return Searcher(partition, self.run.threads, self.plan.scratch_bytes)

    def sweep(
        self, step: Callable[..., Any], visits: Iterable[Visit], positions: bool = False
    ) -> Iterator[tuple[Visit, Any]]:
        """Yield each visit, in order, with the result of `step(searcher, *arguments)` on its part.

        A visit is taken from `visits` only just before it runs, so it can use earlier results.
        `positions` says that the step looks up positions, which counts towards the bytes read.
        """
        sent: deque[Visit] = deque()

        def calls() -> Iterator[tuple[int, tuple[Any, ...]]]:
            for visit in visits:
                part = self.parts[visit.part]
                if self.run.cluster is None:
                    part.prefetch()
                sent.append(visit._replace(arguments=()))
                yield part.cost(positions), (part, self.plan.scratch_bytes, step, visit.arguments)

        max_rows = self.plan.partition_rows
        several_fit = len(self.parts) > 1 and all(part.size <= max_rows for part in self.parts)
        at_once, local = TASKS_AT_ONCE if several_fit else 1, self.resident is not None
        for result in self.run.map(visit_partition, calls(), at_once, local=local):
            yield sent.popleft(), result

    def points_in_reach(self, part: int, points: np.ndarray, reach: np.ndarray) -> np.ndarray:
        """Return the numbers of the points that may have a row of the part within their `reach`."""
        box = self.parts[part].box
        distances = 0 if box is None else distances_to_box(points, box, self.metric)
        return np.flatnonzero(distances <= reach)

    def query_visits(
        self,
        points: np.ndarray,
        reach: np.ndarray,
        result_bytes: np.ndarray | int,
        arguments: Callable[[np.ndarray], tuple[Any, ...]],
    ) -> Iterator[Visit]:
        """Yield visits that take the points to the parts within their reach.

        A visit's note is `which`, the numbers of its points, and its arguments are those points
        followed by `arguments(which)`. It has as many as fit, at `result_bytes` for each.
        """
        weights = np.broadcast_to(result_bytes + 8 * points.shape[1], len(points))
        for part in range(len(self.parts)):
            near = self.points_in_reach(part, points, reach)
            if len(near):
                batches = np.cumsum(weights[near]) // self.plan.scratch_bytes
                for which in np.split(near, np.flatnonzero(np.diff(batches)) + 1):
                    yield Visit(part, (points[which], *arguments(which)), which)

    def nearest(self, points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and positions, each (points, k), of the k nearest rows."""
        if not has_many_duplicates(points):
            return self._find_nearest(points, k)
        firsts, inverse = find_distinct(points)
        distances, positions = self._find_nearest(points[firsts], k)
        return distances[inverse], positions[inverse]

    def _find_nearest(self, points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        best = Neighbours.empty(len(points), k)
        reach = best.distances[:, -1]  # a view, which shrinks as nearer rows are merged in
        visits = self.query_visits(points, reach, MERGE_BYTES * k, lambda which: (k, reach[which]))
        for visit, found in self.sweep(find_neighbours, visits, positions=True):
            best.merge(visit.note, found)
        return best


def visit_partition(
    threads: Threads, part: Part, memory: int, step: Callable[..., Any], arguments: tuple[Any, ...]
) -> Any:
    return step(Searcher(part.load(threads), threads, memory), *arguments)


def ball_reach(radii: np.ndarray, limit: float) -> np.ndarray:
    """Return a distance beyond which no row passes the test `distance + radius <= limit`."""
    return limit * (1 + SUM_ROUNDING) - radii


class Neighbours(NamedTuple):
    """The nearest rows found so far for each query, ascending. Empty places hold inf and -1."""

    distances: np.ndarray
    positions: np.ndarray

    @classmethod
    def empty(cls, queries: int, k: int) -> "Neighbours":
        return cls(np.full((queries, k), np.inf), np.full((queries, k), -1, np.int64))

    def merge(self, which: np.ndarray, new: "Neighbours") -> None:
        """Take in new rows for some queries. Ties go to the earlier position, in any order."""
        has_new = new.positions[:, 0] >= 0
        is_first = has_new & (self.positions[which, 0] < 0)
        self.distances[which[is_first], : new.distances.shape[1]] = new.distances[is_first]
        self.positions[which[is_first], : new.distances.shape[1]] = new.positions[is_first]
        has_both = has_new & ~is_first
        which = which[has_both]
        distances = np.concatenate([self.distances[which], new.distances[has_both]], axis=1)
        positions = np.concatenate([self.positions[which], new.positions[has_both]], axis=1)
        order = np.lexsort((positions, distances), axis=1)[:, : self.distances.shape[1]]
        self.distances[which] = np.take_along_axis(distances, order, axis=1)
        self.positions[which] = np.take_along_axis(positions, order, axis=1)


def find_neighbours(
    searcher: Searcher, points: np.ndarray, k: int, bounds: np.ndarray
) -> Neighbours:
    """Find up to k rows of one partition for each point, within its bound."""
    distances, slots = searcher.nearest(points, min(k, len(searcher.partition)), bounds)
    return Neighbours(distances, np.where(slots < 0, -1, searcher.partition.positions_at(slots)))


class PartitionState:
    """Named vectors that the steps of a sweep keep between visits, such as coverage bitmaps.

    They are in memory, or in a `cache` that workers share. A vector keeps its length, and any mix
    of its old and new values must be valid, as it is for bitmaps and upper bounds. A task that
    was killed while writing can then simply be run again.
    """

    def __init__(self, cache: ArrayCache | None) -> None:
        self.cache = cache
        self._vectors: dict[str, np.ndarray] = {}

    def get(self, name: str) -> np.ndarray | None:
        if self.cache is None:
            return self._vectors.get(name)
        file = self.cache.open(name, verify=False)
        return None if file is None else file.read()

    def put(self, name: str, vector: np.ndarray) -> None:
        if self.cache is None:
            self._vectors[name] = vector
            return
        file = self.cache.open(name, verify=False)
        if file is None:
            self.cache.save(name, {"rows": vector})
        else:
            file.write(0, vector)  # renaming over a file would make ext4 wait for the disk


@contextmanager
def open_partition_state(index: PartitionedIndex) -> Iterator[PartitionState]:
    """Provide an empty state. It is never kept, since a resumed run can derive it again."""
    if index.resident is not None:
        yield PartitionState(None)
        return
    index.run.workdir.keep_only(STATE_PREFIX, [])
    # A worker of a stopped run may still be writing, so the folder has a name of its own.
    folder = Path(tempfile.mkdtemp(prefix=STATE_PREFIX, dir=index.run.workdir.root))
    try:
        yield PartitionState(ArrayCache(folder))
    finally:
        shutil.rmtree(folder, ignore_errors=True)
