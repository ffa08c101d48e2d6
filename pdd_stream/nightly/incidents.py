"""Listing a night's incidents, and sorting them into faults and changes."""

from collections import Counter
from itertools import islice
from typing import NamedTuple

import numpy as np

from pdd_stream.model import ScoreChunk
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.incidents import Incident
from pdd_stream.model.intervals import NO_TIME, GapOption, has_times, to_microseconds
from pdd_stream.model.monitor import resume_incidents
from pdd_stream.model.scoring import scores_without_novelty
from pdd_stream.nightly.feedback import Period, Periods
from pdd_stream.nightly.policy import Night
from pdd_stream.nightly.reading import read_blocks
from pdd_stream.nightly.state import InputFile
from pdd_stream.nightly.timeline import DAY, split_by_group
from pdd_stream.results import write_incidents
from pdd_stream.runtime.parameters import SEVERE
from pdd_stream.tables import TableReader
from pdd_stream.tables.ids import spell_id

# An incident is a change if it takes this share of a day or, without times, of its group's rows.
LASTING_SHARE, MIN_LASTING_ROWS = 0.25, 5
# Half an hour of quiet ends an incident, but within these many rows: chance alarms would join fast
# rows into one incident, and slow ones would never join.
DEFAULT_GAP, MIN_GAP_ROWS, MAX_GAP_ROWS = DAY // 48, 5, 30
# The record has a sentence on so many incidents, and on so many changes.
MAX_SENTENCES = 20


class Classification(NamedTuple):
    """The severe incidents, which are not learned, and the changes, which are."""

    severe: Periods
    # A sentence on each change.
    changes: list[str]
    # The groups with a change that lasted.
    changed_groups: set[str]
    # Each group's number of incidents.
    counts: Counter[str]


class NightIncidents:
    """Watches the scoring of one table, and holds a byte for each of its rows.

    Its monitor goes on from the last run's, so an incident may have begun on an earlier night.
    """

    def __init__(
        self, night: Night, model: Fitted, table: TableReader, entries: list[InputFile]
    ) -> None:
        self.night, self.table, job = night, table, night.job
        steps = [stats.step for entry in entries for stats in entry.groups.values() if stats.step]
        # The usual time between a group's rows, or 0.
        self._step = int(np.median(steps)) if steps else 0
        self.gap: GapOption = job.gap
        if job.gap is None and has_times(table) and steps:
            length = np.clip(DEFAULT_GAP, MIN_GAP_ROWS * self._step, MAX_GAP_ROWS * self._step)
            self.gap = np.timedelta64(int(length), "us")
        self.monitor = night.resume_monitor(model, self.gap)
        self.finder = resume_incidents(self.monitor, table)
        # The alarms that lie far from the prototypes. One that is an alarm only for being new, such
        # as a category, is reported once and then learned.
        self._is_far = np.zeros(sum(entry.rows for entry in entries), bool)
        self._group_rows: Counter[str] = Counter()

    def add(self, chunk: ScoreChunk, alarm: np.ndarray) -> None:
        self.finder.add(chunk, alarm)
        is_far = scores_without_novelty(chunk) > self.monitor.model.threshold
        self._is_far[chunk.start : chunk.start + len(chunk)] = alarm & is_far
        if self.table.spec.channel_axis is not None:
            return  # an image has no past or future
        for group, rows in split_by_group(chunk.group, np.flatnonzero(chunk.label)):
            self._group_rows[group] += len(rows)

    def write_list(self) -> None:
        """Write the incidents to the run's list, and the worst of them to its record."""
        record = self.night.record
        path = self.night.folder.run_file("incidents", self.night.begin())
        record.incidents = write_incidents(self.finder, path)
        record.incident_list = str(path)
        record.worst_incidents = list(map(str, islice(self.finder.worst_first(), MAX_SENTENCES)))
        record.say(f"{record.incidents:,} incident{'' if record.incidents == 1 else 's'}: {path}")

    def classify(self, faults: Periods) -> Classification:
        """Sort the incidents. One that operators have marked among the `faults` is no change.

        Incidents that are not severe are mostly the tail of the normal rows, and are learned. A
        severe one is not learned even if it is ongoing, or the next model would not see it go on.
        """
        severe, changes, changed_groups = [], [], set()
        counts: Counter[str] = Counter()
        for incident in self.finder.ranked():
            counts[spell_id(incident.group)] += 1
            period = self._period(incident)
            # The pooled detector knows too little of a new group to rule on its rows.
            if incident.pooled or period.first == NO_TIME:
                continue
            if self._has_lasted(incident) and not _is_marked(incident, faults):
                changes.append(self._describe(incident))
                changed_groups.add(period.group or "")
            elif incident.peak > SEVERE and self._has_stray_time(incident):
                # Its ends are found by time, so they do not say where its rows lie.
                severe.append(Period(period.group, 0, len(self._is_far)))
            elif incident.peak > SEVERE:
                severe.append(period)
        if len(changes) > MAX_SENTENCES:
            changes[MAX_SENTENCES:] = [f"So are {len(changes) - MAX_SENTENCES:,} milder changes."]
        return Classification(Periods(severe), changes, changed_groups, counts)

    def find_alarms_in(self, periods: Periods) -> np.ndarray:
        """Return the mask of the table's far alarms that lie in some of the incidents."""
        inside = np.zeros_like(self._is_far)
        for block in read_blocks(self.night.job, self.table) if periods else ():
            # Periods are in the unit of the gap: times or positions.
            positions = block.start + np.arange(len(block.values))
            times = to_microseconds(block.index) if self.finder.gap.timed else None
            inside[positions] = periods.contain(block.group, positions if times is None else times)
        return inside & self._is_far

    def _period(self, incident: Incident) -> Period:
        if self.finder.gap.timed:
            return Period(spell_id(incident.group), *_times_of(incident))
        # The positions in incidents count the rows of earlier nights too.
        first, last = sorted([incident.start_position, incident.end_position])
        return Period(
            spell_id(incident.group), first - self.finder.offset, last - self.finder.offset
        )

    def _has_lasted(self, incident: Incident) -> bool:
        rows = self._group_rows.get(spell_id(incident.group))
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

    def _describe(self, incident: Incident) -> str:
        whose = "" if incident.group is None else f" of {spell_id(incident.group)!r}"
        start = incident.start
        start = start.astype("M8[s]") if isinstance(start, np.datetime64) else start
        return (
            f"The change in {', '.join(incident.columns)}{whose} from {start} on lasted, so it "
            f"is learned; if it is a fault, say so in {self.night.job.feedback_path}."
        )


def _is_marked(incident: Incident, faults: Periods) -> bool:
    ends = _times_of(incident)
    if isinstance(incident.start, int | float) and isinstance(incident.end, int | float):
        ends = sorted([incident.start, incident.end])  # type: ignore[list-item]
    return faults.overlap(spell_id(incident.group), *ends)


def _times_of(incident: Incident) -> list[int]:
    times = to_microseconds(np.array([incident.start, incident.end]))
    return [NO_TIME, NO_TIME] if times is None else times.tolist()
