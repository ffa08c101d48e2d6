"""One detector of `fit` from its rows: the preprocessor, the prototypes, and the blend rule."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from pdd_stream.model.conditions import Conditions
from pdd_stream.model.detector import Detector
from pdd_stream.model.history import History
from pdd_stream.model.history_layout import BEFORE, LEVEL, column_feature
from pdd_stream.model.novelty import Novelty, select_rare_checks
from pdd_stream.model.preprocessing import Encoding, Preprocessor
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.search.index import Index
from pdd_stream.search.transform import Transform
from pdd_stream.training import kmeans
from pdd_stream.training.conditions import find_condition_columns, fit_conditions
from pdd_stream.training.kmeans import measure_kth_distances
from pdd_stream.training.options import FitOptions, count_for
from pdd_stream.training.passes import TrainingData
from pdd_stream.training.rule import fit_rule
from pdd_stream.training.sampling import Rows
from pdd_stream.training.scaling import MAX_AUTO_ROWS, fit_scale
from pdd_stream.training.split import Split

# By default this share of the rows become prototypes, within these bounds.
DEFAULT_SHARE, MIN_DEFAULT_SIZE, MAX_DEFAULT_SIZE = 0.02, 1000, 16_384
# Rare rows are what a subsample lacks. They keep rare normal states from using up the alarms.
RARE_SHARE = 0.25
MIN_KMEANS_ROWS, KMEANS_ROWS_PER_PROTOTYPE, LLOYD_ITERATIONS = 20_000, 10, 2
MAX_REFERENCE_ROWS = 2000
# A clump of anomalies must not vouch for itself, so the inlier rule's k exceeds their number. It
# leaves out more rows than are anomalies, since it cannot tell those from remote normal ones.
MIN_INLIER_SHARE, INLIERS_PER_ANOMALY, TRIMMED_PER_ANOMALY = 0.05, 1.5, 3
SUPPORTED_QUANTILE = 0.99
# What training never showed lies this many times as far away as rows do from their mean.
NOVEL_SPREADS = 10
# So many surprises among held-out rows never make a kind of novelty common.
FEW_SURPRISES = 2
# A prototype's radius reaches this many rows.
K = 5
VALUES_AT_ONCE = 2**16


@dataclass(frozen=True, eq=False)
class Settings:
    """What all the detectors of a model share.

    Attributes:
        width: The number of the table's numeric columns.
        counters: A mask of those to leave out of the distance.
        causes: The columns named in `conditions`, with the categories after the numbers.
        sample_room: How many rows the budget holds.
        describe_row: Names the row at a position, for error messages.
    """

    options: FitOptions
    width: int
    counters: np.ndarray
    causes: np.ndarray
    sample_room: int
    describe_row: Callable[[int], str]
    threads: Threads
    history: History

    @classmethod
    def of(
        cls, data: TrainingData, options: FitOptions, counters: np.ndarray, sample_room: int
    ) -> Self:
        return cls(
            options=options,
            width=data.table.width,
            counters=counters,
            causes=find_condition_columns(data.table, options.conditions),
            sample_room=sample_room,
            describe_row=data.describe_row,
            threads=data.run.threads,
            history=data.history,
        )

    @property
    def n_reference(self) -> int:
        """The size of the small sample that tunes the rule and judges inliers."""
        return min(MAX_REFERENCE_ROWS, self.sample_room // 5)

    @property
    def unfitted_preprocessor(self) -> Preprocessor:
        options, transform = self.options, Transform(self.options.metric)
        history = self.history._asdict()
        return Preprocessor(self.width, transform, with_group=options.per_group, **history)


class Group(NamedTuple):
    """What one detector is made from: a sample of `total` rows without copies, and its split.

    `name` is None for the only detector of a model, or its pooled one. If that `is_centred`, it
    takes each row relative to the centre of its own group.
    """

    name: str | None
    rows: Rows
    total: int
    split: Split
    is_centred: bool = False

    @property
    def is_whole(self) -> bool:
        return self.total == self.rows.size


class TypicalRows(NamedTuple):
    """A detector before its rare prototypes are added, which may bring it up to `size`.

    `training` holds the numbers of the group's training rows in a random order, and `prototypes`
    index into those.
    """

    preprocessor: Preprocessor
    training: np.ndarray
    prototypes: np.ndarray
    size: int

    @property
    def n_rare(self) -> int:
        return self.size - len(self.prototypes)


def choose_typical_rows(settings: Settings, group: Group, fold: Split | None = None) -> TypicalRows:
    """Fit the preprocessor on a group's training rows, or a fold's, and choose typical ones."""
    options, threads, rows = settings.options, settings.threads, group.rows
    training = np.flatnonzero((fold or group.split).is_training(rows.positions))
    size = _choose_size(options, group, rows.size if fold else len(training))
    raw = rows.raw[training]
    training = training[np.argsort(rows.keys[training])]
    # A window that is not yet full has too little spread, which would make a stuck sensor normal.
    is_full = settings.unfitted_preprocessor.window_fullness(rows.raw)[training] == 1
    if 2 * is_full.sum() > len(is_full):
        training = training[is_full]
    preprocessor = _fit_preprocessor(settings, group, raw, rows.raw[training[:MAX_AUTO_ROWS]])
    novelty = Novelty.fit(*preprocessor.split(raw)).ignore(settings.causes)
    del raw

    points = to_points(settings, preprocessor, rows, training)
    if options.contamination:
        is_inlier = _find_inliers(points, settings.n_reference, options.contamination, threads)
        training, points = training[is_inlier], points[is_inlier]
    spread = float(np.sqrt(points[: settings.n_reference].var(axis=0).sum()))
    novelty = replace(novelty, distance=NOVEL_SPREADS * (spread or 1.0))
    novelty = novelty.restrict(_select_novelty_checks(settings, group, is_lenient=fold is None))

    chosen = _choose_by_kmeans(points, size, options.seed, threads)
    if not group.is_whole and not options.contamination:
        chosen = _drop_unsupported(points, chosen, settings.n_reference, threads)
    return TypicalRows(replace(preprocessor, novelty=novelty), training, chosen, size)


def complete_detector(
    settings: Settings, rows: Rows, typical: TypicalRows, candidates: Rows | None = None
) -> tuple[Detector, np.ndarray]:
    """Add rare prototypes and fit the rule. Return the detector and its prototypes' positions.

    The rare ones come from the training rows and from `candidates`. Radii are measured among the
    same rows, so they are exact if those are all that the table has.
    """
    preprocessor, threads, n_own = typical.preprocessor, settings.threads, len(typical.training)
    others = rows.select(slice(0)) if candidates is None else candidates
    points = np.empty((n_own + others.size, preprocessor.dimensions))
    to_points(settings, preprocessor, rows, typical.training, points[:n_own])
    to_points(settings, preprocessor, others, np.arange(others.size), points[n_own:])

    n_queries = typical.size + kmeans.CANDIDATES_PER_PICK * typical.n_rare
    index = Index(points, "euclidean", threads, n_queries)
    rare = kmeans.pick_rare_points(points, typical.prototypes, typical.n_rare, index, threads)
    chosen, k = np.concatenate([typical.prototypes, np.sort(rare)]), min(K, len(points))
    prototypes, reference = points[chosen], points[: min(settings.n_reference, n_own)]
    radii = index.kth_distance(prototypes, k, threads)
    del index

    numbers = points[:, : preprocessor.n_scaled]
    rule = fit_rule(prototypes, radii, k, numbers, reference, settings.options, threads)
    own = rows.select(typical.training[chosen[chosen < n_own]])
    added = others.select(chosen[chosen >= n_own] - n_own)
    detector = Detector(preprocessor, rule, np.concatenate([own.raw, added.raw]))
    return detector, np.concatenate([own.positions, added.positions])


def to_points(
    settings: Settings,
    preprocessor: Preprocessor,
    rows: Rows,
    which: np.ndarray,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return the points of the rows numbered `which`, made in small parts."""
    points = np.empty((len(which), preprocessor.dimensions)) if out is None else out
    for part in slices(len(which), VALUES_AT_ONCE // preprocessor.dimensions):
        describe = name_rows(settings.describe_row, rows.positions[which[part]])
        points[part] = preprocessor.to_points(rows.raw[which[part]], describe)
    return points


def name_rows(describe_row: Callable[[int], str], positions: np.ndarray) -> Callable[[int], str]:
    """Return a function that names a row for an error message, given its place in `positions`."""
    return lambda row: describe_row(int(positions[row]))


def _choose_size(options: FitOptions, group: Group, n_sampled: int) -> int:
    """Return the number of prototypes. A sample must have rows enough to choose them from."""
    n_rows = group.total * n_sampled // group.rows.size
    if options.max_prototypes is not None:
        return min(count_for(options.max_prototypes, n_rows), n_rows, 2 * n_sampled)
    size = min(max(round(DEFAULT_SHARE * n_rows), MIN_DEFAULT_SIZE), MAX_DEFAULT_SIZE)
    return size if group.is_whole else min(size, n_sampled // 2)


def _fit_preprocessor(
    settings: Settings, group: Group, raw: np.ndarray, scale_rows: np.ndarray
) -> Preprocessor:
    options, unfitted, causes = settings.options, settings.unfitted_preprocessor, settings.causes
    max_values = settings.sample_room * raw.shape[1]
    signals = _take_increments(unfitted, raw)
    conditions = fit_conditions(unfitted, signals, causes, group.is_centred, max_values)
    del signals
    unfitted = replace(unfitted, conditions=conditions)
    numbers = np.empty((len(scale_rows), unfitted.n_scaled))
    for part in slices(len(numbers), VALUES_AT_ONCE // raw.shape[1]):
        numbers[part] = unfitted.remove_conditions(scale_rows[part])
    # Rolling columns are scaled apart, so that they never make a table look like an embedding.
    parts = np.split(numbers, 3 if unfitted.rolling else 1, axis=1)
    scales = [fit_scale(part, options.scaling or "standard", settings.counters) for part in parts]
    centre, divisor = map(np.concatenate, zip(*scales, strict=True))
    encoding = Encoding.fit(*unfitted.split(raw), centre)
    if conditions is not None:
        divisor = np.maximum(divisor, conditions.min_divisors)
        encoding = _drop_flags(encoding, conditions, settings.width)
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
        column_feature(raw, preprocessor.width, own)[:, counters] for own in (LEVEL, BEFORE)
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


def _select_novelty_checks(settings: Settings, group: Group, is_lenient: bool) -> np.ndarray:
    """Return what may count as novel, judging by how often it surprises on held-out rows.

    A lenient answer forgives a surprise or two, which in a small table would be the whole rate.
    """
    options, split_raw, raw = settings.options, settings.unfitted_preprocessor.split, group.rows.raw
    surprises, n_tried = [], 0
    for split in group.split.folds or [group.split]:
        is_training = split.is_training(group.rows.positions)
        novelty = Novelty.fit(*split_raw(raw[is_training])).ignore(settings.causes)
        surprises.append(novelty.find(*split_raw(raw[~is_training])).checks)
        n_tried += int(np.count_nonzero(~is_training))
    # Novel rows are alarms whatever the threshold, so they may use only part of the rate.
    allowed = (options.rate / 2 + options.contamination) * n_tried
    allowed = max(allowed, FEW_SURPRISES) if is_lenient else allowed
    n_categories = split_raw(raw)[1].shape[1]
    return select_rare_checks(np.concatenate(surprises), settings.width, n_categories, allowed)


def _find_inliers(
    points: np.ndarray, n_reference: int, contamination: float, threads: Threads
) -> np.ndarray:
    """Return a mask of the points that pass the paper's inlier rule."""
    reference = points[:n_reference]
    k = max(round(max(MIN_INLIER_SHARE, INLIERS_PER_ANOMALY * contamination) * len(reference)), 4)
    radii = measure_kth_distances(points, reference, k, threads)
    return radii <= np.quantile(radii, max(1 - TRIMMED_PER_ANOMALY * contamination, 0.5))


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


def _drop_unsupported(
    points: np.ndarray, chosen: np.ndarray, n_reference: int, threads: Threads
) -> np.ndarray:
    """Return those of `chosen` that a sample of the rows can vouch for, by their usual radii.

    A lone row of a sample may be noise or one of a rare state. Only the other rows can tell.
    """
    queries = np.concatenate([points[chosen], points[:n_reference]])
    radii, usual = np.split(measure_kth_distances(queries, points, K, threads), [len(chosen)])
    return chosen[radii <= max(np.quantile(usual, SUPPORTED_QUANTILE), radii.min())]
