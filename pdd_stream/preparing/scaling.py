"""Fitting `scale`: on rows in memory, or on a table in blocks that depend on the budget alone."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from pdd_stream.features.spreads import is_spread
from pdd_stream.preparing.census import Census, values_at
from pdd_stream.runtime.arrays import within
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.threads import Threads, slices
from pdd_stream.store.plan import Plan
from pdd_stream.store.rows import TrainingRows, read_blocks
from pdd_stream.store.transform import Transform

# Quartiles come from a sample of at most this many rows, which fixes them to about 0.3%.
MOST_QUARTILE_ROWS = 2**18
# "auto" clips one row in this many at each end, and divides by at least this share of the range,
# so that a rare flag does not outweigh every other column.
ROWS_PER_CLIPPED, RANGE_SHARE = 1000, 0.25
# This many columns of like spread are an embedding, an image or a spectrum. They share a unit.
ALIKE_WIDTH, ALIKE_RATIO = 64, 10
VALUES_AT_ONCE = 2**17


class Moments(NamedTuple):
    """Per column. Deviations are kept unsquared, because squares can overflow or vanish."""

    rows: int
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray


def fit_scale(
    census: Census, held_out: np.ndarray, scale: str, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's centre and divisor. There must be at least one training row."""
    if scale == "auto":
        return scale_of(_sampled(census, held_out, seed), scale)
    moments = _moments(TrainingRows(census.table, Transform(), held_out), census.run)
    quartiles = None
    if scale == "robust":
        values = _sampled(census, held_out, seed)
        quartiles = np.quantile(values, [0.25, 0.5, 0.75], axis=0, overwrite_input=True)
    return _plain_scale(moments, scale, quartiles)


def scale_of(rows: np.ndarray, scale: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and divisor of each column of some rows, which may have gaps."""
    found = [(np.empty(0), np.empty(0))]
    for part in slices(rows.shape[1], VALUES_AT_ONCE // len(rows)):
        ordered = np.array(rows[:, part].T, np.float64, order="C")
        ordered[np.isnan(ordered).all(axis=1)] = 0
        ordered.sort(axis=1)
        found.append(_scale_of_sorted(ordered, scale))
    centre, divisor = map(np.concatenate, zip(*found, strict=True))
    if scale != "auto":
        return centre, divisor
    usual = float(np.median(divisor[divisor > 0])) if divisor.any() else 1.0
    divisor[divisor == 0] = usual
    if len(divisor) >= ALIKE_WIDTH and divisor.max() <= ALIKE_RATIO * usual:
        # A column in a tiny unit of its own must still count.
        divisor = np.minimum(usual, ALIKE_RATIO * divisor)
    return centre, divisor


def _scale_of_sorted(ordered: np.ndarray, scale: str) -> tuple[np.ndarray, np.ndarray]:
    """For columns as ascending rows, gaps last. Under "auto" a constant has divisor 0."""
    last = np.count_nonzero(~np.isnan(ordered), axis=1) - 1

    def at(ranks: np.ndarray) -> np.ndarray:
        return np.take_along_axis(ordered, ranks[:, None], axis=1)

    if scale != "auto":
        robust = scale == "robust"
        quartiles = np.nanquantile(ordered, [0.25, 0.5, 0.75], axis=1) if robust else None
        return _plain_scale(_of_block(ordered.T), scale, quartiles)
    cut = np.minimum(last // ROWS_PER_CLIPPED + 1, last // 2)
    low, high = at(cut), at(last - cut)
    kept = _of_block(np.where(is_spread(low, high), np.clip(ordered, low, high), ordered).T)
    divisor = np.maximum(kept.deviation, RANGE_SHARE * (kept.high - kept.low))
    return kept.mean, np.where(is_spread(kept.low, kept.high), divisor, 0.0)


def _plain_scale(
    moments: Moments, scale: str, quartiles: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    centre, divisor = moments.mean, moments.deviation
    if scale == "minmax":
        centre, divisor = moments.low, moments.high - moments.low
    elif quartiles is not None:
        lower, centre, upper = quartiles
        divisor = np.where(is_spread(lower, upper), upper - lower, moments.deviation)
    return centre, np.where(is_spread(moments.low, moments.high) & (divisor > 0), divisor, 1.0)


def _moments(rows: TrainingRows, run: Run) -> Moments:
    size = Plan(run.memory, rows.table.width).block_rows
    found: list[Moments] = []
    for moments in run.scan("fitting the scale", _of_stripe, rows, size):
        found = _folded(found + moments)
    return found[0]


def _of_stripe(threads: Threads, rows: TrainingRows, stripe: range, size: int) -> list[Moments]:
    found: list[Moments] = []
    for points, _ in read_blocks(threads, rows, stripe, size):
        if len(points):
            found = _folded([*found, _of_block(points)])
    return found


def _of_block(points: np.ndarray) -> Moments:
    columns = np.array(points.T, np.float64, order="C")
    low, high = np.fmin.reduce(columns, axis=1), np.fmax.reduce(columns, axis=1)
    average = np.nanmean if np.isnan(columns).any() else np.mean
    # Measured from its least value, a constant column has a deviation of exactly 0.
    unit = np.where(high > low, high - low, 1.0)
    columns -= low[:, None]
    columns /= unit[:, None]
    mean = average(columns, axis=1)
    columns -= mean[:, None]
    deviation = np.sqrt(average(np.square(columns, out=columns), axis=1))
    return Moments(len(points), low, high, low + mean * unit, deviation * unit)


def _folded(found: list[Moments]) -> list[Moments]:
    return [reduce(_joined, found)] if found else []


def _joined(a: Moments, b: Moments) -> Moments:
    rows, gap = a.rows + b.rows, b.mean - a.mean
    root_a, root_b = (a.rows / rows) ** 0.5, (b.rows / rows) ** 0.5
    within = np.hypot(root_a * a.deviation, root_b * b.deviation)
    low, high = np.minimum(a.low, b.low), np.maximum(a.high, b.high)
    mean = a.mean + gap * (b.rows / rows)
    return Moments(rows, low, high, mean, np.hypot(within, root_a * root_b * gap))


def _sampled(census: Census, held_out: np.ndarray, seed: int) -> np.ndarray:
    """All the training rows if they fit; else one random row in each equal stretch of them."""
    table, run = census.table, census.run
    affordable = Plan(run.memory, table.width).share(2) // (16 * table.width + 80)
    count = min(census.size, affordable, MOST_QUARTILE_ROWS)
    edges = np.arange(count + 1) * census.size // count
    positions = census.positions(np.random.default_rng(seed).integers(edges[:-1], edges[1:]))
    training = positions[~within(held_out, positions)]
    return values_at(table, training, run).astype(np.float64, copy=False)
