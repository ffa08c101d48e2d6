"""The sums behind the means of k-means, added in the order of the points."""

import numpy as np

from pdd_stream.kernels.jit import kernel


@kernel
def add_to_cells(
    points: np.ndarray, weights: np.ndarray, cells: np.ndarray, sums: np.ndarray
) -> None:
    """Add each point, times its weight, to the row of `sums` that is its cell."""
    for number in range(len(points)):
        point, weight, total = points[number], weights[number], sums[cells[number]]
        for column in range(len(point)):
            total[column] += weight * point[column]
