"""Small operations on arrays that several layers need."""

from typing import Any

import numpy as np


def unshared(values: Any, dtype: type | None = None) -> np.ndarray:
    """Return a read-only array that no writable array shares."""
    array = np.asarray(values, dtype)
    if array.flags.writeable or not array.flags.owndata:
        array = array.copy()
        array.flags.writeable = False
    return array


def within(ranges: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Whether each position lies in one of the ascending [start, stop) `ranges`."""
    return np.searchsorted(ranges.ravel(), positions, side="right") % 2 == 1
