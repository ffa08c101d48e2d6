"""FS-EOCC: one small detector, a *member*, for each cluster of two overlapping clusterings."""

import warnings
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import get_tags

from pdd_stream.estimators import clusters
from pdd_stream.estimators.base import BaseDetector, get_options, score_blocks
from pdd_stream.estimators.neighbours import NNDD
from pdd_stream.estimators.prototypes import FastCPDD
from pdd_stream.estimators.training import (
    choose_threshold,
    count_points,
    default_rate,
    start_training,
)
from pdd_stream.model.calibration import check_rate, rows_needed
from pdd_stream.runtime.errors import DataWarning, InputError, number_in, whole_number
from pdd_stream.runtime.memory import MEGABYTE
from pdd_stream.runtime.parallel import PYTHON_PARSER, Threads
from pdd_stream.runtime.plan import Plan
from pdd_stream.runtime.run import Run
from pdd_stream.tables import TableReader, as_table
from pdd_stream.training.preparation import PointScorer, Training

# The members being fitted or scored at one time share this much of the budget.
MEMBERS_SHARE = 0.6
FOLDER = "clusters"
# The default rate of our own members. At 1%, one cluster with a few remote rows gets so wide a
# threshold that it accepts the anomalies of all the others.
MEMBER_RATE = 0.1
# Their default size on a large cluster. At that rate they would keep about a third of its rows.
MEMBER_PROTOTYPES = 500
MIN_CLUSTER_ROWS = 50
# A member without a threshold has its unit judged on this many of its own rows.
UNIT_ROWS = 256


@dataclass(eq=False, repr=False)
class FSEOCC(BaseDetector):
    """The fast structural ensemble: accepts a row that the model of any one cluster accepts.

    The first clusters come from k-means. The second come from k-means started between those,
    at the midpoints of their minimum spanning tree, and so cover the seams. A row's anomaly score
    is the least, over the members, of minus `decision_function` divided by the member's unit.

    Every member scores every row, so scoring is slow. The parameters that are not listed here are
    those of `pdd_stream.condense`, with `random_state` for `seed`.

    Parameters
    ----------
    estimator : estimator, optional
        An outlier detector with scikit-learn's conventions; by default a `FastCPDD`.
    n_clusters : int, optional
        The most clusters in the first round. By default it follows from `complexity`.
    complexity : float, optional
        The exponent a of a base learner that costs rows ** a: by default 1.5 for this library's
        estimators, and 2 for others.
    min_cluster_size : int, optional
        Smaller clusters join their neighbours. By default 50, or more if the base learner's k,
        n_neighbors or false_alarm_rate needs it.
    negatives : bool, optional
        Whether to fit members as `fit(X, y)`, with y = -1 for the other clusters' rows. By
        default, when the base learner requires a y.
    theta : float, optional
        The highest accepted score; 0 is the plain union of the members. If it is not given, the
        union as a whole is calibrated for `false_alarm_rate`.
    scale : str or None
        By default "auto", but None if theta is given, here or to the base learner.

    Attributes
    ----------
    estimators_, units_
        The members, first round first, and what their scores are divided by.
    cluster_centers_, cluster_sizes_ : ndarray
        For each member. Centres, like members, see scaled rows.
    n_clusters_ : int
        The clusters of the first round.
    theta_, threshold_, false_alarm_rate_ : float
        The values in use. Theta is the threshold.

    Examples
    --------
    >>> import numpy as np
    >>> from pdd_stream.estimators import FSEOCC
    >>> normal = np.random.default_rng(0).normal(size=(1000, 2))
    >>> FSEOCC(n_clusters=2).fit(normal).predict([[0, 0], [9, 9]]).tolist()
    [1, -1]
    """

    estimator: Any = None
    _: KW_ONLY
    n_clusters: int | None = None
    complexity: float | None = None
    min_cluster_size: int | None = None
    negatives: bool | None = None
    theta: float | None = None

    def _fit(self, table: TableReader) -> None:
        options = get_options(self)
        # scikit-learn takes no larger seed.
        learner = _BaseLearner(self.estimator, self.negatives, options["seed"] % 2**32)
        # Here theta is a margin and not a distance, so it may be negative.
        theta = None if self.theta is None else number_in("theta", self.theta, "(-inf, inf)")
        options["theta"] = None if theta is None else 0.0
        has_theta = any(value is not None for value in learner.find_parameters("theta").values())
        if self.scale == "default" and has_theta:
            options["scale"] = None  # the base learner's theta is in the user's units

        def refit(fold: Training) -> PointScorer:
            members, units, _ = self._fit_ensemble(fold, learner)
            return partial(_score_union, members, units, fold.run.threads)

        with start_training(table, options) as training:
            members, units, rounds = self._fit_ensemble(training, learner)
            score = partial(_score_union, members, units, training.run.threads)
            threshold, rate = choose_threshold(training, lambda: score, refit)
        self.estimators_, self.units_, self._transform = members, units, training.rows.transform
        self.cluster_centers_, self.cluster_sizes_ = map(np.concatenate, zip(*rounds, strict=True))
        self.n_clusters_, self.false_alarm_rate_ = len(rounds[0][0]), rate
        self.theta_ = self.threshold_ = threshold if theta is None else theta

    def _score(self, table: TableReader) -> np.ndarray:
        with Run(self.memory, self.threads, self.progress) as run:
            score = partial(_score_union, self.estimators_, self.units_, run.threads)
            return score_blocks(table, self._transform, score, run)

    def _fit_ensemble(
        self, training: Training, learner: "_BaseLearner"
    ) -> tuple[list[Any], np.ndarray, list[clusters.Round]]:
        """Return the members of both rounds, their units, and the rounds."""
        with warnings.catch_warnings():
            # These would speak of single clusters, hundreds of times.
            warnings.simplefilter("ignore", DataWarning)
            warnings.filterwarnings("ignore", "Number of distinct", ConvergenceWarning)
            rounds = self._find_clusters(training, learner)
            fitted = []
            for centres, sizes in rounds:
                fitted += _fit_members(training, learner, centres, sizes)
        members, units = [member for member, _ in fitted], np.array([unit for _, unit in fitted])
        # The other clusters' centres show both of a member's verdicts.
        _check_signs(members[0], rounds[0][0])
        # A cluster of duplicates has no unit of its own, so it takes the median of the others.
        usable = np.isfinite(units) & (units > 0)
        units[~usable] = np.median(units[usable]) if usable.any() else 1.0
        return members, units, rounds

    def _find_clusters(self, training: Training, learner: "_BaseLearner") -> list[clusters.Round]:
        # Our searches prune, so their cost lies between linear and quadratic.
        complexity, min_rows = 1.5 if learner.is_ours else 2.0, learner.count_min_rows()
        if self.complexity is not None:
            complexity = number_in("complexity", self.complexity, "[1, inf)")
        if self.min_cluster_size is not None:
            min_rows = whole_number("min_cluster_size", self.min_cluster_size)
        if self.n_clusters is None:
            count = clusters.count_clusters(count_points(training), complexity, min_rows)
        else:
            count = whole_number("n_clusters", self.n_clusters)
        rounds = clusters.find_rounds(training, count, min_rows, learner.seed)
        if learner.takes_negatives:
            rounds = [(centres, sizes) for centres, sizes in rounds if len(centres) > 1]
        if not rounds:
            raise InputError(
                "The base estimator needs other clusters as negatives, but the rows make only "
                "one; give more rows or a smaller min_cluster_size."
            )
        return rounds


class _BaseLearner:
    """The estimator that the members are copies of. None stands for a `FastCPDD`."""

    def __init__(self, estimator: Any, negatives: bool | None, seed: int) -> None:
        self.estimator = FastCPDD(random_state=None) if estimator is None else estimator
        self.is_ours, self.seed = isinstance(self.estimator, BaseDetector), seed
        if negatives and self.is_ours:
            raise InputError("This library's estimators take no negatives; leave negatives out.")
        for method in ("get_params", "fit", "predict", "decision_function"):
            if not hasattr(self.estimator, method):
                raise InputError(
                    f"The base estimator has no {method}; give a scikit-learn outlier detector "
                    "that can score new rows."
                )
        if negatives is None and hasattr(self.estimator, "__sklearn_tags__"):
            negatives = get_tags(self.estimator).target_tags.required
        self.takes_negatives = bool(negatives)

    def find_parameters(self, *names: str) -> dict[str, Any]:
        """Return the parameters of these names, in any of its steps, by their full names."""
        options = self.estimator.get_params()
        return {path: options[path] for path in options if path.rpartition("__")[2] in names}

    def count_min_rows(self) -> int:
        """Return the smallest cluster that has room for its own neighbours and held-out rows."""
        ks = self.find_parameters("k", "n_neighbors").values()
        rates = self.find_parameters("false_alarm_rate").values()
        needs = [3 * int(k) for k in ks if isinstance(k, Integral)]
        needs += [2 * rows_needed(check_rate(rate)) for rate in rates if rate is not None]
        return max([MIN_CLUSTER_ROWS, *needs])

    def fit(
        self, cluster: Path, negatives: np.ndarray | None, memory: int, threads: int
    ) -> tuple[Any, float]:
        """Return a member fitted on one cluster, and the unit of its `decision_function`.

        Dividing by its threshold makes a distance relative to its cluster's, and gives every
        OneClassSVM the same score far from its rows. Dividing by a spread would not: there the
        member with the widest spread would cap the score of every remote row.
        """
        table = as_table(cluster)
        size = table.known_rows or 0
        member = self._make_member(size, memory, threads)
        # An NNDD would go on reading the cluster's file, which is about to be removed.
        if self.is_ours and not isinstance(member, NNDD):
            member.fit(table)
        else:
            with PYTHON_PARSER:
                rows = np.load(cluster)
            if negatives is None:
                member.fit(rows)
            else:
                member.fit(np.vstack([rows, negatives]), np.repeat([1, -1], [size, len(negatives)]))
        if self.is_ours:
            member.set_params(threads=1)  # scoring is shared out by the ensemble
        offset = getattr(member[-1] if hasattr(member, "steps") else member, "offset_", None)
        if offset is not None:
            return member, float(np.abs(offset).item())
        own_rows = table.gather(np.arange(0, size, -(-size // UNIT_ROWS))).values
        return member, float(np.median(np.abs(member.decision_function(own_rows))))

    def _make_member(self, size: int, memory: int, threads: int) -> Any:
        member, seeds = clone(self.estimator), self.find_parameters("random_state")
        member.set_params(**{path: self.seed for path in seeds if seeds[path] is None})
        if not self.is_ours:
            return member
        member.set_params(memory=memory, threads=threads, workdir=None, progress=None)
        if member.scale == "default":
            member.set_params(scale=None)  # the ensemble has seen to the scale
        if getattr(member, "theta", None) is None:
            if member.false_alarm_rate is None:
                member.set_params(false_alarm_rate=max(MEMBER_RATE, default_rate(size)))
            if getattr(member, "max_prototypes", 0) is None and size > 4 * MEMBER_PROTOTYPES:
                member.set_params(max_prototypes=MEMBER_PROTOTYPES)
        return member


def _fit_members(
    training: Training, learner: _BaseLearner, centres: np.ndarray, sizes: np.ndarray
) -> list[tuple[Any, float]]:
    """Fit one round's members, as many at a time as the threads and the budget allow."""
    plan, run = training.plan, training.run
    others = labels = None
    if learner.takes_negatives:
        others = clusters.sample_points(training, plan.sample_rows, learner.seed)
        labels = clusters.assign(training, centres, others)
    max_rows = int(sizes.max()) + (0 if others is None else len(others))
    memory = _plan_member_memory(plan, max_rows)
    at_once = min(max(int(MEMBERS_SHARE * plan.memory) // memory, 1), run.threads.count)

    def fit(number: int) -> tuple[Any, float]:
        negatives = None if others is None else others[labels != number]
        return learner.fit(files[number], negatives, memory, run.threads.count // at_once)

    try:
        files = clusters.write_clusters(training, centres, sizes, run.workdir.folder(FOLDER))
        with run.progress.phase("fitting members"):
            return Threads(at_once).map(fit, range(len(files)))
    finally:
        if run.workdir.kept:
            run.workdir.keep_only(FOLDER, [])


def _score_union(
    members: list[Any], units: np.ndarray, threads: Threads, points: np.ndarray
) -> np.ndarray:
    """Return each point's lowest anomaly score among the members, each in its own unit."""

    def score_part(part: slice) -> np.ndarray:
        lowest = np.full(part.stop - part.start, np.inf)
        for member, unit in zip(members, units, strict=True):
            np.minimum(lowest, -member.decision_function(points[part]) / unit, out=lowest)
        return lowest

    return np.concatenate(threads.map(score_part, threads.split(len(points), 2048, len(points))))


def _plan_member_memory(plan: Plan, rows: int) -> int:
    """Return room for the largest cluster, if two such fit, whatever the number of threads."""
    wanted = 16 * MEGABYTE + 4 * rows * plan.row_bytes
    min_memory = Plan.min_index_memory(plan.width, rows)
    return max(min(wanted, int(MEMBERS_SHARE * plan.memory) // 2), min_memory)


def _check_signs(member: Any, points: np.ndarray) -> None:
    """Refuse a learner with other conventions, whose scores would be silently upside down."""
    margins, labels = member.decision_function(points), member.predict(points)
    clear = margins != 0
    if not np.array_equal(np.sign(margins[clear]), labels[clear]):
        raise InputError(
            f"{type(member).__name__} does not follow scikit-learn's signs; wrap it so that "
            "predict gives +1 and decision_function is positive for normal rows."
        )
