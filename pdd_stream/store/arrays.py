"""Arrays as kernels want them."""

import math

import numpy as np

from pdd_stream.kernels.lanes import LANES


def frozen(array: np.ndarray) -> np.ndarray:
    """A read-only view. Numba would compile a kernel again for each mix of writable arguments."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def by_type(points: np.ndarray) -> list[np.ndarray]:
    """The points as `rows32` and `rows64`: themselves, and an empty array of the other type."""
    return [
        frozen(points if points.dtype == dtype else np.empty((0, points.shape[1]), dtype))
        for dtype in (np.float32, np.float64)
    ]


def aligned_empty(shape: tuple[int, ...]) -> np.ndarray:
    """An uninitialised float32 array that starts on a cache line."""
    size = math.prod(shape)
    memory = np.empty(size + LANES, np.float32)
    skip = -memory.__array_interface__["data"][0] % 64 // 4
    return memory[skip : skip + size].reshape(shape)
