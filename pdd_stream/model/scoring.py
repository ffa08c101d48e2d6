"""Scoring tables block by block, and small arrays directly."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from pdd_stream.model.calibration import Calibration
from pdd_stream.model.explanation import Explanation, explain_rows
from pdd_stream.model.reading import Reading, points_of, prototypes_in, table_for
from pdd_stream.model.sampling import LowestKeys, row_keys
from pdd_stream.runtime.budget import DEFAULT_MEMORY, parse_memory
from pdd_stream.runtime.errors import DataWarning, InputError, number_in
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.runtime.threads import Threads
from pdd_stream.tables import Block, Table

if TYPE_CHECKING:
    from pdd_stream.model.model import Model

# Arrays of up to this many values need under 4 MB to score, and skip the table machinery.
SMALL_ARRAY = 2**15
_ONE_THREAD = Threads(1)
_FLOAT32 = np.dtype(np.float32)

# With this many rows a 1% rate is known to within a tenth of itself; more only swell the model.
MOST_CALIBRATION_ROWS = 100_000


@dataclass(eq=False)
class ScoreChunk:
    """Results for consecutive input rows, the first of which has position `start`.

    A skipped row has score NaN, label 0 and prototype -1. `index` is the table's index column,
    or None. The results last for ever, but `values` and `explain` need the rows themselves, which
    are let go when the next chunk is asked for: they may be mapped from a file, and lock it.
    """

    start: int
    score: np.ndarray
    label: np.ndarray
    prototype: np.ndarray
    index: np.ndarray | None
    _values: np.ndarray | None = field(repr=False)
    _model: Model = field(repr=False)
    _p_value: np.ndarray | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.score)

    @property
    def values(self) -> np.ndarray:
        """The rows as read, with their columns in the model's order."""
        if self._values is None:
            raise InputError(
                "This chunk's rows are gone; use values or explain before taking the next chunk."
            )
        return self._values

    @property
    def p_value(self) -> np.ndarray | None:
        """The p-value of each row, or None if the model is not calibrated."""
        # Looking these up can cost as much as scoring, so it waits until someone asks.
        if self._p_value is None and self._model.calibration is not None:
            self._p_value = self._model.calibration.p_value(self.score)
        return self._p_value

    def explain(self, rows: np.ndarray | slice = slice(None)) -> Explanation:
        """Explain the rows that a mask, an index array or a slice picks, without a new search."""
        return explain_rows(self._model, self.values[rows], self.score[rows], self.prototype[rows])


def score_chunks(
    model: Model, reading: Reading, threads: Threads, progress: Progress
) -> Iterator[ScoreChunk]:
    """Score every block of one pass."""
    for block in reading.blocks(progress, "scoring"):
        score, prototype = _score_block(model, reading.table, block, threads)
        label = model._label(score)
        # An index column can be a view of the same mapping.
        index = None if block.index is None else block.index.copy()
        chunk = ScoreChunk(block.start, score, label, prototype, index, block.values, model)
        yield chunk
        chunk._values = None


def _score_block(
    model: Model, table: Table, block: Block, threads: Threads
) -> tuple[np.ndarray, np.ndarray]:
    found = model._scorer.least(points_of(model, table, block, block.usable), threads)
    if block.usable is None:
        return found
    score, prototype = np.full(len(block.values), np.nan), np.full(len(block.values), -1)
    score[block.usable], prototype[block.usable] = found
    return score, prototype


def score_whole(
    model: Model,
    data: Any,
    finish: Callable[[np.ndarray], np.ndarray],
    memory: str | float,
    threads: int | None,
    progress: ProgressOption,
) -> Any:
    """Return `finish(scores)` for all rows: lazily for a dask array, else as one array."""
    if type(data) is np.ndarray:
        if data.size <= SMALL_ARRAY and memory == DEFAULT_MEMORY and not progress:
            points = _plain_points(model, data[None] if data.ndim == 1 else data)
            if points is not None:
                pool = _ONE_THREAD if threads is None and len(points) == 1 else Threads(threads)
                return finish(model._scorer.least(points, pool)[0])
    elif isinstance(data, getattr(sys.modules.get("dask.array"), "Array", ())):
        from pdd_stream.model.lazy import score_lazily

        return score_lazily(model, data, finish, memory, threads)

    table = table_for(model, data)
    chunks = model.iter_scores(table, memory=memory, threads=threads, progress=progress)
    nothing = finish(np.empty(0))
    if table.known_rows is None:
        return np.concatenate([nothing, *(finish(chunk.score) for chunk in chunks)])
    results = np.empty(table.known_rows, nothing.dtype)
    for chunk in chunks:
        results[chunk.start : chunk.start + len(chunk)] = finish(chunk.score)
    return results


def _plain_points(model: Model, rows: np.ndarray) -> np.ndarray | None:
    """Transform rows that call for no complaint. All others are left to a table, which words it."""
    dtype, transform = rows.dtype, model.transform
    if rows.shape[1:] != model.prototypes.shape[1:]:
        return None
    if dtype.char not in "fd":
        return transform.apply(rows) if dtype.kind in "iub" and dtype.itemsize < 8 else None
    if b"\0" in np.isfinite(rows).tobytes():  # quicker than all(), which shows on a single row
        return None
    ready = dtype is _FLOAT32 and transform.is_identity and rows.flags.carray
    return rows if ready else transform.apply(rows)


def calibration_from(
    model: Model, data: Any, rate: float, memory: str | float, threads: Threads, progress: Progress
) -> Calibration:
    """Score the usable rows of `data`, or a uniform sample of them if there are very many."""
    rate = number_in("false_alarm_rate", rate, "(0, 1)")
    if not len(model):
        raise InputError(
            "A model without prototypes cannot be calibrated; condense with a larger theta."
        )
    table = table_for(model, data)
    sample = LowestKeys(max(MOST_CALIBRATION_ROWS, math.ceil(20 / rate)))
    reserved = 80 * min(sample.size, table.known_rows or sample.size)
    reading = Reading.within(table, parse_memory(memory), "calibrating", reserved)
    n_rows = own_rows = 0
    for block in reading.blocks(progress, "calibrating"):
        keys = row_keys(block.start, len(block.values))
        chosen = keys < sample.cutoff
        if block.usable is not None:
            chosen &= block.usable
        score, _ = model._scorer.least(points_of(model, table, block, chosen), threads)
        sample.offer(keys[chosen], score)
        n_rows += len(keys)
        own_rows += len(prototypes_in(model, block, block.usable))
    _, scores = sample.result() or (None, np.empty(0))
    calibration = Calibration(scores, rate, "separate")
    if (n_rows, own_rows) == (model.n_rows, len(model)):
        warnings.warn(
            "These are the rows that the model was made from, so new rows will raise more false "
            "alarms than requested; calibrate on other normal rows.",
            DataWarning,
            stacklevel=3,
        )
    return calibration
