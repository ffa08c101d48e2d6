"""`Index`: exact neighbour queries against points that fit in memory."""

from typing import Any, NamedTuple

import numpy as np

from pdd_stream.kernels.jobs.least import Least
from pdd_stream.kernels.lanes import LANES
from pdd_stream.kernels.margins import ROUNDOFF
from pdd_stream.kernels.shortlists import TOGETHER, Shortlists, try_shortlists
from pdd_stream.kernels.tree import EUCLIDEAN, LEAF, Tree
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.search.partitions import Partition, boxes_prune, build_partition
from pdd_stream.search.searcher import Searcher
from pdd_stream.search.trees import aligned_empty, fill_upper_levels, frozen, narrowest

SCRATCH_BYTES = 8 * 2**20
# With fewer queries than this, building a tree takes longer than scanning.
MIN_QUERIES_FOR_BOXES = 256

# A cell's shortlist has the best few of the balls that are nearest to its middle.
SHORTLIST_LENGTH, SHORTLIST_CANDIDATES, BALLS_PER_CELL = 2 * LANES, 256, 8
# Wider rows are not told apart by a dozen cuts, and larger lists leave the processor's caches.
MAX_SHORTLIST_WIDTH, MAX_SHORTLIST_BYTES = 32, 3 * 2**20
# Making a cell's shortlist costs about as much as this many searches.
QUERIES_PER_CELL = 64
CELLS_AT_ONCE, QUERIES_AT_ONCE = 64, 8192


class Index:
    """Points in memory, indexed for exact neighbour queries. Ties go to the earlier point.

    Threads and forked processes can share an index. A pickle holds only its points and options.

    Args:
        points: A float32 or float64 array of shape (n, width), which must not change afterwards.
        metric: The name of the distance.
        threads: If given, the index is built now. Otherwise the first query builds it.
        queries: About how many queries will come, which decides how much building is worth.
        scratch_bytes: The working memory of one call, apart from its results.
        radii: A number for each point that `min_score` adds to its distance; zero by default.
    """

    def __init__(
        self,
        points: np.ndarray,
        metric: str = "euclidean",
        threads: Threads | None = None,
        queries: float = np.inf,
        scratch_bytes: int = SCRATCH_BYTES,
        radii: np.ndarray | None = None,
    ) -> None:
        self.points, self.metric, self.scratch_bytes = points, metric, scratch_bytes
        self._expected_queries = queries
        self._radii = None if radii is None else np.array(radii, np.float64)
        # Threads may race to fill these in, at the price of doing so twice.
        self._partition: Partition | None = None
        self._slot_radii: _SlotRadii | None = None
        self._shortlists: Shortlists | None = None
        self._early_exit_queries = 0
        if threads is not None and len(points):
            self.searcher(threads)

    def __len__(self) -> int:
        return len(self.points)

    def __reduce__(self) -> tuple[Any, ...]:
        options = (self._expected_queries, self.scratch_bytes, self._radii)
        return Index, (self.points, self.metric, None, *options)

    def searcher(self, threads: Threads) -> Searcher:
        """Return the searcher behind the queries. There must be at least one point."""
        if self._partition is None:
            points = narrowest(np.ascontiguousarray(self.points))
            is_worth_a_tree = self._expected_queries >= MIN_QUERIES_FOR_BOXES
            boxes = is_worth_a_tree and boxes_prune(points, self.metric)
            self._partition = build_partition(points, 0, self.metric, boxes, threads)
        return Searcher(self._partition, threads, self.scratch_bytes)

    def nearest(
        self, queries: np.ndarray, k: int, threads: Threads, bounds: np.ndarray | float = np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and numbers, each (queries, k), of the k nearest points.

        Neighbours that are farther away than a query's bound are given as inf and -1.
        """
        if k == 1 and self._radii is None and np.all(bounds == np.inf):
            distances, numbers = self.min_score(queries, threads)  # quicker, as it keeps no lists
            return distances[:, None], numbers[:, None]
        searcher = self.searcher(threads)
        distances, slots = searcher.nearest(queries, k, bounds)
        return distances, np.where(slots < 0, -1, searcher.partition.positions_at(slots))

    def kth_distance(
        self, queries: np.ndarray, k: int, threads: Threads, bounds: np.ndarray | float = np.inf
    ) -> np.ndarray:
        """Return the distance to the k-th nearest point, or inf where it is beyond `bounds`."""
        if k == 1:
            return self.nearest(queries, k, threads, bounds)[0][:, 0]
        return self.searcher(threads).kth_distance(queries, k, bounds)

    def min_score(
        self, queries: np.ndarray, threads: Threads, enough: float = -np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's smallest distance + radius, and the number of the point that has it.

        The search may stop at any point that scores at most `enough`, so only higher scores are
        sure to be the smallest. An empty index gives inf and -1.
        """
        if not len(self):
            return np.full(len(queries), np.inf), np.full(len(queries), -1, np.int64)
        searcher = self.searcher(threads).ready_for(len(queries))
        shortlists = None if enough == -np.inf else self._get_shortlists(searcher, len(queries))
        if shortlists is None:
            return self._search_scores(searcher, queries, enough)
        scores, winners = _score_by_shortlists(shortlists, queries, enough, threads)
        rest = np.flatnonzero(winners < 0)
        if len(rest):
            scores[rest], winners[rest] = self._search_scores(searcher, queries[rest], enough)
        return scores, winners

    def _search_scores(
        self, searcher: Searcher, queries: np.ndarray, enough: float
    ) -> tuple[np.ndarray, np.ndarray]:
        scores, winners = np.empty(len(queries)), np.empty(len(queries), np.int64)
        radii = self._get_slot_radii(searcher.tree)
        arrays = (radii.smallest, radii.exact, radii.floors, radii.node_floors, scores, winners)

        def make_job(query_slots: int) -> Least:
            return Least(*arrays, np.empty(LEAF, np.float32), float(enough))

        searcher.run(queries, make_job, k=1)
        return scores, winners

    def _get_slot_radii(self, tree: Tree) -> "_SlotRadii":
        slot_radii = self._slot_radii
        # Wide rows are put in a new order once enough queries have come, and the radii must follow.
        if slot_radii is None or slot_radii.row_of is not tree.row_of:
            radii = np.zeros(tree.size) if self._radii is None else self._radii[tree.row_of]
            slot_radii = self._slot_radii = _lay_out_radii(radii, tree)
        return slot_radii

    def _get_shortlists(self, searcher: Searcher, queries: int) -> Shortlists | None:
        """Return the shortlists, once enough queries have come to repay making them."""
        self._early_exit_queries += queries
        if self._shortlists is None:
            cells = _count_cells(searcher.partition)
            if cells and self._early_exit_queries >= QUERIES_PER_CELL * cells:
                radii = self._get_slot_radii(searcher.tree).exact
                self._shortlists = _build_shortlists(searcher, radii, cells)
        return self._shortlists


class _SlotRadii(NamedTuple):
    """The radii in the order of a tree's slots, with the lower bounds that prune its nodes."""

    row_of: np.ndarray
    smallest: float
    exact: np.ndarray
    floors: np.ndarray
    node_floors: np.ndarray


def _lay_out_radii(radii: np.ndarray, tree: Tree) -> _SlotRadii:
    leaves = -(-tree.size // LEAF)
    floors = np.full(leaves * LEAF, 1e38, np.float32)
    floors[: tree.size] = np.minimum(radii * tree.scale * (1 - 2 * ROUNDOFF), 1e38)
    node_floors = np.full((len(tree.boxes), LANES), 1e38, np.float32)
    if len(tree.boxes):
        node_floors.flat[:leaves] = floors.reshape(-1, LEAF).min(axis=1)
        fill_upper_levels(node_floors, tree.levels, np.minimum)
    arrays = (radii, floors, node_floors)
    return _SlotRadii(tree.row_of, float(radii.min()), *map(frozen, arrays))


# Shortlists speed up `predict`, where most rows are normal and any ball that holds a row will do.
# Space is cut into cells, and each cell lists the balls that are most likely to hold its rows.


def _count_cells(partition: Partition) -> int:
    """Return the number of cells, a power of two, or 0 where shortlists would not help."""
    width = len(partition.tree.origin)
    if partition.tree.metric != EUCLIDEAN or partition.quantizer or width > MAX_SHORTLIST_WIDTH:
        return 0
    cell_bytes = 4 * SHORTLIST_LENGTH * (width + 1)
    max_cells = min(len(partition) // BALLS_PER_CELL, MAX_SHORTLIST_BYTES // cell_bytes)
    return 1 << (max_cells.bit_length() - 1) if max_cells >= 8 else 0


def _build_shortlists(searcher: Searcher, radii: np.ndarray, cells: int) -> Shortlists:
    partition, tree = searcher.partition, searcher.tree
    # Slots follow the layout of the rows, so evenly spaced ones are spread as they all are.
    spaced = np.linspace(0, tree.size - 1, cells * BALLS_PER_CELL).astype(np.int64)
    axes, cuts, middles = _cut_into_cells(partition.points_at(spaced), cells)
    listed = np.empty((cells, SHORTLIST_LENGTH), np.int64)
    for part in slices(cells, CELLS_AT_ONCE):
        distances, near = searcher.nearest(middles[part], min(SHORTLIST_CANDIDATES, tree.size))
        best = np.argsort(distances + radii[near])[:, :SHORTLIST_LENGTH]
        listed[part] = np.take_along_axis(near, best, axis=1)
    slots, members = np.unique(listed, return_inverse=True)
    centres, members = partition.points_at(slots), members.reshape(cells, -1, LANES)
    framed = np.column_stack([centres - tree.origin, radii[slots]]) * tree.scale
    panels = aligned_empty((*members.shape[:2], framed.shape[1], LANES))
    for column, values in enumerate(framed.T):
        panels[:, :, column] = values.clip(-1e38, 1e38)[members]
    balls = (centres, radii[slots], tree.row_of[slots].astype(np.int64))
    return Shortlists(axes, cuts, tree.origin, tree.scale, panels, members.astype(np.int32), *balls)


def _cut_into_cells(points: np.ndarray, cells: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Halve the points on their widest column until there are `cells` parts.

    Return the column and the value of each cut, in heap order, and the mean of each part.
    """
    axes, cuts, parts = np.zeros(cells, np.uint8), np.zeros(cells), points[None]
    while len(parts) < cells:
        count, half = len(parts), parts.shape[1] // 2
        deviations = np.abs(parts - parts.mean(axis=1, keepdims=True)).mean(axis=1)
        widest = deviations.argmax(axis=1)
        values = parts[np.arange(count), :, widest]
        order = np.argsort(values)
        axes[count : 2 * count] = widest
        cuts[count : 2 * count] = values[np.arange(count), order[:, half]]
        parts = np.take_along_axis(parts, order[..., None], axis=1).reshape(2 * count, half, -1)
    return axes, cuts, parts.mean(axis=1)


def _score_by_shortlists(
    shortlists: Shortlists, queries: np.ndarray, enough: float, threads: Threads
) -> tuple[np.ndarray, np.ndarray]:
    """Return scores of at most `enough` with their points' numbers, or -1 where none was found."""
    scores, winners = np.empty(len(queries)), np.empty(len(queries), np.int64)

    def score_part(part: slice) -> None:
        batch = frozen(np.ascontiguousarray(queries[part], np.float64))
        framed = np.empty((TOGETHER, queries.shape[1]), np.float32)
        try_shortlists(shortlists, batch, float(enough), framed, scores[part], winners[part])

    threads.map(score_part, slices(len(queries), QUERIES_AT_ONCE))
    return scores, winners
