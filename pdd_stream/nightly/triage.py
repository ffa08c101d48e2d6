"""Sorting a night's incidents into faults, which are not learned, and changes, which are."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from pdd_stream.model import Model, ScoreChunk
from pdd_stream.model.incidents import Incident, IncidentFinder
from pdd_stream.model.intervals import NO_TIME, GapOption, has_times, to_microseconds
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.feedback import Period, Periods
from pdd_stream.nightly.state import InputFile
from pdd_stream.nightly.timeline import DAY, split_by_group
from pdd_stream.runtime.defaults import SEVERE
from pdd_stream.tables import Block, TableReader
from pdd_stream.tables.ids import spelling

# An incident is a change if it takes this share of a day or, without times, of its group's rows.
LASTING_SHARE, MIN_LASTING_ROWS = 0.25, 5
# Half an hour of quiet ends an incident, but within these many rows: chance alarms would join fast
# rows into one incident, and slow ones would never join.
DEFAULT_GAP, MIN_GAP_ROWS, MAX_GAP_ROWS = DAY // 48, 5, 30
MAX_CHANGES, MAX_RECENT_ROWS = 20, 1000


class Classification(NamedTuple):
    """The severe incidents that ended and those that had not, and the changes that are learned."""

    ended: Periods
    ongoing: Periods
    # A sentence on each change.
    changes: list[str]
    # The groups with a change that lasted.
    changed_groups: set[str]
    # Each group's number of incidents.
    counts: Counter[str]


class Triage:
    """Watches the scoring of one table, and holds a byte for each of its rows."""

    def __init__(
        self, model: Model, table: TableReader, entries: list[InputFile], job: Job
    ) -> None:
        steps = [stats.step for entry in entries for stats in entry.groups.values() if stats.step]
        # The usual time between a group's rows, or 0.
        self._step = int(np.median(steps)) if steps else 0
        self.gap: GapOption = job.gap
        if job.gap is None and has_times(table) and steps:
            length = np.clip(DEFAULT_GAP, MIN_GAP_ROWS * self._step, MAX_GAP_ROWS * self._step)
            self.gap = np.timedelta64(int(length), "us")
        self.finder = IncidentFinder(model, table, self.gap, job.min_rows)
        self.table, self.threshold, self.feedback_path = table, model.threshold, job.feedback_path
        # The alarms that lie far from the prototypes. One that is an alarm only for being new, such
        # as a category, is reported once and then learned.
        self._is_far = np.zeros(sum(entry.rows for entry in entries), bool)
        self._group_rows: Counter[str] = Counter()
        # For each group, the times or positions of its last rows, as many as make up the gap.
        self._last_keys: dict[str, np.ndarray] = {}

    def add(self, chunk: ScoreChunk, alarm: np.ndarray, distances: np.ndarray) -> None:
        """Take the next chunk. `distances` are its scores without what novelty adds."""
        self.finder.add(chunk, alarm)
        self._is_far[chunk.start : chunk.start + len(chunk)] = alarm & (distances > self.threshold)
        if self.table.spec.channel_axis is not None:
            return  # an image has no past or future
        gap, keys = self.finder.gap, self._keys(chunk.start, len(chunk), chunk.index)
        count = 1 if gap.timed else min(gap.size + 1, MAX_RECENT_ROWS)
        for group, rows in split_by_group(chunk.group, np.flatnonzero(chunk.label)):
            self._group_rows[group] += len(rows)
            so_far = np.append(self._last_keys.get(group, keys[:0]), keys[rows])
            self._last_keys[group] = np.sort(so_far)[-count:].copy()

    def classify_incidents(self, faults: Periods) -> Classification:
        """Sort the incidents. One that operators have marked among the `faults` is no change.

        Incidents that are not severe are mostly the tail of the normal rows, and are learned.
        """
        ended, ongoing, changes, changed_groups = [], [], [], set()
        counts: Counter[str] = Counter()
        for incident in self.finder.ranked():
            counts[spelling(incident.group)] += 1
            period = self._period(incident)
            # The pooled detector knows too little of a new group to rule on its rows.
            if incident.pooled or period.first == NO_TIME:
                continue
            is_marked = _is_marked(incident, faults)
            if self._has_lasted(incident) and not is_marked:
                changes.append(self._describe(incident, "lasted"))
                changed_groups.add(period.group or "")
            elif incident.peak > SEVERE and self._is_ongoing(period) and not is_marked:
                ongoing.append(period)
                changes.append(self._describe(incident, "had not ended"))
            elif incident.peak > SEVERE and self._has_stray_time(incident):
                # Its ends are found by time, so they do not say where its rows lie.
                ended.append(Period(period.group, 0, len(self._is_far)))
            elif incident.peak > SEVERE:
                ended.append(period)
        if len(changes) > MAX_CHANGES:
            changes[MAX_CHANGES:] = [f"So are {len(changes) - MAX_CHANGES:,} milder changes."]
        return Classification(Periods(ended), Periods(ongoing), changes, changed_groups, counts)

    def find_alarms_in(self, periods: Periods, block: Block) -> np.ndarray:
        """Return the mask of a block's far alarms that lie in some of the incidents."""
        count = len(block.values)
        inside = periods.contain(block.group, self._keys(block.start, count, block.index))
        return inside & self._is_far[block.start : block.start + count]

    def _keys(self, start: int, count: int, index: np.ndarray | None) -> np.ndarray:
        """Return what the gap is measured in, times or positions, for consecutive rows."""
        times = to_microseconds(index) if self.finder.gap.timed else None
        return np.arange(start, start + count) if times is None else times

    def _period(self, incident: Incident) -> Period:
        positions = sorted([incident.start_position, incident.end_position])
        ends = _times_of(incident) if self.finder.gap.timed else positions
        return Period(spelling(incident.group), *ends)

    def _has_lasted(self, incident: Incident) -> bool:
        rows = self._group_rows.get(spelling(incident.group))
        if rows is None or incident.rows < MIN_LASTING_ROWS:
            return False
        if not has_times(self.table):
            return incident.rows >= LASTING_SHARE * rows
        first, last = _times_of(incident)
        duration = incident.rows * self._step if self._has_stray_time(incident) else last - first
        return duration >= LASTING_SHARE * DAY

    def _has_stray_time(self, incident: Incident) -> bool:
        """Under a gap in rows, one wrong time can stretch a short incident over years."""
        first, last = _times_of(incident)
        gap = self.finder.gap
        return (
            not gap.timed and 0 < incident.rows * max(gap.size, 1) * self._step < last - first - DAY
        )

    def _is_ongoing(self, period: Period) -> bool:
        gap, last_keys = self.finder.gap, self._last_keys.get(period.group or "")
        reach = period.last + gap.size if gap.timed else period.last
        return last_keys is not None and bool(reach >= last_keys[0])

    def _describe(self, incident: Incident, reason: str) -> str:
        whose = "" if incident.group is None else f" of {spelling(incident.group)!r}"
        start = incident.start
        start = start.astype("M8[s]") if isinstance(start, np.datetime64) else start
        return (
            f"The change in {', '.join(incident.columns)}{whose} from {start} on {reason}, so it "
            f"is learned; if it is a fault, say so in {self.feedback_path}."
        )


def _is_marked(incident: Incident, faults: Periods) -> bool:
    ends = _times_of(incident)
    if isinstance(incident.start, int | float) and isinstance(incident.end, int | float):
        ends = sorted([incident.start, incident.end])  # type: ignore[list-item]
    return faults.overlap(spelling(incident.group), *ends)


def _times_of(incident: Incident) -> list[int]:
    times = to_microseconds(np.array([incident.start, incident.end]))
    return [NO_TIME, NO_TIME] if times is None else times.tolist()
