"""The report's story of the incidents: a timeline for each group, and traces of the worst.

In the first pass an `IncidentSurvey` finds the incidents and the span of the times. In the second,
an `IncidentSummary` marks where each group has rows, and scores again the rows around the worst.
A row's *time* is the coordinate of its index value, which may also be a number such as a cycle.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from pdd_stream.audit.axis import BINS, Axis, draw_bar, draw_line, to_numpy_time
from pdd_stream.audit.overview import WORST_ROWS, Overview
from pdd_stream.model import Incident, ScoreChunk
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.history import read_clock
from pdd_stream.model.incidents import IncidentFinder
from pdd_stream.model.intervals import GroupedRows, number_groups
from pdd_stream.model.scoring import BlockScorer, Scan
from pdd_stream.runtime.arrays import group_rows
from pdd_stream.runtime.memory import MEGABYTE
from pdd_stream.runtime.parallel import slices
from pdd_stream.runtime.parameters import SEVERE
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.tables import Block
from pdd_stream.tables.blocks import usable_mask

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


class IncidentSurvey:
    """Finds incidents, and notes times and groups. The index has a NumPy type of this `kind`.

    Attributes:
        groups: those with rows that have times, up to one more than get a timeline.
        absent: those that have a detector and no rows.
    """

    def __init__(self, finder: IncidentFinder, kind: str) -> None:
        self.finder, self.reserved = finder, finder.reserved + 8 * MEGABYTE
        self.groups: set[str] = set()
        self.absent = set(finder.fitted.groups or ())
        self._kind, self._sample = kind, BottomK(SAMPLED_TIMES)
        self._low, self._high = np.inf, -np.inf
        self._n_rows = self._rises = self._falls = 0

    def add(self, chunk: ScoreChunk, alarm: np.ndarray) -> None:
        """Take the next chunk of the pass, with the mask of its alarms."""
        self.finder.add(chunk, alarm)
        places, names, codes, _ = GroupedRows.of(chunk.label != 0, chunk.group, None)
        self.absent = set() if chunk.group is None else self.absent.difference(names)
        times = read_clock(chunk.index)
        if times is None or np.isnan(times[places]).all():
            return
        timed = ~np.isnan(times[places])
        places, codes, times = places[timed], codes[timed], times[places[timed]]
        self._low, self._high = times.min(initial=self._low), times.max(initial=self._high)
        self._n_rows += len(times)
        self._sample.offer(row_keys(chunk.start, len(chunk))[places], times)
        order = np.argsort(codes, kind="stable")
        steps = np.diff(times[order])[np.diff(codes[order]) == 0]
        self._rises += int(np.count_nonzero(steps > 0))
        self._falls += int(np.count_nonzero(steps < 0))
        self.groups = set(sorted({*self.groups, *names})[: MAX_GROUPS + 1])

    @property
    def has_clock(self) -> bool:
        """Whether the index is of times, or of numbers that are in order within each group."""
        n_steps = self._rises + self._falls
        return self._kind in "Mm" or max(self._rises, self._falls) > MIN_ORDERED_SHARE * n_steps

    def make_axis(self) -> tuple[Axis | None, float]:
        """Return the span of the times, if any, and about how far apart a group's rows lie."""
        if not self._n_rows:
            return None, 0.0
        axis = Axis(self._low, self._high, self._kind).drop_strays(self._sample.result()[1])
        n_groups = len(self.groups)
        return axis, (axis.high - axis.low) * n_groups / max(self._n_rows - n_groups, 1)


class IncidentSummary:
    """What the report tells of the incidents, once the first pass is over.

    Args:
        known: incidents to tell of, the worst first, in place of those that `survey` found.

    Attributes:
        count, severe, single: the number of incidents, of severe ones, and of single alarms.
        listed: the worst incidents, the worst first.
        timelines: by group, in the order of each one's worst incident.
        more_groups: whether some groups were too many to get a timeline.
        off_axis: the rows whose times are blank or far from all others.
    """

    def __init__(self, survey: IncidentSurvey, known: Iterable[Incident] | None) -> None:
        self.finder, self.absent = survey.finder, survey.absent
        self.axis, self.step = survey.make_axis()
        self.count = self.severe = self.single = self.off_axis = 0
        self.more_groups = False
        self.listed: list[Incident] = []
        self.timelines: dict[str, Timeline] = {}
        for incident in self.finder.ranked() if known is None else known:
            self.count += 1
            self.severe += incident.peak > SEVERE
            self.single += incident.rows == 1
            if len(self.listed) < WORST_ROWS:
                self.listed.append(incident)
            if self.axis and (timeline := self._open_timeline(name_group(incident))):
                timeline.add(incident, self.axis)
        for name in sorted(survey.groups, key=_pad_numbers):
            self._open_timeline(name)
        self.traces = self._choose_traces(self.axis) if self.axis else []
        # The positions in known incidents may count the rows of earlier tables too.
        worst = islice(self.finder.ranked(), WORST_ROWS) if known and self.listed else self.listed
        self._peaks = np.array([incident.peak_position for incident in worst], np.int64)

    def read_again(self, scan: Scan, overview: Overview, run: Run) -> None:
        """Fill in the timelines and the traces, and list the peak rows as the overview's worst."""
        if not self.listed and not self.axis:
            return
        if self.listed:
            overview.worst.clear()  # one long incident may have filled the whole list
        scorer = BlockScorer(overview.fitted, scan, run.threads, quiet=True)
        for block, raw in scorer.read(run.progress, "tracing"):
            is_peak = np.isin(np.arange(len(raw)), self._peaks - block.start)
            windows, chosen = self._place_rows(block), is_peak.copy()
            for _, rows, _ in windows:
                chosen[rows] = True
            chunk = scorer.make_chunk(block._replace(usable=chosen), raw)
            overview.keep_worst(chunk, is_peak)
            for trace, rows, times in windows:
                trace.add(chunk, rows, times)
        for timeline in self.timelines.values():
            timeline.fill_usual_steps()

    def find_silent(self) -> dict[str, float]:
        """Return the share of the time for which some groups were silent, the longest first."""
        # Each machine may count its own cycles, so only on a clock can one be seen to fall silent.
        if not self.axis or not self.axis.is_time:
            return {}
        present = np.array([timeline.present for timeline in self.timelines.values()])
        # A pause of most groups, like a weekend, is nobody's silence.
        shares = np.mean(~present & (present.mean(axis=0) >= 0.5), axis=1)
        ranked = sorted(zip(self.timelines, shares, strict=True), key=lambda pair: -pair[1])
        return {name: share for name, share in ranked if share >= MIN_SILENCE}

    def draw_fleet(self) -> tuple[str, int]:
        """Return bars of how many groups have an incident in each bin, and the highest count."""
        counts = np.sum([timeline.levels > 0 for timeline in self.timelines.values()], axis=0)
        unit = 12 / max(counts.max(), 10)  # a few at once are chance, and should look small
        bars = (draw_bar(at, at + 1, unit * counts[at], 12) for at in counts.nonzero()[0].tolist())
        return "".join(bars), int(counts.max())

    def _open_timeline(self, name: str) -> "Timeline | None":
        """Return a group's timeline, which is made on first use unless there are too many."""
        if name not in self.timelines and len(self.timelines) < MAX_GROUPS:
            self.timelines[name] = Timeline(name)
        self.more_groups |= name not in self.timelines
        return self.timelines.get(name)

    def _choose_traces(self, axis: Axis) -> list["Trace"]:
        """Give a trace to each of the worst incidents that the trace of a worse does not show."""
        traces: list[Trace] = []
        for incident in self.listed:
            ends = find_ends(incident)
            if ends and not any(trace.shows(incident, ends) for trace in traces):
                first, last = ends
                margin = max((last - first) / 2, ROWS_AROUND * self.step)
                # The trace ends where the axis does, unless the incident lies wholly beyond that.
                low = max(first - margin, min(axis.low, last))
                high = min(last + margin, max(axis.high, first))
                window = replace(axis, low=low, high=high)
                traces.append(Trace(self.finder.fitted, incident, ends, window))
        return traces[:MAX_TRACES]

    def _place_rows(self, block: Block) -> list[tuple["Trace", np.ndarray, np.ndarray]]:
        """Mark a block's rows on the timelines, and return the rows and times for each trace."""
        times = read_clock(block.index)
        if self.axis is None or times is None:
            return []
        places, names, codes, _ = GroupedRows.of(usable_mask(block), block.group, None)
        times = times[places]
        drawn = self.axis.contains(times)
        self.off_axis += int(np.count_nonzero(~drawn))
        bins = self.axis.find_bins(times[drawn])
        for code, own in group_rows(codes[drawn]):
            if names[code] in self.timelines:
                self.timelines[names[code]].present[bins[own]] = True
        windows = []
        for trace in self.traces:
            if trace.group in names:
                near = trace.axis.contains(times) & (codes == names.index(trace.group))
                windows.append((trace, places[near], times[near]))
        return windows


@dataclass
class Timeline:
    """One group along the axis: the bins in which it has rows, and their worst severity."""

    name: str
    incidents: int = 0
    peak: float = 0.0
    present: np.ndarray = field(default_factory=lambda: np.zeros(BINS, bool))
    levels: np.ndarray = field(default_factory=lambda: np.zeros(BINS, np.int8))

    def add(self, incident: Incident, axis: Axis) -> None:
        self.incidents += 1
        self.peak = max(self.peak, incident.peak)
        ends = find_ends(incident)
        if ends and ends[1] >= axis.low and ends[0] <= axis.high:
            first, last = axis.find_bins(np.array(ends))
            level = 1 + sum(incident.peak > peak for peak in PEAK_LEVELS)
            self.levels[first : last + 1] = np.maximum(self.levels[first : last + 1], level)

    def fill_usual_steps(self) -> None:
        """Count the group as present between its rows, which may be sparser than the bins."""
        filled = np.flatnonzero(self.present)
        if len(filled) > 1:
            steps = np.diff(filled, prepend=0, append=BINS)
            self.present |= np.repeat(steps <= 2 * np.median(np.diff(filled)), steps)

    def draw(self) -> dict[str, str]:
        """Return the path of each layer by its CSS class, in a box of `BINS` by 12."""
        layers = {
            f"level{level}": _draw_runs(self.levels == level, 4 * level) for level in (1, 2, 3)
        }
        return {"rows": _draw_runs(self.present, 12)} | layers


class TraceLine(NamedTuple):
    """One column's range, and its paths by CSS class, in a box of 1000 by 100."""

    name: str
    low: float
    high: float
    paths: dict[str, str]


class Trace:
    """The blamed numeric columns around one incident. Each bin keeps its highest-scoring row."""

    def __init__(
        self, fitted: Fitted, incident: Incident, ends: tuple[float, float], axis: Axis
    ) -> None:
        self.incident, self.ends, self.axis = incident, ends, axis
        self.group = name_group(incident)
        numeric = fitted.column_names[: fitted.width]
        self.names = [name for name in incident.columns if name in numeric][:MAX_TRACED_COLUMNS]
        self._columns = [numeric.index(name) for name in self.names]
        self._max_explained = max(10_000 // len(fitted.column_names), 1)
        self._scores, self._times = np.full(BINS, -np.inf), np.zeros(BINS)
        self._values, self._expected = np.full((2, BINS, len(self.names)), np.nan)

    def shows(self, incident: Incident, ends: tuple[float, float]) -> bool:
        """Tell whether another incident's first column can be seen here, from end to end."""
        same_group = incident.group == self.incident.group
        has_column = set(incident.columns[:1]) <= set(self.names)
        return bool(same_group and has_column and self.axis.contains(np.array(ends)).all())

    def add(self, chunk: ScoreChunk, rows: np.ndarray, times: np.ndarray) -> None:
        """Take some scored rows of the incident's group, and their times."""
        bins = self.axis.find_bins(times)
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
        left, right = 1000 * self.axis.find_share(np.array(self.ends))
        during = draw_bar(left - 3, right + 3, 100, 100)
        lines = []
        for number, name in enumerate(self.names):
            both = np.array([self._values[filled, number], self._expected[filled, number]])
            known = both[np.isfinite(both)]
            if len(known):
                low, high = known.min(), known.max()
                heights = 95 - 90 * (both - low) / (high - low) if high > low else 50 + 0 * both
                seen, expected = (draw_line(x, y, unbroken) for y in heights)
                paths = {"during": during, "expected": expected, "seen": seen}
                lines.append(TraceLine(name, low, high, paths))
        return lines


def find_ends(incident: Incident) -> tuple[float, float] | None:
    """Return the incident's first and last time, if it has any."""
    ends = read_clock(np.array([to_numpy_time(incident.start), to_numpy_time(incident.end)]))
    return None if ends is None or np.isnan(ends).any() else (ends.min(), ends.max())


def name_group(incident: Incident) -> str:
    """Return the incident's group as text, spelt as it is among a chunk's rows."""
    return number_groups(np.array([incident.group]), 1)[0][0]


def _pad_numbers(name: str) -> str:
    """Return a sort key that puts pump 9 before pump 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _draw_runs(mask: np.ndarray, height: int) -> str:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return "".join(draw_bar(first, stop, height, 12) for first, stop in edges.tolist())
