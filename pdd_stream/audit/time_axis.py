"""Times as people write them, and where to put them along an axis."""

from dataclasses import dataclass
from typing import Any

import numpy as np

SECOND, MINUTE, HOUR, DAY = 10**6, 60 * 10**6, 3600 * 10**6, 86_400 * 10**6
_UNITS = {"d": DAY, "h": HOUR, "min": MINUTE, "s": SECOND, "ms": 1000, "µs": 1}
# The steps between ticks that look round, ascending.
_STEPS = [
    *(factor * 10**power for power in range(6) for factor in (1, 2, 5)),
    *(factor * unit for unit in (SECOND, MINUTE) for factor in (1, 2, 5, 10, 15, 30)),
    *(factor * HOUR for factor in (1, 2, 3, 6, 12)),
    *(factor * DAY for factor in (1, 2, 7, 14, 28, 56, 91, 182)),
    *(factor * 10**power * 365 * DAY for power in range(6) for factor in (1, 2, 5)),
]


def format_time(value: Any, fractions: bool = False) -> str:
    """Return an index value for reading. A time keeps parts of a second only if `fractions`."""
    if not isinstance(value, np.datetime64 | np.timedelta64):
        return "" if value is None else str(value)
    if np.isnat(value):
        return "no time"
    if isinstance(value, np.timedelta64):
        length = int(value.astype("m8[us]").astype(np.int64))
        return format_duration(length, parts=6 if fractions else 4)
    value = value if fractions else value.astype("M8[s]")
    text = str(np.datetime_as_string(value, "auto")).replace("T", " ")
    return text if " " in text else f"{text} 00:00"


def format_duration(microseconds: int, parts: int = 2) -> str:
    """Return a length of time in its largest few units, as in "3 h 20 min"."""
    words, rest, begun = [], abs(microseconds), 0
    for name, unit in _UNITS.items():
        count, rest = divmod(rest, unit)
        begun += bool(count or begun)
        if count and begun <= parts:
            words.append(f"{count} {name}")
    return "-" * (microseconds < 0) + (" ".join(words) or "0 s")


@dataclass(frozen=True)
class TimeAxis:
    """From `low` to `high` microseconds, of dates or else of elapsed time."""

    low: int
    high: int
    dated: bool

    @property
    def ends(self) -> list[Any]:
        """`low` and `high` as NumPy times."""
        return list(np.array([self.low, self.high], "M8[us]" if self.dated else "m8[us]"))

    def drop_strays(self, sample: np.ndarray) -> "TimeAxis":
        """Leave out a few far times, as from a clock that was reset, given a sample of all."""
        low, high = np.quantile(sample, [0.01, 0.99], method="nearest").tolist()
        low, high = low - 10 * (high - low), high + 10 * (high - low)
        near = [time for time in (self.low, self.high, *sample.tolist()) if low <= time <= high]
        return TimeAxis(min(near), max(near), self.dated) if high > low else self

    def contains(self, times: Any) -> Any:
        return (self.low <= times) & (times <= self.high)

    def find_share(self, times: Any) -> Any:
        """Return how far along the axis each time lies, from 0 to 1."""
        return (times - self.low) / max(self.high - self.low, 1)

    def find_bins(self, times: Any, count: int) -> Any:
        """Return the bin of each time, when the axis is cut into `count` equal ones."""
        return np.clip(np.multiply(self.find_share(times), count), 0, count - 1).astype(np.int64)

    def make_ticks(self, max_count: int = 8) -> list[tuple[float, str]]:
        """Return round times, each as its share of the axis and its label."""
        span = self.high - self.low
        step = next((step for step in _STEPS if step * max_count > span), _STEPS[-1])
        times = range(-(-self.low // step) * step, self.high + 1, step)
        return [(self.find_share(time), self._format_tick(time, step)) for time in times]

    def _format_tick(self, time: int, step: int) -> str:
        if not self.dated:
            return format_duration(time, parts=6)
        date, clock = format_time(np.datetime64(time, "us"), fractions=True).split()
        if time % DAY == 0:
            return date
        return f"{clock}:00" if step < MINUTE and time % MINUTE == 0 else clock
