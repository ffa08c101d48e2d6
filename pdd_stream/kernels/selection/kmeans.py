"""The inner loops of k-means and of farthest-first selection."""

import numpy as np

from pdd_stream.kernels.jit import inline, kernel


@inline
def _square(value: float) -> float:
    return value * value  # Numba compiles a routine of its own for each `**`


@inline
def _square_distance(a: np.ndarray, b: np.ndarray) -> float:
    # Four sums in a fixed order, so that the additions need not wait for each other.
    first = second = third = fourth = 0.0
    whole = len(a) - len(a) % 4
    for at in range(0, whole, 4):
        first += _square(a[at] - b[at])
        second += _square(a[at + 1] - b[at + 1])
        third += _square(a[at + 2] - b[at + 2])
        fourth += _square(a[at + 3] - b[at + 3])
    for at in range(whole, len(a)):
        first += _square(a[at] - b[at])
    return (first + second) + (third + fourth)


@inline
def _sink_top(heap: np.ndarray, squares: np.ndarray) -> None:
    row, at = heap[0], 0
    while 2 * at + 1 < len(heap):
        child = 2 * at + 1
        if child + 1 < len(heap) and squares[heap[child + 1]] > squares[heap[child]]:
            child += 1
        if squares[heap[child]] <= squares[row]:
            break
        heap[at], at = heap[child], child
    heap[at] = row


@kernel
def pick_farthest(
    points: np.ndarray,
    squares: np.ndarray,
    heap: np.ndarray,
    compared: np.ndarray,
    picked: np.ndarray,
    copies: np.ndarray,
    count: int,
    stop: int,
) -> int:
    """Go on from `count` picks to `stop`, or until no point is left, and return the new count.

    `squares` are the squared distances to the nearest pick, and `heap` has the points by falling
    distance. A distance accounts for the first `compared` picks, and is brought up to date only
    when it might be the largest. `picked` and `copies` receive the numbers and the points.
    """
    while count < stop and squares[heap[0]] > 0:
        row = heap[0]
        if compared[row] == count:
            picked[count], squares[row] = row, 0.0
            for column in range(points.shape[1]):
                copies[count, column] = points[row, column]
            count += 1
        else:
            least = squares[row]
            for pick in range(compared[row], count):
                least = min(least, _square_distance(points[row], copies[pick]))
            squares[row], compared[row] = least, count
        _sink_top(heap, squares)
    return count


@kernel
def add_to_cells(
    points: np.ndarray, weights: np.ndarray, cells: np.ndarray, sums: np.ndarray
) -> None:
    """Add each point, times its weight, to the row of `sums` that is its cell, in order."""
    for number in range(len(points)):
        point, weight, total = points[number], weights[number], sums[cells[number]]
        for column in range(len(point)):
            total[column] += weight * point[column]
