"""Uniform samples of a store, drawn by lot so that no permutation of its rows is ever held.

Each row's lot is a hash of a seed, its partition and its slot. The rows with the lowest lots are
a uniform sample, and the lots after those are a fresh one.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pdd_stream.kernels.selection.bitmaps import draw_in_key_range
from pdd_stream.search.live import all_rows, count_live, shuffle_keys
from pdd_stream.search.searcher import Searcher
from pdd_stream.search.sweep import Visit, sweep
from pdd_stream.store.store import Store

NO_LOT, LAST_LOT = -(2**63), 2**63 - 1
LEAVES_AT_A_TIME = 1024


class StoreSample(NamedTuple):
    lots: np.ndarray
    points: np.ndarray
    positions: np.ndarray


class Ticket(NamedTuple):
    """Asks one partition for its `size` live rows with the lowest lots in (after, up_to]."""

    key: int
    after: int
    up_to: int
    size: int
    itemsize: int


class Lottery:
    """Collects the `size` rows with the lowest lots above `after`, in any order of partitions."""

    def __init__(self, store: Store, size: int, seed: int, after: int = NO_LOT) -> None:
        self._ticket = Ticket(seed, after, LAST_LOT, size, store.plan.itemsize)
        self._samples: list[StoreSample] = []
        self._held = 0
        self.entrants = 0  # all the live rows above `after`

    def ticket(self, part: int) -> Ticket:
        return self._ticket._replace(key=self._ticket.key ^ part << 32)

    def add(self, drawn: tuple[StoreSample, int]) -> None:
        self._samples.append(drawn[0])
        self._held += len(drawn[0].lots)
        self.entrants += drawn[1]
        if self._held > 1.25 * self._ticket.size:
            self._cut()

    def winners(self) -> StoreSample:
        """The sample, in the order of its lots."""
        self._cut()
        sample = StoreSample(*map(np.concatenate, zip(*self._samples, strict=True)))
        self._samples.clear()
        order = np.argsort(sample.lots)
        return StoreSample(*(array.take(order, 0) for array in sample))

    def _cut(self) -> None:
        size = self._ticket.size
        if self._held > size:
            lots = np.concatenate([sample.lots for sample in self._samples])
            last = int(np.partition(lots, size - 1)[size - 1])
            self._ticket, self._held = self._ticket._replace(up_to=last), size
            for number, sample in enumerate(self._samples):
                kept = np.flatnonzero(sample.lots <= last)
                self._samples[number] = StoreSample(*(array.take(kept, 0) for array in sample))


def draw(searcher: Searcher, live: np.ndarray, ticket: Ticket) -> tuple[StoreSample, int]:
    """One partition's entries in a lottery, and how many of its rows could have won."""
    slots = lots = np.empty(0, np.int64)
    entrants, up_to = 0, ticket.up_to
    for first in range(0, len(live), LEAVES_AT_A_TIME):
        words = live[first : first + LEAVES_AT_A_TIME]
        found = np.empty((2, count_live(words) + 1), np.int64)
        entrants += draw_in_key_range(words, first, ticket.key, ticket.after, up_to, *found)
        count = int(np.argmax(found[0] < 0))
        slots, lots = np.append(slots, found[0, :count]), np.append(lots, found[1, :count])
        if len(lots) > ticket.size:
            up_to = int(np.partition(lots, ticket.size - 1)[ticket.size - 1])
            slots, lots = slots[lots <= up_to], lots[lots <= up_to]
    points = searcher.partition.points_at(slots, f"f{ticket.itemsize}")
    return StoreSample(lots, points, searcher.partition.positions_at(slots)), entrants


def sample_rows(store: Store, size: int, seed: int) -> StoreSample:
    """A uniform sample of all the rows, in random order."""
    lottery = Lottery(store, size, seed_key(seed))
    visits = (Visit(part, (lottery.ticket(part),)) for part in range(len(store.parts)))
    for _, drawn in sweep(store, _draw_from_all, visits):
        lottery.add(drawn)
    return lottery.winners()


def thinned_rows(store: Store, size: int) -> np.ndarray:
    """`size` rows, one from each equal stretch of slots, which under boxes is a small region."""
    edges = np.cumsum([0, *(part.size for part in store.parts)]).tolist()
    edges = [edge * size // edges[-1] for edge in edges]
    points = np.empty((size, store.plan.width), f"f{store.plan.itemsize}")
    visits = (
        Visit(part, (stop - start, part, points.dtype), slice(start, stop))
        for part, (start, stop) in enumerate(pairwise(edges))
        if stop > start
    )
    for visit, found in sweep(store, _thin, visits):
        points[visit.note] = found
    return points


def seed_key(*seeds: int) -> int:
    """An int64 that depends on all of the non-negative `seeds`."""
    return int(shuffle_keys(*seeds).view(np.int64)[0])


def _thin(searcher: Searcher, count: int, seed: int, dtype: np.dtype) -> np.ndarray:
    edges = np.arange(count + 1) * len(searcher.partition) // count
    slots = np.random.default_rng(seed).integers(edges[:-1], edges[1:])
    return searcher.partition.points_at(slots, dtype)


def _draw_from_all(searcher: Searcher, ticket: Ticket) -> tuple[StoreSample, int]:
    return draw(searcher, all_rows(len(searcher.partition)), ticket)
