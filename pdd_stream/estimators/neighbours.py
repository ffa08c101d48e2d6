"""NNDD, and CNNDD, which is NNDD over a subset."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pdd_stream.condensing.theta.choice import default_k
from pdd_stream.condensing.theta.probes import theta_level
from pdd_stream.estimators.base import BaseDetector, scores_by_block
from pdd_stream.estimators.norms import HeldPoints, NeighbourNorm
from pdd_stream.estimators.subset import consistent_subset
from pdd_stream.estimators.training import training_on
from pdd_stream.runtime.disk.files import PathLike
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.options import DEFAULT_MEMORY
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.store.rows import TrainingRows, settle
from pdd_stream.store.store import open_store
from pdd_stream.tables import Table

# CNNDD's subset grows with k, so its default does not grow with the rows.
SUBSET_K = 4


class _Neighbours(BaseDetector):
    _reference: HeldPoints | TrainingRows

    def __init__(
        self,
        *,
        k: int | None = None,
        theta: float | None = None,
        false_alarm_rate: float | None = None,
        calibration: Any = "auto",
        norm: float = np.inf,
        metric: str = "euclidean",
        scale: str | None = None,
        random_state: Any = 0,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        workdir: PathLike | None = None,
        progress: ProgressOption = None,
    ) -> None:
        self.k, self.theta, self.false_alarm_rate = k, theta, false_alarm_rate
        self.calibration, self.norm = calibration, norm
        self.metric, self.scale, self.random_state = metric, scale, random_state
        self.memory, self.threads, self.workdir, self.progress = memory, threads, workdir, progress

    def _anomaly_scores(self, table: Table) -> np.ndarray:
        reference = self._reference
        workdir = None if isinstance(reference, HeldPoints) else self.workdir
        with Run(self.memory, self.threads, self.progress, workdir) as run:
            if isinstance(reference, HeldPoints):
                store = reference.store(run)
            else:
                reference.table.check_unchanged()
                store = open_store(replace(reference, table=settle(reference.table, run)), run)
            scores = scores_by_block(table, self._transform, partial(self._rule.scores, store), run)
            run.check_inputs()
        return scores


class NNDD(_Neighbours):
    """Scores a row by a norm of the distances to its k nearest training rows.

    `norm` is 1 (their sum), 2, or infinity (the k-th distance). The other parameters are those of
    `pdd_stream.condense`, with `random_state` for `seed`.

    Training rows that fit `memory` are copied. Of a larger table only the description is kept,
    also in a pickle, and each scoring call indexes it anew, unless `workdir` keeps the index.

    Attributes:
        k_, theta_, threshold_, false_alarm_rate_: The values in use. Theta is the threshold.
    """

    def _fit(self, table: Table) -> None:
        rule = NeighbourNorm(1, self.norm)
        with training_on(table, self.get_params(deep=False), self._seed()) as training:
            training = training.without_theta_rows()
            rows, theta = training.rows, training.request.theta
            size = training.size()
            rule = replace(rule, k=training.request.k or default_k(size, None))
            if size <= training.plan.resident_rows:
                points = np.concatenate([points for points, _ in training.blocks("copying")])
                self._reference = HeldPoints(points, rows.transform.metric)
            elif table.one_shot:
                raise InputError(
                    "NNDD reads its training rows whenever it scores, and this iterator's do not "
                    "fit in memory; write them to a file, or use CNNDD or FastCPDD."
                )
            else:
                self._reference = replace(rows, table=table)
            if theta is None:
                held, run = self._reference, training.run
                store = held.store(run) if isinstance(held, HeldPoints) else open_store(rows, run)
                theta = training.threshold(partial(rule.scores, store))
        self._rule, self._transform = rule, rows.transform
        self.k_, self.false_alarm_rate_ = rule.k, training.rate
        self.theta_ = self.threshold_ = theta


class CNNDD(_Neighbours):
    """NNDD over a subset that gives every training row the same verdict at theta as all rows do.

    This is a reconstruction from the method's definition, not its author's algorithm. The
    parameters are those of `NNDD`, except that k is 4 by default.

    Attributes:
        prototypes_, support_: The rows of the subset, and their positions.
        k_, theta_, threshold_, false_alarm_rate_: The values in use, given or chosen.
    """

    def _fit(self, table: Table) -> None:
        rule = NeighbourNorm(1, self.norm)
        with training_on(table, self.get_params(deep=False), self._seed()) as training:
            rows, request, run = training.rows, training.request, training.run
            store, theta = open_store(rows, run), request.theta
            rule = replace(rule, k=request.k or min(SUBSET_K, store.size))
            if theta is None:
                scores = training.theta_scores(partial(rule.scores, store))
                theta = float(np.quantile(scores, theta_level(request.rate), method="lower"))
            self.support_ = consistent_subset(training, store, rule, theta)
            self.prototypes_ = training.values_at(self.support_)
            subset = HeldPoints(rows.transform.apply(self.prototypes_), store.metric)
            threshold = theta
            if request.theta is None:
                threshold = max(training.threshold(partial(rule.scores, subset.store(run))), theta)
        self._reference, self._rule, self._transform = subset, rule, rows.transform
        self.k_, self.false_alarm_rate_ = rule.k, training.rate
        self.theta_, self.threshold_ = theta, threshold
