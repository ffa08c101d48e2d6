"""Exact nearest neighbours: of queries in any table, in one pass, and of points in a store."""

from typing import Any

import numpy as np

from pdd_stream.runtime.budget import DEFAULT_MEMORY, require_memory
from pdd_stream.runtime.errors import InputError, whole_number
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.threads import slices
from pdd_stream.search.searcher import Searcher, nearest_bytes
from pdd_stream.search.sweep import query_visits, sweep
from pdd_stream.store.partition import build_partition, narrowest
from pdd_stream.store.plan import FIXED_BYTES, Plan
from pdd_stream.store.route import boxes_prune
from pdd_stream.store.rows import listed, settle, usable_points
from pdd_stream.store.store import Store
from pdd_stream.store.transform import Transform
from pdd_stream.tables import Table, as_table

# With fewer queries than this, building a tree takes longer than scanning.
LEAST_QUERIES_FOR_BOXES = 256
# A block's rows, the search's lists and the merge's copies all take about this much a neighbour.
MERGE_BYTES = 80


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
    -1. `data` is read once for each batch of queries that fits in `memory`.
    """
    k, transform, table = whole_number("k", k), Transform(metric), as_table(data)
    if isinstance(queries, np.ndarray) and queries.shape == (table.width,):
        queries = queries[None]
    asked = as_table(queries).matched(table.feature_names, table.width)
    if table.known_rows is not None:
        _check_k(k, table.known_rows)
    with Run(memory, threads, progress) as run:
        plan = Plan(run.memory, table.width)
        least = FIXED_BYTES + max(4 * table.least_memory, 32 * (nearest_bytes(k) + MERGE_BYTES * k))
        require_memory(run.memory, max(least, Plan.least_memory(table.width)), "this search")
        asked = settle(asked, run, "queries")
        count = asked.known_rows or 0
        batches = slices(count, plan.share(5) // plan.block_row_bytes)
        if len(batches) > 1:
            table = settle(table, run)
        distances, positions = np.full((count, k), np.inf), np.full((count, k), -1, np.int64)
        for batch in batches:
            points, where = usable_points(asked, asked.read(batch.start, batch.stop), transform)
            numbers = listed(where, len(points))
            _search_table(table, transform, points, numbers, distances, positions, run)
    distances[positions[:, 0] < 0] = np.nan
    return distances, positions


def nearest_in_store(store: Store, points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The distances and positions, each (points, k), of the nearest training rows."""
    distances, positions = np.full((len(points), k), np.inf), np.full((len(points), k), -1)
    reach = distances[:, -1]
    visits = query_visits(store, points, reach, MERGE_BYTES * k, lambda which: (k, reach[which]))
    for visit, found in sweep(store, _nearest_rows, visits, positions=True):
        _merge(distances, positions, visit.note, *found)
    return distances, positions


def _search_table(
    table: Table,
    transform: Transform,
    points: np.ndarray,
    numbers: np.ndarray,
    distances: np.ndarray,
    positions: np.ndarray,
    run: Run,
) -> None:
    """Fill the rows `numbers` of the results, which belong to `points`."""
    plan, k, seen, boxes = Plan(run.memory, table.width), distances.shape[1], 0, None
    with run.progress.phase("searching", table.known_rows) as reach:
        for block in table.blocks(2 * plan.block_rows, plan.reader_bytes):
            rows, where = usable_points(table, block, transform)
            seen += len(rows)
            if not len(rows):
                continue
            if boxes is None:
                boxes = len(points) >= LEAST_QUERIES_FOR_BOXES and boxes_prune(
                    rows, transform.metric
                )
            partition = build_partition(
                narrowest(rows), where, transform.metric, boxes, run.threads
            )
            searcher = Searcher(partition, run.threads, plan.scratch_bytes)
            for part in slices(len(points), plan.share(8) // (MERGE_BYTES * k)):
                which = numbers[part]
                found = _nearest_rows(searcher, points[part], k, distances[which, -1])
                _merge(distances, positions, which, *found)
            reach(block.start + len(block.values))
            del block, rows, partition, searcher  # before the next block is read
    _check_k(k, seen)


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
