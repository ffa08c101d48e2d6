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

METRIC_CODES = {
    "euclidean": EUCLIDEAN,
    "angular": EUCLIDEAN,
    "manhattan": MANHATTAN,
    "chebyshev": CHEBYSHEV,
}
# Panel values whose peak is in this range can be squared and summed in float32 as they are.
SAFE_PEAKS = (2.0**-10, 2.0**40)


@dataclass(frozen=True, eq=False)
class Partition:
    """`positions` holds each row's position, ascending; or the first, if they are consecutive."""

    tree: Tree
    positions: np.ndarray | int

    def __len__(self) -> int:
        return self.tree.size

    @property
    def leaves(self) -> int:
        return len(self.tree.panels) // PANELS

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
    """Index at least one float32 or float64 point, under `boxes` or for a plain scan."""
    points = frozen(points)
    size, width = points.shape
    code, leaves = METRIC_CODES[metric], -(-size // LEAF)
    order = frozen(_arrange(points, threads) if boxes else np.arange(size, dtype=np.int32))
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
        sample = np.sort(points[:: size // 15 + 1], axis=0)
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

    rows32, rows64 = (
        points if points.dtype == dtype and not lossless else np.empty((0, width), dtype)
        for dtype in (np.float32, np.float64)
    )
    arrays = (origin, panels, norms, corners, levels, order, rows32, rows64)
    return Partition(Tree(code, size, scale, *map(frozen, arrays)), positions)


def fill_upper_levels(nodes: np.ndarray, levels: np.ndarray, fold: np.ufunc) -> None:
    """Fold each node's children, along the last axis of `nodes`, into its place in its parent."""
    for below, above in pairwise(levels[:-1]):
        children = np.arange(above - below)
        nodes[above + children // LANES, ..., children % LANES] = fold.reduce(
            nodes[below:above], axis=-1
        )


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


def frozen(array: np.ndarray) -> np.ndarray:
    """A read-only view. Numba would compile a kernel again for each mix of writable arguments."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def aligned_empty(shape: tuple[int, ...]) -> np.ndarray:
    """An uninitialised float32 array that starts on a cache line."""
    size = math.prod(shape)
    memory = np.empty(size + LANES, np.float32)
    skip = -memory.__array_interface__["data"][0] % 64 // 4
    return memory[skip : skip + size].reshape(shape)


def _levels(leaves: int) -> np.ndarray:
    counts = [0, -(-leaves // LANES)]
    while counts[-1] > 1:
        counts.append(-(-counts[-1] // LANES))
    return np.cumsum(counts)


def _arrange(points: np.ndarray, threads: Threads) -> np.ndarray:
    """The rows in leaf order. A split depends only on its range, so threads change nothing."""
    size, width = points.shape
    shared = np.arange(size, dtype=np.int32), np.empty(size, np.int32), np.empty(size, np.uint8)
    longest_task = min(max(size // (4 * threads.count), 2**14), 2**20)

    def split(span: range) -> list[range]:
        sorter = building.Sorter(
            *shared,
            np.empty(building.BINS, np.int64),
            np.empty((building.MOST_CUTS, 2), np.int64),
            np.empty((4, width)),
            np.empty((32 * building.MOST_CUTS, 2), np.int64),
        )
        step = building.arrange(points, sorter, span.start, span.stop, len(span) > longest_task)
        return [span[at : at + step] for at in range(0, len(span), step)] if step else []

    spans = [range(size)]
    while spans:
        spans = [part for parts in threads.map(split, spans) for part in parts]
    return shared[0]
