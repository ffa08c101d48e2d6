"""Laying points out as the `Tree` that the kernels search.

A tree keeps its rows in *slots*, 64 to a leaf. Each leaf has a float32 copy of its rows, in
*panels*, by which most rows are ruled out before any exact distance is taken. If near rows share a
leaf, the leaves also get bounding boxes, and a search walks those instead of scanning every leaf.
"""

import math
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from pdd_stream.kernels import building
from pdd_stream.kernels.lanes import LANES
from pdd_stream.kernels.margins import LARGEST_QUERY
from pdd_stream.kernels.tree import (
    CHEBYSHEV,
    EUCLIDEAN,
    LEAF,
    MANHATTAN,
    PANELS,
    Tree,
    box_distances,
)
from pdd_stream.runtime.parallel import Threads

METRIC_CODES = {
    "euclidean": EUCLIDEAN,
    "angular": EUCLIDEAN,
    "manhattan": MANHATTAN,
    "chebyshev": CHEBYSHEV,
}
# Panel values whose peak is in this range can be squared and summed in float32 as they are.
MIN_SAFE_PEAK, MAX_SAFE_PEAK = 2.0**-10, 2.0**40


def build_tree(
    points: np.ndarray, order: np.ndarray, metric: str, boxes: bool, threads: Threads
) -> Tree:
    """Build the tree whose slot i holds `points[order[i]]`, with boxes or for a scan."""
    size, width, order = len(order), points.shape[1], frozen(order)
    leaves = -(-size // LEAF)
    uses_products = METRIC_CODES[metric] == EUCLIDEAN and not boxes
    levels = _find_level_starts(leaves) if boxes else np.zeros(1, np.int64)
    panels = aligned_empty((leaves * PANELS, width, LANES))
    norms = aligned_empty((leaves * LEAF if uses_products else 0,))
    corners = aligned_empty((int(levels[-1]), 2, width, LANES))
    corners[:, 0], corners[:, 1] = np.inf, -np.inf

    # Direct differences of float32 rows need no centring, and then the panels are exact.
    lossless = points.dtype == np.float32 and not uses_products
    sample, origin = points[:: len(points) // 15 + 1], np.zeros(width)
    if not lossless:
        origin[:] = np.sort(sample, axis=0)[len(sample) // 2]

    def fill_panels(scale: float, clip: bool = False) -> float:
        """Fill the panels and the leaves' boxes, and return the largest magnitude in them."""

        def fill_leaves(part: slice) -> float:
            first, last = part.start * PANELS, part.stop * PANELS
            building.pack(points, order, origin, scale, panels, first, last)
            if clip:
                panels[first:last].clip(-LARGEST_QUERY, LARGEST_QUERY, out=panels[first:last])
            return building.measure(panels, norms, corners, part.start, part.stop)

        min_leaves = 2**16 // (width * LEAF) + 1
        return max(threads.map(fill_leaves, threads.split(leaves, min_leaves, 8 * min_leaves)))

    scale = 1.0
    if not MIN_SAFE_PEAK <= fill_panels(scale) <= MAX_SAFE_PEAK:
        peak = max((points.max(axis=0) - origin).max(), (origin - points.min(axis=0)).max())
        if peak > 0:
            scale, lossless = max(scale_to(peak, 30), find_min_scale(sample - origin)), False
            fill_panels(scale, clip=True)
    fill_upper_levels(corners[:, 0], levels, np.minimum)
    fill_upper_levels(corners[:, 1], levels, np.maximum)

    exact = split_by_type(points[:0] if lossless else points)
    arrays = (origin, panels, norms, corners, levels, order, *exact, np.empty(0), *UNSCALED)
    return Tree(METRIC_CODES[metric], size, scale, 0.0, *map(frozen, arrays))


def scale_to(value: float, exponent: int) -> float:
    """Return the power of two that brings `value` to just below `2**exponent`."""
    return math.ldexp(1.0, min(exponent - math.frexp(value)[1], 500))


def find_min_scale(offsets: np.ndarray) -> float:
    """Return the smallest scale at which float32 still tells ordinary rows apart.

    `offsets` are those of a few rows from the origin. Rows that overflow at this scale are
    clipped, since making room for them would leave the filter blind to all the others.
    """
    sizes = np.abs(offsets[offsets != 0])
    return scale_to(float(np.quantile(sizes, 0.5, method="lower")), -30) if len(sizes) else 0.0


def _find_level_starts(leaves: int) -> np.ndarray:
    counts = [0, -(-leaves // LANES)]
    while counts[-1] > 1:
        counts.append(-(-counts[-1] // LANES))
    return np.cumsum(counts)


def fill_upper_levels(nodes: np.ndarray, levels: np.ndarray, fold: np.ufunc) -> None:
    """Fold each node's children, along the last axis of `nodes`, into its place in its parent."""
    for below, above in pairwise(levels[:-1]):
        children = np.arange(above - below)
        # NumPy folds along a first axis many times as fast as along a short last one.
        lanes = np.ascontiguousarray(np.moveaxis(nodes[below:above], -1, 0))
        nodes[above + children // LANES, ..., children % LANES] = fold.reduce(lanes)


def sort_into_leaves(points: np.ndarray, threads: Threads, leaf: int = LEAF) -> np.ndarray:
    """Return the rows' numbers in an order in which each `leaf` of them lie close together."""
    size, width = points.shape
    order = np.arange(size, dtype=np.int32)
    shared = order, np.empty(size, np.int32), np.empty(size, np.uint8)
    longest_task = min(max(size // (4 * threads.count), 2**14), 2**20)
    rows = building.TypedRows(*split_by_type(points))

    # A split depends only on the rows in its span, so the number of threads changes nothing.
    def split(span: range) -> list[range]:
        sorter = building.Sorter(
            *shared,
            np.empty(building.BINS, np.int64),
            np.empty((building.MAX_CUTS, 2), np.int64),
            np.empty((4, width)),
            np.empty((32 * building.MAX_CUTS, 2), np.int64),
            leaf,
        )
        step = building.arrange(rows, sorter, span.start, span.stop, len(span) > longest_task)
        return [span[start : start + step] for start in range(0, len(span), step)] if step else []

    spans = [range(size)]
    while spans:
        spans = [part for parts in threads.map(split, spans) for part in parts]
    return order


def distances_to_box(points: np.ndarray, box: ArrayLike, metric: str) -> np.ndarray:
    """Return a lower bound on each point's distance to any row between two corners (2, width)."""
    distances, corners = np.empty(len(points)), np.array(box, np.float64)
    box_distances(METRIC_CODES[metric], frozen(np.ascontiguousarray(points)), corners, distances)
    return distances


def exact_rows(tree: Tree) -> np.ndarray:
    """Return the rows that a tree was built from; none if its panels hold them exactly."""
    return tree.rows64 if len(tree.rows64) else tree.rows32


def frozen(array: np.ndarray) -> np.ndarray:
    """Return a read-only view. Numba compiles a kernel again for each mix of writable arguments."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


# The last fields of a tree that is not scaled.
UNSCALED = np.empty((0, 0)), np.empty(0, np.float32)


def split_by_type(points: np.ndarray) -> list[np.ndarray]:
    """Return a float32 and a float64 array, as kernels take rows: the points, and an empty one."""
    return [
        frozen(points if points.dtype == dtype else np.empty((0, points.shape[1]), dtype))
        for dtype in (np.float32, np.float64)
    ]


def aligned_empty(shape: tuple[int, ...]) -> np.ndarray:
    """Return an uninitialised float32 array that starts on a cache line."""
    size = math.prod(shape)
    memory = np.empty(size + LANES, np.float32)
    skip = -memory.__array_interface__["data"][0] % 64 // 4
    return memory[skip : skip + size].reshape(shape)


def narrowest(points: np.ndarray) -> np.ndarray:
    """Return the points as float32 if that rounds nothing, and otherwise as they are."""
    return points.astype(np.float32, copy=False) if fits_float32(points) else points


def fits_float32(points: np.ndarray) -> bool:
    return points.dtype == np.float32 or building.fits_float32(frozen(points.reshape(-1)))
