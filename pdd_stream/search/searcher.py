"""`Searcher`: every kind of search on a single partition.

A row x is in the *ball* of a point p with radius r if d(p, x) + r <= limit. Balls are stored as
*pairs*: the number of a leaf, and a word with a bit for each of its slots that is in the ball.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.kernels.jobs.ball import Ball, BallByRow, find_live_children, live_by_slot
from pdd_stream.kernels.jobs.nearest import TALLY, Nearest, list_length
from pdd_stream.kernels.jobs.shell import COUNTS, Shell
from pdd_stream.kernels.margins import PROBE
from pdd_stream.kernels.selection import bitmaps
from pdd_stream.kernels.tree import Tree
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.search.partitions import Partition
from pdd_stream.search.quantize import CodedRows
from pdd_stream.search.traversals import JobMaker, scan, scan_codes, walk
from pdd_stream.search.trees import frozen

PAIR_BYTES = 12
# Beyond so many distinct neighbours, listing them is no faster than counting all their copies.
MAX_DISTINCT = 128


class Balls(NamedTuple):
    """The balls of some queries. Ball b consists of the pairs `starts[b]` to `starts[b + 1]`."""

    queries: slice
    starts: np.ndarray
    leaves: np.ndarray
    words: np.ndarray


@dataclass(frozen=True, eq=False)
class Searcher:
    """Searches a partition. `memory` bounds the scratch space of all threads, but not results."""

    partition: Partition
    threads: Threads
    memory: int
    coded: CodedRows | None = None  # of a wide partition; see `ready_for`

    def ready_for(self, queries: int) -> "Searcher":
        """Return a searcher whose `tree` is fixed, and worth its cost for so many more queries."""
        quantizer = self.partition.quantizer
        if quantizer is None or self.coded is not None:
            return self
        coded = quantizer.ready_for(queries, self.threads, self.memory)
        return Searcher(self.partition, self.threads, self.memory, coded)

    @property
    def tree(self) -> Tree:
        """The tree that jobs see. That of quantized rows has other slots than the partition."""
        return self.partition.tree if self.coded is None else self.coded.tree

    def queries_at(self, slots: np.ndarray) -> np.ndarray:
        """Return some of the partition's own rows, in the form that is best as queries.

        A walk takes their slots, and reads each row from the leaf that it is about to visit.
        """
        return slots if self.partition.has_boxes else self.partition.points_at(slots)

    def nearest(
        self, points: np.ndarray, k: int, bounds: np.ndarray | float = np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and slots of the k nearest rows; inf and -1 beyond `bounds`."""
        distances, slots = np.empty((len(points), k)), np.empty((len(points), k), np.int32)
        ready = self.ready_for(len(points))
        ready.run(points, nearest_jobs(k, bounds, distances, slots), nearest_bytes(k), k)
        if ready.coded is not None:
            slots = np.where(slots < 0, slots, ready.tree.row_of[slots])
        return distances, slots

    def kth_distance(
        self, points: np.ndarray, k: int, bounds: np.ndarray | float = np.inf
    ) -> np.ndarray:
        """Return the distance to the k-th nearest row, or inf where it is beyond `bounds`."""
        if self.partition.distinct is None:
            return self._kth_of_all(points, k, bounds)
        # List a few distinct neighbours and add up their copies. Most queries reach k that way.
        limits, radii = np.full(len(points), bounds, np.float64), np.full(len(points), np.nan)
        each_once, counts = self.partition.distinct
        wanted = min(2 * k * len(each_once) // len(self.partition) + 8, k, len(each_once))
        if wanted <= MAX_DISTINCT:
            searcher = Searcher(each_once, self.threads, self.memory)
            for part in slices(len(points), self.memory // (32 * wanted)):
                distances, slots = searcher.nearest(points[part], wanted, limits[part])
                # A place that is empty, being beyond the bound, ends the count at infinity.
                reached = np.cumsum(np.where(slots < 0, k, counts[slots]), axis=1) >= k
                found = distances[np.arange(len(slots)), reached.argmax(axis=1)]
                radii[part] = np.where(reached[:, -1], found, np.nan)
        rest = np.flatnonzero(np.isnan(radii))
        if len(rest):
            radii[rest] = self._kth_of_all(points[rest], k, limits[rest])
        return radii

    def _kth_of_all(self, points: np.ndarray, k: int, bounds: np.ndarray | float) -> np.ndarray:
        distances = np.empty((len(points), 1))
        self.run(points, nearest_jobs(k, bounds, distances), nearest_bytes(k), k)
        return distances[:, 0]

    def count_shells(
        self, points: np.ndarray, shells: np.ndarray, rooms: np.ndarray, bins: int, exact: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Count the rows before and inside each point's shell, which is a range of distances.

        Also return a histogram of the shell for each point whose room is 0. For the others,
        which must be flagged in `exact`, return up to that many of the distances inside.
        """
        counts, starts = np.empty(len(points), COUNTS), np.concatenate([[0], np.cumsum(rooms)])
        histograms = np.zeros((np.count_nonzero(rooms == 0), bins), np.uint32)
        collected = np.full(starts[-1], np.nan)
        shells, numbers = frozen(np.ascontiguousarray(shells)), np.cumsum(rooms == 0) - (rooms == 0)
        exact = np.full(len(points), exact, bool)
        job = Shell(exact, shells, counts, histograms, numbers, starts, collected)
        self.run(points, lambda query_slots: job)
        return counts, histograms, collected[~np.isnan(collected)]

    def write_balls(
        self,
        points: np.ndarray,
        radii: np.ndarray,
        limit: float,
        live: np.ndarray,
        rooms: np.ndarray,
        leaves: np.ndarray,
        words: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Write the live part of each ball to its room, a (start, stop) in `leaves` and `words`.

        Return the number of rows and of pairs in each ball, including any that did not fit.
        """
        gains, lengths = np.empty((2, len(points)), np.int64)
        ready = self.ready_for(len(points))
        tree, children = ready.tree, np.zeros(len(ready.tree.boxes), np.int64)
        if ready.coded is not None:
            by_row, live = live, np.zeros_like(live)
            live_by_slot(by_row, tree.row_of, live)
        find_live_children(tree.levels, live, children)
        radii = frozen(np.ascontiguousarray(radii, np.float64))
        job = Ball(float(limit), radii, live, children, rooms, gains, lengths, leaves, words)
        if ready.coded is None:
            ready.run(points, lambda query_slots: job)
        else:
            ready.run(
                points, lambda n: BallByRow(job, np.zeros((n, len(live)), np.int64)), live.nbytes
            )
        return gains, lengths

    def gains(
        self, points: np.ndarray, radii: np.ndarray, limit: float, live: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return how many live rows are in each point's ball, and in how many leaves."""
        no_room = np.zeros((len(points), 2), np.int64)
        return self.write_balls(points, radii, limit, live, no_room, *new_pool(0))

    def balls(
        self, points: np.ndarray, radii: np.ndarray, limit: float, live: np.ndarray
    ) -> Iterator[Balls]:
        """Yield the live part of each ball, a batch at a time. Each batch overwrites the last."""
        max_length = max(int(np.count_nonzero(live)), 1)
        capacity = max(
            min(self.memory // (2 * PAIR_BYTES), max_length * len(points), 2**20), max_length
        )
        leaves, words = new_pool(capacity)
        room, first = max_length, 0
        while first < len(points):
            # Guess the room from the last batch, and measure again what the guess cut short.
            part = slice(first, min(first + min(capacity // room, 4096), len(points)))
            starts = np.arange(part.stop - first + 1) * room
            arguments = (limit, live, spans_between(starts), leaves, words)
            _, lengths = self.write_balls(points[part], radii[part], *arguments)
            ends = np.concatenate([[0], np.cumsum(lengths)])
            if lengths.max() > room:
                ends = ends[ends <= capacity]
                part = slice(first, first + len(ends) - 1)
                rooms = spans_between(ends)
                self.write_balls(points[part], radii[part], limit, live, rooms, leaves, words)
            else:
                bitmaps.move_pairs(leaves, words, starts[:-1], lengths, 0)
            yield Balls(part, ends, leaves[: ends[-1]], words[: ends[-1]])
            room, first = min(4 * int(lengths.max()) + 16, max_length), part.stop

    def mark(self, points: np.ndarray, radii: np.ndarray, limit: float, live: np.ndarray) -> None:
        """Clear in `live` the rows that are in any point's ball."""
        covered, ignored = np.zeros((2, len(live)), np.int64)
        for batch in self.balls(points, radii, limit, live):
            bitmaps.note_cover(batch.leaves, batch.words, covered, ignored)
            live &= ~covered

    def run(
        self,
        points: np.ndarray,
        make_job: JobMaker,
        query_slot_bytes: int = 0,
        k: int = 0,
    ) -> None:
        """Run a job for each point, by the traversal that suits the partition.

        The job's scratch arrays take `query_slot_bytes` for each query slot. If the job narrows
        its search as it goes, `k` is the number of rows that it must see before it can.
        """
        tree, threads = self.partition.tree, self.threads
        coded = self.ready_for(len(points)).coded
        if coded is not None:
            scan_codes(coded, points, make_job, query_slot_bytes, k, threads, self.memory)
            return
        width = len(tree.origin)
        affordable = max(self.memory // (query_slot_bytes + 16 * width + PROBE.itemsize), 1)
        if affordable < threads.count:
            threads = Threads(affordable)
        if self.partition.has_boxes:
            walk(tree, points, make_job, threads)
        else:
            scan(tree, points, make_job, threads, affordable // threads.count)


def nearest_jobs(
    k: int, bounds: np.ndarray | float, distances: np.ndarray, slots: np.ndarray | None = None
) -> Callable[[int], Nearest]:
    """Return a maker of jobs that fill `distances` and `slots`, or else only the k-th distance."""
    limits = frozen(np.full(len(distances), bounds, np.float64))
    length, bins = list_length(k), min(max(k, 32), 256)
    return lambda query_slots: Nearest(
        k,
        limits,
        distances,
        np.empty((len(distances), 0), np.int32) if slots is None else slots,
        np.empty(query_slots, TALLY),
        np.empty((query_slots, bins), np.int32),
        np.empty((query_slots, length), np.float32),
        np.empty((query_slots, length), np.int32),
        np.empty(length),
    )


def nearest_bytes(k: int) -> int:
    """Return the scratch space that one query for k neighbours takes."""
    return 16 * list_length(k) + 1100


def spans_between(edges: np.ndarray) -> np.ndarray:
    """Return the (start, stop) between each two consecutive edges."""
    return np.column_stack([edges[:-1], edges[1:]])


def new_pool(capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Allocate the leaves and the words of so many pairs."""
    return np.empty(capacity, np.int32), np.empty(capacity, np.int64)
