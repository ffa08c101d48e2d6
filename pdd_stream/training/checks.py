"""Leaving out what cannot be learned, and warning of columns and thresholds that may mislead."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pdd_stream.model.calibration import Calibration, rows_needed
from pdd_stream.model.features import hash_categories
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.novelty import has_spread
from pdd_stream.runtime.errors import InputError, listing, warn
from pdd_stream.runtime.progress import Progress
from pdd_stream.training.conditions import find_condition_columns
from pdd_stream.training.dependence import find_directions, is_in_time_order, order_by_group
from pdd_stream.training.options import FitOptions, Options
from pdd_stream.training.passes import TrainingData
from pdd_stream.training.sampling import Rows, Sample
from pdd_stream.training.scaling import find_ranges, fit_scale
from pdd_stream.training.split import find_spans

MIN_ROWS = 30
# Text is a name or a note, not a category, if over this share of its cells differ.
UNIQUE_SHARE, FEW_VALUES = 0.5, 8
# Text names a period, such as a month or a batch, if time passes through this many of its values.
MIN_PERIODS = 5
# Trends are looked for in this many rows of a group, and scales in this many values.
TREND_ROWS, SCALE_VALUES = 96, 2**17
# Without a clock, a counter differs from a column that the rows were sorted by in its many even
# steps. Sorted random values have steps whose deviation is at least their mean.
MIN_COUNTER_STEPS, MAX_STEP_VARIATION = 100, 0.75
# A column dominates, or its scale is stretched, from this factor on.
MISLEADING_FACTOR = 10
# About so many columns of a wide table are tried first, to rule out that any dominates.
FEW_COLUMNS = 16
MAX_NAMED = 3


def select_categories(
    data: TrainingData, sample: Sample, keep_periods: bool = False
) -> TrainingData:
    """Leave out text that new rows would not repeat, from the sample too, and return the rest.

    That is text which is nearly unique, or which names a period, such as a month or a batch.
    """
    table, rows = data.table, sample.rows
    labels = table.spec.categories
    first = rows.raw.shape[1] - len(labels)
    if not labels:
        return data
    in_time_order = not keep_periods and is_in_time_order(rows.times, np.zeros(rows.size))
    unique, periods = [], []
    for column, label in enumerate(labels, first):
        if str(label) in table.declared_categories:
            continue
        codes = rows.raw[:, column]
        starts, stops, counts = find_spans(codes[codes != hash_categories([""])])
        if len(counts) > max(UNIQUE_SHARE * counts.sum(), FEW_VALUES):
            unique.append(label)
        elif in_time_order and len(counts) >= MIN_PERIODS and (stops - starts == counts).all():
            periods.append(label)
    left_out = unique + periods
    if not left_out:
        return data
    if not table.width and len(left_out) == len(labels):
        raise InputError(f"There is only nearly unique text ({listing(left_out)}) to learn from.")
    reasons = {"differs in nearly every row": unique, "never returns to an earlier value": periods}
    for reason, names in reasons.items():
        if names:
            warn(
                f"Text that {reason} was left out: {listing(names)}. Name such a column in index "
                "or exclude, or in categories to use it after all."
            )
    sample.drop_features([first + labels.index(label) for label in left_out])
    return replace(data, tables=tuple(table.without_categories(left_out) for table in data.tables))


def check_columns(data: TrainingData, options: Options, rows: Rows) -> np.ndarray:
    """Warn of numeric columns that may mislead, and return a mask of the counters to leave out."""
    labels, values = data.table.column_labels, rows.raw[:, : data.table.width]
    blank = find_blank_columns(values)
    if blank:
        names = listing(labels[column] for column in blank)
        warn(f"These columns are blank in every row, so any value in them will be novel: {names}.")

    directions, counters = find_counters(rows, data.table.width)
    counters &= options.scaling == "auto"
    if data.history.smoothing:
        # Its own counters are judged by their increments, so only their levels are left out.
        counters |= data.history.smoothing.counters != 0
        directions[data.history.smoothing.counters != 0] = 0
    # A condition is never judged, so it may well rise for ever.
    causes = find_condition_columns(data.table, options.conditions)
    directions[causes[causes < data.table.width]] = 0
    for column in np.flatnonzero(directions)[:MAX_NAMED].tolist():
        trend = "rises" if directions[column] > 0 else "falls"
        consequence = (
            "so it was left out of the distance; make it the index or exclude it, or give "
            "scale='standard' to use it after all."
            if counters[column]
            else "so later rows will all look novel; make it the index or exclude it, unless the "
            "rows are merely sorted by it."
        )
        warn(
            f"Column {labels[column]!r} only {trend} from row to row, like a time or a counter, "
            + consequence
        )

    is_checked = options.scaling != "auto" and options.metric != "angular"
    if is_checked and not directions.any() and rows.size >= MIN_ROWS and values.size:
        values = values[:: values.size // SCALE_VALUES + 1]
        if options.scaling is None:
            _check_units(values, labels)
        else:
            _check_scale(values, labels, options)
    return counters


def find_blank_columns(values: np.ndarray) -> list[int]:
    """Return the numbers of the columns that have no value in any row."""
    columns = np.flatnonzero(np.isnan(values[0])).tolist()
    return [column for column in columns if np.isnan(values[:, column]).all()]


def find_counters(rows: Rows, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the direction in which each column runs, if just one, and a mask of the counters.

    A counter's later values lie beyond all those of training, so its level says nothing.
    """
    directions, counters = np.zeros(width, int), np.zeros(width, bool)
    if rows.size < MIN_ROWS or width < 2:
        return directions, counters
    order, same_group = order_by_group(rows.groups)
    n_groups = int(np.count_nonzero(~same_group)) + 1
    some = order[:: -(-rows.size // (TREND_ROWS * min(n_groups, TREND_ROWS)))]
    directions = find_directions(rows.raw[some, :width], np.diff(rows.groups[some]) == 0)
    for column in np.flatnonzero(directions):
        steps = np.diff(rows.raw[order, column].astype(np.float64)) * directions[column]
        if (steps[same_group] < 0).any():
            continue
        moves = same_group & (steps > 0)
        # In a sample, the steps are even for the rows that lie between.
        paces = steps[moves] / np.diff(rows.positions[order])[moves]
        variation = min(sizes.std() / sizes.mean() for sizes in (steps[moves], paces))
        is_even = len(paces) >= MIN_COUNTER_STEPS and variation < MAX_STEP_VARIATION
        counters[column] = is_even or is_in_time_order(rows.times, rows.groups)
    return directions, counters & (not counters.all())


def _check_units(values: np.ndarray, labels: Sequence[object]) -> None:
    """Warn if, without any scale, one column dominates the distance."""
    low, high = find_ranges(values)
    varying = np.flatnonzero(has_spread(low, high))
    if len(varying) > 2 * FEW_COLUMNS:
        # Among many columns, a few mostly spread so widely that no other could dominate.
        spread = fit_scale(values[:, varying[:: len(varying) // FEW_COLUMNS]], "auto")[1]
        if MISLEADING_FACTOR * np.hypot.reduce(np.sort(spread)[:-1]) > np.nanmax(high - low):
            return
    spread = np.where(has_spread(low, high), fit_scale(values, "auto")[1], 0)
    column = int(spread.argmax())
    others = np.hypot.reduce(np.delete(spread, column), initial=0)
    if 0 < MISLEADING_FACTOR * others < spread[column]:
        warn(
            f"Column {labels[column]!r} dominates the distance, spreading "
            f"{spread[column] / others:,.0f} times wider than all others together, so faults "
            "in those will go unseen; set scale to 'auto'."
        )


def _check_scale(values: np.ndarray, labels: Sequence[object], options: Options) -> None:
    """Warn where the scale that the user chose hides faults that "auto" would show."""
    centre, spread = fit_scale(values, "auto")
    low, high = find_ranges(values)
    varies = has_spread(low, high)
    stretch = np.where(varies, fit_scale(values, str(options.scaling))[1] / spread, 0)
    for column in np.flatnonzero(stretch > MISLEADING_FACTOR)[:MAX_NAMED].tolist():
        farthest = max(low[column], high[column], key=lambda end: abs(end - centre[column]))
        warn(
            f"Column {labels[column]!r} is {farthest:.10g} in some rows, far from its usual "
            "values, which can hide real faults in it; set scale to 'auto', or declare the value "
            "in na_values if it stands for a missing one."
        )
    # `fit` takes any change in a constant for novel, whatever the scale.
    if varies.any() and not varies.all() and not isinstance(options, FitOptions):
        names = listing(labels[column] for column in np.flatnonzero(~varies).tolist())
        warn(
            "These columns never change, so they have no scale, and a change in one may be too "
            f"small to notice: {names}. fit, and the scale 'auto', catch any such change."
        )


def report_calibrations(
    calibrations: dict[str | None, Calibration],
    options: Options,
    progress: Progress,
    is_whole: bool = True,
) -> None:
    """Say how the groups' rows were held out, and warn of those with too few for the rate."""
    kinds = {calibration.kind for calibration in calibrations.values()}
    if "blocks" in kinds and options.calibration == "auto":
        progress.say(
            "Neighbouring rows are much closer than random pairs, so the rows seem ordered; "
            "long blocks were held out, since single rows would understate the false alarms."
        )
    if options.temporal:
        progress.say(
            "The rows follow each other, so each is judged with its recent past, and the threshold "
            "comes from five stretches of time; the false-alarm rate is measured, not proven."
        )
    elif "folds" in kinds:
        progress.say(
            "There are too few rows to hold any out, so the threshold comes from five folds; the "
            "false-alarm rate is then measured, not proven."
        )
    short = [name for name, found in calibrations.items() if found.false_alarm_rate > options.rate]
    if short:
        name, found = short[-1], calibrations[short[-1]]
        whose = "" if name is None else f" in {len(short):,} groups, such as {name!r}"
        warn(
            f"A false-alarm rate of {options.rate:g} takes {rows_needed(options.rate):,} rows to "
            f"calibrate on, but there are {len(found.scores):,}{whose}; the threshold is their "
            f"largest score, for about {found.false_alarm_rate:.2%} false alarms. "
            f"Give more {'rows' if is_whole else 'memory or rows'}."
        )


def check_threshold(model: Fitted, progress: Progress) -> None:
    """Tell of a threshold of 0. For counts that is a remark, but measurements should vary."""
    if model.threshold == 0 and model.false_alarm_rate is not None:
        are_counts = not np.any(model.prototypes.astype(np.float64) % 1 > 0)
        (progress.say if are_counts else warn)(
            "Nearly every calibration row is a copy of a prototype, so the threshold is 0 and any "
            "change at all is an alarm; give rows with their normal variation if they have any."
        )
