"""Judging a model on labelled rows, as a classifier and as a source of incidents."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdd_stream.audit.faults import TimedFaults
from pdd_stream.audit.labels import Labels
from pdd_stream.audit.ranking import Ranking
from pdd_stream.features.time_order import OrderWatch
from pdd_stream.model import Model
from pdd_stream.model.alarms.gaps import Gap, GapOption
from pdd_stream.model.alarms.spells import GroupedRows, Spells, Summarise
from pdd_stream.model.reading import Reading
from pdd_stream.model.scoring import score_chunks
from pdd_stream.runtime.budget import MEGABYTE, parse_memory
from pdd_stream.runtime.errors import warn
from pdd_stream.runtime.options import DEFAULT_MEMORY
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.runtime.sorting import SORTER_BYTES
from pdd_stream.runtime.threads import Threads
from pdd_stream.tables import no_rows_error

LEAST_BYTES = 2 * SORTER_BYTES + 4 * MEGABYTE


@dataclass(frozen=True)
class Evaluation:
    """How a model did on labelled rows. A figure that needs rows of a missing kind is NaN.

    Attributes:
        auroc, average_precision: of the scores, as scikit-learn defines them.
        false_alarm_rate, detection_rate: the shares of normal and of fault rows that are alarms.
        faults, faults_caught: the unbroken runs of a group's fault rows, and those with an alarm.
        incidents, false_incidents: as `Model.incidents` finds them, and those with no alarm on a
            fault row.
        rows, fault_rows, skipped: the rows scored, the faults among them, and the rest.
        ranking_error: the most by which `auroc` and `average_precision` are off; 0 unless there
            were more distinct scores than fit in memory.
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


class Evaluator:
    """Gathers an `Evaluation` from consecutive rows, in `memory` bytes of at least `LEAST_BYTES`.

    The rows may be scored by several models, if each one's scores are divided by its threshold.
    """

    def __init__(self, gap: Gap, memory: int = 256 * MEGABYTE, images: bool = False) -> None:
        self._ranking = Ranking(max(memory, LEAST_BYTES) - 2 * SORTER_BYTES)
        self._incidents = Spells(gap, operator.or_)
        self._faults: TimedFaults | Spells = (
            TimedFaults(gap.size) if gap.timed else Spells(gap if images else Gap(1), operator.or_)
        )
        self._order = OrderWatch("a gap in rows")
        # Scored rows, by whether they are faults and whether they are alarms.
        self._counts, self._skipped = np.zeros((2, 2), np.int64), 0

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
        self._skipped += len(score) - int(np.count_nonzero(scored))
        self._counts += np.bincount((2 * fault + alarm)[scored], minlength=4).reshape(2, 2)
        self._ranking.add(score[scored], fault[scored])
        rows = GroupedRows.of(scored, group, index)
        self._incidents.add(rows, alarm, _has_any(fault))
        if isinstance(self._faults, TimedFaults):
            self._faults.add(rows, fault, alarm)
        else:
            self._order.see(index, group)
            self._faults.add(rows, fault, _has_any(alarm))

    def result(self) -> Evaluation:
        quality = self._ranking.quality()
        (quiet, false), (missed, found) = self._counts.tolist()
        (faults, caught), (incidents, real) = _count(self._faults), _count(self._incidents)
        return Evaluation(
            auroc=quality.auroc,
            average_precision=quality.average_precision,
            false_alarm_rate=false / (quiet + false) if quiet + false else math.nan,
            detection_rate=found / (missed + found) if missed + found else math.nan,
            faults=faults,
            faults_caught=caught,
            incidents=incidents,
            false_incidents=incidents - real,
            rows=quiet + false + missed + found,
            fault_rows=missed + found,
            skipped=self._skipped,
            ranking_error=quality.error,
        )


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
    """Score `data` in one pass, and compare the alarms with the labels.

    Args:
        label: a column of `data`, or an array with a value for each row. Nonzero is a fault.
        gap: joins alarms into incidents, as in `Model.incidents`. If it is a time, faults
            follow the index and not the order of the rows, and a longer silence ends one.
    """
    budget, pool, labels = parse_memory(memory), Threads(threads), Labels(model, data, label)
    table = labels.table
    reserved = LEAST_BYTES + max(budget - LEAST_BYTES - Reading.least_memory(table), 0) * 2 // 3
    images = table.recipe.channel_axis is not None
    evaluator = Evaluator(Gap.for_table(gap, table), reserved, images)
    reading = Reading.within(table, budget, "evaluating", reserved)
    for chunk in score_chunks(model, reading, pool, Progress(progress)):
        evaluator.add(chunk.score, chunk.label < 0, labels.faults(chunk), chunk.group, chunk.index)
    result = evaluator.result()
    labels.check_length(result.rows + result.skipped)
    if not result.rows:
        raise no_rows_error(table)
    if result.fault_rows == result.rows:
        warn("Every label is nonzero, so every row counts as a fault; label normal rows 0.")
    return result


def _has_any(mask: np.ndarray) -> Summarise:
    return lambda rows, firsts: np.logical_or.reduceat(mask[rows], firsts).tolist()


def _count(spells: Iterable[bool]) -> tuple[int, int]:
    """How many spells there are, and how many of them are marked."""
    counts = [0, 0]
    for marked in spells:
        counts[marked] += 1
    return sum(counts), counts[True]
