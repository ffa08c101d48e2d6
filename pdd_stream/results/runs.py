"""Alarms: the rejected rows that lie in a long enough run of their group's rejected rows."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from pdd_stream.features.time_order import OrderWatch
from pdd_stream.model import ScoreChunk
from pdd_stream.runtime.budget import MEGABYTE
from pdd_stream.tables.ids import coded

# What has become of a run that was still too short at the end of a chunk.
_OPEN, _ENDED, _ALARM = b"?", b"-", b"!"


def with_alarms(
    chunks: Iterable[ScoreChunk], min_run: int, scratch: Path
) -> Iterator[tuple[ScoreChunk, np.ndarray]]:
    """Yield every row in order, in chunks that each come with a mask of their alarms.

    Skipped rows and those of other groups neither lengthen a run nor end it. Rows wait from the
    first whose run is still too short. Any number may follow before that is settled, so they wait
    in files that move to the folder `scratch` when they grow.
    """
    if min_run == 1:
        # A view keeps its rows for the writer, whereas the chunk lets them go at the next step.
        yield from ((rows_of(chunk, slice(0, len(chunk))), chunk.label < 0) for chunk in chunks)
        return
    with ExitStack() as stack:
        outcomes, *files = (
            stack.enter_context(tempfile.SpooledTemporaryFile(MEGABYTE, dir=str(scratch)))
            for _ in range(3)
        )
        runs, waiting = _Runs(min_run, outcomes), _Waiting(files, outcomes)
        order = OrderWatch("min_run")
        for chunk in chunks:
            order.see(chunk.index, chunk.group)
            alarm, tickets = runs.add(chunk)
            yield from waiting.release()
            undecided = np.flatnonzero(tickets >= 0)
            decided = 0 if waiting.count else int(undecided[0]) if len(undecided) else len(chunk)
            if decided < len(chunk):
                rest = slice(decided, len(chunk))
                waiting.add(rows_of(chunk, rest), alarm[rest], tickets[rest])
            if decided:
                yield rows_of(chunk, slice(0, decided)), alarm[:decided]
        yield from waiting.release(last=True)


def rows_of(chunk: ScoreChunk, rows: slice) -> ScoreChunk:
    """Return a view of consecutive rows."""
    arrays: Any = {name: array[rows] for name, array in _arrays(chunk).items()}
    return replace(chunk, start=chunk.start + rows.start, **arrays)


def _arrays(chunk: ScoreChunk) -> dict[str, np.ndarray]:
    return {name: one for name, one in vars(chunk).items() if isinstance(one, np.ndarray)}


class _Runs:
    """Follows each group's run from chunk to chunk.

    A run that is too short at the end of a chunk gets a ticket: the place in `outcomes` where its
    fate will be written.
    """

    def __init__(self, min_run: int, outcomes: IO[bytes]) -> None:
        self.min_run, self.outcomes = min_run, outcomes
        # For each group whose last row was rejected: its run's length so far, and its tickets.
        self.open: dict[str, tuple[int, list[int]]] = {}

    def add(self, chunk: ScoreChunk) -> tuple[np.ndarray, np.ndarray]:
        """Return which rows are alarms for certain, and the ticket of each that may be, or -1."""
        alarm, tickets = np.zeros(len(chunk), bool), np.full(len(chunk), -1)
        rows, group = np.flatnonzero(chunk.label), chunk.group
        if not len(rows):
            return alarm, tickets
        names, codes = ([""], np.zeros(len(rows), int)) if group is None else coded(group[rows])
        order = np.argsort(codes, kind="stable")
        rows, leads = rows[order], np.diff(codes[order], prepend=-1) > 0
        rejected = chunk.label[rows] < 0
        # Every accepted row begins a run, perhaps an empty one, and so does a group's first row.
        run = np.cumsum(leads | ~rejected) - 1
        lengths = np.bincount(run[rejected], minlength=run[-1] + 1)
        ticket_of = np.full(len(lengths), -1)
        firsts = np.flatnonzero(leads)
        for name, first, last in zip(names, firsts, [*firsts[1:] - 1, -1], strict=True):
            length, held = self.open.pop(name, (0, []))
            if length and rejected[first]:
                lengths[run[first]] += length
            long = rejected[first] and lengths[run[first]] >= self.min_run
            if held and (long or not rejected[first] or run[first] != run[last]):
                for ticket in held:
                    self.outcomes.seek(ticket)
                    self.outcomes.write(_ALARM if long else _ENDED)
                held = []
            if rejected[last]:
                if lengths[run[last]] < self.min_run:
                    ticket_of[run[last]] = ticket = self.outcomes.seek(0, 2)
                    self.outcomes.write(_OPEN)
                    held.append(ticket)
                self.open[name] = int(lengths[run[last]]), held
        rows, run = rows[rejected], run[rejected]
        alarm[rows], tickets[rows] = lengths[run] >= self.min_run, ticket_of[run]
        return alarm, tickets


class _Waiting:
    """A queue of chunks. One file is read while the other is written, so neither grows for ever."""

    def __init__(self, files: list[Any], outcomes: IO[bytes]) -> None:
        self.read, self.written = files
        self.outcomes, self.count, self.unread = outcomes, 0, 0

    def add(self, chunk: ScoreChunk, alarm: np.ndarray, tickets: np.ndarray) -> None:
        held = tickets[tickets >= 0]
        span = (int(held.min()), int(held.max()) + 1) if len(held) else (0, 0)
        for record in span, (chunk.start, _arrays(chunk), alarm, tickets):
            pickle.dump(record, self.written, pickle.HIGHEST_PROTOCOL)
        self.count += 1
        self.bare = replace(chunk, **dict.fromkeys(_arrays(chunk)))  # type: ignore[arg-type]

    def release(self, last: bool = False) -> Iterator[tuple[ScoreChunk, np.ndarray]]:
        """Yield the leading chunks whose runs are all settled; at the `last`, open ones end."""
        while self.count:
            if not self.unread:
                self.read, self.written, self.unread = self.written, self.read, self.count
                self.read.seek(0)
                self.written.truncate(self.written.seek(0))
            head = self.read.tell()
            low, high = pickle.load(self.read)
            self.outcomes.seek(low)
            outcomes = self.outcomes.read(high - low)
            if _OPEN in outcomes and not last:
                self.read.seek(head)
                return
            start, arrays, alarm, tickets = pickle.load(self.read)
            self.count, self.unread = self.count - 1, self.unread - 1
            held = tickets >= 0
            alarm[held] = np.frombuffer(outcomes, "S1")[tickets[held] - low] == _ALARM
            yield replace(self.bare, start=start, **arrays), alarm
