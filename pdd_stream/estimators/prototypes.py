"""The detectors that keep some training rows as prototypes, and so hold a `Model`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from pdd_stream._condense import condense
from pdd_stream._fit import fit
from pdd_stream.cpdd.theta import default_k
from pdd_stream.estimators.base import BaseDetector, get_options
from pdd_stream.estimators.training import count_first_rows, limit_k, read_points, start_training
from pdd_stream.model.fitted import Fitted, as_fitted
from pdd_stream.model.model import Model
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.memory import parse_memory
from pdd_stream.runtime.parameters import DEFAULT_RATE, DEFAULT_SAMPLE_SIZE, DEFAULT_TOLERANCE
from pdd_stream.search.building import build_index
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.tables import TableReader
from pdd_stream.training.blend import MIN_DEFAULT_SIZE
from pdd_stream.training.options import CondenseOptions
from pdd_stream.training.preparation import Training

# `fit` keeps every row of a small table. A prototype accepts itself, so `fit_predict` could
# reject none of them unless some were taken for anomalies.
SMALL_TABLE_ANOMALIES = 0.01


class _ModelDetector(BaseDetector):
    """Leaves all scoring to `model_`."""

    def _keep_model(self, model: Model) -> None:
        self.model_ = model
        self.prototypes_, self.radii_, self.support_ = model.prototypes, model.radii, model.rows
        if model.rule == "ball":
            self.k_: int | None = model.k
            self.theta_ = model.theta
        if self._spec is not None:
            self._record_spec(as_fitted(model).spec)  # `fit` may have left some categories out
        self.false_alarm_rate_, self.threshold_ = model.false_alarm_rate, model.threshold

    def _score(self, table: TableReader) -> np.ndarray:
        return self.model_.anomaly_score(
            table, memory=self.memory, threads=self.threads, progress=self.progress
        )


@dataclass(kw_only=True, eq=False, repr=False)
class BlendDetector(_ModelDetector):
    """Novelty detection as `pdd_stream.fit` does it. Start with this one.

    It is the only detector here that takes categories and missing values. The parameters are those
    of `fit`, with `random_state` for `seed`, and without `rolling`, `per_group` and `client`. Like
    `fit`, it learns a fault that recurs among the training rows, unless `anomaly_share` allows for
    it.

    Parameters
    ----------
    anomaly_share : float, optional
        The `contamination` of `fit`, a name that scikit-learn keeps for the share of training rows
        to reject. It is 0 by default, but 0.01 under 1,000 rows, which would all be prototypes.
    temporal : bool or "auto", default False
        As in `fit`, but off unless asked for. With it a row's score depends on the rows before it
        in the same call, whereas scikit-learn expects the same score in any batch and any order.

    Attributes
    ----------
    model_ : Model
        It can explain rows and be saved without pickle.
    prototypes_, radii_, support_ : ndarray
        The rows kept, their radii and their positions.
    threshold_, false_alarm_rate_ : float
        The values in use.
    n_features_in_, feature_names_in_
        The columns in use, in the order in which an array must have them. Every detector has these.

    Examples
    --------
    >>> import numpy as np
    >>> from pdd_stream.estimators import BlendDetector
    >>> normal = np.random.default_rng(0).normal(size=(1000, 2))
    >>> BlendDetector().fit(normal).predict([[0, 0], [9, 9]]).tolist()
    [1, -1]
    """

    false_alarm_rate: float = DEFAULT_RATE
    max_prototypes: float | None = None
    anomaly_share: float | None = None
    scale: str | None = "auto"
    metric: str = "euclidean"
    temporal: bool | str = False
    conditions: Any = None

    _with_categories = True

    def _is_plain(self, X: Any) -> bool:
        # scikit-learn's checks would drop a frame's index, which may be the clock.
        return not (self.temporal and hasattr(X, "columns")) and super()._is_plain(X)

    def _fit(self, table: TableReader) -> None:
        options = get_options(self)
        share = options.pop("anomaly_share")
        if share is None and not table.one_shot:
            rows = count_first_rows(table, MIN_DEFAULT_SIZE, parse_memory(self.memory))
            share = SMALL_TABLE_ANOMALIES if rows < MIN_DEFAULT_SIZE else None
        self._keep_model(fit(table, contamination=0.0 if share is None else share, **options))


@dataclass(kw_only=True, eq=False, repr=False)
class _Condensed(_ModelDetector):
    """`condense` by one of its methods."""

    k: int | None = None
    theta: float | None = None
    max_prototypes: float | None = None
    rho: float = 1.0
    eta: float = 1.0
    prune: bool = True
    metric: str = "euclidean"

    _method: ClassVar[str]

    def _fit(self, table: TableReader) -> None:
        options = get_options(self)
        if not table.one_shot:
            options["k"] = limit_k(table, CondenseOptions.of(options), parse_memory(self.memory))
        self._keep_model(condense(table, method=self._method, **options))


class CPDD(_Condensed):
    """Condensed prototype-based domain description: the paper's greedy cover of all inliers.

    The parameters are those of `pdd_stream.condense`, with `random_state` for `seed`. Its cost is
    quadratic, so large tables need `FastCPDD`.

    Attributes
    ----------
    model_ : Model
        It can explain rows and be saved without pickle.
    prototypes_, radii_, support_ : ndarray
        The rows kept, their radii and their positions.
    k_, theta_, threshold_, false_alarm_rate_
        The values in use, given or chosen.

    Examples
    --------
    >>> import numpy as np
    >>> from pdd_stream.estimators import CPDD
    >>> normal = np.random.default_rng(0).normal(size=(1000, 2))
    >>> CPDD().fit(normal).predict([[0, 0], [9, 9]]).tolist()
    [1, -1]
    """

    _method = "cpdd"


@dataclass(kw_only=True, eq=False, repr=False)
class FastCPDD(_Condensed):
    """Fast CPDD: a cover chosen from samples of the rows still uncovered.

    The parameters are those of `pdd_stream.condense`, with `random_state` for `seed`. The
    attributes are those of `CPDD`. Any k anomalies that lie together are learned as normal.

    Examples
    --------
    >>> import numpy as np
    >>> from pdd_stream.estimators import FastCPDD
    >>> normal = np.random.default_rng(0).normal(size=(1000, 2))
    >>> FastCPDD().fit(normal).predict([[0, 0], [9, 9]]).tolist()
    [1, -1]
    """

    sample_size: int = DEFAULT_SAMPLE_SIZE
    tolerance: float | None = DEFAULT_TOLERANCE

    _method = "fcpdd"


@dataclass(kw_only=True, eq=False, repr=False)
class PDD(_ModelDetector):
    """Prototype-based domain description: score a row by its least distance + radius.

    The prototypes are all the inliers, so the model is about as large as the data, unless `fit` is
    given radii. The parameters are those of `pdd_stream.condense`, with `random_state` for `seed`.

    Attributes
    ----------
    model_ : Model
        It can explain rows and be saved without pickle.
    prototypes_, radii_, support_ : ndarray
        The rows kept, their radii and their positions.
    k_, theta_, threshold_, false_alarm_rate_
        The values in use. Theta is the threshold, and `k_` is None when the radii were given.

    Examples
    --------
    >>> import numpy as np
    >>> from pdd_stream.estimators import PDD
    >>> normal = np.random.default_rng(0).normal(size=(1000, 2))
    >>> PDD().fit(normal).predict([[0, 0], [9, 9]]).tolist()
    [1, -1]
    """

    k: int | None = None
    theta: float | None = None
    metric: str = "euclidean"

    def fit(self, X: Any, y: Any = None, *, radii: Any = None) -> Self:
        """One-class training: learn from normal rows, or take the rows as prototypes.

        Parameters
        ----------
        X : array, frame, or anything that `open_table` takes
            The normal rows.
        y : None
            Ignored.
        radii : array, optional
            A radius for each row, which makes every row a prototype.

        Raises
        ------
        InputError
            If radii are given without `theta`, or with `k` or `scale`.

        Examples
        --------
        >>> from pdd_stream.estimators import PDD
        >>> PDD(theta=3).fit([[0.0]], radii=[1.0]).predict([[1.5], [2.5]]).tolist()
        [1, -1]
        """
        has_k_or_scale = self.k or self.scale not in (None, "default")
        if radii is not None and (self.theta is None or has_k_or_scale):
            raise InputError("Given radii need theta, and neither k nor scale; set them so.")
        with start_training(self._open_for_training(X), get_options(self)) as training:
            model = Model(_fit_pdd(training) if radii is None else _keep_all(training, radii))
        self._keep_model(model)
        if radii is not None:
            self.k_ = None
        if not len(model):
            warn(f"No row has {model.k:,} rows within theta, so the model rejects everything.")
        return self


def _fit_pdd(training: Training) -> Fitted:
    """Return the model of all the inliers. Unless theta is given, it is the threshold."""
    if training.options.theta is not None:
        return _keep_inliers(training, training.options.k, training.options.theta)
    whole = _keep_inliers(training, training.options.k, np.inf)
    k, positions, radii = whole.k, whole.rows, whole.radii
    calibration = training.calibrate(
        training.scorer_of(whole), lambda fold: fold.scorer_of(_keep_inliers(fold, k, np.inf))
    )
    # A row with a radius above theta accepts nothing, so dropping it changes no verdict.
    theta = calibration.threshold()
    kept = radii <= theta
    return training.make_model(
        positions[kept], radii[kept], k, theta, n_training=len(kept), calibration=calibration
    )


def _keep_inliers(training: Training, k: int | None, theta: float) -> Fitted:
    """Return the model of the rows whose radius is at most theta."""
    index = build_index(training.rows, training.run)
    k = k or default_k(index.size, None)
    find_radii, pieces = RadiusFinder(index, min(k, index.size)), []
    for points, positions in read_points(training, "measuring radii"):
        radii = find_radii(points, theta)
        pieces.append((positions[radii <= theta], radii[radii <= theta]))
    positions, radii = map(np.concatenate, zip(*pieces, strict=True))
    return training.make_model(positions, radii, k, theta, n_training=index.size)


def _keep_all(training: Training, radii: Any) -> Fitted:
    """Return the model of all the usable rows, with the radii that the user gave."""
    radii, n_rows = np.asarray(radii), len(training.rows.span)
    if radii.shape != (n_rows,) or radii.dtype.kind not in "iuf":
        raise InputError(f"radii must be {n_rows:,} numbers, one for each row of X.")
    positions = np.concatenate([positions for _, positions in read_points(training, "reading")])
    radii = radii[positions].astype(np.float64)
    if not (np.isfinite(radii) & (radii >= 0)).all():
        raise InputError("Some radii are negative or not finite; a radius is a distance.")
    theta = training.options.theta or 0
    return training.make_model(
        positions, radii, 1, theta, n_training=len(positions), complete=False, exact_radii=False
    )
