"""What all the detectors share: scikit-learn's conventions, and input of any size."""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from pdd_stream.model.reading import Reading
from pdd_stream.runtime.budget import require_memory
from pdd_stream.runtime.errors import InputError, whole_number
from pdd_stream.runtime.run import Run
from pdd_stream.store.plan import Plan
from pdd_stream.store.rows import usable_points
from pdd_stream.store.transform import Transform, with_directions
from pdd_stream.tables import Recipe, Table, as_table, open_like
from pdd_stream.tables.readers.lazy_arrays import is_a


class BaseDetector(OutlierMixin, BaseEstimator):
    """Accepts a row whose anomaly score is at most `threshold_`.

    A subclass gives `_fit(table)`, which sets that, and `_anomaly_scores(table)`.
    """

    threshold_: float
    feature_names_in_: np.ndarray
    _recipe: Recipe | None
    _checks: ClassVar[dict[str, Any]] = {"accept_sparse": "csr"}

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn from normal rows: an array, or anything that `open_table` takes. `y` is ignored."""
        self._fit(self._training_table(X))
        return self

    def fit_predict(self, X: Any, y: Any = None, **fit_parameters: Any) -> np.ndarray:
        """Fit, then label the same rows. Each counts as its own neighbour, as in the paper."""
        if not _is_array(X) and (X := self._open(X)).one_shot:
            raise InputError("fit_predict reads its rows twice; give it a file, not an iterator.")
        return self.fit(X, **fit_parameters).predict(X)

    def score_samples(self, X: Any) -> np.ndarray:
        """Return minus each row's anomaly score, so higher is more normal; NaN if skipped."""
        check_is_fitted(self)
        table = self._scoring_table(X)
        scores = self._anomaly_scores(table)
        return np.negative(scores, out=scores)

    def decision_function(self, X: Any) -> np.ndarray:
        """Return `score_samples(X) - offset_`, which is negative for a rejected row."""
        scores = self.score_samples(X)
        scores -= self.offset_
        return scores

    def predict(self, X: Any) -> np.ndarray:
        """Return +1 for each accepted row, -1 for each rejected one, and 0 for a skipped one."""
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
        return tags

    def _training_table(self, X: Any) -> Table:
        # If this fit fails, the last one must not go on answering under the new column names.
        for name in [name for name in vars(self) if name.endswith("_") and name[0] != "_"]:
            delattr(self, name)
        self._recipe = None
        if self._is_plain(X):
            table = self._open(validate_data(self, X, **self._checks))
            if hasattr(self, "feature_names_in_"):
                table.feature_names = list(self.feature_names_in_)
                table.recipe = replace(table.recipe, columns=tuple(table.feature_names))
            return table
        table = self._open(X)
        self._recipe, self.n_features_in_ = table.recipe, table.width + len(table.category_names)
        if table.feature_names is not None:
            self.feature_names_in_ = np.array(table.feature_names + table.category_names, object)
        return table

    def _scoring_table(self, X: Any) -> Table:
        recipe = getattr(self, "_recipe", None)
        if recipe is not None and not (isinstance(X, np.ndarray) and _is_array(X)):
            return open_like(X, recipe)
        if self._is_plain(X) and (recipe is None or not (recipe.left_out or recipe.na_values)):
            return self._open(validate_data(self, X, reset=False, **self._checks))
        names = getattr(self, "feature_names_in_", None)
        width = self.n_features_in_
        return open_like(
            X, recipe or Recipe.of_release(None if names is None else list(names), width)
        )

    def _is_plain(self, X: Any) -> bool:
        """Whether `X` is all features, so that scikit-learn's checks and ours agree on it."""
        if not is_a(X, "pandas", "DataFrame"):
            return _is_array(X)
        # Sorting out the columns is left to the one schema, whenever there is any to do.
        with warnings.catch_warnings(action="ignore"), suppress(InputError):
            return self._open(X.iloc[:1]).width == X.shape[1]
        return True

    def _open(self, X: Any) -> Table:
        return as_table(X)

    def _seed(self) -> int:
        """A whole `random_state` is the library's `seed` itself; from any other, one is drawn."""
        if isinstance(self.random_state, Integral):
            return whole_number("random_state", self.random_state, least=0)
        return int(check_random_state(self.random_state).randint(2**31))

    def _fit(self, table: Table) -> None:
        raise NotImplementedError

    def _anomaly_scores(self, table: Table) -> np.ndarray:
        raise NotImplementedError


def scores_by_block(
    table: Table,
    transform: Transform,
    score: Callable[[np.ndarray], np.ndarray],
    run: Run,
) -> np.ndarray:
    """Return `score(points)` for the usable rows, in one pass, and NaN for the others."""
    table = with_directions(table, transform)
    least = Reading.least_memory(table)
    require_memory(run.memory, max(least, Plan.least_memory(table.width)), "scoring")
    # Most of the budget is left to `score`.
    reading = Reading.within(table, least + (run.memory - least) // 6, "scoring")
    pieces = [np.empty(0)]
    for block in reading.blocks(run.progress, "scoring"):
        points, _ = usable_points(table, block, transform)
        pieces.append(np.full(len(block.values), np.nan))
        if len(points):
            pieces[-1][slice(None) if block.usable is None else block.usable] = score(points)
    return np.concatenate(pieces)


def _is_array(X: Any) -> bool:
    """Whether scikit-learn should check `X`. It would load anything else whole, or lose a mask."""
    if isinstance(X, list | tuple):
        first = X[0] if X else None
        return not (isinstance(first, str | os.PathLike) or len(getattr(first, "shape", ())) > 1)
    if isinstance(X, np.ndarray):
        return type(X) is np.ndarray and X.dtype.names is None
    return issparse(X) or is_a(X, "pandas", "DataFrame", "Series")
