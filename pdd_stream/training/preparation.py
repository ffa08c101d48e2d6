"""The steps before and after the choice of prototypes, for `condense` and the estimators.

They take a table of plain numbers that can be read at any row. Before, rows are held out and the
scale is fitted. After, the held-out rows set the threshold.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from pdd_stream.model.calibrating import plan_sampling
from pdd_stream.model.calibration import Calibration, max_rows
from pdd_stream.model.detector import Detector
from pdd_stream.model.fitted import Fitted
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.parallel import slices
from pdd_stream.runtime.plan import Plan
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.search.rows import TrainingRows
from pdd_stream.search.transform import Transform
from pdd_stream.tables import TableReader
from pdd_stream.tables.blocks import usable_mask
from pdd_stream.training.checks import check_columns, report_calibrations
from pdd_stream.training.options import CondenseOptions
from pdd_stream.training.passes import TrainingData, name_rows
from pdd_stream.training.sampling import read_first_rows, sample_rows
from pdd_stream.training.scaling import fit_transform
from pdd_stream.training.split import Split, open_calibration_rows, split_rows

PointScorer = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Training:
    """The scaled rows to learn from, and the rows that will set the threshold.

    If `fold` is set, the rows of that one of the split's folds are left out of `rows`.
    """

    rows: TrainingRows
    options: CondenseOptions
    split: Split
    calibration_rows: TableReader | None
    run: Run
    fold: int | None = None

    @property
    def plan(self) -> Plan:
        return Plan(self.run.memory, self.rows.table.width)

    def make_model(
        self,
        positions: np.ndarray,
        radii: np.ndarray,
        k: int,
        theta: float,
        points: np.ndarray | None = None,
        **facts: Any,
    ) -> Fitted:
        """Return the model of the balls around some rows, with theta for its threshold.

        The rows' `points` may spare reading them again. `facts` are further fields of the model.
        """
        rows, table = self.rows, self.rows.table
        if points is not None and rows.transform.is_identity and table.index_name is None:
            values, ids = points.astype(table.dtype, copy=False), None
        else:
            originals = table.gather(positions, self.plan.reader_bytes)
            values, ids = originals.values, originals.index
            self.run.bytes_read += values.nbytes
        return Fitted.of_table(
            table,
            detectors=[Detector.of_balls(values, radii, k, theta, rows.transform)],
            rows=positions,
            ids=ids,
            n_rows=len(rows.span),
            held_out=rows.held_out,
            **{"settings": asdict(self.options), **facts},
        )

    def calibrate(self, score: PointScorer, refit: Callable[[Self], PointScorer]) -> Calibration:
        """Calibrate `score`, a detector of all the training rows, on rows that it has not seen.

        A small table has none to spare. There each fold is scored by the detector that `refit`
        makes from the other folds.
        """
        kind = self.split.kind
        if self.calibration_rows is not None:
            scores, kind = self._score_table(self.calibration_rows, score), "separate"
        elif self.split.folds:
            parts = []
            for number, fold in enumerate(self.split.folds):
                others = replace(self, rows=replace(self.rows, held_out=fold.held_out), fold=number)
                parts.append(self.score_at(fold.for_threshold, refit(others)))
            scores = np.concatenate(parts)
        else:
            scores = self.score_at(self.split.for_threshold, score)
        calibration = Calibration.nearest_to_rate(scores, self.options.rate, kind)
        report_calibrations({None: calibration}, self.options, self.run.progress)
        return calibration

    def score_at(self, positions: np.ndarray, score: PointScorer) -> np.ndarray:
        """Return the scores of the rows at some positions, whether they are held out or not."""
        batches = slices(len(positions), self.plan.block_rows)
        with self.run.progress.phase("calibrating"):
            scores = [score(self.rows.points_at(positions[batch], self.run)) for batch in batches]
        return np.concatenate([np.empty(0), *scores])

    def scorer_of(self, model: Fitted) -> PointScorer:
        """Return the function by which a model of these rows scores points."""
        return lambda points: model.detectors[0].scorer.min_score(points, self.run.threads)[0]

    def _score_table(self, table: TableReader, score: PointScorer) -> np.ndarray:
        """Return the scores of another table's rows, or of as many as the rate needs."""
        sample = BottomK(max_rows(self.options.rate))
        scan = plan_sampling(table, sample.size, self.run.memory // 2)
        for block in scan.blocks(self.run.progress, "calibrating"):
            keys = row_keys(block.start, len(block.values))
            rows = np.flatnonzero((keys < sample.cutoff) & usable_mask(block))
            if len(rows):
                describe = name_rows(table.describe_row, block.start + rows)
                sample.offer(
                    keys[rows], score(self.rows.transform.apply(block.values[rows], describe))
                )
        return sample.result()[1]


def prepare_training(
    table: TableReader,
    options: CondenseOptions,
    run: Run,
    calibration: Any,
    for_theta: bool = False,
) -> Training:
    """Check a sample of the rows, choose those to hold out, and fit the scale on the others.

    Unless theta is given, rows are held out for the threshold, and perhaps also `for_theta`.
    """
    table = options.select_rows(table)
    separate = open_calibration_rows(calibration, table, options, run)
    data, split = TrainingData((table,), run), Split()
    if options.theta is not None and not options.scaling:
        # Nothing is to be fitted, so the checks make do with the first rows.
        check_columns(data, options, read_first_rows(data))
        return Training(TrainingRows(table, Transform(options.metric)), options, split, None, run)

    sample = sample_rows(data, options)
    counters = check_columns(data, options, sample.rows)
    if options.theta is None:
        split = split_rows(data, options, sample.rows, sample.total, for_theta=for_theta)
    if separate is not None:
        split = replace(split, folds=())
    if len(split.folds) == 1:
        raise InputError("No threshold can be set with n_samples=1; give more rows, or theta.")
    transform = fit_transform(data, options, sample, split, counters)
    return Training(TrainingRows(table, transform, split.held_out), options, split, separate, run)
