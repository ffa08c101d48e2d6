"""Bottom-k samples: bounded in memory, and the same however a stream was cut into blocks."""

import math

import numpy as np


def row_keys(start: int, count: int, seed: int = 0) -> np.ndarray:
    """Return a uniform number in [0, 1) for each position, the same whatever block it is in."""
    # Philox is counter-based and gives four numbers a step, so it can start anywhere.
    steps, extra = divmod(start, 4)
    generator = np.random.Generator(np.random.Philox(seed, counter=steps))
    return generator.random(count + extra)[extra:]


class BottomK:
    """Keeps the `size` items with the lowest keys; among equal keys, the earliest.

    Every item offered with a key below `cutoff` is still held.
    """

    def __init__(self, size: int, cutoff: float = math.inf) -> None:
        self.size = size
        self.cutoff = cutoff
        self._parts: list[tuple[np.ndarray, ...]] = []
        self._held = 0

    def offer(self, keys: np.ndarray, *fields: np.ndarray) -> np.ndarray:
        """Consider items given as arrays of equal length, and return the numbers of those taken."""
        wanted = np.flatnonzero(keys < self.cutoff)
        if len(wanted) or not self._parts:
            self._parts.append(tuple(array[wanted] for array in (keys, *fields)))
            self._held += len(wanted)
        if self._held > 2 * self.size or len(self._parts) > 1000:
            self._trim()
        return wanted

    def result(self) -> tuple[np.ndarray, ...]:
        """Return the keys, ascending, and each field; an empty tuple if nothing was offered."""
        if not self._parts:
            return ()
        self._trim()
        return self._parts[0]

    def _trim(self) -> None:
        arrays = [np.concatenate(pieces) for pieces in zip(*self._parts, strict=True)]
        self._parts.clear()
        order = np.argsort(arrays[0], kind="stable")
        if len(order) > self.size:
            self.cutoff = float(arrays[0][order[self.size]])
        self._parts.append(tuple(array[order[: self.size]] for array in arrays))
        self._held = min(len(order), self.size)
