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

    Every item offered with a key below `cutoff` is still held. Keys are floats or integers.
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
        if len(self._parts) > 100:
            self._join()
        if self._held > 1.25 * self.size:
            self._trim()
        return wanted

    def fork(self) -> "BottomK":
        """Return an empty sample for later items, which turns away what this one would."""
        return BottomK(self.size, self.cutoff)

    def merge(self, later: "BottomK") -> None:
        """Consider the items that a fork has kept."""
        if kept := later.result():
            self.offer(*kept)

    def result(self) -> tuple[np.ndarray, ...]:
        """Return the keys, ascending, and each field; an empty tuple if nothing was offered."""
        if not self._parts:
            return ()
        self._trim()
        self._join()
        order = np.argsort(self._parts[0][0], kind="stable")
        self._parts[0] = tuple(array[order] for array in self._parts[0])
        return self._parts[0]

    def _trim(self) -> None:
        """Drop the surplus part by part, which needs neither a sort nor a copy of all the items."""
        if self._held <= self.size:
            return
        keys = np.concatenate([part[0] for part in self._parts])
        self.cutoff = np.partition(keys, self.size)[self.size].item()
        kept = keys < self.cutoff
        kept[np.flatnonzero(keys == self.cutoff)[: self.size - np.count_nonzero(kept)]] = True
        ends = np.cumsum([len(part[0]) for part in self._parts])
        for number, mask in enumerate(np.split(kept, ends[:-1])):
            rows = np.flatnonzero(mask)
            self._parts[number] = tuple(array[rows] for array in self._parts[number])
        self._held = self.size

    def _join(self) -> None:
        self._parts = [tuple(map(np.concatenate, zip(*self._parts, strict=True)))]
