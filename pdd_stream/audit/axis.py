"""The axis of an index of times or numbers: its values, its ticks, and SVG paths along it.

A value's *coordinate* is the float that `read_clock` gives: its microseconds, if it is a time.
A page may have a thousand strips along such an axis. Matplotlib would take minutes over them, so
they are plain SVG paths, which the templates lay out.
"""

import math
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import numpy as np

# Every axis is cut into this many bins.
BINS = 240
SECOND, MINUTE, HOUR, DAY = 10**6, 60 * 10**6, 3600 * 10**6, 86_400 * 10**6
_UNITS = {"d": DAY, "h": HOUR, "min": MINUTE, "s": SECOND, "ms": 1000, "µs": 1}
# The steps between ticks of time that look round, ascending.
_TIME_STEPS = [
    *(factor * 10**power for power in range(6) for factor in (1, 2, 5)),
    *(factor * unit for unit in (SECOND, MINUTE) for factor in (1, 2, 5, 10, 15, 30)),
    *(factor * HOUR for factor in (1, 2, 3, 6, 12)),
    *(factor * DAY for factor in (1, 2, 7, 14, 28, 56, 91, 182)),
    *(factor * 10**power * 365 * DAY for power in range(6) for factor in (1, 2, 5)),
]


def to_numpy_time(value: Any) -> Any:
    """Return a time that is marked as UTC as the table has it, and any other value as it is."""
    return np.datetime64(value.replace(tzinfo=None)) if isinstance(value, datetime) else value


def format_index(value: Any, fractions: bool = False) -> str:
    """Return an index value for reading. A time keeps parts of a second only if `fractions`."""
    value = to_numpy_time(value)
    if isinstance(value, float):
        return f"{value:.15g}"
    if not isinstance(value, np.datetime64 | np.timedelta64):
        return "" if value is None else str(value)
    if np.isnat(value):
        return "no time"
    if isinstance(value, np.timedelta64):
        return format_duration(value / np.timedelta64(1, "us"), parts=6 if fractions else 4)
    value = value if fractions else value.astype("M8[s]")
    text = str(np.datetime_as_string(value, "auto")).replace("T", " ")
    return text if " " in text else f"{text} 00:00"


def format_duration(microseconds: float, parts: int = 2) -> str:
    """Return a length of time in its largest few units, as in "3 h 20 min"."""
    words, rest, begun = [], abs(int(microseconds)), 0
    for name, unit in _UNITS.items():
        count, rest = divmod(rest, unit)
        begun += bool(count or begun)
        if count and begun <= parts:
            words.append(f"{count} {name}")
    return ("-" if microseconds < 0 else "") + (" ".join(words) or "0 s")


def draw_line(xs: np.ndarray, ys: np.ndarray, unbroken: np.ndarray | bool = True) -> str:
    """Return an SVG path that breaks at each blank, and at each step that is not `unbroken`."""
    known = np.isfinite(ys)
    joined = np.append(False, known[:-1] & unbroken)
    points = zip(xs[known], ys[known], joined[known], strict=True)
    # The step of no length makes a point on its own show as a dot.
    return "".join(f"L{x:.0f} {y:.1f}" if on else f"M{x:.0f} {y:.1f}h0" for x, y, on in points)


def draw_bar(left: float, right: float, height: float, base: int) -> str:
    """Return the SVG path of a rectangle that stands on `base`."""
    return f"M{left:.0f} {base}v-{height:.3g}H{right:.0f}V{base}z"


@dataclass(frozen=True)
class Axis:
    """The coordinates from `low` to `high`, of an index whose NumPy type is of this `kind`."""

    low: float
    high: float
    kind: str

    @property
    def is_time(self) -> bool:
        return self.kind in "Mm"

    def to_value(self, coordinate: float) -> Any:
        """Return the index value at a coordinate."""
        return np.int64(coordinate).view(f"{self.kind}8[us]") if self.is_time else float(coordinate)

    def drop_strays(self, sample: np.ndarray) -> "Axis":
        """Leave out a few far values, as from a clock that was reset, given a sample of all."""
        low, high = np.quantile(sample, [0.01, 0.99], method="nearest").tolist()
        low, high = low - 10 * (high - low), high + 10 * (high - low)
        near = [value for value in (self.low, self.high, *sample.tolist()) if low <= value <= high]
        return replace(self, low=min(near), high=max(near)) if high > low else self

    def contains(self, coordinates: Any) -> Any:
        return (self.low <= coordinates) & (coordinates <= self.high)

    def find_share(self, coordinates: Any) -> Any:
        """Return how far along the axis each coordinate lies, from 0 to 1."""
        return (coordinates - self.low) / (self.high - self.low or 1)

    def find_bins(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the bin of each coordinate, or the nearest if it lies off the axis."""
        return np.clip(self.find_share(coordinates) * BINS, 0, BINS - 1).astype(np.int64)

    def make_ticks(self, max_count: int = 8) -> list[tuple[float, str]]:
        """Return round values, each as its share of the axis and its label."""
        min_step = (self.high - self.low) / max_count
        power = 10.0 ** math.floor(math.log10(max(min_step, self.kind != "f") or 1))
        steps = _TIME_STEPS if self.is_time else [power, 2 * power, 5 * power, 10 * power]
        step = next((step for step in steps if step > min_step), steps[-1])
        numbers = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self.find_share(at * step), self._format_tick(at * step, step)) for at in numbers]

    def _format_tick(self, coordinate: float, step: float) -> str:
        label = format_index(self.to_value(coordinate), fractions=True)
        if self.kind != "M":
            return label
        date, clock = label.split()
        if coordinate % DAY == 0:
            return date
        return f"{clock}:00" if step < MINUTE and coordinate % MINUTE == 0 else clock
