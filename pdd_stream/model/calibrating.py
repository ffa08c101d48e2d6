"""Setting a threshold on separate normal rows, for any way of scoring them."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from pdd_stream.features.codes import rows_by_number
from pdd_stream.model.calibration import Calibration, checked_rate, most_rows, rows_needed
from pdd_stream.model.detector import Detector
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.reading import Reading, prototypes_in
from pdd_stream.model.scoring import BlockScorer
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.progress import Progress
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.runtime.threads import Threads
from pdd_stream.tables import Block, Table

AnyModel = TypeVar("AnyModel", bound=Fitted)
# Gives arrays with a value for each row in the mask, the scores first.
MaskScorer = Callable[[Block, np.ndarray], tuple[np.ndarray, ...]]

BYTES_PER_SCORE = 80
# A group whose normal rows all repeat has threshold 0, and any other score must stay finite.
LEAST_UNIT = 1e-12


def reading_for(table: Table, size: int, memory: int) -> Reading:
    """Plan the pass of `sampled_scores`."""
    reserved = BYTES_PER_SCORE * min(size, table.known_rows or size)
    return Reading.within(table, memory, "calibrating", reserved)


def sampled_scores(
    reading: Reading, score: MaskScorer, size: int, progress: Progress
) -> tuple[np.ndarray, ...]:
    """Score the usable rows, or a uniform sample of `size` if there are more."""
    sample = BottomK(size)
    for block in reading.blocks(progress, "calibrating"):
        keys = row_keys(block.start, len(block.values))
        chosen = keys < sample.cutoff
        if block.usable is not None:
            chosen &= block.usable
        sample.offer(keys[chosen], *score(block, chosen))
    return sample.result()[1:]


def calibrated_on(
    model: AnyModel, table: Table, rate: float, memory: int, threads: Threads, progress: Progress
) -> AnyModel:
    """The model with its threshold, or those of its groups, set on the rows of `table`."""
    rate = checked_rate(rate)
    if not len(model):
        raise InputError(
            "A model without prototypes cannot be calibrated; condense with a larger theta."
        )
    # Every group should have enough rows, as far as the budget allows.
    wanted = len(model.detectors) * 20 * rows_needed(rate)
    size = max(most_rows(rate), min(wanted, memory // (4 * BYTES_PER_SCORE)))
    reading = reading_for(table, size, memory)
    scorer, n_rows, own_rows = BlockScorer(model, reading, threads), 0, 0

    def score(block: Block, chosen: np.ndarray) -> tuple[np.ndarray, ...]:
        nonlocal n_rows, own_rows
        _, scores, prototypes = scorer.score(block, chosen)
        n_rows += len(chosen)
        own_rows += len(prototypes_in(model, block, block.usable))
        return scores[chosen], model.detector_of(prototypes[chosen]).astype(np.int32)

    scores, numbers = sampled_scores(reading, score, size, progress) or (np.empty(0),) * 2
    calibration = Calibration(scores, rate, "separate")
    if (n_rows, own_rows) == (model.n_rows, len(model)):
        warn(
            "These are the rows that the model was made from, so new rows will raise more false "
            "alarms than requested; calibrate on other normal rows."
        )
    if model.groups is None:
        return replace(model, calibration=calibration)
    own: list[Calibration | None] = [None] * len(model.detectors)
    for number, rows in rows_by_number(numbers):
        if len(rows) >= rows_needed(rate):
            own[number] = Calibration(scores[rows], rate, "separate")
    if not any(own[1:] or own):
        raise InputError(
            f"A false-alarm rate of {rate:g} needs {rows_needed(rate):,} calibration rows of one "
            "of the model's groups, and none has that many; give more rows, with their groups."
        )
    if kept := [name for name, found in zip(model.groups, own[1:], strict=True) if not found]:
        warn(
            f"{len(kept):,} groups, such as {kept[0]!r}, have fewer than {rows_needed(rate):,} of "
            "these rows, so they keep their thresholds."
        )
    detectors, calibration = by_group(model.detectors, own, rate)
    return replace(model, detectors=detectors, calibration=calibration)


def by_group(
    detectors: tuple[Detector, ...], calibrations: list[Calibration | None], rate: float
) -> tuple[tuple[Detector, ...], Calibration]:
    """Divide each detector's scores by its own threshold, and pool them for p-values."""
    divided, pieces = list(detectors), []
    for number, calibration in enumerate(calibrations):
        if calibration is not None:
            old = detectors[number]
            unit = max(old.unit * calibration.threshold(0.0), LEAST_UNIT)
            divided[number] = replace(old, unit=unit)
            pieces.append(calibration.scores * (old.unit / unit))
    # The pooled detector serves few rows if there are others, and would distort their p-values.
    scores = np.sort(np.concatenate(pieces[bool(calibrations[0]) :] or pieces))[::-1]
    scores = scores[(step := len(scores) // most_rows(rate) + 1) // 2 :: step]
    last = next(one for one in reversed(calibrations) if one is not None)
    pooled = Calibration.as_near_as_allowed(scores, rate, last.kind, last.contamination)
    return tuple(divided), replace(pooled, fixed=1.0)
