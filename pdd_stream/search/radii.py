"""The k-th distance over a whole store: by merging lists for a small k, by counting otherwise."""

import math
from functools import cached_property

import numpy as np

from pdd_stream.runtime.threads import slices
from pdd_stream.search.counting import BYTES_PER_QUERY, kth_by_counting
from pdd_stream.search.own_rows import OwnRows
from pdd_stream.search.sampling import thinned_rows
from pdd_stream.search.searcher import Searcher, nearest_bytes
from pdd_stream.search.sweep import query_visits, sweep
from pdd_stream.store.copies import distinct, has_many_copies
from pdd_stream.store.partition import Partition, build_partition
from pdd_stream.store.store import Store
from pdd_stream.store.wide.index import is_wide

LONGEST_LIST = 48
FULL_VISIT = 1000  # queries; scanning for this many takes longer than reading and packing the rows
LIST_BYTES = 20  # for each neighbour: its distance and slot, and the copy that is returned
LARGEST_DISTANCE = 1e160  # no two points are this far apart
# A bracket spans this many standard deviations of the sample's count on each side.
DEVIATIONS = 3.5
BRACKET_RANK = 2000
# The sample of a regrouped store is at most one row in so many.
THINNING = 10
KNOWN = np.dtype([("position", np.int64), ("radius", np.float64)])


class RadiusFinder:
    """Exact k-th distances from any points to the rows of a store."""

    def __init__(self, store: Store, k: int) -> None:
        self.store, self.k = store, k
        self._known = np.empty(0, KNOWN)  # by ascending position

    def __call__(self, points: np.ndarray, bounds: np.ndarray | float = np.inf) -> np.ndarray:
        """Distances beyond `bounds` are infinity. A tight bound saves much of the work."""
        limits = np.full(len(points), bounds, np.float64)
        if not has_many_copies(points):
            return self._find(points, limits)
        originals, which = distinct(points)
        widest = np.full(len(originals), -np.inf)
        np.maximum.at(widest, which, limits)
        radii = self._find(points[originals], widest)[which]
        return np.where(radii <= limits, radii, np.inf)

    def of_rows(self, rows: Partition, slots: np.ndarray, limit: float) -> np.ndarray:
        """The radii of some training rows, infinite beyond `limit`.

        Where each costs a scan it is remembered, since the next theta draws much the same rows.
        """
        if self.own_rows is not None:
            return self.own_rows.radii(slots, limit)
        if self._resident and rows is self.store.resident and rows.has_boxes and not rows.copies:
            return self._resident.kth_distance(slots, self.k, limit)
        if self.store.resident is not None or self.store.is_regrouped:
            return self(rows.points_at(slots), limit)
        asked, known = np.empty(len(slots), KNOWN), self._known
        asked["position"] = rows.positions_at(slots)
        new = ~np.isin(asked["position"], known["position"])
        asked[~new] = known[np.searchsorted(known["position"], asked["position"][~new])]
        if new.any():
            asked["radius"][new] = self(rows.points_at(slots[new]), limit)
        if known.nbytes + asked.nbytes <= self.store.plan.scratch_bytes // 2:
            known = np.concatenate([known, asked[new & np.isfinite(asked["radius"])]])
            self._known = known[np.argsort(known["position"], kind="stable")]
        return np.where(asked["radius"] <= limit, asked["radius"], np.inf)

    def expect(self, queries: int) -> None:
        """Build at once the index that so many queries are worth, and no lesser one before it."""
        if (rows := self.store.resident) is not None:
            Searcher(rows, self.store.run.threads, self.store.plan.scratch_bytes).ready_for(queries)

    @property
    def estimated_rank(self) -> int:
        """Which neighbour in a sample of the store stands for the k-th in all of it."""
        return self.k * self._reference_size // self.store.size

    def estimate(self, points: np.ndarray) -> np.ndarray:
        """Radii as that sample suggests them. They can be too low, and need no further sweep."""
        return self._reference.kth_distance(points, self.estimated_rank)

    @cached_property
    def own_rows(self) -> OwnRows | None:
        """A searcher that remembers, if the rows are in memory and a search is worth saving."""
        searcher = self._resident
        if searcher is None or searcher.partition.has_boxes:
            return None
        return (
            OwnRows(searcher, self.k) if is_wide(self.store.size, self.store.plan.width) else None
        )

    @cached_property
    def _lists_fit(self) -> bool:
        return nearest_bytes(self.k) <= self.store.plan.scratch_bytes

    @cached_property
    def _resident(self) -> Searcher | None:
        """The searcher of all the rows, if one search finds a radius."""
        store = self.store
        if store.resident is None or not self._lists_fit:
            return None
        return Searcher(store.resident, store.run.threads, store.plan.scratch_bytes)

    def _find(self, points: np.ndarray, limits: np.ndarray) -> np.ndarray:
        store, plan = self.store, self.store.plan
        if self._resident:
            return self._resident.kth_distance(points, self.k, limits)
        find, each = self._by_counting, BYTES_PER_QUERY
        # Counting takes two sweeps, which cost a scan far more than they cost a tree. So a scan
        # keeps longer lists too, unless they would split it into many small visits.
        per_visit = plan.scratch_bytes // (LIST_BYTES * self.k)
        few_visits = per_visit >= min(len(points) / 2, FULL_VISIT)
        if self._lists_fit and (self.k <= LONGEST_LIST or (few_visits and not store.is_regrouped)):
            find, each = self._by_lists, 8 * self.k + 32
        radii = np.empty(len(points))
        # Batches of equal size, since each costs a sweep however small it is.
        batches = -(-len(points) * (each + 8 * plan.width) // plan.merge_bytes)
        for batch in slices(len(points), -(-len(points) // max(batches, 1))):
            radii[batch] = find(points[batch], limits[batch])
        return radii

    def _by_lists(self, points: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        k, best, reach = self.k, np.full((len(points), self.k), np.inf), bounds.copy()
        visits = query_visits(
            self.store, points, reach, LIST_BYTES * k, lambda which: (k, reach[which])
        )
        for visit, (hit, found) in sweep(self.store, _nearest_distances, visits):
            which = visit.note[hit]
            merged = np.concatenate([best[which], found], axis=1)
            merged.partition(k - 1, axis=1)
            best[which] = merged[:, :k]
            reach[which] = np.minimum(reach[which], merged[:, k - 1])
        return best[:, -1]

    def _by_counting(self, points: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        ceilings = np.minimum(bounds, LARGEST_DISTANCE)
        return kth_by_counting(
            self.store, points, self.k, self._bracket(points, ceilings), ceilings
        )

    def _bracket(self, points: np.ndarray, ceilings: np.ndarray) -> np.ndarray:
        """Shells that very likely hold the k-th distances, judging by a sample."""
        searcher = self._reference
        size = len(searcher.partition)
        rank = self.k * size / self.store.size
        spread = DEVIATIONS * rank**0.5
        low, high = int(rank - spread), int(rank + spread + DEVIATIONS**2)
        shells = np.zeros((len(points), 2))
        shells[:, 1] = np.minimum(
            searcher.kth_distance(points, min(high, size), ceilings), ceilings
        )
        if low > 0:
            nearer = searcher.kth_distance(points, low, shells[:, 1])
            shells[:, 0] = np.minimum(nearer, 0.99 * ceilings)
        return shells

    @cached_property
    def _reference_size(self) -> int:
        store, plan = self.store, self.store.plan
        most, rank = plan.sample_rows // 2, max(min(BRACKET_RANK, plan.scratch_bytes // 200), 1)
        if store.is_regrouped:
            # A higher rank makes a search of the sample dearer, and the count that follows cheaper.
            most, rank = plan.reference_rows, min(rank, 2 * math.isqrt(self.k), self.k // THINNING)
        # A whole rank makes an estimate unbiased.
        rank = min(rank, most * self.k // store.size)
        return -(-rank * store.size // self.k) or max(min(most, store.size), 1)

    @cached_property
    def _reference(self) -> Searcher:
        store, threads = self.store, self.store.run.threads
        points = thinned_rows(store, min(self._reference_size, store.size))
        boxes = store.is_regrouped or (store.resident is not None and store.resident.has_boxes)
        partition = build_partition(points, 0, store.metric, boxes, threads)
        return Searcher(partition, threads, store.plan.scratch_bytes)


def _nearest_distances(
    searcher: Searcher, points: np.ndarray, k: int, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which points have rows within their bounds, and the distances to up to k of those."""
    distances, _ = searcher.nearest(points, min(k, len(searcher.partition)), bounds)
    found = np.isfinite(distances)
    hit = np.flatnonzero(found[:, 0])
    return hit, distances[hit, : found.any(axis=0).sum()]
