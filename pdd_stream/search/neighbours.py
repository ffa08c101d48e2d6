"""Exact nearest neighbours: of queries in any table, in one pass, and of points in a store."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from pdd_stream.kernels.tree import EUCLIDEAN
from pdd_stream.runtime.budget import Budget, require_memory
from pdd_stream.runtime.errors import InputError, whole_number
from pdd_stream.runtime.options import DEFAULT_MEMORY
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.threads import Threads, slices
from pdd_stream.search.indexed import LEAST_QUERIES_FOR_BOXES
from pdd_stream.search.searcher import Searcher, nearest_bytes
from pdd_stream.search.sweep import query_visits, sweep
from pdd_stream.store.copies import distinct, first_copies, has_many_copies
from pdd_stream.store.partition import METRIC_CODES, Partition, build_partition, narrowest
from pdd_stream.store.plan import MOST_SLOTS, READER_PARTS, SCRATCH_PARTS, Plan
from pdd_stream.store.route import NEVER_BOXES, boxes_prune
from pdd_stream.store.rows import listed, settle, usable_points
from pdd_stream.store.store import Store
from pdd_stream.store.transform import Transform, with_directions
from pdd_stream.store.wide.index import rotation_pays
from pdd_stream.tables import Table, as_table

# A block's rows, the search's lists and the merge's copies all take about this much a neighbour.
MERGE_BYTES = 80

# Some points, their positions as `Partition` takes them, and the position after their block.
Piece = tuple[np.ndarray, np.ndarray | int, int]


def knn(
    data: Any,
    queries: Any,
    k: int,
    *,
    metric: str = "euclidean",
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances and positions, each (queries, k), of each query's k nearest rows.

    They are exact and ascending, with ties going to the earlier row. A skipped query gets NaN and
    -1. `data` is read once, a piece at a time, and the queries once for each piece.
    """
    k, transform, table = whole_number("k", k), Transform(metric), as_table(data)
    if isinstance(queries, np.ndarray) and queries.shape == (table.width,):
        queries = queries[None]
    asked = as_table(queries).matched(table.feature_names, table.width)
    table, asked = with_directions(table, transform), with_directions(asked, transform)
    if table.known_rows is not None:
        _check_k(k, table.known_rows)
    with Run(memory, threads, progress) as run:
        budget = Budget(run.memory)
        reading = budget.least(table.least_memory, READER_PARTS)
        least = max(reading, budget.least(nearest_bytes(k) + MERGE_BYTES * k, SCRATCH_PARTS))
        least = max(least, Plan.least_memory(table.width))
        require_memory(run.memory, least, "this search", table.width_advice)
        asked = settle(asked, run, "queries")
        count = asked.known_rows or 0
        distances, positions = np.full((count, k), np.inf), np.full((count, k), -1, np.int64)
        if count:
            _search_table(table, asked, transform, distances, positions, run)
    distances[positions[:, 0] < 0] = np.nan
    return distances, positions


def nearest_in_store(store: Store, points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The distances and positions, each (points, k), of the nearest training rows."""
    if not has_many_copies(points):
        return _nearest_in_store(store, points, k)
    originals, which = distinct(points)
    distances, positions = _nearest_in_store(store, points[originals], k)
    return distances[which], positions[which]


def _nearest_in_store(store: Store, points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    distances, positions = np.full((len(points), k), np.inf), np.full((len(points), k), -1)
    reach = distances[:, -1]
    visits = query_visits(store, points, reach, MERGE_BYTES * k, lambda which: (k, reach[which]))
    for visit, found in sweep(store, _nearest_rows, visits, positions=True):
        _merge(distances, positions, visit.note, *found)
    return distances, positions


def _search_table(
    table: Table,
    asked: Table,
    transform: Transform,
    distances: np.ndarray,
    positions: np.ndarray,
    run: Run,
) -> None:
    """Fill the results, which have a row for each row of `asked`."""
    plan, (count, k), seen = Plan(run.memory, table.width), distances.shape, 0
    batches = slices(count, plan.share(5) // plan.block_row_bytes)

    @lru_cache(maxsize=int(len(batches) == 1))
    def queries_in(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        points, where = usable_points(asked, asked.read(start, stop, sides=()), transform)
        return points, listed(where, len(points))

    with run.progress.phase("searching", table.known_rows) as reach:
        done = 0
        for partition, stop in _partitions(table, transform, count, k, plan, run.threads):
            searcher = Searcher(partition, run.threads, plan.scratch_bytes).ready_for(count)
            for batch in batches:
                points, numbers = queries_in(batch.start, batch.stop)
                for part in slices(len(points), plan.share(8) // (MERGE_BYTES * k)):
                    which = numbers[part]
                    found = _nearest_rows(searcher, points[part], k, distances[which, -1])
                    _merge(distances, positions, which, *found)
                reach(done + (stop - done) * batch.stop // count)
                del points
            seen, done = seen + len(partition), stop
            del partition, searcher  # before the next block is read
    _check_k(k, seen)


def _partitions(
    table: Table, transform: Transform, queries: int, k: int, plan: Plan, threads: Threads
) -> Iterator[tuple[Partition, int]]:
    """The table in pieces, each indexed for so many queries, with the position that it ends at."""
    metric, boxes = transform.metric, None
    held = replace(plan, itemsize=transform.apply(np.ones((1, plan.width), table.dtype)).itemsize)
    most = min(held.share(2.5) // held.row_bytes, table.known_rows or MOST_SLOTS)
    # Queries are rotated again for each piece, so where that is done the pieces are made large.
    staged = METRIC_CODES[metric] == EUCLIDEAN and plan.width > NEVER_BOXES
    joining = staged and most > plan.block_rows and rotation_pays(most, plan.width, queries)
    copies = k if queries >= LEAST_QUERIES_FOR_BOXES else None
    pieces = _blocks(table, transform, 2 * plan.block_rows, plan, copies)
    as_read = transform.is_identity and table.dtype == np.float32 and table.keeps_every_row
    if joining and as_read and table.seekable and len(table.shards) == 1:
        pieces = _blocks(table, transform, most, plan, copies)
    elif joining:
        pieces = _joined(_blocks(table, transform, plan.block_rows // 4 + 1, plan, copies), most)
    for rows, where, stop in pieces:
        if boxes is None:
            boxes = queries >= LEAST_QUERIES_FOR_BOXES and boxes_prune(rows, metric)
        yield (
            build_partition(rows if joining else narrowest(rows), where, metric, boxes, threads),
            stop,
        )
        del rows, where


def _blocks(
    table: Table, transform: Transform, size: int, plan: Plan, copies: int | None
) -> Iterator[Piece]:
    """Ties go to the earlier row, so a block needs only the first so many `copies` of each."""
    for block in table.blocks(size, plan.reader_bytes):
        rows, where = usable_points(table, block, transform)
        if copies and has_many_copies(rows):
            kept = first_copies(rows, copies)
            rows, where = rows[kept], listed(where, len(rows))[kept]
        if len(rows):
            yield rows, where, block.start + len(block.values)
        del block, rows, where


def _joined(blocks: Iterator[Piece], size: int) -> Iterator[Piece]:
    """Pieces of up to `size` rows. Each overwrites the last."""
    points, positions, filled, end = None, np.empty(size, np.int64), 0, 0
    for rows, where, stop in blocks:
        if points is None:
            points = np.empty((size, rows.shape[1]), rows.dtype)
        if filled + len(rows) > size:
            yield points[:filled], positions[:filled], end
            filled = 0
        np.copyto(points[filled : filled + len(rows)], rows, casting="safe")
        positions[filled : filled + len(rows)] = listed(where, len(rows))
        filled, end = filled + len(rows), stop
    if points is not None:
        yield points[:filled], positions[:filled], end


def _nearest_rows(
    searcher: Searcher, points: np.ndarray, k: int, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    distances, slots = searcher.nearest(points, min(k, len(searcher.partition)), bounds)
    return distances, np.where(slots < 0, -1, searcher.partition.positions_at(slots))


def _merge(
    distances: np.ndarray,
    positions: np.ndarray,
    which: np.ndarray,
    new_distances: np.ndarray,
    new_positions: np.ndarray,
) -> None:
    """Keep the nearer rows; ties go to the earlier position, so the order of merges is free."""
    first = (positions[which, 0] < 0) & (new_positions[:, 0] >= 0)
    distances[which[first], : new_distances.shape[1]] = new_distances[first]
    positions[which[first], : new_distances.shape[1]] = new_positions[first]
    both = ~first & (new_positions[:, 0] >= 0)
    which = which[both]
    all_distances = np.concatenate([distances[which], new_distances[both]], axis=1)
    all_positions = np.concatenate([positions[which], new_positions[both]], axis=1)
    order = np.lexsort((all_positions, all_distances), axis=1)[:, : distances.shape[1]]
    distances[which] = np.take_along_axis(all_distances, order, axis=1)
    positions[which] = np.take_along_axis(all_positions, order, axis=1)


def _check_k(k: int, rows: int) -> None:
    if k > rows:
        raise InputError(f"k is {k:,} but the data has only {rows:,} usable rows; lower k.")
