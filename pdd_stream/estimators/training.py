"""Preparing rows as `condense` does, so that the shared parameters mean the same in every class."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pdd_stream.preparing import holdout
from pdd_stream.preparing.requests import Request
from pdd_stream.preparing.training import PointScorer, Prepared, prepare
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.options import DEFAULT_RATE
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.stripes import blocks_of
from pdd_stream.store.plan import Plan
from pdd_stream.store.rows import TrainingRows, listed, settle
from pdd_stream.tables import Table, no_rows_error

# A fifth of the rows set the threshold, so a rate of this many rows in all rests on two alarms.
ALARMS_IN_ALL = 10


def default_rate(rows: int) -> float:
    return min(max(DEFAULT_RATE, ALARMS_IN_ALL / rows), 0.5)


def suited_to(table: Table, request: Request, run: Run) -> Request:
    """Raise the default rate and lower k, with a warning, where the table is too small for them."""
    enough = max(round(ALARMS_IN_ALL / DEFAULT_RATE), 3 * (request.k or 0))
    rows = usable_rows(table, enough, run.memory)
    if not rows:
        raise no_rows_error(table)
    if rows >= enough:
        return request
    if request.theta is None and request.calibration == "separate":
        rows = max(rows - holdout.theta_rows(rows, "blocks"), 1)
    elif request.theta is None:
        if rows < holdout.least_rows(0.5):
            raise InputError(f"No threshold can be chosen with n_samples={rows}; give theta.")
        if request.false_alarm_rate is None and default_rate(rows) > DEFAULT_RATE:
            request = replace(request, false_alarm_rate=default_rate(rows))
            warn(
                f"With only {rows:,} rows the threshold is set for {request.rate:.1%} false "
                f"alarms, not {DEFAULT_RATE:.0%}; give false_alarm_rate or theta to choose."
            )
        rows -= sum(holdout.set_sizes(rows, request.rate, "blocks"))
    if request.k is not None and request.k > rows:
        warn(f"k is {request.k:,} but only {rows:,} rows are left to train on, so k is lowered.")
        request = replace(request, k=rows)
    return request


@dataclass(frozen=True, eq=False)
class Training:
    """The training rows of one fit, and the rows kept out of it. `request.theta` means none are."""

    request: Request
    prepared: Prepared
    seed: int
    run: Run

    @property
    def rows(self) -> TrainingRows:
        return self.prepared.rows

    @property
    def rate(self) -> float | None:
        return self.request.rate if self.request.theta is None else None

    @property
    def plan(self) -> Plan:
        return Plan(self.run.memory, self.rows.table.width)

    def size(self) -> int:
        """Count the training rows, and check them, in one pass."""
        return sum(len(points) for points, _ in self.blocks("checking the rows"))

    def blocks(self, phase: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """One pass over the training points, with their positions. No block is empty."""
        with self.run.progress.phase(phase, len(self.rows.span)) as reach:
            for span in blocks_of(self.rows.span, self.plan.block_rows):
                points, where = self.rows.read(span)
                if len(points):
                    yield points, listed(where, len(points))
                reach(span.stop)

    def values_at(self, positions: np.ndarray) -> np.ndarray:
        """Rows in the units of the source."""
        return self.rows.table.take(positions, self.plan.reader_bytes)[0]

    def without_theta_rows(self) -> "Training":
        """For a method whose theta is its threshold, so that one held-out set is enough."""
        rows, held = self.rows, self.prepared.held
        if self.prepared.separate is not None:
            rows = replace(rows, held_out=held.ranges[:0])
        elif self.prepared.kind == "random":
            held = held._replace(for_threshold=np.union1d(held.for_theta, held.for_threshold))
        return replace(self, prepared=replace(self.prepared, rows=rows, held=held))

    def theta_scores(self, score: PointScorer) -> np.ndarray:
        return self.prepared.scores_at(self.prepared.held.for_theta, score)

    def threshold(self, score: PointScorer) -> float:
        """The score that at most the requested share of new normal rows will exceed."""
        return self.prepared.calibration(score).threshold(-np.inf)


@contextmanager
def training_on(table: Table, options: dict[str, Any], seed: int) -> Iterator[Training]:
    """Hold rows out and fit the scale, as an estimator's `options` ask."""
    request = Request.of(options)
    with Run(options["memory"], options["threads"], options["progress"], options["workdir"]) as run:
        table = settle(table, run)
        request = suited_to(table, request, run)
        prepared = prepare(table, request, options["calibration"], seed, run)
        yield Training(request, prepared, seed, run)
        run.check_inputs()


def usable_rows(table: Table, enough: int, budget: int) -> int:
    """Count no further than `enough`, so that a large table costs next to nothing."""
    plan, rows = Plan(budget, table.width), 0
    memory = max(plan.reader_bytes, table.least_memory)
    for block in table.blocks(max(min(enough, plan.block_rows), 1), memory):
        rows += len(block.values) if block.usable is None else int(block.usable.sum())
        if rows >= enough:
            break
    return rows
