"""The start of a fit for the detectors that no verb makes, and the allowances for small tables.

They hold rows out, fit the scale and set the threshold by the steps of `condense`, so the shared
parameters mean the same in every class.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import warn
from pdd_stream.runtime.parameters import DEFAULT_RATE
from pdd_stream.runtime.plan import Plan
from pdd_stream.runtime.run import Run, blocks_of
from pdd_stream.search.layouts import position_array
from pdd_stream.search.transform import skip_zero_rows
from pdd_stream.tables import TableReader, no_rows_error
from pdd_stream.tables.blocks import usable_mask
from pdd_stream.tables.cache import materialize
from pdd_stream.training.options import CondenseOptions
from pdd_stream.training.preparation import PointScorer, Training, prepare_training

# Of a small table, a tenth may be held out to choose theta and a fifth to set the threshold.
MIN_TRAINING_SHARE = 0.7
# On a small table the default rate is raised to stand for this many rows. A training row is its own
# neighbour, so at 1% `fit_predict` would often reject none, which scikit-learn's checks forbid.
MIN_EXPECTED_ALARMS = 10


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
        is_default = options.theta is None and options.false_alarm_rate is None
        if is_default and options.calibration != "separate":
            options = replace(options, false_alarm_rate=_choose_rate(table, run.memory))
        yield prepare_training(table, options, run, given["calibration"], for_theta)
        run.check_inputs()


def read_points(training: Training, phase: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the training points with their positions, in one pass. No block is empty."""
    with training.run.progress.phase(phase, len(training.rows.span)) as reach:
        for span in blocks_of(training.rows.span, training.plan.block_rows):
            points, positions = training.rows.read(span)
            if len(points):
                yield points, position_array(positions, len(points))
            reach(span.stop)


def count_points(training: Training) -> int:
    """Count the training rows, and check them, in one pass."""
    return sum(len(points) for points, _ in read_points(training, "checking the rows"))


def choose_threshold(
    training: Training,
    make_scorer: Callable[[], PointScorer],
    refit: Callable[[Training], PointScorer],
) -> tuple[float, float | None]:
    """Return the threshold and its false-alarm rate: the theta given, or a calibrated one."""
    if training.options.theta is not None:
        return training.options.theta, None
    calibration = training.calibrate(make_scorer(), refit)
    return calibration.threshold(), calibration.false_alarm_rate


def limit_k(table: TableReader, options: CondenseOptions, memory: int) -> int | None:
    """Return k, lowered with a warning if the table is too small for it.

    The verbs would refuse such a table, but cross-validation makes them without asking.
    """
    if options.k is None:
        return None
    rows = count_first_rows(table, 2 * options.k, memory)
    if options.theta is None:
        rows = max(int(MIN_TRAINING_SHARE * rows), 1)
    if options.k > rows:
        warn(f"k is {options.k:,} but only {rows:,} rows are left to train on, so k is lowered.")
    return min(options.k, rows)


def default_rate(rows: int) -> float:
    """Return the false-alarm rate for a table of this size, when the user asks for none."""
    return min(max(DEFAULT_RATE, MIN_EXPECTED_ALARMS / rows), 0.5)


def _choose_rate(table: TableReader, memory: int) -> float:
    rows = count_first_rows(table, round(MIN_EXPECTED_ALARMS / DEFAULT_RATE), memory)
    rate = default_rate(rows)
    if rate > DEFAULT_RATE and rows > 1:  # a single row is about to be refused
        warn(
            f"With only {rows:,} rows the threshold is set for {rate:.1%} false alarms, not "
            f"{DEFAULT_RATE:.0%}; give false_alarm_rate or theta to choose."
        )
    return rate


def count_first_rows(table: TableReader, enough: int, memory: int) -> int:
    """Count the usable rows until there are `enough`, and refuse a table that has none."""
    plan, rows = Plan(memory, table.width), 0
    reader_bytes = max(plan.reader_bytes, table.min_memory)
    # Tiny blocks would be slow where many rows are filtered out.
    for block in table.blocks(max(min(max(enough, 1000), plan.block_rows), 1), reader_bytes):
        rows += int(usable_mask(block).sum())
        if rows >= enough:
            break
    if not rows:
        raise no_rows_error(table)
    return rows
