"""Thresholds, p-values and false-alarm intervals from the scores of held-out normal rows.

This is split conformal prediction: among n such scores, the ⌊rate × (n + 1)⌋-th largest is exceeded
by at most `rate` of new normal rows, on average. Every verb sets its threshold with `Calibration`.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from pdd_stream.model.detector import Detector
from pdd_stream.model.history_layout import NUMBER, row_feature
from pdd_stream.model.intervals import DEFAULT_GAP_ROWS, number_groups
from pdd_stream.model.novelty import hash_categories
from pdd_stream.model.preprocessing import group_rows
from pdd_stream.model.scoring import BlockScorer, Scan, same_rows
from pdd_stream.runtime.errors import InputError, number_in, warn
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.progress import Progress
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.tables import Block, TableReader

if TYPE_CHECKING:
    from pdd_stream.model.model import Model

INTERVAL_CONFIDENCE = 0.95
# With this many rows a 1% rate is known to within a tenth of itself; more only swell the model.
MAX_ROWS = 100_000
# The threshold rests on at least this many alarms among its rows, if the data can spare them.
MIN_ALARMS = 20
MIN_RATE = 1e-12
# A group whose normal rows all repeat has threshold 0, and any other score must stay finite.
MIN_UNIT = 1e-12
# What a sampled score takes, with its key and the copies that are made while the sample is trimmed.
BYTES_PER_SCORE = 80
# While it is trimmed and sorted, a sample of rows holds up to this many times its size.
SAMPLE_COPIES = 6
# Rows with a novel cell are alarms whatever the threshold, so they may use only part of the rate.
NOVEL_SHARE_OF_RATE = 0.5
# Rows that equal prototypes are copies if there are this many times more than chance would give.
COPY_EVIDENCE = 4
# Peaks are those of the incidents that this share of the rows would make.
PEAK_SHARE = 0.01
# That chance is measured among so many of the rows.
COMPARED_ROWS = 20_000


def check_rate(value: object) -> float:
    """Return a `false_alarm_rate` as a float, or refuse it."""
    rate = number_in("false_alarm_rate", value, "(0, 1)")
    if rate < MIN_RATE:
        raise InputError(
            f"No table has the rows to calibrate a false_alarm_rate of {rate:g}; "
            f"give at least {MIN_RATE:g}."
        )
    return rate


def max_rows(rate: float) -> int:
    """Return the number of calibration rows beyond which a sample of them will do."""
    return max(MAX_ROWS, math.ceil(MIN_ALARMS / rate))


def threshold_rank(rate: float, count: int) -> int:
    """Return floor(rate × (count + 1)), the threshold's rank among `count` scores, largest first.

    The product can round to the wrong side of a whole number (0.29 × 100 < 29), so the rank is
    settled by the division that gives p-values: the largest with rank / (count + 1) <= rate.
    """
    nearest = round(rate * (count + 1))
    return nearest if nearest / (count + 1) <= rate else nearest - 1


def rows_needed(rate: float) -> int:
    """Return the fewest calibration rows that can support a false-alarm rate."""
    count = max(math.floor(1 / rate) - 1, 1)
    return count if threshold_rank(rate, count) else count + 1


def require_rows(rate: float, count: int) -> None:
    """Refuse a number of calibration rows that cannot support a false-alarm rate."""
    if threshold_rank(rate, count) < 1:
        raise InputError(
            f"A false-alarm rate of {rate:g} needs at least {rows_needed(rate):,} calibration "
            f"rows, but there are {count:,}; give more rows or ask for a higher rate."
        )


def chance_of_at_least(hits: int, trials: int, rate: float) -> float:
    """Return the probability of `hits` or more in `trials` draws that each hit at `rate`."""
    from scipy.special import betainc  # slow to load, and most runs do not need it

    if not 0 < hits <= trials:
        return float(hits <= 0)
    return float(betainc(hits, trials + 1 - hits, min(rate, 1.0)))


def order_quantile(rank: int, trials: int, level: float) -> float:
    """Return the `level` quantile of the `rank`-th smallest of `trials` uniform numbers.

    That is Beta(rank, trials + 1 - rank). Rank 0 stands for 0, and rank trials + 1 for 1.
    """
    from scipy.special import betaincinv

    if not 0 < rank <= trials:
        return float(rank > 0)
    return float(betaincinv(rank, trials + 1 - rank, level))


class Peaks(NamedTuple):
    """The highest scores of the strongest incidents among `n_rows` normal rows, highest first."""

    scores: np.ndarray
    n_rows: int

    @classmethod
    def of(cls, scores: np.ndarray) -> Self:
        """Find them among the scores of consecutive rows."""
        alarms = np.flatnonzero(scores >= np.quantile(scores, 1 - PEAK_SHARE))
        starts = np.flatnonzero(np.diff(alarms, prepend=-np.inf) > DEFAULT_GAP_ROWS)
        return cls(np.sort(np.maximum.reduceat(scores[alarms], starts))[::-1], len(scores))

    def score_once_in(self, n_rows: float) -> float:
        """Return the peak that normal rows exceed about once in so many, or else their highest."""
        ranks = np.arange(1, len(self.scores) + 1)
        return float(np.interp(self.n_rows / n_rows, ranks, self.scores, right=-np.inf))


@dataclass(frozen=True, eq=False)
class Calibration:
    """The scores of normal rows that a model was not made from, and the rate that was asked for.

    Released pickles name this class and its first four fields.

    Attributes:
        scores: in ascending order.
        kind: where the rows came from: "random", "blocks", "separate", "folds" or "nights".
        lapsed: whether the prototypes have changed since, so that the rate is no longer promised.
        contamination: the share of the rows that may be anomalies. It is added to the rate.
        fixed: a threshold that was set in another way. The scores then serve only for p-values.
        peaks: those of the same rows, if they came in time order, where high scores come in runs.
    """

    scores: np.ndarray
    false_alarm_rate: float
    kind: str
    lapsed: bool = False
    contamination: float = 0.0
    fixed: float | None = None
    peaks: Peaks | None = None

    def __post_init__(self) -> None:
        rate = check_rate(self.false_alarm_rate)
        scores = np.sort(np.asarray(self.scores, np.float64))
        scores.flags.writeable = False
        require_rows(rate, len(scores))
        vars(self).update(scores=scores, false_alarm_rate=rate)

    @classmethod
    def nearest_to_rate(
        cls, scores: np.ndarray, rate: float, kind: str, contamination: float = 0.0
    ) -> Self:
        """With too few scores for `rate`, take the largest, and state the rate that it gives."""
        return cls(scores, max(rate, 1 / (len(scores) + 1)), kind, contamination=contamination)

    def threshold(self) -> float:
        """Return the score that at most the requested share of new normal rows will exceed."""
        return float(self.scores[-self._rank]) if self.fixed is None else self.fixed

    def p_value(self, score: np.ndarray) -> np.ndarray:
        """Return (1 + calibration scores >= score) / (rows + 1), and NaN for a NaN score."""
        total = len(self.scores) + 1
        at_least_as_high = total - np.searchsorted(self.scores, score)
        return np.where(np.isnan(score), np.nan, at_least_as_high / total)

    def interval(self) -> tuple[float, float]:
        """Return bounds on the share of new normal rows that exceed this very threshold."""
        threshold = self.threshold()
        above = int(np.count_nonzero(self.scores > threshold))
        low = high = self._rank
        if self.fixed is not None:
            # The threshold did not come from these rows, so this is a plain binomial interval.
            low, high = above, above + 1
        elif np.count_nonzero(self.scores == threshold) > 1:
            # Rows tied at the threshold are all accepted, which can only lower the rate.
            low = above
        tail, count = (1 - INTERVAL_CONFIDENCE) / 2, len(self.scores)
        # The rows above the threshold may all be normal, or may include every anomaly.
        lower_bound = max(order_quantile(low, count, tail) - self.contamination, 0.0)
        return lower_bound, order_quantile(high, count, 1 - tail)

    def explain_interval(self) -> str | None:
        """Say why the interval lies off the rate that was asked for, or return None."""
        (low, high), rate = self.interval(), self.false_alarm_rate
        share = np.mean(self.scores > self.threshold())
        if self.contamination:
            return (
                f"Up to {self.contamination:.3g} of the calibration rows were declared to be "
                "anomalies, and those that are not raise the rate."
            )
        if low <= rate <= high:
            return None
        return (
            "The threshold was not taken from the calibration rows alone, but kept near an earlier "
            f"one or set for each group; {share:.1%} of those rows exceed it, faults included."
        )

    def find_peaks(self) -> Peaks:
        """Return the peaks of normal incidents. Independent rows each make one of their own."""
        return self.peaks or Peaks(self.scores[::-1], len(self.scores))

    def pool(self, rows: int, other: "Calibration", other_rows: int) -> Self:
        """Join two calibrations that stand for `rows` and for `other_rows` rows.

        The denser is thinned to even quantiles, so that every score left stands for as many rows.
        """
        density = min(len(self.scores) / rows, len(other.scores) / other_rows)
        density = min(density, max_rows(self.false_alarm_rate) / (rows + other_rows))
        parts = [
            _even_quantiles(self.scores, round(density * rows)),
            _even_quantiles(other.scores, round(density * other_rows)),
        ]
        return replace(
            self, scores=np.concatenate(parts), kind=other.kind, lapsed=False, fixed=None
        )

    def add_alarms(self, share: float) -> Self:
        """Count back in the alarms that were taken out of the rows, `share` of them for each left.

        They tie with the highest score, so that a fault cannot draw the threshold up to itself.
        """
        alarms = np.full(math.ceil(len(self.scores) * share), self.scores[-1])
        return replace(self, scores=np.append(self.scores, alarms), fixed=None)

    @property
    def _rank(self) -> int:
        rank = threshold_rank(self.false_alarm_rate + self.contamination, len(self.scores))
        return min(rank, len(self.scores))


def _even_quantiles(ascending: np.ndarray, count: int) -> np.ndarray:
    return ascending[(2 * np.arange(count) + 1) * len(ascending) // max(2 * count, 1)]


def calibrate_groups(
    detectors: tuple[Detector, ...], calibrations: list[Calibration | None], rate: float
) -> tuple[tuple[Detector, ...], Calibration]:
    """Divide each detector's scores by its own threshold, so that the model's threshold is 1.

    A detector whose calibration is None stays as it is. The scores are pooled for p-values.
    """
    divided, parts, peaks = list(detectors), [], []
    for number, calibration in enumerate(calibrations):
        if calibration is not None:
            old = detectors[number]
            unit = max(old.unit * calibration.threshold(), MIN_UNIT)
            divided[number] = replace(old, unit=unit)
            parts.append(calibration.scores * (old.unit / unit))
            if calibration.peaks is not None:
                scores, n_rows = calibration.peaks
                peaks.append(Peaks(scores * (old.unit / unit), n_rows))
    if calibrations[0] is not None and len(parts) > 1:
        # The pooled detector serves few rows if there are others, and would distort their p-values.
        del parts[0], peaks[: calibrations[0].peaks is not None]
    descending = np.sort(np.concatenate(parts))[::-1]
    step = len(descending) // max_rows(rate) + 1
    last = next(calibration for calibration in reversed(calibrations) if calibration is not None)
    pooled = Calibration.nearest_to_rate(
        descending[step // 2 :: step], rate, last.kind, last.contamination
    )
    if peaks:
        all_scores, counts = zip(*peaks, strict=True)
        pooled = replace(
            pooled, peaks=Peaks(np.sort(np.concatenate(all_scores))[::-1], sum(counts))
        )
    return tuple(divided), replace(pooled, fixed=1.0)


def plan_sampling(table: TableReader, size: int, memory: int, reserved: int = 0) -> Scan:
    """Plan a pass over `table` that keeps a sample of `size` scores, and `reserved` bytes more."""
    reserved += BYTES_PER_SCORE * min(size, table.known_rows or size)
    return Scan.within(table, memory, "calibrating", reserved)


def sample_scores(
    blocks: Iterable[tuple[Block, Any]],
    score: Callable[[Block, np.ndarray, Any], tuple[np.ndarray, ...]],
    size: int,
) -> tuple[np.ndarray, ...]:
    """Score the usable rows of a pass, or a uniform sample of `size` if there are more.

    `score` is given a block, a mask, and what came with the block. It returns arrays with a value
    for each row in the mask.
    """
    sample = BottomK(size)
    for block, raw in blocks:
        keys = row_keys(block.start, len(block.values))
        chosen = keys < sample.cutoff
        if block.usable is not None:
            chosen &= block.usable
        sample.offer(keys[chosen], *score(block, chosen, raw))
    return sample.result()[1:]


class _ScoredRows(NamedTuple):
    """A uniform sample of the calibration rows.

    Attributes:
        prototypes: the number of each row's deciding prototype.
        is_copy: whether each row equals that prototype.
        novel_rows, novel_raw: the rows that have a novel cell, and their raw features.
        places: for a temporal model, keys that sort the rows by group and then by time.
    """

    scores: np.ndarray
    prototypes: np.ndarray
    is_copy: np.ndarray
    novel_rows: np.ndarray
    novel_raw: np.ndarray
    places: np.ndarray | None = None


def calibrate(
    model: "Model",
    table: TableReader,
    rate: float,
    memory: int,
    threads: Threads,
    progress: Progress,
) -> "Model":
    """Return the model with its threshold, or those of its groups, set on the rows of `table`."""
    rate = check_rate(rate)
    if not len(model):
        raise InputError(
            "A model without prototypes cannot be calibrated; condense with a larger theta."
        )
    sample = _score_sample(model, table, rate, memory, threads, progress)
    require_rows(rate, len(sample.scores))
    detectors, scores = _tolerate_novel_cells(model, sample, rate, threads)
    is_new, held_out = _discount_training_rows(model, sample, rate)

    def calibrate_rows(rows: np.ndarray | slice) -> Calibration:
        found = _choose_calibration(scores[rows], is_new[rows], held_out, rate)
        if sample.places is None or found is held_out:
            return found
        return replace(found, peaks=Peaks.of(scores[rows][sample.places[rows].argsort()]))

    if model.groups is None:
        calibration = calibrate_rows(slice(None))
    else:
        own: list[Calibration | None] = [None] * len(detectors)
        for number, rows in group_rows(model._detector_of(sample.prototypes)):
            if len(rows) >= rows_needed(rate):
                own[number] = calibrate_rows(rows)
        _check_groups(model.groups, own, rate)
        detectors, calibration = calibrate_groups(detectors, own, rate)
    threshold = calibration.threshold()
    detectors = tuple(detector.with_novelty_above(threshold) for detector in detectors)
    return model._with_detectors(detectors)._with_calibration(calibration)


def _score_sample(
    model: "Model",
    table: TableReader,
    rate: float,
    memory: int,
    threads: Threads,
    progress: Progress,
) -> _ScoredRows:
    """Make the one pass over the calibration rows."""
    # Every group should have enough rows, as far as the budget allows.
    wanted = len(model._detectors) * MIN_ALARMS * rows_needed(rate)
    size = max(max_rows(rate), min(wanted, memory // (4 * BYTES_PER_SCORE)))
    # Rows with a novel cell are kept, to be scored again. They get a quarter of the spare memory.
    no_raw, can_tolerate = model._detectors[0].raw[:0], model._detectors[0].can_tolerate
    row_bytes = SAMPLE_COPIES * 8 * (no_raw.shape[1] + 2)
    spare = memory - Scan.min_memory(table) - BYTES_PER_SCORE * min(size, table.known_rows or size)
    novel = BottomK(max(spare // (4 * row_bytes), 2 * rows_needed(rate)))
    novel_bytes = row_bytes * min(novel.size, table.known_rows or size) if can_tolerate else 0
    scan = plan_sampling(table, size, memory, novel_bytes)
    scorer = BlockScorer(model, scan, threads)

    def score(block: Block, chosen: np.ndarray, raw: np.ndarray) -> tuple[np.ndarray, ...]:
        raw, scores, prototypes = (values[chosen] for values in scorer.score(block, chosen, raw))
        is_novel = np.zeros(len(raw), bool)
        if can_tolerate:
            for number, rows in group_rows(model._detector_of(prototypes)):
                is_novel[rows[model._detectors[number].find_novel_rows(raw[rows])]] = True
            novel.offer(row_keys(block.start, len(chosen))[chosen][is_novel], raw[is_novel])
        is_copy = same_rows(raw[:, : model._width], model.prototypes[prototypes])
        places = [_place_in_time(block, chosen, raw)] if model.temporal else []
        return is_novel, scores, prototypes.astype(np.int32), is_copy, *places

    is_novel, *columns = (
        sample_scores(scorer.read(progress, "calibrating"), score, size) or [np.empty(0)] * 4
    )
    # Both samples are in the order of the same random keys, so their novel rows pair up. If those
    # did not all fit, the sample ends before the first that is missing, and so stays uniform.
    novel_rows, (_, novel_raw) = np.flatnonzero(is_novel), novel.result() or (None, no_raw)
    n_kept = min(len(novel_rows), len(novel_raw))
    end = novel_rows[n_kept] if n_kept < len(novel_rows) else len(is_novel)
    scores, prototypes, is_copy, *places = (column[:end] for column in columns)
    novel_cells = novel_rows[:n_kept], novel_raw[:n_kept]
    return _ScoredRows(scores, prototypes, is_copy, *novel_cells, *places)


def _place_in_time(block: Block, chosen: np.ndarray, raw: np.ndarray) -> np.ndarray:
    """Return keys of the chosen rows: a hash of the group, above 40 bits for the row's number."""
    names, groups = number_groups(block.group, len(chosen))
    hashes = (hash_categories(names) % 2**23).astype(np.int64)[groups[chosen]]
    return hashes << 40 | row_feature(raw, block.values.shape[1], NUMBER).astype(np.int64)


def _tolerate_novel_cells(
    model: "Model", sample: _ScoredRows, rate: float, threads: Threads
) -> tuple[tuple[Detector, ...], np.ndarray]:
    """Return detectors that accept the novel cells which are common here, and the new scores.

    Otherwise the threshold would rise above the distance of a novel cell, and hide other faults.
    """
    if not len(sample.novel_rows):
        return model._detectors, sample.scores
    detectors, scores = list(model._detectors), sample.scores.copy()
    numbers = model._detector_of(sample.prototypes)
    n_rows = np.bincount(numbers)
    for number, own in group_rows(numbers[sample.novel_rows]):
        if n_rows[number] >= rows_needed(rate):
            raw, max_novel = sample.novel_raw[own], NOVEL_SHARE_OF_RATE * rate * n_rows[number]
            detectors[number] = detectors[number].tolerate(raw, max_novel)
            scores[sample.novel_rows[own]] = detectors[number].score(raw, threads)[0]
    return tuple(detectors), scores


def _discount_training_rows(
    model: "Model", sample: _ScoredRows, rate: float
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
    by_chance = chance_of_equality * n_rows * len(model)
    if np.count_nonzero(sample.is_copy) <= COPY_EVIDENCE * by_chance:
        return np.ones(n_rows, bool), None
    copied_share = len(np.unique(sample.prototypes[sample.is_copy])) / len(model)
    if copied_share * model.n_training <= n_rows / 2:
        return ~sample.is_copy, None
    own = model._calibration
    if own is not None and not own.lapsed and len(own.scores) >= rows_needed(rate):
        return ~sample.is_copy, replace(own, false_alarm_rate=rate, fixed=None)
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
