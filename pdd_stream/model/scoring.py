"""Scoring a table block by block within a budget, a small array directly, or a dask array."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from pdd_stream.model.explanation import Explanation, explain_rows, find_outside_conditions
from pdd_stream.model.history import RawFeatureReader, read_clock
from pdd_stream.model.preprocessing import Describe, group_rows
from pdd_stream.runtime.defaults import DEFAULT_MEMORY
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.memory import MEGABYTE, Budget, parse_memory
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.search.transform import skip_zero_rows
from pdd_stream.tables import Block, TableReader, as_table
from pdd_stream.tables.ids import coded

if TYPE_CHECKING:
    from pdd_stream.model.model import Model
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


def open_for_model(model: "Model", data: Any, **options: Any) -> TableReader:
    """Open `data` as the model's training data was read, except where `options` say otherwise."""
    return skip_zero_rows(as_table(data, like=model._spec, **options), model._transform)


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


def same_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Tell whether each pair of rows is equal, taking two missing values as equal."""
    return ((first == second) | ((first != first) & (second != second))).all(axis=1)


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
    _model: "Model" = field(repr=False)
    _raw_or_none: np.ndarray | None = field(default=None, repr=False)
    # The text of the rows' categories, and the table's label column.
    _categories: np.ndarray | None = field(default=None, repr=False)
    _truth: np.ndarray | None = field(default=None, repr=False)
    _p_value: np.ndarray | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.score)

    @property
    def values(self) -> np.ndarray:
        """The rows' numbers as read, with their columns in the model's order."""
        return self._raw[:, : self._model._width]

    @property
    def p_value(self) -> np.ndarray | None:
        """The p-value of each row, or None if the model is not calibrated."""
        # Looking these up can cost as much as scoring, so it waits until someone asks.
        if self._p_value is None and self._model._calibration is not None:
            self._p_value = self._model._calibration.p_value(self.score)
        return self._p_value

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
        raw, texts = self._raw[rows], None if self._categories is None else self._categories[rows]
        return explain_rows(self._model, raw, self.score[rows], self.prototype[rows], texts)

    @property
    def _raw(self) -> np.ndarray:
        """The raw features of the rows."""
        if self._raw_or_none is None:
            raise InputError(
                "This chunk's rows are gone; use values or explain before taking the next chunk."
            )
        return self._raw_or_none

    def _without_novelty(self) -> np.ndarray:
        """Return the scores without the distance that was added for novel cells."""
        scores, numbers = self.score.copy(), self._model._detector_of(self.prototype)
        for number, rows in group_rows(numbers):
            detector = self._model._detectors[number]
            if number < 0 or detector.preprocessor.novelty is None:
                continue
            distance = detector.preprocessor.novelty.distance / detector.unit
            rows = rows[scores[rows] >= distance]
            cells = detector.preprocessor.find_novel(self._raw[rows])
            novel, counts = np.unique(rows[cells.rows], return_counts=True)
            scores[novel] = np.sqrt(np.maximum(scores[novel] ** 2 - counts * distance**2, 0))
        return scores

    def _arrays(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def _slice(self, start: int, stop: int) -> "ScoreChunk":
        """Return a view of consecutive rows, which keeps them when this chunk lets them go."""
        arrays = {name: array[start:stop] for name, array in self._arrays().items()}
        return replace(self, start=self.start + start, **arrays)


class BlockScorer:
    """Scores the blocks of one pass over a table, which must come in order.

    Args:
        quiet: whether to keep silent about rows that have no detector of their own.
        enough: a score at which the search for a row may stop; see `Scorer`.
        reader: one that holds the histories of earlier rows.
    """

    def __init__(
        self,
        model: "Model",
        scan: Scan,
        threads: Threads,
        quiet: bool = False,
        enough: float = -np.inf,
        reader: RawFeatureReader | None = None,
    ) -> None:
        self.model, self.scan, self.table = model, scan, scan.table
        self.threads, self.enough, self.reader = threads, enough, reader or new_reader(model)
        self.reader.memory = scan.spare
        self.per_group, self.has_warned = model._metadata.per_group, quiet

    def read(
        self, progress: Progress, phase: str, is_live: bool = False
    ) -> Iterator[tuple[Block, np.ndarray]]:
        """Make one pass, yielding each block with its raw features.

        Rows are put in time order, unless they are live and come from an iterator.
        """
        may_wait = not (is_live and self.table.one_shot)
        return self.reader.read_all(self.scan.blocks(progress, phase), may_wait)

    def score(
        self, block: Block, chosen: np.ndarray | None, raw: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the raw features, the scores and the deciding prototypes of a block's rows.

        Rows outside the mask `chosen` get NaN and -1; None chooses all. If the table keeps its bad
        rows instead of refusing them, those get infinity and -1.
        """
        raw = self.reader.read(block) if raw is None else raw
        if self.table.options.bad_rows != "keep":
            return raw, *self._score_rows(block, chosen, raw)
        is_bad = np.asarray(self.model._preprocessor.find_unscorable(block.values).any(axis=1))
        chosen = np.ones(len(is_bad), bool) if chosen is None else chosen
        score, prototype = self._score_rows(block, chosen & ~is_bad, raw)
        score[chosen & is_bad] = np.inf
        return raw, score, prototype

    def make_chunk(self, block: Block, raw: np.ndarray) -> ScoreChunk:
        """Score the usable rows of a block."""
        model, (_, score, prototype) = self.model, self.score(block, block.usable, raw)
        # These columns can be views of a mapped file too, and must outlast it.
        index, group, truth = (
            None if column is None else column.copy()
            for column in (block.index, block.group, block.label)
        )
        return ScoreChunk(
            start=block.start,
            score=score,
            label=model._label(score),
            prototype=prototype,
            index=index,
            group=group,
            pooled=model._detector_of(prototype) == 0 if self.per_group else None,
            outside_conditions=find_outside_conditions(model, raw, prototype),
            _model=model,
            _raw_or_none=raw,
            _categories=block.categories,
            _truth=truth,
        )

    def _score_rows(
        self, block: Block, chosen: np.ndarray | None, raw: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        model, history = self.model, self.reader.history
        if history.smoothing and history.clock and block.index is None and len(raw) > 1:
            self._warn_once(
                f"The data has no index {model.index_name!r}, so its rows are taken to follow each "
                "other at the usual rate; if they do not, fit with temporal=False."
            )
        if history.clock and block.index is not None and model.ids is not None:
            self._check_clock(model.ids, block.index)
        if block.group is None and model.group_name and (self.per_group or history.is_kept):
            pooled = ", and scored by the pooled detector" if self.per_group else ""
            self._warn_once(
                f"The data has no group column {model.group_name!r}, so its rows are taken for "
                f"one group{pooled}."
            )
        if chosen is None and not self.per_group:
            describe = describe_rows(self.table, block)
            return model._detectors[0].score(raw, self.threads, describe, self.enough)

        score, prototype = np.full(len(raw), np.nan), np.full(len(raw), -1)
        tasks = self._assign_detectors(block, chosen)
        outer, inner = _ONE_THREAD, self.threads
        if len(tasks) > MAX_SERIAL_DETECTORS:
            outer, inner = inner, outer

        def score_rows(task: tuple[int, np.ndarray]) -> None:
            number, rows = task
            detector, describe = model._detectors[number], describe_rows(self.table, block, rows)
            score[rows], own_numbers = detector.score(raw[rows], inner, describe, self.enough)
            prototype[rows] = own_numbers + model._offsets[number]

        outer.map(score_rows, tasks)
        return score, prototype

    def _assign_detectors(
        self, block: Block, chosen: np.ndarray | None
    ) -> list[tuple[int, np.ndarray]]:
        """Return the number of each detector that is needed, with the rows that it scores."""
        rows = np.arange(len(block.values)) if chosen is None else np.flatnonzero(chosen)
        if not self.per_group or not len(rows) or block.group is None:
            return [(0, rows)]
        names, codes = coded(block.group[rows])
        detectors = np.array([self.model._detector_for(name) for name in names])
        if not detectors.all():
            first = names[detectors.argmin()]
            self._warn_once(
                f"Groups without a detector of their own, such as {first!r}, use the pooled one."
            )
        return [(number, rows[own]) for number, own in group_rows(detectors[codes])]

    def _check_clock(self, trained: np.ndarray, given: np.ndarray) -> None:
        """Warn of numbers in place of times, or the reverse, since their steps do not compare."""
        had_times = trained.dtype.kind == "M"
        if had_times == (given.dtype.kind == "M"):
            return
        clock = read_clock(given)
        if clock is not None and not np.isnan(clock).all():
            then, now = ("times", "numbers") if had_times else ("numbers", "times")
            self._warn_once(
                f"The index {self.model.index_name!r} held {then} in training but holds {now} "
                f"here, so each row is judged without its past; give {then}."
            )

    def _warn_once(self, message: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warn(message)


def new_reader(model: "Model", memory: float = math.inf) -> RawFeatureReader:
    """Return a reader of the model's raw features that has seen no row."""
    return RawFeatureReader(model._preprocessor.history, memory, model._preprocessor.with_group)


def score_chunks(
    model: "Model",
    scan: Scan,
    threads: Threads,
    progress: Progress,
    labels_only: bool = False,
    monitor: "Monitor | None" = None,
    is_live: bool = False,
) -> Iterator[ScoreChunk]:
    """Score every block of one pass, going on from the histories in any `monitor`.

    With `labels_only`, the search stops as soon as a row is accepted. Such a row has the right
    label, but perhaps not its lowest score. For `is_live`, see `BlockScorer.read`.
    """
    enough = model.threshold if labels_only else -np.inf
    scorer = BlockScorer(model, scan, threads, False, enough, monitor._reader if monitor else None)
    for block, raw in scorer.read(progress, "scoring", is_live):
        chunk = scorer.make_chunk(block, raw)
        yield chunk
        chunk._raw_or_none = chunk._categories = None


def score_all(
    model: "Model",
    data: Any,
    convert: Convert,
    memory: str | float,
    threads: int | None,
    progress: ProgressOption,
) -> Any:
    """Return `convert(scores)` for all rows of `data` as one array, lazily for a dask array."""
    # Whoever holds a dask array has imported its module, which is slow to load.
    dask_array = getattr(sys.modules.get("dask.array"), "Array", ())
    if type(data) is not np.ndarray and isinstance(data, dask_array):
        return _score_dask_array(model, data, convert, memory, threads)
    is_small = type(data) is np.ndarray and data.size <= MAX_SMALL_ARRAY
    if is_small and memory == DEFAULT_MEMORY and not progress:
        rows = data[None] if data.ndim == 1 else data
        if _are_raw_features(model, rows):
            return convert(_score_small_array(model, rows, threads))

    table, no_results = open_for_model(model, data), convert(np.empty(0))
    scan = Scan.within(table, parse_memory(memory), "scoring")
    labels_only = convert == model._label
    chunks = score_chunks(model, scan, Threads(threads), Progress(progress), labels_only)
    if table.known_rows is None:
        return np.concatenate([no_results, *(convert(chunk.score) for chunk in chunks)])
    results = np.empty(table.known_rows, no_results.dtype)
    for chunk in chunks:
        results[chunk.start : chunk.start + len(chunk)] = convert(chunk.score)
    return results


def _are_raw_features(model: "Model", rows: np.ndarray) -> bool:
    """Tell whether an array can be scored as it is. Any other goes through a table's checks."""
    dtype, spec = rows.dtype, model._spec
    if rows.shape[1:] != model._detectors[0].raw.shape[1:] or rows.shape[1] != spec.width:
        return False
    if spec.na_values or spec.channel_axis is not None or model._metadata.per_group:
        return False
    if dtype.char not in "fd":
        return dtype.kind in "iub" and dtype.itemsize < 8
    return b"\0" not in np.isfinite(rows).tobytes()  # quicker than all(), on a single row


def _score_small_array(model: "Model", rows: np.ndarray, threads: int | None) -> np.ndarray:
    """Score with as few steps as can be, since each one shows in the time for a single row."""
    detector = model._detectors[0]
    pool = _ONE_THREAD if threads is None and len(rows) == 1 else Threads(threads)
    keeps_rows = detector.preprocessor.encoding is None and model._transform.is_identity
    if keeps_rows and rows.dtype is _FLOAT32 and rows.flags.carray:
        return detector.scorer.min_score(rows, pool)[0]
    return detector.score(rows, pool)[0]


def _score_dask_array(
    model: "Model", array: Any, convert: Convert, memory: str | float, threads: int | None
) -> Any:
    """Return a lazy dask array of `convert(scores)`, with the same row chunks as `array`."""
    import dask

    if model._preprocessor.history.is_kept:
        raise InputError(
            "With rolling or temporal, a score depends on the rows before it, so the blocks of a "
            "dask array cannot be scored apart; give open_table(array) to score them in order."
        )
    if array.ndim == 1:
        is_one_row = model._width > 1 and array.shape == (model._width,)
        array = array[None] if is_one_row else array[:, None]
    width = math.prod(array.shape[1:])
    if width not in (model._width + len(model.category_names), model._spec.file_width):
        raise InputError(
            f"The model has {model._width} columns but the dask array has {width}; "
            "give it the columns that the model was made from."
        )
    # The scheduler already runs a task on every core.
    task_threads = Threads(1 if threads is None else threads).count
    job = _DaskJob(model, convert, parse_memory(memory), task_threads)
    trailing = list(range(1, array.ndim))
    return array.rechunk(dict.fromkeys(trailing, -1)).map_blocks(
        _score_dask_block,
        # As a node of its own, the model is sent to each worker once, not with every task.
        dask.delayed(job, traverse=False),
        drop_axis=trailing,
        meta=convert(np.empty(0)),
    )


class _DaskJob:
    """What every task needs. It is no dataclass, because dask would take that apart."""

    def __init__(self, model: "Model", convert: Convert, memory: int, threads: int) -> None:
        self.model, self.convert, self.memory, self.threads = model, convert, memory, threads


def _score_dask_block(rows: np.ndarray, job: _DaskJob, block_info: Any = None) -> np.ndarray:
    if not len(rows):
        return job.convert(np.empty(0))
    rows = rows.reshape(len(rows), -1)
    try:
        return score_all(job.model, rows, job.convert, job.memory, job.threads, None)
    except InputError as error:
        start, block = block_info[0]["array-location"][0][0], block_info[0]["chunk-location"][0]
        where = "" if math.isnan(start) else f" (its row 0 is row {start} of the whole)"
        raise InputError(f"In block {block} of the dask array{where}: {error}") from None
