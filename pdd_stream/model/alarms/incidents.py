"""Incidents: a group's alarms that lie close together, with the columns to blame."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.features.time_order import OrderWatch
from pdd_stream.model.alarms.gaps import NO_TIME, Gap, GapOption, microseconds
from pdd_stream.model.alarms.spells import GroupedRows, Spells
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.reading import Reading
from pdd_stream.model.scoring import ScoreChunk, score_chunks
from pdd_stream.runtime.budget import MEGABYTE
from pdd_stream.runtime.errors import whole_number
from pdd_stream.runtime.progress import Progress
from pdd_stream.runtime.sorting import SORTER_BYTES, DiskSorter
from pdd_stream.runtime.threads import Threads
from pdd_stream.tables import Table

MOST_COLUMNS = 5
# A column is named if it has this much of the first one's blame.
LEAST_BLAME = 0.1
# Blame is counted in whole units, so that its sums are exact in any order.
_UNITS, _HEAVIEST = 2**16, 1000
_EXPLAINING_BYTES = 2 * MEGABYTE


@dataclass(frozen=True, slots=True)
class Incident:
    """Alarms of one group, each at most the gap from the next.

    Attributes:
        group: the value in the group column, or None.
        start, end: the index values of the first and last alarm, or their positions. A time is a
            `numpy.datetime64`, or a `datetime` in UTC if the column had a zone.
        rows: how many alarms there are.
        peak: the highest score, divided by the threshold; infinite if that is 0.
        columns: up to five names, the most to blame first.
        pooled: whether a `per_group` model had no detector of this group's own.
        start_position, end_position, peak_position: where those three rows lie in the input.
    """

    group: Any
    start: Any
    end: Any
    rows: int
    peak: float
    columns: list[str]
    pooled: bool
    start_position: int
    end_position: int
    peak_position: int


class _Piece(NamedTuple):
    """Part of an incident. Its ends are (time, position, index value), so that they compare."""

    start: tuple[int, int, Any]
    end: tuple[int, int, Any]
    # Minus the highest score, then that row's position, group and whether it was pooled.
    worst: tuple[float, int, Any, bool]
    rows: int
    blame: bytes

    def joined(self, other: "_Piece") -> "_Piece":
        return _Piece(
            min(self.start, other.start),
            max(self.end, other.end),
            min(self.worst, other.worst),
            self.rows + other.rows,
            (np.frombuffer(self.blame) + np.frombuffer(other.blame)).tobytes(),
        )


class IncidentFinder:
    """Is fed the chunks of one pass over `table`, and holds at most `reserved` bytes."""

    def __init__(
        self, model: Fitted, table: Table, gap: GapOption = None, min_rows: int = 1
    ) -> None:
        self.model, self.table = model, table
        self.gap, self.min_rows = Gap.for_table(gap, table), whole_number("min_rows", min_rows)
        self._names, self._order = model.column_names, OrderWatch("a gap in rows")
        self.in_whole_seconds = True
        self._spells = Spells(self.gap, _Piece.joined)
        row_bytes = 1000 + 128 * len(self._names)
        self._most_rows = max(_EXPLAINING_BYTES // row_bytes, 1)
        self.reserved = 2 * SORTER_BYTES + max(_EXPLAINING_BYTES, row_bytes)

    def add(self, chunk: ScoreChunk, alarm: np.ndarray | None = None) -> None:
        """Take the next chunk. Its alarms are the rejected rows, unless a mask is given."""
        alarm = chunk.label < 0 if alarm is None else alarm
        if not self.gap.timed:
            self._order.see(chunk.index, chunk.group)
        if (times := _picked(chunk.index, alarm)) is not None and times.dtype.kind == "M":
            self.in_whole_seconds &= np.array_equal(times, times.astype("M8[s]"), equal_nan=True)
        # Under a gap in time, the rows between alarms do not matter.
        rows = GroupedRows.of(
            alarm if self.gap.timed else chunk.label != 0, chunk.group, chunk.index
        )
        self._spells.add(rows, alarm, lambda *run: self._pieces(chunk, *run), self._most_rows)

    def ranked(self) -> Iterator[Incident]:
        """Yield the incidents so far, the highest peak first, with times as the table has them."""
        ranking = DiskSorter(keys=2)
        ranking.extend(
            (*piece.worst[:2], self._fields(piece))
            for piece in self._spells
            if piece.rows >= self.min_rows
        )
        return (Incident(*fields) for _, _, fields in ranking)

    def worst_first(self) -> Iterator[Incident]:
        """Yield them as users get them, with zoned times marked as UTC."""
        for incident in self.ranked():
            if self.table.times_in_utc:
                incident = replace(incident, start=_zoned(incident.start), end=_zoned(incident.end))
            yield incident

    def _pieces(self, chunk: ScoreChunk, rows: np.ndarray, firsts: np.ndarray) -> list[_Piece]:
        sizes = np.diff(firsts, append=len(rows))
        piece, positions = np.repeat(np.arange(len(firsts)), sizes), chunk.start + rows
        score, times = chunk.score[rows], microseconds(_picked(chunk.index, rows))
        times = np.zeros(len(rows), np.int64) if times is None else times
        ids = positions if chunk.index is None else chunk.index[rows]

        def ends(keys: np.ndarray, places: np.ndarray) -> Iterator[tuple[int, int, Any]]:
            at = np.lexsort((positions, keys, piece))[places]
            return zip(keys[at].tolist(), positions[at].tolist(), _plain(ids[at]), strict=True)

        # A blank time is neither the earliest nor the latest.
        starts = ends(np.where(times == NO_TIME, ~NO_TIME, times), firsts)
        stops = ends(times, firsts + sizes - 1)
        top = rows[np.lexsort((positions, -score, piece))[firsts]]
        groups = [None] * len(top) if chunk.group is None else _plain(chunk.group[top])
        pooled = [False] * len(top) if chunk.pooled is None else chunk.pooled[top].tolist()
        highest = (-chunk.score[top]).tolist(), (chunk.start + top).tolist()
        worst = zip(*highest, groups, pooled, strict=True)
        weight = _UNITS * np.minimum(excess(score, self.model.threshold), _HEAVIEST)
        blame = np.rint(np.nan_to_num(chunk.explain(rows).share) * weight[:, None])
        totals = (total.tobytes() for total in np.add.reduceat(blame, firsts))
        return list(map(_Piece, starts, stops, worst, sizes.tolist(), totals))

    def _fields(self, piece: _Piece) -> tuple[Any, ...]:
        lowered, position, group, pooled = piece.worst
        blame, threshold = np.frombuffer(piece.blame), self.model.threshold
        first = (-blame).argsort(kind="stable")[:MOST_COLUMNS].tolist()
        least = max(LEAST_BLAME * blame[first[0]], 1)
        columns = [self._names[column] for column in first if blame[column] >= least]
        peak = float(-lowered / threshold if threshold else np.inf)
        (_, opening, start), (_, closing, end) = piece.start, piece.end
        return group, start, end, piece.rows, peak, columns, pooled, opening, closing, position


def find_incidents(
    finder: IncidentFinder, memory: int, threads: Threads, progress: Progress
) -> list[Incident]:
    """Make the finder's pass, and list what it found."""
    reading = Reading.within(finder.table, memory, "finding incidents", finder.reserved)
    for chunk in score_chunks(finder.model, reading, threads, progress, lenient=True):
        finder.add(chunk)
    return list(finder.worst_first())


def excess(score: np.ndarray, threshold: float) -> np.ndarray:
    """Scores in units of the threshold. If that is 0, every rejected row's is infinite."""
    return score / threshold if threshold else np.where(score > 0, np.inf, score)


def _picked(values: np.ndarray | None, rows: np.ndarray) -> np.ndarray | None:
    return None if values is None else values[rows]


def _plain(ids: np.ndarray) -> list[Any]:
    """Return ids as Python values, but for times, which Python would round."""
    if ids.dtype.kind in "Mm":
        return list(ids)
    return [one if one == one else None for one in ids.tolist()]


def _zoned(time: np.datetime64) -> Any:
    return time if np.isnat(time) else time.astype("M8[us]").item().replace(tzinfo=UTC)
