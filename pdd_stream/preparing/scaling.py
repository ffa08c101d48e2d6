"""Fitting `scale` on the training rows, in blocks that depend on the memory budget alone."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from pdd_stream.preparing.census import Census, values_at
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.stripes import LANES, stripes_of
from pdd_stream.runtime.threads import Threads
from pdd_stream.store.plan import Plan
from pdd_stream.store.rows import TrainingRows, read_blocks
from pdd_stream.store.transform import Transform

SCALES = ("standard", "robust", "minmax")
# Quartiles come from a sample of at most this many rows, which fixes them to about 0.3%.
MOST_QUARTILE_ROWS = 2**18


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
    moments = _moments(TrainingRows(census.table, Transform(), held_out), census.run)
    centre, divisor = moments.mean, moments.deviation
    if scale == "minmax":
        centre, divisor = moments.low, moments.high - moments.low
    elif scale == "robust":
        lower, centre, upper = _quartiles(census, held_out, seed)
        divisor = np.where(upper > lower, upper - lower, moments.deviation)
    return centre, np.where(divisor > 0, divisor, 1.0)


def _moments(rows: TrainingRows, run: Run) -> Moments:
    size = Plan(run.memory, rows.table.width).block_rows
    stripes = stripes_of(rows.span, size)
    found: list[Moments] = []
    with run.progress.phase("fitting the scale", len(rows.span)) as reach:
        results = run.executor.map(_of_stripe, ((rows, one, size) for one in stripes), LANES)
        for stripe, moments in zip(stripes, results, strict=True):
            found = _folded(found + moments)
            reach(stripe.stop)
    run.bytes_read += len(rows.span) * rows.row_bytes
    run.tasks += len(stripes)
    return found[0]


def _of_stripe(threads: Threads, rows: TrainingRows, stripe: range, size: int) -> list[Moments]:
    found: list[Moments] = []
    for points, _ in read_blocks(threads, rows, stripe, size):
        if len(points):
            found = _folded([*found, _of_block(points)])
    return found


def _of_block(points: np.ndarray) -> Moments:
    columns = np.array(points.T, np.float64, order="C")
    low, high = columns.min(axis=1), columns.max(axis=1)
    # Measured from its least value, a constant column has a deviation of exactly 0.
    unit = np.where(high > low, high - low, 1.0)
    columns -= low[:, None]
    columns /= unit[:, None]
    mean = columns.mean(axis=1)
    columns -= mean[:, None]
    deviation = np.sqrt(np.square(columns, out=columns).mean(axis=1))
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


def _quartiles(census: Census, held_out: np.ndarray, seed: int) -> np.ndarray:
    """Exact if all the rows fit; else from one random row in each equal stretch of them."""
    table, run = census.table, census.run
    affordable = Plan(run.memory, table.width).share(2) // (16 * table.width + 80)
    count = min(census.size, affordable, MOST_QUARTILE_ROWS)
    edges = np.arange(count + 1) * census.size // count
    positions = census.positions(np.random.default_rng(seed).integers(edges[:-1], edges[1:]))
    training = np.searchsorted(held_out.ravel(), positions, side="right") % 2 == 0
    values = values_at(table, positions[training], run).astype(np.float64, copy=False)
    return np.quantile(values, [0.25, 0.5, 0.75], axis=0, overwrite_input=True)
