"""Values that are stored as something else: netCDF's packing and fill values, and categories."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pdd_stream.tables.sources import Field, Role, as_text


def text_attribute(node: Any, name: str) -> str:
    """Return an attribute that holds text, or "" if there is none."""
    value = node.attrs.get(name)
    return str(as_text(value)) if isinstance(value, str | bytes) else ""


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


def unpack(field: Field, node: Any, default_fill: Any) -> None:
    """Make `field` honour the CF attributes of its node, if it has any."""
    if field.dtype.kind not in "iuf":
        return
    signed = stored = field.dtype
    if stored.kind == "i" and text_attribute(node, "_Unsigned").lower() == "true":
        stored = np.dtype(f"u{stored.itemsize}")
    scale, offset = _numbers(node, "scale_factor")[:1], _numbers(node, "add_offset")[:1]
    packed = bool(scale.size or offset.size)
    real = stored
    if packed:
        real = np.result_type(stored, np.float32, *(one for one in (scale, offset) if one.size))

    def as_stored(value: Any) -> Any:
        same_kind = value.dtype.kind == signed.kind and np.can_cast(value.dtype, signed)
        with np.errstate(over="ignore"):
            return value.astype(stored) if same_kind or stored.kind == "f" else value

    fills = list(_numbers(node, "_FillValue"))
    if not fills and default_fill is not None:
        fills = [default_fill]
    fills += list(_numbers(node, "missing_value"))
    fills = [as_stored(fill) for fill in fills if not np.isnan(fill)]
    span = _numbers(node, "valid_range")
    lows, highs = _numbers(node, "valid_min"), _numbers(node, "valid_max")
    if span.size == 2:
        lows, highs = span[:1], span[1:]
    limits: list[tuple[np.ufunc, Any, bool]] = [
        # A float limit on packed integers can only be meant in real units.
        (beyond, as_stored(limit), packed and limit.dtype.kind == "f" != stored.kind)
        for beyond, values in ((np.less, lows), (np.greater, highs))
        for limit in values[:1]
    ]
    if packed or fills or limits or stored != signed:
        field.decode = _Unpacking(stored, real, fills, limits, scale, offset)
        field.dtype, field.nullable = real, bool(fills or limits)


@dataclass(frozen=True, eq=False)
class Categories:
    """Codes to the categories that they stand for; a negative code is a missing value."""

    categories: np.ndarray
    before: Any

    @classmethod
    def apply(cls, field: Field, categories: np.ndarray) -> None:
        categories = categories if categories.dtype.kind in "biufM" else as_text(categories)
        padded = np.concatenate([categories, np.zeros(1, categories.dtype)])
        field.decode = cls(padded, field.decode)
        field.dtype = np.dtype(str) if padded.dtype.kind == "U" else padded.dtype
        field.hint, field.nullable = Role.CATEGORY, True

    def __call__(self, codes: np.ndarray) -> np.ndarray:
        codes = self.before(codes) if self.before else codes
        return np.ma.MaskedArray(self.categories[codes], codes < 0)
