"""Keeping rows out of training: one set to choose theta, and another to set the threshold."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pdd_stream.model.calibration import rows_needed, threshold_rank
from pdd_stream.model.scoring import MOST_CALIBRATION_ROWS
from pdd_stream.preparing.census import Census, values_at
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.threads import slices
from pdd_stream.search.scoring import Scorer
from pdd_stream.store.plan import Plan
from pdd_stream.store.transform import Transform
from pdd_stream.tables import Table

KINDS = ("auto", "random", "blocks")
THETA_ROWS = 1000
# The threshold rests on this many alarms among its rows, as far as the data can spare them.
FEWEST_ALARMS, MOST_ALARMS = 20, 100
# Ordered rows say less each, so blocks take these shares of them: for theta, for the threshold.
BLOCKS, BLOCK_SHARES = 10, (0.05, 0.15)
ORDER_PAIRS = 1000
# Rows are ordered if neighbours are at most this far apart, as a share of what strangers are.
ORDERED_DISTANCE = 0.7


class HeldOut(NamedTuple):
    """Ascending positions. Long blocks are thinned, so `ranges` may hold more than the two sets."""

    ranges: np.ndarray
    for_theta: np.ndarray
    for_threshold: np.ndarray


def least_rows(rate: float) -> int:
    """The fewest usable rows that can spare a calibration set, which is at most half of them."""
    return max(2 * rows_needed(rate), 3)


def set_sizes(rows: int, rate: float, kind: str) -> tuple[int, int]:
    """How many of `rows` to hold out for theta, and how many for the threshold."""
    if rows < least_rows(rate):
        raise InputError(
            f"A false-alarm rate of {rate:g} needs at least {least_rows(rate):,} usable rows, "
            f"{rows_needed(rate):,} of them to calibrate on, but there are {rows:,}; give more "
            "rows, a higher false_alarm_rate, separate calibration data, or theta."
        )
    wanted = max(FEWEST_ALARMS / rate, min(rows / 20, MOST_ALARMS / rate, MOST_CALIBRATION_ROWS))
    # Rows beyond a whole number of alarms would only push the rate below the one asked for.
    alarms = max(threshold_rank(rate, int(min(wanted, rows / 5))), 1)
    second = max(math.ceil(round(alarms / rate, 6)) - 1, rows_needed(rate))
    first = theta_rows(rows, kind)
    return first, max(second, int(BLOCK_SHARES[1] * rows)) if kind == "blocks" else second


def theta_rows(rows: int, kind: str) -> int:
    size = min(max(rows // 10, 1), THETA_ROWS)
    return max(size, int(BLOCK_SHARES[0] * rows)) if kind == "blocks" else size


def hold_out(census: Census, sizes: tuple[int, int], rate: float, kind: str, seed: int) -> HeldOut:
    """Pick two sets of usable rows, as "random" rows or as "blocks". Either size may be 0."""
    rng = np.random.default_rng([seed, census.size])
    if kind == "blocks":
        most = max(MOST_CALIBRATION_ROWS, math.ceil(FEWEST_ALARMS / rate))
        spans, first, second = _blocks(census.size, *sizes, most, rng)
    else:
        ranks = rng.choice(census.size, sum(sizes), replace=False)
        first, second = map(np.sort, np.split(ranks, [sizes[0]]))
        spans = np.sort(ranks)[:, None] + [0, 1]
    wanted = [spans[:, 0], spans[:, 1] - 1, first, second]
    found = census.positions(np.concatenate(wanted))
    starts, lasts, first, second = np.split(found, np.cumsum([len(one) for one in wanted[:-1]]))
    return HeldOut(_merged(starts, lasts + 1), first, second)


def looks_ordered(census: Census, scaled: bool, seed: int) -> bool:
    """Whether neighbouring rows are markedly closer to each other than random pairs are."""
    table, run = census.table, census.run
    most = max(Plan(run.memory, table.width).block_rows, 64)
    count = min(ORDER_PAIRS, census.size - 1, most)
    if count < 2:
        return False
    ranks = np.random.default_rng(seed).choice(census.size - 1, count, replace=False)
    positions = census.positions(np.concatenate([ranks, ranks + 1]))
    pairs = values_at(table, positions, run).astype(np.float64)
    pairs -= pairs[0].copy()
    spread = np.abs(pairs).mean(axis=0)
    pairs /= np.where(spread > 0, spread, 1) if scaled else spread.max() or 1
    rows, following = np.split(pairs, 2)
    near = np.linalg.norm(rows - following, axis=1)
    far = np.linalg.norm(rows - np.roll(following, 1, axis=0), axis=1)
    # A sign test keeps small tables from seeming ordered by chance; the cap disarms outliers.
    signs, cap = np.sign(far - near), np.quantile(far, 0.9)
    return bool(
        signs.sum() > 4 * math.sqrt(np.count_nonzero(signs))
        and np.minimum(near, cap).sum() < ORDERED_DISTANCE * np.minimum(far, cap).sum()
    )


def points_at(
    table: Table, positions: np.ndarray, transform: Transform, run: Run
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the transformed rows at `positions` with those positions, a batch at a time."""
    for batch in slices(len(positions), Plan(run.memory, table.width).block_rows):
        where = positions[batch]

        def describe(row: int, where: np.ndarray = where) -> str:
            return table.describe_row(where[row])

        yield transform.apply(values_at(table, where, run), describe), where


def score_rows(
    table: Table, positions: np.ndarray, transform: Transform, scorer: Scorer, run: Run
) -> np.ndarray:
    """The anomaly scores of the rows at `positions`."""
    with run.progress.phase("calibrating"):
        batches = points_at(table, positions, transform, run)
        scores = [scorer.least(points, run.threads)[0] for points, _ in batches]
    return np.concatenate([np.empty(0), *scores])


def _blocks(
    rows: int, first: int, second: int, most: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One block of ranks somewhere in each equal stretch of the rows, and the two sets in them.

    The first set lies at the ends of each block, keeping the second away from training rows.
    """
    count = min(BLOCKS, max(first, second))
    ends, middles, gaps = (
        np.diff(np.arange(count + 1) * size // count)
        for size in (first, second, rows - first - second)
    )
    stretches = ends + middles + gaps
    starts = np.cumsum(stretches) - stretches + rng.integers(gaps + 1)
    inner, stops = starts + ends // 2, starts + ends + middles
    flanks = np.column_stack([starts, inner, inner + middles, stops]).reshape(-1, 2)
    return (
        np.column_stack([starts, stops]),
        _spread_over(flanks, THETA_ROWS),
        _spread_over(np.column_stack([inner, inner + middles]), most),
    )


def _spread_over(spans: np.ndarray, most: int) -> np.ndarray:
    """All the ranks in `spans`, or `most` of them at even steps."""
    ends = np.cumsum(spans[:, 1] - spans[:, 0])
    count = min(int(ends[-1]), most)
    picks = np.arange(count) * ends[-1] // max(count, 1)
    return picks + (spans[:, 1] - ends)[np.searchsorted(ends, picks, side="right")]


def _merged(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Ascending ranges, with those that touch joined."""
    edges, times = np.unique(np.concatenate([starts, stops]), return_counts=True)
    return edges[times == 1].reshape(-1, 2)
