"""Fitting the blend rule to chosen prototypes: each one's doubt, and the slack."""

from dataclasses import replace

import numpy as np

from pdd_stream.fitting.selection import kth_gaps
from pdd_stream.rules import BlendRule
from pdd_stream.runtime.host.blas import one_blas_thread
from pdd_stream.runtime.threads import Threads

K, RADIUS_WEIGHT = 5, 0.03
# A tight clump of anomalies has small radii, but is remote: it must reach farther for this share
# of the rows than most rows must. The cap spares the rare normal states that are remote too.
REMOTE_GROUP, USUAL_SHARE, REMOTE_CAP = 0.02, 0.95, 4
# Unless anomalies were declared, remoteness counts for this much, and adds to a squared score at
# most this share of a usual row's.
REMOTE_WEIGHT, PASSING_SHARE = 0.1, 0.5
# The floor, in mean variances, keeps an axis that never missed from counting without limit.
SLACK_AXES, SLACK_FLOOR = 32, 0.5


def blend_for(
    prototypes: np.ndarray,
    radii: np.ndarray,
    k: int,
    reference: np.ndarray,
    contaminated: bool,
    threads: Threads,
) -> BlendRule:
    """`reference` is a uniform sample of the training points."""
    doubts = RADIUS_WEIGHT * radii**2
    rule = BlendRule(radii=radii, k=k, doubts=doubts, slack=np.zeros((prototypes.shape[1], 0)))
    if len(prototypes) < 2:
        return rule
    blender = rule.over(prototypes, "euclidean")
    count = min(rule.neighbours + 1, len(prototypes))
    gaps, nearest = blender.index.nearest(reference, count, threads)
    # A row that is a prototype may not explain itself.
    others = np.where(gaps[:, :1] == 0, nearest[:, 1:], nearest[:, :-1])
    scores, residuals = blender.solve(reference, others)
    # LAPACK's last digits depend on its threads, and a model must not.
    with one_blas_thread():
        slack = _slack(residuals)
        usual = np.quantile(scores**2 - np.square(residuals @ slack).sum(axis=1), USUAL_SHARE)
    remote = _remoteness(prototypes, reference, threads)
    if not contaminated:
        # Rows that the user calls normal may rank high for being rare, but must still pass.
        remote = np.minimum(
            REMOTE_WEIGHT * remote, PASSING_SHARE * max(usual, 0) / rule.cost_weight
        )
    return replace(rule, doubts=doubts + remote, slack=slack)


def _remoteness(prototypes: np.ndarray, reference: np.ndarray, threads: Threads) -> np.ndarray:
    k = max(round(REMOTE_GROUP * len(reference)), K)
    usual = np.quantile(kth_gaps(reference, reference, k, threads), USUAL_SHARE)
    farthest = np.full(len(prototypes), usual * np.sqrt(1 + REMOTE_CAP))
    return np.maximum(kth_gaps(prototypes, reference, k, threads, farthest) ** 2 - usual**2, 0)


def _slack(residuals: np.ndarray) -> np.ndarray:
    """The main axes of the residuals, each as long as brings its variance down to the rest's."""
    rows, width = residuals.shape
    if not (peak := np.abs(residuals).max()):
        return np.zeros((width, 0))
    residuals = residuals / peak
    variances, axes = np.linalg.eigh(
        residuals.T @ residuals if width <= rows else residuals @ residuals.T
    )
    variances, axes = np.maximum(variances[::-1], 0), axes[:, ::-1][:, :SLACK_AXES]
    if width > rows:
        real = variances[: axes.shape[1]] > 1e-9 * variances[0]
        axes = residuals.T @ axes[:, real]
        axes /= np.linalg.norm(axes, axis=0)
    variances = variances * (width / variances.sum()) + SLACK_FLOOR
    rest = variances[SLACK_AXES] if len(variances) > SLACK_AXES else SLACK_FLOOR
    return axes * np.sqrt(1 - rest / variances[: axes.shape[1]])
