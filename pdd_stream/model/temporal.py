"""The rule by which a temporal model scores a row together with its recent past."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pdd_stream.model.features import AGE, BEFORE, LEVEL, MOVE, column_feature, row_feature
from pdd_stream.model.preprocessing import Preprocessor
from pdd_stream.runtime.parallel import Threads

# What is wrong with a column. Arrays hold the places in this tuple.
SYMPTOMS = ("unusual", "too high", "too low", "noisy", "stuck")
UNUSUAL, TOO_HIGH, TOO_LOW, NOISY, STUCK = range(5)
# Noise is surprising too, so activity that is this many units too high is named before a surprise.
NOISY_UNITS = 4
# A step or a spike raises activity too. But then the level is off by more than so many moves, and
# later the column is calm: it strays from its level by less than this share of a move.
NOISE_REACH, CALM_SHARE = 2, 0.2
# A column is noisy if its moves have grown this many times as much as those of its conditions.
OUTPACING = 2
_ONE_THREAD = Threads(1)


@dataclass(frozen=True, eq=False, kw_only=True)
class TemporalRule:
    """A row's score is its root mean square distance from the nearest prototypes, in three views.

    A column's *level* is its running mean. Its *surprise* is the running mean of what a forecast
    from the whole previous row missed. Its *activity* is the logarithm of its recent moves, which
    is low if it is stuck and high if it is noisy.

    Attributes:
        forecast: (width, width), which turns a scaled row into the next.
        usual_moves: each column's mean move from row to row.
        rests: (width, some), the values at which a column stands by nature, or NaN.
        max_runs: for how many rows a column may keep any other value.
        units: (3 × width,), the divisors of the views. One that is infinite leaves its view out.
        alone_factor: brings the score of a row by itself, from the detector's own rule, to this
            rule's scale. That is the whole score of a row without a past.
        alone_weight: the share of that score which a row with a past gets at least, since running
            means blur one wrong row.
    """

    forecast: np.ndarray
    usual_moves: np.ndarray
    rests: np.ndarray
    max_runs: np.ndarray
    units: np.ndarray
    alone_factor: float = 1.0
    alone_weight: float = 0.4
    neighbours: int = 10

    def to_views(self, preprocessor: Preprocessor, raw: np.ndarray) -> np.ndarray:
        """Return the levels, surprises and activities of some rows, and then their flags."""
        from pdd_stream.model.history_loops import make_views

        assert preprocessor.smoothing is not None
        scaled = scale_levels(preprocessor, raw)
        counters = preprocessor.smoothing.counters
        if preprocessor.conditions is not None and counters.any():
            raw = _condition_increments(preprocessor, raw, counters != 0)
        views = np.empty((len(raw), 2 * preprocessor.width + scaled.shape[1]))
        # Read-only arrays would have the loop compiled again.
        arrays = self.forecast, self.usual_moves, self.rests, self.max_runs, self.units
        inputs = raw, scaled, counters, *arrays
        make_views(*(array if array.flags.carray else array.copy() for array in inputs), views)
        return views


def scale_levels(preprocessor: Preprocessor, raw: np.ndarray) -> np.ndarray:
    """Return the points of the rows' levels, and below them those of the levels a row earlier."""
    width, both = preprocessor.width, np.concatenate([raw, raw])
    both[: len(raw), :width] = column_feature(raw, width, LEVEL)
    both[len(raw) :, :width] = column_feature(raw, width, BEFORE)
    return preprocessor.to_points(both)


def _condition_increments(
    preprocessor: Preprocessor, raw: np.ndarray, is_counter: np.ndarray
) -> np.ndarray:
    """Return raw features in which a counter's level is what the conditions leave of it."""
    width, levels, raw = preprocessor.width, raw.copy(), raw.copy()
    levels[:, :width] = column_feature(raw, width, LEVEL)
    residuals = preprocessor.remove_conditions(levels)
    column_feature(raw, width, LEVEL)[:, is_counter] = residuals[:, is_counter]
    return raw


def has_past(preprocessor: Preprocessor, raw: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose histories are long enough for their levels to be steady."""
    assert preprocessor.smoothing is not None
    return row_feature(raw, preprocessor.width, AGE) >= 2 * preprocessor.smoothing.level_rows


def measure_maturity(preprocessor: Preprocessor, raw: np.ndarray) -> np.ndarray:
    """Return how far each row's activity can be trusted, which it can fully from 1 on."""
    assert preprocessor.smoothing is not None
    return row_feature(raw, preprocessor.width, AGE) / (2 * preprocessor.smoothing.move_rows)


class Deviations(NamedTuple):
    """For some rows and each column, the expected value, the squared distance and the symptom."""

    expected: np.ndarray
    squares: np.ndarray
    symptoms: np.ndarray


class TemporalScorer:
    """The temporal rule over indexed prototypes. Its methods take only rows that have a past."""

    def __init__(self, rule: TemporalRule, preprocessor: Preprocessor, raw: np.ndarray) -> None:
        from pdd_stream.search.index import Index

        assert preprocessor.smoothing is not None
        self.rule, self.preprocessor, width = rule, preprocessor, preprocessor.width
        self._is_counter = preprocessor.smoothing.counters != 0
        # The loop checks no bounds.
        lengths = map(len, (rule.usual_moves, rule.rests, rule.max_runs))
        if {*rule.forecast.shape, *lengths, len(rule.units) / 3} != {width}:
            raise ValueError("The rule does not fit its prototypes.")
        self._points = rule.to_views(preprocessor, raw)
        self._activity = slice(2 * width, 3 * width)
        self._index = Index(self._points, "euclidean", _ONE_THREAD)
        self._index_of_others: Index = Index(np.delete(self._points, self._activity, axis=1))
        self._neighbours = min(rule.neighbours, len(raw))

    def score(self, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's score and its nearest prototype."""
        distances, nearest = self._index.nearest(self._to_views(raw), self._neighbours, _ONE_THREAD)
        # A running sum adds in one order, however many rows there are.
        squares = (distances * distances).cumsum(axis=1)[:, -1]
        return np.sqrt(squares / self._neighbours), nearest[:, 0]

    def explain(self, raw: np.ndarray) -> Deviations:
        """Compare each row's views with the mean of its nearest prototypes."""
        preprocessor, views, width = self.preprocessor, self._to_views(raw), self.preprocessor.width
        nearest = self._index.nearest(views, self._neighbours, _ONE_THREAD)[1]
        offsets = views - sum(self._points[numbers] for numbers in nearest.T) / self._neighbours
        level, surprise, activity, flags = np.split(offsets, width * np.arange(1, 4), axis=1)
        squares = np.hstack([level**2 + surprise**2 + activity**2, flags**2])

        units = np.nan_to_num(self.rule.units, posinf=0).reshape(3, width)
        shift = np.where(np.abs(level) >= np.abs(surprise), level * units[0], surprise * units[1])
        values, levels = raw[:, :width], scale_levels(preprocessor, raw)[: len(raw), :width]
        # A counter would stand elsewhere by as much as its increment is off.
        is_counter = self._is_counter
        expected = np.where(is_counter, values - shift, preprocessor.to_values(levels - shift, raw))

        now, before, move = (column_feature(raw, width, mean) for mean in (LEVEL, BEFORE, MOVE))
        offset = np.abs(np.where(is_counter, shift, now - expected))
        stray = np.abs(now - before) + np.where(is_counter, np.inf, np.abs(values - now))
        is_largest = activity**2 > np.maximum(level**2, surprise**2)
        is_stuck = (activity < -NOISY_UNITS) | (is_largest & (activity < 0))
        is_active = (activity > NOISY_UNITS) | is_largest | self._outpaces_conditions(move)
        is_active &= offset < NOISE_REACH * move
        cases = [is_stuck, is_active & (stray > CALM_SHARE * move), is_active | is_largest]
        symptoms = np.select(cases, [STUCK, NOISY, UNUSUAL], name_directions(shift))
        return Deviations(expected, preprocessor.sum_by_column(squares), symptoms)

    def _outpaces_conditions(self, moves: np.ndarray) -> np.ndarray:
        """Return a mask of the moves that have grown far more than those of any condition.

        It names the symptom of a column that follows conditions, and so has no view of activity.
        """
        conditions, growth = self.preprocessor.conditions, moves / self.rule.usual_moves
        if conditions is None or not len(conditions.columns):
            return np.zeros(moves.shape, bool)
        explained = np.fmax.reduce(growth[:, conditions.inputs], axis=1, initial=1)
        return np.isinf(self.rule.units[self._activity]) & (growth > OUTPACING * explained[:, None])

    def _to_views(self, raw: np.ndarray) -> np.ndarray:
        """Return views in which a young history borrows activity from a similar prototype."""
        views, novelty = self.rule.to_views(self.preprocessor, raw), self.preprocessor.novelty
        width = self.preprocessor.width
        if novelty is not None and novelty.tolerated is not None:
            # These columns were constant in training, and are not to be judged.
            columns = np.flatnonzero(np.tile(novelty.tolerated[width : 2 * width], 3))
            views[:, columns] = self._points[0, columns]
        maturity = measure_maturity(self.preprocessor, raw)
        young = (maturity < 1).nonzero()[0]
        if len(young):
            others = np.delete(views[young], self._activity, axis=1)
            similar = self._index_of_others.min_score(others, _ONE_THREAD)[1]
            borrowed = self._points[similar, self._activity]
            measured = views[young, self._activity]
            views[young, self._activity] = borrowed + maturity[young, None] * (measured - borrowed)
        return views


def goes_against(symptoms: np.ndarray | int, differences: np.ndarray | float) -> np.ndarray | bool:
    """Tell whether differences from the expected values have the other sign than their symptoms.

    That can happen because a symptom sums up several rows.
    """
    return (symptoms == TOO_HIGH) & (differences < 0) | (symptoms == TOO_LOW) & (differences > 0)


def name_directions(differences: np.ndarray) -> np.ndarray:
    """Return the symptom that the sign of each difference stands for."""
    return np.select([differences > 0, differences < 0], [TOO_HIGH, TOO_LOW], UNUSUAL)
