"""One night's incidents: which were severe and have ended, and which are changes that last."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pdd_stream.model import Model, ScoreChunk
from pdd_stream.model.alarms.gaps import NO_TIME, GapOption, has_times, microseconds
from pdd_stream.model.alarms.incidents import Incident, IncidentFinder
from pdd_stream.nightly.config import Job
from pdd_stream.nightly.inputs.deliveries import DAY, groups_in
from pdd_stream.nightly.inputs.health import step_of
from pdd_stream.nightly.outputs.state import Contents
from pdd_stream.nightly.refitting.periods import Period, Periods
from pdd_stream.tables import Table
from pdd_stream.tables.ids import spelling

# Milder alarms are mostly the tail of the normal rows, which the next model should see.
SEVERE = 1.5
# An incident is a change if it takes this share of a day, or without times of the group's rows.
LASTING = 0.25
# Half an hour of quiet ends an incident, but within so many rows: chance alarms would join fast
# ones into one incident, and slow ones would never join.
QUIET, QUIET_ROWS = DAY // 48, (5, 30)
MOST_CHANGES = 20


def gap_for(job: Job, table: Table, files: list[Contents]) -> GapOption:
    steps = [step for one in files for seen in one.groups.values() if (step := step_of(seen))]
    if job.gap is not None or not (has_times(table) and steps):
        return job.gap
    return np.timedelta64(int(np.clip(QUIET, *np.median(steps) * np.array(QUIET_ROWS))), "us")


class Verdicts(NamedTuple):
    """The severe incidents, a sentence on each change that is learned, and whose changes lasted."""

    ended: Periods
    unended: Periods
    changes: list[str]
    changed: set[str]


class Triage:
    """Watches the scoring of one table. It holds a byte for each row."""

    def __init__(self, model: Model, table: Table, gap: GapOption, job: Job, rows: int) -> None:
        self.finder = IncidentFinder(model, table, gap, job.min_rows)
        self.feedback = job.feedback_path
        self.threshold, self.timed = model.threshold, has_times(table)
        # What is an alarm only for being new, such as a category, is news once and then learned.
        self.remote = np.zeros(rows, bool)
        self.rows: Counter[str] = Counter()
        # For each group, the times or positions of its last rows, as many as make up the gap.
        self._last: dict[str, np.ndarray] = {}

    def add(self, chunk: ScoreChunk, alarm: np.ndarray, plain: np.ndarray) -> None:
        self.finder.add(chunk, alarm)
        self.remote[chunk.start : chunk.start + len(chunk)] = alarm & (plain > self.threshold)
        gap, keys = self.finder.gap, self.keys(chunk.start, len(chunk), chunk.index)
        if self.finder.table.recipe.channel_axis is not None:
            return  # an image has no past or future
        for group, rows in groups_in(chunk.group, np.flatnonzero(chunk.label)):
            self.rows[group] += len(rows)
            last = np.sort(np.append(self._last.get(group, keys[:0]), keys[rows]))
            self._last[group] = last[-1 if gap.timed else -min(gap.size + 1, 1000) :].copy()

    def keys(self, start: int, count: int, index: np.ndarray | None) -> np.ndarray:
        """What periods are measured in, for consecutive rows."""
        times = microseconds(index) if self.finder.gap.timed else None
        return np.arange(start, start + count) if times is None else times

    def verdicts(self) -> Verdicts:
        ended, unended, changes, changed = [], [], [], set()
        for incident in self.finder.ranked():
            period = self._period(incident)
            # The pooled detector knows too little of a new group to rule on its rows.
            if incident.pooled or period.first == NO_TIME:
                continue
            if self._lasts(incident, period):
                changes.append(_change(incident, "lasted", self.feedback))
                changed.add(period.group or "")
            elif incident.peak > SEVERE and self._goes_on(period):
                unended.append(period)
                changes.append(_change(incident, "had not ended", self.feedback))
            elif incident.peak > SEVERE:
                ended.append(period)
        if len(changes) > MOST_CHANGES:
            changes[MOST_CHANGES:] = [f"So are {len(changes) - MOST_CHANGES:,} milder changes."]
        return Verdicts(Periods(ended), Periods(unended), changes, changed)

    def _period(self, incident: Incident) -> Period:
        ends = sorted([incident.start_position, incident.end_position])
        if self.finder.gap.timed:
            ends = self._times(incident)
        return Period(spelling(incident.group), *ends)

    def _times(self, incident: Incident) -> list[int]:
        times = microseconds(np.array([incident.start, incident.end]))
        return [NO_TIME] * 2 if times is None else times.tolist()

    def _lasts(self, incident: Incident, period: Period) -> bool:
        least, rows = QUIET_ROWS[0], self.rows.get(period.group or "")
        if rows is None or incident.rows < least:
            return False
        if not self.timed:
            return incident.rows >= LASTING * rows
        first, last = self._times(incident)
        return last - first >= LASTING * DAY

    def _goes_on(self, period: Period) -> bool:
        gap, last = self.finder.gap, self._last.get(period.group or "")
        return last is not None and bool(period.last + gap.size * gap.timed >= last[0])


def _change(incident: Incident, why: str, feedback: Path) -> str:
    where = "" if incident.group is None else f" of {spelling(incident.group)!r}"
    start = incident.start
    start = start.astype("M8[s]") if isinstance(start, np.datetime64) else start
    return (
        f"The change in {', '.join(incident.columns)}{where} from {start} on {why}, so it is "
        f"learned; if it is a fault, say so in {feedback}."
    )
