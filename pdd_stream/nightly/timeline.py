"""The times of a job's files on one clock, the fleet's, whatever each machine's own clock says.

The window ends at the newest rows, so a clock that runs ahead would push the sound machines out of
it, and a machine whose clock was reset would never be learned again. Such rows are recognised by
when they were delivered, and count as rows of that night. Their times change in no output.
"""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from pdd_stream.model import ScoreChunk
from pdd_stream.model.intervals import NO_TIME, to_microseconds
from pdd_stream.nightly.state import GOOD, GroupStats, InputFile, Span
from pdd_stream.runtime.arrays import group_rows
from pdd_stream.tables.ids import factorize

DAY = 86_400 * 10**6
# Times that lie further apart than this have jumped. A day covers nights off and time zones.
JUMP = DAY
# A machine or a folder that has been away for this many nights is taken to be gone for good.
PATIENCE = 7
# Fewer rows than this, if they are also under this share of their delivery, have stray times.
MIN_ROWS_AFTER_PAUSE, MAX_STRAY_SHARE = 10, 0.05
_DATE = re.compile(r"((?:19|20)\d\d)[-_/]?([01]\d)[-_/]?([0-3]\d)")


def format_time(microseconds: int) -> str:
    return str(np.datetime64(microseconds, "us").astype("M8[s]")).replace("T", " ")


def split_by_group(group: np.ndarray | None, rows: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Divide some row numbers by group. Without a group column, all belong to the group ""."""
    if not len(rows):
        return []
    if group is None:
        return [("", rows)]
    names, numbers = factorize(group[rows])
    return [(names[number], rows[own]) for number, own in group_rows(numbers)]


def join_spans(spans: Iterable[Span], max_gap: int = JUMP) -> list[Span]:
    """Sort spans, and join those that lie at most `max_gap` apart."""
    joined: list[Span] = []
    for span in sorted(spans):
        if joined and span.first - joined[-1].last <= max_gap:
            before = joined.pop()
            span = Span(before.first, max(before.last, span.last), before.rows + span.rows)
        joined.append(span)
    return joined


@dataclass
class _PlacedSpan:
    """A span of one group's rows in one file, and the `shift` that puts it on the fleet's clock."""

    name: str
    group: str
    span: Span
    shift: int = 0

    @property
    def shifted(self) -> Span:
        return Span(self.span.first + self.shift, self.span.last + self.shift, self.span.rows)


class _FleetClock:
    """Follows a job's deliveries in order, and sets the shifts of the spans that are misdated."""

    def __init__(self) -> None:
        # The time that the fleet has reached.
        self.end: int | None = None
        # No row can really be later than this, in any time zone.
        self.horizon = int(time.time() * 1e6) + JUMP
        self.history: dict[str, list[Span]] = defaultdict(list)
        # For each group in the last deliveries: the number of its latest, and its spans in that.
        self.latest: dict[str, tuple[int, list[_PlacedSpan]]] = {}
        self.deliveries = 0

    def add(self, delivery: list[_PlacedSpan]) -> None:
        """Take the spans of the files that one run found new."""
        by_group = defaultdict(list)
        for placed in delivery:
            by_group[placed.group].append(placed)
        active, before = self._active_groups(), self.end
        self.end = end = self._find_end(delivery, active)

        misdated = []
        usual_first = self._usual_first(delivery, before)
        for group, own in by_group.items():
            *earlier, newest = join_spans(placed.span for placed in own)
            misdated += [(group, span) for span in (*earlier, newest) if span.last > end]
            looks_old = before is not None and newest.last <= min(before, end - JUMP // 2)
            if looks_old and self._is_behind(group, newest, usual_first):
                misdated.append((group, newest))
        if end == before and 2 * len(dict(misdated)) > len(active):
            # Most clocks are wrong, so only the length of the delivery says how much time passed.
            self.end = end = end + max((span.last - span.first for _, span in misdated), default=0)
        for group, span in misdated:
            for placed in by_group[group]:
                if span.first <= placed.span.first <= span.last:
                    placed.shift = end - span.last

        self.deliveries += 1
        for group, own in by_group.items():
            self.history[group] += [placed.span for placed in own]
            self.latest[group] = self.deliveries, own
        oldest = self.deliveries - PATIENCE
        self.latest = {group: own for group, own in self.latest.items() if own[0] > oldest}

    def _active_groups(self) -> set[str]:
        """Return the groups that recently delivered rows of the fleet's last day."""
        return {
            group
            for group, (_, own) in self.latest.items()
            if any(placed.shifted.last > (self.end or 0) - JUMP for placed in own)
        }

    def _find_end(self, delivery: list[_PlacedSpan], active: set[str]) -> int:
        """Return the time that the fleet has reached with this delivery.

        A jump forward is a pause if most of the machines make it, and else a clock that is ahead.
        """
        possible = [placed for placed in delivery if placed.span.last <= self.horizon]
        if 2 * len(_groups_of(possible)) >= len(_groups_of(delivery)):
            delivery = possible
        end, rows = self.end, sum(placed.span.rows for placed in delivery)
        for span in join_spans(placed.span for placed in delivery):
            inside = [placed for placed in delivery if span.first <= placed.span.first <= span.last]
            if end is not None and span.first > end + JUMP:
                is_stray = span.rows < min(MIN_ROWS_AFTER_PAUSE, MAX_STRAY_SHARE * rows)
                is_minority = 2 * len(_groups_of(inside)) <= len(active)
                if is_stray or is_minority or span.first > self.horizon:
                    continue
            if end is None or span.last > end + JUMP:
                active = set()
            end = span.last if end is None else max(end, span.last)
            active = active | _groups_of(p for p in inside if p.span.last > end - JUMP)
        assert end is not None
        return end

    def _usual_first(self, delivery: list[_PlacedSpan], before: int | None) -> int | None:
        """Where the rows that moved the fleet's time forward begin, or None if none did."""
        if before is None or self.end is None:
            return None
        firsts = sorted(p.span.first for p in delivery if before < p.span.last <= self.end)
        return firsts[len(firsts) // 2] if firsts else None

    def _is_behind(self, group: str, span: Span, usual_first: int | None) -> bool:
        """Say whether a group's newest rows, which look old, are misdated and not merely late."""
        known = self.history[group]
        if usual_first is not None:
            # A machine that stopped starts with the others, or repeats the end that it had.
            has_stopped = any(span.last == earlier.last for earlier in known)
            return span.first <= usual_first - JUMP // 2 and not has_stopped
        # There is no other machine to compare with. Late files fill a hole or replace earlier
        # rows, whereas a clock that was reset goes on, night after night, where no rows are.
        if group not in self.latest or span.last - span.first > 2 * JUMP:
            return False
        goes_on = any(0 < span.first - p.span.last <= JUMP for p in self.latest[group][1])
        return goes_on and not any(old.first - JUMP <= span.last <= old.last for old in known)


def _groups_of(spans: Iterable[_PlacedSpan]) -> set[str]:
    return {placed.group for placed in spans}


class Timeline:
    """The times of some files on the fleet's clock. It is worked out anew for each run."""

    def __init__(self, files: Mapping[str, InputFile]) -> None:
        self.files = dict(files)
        self._placed: dict[str, list[_PlacedSpan]] = defaultdict(list)
        deliveries: dict[int, list[_PlacedSpan]] = defaultdict(list)
        for name, entry in files.items():
            for group, stats in entry.groups.items():
                self._placed[name] += [_PlacedSpan(name, group, span) for span in stats.spans]
            deliveries[entry.run] += self._placed[name]
        clock = _FleetClock()
        for run in sorted(deliveries):
            if deliveries[run]:
                clock.add(deliveries[run])
        # The time that the fleet has reached, or None if the rows have no times.
        self.end = clock.end
        # The first and last time of each file that has times.
        self.extents = {
            name: (min(p.shifted.first for p in own), max(p.shifted.last for p in own))
            for name, own in self._placed.items()
            if own
        }

    def group_stats(self, name: str) -> dict[str, GroupStats]:
        """Return the statistics of a file's groups, with their spans on the fleet's clock."""
        groups = {group: replace(s, spans=[]) for group, s in self.files[name].groups.items()}
        for placed in sorted(self._placed[name], key=lambda placed: placed.shifted.last):
            groups[placed.group].spans.append(placed.shifted)
        return groups

    def correct(self, names: list[str], group: np.ndarray | None, times: np.ndarray) -> np.ndarray:
        """Return the times of some rows from the files `names` on the fleet's clock."""
        misdated = self._misdated(names)
        if not misdated:
            return times
        corrected, rows_of = times.copy(), dict(split_by_group(group, np.arange(len(times))))
        for placed in misdated:
            rows = rows_of.get(placed.group, np.empty(0, np.intp))
            rows = rows[(placed.span.first <= times[rows]) & (times[rows] <= placed.span.last)]
            corrected[rows] = times[rows] + placed.shift
        return corrected

    def find_days(self, names: list[str], chunk: ScoreChunk, default_day: int) -> np.ndarray:
        """Return each row's day since 1970, NO_TIME if that is blank, or else `default_day`."""
        times = to_microseconds(chunk.index)
        if times is None:
            return np.full(len(chunk), default_day)
        return np.where(times == NO_TIME, NO_TIME, self.correct(names, chunk.group, times) // DAY)

    def describe_wrong_clocks(self, names: list[str]) -> list[str]:
        """Return a sentence on each group that has misdated rows in these files."""
        return [
            f"The clock{f' of {group!r}' if group else ''} may be wrong: rows up to "
            f"{format_time(placed.span.last)} arrived when the job had reached "
            f"{format_time(placed.shifted.last)}, so they count as rows of that time."
            for group, placed in {p.group: p for p in self._misdated(names)}.items()
        ]

    def _misdated(self, names: list[str]) -> list[_PlacedSpan]:
        return [placed for name in names for placed in self._placed[name] if placed.shift]

    def window_start(self, length: int) -> int | None:
        """Return the earliest time in a window of `length`, or None if there are no times."""
        good = [name for name in self.extents if self.files[name].status == GOOD]
        if not good:
            return None
        lasts: dict[str, int] = {}
        for placed in (placed for name in good for placed in self._placed[name]):
            lasts[placed.group] = max(placed.shifted.last, lasts.get(placed.group, -(2**63)))
        # No single machine moves the window, as it may be ahead by less than a jump.
        latest, *others = sorted(lasts.values(), reverse=True)
        end = others[0] if others and latest - others[0] <= PATIENCE * DAY else latest

        def count_rows(stop: int) -> int:
            inside = (
                name for name in good if stop - length < min(self.extents[name][1], end) <= stop
            )
            return sum(self.files[name].usable for name in inside)

        # After a pause, under half a day's rows are too few to replace the days before it.
        file_ends = (self.extents[name][1] for name in good)
        pause = max((last for last in file_ends if last <= end - length), default=end)
        if 2 * count_rows(end) < count_rows(pause) * min(DAY / length, 0.5):
            end = pause
        return end + 1 - length

    def sort_newest_first(self, modified: Mapping[str, float]) -> list[str]:
        """Order files by their times, else by dates or numbers in their names, else as written.

        `modified` gives the names to sort, and their modification times.
        """
        oldest_first = sorted(modified, key=lambda name: (modified[name], name))
        good = [name for name, entry in self.files.items() if entry.status == GOOD]
        if self.extents:
            # A file without times goes with the latest of those that were written before it.
            lasts = {name: last for name, (_, last) in self.extents.items()}
            latest = min(lasts.values())
            for name in sorted(modified, key=lambda name: (modified[name], name not in lasts)):
                latest = max(latest, lasts.setdefault(name, latest))
            oldest_first.sort(key=lasts.__getitem__)
        elif all(map(_DATE.search, good)):
            oldest_first.sort(key=lambda name: _DATE.findall(name)[-1:])
        elif len({re.sub(r"\d+", "0", name) for name in good}) == 1:
            oldest_first.sort(key=lambda name: (list(map(int, re.findall(r"\d+", name))), name))
        return oldest_first[::-1]
