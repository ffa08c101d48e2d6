"""`Index`: exact neighbour queries against points that fit in memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from pdd_stream.kernels.jobs.least import Least
from pdd_stream.kernels.jobs.nearest import TALLY, Nearest, list_length
from pdd_stream.kernels.lanes import LANES
from pdd_stream.kernels.margins import ROUNDOFF
from pdd_stream.kernels.shortlists import TOGETHER, Shortlists, try_shortlists
from pdd_stream.kernels.tree import EUCLIDEAN, LEAF, Tree, gather
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.search.layouts import Layout, boxes_prune, lay_out
from pdd_stream.search.traversals import Traversal, as_float64
from pdd_stream.search.trees import aligned_empty, fill_upper_levels, frozen, narrowest

SCRATCH_BYTES = 8 * 2**20
# With fewer queries than this, building a tree takes longer than scanning.
MIN_QUERIES_FOR_BOXES = 256
# Beyond so many distinct neighbours, listing them is no faster than counting all their copies.
MAX_DISTINCT = 128

# A cell's shortlist has the best few of the balls that are nearest to its middle.
SHORTLIST_LENGTH, SHORTLIST_CANDIDATES, BALLS_PER_CELL = 2 * LANES, 256, 8
# Wider rows are not told apart by a dozen cuts, and larger lists leave the processor's caches.
MAX_SHORTLIST_WIDTH, MAX_SHORTLIST_BYTES = 32, 3 * 2**20
# Making a cell's shortlist costs about as much as this many searches.
QUERIES_PER_CELL = 64
CELLS_AT_ONCE, QUERIES_AT_ONCE = 64, 8192

# For each query, or for all of them, a distance beyond which nothing is looked for.
Bounds = np.ndarray | float


class Index:
    """Points in memory, indexed for exact neighbour queries. Ties go to the earlier point.

    Threads and forked processes can share an index. A pickle holds only its points and options.

    Args:
        points: A float32 or float64 array of shape (n, width), which must not change afterwards.
            Its rows' numbers are their positions. A partition of a table gives a `Layout` instead.
        metric: The name of the distance.
        threads: If given, they build the index now, and serve the searches that name no others.
            Otherwise the first search builds it.
        queries: About how many queries will come, which decides how much building is worth.
        scratch_bytes: The working memory of one call, apart from its results.
        radii: A number for each point that `min_score` adds to its distance; zero by default.
    """

    def __init__(
        self,
        points: np.ndarray | Layout,
        metric: str = "euclidean",
        threads: Threads | None = None,
        queries: float = np.inf,
        scratch_bytes: int = SCRATCH_BYTES,
        radii: np.ndarray | None = None,
    ) -> None:
        self.metric, self.threads, self.scratch_bytes = metric, threads or Threads(1), scratch_bytes
        self._given, self._expected_queries = points, queries
        self._radii = None if radii is None else np.array(radii, np.float64)
        # Threads may race to fill these in, at the price of doing so twice.
        self._layout = points if isinstance(points, Layout) else None
        self._slot_radii: _SlotRadii | None = None
        self._shortlists: Shortlists | None = None
        self._early_exit_queries = 0
        if threads is not None and len(points):
            self.build(threads)

    def __len__(self) -> int:
        return len(self._given)

    def __reduce__(self) -> tuple[Any, ...]:
        options = (self._expected_queries, self.scratch_bytes, self._radii)
        return Index, (self._given, self.metric, None, *options)

    def build(self, threads: Threads) -> Layout:
        """Lay the points out, unless that has been done. There must be at least one."""
        if self._layout is None:
            points = narrowest(np.ascontiguousarray(self.points))
            is_worth_a_tree = self._expected_queries >= MIN_QUERIES_FOR_BOXES
            boxes = is_worth_a_tree and boxes_prune(points, self.metric)
            self._layout = lay_out(points, 0, self.metric, boxes, threads)
        return self._layout

    @property
    def layout(self) -> Layout:
        return self.build(self.threads)

    @property
    def points(self) -> np.ndarray:
        if isinstance(self._given, Layout):
            return self.points_at(np.argsort(self._given.tree.row_of))
        return self._given

    def points_at(self, slots: np.ndarray, dtype: DTypeLike = np.float64) -> np.ndarray:
        tree = self.layout.tree
        points = np.empty((len(slots), len(tree.origin)), dtype)
        gather(tree, np.require(slots, np.int64, ["C", "W"]), points)
        return points

    def positions_at(self, slots: np.ndarray) -> np.ndarray:
        rows, positions = self.layout.tree.row_of[slots].astype(np.int64), self.layout.positions
        return rows + positions if isinstance(positions, int) else positions[rows]

    def find_slots(self, positions: np.ndarray) -> np.ndarray:
        """Return the slots of the rows that have these positions."""
        slots, own = np.empty(len(self), np.int32), self.layout.positions
        slots[self.layout.tree.row_of] = np.arange(len(self), dtype=np.int32)
        rows = positions - own if isinstance(own, int) else np.searchsorted(own, positions)
        return slots[rows].astype(np.int64)

    def expect(self, queries: int) -> None:
        """Announce so many queries, so that wide rows are encoded once and in the best way."""
        if self.layout.quantizer is not None:
            self.layout.quantizer.expect(queries)

    def prepare(self, queries: int, threads: Threads | None = None) -> Traversal:
        """Return the traversal on which to run a kernel job for so many queries."""
        threads = threads or self.threads
        layout = self.build(threads)
        if layout.quantizer is None:
            return Traversal(layout.tree, None, threads, self.scratch_bytes)
        coded = layout.quantizer.prepare(queries, threads, self.scratch_bytes)
        return Traversal(coded.tree, coded, threads, self.scratch_bytes)

    def nearest(
        self, queries: np.ndarray, k: int, threads: Threads | None = None, bounds: Bounds = np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and positions, each (queries, k), of the k nearest points.

        Neighbours that are farther away than a query's bound are given as inf and -1.
        """
        if self._is_min_score(k, bounds):
            distances, positions = self.min_score(queries, threads)
            return distances[:, None], positions[:, None]
        distances, slots = self.nearest_slots(queries, k, threads, bounds)
        return distances, np.where(slots < 0, -1, self.positions_at(slots))

    def nearest_slots(
        self, queries: np.ndarray, k: int, threads: Threads | None = None, bounds: Bounds = np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Do as `nearest` does, but give slots in place of positions."""
        distances, slots = np.empty((len(queries), k)), np.empty((len(queries), k), np.int32)
        traversal = self.prepare(len(queries), threads)
        traversal.run(queries, nearest_jobs(k, bounds, distances, slots), nearest_bytes(k), k)
        if traversal.coded is not None:
            slots = np.where(slots < 0, slots, traversal.tree.row_of[slots])
        return distances, slots

    def kth_distance(
        self, queries: np.ndarray, k: int, threads: Threads | None = None, bounds: Bounds = np.inf
    ) -> np.ndarray:
        """Return the distance to the k-th nearest point, or inf where it is beyond `bounds`."""
        if self._is_min_score(k, bounds):
            return self.min_score(queries, threads)[0]
        traversal = self.prepare(len(queries), threads)
        if self.layout.distinct is None:
            return _find_kth(traversal, queries, k, bounds)
        # List a few distinct neighbours and add up their copies. Most queries reach k that way.
        limits, radii = np.full(len(queries), bounds, np.float64), np.full(len(queries), np.nan)
        each_once, counts = self.layout.distinct
        wanted = min(2 * k * len(each_once) // len(self) + 8, k, len(each_once))
        if wanted <= MAX_DISTINCT:
            distinct = Index(each_once, self.metric, self.threads, scratch_bytes=self.scratch_bytes)
            for part in slices(len(queries), self.scratch_bytes // (32 * wanted)):
                found, slots = distinct.nearest_slots(queries[part], wanted, threads, limits[part])
                # A place that is empty, being beyond the bound, ends the count at infinity.
                reached = np.cumsum(np.where(slots < 0, k, counts[slots]), axis=1) >= k
                kth = found[np.arange(len(slots)), reached.argmax(axis=1)]
                radii[part] = np.where(reached[:, -1], kth, np.nan)
        rest = np.flatnonzero(np.isnan(radii))
        if len(rest):
            radii[rest] = _find_kth(traversal, queries[rest], k, limits[rest])
        return radii

    def min_score(
        self, queries: np.ndarray, threads: Threads | None = None, enough: float = -np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's smallest distance + radius, and the number of the point that has it.

        The search may stop at any point that scores at most `enough`, so only higher scores are
        sure to be the smallest. An empty index gives inf and -1.
        """
        if not len(self):
            return np.full(len(queries), np.inf), np.full(len(queries), -1, np.int64)
        traversal = self.prepare(len(queries), threads)
        radii = self._get_slot_radii(traversal.tree)
        shortlists = None
        if enough > -np.inf:
            shortlists = self._get_shortlists(traversal, radii.exact, len(queries))
        if shortlists is None:
            return _score_by_search(traversal, radii, queries, enough)
        scores, winners = _score_by_shortlists(shortlists, queries, enough, traversal.threads)
        rest = np.flatnonzero(winners < 0)
        if len(rest):
            scores[rest], winners[rest] = _score_by_search(traversal, radii, queries[rest], enough)
        return scores, winners

    def _is_min_score(self, k: int, bounds: Bounds) -> bool:
        """Return whether `min_score` gives the same answer, and sooner, as it keeps no lists.

        A partition does without it, since its budget has no room for radii.
        """
        is_plain = self._radii is None and not isinstance(self._given, Layout)
        return k == 1 and is_plain and bool(np.all(bounds == np.inf))

    def _get_slot_radii(self, tree: Tree) -> "_SlotRadii":
        slot_radii = self._slot_radii
        # Wide rows are put in a new order once enough queries have come, and the radii must follow.
        if slot_radii is None or slot_radii.row_of is not tree.row_of:
            radii = np.zeros(tree.size) if self._radii is None else self._radii[tree.row_of]
            slot_radii = self._slot_radii = _lay_out_radii(radii, tree)
        return slot_radii

    def _get_shortlists(
        self, traversal: Traversal, radii: np.ndarray, queries: int
    ) -> Shortlists | None:
        """Return the shortlists, once enough queries have come to repay making them."""
        self._early_exit_queries += queries
        if self._shortlists is None and traversal.coded is None:
            cells = _count_cells(traversal.tree)
            if cells and self._early_exit_queries >= QUERIES_PER_CELL * cells:
                self._shortlists = _build_shortlists(self, radii, cells, traversal.threads)
        return self._shortlists


def nearest_jobs(
    k: int, bounds: Bounds, distances: np.ndarray, slots: np.ndarray | None = None
) -> Callable[[int], Nearest]:
    """Return a maker of jobs that fill `distances` and `slots`, or else only the k-th distance."""
    limits = frozen(np.full(len(distances), bounds, np.float64))
    length, bins = list_length(k), min(max(k, 32), 256)
    return lambda query_slots: Nearest(
        k,
        limits,
        distances,
        np.empty((len(distances), 0), np.int32) if slots is None else slots,
        np.empty(query_slots, TALLY),
        np.empty((query_slots, bins), np.int32),
        np.empty((query_slots, length), np.float32),
        np.empty((query_slots, length), np.int32),
        np.empty(length),
    )


def nearest_bytes(k: int) -> int:
    """Return the scratch space that one query for k neighbours takes."""
    return 16 * list_length(k) + 1100


def _find_kth(traversal: Traversal, queries: np.ndarray, k: int, bounds: Bounds) -> np.ndarray:
    distances = np.empty((len(queries), 1))
    traversal.run(queries, nearest_jobs(k, bounds, distances), nearest_bytes(k), k)
    return distances[:, 0]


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


def _score_by_search(
    traversal: Traversal, radii: _SlotRadii, queries: np.ndarray, enough: float
) -> tuple[np.ndarray, np.ndarray]:
    scores, winners = np.empty(len(queries)), np.empty(len(queries), np.int64)
    arrays = (radii.smallest, radii.exact, radii.floors, radii.node_floors, scores, winners)
    traversal.run(queries, lambda _: Least(*arrays, np.empty(LEAF, np.float32), float(enough)), k=1)
    return scores, winners


# Shortlists speed up `predict`, where most rows are normal and any ball that holds a row will do.
# Space is cut into cells, and each cell lists the balls that are most likely to hold its rows.


def _count_cells(tree: Tree) -> int:
    """Return the number of cells, a power of two, or 0 where shortlists would not help."""
    width = len(tree.origin)
    if tree.metric != EUCLIDEAN or width > MAX_SHORTLIST_WIDTH:
        return 0
    cell_bytes = 4 * SHORTLIST_LENGTH * (width + 1)
    max_cells = min(tree.size // BALLS_PER_CELL, MAX_SHORTLIST_BYTES // cell_bytes)
    return 1 << (max_cells.bit_length() - 1) if max_cells >= 8 else 0


def _build_shortlists(index: Index, radii: np.ndarray, cells: int, threads: Threads) -> Shortlists:
    tree, k = index.layout.tree, min(SHORTLIST_CANDIDATES, len(index))
    # Slots follow the layout of the rows, so evenly spaced ones are spread as they all are.
    spaced = np.linspace(0, tree.size - 1, cells * BALLS_PER_CELL).astype(np.int64)
    axes, cuts, middles = _cut_into_cells(index.points_at(spaced), cells)
    listed = np.empty((cells, SHORTLIST_LENGTH), np.int64)
    for part in slices(cells, CELLS_AT_ONCE):
        distances, near = index.nearest_slots(middles[part], k, threads)
        best = np.argsort(distances + radii[near])[:, :SHORTLIST_LENGTH]
        listed[part] = np.take_along_axis(near, best, axis=1)
    slots, members = np.unique(listed, return_inverse=True)
    centres, members = index.points_at(slots), members.reshape(cells, -1, LANES)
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
        batch = as_float64(queries[part])
        framed = np.empty((TOGETHER, queries.shape[1]), np.float32)
        try_shortlists(shortlists, batch, float(enough), framed, scores[part], winners[part])

    threads.map(score_part, slices(len(queries), QUERIES_AT_ONCE))
    return scores, winners
