"""The PDD rule itself, with nothing condensed."""

from typing import Any, Self

import numpy as np

from pdd_stream.condensing.theta.choice import default_k
from pdd_stream.estimators.base import BaseDetector, scores_by_block
from pdd_stream.estimators.training import Training, training_on
from pdd_stream.runtime.disk.files import PathLike
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.options import DEFAULT_MEMORY
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.search.scoring import BallScorer
from pdd_stream.store.store import open_store
from pdd_stream.tables import Table


class PDD(BaseDetector):
    """Scores a row by the least distance + radius over all inliers, or over given prototypes.

    The model holds every inlier, so it is about as large as the data. The parameters are those of
    `pdd_stream.condense`, with `random_state` for `seed`.

    Attributes:
        prototypes_, radii_, support_: The rows kept, their radii and their positions.
        k_, theta_, threshold_, false_alarm_rate_: The values in use. Theta is the threshold, and
            `k_` is None when the radii were given.
    """

    def __init__(
        self,
        *,
        k: int | None = None,
        theta: float | None = None,
        false_alarm_rate: float | None = None,
        calibration: Any = "auto",
        metric: str = "euclidean",
        scale: str | None = None,
        random_state: Any = 0,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        workdir: PathLike | None = None,
        progress: ProgressOption = None,
    ) -> None:
        self.k, self.theta, self.false_alarm_rate = k, theta, false_alarm_rate
        self.calibration = calibration
        self.metric, self.scale, self.random_state = metric, scale, random_state
        self.memory, self.threads, self.workdir, self.progress = memory, threads, workdir, progress

    def fit(self, X: Any, y: Any = None, *, radii: Any = None) -> Self:
        """Learn from normal rows; or, given one radius for each, take the rows as prototypes."""
        if radii is not None and (self.theta is None or self.k or self.scale):
            raise InputError("Given radii need theta, and neither k nor scale; set them so.")
        table = self._training_table(X)
        with training_on(table, self.get_params(deep=False), self._seed()) as training:
            training = training.without_theta_rows()
            if radii is None:
                self._keep_inliers(training)
            else:
                self._keep_all(training, radii)
            self.prototypes_ = training.values_at(self.support_)
        self._transform, self._scorer = training.rows.transform, _LazyScorer()
        self.false_alarm_rate_, self.threshold_ = training.rate, self.theta_
        if not len(self.support_):
            warn(f"No row has {self.k_:,} rows within theta, so the model rejects everything.")
        return self

    def _keep_inliers(self, training: Training) -> None:
        store, run = open_store(training.rows, training.run), training.run
        self.k_: int | None = training.request.k or default_k(store.size, None)
        theta = training.request.theta
        radii_of, bound, kept = RadiusFinder(store, self.k_), np.inf if theta is None else theta, []
        for points, positions in training.blocks("measuring radii"):
            radii = radii_of(points, bound)
            kept.append([one[radii <= bound] for one in (points, radii, positions)])
        points, radii, positions = map(np.concatenate, zip(*kept, strict=True))
        if theta is None:
            # A row with a radius above theta accepts nothing, so dropping it changes no verdict.
            scorer = BallScorer(points, radii, store.metric)
            theta = training.threshold(lambda held_out: scorer.least(held_out, run.threads)[0])
        self.theta_ = theta
        self.radii_, self.support_ = radii[radii <= theta], positions[radii <= theta]

    def _keep_all(self, training: Training, radii: Any) -> None:
        radii, rows = np.asarray(radii), len(training.rows.span)
        if radii.shape != (rows,) or radii.dtype.kind not in "iuf":
            raise InputError(f"radii must be {rows:,} numbers, one for each row of X.")
        self.support_ = np.concatenate([where for _, where in training.blocks("reading")])
        self.radii_ = radii[self.support_].astype(np.float64)
        if not (np.isfinite(self.radii_) & (self.radii_ >= 0)).all():
            raise InputError("Some radii are negative or not finite; a radius is a distance.")
        self.k_, self.theta_ = None, float(self.theta or 0)

    def _anomaly_scores(self, table: Table) -> np.ndarray:
        scorer = self._scorer.of(self)
        with Run(self.memory, self.threads, self.progress) as run:
            return scores_by_block(
                table, self._transform, lambda points: scorer.least(points, run.threads)[0], run
            )


class _LazyScorer:
    """The index of the prototypes is built on first use and never pickled."""

    _built: BallScorer | None = None

    def of(self, model: PDD) -> BallScorer:
        if self._built is None:
            points = model._transform.apply(model.prototypes_)
            self._built = BallScorer(points, model.radii_, model._transform.metric)
        return self._built

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()
