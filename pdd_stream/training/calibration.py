"""The scores of rows that a model was not trained on, and the threshold that they give."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any, Self

import numpy as np

from pdd_stream.model.calibration import (
    Calibration,
    max_rows,
    plan_sampling,
    require_rows,
    rows_needed,
    sample_scores,
)
from pdd_stream.model.detector import Detector
from pdd_stream.model.model import Model
from pdd_stream.model.scoring import describe_rows
from pdd_stream.runtime.defaults import HOLD_OUTS
from pdd_stream.runtime.errors import InputError, MissingFileError, warn
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.runtime.plan import Plan
from pdd_stream.runtime.progress import Progress
from pdd_stream.runtime.run import Run
from pdd_stream.search.rows import TrainingRows
from pdd_stream.search.transform import Transform, skip_zero_rows
from pdd_stream.tables import Block, TableReader, as_table
from pdd_stream.tables.cache import materialize
from pdd_stream.training.blend import (
    Group,
    Settings,
    choose_typical_rows,
    complete_detector,
    name_rows,
)
from pdd_stream.training.options import Options
from pdd_stream.training.passes import TrainingData, usable_rows

PointScorer = Callable[[np.ndarray], np.ndarray]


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
        blocks = TrainingData((rows,), run).blocks("checking the rows")
        require_rows(options.rate, sum(len(usable_rows(block)) for block, _ in blocks))
    return rows


def score_rows_at(  # moved
    rows: TrainingRows, positions: np.ndarray, score: PointScorer, run: Run
) -> np.ndarray:
    """Return the scores of the points at some positions of a seekable table."""
    batches = slices(len(positions), Plan(run.memory, rows.table.width).block_rows)
    with run.progress.phase("calibrating"):
        scores = [score(rows.points_at(positions[batch], run)) for batch in batches]
    return np.concatenate([np.empty(0), *scores])


def score_held_out_rows(
    model: Model, rows: TrainingRows, positions: np.ndarray, run: Run
) -> np.ndarray:
    """Return the model's scores of the rows that set its threshold."""
    scorer = model._detectors[0].scorer
    return score_rows_at(
        rows, positions, lambda points: scorer.min_score(points, run.threads)[0], run
    )


def score_table(  # moved
    table: TableReader, transform: Transform, score: PointScorer, rate: float, run: Run
) -> np.ndarray:
    """Return the scores of a table's points, or of as many as a threshold for `rate` needs."""

    def score_block(block: Block, chosen: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
        describe = describe_rows(table, block, np.flatnonzero(chosen))
        points = transform.apply(values[chosen], describe)
        return (score(points) if len(points) else np.empty(0),)

    scan = plan_sampling(table, max_rows(rate), run.memory // 2)
    blocks = ((block, block.values) for block in scan.blocks(run.progress, "calibrating"))
    return sample_scores(blocks, score_block, max_rows(rate))[0]


def score_held_out(
    settings: Settings, group: Group, detector: Detector, data: TrainingData
) -> np.ndarray:
    """Return the scores that set the threshold of a detector of `fit`.

    Without held-out rows, each fold is scored by a detector that is made from the other folds.
    """
    rows, split = group.rows, group.split

    def score(detector: Detector, positions: np.ndarray) -> np.ndarray:
        raw = rows.raw[np.searchsorted(rows.positions, positions)]
        # A copy is indexed, so that a model of many detectors does not keep all their indexes.
        describe = name_rows(settings.describe_row, positions)
        return replace(detector).score(raw, settings.threads, describe)[0]

    if split.folds:
        scores = []
        for fold in split.folds:
            typical = choose_typical_rows(settings, group, fold)
            scores.append(score(complete_detector(settings, rows, typical)[0], fold.for_threshold))
        return np.concatenate(scores)
    if np.isin(split.for_threshold, rows.positions).all():
        return score(detector, split.for_threshold)
    collector = _ScoreCollector(detector, split.for_threshold)
    data.reduce(collector, "calibrating", detector.preprocessor.dimensions)
    return np.concatenate(collector.scores)


@dataclass
class _ScoreCollector:
    """The scores of the rows at ascending `positions`."""

    detector: Detector
    positions: np.ndarray
    scores: list[np.ndarray] = field(default_factory=list)

    def add(self, block: Block, raw: np.ndarray, threads: Threads) -> None:
        first, last = np.searchsorted(self.positions, [block.start, block.start + len(raw)])
        own = self.positions[first:last]
        if len(own):
            describe = name_rows("row {} of the input".format, own)
            self.scores.append(self.detector.score(raw[own - block.start], threads, describe)[0])

    def fork(self) -> Self:
        return replace(self, scores=[])

    def merge(self, later: Self) -> None:
        self.scores += later.scores


def calibrate_scores(scores: np.ndarray, options: Options, kind: str, run: Run) -> Calibration:
    """Return the calibration of a model with one threshold, and tell the user what it rests on."""
    calibration = Calibration.nearest_to_rate(scores, options.rate, kind)
    report_calibrations({None: calibration}, options, run.progress)
    return calibration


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
    if getattr(options, "temporal", False):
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


def check_threshold(model: Model, progress: Progress) -> None:
    """Tell of a threshold of 0. For counts that is a remark, but measurements should vary."""
    if model.threshold == 0 and model.false_alarm_rate is not None:
        are_counts = not np.any(model.prototypes.astype(np.float64) % 1 > 0)
        (progress.say if are_counts else warn)(
            "Nearly every calibration row is a copy of a prototype, so the threshold is 0 and any "
            "change at all is an alarm; give rows with their normal variation if they have any."
        )
