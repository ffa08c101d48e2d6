"""Searches around a partition's own rows, which remember what they found.

A cover asks for a row's radius, then for its ball, and for that again in pruning and at each
theta that it tries. Where every search is a scan, each is made at most once, as far as a pool of
fixed size has room. What is remembered never affects a result.
"""

import numpy as np

from pdd_stream.kernels.jobs.ball import Ball, copy_balls
from pdd_stream.kernels.jobs.nearest import list_length
from pdd_stream.kernels.jobs.neighbourhood import Neighbourhood
from pdd_stream.kernels.tree import LEAF
from pdd_stream.runtime.threads import slices
from pdd_stream.search.live import all_rows
from pdd_stream.search.searcher import (
    PAIR_BYTES,
    Searcher,
    nearest_bytes,
    nearest_jobs,
    new_pool,
    spans_between,
)
from pdd_stream.store.arrays import frozen

# For each neighbour of a query, while its list is turned into pairs.
LISTING_BYTES = 48


class OwnRows(Searcher):
    """A searcher whose queries are slots, with their k-th distances for radii.

    The partition has no boxes, so a slot is also a row's number.
    """

    def __init__(self, searcher: Searcher, k: int) -> None:
        super().__init__(searcher.partition, searcher.threads, searcher.memory)
        size = len(searcher.partition)
        self._searcher, self._k = searcher, k
        self._radii = np.full(size, np.nan)
        self._spans = np.full(
            (size, 2), -1, np.int32
        )  # in the pool, of the whole balls at `_limit`
        self._pool = new_pool(min(searcher.memory // PAIR_BYTES, 2**30))
        self._limit, self._used = np.nan, 0

    def queries_at(self, slots: np.ndarray) -> np.ndarray:
        return slots

    def radii(self, slots: np.ndarray, limit: float) -> np.ndarray:
        """The k-th distances; inf beyond `limit`. Most balls at that limit come with them."""
        self._turn_to(limit)
        new = slots[np.isnan(self._radii[slots])]
        for batch in slices(len(new), self.memory // (LISTING_BYTES * self._k)):
            self._search_neighbourhoods(new[batch], limit)
        return np.where(self._radii[slots] <= limit, self._radii[slots], np.inf)

    def learn_balls(self, slots: np.ndarray, radii: np.ndarray, limit: float) -> None:
        """Find the whole balls that are not known yet, for as long as there is room."""
        self._turn_to(limit)
        unknown = self._spans[slots, 0] < 0
        slots, radii, everything = slots[unknown], radii[unknown], all_rows(len(self.partition))
        for batch in self._searcher.balls(
            self.partition.points_at(slots), radii, limit, everything
        ):
            if not self._keep(slots[batch.queries], batch.starts, batch.leaves, batch.words):
                return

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
        self._turn_to(limit)
        spans = self._spans[points]
        gains, lengths = np.empty((2, len(points)), np.int64)
        job = Ball(
            float(limit), frozen(np.empty(0)), live, live[:0], rooms, gains, lengths, leaves, words
        )
        copy_balls(job, spans, *self._pool)
        if len(unknown := np.flatnonzero(spans[:, 0] < 0)):
            queries = self.partition.points_at(points[unknown])
            gains[unknown], lengths[unknown] = self._searcher.write_balls(
                queries, radii[unknown], limit, live, rooms[unknown], leaves, words
            )
        return gains, lengths

    def _turn_to(self, limit: float) -> None:
        if limit != self._limit:
            self._spans[:], self._limit, self._used = -1, limit, 0

    def _search_neighbourhoods(self, slots: np.ndarray, limit: float) -> None:
        k, count = self._k, len(slots)
        radii, sizes = np.empty((count, 1)), np.empty(count, np.int64)
        rows, nearest = (
            np.full((count, k), len(self.partition), np.int32),
            nearest_jobs(k, limit, radii),
        )
        self._searcher.run(
            self.partition.points_at(slots),
            lambda n: Neighbourhood(nearest(n), rows, sizes, np.empty(list_length(k), np.int32)),
            nearest_bytes(k),
            k,
        )
        self._radii[slots] = np.where(radii[:, 0] <= limit, radii[:, 0], np.nan)
        rows, slots, sizes = rows[sizes > 0], slots[sizes > 0], sizes[sizes > 0]
        if len(slots):
            self._keep(slots, *_as_pairs(np.sort(rows)[np.arange(k) < sizes[:, None]], sizes))

    def _keep(
        self, slots: np.ndarray, starts: np.ndarray, leaves: np.ndarray, words: np.ndarray
    ) -> bool:
        """Put whole balls in the pool, and say whether there was room."""
        place = slice(self._used, self._used + len(leaves))
        if place.stop > len(self._pool[0]):
            return False
        self._pool[0][place], self._pool[1][place] = leaves, words
        self._spans[slots] = self._used + spans_between(starts)
        self._used = place.stop
        return True


def _as_pairs(rows: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The starts, leaves and words of balls that hold `sizes` of `rows` each, ascending."""
    leaves, firsts = rows // LEAF, np.cumsum(sizes) - sizes
    begins_pair = np.diff(leaves, prepend=-1) != 0
    begins_pair[firsts] = True
    pairs = np.flatnonzero(begins_pair)
    words = np.bitwise_or.reduceat(np.int64(1) << rows % LEAF, pairs)
    return np.append(np.searchsorted(pairs, firsts), len(pairs)), leaves[pairs], words
