"""The public searches, `knn` and `distance_outliers`. Both are exact on tables of any size."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.memory import Budget, require_memory
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.runtime.parameters import DEFAULT_MEMORY, number_in, whole_number
from pdd_stream.runtime.plan import MAX_PARTITION_ROWS, READER_PARTS, SCRATCH_PARTS, Plan
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.search.balls import Balls, all_rows, clear_slots, draw_live, shuffle_keys
from pdd_stream.search.building import build_index
from pdd_stream.search.duplicates import find_distinct, keep_first_copies
from pdd_stream.search.index import MIN_QUERIES_FOR_BOXES, Index, nearest_bytes
from pdd_stream.search.layouts import (
    Positions,
    boxes_prune,
    is_always_quantized,
    lay_out,
    position_array,
)
from pdd_stream.search.partitioned import MERGE_BYTES, Neighbours
from pdd_stream.search.quantize import rotation_pays
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.search.rows import TrainingRows, usable_points
from pdd_stream.search.transform import Transform, skip_zero_rows
from pdd_stream.search.trees import narrowest
from pdd_stream.tables import TableReader, as_table, no_rows_error
from pdd_stream.tables.cache import materialize

# Far more than the rounding of three distances, so that the triangle inequality surely holds.
TRIANGLE_SAFETY, TRIANGLE_UNDERFLOW = 1 - 1e-9, 1e-150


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
    """Exact k-nearest-neighbour search: find the rows of `data` that are nearest to each query.

    `data` is read once, a piece at a time, and the queries once for each piece. Columns are not
    scaled, so distances are in the units of the data, and a column in large units decides alone.

    Parameters
    ----------
    data : Table, or anything that `open_table` takes
        The rows to search. They may be larger than memory.
    queries : Table, or anything that `open_table` takes
        Rows with the same columns, or a single row as a vector.
    k : int
        The number of neighbours.
    metric, memory, threads, progress
        As in `condense`.

    Returns
    -------
    distances : ndarray of shape (queries, k)
        In ascending order, with ties going to the earlier row. A skipped query gets NaN.
    positions : ndarray of shape (queries, k)
        The neighbours' positions in `data`. A skipped query gets -1.

    Raises
    ------
    InputError
        If the columns differ, or `data` has fewer than k usable rows.

    Examples
    --------
    >>> import pdd_stream as ps
    >>> distances, positions = ps.knn([[0.0], [1.0], [5.0]], [[4.0]], 2)
    >>> distances.tolist(), positions.tolist()
    ([[1.0, 3.0]], [[2, 1]])
    """
    k, transform, table = whole_number("k", k), Transform(metric), as_table(data)
    if isinstance(queries, np.ndarray) and queries.shape == (table.width,):
        queries = queries[None]
    query_table = as_table(queries).matched(table.feature_names, table.width)
    table, query_table = skip_zero_rows(table, transform), skip_zero_rows(query_table, transform)
    if table.known_rows is not None:
        _check_k(k, table.known_rows)
    with Run(memory, threads, progress) as run:
        budget = Budget(run.memory)
        min_memory = max(
            budget.min_memory(table.min_memory, READER_PARTS),
            budget.min_memory(nearest_bytes(k) + MERGE_BYTES * k, SCRATCH_PARTS),
            Plan.min_index_memory(table.width),
        )
        require_memory(run.memory, min_memory, "this search", table.width_advice)
        query_table = materialize(query_table, run, "queries")
        distances, positions = _search_table(table, query_table, k, transform, run)
    distances[positions[:, 0] < 0] = np.nan
    return distances, positions


def _search_table(
    table: TableReader, query_table: TableReader, k: int, transform: Transform, run: Run
) -> Neighbours:
    plan, count = Plan(run.memory, table.width), query_table.known_rows or 0
    best = Neighbours.empty(count, k)
    if not count:
        return best
    batches = slices(count, plan.merge_bytes // plan.block_row_bytes)

    @lru_cache(maxsize=1 if len(batches) == 1 else 0)  # queries that fit are read only once
    def read_queries(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        block = query_table.read(start, stop, ids=())
        points, positions = usable_points(query_table, block, transform)
        return points, position_array(positions, len(points))

    with run.progress.phase("searching", table.known_rows) as reach:
        searched, done = 0, 0
        for partition, stop in _index_pieces(table, transform, count, k, plan, run.threads):
            partition.expect(count)
            for batch in batches:
                points, numbers = read_queries(batch.start, batch.stop)
                for part in slices(len(points), plan.share(8) // (MERGE_BYTES * k)):
                    which, wanted = numbers[part], min(k, len(partition))
                    bounds = best.distances[which, -1]
                    best.merge(which, *partition.nearest(points[part], wanted, bounds=bounds))
                reach(done + (stop - done) * batch.stop // count)
                del points
            searched, done = searched + len(partition), stop
            del partition  # before the next piece is read
    _check_k(k, searched)
    return best


def _check_k(k: int, rows: int) -> None:
    if k > rows:
        raise InputError(f"k is {k:,} but the data has only {rows:,} usable rows; lower k.")


class _Piece(NamedTuple):
    points: np.ndarray
    positions: Positions
    stop: int  # the position at which the next piece starts


def _index_pieces(
    table: TableReader, transform: Transform, queries: int, k: int, plan: Plan, threads: Threads
) -> Iterator[tuple[Index, int]]:
    """Yield the table in pieces, each indexed for so many queries, with where the piece ends."""
    metric, many_queries = transform.metric, queries >= MIN_QUERIES_FOR_BOXES
    itemsize = transform.apply(np.ones((1, plan.width), table.dtype)).itemsize
    max_rows = plan.share(2.5) // replace(plan, itemsize=itemsize).row_bytes
    max_rows = min(max_rows, table.known_rows or MAX_PARTITION_ROWS)
    # Queries are rotated again for each piece, so where that is done the pieces are made large.
    is_large = (
        max_rows > plan.block_rows
        and is_always_quantized(metric, max_rows, plan.width)
        and rotation_pays(max_rows, plan.width, queries)
    )
    needs_no_copy = transform.is_identity and table.dtype == np.float32 and table.keeps_every_row
    # Ties go to the earlier row, so only the first k copies of a row can be neighbours.
    max_copies = k if many_queries else None
    if not is_large:
        pieces = _read_pieces(table, transform, 2 * plan.block_rows, plan, max_copies)
    elif needs_no_copy and table.seekable and len(table.shards) == 1:
        pieces = _read_pieces(table, transform, max_rows, plan, max_copies)
    else:
        small = _read_pieces(table, transform, plan.block_rows // 4 + 1, plan, max_copies)
        pieces = _join_pieces(small, max_rows)

    boxes = None
    for points, positions, stop in pieces:
        if boxes is None:
            boxes = many_queries and boxes_prune(points, metric)
        points = points if is_large else narrowest(points)
        layout = lay_out(points, positions, metric, boxes, threads)
        yield Index(layout, metric, threads, scratch_bytes=plan.scratch_bytes), stop
        del points, positions, layout


def _read_pieces(
    table: TableReader, transform: Transform, size: int, plan: Plan, max_copies: int | None
) -> Iterator[_Piece]:
    for block in table.blocks(size, plan.reader_bytes):
        points, positions = usable_points(table, block, transform)
        distinct = find_distinct(points) if max_copies else None
        if max_copies and distinct:
            kept = keep_first_copies(distinct.inverse, max_copies)
            points, positions = points[kept], position_array(positions, len(points))[kept]
        if len(points):
            yield _Piece(points, positions, block.start + len(block.values))
        del block, points, positions, distinct


def _join_pieces(pieces: Iterator[_Piece], size: int) -> Iterator[_Piece]:
    """Join pieces into larger ones of up to `size` rows. Each overwrites the last."""
    points, positions, filled, stop = None, np.empty(size, np.int64), 0, 0
    for piece in pieces:
        count, width = piece.points.shape
        if points is None:
            points = np.empty((size, width), piece.points.dtype)
        if filled + count > size:
            yield _Piece(points[:filled], positions[:filled], stop)
            filled = 0
        np.copyto(points[filled : filled + count], piece.points, casting="safe")
        positions[filled : filled + count] = position_array(piece.positions, count)
        filled, stop = filled + count, piece.stop
    if points is not None:
        yield _Piece(points[:filled], positions[:filled], stop)


def distance_outliers(
    data: Any,
    fraction: float,
    distance: float,
    *,
    metric: str = "euclidean",
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> np.ndarray:
    """Distance-based outliers, as Knorr and Ng define them, found exactly.

    A row is an outlier if at least ⌈fraction·n⌉ of the n usable rows are strictly farther from it
    than `distance`. A row is at distance 0 from itself, so a fraction of 1 finds nothing. One
    distance serves everywhere, so a sparse group of normal rows beside a dense one is found too.
    These are the rows that `NNDD(k=n − ⌈fraction·n⌉ + 1, theta=distance)` rejects.

    Parameters
    ----------
    data : Table, or anything that `open_table` takes
        The rows. They may be larger than memory.
    fraction : float
        The share of the rows that must be far away, above 0 and at most 1.
    distance : float
        What counts as far, in the units of the data.
    metric, memory, threads, progress
        As in `condense`.

    Returns
    -------
    ndarray
        The positions of the outliers, ascending.

    Raises
    ------
    InputError
        If an option is out of range, or there is no usable row.

    Examples
    --------
    >>> import pdd_stream as ps
    >>> ps.distance_outliers([[0.0], [1.0], [2.0], [9.0]], 0.75, 3.0).tolist()
    [3]
    """
    number_in("fraction", fraction, "(0, 1]")
    distance = number_in("distance", distance, "[0, inf)")
    with Run(memory, threads, progress) as run:
        transform = Transform(metric)
        table = materialize(skip_zero_rows(as_table(data), transform), run)
        index = build_index(TrainingRows(table, transform), run)
        if not index.size:
            raise no_rows_error(table)
        # The outliers are the rows whose radius at this k is beyond the distance.
        find_radii = RadiusFinder(index, k=index.size - _count_share(fraction, index.size) + 1)
        outliers, done = [], 0
        with run.progress.phase("finding outliers", index.size) as reach:
            for part in index.parts:
                outliers += _find_outliers(index.load(part), find_radii, distance)
                done += part.size
                reach(done)
        run.check_inputs()
    return np.sort(np.concatenate(outliers))


def _count_share(fraction: float, rows: int) -> int:
    """Return ⌈fraction·rows⌉ as it was meant: 0.07 of 100 is 7, though 0.07 * 100 > 7 in floats."""
    # Through text, so that a float32 is read to its own precision.
    return max(math.ceil(Fraction(str(fraction)).limit_denominator(10**12) * rows), 1)


def _find_outliers(partition: Index, find_radii: RadiusFinder, distance: float) -> list[np.ndarray]:
    """Return the positions of a partition's outliers, in batches."""
    outliers, undecided, batch_rows = [], all_rows(len(partition)), 256
    keys, cursor = shuffle_keys(0), np.zeros(1, np.int64)
    limit = distance * TRIANGLE_SAFETY - TRIANGLE_UNDERFLOW
    while undecided.any():
        slots = draw_live(
            undecided, min(batch_rows, find_radii.index.plan.batch_rows), keys, cursor
        )
        points = partition.points_at(slots)
        radii = find_radii(points, distance)
        outliers.append(partition.positions_at(slots[radii > distance]))
        clear_slots(undecided, slots)
        # A row in an inlier's ball is an inlier too, so most rows need no search of their own.
        Balls(points, radii, limit).mark(partition, undecided)
        batch_rows *= 4
    return outliers
