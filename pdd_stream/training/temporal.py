"""One detector of a temporal model: a blend for rows by themselves, and the temporal rule."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pdd_stream.model.calibration import MIN_ALARMS, Peaks
from pdd_stream.model.detector import Detector
from pdd_stream.model.history_layout import (
    AGE,
    LEVEL,
    MOVE,
    NUMBER,
    RUN,
    column_feature,
    row_feature,
)
from pdd_stream.model.novelty import has_spread
from pdd_stream.model.preprocessing import Preprocessor
from pdd_stream.model.temporal import TemporalRule, has_past, measure_maturity
from pdd_stream.runtime.parallel import one_blas_thread, slices
from pdd_stream.training.blend import Group, Settings, choose_typical_rows, complete_detector
from pdd_stream.training.options import count_for
from pdd_stream.training.sampling import Rows, hash_to_keys
from pdd_stream.training.scaling import RANGE_SHARE
from pdd_stream.training.split import Split

# More prototypes detected no better on real machines, and make each row slower to score.
DEFAULT_SIZE = 1000
# Scales and forecasts are fitted on this many rows at most, and on a quarter of the sample's room.
MAX_FITTED_ROWS, ROOM_PARTS = 10_000, 4
# With fewer rows that have a past, a detector judges every row by itself.
MIN_ROWS_WITH_PAST = 20
# The ridge keeps the forecast stable where columns are copies of each other. Wild readings, beyond
# these quantiles, must not steer it.
RIDGE, TAME_QUANTILES = 0.01, (0.001, 0.999)
# A column may rest at a few values, each of which has this share of the rows.
MAX_RESTS, REST_SHARE = 4, 0.02
# It is stuck at another one for this many times its longest run, and two rows more. That is only
# watched if it spends this share of the rows elsewhere, and there mostly changes with each row.
RUN_MARGIN, MOVING_SHARE, LIVELY_SHARE = 3, 0.1, 0.5
# Noiseless signals must not make rounding errors count. These are the smallest units of a scaled
# level or surprise, of an activity, and of an increment as a share of the usual one.
MIN_UNIT, MIN_ACTIVITY_UNIT, MIN_INCREMENT_SHARE = 1e-3, 0.05, 1e-3
MAX_ALONE_FACTOR = 1e6


class Learned(NamedTuple):
    """A detector, its prototypes' positions, and the scores of rows that it was not made from."""

    detector: Detector
    positions: np.ndarray
    scores: np.ndarray | None = None
    peaks: Peaks | None = None


def learn_temporal_detector(settings: Settings, group: Group) -> Learned:
    """Learn from all of a group's rows, and score each fold by a detector of the other folds."""
    rows, preprocessor = group.rows, settings.unfitted_preprocessor
    numbers = row_feature(rows.raw, settings.width, NUMBER)
    in_time_order = np.lexsort((numbers, rows.groups))
    # The sample keeps stretches together, whereas the first rows by key should be scattered.
    rows = rows._replace(keys=hash_to_keys(rows.groups, numbers, settings.options.seed))
    detector, positions = _make_detector(settings, group._replace(rows=rows), in_time_order)

    with_past, alone = np.zeros(rows.size), np.zeros(rows.size)
    for fold in group.split.folds:
        own = np.searchsorted(rows.positions, fold.for_threshold)
        partial = _make_detector(settings, group._replace(rows=rows), in_time_order, fold)[0]
        for part in slices(len(own), _max_fitted_rows(settings)):
            raw = rows.raw[own[part]]
            alone[own[part]] = replace(partial, temporal=None).score(raw, settings.threads)[0]
            if partial.temporal is not None:
                without_alone = replace(partial.temporal, alone_factor=0.0)
                scorer = replace(partial, temporal=without_alone)
                with_past[own[part]] = scorer.score(raw, settings.threads)[0]

    scores = alone[in_time_order]
    counted = in_time_order[(has_past(preprocessor, rows.raw) & (with_past > 0))[in_time_order]]
    rule = detector.temporal if len(counted) >= MIN_ROWS_WITH_PAST else None
    if rule is not None:
        factor = _match_thresholds(settings, with_past[counted], alone)
        rule = replace(rule, alone_factor=factor)
        counted = in_time_order[has_past(preprocessor, rows.raw)[in_time_order]]
        scores = np.maximum(with_past, rule.alone_weight * factor * alone)[counted]
    return Learned(replace(detector, temporal=rule), positions, scores, Peaks.of(scores))


def _match_thresholds(settings: Settings, with_past: np.ndarray, alone: np.ndarray) -> float:
    """Return the factor that gives rows by themselves the false-alarm rate of the others."""
    options = settings.options
    rate = max(options.rate, min(MIN_ALARMS / len(alone), 0.01)) + options.contamination
    wanted, found = (float(np.quantile(scores, 1 - rate)) for scores in (with_past, alone))
    return wanted / max(found, wanted / MAX_ALONE_FACTOR)


def _max_fitted_rows(settings: Settings) -> int:
    return max(min(MAX_FITTED_ROWS, settings.sample_room // ROOM_PARTS), 100)


def _make_detector(
    settings: Settings, group: Group, in_time_order: np.ndarray, fold: Split | None = None
) -> tuple[Detector, np.ndarray]:
    """Return a detector of a group's rows outside any fold, and its prototypes' positions."""
    options, width, rows = settings.options, settings.width, group.rows
    size = count_for(options.max_prototypes or DEFAULT_SIZE, group.total)
    some = _space_evenly(in_time_order, max(_max_fitted_rows(settings), 2 * size))
    few = rows.select(np.sort(some))
    # Only the preprocessor and the inliers are wanted of this.
    single = replace(settings, options=replace(options, max_prototypes=1))
    typical = choose_typical_rows(single, group._replace(rows=few, total=few.size), fold)
    preprocessor, training = typical.preprocessor, few.raw[typical.training]

    # Evenly spaced rows are kept, since k-means would spend prototypes on the faults in a history.
    usable = np.lexsort((row_feature(training, width, NUMBER), few.groups[typical.training]))
    is_mature = measure_maturity(preprocessor, training)[usable] >= 1
    with_past = usable[has_past(preprocessor, training)[usable]]
    has_enough = len(with_past) >= MIN_ROWS_WITH_PAST
    if has_enough:
        usable = usable[is_mature] if is_mature.mean() > 0.9 else with_past
    chosen = _space_evenly(usable, size)
    typical = typical._replace(prototypes=chosen, size=len(chosen))
    detector, positions = complete_detector(settings, few, typical)
    if not has_enough:
        return detector, positions

    is_training = (fold or group.split).is_training(rows.positions)
    pairs = _find_consecutive(rows, in_time_order[is_training[in_time_order]], width)
    pairs = _space_evenly(pairs, _max_fitted_rows(settings))
    forecast = _fit_forecast(*(preprocessor.to_points(rows.raw[own])[:, :width] for own in pairs.T))
    rests, max_runs = _fit_runs(rows.raw, is_training, width)
    rule = _fit_rule(preprocessor, training[usable], forecast)
    max_runs[np.isinf(rule.units[2 * width :])] = np.inf
    rule = _allow_for_conditions(replace(rule, rests=rests, max_runs=max_runs), preprocessor)
    return replace(detector, temporal=rule), positions


def _allow_for_conditions(rule: TemporalRule, preprocessor: Preprocessor) -> TemporalRule:
    """Return a rule that takes no change in the named conditions for a fault."""
    conditions, width = preprocessor.conditions, preprocessor.width
    if conditions is None or not len(conditions.columns):
        return rule
    n_categories = len(preprocessor.encoding.levels) if preprocessor.encoding else 0
    # A column moves as much as its causes do, so only a run of equal values shows it stuck.
    units, follows_mode = rule.units.copy(), np.zeros(width, bool)
    for feature, offsets in zip(conditions.code_features, conditions.offsets, strict=True):
        if feature >= -n_categories and width + n_categories + feature in conditions.columns:
            follows_mode |= offsets.any(axis=0)
    units[2 * width :][conditions.weights[1:].any(axis=0) | follows_mode] = np.inf
    # Running means lag behind a change of mode and blur a curve, which the row by itself does not.
    is_blurred = follows_mode.any() or conditions.weights[1 + len(conditions.inputs) :].any()
    return replace(rule, units=units, alone_weight=1.0 if is_blurred else rule.alone_weight)


def _space_evenly(items: np.ndarray, max_count: int) -> np.ndarray:
    """Return one item from each equal part, at varying places, lest they keep time with a cycle."""
    if len(items) <= max_count:
        return items
    edges = np.arange(max_count + 1) * len(items) // max_count
    return items[np.random.default_rng(0).integers(edges[:-1], edges[1:])]


def _find_consecutive(rows: Rows, in_time_order: np.ndarray, width: int) -> np.ndarray:
    """Return (pairs, 2), the numbers of rows that follow each other in a history."""
    ages, numbers = (row_feature(rows.raw, width, own)[in_time_order] for own in (AGE, NUMBER))
    follows = (np.diff(numbers) == 1) & (ages[1:] > 0) & (np.diff(rows.groups[in_time_order]) == 0)
    return np.column_stack([in_time_order[:-1], in_time_order[1:]])[follows]


def _fit_forecast(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Regress scaled rows on the rows before them. An intercept would change no distance."""
    n_rows, width = earlier.shape
    if not n_rows:
        return np.zeros((width, width))
    low, high = np.quantile(earlier, TAME_QUANTILES, axis=0)
    earlier, later = (np.clip(own, low, high) for own in (earlier, later))
    earlier -= earlier.mean(axis=0)
    # LAPACK's last digits depend on its threads, and a model must not.
    with one_blas_thread():
        gram = earlier.T @ earlier
        gram[np.diag_indices(width)] += RIDGE * np.maximum(gram.diagonal(), n_rows)
        return np.linalg.solve(gram, earlier.T @ later)


def _fit_runs(raw: np.ndarray, is_training: np.ndarray, width: int) -> tuple[np.ndarray, ...]:
    """Return the values at which each column rests, and how long it may keep any other."""
    rests, max_runs = np.full((width, MAX_RESTS), np.nan), np.full(width, np.inf)
    for column in range(width):
        kept = is_training & ~np.isnan(raw[:, column])
        values, runs = raw[kept, column], column_feature(raw, width, RUN)[kept, column]
        distinct, counts = np.unique(values[runs > 1], return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[:MAX_RESTS]
        resting = distinct[commonest[counts[commonest] >= REST_SHARE * len(values)]]
        rests[column, : len(resting)] = resting
        runs = runs[~np.isin(values, resting)]
        if len(runs) > MOVING_SHARE * len(values) and np.mean(runs == 1) > LIVELY_SHARE:
            max_runs[column] = RUN_MARGIN * runs.max() + 2
    return rests, max_runs


def _fit_rule(preprocessor: Preprocessor, raw: np.ndarray, forecast: np.ndarray) -> TemporalRule:
    """Fit the units of the views on some rows that have a past. No run is too long for it yet."""
    assert preprocessor.smoothing is not None
    width, is_counter = preprocessor.width, preprocessor.smoothing.counters != 0
    levels, moves = (column_feature(raw, width, feature) for feature in (LEVEL, MOVE))
    usual_moves = np.nansum(moves, axis=0) / np.maximum(np.sum(moves >= 0, axis=0), 1)
    low, high = np.fmin.reduce(levels, axis=0), np.fmax.reduce(levels, axis=0)
    increments = np.nan_to_num(np.maximum(np.abs(low), np.abs(high))) * is_counter
    varies = has_spread(low, high) & (usual_moves > MIN_INCREMENT_SHARE * increments)
    forecast = forecast * np.outer(~is_counter, ~is_counter)
    rule = TemporalRule(
        forecast=forecast,
        usual_moves=np.where(usual_moves > 0, usual_moves, 1.0),
        rests=np.empty((width, 0)),
        max_runs=np.full(width, np.inf),
        units=np.ones(3 * width),
    )
    views = rule.to_views(preprocessor, raw)[:, : 3 * width]
    level, surprise, activity = units = _measure_spreads(views).reshape(3, width)
    level[:] = np.maximum(level, np.where(is_counter, MIN_INCREMENT_SHARE * increments, MIN_UNIT))
    surprise[:] = np.maximum(surprise, MIN_UNIT)
    activity[:] = np.maximum(activity, MIN_ACTIVITY_UNIT)
    # A constant keeps the scale that it has, and a counter that only repeats the clock is left out.
    units[:2, ~has_spread(low, high)], activity[~varies] = 1, np.inf
    surprise[is_counter], level[is_counter & ~varies] = np.inf, np.inf
    if preprocessor.conditions is not None:
        units[:, preprocessor.conditions.inputs] = np.inf
    return replace(rule, units=units.ravel())


def _measure_spreads(views: np.ndarray) -> np.ndarray:
    """Return each view's deviation or a share of its range, without its wildest values.

    Unlike the scale "auto", this counts far states, because machines have bursts by nature.
    """
    low, high = np.quantile(views, TAME_QUANTILES, axis=0)
    tame = np.where(low < high, np.clip(views, low, high), views)
    return np.maximum(tame.std(axis=0), RANGE_SHARE * np.ptp(tame, axis=0))
