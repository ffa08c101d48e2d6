"""FS-EOCC: one small detector, a *member*, for each cluster of two overlapping clusterings."""

import math
import warnings
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import minimum_spanning_tree
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import get_tags
from threadpoolctl import threadpool_limits

from pdd_stream.estimators.base import BaseDetector, get_options, score_blocks
from pdd_stream.estimators.neighbours import NNDD
from pdd_stream.estimators.prototypes import FastCPDD
from pdd_stream.estimators.training import (
    choose_threshold,
    count_points,
    default_rate,
    read_points,
    start_training,
)
from pdd_stream.model.calibration import check_rate, rows_needed
from pdd_stream.runtime.arrays import group_rows
from pdd_stream.runtime.errors import DataWarning, InputError
from pdd_stream.runtime.memory import MEGABYTE
from pdd_stream.runtime.parallel import PYTHON_PARSER, Threads
from pdd_stream.runtime.parameters import number_in, whole_number
from pdd_stream.runtime.plan import Plan
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.sampling import BottomK, row_keys
from pdd_stream.search.index import Index
from pdd_stream.search.neighbours import knn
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
# K-means sees a uniform sample: this many rows for each cluster, and no fewer in all.
ROWS_PER_CLUSTER, MIN_SAMPLE_ROWS = 40, 10_000
# Drawing the sample holds up to twice its rows, and then a copy of those.
SAMPLE_COPIES = 4
# The centres only share out the rows, so they need not converge.
K_MEANS_ITERATIONS = 30
# The distances between centres, as lists, as a matrix and as a graph.
CENTRE_PAIR_BYTES = 64

# The centres of one round's clusters, and their sizes.
Round = tuple[np.ndarray, np.ndarray]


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
    ) -> tuple[list[Any], np.ndarray, list[Round]]:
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

    def _find_clusters(self, training: Training, learner: "_BaseLearner") -> list[Round]:
        # Our searches prune, so their cost lies between linear and quadratic.
        complexity = 1.5 if learner.is_ours else 2.0
        if self.complexity is not None:
            complexity = number_in("complexity", self.complexity, "[1, inf)")
        min_rows = learner.count_min_rows()
        if self.min_cluster_size is not None:
            min_rows = whole_number("min_cluster_size", self.min_cluster_size)
        if self.n_clusters is None:
            count = count_clusters(count_points(training), complexity, min_rows)
        else:
            count = whole_number("n_clusters", self.n_clusters)
        rounds = _find_rounds(training, count, min_rows, learner.seed)
        if learner.takes_negatives:
            rounds = [(centres, sizes) for centres, sizes in rounds if len(centres) > 1]
        if not rounds:
            raise InputError(
                "The base estimator needs other clusters as negatives, but the rows make only "
                "one; give more rows or a smaller min_cluster_size."
            )
        return rounds


# The clusters.


def count_clusters(rows: int, complexity: float, min_rows: int) -> int:
    """Return the first round's number of clusters, for a learner that costs rows ** complexity."""
    cheapest = (complexity - 1) ** (1 / complexity) * rows ** (1 - 1 / complexity)
    # Clusters are uneven, so the mean must be well above the smallest that a learner can use.
    return max(min(round(cheapest), math.isqrt(rows), rows // (2 * min_rows)), 1)


def _find_rounds(training: Training, count: int, min_rows: int, seed: int) -> list[Round]:
    """Return both rounds of clusters, or only the first if that is a single cluster."""
    plan = training.plan
    room = plan.share(2) // (SAMPLE_COPIES * (8 * plan.width + 16))
    size = min(max(ROWS_PER_CLUSTER * count, MIN_SAMPLE_ROWS), room)
    sample = _sample_points(training, size, seed).astype(np.float64, copy=False)

    def find_clusters(count: int, start: np.ndarray | str) -> Round:
        k_means = KMeans(
            count, init=start, n_init=1, max_iter=K_MEANS_ITERATIONS, random_state=seed
        )
        # One thread, because the order of its sums, and so the centres, would depend on the number.
        with threadpool_limits(1):
            k_means.fit(sample)
        return _drop_small(training, k_means.cluster_centers_, min_rows)

    max_count = math.isqrt(plan.share(4) // CENTRE_PAIR_BYTES)
    first = find_clusters(min(count, len(np.unique(sample, axis=0)), max_count), "k-means++")
    if len(first[0]) == 1:
        return [first]
    midpoints = _find_midpoints(first[0], plan.memory)
    return [first, find_clusters(len(midpoints), midpoints)]


def _sample_points(training: Training, size: int, seed: int) -> np.ndarray:
    """Return up to `size` training points, drawn uniformly."""
    sample = BottomK(size)
    for points, positions in read_points(training, "sampling"):
        keys = row_keys(int(positions[0]), int(positions[-1] - positions[0]) + 1, seed)
        sample.offer(keys[positions - positions[0]], points)
    return sample.result()[1]


def _assign(training: Training, centres: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the number of each point's nearest centre, the earliest on a tie."""
    return Index(centres).min_score(points, training.run.threads)[1]


def _write_clusters(
    training: Training, centres: np.ndarray, sizes: np.ndarray, folder: Path
) -> list[Path]:
    """Write each cluster's points, in input order, to a .npy file of its own."""
    rows, width = training.rows, training.plan.width
    dtype = rows.transform.apply(np.empty((0, width), rows.table.dtype)).dtype
    training.run.workdir.require_space(int(sizes.sum()) * width * dtype.itemsize)
    paths = [folder / f"{number}.npy" for number in range(len(centres))]
    for path, size in zip(paths, sizes.tolist(), strict=True):
        with path.open("wb") as file:
            header = {"descr": dtype.str, "fortran_order": False, "shape": (size, width)}
            np.lib.format.write_array_header_1_0(file, header)
    for points, _ in read_points(training, "sharing out the rows"):
        for cluster, own in group_rows(_assign(training, centres, points)):
            with paths[cluster].open("ab") as file:
                file.write(points[own].data)
    return paths


def _drop_small(training: Training, centres: np.ndarray, min_rows: int) -> Round:
    """Drop the centres with too few rows, which then go to their next nearest."""
    sizes = np.zeros(len(centres), np.int64)
    for points, _ in read_points(training, "measuring clusters"):
        sizes += np.bincount(_assign(training, centres, points), minlength=len(centres))
    kept = sizes >= min(min_rows, sizes.max())
    return (centres, sizes) if kept.all() else _drop_small(training, centres[kept], min_rows)


def _find_midpoints(centres: np.ndarray, memory: int) -> np.ndarray:
    """Return the middle of each edge of the centres' minimum spanning tree."""
    count = len(centres)
    distances, others = knn(centres, centres, count, memory=memory, threads=1)
    # Sparse, because SciPy reads a dense distance below 1e-8 as a missing edge.
    # Before 1.17 it takes only int32 indices.
    starts = np.arange(count + 1, dtype=np.int32) * count
    graph = csr_array((distances.ravel(), others.ravel().astype(np.int32), starts))
    ends = minimum_spanning_tree(graph).nonzero()
    return (centres[ends[0]] + centres[ends[1]]) / 2


# The members.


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
        others = _sample_points(training, plan.sample_rows, learner.seed)
        labels = _assign(training, centres, others)
    max_rows = int(sizes.max()) + (0 if others is None else len(others))
    memory = _plan_member_memory(plan, max_rows)
    at_once = min(max(int(MEMBERS_SHARE * plan.memory) // memory, 1), run.threads.count)

    def fit(number: int) -> tuple[Any, float]:
        negatives = None if others is None else others[labels != number]
        return learner.fit(files[number], negatives, memory, run.threads.count // at_once)

    try:
        files = _write_clusters(training, centres, sizes, run.workdir.folder(FOLDER))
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
