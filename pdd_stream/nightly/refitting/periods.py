"""Periods of a group's rows, by time, index or position, and the rows that lie in them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pdd_stream.nightly.inputs.deliveries import groups_in


class Period(NamedTuple):
    """From `first` to `last`, both included. A `group` of None stands for every group."""

    group: str | None
    first: float
    last: float


class Periods:
    """Any number of periods, which may overlap."""

    def __init__(self, periods: Iterable[Period]) -> None:
        own = defaultdict(list)
        for period in periods:
            own[period.group].append(period[1:])
        self._ends: dict[str | None, tuple[np.ndarray, np.ndarray]] = {}
        for group, ends in own.items():
            firsts, lasts = np.array(sorted(ends)).T
            self._ends[group] = firsts, np.maximum.accumulate(lasts)

    def __bool__(self) -> bool:
        return bool(self._ends)

    def touch(self, group: str | None, first: float, last: float) -> bool:
        """Whether a period of this group, or of any for None, overlaps `first` to `last`."""
        groups = self._ends if group is None else (None, group)
        return any(self._overlap(one, np.array([first]), np.array([last]))[0] for one in groups)

    def holding(self, group: np.ndarray | None, keys: np.ndarray) -> np.ndarray:
        """The mask of the rows that lie in a period, given their groups and their keys."""
        found = self._overlap(None, keys, keys)
        if self._ends.keys() - {None}:
            for name, rows in groups_in(group, np.arange(len(keys))):
                found[rows] |= self._overlap(name, keys[rows], keys[rows])
        return found

    def _overlap(self, group: str | None, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        if group not in self._ends:
            return np.zeros(len(first), bool)
        firsts, lasts = self._ends[group]
        at = np.searchsorted(firsts, last, "right") - 1
        return (at >= 0) & (lasts[at] >= first)
