"""Faults along time: unbroken runs of a group's fault rows, whatever order the files come in."""

from collections.abc import Iterator

import numpy as np

from pdd_stream.model.alarms.gaps import NO_TIME
from pdd_stream.model.alarms.spells import GroupedRows
from pdd_stream.runtime.sorting import DiskSorter


class TimedFaults:
    """A normal row ends a fault, and so does a `silence` of more than so many microseconds.

    Each chunk leaves its runs of either kind, which are sorted and joined at the end. So if a
    group's rows are shuffled between chunks, two faults with few rows between may count as one.
    """

    def __init__(self, silence: int) -> None:
        self._silence, self._runs, self._rows = silence, DiskSorter(keys=3), 0

    def add(self, rows: GroupedRows, fault: np.ndarray, alarm: np.ndarray) -> None:
        if rows.times is None or not len(rows.places):
            return
        order = np.lexsort((rows.times, rows.codes))
        codes, times, places = rows.codes[order], rows.times[order], rows.places[order]
        apart = (np.diff(codes) > 0) | np.diff(fault[places]) | (times[:-1] == NO_TIME)
        firsts = np.flatnonzero(np.append(True, apart | (np.diff(times) > self._silence)))
        lasts = np.append(firsts[1:], len(order)) - 1
        names = (rows.key(code) for code in codes[firsts])
        facts = (fault[places[firsts]], times[lasts], np.logical_or.reduceat(alarm[places], firsts))
        # Rows of the same time keep the order in which they came.
        starts = map(int, times[firsts]), map(int, self._rows + order[firsts])
        values = ((bool(kind), int(end), bool(hit)) for kind, end, hit in zip(*facts, strict=True))
        self._runs.extend(zip(names, *starts, values, strict=True))
        self._rows += len(order)

    def __iter__(self) -> Iterator[bool]:
        """Yield for each fault whether it has an alarm."""
        group, end, caught = None, NO_TIME, False
        for name, first, _, (is_fault, last, hit) in self._runs:
            near = name == group and end != NO_TIME and first - end <= self._silence
            if near and is_fault:
                end, caught = max(end, last), caught or hit
                continue
            if group is not None:
                yield caught
            group, end, caught = name if is_fault else None, last, hit
        if group is not None:
            yield caught
