"""Proven bounds between the float32 filter and the defining distance.

The filter's *value* for a query q and a row x is their distance in the tree's frame, squared if
Euclidean. With u = 2**-24, w columns and D the true distance in that frame, it errs in three ways:

- Rounding q and x to float32 moves them by at most u|q| and u|x| <= u(|q| + D). `shift` covers the
  part in |q|, along with underflow in either precision.
- Summing w direct differences has a relative error below (w + 2)u.
- The dot-product form errs by less than (w + 3)u(|q| + |x|)**2 <= (w + 3)u(7|q|**2 + 7D**2 / 3).
  `noise` covers the part in |q|.

`relative_error` covers all the parts in D, and the rounding of these bounds themselves. No term
depends on other rows, so an outlier widens nobody's margin but its own.
"""

import math
from typing import NamedTuple

import numpy as np

from pdd_stream.kernels.jit import inline, routine
from pdd_stream.kernels.tree import EUCLIDEAN, MANHATTAN, Tree

ROUNDOFF = 2.0**-24
# Panels stay below 2**40, so with queries below this no sum of squares overflows float32.
LARGEST_QUERY = 2.0**50
# A float64 test `d + r <= limit` can differ from `d <= limit - r` by this share of the limit.
SUM_ROUNDING = 1e-15

PROBE = np.dtype(
    [
        ("query", np.int64),  # which query the lane is serving
        ("shift", np.float64),
        ("noise", np.float64),
        ("norm", np.float32),  # the query's squared length in the frame
        ("outer", np.float32),  # a row whose value is above this is of no interest
        ("inner", np.float32),  # a row whose value is below this needs no exact test
    ],
    align=True,
)


class Work(NamedTuple):
    """One thread's scratch space. A *lane* holds one of the queries that are searched together."""

    probes: np.ndarray  # (lanes,) PROBE
    queries: np.ndarray  # (lanes, width) float32, in the tree's frame
    values: np.ndarray  # (TILE, LEAF) float32, for the leaf in hand
    tile: np.ndarray  # (width, TILE) float32 for each group of lanes, flattened
    near: np.ndarray  # (depth, LANES) float32: lower bounds on the children along the path
    path: np.ndarray  # (depth, 3) int64: node, children left to visit, children enclosed


@inline
def relative_error(tree: Tree) -> float:
    return (3.0 * len(tree.origin) + 24.0) * ROUNDOFF


@routine
def aim(tree: Tree, point: np.ndarray, query: np.ndarray, probe: np.void) -> None:
    """Write `point` in the tree's frame to `query`, and its margins to `probe`."""
    width = len(point)
    squares = lengths = 0.0
    rounded = len(tree.rows32) + len(tree.rows64) > 0
    for column in range(width):
        moved = (point[column] - tree.origin[column]) * tree.scale
        query[column] = min(max(moved, -LARGEST_QUERY), LARGEST_QUERY)
        kept = np.float64(query[column])
        rounded |= kept != moved
        squares += kept * kept
        lengths += abs(kept)
    length = lengths if tree.metric == MANHATTAN else math.sqrt(squares)
    probe["norm"] = squares
    probe["shift"] = width * (1e-18 + 1e-155 * tree.scale) + rounded * 2.5 * ROUNDOFF * length
    probe["noise"] = 7.5 * (width + 8) * ROUNDOFF * squares if len(tree.norms) else 0.0
    if lengths >= LARGEST_QUERY or relative_error(tree) > 0.25:
        probe["shift"] = np.inf  # the filter can tell nothing, so every row is tested exactly


@inline
def reach(tree: Tree, probe: np.void, limit: float) -> float:
    """The farthest, in the frame, that a rounded row within `limit` can be from the query."""
    return max(limit, 0.0) * tree.scale * (1 + 4 * ROUNDOFF) + probe["shift"]


@inline
def outer_value(tree: Tree, probe: np.void, limit: float) -> float:
    """Every row at a distance of at most `limit` has at most this value."""
    far = reach(tree, probe, limit)
    value = far * far if tree.metric == EUCLIDEAN else far
    return value * (1 + relative_error(tree)) + probe["noise"]


@inline
def inner_value(tree: Tree, probe: np.void, limit: float) -> float:
    """Every row with a value below this is at a distance below `limit`."""
    near = limit * tree.scale * (1 - 4 * ROUNDOFF) - probe["shift"]
    if not near > 0:
        return -np.inf
    value = near * near if tree.metric == EUCLIDEAN else near
    return value * (1 - relative_error(tree)) - probe["noise"]


@inline
def most_distance(tree: Tree, probe: np.void, value: float) -> float:
    """No row with at most this value is farther away."""
    value = max(value + probe["noise"], 0.0) / (1 - relative_error(tree))
    far = math.sqrt(value) if tree.metric == EUCLIDEAN else value
    return (far + probe["shift"]) * (1 + 4 * ROUNDOFF) / tree.scale


@inline
def least_distance(tree: Tree, probe: np.void, value: float) -> float:
    """No row with at least this value is closer."""
    value = max(value - probe["noise"], 0.0) / (1 + relative_error(tree))
    near = math.sqrt(value) if tree.metric == EUCLIDEAN else value
    return max(near - probe["shift"], 0.0) * (1 - 4 * ROUNDOFF) / tree.scale
