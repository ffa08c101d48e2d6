"""The pass that sets a model's threshold on a table of normal rows: `Model.calibrate`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pdd_stream.model.calibration import (
    MIN_ALARMS,
    Calibration,
    Peaks,
    calibrate_groups,
    check_rate,
    max_rows,
    require_rows,
    rows_needed,
)
from pdd_stream.model.detector import Detector
from pdd_stream.model.features import NUMBER, hash_categories, row_feature
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.intervals import number_groups
from pdd_stream.model.scoring import BlockScorer, Scan
from pdd_stream.runtime.arrays import group_rows, same_rows
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.progress import Progress
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.tables import Block, TableReader
from pdd_stream.tables.blocks import usable_mask

# What a sampled score takes, with its key and the copies that are made while the sample is trimmed.
BYTES_PER_SCORE = 80
# While it is trimmed and sorted, a sample of rows holds up to this many times its size.
SAMPLE_COPIES = 6
# Rows with a novel cell are alarms whatever the threshold, so they may use only part of the rate.
NOVEL_SHARE_OF_RATE = 0.5
# Rows that equal prototypes are copies if there are this many times more than chance would give.
COPY_EVIDENCE = 4
# That chance is measured among so many of the rows.
COMPARED_ROWS = 20_000


def plan_sampling(table: TableReader, size: int, memory: int, reserved: int = 0) -> Scan:
    """Plan a pass over `table` that keeps a sample of `size` scores, and `reserved` bytes more."""
    reserved += BYTES_PER_SCORE * min(size, table.known_rows or size)
    return Scan.within(table, memory, "calibrating", reserved)


class _ScoredRows(NamedTuple):
    """A uniform sample of the calibration rows.

    Attributes:
        prototypes: the number of each row's deciding prototype.
        is_copy: whether each row equals that prototype.
        places: for a temporal model, keys that sort the rows by group and then by time.
        novel_rows, novel_raw: the rows that have a novel cell, and their raw features.
    """

    scores: np.ndarray
    prototypes: np.ndarray
    is_copy: np.ndarray
    places: np.ndarray
    novel_rows: np.ndarray
    novel_raw: np.ndarray


def calibrate(
    fitted: Fitted,
    table: TableReader,
    rate: float,
    memory: int,
    threads: Threads,
    progress: Progress,
) -> Fitted:
    """Return the model with its threshold, or those of its groups, set on the rows of `table`."""
    rate = check_rate(rate)
    if not len(fitted):
        raise InputError(
            "A model without prototypes cannot be calibrated; condense with a larger theta."
        )
    sample = _score_sample(fitted, table, rate, memory, threads, progress)
    detectors, scores = _tolerate_novel_cells(fitted, sample, rate, threads)
    is_new, held_out = _discount_training_rows(fitted, sample, rate)

    def calibrate_rows(rows: np.ndarray | slice) -> Calibration:
        found = _choose_calibration(scores[rows], is_new[rows], held_out, rate)
        if not fitted.temporal or found is held_out:
            return found
        return replace(found, peaks=Peaks.of(scores[rows][sample.places[rows].argsort()]))

    if fitted.groups is None:
        calibration = calibrate_rows(slice(None))
    else:
        calibrations: list[Calibration | None] = [None] * len(detectors)
        for number, rows in fitted.split_by_detector(sample.prototypes):
            if len(rows) >= rows_needed(rate):
                calibrations[number] = calibrate_rows(rows)
        _check_groups(fitted.groups, calibrations, rate)
        detectors, calibration = calibrate_groups(detectors, calibrations, rate)
    threshold = calibration.threshold()
    detectors = tuple(detector.with_novelty_above(threshold) for detector in detectors)
    return replace(fitted, detectors=detectors, calibration=calibration)


def _score_sample(
    fitted: Fitted,
    table: TableReader,
    rate: float,
    memory: int,
    threads: Threads,
    progress: Progress,
) -> _ScoredRows:
    """Make the one pass over the calibration rows."""
    # Every group should have enough rows, as far as the budget allows.
    wanted = len(fitted.detectors) * MIN_ALARMS * rows_needed(rate)
    size = max(max_rows(rate), min(wanted, memory // (4 * BYTES_PER_SCORE)))
    # Rows with a novel cell are kept, to be scored again. They get a quarter of the spare memory.
    can_tolerate = fitted.detectors[0].can_tolerate
    row_bytes = SAMPLE_COPIES * 8 * (fitted.detectors[0].raw.shape[1] + 2)
    spare = memory - Scan.min_memory(table) - BYTES_PER_SCORE * min(size, table.known_rows or size)
    novel = BottomK(max(spare // (4 * row_bytes), 2 * rows_needed(rate)))
    novel_bytes = row_bytes * min(novel.size, table.known_rows or size) if can_tolerate else 0
    scan = plan_sampling(table, size, memory, novel_bytes)
    scorer, sample = BlockScorer(fitted, scan, threads), BottomK(size)
    for block, raw in scorer.read(progress, "calibrating"):
        keys = row_keys(block.start, len(raw))
        chosen = (keys < sample.cutoff) & usable_mask(block)
        chunk = scorer.make_chunk(block._replace(usable=chosen), raw)
        raw, scores, prototypes = raw[chosen], chunk.score[chosen], chunk.prototype[chosen]
        is_copy = same_rows(raw[:, : fitted.width], fitted.prototypes[prototypes])
        places = _place_in_time(block, chosen, raw) if fitted.temporal else np.zeros(len(raw), bool)
        is_novel = np.zeros(len(raw), bool)
        for number, rows in fitted.split_by_detector(prototypes) if can_tolerate else ():
            is_novel[rows[fitted.detectors[number].find_novel_rows(raw[rows])]] = True
        novel.offer(keys[chosen][is_novel], raw[is_novel])
        sample.offer(keys[chosen], is_novel, scores, prototypes.astype(np.int32), is_copy, places)
    found = sample.result()
    require_rows(rate, len(found[0]) if found else 0)

    # Both samples are in the order of the same random keys, so their novel rows pair up. If those
    # did not all fit, the sample ends before the first that is missing, and so stays uniform.
    (_, is_novel, *columns), (_, novel_raw) = found, novel.result()
    novel_rows = np.flatnonzero(is_novel)
    n_kept = min(len(novel_rows), len(novel_raw))
    end = novel_rows[n_kept] if n_kept < len(novel_rows) else len(is_novel)
    scores, prototypes, is_copy, places = (column[:end] for column in columns)
    return _ScoredRows(scores, prototypes, is_copy, places, novel_rows[:n_kept], novel_raw[:n_kept])


def _place_in_time(block: Block, chosen: np.ndarray, raw: np.ndarray) -> np.ndarray:
    """Return keys of the chosen rows: a hash of the group, above 40 bits for the row's number."""
    names, groups = number_groups(block.group, len(chosen))
    hashes = (hash_categories(names) % 2**23).astype(np.int64)[groups[chosen]]
    return hashes << 40 | row_feature(raw, block.values.shape[1], NUMBER).astype(np.int64)


def _tolerate_novel_cells(
    fitted: Fitted, sample: _ScoredRows, rate: float, threads: Threads
) -> tuple[tuple[Detector, ...], np.ndarray]:
    """Return detectors that accept the novel cells which are common here, and the new scores.

    Otherwise the threshold would rise above the distance of a novel cell, and hide other faults.
    """
    if not len(sample.novel_rows):
        return fitted.detectors, sample.scores
    detectors, scores = list(fitted.detectors), sample.scores.copy()
    numbers = fitted.detector_of(sample.prototypes)
    n_rows = np.bincount(numbers)
    for number, places in group_rows(numbers[sample.novel_rows]):
        if n_rows[number] >= rows_needed(rate):
            raw, max_novel = sample.novel_raw[places], NOVEL_SHARE_OF_RATE * rate * n_rows[number]
            detectors[number] = detectors[number].tolerate(raw, max_novel)
            scores[sample.novel_rows[places]] = detectors[number].score(raw, threads)[0]
    return tuple(detectors), scores


def _discount_training_rows(
    fitted: Fitted, sample: _ScoredRows, rate: float
) -> tuple[np.ndarray, Calibration | None]:
    """Find the training rows among the calibration rows, since they score lower than new ones.

    Return a mask of the rows that may be new. Only the copies of prototypes can be recognised, but
    they tell how many other training rows there are. If those are the greater part, also return the
    model's own held-out scores at this rate.
    """
    n_rows = len(sample.scores)
    # In coarse data new rows equal prototypes by chance, as often as they equal one another. Rows
    # with the same score and prototype are taken to be equal.
    compared = sample.scores[:COMPARED_ROWS] + 1j * sample.prototypes[:COMPARED_ROWS]
    _, counts = np.unique(compared, return_counts=True)
    # One more pair is counted, since a small sample may show none.
    chance_of_equality = (np.sum(counts * (counts - 1)) + 2) / len(compared) ** 2
    by_chance = chance_of_equality * n_rows * len(fitted)
    if np.count_nonzero(sample.is_copy) <= COPY_EVIDENCE * by_chance:
        return np.ones(n_rows, bool), None
    copied_share = len(np.unique(sample.prototypes[sample.is_copy])) / len(fitted)
    if copied_share * fitted.n_training <= n_rows / 2:
        return ~sample.is_copy, None
    stored = fitted.calibration
    if stored is not None and not stored.lapsed and len(stored.scores) >= rows_needed(rate):
        return ~sample.is_copy, replace(stored, false_alarm_rate=rate, fixed=None)
    warn(
        "These are mostly the rows that the model was made from, so new rows will raise more false "
        "alarms than requested; calibrate on other normal rows."
    )
    return ~sample.is_copy, None


def _choose_calibration(
    scores: np.ndarray, is_new: np.ndarray, held_out: Calibration | None, rate: float
) -> Calibration:
    """Calibrate on the new rows if there are enough, but take `held_out` if it is higher."""
    has_enough = np.count_nonzero(is_new) >= rows_needed(rate)
    calibration = Calibration(scores[is_new] if has_enough else scores, rate, "separate")
    if held_out is not None and held_out.threshold() > calibration.threshold():
        return held_out
    return calibration


def _check_groups(groups: list[str], calibrations: list[Calibration | None], rate: float) -> None:
    """Refuse rows that calibrate no group, and say which groups they leave out."""
    if not any(calibrations[1:] or calibrations):
        raise InputError(
            f"A false-alarm rate of {rate:g} needs {rows_needed(rate):,} calibration rows of one "
            "of the model's groups, and none has that many; give more rows, with their groups."
        )
    left_out = [name for name, found in zip(groups, calibrations[1:], strict=True) if not found]
    if left_out:
        warn(
            f"{len(left_out):,} groups, such as {left_out[0]!r}, have fewer than "
            f"{rows_needed(rate):,} of these rows, so they keep their thresholds."
        )
