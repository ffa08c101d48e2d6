"""AUROC and average precision of a stream of scores, within a memory budget."""

from typing import NamedTuple

import numpy as np

# What one distinct score takes at the worst moment, which is while the counts are merged.
_BYTES_EACH = 72


class Quality(NamedTuple):
    """Neither figure is further than `error` from its exact value."""

    auroc: float
    average_precision: float
    error: float


class Ranking:
    """Counts the normal and the faulty rows at each distinct score.

    When there are too many, scores lose their last bits until few enough differ. That makes
    near neighbours tie, so the error can be bounded from the counts themselves.
    """

    def __init__(self, memory: int) -> None:
        self._most, self._dropped_bits = max(memory // _BYTES_EACH * 2 // 3, 16), 0
        # For normal rows and for faults: ascending keys, and how many rows have each.
        self._keys = [np.empty(0, np.int64), np.empty(0, np.int64)]
        self._counts = [np.empty(0, np.int64), np.empty(0, np.int64)]
        self._fresh: list[list[np.ndarray]] = [[], []]
        self._waiting = 0

    def add(self, score: np.ndarray, fault: np.ndarray) -> None:
        """Take scores that are neither negative nor NaN, and the mask of the faults."""
        keys = np.abs(score, dtype=np.float64).view(np.int64)  # such floats sort as their bits do
        self._fresh[0].append(keys[~fault])
        self._fresh[1].append(keys[fault])
        self._waiting += len(keys) + 32  # an array's own overhead, counted in keys
        if self._waiting > self._most // 2:
            self._merge()

    def quality(self) -> Quality:
        """As scikit-learn's `roc_auc_score` and `average_precision_score`; NaN where undefined."""
        self._merge()
        normals, faults = (int(counts.sum()) for counts in self._counts)
        if not faults or not normals:
            return Quality(np.nan, 1.0 if faults else np.nan, 0.0)
        # At each score that a fault has: the rows of each kind that score as much, or more.
        here = self._counts[1].astype(float)
        found = np.cumsum(here[::-1])[::-1]
        below = np.append(0, np.cumsum(self._counts[0]))
        false = normals - below[np.searchsorted(self._keys[0], self._keys[1])]
        above = normals - below[np.searchsorted(self._keys[0], self._keys[1], "right")]
        del below
        tied = (here * (false - above)).sum() / 2 / faults / normals
        auroc = (here * (normals - false)).sum() / faults / normals + tied
        precision = (here * found / (found + false)).sum() / faults
        if not self._dropped_bits:
            return Quality(float(auroc), float(precision), 0.0)
        best = (here * found / (found + above)).sum() / faults
        found -= here - 1
        worst = (here * found / (found + false)).sum() / faults
        error = max(tied, best - precision, precision - worst)
        return Quality(float(auroc), float(precision), float(error))

    def _merge(self) -> None:
        for kind, fresh in enumerate(self._fresh):
            if fresh:
                new = np.concatenate(fresh) >> self._dropped_bits
                fresh.clear()
                new.sort()
                places = np.searchsorted(self._keys[kind], new)
                self._keys[kind] = np.insert(self._keys[kind], places, new)
                self._counts[kind] = np.insert(self._counts[kind], places, 1)
                del new, places
                self._join_equals(kind)
        self._waiting = 0
        while sum(map(len, self._keys)) > self._most:
            self._dropped_bits += 1
            for kind, keys in enumerate(self._keys):
                keys >>= 1
                self._join_equals(kind)

    def _join_equals(self, kind: int) -> None:
        keys = self._keys[kind]
        if not (differs := keys[1:] != keys[:-1]).all():
            firsts = np.flatnonzero(np.append(True, differs))
            self._keys[kind] = keys[firsts]
            self._counts[kind] = np.add.reduceat(self._counts[kind], firsts)
