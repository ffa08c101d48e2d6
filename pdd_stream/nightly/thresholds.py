"""Thresholds from how earlier models scored the day after them.

Held-out rows resemble the training rows more than tomorrow's will, so they set a threshold that is
too low under drift. The scores of past days do not. Each day's are kept as a histogram with narrow
bins, so that any number of them fits in the state.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from pdd_stream.model import Calibration, ScoreChunk
from pdd_stream.model.calibration import (
    Peaks,
    calibrate_groups,
    max_rows,
    rows_needed,
    threshold_rank,
)
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.intervals import NO_TIME
from pdd_stream.model.scoring import scores_without_novelty
from pdd_stream.nightly.feedback import Periods
from pdd_stream.nightly.state import DayScores, State, pack_array, unpack_array
from pdd_stream.nightly.timeline import DAY
from pdd_stream.training.options import FitOptions

# A week holds every day of a machine's routine. Its upper quartile passes over one or two bad days.
RECENT_DAYS, QUARTILES = 7, (0.25, 0.75)
# A row that barely passes is nearly always a lone false alarm, and each of those is an incident.
MARGIN = 1.05
# Days that differ raise a threshold by at most this share, lest one change hide later faults.
MAX_ALLOWANCE = 0.2
# With fewer days than this, a threshold is never below the one that `fit` finds by itself.
MIN_DAYS = 3
MAX_PEAKS = 500
BINS_PER_DOUBLING, MIN_SCORE = 128, 2.0**-40

# The number of scores in each bin.
Histogram = Counter[int]


class ScoreCounter:
    """Counts one pass's scores by group and day."""

    def __init__(self, model: Fitted) -> None:
        self.model = model
        self.histograms: dict[tuple[str, int], Histogram] = defaultdict(Counter)
        # A group's scores are divided by its unit, which changes from one model to the next.
        self._units = np.array([detector.unit for detector in model.detectors])

    def add(self, chunk: ScoreChunk, days: np.ndarray) -> None:
        detectors = self.model.detector_of(chunk.prototype)
        counted = np.isfinite(chunk.score) & (days != NO_TIME)
        # A novel row is an alarm under any threshold, and says nothing of where that should lie.
        counted &= scores_without_novelty(chunk) == chunk.score
        if self.model.groups is not None:
            counted &= detectors > 0
        rows = np.flatnonzero(counted)
        bins = to_bins(chunk.score[rows] * self._units[detectors[rows]])
        keys = np.column_stack([detectors[rows], days[rows], bins])
        keys, counts = np.unique(keys, axis=0, return_counts=True)
        for (detector, day, number), count in zip(keys.tolist(), counts.tolist(), strict=True):
            self.histograms[self.model.detectors[detector].group or "", day][number] += count

    def cap(self, max_thresholds: float, spared_groups: Collection[str]) -> None:
        """Count no score as more than so many thresholds, except in some groups.

        Otherwise two days with faults would raise the threshold to their own height for a week.
        """
        for (group, _), histogram in self.histograms.items():
            # One detector for all groups is spared if any group is.
            if group in spared_groups or (spared_groups and not group):
                continue
            threshold = self.model.threshold * self._units[self.model.detector_for(group)]
            top = to_bins(np.array([max_thresholds * threshold])).item()
            for number in [number for number in histogram if number > top]:
                histogram[top] += histogram.pop(number)


class ScoreHistory:
    """Each group's recent days, as in the state. Days with too few rows for the rate are joined."""

    def __init__(self, state: State, options: FitOptions) -> None:
        self.days, self.options, self.min_rows = state.scores, options, rows_needed(options.rate)

    def add(self, counter: ScoreCounter) -> None:
        for group, day in sorted(counter.histograms):
            days, histogram = self.days.setdefault(group, []), counter.histograms[group, day]
            at, first, last = sum(earlier.first <= day for earlier in days), day, day
            if at and (days[at - 1].last >= day or _unpack(days[at - 1]).total() < self.min_rows):
                at -= 1
                before = days.pop(at)
                first, last = before.first, max(before.last, day)
                histogram = histogram + _unpack(before)
            days.insert(at, _pack(histogram, first, last))

    def forget(self, known_groups: Collection[str], newest: int | None) -> None:
        """Drop old days and groups that are gone. Keep spares, as feedback may rule some out."""
        for group, days in list(self.days.items()):
            past = [day for day in days if newest is None or day.first <= newest // DAY]
            self.days[group] = past[-2 * RECENT_DAYS :]
            if not past or (group and group not in known_groups):
                del self.days[group]

    def recent(self, group: str, faults: Periods) -> list[Histogram]:
        """Return the last days with enough rows, without marked faults if enough such are left."""
        full, clean = [], []
        for day in self.days.get(group, []):
            histogram = _unpack(day)
            if histogram.total() >= self.min_rows:
                full.append(histogram)
                if not faults.overlap(group or None, day.first * DAY, (day.last + 1) * DAY - 1):
                    clean.append(histogram)
        return (clean if len(clean) >= MIN_DAYS else full)[-RECENT_DAYS:]

    def calibrate(self, model: Fitted, faults: Periods) -> Fitted:
        """Set the threshold of every detector that has past days. The others keep theirs."""
        options, calibrations = self.options, list[Calibration | None]()
        for detector in model.detectors:
            is_pooled = options.per_group and detector.group is None
            days = [] if is_pooled else self.recent(detector.group or "", faults)
            calibrations.append(self._calibrate_on(days, model, detector.unit) if days else None)
        if not any(calibrations):
            return model
        detectors, calibration = model.detectors, calibrations[0]
        if options.per_group:
            detectors, calibration = calibrate_groups(detectors, calibrations, options.rate)
        assert calibration is not None
        threshold = calibration.threshold()
        detectors = tuple(detector.with_novelty_above(threshold) for detector in detectors)
        return replace(model, detectors=detectors, calibration=calibration)

    def _threshold(self, days: list[Histogram]) -> float:
        # For each day, the threshold that would have given the rate.
        daily = []
        for histogram in days:
            above = threshold_rank(
                self.options.rate + self.options.contamination, histogram.total()
            )
            daily.append(scores_at(histogram, np.array([max(histogram.total() - above, 0)]))[0])
        # The more the days have differed, the further tomorrow may lie beyond them.
        lower, upper = np.quantile(daily, QUARTILES)
        return MARGIN * float(upper + min(upper - lower, MAX_ALLOWANCE * upper))

    def _calibrate_on(self, days: list[Histogram], model: Fitted, unit: float) -> Calibration:
        rate, contamination = self.options.rate, self.options.contamination
        threshold = self._threshold(days) / unit
        if len(days) < MIN_DAYS and model.calibration is not None:
            threshold = max(threshold, model.threshold)
        # Evenly spaced scores of all those days serve for p-values.
        together = sum(days, Histogram())
        rows = together.total()
        count = min(rows, max(max_rows(rate) // len(model.detectors), self.min_rows))
        scores = scores_at(together, ((np.arange(count) + 0.5) * (rows / count)).astype(np.int64))
        # For `once_in`, each of the highest scores is taken for the peak of an incident.
        highest = scores_at(together, rows - 1 - np.arange(min(rows // 10 + 1, MAX_PEAKS)))
        peaks = Peaks(highest / unit, rows)
        return Calibration(scores / unit, rate, "nights", False, contamination, threshold, peaks)


def to_bins(scores: np.ndarray) -> np.ndarray:
    doublings = np.log2(np.clip(scores, MIN_SCORE, 1 / MIN_SCORE))
    return np.ceil(doublings * BINS_PER_DOUBLING).astype(np.int64)


def scores_at(histogram: Histogram, ranks: np.ndarray) -> np.ndarray:
    """Return the scores with so many below them, each rounded up to the edge of its bin."""
    bins, counts = np.array(sorted(histogram.items())).T
    return 2.0 ** (bins[np.searchsorted(np.cumsum(counts), ranks, "right")] / BINS_PER_DOUBLING)


def _pack(histogram: Histogram, first: int, last: int) -> DayScores:
    first_bin = min(histogram)
    counts = np.zeros(max(histogram) - first_bin + 1, "<u8")
    counts[np.array(list(histogram)) - first_bin] = list(histogram.values())
    return DayScores(first=first, last=last, first_bin=first_bin, counts=pack_array(counts))


def _unpack(day: DayScores) -> Histogram:
    counts = unpack_array(day.counts, "<u8")
    filled = np.flatnonzero(counts)
    bins = (filled + day.first_bin).tolist()
    return Counter(dict(zip(bins, counts[filled].tolist(), strict=True)))
