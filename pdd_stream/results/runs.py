"""Alarms: the rejected rows that lie in a long enough run of rejected rows."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from pdd_stream.model import ScoreChunk
from pdd_stream.runtime.budget import MEGABYTE

_ARRAYS = ("score", "label", "prototype", "index", "_values")


def with_alarms(
    chunks: Iterable[ScoreChunk], min_run: int, scratch: Path
) -> Iterator[tuple[ScoreChunk, np.ndarray]]:
    """Yield every row in order, in chunks that each come with a mask of their alarms.

    Skipped rows neither lengthen a run nor end it. The rows of a run that is still too short wait
    for the next chunk. Any number of skipped rows may lie among them, so they wait in a file that
    moves to the folder `scratch` when it grows.
    """
    if min_run == 1:
        # A view keeps its rows for the writer, whereas the chunk lets them go at the next step.
        yield from ((rows_of(chunk, slice(0, len(chunk))), chunk.label < 0) for chunk in chunks)
        return
    with tempfile.SpooledTemporaryFile(MEGABYTE, dir=str(scratch)) as file:
        waiting, run = _Waiting(file), 0
        for chunk in chunks:
            rejected, runs, lengths = _runs(chunk.label, run)
            run = int(lengths[-1])
            if len(lengths) > 1 or run >= min_run:
                yield from waiting.release(alarming=lengths[0] >= min_run)
            alarm = np.zeros(len(chunk), bool)
            alarm[rejected] = lengths[runs] >= min_run
            decided = len(chunk)
            if 0 < run < min_run:
                decided = 0 if len(lengths) == 1 else int(rejected[-run])
                waiting.add(rows_of(chunk, slice(decided, len(chunk))))
            if decided:
                yield rows_of(chunk, slice(0, decided)), alarm[:decided]
        yield from waiting.release(alarming=False)


def rows_of(chunk: ScoreChunk, rows: slice) -> ScoreChunk:
    """Return a view of consecutive rows."""
    arrays = {name: array[rows] for name in _ARRAYS if (array := getattr(chunk, name)) is not None}
    return replace(chunk, start=chunk.start + rows.start, _p_value=None, **arrays)


def _runs(label: np.ndarray, carried: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rejected rows, the number of each one's run, and the lengths of the runs.

    Every accepted row ends a run, perhaps an empty one. The first run began `carried` rows ago.
    """
    rejected = np.flatnonzero(label < 0)
    accepted = np.flatnonzero(label > 0)
    runs = np.searchsorted(accepted, rejected)
    lengths = np.bincount(runs, minlength=len(accepted) + 1)
    lengths[0] += carried
    return rejected, runs, lengths


class _Waiting:
    """Chunks whose rejected rows all belong to one undecided run."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.count = file, 0

    def add(self, chunk: ScoreChunk) -> None:
        fields = {name: getattr(chunk, name) for name in ("start", *_ARRAYS)}
        pickle.dump(fields, self.file, pickle.HIGHEST_PROTOCOL)
        self.model, self.count = chunk._model, self.count + 1

    def release(self, alarming: bool) -> Iterator[tuple[ScoreChunk, np.ndarray]]:
        self.file.seek(0)
        for _ in range(self.count):
            chunk = ScoreChunk(**pickle.load(self.file), _model=self.model)
            yield chunk, (chunk.label < 0) & alarming
        self.file.seek(0)
        self.count = 0
