"""Converting local times to UTC, including the hours that daylight saving repeats and skips."""

from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from pdd_stream.tables.ids import spell_ids, to_ids
from pdd_stream.tables.times import offset_seconds

# A step back of less than this comes of rows that arrive a little out of order.
MIN_SETBACK = np.timedelta64(5, "m")


class LocalTimes(NamedTuple):
    """Local times in UTC. The two readings differ only in an hour that the clocks repeat."""

    first: np.ndarray
    second: np.ndarray
    # Whether the time lies in an hour that the clocks skip.
    skipped: np.ndarray


def convert_local(times: np.ndarray, timezone: str) -> LocalTimes:
    """Convert the times on a zone's clocks to UTC."""
    before, after = _find_offsets(times, timezone)
    skipped = before < after
    # A reading may be stamped with the very moment at which the clock jumps.
    just_before = times[skipped].astype("M8[us]") - np.timedelta64(1, "us")
    skipped[skipped] = np.less(*_find_offsets(just_before, timezone))
    return LocalTimes(times - before, times - np.minimum(before, after), skipped)


def _find_offsets(times: np.ndarray, timezone: str) -> np.ndarray:
    """Return two offsets from UTC for each local time: before any change there, and after it."""
    zone, known = ZoneInfo(timezone), ~np.isnat(times)
    # Clocks change on the quarter hour, so one look-up serves a quarter's rows.
    quarters, which = np.unique(times[known].astype("M8[15m]").view(np.int64), return_inverse=True)
    starts = quarters.astype("M8[15m]").tolist()
    offsets = np.zeros((2, len(times)), "m8[s]")
    for fold in (0, 1):
        found = [offset_seconds(start.replace(tzinfo=zone, fold=fold)) for start in starts]
        offsets[fold, known] = np.array(found, "m8[s]")[which]
    return offsets


def localize(times: np.ndarray, timezone: str) -> np.ndarray:
    """Return local times in UTC, with a time in a repeated hour taken as its first occurrence."""
    return convert_local(times, timezone).first


class RepeatedHours:
    """The rows whose local time occurred twice, and which occurrence each of them means.

    A logger passes through the repeated hour, steps back, and passes through it again. So the
    order of the rows tells, within each group.
    """

    def __init__(self, timezone: str) -> None:
        self.timezone = timezone
        # All the rows seen, and for those in a repeated hour their numbers, times and groups.
        self.rows = 0
        self._found: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        # How often the other rows step to a later hour, and to an earlier one.
        self._steps = np.zeros(2, int)

    def __len__(self) -> int:
        return sum(len(rows) for rows, _, _ in self._found)

    def add(self, times: np.ndarray, groups: np.ndarray | None) -> None:
        """Take the next rows. A time that is not local is NaT."""
        local = convert_local(times, self.timezone)
        is_repeated = local.first < local.second
        steps = np.diff(times[~is_repeated & ~np.isnat(times)].astype("M8[h]").astype(np.int64))
        self._steps += (steps > 0).sum(), (steps < 0).sum()
        rows = np.flatnonzero(is_repeated)
        if len(rows):
            names = spell_ids(np.zeros(len(rows)) if groups is None else to_ids(groups[rows]))
            self._found.append((self.rows + rows, times[rows].astype("M8[us]"), names))
        self.rows += len(times)

    def extend(self, later: "RepeatedHours") -> None:
        self._found += [(self.rows + rows, times, groups) for rows, times, groups in later._found]
        self._steps += later._steps
        self.rows += later.rows

    def find_second_pass(self) -> tuple[np.ndarray, np.datetime64 | None]:
        """Return the rows that mean the second occurrence, and a time of which that is in doubt."""
        rows, times, groups = map(np.concatenate, zip(*self._found, strict=True))
        forward, backward = self._steps
        if backward > forward:  # the newest row comes first
            rows, times, groups = rows[::-1], times[::-1], groups[::-1]
        is_shuffled = min(forward, backward) > max(2, 0.4 * (forward + backward))
        passes: dict[tuple[object, str], list[int]] = {}
        days = times.astype("M8[D]").tolist()
        for number, key in enumerate(zip(days, groups.tolist(), strict=True)):
            passes.setdefault(key, []).append(number)
        is_second, in_doubt = np.zeros(len(rows), bool), None
        for members in passes.values():
            found = None if is_shuffled else _split_passes(times[members])
            if found is None:
                in_doubt = times[members[0]].astype("M8[s]")
            else:
                is_second[members] = found
        return np.sort(rows[is_second]), in_doubt


def _split_passes(times: np.ndarray) -> np.ndarray | None:
    """Return which times of a repeated hour came after the step back, or None if none shows."""
    setbacks = -np.diff(times, prepend=times[:1])
    if setbacks.max() >= MIN_SETBACK:
        # A copy of the rows, or another machine's, steps back to the first pass again.
        return np.cumsum(setbacks > setbacks.max() / 2) % 2 == 1
    # Hourly readings, and rows that were sorted by their local time, have each time twice running.
    _, firsts, counts = np.unique(times, return_index=True, return_counts=True)
    if (counts % 2).any() or (setbacks > np.timedelta64(0, "s")).any():
        return None
    return np.arange(len(times)) >= np.repeat(firsts + counts // 2, counts)
