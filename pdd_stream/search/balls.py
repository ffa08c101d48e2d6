"""Finding the rows of an index that lie in the balls of some prototypes.

A row x is in the *ball* of a centre p with radius r if d(p, x) + r <= limit.

A set of rows is a *bitmap*, with an int64 word for each leaf and a bit for each slot. A search
looks only at the *live* rows, which are usually those that nothing covers yet. A ball is stored
sparsely, as *pairs* of a leaf's number and its word.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.kernels.jobs.ball import (
    Ball,
    BallByRow,
    copy_balls,
    find_live_children,
    live_by_slot,
)
from pdd_stream.kernels.jobs.nearest import list_length
from pdd_stream.kernels.jobs.neighbourhood import Neighbourhood
from pdd_stream.kernels.margins import SUM_ROUNDING
from pdd_stream.kernels.selection import bitmaps
from pdd_stream.kernels.tree import LEAF
from pdd_stream.runtime.parallel import slices
from pdd_stream.search.index import Index, nearest_bytes, nearest_jobs
from pdd_stream.search.traversals import as_float64

PAIR_BYTES = 12
# For each neighbour, while it is turned into a pair.
PAIRING_BYTES = 48


def all_rows(size: int) -> np.ndarray:
    """Return a bitmap in which all of `size` slots are live."""
    live = np.full(-(-size // LEAF), -1, np.int64)
    if size % LEAF:
        live[-1] = (1 << size % LEAF) - 1
    return live


def count_live(live: np.ndarray) -> int:
    return int(np.bitwise_count(live.view(np.uint64)).sum())


def is_live(live: np.ndarray, slots: np.ndarray) -> np.ndarray:
    return (live[slots // LEAF] >> slots % LEAF & 1).astype(bool)


def clear_slots(live: np.ndarray, slots: np.ndarray) -> None:
    np.bitwise_and.at(live, slots // LEAF, ~(1 << slots.astype(np.int64) % LEAF))


def draw_live(live: np.ndarray, max_count: int, keys: np.ndarray, cursor: np.ndarray) -> np.ndarray:
    """Return the next live slots in the shuffle that `keys` define, and advance `cursor[0]`."""
    slots = np.empty(max_count, np.int64)
    return slots[: bitmaps.draw_shuffled(live, keys, cursor, slots, np.empty(256, np.int32))]


def shuffle_keys(*seeds: int) -> np.ndarray:
    """Mix non-negative `seeds` into the keys of a shuffle."""
    return np.random.SeedSequence([len(seeds), *seeds]).generate_state(8, np.uint64)


class Pool(NamedTuple):
    """Room for the pairs of some balls."""

    leaves: np.ndarray
    words: np.ndarray

    @classmethod
    def allocate(cls, capacity: int) -> "Pool":
        return cls(np.empty(capacity, np.int32), np.empty(capacity, np.int64))


class BallBatch(NamedTuple):
    """The pairs of some of the balls. Ball b of them has those from `starts[b]` to the next."""

    which: slice
    starts: np.ndarray
    leaves: np.ndarray
    words: np.ndarray


@dataclass(frozen=True, eq=False)
class Balls:
    """Balls at one limit, which can be looked for in any index. They can be indexed like an array.

    The `centres` are points. They may instead be slots of the index that is searched, and then a
    `cache` of that index may spare the search.
    """

    centres: np.ndarray
    radii: np.ndarray
    limit: float
    cache: "BallCache | None" = None

    def __len__(self) -> int:
        return len(self.radii)

    def __getitem__(self, which: Any) -> "Balls":
        return Balls(self.centres[which], self.radii[which], self.limit, self.cache)

    @property
    def reach(self) -> np.ndarray:
        """For each ball, a distance from its centre beyond which it holds no row."""
        return self.limit * (1 + SUM_ROUNDING) - self.radii

    def mark(self, index: Index, live: np.ndarray) -> None:
        """Clear in `live` the rows that are in any of the balls."""
        covered, ignored = np.zeros((2, len(live)), np.int64)
        for batch in self.find(index, live):
            bitmaps.note_cover(batch.leaves, batch.words, covered, ignored)
            live &= ~covered

    def count(self, index: Index, live: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how many live rows are in each ball, and in how many leaves."""
        return self.write(index, live, np.zeros((len(self), 2), np.int64), Pool.allocate(0))

    def find(self, index: Index, live: np.ndarray) -> Iterator[BallBatch]:
        """Yield the live part of each ball, a batch at a time. Each batch overwrites the last."""
        max_length = max(int(np.count_nonzero(live)), 1)
        capacity = min(index.scratch_bytes // (2 * PAIR_BYTES), max_length * len(self), 2**20)
        capacity = max(capacity, max_length)
        pool, room, first = Pool.allocate(capacity), max_length, 0
        while first < len(self):
            # Guess the room from the last batch, and measure again what the guess cut short.
            part = slice(first, min(first + min(capacity // room, 4096), len(self)))
            starts = np.arange(part.stop - first + 1) * room
            _, lengths = self[part].write(index, live, spans_between(starts), pool)
            ends = np.concatenate([[0], np.cumsum(lengths)])
            if lengths.max() > room:
                ends = ends[ends <= capacity]
                part = slice(first, first + len(ends) - 1)
                self[part].write(index, live, spans_between(ends), pool)
            else:
                bitmaps.move_pairs(*pool, starts[:-1], lengths, 0)
            yield BallBatch(part, ends, pool.leaves[: ends[-1]], pool.words[: ends[-1]])
            room, first = min(4 * int(lengths.max()) + 16, max_length), part.stop

    def write(
        self, index: Index, live: np.ndarray, rooms: np.ndarray, pool: Pool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Write the live part of each ball to its room, which is a (start, stop) in the pool.

        Return the number of rows and of pairs in each ball, including any that did not fit.
        """
        gains, lengths = np.empty((2, len(self)), np.int64)
        job = Ball(
            float(self.limit), as_float64(self.radii), live, live[:0], rooms, gains, lengths, *pool
        )
        if self.cache is None:
            _search(index, self.centres, job)
            return gains, lengths
        unknown = self.cache.copy_known(self.centres, job)
        if len(unknown):
            rest = Balls(self.centres[unknown], self.radii[unknown], self.limit)
            gains[unknown], lengths[unknown] = rest.write(index, live, rooms[unknown], pool)
        return gains, lengths


def _search(index: Index, centres: np.ndarray, job: Ball) -> None:
    if centres.ndim == 1 and not index.layout.has_boxes:  # only a walk takes slots
        centres = index.points_at(centres)
    traversal, live = index.prepare(len(centres)), job.live
    tree, children = traversal.tree, np.zeros(len(traversal.tree.boxes), np.int64)
    if traversal.coded is not None:
        live = np.zeros_like(live)
        live_by_slot(job.live, tree.row_of, live)
    find_live_children(tree.levels, live, children)
    job = job._replace(live=live, live_children=children)

    def make_coded_job(query_slots: int) -> BallByRow:
        return BallByRow(job, np.zeros((query_slots, len(live)), np.int64))

    if traversal.coded is None:
        traversal.run(centres, lambda query_slots: job)
    else:
        traversal.run(centres, make_coded_job, live.nbytes)


def spans_between(edges: np.ndarray) -> np.ndarray:
    """Return the (start, stop) between each two consecutive edges."""
    return np.column_stack([edges[:-1], edges[1:]])


class BallCache:
    """The radii and balls of an index's own rows, by slot, as far as they have been found.

    A cover asks for a row's radius, then for its ball, and for both again in pruning and at each
    theta that it tries. Where every search is a scan, each is made only once, as far as a pool of
    fixed size has room.
    """

    def __init__(self, index: Index, k: int) -> None:
        self._index, self._k = index, k
        self._radii = np.full(len(index), np.nan)
        # Where each row's whole ball at `_limit` lies in the pool, or -1.
        self._spans = np.full((len(index), 2), -1, np.int32)
        self._pool = Pool.allocate(min(index.scratch_bytes // PAIR_BYTES, 2**30))
        self._limit, self._used = np.nan, 0

    def find_radii(self, slots: np.ndarray, limit: float) -> np.ndarray:
        """Return the radii, or inf beyond `limit`. The same search finds most of their balls."""
        self._set_limit(limit)
        new = slots[np.isnan(self._radii[slots])]
        for batch in slices(len(new), self._index.scratch_bytes // (PAIRING_BYTES * self._k)):
            self._search_neighbourhoods(new[batch], limit)
        return np.where(self._radii[slots] <= limit, self._radii[slots], np.inf)

    def find_balls(self, positions: np.ndarray, radii: np.ndarray, limit: float) -> Balls:
        """Return the balls of some rows, after caching as many as there is room for."""
        self._set_limit(limit)
        slots = self._index.find_slots(positions)
        # The last come first, since a cover's last balls are its smallest.
        unknown = Balls(slots, radii, limit)[self._spans[slots, 0] < 0][::-1]
        for batch in unknown.find(self._index, all_rows(len(self._index))):
            if not self._keep(unknown.centres[batch.which], batch):
                break
        return Balls(slots, radii, limit, self)

    def copy_known(self, slots: np.ndarray, job: Ball) -> np.ndarray:
        """Do a job for the balls that are cached, and return the numbers of the others."""
        self._set_limit(job.limit)
        spans = self._spans[slots]
        copy_balls(job, spans, *self._pool)
        return np.flatnonzero(spans[:, 0] < 0)

    def _set_limit(self, limit: float) -> None:
        if limit != self._limit:
            self._spans[:], self._limit, self._used = -1, limit, 0

    def _search_neighbourhoods(self, slots: np.ndarray, limit: float) -> None:
        """Find radii, and keep each ball that lies wholly among the k nearest rows."""
        index, k, count = self._index, self._k, len(slots)
        radii, sizes = np.empty((count, 1)), np.empty(count, np.int64)
        rows = np.full((count, k), len(index), np.int32)  # without boxes, these are slots too
        nearest = nearest_jobs(k, limit, radii)

        def make_job(query_slots: int) -> Neighbourhood:
            scratch = np.empty(list_length(k), np.int32)
            return Neighbourhood(nearest(query_slots), rows, sizes, scratch)

        index.prepare(count).run(index.points_at(slots), make_job, nearest_bytes(k), k)
        self._radii[slots] = np.where(radii[:, 0] <= limit, radii[:, 0], np.nan)
        rows, slots, sizes = rows[sizes > 0], slots[sizes > 0], sizes[sizes > 0]
        if len(slots):
            self._keep(slots, _as_pairs(np.sort(rows)[np.arange(k) < sizes[:, None]], sizes))

    def _keep(self, slots: np.ndarray, batch: BallBatch) -> bool:
        """Put whole balls in the pool, and say whether there was room."""
        place = slice(self._used, self._used + len(batch.leaves))
        if place.stop > len(self._pool.leaves):
            return False
        self._pool.leaves[place], self._pool.words[place] = batch.leaves, batch.words
        self._spans[slots] = self._used + spans_between(batch.starts)
        self._used = place.stop
        return True


def _as_pairs(slots: np.ndarray, sizes: np.ndarray) -> BallBatch:
    """Turn balls of `sizes` ascending `slots` each into pairs."""
    leaves, firsts = slots // LEAF, np.cumsum(sizes) - sizes
    begins_pair = np.diff(leaves, prepend=-1) != 0
    begins_pair[firsts] = True
    pairs = np.flatnonzero(begins_pair)
    words = np.bitwise_or.reduceat(np.int64(1) << slots % LEAF, pairs)
    starts = np.append(np.searchsorted(pairs, firsts), len(pairs))
    return BallBatch(slice(len(sizes)), starts, leaves[pairs], words)
