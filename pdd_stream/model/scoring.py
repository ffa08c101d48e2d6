"""Scoring a table block by block within a budget, a small array directly, or a dask array."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from pdd_stream.model.explanation import Explanation, explain_rows, find_outside_conditions
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.history import RawFeatureReader, read_clock
from pdd_stream.model.preprocessing import Describe
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.memory import MEGABYTE, Budget, parse_memory
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.parameters import DEFAULT_MEMORY
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.tables import Block, TableReader
from pdd_stream.tables.blocks import join_blocks, usable_mask
from pdd_stream.tables.ids import factorize

if TYPE_CHECKING:
    from pdd_stream.model.monitor import Monitor

# Turns scores into what the user asked for: the scores themselves, labels or p-values.
Convert = Callable[[np.ndarray], np.ndarray]

# Larger blocks leave the processor's caches and gain nothing.
MAX_BLOCK_BYTES = 96 * MEGABYTE
MIN_BLOCK_ROWS, MAX_BLOCK_ROWS = 16, 2**18
# The scratch space of the searches.
SEARCH_BYTES = 2 * MEGABYTE
# An array of up to this many values needs under 4 MB to score, and is not opened as a table.
MAX_SMALL_ARRAY = 2**15
# More detectors than this keep the threads busier side by side than one after another.
MAX_SERIAL_DETECTORS = 4
_ONE_THREAD = Threads(1)
_FLOAT32 = np.dtype(np.float32)


class Scan(NamedTuple):
    """A table, with the sizes that keep a scoring pass over it within a memory budget.

    Attributes:
        rows: the rows in a block.
        reader_memory: the bytes that the table's reader may take.
        spare: the bytes that the groups' histories, and rows that wait to be sorted, may take.
    """

    table: TableReader
    rows: int
    reader_memory: int
    spare: int

    @classmethod
    def within(cls, table: TableReader, memory: int, job: str, reserved: int = 0) -> Self:
        """Plan the passes of a job that holds `reserved` bytes itself, or refuse the budget."""
        budget, row_bytes = _budget_for_blocks(table, memory).less(reserved), _row_bytes(table)
        budget.require(job)
        extra_rows = min(budget.share(2), MAX_BLOCK_BYTES) // row_bytes
        extra_rows = min(extra_rows, MAX_BLOCK_ROWS - MIN_BLOCK_ROWS)
        rest = budget.less(extra_rows * row_bytes).free
        spare = rest // 2 if table.spec.with_categories else 0
        return cls(table, MIN_BLOCK_ROWS + extra_rows, table.min_memory + rest - spare, spare)

    @staticmethod
    def min_memory(table: TableReader) -> int:
        """Return the smallest budget for a pass over the table."""
        return _budget_for_blocks(table, 0).min_memory()

    def blocks(self, progress: Progress, phase: str) -> Iterator[Block]:
        """Make one pass, reporting it as `phase`."""
        with progress.phase(phase, self.table.known_rows) as reach:
            for block in self.table.blocks(self.rows, self.reader_memory):
                yield block
                reach(block.start + len(block.values))


def _budget_for_blocks(table: TableReader, memory: int) -> Budget:
    """Return what is left once the searches, the reader and the smallest block have theirs."""
    reader = table.min_memory + table.resident_bytes
    return Budget(memory).less(SEARCH_BYTES + reader + MIN_BLOCK_ROWS * _row_bytes(table))


def _row_bytes(table: TableReader) -> int:
    # The caller still holds one block while the next is read. Beside those come a copy of the
    # usable rows, the float64 arrays of the transform, and results and ids for each row.
    # A model from `fit` may have five raw features for each value, in both of those blocks.
    float_bytes = 96 if table.spec.with_categories else 32
    return table.width * (3 * table.dtype.itemsize + float_bytes) + 128 + table.id_bytes


def describe_rows(table: TableReader, block: Block, rows: np.ndarray | None = None) -> Describe:
    """Return a function that names a row, given its number among the `rows` picked from a block."""
    return lambda row: table.describe_row(block.start + (row if rows is None else int(rows[row])))


@dataclass(eq=False, kw_only=True)
class ScoreChunk:
    """Batch of scores: the results for consecutive input rows.

    The results last for ever. But `values` and `explain` need the rows themselves, which are let go
    when the next chunk is asked for, because they may be mapped from a file and would lock it.

    Attributes
    ----------
    start
        The position of the first row in the input.
    score, label
        As from `Model.anomaly_score` and `Model.predict`.
    prototype
        The number of each row's deciding prototype, or -1 if it has none.
    index, group
        Those columns of the table, or None.
    pooled
        Under `per_group`, whether each row's group lacks a detector of its own; else None.
    outside_conditions
        Under `conditions`, whether one of each row's is missing, new, or beyond the range of
        training; else None. That alone is no alarm.

    Examples
    --------
    >>> import pdd_stream as ps
    >>> model = ps.condense([[0.0], [0.1], [0.2]], k=3, theta=0.5)
    >>> chunk = next(model.iter_scores([[0.3], [5.0]]))
    >>> chunk.start, chunk.label.tolist()
    (0, [1, -1])
    """

    start: int
    score: np.ndarray
    label: np.ndarray
    prototype: np.ndarray
    index: np.ndarray | None = None
    group: np.ndarray | None = None
    pooled: np.ndarray | None = None
    outside_conditions: np.ndarray | None = None
    _fitted: Fitted = field(repr=False)
    _block: Block | None = field(repr=False)

    def __len__(self) -> int:
        return len(self.score)

    @property
    def values(self) -> np.ndarray:
        """The rows' numbers as read, with their columns in the model's order."""
        return block_of(self).values[:, : self._fitted.width]

    @cached_property  # looking these up can cost as much as scoring
    def p_value(self) -> np.ndarray | None:
        """The p-value of each row, or None if the model is not calibrated."""
        calibration = self._fitted.calibration
        return calibration.p_value(self.score) if calibration else None

    def explain(self, rows: np.ndarray | slice = slice(None)) -> Explanation:
        """Feature attribution: explain the rows that a mask, an index array or a slice picks.

        It fails once the next chunk has been asked for, since the rows are then let go.

        Examples
        --------
        >>> import pdd_stream as ps
        >>> model = ps.condense([[0.0], [0.1], [0.2]], k=3, theta=0.5)
        >>> for chunk in model.iter_scores([[0.3], [2.1]]):
        ...     print(chunk.explain(chunk.label == -1).difference.tolist())
        [[2.0]]
        """
        block, score, prototype = block_of(self), self.score[rows], self.prototype[rows]
        texts = None if block.categories is None else block.categories[rows]
        return explain_rows(self._fitted, block.values[rows], score, prototype, texts)


def new_chunk(fitted: Fitted, block: Block, score: np.ndarray, prototype: np.ndarray) -> ScoreChunk:
    """Return the results for a block whose values are raw features."""
    return ScoreChunk(
        start=block.start,
        score=score,
        label=fitted.label(score),
        prototype=prototype,
        index=block.index,
        group=block.group,
        pooled=fitted.detector_of(prototype) == 0 if fitted.per_group else None,
        outside_conditions=find_outside_conditions(fitted, block.values, prototype),
        _fitted=fitted,
        _block=block,
    )


def block_of(chunk: ScoreChunk) -> Block:
    """Return a chunk's rows, with their raw features as the values."""
    if chunk._block is None:
        raise InputError(
            "This chunk's rows are gone; use values or explain before taking the next chunk."
        )
    return chunk._block


def slice_chunk(chunk: ScoreChunk, start: int, stop: int) -> ScoreChunk:
    """Return a view of consecutive rows, which keeps them when `chunk` lets them go."""
    rows = slice(start, stop)
    block = block_of(chunk).picked(rows)._replace(start=chunk.start + start)
    return new_chunk(chunk._fitted, block, chunk.score[rows], chunk.prototype[rows])


def scores_without_novelty(chunk: ScoreChunk) -> np.ndarray:
    """Return a chunk's scores without the distance that was added for novel cells."""
    fitted, scores = chunk._fitted, chunk.score.copy()
    for number, rows in fitted.split_by_detector(chunk.prototype):
        preprocessor, unit = fitted.detectors[number].preprocessor, fitted.detectors[number].unit
        if preprocessor.novelty is not None:
            distance = preprocessor.novelty.distance / unit
            rows = rows[scores[rows] >= distance]
            cells = preprocessor.novelty.find(*preprocessor.split(block_of(chunk).values[rows]))
            novel, counts = np.unique(rows[cells.rows], return_counts=True)
            scores[novel] = np.sqrt(np.maximum(scores[novel] ** 2 - counts * distance**2, 0))
    return scores


class BlockScorer:
    """Scores the blocks of one pass over a table, which must come in order.

    Args:
        quiet: whether to give no warnings. Otherwise it gives at most one.
        labels_only: stop the search as soon as a row is accepted. Such a row has the right label,
            but perhaps not its lowest score.
        reader: one that holds the histories of earlier rows.
    """

    def __init__(
        self,
        fitted: Fitted,
        scan: Scan,
        threads: Threads,
        quiet: bool = False,
        labels_only: bool = False,
        reader: RawFeatureReader | None = None,
    ) -> None:
        self.fitted, self.scan, self.threads, self.quiet = fitted, scan, threads, quiet
        self._enough = fitted.threshold if labels_only else -np.inf
        self._reader = reader or fitted.new_reader()
        self._reader.memory = scan.spare

    def read(
        self, progress: Progress, phase: str, is_live: bool = False
    ) -> Iterator[tuple[Block, np.ndarray]]:
        """Make one pass, yielding each block with its raw features.

        Rows are put in time order, unless they are live and come from an iterator.
        """
        may_wait = not (is_live and self.scan.table.one_shot)
        return self._reader.read_all(self.scan.blocks(progress, phase), may_wait)

    def make_chunk(self, block: Block, raw: np.ndarray | None = None) -> ScoreChunk:
        """Score the usable rows of a block. Without `raw`, it is read as the next block.

        The other rows get NaN and prototype -1. If the table keeps its bad rows instead of refusing
        them, those get infinity and -1.
        """
        raw = self._reader.read(block) if raw is None else raw
        self._check_ids(block)
        if self.scan.table.options.bad_rows == "keep":
            is_bad = self.fitted.preprocessor.find_unscorable(block.values).any(axis=1)
            score, prototype = self._score_rows(block, usable_mask(block) & ~is_bad, raw)
            score[usable_mask(block) & is_bad] = np.inf
        else:
            score, prototype = self._score_rows(block, block.usable, raw)
        # The ids can be views of a mapped file too, and must outlast it.
        ids = block.index, block.group, block.label
        index, group, label = (None if column is None else column.copy() for column in ids)
        rows = Block(block.start, raw, block.usable, index, group, label, block.categories)
        return new_chunk(self.fitted, rows, score, prototype)

    def score_whole(self) -> ScoreChunk:
        """Make one pass, and return all its rows as one chunk that keeps them."""
        chunks = [
            self.make_chunk(block, raw.copy() if raw is block.values else raw)
            for block, raw in self.read(Progress(), "scoring")
        ]
        if not chunks:
            return self.make_chunk(self.scan.table.gather([]))
        score = np.concatenate([chunk.score for chunk in chunks])
        prototype = np.concatenate([chunk.prototype for chunk in chunks])
        return new_chunk(self.fitted, join_blocks(list(map(block_of, chunks))), score, prototype)

    def _score_rows(
        self, block: Block, chosen: np.ndarray | None, raw: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        fitted, table = self.fitted, self.scan.table
        if chosen is None and not fitted.per_group:
            describe = describe_rows(table, block)
            return fitted.detectors[0].score(raw, self.threads, describe, self._enough)

        score, prototype = np.full(len(raw), np.nan), np.full(len(raw), -1)
        rows = np.arange(len(raw)) if chosen is None else np.flatnonzero(chosen)
        tasks = fitted.assign_detectors(block.group, rows)
        if fitted.per_group and block.group is not None and len(rows) and tasks[0][0] == 0:
            first = factorize(block.group[tasks[0][1]])[0][0]
            self._warn(
                f"Groups without a detector of their own, such as {first!r}, use the pooled one."
            )
        outer, inner = _ONE_THREAD, self.threads
        if len(tasks) > MAX_SERIAL_DETECTORS:
            outer, inner = inner, outer

        def score_task(task: tuple[int, np.ndarray]) -> None:
            number, rows = task
            detector, describe = fitted.detectors[number], describe_rows(table, block, rows)
            score[rows], own_numbers = detector.score(raw[rows], inner, describe, self._enough)
            prototype[rows] = own_numbers + fitted.offsets[number]

        outer.map(score_task, tasks)
        return score, prototype

    def _check_ids(self, block: Block) -> None:
        """Warn if the index or the group is not as in training, where that changes scores."""
        fitted, history = self.fitted, self._reader.history
        if history.smoothing and history.clock and block.index is None and len(block.values) > 1:
            self._warn(
                f"The data has no index {fitted.index_name!r}, so its rows are taken to follow "
                "each other at the usual rate; if they do not, fit with temporal=False."
            )
        if history.clock and block.index is not None and fitted.ids is not None:
            self._check_clock(fitted.ids, block.index)
        if block.group is None and fitted.group_name and (fitted.per_group or history.is_kept):
            pooled = ", and scored by the pooled detector" if fitted.per_group else ""
            self._warn(
                f"The data has no group column {fitted.group_name!r}, so its rows are taken for "
                f"one group{pooled}."
            )

    def _check_clock(self, trained: np.ndarray, given: np.ndarray) -> None:
        """Warn of numbers in place of times, or the reverse, since their steps do not compare."""
        had_times = trained.dtype.kind == "M"
        if had_times == (given.dtype.kind == "M"):
            return
        clock = read_clock(given)
        if clock is not None and not np.isnan(clock).all():
            then, now = ("times", "numbers") if had_times else ("numbers", "times")
            self._warn(
                f"The index {self.fitted.index_name!r} held {then} in training but holds {now} "
                f"here, so each row is judged without its past; give {then}."
            )

    def _warn(self, message: str) -> None:
        if not self.quiet:
            self.quiet = True
            warn(message)


def score_chunks(
    fitted: Fitted,
    scan: Scan,
    threads: Threads,
    progress: Progress,
    labels_only: bool = False,
    monitor: "Monitor | None" = None,
    is_live: bool = False,
) -> Iterator[ScoreChunk]:
    """Score every block of one pass, going on from the histories in any `monitor`.

    `BlockScorer` explains `labels_only` and `is_live`.
    """
    reader = monitor._reader if monitor else None
    scorer = BlockScorer(fitted, scan, threads, labels_only=labels_only, reader=reader)
    for block, raw in scorer.read(progress, "scoring", is_live):
        chunk = scorer.make_chunk(block, raw)
        yield chunk
        chunk._block = None


def score_all(
    fitted: Fitted,
    convert: Convert,
    data: Any,
    memory: str | float,
    threads: int | None,
    progress: ProgressOption = None,
) -> Any:
    """Return `convert(scores)` for all rows of `data` as one array, lazily for a dask array."""
    if type(data) is np.ndarray:
        if data.size <= MAX_SMALL_ARRAY and memory == DEFAULT_MEMORY and not progress:
            rows = data[None] if data.ndim == 1 else data
            if _are_raw_features(fitted, rows):
                return convert(_score_small_array(fitted, rows, threads))
    # Whoever holds a dask array has imported its module, which is slow to load.
    elif isinstance(data, getattr(sys.modules.get("dask.array"), "Array", ())):
        return _score_dask_array(fitted, convert, data, memory, threads)

    table, no_results = fitted.open(data), convert(np.empty(0))
    scan = Scan.within(table, parse_memory(memory), "scoring")
    labels_only = convert == fitted.label
    chunks = score_chunks(fitted, scan, Threads(threads), Progress(progress), labels_only)
    if table.known_rows is None:
        return np.concatenate([no_results, *(convert(chunk.score) for chunk in chunks)])
    results = np.empty(table.known_rows, no_results.dtype)
    for chunk in chunks:
        results[chunk.start : chunk.start + len(chunk)] = convert(chunk.score)
    return results


def _are_raw_features(fitted: Fitted, rows: np.ndarray) -> bool:
    """Tell whether an array can be scored as it is. Any other goes through a table's checks."""
    dtype, spec = rows.dtype, fitted.spec
    if rows.shape[1:] != fitted.detectors[0].raw.shape[1:] or rows.shape[1] != spec.width:
        return False
    if spec.na_values or spec.channel_axis is not None or fitted.per_group:
        return False
    if dtype.char not in "fd":
        return dtype.kind in "iub" and dtype.itemsize < 8
    return b"\0" not in np.isfinite(rows).tobytes()  # quicker than all(), on a single row


def _score_small_array(fitted: Fitted, rows: np.ndarray, threads: int | None) -> np.ndarray:
    """Score with as few steps as can be, since each one shows in the time for a single row."""
    detector = fitted.detectors[0]
    pool = _ONE_THREAD if threads is None and len(rows) == 1 else Threads(threads)
    preprocessor = detector.preprocessor
    keeps_rows = preprocessor.encoding is None and preprocessor.transform.is_identity
    if keeps_rows and rows.dtype is _FLOAT32 and rows.flags.carray:
        return detector.scorer.min_score(rows, pool)[0]
    return detector.score(rows, pool)[0]


def _score_dask_array(
    fitted: Fitted, convert: Convert, array: Any, memory: str | float, threads: int | None
) -> Any:
    """Return a lazy dask array of `convert(scores)`, with the same row chunks as `array`."""
    import dask

    if fitted.preprocessor.history.is_kept:
        raise InputError(
            "With rolling or temporal, a score depends on the rows before it, so the blocks of a "
            "dask array cannot be scored apart; give open_table(array) to score them in order."
        )
    if array.ndim == 1:
        is_one_row = fitted.width > 1 and array.shape == (fitted.width,)
        array = array[None] if is_one_row else array[:, None]
    width = math.prod(array.shape[1:])
    if width not in (len(fitted.column_names), fitted.spec.file_width):
        raise InputError(
            f"The model has {fitted.width} columns but the dask array has {width}; "
            "give it the columns that the model was made from."
        )
    # The scheduler already runs a task on every core.
    threads = Threads(1 if threads is None else threads).count
    score = partial(score_all, fitted, convert, memory=parse_memory(memory), threads=threads)
    trailing = list(range(1, array.ndim))
    return array.rechunk(dict.fromkeys(trailing, -1)).map_blocks(
        _score_dask_block,
        # As a node of its own, the model is sent to each worker once, not with every task.
        dask.delayed(score, traverse=False),
        drop_axis=trailing,
        meta=convert(np.empty(0)),
    )


def _score_dask_block(rows: np.ndarray, score: Convert, block_info: Any = None) -> np.ndarray:
    try:
        return score(rows.reshape(len(rows), math.prod(rows.shape[1:])))
    except InputError as error:
        start, block = block_info[0]["array-location"][0][0], block_info[0]["chunk-location"][0]
        where = "" if math.isnan(start) else f" (its row 0 is row {start} of the whole)"
        raise InputError(f"In block {block} of the dask array{where}: {error}") from None
