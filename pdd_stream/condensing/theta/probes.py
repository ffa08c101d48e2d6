"""What the first set of held-out rows shows about theta."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pdd_stream.condensing.covering.fast_cpdd.shortcut import shortcut_pays
from pdd_stream.condensing.covering.problem import CoverOptions
from pdd_stream.preparing.holdout import points_at
from pdd_stream.preparing.requests import Request
from pdd_stream.preparing.training import Prepared
from pdd_stream.search.neighbours import nearest_in_store
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.search.sampling import sample_rows
from pdd_stream.search.scoring import BallScorer
from pdd_stream.store.rows import TrainingRows
from pdd_stream.store.store import Store
from pdd_stream.store.wide.index import is_wide

# Theta leaves at least this share of held-out rows above it.
SHARE_ABOVE_THETA = 0.05
NEIGHBOURS_SCORED = 3
DEFAULT_SAMPLE = 4096
# Roughly the searches that a probe leads to, and the share of the rows that a cover then draws.
SEARCHES_PER_PROBE, CANDIDATE_SHARE = 3, 0.05


class Probes(NamedTuple):
    """What the first held-out set shows, a value for each row. Radii may be estimates."""

    radii: np.ndarray  # distances to the k-th nearest training row
    near: np.ndarray  # distances to the nearest of `sampled` random training rows
    far: np.ndarray  # the same for an eighth of those
    scores: np.ndarray  # against their nearest rows, exact from `theta_level` up, unless filling
    sampled: np.ndarray


def probe(
    radii_of: RadiusFinder, prepared: Prepared, request: Request, options: CoverOptions
) -> Probes:
    store, rows, run = radii_of.store, prepared.rows, radii_of.store.run
    if saved := run.checkpoints.load("probes"):
        return Probes(**saved)
    size = max(min(request.max_prototypes or DEFAULT_SAMPLE, store.plan.sample_rows // 2), 8)
    found, neighbours = [], []
    radii_at = radii_of.estimate if shortcut_pays(radii_of, options) else radii_of
    with run.progress.phase("choosing theta"):
        searches = SEARCHES_PER_PROBE * len(prepared.held.for_theta)
        radii_of.expect(searches + int(CANDIDATE_SHARE * store.size))
        sample = sample_rows(store, size, options.seed).points
        scorers = [
            BallScorer(some, np.zeros(len(some)), store.metric)
            for some in (sample, sample[: -(-len(sample) // 8)])
        ]
        for points, own in points_at(rows.table, prepared.held.for_theta, rows.transform, run):
            gaps = [scorer.least(points, run.threads)[0] for scorer in scorers]
            found.append((radii_at(points), *gaps))
            if not request.max_prototypes:
                neighbours.append(_neighbours(store, points, own))
        scores = np.empty(0)
        if neighbours:
            distances, positions = map(np.concatenate, zip(*neighbours, strict=True))
            scores = _scores(store, radii_at, rows, distances, positions, theta_level(request.rate))
    radii, near, far = map(np.concatenate, zip(*found, strict=True))
    probes = Probes(radii, near, far, scores, np.array(len(sample)))
    run.save("probes", probes._asdict())
    return probes


def theta_level(rate: float) -> float:
    """Well below the threshold that the rate calls for, so that calibration has the last word."""
    return max(min(1 - SHARE_ABOVE_THETA, 1 - 2 * rate), (1 - rate) / 2)


def _neighbours(store: Store, points: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distances, positions = nearest_in_store(store, points, min(NEIGHBOURS_SCORED, store.size))
    if store.size > 1:
        distances[positions == own[:, None]] = np.inf
    return distances, positions


def _scores(
    store: Store,
    radii_at: Callable[[np.ndarray], np.ndarray],
    rows: TrainingRows,
    distances: np.ndarray,
    positions: np.ndarray,
    level: float,
) -> np.ndarray:
    """The least d + r over a few nearest rows, which is seldom far above that over all rows.

    Only the quantile at `level` is used, so a score that is surely below it may be too high.
    """
    radii = np.full(distances.shape, np.inf)

    def measure(wanted: np.ndarray) -> np.ndarray:
        if (wanted := wanted & np.isinf(radii)).any():
            distinct, which = np.unique(positions[wanted], return_inverse=True)
            batches = points_at(rows.table, distinct, rows.transform, store.run)
            radii[wanted] = np.concatenate([radii_at(points) for points, _ in batches])[which]
        return (distances + radii).min(axis=1)

    # Under boxes a radius is cheap, and a further sweep is not.
    if store.is_regrouped or not is_wide(store.size, store.plan.width):
        return measure(np.array(True))
    bounds = measure(np.arange(distances.shape[1]) == distances.argmin(axis=1)[:, None])
    highest = bounds >= np.quantile(bounds, max(1 - 3 * (1 - level), 0), method="lower")
    scores = measure(highest[:, None])
    least_quantile = np.quantile(np.where(highest, scores, 0), level, method="lower")
    return measure(scores[:, None] >= least_quantile)
