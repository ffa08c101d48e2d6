"""Finding a ball that holds a query without a search, by trying the few that suit its cell.

The float32 values here only choose which ball to try. The defining distance decides, so they need
no margins: a poor choice costs a search, and never changes a result.
"""

import math
from typing import NamedTuple

import numpy as np

from pdd_stream.kernels.jit import inline, kernel
from pdd_stream.kernels.lanes import (
    LANES,
    add,
    at_most,
    broadcast,
    first_bit,
    load,
    multiply_add,
    prefetch,
    splat,
    square_root,
    subtract,
)
from pdd_stream.kernels.structs import struct
from pdd_stream.kernels.tree import EUCLIDEAN, folded_gaps

# Descents are independent, so the processor overlaps those that take a level together.
TOGETHER = 32


@struct
class Shortlists(NamedTuple):
    """A complete binary tree, whose node n has the children 2n and 2n + 1, with lists as leaves."""

    axes: np.ndarray  # (cells,) uint8: the column that each node cuts
    cuts: np.ndarray  # (cells,) float64
    origin: np.ndarray  # (width,) float64
    scale: float
    panels: np.ndarray  # (cells, panels, width + 1, LANES) float32: centres in that frame, radii
    members: np.ndarray  # (cells, panels, LANES) int32: places in the next three
    centres: np.ndarray  # (balls, width) float64
    radii: np.ndarray  # (balls,) float64
    numbers: np.ndarray  # (balls,) int64


@inline
def _descend(lists: Shortlists, points: np.ndarray, nodes: np.ndarray) -> None:
    # Unsigned indexes are not checked for counting from the end, which halves the work.
    axes, cuts = lists.axes, lists.cuts
    for number in range(np.uint64(len(points))):
        nodes[number] = 1
    while nodes[0] < len(cuts):
        for number in range(np.uint64(len(points))):
            node = np.uint64(nodes[number])
            nodes[number] = 2 * nodes[number] + (points[number, axes[node]] >= cuts[node])


@inline
def _promising(lists: Shortlists, framed: np.ndarray, start: int, cell: int, limit: float) -> int:
    """The first ball of the cell's list that seems to hold the point at `start`, or -1."""
    panels, width = lists.panels.shape[1], len(lists.origin)
    for panel in range(panels):
        at = (cell * panels + panel) * (width + 1) * LANES
        squares = splat(0.0)
        for column in range(width):
            gaps = subtract(
                load(lists.panels, at + column * LANES), broadcast(framed, start + column)
            )
            squares = multiply_add(gaps, gaps, squares)
        guesses = add(square_root(squares), load(lists.panels, at + width * LANES))
        hits = at_most(guesses, splat(limit))
        if hits:
            return lists.members[np.uint64(cell), np.uint64(panel), np.uint64(first_bit(hits))]
    return -1


@kernel
def try_shortlists(
    lists: Shortlists,
    points: np.ndarray,
    enough: float,
    framed: np.ndarray,
    scores: np.ndarray,
    winners: np.ndarray,
) -> None:
    """Give each point a d + r of at most `enough` and that ball's number, or else the winner -1.

    `framed` is scratch space, (TOGETHER, width) float32.
    """
    cells, width, origin, scale = len(lists.cuts), points.shape[1], lists.origin, lists.scale
    stride = lists.panels.shape[1] * (width + 1) * LANES
    for first in range(0, len(points), TOGETHER):
        some, found = points[first : first + TOGETHER], winners[first : first + TOGETHER]
        _descend(lists, some, found)
        for number in range(len(some)):
            for column in range(width):
                prefetch(lists.panels, (found[number] - cells) * stride + column * LANES)
                framed[number, column] = (some[number, column] - origin[column]) * scale
        for number in range(len(some)):
            cell = found[number] - cells
            found[number] = _promising(lists, framed, number * width, cell, enough * scale)
            prefetch(lists.centres, found[number] * width)
        for number in range(len(some)):
            if found[number] >= 0:
                ball = np.uint64(found[number])
                square = folded_gaps(EUCLIDEAN, some[number], lists.centres[ball], 1.0)
                score = math.sqrt(square) + lists.radii[ball]
                scores[first + number] = score
                found[number] = lists.numbers[ball] if score <= enough else -1
