"""What all the detectors share: scikit-learn's conventions, and input of any size."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from pdd_stream.estimators.old_pickles import upgrade_state
from pdd_stream.model.scoring import Scan
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.memory import require_memory
from pdd_stream.runtime.parameters import DEFAULT_MEMORY, whole_number
from pdd_stream.runtime.plan import Plan
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.search.rows import usable_points
from pdd_stream.search.transform import Transform, skip_zero_rows
from pdd_stream.tables import TableReader, as_table
from pdd_stream.tables.blocks import usable_mask
from pdd_stream.tables.source import is_a
from pdd_stream.tables.spec import ReadSpec


@dataclass(kw_only=True, eq=False, repr=False)
class BaseDetector(OutlierMixin, BaseEstimator):
    """Accepts a row whose anomaly score is at most `threshold_`.

    A subclass gives `_fit(table)`, which sets that, and `_score(table)`.

    *Plain* input is an array or a frame that has nothing but numeric features. It goes through
    scikit-learn's checks. All other input is read as `open_table` reads it.
    """

    # What every detector takes. An old pickle that lacks a parameter gets the default.
    false_alarm_rate: float | None = None
    calibration: Any = "auto"
    scale: str | None = "default"
    random_state: Any = 0
    memory: str | float = DEFAULT_MEMORY
    threads: int | None = None
    workdir: PathLike | None = None
    progress: ProgressOption = None

    threshold_: float = field(init=False)
    feature_names_in_: np.ndarray = field(init=False)
    # How the training data was read, or None if it was plain.
    _spec: ReadSpec | None = field(init=False)
    # Whether the detector takes categories and missing values, as `fit` does.
    _with_categories: ClassVar[bool] = False

    def fit(self, X: Any, y: Any = None) -> Self:
        """One-class training: learn from normal rows, and return the detector.

        Parameters
        ----------
        X : array, frame, or anything that `open_table` takes
            The normal rows. A fault that recurs among them is learned as normal.
        y : None
            Ignored.

        Examples
        --------
        >>> from pdd_stream.estimators import NNDD
        >>> detector = NNDD(k=2, theta=1.5)
        >>> detector.fit([[0.0], [1.0], [2.0]]).n_features_in_
        1
        """
        self._fit(self._open_for_training(X))
        return self

    def fit_predict(self, X: Any, y: Any = None, **fit_parameters: Any) -> np.ndarray:
        """Outlier detection: fit, then label the same rows as `predict` does.

        Each row counts as its own neighbour, as in the paper, so fewer are rejected than of new
        rows. The rows are read twice, so an iterator is refused.

        Examples
        --------
        >>> from pdd_stream.estimators import NNDD
        >>> detector = NNDD(k=2, theta=1.5)
        >>> detector.fit_predict([[0.0], [1.0], [9.0]]).tolist()
        [1, 1, -1]
        """
        if not _is_in_memory(X):
            X = self._open(X)
            if X.one_shot:
                raise InputError(
                    "fit_predict reads its rows twice; give it a file, not an iterator."
                )
        return self.fit(X, **fit_parameters).predict(X)

    def score_samples(self, X: Any) -> np.ndarray:
        """Normality scores: return minus each row's anomaly score, so higher is more normal.

        A row that is skipped gets NaN.

        Examples
        --------
        >>> from pdd_stream.estimators import NNDD
        >>> detector = NNDD(k=2, theta=1.5).fit([[0.0], [1.0], [2.0]])
        >>> detector.score_samples([[1.0], [9.0]]).tolist()
        [-1.0, -8.0]
        """
        check_is_fitted(self)
        scores = self._score(self._open_for_scoring(X))
        return np.negative(scores, out=scores)

    def decision_function(self, X: Any) -> np.ndarray:
        """Decision values: return `score_samples(X) - offset_`, which is negative if rejected.

        A row that is skipped gets NaN.

        Examples
        --------
        >>> from pdd_stream.estimators import NNDD
        >>> detector = NNDD(k=2, theta=1.5).fit([[0.0], [1.0], [2.0]])
        >>> detector.decision_function([[1.0], [9.0]]).tolist()
        [0.5, -6.5]
        """
        scores = self.score_samples(X)
        scores -= self.offset_
        return scores

    def predict(self, X: Any) -> np.ndarray:
        """Novelty labels: return +1 for each accepted row, and -1 for each rejected one.

        A row that is skipped gets 0, which scikit-learn's metrics take for a third class.

        Examples
        --------
        >>> from pdd_stream.estimators import NNDD
        >>> detector = NNDD(k=2, theta=1.5).fit([[0.0], [1.0], [2.0]])
        >>> detector.predict([[1.0], [9.0]]).tolist()
        [1, -1]
        """
        scores = self.score_samples(X)
        return (scores >= self.offset_).astype(np.int64) - (scores < self.offset_)

    @property
    def offset_(self) -> float:
        """The lowest `score_samples` that is accepted."""
        return -self.threshold_

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "threshold_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self._with_categories
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_old = "threshold_" in state and "_spec" not in state
        super().__setstate__(upgrade_state(state) if is_old else state)
        if is_old and self._spec is not None:
            self._record_spec(self._spec)

    def _fit(self, table: TableReader) -> None:
        raise NotImplementedError

    def _score(self, table: TableReader) -> np.ndarray:
        raise NotImplementedError

    def _open_for_training(self, X: Any) -> TableReader:
        # If this fit fails, the last one must not go on answering under the new column names.
        for name in [name for name in vars(self) if name.endswith("_") and name[0] != "_"]:
            delattr(self, name)
        self._spec = None
        if not self._is_plain(X):
            table = self._open(X)
            self._record_spec(table.spec)
            return table
        table = self._open_plain(X, reset=True)
        if hasattr(self, "feature_names_in_"):
            table.feature_names = list(self.feature_names_in_)
            table.spec = replace(table.spec, columns=tuple(table.feature_names))
        return table

    def _open_for_scoring(self, X: Any) -> TableReader:
        spec = self._spec
        if spec is None:
            if self._is_plain(X):
                return self._open_plain(X, reset=False)
            names = list(getattr(self, "feature_names_in_", ())) or None
            spec = ReadSpec.of_names(names, self.n_features_in_)
            return as_table(X, like=replace(spec, with_categories=self._with_categories))
        needs_spec = spec.left_out or spec.na_values or spec.categories
        if isinstance(X, np.ndarray) and _is_in_memory(X) and not needs_spec:
            return self._open_plain(X, reset=False)
        return as_table(X, like=spec)

    def _record_spec(self, spec: ReadSpec) -> None:
        """Remember how the data was read, and list its columns as an array must have them."""
        self._spec, self.n_features_in_ = spec, spec.width + len(spec.categories)
        if spec.names is not None:
            names: list[Any] = list(spec.names)
            for slot, name in sorted(zip(spec.category_slots, spec.categories, strict=True)):
                names.insert(slot, name)
            self.feature_names_in_ = np.array(names, object)

    def _is_plain(self, X: Any) -> bool:
        is_frame = is_a(X, "pandas", "DataFrame")
        if not is_frame and not _has_text(X):
            return _is_in_memory(X)
        try:
            width = self._open(X, announce=False).width
        except InputError:
            return True  # scikit-learn converts numbers that are held as text, and refuses the rest
        if not is_frame or width != X.shape[1]:
            return False
        # scikit-learn refuses a frame in which only some of the labels are text.
        has_like_labels = len({isinstance(label, str) for label in X.columns}) < 2
        return has_like_labels and all(dtype.kind in "biuf" for dtype in X.dtypes)

    def _open_plain(self, X: Any, reset: bool) -> TableReader:
        finite = "allow-nan" if self._with_categories else True
        X = validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=finite)
        return self._open(X)

    def _open(self, X: Any, announce: bool = True) -> TableReader:
        return as_table(X, with_categories=self._with_categories, announce=announce)


def get_options(estimator: BaseEstimator) -> dict[str, Any]:
    """Return the parameters as the verbs take them, with a `seed` for the `random_state`."""
    options = estimator.get_params(deep=False)
    random_state = options.pop("random_state")
    if isinstance(random_state, Integral):
        return options | {"seed": whole_number("random_state", random_state, minimum=0)}
    return options | {"seed": int(check_random_state(random_state).randint(2**31))}


def score_blocks(
    table: TableReader, transform: Transform, score: Callable[[np.ndarray], np.ndarray], run: Run
) -> np.ndarray:
    """Return `score(points)` for the usable rows, in one pass, and NaN for the others."""
    table = skip_zero_rows(table, transform)
    min_memory = Scan.min_memory(table)
    require_memory(run.memory, max(min_memory, Plan.min_index_memory(table.width)), "scoring")
    # Most of the budget is left to `score`.
    scan = Scan.within(table, min_memory + (run.memory - min_memory) // 6, "scoring")
    pieces = [np.empty(0)]
    for block in scan.blocks(run.progress, "scoring"):
        points, _ = usable_points(table, block, transform)
        scores = np.full(len(block.values), np.nan)
        if len(points):
            scores[usable_mask(block)] = score(points)
        pieces.append(scores)
    return np.concatenate(pieces)


def _is_in_memory(X: Any) -> bool:
    """Tell whether scikit-learn can check `X`. It would load others whole, or lose their names."""
    if isinstance(X, list | tuple):
        first = X[0] if X else None
        is_record = isinstance(first, Mapping) or hasattr(first, "_fields")
        is_shard = isinstance(first, str | os.PathLike) or len(getattr(first, "shape", ())) > 1
        return not (is_record or is_shard)
    if isinstance(X, np.ndarray):
        return type(X) is np.ndarray and X.dtype.names is None
    return issparse(X) or is_a(X, "pandas", "DataFrame", "Series")


def _has_text(X: Any) -> bool:
    has_objects = type(X) is np.ndarray and X.dtype == object
    return has_objects and any(isinstance(cell, str) for cell in X.flat)
