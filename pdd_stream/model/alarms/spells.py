"""Spells: the flagged rows of a group that lie at most a gap apart, found in a stream of chunks."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.model.alarms.gaps import NO_TIME, Gap, RowClock, microseconds
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.sorting import DiskSorter
from pdd_stream.runtime.threads import slices
from pdd_stream.tables.ids import coded

# Given some rows of a chunk and where each piece starts among them, says something of each piece.
Summarise = Callable[[np.ndarray, np.ndarray], list[Any]]


class GroupedRows(NamedTuple):
    """The rows of a chunk that count: their places in it, their groups and their times."""

    places: np.ndarray
    names: list[str]
    codes: np.ndarray
    times: np.ndarray | None

    @classmethod
    def of(
        cls, counted: np.ndarray, group: np.ndarray | None, index: np.ndarray | None
    ) -> "GroupedRows":
        places, times = np.flatnonzero(counted), microseconds(index)
        names, codes = ([""], np.zeros(len(places), int)) if group is None else coded(group[places])
        return cls(places, names, codes, None if times is None else times[places])

    def key(self, code: int) -> bytes:
        """A group's name as a `DiskSorter` takes it."""
        return self.names[code].encode(errors="surrogatepass")


class Spells:
    """Each chunk leaves pieces of spells, which are sorted and joined at the end.

    So under a gap in time the rows may come in any order, and a row with a blank time stands
    alone. `join` makes one summary of two, and must not care how the rows were divided.
    """

    def __init__(self, gap: Gap, join: Callable[[Any, Any], Any]) -> None:
        self.gap, self._join = gap, join
        self._clock, self._pieces = RowClock(gap.size), DiskSorter(keys=2)

    def add(
        self, rows: GroupedRows, flagged: np.ndarray, summarise: Summarise, most: int = 4096
    ) -> None:
        """Take a chunk and its mask. `summarise` is given at most `most` rows at a time."""
        if not len(rows.places):
            return
        flagged = flagged[rows.places]
        if not self.gap.timed:
            clock = self._clock.numbers(rows.names, rows.codes, flagged)
        elif rows.times is None:
            raise InputError("The gap is a time, but some rows have none; give the gap in rows.")
        else:
            clock = rows.times
        chosen = np.flatnonzero(flagged)
        chosen = chosen[np.lexsort((clock[chosen], rows.codes[chosen]))]
        for part in slices(len(chosen), most):
            codes, ticks = rows.codes[chosen[part]], clock[chosen[part]]
            apart = (
                (np.diff(codes) > 0) | (np.diff(ticks) > self.gap.size) | (ticks[:-1] == NO_TIME)
            )
            firsts = np.flatnonzero(np.append(True, apart))
            lasts = np.append(firsts[1:], len(ticks)) - 1
            names = [rows.key(code) for code in codes[firsts]]
            summaries = summarise(rows.places[chosen[part]], firsts)
            values = zip(ticks[lasts].tolist(), summaries, strict=True)
            self._pieces.extend(zip(names, ticks[firsts].tolist(), values, strict=True))

    def __iter__(self) -> Iterator[Any]:
        """Yield the summary of each spell so far."""
        group, end, held = None, NO_TIME, None
        for name, first, (last, summary) in self._pieces:
            if name == group and end != NO_TIME and first - end <= self.gap.size:
                end, held = max(end, last), self._join(held, summary)
                continue
            if group is not None:
                yield held
            group, end, held = name, last, summary
        if group is not None:
            yield held
