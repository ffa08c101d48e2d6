"""Fitting the blend rule: its penalties, residual axes, remoteness and gaps.

`BlendRule` gives the formula, and `benchmarks/detection.py` measures what a change is worth.
"""

from dataclasses import replace

import numpy as np

from pdd_stream.model.rules import BlendRule
from pdd_stream.runtime.parallel import Threads, one_blas_thread, slices
from pdd_stream.training.kmeans import measure_kth_distances
from pdd_stream.training.options import FitOptions

# A prototype is penalised by this share of its squared radius, so an isolated one raises the scores
# of the rows near it.
RADIUS_WEIGHT = 0.03
# The floor, in mean variances, keeps an axis that never missed from counting without limit.
RESIDUAL_AXES, VARIANCE_FLOOR = 32, 0.5
# A residual this many times the usual is a wild cell's, and must not get its column forgiven.
WILD_RESIDUAL, WILD_QUANTILE = 5, 0.95

# A clump of anomalies has small radii, but is remote: it must reach farther for a share of the
# rows than nine rows in ten must. The small share finds small clumps nearby, and the large one
# finds those that fill the small share by themselves.
REMOTE_SHARES, USUAL_QUANTILE, REMOTE_WEIGHT = (0.02, 0.1), 0.9, 0.3
# Prototypes lie more evenly than rows do, so their radii must say where rows are sparse. A usual
# radius counts as this share of the median squared score, as far as rows were left out.
SPARSE_SCORES = 0.5
MAX_REMOTE_ROWS, MIN_REMOTE_NEIGHBOURS = 1000, 4
# The ceiling is the score that gives this many times the alarms, so it is safely below the
# threshold. It is no higher for lower rates, since the sample has too few rows to tell.
CEILING_ALARMS, MIN_CEILING_RATE = 5, 0.01

# A gap is at least this wide, in scaled units. It keeps as far from the last value before it as
# that is from the value so many places earlier, which leaves room for a long tail.
MIN_GAP, MARGIN_ROWS = 0.5, 3
# One unit into a gap counts as this many median squared scores, which grow with the quiet columns.
# It counts less where normal rows often fall into gaps, so that they gain only this share of one.
GAP_SCORES, NORMAL_GAP_SCORES = 3, 0.002
VALUES_AT_ONCE = 2**15


def fit_rule(
    prototypes: np.ndarray,
    radii: np.ndarray,
    k: int,
    points: np.ndarray,
    reference: np.ndarray,
    options: FitOptions,
    threads: Threads,
) -> BlendRule:
    """Fit the rule of some prototypes.

    `points` holds the numeric coordinates of all training points, and `reference` a random few.
    """
    penalties, no_axes = RADIUS_WEIGHT * radii**2, np.zeros((prototypes.shape[1], 0))
    rule = BlendRule(radii=radii, k=k, penalties=penalties, residual_axes=no_axes)
    if len(prototypes) < 2:
        return rule
    scorer = rule.build_scorer(prototypes, "euclidean")
    found = scorer.index.nearest(reference, min(rule.neighbours + 1, len(prototypes)), threads)
    # A row that is a prototype may not explain itself.
    is_prototype = found[0][:, :1] == 0
    distances, nearest = (np.where(is_prototype, array[:, 1:], array[:, :-1]) for array in found)
    scores, residuals = scorer.solve(reference, nearest)
    is_tame = scores <= (WILD_RESIDUAL * np.quantile(scores, WILD_QUANTILE) or np.inf)
    # LAPACK's last digits depend on its threads, and a model must not.
    with one_blas_thread():
        axes = _fit_residual_axes(residuals[is_tame])
        squares = np.maximum(scores**2 - np.square(residuals @ axes).sum(axis=1), 0)
    squares += (rule.nearest_weight * distances[:, 0]) ** 2
    alarms = min(CEILING_ALARMS * max(options.rate, MIN_CEILING_RATE), 0.5)
    median, ceiling = np.quantile(squares, [0.5, 1 - alarms]).tolist()

    remoteness = _measure_remoteness(prototypes, reference[:MAX_REMOTE_ROWS], threads)
    usual_radius = np.median(radii[nearest[:, 0]])
    if usual_radius:
        dropped_share = 1 - len(prototypes) / len(points)
        remoteness += SPARSE_SCORES * dropped_share * median * (radii / usual_radius) ** 2
    rule = replace(rule, residual_axes=axes, remoteness=remoteness, ceiling=ceiling)
    if options.scaling != "auto":  # no other scale says how wide a gap is
        return rule
    gaps, normal_depth = _find_gaps(points)
    gap_weight = median / (1 / GAP_SCORES + normal_depth / NORMAL_GAP_SCORES)
    return replace(rule, gaps=gaps, gap_weight=gap_weight)


def _find_gaps(points: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the coordinate and the two ends of each stretch in which no point has a value.

    Also return a point's mean squared depth beyond the ends that the others would have given.
    """
    found, depths = [np.empty((3, 0))], 0.0
    for part in slices(points.shape[1], VALUES_AT_ONCE // len(points)):
        ordered = np.sort(np.ascontiguousarray(points[:, part].T), axis=1)
        # A run is a stretch of one coordinate's values without a gap.
        is_first = np.ones(ordered.shape, bool)
        is_first[:, 1:] = np.diff(ordered) > MIN_GAP
        firsts = np.flatnonzero(is_first)
        lasts, values = np.append(firsts[1:], ordered.size) - 1, ordered.ravel()
        low = 2 * values[firsts] - values[np.minimum(firsts + MARGIN_ROWS, lasts)]
        high = 2 * values[lasts] - values[np.maximum(lasts - MARGIN_ROWS, firsts)]
        coordinates, is_lowest = part.start + firsts // len(points), firsts % len(points) == 0
        is_highest, is_long = np.roll(is_lowest, -1), lasts - firsts >= MARGIN_ROWS
        below = np.stack([coordinates, np.full(len(low), -np.inf), low])
        above = np.stack([coordinates, high, np.where(is_highest, np.inf, np.roll(low, -1))])
        # Scattered spikes would each have a gap, and say nothing of where the next will lie.
        is_kept = (above[1] < above[2]) & (is_highest | is_long | np.roll(is_long, -1))
        found += [below[:, is_lowest], above[:, is_kept]]
        ranks = np.minimum([0, 1, 1 + MARGIN_ROWS], len(points) - 1)
        for first, second, later in (-ordered[:, ranks].T, ordered[:, -1 - ranks].T):
            depths += np.square(np.clip(first - (2 * second - later), 0, 1)).sum()
    return np.hstack(found), float(depths) / len(points)


def _measure_remoteness(
    prototypes: np.ndarray, reference: np.ndarray, threads: Threads
) -> np.ndarray:
    remoteness = np.zeros(len(prototypes))
    radii, reference_radii = np.full(len(prototypes), np.inf), np.full(len(reference), np.inf)
    for share in sorted(REMOTE_SHARES, reverse=True):  # so that each search bounds the next
        k = max(round(share * len(reference)) + 1, MIN_REMOTE_NEIGHBOURS)
        reference_radii = measure_kth_distances(reference, reference, k, threads, reference_radii)
        radii = measure_kth_distances(prototypes, reference, k, threads, radii)
        remoteness += np.maximum(radii**2 - np.quantile(reference_radii, USUAL_QUANTILE) ** 2, 0)
    return REMOTE_WEIGHT * remoteness / len(REMOTE_SHARES)


def _fit_residual_axes(residuals: np.ndarray) -> np.ndarray:
    """Return the residuals' main axes, each as long as brings its variance down to the rest's."""
    n_rows, width = residuals.shape
    peak = np.abs(residuals).max()
    if not peak:
        return np.zeros((width, 0))
    residuals = residuals / peak
    gram = residuals.T @ residuals if width <= n_rows else residuals @ residuals.T
    variances, axes = np.linalg.eigh(gram)
    variances, axes = np.maximum(variances[::-1], 0), axes[:, ::-1][:, :RESIDUAL_AXES]
    if width > n_rows:
        is_real = variances[: axes.shape[1]] > 1e-9 * variances[0]
        axes = residuals.T @ axes[:, is_real]
        axes /= np.linalg.norm(axes, axis=0)
    variances = variances * (width / variances.sum()) + VARIANCE_FLOOR
    rest = variances[RESIDUAL_AXES] if len(variances) > RESIDUAL_AXES else VARIANCE_FLOOR
    return axes * np.sqrt(1 - rest / variances[: axes.shape[1]])
