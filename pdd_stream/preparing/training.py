"""What is settled before any row is indexed: which rows are held out, and the transform."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np

from pdd_stream.model import Calibration, Model
from pdd_stream.model.calibrating import calibrated_on, reading_for, sampled_scores
from pdd_stream.model.calibration import most_rows, require_rows
from pdd_stream.model.reading import describer
from pdd_stream.preparing import holdout
from pdd_stream.preparing.census import Census
from pdd_stream.preparing.holdout import HeldOut
from pdd_stream.preparing.ordering import say_ordered, table_looks_ordered
from pdd_stream.preparing.requests import Request
from pdd_stream.preparing.scaling import fit_scale
from pdd_stream.runtime.errors import InputError, MissingFileError
from pdd_stream.runtime.options import HOLD_OUTS
from pdd_stream.runtime.run import Run
from pdd_stream.store.rows import TrainingRows, settle
from pdd_stream.store.transform import Transform, with_directions
from pdd_stream.tables import Block, Table, no_rows_error, open_like

PointScorer = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Prepared:
    """Training rows, and the rows that calibrate whatever is made from them."""

    rows: TrainingRows
    held: HeldOut
    kind: str  # how rows were picked: "random", "blocks", or "" if none were
    rate: float
    run: Run
    separate: Table | None = None

    def calibration(self, score: PointScorer) -> Calibration:
        """Calibrate any way of scoring points."""
        table, transform = self.separate, self.rows.transform
        if table is None:
            return Calibration(self.scores_at(self.held.for_threshold, score), self.rate, self.kind)

        def score_rows(block: Block, chosen: np.ndarray) -> tuple[np.ndarray, ...]:
            describe = describer(table, block, np.flatnonzero(chosen))
            points = transform.apply(block.values[chosen], describe)
            return (score(points) if len(points) else np.empty(0),)

        size = most_rows(self.rate)
        reading = reading_for(table, size, self.run.memory // 2)
        (scores,) = sampled_scores(reading, score_rows, size, self.run.progress)
        return Calibration(scores, self.rate, "separate")

    def calibrated(self, model: Model) -> Model:
        run, scorer = self.run, model.detectors[0].scorer
        if self.separate is not None:
            limits = (run.memory // 2, run.threads, run.progress)
            return calibrated_on(model, self.separate, self.rate, *limits)
        found = self.calibration(lambda points: scorer.least(points, run.threads)[0])
        return replace(model, calibration=found)

    def scores_at(self, positions: np.ndarray, score: PointScorer) -> np.ndarray:
        with self.run.progress.phase("calibrating"):
            batches = holdout.points_at(self.rows.table, positions, self.rows.transform, self.run)
            return np.concatenate([np.empty(0), *(score(points) for points, _ in batches)])


def open_calibration(data: Any, table: Table, outline: Transform) -> Table:
    """Open separate calibration rows as `table` was read."""
    choices = f"calibration must be {', '.join(HOLD_OUTS)} or normal data"
    if data is None or isinstance(data, Number):
        raise InputError(f"{choices}, not {data!r}.")
    try:
        return with_directions(open_like(data, table.recipe), outline)
    except MissingFileError as error:
        raise MissingFileError(f"{choices}: {error}") from None


def prepare(table: Table, request: Request, calibration: Any, seed: int, run: Run) -> Prepared:
    """Hold rows of a settled table out and fit the scale, or find both in the workdir."""
    table, separate = with_directions(table, request.outline), None
    if request.calibration == "separate":
        # Unfit rows are refused before the long work starts.
        separate = open_calibration(calibration, table, request.outline)
        separate = settle(separate, run, "calibration rows")
        require_rows(request.rate, Census.of(separate, run, checked=True).size)
    saved = run.step("prepared", lambda: _prepared(table, request, seed, run))
    held, kind = HeldOut(*(saved[name] for name in HeldOut._fields)), str(saved["kind"])
    if kind == "blocks" and request.calibration != "blocks":
        say_ordered(run.progress)
    transform = Transform(request.metric, saved.get("centre"), saved.get("divisor"))
    rows = TrainingRows(table, transform, held.ranges)
    return Prepared(rows, held, kind, request.rate, run, separate)


def _prepared(table: Table, request: Request, seed: int, run: Run) -> dict[str, np.ndarray]:
    held, kind, scaling = holdout.NOTHING, "", {}
    if request.theta is None or request.scaling:
        census = Census.of(table, run)
        if not census.size:
            raise no_rows_error(table)
        if request.theta is None:
            held, kind = _held_out(census, request, seed)
        if request.scaling:
            centre, divisor = fit_scale(census, held.ranges, request.scaling, seed)
            scaling = {"centre": centre, "divisor": divisor}
    return held._asdict() | scaling | {"kind": np.array(kind)}


def _held_out(census: Census, request: Request, seed: int) -> tuple[HeldOut, str]:
    kind, rate = request.calibration, request.rate
    if kind in ("auto", "separate"):
        kind = "blocks" if table_looks_ordered(census, bool(request.scaling), seed) else "random"
    if request.calibration != "separate":
        sizes = holdout.sizes_for(census, rate, kind)
        return holdout.hold_out(census, sizes, rate, kind, seed)[0], kind
    held, _ = holdout.hold_out(census, (holdout.theta_rows(census.size, kind), 0), rate, kind, seed)
    # A single row can be left out of its own score and still be trained on; a block cannot.
    return held if kind == "blocks" else held._replace(ranges=held.ranges[:0]), kind
