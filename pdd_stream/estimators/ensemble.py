"""FS-EOCC: one small model for each cluster of two overlapping clusterings."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from pdd_stream.estimators.base import BaseDetector, scores_by_block
from pdd_stream.estimators.clusters import Clustering, cluster_count
from pdd_stream.estimators.members import BaseLearner, check_signs, with_zeros_filled
from pdd_stream.estimators.training import Training, training_on
from pdd_stream.runtime.budget import MEGABYTE
from pdd_stream.runtime.disk.files import PathLike
from pdd_stream.runtime.errors import DataWarning, InputError, number_in, whole_number
from pdd_stream.runtime.options import DEFAULT_MEMORY
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.threads import Threads
from pdd_stream.store.plan import Plan
from pdd_stream.tables import Table

# The members being fitted or scored at one time share this much of the budget.
MEMBERS_SHARE = 0.6
FOLDER = "clusters"


class FSEOCC(BaseDetector):
    """The fast structural ensemble: accepts a row that the model of any one cluster accepts.

    The first clusters come from k-means. The second come from k-means started between those,
    at the midpoints of their minimum spanning tree, and so cover the seams. A row's anomaly score
    is the least, over the members, of minus `decision_function` divided by the member's unit.

    Args:
        estimator: An outlier detector with scikit-learn's conventions; by default a `FastCPDD`.
        n_clusters: The most clusters in the first round. By default it follows from `complexity`.
        complexity: The exponent a of a base learner that costs rows ** a: by default 1.5 for this
            library's estimators, and 2 for others.
        min_cluster_size: Smaller clusters join their neighbours. By default 50, or more if the
            base learner's k, n_neighbors or false_alarm_rate needs it.
        negatives: Whether to fit members as `fit(X, y)`, with y = -1 for the other clusters'
            rows. By default, when the base learner requires a y.
        theta: The highest accepted score; 0 is the plain union of the members. If not given, the
            union as a whole is calibrated for `false_alarm_rate`.
        Others: As in `pdd_stream.condense`, with `random_state` for `seed`.

    Attributes:
        estimators_, units_: The members, first round first, and what their scores are divided by.
        cluster_centers_, cluster_sizes_: For each member. Centres, like members, see scaled rows.
        n_clusters_: The clusters of the first round.
        theta_, threshold_, false_alarm_rate_: The values in use. Theta is the threshold.
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_clusters: int | None = None,
        complexity: float | None = None,
        min_cluster_size: int | None = None,
        negatives: bool | None = None,
        theta: float | None = None,
        false_alarm_rate: float | None = None,
        calibration: Any = "auto",
        scale: str | None = None,
        random_state: Any = 0,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        workdir: PathLike | None = None,
        progress: ProgressOption = None,
    ) -> None:
        self.estimator, self.n_clusters, self.complexity = estimator, n_clusters, complexity
        self.min_cluster_size, self.negatives = min_cluster_size, negatives
        self.theta, self.false_alarm_rate, self.calibration = theta, false_alarm_rate, calibration
        self.scale, self.random_state = scale, random_state
        self.memory, self.threads, self.workdir, self.progress = memory, threads, workdir, progress

    def _fit(self, table: Table) -> None:
        seed = self._seed()
        # scikit-learn takes no larger seed.
        learner = BaseLearner(self.estimator, self.negatives, seed % 2**32)
        # Here theta is a margin and not a distance, so it may be negative.
        theta = None if self.theta is None else number_in("theta", self.theta, "(-inf, inf)")
        options = self.get_params(deep=False) | {"theta": None if theta is None else 0.0}
        with training_on(table, options, seed) as training:
            training = training.without_theta_rows()
            with warnings.catch_warnings():
                # These would speak of single clusters, hundreds of times.
                warnings.simplefilter("ignore", DataWarning)
                warnings.filterwarnings("ignore", "Number of distinct", ConvergenceWarning)
                rounds = self._clusters(training, learner)
                fitted = [
                    one for found in rounds for one in self._members(training, learner, *found)
                ]
            self.estimators_ = [member for member, _ in fitted]
            # The other clusters' centres show both of a member's verdicts.
            check_signs(self.estimators_[0], rounds[0][0])
            self.units_ = with_zeros_filled(np.array([unit for _, unit in fitted]))
            if theta is None:
                theta = training.threshold(partial(self._union_scores, training.run))
        self.cluster_centers_, self.cluster_sizes_ = map(np.concatenate, zip(*rounds, strict=True))
        self.n_clusters_, self.false_alarm_rate_ = len(rounds[0][0]), training.rate
        self._transform = training.rows.transform
        self.theta_ = self.threshold_ = theta

    def _clusters(
        self, training: Training, learner: BaseLearner
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        complexity, least = learner.complexity, learner.least_rows
        if self.complexity is not None:
            complexity = number_in("complexity", self.complexity, "[1, inf)")
        if self.min_cluster_size is not None:
            least = whole_number("min_cluster_size", self.min_cluster_size)
        if self.n_clusters is None:
            count = cluster_count(training.size(), complexity, least)
        else:
            count = whole_number("n_clusters", self.n_clusters)
        rounds = Clustering(training).two_rounds(count, least, learner.seed)
        if learner.takes_negatives:
            rounds = [(centres, sizes) for centres, sizes in rounds if len(centres) > 1]
        if not rounds:
            raise InputError(
                "The base estimator needs other clusters as negatives, but the rows make only "
                "one; give more rows or a smaller min_cluster_size."
            )
        return rounds

    def _members(
        self, training: Training, learner: BaseLearner, centres: np.ndarray, sizes: np.ndarray
    ) -> list[tuple[Any, float]]:
        """Fit one round's members, as many at a time as the threads and the budget allow."""
        clustering, plan, run = Clustering(training), training.plan, training.run
        others = labels = None
        if learner.takes_negatives:
            others = clustering.sample(plan.sample_rows, learner.seed)
            labels = clustering.nearest(centres, others)
        most_rows = int(sizes.max()) + (0 if others is None else len(others))
        memory = _member_memory(plan, most_rows)
        at_once = min(max(int(MEMBERS_SHARE * plan.memory) // memory, 1), run.threads.count)

        def fit(numbered: tuple[int, np.ndarray | Path]) -> tuple[Any, float]:
            number, cluster = numbered
            negatives = None if others is None else others[labels != number]
            return learner.fit(cluster, negatives, memory, run.threads.count // at_once)

        try:
            clusters = clustering.gather(centres, sizes, FOLDER)
            with run.progress.phase("fitting members"):
                return Threads(at_once).map(fit, list(enumerate(clusters)))
        finally:
            if run.workdir.kept:
                run.workdir.keep_only(FOLDER, [])

    def _anomaly_scores(self, table: Table) -> np.ndarray:
        with Run(self.memory, self.threads, self.progress) as run:
            return scores_by_block(table, self._transform, partial(self._union_scores, run), run)

    def _union_scores(self, run: Run, points: np.ndarray) -> np.ndarray:
        def least_of(part: slice) -> np.ndarray:
            least = np.full(part.stop - part.start, np.inf)
            for member, unit in zip(self.estimators_, self.units_, strict=True):
                np.minimum(least, -member.decision_function(points[part]) / unit, out=least)
            return least

        parts = run.threads.split(len(points), 2048, len(points))
        return np.concatenate(run.threads.map(least_of, parts))


def _member_memory(plan: Plan, rows: int) -> int:
    """Room for the largest cluster, if two such fit. It must not depend on the threads."""
    wanted = 16 * MEGABYTE + 4 * rows * plan.row_bytes
    least = Plan.least_memory(plan.width, rows)
    return max(min(wanted, int(MEMBERS_SHARE * plan.memory) // 2), least)
