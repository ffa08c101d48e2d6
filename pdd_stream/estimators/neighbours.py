"""NNDD, which scores a row by its nearest training rows, and CNNDD, which is NNDD over a subset."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from pdd_stream.cpdd.theta import default_k, theta_quantile
from pdd_stream.estimators.base import BaseDetector, get_options, score_blocks
from pdd_stream.estimators.subset import NeighbourNorm, find_consistent_subset
from pdd_stream.estimators.training import (
    choose_threshold,
    count_points,
    read_points,
    start_training,
)
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.run import Run
from pdd_stream.search.building import build_index
from pdd_stream.search.index import Index
from pdd_stream.search.partitioned import PartitionedIndex
from pdd_stream.search.rows import TrainingRows
from pdd_stream.search.transform import skip_zero_rows
from pdd_stream.tables import TableReader
from pdd_stream.tables.cache import materialize
from pdd_stream.training.preparation import PointScorer, Training

# CNNDD's subset grows with k, so its default does not grow with the rows.
SUBSET_K = 4


@dataclass(kw_only=True, eq=False, repr=False)
class _NeighbourDetector(BaseDetector):
    """Scores rows against reference points, which are in memory or else in the training table."""

    k: int | None = None
    theta: float | None = None
    norm: float = np.inf
    metric: str = "euclidean"

    _reference: Index | TrainingRows = field(init=False)
    _rule: NeighbourNorm = field(init=False)

    def _score(self, table: TableReader) -> np.ndarray:
        reference = self._reference
        workdir = None if isinstance(reference, Index) else self.workdir
        with Run(self.memory, self.threads, self.progress, workdir) as run:
            if isinstance(reference, TrainingRows):
                reference.table.check_unchanged()
                readable = skip_zero_rows(materialize(reference.table, run), self._transform)
                reference = replace(reference, table=readable)
            score = _make_scorer(self._rule, reference, run)
            scores = score_blocks(table, self._transform, score, run)
            run.check_inputs()
        return scores


class NNDD(_NeighbourDetector):
    """Nearest-neighbour domain description: score a row by its k nearest training rows.

    The parameters are those of `pdd_stream.condense`, with `random_state` for `seed`, and `norm`.

    Training rows that fit `memory` are copied. Of a larger table only the description is kept,
    also in a pickle, so scoring fails once its file has changed. Each scoring call then indexes
    the file anew, unless `workdir` keeps the index.

    Parameters
    ----------
    norm : {1, 2, inf}, default inf
        The norm of the k distances: 1 is their sum, and infinity the largest.

    Attributes
    ----------
    k_, theta_, threshold_, false_alarm_rate_
        The values in use. Theta is the threshold.

    Examples
    --------
    >>> import numpy as np
    >>> from pdd_stream.estimators import NNDD
    >>> normal = np.random.default_rng(0).normal(size=(1000, 2))
    >>> NNDD(k=5).fit(normal).predict([[0, 0], [9, 9]]).tolist()
    [1, -1]
    """

    def _fit(self, table: TableReader) -> None:
        rule = NeighbourNorm(1, self.norm)
        with start_training(table, get_options(self)) as training:
            rows, options, run = training.rows, training.options, training.run
            size = count_points(training)
            rule = replace(rule, k=options.k or default_k(size, None))
            searched: Index | TrainingRows = rows
            if size <= training.plan.resident_rows:
                points = np.concatenate([points for points, _ in read_points(training, "copying")])
                self._reference = searched = Index(points, options.metric)
            elif table.one_shot:
                raise InputError(
                    "NNDD reads its training rows whenever it scores, and this iterator's do not "
                    "fit in memory; write them to a file, or use CNNDD or FastCPDD."
                )
            else:
                # `rows` may be those of a scratch copy, which ends with this fit.
                self._reference = replace(rows, table=table)
            theta, rate = choose_threshold(
                training,
                partial(_make_scorer, rule, searched, run),
                lambda fold: _make_scorer(rule, fold.rows, run),
            )
        self._rule, self._transform = rule, rows.transform
        self.k_, self.false_alarm_rate_ = rule.k, rate
        self.theta_ = self.threshold_ = theta


class CNNDD(_NeighbourDetector):
    """Condensed NNDD: a subset that gives each training row the verdict at theta that all give.

    This is a reconstruction from the method's definition, not its author's algorithm. The
    parameters are those of `NNDD`, except that k is 4 by default, since the subset grows with k.

    Attributes
    ----------
    prototypes_, support_ : ndarray
        The rows of the subset, and their positions.
    k_, theta_, threshold_, false_alarm_rate_
        The values in use, given or chosen.

    Examples
    --------
    >>> import numpy as np
    >>> from pdd_stream.estimators import CNNDD
    >>> normal = np.random.default_rng(0).normal(size=(1000, 2))
    >>> CNNDD().fit(normal).predict([[0, 0], [9, 9]]).tolist()
    [1, -1]
    """

    def _fit(self, table: TableReader) -> None:
        rule = NeighbourNorm(1, self.norm)
        with start_training(table, get_options(self), for_theta=True) as training:
            rows, options, run = training.rows, training.options, training.run
            index = build_index(rows, run)
            rule = replace(rule, k=options.k or min(SUBSET_K, index.size))
            theta = options.theta
            if theta is None:
                scores = training.score_at(training.split.for_theta, partial(rule.score, index))
                theta = float(np.quantile(scores, theta_quantile(options.rate), method="lower"))
            self.support_ = find_consistent_subset(training, index, rule, theta)
            self.prototypes_ = rows.table.gather(self.support_, training.plan.reader_bytes).values
            subset = Index(rows.transform.apply(self.prototypes_), options.metric)

            def refit(fold: Training) -> PointScorer:
                support = find_consistent_subset(fold, build_index(fold.rows, run), rule, theta)
                return _make_scorer(rule, Index(rows.points_at(support, run), options.metric), run)

            make_scorer = partial(_make_scorer, rule, subset, run)
            threshold, rate = choose_threshold(training, make_scorer, refit)
        self._reference, self._rule, self._transform = subset, rule, rows.transform
        self.k_, self.false_alarm_rate_ = rule.k, rate
        self.theta_, self.threshold_ = theta, threshold


def _make_scorer(rule: NeighbourNorm, reference: Index | TrainingRows, run: Run) -> PointScorer:
    if isinstance(reference, Index):
        index = PartitionedIndex.from_index(reference, run)
    else:
        index = build_index(reference, run)
    return partial(rule.limit_to(index).score, index)
