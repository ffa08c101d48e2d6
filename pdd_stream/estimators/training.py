"""The first and last steps of `condense`, for the detectors that do their own work in between.

They hold rows out, fit the scale and set the threshold, so the shared parameters mean the same in
every class.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pdd_stream.model.calibration import Calibration
from pdd_stream.runtime.defaults import DEFAULT_RATE
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.plan import Plan
from pdd_stream.runtime.run import Run, blocks_of
from pdd_stream.search.rows import TrainingRows, position_array
from pdd_stream.search.transform import Transform, skip_zero_rows
from pdd_stream.tables import TableReader, no_rows_error
from pdd_stream.tables.cache import materialize
from pdd_stream.training.calibration import (
    PointScorer,
    calibrate_scores,
    open_calibration_rows,
    score_rows_at,
    score_table,
)
from pdd_stream.training.checks import check_columns
from pdd_stream.training.options import CondenseOptions
from pdd_stream.training.passes import TrainingData
from pdd_stream.training.sampling import sample_rows
from pdd_stream.training.scaling import fit_transform
from pdd_stream.training.split import Split, split_rows

# Of a small table, a tenth may be held out to choose theta and a fifth to set the threshold.
MIN_TRAINING_SHARE = 0.7
# On a small table the default rate is raised to stand for this many rows. A training row is its own
# neighbour, so at 1% `fit_predict` would often reject none, which scikit-learn's checks forbid.
MIN_EXPECTED_ALARMS = 10


@dataclass(frozen=True, eq=False)
class Training:
    """The training rows of one fit, and the rows that will set its threshold."""

    rows: TrainingRows
    options: CondenseOptions
    split: Split
    calibration_rows: TableReader | None
    run: Run

    @property
    def plan(self) -> Plan:
        return Plan(self.run.memory, self.rows.table.width)

    def read_blocks(self, phase: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the training points with their positions, in one pass. No block is empty."""
        with self.run.progress.phase(phase, len(self.rows.span)) as reach:
            for span in blocks_of(self.rows.span, self.plan.block_rows):
                points, positions = self.rows.read(span)
                if len(points):
                    yield points, position_array(positions, len(points))
                reach(span.stop)

    def count_rows(self) -> int:
        """Count the training rows, and check them, in one pass."""
        return sum(len(points) for points, _ in self.read_blocks("checking the rows"))

    def choose_threshold(
        self, make_scorer: Callable[[], PointScorer], refit: Callable[["Training"], PointScorer]
    ) -> tuple[float, float | None]:
        """Return the threshold and its false-alarm rate: the theta given, or a calibrated one."""
        if self.options.theta is not None:
            return self.options.theta, None
        calibration = self.calibrate(make_scorer(), refit)
        return calibration.threshold(), calibration.false_alarm_rate

    def calibrate(
        self, score: PointScorer, refit: Callable[["Training"], PointScorer]
    ) -> Calibration:
        """Calibrate `score`, a detector of all the training rows, on rows that it has not seen.

        A small table has none to spare. There each fold is scored by the detector that `refit`
        makes from the other folds.
        """
        rows, options, run, kind = self.rows, self.options, self.run, self.split.kind
        if self.calibration_rows is not None:
            scores = score_table(self.calibration_rows, rows.transform, score, options.rate, run)
            kind = "separate"
        elif self.split.folds:
            pieces = []
            for fold in self.split.folds:
                others = replace(self, rows=replace(rows, held_out=fold.held_out), split=fold)
                pieces.append(score_rows_at(rows, fold.for_threshold, refit(others), run))
            scores = np.concatenate(pieces)
        else:
            scores = score_rows_at(rows, self.split.for_threshold, score, run)
        return calibrate_scores(scores, options, kind, run)


@contextmanager
def start_training(
    table: TableReader, given: dict[str, Any], for_theta: bool = False
) -> Iterator[Training]:
    """Hold rows out and fit the scale, as the options `given` to an estimator ask.

    Rows are held out `for_theta` only where theta is not simply the threshold.
    """
    options = CondenseOptions.of(given)
    with Run(given["memory"], given["threads"], given["progress"], given["workdir"]) as run:
        table = skip_zero_rows(materialize(table, run), options.unfitted_transform)
        options = replace(options, k=limit_k(table, options, run.memory))
        options = _raise_default_rate(table, options, run.memory)
        calibration_rows = open_calibration_rows(given["calibration"], table, options, run)
        split, transform = Split(), Transform(options.metric)
        if options.theta is None or options.scaling:
            data = TrainingData((table,), run)
            sample = sample_rows(data, options)
            counters = check_columns(data, options, sample.rows)
            if options.theta is None:
                split = split_rows(data, options, sample.rows, sample.total, for_theta=for_theta)
            transform = fit_transform(data, options, sample, split, counters)
            del sample  # the work that follows needs its memory
        rows = TrainingRows(table, transform, split.held_out)
        yield Training(rows, options, split, calibration_rows, run)
        run.check_inputs()


def limit_k(table: TableReader, options: CondenseOptions, memory: int) -> int | None:
    """Return k, lowered with a warning if the table is too small for it.

    The verbs would refuse such a table, but cross-validation makes them without asking.
    """
    rows = count_usable_rows(table, 2 * (options.k or 1), memory)
    if not rows:
        raise no_rows_error(table)
    if options.theta is None and options.calibration != "separate" and rows == 1:
        raise InputError("No threshold can be chosen with n_samples=1; give theta.")
    if options.theta is None:
        rows = max(int(MIN_TRAINING_SHARE * rows), 1)
    if options.k is None or options.k <= rows:
        return options.k
    warn(f"k is {options.k:,} but only {rows:,} rows are left to train on, so k is lowered.")
    return rows


def default_rate(rows: int) -> float:
    """Return the false-alarm rate for a table of this size, when the user asks for none."""
    return min(max(DEFAULT_RATE, MIN_EXPECTED_ALARMS / rows), 0.5)


def _raise_default_rate(
    table: TableReader, options: CondenseOptions, memory: int
) -> CondenseOptions:
    if options.theta is not None or options.false_alarm_rate or options.calibration == "separate":
        return options
    rows = count_usable_rows(table, round(MIN_EXPECTED_ALARMS / DEFAULT_RATE), memory)
    rate = default_rate(rows)
    if rate > DEFAULT_RATE:
        warn(
            f"With only {rows:,} rows the threshold is set for {rate:.1%} false alarms, not "
            f"{DEFAULT_RATE:.0%}; give false_alarm_rate or theta to choose."
        )
    return replace(options, false_alarm_rate=rate)


def count_usable_rows(table: TableReader, enough: int, memory: int) -> int:
    """Count no further than `enough`, so that a large table costs next to nothing."""
    plan, rows = Plan(memory, table.width), 0
    reader_bytes = max(plan.reader_bytes, table.min_memory)
    # Tiny blocks would be slow where many rows are filtered out.
    for block in table.blocks(max(min(max(enough, 1000), plan.block_rows), 1), reader_bytes):
        rows += len(block.values) if block.usable is None else int(block.usable.sum())
        if rows >= enough:
            break
    return rows
