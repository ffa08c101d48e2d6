"""What the report tells of some data's incidents.

The overview's pass finds them. A second pass scores only the rows around the worst.
"""

import re

import numpy as np

from pdd_stream.audit.overview import WORST_ROWS, Highest
from pdd_stream.audit.timelines import BINS, SEVERITIES, Timeline, Traces, ends_of, mark_silences
from pdd_stream.audit.times import SECOND, Axis
from pdd_stream.model import Incident, Model, ScoreChunk
from pdd_stream.model.alarms.gaps import NO_TIME, GapOption
from pdd_stream.model.alarms.incidents import IncidentFinder
from pdd_stream.model.alarms.spells import GroupedRows
from pdd_stream.model.reading import Reading
from pdd_stream.model.scoring import BlockScorer
from pdd_stream.runtime.budget import MEGABYTE
from pdd_stream.runtime.progress import Progress
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.runtime.threads import Threads
from pdd_stream.tables import Block, Table
from pdd_stream.tables.ids import coded

MOST_GROUPS = 1000
TRACED = 5
TIMES_SAMPLED = 10_000
# A trace shows about this many rows before and after its incident, or more around a long one.
ROWS_AROUND = 40


class NightStory:
    """`listed` are the worst incidents of `count`. Without times there is no `axis`.

    `unheard` are the groups with a detector and no rows, and `off_axis` counts the rows whose
    times are blank or far from all others.
    """

    def __init__(self, model: Model, table: Table, gap: GapOption, min_rows: int) -> None:
        self.model, self.table = model, table
        self.finder = IncidentFinder(model, table, gap, min_rows)
        self.reserved = self.finder.reserved + 8 * MEGABYTE
        self.count = self.severe = self.lone = self.off_axis = 0
        self.more_groups, self.unheard = False, set(model.groups or ())
        self.listed: list[Incident] = []
        self.timelines: dict[str, Timeline] = {}
        self.traces: list[Traces] = []
        self.axis: Axis | None = None
        self._groups: set[str] = set()
        self._rows, self._times = 0, BottomK(TIMES_SAMPLED)

    def add(self, chunk: ScoreChunk, alarm: np.ndarray) -> None:
        """Take a chunk of the first pass."""
        self.finder.add(chunk, alarm)
        rows = GroupedRows.of(chunk.label != 0, chunk.group, chunk.index)
        self.unheard.difference_update(
            rows.names if chunk.group is not None else list(self.unheard)
        )
        if rows.times is None or not (timed := rows.times != NO_TIME).any():
            return
        times, dated = rows.times[timed], self.table.id_types["index"].kind == "M"
        low, high = int(times.min()), int(times.max())
        before = self.axis or Axis(low, high, dated)
        self.axis = Axis(min(low, before.low), max(high, before.high), dated)
        self._rows += len(times)
        self._times.offer(row_keys(chunk.start, len(chunk))[rows.places[timed]], times)
        self._groups = set(sorted({*self._groups, *rows.names})[: MOST_GROUPS + 1])

    @property
    def silent(self) -> list[Timeline]:
        """The groups that fell silent, the longest first."""
        found = (one for one in self.timelines.values() if one.silence)
        return sorted(found, key=lambda one: -one.silence)

    def goes_on(self, incident: Incident) -> bool:
        """Whether an incident of several alarms lasts to its group's last row."""
        timeline, ends = self.timelines.get(group_of(incident)), ends_of(incident)
        return bool(timeline and ends and incident.rows > 1 and ends[1] == timeline.last)

    @property
    def step(self) -> int:
        """About how many microseconds lie between two rows of a group."""
        span = self.axis.high - self.axis.low if self.axis else 0
        return span * len(self._groups) // max(self._rows - len(self._groups), 1)

    @property
    def fine(self) -> bool:
        """Whether it takes parts of a second to tell rows apart."""
        return self.step < SECOND

    def finish(self, reading: Reading, threads: Threads, progress: Progress) -> Highest:
        """Rank the incidents, make the second pass, and return the peak row of each one listed."""
        if self.axis and (sample := self._times.result()):
            self.axis = self.axis.without_strays(sample[1])
        self._rank()
        peaks, scorer = Highest(self.model), BlockScorer(self.model, reading, threads, quiet=True)
        positions = np.array([incident.peak_position for incident in self.listed], np.int64)
        for block in reading.blocks(progress, "tracing") if self.listed or self.axis else ():
            is_peak = np.isin(np.arange(len(block.values)), positions - block.start)
            windows, chosen = self._windows(block), is_peak.copy()
            for _, rows, _ in windows:
                chosen[rows] = True
            cells, score, prototype = scorer.score(block, chosen)
            results = (score, self.model.label(score), prototype, block.index)
            chunk = ScoreChunk(block.start, *results, cells, self.model)
            chunk.group, chunk._categories = block.group, block.categories
            peaks.offer(chunk, is_peak)
            for traces, rows, times in windows:
                traces.add(chunk, rows, times)
        if self.timelines:
            mark_silences(list(self.timelines.values()))
        return peaks

    def _rank(self) -> None:
        for incident in self.finder.ranked():
            self.count += 1
            self.severe += incident.peak >= SEVERITIES[-1]
            self.lone += incident.rows == 1
            if len(self.listed) < WORST_ROWS:
                self.listed.append(incident)
            if self.axis and (timeline := self._timeline(group_of(incident))):
                timeline.add(incident, self.axis)
        for name in sorted(self._groups, key=_in_counting_order):
            self._timeline(name)
        for incident in self.listed:
            if self.axis and (ends := ends_of(incident)) and self._needs_trace(incident, ends):
                margin = max((ends[1] - ends[0]) // 2, ROWS_AROUND * self.step)
                low = max(ends[0] - margin, min(self.axis.low, ends[0]))
                high = min(ends[1] + margin, max(self.axis.high, ends[1]))
                self.traces.append(Traces(self.model, incident, Axis(low, high, self.axis.dated)))

    def _needs_trace(self, incident: Incident, ends: tuple[int, int]) -> bool:
        """Not if a worse incident's trace shows it already."""
        return len(self.traces) < TRACED and not any(
            one.incident.group == incident.group
            and set(incident.columns[:1]) <= set(one.names)
            and one.axis.holds(np.array(ends)).all()
            for one in self.traces
        )

    def _timeline(self, name: str) -> Timeline | None:
        if name not in self.timelines:
            if len(self.timelines) == MOST_GROUPS:
                self.more_groups = True
                return None
            self.timelines[name] = Timeline(name)
        return self.timelines[name]

    def _windows(self, block: Block) -> list[tuple[Traces, np.ndarray, np.ndarray]]:
        """Mark where the groups have rows, and return the rows and times that each trace wants."""
        usable = np.ones(len(block.values), bool) if block.usable is None else block.usable
        places, names, codes, times = GroupedRows.of(usable, block.group, block.index)
        if self.axis is None or times is None:
            return []
        drawn = self.axis.holds(times)
        self.off_axis += len(times) - int(np.count_nonzero(drawn))
        cells = np.unique(codes[drawn] * BINS + self.axis.bins(times[drawn], BINS))
        edges = np.searchsorted(cells, BINS * np.arange(len(names) + 1))
        last = np.full(len(names), NO_TIME)
        np.maximum.at(last, codes[drawn], times[drawn])
        for code, name in enumerate(names):
            if timeline := self.timelines.get(name):
                timeline.present[cells[edges[code] : edges[code + 1]] % BINS] = True
                timeline.last = max(timeline.last, int(last[code]))
        windows = []
        for traces in self.traces:
            if (name := group_of(traces.incident)) in names:
                near = traces.axis.holds(times) & (codes == names.index(name))
                windows.append((traces, places[near], times[near]))
        return windows


def _in_counting_order(name: str) -> str:
    """So that pump 9 comes before pump 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def group_of(incident: Incident) -> str:
    """The group as it is spelt among a chunk's rows."""
    return coded(np.array([incident.group]))[0][0]
