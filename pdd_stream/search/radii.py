"""Radii: the distance from a point to its k-th nearest training row.

If the rows are in memory, one search finds it. Otherwise a small k is found by merging each
partition's list of nearest rows, and a large k by counting, as `search.counting` describes.
"""

import math
from functools import cached_property

import numpy as np

from pdd_stream.kernels.jobs.ball import Ball, copy_balls
from pdd_stream.kernels.jobs.nearest import list_length
from pdd_stream.kernels.jobs.neighbourhood import Neighbourhood
from pdd_stream.kernels.tree import LEAF
from pdd_stream.runtime.parallel import slices
from pdd_stream.search.bitmaps import all_rows
from pdd_stream.search.counting import BYTES_PER_QUERY, narrow_brackets, new_brackets
from pdd_stream.search.duplicates import find_distinct, has_many_duplicates
from pdd_stream.search.partitioned import PartitionedIndex
from pdd_stream.search.partitions import Partition, build_partition
from pdd_stream.search.quantize import is_wide
from pdd_stream.search.sampling import RowSample, sample_stratified
from pdd_stream.search.searcher import (
    PAIR_BYTES,
    Searcher,
    nearest_bytes,
    nearest_jobs,
    new_pool,
    spans_between,
)
from pdd_stream.search.trees import frozen

# Up to this k, merging lists is always quicker than counting.
MAX_LIST_LENGTH = 48
# Scanning for this many queries takes longer than reading and packing the rows.
QUERIES_PER_FULL_VISIT = 1000
# For each neighbour: its distance, slot and returned copy; and while it is turned into a pair.
LIST_BYTES, PAIRING_BYTES = 20, 48
MAX_DISTANCE = 1e160  # no two points are this far apart
# A first shell spans this many standard deviations of the sample's count on each side.
DEVIATIONS = 3.5
# The reference sample is so small that the k-th row is at most about this one in it.
MAX_REFERENCE_RANK = 2000
# The reference sample of a regrouped index has at most one row in so many.
THINNING = 10
KNOWN = np.dtype([("position", np.int64), ("radius", np.float64)])


class RadiusFinder:
    """Finds exact k-th distances from any points to the rows of an index."""

    def __init__(self, index: PartitionedIndex, k: int) -> None:
        self.index, self.k = index, k
        self._known = np.empty(0, KNOWN)  # by ascending position

    def __call__(self, points: np.ndarray, bounds: np.ndarray | float = np.inf) -> np.ndarray:
        """Return the radii, or inf beyond `bounds`. A tight bound saves much of the work."""
        limits = np.full(len(points), bounds, np.float64)
        if not has_many_duplicates(points):
            return self._find(points, limits)
        firsts, inverse = find_distinct(points)
        widest = np.full(len(firsts), -np.inf)
        np.maximum.at(widest, inverse, limits)
        radii = self._find(points[firsts], widest)[inverse]
        return np.where(radii <= limits, radii, np.inf)

    def of_rows(self, rows: Partition, slots: np.ndarray, limit: float) -> np.ndarray:
        """Return the radii of the training rows in some slots, or inf beyond `limit`."""
        if self.caching_searcher is not None:
            return self.caching_searcher.radii(slots, limit)
        if self._resident and rows is self.index.resident and rows.has_boxes and not rows.distinct:
            return self._resident.kth_distance(slots, self.k, limit)
        if self.index.resident is not None or self.index.is_regrouped:
            return self(rows.points_at(slots), limit)
        # Each radius costs a scan of the input, and the next theta draws much the same rows.
        asked, known = np.empty(len(slots), KNOWN), self._known
        asked["position"] = rows.positions_at(slots)
        new = ~np.isin(asked["position"], known["position"])
        asked[~new] = known[np.searchsorted(known["position"], asked["position"][~new])]
        if new.any():
            asked["radius"][new] = self(rows.points_at(slots[new]), limit)
        if known.nbytes + asked.nbytes <= self.index.plan.scratch_bytes // 2:
            known = np.concatenate([known, asked[new & np.isfinite(asked["radius"])]])
            self._known = known[np.argsort(known["position"], kind="stable")]
        return np.where(asked["radius"] <= limit, asked["radius"], np.inf)

    def expect(self, queries: int) -> None:
        """Announce so many queries, so that wide rows are encoded once and in the best way."""
        if self.index.resident is not None:
            self.index.searcher(self.index.resident).ready_for(queries)

    @property
    def estimated_rank(self) -> int:
        """The rank in the reference sample that stands for the k-th among all the rows."""
        return self.k * self._reference_size // self.index.size

    def estimate(self, points: np.ndarray, are_in_reference: bool = False) -> np.ndarray:
        """Estimate radii from the reference sample. That needs no sweep, but can fall short."""
        return self._reference.kth_distance(points, self.estimated_rank + are_in_reference)

    def sample_reference(self, size: int, seed: int) -> RowSample:
        """Return up to `size` rows of the reference sample, in random order and with no sweep."""
        reference, rng = self._reference.partition, np.random.default_rng(seed)
        slots = rng.permutation(len(reference))[:size]
        points = reference.points_at(slots, f"f{self.index.plan.itemsize}")
        return RowSample(np.arange(len(slots)), points, reference.positions_at(slots))

    def bracket(self, points: np.ndarray, bounds: np.ndarray | float) -> np.ndarray:
        """Return first guesses at the radii, as `counting.BRACKET` records for `narrow`."""
        ceilings = np.minimum(np.full(len(points), bounds), MAX_DISTANCE)
        return new_brackets(self._guess_shells(points, ceilings), ceilings)

    def narrow(self, points: np.ndarray, brackets: np.ndarray) -> None:
        """Narrow the brackets of the radii not yet found, in one sweep for each batch of them."""
        unknown = np.flatnonzero(np.isnan(brackets["radius"]))
        for batch in self._plan_batches(len(unknown), BYTES_PER_QUERY):
            some = brackets[unknown[batch]]
            narrow_brackets(self.index, points[unknown[batch]], self.k, some)
            brackets[unknown[batch]] = some

    @cached_property
    def caching_searcher(self) -> "CachingSearcher | None":
        """A searcher that caches its results, if the rows are in memory and searches are slow."""
        searcher = self._resident
        if searcher is None or searcher.partition.has_boxes:
            return None
        if not is_wide(self.index.size, self.index.plan.width):
            return None
        return CachingSearcher(searcher, self.k)

    @cached_property
    def _lists_fit(self) -> bool:
        return nearest_bytes(self.k) <= self.index.plan.scratch_bytes

    @cached_property
    def _resident(self) -> Searcher | None:
        """The searcher of all the rows, if one search finds a radius."""
        if self.index.resident is None or not self._lists_fit:
            return None
        return self.index.searcher(self.index.resident)

    def _find(self, points: np.ndarray, limits: np.ndarray) -> np.ndarray:
        index, plan = self.index, self.index.plan
        if self._resident:
            return self._resident.kth_distance(points, self.k, limits)
        find, query_bytes = self._find_by_counting, BYTES_PER_QUERY
        # Counting takes two sweeps, which cost a scan far more than they cost a tree. So a scan
        # keeps longer lists too, unless they would split it into many small visits.
        per_visit = plan.scratch_bytes // (LIST_BYTES * self.k)
        few_visits = per_visit >= min(len(points) / 2, QUERIES_PER_FULL_VISIT)
        lists_pay = self.k <= MAX_LIST_LENGTH or (few_visits and not index.is_regrouped)
        if self._lists_fit and lists_pay:
            find, query_bytes = self._find_by_lists, 8 * self.k + 32
        radii = np.empty(len(points))
        for batch in self._plan_batches(len(points), query_bytes):
            radii[batch] = find(points[batch], limits[batch])
        return radii

    def _plan_batches(self, count: int, query_bytes: int) -> list[slice]:
        """Return batches of equal size, since each costs a sweep however small it is."""
        plan = self.index.plan
        batches = -(-count * (query_bytes + 8 * plan.width) // plan.merge_bytes)
        return slices(count, -(-count // max(batches, 1)))

    def _find_by_lists(self, points: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        k, best, reach = self.k, np.full((len(points), self.k), np.inf), bounds.copy()
        visits = self.index.query_visits(
            points, reach, LIST_BYTES * k, lambda which: (k, reach[which])
        )
        for visit, (hit, found) in self.index.sweep(_list_distances, visits):
            which = visit.note[hit]
            merged = np.concatenate([best[which], found], axis=1)
            merged.partition(k - 1, axis=1)
            best[which] = merged[:, :k]
            reach[which] = np.minimum(reach[which], merged[:, k - 1])
        return best[:, -1]

    def _find_by_counting(self, points: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        brackets = self.bracket(points, bounds)
        while np.isnan(brackets["radius"]).any():
            self.narrow(points, brackets)
        return brackets["radius"]

    def _guess_shells(self, points: np.ndarray, ceilings: np.ndarray) -> np.ndarray:
        """Return shells that very likely hold the radii, judging by the reference sample."""
        searcher = self._reference
        size = len(searcher.partition)
        rank = self.k * size / self.index.size
        spread = DEVIATIONS * rank**0.5
        low, high = int(rank - spread), int(rank + spread + DEVIATIONS**2)
        shells = np.zeros((len(points), 2))
        farther = searcher.kth_distance(points, min(high, size), ceilings)
        shells[:, 1] = np.minimum(farther, ceilings)
        if low > 0:
            nearer = searcher.kth_distance(points, low, shells[:, 1])
            shells[:, 0] = np.minimum(nearer, 0.99 * ceilings)
        return shells

    @cached_property
    def _reference_size(self) -> int:
        index, plan = self.index, self.index.plan
        max_size = plan.sample_rows // 2
        rank = max(min(MAX_REFERENCE_RANK, plan.scratch_bytes // 200), 1)
        if index.is_regrouped:
            # A higher rank makes a search of the sample dearer, and the count that follows cheaper.
            max_size = plan.reference_rows
            rank = min(rank, 2 * math.isqrt(self.k), self.k // THINNING)
        # A whole rank makes an estimate unbiased.
        rank = min(rank, max_size * self.k // index.size)
        return -(-rank * index.size // self.k) or max(min(max_size, index.size), 1)

    @cached_property
    def _reference(self) -> Searcher:
        """A searcher of a sample of the rows, which is drawn once and stays in memory."""
        index = self.index
        # The positions do not ascend, which matters only to ties among neighbours.
        rows = sample_stratified(index, min(self._reference_size, index.size))
        partition = build_partition(*rows, index.metric, index.has_boxes, index.run.threads)
        return index.searcher(partition)


def _list_distances(
    searcher: Searcher, points: np.ndarray, k: int, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return which points have rows within their bounds, and the distances to up to k of those."""
    distances, _ = searcher.nearest(points, min(k, len(searcher.partition)), bounds)
    found = np.isfinite(distances)
    hit = np.flatnonzero(found[:, 0])
    return hit, distances[hit, : found.any(axis=0).sum()]


class CachingSearcher(Searcher):
    """Searches around a partition's own rows, and caches the radii and balls that it finds.

    A cover asks for a row's radius, then for its ball, and for both again in pruning and at each
    theta that it tries. Where every search is a scan, each is made only once, as far as a pool of
    fixed size has room. Queries are slots, which without boxes are also the rows' numbers.
    """

    def __init__(self, searcher: Searcher, k: int) -> None:
        super().__init__(searcher.partition, searcher.threads, searcher.memory)
        size = len(searcher.partition)
        self._searcher, self._k = searcher, k
        self._radii = np.full(size, np.nan)
        # Where each row's whole ball at `_limit` lies in the pool, or -1.
        self._spans = np.full((size, 2), -1, np.int32)
        self._pool = new_pool(min(searcher.memory // PAIR_BYTES, 2**30))
        self._limit, self._used = np.nan, 0

    def queries_at(self, slots: np.ndarray) -> np.ndarray:
        return slots

    def radii(self, slots: np.ndarray, limit: float) -> np.ndarray:
        """Return the radii, or inf beyond `limit`. The same search finds most of their balls."""
        self._set_limit(limit)
        new = slots[np.isnan(self._radii[slots])]
        for batch in slices(len(new), self.memory // (PAIRING_BYTES * self._k)):
            self._search_neighbourhoods(new[batch], limit)
        return np.where(self._radii[slots] <= limit, self._radii[slots], np.inf)

    def cache_balls(self, slots: np.ndarray, radii: np.ndarray, limit: float) -> None:
        """Find the whole balls that are not known yet, for as long as there is room."""
        self._set_limit(limit)
        unknown = self._spans[slots, 0] < 0
        slots, radii = slots[unknown], radii[unknown]
        points, everything = self.partition.points_at(slots), all_rows(len(self.partition))
        for batch in self._searcher.balls(points, radii, limit, everything):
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
        self._set_limit(limit)
        spans = self._spans[points]
        gains, lengths = np.empty((2, len(points)), np.int64)
        no_radii = frozen(np.empty(0))
        job = Ball(float(limit), no_radii, live, live[:0], rooms, gains, lengths, leaves, words)
        copy_balls(job, spans, *self._pool)
        unknown = np.flatnonzero(spans[:, 0] < 0)
        if len(unknown):
            queries = self.partition.points_at(points[unknown])
            gains[unknown], lengths[unknown] = self._searcher.write_balls(
                queries, radii[unknown], limit, live, rooms[unknown], leaves, words
            )
        return gains, lengths

    def _set_limit(self, limit: float) -> None:
        if limit != self._limit:
            self._spans[:], self._limit, self._used = -1, limit, 0

    def _search_neighbourhoods(self, slots: np.ndarray, limit: float) -> None:
        """Find radii, and keep each ball that lies wholly among the k nearest rows."""
        k, count = self._k, len(slots)
        radii, sizes = np.empty((count, 1)), np.empty(count, np.int64)
        rows = np.full((count, k), len(self.partition), np.int32)
        nearest = nearest_jobs(k, limit, radii)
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
    """Turn balls of `sizes` ascending `rows` each into their starts, leaves and words."""
    leaves, firsts = rows // LEAF, np.cumsum(sizes) - sizes
    begins_pair = np.diff(leaves, prepend=-1) != 0
    begins_pair[firsts] = True
    pairs = np.flatnonzero(begins_pair)
    words = np.bitwise_or.reduceat(np.int64(1) << rows % LEAF, pairs)
    return np.append(np.searchsorted(pairs, firsts), len(pairs)), leaves[pairs], words
