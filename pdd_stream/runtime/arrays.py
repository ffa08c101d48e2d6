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


def same_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Tell whether each pair of rows is equal, taking two missing values as equal."""
    return ((first == second) | ((first != first) & (second != second))).all(axis=1)


def group_rows(numbers: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Return each number that occurs, with the ascending rows that have it."""
    order = np.argsort(numbers, kind="stable")
    distinct, starts = np.unique(numbers[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))


def within(ranges: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Whether each position lies in one of the ascending [start, stop) `ranges`."""
    return np.searchsorted(ranges.ravel(), positions, side="right") % 2 == 1


def count_within(ranges: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return how many positions before each stop lie in the ascending [start, stop) `ranges`."""
    n_begun = np.searchsorted(ranges[:, 0], stops)
    totals = np.cumsum(np.append(0, np.diff(ranges)))
    return totals[n_begun] - np.maximum(np.append(0, ranges[:, 1])[n_begun] - stops, 0)


def outside(ranges: np.ndarray, positions: np.ndarray | range) -> np.ndarray | None:
    """The opposite of `within` for ascending positions, but quicker; None if all lie outside."""
    edges = ranges.ravel()
    first, last = np.searchsorted(edges, [positions[0], positions[-1]], side="right")
    if first == last and first % 2 == 0:
        return None
    edges = edges[first:last]
    places = edges - positions[0] if isinstance(positions, range) else positions.searchsorted(edges)
    lengths = np.diff(places, prepend=0, append=len(positions))
    return np.repeat(np.arange(first, last + 1) % 2 == 0, lengths)
