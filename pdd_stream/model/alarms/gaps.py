"""How far apart two rows of a group are: in that group's rows, or in time."""

import re
from datetime import timedelta
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from pdd_stream.runtime.errors import InputError, whole_number
from pdd_stream.tables import Table

GapOption = int | str | timedelta | np.timedelta64 | None

DEFAULT_GAP_ROWS = 5
NO_TIME = np.iinfo(np.int64).min
_LONGEST = 2**62
_SECONDS: dict[str, Fraction | int] = {
    **dict.fromkeys(("ms", "millisecond", "milliseconds"), Fraction(1, 1000)),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "week", "weeks"), 604_800),
}


class Gap(NamedTuple):
    """The most that two rows of one spell lie apart: microseconds if `timed`, else rows."""

    size: int
    timed: bool = False

    @classmethod
    def of(cls, gap: GapOption) -> "Gap":
        if gap is None:
            return cls(DEFAULT_GAP_ROWS)
        if isinstance(gap, str) and gap.strip().isdecimal():
            gap = int(gap)
        if isinstance(gap, str | timedelta | np.timedelta64):
            return cls(int(parse_duration("gap", gap).astype(np.int64)), timed=True)
        return cls(min(whole_number("gap", gap, 0), _LONGEST))

    @classmethod
    def for_table(cls, gap: GapOption, table: Table) -> "Gap":
        """Check a gap against the index. An image is one spell, whatever the gap."""
        parsed = cls.of(gap)
        if parsed.timed and not has_times(table) and table.known_rows != 0:
            name = table.index_name
            cause = "there is no index" if name is None else f"the index {name!r} is not a time"
            raise InputError(
                f"The gap {gap} is a time, but {cause}; give the gap in rows, or name a column "
                "of times as the index. Epoch numbers, and text outside CSV, are not times."
            )
        return parsed if table.recipe.channel_axis is None else cls(_LONGEST)


def parse_duration(name: str, value: str | timedelta | np.timedelta64) -> np.timedelta64:
    """Return a time such as "30min" or "1.5 h" in microseconds. `name` is the option's."""
    length = -1
    if isinstance(value, str):
        found = re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?) *([a-z]+)", value.strip().lower())
        if found and found[2] in _SECONDS:
            length = round(Fraction(found[1]) * _SECONDS[found[2]] * 10**6)
    elif np.datetime_data((span := np.timedelta64(value)).dtype)[0] not in ("Y", "M", "generic"):
        length = int(span.astype("m8[us]").astype(np.int64))
    if length < 0:
        raise InputError(
            f"{name} must be a whole number, or a time such as '30min' in ms, s, min, h, d or w, "
            f"not {value!r}."
        )
    return np.timedelta64(min(length, _LONGEST), "us")


def has_times(table: Table) -> bool:
    return "index" in table.id_types and table.id_types["index"].kind in "Mm"


def microseconds(index: np.ndarray | None) -> np.ndarray | None:
    """Return times as whole numbers, with `NO_TIME` for a blank; None for any other index."""
    if index is None or index.dtype.kind not in "Mm":
        return None
    return index.astype(f"{index.dtype.kind}8[us]").view(np.int64)


class RowClock:
    """Numbers each group's rows across chunks, remembering only the groups with an open spell."""

    def __init__(self, gap: int) -> None:
        self.gap, self._next = gap, 0
        # For each group: the numbers of its last row and of its last flagged row.
        self._open: dict[str, tuple[int, int]] = {}

    def numbers(self, names: list[str], codes: np.ndarray, flagged: np.ndarray) -> np.ndarray:
        """Number the next rows, of which there is at least one for each name."""
        if self.gap >= _LONGEST:
            return np.zeros(len(codes), np.int64)
        order = np.argsort(codes, kind="stable")
        firsts = np.flatnonzero(np.diff(codes[order], prepend=-1))
        lasts = np.append(firsts[1:], len(codes)) - 1
        # A forgotten group starts again beyond every number that has been given out.
        new = (self._next, -_LONGEST - 1)
        before = np.array([self._open.pop(name, new) for name in names], np.int64)
        counted = np.arange(1, len(codes) + 1) + (before[:, 0] - firsts)[codes[order]]
        latest = np.maximum.reduceat(np.where(flagged[order], counted, new[1]), firsts)
        states = np.column_stack([counted[lasts], np.maximum(latest, before[:, 1])])
        for code in np.flatnonzero(states[:, 0] - states[:, 1] < self.gap).tolist():
            self._open[names[code]] = tuple(states[code].tolist())
        self._next += len(codes)
        numbers = np.empty_like(counted)
        numbers[order] = counted
        return numbers
