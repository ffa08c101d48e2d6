"""The k-th distance by counting, in memory that does not grow with k.

A *shell* is a range of distances from a query. Each sweep counts exactly the rows before and
inside each shell. A histogram then narrows the shell, until its rows are few enough to be given
*room* and collected. A shell that misses is widened, so a bad first guess cannot change a result.
"""

from typing import NamedTuple

import numpy as np

from pdd_stream.kernels.jobs.shell import COUNTS
from pdd_stream.search.partitioned import PartitionedIndex
from pdd_stream.search.searcher import Searcher

BINS = 160
# A histogram, or as many bytes of collected distances, and the bookkeeping.
BYTES_PER_QUERY = 4 * BINS + 200
# A bin is widened by this share on each side, for rows that the filter put next to their own.
PADDING = 0.03


class _ShellCounts(NamedTuple):
    counts: np.ndarray
    histograms: np.ndarray  # for the queries without room
    collected: np.ndarray  # for the others, in turn


def kth_by_counting(
    index: PartitionedIndex, points: np.ndarray, k: int, shells: np.ndarray, ceilings: np.ndarray
) -> np.ndarray:
    """Return exact k-th distances, or inf beyond `ceilings`. The first `shells` are overwritten."""
    radii = np.full(len(points), np.nan)
    expected = np.zeros(len(points), np.int64)  # the rows in each shell, generously; 0 if unknown
    known = np.column_stack([np.zeros(len(points)), ceilings])  # proven limits on each radius
    exact = False  # the filter's histogram is trusted for the first narrowing only
    while np.isnan(radii).any():
        unknown = np.flatnonzero(np.isnan(radii))
        rooms = _grant_rooms(expected[unknown], index)
        counted = _count_shells(index, points[unknown], shells[unknown], rooms, exact)
        radii[unknown], shells[unknown], known[unknown], expected[unknown] = _narrow(
            counted, k, shells[unknown], rooms, known[unknown], exact
        )
        exact = True
    return radii


def _grant_rooms(wishes: np.ndarray, index: PartitionedIndex) -> np.ndarray:
    """Grant room for collecting, smallest wishes first. The others get a histogram again."""
    rooms = np.where(16 * wishes <= index.plan.scratch_bytes, wishes, 0)
    order = np.argsort(rooms, kind="stable")
    extra = np.cumsum(np.where(rooms[order], 8 * rooms[order] - 4 * BINS, 0))
    rooms[order[extra > max(index.plan.merge_bytes - len(rooms) * BYTES_PER_QUERY, 0)]] = 0
    return rooms


def _count_shells(
    index: PartitionedIndex, points: np.ndarray, shells: np.ndarray, rooms: np.ndarray, exact: bool
) -> _ShellCounts:
    """Add up `Searcher.count_shells` over the partitions, in one sweep."""
    counts = np.zeros(len(points), COUNTS)
    counts["least"], counts["most"] = np.inf, -np.inf
    histogram_of, starts = np.cumsum(rooms == 0) - 1, np.cumsum(rooms) - rooms
    histograms = np.zeros((histogram_of[-1] + 1, BINS), np.uint32)
    collected = np.empty(rooms.sum())
    visits = index.query_visits(
        points,
        shells[:, 1],
        np.where(rooms, 9 * rooms, 4 * BINS) + COUNTS.itemsize,
        lambda which: (shells[which], rooms[which], BINS, exact),
    )
    for visit, (found, bins, distances) in index.sweep(Searcher.count_shells, visits):
        which, so_far = visit.note, counts[visit.note]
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
    return _ShellCounts(counts, histograms, collected)


def _narrow(
    counted: _ShellCounts,
    k: int,
    shells: np.ndarray,
    rooms: np.ndarray,
    known: np.ndarray,
    exact: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the radii found (else NaN), the next shells, new limits, and the rows expected."""
    counts, (low, high) = counted.counts, shells.T.copy()
    rank = k - counts["before"]
    too_far, too_near = rank <= 0, rank > counts["inside"]
    holds = ~too_far & ~too_near
    radii, expected = np.full(len(rank), np.nan), np.where(holds, counts["inside"], 0)
    radii[too_near & (high >= known[:, 1])] = np.inf

    # Where a shell holds the k-th row and was collected whole, the answer is among its rows.
    starts = np.cumsum(rooms) - rooms
    for query in np.flatnonzero(holds & (counts["inside"] <= rooms)):
        inside = counted.collected[starts[query] : starts[query] + counts["inside"][query]]
        inside.partition(rank[query] - 1)
        radii[query] = inside[rank[query] - 1]

    # Where there is a histogram, the next shell is the bin that holds the k-th row.
    binned = np.flatnonzero(rooms == 0)
    totals = np.cumsum(counted.histograms, axis=1, out=counted.histograms)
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
    proven = [counts["least"], counts["most"]] if exact else [low, high]
    known[holds] = np.column_stack(proven)[holds]
    tied = holds & (known[:, 0] == known[:, 1])
    radii[tied] = known[tied, 0]

    # A shell that missed moves to the side on which the k-th row lies, and grows.
    wider = np.where(high > low, 4 * (high - low), np.inf)
    shells[too_far] = np.column_stack([low - wider, low])[too_far]
    shells[too_near] = np.column_stack([high, high + wider])[too_near]
    return radii, shells.clip(known[:, :1], known[:, 1:]), known, expected
