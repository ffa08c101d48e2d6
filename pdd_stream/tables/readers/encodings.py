"""Values that are stored as something else: packed numbers, fills, times, enums and categories.

Each `decode_` function changes a field so that it gives the real values. Packing, fills and times
follow the CF conventions, by which netCDF and xarray describe a variable in its attributes.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pdd_stream.tables.arrays import Decoder
from pdd_stream.tables.source import TEXT, Field, Role, as_text
from pdd_stream.tables.times import parse_time

Attributes = Mapping[str, Any]
# A ufunc, and the number that is its second argument.
Operation = tuple[np.ufunc, Any]

# What netCDF writes for a missing value if the variable names none. Bytes have no such value,
# since any of theirs may be meant.
NETCDF_FILLS = {
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
    "i2": -(2**15) + 1,
    "i4": -(2**31) + 1,
    "i8": -(2**63) + 2,
    "u2": 2**16 - 1,
    "u4": 2**32 - 1,
    "u8": 2**64 - 2,
}
# NumPy's units of time, and how CF spells them.
_TIME_UNITS = {
    "W": "weeks?",
    "D": "d|days?",
    "h": "h|hrs?|hours?",
    "m": "mins?|minutes?",
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|millisecs?|milliseconds?",
    "us": "us|usecs?|microsecs?|microseconds?",
    "ns": "ns|nsecs?|nanosecs?|nanoseconds?",
}
_SINCE = re.compile(
    r"""(?P<unit>\w+) \s+since\s+ (?P<year>\d{1,4}) - (?P<month>\d\d?) (-(?P<day>\d\d?))?
    ([t\s]+ (?P<hour>\d\d?) (:(?P<minute>\d\d?))? (:(?P<second>\d\d?) (\.(?P<fraction>\d*))?)?)?
    (?P<zone> \s*(z|utc|gmt)? (\s*(?P<sign>[-+\s]) (?P<hours>\d\d??) :? (?P<minutes>\d\d)?)?)""",
    re.VERBOSE,
)
NO_LEAP_CALENDARS = ("noleap", "365_day")
WEEKDAYS = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")
# The units in which pandas counts periods, and those to which it spells them.
_PERIOD_UNITS = {"Y": ("Y", "Y"), "M": ("M", "M"), "D": ("D", "D"), "h": ("h", "m")}
_PERIOD_UNITS |= {"min": ("m", "m")} | {unit: (unit, unit) for unit in ("s", "ms", "us", "ns")}
_OLD_PERIOD_NAMES = {"A": "Y", "H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "N": "ns"}
NAT = np.iinfo(np.int64).min


def get_text(attrs: Attributes, name: str) -> str:
    """Return an attribute that holds text, or "" if there is none."""
    value = attrs.get(name)
    return str(as_text(value)) if isinstance(value, str | bytes) else ""


def _get_numbers(attrs: Attributes, name: str) -> list[Any]:
    values = np.ravel(attrs.get(name, []))
    return list(values) if values.dtype.kind in "iuf" else []


def default_netcdf_fill(dtype: np.dtype) -> Any:
    """Return netCDF's own mark of a missing value of this type, or None if it has none."""
    fill = NETCDF_FILLS.get(dtype.str[1:])
    return None if fill is None else dtype.type(fill)


def _chain(first: Decoder | None, second: Decoder) -> Decoder:
    """Return a decoder that applies both. Unlike a closure, it can be pickled."""
    return second if first is None else partial(_apply_both, first, second)


def _apply_both(first: Decoder, second: Decoder, stored: np.ndarray) -> np.ndarray:
    return second(first(stored))


@dataclass(frozen=True, eq=False)
class _Unpacker:
    stored: np.dtype
    real: np.dtype
    # The scale and the offset, each with the operation that applies it.
    steps: list[Operation]
    # The comparisons that are true of a missing value, as it is stored and in real units.
    stored_tests: list[Operation]
    real_tests: list[Operation]

    def __call__(self, packed: np.ndarray) -> np.ndarray:
        packed = packed.astype(self.stored, copy=False)
        values = packed.astype(self.real)
        for apply, number in self.steps:
            apply(values, number, out=values)
        missing = np.zeros(packed.shape, bool)
        for numbers, tests in (packed, self.stored_tests), (values, self.real_tests):
            for compare, number in tests:
                missing |= compare(numbers, number)
        if values.dtype.kind != "f":
            return np.ma.MaskedArray(values, missing)
        values[missing] = np.nan
        return values


def decode_packing(field: Field, attrs: Attributes, default_fill: Any) -> None:
    """Apply a variable's scale and offset, and make its fills and invalid values missing."""
    if field.dtype.kind not in "iuf":
        return
    declared = stored = field.dtype
    if stored.kind == "i" and get_text(attrs, "_Unsigned").lower() == "true":
        stored = np.dtype(f"u{stored.itemsize}")
    steps = _get_operations(attrs, scale_factor=np.multiply, add_offset=np.add)
    real = np.result_type(stored, np.float32, *(step[1] for step in steps)) if steps else stored

    def as_stored(value: Any) -> Any:
        same_kind = value.dtype.kind == declared.kind and np.can_cast(value.dtype, declared)
        with np.errstate(over="ignore"):
            return value.astype(stored) if same_kind or stored.kind == "f" else value

    fills = _get_numbers(attrs, "_FillValue") or ([] if default_fill is None else [default_fill])
    fills += _get_numbers(attrs, "missing_value")
    tests: list[Operation] = [(np.equal, as_stored(fill)) for fill in fills if not np.isnan(fill)]

    limits = _get_limits(attrs)
    if stored.kind == "f" and not steps:
        # Short integers are the limits of packed values, left over from before unpacking.
        limits = [(test, limit) for test, limit in limits if limit.dtype.itemsize > 2]
    with np.errstate(invalid="ignore", over="ignore"):
        # Limits that packed integers cannot hold can only be meant in real units.
        limits_are_real = stored.kind != "f" and any(
            limit.dtype.kind == "f" and limit.astype(stored) != limit for _, limit in limits
        )
    limits = [(test, as_stored(limit)) for test, limit in limits]
    stored_tests, real_tests = (tests, limits) if limits_are_real else (tests + limits, [])
    if steps or tests or limits or stored != declared:
        field.decode = _Unpacker(stored, real, steps, stored_tests, real_tests)
        field.dtype, field.nullable = real, bool(tests or limits)


def _get_limits(attrs: Attributes) -> list[Operation]:
    valid_range = _get_numbers(attrs, "valid_range")
    if len(valid_range) == 2:
        return [(np.less, valid_range[0]), (np.greater, valid_range[1])]
    return _get_operations(attrs, valid_min=np.less, valid_max=np.greater)


def _get_operations(attrs: Attributes, **ufuncs: np.ufunc) -> list[Operation]:
    """Pair the number in each of the named attributes that is there with its ufunc."""
    return [(ufuncs[name], number) for name in ufuncs for number in _get_numbers(attrs, name)[:1]]


def decode_times(field: Field, attrs: Attributes) -> None:
    """Mark a column that counts time, and give it ids in which the origin is not lost."""
    units = get_text(attrs, "units").strip()
    if not field.numeric or not (" since " in units or "timedelta" in get_text(attrs, "dtype")):
        return
    field.hint = Role.TIME
    if not re.search(r" since\s+-?\d", units):
        return
    try:
        dates, dtype, utc = _parse_units(units, get_text(attrs, "calendar").lower())
    except (ValueError, OverflowError):
        # Bare counts would make files with different origins look alike.
        dates, dtype, utc = partial(_spell_counts, units), TEXT, False
    decode = _chain(field.decode, dates)
    field.exact = replace(field, dtype=dtype, decode=decode, nullable=False, utc=utc)


def _spell_counts(units: str, counts: np.ndarray) -> np.ndarray:
    numbers = np.ma.masked_invalid(counts).ravel().tolist()
    return as_text(["" if number is None else f"{number} {units}" for number in numbers])


def _parse_units(units: str, calendar: str) -> tuple[Decoder, np.dtype, bool]:
    """Return the decoder for units such as "days since 1970-1-1", its type, and if it gives UTC.

    Raise ValueError if the units give no dates.
    """
    match = _SINCE.fullmatch(units.lower())
    if not match:
        raise ValueError(f"{units} has no origin that can be read")
    parts = match.groupdict("")
    (unit,) = (name for name, forms in _TIME_UNITS.items() if re.fullmatch(forms, parts["unit"]))
    tick = "ns" if unit == "ns" or parts["fraction"][6:].strip("0") else "us"
    # The date may belong to another calendar, so the parser is given only the time of day.
    iso = "1970-01-01T{hour:0>2}:{minute:0>2}:{second:0>2}.{fraction:0<9.9}"
    iso += ("-" if parts["sign"] == "-" else "+") + "{hours:0>2}:{minutes:0>2}"
    time_of_day, _ = parse_time(iso.format_map(parts))
    days = _count_days(int(parts["year"]), int(parts["month"]), int(parts["day"] or 1), calendar)
    origin = days * _count_ticks("D", tick) + int(time_of_day.astype(f"M8[{tick}]").view("i8"))
    decode = partial(_to_times, unit, tick, np.int64(origin), calendar in NO_LEAP_CALENDARS)
    return decode, np.dtype(f"M8[{tick}]"), bool(parts["zone"])


def _to_times(
    unit: str, tick: str, origin: np.int64, lacks_leap_days: bool, counts: np.ndarray
) -> np.ndarray:
    """Turn counts of a unit into times. The work is in ticks since 1970, as is the origin."""
    unit_ticks, day_ticks = _count_ticks(unit, tick), _count_ticks("D", tick)
    # xarray stores a missing time as the lowest integer.
    in_range = np.abs(counts.astype(float)) * unit_ticks < 2.0**63
    missing = np.ma.filled(~in_range, True)
    whole, fraction = np.divmod(np.where(missing, 0, counts), 1)
    ticks = whole.astype(np.int64) * unit_ticks + origin
    ticks += np.rint(fraction * np.float64(unit_ticks)).astype(np.int64)
    if lacks_leap_days:
        days = ticks // day_ticks
        years, day_of_year = np.divmod(days, 365)
        # Counting from 1 March, day 59, passes over the leap day where a year has one.
        march = day_of_year >= 59
        first_days = (12 * years + 2 * march).astype("M8[M]").astype("M8[D]").view("i8")
        ticks += (first_days + day_of_year - 59 * march - days) * day_ticks
    return np.where(missing, NAT, ticks).view(f"M8[{tick}]")


def _count_ticks(unit: str, tick: Any) -> int:
    return int(np.array(1, f"m8[{unit}]") // np.array(1, f"m8[{tick}]"))


def _count_days(year: int, month: int, day: int, calendar: str) -> int:
    """Return the days from 1 January 1970 to a date in one of CF's calendars."""
    if calendar in NO_LEAP_CALENDARS:
        return 365 * (year - 1970) + _count_days(1970, month, day, "proleptic_gregorian")
    if calendar not in ("", "standard", "gregorian", "proleptic_gregorian", "julian"):
        raise ValueError(f"the calendar {calendar} has dates that do not exist")
    days = int(np.datetime64(f"{year:04}-{month:02}", "D").view("i8")) + day - 1
    # The standard calendar is the Julian one until the reform.
    before_reform = (year, month, day) < (1582, 10, 15) and calendar != "proleptic_gregorian"
    if calendar == "julian" or before_reform:
        century = (year - (month <= 2)) // 100
        days += century - century // 4 - 2
    return days


def decode_periods(field: Field, frequency: str) -> None:
    """Spell the numbers by which pandas stores periods, such as 600 for the month 2020-01.

    `frequency` is pandas' name for it, such as "M", or for the type, such as "period[W-SUN]".
    """
    name = frequency.removeprefix("period[").removesuffix("]").lstrip("0123456789")
    unit, _, anchor = name.partition("-")
    unit = _OLD_PERIOD_NAMES.get(unit, unit)
    field.hint = Role.TIME
    if unit in (*_PERIOD_UNITS, "Q", "W", "B"):
        field.decode = _chain(field.decode, partial(_spell_periods, unit, anchor))
        field.dtype, field.nullable = TEXT, False


def _spell_periods(unit: str, anchor: str, stored: np.ndarray) -> np.ndarray:
    numbers = np.ma.filled(stored, NAT).ravel()
    missing = numbers == NAT
    numbers = np.where(missing, 0, numbers)
    texts: Any
    if unit == "Q":
        texts = [f"{1970 + number // 4}Q{number % 4 + 1}" for number in numbers.tolist()]
    elif unit == "W":
        # Week 1 is the one that ends on Sunday 4 January 1970, or in the six days after it.
        days_after_sunday = (WEEKDAYS.index(anchor or "SUN") + 1) % 7
        texts = [f"{end - 6}/{end}" for end in (7 * numbers - 4 + days_after_sunday).view("M8[D]")]
    elif unit == "B":
        texts = np.busday_offset(np.datetime64("1970-01-01"), numbers).astype(str)
    else:
        counted, spelt = _PERIOD_UNITS[unit]
        times = numbers.view(f"M8[{counted}]").astype(f"M8[{spelt}]")
        texts = [text.replace("T", " ") for text in times.astype(str).tolist()]
    return as_text(np.where(missing, "", texts))


def decode_enum(field: Field) -> None:
    """Make a category of a column whose type, as h5py gives it, names its values."""
    codes = dict(field.dtype.metadata or ()).get("enum")
    if codes and field.width == 1:
        names = {code: name for name, code in codes.items()}
        decode = _chain(field.decode, partial(_name_codes, names))
        field.hint, field.exact = Role.CATEGORY, replace(field, dtype=TEXT, decode=decode)


def _name_codes(names: dict[int, str], codes: np.ndarray) -> np.ndarray:
    return as_text(np.array([names.get(code, code) for code in codes.ravel().tolist()], object))


def decode_categories(field: Field, categories: np.ndarray) -> None:
    """Replace codes by the categories that they stand for. The code -1 is a missing value."""
    is_text = categories.dtype.kind not in "biufMm"
    categories = as_text(categories) if is_text else categories
    with_blank = np.append(categories, np.zeros(1, categories.dtype))
    field.decode = _chain(field.decode, partial(_look_up, with_blank))
    field.dtype, field.nullable = TEXT if is_text else categories.dtype, not is_text
    field.hint = None if categories.dtype.kind in "Mm" else Role.CATEGORY


def _look_up(categories: np.ndarray, codes: np.ndarray) -> np.ndarray:
    values = categories[codes]
    return values if values.dtype.kind in "UT" else np.ma.MaskedArray(values, codes < 0)


def join_characters(characters: np.ndarray) -> np.ndarray:
    """Join each row of a matrix of single characters, in which classic netCDF holds text."""
    return as_text(np.ascontiguousarray(characters).view(f"S{characters.shape[1]}")[:, 0])
