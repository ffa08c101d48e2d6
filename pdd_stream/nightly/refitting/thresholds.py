"""Thresholds from how earlier models scored the day after them, which sees drift as it is.

A night's scores are kept as counts in narrow bins, so that any number of them fits in the state.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pdd_stream.features.codes import rows_by_number
from pdd_stream.model import Calibration, Model, ScoreChunk
from pdd_stream.model.calibrating import by_group
from pdd_stream.model.calibration import most_rows, rows_needed, threshold_rank
from pdd_stream.model.gaps import NO_TIME, microseconds
from pdd_stream.nightly.inputs.deliveries import DAY
from pdd_stream.nightly.outputs.state import Night, packed, unpacked
from pdd_stream.nightly.refitting.stretches import Stretches
from pdd_stream.preparing.requests import FitRequest

# A week holds every day of a machine's routine. Its upper quartile passes over one or two bad days.
REMEMBERED, QUANTILE = 7, 0.75
MARGIN = 1.0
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
        raw = np.clip(chunk.score[rows] * self._units[numbers[rows]], LEAST_SCORE, 1 / LEAST_SCORE)
        bins = np.ceil(np.log2(raw) * BINS_PER_DOUBLING).astype(np.int64)
        cells = np.unique(np.column_stack([numbers[rows], days, bins]), axis=0, return_counts=True)
        for (number, day, place), count in zip(*(one.tolist() for one in cells), strict=True):
            self.counts[self.model.detectors[number].group or "", day][place] += count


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

    def of(self, group: str, faults: Stretches) -> list[Counter[int]]:
        """The last nights with enough rows, and without a marked fault if enough such are left."""
        own = [(night, _counts(night)) for night in self.nights.get(group, [])]
        own = [(night, counts) for night, counts in own if counts.total() >= self.needed]
        clean = [
            (night, counts)
            for night, counts in own
            if not faults.touch(group or None, night.first * DAY, (night.last + 1) * DAY - 1)
        ]
        return [counts for _, counts in (clean if len(clean) >= ENOUGH else own)[-REMEMBERED:]]

    def calibrated(self, model: Model, faults: Stretches) -> Model:
        """Set the threshold of every detector that has nights; the others keep what they have."""
        request, found = self.request, list[Calibration | None]()
        size = max(most_rows(request.rate) // len(model.detectors), self.needed)
        for detector in model.detectors:
            is_pooled = request.per_group and detector.group is None
            if is_pooled or not (own := self.of(detector.group or "", faults)):
                found.append(None)
                continue
            tails = [self._tail(counts) for counts in own]
            threshold = threshold_from(tails) / detector.unit
            if len(own) < ENOUGH and model.calibration is not None:
                threshold = max(threshold, model.threshold)
            rows = (together := sum(own, Counter[int]())).total()
            ranks = ((np.arange(count := min(rows, size)) + 0.5) * (rows / count)).astype(np.int64)
            scores, dirt = _ranked(together, ranks) / detector.unit, request.contamination
            found.append(Calibration(scores, request.rate, "nights", False, dirt, threshold))
        if not any(found):
            return model
        if not request.per_group:
            return replace(model, calibration=found[0])
        detectors, calibration = by_group(model.detectors, found, request.rate)
        return replace(model, detectors=detectors, calibration=calibration)

    def _tail(self, counts: Counter[int]) -> float:
        rank = threshold_rank(self.request.rate + self.request.contamination, counts.total())
        return float(_ranked(counts, np.array([max(counts.total() - rank, 0)]))[0])


def threshold_from(tails: list[float]) -> float:
    """`tails` are the thresholds that would have given the asked rate on each of some nights."""
    return MARGIN * float(np.quantile(tails, QUANTILE))


def _counts(night: Night) -> Counter[int]:
    dense = unpacked(night.counts, "<u8")
    places = np.flatnonzero(dense)
    return Counter(dict(zip((places + night.low).tolist(), dense[places].tolist(), strict=True)))


def _ranked(counts: Counter[int], ranks: np.ndarray) -> np.ndarray:
    """The scores with so many below them, each rounded up to the edge of its bin."""
    bins, sizes = np.array(sorted(counts.items())).T
    return 2.0 ** (bins[np.searchsorted(np.cumsum(sizes), ranks, "right")] / BINS_PER_DOUBLING)
