"""Joining the flagged rows of each group that lie close together, in a stream of chunks.

An *interval* is a stretch of one group's flagged rows, each at most a *gap* from the next. The gap
counts that group's rows, or is a time. Incidents, runs of alarms and labelled faults are all
intervals. `cut_pieces` finds the *pieces* of intervals that lie within one chunk, and
`IntervalJoiner` puts the pieces together. A row's *tick* is its time, or its number in its group.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.parallel import slices
from pdd_stream.runtime.parameters import whole_number
from pdd_stream.runtime.sorting import DiskSorter
from pdd_stream.tables import TableReader
from pdd_stream.tables.ids import factorize

GapOption = int | str | timedelta | np.timedelta64 | None
# Is given the places of some rows in their chunk, and where each piece starts among those rows.
# Returns a summary of each piece.
Summarise = Callable[[np.ndarray, np.ndarray], list[Any]]

DEFAULT_GAP_ROWS = 5
MAX_GAP = 2**62
# What a blank time is, as a whole number.
NO_TIME = np.iinfo(np.int64).min
# There is no "m", which could mean minutes or months.
_UNIT_SECONDS: dict[str, Fraction | int] = {
    **dict.fromkeys(("ms", "millisecond", "milliseconds"), Fraction(1, 1000)),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "week", "weeks"), 604_800),
}
# A clock that is put back, or a file out of turn, is one step the wrong way. Shuffling makes many.
MIN_REVERSALS, MIN_REVERSAL_SHARE = 5, 0.25
ORDER_CHECK_ROWS = 4096


def parse_duration(name: str, value: str | timedelta | np.timedelta64) -> np.timedelta64:
    """Return a time such as "30min" or "1.5 h" in microseconds. `name` is that of the option."""
    length = -1
    if isinstance(value, str):
        found = re.fullmatch(r"(\d{1,12}(?:\.\d{1,12})?) *([a-z]+)", value.strip().lower())
        if found and found[2] in _UNIT_SECONDS:
            length = round(Fraction(found[1]) * _UNIT_SECONDS[found[2]] * 10**6)
    else:
        span = np.timedelta64(value)
        if np.datetime_data(span.dtype)[0] not in ("Y", "M", "generic"):
            length = int(span.astype("m8[us]").astype(np.int64))
    if length < 0:
        raise InputError(
            f"{name} must be a whole number, or a time such as '30min' in ms, s, min, h, d or w, "
            f"not {value!r}."
        )
    return np.timedelta64(min(length, MAX_GAP), "us")


def has_times(table: TableReader) -> bool:
    """Tell whether the table's index is a column of times or of durations."""
    return "index" in table.id_types and table.id_types["index"].kind in "Mm"


def to_microseconds(index: np.ndarray | None) -> np.ndarray | None:
    """Return times as whole numbers, with `NO_TIME` for a blank; None for any other index."""
    if index is None or index.dtype.kind not in "Mm":
        return None
    return index.astype(f"{index.dtype.kind}8[us]").view(np.int64)


def number_groups(group: np.ndarray | None, n_rows: int) -> tuple[list[str], np.ndarray]:
    """Return the names of the groups and each row's number. Without a column, all rows are one."""
    return ([""], np.zeros(n_rows, np.int64)) if group is None else factorize(group)


class Gap(NamedTuple):
    """How far apart neighbours in an interval may lie: in microseconds if `timed`, else in rows."""

    size: int
    timed: bool = False

    @classmethod
    def parse(cls, gap: GapOption, name: str = "gap", for_images: bool = False) -> "Gap":
        """Read the option `name`. An image is one interval under any gap."""
        if isinstance(gap, str) and gap.strip().isdecimal():
            gap = int(gap)
        if gap is None:
            parsed = cls(DEFAULT_GAP_ROWS)
        elif isinstance(gap, str | timedelta | np.timedelta64):
            parsed = cls(int(parse_duration(name, gap).astype(np.int64)), timed=True)
        else:
            parsed = cls(min(whole_number(name, gap, 0), MAX_GAP))
        return cls(MAX_GAP) if for_images else parsed

    @classmethod
    def for_table(cls, gap: GapOption, table: TableReader) -> "Gap":
        """Parse a gap and check it against the index."""
        parsed = cls.parse(gap, for_images=table.spec.channel_axis is not None)
        if parsed.timed:
            require_times("gap", table)
        return parsed


def parse_once_in(value: GapOption) -> Gap | None:
    """Return the option `once_in` as a number of rows or a time, or None if it was not given."""
    length = None if value is None else Gap.parse(value, "once_in")
    if length is not None and not length.size:
        raise InputError(f"once_in must be more than 0, not {value!r}.")
    return length


def require_times(option: str, table: TableReader) -> None:
    """Refuse an option that is a time, unless the table's index holds times."""
    if not has_times(table) and table.known_rows != 0:
        name = table.index_name
        cause = "there is no index" if name is None else f"the index {name!r} is not a time"
        raise InputError(
            f"The {option} is a time, but {cause}; give the {option} in rows, or name a column of "
            "times as the index. Epoch numbers are not times."
        )


class OrderChecker:
    """Warns, once in a pass, if rows are not in time order although `what` counts on that."""

    def __init__(self, what: str) -> None:
        self._what, self._has_warned = what, False

    def check(self, index: np.ndarray | None, group: np.ndarray | None) -> None:
        """Look at the first rows of a chunk."""
        if self._has_warned or index is None or index.dtype.kind not in "Mm":
            return
        times = index[:ORDER_CHECK_ROWS]
        _, codes = number_groups(None if group is None else group[:ORDER_CHECK_ROWS], len(times))
        order = np.argsort(codes, kind="stable")
        times, same_group = times[order], np.diff(codes[order]) == 0
        forwards = np.sum(same_group & (times[1:] > times[:-1]))
        backwards = np.sum(same_group & (times[1:] < times[:-1]))
        # Newest first is as good an order as oldest first.
        if min(forwards, backwards) >= max(MIN_REVERSALS, MIN_REVERSAL_SHARE * same_group.sum()):
            self._has_warned = True
            warn(f"The rows are not in time order, but {self._what} needs that; sort them by time.")


class GroupedRows(NamedTuple):
    """The rows of a chunk that count: their places in it, their groups and their times.

    `codes` numbers each row's group among `names`. `times` are microseconds, or None.
    """

    places: np.ndarray
    names: list[str]
    codes: np.ndarray
    times: np.ndarray | None

    @classmethod
    def of(
        cls,
        counted: np.ndarray,
        group: np.ndarray | None,
        index: np.ndarray | None,
        order: np.ndarray | None = None,
    ) -> "GroupedRows":
        """Take the rows in the mask `counted`, as they come or sorted by the keys in `order`."""
        places, times = np.flatnonzero(counted), to_microseconds(index)
        places = places if order is None else places[np.argsort(order[places], kind="stable")]
        names, codes = number_groups(None if group is None else group[places], len(places))
        return cls(places, names, codes, None if times is None else times[places])


class Pieces(NamedTuple):
    """Rows of a chunk, sorted by group and then by tick. `begins` marks each piece's first row."""

    places: np.ndarray
    codes: np.ndarray
    ticks: np.ndarray
    begins: np.ndarray

    def bounds(self, part: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and last row of each piece in a slice, counted from its start."""
        begins = self.begins[part]
        firsts = np.flatnonzero(np.append(True, begins[1:]))
        return firsts, np.append(firsts[1:], len(begins)) - 1


def cut_pieces(
    rows: GroupedRows, flagged: np.ndarray, ticks: np.ndarray, gap: int, keep_unflagged: bool
) -> Pieces:
    """Cut the flagged ones among `rows` into pieces. `flagged` and `ticks` have a value for each.

    With `keep_unflagged`, the other rows form pieces too, between the flagged ones.
    """
    chosen = np.flatnonzero(flagged | keep_unflagged)
    chosen = chosen[np.lexsort((ticks[chosen], rows.codes[chosen]))]
    codes, ticks = rows.codes[chosen], ticks[chosen]
    begins = np.ones(len(chosen), bool)
    begins[1:] = (np.diff(codes) > 0) | np.diff(flagged[chosen])
    begins[1:] |= (np.diff(ticks) > gap) | (ticks[:-1] == NO_TIME)
    return Pieces(rows.places[chosen], codes, ticks, begins)


class _RowCounter:
    """Numbers each group's rows across the chunks, for a gap in rows.

    There may be any number of groups, so it forgets those whose last interval has ended. Such a
    group starts again at `n_rows`, beyond every number that has been given out.
    """

    def __init__(self, gap: int) -> None:
        self._gap, self.n_rows = gap, 0
        # For each group, the numbers of its last row and of its last flagged row.
        self.groups: dict[str, tuple[int, int]] = {}

    def count(self, rows: GroupedRows, flagged: np.ndarray, known: np.ndarray | None) -> np.ndarray:
        """Return the numbers of the next rows, which may be `known` for their whole chunk.

        Chunks with known numbers may come in any order, so their groups are never forgotten.
        """
        if known is None and self._gap >= MAX_GAP:
            return np.zeros(len(flagged), np.int64)
        start = (self.n_rows, -MAX_GAP - 1) if known is None else (0, 0)
        states = np.array([self.groups.pop(name, start) for name in rows.names], np.int64)
        last_rows, last_flagged = states.T.copy()
        if known is None:
            sizes, order = np.bincount(rows.codes), np.argsort(rows.codes, kind="stable")
            numbers = np.empty(len(order), np.int64)
            shifts = last_rows - (sizes.cumsum() - sizes)
            numbers[order] = np.arange(1, len(order) + 1) + shifts.repeat(sizes)
            self.n_rows += len(order)
        else:
            numbers = known[rows.places].astype(np.int64)
        np.maximum.at(last_rows, rows.codes, numbers)
        np.maximum.at(last_flagged, rows.codes[flagged], numbers[flagged])
        for code in np.flatnonzero((last_rows - last_flagged < self._gap) | (known is not None)):
            self.groups[rows.names[code]] = int(last_rows[code]), int(last_flagged[code])
        return numbers

    def count_unflagged_row(self, name: str) -> None:
        """Do what `count` does for one row, but far more quickly."""
        self.n_rows += 1
        if name in self.groups:
            last_row, last_flagged = self.groups.pop(name)
            if last_row + 1 - last_flagged < self._gap:
                self.groups[name] = last_row + 1, last_flagged

    def is_open(self, name: str, number: int) -> bool:
        """Tell whether a group's next row could join the interval that ends at this number."""
        last_row, last_flagged = self.groups.get(name, (0, None))
        return last_flagged == number and last_row - number < self._gap


class Interval(NamedTuple):
    """Flagged rows of the group `name` from one tick to another, and their summary."""

    name: str
    first: int
    last: int
    summary: Any


class IntervalJoiner:
    """Collects the pieces of every chunk on disk, and joins them when it is iterated.

    So under a gap in time the rows may come in any order. A row with a blank time stands alone.

    Args:
        combine: makes one summary of two, and must not care how the rows were divided.
        unbroken: whether any unflagged row ends an interval. A gap in rows then has no effect. If a
            group's rows are shuffled between chunks, two intervals with few rows between them may
            count as one.
        in_memory: keep the pieces in a list, whose owner must `reset` it now and then.
    """

    def __init__(
        self,
        gap: Gap,
        combine: Callable[[Any, Any], Any],
        unbroken: bool = False,
        in_memory: bool = False,
    ) -> None:
        self.gap = Gap(1) if unbroken and not gap.timed else gap
        self._combine, self._keep_unflagged = combine, unbroken and gap.timed
        self.counter, self.n_pieces = _RowCounter(self.gap.size), 0
        self._pieces: DiskSorter | list[Any] = [] if in_memory else DiskSorter(keys=3)

    def add(
        self,
        rows: GroupedRows,
        flagged: np.ndarray,
        summarise: Summarise,
        max_rows: int = 4096,
        numbers: np.ndarray | None = None,
    ) -> None:
        """Take the next chunk and its mask. `summarise` is given at most `max_rows` at a time.

        `numbers` has each row's number in its group, if that is known.
        """
        if not len(rows.places):
            return
        flags = flagged[rows.places]
        ticks = rows.times if self.gap.timed else self.counter.count(rows, flags, numbers)
        if ticks is None:
            raise InputError("The gap is a time, but some rows have none; give the gap in rows.")
        pieces = cut_pieces(rows, flags, ticks, self.gap.size, self._keep_unflagged)
        for part in slices(len(pieces.places), max_rows):
            places, codes, ticks = pieces.places[part], pieces.codes[part], pieces.ticks[part]
            firsts, lasts = pieces.bounds(part)
            names = [rows.names[code] for code in codes[firsts]]
            ends = ticks[firsts].tolist(), ticks[lasts].tolist()
            intervals = zip(names, *ends, summarise(places, firsts), strict=True)
            self._store(intervals, flagged[places[firsts]].tolist())

    def __iter__(self) -> Iterator[Any]:
        """Yield the summary of each interval so far."""
        return (interval.summary for interval in self.intervals())

    def intervals(self) -> Iterator[Interval]:
        """Yield the intervals so far, by group and then in order."""
        pieces = sorted(self._pieces) if isinstance(self._pieces, list) else self._pieces
        held: Interval | None = None
        for key, first, _, (last, is_flagged, summary) in pieces:
            name = key.decode(errors="surrogatepass")
            is_near = held and held.last != NO_TIME and first - held.last <= self.gap.size
            if held and is_near and is_flagged and name == held.name:
                joined = self._combine(held.summary, summary)
                held = Interval(name, held.first, max(held.last, last), joined)
                continue
            if held:
                yield held
            held = Interval(name, first, last, summary) if is_flagged else None
        if held:
            yield held

    def reset(self, intervals: list[Interval], in_memory: bool = True) -> None:
        """Hold only these intervals from now on."""
        self._pieces, self.n_pieces = [] if in_memory else DiskSorter(keys=3), 0
        self._store(intervals, [True] * len(intervals))

    def _store(self, pieces: Iterable[tuple[str, int, int, Any]], flags: list[bool]) -> None:
        # Pieces that start at the same tick keep the order in which they came.
        arrivals = enumerate(zip(pieces, flags, strict=True), self.n_pieces)
        self._pieces.extend(
            (name.encode(errors="surrogatepass"), first, arrival, (last, is_flagged, summary))
            for arrival, ((name, first, last, summary), is_flagged) in arrivals
        )
        self.n_pieces += len(flags)
