"""Thresholds, p-values and false-alarm intervals from the scores of held-out normal rows."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pdd_stream.model.order_statistics import order_quantile
from pdd_stream.runtime.errors import InputError, number_in

INTERVAL_CONFIDENCE = 0.95
# With this many rows a 1% rate is known to within a tenth of itself; more only swell the model.
MOST_ROWS = 100_000
# The threshold rests on at least this many alarms among its rows, if the data can spare them.
FEWEST_ALARMS = 20
LEAST_RATE = 1e-12


def checked_rate(value: object) -> float:
    rate = number_in("false_alarm_rate", value, "(0, 1)")
    if rate < LEAST_RATE:
        raise InputError(
            f"No table has the rows to calibrate a false_alarm_rate of {rate:g}; "
            f"give at least {LEAST_RATE:g}."
        )
    return rate


def most_rows(rate: float) -> int:
    """Return the number of calibration rows beyond which a sample of them will do."""
    return max(MOST_ROWS, math.ceil(FEWEST_ALARMS / rate))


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


@dataclass(frozen=True, eq=False)
class Calibration:
    """The scores of normal rows that the model was not made from, and the rate asked for.

    `kind` says where the rows came from: "random", "blocks", "separate", "folds" or "nights".
    `lapsed` means that the prototypes have changed since, so the rate is no longer promised.
    `contamination` is the share of the rows that may be anomalies. `fixed` is a threshold that was
    set from other scores than these, which then serve for p-values only.
    """

    scores: np.ndarray
    false_alarm_rate: float
    kind: str
    lapsed: bool = False
    contamination: float = 0.0
    fixed: float | None = None

    def __post_init__(self) -> None:
        rate = checked_rate(self.false_alarm_rate)
        scores = np.sort(np.asarray(self.scores, np.float64))
        scores.flags.writeable = False
        require_rows(rate, len(scores))
        object.__setattr__(self, "scores", scores)
        object.__setattr__(self, "false_alarm_rate", rate)

    @classmethod
    def as_near_as_allowed(
        cls, scores: np.ndarray, rate: float, kind: str, contamination: float = 0.0
    ) -> Self:
        """With too few scores for `rate`, take the largest, and state the rate that it gives."""
        return cls(scores, max(rate, 1 / (len(scores) + 1)), kind, contamination=contamination)

    def threshold(self, theta: float) -> float:
        """Return the score that at most the requested share of new normal rows will exceed."""
        return max(float(self.scores[-self._rank]), theta) if self.fixed is None else self.fixed

    def pooled(self, rows: int, other: "Calibration", other_rows: int) -> Self:
        """Join two calibrations that stand for `rows` and for `other_rows` rows.

        The denser is thinned to even quantiles, so that every score left stands for as many rows.
        """
        density = min(len(self.scores) / rows, len(other.scores) / other_rows)
        density = min(density, most_rows(self.false_alarm_rate) / (rows + other_rows))
        pieces = []
        for scores, share in ((self.scores, rows), (other.scores, other_rows)):
            count = round(density * share)
            pieces.append(scores[(2 * np.arange(count) + 1) * len(scores) // max(2 * count, 1)])
        return replace(self, scores=np.concatenate(pieces), kind=other.kind, lapsed=False)

    def with_alarms(self, share: float) -> Self:
        """Count back in the alarms that were taken out of the rows, `share` of them for each left.

        They tie with the highest score, so that a fault cannot draw the threshold up to itself.
        """
        missing = np.full(math.ceil(len(self.scores) * share), self.scores[-1])
        return replace(self, scores=np.append(self.scores, missing))

    def p_value(self, score: np.ndarray) -> np.ndarray:
        """Return (1 + calibration scores >= score) / (rows + 1), and NaN for a NaN score."""
        total = len(self.scores) + 1
        return np.where(
            np.isnan(score), np.nan, (total - np.searchsorted(self.scores, score)) / total
        )

    def interval(self, theta: float) -> tuple[float, float]:
        """Return bounds on the share of new normal rows that exceed this very threshold."""
        threshold = self.threshold(theta)
        above = int(np.count_nonzero(self.scores > threshold))
        low = high = self._rank
        if theta >= self.scores[-self._rank] or self.fixed is not None:
            # The threshold did not come from these rows, so this is a plain binomial interval.
            low, high = above, above + 1
        elif np.count_nonzero(self.scores == threshold) > 1:
            # Rows tied at the threshold are all accepted, which can only lower the rate.
            low = above
        tail, count = (1 - INTERVAL_CONFIDENCE) / 2, len(self.scores)
        # The rows above the threshold may all be normal, or may include every anomaly.
        least = max(order_quantile(low, count, tail) - self.contamination, 0.0)
        return least, order_quantile(high, count, 1 - tail)

    @property
    def _rank(self) -> int:
        return min(
            threshold_rank(self.false_alarm_rate + self.contamination, len(self.scores)),
            len(self.scores),
        )
