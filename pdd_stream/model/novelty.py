"""Novel cells: a missing value in a full column, a change in a constant one, or a new category.

Training shows no scale for any of these, so each adds a large fixed distance to a row's score.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from pdd_stream.model.features import find_codes

# A new value is no surprise in a category that already has more values than this.
MAX_KNOWN_VALUES = 2**14
# A constant that went through float32 still counts as the same value.
CONSTANT_TOLERANCE = 2.0**-22
# The relative error that a few operations can leave, in float64 and in float32.
DOUBLE_NOISE, SINGLE_NOISE = 16 * 2.0**-52, 2 * 2.0**-23


def has_spread(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Tell whether values from `low` to `high` differ by more than rounding. NaN does not."""
    with np.errstate(over="ignore"):
        singles = (low.astype(np.float32) == low) & (high.astype(np.float32) == high)
    whole = (low == np.rint(low)) & (high == np.rint(high))
    noise = np.where(singles & ~whole, SINGLE_NOISE, DOUBLE_NOISE)
    return high - low > noise * np.maximum(np.abs(low), np.abs(high))


class NovelCells(NamedTuple):
    """For each novel cell, its row and the check that found it: a place in `Novelty.watched`."""

    rows: np.ndarray
    checks: np.ndarray


@dataclass(frozen=True, eq=False)
class Novelty:
    """The checks that find novel cells.

    There is a check for missing values in each numeric column, then one for changes in each, and
    then one for new values in each category. Methods take some rows as their numeric `values` and
    the `codes` of their categories.

    Attributes:
        watched: whether each check is on.
        constants: the value that each constant column had, or NaN if it was always blank.
        known: for each watched category, the ascending codes of its values.
        distance: what one novel cell adds to a score, in quadrature.
        tolerated: for each check, whether calibration rows showed that what it finds is normal.
            No prototype has such a cell, so it is left out of the score. None means no check.
        ranges: (2, width), the lowest and highest values that a constant column may take where its
            changes are tolerated.
    """

    watched: np.ndarray
    constants: np.ndarray
    known: tuple[np.ndarray, ...]
    distance: float = 1.0
    tolerated: np.ndarray | None = None
    ranges: np.ndarray | None = None

    @classmethod
    def fit(cls, values: np.ndarray, codes: np.ndarray) -> Self:
        """Watch for everything that these training rows do not show."""
        low, high = _column_ranges(values)
        is_full, is_constant = ~np.isnan(values).any(axis=0), ~has_spread(low, high)
        watched = np.concatenate([is_full, is_constant, np.ones(codes.shape[1], bool)])
        nothing_known = tuple(np.empty(0) for _ in codes.T)
        return cls(watched, low, nothing_known)._add_known(list(codes.T))

    @property
    def width(self) -> int:
        """The number of numeric columns."""
        return len(self.constants)

    def find(self, values: np.ndarray, codes: np.ndarray) -> NovelCells:
        """Return the novel cells of some rows."""
        width = self.width
        found = [(np.empty(0, np.int64), np.empty(0, np.int64))]
        if values.dtype.kind == "f":
            missing = np.isnan(values)
            if missing.any():
                rows, columns = np.nonzero(missing & self.watched[:width])
                found.append((rows, columns))
        constant = np.flatnonzero(self.watched[width : 2 * width])
        if len(constant):
            rows, columns = np.nonzero(self._has_changed(values, constant))
            found.append((rows, width + constant[columns]))
        for column in np.flatnonzero(self.watched[2 * width :]):
            rows = np.flatnonzero(find_codes(self.known[column], codes[:, column]) < 0)
            found.append((rows, np.full(len(rows), 2 * width + column)))
        return NovelCells(*map(np.concatenate, zip(*found, strict=True)))

    def columns_of(self, checks: np.ndarray) -> np.ndarray:
        """Return the column of each check, with the categories counted after the numbers."""
        return np.where(checks < self.width, checks, checks - self.width)

    def add_distance(self, scores: np.ndarray, values: np.ndarray, codes: np.ndarray) -> None:
        """Raise some rows' `scores` in place by the distance of each novel cell, in quadrature."""
        novel_rows = self.find(values, codes).rows
        if len(novel_rows):
            rows, counts = np.unique(novel_rows, return_counts=True)
            scores[rows] = np.hypot(scores[rows], self.distance * np.sqrt(counts))

    def learn(self, values: np.ndarray, codes: np.ndarray) -> Self:
        """Return the checks for what is still novel after these training rows too."""
        checks = self.find(values, codes).checks
        if not len(checks):
            return self
        watched = self.watched.copy()
        watched[checks[checks < 2 * self.width]] = False
        return replace(self, watched=watched)._add_known(list(codes.T))

    def tolerate(self, values: np.ndarray, codes: np.ndarray, max_novel: float) -> Self:
        """Return checks that find at most `max_novel` cells in these normal rows.

        What the rows show often is tolerated from now on. What they show rarely stays novel.
        """
        width = self.width
        common = self.watched & ~self._select_rare(values, codes, max_novel)
        if not common.any():
            return self
        tolerated = common if self.tolerated is None else common | self.tolerated
        watched = self.watched.copy()
        watched[:width] &= ~common[:width]

        before = np.stack([self.constants] * 2) if self.ranges is None else self.ranges
        widened = np.stack(_column_ranges(np.concatenate([before, values])))
        ranges = np.where(common[width : 2 * width], widened, before)

        # The values that occur only once tell how often new rows will bring yet another value.
        repeated = []
        for column, is_common in zip(codes.T, common[2 * width :], strict=True):
            distinct, counts = np.unique(column, return_counts=True)
            repeated.append(distinct[(counts > 1) & is_common])
        wider = replace(self, watched=watched, tolerated=tolerated, ranges=ranges)
        wider = wider._add_known(repeated)
        return wider.restrict(wider._select_rare(values, codes, max_novel))

    def restrict(self, checks: np.ndarray) -> Self:
        """Turn off the checks that are not in the mask `checks`."""
        return replace(self, watched=self.watched & checks)

    def ignore(self, columns: np.ndarray) -> Self:
        """Turn off all checks of some columns, with the categories counted after the numbers."""
        return self.restrict(~np.isin(self.columns_of(np.arange(len(self.watched))), columns))

    def select_categories(self, kept: list[int]) -> Self:
        """Drop the checks of all categories but those numbered in `kept`."""
        numeric, categories = np.split(self.watched, [2 * self.width])
        watched = np.concatenate([numeric, categories[kept]])
        return replace(self, watched=watched, known=tuple(self.known[column] for column in kept))

    def merge(self, other: "Novelty") -> Self:
        """Combine two results of `learn` that started from the same checks."""
        return self.restrict(other.watched)._add_known(list(other.known))

    def _has_changed(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        now, constants = values[:, columns].astype(np.float64), self.constants[columns]
        same = np.abs(now - constants) <= CONSTANT_TOLERANCE * np.abs(constants)
        if self.ranges is not None:
            low, high = self.ranges[:, columns]
            nearest = np.clip(now, low, high)
            same |= np.abs(now - nearest) <= CONSTANT_TOLERANCE * np.abs(nearest)
        return ~(same | np.isnan(now))

    def _select_rare(self, values: np.ndarray, codes: np.ndarray, max_novel: float) -> np.ndarray:
        checks = self.find(values, codes).checks
        return select_rare_checks(checks, self.width, len(self.known), max_novel)

    def _add_known(self, codes: list[np.ndarray]) -> Self:
        watched, known = self.watched.copy(), []
        for check, (old, new) in enumerate(zip(self.known, codes, strict=True), 2 * self.width):
            both = np.union1d(old, new) if watched[check] else old
            watched[check] &= len(both) <= MAX_KNOWN_VALUES
            known.append(both if watched[check] else np.empty(0))
        return replace(self, watched=watched, known=tuple(known))


def select_rare_checks(
    failed: np.ndarray, width: int, categories: int, max_novel: float
) -> np.ndarray:
    """Return a mask of checks that together account for at most `max_novel` of those `failed`.

    `failed` lists the check of each novel cell among some normal rows. Each category is judged
    alone. The checks for missing values are judged as one family, and so are those for changes,
    because where many columns surprised once, the others will too. The worst column of a family is
    dropped first, so that it is not held against the rest.
    """
    families = np.concatenate([np.repeat([0, 1], width), 2 + np.arange(categories)])
    counts, kept = np.bincount(failed, minlength=len(families)), np.ones(len(families), bool)
    for family in (0, 1):
        own_counts = np.where(families == family, counts, 0)
        if own_counts.sum() > max_novel:
            worst = own_counts.argmax()
            kept[worst], counts[worst] = False, 0
    totals = np.bincount(families, counts)
    order = np.argsort(totals, kind="stable")
    return kept & ~np.isin(families, order[np.cumsum(totals[order]) > max_novel])


def _column_ranges(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's lowest and highest value, or NaN if it has none."""
    low, high = np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)
    return low.astype(float), high.astype(float)
