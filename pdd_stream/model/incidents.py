"""Incidents: a group's alarms that lie close together, with the columns to blame."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.model.explanation import Explanation
from pdd_stream.model.features import IS_REPEAT, NUMBER, row_feature
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.intervals import (
    NO_TIME,
    Gap,
    GapOption,
    GroupedRows,
    Interval,
    IntervalJoiner,
    OrderChecker,
    parse_once_in,
    require_times,
    to_microseconds,
)
from pdd_stream.model.scoring import ScoreChunk, block_of
from pdd_stream.model.temporal import NOISY, STUCK, SYMPTOMS, TOO_HIGH, TOO_LOW, UNUSUAL
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.memory import MEGABYTE
from pdd_stream.runtime.parameters import whole_number
from pdd_stream.runtime.sorting import SORTER_BYTES, DiskSorter
from pdd_stream.tables import TableReader
from pdd_stream.tables.ids import spell_id

MAX_BLAMED_COLUMNS = 5
# A column is named if it has at least this share of the first one's blame.
MIN_BLAME_SHARE = 0.1
# Blame is counted in whole units, so that its sums are exact in any order. An alarm at the
# threshold hands out BLAME_UNITS, and a higher one up to MAX_BLAME_WEIGHT times as many.
BLAME_UNITS, MAX_BLAME_WEIGHT = 2**16, 1000
# A fault spreads from its cause, so in a temporal model the blame of an incident's first few
# alarms counts this many times as much as that of all of them.
ONSET_ALARMS, ONSET_WEIGHT = 5, 2
EXPLAINING_BYTES = 2 * MEGABYTE
# The time spans of so many groups are kept apart. Any further groups share one.
MAX_TIMED_GROUPS = 5000
_NO_SPAN = (0, 0, 0)


@dataclass(frozen=True, slots=True)
class Incident:
    """Anomalous episode: alarms of one group, each at most the gap from the next.

    An incident of a temporal model can end some rows after its fault, since running means take a
    while to recover. Printing one gives a sentence.

    Attributes
    ----------
    group
        The value in the group column, or None.
    start, end
        The index values of the first and last alarm, or their positions. A time is a
        `numpy.datetime64`, or a `datetime` in UTC if the column had a zone.
    rows : int
        How many alarms there are.
    peak : float
        The highest score, divided by the threshold; infinite if that is 0.
    columns : list of str
        Up to five names, the most to blame first. A temporal model goes mainly by the first alarms.
    pooled : bool
        Whether a `per_group` model had no detector of this group's own.
    start_position, end_position, peak_position : int
        Where those three rows lie in the input.
    ongoing : bool
        Whether the group's next row could still join it.
    values, expected : dict
        For the numeric ones among `columns`, the reading at the peak, and a normal one. They can
        go against the symptom, which is that of the whole incident, if the peak is the row at
        which a column recovers.
    symptoms : dict
        For each of `columns`: "too high", "too low", "stuck", "noisy", or else "unusual". Only a
        temporal model finds a column stuck or noisy.

    Examples
    --------
    >>> import numpy as np, pdd_stream as ps
    >>> model = ps.fit({"heat": np.random.default_rng(0).normal(20, 1, 500)})
    >>> [incident] = model.incidents({"heat": [20.0, 31.0, 35.0]})
    >>> incident.reason, incident.values, incident.ongoing
    ('heat too high', {'heat': 35.0}, True)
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
    ongoing: bool = False
    values: dict[str, float] = field(default_factory=dict)
    expected: dict[str, float] = field(default_factory=dict)
    symptoms: dict[str, str] = field(default_factory=dict)

    @property
    def reason(self) -> str:
        """What is wrong, in words such as "heat too high, flow stuck"."""
        return ", ".join(f"{name} {symptom}" for name, symptom in self.symptoms.items())

    def to_dict(self) -> dict[str, Any]:
        """Serialisation: return the attributes in the types of JSON.

        Times become ISO 8601 text. NaN and infinity become None, so they cannot be told apart.

        Examples
        --------
        >>> import numpy as np, pdd_stream as ps
        >>> model = ps.fit({"heat": np.random.default_rng(0).normal(20, 1, 500)})
        >>> [incident] = model.incidents({"heat": [20.0, 35.0]})
        >>> incident.to_dict()["start"]
        1
        """
        return _to_plain(asdict(self) | {"reason": self.reason})

    def to_json(self) -> str:
        """Serialisation: return `to_dict` as JSON text, such as for a webhook.

        Examples
        --------
        >>> import numpy as np, pdd_stream as ps
        >>> model = ps.fit({"heat": np.random.default_rng(0).normal(20, 1, 500)})
        >>> [incident] = model.incidents({"heat": [20.0, 35.0]})
        >>> import json
        >>> json.loads(incident.to_json())["symptoms"]
        {'heat': 'too high'}
        """
        return json.dumps(self.to_dict())

    def __str__(self) -> str:
        whose = "" if self.group is None else f"{spell_id(self.group)}: "
        end = f"{_to_plain(self.end)}{', ongoing' if self.ongoing else ''}"
        return f"{whose}{self.reason or 'alarms'} from {_to_plain(self.start)} to {end}"


def _to_plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _to_plain(item) for name, item in value.items()}
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, np.datetime64) and not np.isnat(value):
        seconds = value.astype("M8[s]")
        return str(seconds if seconds == value else value)
    if isinstance(value, datetime):
        return value.isoformat()
    is_plain = value is None or isinstance(value, str | int | list)
    return value if is_plain else spell_id(value) if value == value else None


class _Summary(NamedTuple):
    """What is kept of some alarms of an incident. Its tuples are ordered so that they compare.

    Arrays are kept as the bytes of float64, which pickle much faster.
    """

    # The time, the position and the index value of the first alarm, and of the last.
    start: tuple[int, int, Any]
    end: tuple[int, int, Any]
    # Minus the highest peak and its score, then that row's position and group, whether it was
    # pooled, and its values followed by those expected.
    worst: tuple[float, float, int, Any, bool, bytes]
    rows: int
    # (3, columns): all the blame, that for too high less too low, and that for noisy less stuck.
    blame: bytes
    # In a temporal model, the time, position and blame of each of the first alarms.
    onset: tuple[tuple[int, int, bytes], ...]

    @property
    def rank(self) -> tuple[float, float, int]:
        """A key that sorts the worst incident first."""
        return self.worst[:3]

    def combine(self, other: "_Summary") -> "_Summary":
        return _Summary(
            min(self.start, other.start),
            max(self.end, other.end),
            min(self.worst, other.worst),
            self.rows + other.rows,
            (np.frombuffer(self.blame) + np.frombuffer(other.blame)).tobytes(),
            tuple(sorted(self.onset + other.onset)[:ONSET_ALARMS]),
        )


class IncidentFinder:
    """Finds the incidents among the consecutive chunks of `table`.

    A monitor's finder has no table at first, and is given one after another by `follow`.

    Attributes:
        reserved: the most bytes that it holds.
        n_rows: how many rows it has been given, skipped ones too.
        offset: incidents are listed only if they have an alarm at this position or a later one.
        in_whole_seconds: whether no alarm so far had a time with a fraction of a second.
    """

    def __init__(
        self,
        fitted: Fitted,
        table: TableReader | None,
        gap: GapOption = None,
        min_rows: int = 1,
        once_in: GapOption = None,
    ) -> None:
        self.fitted, self.min_rows = fitted, whole_number("min_rows", min_rows)
        spec = fitted.spec if table is None else table.spec
        self.gap = Gap.parse(gap, for_images=spec.channel_axis is not None)
        self.once_in = parse_once_in(once_in)
        if self.once_in is not None and fitted.calibration is None:
            raise InputError("once_in needs the scores of normal rows; calibrate the model first.")
        self.n_rows, self.offset, self.in_whole_seconds, self.in_utc = 0, 0, True, False
        self._is_monitor, self._has_warned = table is None, False
        self._names, self._order = fitted.column_names, OrderChecker("a gap in rows")
        self.joiner = IntervalJoiner(self.gap, _Summary.combine, in_memory=self._is_monitor)
        # Where times matter, each group's number of rows, and its first and last time.
        self._spans: dict[str | None, tuple[int, int, int]] = {}
        self._needs_times = self.gap.timed or bool(self.once_in and self.once_in.timed)
        row_bytes = 1500 + 256 * len(self._names)
        self._max_rows = max(EXPLAINING_BYTES // row_bytes, 1)
        self.reserved = 2 * SORTER_BYTES + max(EXPLAINING_BYTES, row_bytes)
        if table is not None:
            self.follow(table)

    def follow(self, table: TableReader) -> None:
        """Take the chunks of this table from now on, and number its rows after the others."""
        for name, length in (("gap", self.gap), ("once_in", self.once_in)):
            if length and length.timed:
                require_times(name, table)
        self.table = table
        self.in_utc = table.times_in_utc if table.index_name else self.in_utc

    def add(self, chunk: ScoreChunk, alarm: np.ndarray | None = None) -> None:
        """Take the next chunk. Its alarms are the rejected rows, unless a mask is given."""
        alarm, counted = chunk.label < 0 if alarm is None else alarm, chunk.label != 0
        if chunk.index is not None and chunk.index.dtype.kind == "M":
            times = chunk.index[alarm]
            self.in_whole_seconds &= np.array_equal(times, times.astype("M8[s]"), equal_nan=True)
        # A temporal model with a clock has sorted and numbered the rows, and found the repeats.
        numbers, width = None, self.fitted.width
        if self.fitted.temporal and self.fitted.preprocessor.clock:
            counted &= row_feature(block_of(chunk).values, width, IS_REPEAT) == 0
            numbers = row_feature(block_of(chunk).values, width, NUMBER)
        rows = GroupedRows.of(counted, chunk.group, chunk.index, numbers)
        if self._needs_times and rows.times is not None:
            self._extend_spans(rows.names, rows.codes, rows.times)
        # A monitor may outlast the histories that hold those numbers, so it counts rows itself.
        ticks = None if self._is_monitor else numbers
        if not self.gap.timed and ticks is None and (numbers is None or chunk.start):
            self._order.check(chunk.index, chunk.group)
        summarise = partial(self._summarise, chunk, numbers)
        self.joiner.add(rows, alarm, summarise, self._max_rows, ticks)
        self.n_rows += len(chunk)

    def add_row(self, chunk: ScoreChunk, group: str) -> None:
        """Do what `add` does for one scored row, but far more quickly if it is accepted."""
        fitted = self.fitted
        if chunk.label[0] < 0:
            self.add(chunk)
            return
        self.n_rows += 1
        if fitted.temporal and row_feature(block_of(chunk).values, fitted.width, IS_REPEAT)[0]:
            return
        self.joiner.counter.count_unflagged_row(group)
        times = to_microseconds(chunk.index) if self._needs_times else None
        if times is not None:
            self._extend_span(group, 1, int(times[0]), int(times[0]))

    def begin_batch(self) -> None:
        """Have a monitor's finder keep every incident of the coming rows, and list only those.

        Only those rows then say how far a group's time has got, so a wrong time does not linger.
        """
        self.offset, self._spans = self.n_rows, {}
        self.joiner.reset(list(self.joiner.intervals()), in_memory=False)

    def keep_ended(self, count: int) -> None:
        """Forget all the incidents that have ended, but the `count` worst."""
        ongoing, ended = [], []
        for interval in self.joiner.intervals():
            if self._is_ongoing(interval):
                ongoing.append(interval)
            elif count and interval.summary.rows >= self.min_rows:
                ended.append(interval)
        ended.sort(key=lambda interval: interval.summary.rank)
        self.joiner.reset(ongoing + ended[:count])

    def ranked(self) -> Iterator[Incident]:
        """Yield the incidents so far, the highest peak first, with times as the table has them."""
        ranking = DiskSorter(keys=3)
        ranking.extend(
            (*interval.summary.rank, (interval.summary, self._is_ongoing(interval)))
            for interval in filter(self._is_listed, self.joiner.intervals())
        )
        # They are built after sorting, so that all of them share one copy of each column's name.
        return (_build_incident(self._names, *found) for *_, found in ranking)

    def worst_first(self) -> Iterator[Incident]:
        """Yield the incidents as users get them, with times that had a zone marked as UTC."""
        return map(_mark_as_utc, self.ranked()) if self.in_utc else self.ranked()

    def get_state(self) -> tuple[Any, ...]:
        """Return all that it has gathered, as tuples of plain values. Users store this layout."""
        flags, counter = (self.n_rows, self.in_whole_seconds, self.in_utc), self.joiner.counter
        joined = tuple(self.joiner.intervals()), counter.n_rows, tuple(counter.groups.items())
        return self.gap.timed, flags, tuple(self._spans.items()), joined

    def set_state(self, state: tuple[Any, ...]) -> None:
        """Go on from `get_state`. Incidents that were joined in another unit are let go."""
        was_timed, (self.n_rows, self.in_whole_seconds, self.in_utc), spans, joined = state
        self._spans = dict(spans)
        if was_timed == self.gap.timed:
            intervals, self.joiner.counter.n_rows, groups = joined
            self.joiner.counter.groups = dict(groups)
            self.joiner.reset(
                [
                    Interval(name, first, last, _Summary(*rest))
                    for name, first, last, rest in intervals
                ]
            )

    def _extend_spans(self, names: list[str], codes: np.ndarray, times: np.ndarray) -> None:
        codes, times = codes[times != NO_TIME], times[times != NO_TIME]
        firsts, lasts = np.full(len(names), ~NO_TIME), np.full(len(names), NO_TIME)
        np.minimum.at(firsts, codes, times)
        np.maximum.at(lasts, codes, times)
        counts = np.bincount(codes)
        for code in np.flatnonzero(counts):
            self._extend_span(names[code], int(counts[code]), int(firsts[code]), int(lasts[code]))

    def _extend_span(self, name: str, n_rows: int, first: int, last: int) -> None:
        key = name if name in self._spans or len(self._spans) < MAX_TIMED_GROUPS else None
        old_rows, old_first, old_last = self._spans.get(key, (0, first, last))
        self._spans[key] = old_rows + n_rows, min(old_first, first), max(old_last, last)

    def _is_ongoing(self, interval: Interval) -> bool:
        if not self.gap.timed:
            return self.joiner.counter.is_open(interval.name, interval.last)
        *_, latest = self._spans.get(interval.name) or self._spans.get(None, _NO_SPAN)
        return interval.last != NO_TIME and latest - interval.last < max(self.gap.size, 1)

    def _is_listed(self, interval: Interval) -> bool:
        summary = interval.summary
        # The rows of a late file may come before those of an ongoing incident.
        is_new = max(summary.start[1], summary.end[1]) >= self.offset
        return is_new and summary.rows >= self.min_rows and self._is_rare(interval)

    def _is_rare(self, interval: Interval) -> bool:
        """Tell whether its group's normal rows give such a peak less often than `once_in`."""
        calibration, threshold = self.fitted.calibration, self.fitted.threshold
        if self.once_in is None or calibration is None:
            return True
        n_rows, normal = float(self.once_in.size), calibration.find_peaks()
        if self.once_in.timed:
            # A group that shares its span with others is taken to be like the first.
            first_span = next(iter(self._spans.values()), _NO_SPAN)
            count, first, last = self._spans.get(interval.name, first_span)
            n_rows *= (count - 1) / (last - first) if last > first else 1
        if n_rows > normal.n_rows and not self._has_warned:
            self._has_warned = True
            warn(
                f"The threshold was set on {normal.n_rows:,} normal rows, too few to know what "
                "comes as seldom as once_in; incidents are listed if they are stronger than any "
                "of those. Fit or calibrate on more rows."
            )
        peak = -interval.summary.rank[0]
        return not threshold or peak > normal.score_once_in(max(n_rows, 1)) / threshold

    def _summarise(
        self, chunk: ScoreChunk, numbers: np.ndarray | None, rows: np.ndarray, firsts: np.ndarray
    ) -> list[_Summary]:
        """Summarise the pieces that begin at `firsts` among some alarms of a chunk."""
        sizes, positions = np.diff(firsts, append=len(rows)), self.n_rows + rows
        piece = np.repeat(np.arange(len(firsts)), sizes)
        ids = positions if chunk.index is None else chunk.index[rows]
        times = to_microseconds(ids)
        if times is None:
            times = np.zeros(len(rows), np.int64) if numbers is None else numbers[rows].astype(int)

        def sort_pieces(keys: np.ndarray) -> np.ndarray:
            return np.lexsort((positions, keys, piece))

        def describe(keys: np.ndarray, ranks: np.ndarray) -> Iterator[tuple[int, int, Any]]:
            at = sort_pieces(keys)[ranks]
            return zip(keys[at].tolist(), positions[at].tolist(), _to_python(ids[at]), strict=True)

        # A blank time is neither the earliest nor the latest.
        starts = describe(np.where(times == NO_TIME, ~NO_TIME, times), firsts)
        ends = describe(times, firsts + sizes - 1)

        score, explanation = chunk.score[rows], chunk.explain(rows)
        relative, top = relative_scores(score, self.fitted.threshold), sort_pieces(-score)[firsts]
        groups = [None] * len(top) if chunk.group is None else _to_python(chunk.group[rows[top]])
        pooled = [False] * len(top) if chunk.pooled is None else chunk.pooled[rows[top]].tolist()
        expected = explanation.expected[top, : self.fitted.width]
        readings = map(np.ndarray.tobytes, np.hstack([chunk.values[rows[top]], expected]))
        ranks = (keys[top].tolist() for keys in (-relative, -score, positions))
        worst = zip(*ranks, groups, pooled, readings, strict=True)

        blame = _count_blame(explanation, relative)
        totals = map(np.ndarray.tobytes, np.add.reduceat(blame, firsts))
        onsets: list[Any] = [()] * len(firsts)
        if self.fitted.temporal:
            for number, alarms in enumerate(np.split(sort_pieces(times), firsts[1:])):
                onsets[number] = tuple(
                    (int(times[at]), int(positions[at]), blame[at].tobytes())
                    for at in alarms[:ONSET_ALARMS]
                )
        return list(map(_Summary, starts, ends, worst, sizes.tolist(), totals, onsets))


def _build_incident(names: list[str], summary: _Summary, ongoing: bool) -> Incident:
    negated_peak, _, peak_position, group, pooled, readings = summary.worst
    (_, start_position, start), (_, end_position, end) = summary.start, summary.end
    blamed = _blame_columns(summary)
    symptoms = {names[column]: SYMPTOMS[symptom] for column, symptom in blamed}
    values, expected = (
        {names[column]: numbers[column] for column, _ in blamed if column < len(numbers)}
        for numbers in np.frombuffer(readings).reshape(2, -1).tolist()
    )
    head = group, start, end, summary.rows, -negated_peak, list(symptoms), pooled
    positions = start_position, end_position, peak_position
    return Incident(*head, *positions, ongoing, values, expected, symptoms)


def _count_blame(explanation: Explanation, relative: np.ndarray) -> np.ndarray:
    """Return each alarm's blame, laid out as in `_Summary`, given its score over the threshold."""
    weight = BLAME_UNITS * np.minimum(relative, MAX_BLAME_WEIGHT)
    blame = np.rint(np.nan_to_num(explanation.share) * weight[:, None])
    symptoms = explanation._symptoms
    direction = (symptoms == TOO_HIGH) * 1.0 - (symptoms == TOO_LOW)
    activity = (symptoms == NOISY) * 1.0 - (symptoms == STUCK)
    return np.hstack([blame, blame * direction, blame * activity])


def _blame_columns(summary: _Summary) -> list[tuple[int, int]]:
    """Return the columns that are most to blame, in that order, each with its symptom."""
    whole = np.frombuffer(summary.blame).reshape(3, -1)
    blame = whole
    if summary.onset:
        onset = np.sum([np.frombuffer(alarm) for *_, alarm in summary.onset], axis=0).reshape(3, -1)
        blame = whole + ONSET_WEIGHT * onset * (whole[0].sum() / max(onset[0].sum(), 1))
    ranking = (-blame[0]).argsort(kind="stable")[:MAX_BLAMED_COLUMNS].tolist()
    min_blame = max(MIN_BLAME_SHARE * blame[0, ranking[0]], 1)

    def name_symptom(column: int) -> int:
        # Activity takes some rows to show, so the whole incident decides that.
        total, _, activity = whole[:, column]
        if abs(activity) > total / 2:
            return NOISY if activity > 0 else STUCK
        direction = blame[1, column]
        return TOO_HIGH if direction > 0 else TOO_LOW if direction < 0 else UNUSUAL

    return [(column, name_symptom(column)) for column in ranking if blame[0, column] >= min_blame]


def relative_scores(score: np.ndarray, threshold: float) -> np.ndarray:
    """Return scores in units of the threshold. If that is 0, every rejected row's is infinite."""
    return score / threshold if threshold else np.where(score > 0, np.inf, score)


def _to_python(ids: np.ndarray) -> list[Any]:
    """Return ids as Python values, with None for NaN. Times stay, as Python would round them."""
    if ids.dtype.kind in "Mm":
        return list(ids)
    return [value if value == value else None for value in ids.tolist()]


def _mark_as_utc(incident: Incident) -> Incident:
    def mark(time: Any) -> Any:
        if not isinstance(time, np.datetime64) or np.isnat(time):
            return time
        return time.astype("M8[us]").item().replace(tzinfo=UTC)

    return replace(incident, start=mark(incident.start), end=mark(incident.end))
