"""The blend score: how far a row is from the best mixture of its nearest prototypes.

With offsets u = x − y, the weights that add up to 1 and make |Σ w u|² + Σ w² c least are in
proportion to A⁻¹ 1, where A is the offsets' Gram matrix plus the costs c on its diagonal.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from pdd_stream.kernels.jit import inline, kernel
from pdd_stream.kernels.lanes import ARRAY, operation
from pdd_stream.kernels.structs import struct

STEP = 8
COLUMNS_AT_ONCE = 16
# A prototype that costs less than this is the row itself, and dividing by it could overflow.
NEGLIGIBLE = 1e-280
_DOUBLES = ir.VectorType(ir.DoubleType(), STEP)


@struct
class Solver(NamedTuple):
    """Scratch space. Rows are padded with zeros to a multiple of `STEP`."""

    offsets: np.ndarray  # (COLUMNS_AT_ONCE, padded)
    matrix: np.ndarray  # (padded, padded); only its upper triangle means anything
    right: np.ndarray  # (padded,)
    costs: np.ndarray  # (padded,)
    along: np.ndarray  # (axes,): a residual's part along each residual axis


@struct
class Blendable(NamedTuple):
    """`BlendRule` says what these mean. `axes` has a multiple of `STEP` columns."""

    points: np.ndarray
    penalties: np.ndarray
    axes: np.ndarray
    ridge: float
    cost_weight: float


def padded_to_steps(count: int) -> int:
    return -(-count // STEP) * STEP


def new_solver(neighbours: int, axes: int) -> Solver:
    size = padded_to_steps(neighbours)
    shapes = ((COLUMNS_AT_ONCE, size), (size, size), (size,), (size,), (axes,))
    return Solver(*(np.zeros(shape) for shape in shapes))


@operation(types.void, ARRAY, types.int64, ARRAY, types.int64, types.float64)
def _add_multiple(builder: Any, target: Any, at: Any, source: Any, start: Any, factor: Any) -> None:
    """Add `factor` times `STEP` values. It is never fused, so every processor rounds alike."""
    into, out_of = (
        builder.bitcast(builder.gep(data, [offset]), _DOUBLES.as_pointer())
        for data, offset in ((target, at), (source, start))
    )
    factors = ir.Constant(_DOUBLES, ir.Undefined)
    for lane in range(STEP):
        factors = builder.insert_element(factors, factor, ir.IntType(32)(lane))
    product = builder.fmul(factors, builder.load(out_of, align=8))
    builder.store(builder.fadd(builder.load(into, align=8), product), into, align=8)


@inline
def _fill_gram(solver: Solver, points: np.ndarray, query: np.ndarray, nearest: np.ndarray) -> None:
    offsets, matrix = solver.offsets, solver.matrix
    count, padded = len(nearest), len(matrix)
    for i in range(count):
        for j in range(padded):
            matrix[i, j] = 0.0
    for first in range(0, len(query), COLUMNS_AT_ONCE):
        columns = min(COLUMNS_AT_ONCE, len(query) - first)
        for i in range(count):
            point = np.uint64(nearest[i])
            for column in range(columns):
                at = np.uint64(first + column)
                offsets[column, i] = points[point, at] - query[at]
        for column in range(columns):
            for j in range(0, padded, STEP):
                for i in range(min(j + STEP, count)):
                    start = column * padded + j
                    _add_multiple(matrix, i * padded + j, offsets, start, offsets[column, i])


@inline
def _eliminate(solver: Solver, count: int) -> float:
    """Make the matrix triangular, and return 1ᵀ A⁻¹ 1. The costs keep every pivot positive."""
    matrix, right = solver.matrix, solver.right
    padded, total = len(matrix), 0.0
    for i in range(count):
        right[i] = 1.0
    for i in range(count):
        inverse = 1.0 / matrix[i, i]
        total += right[i] * right[i] * inverse
        for below in range(i + 1, count):
            factor = -matrix[i, below] * inverse
            right[below] += factor * right[i]
            for j in range(below - below % STEP, padded, STEP):
                _add_multiple(matrix, below * padded + j, matrix, i * padded + j, factor)
    return total


@inline
def _substitute(solver: Solver, count: int, total: float) -> None:
    """Turn `right` into the weights."""
    matrix, right = solver.matrix, solver.right
    for i in range(count - 1, -1, -1):
        rest = right[i] / total
        for j in range(i + 1, count):
            rest -= matrix[i, j] * right[j]
        right[i] = rest / matrix[i, i]


@inline
def _misfit(solver: Solver, axes: np.ndarray, residual: np.ndarray) -> float:
    """The residual's squared length, less what the residual axes forgive."""
    along, square = solver.along, 0.0
    for axis in range(len(along)):
        along[axis] = 0.0
    for column in range(len(residual)):
        square += residual[column] * residual[column]
        for axis in range(0, len(along), STEP):
            _add_multiple(along, axis, axes, column * len(along) + axis, residual[column])
    for axis in range(len(along)):
        square -= along[axis] * along[axis]
    return max(square, 0.0)


@kernel
def blend(
    solver: Solver,
    prototypes: Blendable,
    queries: np.ndarray,
    nearest: np.ndarray,
    scores: np.ndarray,
    residuals: np.ndarray,
) -> None:
    """Set each query's score, and add the query less its blend to `residuals`, which are zero."""
    matrix, weights, costs, count = solver.matrix, solver.right, solver.costs, nearest.shape[1]
    for number in range(len(queries)):
        query, own, residual = queries[number], nearest[number], residuals[number]
        _fill_gram(solver, prototypes.points, query, own)
        least = np.inf
        for i in range(count):
            costs[i] = prototypes.ridge * matrix[i, i] + prototypes.penalties[own[i]]
            matrix[i, i] += costs[i]
            least = min(least, costs[i])
        if least < NEGLIGIBLE:
            scores[number] = 0.0
            continue
        _substitute(solver, count, _eliminate(solver, count))
        cost = 0.0
        for i in range(count):
            point, weight = prototypes.points[own[i]], weights[i]
            cost += weight * weight * costs[i]
            for column in range(len(query)):
                residual[column] += weight * (query[column] - point[column])
        misfit = _misfit(solver, prototypes.axes, residual)
        scores[number] = np.sqrt(misfit + prototypes.cost_weight * cost)
