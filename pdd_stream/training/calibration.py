"""What all the verbs do about a threshold, besides scoring the rows that set it.

`model.calibration` turns those scores into the threshold.
"""

from numbers import Number
from typing import Any

import numpy as np

from pdd_stream.model.calibration import Calibration, require_rows, rows_needed
from pdd_stream.model.fitted import Fitted
from pdd_stream.runtime.defaults import HOLD_OUTS
from pdd_stream.runtime.errors import InputError, MissingFileError, warn
from pdd_stream.runtime.progress import Progress
from pdd_stream.runtime.run import Run
from pdd_stream.search.transform import skip_zero_rows
from pdd_stream.tables import TableReader, as_table
from pdd_stream.tables.cache import materialize
from pdd_stream.training.options import Options
from pdd_stream.training.passes import TrainingData


def open_calibration_rows(
    calibration: Any, table: TableReader, options: Options, run: Run | None = None
) -> TableReader | None:
    """Open separate calibration rows as `table` was read; None if rows are to be held out.

    With a `run`, they are read at once, so that unfit ones are refused before the long work.
    """
    if options.calibration != "separate":
        return None
    choices = f"calibration must be {', '.join(HOLD_OUTS)} or normal data"
    if calibration is None or isinstance(calibration, Number):
        raise InputError(f"{choices}, not {calibration!r}.")
    try:
        rows = skip_zero_rows(as_table(calibration, like=table.spec), options.unfitted_transform)
    except MissingFileError as error:
        raise MissingFileError(f"{choices}: {error}") from None
    if run is not None:
        rows = materialize(rows, run, "calibration rows")
        positions = TrainingData((rows,), run).usable_positions("checking the rows")
        require_rows(options.rate, sum(map(len, positions)))
    return rows


def report_calibrations(
    calibrations: dict[str | None, Calibration],
    options: Options,
    progress: Progress,
    is_whole: bool = True,
) -> None:
    """Say how the groups' rows were held out, and warn of those with too few for the rate."""
    kinds = {calibration.kind for calibration in calibrations.values()}
    if "blocks" in kinds and options.calibration == "auto":
        progress.say(
            "Neighbouring rows are much closer than random pairs, so the rows seem ordered; "
            "long blocks were held out, since single rows would understate the false alarms."
        )
    if options.temporal:
        progress.say(
            "The rows follow each other, so each is judged with its recent past, and the threshold "
            "comes from five stretches of time; the false-alarm rate is measured, not proven."
        )
    elif "folds" in kinds:
        progress.say(
            "There are too few rows to hold any out, so the threshold comes from five folds; the "
            "false-alarm rate is then measured, not proven."
        )
    short = [name for name, found in calibrations.items() if found.false_alarm_rate > options.rate]
    if short:
        name, found = short[-1], calibrations[short[-1]]
        whose = "" if name is None else f" in {len(short):,} groups, such as {name!r}"
        warn(
            f"A false-alarm rate of {options.rate:g} takes {rows_needed(options.rate):,} rows to "
            f"calibrate on, but there are {len(found.scores):,}{whose}; the threshold is their "
            f"largest score, for about {found.false_alarm_rate:.2%} false alarms. "
            f"Give more {'rows' if is_whole else 'memory or rows'}."
        )


def check_threshold(model: Fitted, progress: Progress) -> None:
    """Tell of a threshold of 0. For counts that is a remark, but measurements should vary."""
    if model.threshold == 0 and model.false_alarm_rate is not None:
        are_counts = not np.any(model.prototypes.astype(np.float64) % 1 > 0)
        (progress.say if are_counts else warn)(
            "Nearly every calibration row is a copy of a prototype, so the threshold is 0 and any "
            "change at all is an alarm; give rows with their normal variation if they have any."
        )
