"""The report's story of the incidents: a timeline for each group, and traces of the worst.

A row's *time* is the coordinate of its index value, which may also be a number such as a cycle.
The pictures are SVG paths, which `incidents.html` lays out, because a page may have a thousand
timelines and Matplotlib would take minutes over them.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from pdd_stream.audit.axis import SECOND, Axis, draw_line, to_numpy_time
from pdd_stream.audit.overview import WORST_ROWS, WorstRows
from pdd_stream.model import Incident, Model, ScoreChunk
from pdd_stream.model.history import read_clock
from pdd_stream.model.incidents import IncidentFinder
from pdd_stream.model.intervals import GroupedRows
from pdd_stream.model.scoring import BlockScorer, Scan
from pdd_stream.runtime.defaults import SEVERE
from pdd_stream.runtime.memory import MEGABYTE
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.runtime.progress import Progress
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.tables import Block
from pdd_stream.tables.ids import coded

# Every time axis is cut into this many bins.
BINS = 240
# An incident is drawn taller and darker above each of these peaks.
PEAK_LEVELS = (SEVERE, 2 * SEVERE)
# A group is called silent if it has no rows for this share of the axis while others have.
MIN_SILENCE = 0.05
MAX_GROUPS = 1000
MAX_TRACES = 5
MAX_TRACED_COLUMNS = 3
# A trace shows about this many rows before and after its incident, or more around a long one.
ROWS_AROUND = 40
SAMPLED_TIMES = 10_000
# An index of numbers is a mere id, and no clock, unless this share of its steps go the same way.
MIN_ORDERED_SHARE = 0.9


class IncidentSummary:
    """What the report tells of the incidents in some data, gathered in two passes.

    The first pass, through `add`, finds the incidents and the span of the times. The second, in
    `finish`, marks where each group has rows, and scores again the rows around the worst.

    Args:
        known: incidents to tell of, the worst first, in place of those that `finder` finds.

    Attributes:
        count, severe, single: the number of incidents, of severe ones, and of single alarms.
        listed: the worst incidents, the worst first.
        axis: the span of the times, or None if there are none.
        off_axis: the rows whose times are blank or far from all others.
        absent: the groups that have a detector and no rows.
        more_groups: whether some groups were too many to get a timeline.
    """

    def __init__(self, finder: IncidentFinder, known: Iterable[Incident] | None = None) -> None:
        self.finder, self.model, self._known = finder, finder.model, known
        self.reserved = self.finder.reserved + 8 * MEGABYTE
        self.count = self.severe = self.single = self.off_axis = 0
        self.listed: list[Incident] = []
        self.axis: Axis | None = None
        self.absent = set(self.model.groups or ())
        self.more_groups = False
        self.timelines: dict[str, Timeline] = {}
        self.traces: list[Trace] = []
        self._groups: set[str] = set()
        self._timed_rows = self._rises = self._falls = 0
        self._times = BottomK(SAMPLED_TIMES)

    def add(self, chunk: ScoreChunk, alarm: np.ndarray) -> None:
        """Take a chunk of the first pass, with the mask of its alarms."""
        self.finder.add(chunk, alarm)
        places, names, codes, _ = GroupedRows.of(chunk.label != 0, chunk.group, None)
        self.absent = set() if chunk.group is None else self.absent.difference(names)
        times = read_clock(chunk.index)
        if times is None or np.isnan(times[places]).all():
            return
        timed = ~np.isnan(times[places])
        places, codes, times = places[timed], codes[timed], times[places[timed]]
        ends = [times.min(), times.max(), *([self.axis.low, self.axis.high] if self.axis else [])]
        self.axis = Axis(min(ends), max(ends), self.finder.table.id_types["index"].kind)
        self._timed_rows += len(times)
        self._times.offer(row_keys(chunk.start, len(chunk))[places], times)
        order = np.argsort(codes, kind="stable")
        steps = np.diff(times[order])[np.diff(codes[order]) == 0]
        self._rises += int(np.count_nonzero(steps > 0))
        self._falls += int(np.count_nonzero(steps < 0))
        self._groups = set(sorted({*self._groups, *names})[: MAX_GROUPS + 1])

    def finish(self, scan: Scan, threads: Threads, progress: Progress) -> WorstRows:
        """Rank the incidents, make the second pass, and return the peak rows of the worst."""
        if self.axis:
            self.axis = self.axis.drop_strays(self._times.result()[1])
        self._count_incidents(self.finder.ranked() if self._known is None else self._known)
        self._choose_traces()
        peaks = WorstRows(self.model)
        if not self.listed and not self.axis:
            return peaks
        scorer = BlockScorer(self.model, scan, threads, quiet=True)
        # The positions in known incidents may count the rows of earlier tables too.
        worst = self.listed if self._known is None else islice(self.finder.ranked(), WORST_ROWS)
        positions = np.array([incident.peak_position for incident in worst], np.int64)
        for block, raw in scorer.read(progress, "tracing"):
            is_peak = np.isin(np.arange(len(block.values)), positions - block.start)
            windows, chosen = self._place_rows(block), is_peak.copy()
            for _, rows, _ in windows:
                chosen[rows] = True
            chunk = scorer.make_chunk(block._replace(usable=chosen), raw)
            peaks.offer(chunk, is_peak)
            for trace, rows, times in windows:
                trace.add(chunk, rows, times)
        for timeline in self.timelines.values():
            timeline.fill_usual_steps()
        # Each machine may count its own cycles, so only on a clock can one be seen to fall silent.
        if self.axis and self.axis.is_time:
            _mark_silences(list(self.timelines.values()))
        return peaks

    @property
    def has_clock(self) -> bool:
        """Whether the index is of times, or of numbers that are in order within each group."""
        if self.finder.table.id_types["index"].kind in "Mm":
            return True
        return max(self._rises, self._falls) > MIN_ORDERED_SHARE * (self._rises + self._falls)

    @property
    def step(self) -> float:
        """About how far apart two rows of a group lie on the axis."""
        span = self.axis.high - self.axis.low if self.axis else 0
        return span * len(self._groups) / max(self._timed_rows - len(self._groups), 1)

    @property
    def needs_fractions(self) -> bool:
        """Whether it takes fractions of a second to tell rows apart."""
        return self.step < SECOND

    @property
    def silent(self) -> list["Timeline"]:
        """The timelines of the groups that fell silent, the longest silence first."""
        found = [timeline for timeline in self.timelines.values() if timeline.silence]
        return sorted(found, key=lambda timeline: -timeline.silence)

    def draw_fleet(self) -> tuple[str, int]:
        """Return bars of how many groups have an incident in each bin, and the highest count."""
        counts = np.sum([timeline.levels > 0 for timeline in self.timelines.values()], axis=0)
        highest = int(counts.max())
        unit = 12 / max(highest, 10)  # a few at once are chance, and should look small
        bars = (f"M{at} 12v-{unit * counts[at]:.1f}h1V12z" for at in np.flatnonzero(counts))
        return "".join(bars), highest

    def _count_incidents(self, incidents: Iterable[Incident]) -> None:
        """Count the incidents and make the timelines, in the order of each group's worst."""
        for incident in incidents:
            self.count += 1
            self.severe += incident.peak > SEVERE
            self.single += incident.rows == 1
            if len(self.listed) < WORST_ROWS:
                self.listed.append(incident)
            if self.axis and (timeline := self._open_timeline(name_group(incident))):
                timeline.add(incident, self.axis)
        for name in sorted(self._groups, key=_pad_numbers):
            self._open_timeline(name)

    def _open_timeline(self, name: str) -> "Timeline | None":
        """Return a group's timeline, which is made on first use unless there are too many."""
        if name not in self.timelines and len(self.timelines) == MAX_GROUPS:
            self.more_groups = True
        elif name not in self.timelines:
            self.timelines[name] = Timeline(name)
        return self.timelines.get(name)

    def _choose_traces(self) -> None:
        """Give a trace to each of the worst incidents that the trace of a worse does not show."""
        for incident in self.listed:
            ends = find_ends(incident)
            if self.axis is None or ends is None or len(self.traces) == MAX_TRACES:
                continue
            if not any(trace.shows(incident, ends) for trace in self.traces):
                first, last = ends
                margin = max((last - first) / 2, ROWS_AROUND * self.step)
                # The trace ends where the axis does, unless the incident lies wholly beyond that.
                low = max(first - margin, min(self.axis.low, last))
                high = min(last + margin, max(self.axis.high, first))
                axis = replace(self.axis, low=low, high=high)
                self.traces.append(Trace(self.model, incident, axis))

    def _place_rows(self, block: Block) -> list[tuple["Trace", np.ndarray, np.ndarray]]:
        """Mark a block's rows on the timelines, and return the rows and times for each trace."""
        usable = np.ones(len(block.values), bool) if block.usable is None else block.usable
        times = read_clock(block.index)
        if self.axis is None or times is None:
            return []
        places, names, codes, _ = GroupedRows.of(usable, block.group, None)
        times = times[places]
        drawn = self.axis.contains(times)
        self.off_axis += len(times) - int(np.count_nonzero(drawn))
        # Each pair of a group and a bin gets one number, so that one sort serves all the groups.
        pairs = np.unique(codes[drawn] * BINS + self.axis.find_bins(times[drawn], BINS))
        edges = np.searchsorted(pairs, BINS * np.arange(len(names) + 1))
        for code, name in enumerate(names):
            if name in self.timelines:
                self.timelines[name].present[pairs[edges[code] : edges[code + 1]] % BINS] = True
        windows = []
        for trace in self.traces:
            name = name_group(trace.incident)
            if name in names:
                near = trace.axis.contains(times) & (codes == names.index(name))
                windows.append((trace, places[near], times[near]))
        return windows


@dataclass
class Timeline:
    """One group along the axis: the bins in which it has rows, and their worst severity."""

    name: str
    incidents: int = 0
    peak: float = 0.0
    silence: float = 0.0
    present: np.ndarray = field(default_factory=lambda: np.zeros(BINS, bool))
    levels: np.ndarray = field(default_factory=lambda: np.zeros(BINS, np.int8))

    def add(self, incident: Incident, axis: Axis) -> None:
        self.incidents += 1
        self.peak = max(self.peak, incident.peak)
        ends = find_ends(incident)
        if ends and ends[1] >= axis.low and ends[0] <= axis.high:
            first, last = axis.find_bins(np.array(ends), BINS)
            level = 1 + sum(incident.peak > peak for peak in PEAK_LEVELS)
            self.levels[first : last + 1] = np.maximum(self.levels[first : last + 1], level)

    def fill_usual_steps(self) -> None:
        """Count the group as present between its rows, which may be sparser than the bins."""
        filled = np.flatnonzero(self.present)
        if len(filled) > 1:
            steps = np.diff(filled, prepend=0, append=BINS)
            self.present |= np.repeat(steps <= 2 * np.median(np.diff(filled)), steps)

    def draw(self) -> list[tuple[str, str]]:
        """Return the CSS class and the path of each layer, in a box of `BINS` by 12."""
        layers = [("rows", _draw_bars(self.present, 12))]
        for level, height in enumerate((4, 8, 12), 1):
            layers.append((f"level{level}", _draw_bars(self.levels == level, height)))
        return [(kind, path) for kind, path in layers if path]


class TraceLine(NamedTuple):
    """One column's range, and the paths of its values in a box of 1000 by 100."""

    name: str
    low: float
    high: float
    seen: str
    expected: str


class Trace:
    """The blamed numeric columns around one incident. Each bin keeps its highest-scoring row."""

    def __init__(self, model: Model, incident: Incident, axis: Axis) -> None:
        self.incident, self.axis = incident, axis
        numeric = model._column_names[: model._width]
        self.names = [name for name in incident.columns if name in numeric][:MAX_TRACED_COLUMNS]
        self._columns = [numeric.index(name) for name in self.names]
        self._max_explained = max(10_000 // len(model._column_names), 1)
        self._scores, self._times = np.full(BINS, -np.inf), np.zeros(BINS)
        self._values, self._expected = np.full((2, BINS, len(self.names)), np.nan)

    def shows(self, incident: Incident, ends: tuple[float, float]) -> bool:
        """Tell whether another incident's first column can be seen here, from end to end."""
        same_group = incident.group == self.incident.group
        has_column = set(incident.columns[:1]) <= set(self.names)
        return bool(same_group and has_column and self.axis.contains(np.array(ends)).all())

    def add(self, chunk: ScoreChunk, rows: np.ndarray, times: np.ndarray) -> None:
        """Take some scored rows of the incident's group, and their times."""
        bins = self.axis.find_bins(times, BINS)
        order = np.lexsort((-chunk.score[rows], bins))
        best = order[np.diff(bins[order], prepend=-1) > 0]
        best = best[chunk.score[rows[best]] > self._scores[bins[best]]]
        for part in slices(len(best), self._max_explained):
            at, own = bins[best[part]], rows[best[part]]
            self._scores[at], self._times[at] = chunk.score[own], times[best[part]]
            self._values[at] = chunk.values[np.ix_(own, self._columns)]
            self._expected[at] = chunk.explain(own).expected[:, self._columns]

    def draw(self) -> list[TraceLine]:
        """Return a line for each column that has any value."""
        filled = self._scores > -np.inf
        x = 1000 * self.axis.find_share(self._times[filled])
        steps = np.diff(x)
        unbroken = steps <= 4 * (np.median(steps) if len(steps) else 0)
        lines = []
        for number, name in enumerate(self.names):
            both = np.array([self._values[filled, number], self._expected[filled, number]])
            known = both[np.isfinite(both)]
            if len(known):
                low, high = known.min(), known.max()
                heights = 95 - 90 * (both - low) / (high - low) if high > low else 50 + 0 * both
                seen, expected = (draw_line(x, y, unbroken) for y in heights)
                lines.append(TraceLine(name, low, high, seen, expected))
        return lines


def find_ends(incident: Incident) -> tuple[float, float] | None:
    """Return the incident's first and last time, if it has any."""
    ends = read_clock(np.array([to_numpy_time(incident.start), to_numpy_time(incident.end)]))
    return None if ends is None or np.isnan(ends).any() else (ends.min(), ends.max())


def name_group(incident: Incident) -> str:
    """Return the incident's group as text, spelt as it is among a chunk's rows."""
    return coded(np.array([incident.group]))[0][0]


def _pad_numbers(name: str) -> str:
    """Return a sort key that puts pump 9 before pump 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _mark_silences(timelines: list[Timeline]) -> None:
    """Set each group's share of silence. A pause of most groups, like a weekend, is nobody's."""
    working = 2 * sum(timeline.present.astype(int) for timeline in timelines) >= len(timelines)
    for timeline in timelines:
        share = float(np.mean(working & ~timeline.present))
        timeline.silence = share if share >= MIN_SILENCE else 0.0


def _draw_bars(mask: np.ndarray, height: int) -> str:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return "".join(f"M{first} 12v-{height}H{stop}V12z" for first, stop in edges.tolist())
