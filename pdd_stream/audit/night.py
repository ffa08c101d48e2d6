"""What the report tells of some data's incidents.

The overview's pass finds them. A second pass scores only the rows around the worst.
"""

import numpy as np

from pdd_stream.audit.overview import WORST_ROWS, Highest
from pdd_stream.audit.timelines import BINS, Timeline, Traces, ends_of
from pdd_stream.audit.times import SECOND, Axis
from pdd_stream.model import Incident, Model, ScoreChunk
from pdd_stream.model.gaps import NO_TIME, GapOption, has_times
from pdd_stream.model.incidents import IncidentFinder
from pdd_stream.model.reading import Reading
from pdd_stream.model.scoring import BlockScorer
from pdd_stream.model.spells import GroupedRows
from pdd_stream.runtime.budget import MEGABYTE
from pdd_stream.runtime.progress import Progress
from pdd_stream.runtime.threads import Threads
from pdd_stream.tables import Block, Table
from pdd_stream.tables.ids import coded

MOST_GROUPS = 1000
TRACED = 5
# A trace shows about this many rows before and after its incident, or more around a long one.
ROWS_AROUND = 40


class Night:
    """`listed` are the worst incidents of `count`. Without times there is no `axis`."""

    def __init__(self, model: Model, table: Table, gap: GapOption, min_rows: int) -> None:
        self.model, self.table = model, table
        self.finder = IncidentFinder(model, table, gap, min_rows)
        self.reserved = self.finder.reserved + 8 * MEGABYTE
        self.count, self.more_groups = 0, False
        self.listed: list[Incident] = []
        self.timelines: dict[str, Timeline] = {}
        self.traces: list[Traces] = []
        self.axis: Axis | None = None
        self._groups: set[str] = set()
        self._rows = 0

    def add(self, chunk: ScoreChunk, alarm: np.ndarray) -> None:
        """Take a chunk of the first pass."""
        self.finder.add(chunk, alarm)
        if not has_times(self.table):
            return
        rows = GroupedRows.of(chunk.label != 0, chunk.group, chunk.index)
        if rows.times is not None and len(times := rows.times[rows.times != NO_TIME]):
            ends = [
                times.min(),
                times.max(),
                *((self.axis.low, self.axis.high) if self.axis else ()),
            ]
            self.axis = Axis(
                int(min(ends)), int(max(ends)), self.table.id_types["index"].kind == "M"
            )
            self._rows += len(times)
            self._groups = set(sorted({*self._groups, *rows.names})[: MOST_GROUPS + 1])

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
        return peaks

    def _rank(self) -> None:
        for incident in self.finder.ranked():
            self.count += 1
            if len(self.listed) < WORST_ROWS:
                self.listed.append(incident)
            if self.axis and (timeline := self._timeline(group_of(incident))):
                timeline.add(incident, self.axis)
        for name in sorted(self._groups):
            self._timeline(name)
        for incident in self.listed[:TRACED]:
            if self.axis and (ends := ends_of(incident)):
                margin = max((ends[1] - ends[0]) // 2, ROWS_AROUND * self.step)
                low, high = (
                    max(ends[0] - margin, self.axis.low),
                    min(ends[1] + margin, self.axis.high),
                )
                self.traces.append(Traces(self.model, incident, Axis(low, high, self.axis.dated)))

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
        places, codes, times = (one[times != NO_TIME] for one in (places, codes, times))
        cells = np.unique(codes * BINS + self.axis.bins(times, BINS))
        edges = np.searchsorted(cells, BINS * np.arange(len(names) + 1))
        for code, name in enumerate(names):
            if name in self.timelines:
                self.timelines[name].present[cells[edges[code] : edges[code + 1]] % BINS] = True
        windows = []
        for traces in self.traces:
            if (name := group_of(traces.incident)) in names:
                near = (traces.axis.low <= times) & (times <= traces.axis.high)
                near &= codes == names.index(name)
                windows.append((traces, places[near], times[near]))
        return windows


def group_of(incident: Incident) -> str:
    """The group as it is spelt among a chunk's rows."""
    return coded(np.array([incident.group]))[0][0]
