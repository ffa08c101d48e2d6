"""From rejected rows to alarms, and from alarms to incidents with the columns to blame.

An *alarm* is a rejected row that lies in a run of at least `min_run` of its group's rejected rows.
An *incident* joins the alarms of a group that lie close together.
"""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pdd_stream.model.intervals import (
    NO_TIME,
    Gap,
    GapOption,
    GroupedRows,
    IntervalCutter,
    IntervalJoiner,
    OrderChecker,
    to_microseconds,
)
from pdd_stream.model.scoring import ScoreChunk
from pdd_stream.runtime.errors import whole_number
from pdd_stream.runtime.memory import MEGABYTE
from pdd_stream.runtime.sorting import SORTER_BYTES, DiskSorter
from pdd_stream.tables import TableReader

if TYPE_CHECKING:
    from pdd_stream.model.model import Model

MAX_BLAMED_COLUMNS = 5
# A column is named if it has at least this share of the first one's blame.
MIN_BLAME_SHARE = 0.1
# Blame is counted in whole units, so that its sums are exact in any order. An alarm at the
# threshold hands out BLAME_UNITS, and a higher one up to MAX_BLAME_WEIGHT times as many.
BLAME_UNITS, MAX_BLAME_WEIGHT = 2**16, 1000
EXPLAINING_BYTES = 2 * MEGABYTE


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


class _Summary(NamedTuple):
    """What is kept of some alarms of an incident. Its tuples are ordered so that they compare."""

    # The time, the position and the index value of the first alarm, and of the last.
    start: tuple[int, int, Any]
    end: tuple[int, int, Any]
    # Minus the highest score, then that row's position, group and whether it was pooled.
    worst: tuple[float, int, Any, bool]
    rows: int
    # A float64 for each column. Bytes pickle much faster than a small array.
    blame: bytes

    def combine(self, other: "_Summary") -> "_Summary":
        return _Summary(
            min(self.start, other.start),
            max(self.end, other.end),
            min(self.worst, other.worst),
            self.rows + other.rows,
            (np.frombuffer(self.blame) + np.frombuffer(other.blame)).tobytes(),
        )


class IncidentFinder:
    """Finds the incidents among the chunks of one pass over `table`.

    Attributes:
        reserved: the most bytes that it holds.
        in_whole_seconds: whether no alarm so far had a time with a fraction of a second.
    """

    def __init__(
        self, model: "Model", table: TableReader, gap: GapOption = None, min_rows: int = 1
    ) -> None:
        self.model, self.table = model, table
        self.gap, self.min_rows = Gap.for_table(gap, table), whole_number("min_rows", min_rows)
        self.in_whole_seconds = True
        self._names, self._order = model._column_names, OrderChecker("a gap in rows")
        self._joiner = IntervalJoiner(self.gap, _Summary.combine)
        row_bytes = 1000 + 128 * len(self._names)
        self._max_rows = max(EXPLAINING_BYTES // row_bytes, 1)
        self.reserved = 2 * SORTER_BYTES + max(EXPLAINING_BYTES, row_bytes)

    def add(self, chunk: ScoreChunk, alarm: np.ndarray | None = None) -> None:
        """Take the next chunk. Its alarms are the rejected rows, unless a mask is given."""
        alarm = chunk.label < 0 if alarm is None else alarm
        if chunk.index is not None and chunk.index.dtype.kind == "M":
            times = chunk.index[alarm]
            self.in_whole_seconds &= np.array_equal(times, times.astype("M8[s]"), equal_nan=True)
        if self.gap.timed:
            counted = alarm  # the rows between alarms do not matter
        else:
            counted = chunk.label != 0
            self._order.check(chunk.index, chunk.group)

        def summarise(rows: np.ndarray, firsts: np.ndarray) -> list[_Summary]:
            return self._summarise(chunk, rows, firsts)

        grouped = GroupedRows.of(counted, chunk.group, chunk.index)
        self._joiner.add(grouped, alarm, summarise, self._max_rows)

    def ranked(self) -> Iterator[Incident]:
        """Yield the incidents so far, the highest peak first, with times as the table has them."""
        ranking = DiskSorter(keys=2)
        ranking.extend(
            (*summary.worst[:2], self._incident_fields(summary))
            for summary in self._joiner
            if summary.rows >= self.min_rows
        )
        return (Incident(*fields) for _, _, fields in ranking)

    def worst_first(self) -> Iterator[Incident]:
        """Yield the incidents as users get them, with times that had a zone marked as UTC."""
        for incident in self.ranked():
            if self.table.times_in_utc:
                start, end = _mark_as_utc(incident.start), _mark_as_utc(incident.end)
                incident = replace(incident, start=start, end=end)
            yield incident

    def _summarise(self, chunk: ScoreChunk, rows: np.ndarray, firsts: np.ndarray) -> list[_Summary]:
        sizes = np.diff(firsts, append=len(rows))
        piece, positions = np.repeat(np.arange(len(firsts)), sizes), chunk.start + rows
        ids = positions if chunk.index is None else chunk.index[rows]
        times = to_microseconds(ids)
        times = np.zeros(len(rows), np.int64) if times is None else times

        def describe_ends(keys: np.ndarray, ranks: np.ndarray) -> Iterator[tuple[int, int, Any]]:
            at = np.lexsort((positions, keys, piece))[ranks]
            return zip(keys[at].tolist(), positions[at].tolist(), _to_python(ids[at]), strict=True)

        # A blank time is neither the earliest nor the latest.
        starts = describe_ends(np.where(times == NO_TIME, ~NO_TIME, times), firsts)
        ends = describe_ends(times, firsts + sizes - 1)

        score = chunk.score[rows]
        top = rows[np.lexsort((positions, -score, piece))[firsts]]
        groups = [None] * len(top) if chunk.group is None else _to_python(chunk.group[top])
        pooled = [False] * len(top) if chunk.pooled is None else chunk.pooled[top].tolist()
        negated, top_positions = (-chunk.score[top]).tolist(), (chunk.start + top).tolist()
        worst = zip(negated, top_positions, groups, pooled, strict=True)

        weight = np.minimum(relative_scores(score, self.model.threshold), MAX_BLAME_WEIGHT)
        blame = np.rint(np.nan_to_num(chunk.explain(rows).share) * (BLAME_UNITS * weight[:, None]))
        totals = (total.tobytes() for total in np.add.reduceat(blame, firsts))
        return list(map(_Summary, starts, ends, worst, sizes.tolist(), totals))

    def _incident_fields(self, summary: _Summary) -> tuple[Any, ...]:
        """Return the fields of an `Incident`, which pickle faster than the incident would."""
        negated_score, peak_position, group, pooled = summary.worst
        (_, start_position, start), (_, end_position, end) = summary.start, summary.end
        blame, threshold = np.frombuffer(summary.blame), self.model.threshold
        ranking = (-blame).argsort(kind="stable")[:MAX_BLAMED_COLUMNS].tolist()
        min_blame = max(MIN_BLAME_SHARE * blame[ranking[0]], 1)
        columns = [self._names[column] for column in ranking if blame[column] >= min_blame]
        peak = float(-negated_score / threshold if threshold else np.inf)
        positions = start_position, end_position, peak_position
        return group, start, end, summary.rows, peak, columns, pooled, *positions


def relative_scores(score: np.ndarray, threshold: float) -> np.ndarray:
    """Return scores in units of the threshold. If that is 0, every rejected row's is infinite."""
    return score / threshold if threshold else np.where(score > 0, np.inf, score)


def _to_python(ids: np.ndarray) -> list[Any]:
    """Return ids as Python values, with None for NaN. Times stay, as Python would round them."""
    if ids.dtype.kind in "Mm":
        return list(ids)
    return [value if value == value else None for value in ids.tolist()]


def _mark_as_utc(time: np.datetime64) -> Any:
    return time if np.isnat(time) else time.astype("M8[us]").item().replace(tzinfo=UTC)


def mark_alarms(
    chunks: Iterable[ScoreChunk], min_run: int, scratch: Path
) -> Iterator[tuple[ScoreChunk, np.ndarray]]:
    """Yield every row in order, in chunks that each come with a mask of their alarms.

    Skipped rows and those of other groups neither lengthen a run nor end it. So any number of rows
    may follow a short run before it is known to be an alarm. Those rows wait in temporary files in
    the folder `scratch`.
    """
    if min_run == 1:
        for chunk in chunks:
            # A slice keeps its rows, whereas the chunk lets them go at the next step.
            yield chunk._slice(0, len(chunk)), chunk.label < 0
        return
    with (
        tempfile.SpooledTemporaryFile(MEGABYTE, dir=str(scratch)) as front,
        tempfile.SpooledTemporaryFile(MEGABYTE, dir=str(scratch)) as back,
        tempfile.TemporaryFile(dir=scratch) as late_alarms,
    ):
        runs, waiting = _RunCounter(min_run), _ChunkQueue(front, back, late_alarms)
        order = OrderChecker("min_run")
        for chunk in chunks:
            order.check(chunk.index, chunk.group)
            alarm, earlier_alarms = runs.add(chunk)
            waiting.mark(earlier_alarms)
            undecided = runs.first_undecided()
            yield from waiting.pop_before(undecided)
            decided = 0 if waiting else int(min(undecided - chunk.start, len(chunk)))
            if decided < len(chunk):
                waiting.push(chunk._slice(decided, len(chunk)), alarm[decided:])
            if decided:
                yield chunk._slice(0, decided), alarm[:decided]
        yield from waiting.pop_before(np.inf)


class _RunCounter:
    """Measures runs of rejected rows, which are the intervals under a gap of one row."""

    def __init__(self, min_run: int) -> None:
        self._min_run, self._cutter = min_run, IntervalCutter(Gap(1))
        # For each group whose last row was rejected: that row's tick, the length of its run, and
        # the positions of the run's rows while it is too short.
        self._open: dict[str, tuple[int, int, list[int]]] = {}

    def add(self, chunk: ScoreChunk) -> tuple[np.ndarray, list[int]]:
        """Return a mask of the chunk's certain alarms, and the positions of new earlier ones."""
        alarm, earlier_alarms = np.zeros(len(chunk), bool), list[int]()
        rows = GroupedRows.of(chunk.label != 0, chunk.group, None)
        if not len(rows.places):
            return alarm, earlier_alarms
        before = {name: self._open.pop(name) for name in rows.names if name in self._open}
        pieces = self._cutter.cut(rows, chunk.label < 0)
        if not len(pieces.places):
            return alarm, earlier_alarms
        firsts, lasts = pieces.bounds()
        sizes, codes = lasts - firsts + 1, pieces.codes[firsts]
        lengths = sizes.copy()

        # Only a group's first piece can continue a run, and only its last can be continued.
        first_pieces = np.flatnonzero(np.diff(codes, prepend=-1))
        last_pieces = np.append(first_pieces[1:], len(codes)) - 1
        for first, last in zip(first_pieces.tolist(), last_pieces.tolist(), strict=True):
            name, undecided = rows.names[codes[first]], []
            if name in before and pieces.ticks[firsts[first]] == before[name][0] + 1:
                _, length, positions = before[name]
                lengths[first] += length
                if lengths[first] >= self._min_run:
                    earlier_alarms += positions
                elif first == last:
                    undecided = positions
            if self._cutter.is_open(name):
                if lengths[last] < self._min_run:
                    places = pieces.places[firsts[last] : lasts[last] + 1]
                    undecided += (chunk.start + places).tolist()
                self._open[name] = int(pieces.ticks[lasts[last]]), int(lengths[last]), undecided
        alarm[pieces.places] = np.repeat(lengths >= self._min_run, sizes)
        return alarm, earlier_alarms

    def first_undecided(self) -> float:
        """Return the position of the first row that may yet become an alarm, or infinity."""
        return min((rows[0] for _, _, rows in self._open.values() if rows), default=np.inf)


class _ChunkQueue:
    """Chunks that wait on disk, with the masks of their alarms.

    They are read from one file while the other is written, so that neither grows for ever.
    `late_alarms` is a sparse file with a nonzero byte at the position of each alarm found later.
    """

    def __init__(self, front: IO[bytes], back: IO[bytes], late_alarms: IO[bytes]) -> None:
        self._front, self._back, self._late_alarms = front, back, late_alarms
        self._n_front = self._n_back = 0

    def __len__(self) -> int:
        return self._n_front + self._n_back

    def push(self, chunk: ScoreChunk, alarm: np.ndarray) -> None:
        self._model = chunk._model
        pickle.dump((chunk.start, len(chunk)), self._back)
        pickle.dump((chunk._arrays(), alarm), self._back, pickle.HIGHEST_PROTOCOL)
        self._n_back += 1

    def mark(self, positions: list[int]) -> None:
        """Make alarms of some waiting rows."""
        for position in positions:
            self._late_alarms.seek(position)
            self._late_alarms.write(b"\1")

    def pop_before(self, position: float) -> Iterator[tuple[ScoreChunk, np.ndarray]]:
        """Yield the chunks that lie wholly before a position."""
        while self:
            if not self._n_front:
                self._front, self._back = self._back, self._front
                self._n_front, self._n_back = self._n_back, 0
                self._front.seek(0)
                self._back.truncate(self._back.seek(0))
            offset = self._front.tell()
            start, length = pickle.load(self._front)
            if start + length > position:
                self._front.seek(offset)
                return
            arrays, alarm = pickle.load(self._front)
            self._n_front -= 1
            self._late_alarms.seek(start)
            alarm[np.flatnonzero(np.frombuffer(self._late_alarms.read(length), np.uint8))] = True
            yield ScoreChunk(start=start, _model=self._model, **arrays), alarm
