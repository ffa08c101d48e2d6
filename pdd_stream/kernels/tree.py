"""The layout that all searches run on, and the distance that defines every result."""

import math
from typing import NamedTuple

import numpy as np

from pdd_stream.kernels.jit import inline, kernel, routine
from pdd_stream.kernels.lanes import LANES
from pdd_stream.kernels.structs import struct

EUCLIDEAN, MANHATTAN, CHEBYSHEV = 0, 1, 2

# A leaf is one word of a bitmap, and four panels of SIMD width.
LEAF = 64
PANELS = LEAF // LANES


@struct
class Tree(NamedTuple):
    """Rows in leaves under a 16-way tree of boxes. With no levels it is a plain scan.

    A *slot* is a row's place in leaf order. The last leaf is padded with copies of its last row.
    The panels hold `(row - origin) * scale` in float32, and only filter. Exact values are in
    `rows32` or `rows64`; if both are empty, the panels lost nothing and serve for that too.
    A *scaled* tree has boxes, is Euclidean, and saves the room of `rows64`: its panels and boxes
    hold float32 values, of which each row is `(value - centre) / divisor` in float64.
    A tree for the staged scan has no panels, and one level of boxes on its leading axes or none.
    """

    metric: int
    size: int
    scale: float
    coding_error: float  # how far coding can move a row, as a share of its length; 0 for panels
    origin: np.ndarray  # (width,) float64
    panels: np.ndarray  # (leaves * PANELS, width, LANES) float32
    norms: np.ndarray  # (leaves * LEAF,) float32 squared lengths; only for a Euclidean scan
    boxes: np.ndarray  # (nodes, 2, width, LANES) float32: the corners of each node's children
    levels: np.ndarray  # (depth + 1,) int64: the first node of each level, leaves' parents first
    row_of: np.ndarray  # (size,) int32: slot to row; rows are in the order of their positions
    rows32: np.ndarray  # (size or 0, width)
    rows64: np.ndarray  # (size or 0, width)
    divisors: np.ndarray  # (size or 0,) float64: if there are any, a row is `rows32` over its own
    scaling: np.ndarray  # (2 or 0, width) float64: the centres and the divisors of a scaled tree
    weights: np.ndarray  # (width or 0,) float32: one over each of those divisors


@inline
def scaled(tree: Tree, value: float, column: int) -> float:
    """The exact coordinate that a value of a scaled tree stands for."""
    return (np.float64(value) - tree.scaling[0, column]) / tree.scaling[1, column]


@inline
def _panel_value(tree: Tree, slot: int, column: int) -> float:
    return tree.panels[np.uint64(slot >> 4), np.uint64(column), np.uint64(slot & (LANES - 1))]


@routine
def fetch(tree: Tree, slot: int, point: np.ndarray) -> None:
    """Fill `point` with the exact row at `slot`."""
    if len(tree.rows64):
        for column, value in enumerate(tree.rows64[tree.row_of[slot]]):
            point[column] = value
    elif len(tree.rows32):
        divisor = tree.divisors[tree.row_of[slot]] if len(tree.divisors) else 1.0
        for column, narrow in enumerate(tree.rows32[tree.row_of[slot]]):
            point[column] = narrow / divisor
    else:
        for column in range(len(point)):
            narrow = _panel_value(tree, slot, column)
            point[column] = scaled(tree, narrow, column) if len(tree.weights) else narrow


@inline
def _include(metric: int, total: float, gap: float) -> float:
    if metric == EUCLIDEAN:
        return total + gap * gap
    return total + gap if metric == MANHATTAN else max(total, gap)


@inline
def folded_gaps(metric: int, point: np.ndarray, row: np.ndarray, divisor: float) -> float:
    total = 0.0
    for column in range(len(point)):
        total = _include(metric, total, abs(point[column] - np.float64(row[column]) / divisor))
    return total


@routine
def distance(tree: Tree, slot: int, point: np.ndarray) -> float:
    """The defining distance: direct differences in float64, summed in column order."""
    if len(tree.rows64):
        total = folded_gaps(tree.metric, point, tree.rows64[tree.row_of[slot]], 1.0)
    elif len(tree.weights):
        total = 0.0
        for column in range(len(point)):
            gap = point[column] - scaled(tree, _panel_value(tree, slot, column), column)
            total += gap * gap
    elif len(tree.divisors):
        row = tree.row_of[slot]
        total = folded_gaps(np.int64(EUCLIDEAN), point, tree.rows32[row], tree.divisors[row])
    elif len(tree.rows32):
        total = folded_gaps(tree.metric, point, tree.rows32[tree.row_of[slot]], 1.0)
    else:
        total = folded_gaps(tree.metric, point, tree.panels[slot >> 4, :, slot & (LANES - 1)], 1.0)
    return math.sqrt(total) if tree.metric == EUCLIDEAN else total


@inline
def low_bits(count: int) -> int:
    """A word with its lowest `count` bits set; any count from 64 up sets them all."""
    return -1 if count >= LEAF else ~(-1 << count)


@kernel
def gather(tree: Tree, slots: np.ndarray, points: np.ndarray) -> None:
    """Fill `points` with the exact rows at `slots`."""
    for number in range(len(slots)):
        fetch(tree, slots[number], points[number])


@kernel
def box_distances(metric: int, points: np.ndarray, box: np.ndarray, gaps: np.ndarray) -> None:
    """Fill `gaps` with `distance` to the nearest point of `box` (2, width).

    Rounding is monotone, so no row in the box has a smaller defining distance.
    """
    for number in range(len(points)):
        total = 0.0
        for column in range(points.shape[1]):
            value = points[number, column]
            total = _include(
                metric, total, max(box[0, column] - value, value - box[1, column], 0.0)
            )
        gaps[number] = math.sqrt(total) if metric == EUCLIDEAN else total
