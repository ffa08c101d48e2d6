"""Choosing k and theta when the user gives neither. docs/quality.md has the measurements.

Some normal rows, the *probes*, show which theta accepts most new rows, and roughly how the size of
a cover depends on theta. That size rises with theta while rows turn into inliers, and then falls
as balls grow. If a cover must fit a size, `ThetaSearch` looks for a theta on the falling side. It
stays there by never going below a *floor*, at which most rows are inliers.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pdd_stream.cpdd.coverage import RowSample, sample_index
from pdd_stream.runtime.errors import warn
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.search.index import Index
from pdd_stream.search.partitioned import PartitionedIndex
from pdd_stream.search.quantize import is_wide
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.search.rows import TrainingRows

ROWS_PER_K, MIN_K, MAX_K = 1000, 4, 1000
# Few prototypes need wide balls, and a ball's width is what the radius leaves of theta. So a
# small `max_prototypes` lowers k.
PROTOTYPES_PER_K, MIN_LIMITED_K = 1000, 3
DEFAULT_MAX_PROTOTYPES = 100_000

# Theta leaves at least this share of the probes above it.
SHARE_ABOVE_THETA = 0.05
# A probe is scored against this many of its nearest rows.
NEIGHBOURS_SCORED = 3
# So many random rows stand in for the prototypes, unless `max_prototypes` says how many there are.
DEFAULT_RANDOM_ROWS = 4096
# Roughly the searches that a probe leads to, and the share of the rows that a cover then draws.
SEARCHES_PER_PROBE, CANDIDATE_SHARE = 3, 0.05

# A row is remote if its radius exceeds these multiples of the radii's 90% quantile and of the
# distance between two typical rows, which is measured on so many pairs.
REMOTE_QUANTILES, REMOTE_DISTANCES, TYPICAL_PAIRS = 5, 2, 96
# Clean real tables have up to half a percent of remote rows. They are counted in a sample.
MAX_REMOTE_SHARE, MIN_REMOTE_ROWS, REMOTE_SAMPLE_ROWS = 0.007, 5, 8000
NORM_ORDERS = {"manhattan": 1, "chebyshev": np.inf}


def default_k(n_rows: int, max_prototypes: int | None) -> int:
    """Return a thousandth of the rows, within bounds, and less for a small model."""
    k = min(max(n_rows // ROWS_PER_K, MIN_K), MAX_K, n_rows)
    if max_prototypes is None:
        return k
    return min(k, max(max_prototypes // PROTOTYPES_PER_K, MIN_LIMITED_K))


def theta_quantile(rate: float) -> float:
    """Return the quantile of normal scores at which theta lies, well below the threshold."""
    return max(min(1 - SHARE_ABOVE_THETA, 1 - 2 * rate), (1 - rate) / 2)


class SizeTarget(NamedTuple):
    """The size that a cover must fit at a theta of at least `floor`, and the theta to try first.

    A cover is thought to have that size at `guessed_theta`, and near there to shrink as theta to
    the power `-steepness`.
    """

    max_size: float
    floor: float
    first_theta: float
    guessed_theta: float
    steepness: float


def choose_target(
    radius_finder: RadiusFinder,
    rows: TrainingRows,
    positions: np.ndarray,
    rate: float,
    max_prototypes: int | None,
    estimate_radii: bool,
    seed: int,
) -> tuple[SizeTarget, np.ndarray]:
    """Measure the probes at `positions`, and return the target of a cover with their radii.

    Without `max_prototypes`, the floor accepts most probes and is nearly always the answer. With
    it, the model should use its room, so the floor only has to make most probes inliers.
    """
    index, run = radius_finder.index, radius_finder.index.run
    find_radii = radius_finder.estimate if estimate_radii else radius_finder
    if index.resident is not None:
        n_candidates = int(CANDIDATE_SHARE * index.size)
        index.resident.expect(SEARCHES_PER_PROBE * len(positions) + n_candidates)
    size = max(min(max_prototypes or DEFAULT_RANDOM_ROWS, index.plan.sample_rows // 2), 8)
    if estimate_radii:
        sample = sample_reference(radius_finder, size, seed).points
    else:
        sample = sample_index(index, size, seed).points
    random_rows = [
        Index(points, index.metric, Threads(1))
        for points in (sample, sample[: math.ceil(len(sample) / 8)])
    ]

    measured = []
    for batch in slices(len(positions), index.plan.block_rows):
        points = rows.points_at(positions[batch], run)
        found = [
            find_radii(points),
            *(some.min_score(points, run.threads)[0] for some in random_rows),
        ]
        if max_prototypes is None:
            found += _find_other_neighbours(index, points, positions[batch])
        measured.append(found)
    radii, near, far, *neighbours = map(np.concatenate, zip(*measured, strict=True))

    max_size, quantile = max_prototypes or DEFAULT_MAX_PROTOTYPES, theta_quantile(rate)
    guess, steepness = _guess_theta(radii + near, radii + far, len(sample), max_size, index.size)
    if max_prototypes is None:
        scores = _score_by_neighbours(index, rows, find_radii, quantile, *neighbours)
        first_theta = floor = float(np.quantile(scores, quantile, method="lower"))
    else:
        quantile = max(quantile, min(max_size / index.size, 1))
        floor = float(np.quantile(radii, quantile, method="higher"))
        first_theta = guess if (radii + near).any() else floor  # or else all rows are copies
    return SizeTarget(max_size, floor, first_theta, guess, steepness), radii


def sample_reference(radius_finder: RadiusFinder, size: int, seed: int) -> RowSample:
    """Draw up to `size` rows from the sample that estimates radii, which takes no sweep."""
    reference, index = radius_finder.reference, radius_finder.index
    slots = np.random.default_rng(seed).permutation(len(reference))[:size]
    points, positions = reference.points_at(slots, index.plan.dtype), reference.positions_at(slots)
    return RowSample(np.arange(len(slots)), points, positions, index.size)


def _guess_theta(
    near_scores: np.ndarray, far_scores: np.ndarray, n_random: int, max_size: int, n_rows: int
) -> tuple[float, float]:
    """Return the guessed theta and the steepness.

    The probes' scores are against `n_random` random rows, and against an eighth of those.
    """
    # The more prototypes there is room for, the more of the remote rows can have their own.
    quantile = min(max(1 - 2.3 * max_size / n_rows, 0.3), 0.98)
    low, high = (float(np.quantile(scores, quantile)) for scores in (near_scores, far_scores))
    steepness = math.log(8) / math.log(high / low) if high > low > 0 else 4
    steepness = min(max(steepness, 1), 16)
    # With copies everywhere, all scores can be 0 and yet some rare rows need a positive theta.
    low = low or float(far_scores.max()) / 8 or 1.0
    return low * (n_random / max_size) ** (1 / steepness), steepness


def _find_other_neighbours(
    index: PartitionedIndex, points: np.ndarray, own_positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a few nearest rows. A probe that is in the index is not its own neighbour."""
    distances, positions = index.nearest(points, min(NEIGHBOURS_SCORED, index.size))
    if index.size > 1:
        distances[positions == own_positions[:, None]] = np.inf
    return distances, positions


def _score_by_neighbours(
    index: PartitionedIndex,
    rows: TrainingRows,
    find_radii: Callable[[np.ndarray], np.ndarray],
    quantile: float,
    distances: np.ndarray,
    positions: np.ndarray,
) -> np.ndarray:
    """Return the least d + r over a few neighbours, which is seldom far above that over all rows.

    Only the `quantile` of these scores is used, so one that is surely below it may be too high.
    """
    radii = np.full(distances.shape, np.inf)

    def measure(wanted: np.ndarray) -> np.ndarray:
        """Find the radii of the wanted neighbours, and return the scores known by then."""
        missing = wanted & np.isinf(radii)
        if missing.any():
            distinct, which = np.unique(positions[missing], return_inverse=True)
            batches = slices(len(distinct), index.plan.block_rows)
            found = [find_radii(rows.points_at(distinct[batch], index.run)) for batch in batches]
            radii[missing] = np.concatenate(found)[which]
        return (distances + radii).min(axis=1)

    # Under boxes a radius is cheap, and a further sweep is not.
    if index.is_regrouped or not is_wide(index.size, index.plan.width):
        return measure(np.array(True))
    # The nearest neighbour alone bounds a score. Only bounds near the quantile are made exact.
    bounds = measure(np.arange(distances.shape[1]) == distances.argmin(axis=1)[:, None])
    is_high = bounds >= np.quantile(bounds, max(1 - 3 * (1 - quantile), 0), method="lower")
    scores = measure(is_high[:, None])
    min_quantile = np.quantile(np.where(is_high, scores, 0), quantile, method="lower")
    return measure(scores[:, None] >= min_quantile)


def check_remote_rows(
    radius_finder: RadiusFinder, rows: TrainingRows, positions: np.ndarray, radii: np.ndarray
) -> None:
    """Warn if many training rows are remote. They are counted only if the probes hint at some."""
    index, run = radius_finder.index, radius_finder.index.run
    n_points = min(TYPICAL_PAIRS + 1, index.plan.block_rows)
    points = rows.points_at(np.random.default_rng(0).permutation(positions)[:n_points], run)
    differences = np.diff(points.astype(np.float64), axis=0)
    distances = np.linalg.norm(differences, NORM_ORDERS.get(index.metric), axis=1)
    if not len(distances) or not np.median(distances):
        return
    limit = max(REMOTE_QUANTILES * np.quantile(radii, 0.9), REMOTE_DISTANCES * np.median(distances))
    if np.mean(radii > limit) < MAX_REMOTE_SHARE / 2:
        return
    with run.progress.phase("looking at remote rows"):
        points = sample_index(index, min(REMOTE_SAMPLE_ROWS, index.plan.sample_rows), 0).points
        n_remote = np.count_nonzero(radius_finder(points, limit) > limit)
    if n_remote >= max(MIN_REMOTE_ROWS, MAX_REMOTE_SHARE * len(points)):
        warn(
            f"About {n_remote / len(points):.1%} of the rows have radii far above the rest, which "
            "can raise the threshold and hide real anomalies; remove them if they are anomalies, "
            f"or lower k from {radius_finder.k:,} if they are small normal groups."
        )


class Trial(NamedTuple):
    """A theta that was tried, and the size of its cover, which is estimated if it was given up."""

    theta: float
    size: float


class ThetaSearch:
    """Proposes thetas at which a cover should take `target_share` of the largest size allowed.

    It follows a power law through the trials so far. No proposal is below the floor, or more than
    `max_rise` times the theta before it.
    """

    def __init__(self, target: SizeTarget, target_share: float, max_rise: float = math.inf) -> None:
        self.trials: list[Trial] = []
        self._target, self._max_rise = target, max_rise
        self._aim = max(target_share * target.max_size, 1)

    def record(self, theta: float, size: float) -> None:
        self.trials.append(Trial(theta, size))

    def propose(self) -> float:
        if not self.trials:
            return max(self._target.first_theta, self._target.floor)
        max_size, last_theta = self._target.max_size, self.trials[-1].theta
        too_large = max((trial for trial in self.trials if trial.size > max_size), default=None)
        fitting = min((trial for trial in self.trials if trial.size <= max_size), default=None)
        if too_large and fitting and too_large.theta > 0:
            theta = self._interpolate(too_large, fitting)
        else:
            theta = self._extrapolate(fitting or self.trials[-1], bool(too_large and fitting))
        if last_theta:
            theta = min(theta, self._max_rise * last_theta)
        return max(theta, self._target.floor)

    def _interpolate(self, too_large: Trial, fitting: Trial) -> float:
        span = math.log(too_large.size / max(fitting.size, 0.5))
        share = math.log(too_large.size / self._aim) / span
        # A cover of one or two stays so at any larger theta, which says nothing of the slope.
        share = min(max(share, 0.15), 0.85 if fitting.size > 2 else 0.5)
        return too_large.theta * (fitting.theta / too_large.theta) ** share

    def _extrapolate(self, last: Trial, is_bracketed: bool) -> float:
        if last.theta == 0:
            return self._target.guessed_theta
        steepness, n_trials = self._target.steepness, len(self.trials)
        if n_trials > 1 and not is_bracketed and min(self.trials[-2]) > 0 and last.size > 0:
            before = self.trials[-2]
            seen = math.log(before.size / last.size) / math.log(last.theta / before.theta)
            steepness = min(max(seen, steepness / 3 ** (n_trials - 1)), 2 * steepness)
        step = math.log(max(last.size, 0.5) / self._aim) / steepness
        # Sizes can be rough or flat, so a long step is allowed only after short ones have failed.
        max_step = min(0.5 * 1.6**n_trials, 20)
        return last.theta * math.exp(min(max(step, -max_step), max_step))
