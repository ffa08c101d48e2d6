"""`evaluate`: judging a model on labelled rows, as a classifier and as a source of incidents."""

import math
import operator
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdd_stream.model import Model, ScoreChunk
from pdd_stream.model.fitted import as_fitted
from pdd_stream.model.intervals import (
    Gap,
    GapOption,
    GroupedRows,
    IntervalJoiner,
    OrderChecker,
    Summarise,
)
from pdd_stream.model.scoring import Scan, block_of, score_chunks
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.memory import MEGABYTE
from pdd_stream.runtime.parameters import DEFAULT_MEMORY
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.sorting import SORTER_BYTES
from pdd_stream.tables import TableReader, no_rows_error
from pdd_stream.tables.ids import factorize

MIN_EVALUATOR_BYTES = 2 * SORTER_BYTES + 4 * MEGABYTE
# What one distinct score takes at the worst moment, which is while the counts are merged.
BYTES_PER_SCORE = 72
_TRUTH_WORDS = {"False": "0", "True": "1"}


@dataclass(frozen=True)
class Evaluation:
    """Detection metrics: how a model did on labelled rows, as `evaluate` returns them.

    A figure is NaN if it needs rows of a kind that the data lacks.

    Attributes
    ----------
    auroc, average_precision : float
        How well the scores rank faults above normal rows, as scikit-learn defines these.
    false_alarm_rate, detection_rate : float
        The shares of the normal rows and of the fault rows that are alarms.
    faults, faults_caught : int
        The unbroken runs of a group's fault rows, and those with at least one alarm.
    incidents, false_incidents : int
        The incidents as `Model.incidents` finds them, and those with no alarm on a fault row.
    rows, fault_rows, skipped : int
        The rows that were scored, the faults among them, and the rows that were not scored.
    ranking_error : float
        The most by which `auroc` and `average_precision` are off. It is 0 unless there were more
        distinct scores than fit in memory.

    Examples
    --------
    >>> import numpy as np
    >>> import pdd_stream as ps
    >>> model = ps.fit(np.random.default_rng(0).normal(size=(2000, 2)))
    >>> result = ps.evaluate(model, [[0, 0], [9, 9], [0, 1], [1, 0]], label=[0, 1, 1, 0])
    >>> result.detection_rate, result.faults, result.faults_caught
    (0.5, 1, 1)
    """

    auroc: float
    average_precision: float
    false_alarm_rate: float
    detection_rate: float
    faults: int
    faults_caught: int
    incidents: int
    false_incidents: int
    rows: int
    fault_rows: int
    skipped: int
    ranking_error: float


def evaluate(
    model: Model,
    data: Any,
    label: Any = "fault",
    *,
    gap: GapOption = None,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> Evaluation:
    """Model evaluation: judge a model on labelled rows, as a classifier and by its incidents.

    The data is read once and may be larger than memory. Rows that the model was made from score
    lower than new ones, so they make it look better than it is. One long false alarm counts as one
    incident, so read `false_alarm_rate` beside `false_incidents`.

    Parameters
    ----------
    model : Model
        The model to judge.
    data : table
        The rows to score: anything that `open_table` takes.
    label : str, int or array, default "fault"
        A column of `data`, or an array with a value for each row or image. Zero or false marks a
        normal row, and any other number a fault.
    gap : int or str, optional
        Joins alarms into incidents, as in `Model.incidents`. If it is a time, faults follow the
        index and not the order of the rows, and a longer silence ends one.
    memory, threads, progress
        As in `Model.anomaly_score`.

    Returns
    -------
    Evaluation

    Raises
    ------
    InputError
        If the model learned from the label column, if a scored row has no clear label, or if there
        are no rows to score.

    Examples
    --------
    >>> import numpy as np
    >>> import pdd_stream as ps
    >>> model = ps.fit(np.random.default_rng(0).normal(size=(2000, 2)))
    >>> result = ps.evaluate(model, [[0, 0], [9, 9], [0, 1]], label=[0, 1, 0])
    >>> result.auroc, result.false_alarm_rate
    (1.0, 0.0)
    """
    run, fitted = Run(memory, threads, progress), as_fitted(model)
    if isinstance(label, str | int | np.integer):
        label = label if isinstance(label, str) else int(label)
        check_unlearned(model, label)
        table, labels = fitted.open(data, label=label), None
    else:
        table = fitted.open(data)
        labels = _flatten_labels(np.asanyarray(label), table)
        _check_length(labels, table.known_rows)

    spare = max(run.memory - MIN_EVALUATOR_BYTES - Scan.min_memory(table), 0)
    reserved = MIN_EVALUATOR_BYTES + spare * 2 // 3
    evaluator = Evaluator(Gap.for_table(gap, table), reserved, table.spec.channel_axis is not None)
    scan = Scan.within(table, run.memory, "evaluating", reserved)
    for chunk in score_chunks(fitted, scan, run.threads, run.progress):
        faults = mark_faults(table, chunk, labels)
        evaluator.add(chunk.score, chunk.label < 0, faults, chunk.group, chunk.index)

    result = evaluator.result()
    _check_length(labels, result.rows + result.skipped)
    if not result.rows:
        raise no_rows_error(table)
    if result.fault_rows == result.rows:
        warn("Every label is nonzero, so every row counts as a fault; label normal rows 0.")
    return result


def check_unlearned(model: Model, label: str | int) -> None:
    """Refuse a label column that the model has among its features."""
    spec = as_fitted(model).spec
    # Without the file's width, the places of unnamed features are only their order.
    placed = spec.names is not None or spec.file_width is not None
    if placed and str(label) in map(str, (*spec.columns, *spec.categories)):
        raise InputError(
            f"The model learned from the column {label!r}, so that cannot judge it; make the "
            "model again with this column excluded."
        )


def _flatten_labels(labels: np.ndarray, table: TableReader) -> np.ndarray:
    """Return a label for each row. Feature maps may come with a mask or a label for each image."""
    if labels.ndim != 1 and labels.shape[1:] != (1,) and table.spec.channel_axis is None:
        raise InputError("label must name a column, or be an array with a value for each row.")
    sources = [shard.source for shard in table.shards if shard.source.images]
    images = np.array([source.images for source in sources])
    if sources and table.known_rows and labels.size == images.sum():
        rows = np.array([source.rows for source in sources])
        return labels.repeat(np.repeat(rows // images, images))
    return labels.reshape(-1)


def _check_length(labels: np.ndarray | None, rows: int | None, is_whole: bool = True) -> None:
    """Refuse an array of labels that does not fit `rows`: the whole input, or else its start."""
    if labels is None or rows is None:
        return
    if len(labels) < rows or (is_whole and len(labels) > rows):
        raise InputError(
            f"There are {len(labels):,} labels for {'' if is_whole else 'at least '}{rows:,} rows; "
            "give one for each row, skipped or not."
        )


def mark_faults(
    table: TableReader, chunk: ScoreChunk, labels: np.ndarray | None = None
) -> np.ndarray:
    """Return the mask of a chunk's scored rows whose label is not zero. Each must have a clear one.

    The labels are in the table's label column, unless an array has those of all its rows.
    """
    _check_length(labels, chunk.start + len(chunk), is_whole=False)
    own = block_of(chunk).label if labels is None else labels[chunk.start :][: len(chunk)]
    if own is None:
        raise InputError(f"From {table.describe_row(chunk.start)} on, there is no label.")
    if np.ma.isMaskedArray(own):
        own = np.where(np.ma.getmaskarray(own), None, own)  # type: ignore
    numbers = own
    if own.dtype.kind not in "biuf":
        texts, codes = factorize(own)
        numbers = np.array([_parse_label(text) for text in texts])[codes]
    unclear = (chunk.label != 0) & np.isnan(numbers)
    if unclear.any():
        row = int(unclear.argmax())
        (text,), _ = factorize(own[row : row + 1])
        raise InputError(
            f"The label of {table.describe_row(chunk.start + row)} is "
            f"{repr(text[:50]) if text else 'blank'}; write 0 or false for a normal row and 1 or "
            "true for a fault, or leave the row out with where."
        )
    return (chunk.label != 0) & (numbers != 0)


def _parse_label(text: str) -> float:
    try:
        return float(_TRUTH_WORDS.get(text, text))
    except ValueError:
        return np.nan


class Evaluator:
    """Gathers an `Evaluation` from consecutive rows, within `memory` bytes.

    The rows may be scored by several models, if each one's scores are divided by its threshold.
    """

    def __init__(self, gap: Gap, memory: int = 256 * MEGABYTE, images: bool = False) -> None:
        self._ranking = Ranking(max(memory, MIN_EVALUATOR_BYTES) - 2 * SORTER_BYTES)
        self._incidents = IntervalJoiner(gap, operator.or_)
        # A normal row ends a fault, but all the fault rows of an image are one fault.
        self._faults = IntervalJoiner(gap, operator.or_, unbroken=gap.timed or not images)
        self._order = OrderChecker("a gap in rows")
        # Scored rows, by whether they are faults and whether they are alarms.
        self._counts = np.zeros((2, 2), np.int64)
        self._skipped = 0

    def add(
        self,
        score: np.ndarray,
        alarm: np.ndarray,
        fault: np.ndarray,
        group: np.ndarray | None = None,
        index: np.ndarray | None = None,
    ) -> None:
        """Take the next rows: their scores (NaN if skipped), two masks, and their ids."""
        scored = ~np.isnan(score)
        self._skipped += int(np.count_nonzero(~scored))
        self._counts += np.bincount((2 * fault + alarm)[scored], minlength=4).reshape(2, 2)
        self._ranking.add(score[scored], fault[scored])
        rows = GroupedRows.of(scored, group, index)
        self._incidents.add(rows, alarm, _has_any(fault))
        self._faults.add(rows, fault, _has_any(alarm))
        if not self._faults.gap.timed:
            self._order.check(index, group)

    def result(self) -> Evaluation:
        """Return the figures for all the rows so far."""
        auroc, average_precision, ranking_error = self._ranking.measure()
        (quiet, false), (missed, found) = self._counts.tolist()
        # A fault is True if it has an alarm, and an incident if it has a fault row.
        faults, incidents = Counter(self._faults), Counter(self._incidents)
        return Evaluation(
            auroc=auroc,
            average_precision=average_precision,
            false_alarm_rate=false / (quiet + false) if quiet + false else math.nan,
            detection_rate=found / (missed + found) if missed + found else math.nan,
            faults=faults.total(),
            faults_caught=faults[True],
            incidents=incidents.total(),
            false_incidents=incidents[False],
            rows=quiet + false + missed + found,
            fault_rows=missed + found,
            skipped=self._skipped,
            ranking_error=ranking_error,
        )


def _has_any(mask: np.ndarray) -> Summarise:
    """Return a function that says of each piece of an interval whether `mask` marks a row of it."""
    return lambda rows, firsts: np.logical_or.reduceat(mask[rows], firsts).tolist()


class Ranking:
    """Counts the normal and the faulty rows at each distinct score.

    When there are too many, scores lose their last bits until few enough differ. That makes
    near neighbours tie, so the error can be bounded from the counts themselves.
    """

    def __init__(self, memory: int) -> None:
        self._max_keys = max(memory // BYTES_PER_SCORE * 2 // 3, 16)
        self._dropped_bits = self._n_pending = 0
        # For normal rows and for faults: ascending keys, and how many rows have each.
        self._keys = [np.empty(0, np.int64), np.empty(0, np.int64)]
        self._counts = [np.empty(0, np.int64), np.empty(0, np.int64)]
        self._pending: list[list[np.ndarray]] = [[], []]

    def add(self, score: np.ndarray, fault: np.ndarray) -> None:
        """Take scores that are neither negative nor NaN, and the mask of the faults."""
        keys = np.abs(score, dtype=np.float64).view(np.int64)  # such floats sort as their bits do
        self._pending[0].append(keys[~fault])
        self._pending[1].append(keys[fault])
        self._n_pending += len(keys) + 32  # an array's own overhead, counted in keys
        if self._n_pending > self._max_keys // 2:
            self._merge()

    def measure(self) -> tuple[float, float, float]:
        """Return AUROC and average precision, or NaN if undefined, and a bound on their errors."""
        self._merge()
        normals, faults = (int(counts.sum()) for counts in self._counts)
        if not faults or not normals:
            return np.nan, 1.0 if faults else np.nan, 0.0
        # At each score that a fault has: the rows of each kind that score as much, or more.
        here = self._counts[1].astype(float)
        found = np.cumsum(here[::-1])[::-1]
        below = np.append(0, np.cumsum(self._counts[0]))
        false = normals - below[np.searchsorted(self._keys[0], self._keys[1])]
        above = normals - below[np.searchsorted(self._keys[0], self._keys[1], "right")]
        del below
        tied = (here * (false - above)).sum() / 2 / faults / normals
        auroc = (here * (normals - false)).sum() / faults / normals + tied
        precision = (here * found / (found + false)).sum() / faults
        # Tied rows may really have been in any order: all the faults first, or all last.
        best = (here * found / (found + above)).sum() / faults
        found -= here - 1
        worst = (here * found / (found + false)).sum() / faults
        error = max(tied, best - precision, precision - worst) if self._dropped_bits else 0
        return float(auroc), float(precision), float(error)

    def _merge(self) -> None:
        for kind, pending in enumerate(self._pending):
            if pending:
                new = np.concatenate(pending) >> self._dropped_bits
                pending.clear()
                new.sort()
                places = np.searchsorted(self._keys[kind], new)
                self._keys[kind] = np.insert(self._keys[kind], places, new)
                self._counts[kind] = np.insert(self._counts[kind], places, 1)
                del new, places
                self._join_equals(kind)
        self._n_pending = 0
        while sum(map(len, self._keys)) > self._max_keys:
            self._dropped_bits += 1
            for kind, keys in enumerate(self._keys):
                keys >>= 1
                self._join_equals(kind)

    def _join_equals(self, kind: int) -> None:
        keys = self._keys[kind]
        differs = keys[1:] != keys[:-1]
        if not differs.all():
            firsts = np.flatnonzero(np.append(True, differs))
            self._keys[kind] = keys[firsts]
            self._counts[kind] = np.add.reduceat(self._counts[kind], firsts)
