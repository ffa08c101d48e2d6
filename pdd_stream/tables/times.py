"""The one parser of dates and times.

Cells that differ only in their digits have the same *shape*, such as "00/00/0000 00:00". A pattern
is matched once for each shape, and NumPy then reads the digits of all its cells together.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from pdd_stream.tables.values import is_missing

# No time is spelt with more bytes than this.
MAX_LENGTH = 64

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# Hours east of Greenwich, for the abbreviations that stand for only one offset.
_OFFSETS = {
    **{"z": 0, "ut": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2},
    **{"met": 1, "mest": 2, "mez": 1, "mesz": 2, "eet": 2, "eest": 3, "msk": 3, "idt": 3},
    **{"wat": 1, "cat": 2, "sast": 2, "eat": 3, "pkt": 5, "wib": 7, "wita": 8, "wit": 9},
    **{"hkt": 8, "sgt": 8, "jst": 9, "kst": 9, "awst": 8, "acst": 9.5, "acdt": 10.5, "aest": 10},
    **{"aedt": 11, "nzst": 12, "nzdt": 13, "nst": -3.5, "ndt": -2.5, "adt": -3, "est": -5},
    **{"edt": -4, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7, "akst": -9, "akdt": -8},
    **{"hst": -10},
}
# CST, IST and AST each name several zones, but only one of those has this summer time.
_ZONES_BY_SUMMER_TIME = {
    "cdt": "America/Chicago",
    "idt": "Asia/Jerusalem",
    "adt": "America/Halifax",
}

_DAY, _YEAR = r"(?P<day>\d\d?)", r"(?P<year>\d\d|\d{4})"
_MONTH_NAME = rf"(?:{'|'.join(_MONTHS)})[a-z]*"
_MONTH = rf"(?P<month>\d\d?|{_MONTH_NAME})"
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*"
_ZONE = (
    r"(?P<zone>z|ut|[a-z]{2,3}[tz]|msk|wi[bt]a?)?"
    r"(?:(?P<sign>[-+])(?P<zone_hours>\d\d?)(?::?(?P<zone_minutes>\d\d))?)?"
)
_CLOCK = (
    r"(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?:[.,](?P<fraction>\d{1,9}))?)?)?"
    r" ?(?P<half>[ap]m)?"
)
# The date for each order of its parts. The order "" has a full year first, and is never in doubt.
# Nobody puts the month first between points.
_DATES = {
    "": rf"(?P<year>\d{{4}})[-/.]{_MONTH}[-/.]{_DAY}",
    "dmy": rf"{_DAY}[-/. ]{_MONTH}[-/. ]{_YEAR}",
    "mdy": rf"{_MONTH}[-/ ]{_DAY},?[-/ ]{_YEAR}",
    "ymd": rf"(?P<year>\d\d)[-/.](?P<month>\d\d?)[-/.]{_DAY}",
}
_COMPACT = (
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)t"
    rf"(?P<hour>\d\d)(?P<minute>\d\d)?(?P<second>\d\d)?(?:\.(?P<fraction>\d{{1,9}}))?{_ZONE}"
)
_PATTERNS = {
    order: [re.compile(rf"(?:{_WEEKDAY},? )?{date}(?:(?:,?\s+|t\s*|[_:]){_CLOCK} *{_ZONE})?")]
    for order, date in _DATES.items()
}
_PATTERNS[""].append(re.compile(_COMPACT))
# Times that name no instant: a time of day, a month, or a duration as pandas writes it.
_PARTIAL_TIME = re.compile(
    rf"(?:-?\d+ days?,? \+?)?(?=\d\d?:\d\d){_CLOCK} *{_ZONE}|-?\d+ days?|(19|20)\d\d-(0\d|1[012])"
)
# These could be dates, but are more likely version numbers or several values.
_UNLIKELY_DATE = re.compile(r"(?!\d\d\.\d\d\.\d\d)\d\d?\.\d\d?\.\d\d?$|[\d ]+$")

# The directives of strptime that are read here. A format with others goes through strptime itself.
_DIRECTIVES = {
    "Y": r"(?P<year>\d{4})",
    "y": r"(?P<year>\d\d)",
    "m": r"(?P<month>\d\d?)",
    "d": _DAY,
    "M": r"(?P<minute>\d\d?)",
    "S": r"(?P<second>\d\d?)",
    "f": r"(?P<fraction>\d{1,9})",
    "p": r"(?P<half>[ap]m)",
    "s": r"(?P<epoch>\d{1,11})",
    **dict.fromkeys("bB", rf"(?P<month>{_MONTH_NAME})"),
    **dict.fromkeys("aA", _WEEKDAY),
    **dict.fromkeys("HI", r"(?P<hour>\d\d?)"),
    **dict.fromkeys("zZ", _ZONE),
}


class ParsedTimes(NamedTuple):
    """Times read from text. A cell that is missing, or that failed, is NaT."""

    times: np.ndarray
    # Whether the cell named a zone. Its time is then in UTC.
    zoned: np.ndarray
    failed: np.ndarray


@dataclass(frozen=True)
class TimeParser:
    """Reads times in one spelling: a `time_format`, or else a usual one with this `order`."""

    order: str = ""
    time_format: str | None = None
    # The zone that says what an abbreviation such as CST stands for.
    timezone: str | None = None
    unit: str = "us"

    def parse(self, cells: np.ndarray) -> ParsedTimes:
        """Read an array of text, or of UTF-8 bytes, without blanks around its cells."""
        if self.time_format and not _compile_format(self.time_format):
            cells = np.array([_respell(cell, self.time_format) for cell in _as_bytes(cells)])
            return replace(self, order="", time_format=None).parse(cells)
        times = np.full(len(cells), "NaT", f"M8[{self.unit}]")
        zoned, failed = np.zeros((2, len(cells)), bool)
        for shape, rows, digits in _group_by_shape(cells):
            match = self.match(shape)
            if match:
                times[rows] = self._compute_times(match, digits)
                zoned[rows] = any(map(match.groupdict().get, ("zone", "sign", "epoch")))
            failed[rows] = np.isnat(times[rows])
        return ParsedTimes(times, zoned & ~failed, failed)

    def match(self, shape: str) -> re.Match[str] | None:
        """Find the named parts of a shape, or return None if it is that of no time."""
        pattern = _compile_format(self.time_format) if self.time_format else None
        patterns = [pattern] if pattern else _PATTERNS[self.order]
        return next(filter(None, (pattern.fullmatch(shape) for pattern in patterns)), None)

    def _compute_times(self, match: re.Match[str], digits: np.ndarray) -> np.ndarray:
        """Return the times that cells of one shape spell, and NaT where there is no such time."""
        text, number = defaultdict(str, match.groupdict("")), _read_numbers(match, digits)
        year, month, day, hour = (number[name] for name in ("year", "month", "day", "hour"))
        if len(text["year"]) == 2:
            year = year + np.where(year < 69, 2000, 1900)  # as strptime does
        if text["month"][:3] in _MONTHS:
            month = _MONTHS.index(text["month"][:3]) + 1
        if text["half"]:
            hour = np.where(hour > 24, hour, hour % 12 + 12 * (text["half"] == "pm"))
        months = np.asarray((year - 1970) * 12 + month - 1)
        first_day, next_month = (
            (months + ahead).astype("M8[M]").astype("M8[D]").astype(np.int64) for ahead in (0, 1)
        )
        clock = hour * 3600 + number["minute"] * 60 + number["second"]
        valid = (year > 0) & (month >= 1) & (month <= 12) & (day >= 1)
        valid = valid & (day <= next_month - first_day) & (number["minute"] < 60)
        # Loggers stamp the day's last reading 24:00, and a leap second is the 60th.
        valid = valid & (number["second"] <= 60) & (clock <= 86400)
        seconds = number["epoch"] if text["epoch"] else (first_day + day - 1) * 86400 + clock

        offset = number["zone_hours"] * 3600 + number["zone_minutes"] * 60
        seconds = seconds + (offset if text["sign"] == "-" else -offset)
        if text["zone"]:
            named_offset = _find_offset(text["zone"], self.timezone)
            valid, seconds = valid & (named_offset is not None), seconds - (named_offset or 0)

        ticks = 10**9 if self.unit == "ns" else 10**6
        nanoseconds = number["fraction"] * 10 ** (9 - len(text["fraction"]))
        fraction, lost = np.divmod(nanoseconds, 10**9 // ticks)
        valid = valid & (lost == 0) & (np.abs(seconds) < 2**63 // ticks)
        counts = np.where(valid, seconds * ticks + fraction, np.iinfo(np.int64).min)
        return counts.astype(f"M8[{self.unit}]")


def _read_numbers(match: re.Match[str], digits: np.ndarray) -> dict[str, Any]:
    """Return each part that is written in digits for all the cells, and defaults for the others."""
    numbers: dict[str, Any] = defaultdict(int, year=1900, month=1, day=1)
    for name, text in match.groupdict("").items():
        if text.isdecimal():
            first, *others = digits[:, slice(*match.span(name))].T
            numbers[name] = first.astype(np.int64)
            for digit in others:
                numbers[name] = 10 * numbers[name] + digit
    return numbers


def _as_bytes(cells: np.ndarray) -> np.ndarray:
    if cells.dtype.kind == "S":
        return np.ascontiguousarray(cells)
    return np.array([cell.strip().encode()[:MAX_LENGTH] for cell in cells.tolist()], "S")


def _group_by_shape(cells: np.ndarray) -> Iterator[tuple[str, Any, np.ndarray]]:
    """Yield each shape in lower case, which rows have it, and their bytes as digits.

    Missing cells are passed over.
    """
    if not len(cells):
        return
    cells = _as_bytes(cells)
    digits = cells.view(np.uint8).reshape(len(cells), -1) - np.uint8(ord("0"))
    characters = digits * (digits > 9) + np.uint8(ord("0"))
    shapes = characters.view(cells.dtype).ravel()
    groups: list[Any] = [slice(None)]
    if not (characters == characters[0]).all():
        order = np.argsort(shapes, kind="stable")
        groups = np.split(order, np.flatnonzero(shapes[order][1:] != shapes[order][:-1]) + 1)
    for rows in groups:
        # Latin-1 has one character for each byte, so a place in the text is one in the bytes.
        shape = shapes[rows][0].lower().decode("latin-1")
        if not (is_missing(shape) or shape == "nat"):
            yield shape, rows, digits[rows]


@cache
def _compile_format(time_format: str) -> re.Pattern[str] | None:
    """Return the pattern for a format, or None if only strptime can read it."""
    pattern = ""
    for directive, literal in re.findall(r"%(.?)|([^%]+)", time_format):
        if directive in _DIRECTIVES:
            pattern += _DIRECTIVES[directive]
        elif literal and not re.search(r"\d", literal):
            words = re.split(rb"\s+", literal.encode().lower())
            pattern += r"\s+".join(re.escape(word.decode("latin-1")) for word in words)
        else:
            return None
    try:
        return re.compile(pattern)
    except re.error:  # a part is there twice
        return None


def _respell(cell: bytes, time_format: str) -> str:
    """Return a cell in ISO form by means of strptime, or a word that then fails to parse."""
    text = cell.decode(errors="replace")
    try:
        return text if is_missing(text) else datetime.strptime(text, time_format).isoformat()
    except (ValueError, re.error):
        return "unreadable"


def _find_offset(abbreviation: str, timezone: str | None) -> int | None:
    """Return the seconds east of Greenwich that an abbreviation stands for, if that is known."""
    for month in (1, 7) if timezone else ():
        time = datetime(2020, month, 1, tzinfo=ZoneInfo(str(timezone)))
        if str(time.tzname()).lower() == abbreviation:
            return offset_seconds(time)
    return int(_OFFSETS[abbreviation] * 3600) if abbreviation in _OFFSETS else None


def offset_seconds(time: datetime) -> int:
    """Return the seconds by which a time's zone is ahead of UTC."""
    return int((time.utcoffset() or timedelta()).total_seconds())


class TimeSurvey:
    """Finds out how a column spells its times, from as many batches of cells as it is shown."""

    # One order of day, month and year is believed if the dates jump this much more under all
    # others. Swapping day and month makes steps of a day 28 times as long, or longer.
    MIN_JUMP_RATIO = 10

    def __init__(self, time_format: str | None = None, timezone: str | None = None) -> None:
        self.parser = TimeParser("", time_format, timezone)
        # How many cells were not missing, and whether any had a zone, none, or a time of day.
        self.cells = 0
        self.has_zoned = self.has_bare = self.has_clock = False
        # Abbreviations of zones whose offset is not known.
        self.unknown_zones: set[str] = set()
        # Whether every cell could be year first: in those, month and day have two digits.
        self.is_padded = True
        self._trials = {order: _Trial() for order in ([""] if time_format else _DATES)}

    def add(self, cells: np.ndarray) -> None:
        """Try the next cells under each order that is still possible."""
        cells = _as_bytes(cells)
        for shape, _, digits in _group_by_shape(cells):
            self.cells += len(digits)
            self._note_shape(shape)
        for order, trial in self._trials.items():
            parsed = replace(self.parser, order=order).parse(cells)
            trial.count_failures(cells, parsed)
            if order:
                trial.follow_dates(parsed.times)
            self.has_zoned |= bool(parsed.zoned.any())
            self.has_bare |= bool((~parsed.zoned & ~np.isnat(parsed.times)).any())
            if not order and self.cells and not trial.failures:
                self._trials = {order: trial}  # no other order reads a date that this one does
                return
        # An order that reads almost nothing is not worth trying again.
        limit = self.failures + self.cells // 2
        self._trials = {
            key: trial for key, trial in self._trials.items() if trial.failures <= limit
        }

    def fits_any(self, cells: np.ndarray) -> bool:
        """Whether some cell has the shape of a time in the format, or with its year first."""
        return any(self.parser.match(shape) for shape, _, _ in _group_by_shape(cells))

    def _note_shape(self, shape: str) -> None:
        matches = (replace(self.parser, order=order).match(shape) for order in self._trials)
        match = next(filter(None, matches), None)
        if match is None:
            return
        parts = match.groupdict("")
        self.has_clock |= bool(parts.get("hour"))
        self.is_padded &= bool(re.match(r"00\D00\D00", shape))
        if len(parts.get("fraction", "")) > 6:
            self.parser = replace(self.parser, unit="ns")
        zone = parts.get("zone", "")
        if zone in _ZONES_BY_SUMMER_TIME and not self.parser.timezone:
            self.parser = replace(self.parser, timezone=_ZONES_BY_SUMMER_TIME[zone])
        if zone and _find_offset(zone, self.parser.timezone) is None:
            self.unknown_zones.add(zone)

    @property
    def failures(self) -> int:
        """How many cells are no time under the order that reads most."""
        return min(trial.failures for trial in self._trials.values())

    @property
    def first_failure(self) -> str:
        return min(self._trials.values(), key=lambda trial: trial.failures).first_failure

    @property
    def orders(self) -> list[str]:
        """The orders of day, month and year that read most cells."""
        return [order for order, trial in self._trials.items() if trial.failures == self.failures]

    def likely_orders(self) -> list[str]:
        """Return `orders` without those under which the rows would leap about the calendar."""
        trials = {order: self._trials[order] for order in self.orders}
        steadiest = min(trials.values(), key=lambda trial: trial.days_jumped)
        # Bare dates in which only one part changes may as well be daily, monthly or yearly.
        if not steadiest.days_jumped or not (self.has_clock or steadiest.changed.sum() >= 2):
            return list(trials)
        limit = self.MIN_JUMP_RATIO * steadiest.days_jumped
        return [order for order, trial in trials.items() if trial.days_jumped < limit]


class _Trial:
    """What reading a column under one order has shown so far."""

    def __init__(self) -> None:
        self.failures, self.first_failure = 0, ""
        # The sum of the steps from each row's date to the next row's.
        self.days_jumped = 0
        self._last_day = np.empty(0, "M8[D]")
        # Whether the year, the month and the day have ever changed.
        self.changed = np.zeros(3, bool)

    def count_failures(self, cells: np.ndarray, parsed: ParsedTimes) -> None:
        if parsed.failed.any() and not self.failures:
            self.first_failure = cells[parsed.failed.argmax()].decode(errors="replace")
        self.failures += int(parsed.failed.sum())

    def follow_dates(self, times: np.ndarray) -> None:
        days = np.append(self._last_day, times[~np.isnat(times)].astype("M8[D]"))
        steps = np.diff(days.astype(np.int64), prepend=days[:1].astype(np.int64))
        self.days_jumped += int(np.abs(steps).sum())
        days = np.append(days[:1], days[steps != 0])
        months = days.astype("M8[M]")
        parts = (*np.divmod(months.astype(np.int64), 12), (days - months).astype(np.int64))
        self.changed |= [np.diff(part).any() for part in parts]
        self._last_day = days[-1:]


def looks_like_time(text: str) -> bool:
    """Whether a cell has the shape of a date, a time of day or a duration."""
    text = text.strip().lower()
    if _UNLIKELY_DATE.match(text):
        return False
    patterns = [pattern for patterns in _PATTERNS.values() for pattern in patterns]
    return any(pattern.fullmatch(text) for pattern in [*patterns, _PARTIAL_TIME])


def list_readings(
    text: str, time_format: str | None = None
) -> dict[str, tuple[np.datetime64, bool]]:
    """Return what `parse_time` gives under each order of day, month and year that fits a cell."""
    cells, survey = np.array([text]), TimeSurvey(time_format)
    survey.add(cells)
    orders = survey.orders if survey.cells and not survey.failures else []
    parsed = {order: replace(survey.parser, order=order).parse(cells) for order in orders}
    return {order: (times[0], bool(zoned[0])) for order, (times, zoned, _) in parsed.items()}


def parse_time(
    value: Any, order: str | None = None, time_format: str | None = None
) -> tuple[np.datetime64, bool]:
    """Return one date or time, and whether it had a zone, in which case it is given in UTC.

    Raises ValueError for text that spells no time, or several of which `order` picks none.
    """
    if not isinstance(value, str):
        has_zone = getattr(value, "tzinfo", None) is not None
        if hasattr(value, "to_datetime64"):
            return value.to_datetime64(), has_zone
        naive = value.astimezone(UTC).replace(tzinfo=None) if has_zone else value
        return np.datetime64(naive), has_zone
    is_compact_date = not time_format and len(value) == 8 and value.isdecimal()
    readings = list_readings(value + "T00" if is_compact_date else value, time_format)
    found = {readings[order]} if order in readings else set(readings.values())
    if len(found) != 1:
        raise ValueError(f"{value!r} does not spell exactly one time")
    return found.pop()
