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
BYTES_PER_QUERY = 4 * BINS + 280
# A bin is widened by this share on each side, for rows that the filter put next to their own.
PADDING = 0.03

# What the sweeps so far have shown of one query's k-th distance.
BRACKET = np.dtype(
    [
        ("radius", np.float64),  # NaN until it is found, and inf beyond the query's ceiling
        ("upper", np.float64),  # the radius is proven to be at most this
        ("known", np.float64, 2),  # proven limits, if the radius is within the ceiling
        ("shell", np.float64, 2),  # the next one to count
        ("expected", np.int64),  # the rows in it, generously; 0 if unknown
        ("exact", np.bool_),  # the filter's histogram is trusted for the first narrowing only
    ]
)


class _ShellCounts(NamedTuple):
    counts: np.ndarray
    histograms: np.ndarray  # for the queries without room
    collected: np.ndarray  # for the others, in turn


def new_brackets(shells: np.ndarray, ceilings: np.ndarray) -> np.ndarray:
    """Return brackets that start from these shells, and look no further than the `ceilings`."""
    brackets = np.zeros(len(shells), BRACKET)
    brackets["radius"], brackets["upper"] = np.nan, np.inf
    brackets["shell"], brackets["known"][:, 1] = shells, ceilings
    return brackets


def narrow_brackets(
    index: PartitionedIndex, points: np.ndarray, k: int, brackets: np.ndarray
) -> None:
    """Narrow the brackets of some points in one sweep. Most radii are found by the second."""
    rooms = _grant_rooms(brackets["expected"], index)
    counted = _count_shells(index, points, brackets["shell"], rooms, brackets["exact"])
    _narrow(brackets, counted, k, rooms)


def _grant_rooms(wishes: np.ndarray, index: PartitionedIndex) -> np.ndarray:
    """Grant room for collecting, smallest wishes first. The others get a histogram again."""
    rooms = np.where(16 * wishes <= index.plan.scratch_bytes, wishes, 0)
    order = np.argsort(rooms, kind="stable")
    extra = np.cumsum(np.where(rooms[order], 8 * rooms[order] - 4 * BINS, 0))
    rooms[order[extra > max(index.plan.merge_bytes - len(rooms) * BYTES_PER_QUERY, 0)]] = 0
    return rooms


def _count_shells(
    index: PartitionedIndex,
    points: np.ndarray,
    shells: np.ndarray,
    rooms: np.ndarray,
    exact: np.ndarray,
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
        lambda which: (shells[which], rooms[which], BINS, exact[which]),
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
        counts["slack"][which] = np.maximum(so_far["slack"], found["slack"])
    return _ShellCounts(counts, histograms, collected)


def _narrow(brackets: np.ndarray, counted: _ShellCounts, k: int, rooms: np.ndarray) -> None:
    """Bring the brackets up to date with the counts of their shells."""
    radii, shells, known, upper = (brackets[name] for name in ("radius", "shell", "known", "upper"))
    counts, (low, high) = counted.counts, shells.T.copy()
    rank = k - counts["before"]
    too_far, too_near = rank <= 0, rank > counts["inside"]
    holds = ~too_far & ~too_near
    expected = np.where(holds, counts["inside"], 0)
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
