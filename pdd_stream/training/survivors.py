"""Dropping near-duplicates among rows in memory, exactly and in the order of the rows.

A row *survives* if no earlier survivor lies within the distance. Otherwise its *owner* is the
nearest such survivor, the earliest on a tie. Only rows with the same *key* are ever compared.

Rows are decided by halves: first the earlier half, whose survivors are then indexed and searched
for each row of the later half, and then that half in turn. So each pair is considered once, and
nearly all of them by an index.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.kernels.jit import inline, kernel
from pdd_stream.kernels.tree import EUCLIDEAN, MANHATTAN
from pdd_stream.runtime.arrays import group_rows
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.search.index import Index
from pdd_stream.search.trees import METRIC_CODES, frozen

# So few rows of one key are compared pair by pair, which is quicker than indexing them.
FEW_ROWS, FEW_SURVIVORS = 256, 32
# Short calls let Ctrl-C through.
ROWS_PER_CALL = 4096


class KeyedRows(NamedTuple):
    """Rows with their owners and the distances to those, or else with -1 and the limit."""

    keys: np.ndarray
    points: np.ndarray
    positions: np.ndarray
    distances: np.ndarray
    owners: np.ndarray

    @property
    def size(self) -> int:
        return len(self.keys)

    def select(self, which: np.ndarray | slice) -> "KeyedRows":
        return KeyedRows(*(array[which] for array in self))


def join_by_key(parts: list[KeyedRows]) -> KeyedRows:
    """Empty a list of consecutive rows into one set, sorted by key and then by position."""
    rows = KeyedRows(*map(np.concatenate, zip(*parts, strict=True)))
    parts.clear()
    is_sorted = (rows.keys[:-1] <= rows.keys[1:]).all()
    return rows if is_sorted else rows.select(np.argsort(rows.keys, kind="stable"))


class Search(NamedTuple):
    """The metric, and the working memory of one search."""

    metric: str
    scratch_bytes: int

    def build_index(self, points: np.ndarray, threads: Threads, queries: float = np.inf) -> Index:
        return Index(points, self.metric, threads, queries, self.scratch_bytes)


class Survivors:
    """Surviving rows, sorted by key, which can claim later rows. Threads can share them."""

    def __init__(self, rows: KeyedRows, search: Search, threads: Threads) -> None:
        self.rows, self.search = rows, search
        self._indexes = {
            part.start: search.build_index(rows.points[part], threads)
            for part in _find_long_runs(rows.keys, FEW_SURVIVORS)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_survivors, (self.rows, self.search)

    def claim(self, later: KeyedRows, threads: Threads) -> None:
        """Become the owners of those `later` rows that have none as near."""
        starts = np.searchsorted(self.rows.keys, later.keys)
        stops = np.searchsorted(self.rows.keys, later.keys, side="right")
        indexed = np.flatnonzero(stops - starts > FEW_SURVIVORS)
        stops[indexed] = 0
        _claim_by_pairs(self.rows, later, starts, stops, self.search.metric, threads)
        for start, places in group_rows(starts[indexed]):
            which = indexed[places] if len(places) < later.size else slice(None)
            own = later.select(which)
            _claim_by_index(self._indexes[start], self.rows.positions[start:], own, threads)
            later.distances[which], later.owners[which] = own.distances, own.owners


def _rebuild_survivors(rows: KeyedRows, search: Search) -> Survivors:
    return Survivors(rows, search, Threads(1))


def decide_in_order(rows: KeyedRows, search: Search, threads: Threads) -> None:
    """Give their owners to rows that are sorted by key. Those left without one survive."""
    starts, stops = np.searchsorted(rows.keys, rows.keys), np.arange(rows.size)
    for part in _find_long_runs(rows.keys, FEW_ROWS):
        stops[part] = 0
        _decide_by_halves(rows.select(part), search, threads)
    _claim_by_pairs(rows, rows, starts, stops, search.metric, Threads(1))


def _decide_by_halves(rows: KeyedRows, search: Search, threads: Threads) -> None:
    """Decide rows that all have one key."""
    if (rows.owners >= 0).all():
        return
    if rows.size <= FEW_ROWS:
        starts = np.zeros(rows.size, np.int64)
        _claim_by_pairs(rows, rows, starts, np.arange(rows.size), search.metric, Threads(1))
        return
    earlier, later = rows.select(slice(rows.size // 2)), rows.select(slice(rows.size // 2, None))
    _decide_by_halves(earlier, search, threads)
    kept = earlier.select(earlier.owners < 0)
    if kept.size > FEW_SURVIVORS:
        index = search.build_index(kept.points, threads, later.size)
        _claim_by_index(index, kept.positions, later, threads)
        del index
    else:
        starts = np.zeros(later.size, np.int64)
        _claim_by_pairs(kept, later, starts, starts + kept.size, search.metric, threads)
    del kept
    _decide_by_halves(later, search, threads)


def _find_long_runs(keys: np.ndarray, max_short: int) -> list[slice]:
    edges = np.concatenate([[0], np.flatnonzero(keys[1:] != keys[:-1]) + 1, [len(keys)]])
    long = np.flatnonzero(np.diff(edges) > max_short)
    return list(map(slice, edges[long].tolist(), edges[long + 1].tolist()))


def _claim_by_index(
    index: Index, positions: np.ndarray, later: KeyedRows, threads: Threads
) -> None:
    distances, numbers = index.nearest(later.points, 1, threads, later.distances)
    distances, numbers = distances[:, 0], numbers[:, 0]
    claimed = (numbers >= 0) & ((distances < later.distances) | (later.owners < 0))
    later.distances[claimed], later.owners[claimed] = (
        distances[claimed],
        positions[numbers[claimed]],
    )


def _claim_by_pairs(
    earlier: KeyedRows,
    later: KeyedRows,
    starts: np.ndarray,
    stops: np.ndarray,
    metric: str,
    threads: Threads,
) -> None:
    """Compare each `later` row with the survivors in its own range of the `earlier` rows.

    On one thread they may be the same rows, each of which is then decided before the next.
    """
    candidates = (frozen(earlier.points), frozen(earlier.positions), frozen(earlier.owners))

    def compare(part: slice) -> None:
        queries = (frozen(later.points[part]), starts[part], stops[part])
        _compare(
            METRIC_CODES[metric], *candidates, *queries, later.distances[part], later.owners[part]
        )

    threads.map(compare, slices(later.size, ROWS_PER_CALL))


@kernel
def _compare(
    metric: int,
    earlier_points: np.ndarray,
    earlier_positions: np.ndarray,
    earlier_owners: np.ndarray,
    points: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    distances: np.ndarray,
    owners: np.ndarray,
) -> None:
    for row in range(len(points)):
        for other in range(starts[row], stops[row]):
            if earlier_owners[other] < 0:
                distance = _measure(metric, points[row], earlier_points[other], distances[row])
                if distance < distances[row] or (distance == distances[row] and owners[row] < 0):
                    distances[row], owners[row] = distance, earlier_positions[other]


@inline
def _measure(metric: int, first: np.ndarray, second: np.ndarray, bound: float) -> float:
    """Return the distance to the last bit as an index does, or infinity if it is beyond `bound`."""
    total, max_total = 0.0, bound * bound * (1 + 1e-12) + 1e-300 if metric == EUCLIDEAN else bound
    for column in range(len(first)):
        gap = abs(np.float64(first[column]) - np.float64(second[column]))
        if metric == EUCLIDEAN:
            total += gap * gap
        else:
            total = total + gap if metric == MANHATTAN else max(total, gap)
        # A test after every column would be mispredicted more often than it saved work.
        if column % 4 == 3 and total > max_total:
            return math.inf
    return math.sqrt(total) if metric == EUCLIDEAN else total
