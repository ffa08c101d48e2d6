"""A partition: some training rows as a tree, with their positions."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pdd_stream.kernels import building
from pdd_stream.kernels.lanes import LANES
from pdd_stream.kernels.tree import (
    CHEBYSHEV,
    EUCLIDEAN,
    LEAF,
    MANHATTAN,
    PANELS,
    Tree,
    box_distances,
    gather,
)
from pdd_stream.runtime.threads import Threads
from pdd_stream.store.arrays import aligned_empty, by_type, frozen
from pdd_stream.store.copies import Kinds, few_distinct, grouped
from pdd_stream.store.ordering import arrange
from pdd_stream.store.wide.index import WideIndex, is_wide

METRIC_CODES = {
    "euclidean": EUCLIDEAN,
    "angular": EUCLIDEAN,
    "manhattan": MANHATTAN,
    "chebyshev": CHEBYSHEV,
}
# Panel values whose peak is in this range can be squared and summed in float32 as they are.
SAFE_PEAKS = (2.0**-10, 2.0**40)
DISTINCT_IN_LEAF = 4


@dataclass(frozen=True, eq=False)
class Partition:
    """`positions` holds each row's position, ascending; or the first, if they are consecutive.

    With a `wide` index, `tree` only holds the exact rows. Their slots stay in their own order,
    whatever order the index has, so that no draw depends on how a rotation was rounded.
    """

    tree: Tree
    positions: np.ndarray | int
    wide: WideIndex | None = None
    # If the rows are mostly copies: the distinct ones, and how many rows each slot stands for.
    copies: "tuple[Partition, np.ndarray] | None" = None

    def __len__(self) -> int:
        return self.tree.size

    @property
    def leaves(self) -> int:
        return -(-self.tree.size // LEAF)

    @property
    def has_boxes(self) -> bool:
        return len(self.tree.boxes) > 0

    def points_at(self, slots: np.ndarray, dtype: DTypeLike = np.float64) -> np.ndarray:
        points = np.empty((len(slots), len(self.tree.origin)), dtype)
        gather(self.tree, np.require(slots, np.int64, ["C", "W"]), points)
        return points

    def positions_at(self, slots: np.ndarray) -> np.ndarray:
        rows = self.tree.row_of[slots].astype(np.int64)
        return rows + self.positions if isinstance(self.positions, int) else self.positions[rows]

    def rows_at(self, positions: np.ndarray) -> np.ndarray:
        """The numbers of the rows that have these positions."""
        if isinstance(self.positions, int):
            return positions - self.positions
        return np.searchsorted(self.positions, positions)

    def box(self) -> np.ndarray:
        """Corners (2, width) around all the rows."""
        tree = self.tree
        rows = tree.rows64 if len(tree.rows64) else tree.rows32
        if len(rows):
            return np.array([rows.min(axis=0), rows.max(axis=0)], np.float64)
        return np.array([tree.boxes[-1, 0].min(axis=1), tree.boxes[-1, 1].max(axis=1)], np.float64)

    def slots_of_rows(self) -> np.ndarray:
        slots = np.empty(len(self), np.int32)
        slots[self.tree.row_of] = np.arange(len(self), dtype=np.int32)
        return slots


def build_partition(
    points: np.ndarray, positions: np.ndarray | int, metric: str, boxes: bool, threads: Threads
) -> Partition:
    """Index at least one float32 or float64 point, under `boxes` or for a scan."""
    points = frozen(points)
    size, width = points.shape
    code = METRIC_CODES[metric]
    if code == EUCLIDEAN and not boxes and is_wide(size, width):
        return wide_partition(points, np.empty(0), positions)
    if boxes and (kinds := few_distinct(points, threads)):
        return _of_copies(points, positions, code, kinds, threads)
    order = arrange(points, threads) if boxes else np.arange(size, dtype=np.int32)
    return Partition(_tree(points, order, code, boxes, threads), positions)


def _of_copies(
    points: np.ndarray, positions: np.ndarray | int, code: int, kinds: Kinds, threads: Threads
) -> Partition:
    """Only the distinct rows are sorted, and finely, since a leaf holds few of them."""
    originals, which = kinds
    few = frozen(points.take(originals, axis=0))
    order = arrange(few, threads, DISTINCT_IN_LEAF)
    counts, starts = np.bincount(which)[order], np.empty(len(few), np.int64)
    starts[order] = np.cumsum(counts) - counts
    tree = _tree(few, np.repeat(order, counts), code, True, threads)
    rows32, rows64 = by_type(points if len(tree.rows32) + len(tree.rows64) else points[:0])
    tree = tree._replace(row_of=frozen(grouped(which, starts)), rows32=rows32, rows64=rows64)
    each_once = Partition(_tree(few, order, code, True, threads), 0)
    return Partition(tree, positions, copies=(each_once, counts))


def _tree(points: np.ndarray, order: np.ndarray, code: int, boxes: bool, threads: Threads) -> Tree:
    """The tree that has the points in its slots as `order` numbers them."""
    size, width, order = len(order), points.shape[1], frozen(order)
    leaves = -(-size // LEAF)
    uses_products = code == EUCLIDEAN and not boxes
    levels = _levels(leaves) if boxes else np.zeros(1, np.int64)
    panels = aligned_empty((leaves * PANELS, width, LANES))
    norms = aligned_empty((leaves * LEAF if uses_products else 0,))
    corners = aligned_empty((int(levels[-1]), 2, width, LANES))
    corners[:, 0], corners[:, 1] = np.inf, -np.inf

    # Direct differences of float32 rows need no centring, and then the panels are exact.
    lossless = points.dtype == np.float32 and not uses_products
    origin = np.zeros(width)
    if not lossless:
        sample = np.sort(points[:: len(points) // 15 + 1], axis=0)
        origin[:] = sample[len(sample) // 2]

    def fill(scale: float) -> float:
        def fill_leaves(part: slice) -> float:
            first, last = part.start * PANELS, part.stop * PANELS
            building.pack(points, order, origin, scale, panels, first, last)
            return building.measure(panels, norms, corners, part.start, part.stop)

        least = 2**16 // (width * LEAF) + 1
        return max(threads.map(fill_leaves, threads.split(leaves, least, 8 * least)))

    scale = 1.0
    if not SAFE_PEAKS[0] <= fill(scale) <= SAFE_PEAKS[1]:
        peak = max((points.max(axis=0) - origin).max(), (origin - points.min(axis=0)).max())
        if peak > 0:
            scale, lossless = math.ldexp(1.0, min(30 - math.frexp(peak)[1], 500)), False
            fill(scale)
    fill_upper_levels(corners[:, 0], levels, np.minimum)
    fill_upper_levels(corners[:, 1], levels, np.maximum)

    exact = by_type(points[:0] if lossless else points)
    arrays = (origin, panels, norms, corners, levels, order, *exact, np.empty(0))
    return Tree(code, size, scale, 0.0, *map(frozen, arrays))


def wide_partition(
    rows: np.ndarray, divisors: np.ndarray, positions: np.ndarray | int
) -> Partition:
    """Wide Euclidean points: `rows`, each over its divisor if there are any."""
    size, width = rows.shape
    empty = [np.empty((0,) * dimensions, np.float32) for dimensions in (3, 1, 4)]
    order = np.arange(size, dtype=np.int32)
    arrays: list[np.ndarray] = [np.zeros(width), *empty, np.zeros(1, np.int64), order]
    arrays += [*by_type(rows), divisors]
    tree = Tree(EUCLIDEAN, size, 1.0, 0.0, *map(frozen, arrays))
    return Partition(tree, positions, WideIndex(tree))


def fill_upper_levels(nodes: np.ndarray, levels: np.ndarray, fold: np.ufunc) -> None:
    """Fold each node's children, along the last axis of `nodes`, into its place in its parent."""
    for below, above in pairwise(levels[:-1]):
        children = np.arange(above - below)
        # NumPy folds along a first axis many times as fast as along a short last one.
        lanes = np.ascontiguousarray(np.moveaxis(nodes[below:above], -1, 0))
        nodes[above + children // LANES, ..., children % LANES] = fold.reduce(lanes)


def distances_to_box(points: np.ndarray, box: ArrayLike, metric: str) -> np.ndarray:
    """A lower bound on each point's distance to any row in `box`: its two corners, (2, width)."""
    gaps = np.empty(len(points))
    corners = np.array(box, np.float64)
    box_distances(METRIC_CODES[metric], frozen(np.ascontiguousarray(points)), corners, gaps)
    return gaps


def narrowest(points: np.ndarray) -> np.ndarray:
    """The points as float32 if that rounds nothing."""
    return points.astype(np.float32, copy=False) if fits_float32(points) else points


def fits_float32(points: np.ndarray) -> bool:
    return points.dtype == np.float32 or building.fits_float32(frozen(points.reshape(-1)))


def _levels(leaves: int) -> np.ndarray:
    counts = [0, -(-leaves // LANES)]
    while counts[-1] > 1:
        counts.append(-(-counts[-1] // LANES))
    return np.cumsum(counts)
