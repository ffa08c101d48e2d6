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

A scaled tree rounds no row. The query is brought to the units of its values and rounded there, and
`shift` is what that was measured to move it, with the float64 rounding of the scaling. Multiplying
each difference by its rounded weight adds 4u to the relative error, for which the dot-product
form's share of `relative_error` has room.

A row may lie so far out, as a filler of 1e30 does, that no frame holds both it and the detail of
the others. Its values are then clipped at `LARGEST_QUERY`. A query that uses the filter is within
half of that, so clipping only brings the row nearer, and lower bounds still hold. Upper bounds are
given only up to `LARGEST_SURE`, which is nearer than any clipped row.

The staged scan has the same three terms. Its value is the squared distance C**2 between the
*decoded* query and row. Coding moves a point y from its exactly rotated place by at most e|y|,
where e is `coding_error`, the sum of:

- 2u for rounding y to float32.
- (sqrt(w) + 2)u for the axes: they are orthonormal to within u, and then rounded to float32.
- sqrt(w)(CHUNK + w / CHUNK + 2)u for the rotation. Each of its w results is summed in chunks, from
  products whose absolute values add up to at most |y|.
- 0.51 sqrt(m) / LONGEST_CODE for the codes of stages of at most m columns. A stage's step is its
  length over `LONGEST_CODE`, and each code is off by half a step and the rounding of a quotient.
  By Cauchy and Schwarz, no code overflows int16 and no sum of products overflows int32.

So |C - D| <= e(|q| + |x|) <= 2e|q| + eD, which `shift` and `relative_error` cover. Products of
codes are exact. Over s stages, scaling and adding them and the lengths errs by less than
g(|q| + |x|)**2 with g = (s + 48)u, which splits as above; e includes 2g for the part in D.

Before the last stage, the product of the lengths still to come stands in for their dot product.
That can only lower C**2, and so can leaving out axes or moving a row within its box. So a row
whose partial value, or whose box's, is above `outer_value` of a limit is beyond that limit.
"""

import math
from typing import NamedTuple

import numpy as np

from pdd_stream.kernels.jit import inline, routine
from pdd_stream.kernels.structs import struct
from pdd_stream.kernels.tree import EUCLIDEAN, MANHATTAN, Tree, scaled

ROUNDOFF = 2.0**-24
# Queries and rows are clipped at this, so that no sum of squares overflows float32.
LARGEST_QUERY = 2.0**50
LARGEST_SURE = LARGEST_QUERY / 4
# A float64 test `d + r <= limit` can differ from `d <= limit - r` by this share of the limit.
SUM_ROUNDING = 1e-15
LONGEST_CODE = 32000
# A step is never smaller, so a stage whose squares underflow has small codes, not huge ones.
MIN_STEP = 1e-20
CHUNK = 64
# A coded point whose squared length is below this was not clipped.
LARGEST_NORM = 2.0**90

PROBE = np.dtype(
    [
        ("query", np.int64),  # which query the query slot is serving
        ("shift", np.float64),
        ("noise", np.float64),
        ("norm", np.float32),  # the query's squared length in the frame
        ("outer", np.float32),  # a row whose value is above this is of no interest
        ("inner", np.float32),  # a row whose value is below this needs no exact test
        ("best", np.float32),  # for `Least`: the `reach` of the best score so far
    ],
    align=True,
)


@struct
class Work(NamedTuple):
    """A thread's scratch space, with a *query slot* for each query of a batch."""

    probes: np.ndarray  # (query_slots,) PROBE
    queries: np.ndarray  # (query_slots, width) float32, in the tree's frame
    values: np.ndarray  # (TILE, LEAF) float32, for the leaf in hand
    tile: np.ndarray  # (width, TILE) float32 for each group of query_slots, flattened
    near: np.ndarray  # (depth, LANES) float32: lower bounds on the children along the path
    path: np.ndarray  # (depth, 3) int64: node, children left to visit, children enclosed
    own_row: np.ndarray  # (width,) float64: a query that is a row of the tree


@inline
def relative_error(tree: Tree) -> float:
    return (3.0 * len(tree.origin) + 24.0) * ROUNDOFF + 2.1 * tree.coding_error


def coding_error(ends: np.ndarray, rotated: bool) -> float:
    """The e of stages that end at `ends`, the first of which is 0."""
    width, longest = int(ends[-1]), int(np.diff(ends).max())
    rotation = math.sqrt(width) * (CHUNK + width / CHUNK + 3) + 2 if rotated else 0
    roundings = 2 + rotation + 2 * (len(ends) + 48)
    # The last factor covers the products of these errors.
    return (roundings * ROUNDOFF + 0.51 * math.sqrt(longest) / LONGEST_CODE) * 1.01


@inline
def _underflow(tree: Tree) -> float:
    return len(tree.origin) * (1e-18 + 1e-155 * tree.scale)


@inline
def _aim_scaled(tree: Tree, point: np.ndarray, query: np.ndarray, probe: np.void) -> None:
    moved = lengths = 0.0
    for column in range(len(point)):
        clipped = min(max(point[column], -LARGEST_QUERY), LARGEST_QUERY)
        query[column] = clipped * tree.scaling[1, column] + tree.scaling[0, column]
        moved += abs(scaled(tree, query[column], column) - point[column])
        lengths += abs(point[column])
    probe["shift"] = _underflow(tree) + 1.01 * moved + SUM_ROUNDING * lengths
    probe["noise"] = 0.0
    if lengths >= LARGEST_QUERY / 2:
        probe["shift"] = np.inf


@routine
def aim(tree: Tree, point: np.ndarray, query: np.ndarray, probe: np.void) -> None:
    """Write `point` in the tree's frame to `query`, and its margins to `probe`."""
    if len(tree.weights):
        _aim_scaled(tree, point, query, probe)
        return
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
    probe["shift"] = _underflow(tree) + rounded * 2.5 * ROUNDOFF * length
    probe["noise"] = 7.5 * (width + 8) * ROUNDOFF * squares if len(tree.norms) else 0.0
    if lengths >= LARGEST_QUERY / 2 or relative_error(tree) > 0.25:
        probe["shift"] = np.inf  # the filter can tell nothing, so every row is tested exactly


@inline
def aim_coded(tree: Tree, norm: float, stages: int, probe: np.void) -> None:
    """Write to `probe` the margins of a query whose decoded squared length is `norm`."""
    probe["norm"] = norm
    probe["shift"] = _underflow(tree) + 2.02 * tree.coding_error * math.sqrt(norm)
    probe["noise"] = 7.5 * (stages + 48) * ROUNDOFF * norm + stages * 1e-36
    if norm >= LARGEST_NORM:
        probe["shift"] = np.inf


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
    near = min(near, LARGEST_SURE)
    value = near * near if tree.metric == EUCLIDEAN else near
    return value * (1 - relative_error(tree)) - probe["noise"]


@inline
def max_distance(tree: Tree, probe: np.void, value: float) -> float:
    """No row with at most this value is farther away."""
    value = max(value + probe["noise"], 0.0) / (1 - relative_error(tree))
    far = math.sqrt(value) if tree.metric == EUCLIDEAN else value
    far = (far + probe["shift"]) * (1 + 4 * ROUNDOFF)
    return far / tree.scale if far <= LARGEST_SURE else np.inf


@inline
def min_distance(tree: Tree, probe: np.void, value: float) -> float:
    """No row with at least this value is closer."""
    value = max(value - probe["noise"], 0.0) / (1 + relative_error(tree))
    near = math.sqrt(value) if tree.metric == EUCLIDEAN else value
    return max(near - probe["shift"], 0.0) * (1 - 4 * ROUNDOFF) / tree.scale
