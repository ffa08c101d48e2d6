"""Cutting space into cells, and listing for each the balls most likely to hold its rows."""

import numpy as np

from pdd_stream.kernels.lanes import LANES
from pdd_stream.kernels.shortlists import TOGETHER, Shortlists, try_shortlists
from pdd_stream.kernels.tree import EUCLIDEAN
from pdd_stream.runtime.threads import Threads, slices
from pdd_stream.search.searcher import Searcher
from pdd_stream.store.arrays import aligned_empty, frozen
from pdd_stream.store.partition import Partition

LISTED, CONSIDERED, BALLS_PER_CELL = 2 * LANES, 256, 8
# Wider rows are not told apart by a dozen cuts. Larger lists leave the processor's caches.
MOST_COLUMNS, MOST_BYTES = 32, 3 * 2**20
# Making a cell's list costs about as much as this many searches.
QUERIES_PER_CELL = 64
CELLS_AT_ONCE, ROWS_AT_ONCE = 64, 8192


def queries_to_repay(partition: Partition) -> float:
    """After how many queries shortlists are worth making; inf where they do not apply."""
    width, cells = len(partition.tree.origin), _cell_count(partition)
    applies = partition.tree.metric == EUCLIDEAN and partition.wide is None
    return QUERIES_PER_CELL * cells if applies and cells > 4 and width <= MOST_COLUMNS else np.inf


def shortlists_of(searcher: Searcher, radii: np.ndarray) -> Shortlists:
    """The lists of the balls around a partition's rows, whose `radii` are by slot."""
    partition, tree, cells = searcher.partition, searcher.tree, _cell_count(searcher.partition)
    # Slots follow the layout of the rows, so evenly spaced ones are spread as they all are.
    spaced = np.linspace(0, tree.size - 1, cells * BALLS_PER_CELL).astype(np.int64)
    axes, cuts, middles = _halved(partition.points_at(spaced), cells)
    listed = np.empty((cells, LISTED), np.int64)
    for part in slices(cells, CELLS_AT_ONCE):
        gaps, near = searcher.nearest(middles[part], min(CONSIDERED, tree.size))
        listed[part] = np.take_along_axis(near, np.argsort(gaps + radii[near])[:, :LISTED], 1)
    slots, members = np.unique(listed, return_inverse=True)
    centres, members = partition.points_at(slots), members.reshape(cells, -1, LANES)
    framed = np.column_stack([centres - tree.origin, radii[slots]]) * tree.scale
    panels = aligned_empty((*members.shape[:2], framed.shape[1], LANES))
    for column, values in enumerate(framed.T):
        panels[:, :, column] = np.minimum(values, 1e38)[members]
    balls = (centres.astype(np.float64), radii[slots], tree.row_of[slots].astype(np.int64))
    return Shortlists(axes, cuts, tree.origin, tree.scale, panels, members.astype(np.int32), *balls)


def settled_by(
    lists: Shortlists, points: np.ndarray, enough: float, threads: Threads
) -> tuple[np.ndarray, np.ndarray]:
    """Scores of at most `enough` with their balls' numbers, which are -1 where none was found."""
    scores, winners = np.empty(len(points)), np.empty(len(points), np.int64)

    def settle(part: slice) -> None:
        queries = frozen(np.ascontiguousarray(points[part], np.float64))
        framed = np.empty((TOGETHER, points.shape[1]), np.float32)
        try_shortlists(lists, queries, float(enough), framed, scores[part], winners[part])

    threads.map(settle, slices(len(points), ROWS_AT_ONCE))
    return scores, winners


def _cell_count(partition: Partition) -> int:
    cell_bytes = 4 * LISTED * (len(partition.tree.origin) + 1)
    most = max(min(len(partition) // BALLS_PER_CELL, MOST_BYTES // cell_bytes), 1)
    return 1 << most.bit_length() - 1


def _halved(points: np.ndarray, cells: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Halve the points on their widest column until there are `cells` parts, and average each."""
    axes, cuts, parts = np.zeros(cells, np.uint8), np.zeros(cells), points[None].astype(np.float64)
    while (count := len(parts)) < cells:
        deviations = np.abs(parts - parts.mean(axis=1, keepdims=True)).mean(axis=1)
        widest, half = deviations.argmax(axis=1), parts.shape[1] // 2
        along = parts[np.arange(count), :, widest]
        order = np.argsort(along)
        axes[count : 2 * count] = widest
        cuts[count : 2 * count] = along[np.arange(count), order[:, half]]
        parts = np.take_along_axis(parts, order[..., None], 1).reshape(2 * count, half, -1)
    return axes, cuts, parts.mean(axis=1)
