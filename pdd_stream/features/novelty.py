"""What training never showed: a gap in a full column, a change in a constant one, a new category.

No scale can be learned for any of these, so each adds a large fixed distance to the score.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from pdd_stream.features.codes import places_in
from pdd_stream.features.spreads import is_spread

# Of a category with more values than this, a new one is no surprise.
MOST_KNOWN = 2**14
# A constant that went through float32 is still the same.
SAME_VALUE = 2.0**-22


class Marks(NamedTuple):
    """The novel cells of some rows. A watch is a place in `Novelty.watched`."""

    rows: np.ndarray
    watches: np.ndarray


@dataclass(frozen=True, eq=False)
class Novelty:
    """`watched` holds a bool for each number's gaps, each number's changes, and each category.

    `constants` is NaN for a column that was always blank, and `known` has the ascending codes
    of each watched category.
    """

    watched: np.ndarray
    constants: np.ndarray
    known: tuple[np.ndarray, ...]
    distance: float = 1.0

    @classmethod
    def of(cls, values: np.ndarray, codes: np.ndarray) -> Self:
        low, high = (fold.reduce(values, axis=0).astype(float) for fold in (np.fmin, np.fmax))
        watches = (
            ~np.isnan(values).any(axis=0),
            ~is_spread(low, high),
            np.ones(codes.shape[1], bool),
        )
        unknown = tuple(np.empty(0) for _ in codes.T)
        return cls(np.concatenate(watches), low, unknown)._knowing(list(codes.T))

    def marks(self, values: np.ndarray, codes: np.ndarray) -> Marks:
        width = len(self.constants)
        found = [(np.empty(0, np.int64), np.empty(0, np.int64))]
        if values.dtype.kind == "f" and (gaps := np.isnan(values)).any():
            rows, columns = np.nonzero(gaps & self.watched[:width])
            found.append((rows, columns))
        if len(fixed := np.flatnonzero(self.watched[width : 2 * width])):
            now, always = values[:, fixed].astype(np.float64), self.constants[fixed]
            same = np.abs(now - always) <= SAME_VALUE * np.abs(always)
            rows, columns = np.nonzero(~(same | np.isnan(now)))
            found.append((rows, width + fixed[columns]))
        for column in np.flatnonzero(self.watched[2 * width :]):
            rows = np.flatnonzero(places_in(self.known[column], codes[:, column]) < 0)
            found.append((rows, np.full(len(rows), 2 * width + column)))
        return Marks(*map(np.concatenate, zip(*found, strict=True)))

    def columns_of(self, marks: Marks) -> np.ndarray:
        """The column of each mark, with the categories counted after the numbers."""
        width = len(self.constants)
        return np.where(marks.watches < width, marks.watches, marks.watches - width)

    def added_to(self, scores: np.ndarray, marks: Marks) -> np.ndarray:
        """The scores with the distance of each mark, at right angles to them."""
        rows, counts = np.unique(marks.rows, return_counts=True)
        scores[rows] = np.hypot(scores[rows], self.distance * np.sqrt(counts))
        return scores

    def shown(self, values: np.ndarray, codes: np.ndarray) -> Self:
        """What is still novel after these rows too."""
        marks, numbers = self.marks(values, codes), 2 * len(self.constants)
        if not len(marks.rows):
            return self
        watched = self.watched.copy()
        watched[marks.watches[marks.watches < numbers]] = False
        return replace(self, watched=watched)._knowing(list(codes.T))

    def only(self, watches: np.ndarray) -> Self:
        return replace(self, watched=self.watched & watches)

    def with_categories(self, kept: list[int]) -> Self:
        numbers = 2 * len(self.constants)
        watched = np.concatenate([self.watched[:numbers], self.watched[numbers:][kept]])
        return replace(self, watched=watched, known=tuple(self.known[column] for column in kept))

    def merged(self, other: "Novelty") -> Self:
        """What is novel to both of two widenings of one start."""
        return replace(self, watched=self.watched & other.watched)._knowing(list(other.known))

    def _knowing(self, codes: list[np.ndarray]) -> Self:
        watched, known = self.watched.copy(), []
        for watch, (old, new) in enumerate(zip(self.known, codes, strict=True), -len(codes)):
            both = np.union1d(old, new) if watched[watch] else old
            watched[watch] &= len(both) <= MOST_KNOWN
            known.append(both if watched[watch] else np.empty(0))
        return replace(self, watched=watched, known=tuple(known))


def rare_watches(seen: np.ndarray, width: int, categories: int, most: float) -> np.ndarray:
    """The watches to keep, so that at most `most` of the marks `seen` on held-out rows remain.

    Each category is judged alone. Gaps are judged together, and so are changes: where many
    columns surprised once, the others will too. One restless column is not held against them.
    """
    families = np.concatenate([np.repeat([0, 1], width), 2 + np.arange(categories)])
    counts, kept = np.bincount(seen, minlength=len(families)), np.ones(len(families), bool)
    for family in (0, 1):
        own = np.where(families == family, counts, 0)
        if own.sum() > most:
            kept[own.argmax()], counts[own.argmax()] = False, 0
    totals = np.bincount(families, counts)
    order = np.argsort(totals, kind="stable")
    return kept & ~np.isin(families, order[np.cumsum(totals[order]) > most])
