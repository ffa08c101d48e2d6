"""Each column's centre and divisor, which bring columns in unlike units to one scale."""

from functools import partial
from typing import NamedTuple

import numpy as np

from pdd_stream.model.novelty import has_spread
from pdd_stream.model.preprocessing import CONSTANT_SHARE
from pdd_stream.runtime.arrays import within
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.search.transform import Transform
from pdd_stream.tables import Block
from pdd_stream.training.options import Options
from pdd_stream.training.passes import TrainingData, usable_rows
from pdd_stream.training.sampling import Sample
from pdd_stream.training.split import Split

# "auto" is fitted on this many rows. It clips one row in so many at each end, and divides by at
# least this share of the range, so that a rare flag does not outweigh every other column.
MAX_AUTO_ROWS, ROWS_PER_CLIPPED, RANGE_SHARE = 50_000, 1000, 0.25
# A column's distinct values are cut into this many parts. Their median width, times their number,
# is what the column would span without its tails and without the space between its states.
PARTS = 50
# Neighbouring values that lie this many such spans apart belong to different states. A column with
# few values may hold codes, so the step is the wider there, the fewer they are.
STATE_STEP, FEW_VALUES = 1.25, 20
# Far values may stretch a scale by up to this factor, since a heavy tail is normal and should not
# use up the false alarms. From its square on they are ignored, and between the two less and less.
MAX_STRETCH = 3
# This many columns of like spread are an embedding, an image or a spectrum. They share a unit.
ALIKE_WIDTH, ALIKE_RATIO = 64, 10
# A counter's divisor is this much too large for it to count.
COUNTER_FACTOR = 1e9
VALUES_AT_ONCE = 2**17


class Moments(NamedTuple):
    """Per column. Deviations are kept unsquared, because squares can overflow or vanish."""

    n_rows: int
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray


def fit_scale(
    values: np.ndarray, scale: str, counters: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and divisor of each column of some rows, which may have missing values.

    "auto" leaves the columns in the mask `counters` out of all distances.
    """
    found = [(np.empty(0), np.empty(0))]
    for part in slices(values.shape[1], VALUES_AT_ONCE // len(values)):
        columns = np.array(values[:, part].T, np.float64, order="C")
        columns[np.isnan(columns).all(axis=1)] = 0
        columns.sort(axis=1)
        found.append(_fit_auto(columns) if scale == "auto" else _fit_classic(columns, scale))
    centre, divisor = map(np.concatenate, zip(*found, strict=True))
    if scale != "auto":
        return centre, divisor
    usual = float(np.median(divisor[divisor > 0])) if divisor.any() else 1.0
    divisor[divisor == 0] = usual
    counters = np.zeros(len(divisor), bool) if counters is None else counters
    ignored = COUNTER_FACTOR * divisor[counters]
    if len(divisor) >= ALIKE_WIDTH and divisor[~counters].max() <= ALIKE_RATIO * usual:
        # A column in a tiny unit of its own must still count.
        divisor = np.minimum(usual, ALIKE_RATIO * divisor)
    divisor[counters] = ignored
    return centre, divisor


def fit_transform(
    data: TrainingData, options: Options, sample: Sample, split: Split, counters: np.ndarray | None
) -> Transform:
    """Fit the transform of a table of plain numbers on its training rows."""
    if not options.scaling:
        return Transform(options.metric)
    rows = sample.rows
    training = np.flatnonzero(split.is_training(rows.positions))
    if options.scaling == "auto":
        training = training[:: len(training) // MAX_AUTO_ROWS + 1]
    elif options.scaling != "robust" and sample.size < sample.total:
        # The budget alone fixes the blocks of a seekable table, and with them the rounding.
        measure = partial(_measure_block, split.held_out)
        moments = data.reduce(measure, _join_moments, "fitting the scale")
        return Transform(options.metric, *_scale_by_moments(moments, options.scaling))
    centre, divisor = fit_scale(rows.raw[training], options.scaling, counters)
    if options.scaling == "auto":
        constant = _find_constants(rows.raw, options.rate)
        unit = np.where(centre == 0, np.minimum(divisor, 1), np.abs(centre))
        divisor = np.where(constant, np.minimum(CONSTANT_SHARE * unit, divisor), divisor)
    return Transform(options.metric, centre, divisor)


def find_ranges(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's lowest and highest value as float64, or NaN if it has none."""
    low, high = (end.reduce(values, axis=0).astype(np.float64) for end in (np.fmin, np.fmax))
    return low, high


def _find_constants(values: np.ndarray, rate: float) -> np.ndarray:
    """Return a mask of the columns in which any change should be an alarm.

    Where many columns differ in just one row, as an image's border does, new rows will often
    differ in the constant ones too, and so none is.
    """
    is_constant = ~has_spread(*find_ranges(values))
    if not is_constant.any() or is_constant.all():
        return np.zeros(len(is_constant), bool)
    n_changes = np.minimum(*(np.count_nonzero(values != row, axis=0) for row in values[:2]))
    n_lone_changes = np.count_nonzero(n_changes == 1)
    return is_constant & (n_lone_changes <= rate * len(values) / 10)


def _fit_auto(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For columns as ascending rows, with missing values last. A constant has divisor 0."""
    centre, divisor = _measure_clipped(columns)
    for number in _find_columns_with_steps(columns):
        main_state = _find_main_state(columns[number])
        if main_state is not None:
            (own_centre,), (own_divisor,) = _measure_clipped(main_state[None])
            stretch = divisor[number] / own_divisor
            if stretch > MAX_STRETCH:
                centre[number] = own_centre
                divisor[number] = own_divisor * max(MAX_STRETCH**2 / stretch, 1)
    return centre, divisor


def _measure_clipped(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    last = np.count_nonzero(~np.isnan(columns), axis=1, keepdims=True) - 1
    cut = np.minimum(last // ROWS_PER_CLIPPED + 1, last // 2)
    low, high = (np.take_along_axis(columns, ranks, axis=1) for ranks in (cut, last - cut))
    kept = _measure(np.where(has_spread(low, high), np.clip(columns, low, high), columns).T)
    divisor = np.maximum(kept.deviation, RANGE_SHARE * (kept.high - kept.low))
    return kept.mean, np.where(has_spread(kept.low, kept.high), divisor, 0.0)


def _find_columns_with_steps(columns: np.ndarray) -> np.ndarray:
    """Return the sorted columns that may have several states. Most are cleared at a glance."""
    if columns.shape[1] < 3:
        return np.empty(0, np.int64)
    edges = np.linspace(0, columns.shape[1] - 1, min(PARTS + 1, columns.shape[1])).astype(int)
    spans = np.median(np.nan_to_num(np.diff(columns[:, edges])), axis=1) * (len(edges) - 1)
    return np.flatnonzero(np.fmax.reduce(np.diff(columns), axis=1) > STATE_STEP * spans / 2)


def _find_main_state(column: np.ndarray) -> np.ndarray | None:
    """Return a sorted column's values in its main state, or None if it has just one state.

    Spikes, a filler or a second state would stretch the scale, and hide faults near either state.
    """
    starts = np.flatnonzero(np.diff(column, prepend=-np.inf) > 0)
    distinct = column[starts]
    if len(distinct) < 3:
        return None
    n_values = np.count_nonzero(~np.isnan(column))
    # A few spikes can have more distinct values than all the readings of a coarse sensor.
    low, high = column[[n_values // 20, n_values - 1 - n_values // 20]]
    usual = distinct[(low <= distinct) & (distinct <= high)]
    usual = usual if len(usual) >= 3 else distinct
    edges = np.linspace(0, len(usual) - 1, min(PARTS + 1, len(usual))).astype(int)
    widths = np.sort(np.diff(usual[edges]) / np.diff(edges))
    span = widths[(len(widths) - 1) // 2] * (len(usual) - 1)
    max_step = STATE_STEP * span * max(FEW_VALUES / len(usual), 1) ** 2
    cuts = np.flatnonzero(np.diff(distinct) > max_step) + 1
    if not len(cuts):
        return None
    firsts = np.concatenate([[0], cuts, [len(distinct)]])
    row_edges = np.append(starts, n_values)[firsts]
    # The main state has the most rows. One that never varies, such as a filler, has no scale.
    varies = has_spread(distinct[firsts[:-1]], distinct[firsts[1:] - 1])
    main = np.argmax(np.diff(row_edges) * varies)
    kept = column[row_edges[main] : row_edges[main + 1]]
    return kept if varies[main] and len(kept) >= n_values / PARTS else None


def _fit_classic(columns: np.ndarray, scale: str) -> tuple[np.ndarray, np.ndarray]:
    moments = _measure(columns.T)
    centre, divisor = _scale_by_moments(moments, scale)
    if scale != "robust":
        return centre, divisor
    lower, centre, upper = np.nanquantile(columns, [0.25, 0.5, 0.75], axis=1)
    return centre, np.where(has_spread(lower, upper), upper - lower, divisor)


def _scale_by_moments(moments: Moments, scale: str) -> tuple[np.ndarray, np.ndarray]:
    centre, divisor = moments.mean, moments.deviation
    if scale == "minmax":
        centre, divisor = moments.low, moments.high - moments.low
    return centre, np.where(has_spread(moments.low, moments.high) & (divisor > 0), divisor, 1.0)


def _measure(values: np.ndarray) -> Moments:
    columns = np.array(values.T, np.float64, order="C")
    low, high = np.fmin.reduce(columns, axis=1), np.fmax.reduce(columns, axis=1)
    average = np.nanmean if np.isnan(columns).any() else np.mean
    # Measured from its least value, a constant column has a deviation of exactly 0.
    unit = np.where(high > low, high - low, 1.0)
    columns -= low[:, None]
    columns /= unit[:, None]
    mean = average(columns, axis=1)
    columns -= mean[:, None]
    deviation = np.sqrt(average(np.square(columns, out=columns), axis=1))
    return Moments(len(values), low, high, low + mean * unit, deviation * unit)


def _measure_block(
    held_out: np.ndarray, block: Block, raw: np.ndarray, threads: Threads
) -> Moments | None:
    rows = usable_rows(block)
    rows = rows[~within(held_out, block.start + rows)]
    return _measure(raw[rows]) if len(rows) else None


def _join_moments(old: Moments, new: Moments) -> Moments:
    n_rows, shift = old.n_rows + new.n_rows, new.mean - old.mean
    old_root, new_root = (old.n_rows / n_rows) ** 0.5, (new.n_rows / n_rows) ** 0.5
    inside = np.hypot(old_root * old.deviation, new_root * new.deviation)
    low, high = np.minimum(old.low, new.low), np.maximum(old.high, new.high)
    mean = old.mean + shift * (new.n_rows / n_rows)
    return Moments(n_rows, low, high, mean, np.hypot(inside, old_root * new_root * shift))
