"""Laying out the points of an index in the way that is quickest to search.

Narrow or clustered rows get a tree of boxes. Wide Euclidean rows are quantized. All others are
scanned. A row has three numbers: its *position* in the table, its *row* number among the points
that were laid out, and its *slot* in the tree.
"""

from dataclasses import dataclass

import numpy as np

from pdd_stream.kernels.tree import EUCLIDEAN, LEAF, Tree
from pdd_stream.runtime.parallel import Threads
from pdd_stream.search.duplicates import Distinct, find_distinct_if_few, group_duplicates
from pdd_stream.search.quantize import Quantizer, is_wide
from pdd_stream.search.transform import Transform
from pdd_stream.search.trees import (
    MAX_SAFE_PEAK,
    METRIC_CODES,
    UNSCALED,
    build_tree,
    distances_to_box,
    exact_rows,
    frozen,
    sort_into_leaves,
    split_by_type,
)

# Boxes always prune rows of up to so many columns, and never beyond so many. Between, we try.
ALWAYS_BOXES, NEVER_BOXES = 10, 96
TRIAL_ROWS, TRIAL_QUERIES = 4096, 24
# A walk takes about three times a scan's time on each leaf, but prunes better on more rows.
MAX_LEAVES_VISITED = 0.45
# A leaf of duplicates holds only a few distinct rows, so those are sorted more finely.
DISTINCT_IN_LEAF = 4
# Within this factor, scaling a query or a difference of values cannot overflow float32.
MAX_SCALING = 2.0**60

# The positions of some rows: ascending, or only the first if they are consecutive.
Positions = np.ndarray | int


def position_array(positions: Positions, count: int) -> np.ndarray:
    """Return the positions of `count` rows as an array, also if only the first was given."""
    return np.arange(positions, positions + count) if isinstance(positions, int) else positions


@dataclass(frozen=True, eq=False)
class Layout:
    """The arrays that an `Index` searches, and the positions of their rows.

    Attributes:
        quantizer: For wide rows. `tree` then holds only the exact rows, and its slots keep the
            rows' own order, so that no random draw depends on how a rotation was rounded.
        distinct: If the rows are mostly duplicates, a layout of the distinct ones, and how many
            rows each of its slots stands for.
    """

    tree: Tree
    positions: Positions
    quantizer: Quantizer | None = None
    distinct: "tuple[Layout, np.ndarray] | None" = None

    def __len__(self) -> int:
        return self.tree.size

    @property
    def has_boxes(self) -> bool:
        return len(self.tree.boxes) > 0


def lay_out(
    points: np.ndarray, positions: Positions, metric: str, boxes: bool, threads: Threads
) -> Layout:
    """Lay out at least one float32 or float64 point, with `boxes` or for a scan."""
    points = frozen(points)
    if boxes:
        distinct = find_distinct_if_few(points)
        if distinct is not None:
            return _lay_out_duplicates(points, positions, metric, distinct, threads)
        order = sort_into_leaves(points, threads)
    elif can_quantize(metric, *points.shape):
        return lay_out_wide(points, np.empty(0), positions)
    else:
        order = np.arange(len(points), dtype=np.int32)
    return Layout(build_tree(points, order, metric, boxes, threads), positions)


def boxes_prune(points: np.ndarray, metric: str) -> bool:
    """Return whether boxes are worth walking on rows like these, by trying them on a sample."""
    size, width = points.shape
    if width <= ALWAYS_BOXES or width > NEVER_BOXES or size <= 4 * LEAF:
        return width <= ALWAYS_BOXES
    sample = np.ascontiguousarray(points[:: -(-size // TRIAL_ROWS)], np.float64)
    order = sort_into_leaves(frozen(sample), Threads(1))
    leaves = sample[order[: len(sample) // LEAF * LEAF]].reshape(-1, LEAF, width)
    queries = sample[:: len(sample) // TRIAL_QUERIES]
    # A point is a box too, so this is the distance from each query to its nearest other row.
    reach = [np.partition(distances_to_box(sample, [q, q], metric), 1)[1] for q in queries]
    visited = [
        distances_to_box(queries, [leaf.min(axis=0), leaf.max(axis=0)], metric) <= reach
        for leaf in leaves
    ]
    return bool(np.mean(visited) <= MAX_LEAVES_VISITED)


def can_quantize(metric: str, size: int, width: int) -> bool:
    """Return whether points of this shape are quantized, if they get no boxes."""
    return METRIC_CODES[metric] == EUCLIDEAN and is_wide(size, width)


def is_always_quantized(metric: str, size: int, width: int) -> bool:
    """Return whether points of this shape are quantized, whatever their values."""
    return width > NEVER_BOXES and can_quantize(metric, size, width)


def lay_out_wide(rows: np.ndarray, divisors: np.ndarray, positions: Positions) -> Layout:
    """Lay out wide Euclidean points: the `rows`, each over its divisor if there are any."""
    size, width = rows.shape
    panels, norms, boxes = (np.empty((0,) * dimensions, np.float32) for dimensions in (3, 1, 4))
    levels, order = np.zeros(1, np.int64), np.arange(size, dtype=np.int32)
    arrays: list[np.ndarray] = [np.zeros(width), panels, norms, boxes, levels, order]
    arrays += [*split_by_type(rows), divisors, *UNSCALED]
    tree = Tree(EUCLIDEAN, size, 1.0, 0.0, *map(frozen, arrays))
    return Layout(tree, positions, Quantizer(tree))


def can_defer_scaling(transform: Transform, dtype: np.dtype) -> bool:
    """Return whether rows of this type can be kept in float32, and be scaled by each search."""
    centre, divisor = transform.centre, transform.divisor
    if centre is None or divisor is None or transform.metric != "euclidean":
        return False
    extremes = (divisor.max(), 1 / divisor.min(), np.abs(centre / divisor).max())
    return np.can_cast(dtype, np.float32) and bool(max(extremes) <= MAX_SCALING)


def lay_out_unscaled(
    rows: np.ndarray, positions: Positions, transform: Transform, threads: Threads
) -> Layout:
    """Lay out float32 rows under boxes, in the slots that their scaled points would get.

    Unless their values are extreme, this takes a third of the room that the points would.
    """
    points, metric = frozen(transform.apply(rows)), transform.metric
    if max(points.max(), -points.min()) <= MAX_SAFE_PEAK:
        distinct = find_distinct_if_few(points)
        if distinct is None:
            order = sort_into_leaves(points, threads)
        else:
            order = _lay_out_duplicates(points, positions, metric, distinct, threads).tree.row_of
        tree = build_tree(frozen(rows), order, metric, True, threads)
        if not len(exact_rows(tree)):
            scaling = frozen(np.array([transform.centre, transform.divisor], np.float64))
            weights = frozen((1 / scaling[1]).astype(np.float32))
            return Layout(tree._replace(scaling=scaling, weights=weights), positions)
    return lay_out(points, positions, metric, True, threads)


def _lay_out_duplicates(
    points: np.ndarray, positions: Positions, metric: str, distinct: Distinct, threads: Threads
) -> Layout:
    """Sort only the distinct rows, and put the copies of each in the slots that follow it."""
    unique = frozen(points.take(distinct.firsts, axis=0))
    order = sort_into_leaves(unique, threads, DISTINCT_IN_LEAF)
    counts, starts = np.bincount(distinct.inverse)[order], np.empty(len(unique), np.int64)
    starts[order] = np.cumsum(counts) - counts
    tree = build_tree(unique, np.repeat(order, counts), metric, True, threads)
    rows32, rows64 = split_by_type(points if len(exact_rows(tree)) else points[:0])
    row_of = frozen(group_duplicates(distinct.inverse, starts))
    tree = tree._replace(row_of=row_of, rows32=rows32, rows64=rows64)
    each_once = Layout(build_tree(unique, order, metric, True, threads), 0)
    return Layout(tree, positions, distinct=(each_once, counts))
