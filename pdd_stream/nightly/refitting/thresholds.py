"""Thresholds from how earlier models scored the day after them, which sees drift as it is.

A night's scores are kept as counts in narrow bins, so that any number of them fits in the state.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from pdd_stream.features.codes import rows_by_number
from pdd_stream.model import Calibration, Model, ScoreChunk
from pdd_stream.model.alarms.gaps import NO_TIME, microseconds
from pdd_stream.model.calibrating import by_group
from pdd_stream.model.calibration import most_rows, rows_needed, threshold_rank
from pdd_stream.nightly.inputs.deliveries import DAY
from pdd_stream.nightly.outputs.state import Night, packed, unpacked
from pdd_stream.nightly.refitting.periods import Periods
from pdd_stream.preparing.requests import FitRequest

# A week holds every day of a machine's routine. Its upper quartile passes over one or two bad days.
REMEMBERED, QUANTILE = 7, 0.75
# A row that barely passes is nearly always a lone false alarm, and each of those is an incident.
MARGIN = 1.05
# With fewer nights than this, a threshold is never below the one that `fit` finds by itself.
ENOUGH = 3
BINS_PER_DOUBLING, LEAST_SCORE = 128, 2.0**-40


def plain_scores(model: Model, chunk: ScoreChunk) -> np.ndarray:
    """A chunk's scores without the distance that is added for what training never showed."""
    plain, numbers = chunk.score.copy(), model.detector_of(chunk.prototype)
    scored = np.flatnonzero(chunk.label)
    for number, own in rows_by_number(numbers[scored]) if len(scored) else ():
        detector, rows = model.detectors[number], scored[own]
        if (novelty := detector.features.novelty) is not None:
            rows = rows[plain[rows] >= novelty.distance / detector.unit]
            marks = np.bincount(detector.features.marks(chunk.cells[rows]).rows, None, len(rows))
            added, rows = (
                marks[marks > 0] * (novelty.distance / detector.unit) ** 2,
                rows[marks > 0],
            )
            plain[rows] = np.sqrt(np.maximum(plain[rows] ** 2 - added, 0))
    return plain


class ScoreCounts:
    """Counts one pass's scores by group and day. Without times, all are of the day `otherwise`."""

    def __init__(self, model: Model, otherwise: int) -> None:
        self.model, self.otherwise = model, otherwise
        self.counts: dict[tuple[str, int], Counter[int]] = defaultdict(Counter)
        self._units = np.array([one.unit for one in model.detectors])

    def add(self, chunk: ScoreChunk, plain: np.ndarray, counted: np.ndarray | bool = True) -> None:
        times, numbers = microseconds(chunk.index), self.model.detector_of(chunk.prototype)
        # A novel row is an alarm under any threshold, and says nothing of where that should lie.
        counted = counted & (plain == chunk.score) & (numbers >= (self.model.groups is not None))
        rows = np.flatnonzero(counted if times is None else counted & (times != NO_TIME))
        days = np.full(len(rows), self.otherwise) if times is None else times[rows] // DAY
        bins = _bins(chunk.score[rows] * self._units[numbers[rows]])
        cells = np.unique(np.column_stack([numbers[rows], days, bins]), axis=0, return_counts=True)
        for (number, day, place), count in zip(*(one.tolist() for one in cells), strict=True):
            self.counts[self.model.detectors[number].group or "", day][place] += count

    def cap(self, most: float, spared: Collection[str]) -> None:
        """Count no score as more than `most` thresholds, except in the groups `spared`.

        Else two days with faults would raise the threshold to their own height for a week.
        """
        for (group, _), counts in self.counts.items():
            unit = self._units[self.model.detector_for(group)]
            top = _bins(np.array([most * unit * self.model.threshold])).item()
            # One detector for all groups is spared by a change in any.
            if not (group in spared if group else spared):
                for place in [one for one in counts if one > top]:
                    counts[top] += counts.pop(place)


class Nights:
    """Each group's nights, as in the state. Days with too few rows for the rate are joined."""

    def __init__(self, nights: dict[str, list[Night]], request: FitRequest) -> None:
        self.nights, self.request, self.needed = nights, request, rows_needed(request.rate)

    def add(self, scores: ScoreCounts) -> None:
        for (group, day), counts in sorted(scores.counts.items(), key=lambda pair: pair[0]):
            own = self.nights.setdefault(group, [])
            at, first, last = sum(night.first <= day for night in own), day, day
            if at and (own[at - 1].last >= day or _counts(own[at - 1]).total() < self.needed):
                before = own.pop(at := at - 1)
                first, last, counts = before.first, max(before.last, day), counts + _counts(before)
            dense = np.zeros(max(counts) - (low := min(counts)) + 1, "<u8")
            dense[np.array(list(counts)) - low] = list(counts.values())
            own.insert(at, Night(first=first, last=last, low=low, counts=packed(dense)))

    def forget(self, is_known: Callable[[str], bool], newest: int | None) -> None:
        """Keep spare nights, since feedback may yet rule some out."""
        for group, own in list(self.nights.items()):
            own[:] = [one for one in own if newest is None or one.first <= newest // DAY]
            del own[: -2 * REMEMBERED]
            if not own or not is_known(group):
                del self.nights[group]

    def of(self, group: str, faults: Periods) -> list[Counter[int]]:
        """The last nights with enough rows, and without a marked fault if enough such are left."""
        own = [(night, _counts(night)) for night in self.nights.get(group, [])]
        own = [(night, counts) for night, counts in own if counts.total() >= self.needed]
        clean = [
            (night, counts)
            for night, counts in own
            if not faults.touch(group or None, night.first * DAY, (night.last + 1) * DAY - 1)
        ]
        return [counts for _, counts in (clean if len(clean) >= ENOUGH else own)[-REMEMBERED:]]

    def calibrated(self, model: Model, faults: Periods) -> Model:
        """Set the threshold of every detector that has nights; the others keep what they have."""
        request, found = self.request, list[Calibration | None]()
        size = max(most_rows(request.rate) // len(model.detectors), self.needed)
        for detector in model.detectors:
            is_pooled = request.per_group and detector.group is None
            if is_pooled or not (own := self.of(detector.group or "", faults)):
                found.append(None)
                continue
            tails = [self._tail(counts) for counts in own]
            threshold = MARGIN * float(np.quantile(tails, QUANTILE)) / detector.unit
            if len(own) < ENOUGH and model.calibration is not None:
                threshold = max(threshold, model.threshold)
            rows = (together := sum(own, Counter[int]())).total()
            ranks = ((np.arange(count := min(rows, size)) + 0.5) * (rows / count)).astype(np.int64)
            scores, dirt = _ranked(together, ranks) / detector.unit, request.contamination
            found.append(Calibration(scores, request.rate, "nights", False, dirt, threshold))
        if not any(found):
            return model
        detectors, calibration = model.detectors, found[0]
        if request.per_group:
            detectors, calibration = by_group(detectors, found, request.rate)
        assert calibration is not None
        detectors = tuple(one.novel_beyond(calibration.threshold(0.0)) for one in detectors)
        return replace(model, detectors=detectors, calibration=calibration)

    def _tail(self, counts: Counter[int]) -> float:
        """The threshold that would have given the asked rate on one night."""
        rank = threshold_rank(self.request.rate + self.request.contamination, counts.total())
        return float(_ranked(counts, np.array([max(counts.total() - rank, 0)]))[0])


def _bins(scores: np.ndarray) -> np.ndarray:
    octaves = np.log2(np.clip(scores, LEAST_SCORE, 1 / LEAST_SCORE))
    return np.ceil(octaves * BINS_PER_DOUBLING).astype(np.int64)


def _counts(night: Night) -> Counter[int]:
    dense = unpacked(night.counts, "<u8")
    places = np.flatnonzero(dense)
    return Counter(dict(zip((places + night.low).tolist(), dense[places].tolist(), strict=True)))


def _ranked(counts: Counter[int], ranks: np.ndarray) -> np.ndarray:
    """The scores with so many below them, each rounded up to the edge of its bin."""
    bins, sizes = np.array(sorted(counts.items())).T
    return 2.0 ** (bins[np.searchsorted(np.cumsum(sizes), ranks, "right")] / BINS_PER_DOUBLING)
