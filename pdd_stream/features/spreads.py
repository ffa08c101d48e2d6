"""Telling a column's spread from the rounding of a constant."""

import numpy as np

# Units in the last place that a few operations can lose, in float64 and in float32.
DOUBLE_NOISE, SINGLE_NOISE = 16 * 2.0**-52, 2 * 2.0**-23


def is_spread(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Whether values from `low` to `high` differ by more than rounding. NaN does not."""
    with np.errstate(over="ignore"):
        singles = (low.astype(np.float32) == low) & (high.astype(np.float32) == high)
    whole = (low == np.rint(low)) & (high == np.rint(high))
    noise = np.where(singles & ~whole, SINGLE_NOISE, DOUBLE_NOISE)
    return high - low > noise * np.maximum(np.abs(low), np.abs(high))
