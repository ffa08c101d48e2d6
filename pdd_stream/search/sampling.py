"""Uniform samples of a partitioned index, without ever holding a permutation of its rows.

Each row's key is a hash of a seed, its partition and its slot. The rows with the lowest keys are
a uniform sample, and the rows with the next keys are a fresh one.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pdd_stream.kernels.selection.bitmaps import draw_in_key_range
from pdd_stream.runtime.sampling import BottomK
from pdd_stream.search.bitmaps import all_rows, count_live, shuffle_keys
from pdd_stream.search.partitioned import PartitionedIndex, Visit
from pdd_stream.search.searcher import Searcher

MIN_KEY, MAX_KEY = -(2**63), 2**63 - 1
LEAVES_AT_A_TIME = 1024


class RowSample(NamedTuple):
    keys: np.ndarray
    points: np.ndarray
    positions: np.ndarray


class SampleRequest(NamedTuple):
    """Asks a partition for its `size` live rows with the lowest keys in (after, up_to]."""

    seed: int
    after: int
    up_to: int
    size: int
    itemsize: int


class RowSampler:
    """Collects the `size` live rows with the lowest keys above `after`, in one sweep.

    Send each partition its `request`, have the step call `draw_rows`, and `add` what it returns.

    Attributes:
        population: The number of live rows above `after` in the partitions added so far.
    """

    def __init__(self, index: PartitionedIndex, size: int, seed: int, after: int = MIN_KEY) -> None:
        self._seed, self._after, self._itemsize = seed, after, index.plan.itemsize
        self._lowest = BottomK(size)
        self.population = 0

    def request(self, part: int) -> SampleRequest:
        seed, up_to = self._seed ^ (part << 32), int(min(self._lowest.cutoff, MAX_KEY))
        return SampleRequest(seed, self._after, up_to, self._lowest.size, self._itemsize)

    def add(self, drawn: tuple[RowSample, int]) -> None:
        sample, population = drawn
        self._lowest.offer(*sample)
        self.population += population

    def result(self) -> RowSample:
        """Return the sample in the order of its keys, and let go of it."""
        lowest, self._lowest = self._lowest, BottomK(0)
        return RowSample(*lowest.result())


def draw_rows(
    searcher: Searcher, live: np.ndarray, request: SampleRequest
) -> tuple[RowSample, int]:
    """Answer a request from a partition's `live` rows, and count those above `request.after`."""
    slots = keys = np.empty(0, np.int64)
    population, up_to = 0, request.up_to
    for first in range(0, len(live), LEAVES_AT_A_TIME):
        words = live[first : first + LEAVES_AT_A_TIME]
        found = np.empty((2, count_live(words) + 1), np.int64)
        population += draw_in_key_range(words, first, request.seed, request.after, up_to, *found)
        count = int(np.argmax(found[0] < 0))  # the kernel ends the list of slots with -1
        slots, keys = np.append(slots, found[0, :count]), np.append(keys, found[1, :count])
        if len(keys) > request.size:  # the rest cannot be in the sample, so they are not read
            up_to = int(np.partition(keys, request.size - 1)[request.size - 1])
            slots, keys = slots[keys <= up_to], keys[keys <= up_to]
    points = searcher.partition.points_at(slots, f"f{request.itemsize}")
    return RowSample(keys, points, searcher.partition.positions_at(slots)), population


def sample_index(index: PartitionedIndex, size: int, seed: int) -> RowSample:
    """Draw a uniform sample of all the rows, in random order."""
    sampler = RowSampler(index, size, seed_key(seed))
    visits = (Visit(part, (sampler.request(part),)) for part in range(len(index.parts)))
    for _, drawn in index.sweep(_draw_from_all, visits, positions=True):
        sampler.add(drawn)
    return sampler.result()


def _draw_from_all(searcher: Searcher, request: SampleRequest) -> tuple[RowSample, int]:
    return draw_rows(searcher, all_rows(len(searcher.partition)), request)


def sample_stratified(index: PartitionedIndex, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw a point, with its position, from each of `size` equal runs of slots.

    Under boxes, such a run is a small region.
    """
    edges = np.cumsum([0, *(part.size for part in index.parts)]).tolist()
    edges = [edge * size // edges[-1] for edge in edges]
    points = np.empty((size, index.plan.width), f"f{index.plan.itemsize}")
    positions = np.empty(size, np.int64)
    visits = (
        Visit(part, (stop - start, part, points.dtype), slice(start, stop))
        for part, (start, stop) in enumerate(pairwise(edges))
        if stop > start
    )
    for visit, found in index.sweep(_draw_from_runs, visits, positions=True):
        points[visit.note], positions[visit.note] = found
    return points, positions


def _draw_from_runs(
    searcher: Searcher, count: int, seed: int, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    edges = np.arange(count + 1) * len(searcher.partition) // count
    slots = np.random.default_rng(seed).integers(edges[:-1], edges[1:])
    return searcher.partition.points_at(slots, dtype), searcher.partition.positions_at(slots)


def seed_key(*seeds: int) -> int:
    """Mix non-negative `seeds` into the single int64 that a `RowSampler` takes."""
    return int(shuffle_keys(*seeds).view(np.int64)[0])
