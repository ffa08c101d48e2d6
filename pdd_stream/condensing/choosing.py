"""The defaults for k and theta. docs/quality.md has the measurements behind them."""

import numpy as np

from pdd_stream.condensing.holdout import points_at
from pdd_stream.search.neighbours import nearest_in_store
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.store.rows import TrainingRows

ROWS_PER_K, LEAST_K, MOST_K = 1000, 4, 1000
# Theta leaves at least this share of held-out rows above it.
SHARE_ABOVE_THETA = 0.05
NEIGHBOURS_SCORED = 3


def default_k(rows: int, max_prototypes: int | None) -> int:
    return min(max(rows // ROWS_PER_K, LEAST_K), MOST_K, rows)


def default_theta(
    radii_of: RadiusFinder, rows: TrainingRows, positions: np.ndarray, rate: float
) -> float:
    """A quantile of the scores that the rows at `positions` get from all other training rows.

    It lies well below the threshold that `rate` calls for, so that calibration has the last word.
    """
    run = radii_of.store.run
    if saved := run.checkpoints.load("theta"):
        return float(saved["theta"])
    with run.progress.phase("choosing theta"):
        batches = points_at(rows.table, positions, rows.transform, run)
        scores = np.concatenate([_scores(radii_of, rows, *batch) for batch in batches])
    level = max(min(1 - SHARE_ABOVE_THETA, 1 - 2 * rate), (1 - rate) / 2)
    theta = np.quantile(scores, level, method="lower")
    run.checkpoints.save("theta", {"theta": np.array(theta)})
    return float(theta)


def _scores(
    radii_of: RadiusFinder, rows: TrainingRows, points: np.ndarray, own: np.ndarray
) -> np.ndarray:
    """The least d + r over a few nearest rows, which is seldom far above that over all rows."""
    store = radii_of.store
    if store.size == 1:
        return nearest_in_store(store, points, 1)[0][:, 0]
    distances, positions = nearest_in_store(store, points, min(NEIGHBOURS_SCORED, store.size))
    distinct, which = np.unique(positions, return_inverse=True)
    batches = points_at(rows.table, distinct, rows.transform, store.run)
    radii = np.concatenate([radii_of(neighbours) for neighbours, _ in batches])
    scores = distances + radii[which].reshape(distances.shape)
    return np.where(positions == own[:, None], np.inf, scores).min(axis=1)
