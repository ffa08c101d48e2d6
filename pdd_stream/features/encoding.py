"""Gaps and categories as coordinates."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pdd_stream.features.codes import places_in

# Rarer values of a category share the origin, at distance 1 from each of these.
MOST_LEVELS = 128


@dataclass(frozen=True, eq=False)
class Encoding:
    """A gap becomes `fill`, and sets a flag if its column is among `flagged`.

    `levels` holds, for each category column, the ascending codes that have a flag of their own.
    """

    fill: np.ndarray
    flagged: np.ndarray
    levels: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, values: np.ndarray, codes: np.ndarray, fill: np.ndarray) -> Self:
        flagged = np.flatnonzero(np.isnan(values).any(axis=0))
        return cls(fill, flagged, tuple(_commonest(column) for column in codes.T))

    @property
    def width(self) -> int:
        """The number of flags."""
        return len(self.flagged) + sum(map(len, self.levels))

    def owners(self, width: int) -> np.ndarray:
        """The column behind each flag, with the categories counted after `width` numbers."""
        counts = [len(levels) for levels in self.levels]
        return np.concatenate([self.flagged, np.repeat(width + np.arange(len(counts)), counts)])

    def filled(self, numbers: np.ndarray) -> np.ndarray:
        if numbers.dtype.kind != "f" or not (gaps := np.isnan(numbers)).any():
            return numbers
        return np.where(gaps, self.fill, numbers)

    def set_flags(self, numbers: np.ndarray, codes: np.ndarray, flags: np.ndarray) -> None:
        """Write into `flags` (rows, width), which is zero."""
        first = len(self.flagged)
        flags[:, :first] = np.isnan(numbers[:, self.flagged])
        for levels, column in zip(self.levels, codes.T, strict=True):
            places = places_in(levels, column)
            rows = np.flatnonzero(places >= 0)
            flags[rows, first + places[rows]] = 1
            first += len(levels)


def _commonest(codes: np.ndarray) -> np.ndarray:
    levels, counts = np.unique(codes, return_counts=True)
    return np.sort(levels[np.argsort(-counts, kind="stable")[:MOST_LEVELS]])
