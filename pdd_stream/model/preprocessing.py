"""The fitted map from a table's columns to points, and back again for explanations.

A row is first made into its *raw features*, which `features` describes. A *point* is those with
the effect of any conditions removed, missing values filled, numbers scaled and categories encoded.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from pdd_stream.model.conditions import Conditions
from pdd_stream.model.features import MAX_SCALED_VALUE, History, Smoothing, find_codes
from pdd_stream.model.novelty import Novelty
from pdd_stream.search.transform import Transform

# Names a row for an error message, given its number among the rows at hand.
Describe = Callable[[int], str]

# The rarer values of a category share the origin, at distance 1 from each of the commonest.
MAX_LEVELS = 128
# `condense` divides a constant column by this share of its value, so that any change is an alarm.
# It is well above the rounding of float32.
CONSTANT_SHARE = 1e-4


@dataclass(frozen=True, eq=False)
class Encoding:
    """How missing values and categories become coordinates, called flags, that are 0 or 1.

    Attributes:
        fill: the number that stands in for a missing value in each column.
        flagged: the columns in which a missing value also sets a flag.
        levels: for each category, the ascending codes of the values that have a flag of their own.
    """

    fill: np.ndarray
    flagged: np.ndarray
    levels: tuple[np.ndarray, ...]

    @classmethod
    def fit(cls, values: np.ndarray, codes: np.ndarray, fill: np.ndarray) -> Self:
        """Give a flag to each column with missing values, and to each common category value."""
        flagged = np.flatnonzero(np.isnan(values).any(axis=0))
        return cls(fill, flagged, tuple(_select_commonest(column) for column in codes.T))

    @property
    def n_flags(self) -> int:
        return len(self.flagged) + sum(map(len, self.levels))

    def fill_missing(self, numbers: np.ndarray) -> np.ndarray:
        if numbers.dtype.kind != "f":
            return numbers
        missing = np.isnan(numbers)
        return np.where(missing, self.fill, numbers) if missing.any() else numbers

    def set_flags(self, numbers: np.ndarray, codes: np.ndarray, flags: np.ndarray) -> None:
        """Write into `flags` (rows, n_flags), which must be zero."""
        first = len(self.flagged)
        flags[:, :first] = np.isnan(numbers[:, self.flagged])
        for levels, column in zip(self.levels, codes.T, strict=True):
            places = find_codes(levels, column)
            rows = np.flatnonzero(places >= 0)
            flags[rows, first + places[rows]] = 1
            first += len(levels)


def _select_commonest(codes: np.ndarray) -> np.ndarray:
    levels, counts = np.unique(codes, return_counts=True)
    return np.sort(levels[np.argsort(-counts, kind="stable")[:MAX_LEVELS]])


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """One detector's map from raw features to points.

    Attributes:
        width: how many numeric columns the table has.
        transform: scales those columns, and their rolling means and deviations.
        rolling: the number of rows in a rolling window, or None.
        encoding: None if the raw features are only the numbers, and none is ever missing.
        novelty: the checks for what training never showed, or None.
        conditions: the regression whose residuals stand in for the numbers, or None.
        with_group: whether the raw features hold the code of the row's group.
        clock, smoothing: with `rolling`, what makes up the `History`.
    """

    width: int
    transform: Transform
    rolling: int | None = None
    encoding: Encoding | None = None
    novelty: Novelty | None = None
    conditions: Conditions | None = None
    with_group: bool = False
    clock: tuple[float, float, float] | None = None
    smoothing: Smoothing | None = None

    @property
    def history(self) -> History:
        return History(self.rolling, self.clock, self.smoothing)

    @property
    def n_scaled(self) -> int:
        """How many of the first raw features become coordinates by scaling."""
        return self.width * (3 if self.rolling else 1)

    @property
    def dimensions(self) -> int:
        """How many coordinates a point has."""
        return self.n_scaled + (self.encoding.n_flags if self.encoding else 0)

    @property
    def coordinate_columns(self) -> np.ndarray:
        """The column behind each coordinate, with the categories counted after the numbers."""
        parts = [np.arange(self.n_scaled) % max(self.width, 1)]
        if self.encoding is not None:
            counts = [len(levels) for levels in self.encoding.levels]
            parts += [self.encoding.flagged, np.repeat(self.width + np.arange(len(counts)), counts)]
        return np.concatenate(parts).astype(np.int64)

    def to_points(self, raw: np.ndarray, describe: Describe = "row {}".format) -> np.ndarray:
        """Return the points (rows, dimensions) of some raw features."""
        if self.encoding is None:
            return self.transform.apply(raw, describe)
        numbers, codes = self.remove_conditions(raw), self.split(raw)[1]
        scaled = self.transform.apply(self.encoding.fill_missing(numbers), describe)
        if not self.encoding.n_flags:
            return scaled
        points = np.zeros((len(raw), self.dimensions))
        points[:, : self.n_scaled] = scaled
        self.encoding.set_flags(numbers, codes, points[:, self.n_scaled :])
        return points

    def remove_conditions(self, raw: np.ndarray) -> np.ndarray:
        """Return the features that are scaled, as residuals if there are conditions."""
        return self.conditions.remove(raw) if self.conditions else raw[:, : self.n_scaled]

    def to_values(self, points: np.ndarray, like: np.ndarray) -> np.ndarray:
        """Return the numeric columns of points in the table's units.

        Each takes the conditions of its row in the raw features `like`. An angle has no length, so
        under that metric it takes that row's length too.
        """
        numbers = points[:, : self.n_scaled]
        centre, divisor = self.transform.centre, self.transform.divisor
        if self.transform.metric == "angular":
            rows = like[:, : self.n_scaled]
            rows = self.encoding.fill_missing(rows) if self.encoding else rows
            scaled = Transform("euclidean", centre, divisor).apply(rows).astype(np.float64)
            numbers = numbers * np.hypot.reduce(np.abs(scaled), axis=1, keepdims=True)
        numbers = numbers if divisor is None else numbers * divisor + centre
        numbers = self.conditions.restore(numbers, like) if self.conditions else numbers
        return numbers[:, : self.width]

    def split(self, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the table's own numbers, and the codes of its categories."""
        first_code = self.history.count_numbers(self.width) + self.with_group
        return raw[:, : self.width], raw[:, first_code:]

    def window_fullness(self, raw: np.ndarray) -> np.ndarray:
        """Return how full each row's rolling window is, from 0 for the row alone to 1."""
        return raw[:, self.n_scaled] if self.rolling else np.ones(len(raw))

    def find_tolerated(self, raw: np.ndarray) -> np.ndarray | None:
        """Return a mask (rows, columns) of the cells to leave out of the score, if any can be.

        These are unlike anything in training, but calibration rows have shown them to be normal.
        """
        if self.novelty is None or self.novelty.tolerated is None or self.encoding is None:
            return None
        values, codes = self.split(raw)
        # Under rolling, a change also lingers in the windows of the rows that follow it.
        is_changed = (values != self.novelty.constants) | bool(self.rolling)
        missing, changes, categories = np.split(
            self.novelty.tolerated, [self.width, 2 * self.width]
        )
        numbers = (missing & np.isnan(values)) | (changes & is_changed)
        has_no_flag = np.zeros(codes.shape, bool)
        for column in np.flatnonzero(categories):
            has_no_flag[:, column] = find_codes(self.encoding.levels[column], codes[:, column]) < 0
        return np.hstack([numbers, has_no_flag])

    def find_unscorable(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the numbers that keep their row from having a point.

        They are infinite or huge, missing where that is not allowed, or zeros that have no angle.
        """
        divisor = 1.0 if self.transform.divisor is None else self.transform.divisor[: self.width]
        unscorable = np.abs(values) / np.float64(MAX_SCALED_VALUE) > divisor
        if self.encoding is None:
            unscorable |= np.isnan(values)
        if self.transform.metric == "angular" and self.transform.divisor is None:
            unscorable |= ~values.any(axis=1, keepdims=True)
        return unscorable

    def sum_by_column(self, amounts: np.ndarray) -> np.ndarray:
        """Add up an amount for each coordinate into one for each numeric column and category."""
        if self.encoding is None:
            return amounts
        totals = np.zeros((self.width + len(self.encoding.levels), len(amounts)))
        np.add.at(totals, self.coordinate_columns, amounts.T)
        return totals.T
