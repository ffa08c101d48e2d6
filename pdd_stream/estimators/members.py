"""FS-EOCC's members: a copy of the base learner for each cluster, and a scale for their scores."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils import get_tags

from pdd_stream.estimators.base import BaseDetector
from pdd_stream.estimators.condensed import FastCPDD
from pdd_stream.estimators.neighbours import NNDD
from pdd_stream.estimators.training import default_rate
from pdd_stream.preparing.holdout import least_rows
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.host.python_parser import PYTHON_PARSER
from pdd_stream.tables import open_table

# The default rate of our own members. At 1%, one cluster with a few remote rows gets so wide a
# threshold that it accepts the anomalies of all the others.
MEMBER_RATE = 0.1
# Their default size on a large cluster. At that rate they would keep about a third of its rows.
MEMBER_PROTOTYPES = 500
LEAST_CLUSTER_ROWS = 50
# A member without a threshold has its scale judged on this many of its own rows.
PROBE_ROWS = 256


@dataclass(frozen=True, eq=False)
class BaseLearner:
    """The user's estimator; None stands for a `FastCPDD`."""

    estimator: Any
    negatives: bool | None
    seed: int

    def __post_init__(self) -> None:
        if self.negatives and self.is_ours:
            raise InputError("This library's estimators take no negatives; leave negatives out.")
        needed = ("get_params", "fit", "predict", "decision_function")
        missing = [name for name in needed if not hasattr(self.estimator, name)]
        if self.estimator is not None and missing:
            raise InputError(
                f"The base estimator has no {missing[0]}; give a scikit-learn outlier detector "
                "that can score new rows."
            )

    @property
    def is_ours(self) -> bool:
        return self.estimator is None or isinstance(self.estimator, BaseDetector)

    @property
    def complexity(self) -> float:
        """Our searches prune, so their cost lies between linear and quadratic."""
        return 1.5 if self.is_ours else 2.0

    @property
    def takes_negatives(self) -> bool:
        if self.negatives is not None:
            return bool(self.negatives)
        tagged = hasattr(self.estimator, "__sklearn_tags__")
        return tagged and get_tags(self.estimator).target_tags.required

    @property
    def least_rows(self) -> int:
        """The smallest cluster that it can be fitted on, with its own neighbours and hold-outs."""
        options = {} if self.estimator is None else self.estimator.get_params()
        needs = [LEAST_CLUSTER_ROWS]
        for path, value in options.items():
            name = path.rpartition("__")[2]
            if name in ("k", "n_neighbors") and isinstance(value, int | np.integer):
                needs.append(3 * int(value))
            elif name == "false_alarm_rate" and isinstance(value, float) and 0 < value < 1:
                needs.append(least_rows(value))
        return max(needs)

    def fit(
        self, cluster: np.ndarray | Path, negatives: np.ndarray | None, memory: int, threads: int
    ) -> tuple[Any, float]:
        """Return a member fitted on one cluster, and the unit of its `decision_function`.

        Dividing by its threshold makes a distance relative to its cluster's, and gives every
        OneClassSVM the same score far from its rows. Dividing by a spread would not: there the
        member with the widest spread would cap the score of every remote row.
        """
        table = open_table(cluster)
        size = table.known_rows or 0
        member = self._unfitted(size, memory, threads)
        # An NNDD would go on reading the cluster's file, which is about to be removed.
        if self.is_ours and not isinstance(member, NNDD):
            member.fit(table)
        else:
            with PYTHON_PARSER:
                rows = np.load(cluster) if isinstance(cluster, Path) else cluster
            if negatives is None:
                member.fit(rows)
            else:
                member.fit(np.vstack([rows, negatives]), np.repeat([1, -1], [size, len(negatives)]))
        if self.is_ours:
            member.set_params(threads=1)  # scoring is shared out by the ensemble
        offset = getattr(member[-1] if hasattr(member, "steps") else member, "offset_", None)
        if offset is not None:
            return member, float(np.abs(offset).item())
        probes, _ = table.take(np.arange(0, size, -(-size // PROBE_ROWS)))
        return member, float(np.median(np.abs(member.decision_function(probes))))

    def _unfitted(self, size: int, memory: int, threads: int) -> Any:
        member = FastCPDD(random_state=None) if self.estimator is None else clone(self.estimator)
        unseeded = {
            name: self.seed
            for name, value in member.get_params().items()
            if name.rpartition("__")[2] == "random_state" and value is None
        }
        member.set_params(**unseeded)
        if self.is_ours:
            member.set_params(memory=memory, threads=threads, workdir=None, progress=None)
            if member.theta is None and member.false_alarm_rate is None:
                member.set_params(false_alarm_rate=max(MEMBER_RATE, default_rate(size)))
            unsized = member.theta is None and getattr(member, "max_prototypes", 0) is None
            if unsized and size > 4 * MEMBER_PROTOTYPES:
                member.set_params(max_prototypes=MEMBER_PROTOTYPES)
        return member


def check_signs(member: Any, points: np.ndarray) -> None:
    """Refuse a learner with other conventions, whose scores would be silently upside down."""
    margins, labels = member.decision_function(points), member.predict(points)
    clear = margins != 0
    if not np.array_equal(np.sign(margins[clear]), labels[clear]):
        raise InputError(
            f"{type(member).__name__} does not follow scikit-learn's signs; wrap it so that "
            "predict gives +1 and decision_function is positive for normal rows."
        )


def with_zeros_filled(units: np.ndarray) -> np.ndarray:
    """A cluster of duplicates has no scale of its own, so it takes the median of the others."""
    usable = np.isfinite(units) & (units > 0)
    return np.where(usable, units, np.median(units[usable]) if usable.any() else 1.0)
