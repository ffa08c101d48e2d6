"""A detector that judges each row alone: its preprocessor, its prototypes and its threshold.

`fit` calls `choose_typical_rows`, `complete_detector` and `calibrate_detector` in turn. `temporal`
has the same three steps for a detector that also judges each row's past.
"""

import operator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pdd_stream.model.calibration import Calibration
from pdd_stream.model.conditions import Conditions
from pdd_stream.model.detector import Detector
from pdd_stream.model.features import BEFORE, LEVEL, column_feature
from pdd_stream.model.novelty import select_rare_checks
from pdd_stream.model.preprocessing import Encoding, Preprocessor
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.search.index import Index
from pdd_stream.search.transform import Transform
from pdd_stream.tables import Block
from pdd_stream.training import kmeans
from pdd_stream.training.conditions import fit_conditions
from pdd_stream.training.groups import VALUES_AT_ONCE, Group
from pdd_stream.training.kmeans import measure_kth_distances
from pdd_stream.training.passes import name_rows
from pdd_stream.training.rule import fit_rule
from pdd_stream.training.scaling import MAX_AUTO_ROWS, fit_scale
from pdd_stream.training.split import Split

# By default this share of the rows become prototypes, within these bounds.
DEFAULT_SHARE, MIN_DEFAULT_SIZE, MAX_DEFAULT_SIZE = 0.02, 1000, 16_384
# Rare rows are what a subsample lacks. They keep rare normal states from using up the alarms.
RARE_SHARE = 0.25
MIN_KMEANS_ROWS, KMEANS_ROWS_PER_PROTOTYPE, LLOYD_ITERATIONS = 20_000, 10, 2
# The inlier rule's k exceeds the number of anomalies, so that no cluster of them counts as inliers.
# It leaves out more rows than are anomalies, since it cannot tell those from remote normal ones.
MIN_INLIER_SHARE, INLIERS_PER_ANOMALY, TRIMMED_PER_ANOMALY = 0.05, 1.5, 3
SUPPORTED_QUANTILE = 0.99
# What training never showed lies this many times as far away as rows do from their mean.
NOVEL_SPREADS = 10
# So many novel cells among held-out rows never make their kind of novelty count as common.
FEW_NOVELTIES = 2
# A prototype's radius reaches this many rows.
K = 5


class TypicalRows(NamedTuple):
    """A detector before its rare prototypes are added, of which there is room for `n_rare`.

    `training` holds the numbers of the group's training rows in a random order, and `prototypes`
    index into those.
    """

    preprocessor: Preprocessor
    training: np.ndarray
    prototypes: np.ndarray
    n_rare: int


def choose_typical_rows(group: Group, fold: Split | None = None) -> TypicalRows:
    """Fit the preprocessor on a group's training rows, or a fold's, and choose typical ones."""
    preprocessor, training, points = prepare_points(group, fold)
    size = _choose_size(group)
    chosen = _choose_by_kmeans(points, size, group.options.seed, group.threads)
    if not group.is_fully_sampled and not group.options.contamination:
        chosen = _drop_unsupported(points, chosen, group)
    return TypicalRows(preprocessor, training, chosen, size - len(chosen))


def complete_detector(group: Group, typical: TypicalRows) -> tuple[Detector, np.ndarray]:
    """Add rare prototypes and fit the rule. Return the detector and its prototypes' positions.

    The rare ones come from the training rows and from the group's `far_rows`. Radii are measured
    among the same rows, so they are exact if those are all that the table has.
    """
    (preprocessor, training, chosen, n_rare), threads = typical, group.threads
    far_rows = group.rows.select(slice(0)) if group.far_rows is None else group.far_rows
    n_own = len(training)
    points = np.empty((n_own + far_rows.size, preprocessor.dimensions))
    group.to_points(preprocessor, group.rows, training, points[:n_own])
    group.to_points(preprocessor, far_rows, np.arange(far_rows.size), points[n_own:])

    n_queries = len(chosen) + (1 + kmeans.CANDIDATES_PER_PICK) * n_rare
    index = Index(points, "euclidean", threads, n_queries)
    rare = kmeans.pick_rare_points(points, chosen, n_rare, index, threads)
    chosen, k = np.concatenate([chosen, np.sort(rare)]), min(K, len(points))
    prototypes, reference = points[chosen], points[: min(group.n_reference, n_own)]
    radii = index.kth_distance(prototypes, k, threads)
    del index

    numbers = points[:, : preprocessor.n_scaled]
    rule = fit_rule(prototypes, radii, k, numbers, reference, group.options, threads)
    sampled = group.rows.select(training[chosen[chosen < n_own]])
    added = far_rows.select(chosen[chosen >= n_own] - n_own)
    detector = Detector(preprocessor, rule, np.concatenate([sampled.raw, added.raw]), group.name)
    return detector, np.concatenate([sampled.positions, added.positions])


def calibrate_detector(group: Group, detector: Detector) -> tuple[Detector, Calibration | None]:
    """Score the held-out rows, unless separate ones are to set the threshold.

    Without held-out rows, each fold is scored by a detector that is made from the other folds.
    """
    rows, split = group.rows, group.split

    def score(detector: Detector, positions: np.ndarray) -> np.ndarray:
        raw = rows.raw[np.searchsorted(rows.positions, positions)]
        # A copy is indexed, so that a model of many detectors does not keep all their indexes.
        describe = name_rows(group.data.describe_row, positions)
        return replace(detector).score(raw, group.threads, describe)[0]

    if group.options.calibration == "separate":
        return detector, None
    if split.folds:
        scores = [
            score(complete_detector(group, choose_typical_rows(group, fold))[0], fold.for_threshold)
            for fold in split.folds
        ]
    elif rows.has(split.for_threshold).all():
        scores = [score(detector, split.for_threshold)]
    else:
        # A low rate takes more rows than the sample holds.
        step = partial(_score_block, detector, split.for_threshold)
        dimensions = detector.preprocessor.dimensions
        scores = group.data.reduce(step, operator.iadd, "calibrating", dimensions)
    return detector, group.calibrate(np.concatenate(scores))


def _score_block(
    detector: Detector, positions: np.ndarray, block: Block, raw: np.ndarray, threads: Threads
) -> list[np.ndarray]:
    """Score those of a block's rows that are at the ascending `positions`."""
    first, last = np.searchsorted(positions, [block.start, block.start + len(raw)])
    describe = name_rows("row {} of the input".format, positions[first:last])
    raw = raw[positions[first:last] - block.start]
    return [detector.score(raw, threads, describe)[0]] if len(raw) else []


def prepare_points(group: Group, fold: Split | None) -> tuple[Preprocessor, np.ndarray, np.ndarray]:
    """Return the fitted preprocessor, the training rows in a random order, and their points."""
    rows, unfitted = group.rows, group.data.make_preprocessor(group.options.metric)
    training = np.flatnonzero((fold or group.split).is_training(rows.positions))
    raw = rows.raw.take(training, axis=0)
    training = training[np.argsort(rows.keys[training])]
    # A window that is not yet full has too little spread, which would make a stuck sensor normal.
    is_full = unfitted.window_fullness(rows.raw)[training] == 1
    if 2 * is_full.sum() > len(is_full):
        training = training[is_full]
    preprocessor = _fit_preprocessor(group, unfitted, raw, rows.raw[training[:MAX_AUTO_ROWS]])
    novelty = group.fit_novelty(raw)
    del raw

    points = group.to_points(preprocessor, rows, training)
    if group.options.contamination:
        is_inlier = _find_inliers(points, group)
        training, points = training[is_inlier], points[is_inlier]
    spread = float(np.sqrt(points[: group.n_reference].var(axis=0).sum()))
    novelty = replace(novelty, distance=NOVEL_SPREADS * (spread or 1.0))
    novelty = novelty.restrict(_select_novelty_checks(group, is_lenient=fold is None))
    return replace(preprocessor, novelty=novelty), training, points


def _fit_preprocessor(
    group: Group, unfitted: Preprocessor, raw: np.ndarray, scale_rows: np.ndarray
) -> Preprocessor:
    """Fit the conditions and the encoding on all the training rows, and the scale on some."""
    options, max_values = group.options, group.room * raw.shape[1]
    signals = _take_increments(unfitted, raw)
    conditions = fit_conditions(unfitted, signals, group.causes, group.is_centred, max_values)
    del signals
    unfitted = replace(unfitted, conditions=conditions)
    numbers = np.empty((len(scale_rows), unfitted.n_scaled))
    for part in slices(len(numbers), VALUES_AT_ONCE // raw.shape[1]):
        numbers[part] = unfitted.remove_conditions(scale_rows[part])
    # Rolling columns are scaled apart, so that they never make a table look like an embedding.
    parts = np.split(numbers, 3 if unfitted.rolling else 1, axis=1)
    scales = [fit_scale(part, options.scaling or "standard", group.counters) for part in parts]
    centre, divisor = map(np.concatenate, zip(*scales, strict=True))
    encoding = Encoding.fit(*unfitted.split(raw), centre)
    if conditions is not None:
        divisor = np.maximum(divisor, conditions.min_divisors)
        encoding = _drop_flags(encoding, conditions, group.width)
    if not options.scaling:
        return replace(unfitted, encoding=encoding)
    transform = Transform(options.metric, centre, divisor)
    return replace(unfitted, transform=transform, encoding=encoding)


def _take_increments(preprocessor: Preprocessor, raw: np.ndarray) -> np.ndarray:
    """Return raw features with increments in place of the counters of a temporal model."""
    if preprocessor.smoothing is None or not preprocessor.smoothing.counters.any():
        return raw
    counters, raw = np.flatnonzero(preprocessor.smoothing.counters), raw.copy()
    now, before = (
        column_feature(raw, preprocessor.width, kind)[:, counters] for kind in (LEVEL, BEFORE)
    )
    # The latest increment is what has moved their running mean.
    raw[:, counters] = before + preprocessor.smoothing.level_rows * (now - before)
    return raw


def _drop_flags(encoding: Encoding, conditions: Conditions, width: int) -> Encoding:
    """Leave out the flags of the named conditions, and of categories that have offsets instead."""
    levels = list(encoding.levels)
    for feature, offsets in zip(conditions.code_features, conditions.offsets, strict=True):
        is_named = width + len(levels) + feature in conditions.columns
        if feature >= -len(levels) and (is_named or offsets.any()):
            levels[feature] = np.empty(0)
    flagged = np.setdiff1d(encoding.flagged, conditions.columns)
    return replace(encoding, flagged=flagged, levels=tuple(levels))


def _select_novelty_checks(group: Group, is_lenient: bool) -> np.ndarray:
    """Return what may count as novel, judging by how often held-out rows are novel.

    A lenient answer forgives a surprise or two, which in a small table would be the whole rate.
    """
    checks, n_tried = group.held_out_novelties
    # Novel rows are alarms whatever the threshold, so they may use only part of the rate.
    allowed = (group.options.rate / 2 + group.options.contamination) * n_tried
    allowed = max(allowed, FEW_NOVELTIES) if is_lenient else allowed
    return select_rare_checks(checks, group.width, len(group.data.table.category_names), allowed)


def _find_inliers(points: np.ndarray, group: Group) -> np.ndarray:
    """Return a mask of the points that pass the paper's inlier rule."""
    reference, contamination = points[: group.n_reference], group.options.contamination
    k = max(round(max(MIN_INLIER_SHARE, INLIERS_PER_ANOMALY * contamination) * len(reference)), 4)
    radii = measure_kth_distances(points, reference, k, group.threads)
    return radii <= np.quantile(radii, max(1 - TRIMMED_PER_ANOMALY * contamination, 0.5))


def _choose_size(group: Group) -> int:
    """Return the number of prototypes. A sample must have rows enough to choose them from."""
    n_sampled = int(np.count_nonzero(group.split.is_training(group.rows.positions)))
    n_rows = group.total * n_sampled // group.rows.size
    given = group.options.count_prototypes(n_rows)
    if given is not None:
        return min(given, n_rows, 2 * n_sampled)
    size = min(max(round(DEFAULT_SHARE * n_rows), MIN_DEFAULT_SIZE), MAX_DEFAULT_SIZE)
    return size if group.is_fully_sampled else min(size, n_sampled // 2)


def _choose_by_kmeans(points: np.ndarray, size: int, seed: int, threads: Threads) -> np.ndarray:
    """Return all the distinct points if `size` holds them, and else those nearest to centres."""
    if len(kmeans.find_distinct(points[: 2 * size])) <= size:
        distinct = kmeans.find_distinct(points)
        if len(distinct) <= size:
            return distinct
    sample = points[: max(KMEANS_ROWS_PER_PROTOTYPE * size, MIN_KMEANS_ROWS)]
    count = max(round(size * (1 - RARE_SHARE)), 1)
    seeds = kmeans.draw_seeds(sample, count, np.random.default_rng(seed), threads)
    return kmeans.find_central_points(sample, seeds, LLOYD_ITERATIONS, threads)


def _drop_unsupported(points: np.ndarray, chosen: np.ndarray, group: Group) -> np.ndarray:
    """Return those of `chosen` whose radii are usual among the sampled rows.

    A lone row of a sample may be noise or one of a rare state. Only the other rows can tell.
    """
    queries = np.concatenate([points[chosen], points[: group.n_reference]])
    radii, usual = np.split(measure_kth_distances(queries, points, K, group.threads), [len(chosen)])
    return chosen[radii <= max(np.quantile(usual, SUPPORTED_QUANTILE), radii.min())]
