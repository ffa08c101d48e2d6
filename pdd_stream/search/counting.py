"""The k-th distance by counting, in memory that does not grow with k.

Each sweep counts exactly the rows before and inside a shell around each query. A histogram then
narrows the shell, until its rows are few enough to collect. A shell that misses is widened, so
the first shells are only a guess and cannot make a result wrong.
"""

from typing import NamedTuple

import numpy as np

from pdd_stream.kernels.jobs.shell import COUNTS
from pdd_stream.search.searcher import Searcher
from pdd_stream.search.sweep import query_visits, sweep
from pdd_stream.store.store import Store

BINS = 160
# A histogram, or as many bytes of collected distances, and the bookkeeping.
BYTES_PER_QUERY = 4 * BINS + 200
# A bin is widened by this share on each side, for rows that the filter put next to their own.
PADDING = 0.03


class _Tally(NamedTuple):
    counts: np.ndarray
    histograms: np.ndarray  # for the queries without room
    collected: np.ndarray  # for the others, one after another


def kth_by_counting(
    store: Store, points: np.ndarray, k: int, shells: np.ndarray, ceilings: np.ndarray
) -> np.ndarray:
    """Exact k-th distances, infinity beyond `ceilings`. `shells` (queries, 2) is overwritten."""
    radii = np.full(len(points), np.nan)
    expected = np.zeros(len(points), np.int64)  # the rows in each shell, generously; 0 if unknown
    known = np.column_stack([np.zeros(len(points)), ceilings])
    exact = False  # the filter's histogram is trusted for the first narrowing only
    while len(unknown := np.flatnonzero(np.isnan(radii))):
        rooms = _affordable(expected[unknown], store)
        tally = _count(store, points[unknown], shells[unknown], rooms, exact)
        radii[unknown], shells[unknown], known[unknown], expected[unknown] = _narrow(
            tally, k, shells[unknown], rooms, known[unknown], exact
        )
        exact = True
    return radii


def _affordable(wishes: np.ndarray, store: Store) -> np.ndarray:
    """Grant room for collecting, smallest wishes first. The others get a histogram again."""
    rooms = np.where(16 * wishes <= store.plan.scratch_bytes, wishes, 0)
    order = np.argsort(rooms, kind="stable")
    extra = np.cumsum(np.where(rooms[order], 8 * rooms[order] - 4 * BINS, 0))
    rooms[order[extra > max(store.plan.merge_bytes - len(rooms) * BYTES_PER_QUERY, 0)]] = 0
    return rooms


def _count(
    store: Store, points: np.ndarray, shells: np.ndarray, rooms: np.ndarray, exact: bool
) -> _Tally:
    counts = np.zeros(len(points), COUNTS)
    counts["least"], counts["most"] = np.inf, -np.inf
    histogram_of, starts = np.cumsum(rooms == 0) - 1, np.cumsum(rooms) - rooms
    histograms = np.zeros((histogram_of[-1] + 1, BINS), np.uint32)
    collected = np.empty(rooms.sum())
    visits = query_visits(
        store,
        points,
        shells[:, 1],
        np.where(rooms, 9 * rooms, 4 * BINS) + COUNTS.itemsize,
        lambda which: (shells[which], rooms[which], BINS, exact),
    )
    for visit, (found, bins, distances) in sweep(store, Searcher.count_shells, visits):
        which, so_far = visit.note, counts[visit.note]
        histograms[histogram_of[which[rooms[which] == 0]]] += bins
        brought = np.minimum(found["inside"], rooms[which])
        owner = np.repeat(np.arange(len(which)), brought)
        rank = np.arange(len(owner)) + (so_far["inside"] - np.cumsum(brought) + brought)[owner]
        fits = rank < rooms[which][owner]
        collected[(starts[which][owner] + rank)[fits]] = distances[fits]
        for name, merge in (("before", np.add), ("inside", np.add), ("least", np.minimum)):
            counts[name][which] = merge(so_far[name], found[name])
        counts["most"][which] = np.maximum(so_far["most"], found["most"])
    return _Tally(counts, histograms, collected)


def _narrow(
    tally: _Tally, k: int, shells: np.ndarray, rooms: np.ndarray, known: np.ndarray, exact: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the radii found (else NaN), the next shells, new limits, and the shells' rows."""
    counts, (low, high) = tally.counts, shells.T.copy()
    rank = k - counts["before"]
    too_far, too_near = rank <= 0, rank > counts["inside"]
    holds = ~too_far & ~too_near
    radii, expected = np.full(len(rank), np.nan), np.where(holds, counts["inside"], 0)
    radii[too_near & (high >= known[:, 1])] = np.inf

    starts = np.cumsum(rooms) - rooms
    for query in np.flatnonzero(holds & (counts["inside"] <= rooms)):
        inside = tally.collected[starts[query] : starts[query] + counts["inside"][query]]
        inside.partition(rank[query] - 1)
        radii[query] = inside[rank[query] - 1]

    binned = np.flatnonzero(rooms == 0)
    totals = np.cumsum(tally.histograms, axis=1, out=tally.histograms)
    numbers = np.count_nonzero(totals < rank[binned, None], axis=1).clip(max=BINS - 1)
    step = (high - low)[binned] / BINS
    edges = low[binned, None] + (numbers[:, None] + [-PADDING, 1 + PADDING]) * step[:, None]
    shells[binned] = edges.clip(low[binned, None], high[binned, None])
    each = np.arange(len(binned))
    in_bin = totals[each, numbers] - np.where(numbers, totals[each, numbers - 1], 0)
    nearby = totals[each, (numbers + 1).clip(max=BINS - 1)] - np.where(
        numbers > 1, totals[each, numbers - 2], 0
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

    wider = np.where(high > low, 4 * (high - low), np.inf)
    shells[too_far] = np.column_stack([low - wider, low])[too_far]
    shells[too_near] = np.column_stack([high, high + wider])[too_near]
    return radii, shells.clip(known[:, :1], known[:, 1:]), known, expected
