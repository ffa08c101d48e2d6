"""A few columns that keep the Euclidean distances of wide points, to within about an eighth."""

import numpy as np

from pdd_stream.runtime.threads import slices

SKETCH_WIDTH, VALUES_AT_A_TIME = 32, 2**16


def sketched(points: np.ndarray, metric: str) -> np.ndarray:
    """The points, or if they are wide, sums of their columns under random signs.

    Every column counts in one sum, so a point that is remote in any column stays so. The sums are
    made in a fixed order, unlike a matrix product's, which keeps a coreset the same on any machine.
    """
    width = points.shape[1]
    if metric != "euclidean" or width <= 2 * SKETCH_WIDTH:
        return points
    rng = np.random.default_rng(0)
    # Factors of unequal size keep flags and counts from cancelling.
    factors = rng.choice([-1, 1], width) * rng.uniform(0.9, 1.1, width)
    sums = np.zeros((len(points), SKETCH_WIDTH))
    for part in slices(len(points), VALUES_AT_A_TIME // width):
        terms = points[part] * factors
        for columns in slices(width, SKETCH_WIDTH):
            sums[part, : columns.stop - columns.start] += terms[:, columns]
    return sums
