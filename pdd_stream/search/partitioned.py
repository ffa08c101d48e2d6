"""`PartitionedIndex`: all the training rows of a run, as one `Index` in memory or many on disk.

Every search over it is a *sweep*: a step runs on the index of each partition that it concerns, on
this machine or on a cluster, and the caller merges the results. `search.building` makes one.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.plan import Plan
from pdd_stream.runtime.run import TASKS_AT_ONCE, Run
from pdd_stream.search.duplicates import find_distinct
from pdd_stream.search.index import Index
from pdd_stream.search.layouts import Layout, Positions, lay_out
from pdd_stream.search.trees import distances_to_box

# For each neighbour of a query: the search's lists, its results, and the copies of a merge.
MERGE_BYTES = 80

# A module-level function that takes a partition's `Index`, and then arguments that can be pickled.
Step = Callable[..., Any]
Arguments = tuple[Any, ...]


class Part:
    """A small handle from which a partition can be loaded, here or on a worker.

    Attributes:
        size: The number of rows.
        box: The corners (2, width) around the rows, or None if every query must visit them.
    """

    size: int
    box: np.ndarray | None = None

    def load(self, threads: Threads) -> Layout:
        raise NotImplementedError

    def cost(self, positions: bool = False) -> int:
        """Return the bytes that a visit reads, with or without looking up positions."""
        return 0

    def prefetch(self) -> None:
        """Start reading ahead of a visit, where that is possible."""


class ResidentPart(Part):
    """A partition that stays in memory."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.size = layout, len(layout)

    def load(self, threads: Threads) -> Layout:
        return self.layout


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
        part = ResidentPart(index.build(run.threads))
        return cls([part], index.metric, Plan(run.memory, index.points.shape[1]), run)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @cached_property
    def resident(self) -> Index | None:
        """The index of all the rows, if they are a single partition in memory."""
        is_resident = len(self.parts) == 1 and isinstance(self.parts[0], ResidentPart)
        return self.load(self.parts[0]) if is_resident else None

    @property
    def is_regrouped(self) -> bool:
        """Whether the partitions are regions of space on disk, and not ranges of the input."""
        return all(part.box is not None for part in self.parts)

    @property
    def has_boxes(self) -> bool:
        """Whether searches walk boxes. If not, each query is compared with every row."""
        return self.is_regrouped if self.resident is None else self.resident.layout.has_boxes

    def load(self, part: Part) -> Index:
        """Return the index of a partition, on this machine and outside any sweep."""
        self.run.bytes_read += part.cost()
        threads, memory = self.run.threads, self.plan.scratch_bytes
        return Index(part.load(threads), self.metric, threads, scratch_bytes=memory)

    def index_sample(self, points: np.ndarray, positions: Positions) -> Index:
        """Index some of the rows in memory, with boxes if all the rows have them."""
        layout = lay_out(points, positions, self.metric, self.has_boxes, self.run.threads)
        return self.load(ResidentPart(layout))

    def find_in_reach(self, part: int, points: np.ndarray, reach: np.ndarray) -> np.ndarray:
        """Return the numbers of the points that may have a row of the part within their `reach`."""
        box = self.parts[part].box
        distances = 0 if box is None else distances_to_box(points, box, self.metric)
        return np.flatnonzero(distances <= reach)

    def sweep(
        self, step: Step, arguments: Callable[[int], Arguments | None], positions: bool = False
    ) -> Iterator[tuple[int, Any]]:
        """Yield the number of each part, in order, with `step(its index, *arguments(number))`.

        A part is skipped if its arguments are None. They are asked for only just before it runs,
        so they can use earlier results. `positions` says that the step looks up positions, which
        counts towards the bytes read.
        """
        visits = ((part, arguments(part), part) for part in range(len(self.parts)))
        return self._visit(step, visits, positions)

    def query(
        self,
        step: Step,
        points: np.ndarray,
        reach: np.ndarray,
        result_bytes: np.ndarray | int,
        arguments: Callable[[int, np.ndarray], Arguments],
        positions: bool = False,
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Sweep the parts for just those points that may have one of their rows within `reach`.

        Yield `which`, the numbers of some points, with `step(index, *arguments(part, which))`.
        A step gets as many points as its scratch space holds, at `result_bytes` for each.
        """
        weights = np.broadcast_to(result_bytes + 8 * points.shape[1], len(points))

        def plan_visits() -> Iterator[tuple[int, Arguments, np.ndarray]]:
            for part in range(len(self.parts)):
                near = self.find_in_reach(part, points, reach)
                if len(near):
                    batches = np.cumsum(weights[near]) // self.plan.scratch_bytes
                    for which in np.split(near, np.flatnonzero(np.diff(batches)) + 1):
                        yield part, arguments(part, which), which

        return self._visit(step, plan_visits(), positions)

    def nearest(self, points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and positions, each (points, k), of the k nearest rows."""
        distinct = find_distinct(points)
        queries = points if distinct is None else points[distinct.firsts]
        best = Neighbours.empty(len(queries), k)
        reach = best.distances[:, -1]  # a view, which shrinks as nearer rows are merged in

        def arguments(part: int, which: np.ndarray) -> Arguments:
            return queries[which], min(k, self.parts[part].size), None, reach[which]

        sweep = self.query(Index.nearest, queries, reach, MERGE_BYTES * k, arguments, True)
        for which, found in sweep:
            best.merge(which, *found)
        if distinct is None:
            return best
        return best.distances[distinct.inverse], best.positions[distinct.inverse]

    def _visit(
        self, step: Step, visits: Iterable[tuple[int, Arguments | None, Any]], positions: bool
    ) -> Iterator[tuple[Any, Any]]:
        """Run a step for each (part, arguments, label), and yield the label with its result."""
        labels: deque[Any] = deque()

        def calls() -> Iterator[tuple[int, Arguments]]:
            for number, arguments, label in visits:
                if arguments is None:
                    continue
                part, memory = self.parts[number], self.plan.scratch_bytes
                if self.run.cluster is None:
                    part.prefetch()
                labels.append(label)
                yield part.cost(positions), (part, self.metric, memory, step, arguments)

        max_rows = self.plan.partition_rows
        several_fit = len(self.parts) > 1 and all(part.size <= max_rows for part in self.parts)
        at_once, local = TASKS_AT_ONCE if several_fit else 1, self.resident is not None
        for result in self.run.map(visit_partition, calls(), at_once, local=local):
            yield labels.popleft(), result


def visit_partition(
    threads: Threads, part: Part, metric: str, memory: int, step: Step, arguments: Arguments
) -> Any:
    return step(Index(part.load(threads), metric, threads, scratch_bytes=memory), *arguments)


class Neighbours(NamedTuple):
    """The nearest rows found so far for each query, ascending. Empty places hold inf and -1."""

    distances: np.ndarray
    positions: np.ndarray

    @classmethod
    def empty(cls, queries: int, k: int) -> "Neighbours":
        return cls(np.full((queries, k), np.inf), np.full((queries, k), -1, np.int64))

    def merge(self, which: np.ndarray, distances: np.ndarray, positions: np.ndarray) -> None:
        """Take in new rows for some queries. Ties go to the earlier position, in any order."""
        has_new = positions[:, 0] >= 0
        is_first = has_new & (self.positions[which, 0] < 0)
        self.distances[which[is_first], : distances.shape[1]] = distances[is_first]
        self.positions[which[is_first], : distances.shape[1]] = positions[is_first]
        has_both = has_new & ~is_first
        which = which[has_both]
        distances = np.concatenate([self.distances[which], distances[has_both]], axis=1)
        positions = np.concatenate([self.positions[which], positions[has_both]], axis=1)
        order = np.lexsort((positions, distances), axis=1)[:, : self.distances.shape[1]]
        self.distances[which] = np.take_along_axis(distances, order, axis=1)
        self.positions[which] = np.take_along_axis(positions, order, axis=1)
