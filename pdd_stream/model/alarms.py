"""Alarms: the rejected rows that lie in a run of at least `min_run` in their group."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import IO

import numpy as np

from pdd_stream.model.intervals import GroupedRows, OrderChecker, cut_pieces
from pdd_stream.model.monitor import Monitor
from pdd_stream.model.scoring import ScoreChunk, block_of, new_chunk, slice_chunk
from pdd_stream.runtime.memory import MEGABYTE


def mark_alarms(
    chunks: Iterable[ScoreChunk], min_run: int, scratch: Path, monitor: Monitor | None = None
) -> Iterator[tuple[ScoreChunk, np.ndarray]]:
    """Yield every row in order, in chunks that each come with a mask of their alarms.

    Skipped rows and those of other groups neither lengthen a run nor end it. So any number of rows
    may follow a short run before it is known to be an alarm. Those rows wait in temporary files in
    the folder `scratch`. A `monitor` carries the lengths of the open runs from pass to pass.
    """
    if min_run == 1:
        for chunk in chunks:
            # A slice keeps its rows, whereas the chunk lets them go at the next step.
            yield slice_chunk(chunk, 0, len(chunk)), chunk.label < 0
        return
    with (
        tempfile.SpooledTemporaryFile(MEGABYTE, dir=str(scratch)) as front,
        tempfile.SpooledTemporaryFile(MEGABYTE, dir=str(scratch)) as back,
        tempfile.TemporaryFile(dir=scratch) as late_alarms,
    ):
        runs = _RunCounter(min_run, monitor._run_lengths if monitor else {})
        waiting, order = _ChunkQueue(front, back, late_alarms), OrderChecker("min_run")
        for chunk in chunks:
            order.check(chunk.index, chunk.group)
            alarm, earlier_alarms = runs.add(chunk)
            waiting.mark(earlier_alarms)
            undecided = runs.first_undecided()
            yield from waiting.pop_before(undecided)
            decided = 0 if waiting else int(min(undecided - chunk.start, len(chunk)))
            if decided < len(chunk):
                waiting.push(slice_chunk(chunk, decided, len(chunk)), alarm[decided:])
            if decided:
                yield slice_chunk(chunk, 0, decided), alarm[:decided]
        yield from waiting.pop_before(np.inf)


class _RunCounter:
    """Measures runs of rejected rows, and keeps the length of each open one in `lengths`."""

    def __init__(self, min_run: int, lengths: dict[str, int]) -> None:
        self._min_run, self._lengths = min_run, lengths
        # The positions of the rows of each open run that is still too short.
        self._undecided: dict[str, list[int]] = {}

    def add(self, chunk: ScoreChunk) -> tuple[np.ndarray, list[int]]:
        """Return a mask of the chunk's certain alarms, and the positions of new earlier ones."""
        alarm, earlier_alarms = np.zeros(len(chunk), bool), list[int]()
        rows, is_rejected = GroupedRows.of(chunk.label != 0, chunk.group, None), chunk.label < 0
        if not len(rows.places):
            return alarm, earlier_alarms
        ticks = np.zeros_like(rows.places)
        pieces = cut_pieces(rows, is_rejected[rows.places], ticks, 0, keep_unflagged=True)
        firsts, lasts = pieces.bounds()
        sizes = lasts - firsts + 1
        lengths = sizes * is_rejected[pieces.places[firsts]]

        # Only a group's first piece can continue a run, and only its last can be continued.
        bounds = np.searchsorted(pieces.codes[firsts], range(len(rows.names) + 1)).tolist()
        for name, (first, stop) in zip(rows.names, pairwise(bounds), strict=True):
            old_length, undecided = self._lengths.pop(name, 0), self._undecided.pop(name, [])
            if lengths[first]:
                lengths[first] += old_length
            if lengths[first] >= self._min_run:
                earlier_alarms += undecided
            last = stop - 1
            if lengths[last]:
                self._lengths[name] = int(lengths[last])
            if 0 < lengths[last] < self._min_run:
                positions = chunk.start + pieces.places[firsts[last] : lasts[last] + 1]
                self._undecided[name] = (undecided if first == last else []) + positions.tolist()
        alarm[pieces.places] = np.repeat(lengths >= self._min_run, sizes)
        return alarm, earlier_alarms

    def first_undecided(self) -> float:
        """Return the position of the first row that may yet become an alarm, or infinity."""
        return min((positions[0] for positions in self._undecided.values()), default=np.inf)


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
        self._fitted = chunk._fitted
        pickle.dump((chunk.start, len(chunk)), self._back)
        pickle.dump(
            (block_of(chunk), chunk.score, chunk.prototype, alarm),
            self._back,
            pickle.HIGHEST_PROTOCOL,
        )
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
            *scored_rows, alarm = pickle.load(self._front)
            self._n_front -= 1
            self._late_alarms.seek(start)
            alarm[np.flatnonzero(np.frombuffer(self._late_alarms.read(length), np.uint8))] = True
            yield new_chunk(self._fitted, *scored_rows), alarm
