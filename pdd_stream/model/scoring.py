"""Scoring tables block by block, and small arrays directly."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pdd_stream.features.cells import CellReader
from pdd_stream.features.codes import rows_by_number
from pdd_stream.model.explaining import explain_rows
from pdd_stream.model.explanation import Explanation
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.reading import Reading, describer, table_for
from pdd_stream.runtime.budget import parse_memory
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.options import DEFAULT_MEMORY
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.runtime.threads import Threads
from pdd_stream.tables import Block, Table
from pdd_stream.tables.ids import coded

# Arrays of up to this many values need under 4 MB to score, and skip the table machinery.
SMALL_ARRAY = 2**15
_ONE_THREAD = Threads(1)
_FLOAT32 = np.dtype(np.float32)

Finish = Callable[[np.ndarray], np.ndarray]


@dataclass(eq=False)
class ScoreChunk:
    """Results for consecutive input rows, the first of which has position `start`.

    A skipped row has score NaN, label 0 and prototype -1. `index` and `group` are the table's
    columns, or None. Under `per_group`, `pooled` marks the rows of groups without a detector.
    The results last for ever, but `values` and `explain` need the rows themselves, which are let
    go when the next chunk is asked for: they may be mapped from a file, and lock it.
    """

    start: int
    score: np.ndarray
    label: np.ndarray
    prototype: np.ndarray
    index: np.ndarray | None
    _values: np.ndarray | None = field(repr=False)
    _model: Fitted = field(repr=False)
    _p_value: np.ndarray | None = field(default=None, repr=False)
    group: np.ndarray | None = None
    pooled: np.ndarray | None = None
    _categories: np.ndarray | None = field(default=None, repr=False)
    _truth: np.ndarray | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.score)

    @property
    def values(self) -> np.ndarray:
        """The rows' numbers as read, with their columns in the model's order."""
        return self.cells[:, : self._model.width]

    @property
    def p_value(self) -> np.ndarray | None:
        """The p-value of each row, or None if the model is not calibrated."""
        # Looking these up can cost as much as scoring, so it waits until someone asks.
        if self._p_value is None and self._model.calibration is not None:
            self._p_value = self._model.calibration.p_value(self.score)
        return self._p_value

    def explain(self, rows: np.ndarray | slice = slice(None)) -> Explanation:
        """Explain the rows that a mask, an index array or a slice picks."""
        texts = None if self._categories is None else self._categories[rows]
        scored = (self.cells[rows], self.score[rows], self.prototype[rows])
        return explain_rows(self._model, *scored, texts)

    @property
    def cells(self) -> np.ndarray:
        """For the library: `values`, with rolling columns and the codes of categories."""
        if self._values is None:
            raise InputError(
                "This chunk's rows are gone; use values or explain before taking the next chunk."
            )
        return self._values


class BlockScorer:
    """Scores the blocks of one pass over a table, in order. See `Scorer.least` for `enough`."""

    def __init__(
        self,
        model: Fitted,
        reading: Reading,
        threads: Threads,
        quiet: bool = False,
        enough: float = -np.inf,
    ) -> None:
        self.enough = enough
        self.model, self.table, self.threads = model, reading.table, threads
        self.reader = CellReader(model.features.rolling, reading.spare)
        self.per_group, self._has_warned = model.groups is not None, quiet

    def score(
        self, block: Block, chosen: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The cells, scores and prototypes of a block; NaN and -1 outside the mask `chosen`."""
        model, cells, threads = self.model, self.reader.cells(block), self.threads
        if block.group is None and model.group_name and (self.per_group or self.reader.rolling):
            self._warn(
                f"The data has no group column {model.group_name!r}, so its rows are taken for "
                "one group" + ", and scored by the pooled detector" * self.per_group
            )
        if chosen is None and not self.per_group:
            describe = describer(self.table, block)
            return cells, *model.detectors[0].score(cells, threads, describe, self.enough)
        score, prototype = np.full(len(cells), np.nan), np.full(len(cells), -1)
        shares = self._shares(block, chosen)
        # Many small groups keep the threads busier side by side than one after another.
        outer, inner = (threads, _ONE_THREAD) if len(shares) > 4 else (_ONE_THREAD, threads)

        def score_share(share: tuple[int, np.ndarray]) -> None:
            number, rows = share
            describe = describer(self.table, block, rows)
            detector = model.detectors[number]
            score[rows], own = detector.score(cells[rows], inner, describe, self.enough)
            prototype[rows] = own + model.firsts[number]

        outer.map(score_share, shares)
        return cells, score, prototype

    def _shares(self, block: Block, chosen: np.ndarray | None) -> list[tuple[int, np.ndarray]]:
        rows = np.arange(len(block.values)) if chosen is None else np.flatnonzero(chosen)
        if not self.per_group or not len(rows) or block.group is None:
            return [(0, rows)]
        names, numbers = coded(block.group[rows])
        detectors = np.array([self.model.detector_for(name) for name in names])
        if not detectors.all():
            first = names[detectors.argmin()]
            self._warn(
                f"Groups without a detector of their own, such as {first!r}, use the pooled one"
            )
        return [(number, rows[own]) for number, own in rows_by_number(detectors[numbers])]

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{message}.")


def score_chunks(
    model: Fitted, reading: Reading, threads: Threads, progress: Progress, lenient: bool = False
) -> Iterator[ScoreChunk]:
    """Score every block of one pass. If `lenient`, only the label of an accepted row is right."""
    scorer = BlockScorer(model, reading, threads, enough=model.threshold if lenient else -np.inf)
    for block in reading.blocks(progress, "scoring"):
        cells, score, prototype = scorer.score(block, block.usable)
        # A side column can be a view of the same mapping.
        sides = (block.index, block.group, block.label)
        index, group, truth = (None if side is None else side.copy() for side in sides)
        chunk = ScoreChunk(block.start, score, model.label(score), prototype, index, cells, model)
        chunk.group, chunk._categories, chunk._truth = group, block.categories, truth
        if scorer.per_group:
            chunk.pooled = model.detector_of(prototype) == 0
        yield chunk
        chunk._values = chunk._categories = None


def chunks_of(
    model: Fitted,
    table: Table,
    memory: str | float,
    threads: int | None,
    progress: ProgressOption,
    lenient: bool = False,
) -> Iterator[ScoreChunk]:
    """Check the options at once, and score an opened table when asked."""
    budget, pool = parse_memory(memory), Threads(threads)
    reading = Reading.within(table, budget, "scoring")
    return score_chunks(model, reading, pool, Progress(progress), lenient)


def score_whole(
    model: Fitted,
    data: Any,
    finish: Finish,
    memory: str | float,
    threads: int | None,
    progress: ProgressOption,
) -> np.ndarray:
    """Return `finish(scores)` for all rows, as one array."""
    small = type(data) is np.ndarray and data.size <= SMALL_ARRAY
    if small and memory == DEFAULT_MEMORY and not progress:
        rows = data[None] if data.ndim == 1 else data
        if _is_plain(model, rows):
            detector = model.detectors[0]
            pool = _ONE_THREAD if threads is None and len(rows) == 1 else Threads(threads)
            features = detector.features
            as_it_is = features.encoding is None and features.transform.is_identity
            if as_it_is and rows.dtype is _FLOAT32 and rows.flags.carray:
                return finish(detector.scorer.least(rows, pool)[0])
            return finish(detector.score(rows, pool)[0])

    table, nothing = table_for(model, data), finish(np.empty(0))
    chunks = chunks_of(model, table, memory, threads, progress, lenient=finish == model.label)
    if table.known_rows is None:
        return np.concatenate([nothing, *(finish(chunk.score) for chunk in chunks)])
    results = np.empty(table.known_rows, nothing.dtype)
    for chunk in chunks:
        results[chunk.start : chunk.start + len(chunk)] = finish(chunk.score)
    return results


def _is_plain(model: Fitted, rows: np.ndarray) -> bool:
    """Whether rows are their own cells, and call for no complaint. A table words all others."""
    dtype, recipe = rows.dtype, model.recipe
    if rows.shape[1:] != model.detectors[0].cells.shape[1:] or rows.shape[1] != recipe.width:
        return False
    if recipe.na_values or recipe.channel_axis is not None or model.record.per_group:
        return False
    if dtype.char not in "fd":
        return dtype.kind in "iub" and dtype.itemsize < 8
    return b"\0" not in np.isfinite(rows).tobytes()  # quicker than all(), on a single row
