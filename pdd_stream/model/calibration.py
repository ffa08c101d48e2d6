"""Thresholds, p-values and false-alarm intervals from the scores of held-out normal rows."""

import math
from dataclasses import dataclass

import numpy as np

from pdd_stream.model.order_statistics import order_quantile
from pdd_stream.runtime.errors import InputError, number_in

INTERVAL_CONFIDENCE = 0.95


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

    `kind` says where the rows came from: "random", "blocks" or "separate". `lapsed` means that
    the prototypes have changed since, so the rate is no longer promised.
    """

    scores: np.ndarray
    false_alarm_rate: float
    kind: str
    lapsed: bool = False

    def __post_init__(self) -> None:
        rate = number_in("false_alarm_rate", self.false_alarm_rate, "(0, 1)")
        scores = np.sort(np.asarray(self.scores, np.float64))
        scores.flags.writeable = False
        require_rows(rate, len(scores))
        object.__setattr__(self, "scores", scores)
        object.__setattr__(self, "false_alarm_rate", rate)

    def threshold(self, theta: float) -> float:
        """Return the score that at most the requested share of new normal rows will exceed."""
        return max(float(self.scores[-self._rank]), theta)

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
        if theta >= self.scores[-self._rank]:
            # Theta was fixed before these rows were seen, so this is a plain binomial interval.
            low, high = above, above + 1
        elif np.count_nonzero(self.scores == threshold) > 1:
            # Rows tied at the threshold are all accepted, which can only lower the rate.
            low = above
        tail, count = (1 - INTERVAL_CONFIDENCE) / 2, len(self.scores)
        return order_quantile(low, count, tail), order_quantile(high, count, 1 - tail)

    @property
    def _rank(self) -> int:
        return threshold_rank(self.false_alarm_rate, len(self.scores))
