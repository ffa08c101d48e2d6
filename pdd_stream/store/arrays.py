"""Arrays as kernels want them."""

import math

import numpy as np

from pdd_stream.kernels.lanes import LANES


def frozen(array: np.ndarray) -> np.ndarray:
    """A read-only view. Numba would compile a kernel again for each mix of writable arguments."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def aligned_empty(shape: tuple[int, ...]) -> np.ndarray:
    """An uninitialised float32 array that starts on a cache line."""
    size = math.prod(shape)
    memory = np.empty(size + LANES, np.float32)
    skip = -memory.__array_interface__["data"][0] % 64 // 4
    return memory[skip : skip + size].reshape(shape)
