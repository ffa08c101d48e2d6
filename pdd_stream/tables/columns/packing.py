"""Values that are stored as something else: packed numbers, fills, times, enums and categories."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pdd_stream.tables.columns.fields import TEXT, Field, Role, as_text

# The first letters of CF's units of time, and NumPy's names for them.
_UNITS = {"d": "D", "h": "h", "min": "m", "s": "s", "milli": "ms", "micro": "us", "nano": "ns"}
_SINCE = re.compile(
    rf"\s*({'|'.join(_UNITS)})\w* since (\d+)-(\d+)-(\d+)"
    r"(?:[T ]+(\d+)(?::(\d+))?(?::(\d+)(?:\.(\d*))?)?)? *(Z|UTC|([-+])(\d\d?):?(\d\d)?)?\s*",
    re.IGNORECASE,
)


def _numbers(node: Any, name: str) -> np.ndarray:
    values = np.ravel(node.attrs.get(name, []))
    return values if values.dtype.kind in "iuf" else np.empty(0)


@dataclass(frozen=True, eq=False)
class _Unpacking:
    """Stored values to real ones, by the CF conventions."""

    stored: np.dtype
    real: np.dtype
    fills: list[Any]
    # Each limit is (comparison that marks a value as invalid, limit, whether in real units).
    limits: list[tuple[np.ufunc, Any, bool]]
    scale: np.ndarray
    offset: np.ndarray

    def __call__(self, raw: np.ndarray) -> np.ndarray:
        raw = raw.astype(self.stored, copy=False)
        values = raw.astype(self.real)
        if self.scale.size:
            values *= self.scale[0]
        if self.offset.size:
            values += self.offset[0]
        missing = np.zeros(raw.shape, bool)
        for fill in self.fills:
            missing |= raw == fill
        for beyond, limit, real in self.limits:
            missing |= beyond(values if real else raw, limit)
        if values.dtype.kind != "f":
            return np.ma.MaskedArray(values, missing)
        values[missing] = np.nan
        return values


def unpack(field: Field, node: Any) -> None:
    """Make `field` honour the CF attributes of its node, if it has any."""
    if field.dtype.kind not in "iuf":
        return
    signed = stored = field.dtype
    if stored.kind == "i" and node.text("_Unsigned").lower() == "true":
        stored = np.dtype(f"u{stored.itemsize}")
    scale, offset = _numbers(node, "scale_factor")[:1], _numbers(node, "add_offset")[:1]
    packing = [one for one in (scale, offset) if one.size]
    real = np.result_type(stored, np.float32, *packing) if packing else stored

    def as_stored(value: Any) -> Any:
        same_kind = value.dtype.kind == signed.kind and np.can_cast(value.dtype, signed)
        with np.errstate(over="ignore"):
            return value.astype(stored) if same_kind or stored.kind == "f" else value

    fills = list(_numbers(node, "_FillValue")) or [node.fill] * (node.fill is not None)
    fills += list(_numbers(node, "missing_value"))
    fills = [as_stored(fill) for fill in fills if not np.isnan(fill)]
    span = _numbers(node, "valid_range")
    ends = [_numbers(node, name)[:1] for name in ("valid_min", "valid_max")]
    ends = [span[:1], span[1:]] if span.size == 2 else ends
    with np.errstate(invalid="ignore", over="ignore"):
        # Limits that packed integers cannot hold can only be meant in real units.
        in_real = stored.kind != "f" and any(
            end.dtype.kind == "f" and (end.astype(stored) != end).any() for end in ends
        )
    limits: list[tuple[np.ufunc, Any, bool]] = [
        (beyond, as_stored(limit), in_real)
        for beyond, end in zip((np.less, np.greater), ends, strict=True)
        for limit in end
    ]
    if packing or fills or limits or stored != signed:
        field.decode = _Unpacking(stored, real, fills, limits, scale, offset)
        field.dtype, field.nullable = real, bool(fills or limits)


def decode_column(field: Field, node: Any) -> None:
    """Unpack a single column, and say so if its numbers stand for names or times."""
    unpack(field, node)
    name_enum(field)
    units = node.text("units")
    if field.numeric and (" since " in units or "timedelta" in node.text("dtype")):
        field.hint, field.exact = Role.TIME, _times(field, units, node.text("calendar"))


@dataclass(frozen=True, eq=False)
class _Times:
    """Counts of a unit since an origin, to times."""

    origin: np.datetime64
    ticks: int
    before: Any

    def __call__(self, raw: np.ndarray) -> np.ndarray:
        counts = self.before(raw) if self.before else raw
        # xarray stores a missing time as the lowest integer.
        missing = np.ma.filled(~(np.abs(counts.astype(float)) * self.ticks < 2.0**63), True)
        whole, part = np.divmod(np.where(missing, 0, counts), 1)
        ticks = whole.astype(np.int64) * self.ticks + self.origin.astype(np.int64)
        ticks += np.rint(part * np.float64(self.ticks)).astype(np.int64)
        return np.where(missing, np.iinfo(np.int64).min, ticks).view(self.origin.dtype)


def _times(field: Field, units: str, calendar: str) -> Field | None:
    """Return a column of CF times as datetime64, unless their calendar is not NumPy's."""
    if not (found := _SINCE.fullmatch(units)):
        return None
    unit, year, month, day, *clock, digits, zone, sign, zone_hours, zone_minutes = found.groups("")
    modern = int(year) > 1582 and calendar.lower() in ("", "standard", "gregorian")
    if not modern and calendar.lower() != "proleptic_gregorian":
        return None
    unit = _UNITS[unit.lower()]
    tick = "ns" if unit == "ns" or digits[6:].strip("0") else "us"
    seconds = sum(int(one or 0) * size for one, size in zip(clock, (3600, 60, 1), strict=True))
    seconds -= int(f"{sign}1") * (3600 * int(zone_hours or 0) + 60 * int(zone_minutes or 0))
    origin = np.datetime64(f"{year:0>4}-01") + np.timedelta64(int(month) - 1, "M")
    origin += np.timedelta64(86400 * (int(day) - 1) + seconds, "s")
    origin += np.array(int(f"{digits:0<9}"[: 9 if tick == "ns" else 6]), f"m8[{tick}]")
    ticks = int(np.array(1, f"m8[{unit}]") // np.array(1, f"m8[{tick}]"))
    decode = _Times(origin, ticks, field.decode)
    return replace(field, dtype=origin.dtype, decode=decode, nullable=False, utc=bool(zone))


@dataclass(frozen=True, eq=False)
class _Names:
    names: dict[int, str]
    before: Any

    def __call__(self, raw: np.ndarray) -> np.ndarray:
        codes = (self.before(raw) if self.before else raw).ravel().tolist()
        return as_text(np.array([self.names.get(code, code) for code in codes], object))


def name_enum(field: Field) -> Field:
    """Make a category of a column whose type, as h5py gives it, names its values."""
    if field.width == 1 and (codes := dict(field.dtype.metadata or ()).get("enum")):
        decode = _Names({code: name for name, code in codes.items()}, field.decode)
        field.hint, field.exact = Role.CATEGORY, replace(field, dtype=TEXT, decode=decode)
    return field


@dataclass(frozen=True, eq=False)
class Categories:
    """Codes to the categories that they stand for; a negative code is a missing value."""

    categories: np.ndarray
    before: Any

    @classmethod
    def apply(cls, field: Field, categories: np.ndarray) -> None:
        text = categories.dtype.kind not in "biufMm"
        categories = as_text(categories) if text else categories
        field.decode = cls(np.append(categories, np.zeros(1, categories.dtype)), field.decode)
        field.dtype, field.nullable = TEXT if text else categories.dtype, not text
        field.hint = None if categories.dtype.kind in "Mm" else Role.CATEGORY

    def __call__(self, codes: np.ndarray) -> np.ndarray:
        codes = self.before(codes) if self.before else codes
        values = self.categories[codes]
        return values if values.dtype.kind in "UT" else np.ma.MaskedArray(values, codes < 0)
