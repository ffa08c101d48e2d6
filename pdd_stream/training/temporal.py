"""A detector of a temporal model: a blend for rows by themselves, and the temporal rule.

Its three steps have the names and the results of those in `blend`.
"""

from dataclasses import replace

import numpy as np

from pdd_stream.model.calibration import MIN_ALARMS, Calibration, Peaks
from pdd_stream.model.detector import Detector
from pdd_stream.model.features import AGE, LEVEL, MOVE, NUMBER, RUN, column_feature, row_feature
from pdd_stream.model.novelty import has_spread
from pdd_stream.model.preprocessing import Preprocessor
from pdd_stream.model.temporal import TemporalRule, has_past, measure_maturity
from pdd_stream.runtime.parallel import one_blas_thread, slices
from pdd_stream.training import blend
from pdd_stream.training.blend import TypicalRows
from pdd_stream.training.groups import Group
from pdd_stream.training.sampling import Rows, hash_to_keys
from pdd_stream.training.scaling import RANGE_SHARE, find_ranges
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


def choose_typical_rows(group: Group, fold: Split | None = None) -> TypicalRows:
    """Fit the preprocessor on some rows outside any fold, and choose evenly spaced ones.

    No room is left for rare rows, since those and k-means would favour the faults in a history.
    """
    size = group.options.count_prototypes(group.total) or DEFAULT_SIZE
    some = np.sort(_space_evenly(group.in_time_order, max(_max_fitted_rows(group), 2 * size)))
    rows = group.rows.select(some)
    # The sample keeps stretches together, whereas the first rows by key should be scattered.
    numbers = row_feature(rows.raw, group.width, NUMBER)
    rows = rows._replace(keys=hash_to_keys(rows.groups, numbers, group.options.seed))
    preprocessor, training, _ = blend.prepare_points(replace(group, rows=rows), fold)
    steady, _ = _list_steady_rows(preprocessor, rows.select(training))
    return TypicalRows(preprocessor, some[training], _space_evenly(steady, size), 0)


def complete_detector(
    group: Group, typical: TypicalRows, fold: Split | None = None
) -> tuple[Detector, np.ndarray]:
    """Fit the blend rule, and the temporal rule too if enough rows have a past."""
    detector, positions = blend.complete_detector(group, typical)
    rows, width, preprocessor = group.rows, group.width, typical.preprocessor
    steady, has_enough = _list_steady_rows(preprocessor, rows.select(typical.training))
    if not has_enough:
        return detector, positions

    is_training = (fold or group.split).is_training(rows.positions)
    pairs = _find_consecutive(rows, group.in_time_order[is_training[group.in_time_order]], width)
    pairs = _space_evenly(pairs, _max_fitted_rows(group))
    earlier, later = (preprocessor.to_points(rows.raw[side])[:, :width] for side in pairs.T)
    forecast = _fit_forecast(earlier, later)
    del earlier, later
    rests, max_runs = _fit_runs(rows.raw, is_training, width)
    rule = _fit_rule(preprocessor, rows.raw[typical.training[steady]], forecast)
    max_runs[np.isinf(rule.units[2 * width :])] = np.inf
    rule = _allow_for_conditions(replace(rule, rests=rests, max_runs=max_runs), preprocessor)
    return replace(detector, temporal=rule), positions


def calibrate_detector(group: Group, detector: Detector) -> tuple[Detector, Calibration | None]:
    """Bring the scores of rows with and without a past to one scale, and set the threshold."""
    with_past, alone = (scores[group.in_time_order] for scores in _score_folds(group))
    is_old_enough = has_past(detector.preprocessor, group.rows.raw)[group.in_time_order]
    compared = with_past[is_old_enough & (with_past > 0)]
    rule, scores = None, alone
    if detector.temporal is not None and len(compared) >= MIN_ROWS_WITH_PAST:
        rule = replace(detector.temporal, alone_factor=_match_thresholds(group, compared, alone))
        scores = np.maximum(with_past, rule.alone_weight * rule.alone_factor * alone)[is_old_enough]
    detector = replace(detector, temporal=rule)
    if group.options.calibration == "separate":
        return detector, None
    return detector, replace(group.calibrate(scores), peaks=Peaks.of(scores))


def _score_folds(group: Group) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's scores with its past and by itself, from a detector of the other folds."""
    with_past, alone = np.zeros((2, group.rows.size))
    for fold in group.split.folds:
        detector, _ = complete_detector(group, choose_typical_rows(group, fold), fold)
        scorers = [(alone, replace(detector, temporal=None))]
        if detector.temporal is not None:
            only_past = replace(detector.temporal, alone_factor=0.0)
            scorers.append((with_past, replace(detector, temporal=only_past)))
        rows = np.searchsorted(group.rows.positions, fold.for_threshold)
        for part in slices(len(rows), _max_fitted_rows(group)):
            for scores, scorer in scorers:
                scores[rows[part]] = scorer.score(group.rows.raw[rows[part]], group.threads)[0]
    return with_past, alone


def _match_thresholds(group: Group, with_past: np.ndarray, alone: np.ndarray) -> float:
    """Return the factor that gives rows by themselves the false-alarm rate of the others."""
    options = group.options
    rate = max(options.rate, min(MIN_ALARMS / len(alone), 0.01)) + options.contamination
    wanted, found = (float(np.quantile(scores, 1 - rate)) for scores in (with_past, alone))
    return wanted / max(found, wanted / MAX_ALONE_FACTOR)


def _max_fitted_rows(group: Group) -> int:
    return max(min(MAX_FITTED_ROWS, group.room // ROOM_PARTS), 100)


def _list_steady_rows(preprocessor: Preprocessor, rows: Rows) -> tuple[np.ndarray, bool]:
    """Return the numbers of the rows with a long past, in time order, and whether those suffice.

    If they are too few for a temporal rule, return all the rows instead.
    """
    order = np.lexsort((row_feature(rows.raw, preprocessor.width, NUMBER), rows.groups))
    with_past = order[has_past(preprocessor, rows.raw)[order]]
    if len(with_past) < MIN_ROWS_WITH_PAST:
        return order, False
    is_mature = measure_maturity(preprocessor, rows.raw)[order] >= 1
    return order[is_mature] if is_mature.mean() > 0.9 else with_past, True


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
    ages, numbers = (row_feature(rows.raw, width, kind)[in_time_order] for kind in (AGE, NUMBER))
    follows = (np.diff(numbers) == 1) & (ages[1:] > 0) & (np.diff(rows.groups[in_time_order]) == 0)
    return np.column_stack([in_time_order[:-1], in_time_order[1:]])[follows]


def _fit_forecast(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Regress scaled rows on the rows before them. An intercept would change no distance."""
    n_rows, width = earlier.shape
    if not n_rows:
        return np.zeros((width, width))
    low, high = np.quantile(earlier, TAME_QUANTILES, axis=0)
    earlier, later = (np.clip(rows, low, high) for rows in (earlier, later))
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
    low, high = find_ranges(levels)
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
