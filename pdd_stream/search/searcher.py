"""Searches of one partition, spread over threads, in bounded scratch memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.kernels.jobs.ball import Ball, BallByRow, find_live_children, live_by_slot
from pdd_stream.kernels.jobs.nearest import TALLY, Nearest, list_length
from pdd_stream.kernels.jobs.shell import COUNTS, Shell
from pdd_stream.kernels.margins import PROBE
from pdd_stream.kernels.selection import bitmaps
from pdd_stream.kernels.traversals import traversal
from pdd_stream.kernels.traversals.filters import TILE
from pdd_stream.kernels.tree import Tree
from pdd_stream.runtime.threads import Threads, slices
from pdd_stream.search.scratch import new_work
from pdd_stream.search.staged import run_staged
from pdd_stream.store.arrays import frozen
from pdd_stream.store.partition import Partition
from pdd_stream.store.wide.coded import CodedRows

MOST_QUERY_SLOTS = 40 * TILE
# Products in one call of a scan. Ctrl-C waits for the call, so this is well under a second's work.
PRODUCTS_PER_CALL = 5 * 10**9
# Less work than this is not worth waking a thread for.
PRODUCTS_PER_THREAD, QUERIES_PER_THREAD = 10**6, 32
PAIR_BYTES = 12
# Beyond so many distinct neighbours, listing them is no faster than counting all their copies.
MOST_DISTINCT = 128
NO_POINTS, NO_SLOTS = frozen(np.empty((0, 0))), frozen(np.empty(0, np.int64))


class Balls(NamedTuple):
    """The balls of some queries, whole: ball b is the pairs `starts[b]` to `starts[b + 1]`."""

    queries: slice
    starts: np.ndarray
    leaves: np.ndarray
    words: np.ndarray


@dataclass(frozen=True, eq=False)
class Searcher:
    """`memory` bounds the scratch space of all threads together. Results are extra."""

    partition: Partition
    threads: Threads
    memory: int
    coded: CodedRows | None = None  # of a wide partition; see `ready_for`

    def ready_for(self, queries: int) -> "Searcher":
        """A searcher whose index is settled, and is worth its cost for this many more queries."""
        wide = self.partition.wide
        if wide is None or self.coded is not None:
            return self
        coded = wide.ready_for(queries, self.threads, self.memory)
        return Searcher(self.partition, self.threads, self.memory, coded)

    @property
    def tree(self) -> Tree:
        """The tree that the jobs of a ready searcher see. If coded, its slots are its own."""
        return self.partition.tree if self.coded is None else self.coded.tree

    def queries_at(self, slots: np.ndarray) -> np.ndarray:
        """Some of the partition's own rows, as this searcher takes queries.

        A walk takes their slots, and reads each row from the leaf that it is about to visit.
        """
        return slots if self.partition.has_boxes else self.partition.points_at(slots)

    def nearest(
        self, points: np.ndarray, k: int, bounds: np.ndarray | float = np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """The distances and slots (queries, k) of the nearest rows; inf and -1 beyond `bounds`."""
        distances, slots = np.empty((len(points), k)), np.empty((len(points), k), np.int32)
        ready = self.ready_for(len(points))
        ready.run(points, nearest_jobs(k, bounds, distances, slots), nearest_bytes(k), k)
        if ready.coded is not None:
            slots = np.where(slots < 0, slots, ready.tree.row_of[slots])
        return distances, slots

    def kth_distance(
        self, points: np.ndarray, k: int, bounds: np.ndarray | float = np.inf
    ) -> np.ndarray:
        """The distance to the k-th nearest row; inf where it is beyond `bounds`."""
        if self.partition.copies is None:
            return self._kth_of_all(points, k, bounds)
        limits, radii = np.full(len(points), bounds, np.float64), np.full(len(points), np.nan)
        each_once, counts = self.partition.copies
        wanted = min(2 * k * len(each_once) // len(self.partition) + 8, k, len(each_once))
        if wanted <= MOST_DISTINCT:
            searcher = Searcher(each_once, self.threads, self.memory)
            for part in slices(len(points), self.memory // (32 * wanted)):
                distances, slots = searcher.nearest(points[part], wanted, limits[part])
                # A place that is empty, being beyond the bound, ends the count at infinity.
                reached = np.cumsum(np.where(slots < 0, k, counts[slots]), axis=1) >= k
                found = distances[np.arange(len(slots)), reached.argmax(axis=1)]
                radii[part] = np.where(reached[:, -1], found, np.nan)
        if len(rest := np.flatnonzero(np.isnan(radii))):
            radii[rest] = self._kth_of_all(points[rest], k, limits[rest])
        return radii

    def _kth_of_all(self, points: np.ndarray, k: int, bounds: np.ndarray | float) -> np.ndarray:
        distances = np.empty((len(points), 1))
        self.run(points, nearest_jobs(k, bounds, distances), nearest_bytes(k), k)
        return distances[:, 0]

    def count_shells(
        self, points: np.ndarray, shells: np.ndarray, rooms: np.ndarray, bins: int, exact: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Count the rows before and inside each shell. Room is for `exact` counts only.

        Also return a histogram for each query without room, and for the others, one query after
        another, as many of the distances inside as there is room for.
        """
        counts, starts = np.empty(len(points), COUNTS), np.concatenate([[0], np.cumsum(rooms)])
        histograms = np.zeros((np.count_nonzero(rooms == 0), bins), np.uint32)
        collected = np.full(starts[-1], np.nan)
        shells, numbers = frozen(np.ascontiguousarray(shells)), np.cumsum(rooms == 0) - (rooms == 0)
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
        """Write as much of each ball as its room holds. Return whole gains and lengths."""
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
            shape = live.shape
            ready.run(
                points, lambda n: BallByRow(job, np.zeros((n, *shape), np.int64)), live.nbytes
            )
        return gains, lengths

    def gains(
        self, points: np.ndarray, radii: np.ndarray, limit: float, live: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """How many live rows each point covers, and in how many leaves."""
        no_room = np.zeros((len(points), 2), np.int64)
        return self.write_balls(points, radii, limit, live, no_room, *new_pool(0))

    def balls(
        self, points: np.ndarray, radii: np.ndarray, limit: float, live: np.ndarray
    ) -> Iterator[Balls]:
        """The balls among the rows in `live`, a batch at a time. Each batch overwrites the last."""
        most = max(int(np.count_nonzero(live)), 1)
        capacity = max(min(self.memory // (2 * PAIR_BYTES), most * len(points), 2**20), most)
        leaves, words = new_pool(capacity)
        room, first = most, 0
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
            room, first = min(4 * int(lengths.max()) + 16, most), part.stop

    def mark(self, points: np.ndarray, radii: np.ndarray, limit: float, live: np.ndarray) -> None:
        """Clear in `live` the rows that the points cover."""
        covered, ignored = np.zeros((2, len(live)), np.int64)
        for batch in self.balls(points, radii, limit, live):
            bitmaps.note_cover(batch.leaves, batch.words, covered, ignored)
            live &= ~covered

    def run(
        self,
        points: np.ndarray,
        make_job: Callable[[int], Any],
        query_slot_bytes: int = 0,
        k: int = 0,
    ) -> None:
        """Run the job that `make_job(query_slots)` gives a thread, at `query_slot_bytes` a slot.

        A job that lowers its bound says after how many rows, `k`, it first has one.
        """
        tree, threads = self.partition.tree, self.threads
        if (coded := self.ready_for(len(points)).coded) is not None:
            run_staged(coded, points, make_job, query_slot_bytes, k, threads, self.memory)
            return
        width = len(tree.origin)
        affordable = max(self.memory // (query_slot_bytes + 16 * width + PROBE.itemsize), 1)
        if affordable < threads.count:
            threads = Threads(affordable)
        if self.partition.has_boxes:
            _walk(tree, points, make_job, threads)
        else:
            _scan(tree, points, make_job, threads, affordable // threads.count)


def _walk(tree: Tree, points: np.ndarray, make_job: Callable[[int], Any], threads: Threads) -> None:
    width, count = len(tree.origin), min(threads.count, -(-len(points) // QUERIES_PER_THREAD))
    most = max(min(PRODUCTS_PER_CALL // (tree.size * width), 4096), 4)
    parts = [(part, np.zeros(1, np.int64)) for part in slices(len(points), most)]
    if count > 1:  # a thread that finds no part left joins those that may still be running
        parts += islice(cycle(parts[::-1]), count - (len(parts) < count))

    by_slot = points.ndim == 1
    slots = frozen(np.ascontiguousarray(points, np.int64)) if by_slot else NO_SLOTS
    # Whatever a thread does before its kernel keeps the others from starting theirs.
    idle = [(make_job(1), new_work(1, width)) for _ in range(count)]

    def walk_part(shared: tuple[slice, np.ndarray]) -> None:
        part, taken = shared
        if taken[0] < part.stop - part.start:
            given = NO_POINTS if by_slot else _widened(points[part])
            job, work = idle.pop()
            turns = traversal.Turns(given, slots[part], part.start, 2 * count, taken)
            traversal.walk(job, tree, work, turns)
            idle.append((job, work))

    Threads(max(count, 1)).map(walk_part, parts)


def _scan(
    tree: Tree,
    points: np.ndarray,
    make_job: Callable[[int], Any],
    threads: Threads,
    query_slots: int,
) -> None:
    width = len(tree.origin)
    products = tree.size * width
    query_slots = min(query_slots, MOST_QUERY_SLOTS, PRODUCTS_PER_CALL // products + TILE)
    query_slots = query_slots - query_slots % TILE if query_slots > TILE else query_slots
    rounds = -(-len(points) // (query_slots * threads.count))
    share = max(-(-len(points) // max(rounds * threads.count, 1)), 1)
    share = -(-max(share, PRODUCTS_PER_THREAD // products) // TILE) * TILE
    query_slots = min(query_slots, share, len(points))

    def scan_part(part: slice) -> None:
        work, queries = new_work(query_slots, width), _widened(points[part])
        traversal.scan(make_job(query_slots), tree, work, queries, part.start)

    threads.map(scan_part, slices(len(points), share))


def _widened(points: np.ndarray) -> np.ndarray:
    """Only a part of the queries is float64 at a time, so a job sees it through an offset."""
    return frozen(np.ascontiguousarray(points, np.float64))


def nearest_jobs(
    k: int, bounds: np.ndarray | float, distances: np.ndarray, slots: np.ndarray | None = None
) -> Callable[[int], Nearest]:
    """A maker of jobs that fill `distances` and `slots`; without those, only the k-th distance."""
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
    """The scratch space that one query for k neighbours takes."""
    return 16 * list_length(k) + 1100


def spans_between(edges: np.ndarray) -> np.ndarray:
    return np.column_stack([edges[:-1], edges[1:]])


def new_pool(capacity: int) -> tuple[np.ndarray, np.ndarray]:
    return np.empty(capacity, np.int32), np.empty(capacity, np.int64)
