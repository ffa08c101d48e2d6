"""Thresholds, p-values and false-alarm intervals from the scores of held-out normal rows.

This is split conformal prediction: among n such scores, the ⌊rate × (n + 1)⌋-th largest is exceeded
by at most `rate` of new normal rows, on average. Every verb sets its threshold with `Calibration`.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from pdd_stream.model.detector import Detector
from pdd_stream.model.intervals import DEFAULT_GAP_ROWS
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.parameters import number_in

INTERVAL_CONFIDENCE = 0.95
# With this many rows a 1% rate is known to within a tenth of itself; more only swell the model.
MAX_ROWS = 100_000
# The threshold rests on at least this many alarms among its rows, if the data can spare them.
MIN_ALARMS = 20
MIN_RATE = 1e-12
# A group whose normal rows all repeat has threshold 0, and any other score must stay finite.
MIN_UNIT = 1e-12
# Peaks are those of the incidents that this share of the rows would make.
PEAK_SHARE = 0.01


def check_rate(value: object) -> float:
    """Return a `false_alarm_rate` as a float, or refuse it."""
    rate = number_in("false_alarm_rate", value, "(0, 1)")
    if rate < MIN_RATE:
        raise InputError(
            f"No table has the rows to calibrate a false_alarm_rate of {rate:g}; "
            f"give at least {MIN_RATE:g}."
        )
    return rate


def max_rows(rate: float) -> int:
    """Return the number of calibration rows beyond which a sample of them will do."""
    return max(MAX_ROWS, math.ceil(MIN_ALARMS / rate))


def threshold_rank(rate: float, count: int) -> int:
    """Return floor(rate × (count + 1)), the threshold's rank among `count` scores, largest first.

    The product can round to the wrong side of a whole number (0.29 × 100 < 29), so the rank is
    settled by the division that gives p-values: the largest with rank / (count + 1) <= rate.
    """
    nearest = round(rate * (count + 1))
    return nearest if nearest / (count + 1) <= rate else nearest - 1


def rows_needed(rate: float) -> int:
    """Return the fewest calibration rows that can support a false-alarm rate."""
    count = max(math.floor(1 / rate) - 1, 1)
    return count if threshold_rank(rate, count) else count + 1


def require_rows(rate: float, count: int) -> None:
    """Refuse a number of calibration rows that cannot support a false-alarm rate."""
    if threshold_rank(rate, count) < 1:
        raise InputError(
            f"A false-alarm rate of {rate:g} needs at least {rows_needed(rate):,} calibration "
            f"rows, but there are {count:,}; give more rows or ask for a higher rate."
        )


def order_quantile(rank: int, trials: int, level: float) -> float:
    """Return the `level` quantile of the `rank`-th smallest of `trials` uniform numbers.

    That is Beta(rank, trials + 1 - rank). Rank 0 stands for 0, and rank trials + 1 for 1.
    """
    from scipy.special import betaincinv  # slow to load, and most runs do not need it

    if not 0 < rank <= trials:
        return float(rank > 0)
    return float(betaincinv(rank, trials + 1 - rank, level))


class Peaks(NamedTuple):
    """The highest scores of the strongest incidents among `n_rows` normal rows, highest first."""

    scores: np.ndarray
    n_rows: int

    @classmethod
    def of(cls, scores: np.ndarray) -> Self:
        """Find them among the scores of consecutive rows."""
        alarms = np.flatnonzero(scores >= np.quantile(scores, 1 - PEAK_SHARE))
        starts = np.flatnonzero(np.diff(alarms, prepend=-np.inf) > DEFAULT_GAP_ROWS)
        return cls(np.sort(np.maximum.reduceat(scores[alarms], starts))[::-1], len(scores))

    def score_once_in(self, n_rows: float) -> float:
        """Return the peak that normal rows exceed about once in so many, or else their highest."""
        ranks = np.arange(1, len(self.scores) + 1)
        return float(np.interp(self.n_rows / n_rows, ranks, self.scores, right=-np.inf))


@dataclass(frozen=True, eq=False)
class Calibration:
    """The scores of normal rows that a model was not made from, and the rate that was asked for.

    Released pickles name this class and its first four fields.

    Attributes:
        scores: in ascending order.
        kind: where the rows came from: "random", "blocks", "separate", "folds" or "nights".
        lapsed: whether the prototypes have changed since, so that the rate is no longer promised.
        contamination: the share of the rows that may be anomalies. It is added to the rate.
        fixed: a threshold that was set in another way. The scores then serve only for p-values.
        peaks: those of the same rows, if they came in time order, where high scores come in runs.
    """

    scores: np.ndarray
    false_alarm_rate: float
    kind: str
    lapsed: bool = False
    contamination: float = 0.0
    fixed: float | None = None
    peaks: Peaks | None = None

    def __post_init__(self) -> None:
        rate = check_rate(self.false_alarm_rate)
        scores = np.sort(np.asarray(self.scores, np.float64))
        scores.flags.writeable = False
        require_rows(rate, len(scores))
        vars(self).update(scores=scores, false_alarm_rate=rate)

    @classmethod
    def nearest_to_rate(
        cls, scores: np.ndarray, rate: float, kind: str, contamination: float = 0.0
    ) -> Self:
        """With too few scores for `rate`, take the largest, and state the rate that it gives."""
        return cls(scores, max(rate, 1 / (len(scores) + 1)), kind, contamination=contamination)

    def threshold(self) -> float:
        """Return the score that at most the requested share of new normal rows will exceed."""
        return float(self.scores[-self._rank]) if self.fixed is None else self.fixed

    def p_value(self, score: np.ndarray) -> np.ndarray:
        """Return (1 + calibration scores >= score) / (rows + 1), and NaN for a NaN score."""
        total = len(self.scores) + 1
        at_least_as_high = total - np.searchsorted(self.scores, score)
        return np.where(np.isnan(score), np.nan, at_least_as_high / total)

    def interval(self) -> tuple[float, float]:
        """Return bounds on the share of new normal rows that exceed this very threshold."""
        threshold = self.threshold()
        above = int(np.count_nonzero(self.scores > threshold))
        low = high = self._rank
        if self.fixed is not None:
            # The threshold did not come from these rows, so this is a plain binomial interval.
            low, high = above, above + 1
        elif np.count_nonzero(self.scores == threshold) > 1:
            # Rows tied at the threshold are all accepted, which can only lower the rate.
            low = above
        tail, count = (1 - INTERVAL_CONFIDENCE) / 2, len(self.scores)
        # The rows above the threshold may all be normal, or may include every anomaly.
        lower_bound = max(order_quantile(low, count, tail) - self.contamination, 0.0)
        return lower_bound, order_quantile(high, count, 1 - tail)

    def explain_interval(self) -> str | None:
        """Say why the interval lies off the rate that was asked for, or return None."""
        (low, high), rate = self.interval(), self.false_alarm_rate
        share = np.mean(self.scores > self.threshold())
        if self.contamination:
            return (
                f"Up to {self.contamination:.3g} of the calibration rows were declared to be "
                "anomalies, and those that are not raise the rate."
            )
        if low <= rate <= high:
            return None
        return (
            "The threshold was not taken from the calibration rows alone, but kept near an earlier "
            f"one or set for each group; {share:.1%} of those rows exceed it, faults included."
        )

    def find_peaks(self) -> Peaks:
        """Return the peaks of normal incidents. Independent rows each make one of their own."""
        return self.peaks or Peaks(self.scores[::-1], len(self.scores))

    def pool(self, rows: int, other: "Calibration", other_rows: int) -> Self:
        """Join two calibrations that stand for `rows` and for `other_rows` rows.

        The denser is thinned to even quantiles, so that every score left stands for as many rows.
        """
        density = min(len(self.scores) / rows, len(other.scores) / other_rows)
        density = min(density, max_rows(self.false_alarm_rate) / (rows + other_rows))
        parts = [
            _even_quantiles(self.scores, round(density * rows)),
            _even_quantiles(other.scores, round(density * other_rows)),
        ]
        return replace(
            self, scores=np.concatenate(parts), kind=other.kind, lapsed=False, fixed=None
        )

    def add_alarms(self, share: float) -> Self:
        """Count back in the alarms that were taken out of the rows, `share` of them for each left.

        They tie with the highest score, so that a fault cannot draw the threshold up to itself.
        """
        alarms = np.full(math.ceil(len(self.scores) * share), self.scores[-1])
        return replace(self, scores=np.append(self.scores, alarms), fixed=None)

    @property
    def _rank(self) -> int:
        rank = threshold_rank(self.false_alarm_rate + self.contamination, len(self.scores))
        return min(rank, len(self.scores))


def _even_quantiles(ascending: np.ndarray, count: int) -> np.ndarray:
    return ascending[(2 * np.arange(count) + 1) * len(ascending) // max(2 * count, 1)]


def calibrate_groups(
    detectors: tuple[Detector, ...], calibrations: list[Calibration | None], rate: float
) -> tuple[tuple[Detector, ...], Calibration]:
    """Divide each detector's scores by its own threshold, so that the model's threshold is 1.

    A detector whose calibration is None stays as it is. The scores are pooled for p-values.
    """
    divided, scaled = list(detectors), list[tuple[Calibration, float]]()
    for number, calibration in enumerate(calibrations):
        if calibration is not None:
            old = detectors[number]
            unit = max(old.unit * calibration.threshold(), MIN_UNIT)
            divided[number] = replace(old, unit=unit)
            scaled.append((calibration, old.unit / unit))
    if calibrations[0] is not None and len(scaled) > 1:
        # The pooled detector serves few rows if there are others, and would distort their p-values.
        del scaled[0]
    scores = _sort_descending([calibration.scores * factor for calibration, factor in scaled])
    step, last = len(scores) // max_rows(rate) + 1, scaled[-1][0]
    pooled = Calibration.nearest_to_rate(
        scores[step // 2 :: step], rate, last.kind, last.contamination
    )
    timed = [(calibration.peaks, factor) for calibration, factor in scaled if calibration.peaks]
    if timed:
        scores = _sort_descending([peaks.scores * factor for peaks, factor in timed])
        pooled = replace(pooled, peaks=Peaks(scores, sum(peaks.n_rows for peaks, _ in timed)))
    return tuple(divided), replace(pooled, fixed=1.0)


def _sort_descending(parts: list[np.ndarray]) -> np.ndarray:
    return np.sort(np.concatenate(parts))[::-1]
