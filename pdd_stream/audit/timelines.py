"""The report's pictures along time, as paths for SVG: each group's timeline, and traces."""

from dataclasses import dataclass, field

import numpy as np

from pdd_stream.audit.times import Axis
from pdd_stream.model import Incident, Model, ScoreChunk
from pdd_stream.model.alarms.gaps import NO_TIME, microseconds
from pdd_stream.runtime.threads import slices

BINS = 240
# An incident is drawn taller and darker from each of these peaks on.
SEVERITIES = (1, 1.5, 3)
MOST_TRACES = 3
# A group is called silent if it has no rows for this share of the axis while others have.
LEAST_SILENCE = 0.05


def ends_of(incident: Incident) -> tuple[int, int] | None:
    """The incident's first and last time in microseconds, if it has any."""
    ends = microseconds(np.array([incident.start, incident.end]))
    return None if ends is None or NO_TIME in ends else (int(ends[0]), int(ends[1]))


@dataclass
class Timeline:
    """For each stretch of the axis: whether the group has rows, and its worst incident's level."""

    name: str
    incidents: int = 0
    peak: float = 0.0
    last: int = NO_TIME
    silence: float = 0.0
    present: np.ndarray = field(default_factory=lambda: np.zeros(BINS, bool))
    levels: np.ndarray = field(default_factory=lambda: np.zeros(BINS, np.int8))

    def add(self, incident: Incident, axis: Axis) -> None:
        self.incidents, self.peak = self.incidents + 1, max(self.peak, incident.peak)
        if (ends := ends_of(incident)) and ends[1] >= axis.low and ends[0] <= axis.high:
            first, last = axis.bins(np.array(ends), BINS)
            level = sum(incident.peak >= least for least in SEVERITIES)
            self.levels[first : last + 1] = np.maximum(self.levels[first : last + 1], level)

    def bridge(self) -> None:
        """Fill the usual steps between rows, which may be sparser than the bins."""
        filled = np.flatnonzero(self.present)
        if len(filled) > 1:
            edges = np.concatenate([[0], filled, [BINS]])
            usual = np.diff(edges) <= 2 * np.median(np.diff(filled))
            self.present |= np.repeat(usual, np.diff(edges))

    def paths(self) -> list[tuple[str, str]]:
        """The class and outline of each layer, in a box of BINS by 12."""
        layers = [("rows", _bars(self.present, 12))]
        for level, height in enumerate((4, 8, 12), 1):
            layers.append((f"level{level}", _bars(self.levels == level, height)))
        return [layer for layer in layers if layer[1]]


def mark_silences(timelines: list[Timeline]) -> None:
    """A pause of most of the fleet, such as a weekend, is nobody's silence."""
    for timeline in timelines:
        timeline.bridge()
    working = 2 * sum(one.present.astype(int) for one in timelines) >= len(timelines)
    for timeline in timelines:
        share = float(np.mean(working & ~timeline.present))
        timeline.silence = share if share >= LEAST_SILENCE else 0.0


def fleet_outline(timelines: list[Timeline]) -> tuple[str, int]:
    """Bars of how many groups have an incident in each stretch, and the most that do."""
    counts = np.sum([one.levels > 0 for one in timelines], axis=0)
    most = int(counts.max())
    unit = 12 / max(most, 10)  # a few at once are chance, and should look small
    bars = (f"M{at} 12v-{unit * counts[at]:.1f}h1V12z" for at in np.flatnonzero(counts))
    return "".join(bars), most


def _bars(mask: np.ndarray, height: int) -> str:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return "".join(f"M{first} 12v-{height}H{stop}V12z" for first, stop in edges.tolist())


class Traces:
    """The blamed numbers around one incident. Each stretch keeps its highest-scoring row."""

    def __init__(self, model: Model, incident: Incident, axis: Axis) -> None:
        self.incident, self.axis = incident, axis
        numbers = model.column_names[: model.width]
        self.names = [name for name in incident.columns if name in numbers][:MOST_TRACES]
        self._columns = [numbers.index(name) for name in self.names]
        self._step = max(10_000 // len(model.column_names), 1)
        self._scores, self._times = np.full(BINS, -np.inf), np.zeros(BINS, np.int64)
        self._values, self._expected = np.full((2, BINS, len(self.names)), np.nan)

    def add(self, chunk: ScoreChunk, rows: np.ndarray, times: np.ndarray) -> None:
        """Take some scored rows of the incident's group, and their times on the axis."""
        bins = self.axis.bins(times, BINS)
        order = np.lexsort((-chunk.score[rows], bins))
        best = order[np.diff(bins[order], prepend=-1) > 0]
        best = best[chunk.score[rows[best]] > self._scores[bins[best]]]
        for part in slices(len(best), self._step):
            at, own = bins[best[part]], rows[best[part]]
            self._scores[at], self._times[at] = chunk.score[own], times[best[part]]
            self._values[at] = chunk.values[np.ix_(own, self._columns)]
            self._expected[at] = chunk.explain(own).expected[:, self._columns]

    def lines(self) -> list[dict[str, object]]:
        """For each column: its name, its range, and its two paths in a box of 1000 by 100."""
        filled, found = self._scores > -np.inf, []
        across = 1000 * self.axis.share(self._times[filled])
        steps = np.diff(across)
        unbroken = steps <= 4 * (np.median(steps) if len(steps) else 0)
        for number, name in enumerate(self.names):
            both = np.array([self._values[filled, number], self._expected[filled, number]])
            if len(known := both[np.isfinite(both)]):
                low, high = known.min(), known.max()
                up = 95 - 90 * (both - low) / (high - low) if high > low else 50 + 0 * both
                seen, expected = (_line(across, one, unbroken) for one in up)
                found.append(
                    {"name": name, "low": low, "high": high, "seen": seen, "expected": expected}
                )
        return found


def _line(across: np.ndarray, up: np.ndarray, unbroken: np.ndarray) -> str:
    """A path that breaks at each blank and silence. A point on its own shows as a dot."""
    known = np.isfinite(up)
    joined = np.append(False, known[:-1] & unbroken)
    points = zip(across[known], up[known], joined[known], strict=True)
    return "".join(f"L{x:.0f} {y:.1f}" if on else f"M{x:.0f} {y:.1f}h0" for x, y, on in points)
