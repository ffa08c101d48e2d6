"""Regression on conditions: what each column is expected to be, given the columns that cause it.

A detector then judges the residuals. The same step centres the rows of each small group, and of
each value of a category that has too many values for flags.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from pdd_stream.model.features import find_codes
from pdd_stream.model.novelty import CONSTANT_TOLERANCE

# Conditions are measured in half ranges. From this far beyond its range on, a trend is no longer
# trusted, so that a filler in a condition is no alarm.
TRUSTED_REACH = 2
MAX_INPUT = 1e6


@dataclass(frozen=True, eq=False, kw_only=True)
class Conditions:
    """A fitted regression of a row's scaled features on its conditions.

    Within the range of training the response may be curved, and beyond it only a trend goes on.
    Where the expected value is uncertain, a residual is shrunk to the size that it would have had
    otherwise, so that unusual conditions alone raise no alarm.

    Attributes:
        columns: the columns that the user named, with the categories counted after the numbers.
        inputs: the raw features that belong to the numeric ones.
        low, high: the range of each input in training, which is mapped to -1 and 1.
        knots: (inputs, knots), where the response may bend.
        code_features: the raw features, counted from the end, whose values each have an offset.
        levels, offsets: for each of those, its ascending codes, and their (levels, features).
        sloped: for each of those, the codes that may have slopes of their own.
        weights, trend: (terms, features), for the terms within the range and beyond it.
        noise: the usual size of each feature's residual.
        unknown_errors: (inputs + code features, features), the error of an expected value when
            that condition is missing or new.
        curve_errors: (inputs, features), the error for each half range that one lies beyond it.
    """

    columns: np.ndarray
    inputs: np.ndarray
    low: np.ndarray
    high: np.ndarray
    knots: np.ndarray
    code_features: np.ndarray
    levels: tuple[np.ndarray, ...]
    offsets: tuple[np.ndarray, ...]
    sloped: tuple[np.ndarray, ...]
    weights: np.ndarray
    trend: np.ndarray
    noise: np.ndarray
    unknown_errors: np.ndarray
    curve_errors: np.ndarray

    @property
    def min_divisors(self) -> np.ndarray:
        """Scales that keep the rounding errors of an exact response from counting as a spread."""
        return np.where(self.weights.any(axis=0), self.noise / 100, 0)

    def remove(self, raw: np.ndarray) -> np.ndarray:
        """Return the residuals of the scaled features. Those of the conditions are 0."""
        expected, spread = self._predict(raw)
        residuals = (raw[:, : len(self.noise)] - expected) / spread
        residuals[:, self.inputs] = 0
        return residuals

    def restore(self, residuals: np.ndarray, raw: np.ndarray) -> np.ndarray:
        """Return the features that have these residuals under the conditions of `raw`."""
        expected, spread = self._predict(raw)
        features = expected + residuals * spread
        features[:, self.inputs] = raw[:, self.inputs]
        return features

    def find_outside(self, raw: np.ndarray, width: int, n_categories: int) -> np.ndarray:
        """Return a mask of the rows with a named condition that is missing, new or out of range."""
        is_named = self.inputs < width
        values, low, high = raw[:, self.inputs[is_named]], self.low[is_named], self.high[is_named]
        slack = CONSTANT_TOLERANCE * np.maximum(np.abs(low), np.abs(high))
        outside = ~((low - slack <= values) & (values <= high + slack)).all(axis=1)
        for feature, levels in zip(self.code_features, self.levels, strict=True):
            if feature >= -n_categories and width + n_categories + feature in self.columns:
                outside |= find_codes(levels, raw[:, feature]) < 0
        return outside

    def _predict(self, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the expected features, and how many times their usual size residuals will be."""
        inputs = scale_inputs(raw[:, self.inputs], self.low, self.high)
        is_unknown, codes = list(np.isnan(inputs).T), raw[:, self.code_features]
        inputs = np.nan_to_num(inputs)
        inside = np.clip(inputs, -1, 1)
        expected = self._add_terms(inside, codes, self.weights)
        for levels, offsets, column in zip(self.levels, self.offsets, codes.T, strict=True):
            places = find_codes(levels, column)
            expected += offsets[places] * (places >= 0)[:, None]
            is_unknown.append(places < 0)

        spread = np.ones(expected.shape)
        reaches = np.abs(inputs - inside)
        reach = reaches.max(axis=1, initial=0)
        rows = np.flatnonzero(np.any([reach > 0, *is_unknown], axis=0))
        if len(rows):
            beyond = self._add_terms(inputs[rows], codes[rows], self.trend)
            beyond -= self._add_terms(inside[rows], codes[rows], self.trend)
            expected[rows] += beyond
            distrust = np.clip(reach[rows, None] - TRUSTED_REACH, 0, 1)
            variances = 1 + np.square(distrust * beyond / self.noise)
            errors = [*self.curve_errors, *self.unknown_errors]
            for amount, error in zip([*reaches.T, *is_unknown], errors, strict=True):
                variances += np.square(amount[rows, None] * error / self.noise)
            spread[rows] = np.sqrt(variances)
        return expected, spread

    def _add_terms(self, inputs: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        # Unlike a matrix product, this sum rounds alike whatever other rows come with a row.
        total = np.zeros((len(inputs), weights.shape[1]))
        used = np.count_nonzero(weights, axis=1)
        n_needed = np.flatnonzero(used).max(initial=-1) + 1
        terms = make_terms(inputs, codes, self.sloped, self.knots)
        for number, (_, term) in zip(range(n_needed), terms, strict=False):
            if used[number]:
                total += term[:, None] * weights[number]
        return total


def scale_inputs(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Map the range of each condition to -1 and 1. A constant becomes 0."""
    half_range = np.where(high > low, (high - low) / 2, np.inf)
    return np.clip((values - (low + high) / 2) / half_range, -MAX_INPUT, MAX_INPUT)


def make_terms(
    inputs: np.ndarray, codes: np.ndarray, sloped: tuple[np.ndarray, ...], knots: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the kind and the values of each term of the regression, in the order of its weights."""
    yield "constant", np.ones(len(inputs))
    for column in inputs.T:
        yield "line", column
    for first, second in combinations_with_replacement(inputs.T, 2):
        yield "product", first * second
    for category, levels in zip(codes.T, sloped, strict=True):
        for level in levels:
            for column in inputs.T:
                yield "slope", column * (category == level)
    for bends in knots.T:
        for column, knot in zip(inputs.T, bends, strict=True):
            yield "bend", np.maximum(column - knot, 0)
