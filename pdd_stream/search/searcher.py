"""Searches of one partition, spread over threads, in bounded scratch memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.kernels import bitmaps, traversal
from pdd_stream.kernels.ball import Ball, find_live_children
from pdd_stream.kernels.filters import TILE
from pdd_stream.kernels.lanes import LANES
from pdd_stream.kernels.margins import PROBE, Work
from pdd_stream.kernels.nearest import TALLY, Nearest, list_length
from pdd_stream.kernels.shell import COUNTS, Shell
from pdd_stream.kernels.tree import LEAF
from pdd_stream.runtime.threads import Threads, slices
from pdd_stream.store.partition import Partition, aligned_empty, frozen

MOST_LANES = 40 * TILE
# Products in one call of a scan. Ctrl-C waits for the call, so this is well under a second's work.
PRODUCTS_PER_CALL = 5 * 10**9
# Less work than this is not worth waking a thread for.
PRODUCTS_PER_THREAD = 10**6
PAIR_BYTES = 12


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

    def nearest(
        self, points: np.ndarray, k: int, bounds: np.ndarray | float = np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """The distances and slots (queries, k) of the nearest rows; inf and -1 beyond `bounds`."""
        distances, slots = np.empty((len(points), k)), np.empty((len(points), k), np.int32)
        self._run_nearest(points, k, bounds, distances, slots)
        return distances, slots

    def kth_distance(
        self, points: np.ndarray, k: int, bounds: np.ndarray | float = np.inf
    ) -> np.ndarray:
        """The distance to the k-th nearest row; inf where it is beyond `bounds`."""
        distances = np.empty((len(points), 1))
        self._run_nearest(points, k, bounds, distances, np.empty((len(points), 0), np.int32))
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
        self.run(points, lambda lanes: job)
        return counts, histograms, collected[~np.isnan(collected)]

    def write_balls(
        self,
        points: np.ndarray,
        radii: np.ndarray,
        limit: float,
        live: np.ndarray,
        starts: np.ndarray,
        leaves: np.ndarray,
        words: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Write as much of each ball as `starts` has room for. Return whole gains and lengths."""
        gains, lengths = np.empty((2, len(points)), np.int64)
        tree = self.partition.tree
        children = np.zeros(len(tree.boxes), np.int64)
        find_live_children(tree.levels, live, children)
        radii = frozen(np.ascontiguousarray(radii, np.float64))
        job = Ball(float(limit), radii, live, children, starts, gains, lengths, leaves, words)
        self.run(points, lambda lanes: job)
        return gains, lengths

    def gains(
        self, points: np.ndarray, radii: np.ndarray, limit: float, live: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """How many live rows each point covers, and in how many leaves."""
        no_room = np.zeros(len(points) + 1, np.int64)
        return self.write_balls(points, radii, limit, live, no_room, *new_pool(0))

    def balls(
        self, points: np.ndarray, radii: np.ndarray, limit: float, live: np.ndarray
    ) -> Iterator[Balls]:
        """The balls among the rows in `live`, a batch at a time. Each batch overwrites the last."""
        most = self.partition.leaves
        capacity = max(min(self.memory // (2 * PAIR_BYTES), most * len(points), 2**20), most)
        leaves, words = new_pool(capacity)
        room, first = most, 0
        while first < len(points):
            # Guess the room from the last batch, and measure again what the guess cut short.
            part = slice(first, min(first + min(capacity // room, 4096), len(points)))
            starts = np.arange(part.stop - first + 1) * room
            arguments = (limit, live, starts, leaves, words)
            _, lengths = self.write_balls(points[part], radii[part], *arguments)
            ends = np.concatenate([[0], np.cumsum(lengths)])
            if lengths.max() > room:
                ends = ends[ends <= capacity]
                part = slice(first, first + len(ends) - 1)
                self.write_balls(points[part], radii[part], limit, live, ends, leaves, words)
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

    def run(self, points: np.ndarray, make_job: Callable[[int], Any], lane_bytes: int = 0) -> None:
        """Run the job that `make_job(lanes)` gives each thread; it takes `lane_bytes` a lane."""
        tree, threads = self.partition.tree, self.threads
        width, walks = len(tree.origin), self.partition.has_boxes
        lane_bytes += 16 * width + PROBE.itemsize
        affordable = max(self.memory // lane_bytes, 1)
        if affordable < threads.count:
            threads = Threads(affordable, threads.stop)
        products = tree.size * width
        if walks:
            lanes = 1
            most = max(min(PRODUCTS_PER_CALL // products, 4096), 4)
            parts = threads.split(len(points), min(16, most), most)
        else:
            lanes = min(
                affordable // threads.count, MOST_LANES, PRODUCTS_PER_CALL // products + TILE
            )
            lanes = lanes - lanes % TILE if lanes > TILE else lanes
            rounds = -(-len(points) // (lanes * threads.count))
            share = max(-(-len(points) // max(rounds * threads.count, 1)), 1)
            share = -(-max(share, PRODUCTS_PER_THREAD // products) // TILE) * TILE
            lanes = min(lanes, share, len(points))
            parts = slices(len(points), share)
        search = traversal.walk if walks else traversal.scan

        def search_part(part: slice) -> None:
            # Only a slice is widened to float64, so the job sees it through an offset.
            queries = frozen(np.ascontiguousarray(points[part], np.float64))
            search(make_job(lanes), tree, new_work(lanes, width), queries, part.start)

        threads.map(search_part, parts)

    def _run_nearest(
        self,
        points: np.ndarray,
        k: int,
        bounds: np.ndarray | float,
        distances: np.ndarray,
        slots: np.ndarray,
    ) -> None:
        limits = frozen(np.full(len(points), bounds, np.float64))
        length, bins = list_length(k), min(max(k, 32), 256)

        def make_job(lanes: int) -> Nearest:
            return Nearest(
                k,
                limits,
                distances,
                slots,
                np.empty(lanes, TALLY),
                np.empty((lanes, bins), np.int32),
                np.empty((lanes, length), np.float32),
                np.empty((lanes, length), np.int32),
                np.empty(length),
            )

        self.run(points, make_job, nearest_bytes(k))


def nearest_bytes(k: int) -> int:
    """The scratch space that one query for k neighbours takes."""
    return 16 * list_length(k) + 1100


def new_pool(capacity: int) -> tuple[np.ndarray, np.ndarray]:
    return np.empty(capacity, np.int32), np.empty(capacity, np.int64)


def new_work(lanes: int, width: int) -> Work:
    depth = 8  # 16**8 leaves are more than a partition can hold
    return Work(
        np.empty(lanes, PROBE),
        np.empty((lanes, width), np.float32),
        aligned_empty((TILE, LEAF)),
        np.empty((lanes + TILE) * width, np.float32),
        np.empty((depth, LANES), np.float32),
        np.empty((depth, 3), np.int64),
    )
