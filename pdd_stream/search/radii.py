"""Radii: the distance from a point to its k-th nearest training row.

If the rows are in memory, one search finds it. Otherwise a small k is found by merging each
partition's list of nearest rows, and a large k by counting, in memory that does not grow with k.

Counting works on *shells*, which are ranges of distances from a query. A sample of the rows gives
a first shell. Each sweep counts exactly the rows before and inside each shell. A histogram then
narrows the shell, until its rows are few enough to be given *room* and collected. A shell that
misses is widened, so a bad first guess cannot change a result.
"""

import math
from functools import cached_property

import numpy as np

from pdd_stream.kernels.jobs.shell import COUNTS, Shell
from pdd_stream.runtime.parallel import slices
from pdd_stream.runtime.plan import Plan
from pdd_stream.search.balls import BallCache
from pdd_stream.search.duplicates import find_distinct
from pdd_stream.search.index import Bounds, Index, nearest_bytes
from pdd_stream.search.partitioned import Arguments, PartitionedIndex
from pdd_stream.search.quantize import is_wide
from pdd_stream.search.traversals import as_float64

# Up to this k, merging lists is always quicker than counting.
MAX_LIST_LENGTH = 48
# Scanning for this many queries takes longer than reading and packing the rows.
QUERIES_PER_FULL_VISIT = 1000
# For each neighbour in a list: its distance, its slot and a returned copy.
LIST_BYTES = 20
KNOWN = np.dtype([("position", np.int64), ("radius", np.float64)])

# The reference sample is so small that the k-th row is at most about this one in it.
MAX_REFERENCE_RANK = 2000
# The reference sample of a regrouped index has at most one row in so many.
THINNING = 10
# A first shell spans this many standard deviations of the sample's count on each side.
DEVIATIONS = 3.5
MAX_DISTANCE = 1e160  # no two points are this far apart

BINS = 160
# For each query that is counted: a histogram, or as many bytes of distances, and the bookkeeping.
COUNTING_BYTES = 4 * BINS + 280
# A bin is widened by this share on each side, for rows that the filter put next to their own.
PADDING = 0.03

# What the sweeps so far have shown of one query's k-th distance.
BRACKET = np.dtype(
    [
        ("radius", np.float64),  # NaN until it is found, and inf beyond the query's bound
        ("upper", np.float64),  # the radius is proven to be at most this
        ("known", np.float64, 2),  # proven limits, if the radius is within the bound
        ("shell", np.float64, 2),  # the next one to count
        ("expected", np.int64),  # the rows in it, generously; 0 if unknown
        ("exact", np.bool_),  # the filter's histogram is trusted for the first narrowing only
    ]
)


class RadiusFinder:
    """Finds exact k-th distances from any points to the rows of an index."""

    def __init__(self, index: PartitionedIndex, k: int) -> None:
        self.index, self.k = index, k
        self._known = np.empty(0, KNOWN)  # by ascending position

    def __call__(self, points: np.ndarray, bounds: Bounds = np.inf) -> np.ndarray:
        """Return the radii, or inf beyond `bounds`. A tight bound saves much of the work."""
        limits, distinct = np.full(len(points), bounds, np.float64), find_distinct(points)
        if distinct is None:
            return self._find(points, limits)
        widest = np.full(len(distinct.firsts), -np.inf)
        np.maximum.at(widest, distinct.inverse, limits)
        radii = self._find(points[distinct.firsts], widest)[distinct.inverse]
        return np.where(radii <= limits, radii, np.inf)

    def of_rows(self, rows: Index, slots: np.ndarray, limit: float) -> np.ndarray:
        """Return the radii of the training rows in some slots, or inf beyond `limit`.

        `rows` is the resident index, or else a sample of the rows on disk.
        """
        index, layout = self.index, rows.layout
        if self.cache is not None:
            return self.cache.find_radii(slots, limit)
        if rows is index.resident and self._lists_fit and layout.has_boxes and not layout.distinct:
            return rows.kth_distance(slots, self.k, bounds=limit)  # a walk takes slots
        if index.resident is not None or index.is_regrouped:
            return self(rows.points_at(slots), limit)
        # Each radius costs a scan of the input, and the next theta draws much the same rows.
        asked, known = np.empty(len(slots), KNOWN), self._known
        asked["position"] = rows.positions_at(slots)
        new = ~np.isin(asked["position"], known["position"])
        asked[~new] = known[np.searchsorted(known["position"], asked["position"][~new])]
        if new.any():
            asked["radius"][new] = self(rows.points_at(slots[new]), limit)
        if known.nbytes + asked.nbytes <= index.plan.scratch_bytes // 2:
            known = np.concatenate([known, asked[new & np.isfinite(asked["radius"])]])
            self._known = known[np.argsort(known["position"], kind="stable")]
        return np.where(asked["radius"] <= limit, asked["radius"], np.inf)

    @cached_property
    def cache(self) -> BallCache | None:
        """A cache of radii and balls, if the rows are in memory and searches are slow."""
        index = self.index
        is_slow = not index.has_boxes and is_wide(index.size, index.plan.width)
        if index.resident is None or not (is_slow and self._lists_fit):
            return None
        return BallCache(index.resident, self.k)

    @cached_property
    def reference(self) -> Index:
        """A stratified sample of the rows, which is drawn once and stays in memory."""
        index, size = self.index, min(self._reference_size, self.index.size)
        edges = np.cumsum([0, *(part.size for part in index.parts)]) * size // index.size
        points = np.empty((size, index.plan.width), index.plan.dtype)
        positions, counts = np.empty(size, np.int64), np.diff(edges)

        def arguments(part: int) -> Arguments | None:
            return (counts[part], part, points.dtype) if counts[part] else None

        for part, drawn in index.sweep(_draw_stratified, arguments, positions=True):
            place = slice(edges[part], edges[part + 1])
            points[place], positions[place] = drawn
        # The positions do not ascend, which matters only to ties among neighbours.
        return index.index_sample(points, positions)

    @property
    def estimated_rank(self) -> int:
        """The rank in the reference sample that stands for the k-th among all the rows."""
        return self.k * self._reference_size // self.index.size

    def estimate(self, points: np.ndarray, are_in_reference: bool = False) -> np.ndarray:
        """Estimate radii from the reference sample. That needs no sweep, but can fall short."""
        return self.reference.kth_distance(points, self.estimated_rank + are_in_reference)

    def bracket(self, points: np.ndarray, bounds: Bounds) -> np.ndarray:
        """Return `BRACKET`s for `narrow`, whose shells very likely hold the radii."""
        reference, bounds = self.reference, np.minimum(np.full(len(points), bounds), MAX_DISTANCE)
        rank = self.k * len(reference) / self.index.size
        spread = DEVIATIONS * rank**0.5
        low, high = int(rank - spread), min(int(rank + spread + DEVIATIONS**2), len(reference))
        brackets = np.zeros(len(points), BRACKET)
        brackets["radius"], brackets["upper"], brackets["known"][:, 1] = np.nan, np.inf, bounds
        shells = brackets["shell"]
        shells[:, 1] = np.minimum(reference.kth_distance(points, high, bounds=bounds), bounds)
        if low > 0:
            nearer = reference.kth_distance(points, low, bounds=shells[:, 1])
            shells[:, 0] = np.minimum(nearer, 0.99 * bounds)
        return brackets

    def narrow(self, points: np.ndarray, brackets: np.ndarray) -> None:
        """Narrow the brackets of the radii not yet found, in one sweep for each batch of them.

        Most radii are found by the second call.
        """
        unknown = np.flatnonzero(np.isnan(brackets["radius"]))
        for batch in self._plan_batches(len(unknown), COUNTING_BYTES):
            some = brackets[unknown[batch]]
            rooms = _grant_rooms(some["expected"], self.index.plan)
            counted = _count_all_shells(self.index, points[unknown[batch]], some, rooms)
            _update_brackets(some, self.k, rooms, *counted)
            brackets[unknown[batch]] = some
            del counted  # before the next batch is counted

    @property
    def _lists_fit(self) -> bool:
        return nearest_bytes(self.k) <= self.index.plan.scratch_bytes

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

    def _find(self, points: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        index = self.index
        if index.resident is not None and self._lists_fit:
            return index.resident.kth_distance(points, self.k, bounds=bounds)
        find, query_bytes = self._find_by_counting, COUNTING_BYTES
        # Counting takes two sweeps, which cost a scan far more than they cost a tree. So a scan
        # keeps longer lists too, unless they would split it into many small visits.
        per_visit = index.plan.scratch_bytes // (LIST_BYTES * self.k)
        few_visits = per_visit >= min(len(points) / 2, QUERIES_PER_FULL_VISIT)
        lists_pay = self.k <= MAX_LIST_LENGTH or (few_visits and not index.is_regrouped)
        if self._lists_fit and lists_pay:
            find, query_bytes = self._find_by_lists, 8 * self.k + 32
        radii = np.empty(len(points))
        for batch in self._plan_batches(len(points), query_bytes):
            radii[batch] = find(points[batch], bounds[batch])
        return radii

    def _plan_batches(self, count: int, query_bytes: int) -> list[slice]:
        """Return batches of equal size, since each costs a sweep however small it is."""
        plan = self.index.plan
        batches = -(-count * (query_bytes + 8 * plan.width) // plan.merge_bytes)
        return slices(count, -(-count // max(batches, 1)))

    def _find_by_lists(self, points: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        k, best, reach = self.k, np.full((len(points), self.k), np.inf), bounds.copy()

        def arguments(part: int, sent: np.ndarray) -> Arguments:
            return points[sent], k, reach[sent]

        sweep = self.index.query(_list_distances, points, reach, LIST_BYTES * k, arguments)
        for sent, (hit, found) in sweep:
            which = sent[hit]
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


def _draw_stratified(
    partition: Index, count: int, seed: int, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Draw a row from each of `count` equal runs of slots. Under boxes, each is a small region."""
    edges = np.arange(count + 1) * len(partition) // count
    slots = np.random.default_rng(seed).integers(edges[:-1], edges[1:])
    return partition.points_at(slots, dtype), partition.positions_at(slots)


def _list_distances(
    partition: Index, points: np.ndarray, k: int, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return which points have rows within their bounds, and the distances to up to k of those."""
    distances, _ = partition.nearest_slots(points, min(k, len(partition)), bounds=bounds)
    found = np.isfinite(distances)
    hit = np.flatnonzero(found[:, 0])
    return hit, distances[hit, : found.any(axis=0).sum()]


def _grant_rooms(wishes: np.ndarray, plan: Plan) -> np.ndarray:
    """Grant room for collecting, smallest wishes first. The others get a histogram again."""
    rooms = np.where(16 * wishes <= plan.scratch_bytes, wishes, 0)
    order = np.argsort(rooms, kind="stable")
    extra = np.cumsum(np.where(rooms[order], 8 * rooms[order] - 4 * BINS, 0))
    rooms[order[extra > max(plan.merge_bytes - len(rooms) * COUNTING_BYTES, 0)]] = 0
    return rooms


def count_shells(
    partition: Index, points: np.ndarray, shells: np.ndarray, rooms: np.ndarray, exact: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Count a partition's rows before and inside each point's shell.

    Also return a histogram of the shell for each point whose room is 0. For the others, which
    must be flagged in `exact`, return up to that many of the distances inside, end to end.
    """
    counts, starts = np.empty(len(points), COUNTS), np.concatenate([[0], np.cumsum(rooms)])
    histograms = np.zeros((np.count_nonzero(rooms == 0), BINS), np.uint32)
    histogram_of, collected = np.cumsum(rooms == 0) - (rooms == 0), np.full(starts[-1], np.nan)
    job = Shell(exact, as_float64(shells), counts, histograms, histogram_of, starts, collected)
    partition.prepare(len(points)).run(points, lambda query_slots: job)
    return counts, histograms, collected[~np.isnan(collected)]


def _count_all_shells(
    index: PartitionedIndex, points: np.ndarray, brackets: np.ndarray, rooms: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Add up `count_shells` over the partitions, in one sweep."""
    shells, counts = brackets["shell"], np.zeros(len(points), COUNTS)
    counts["least"], counts["most"] = np.inf, -np.inf
    histogram_of, starts = np.cumsum(rooms == 0) - 1, np.cumsum(rooms) - rooms
    histograms = np.zeros((histogram_of[-1] + 1, BINS), np.uint32)
    collected = np.empty(rooms.sum())
    for which, (found, bins, distances) in index.query(
        count_shells,
        points,
        shells[:, 1],
        np.where(rooms, 9 * rooms, 4 * BINS) + COUNTS.itemsize,
        lambda _, which: (points[which], shells[which], rooms[which], brackets["exact"][which]),
    ):
        so_far = counts[which]
        histograms[histogram_of[which[rooms[which] == 0]]] += bins
        # Put each query's new distances after those that it has, as far as its room goes.
        brought = np.minimum(found["inside"], rooms[which])
        owner = np.repeat(np.arange(len(which)), brought)
        rank = np.arange(len(owner)) + (so_far["inside"] - np.cumsum(brought) + brought)[owner]
        fits = rank < rooms[which][owner]
        collected[(starts[which][owner] + rank)[fits]] = distances[fits]
        counts["before"][which] += found["before"]
        counts["inside"][which] += found["inside"]
        counts["least"][which] = np.minimum(so_far["least"], found["least"])
        counts["most"][which] = np.maximum(so_far["most"], found["most"])
        counts["slack"][which] = np.maximum(so_far["slack"], found["slack"])
    return counts, histograms, collected


def _update_brackets(
    brackets: np.ndarray,
    k: int,
    rooms: np.ndarray,
    counts: np.ndarray,
    histograms: np.ndarray,
    collected: np.ndarray,
) -> None:
    """Bring the brackets up to date with the counts of their shells."""
    radii, shells, known, upper = (brackets[name] for name in ("radius", "shell", "known", "upper"))
    low, high = shells.T.copy()
    rank = k - counts["before"]
    too_far, too_near = rank <= 0, rank > counts["inside"]
    holds = ~too_far & ~too_near
    expected = np.where(holds, counts["inside"], 0)
    radii[too_near & (high >= known[:, 1])] = np.inf

    # Where a shell holds the k-th row and was collected whole, the answer is among its rows.
    starts = np.cumsum(rooms) - rooms
    for query in np.flatnonzero(holds & (counts["inside"] <= rooms)):
        inside = collected[starts[query] : starts[query] + counts["inside"][query]]
        inside.partition(rank[query] - 1)
        radii[query] = inside[rank[query] - 1]

    # Where there is a histogram, the next shell is the bin that holds the k-th row.
    binned = np.flatnonzero(rooms == 0)
    totals = np.cumsum(histograms, axis=1, out=histograms)
    numbers = np.count_nonzero(totals < rank[binned, None], axis=1).clip(max=BINS - 1)
    step = (high - low)[binned] / BINS
    edges = low[binned, None] + (numbers[:, None] + [-PADDING, 1 + PADDING]) * step[:, None]
    shells[binned] = edges.clip(low[binned, None], high[binned, None])
    rows = np.arange(len(binned))
    in_bin = totals[rows, numbers] - np.where(numbers, totals[rows, numbers - 1], 0)
    nearby = totals[rows, (numbers + 1).clip(max=BINS - 1)] - np.where(
        numbers > 1, totals[rows, numbers - 2], 0
    )
    # The padding takes in a little of each neighbouring bin.
    expected[binned] = np.minimum(nearby, in_bin + 0.15 * nearby + 12) * holds[binned]

    # Whatever the guesses do, the counts prove ever tighter limits on the k-th distance.
    known[too_far, 1] = np.nextafter(low[too_far], 0)
    known[too_near, 0] = np.nextafter(high[too_near], np.inf)
    proven = np.where(brackets["exact"], [counts["least"], counts["most"]], [low, high])
    known[holds] = proven.T[holds]
    tied = holds & (known[:, 0] == known[:, 1])
    radii[tied] = known[tied, 0]
    # The padding is far more than the rounding of a bin's edges.
    limits = np.where(holds, np.minimum(shells[:, 1] + counts["slack"], known[:, 1]), known[:, 1])
    upper[~too_near] = np.minimum(upper, limits)[~too_near]
    upper[~np.isnan(radii)] = radii[~np.isnan(radii)]

    # A shell that missed moves to the side on which the k-th row lies, and grows.
    wider = np.where(high > low, 4 * (high - low), np.inf)
    shells[too_far] = np.column_stack([low - wider, low])[too_far]
    shells[too_near] = np.column_stack([high, high + wider])[too_near]
    shells.clip(known[:, :1], known[:, 1:], out=shells)
    brackets["expected"], brackets["exact"] = expected, True
