"""`CoresetSampler`: `coreset` as a step of imbalanced-learn's Pipeline."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing, check_consistent_length, column_or_1d

from pdd_stream._coreset import coreset
from pdd_stream.estimators.base import get_options
from pdd_stream.runtime.parameters import DEFAULT_MEMORY
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.tables import as_table
from pdd_stream.tables.readers.frames import open_dict

LABELS = "the labels in y"


@dataclass(eq=False, repr=False)
class CoresetSampler(BaseEstimator):
    """Prototype selection for classifiers: under-sample each class to a weighted coreset.

    The parameters are those of `pdd_stream.coreset`, with `random_state` for `seed` and the labels
    for `by`. The classes keep their proportions, unless `size` is {label: count or share}.

    A Pipeline passes no weights from a sampler to the next step. Models that depend on how dense
    the rows are, such as linear ones, do better when fitted by hand with `sample_weights_`.

    Attributes
    ----------
    sample_indices_ : ndarray
        The positions of the chosen rows, ascending.
    sample_weights_ : ndarray
        How many rows of its class each stands for.

    Examples
    --------
    >>> from pdd_stream.estimators import CoresetSampler
    >>> sampler = CoresetSampler(size=2)
    >>> sampler.fit_resample([[1.0], [2.0], [3.0], [9.0]], ["low", "low", "low", "high"])
    ([[2.0], [9.0]], ['low', 'high'])
    >>> sampler.sample_weights_.tolist()
    [3, 1]
    """

    size: float | Mapping[Any, float] = 0.1
    _: KW_ONLY
    metric: str = "euclidean"
    scale: str | None = "auto"
    random_state: Any = 0
    memory: str | float = DEFAULT_MEMORY
    threads: int | None = None
    progress: ProgressOption = None

    def fit(self, X: Any, y: Any) -> Self:
        """Prototype selection: choose rows of `X` for each label in `y`, and return the sampler.

        `X` is an array, a sparse matrix or a frame. A `size` below the number of labels is refused.

        Examples
        --------
        >>> from pdd_stream.estimators import CoresetSampler
        >>> rows, labels = [[1.0], [2.0], [3.0], [9.0]], [0, 0, 0, 1]
        >>> CoresetSampler(size=2).fit(rows, labels).sample_indices_.tolist()
        [1, 3]
        """
        check_consistent_length(X, y)
        # The labels join the rows as a side column, which copies neither.
        table = as_table(X, with_categories=True)
        labels = open_dict({LABELS: column_or_1d(y)}).fields[0]
        table.shards[0].source.fields.append(replace(labels, side=True))
        self.sample_indices_, self.sample_weights_ = coreset(table, by=LABELS, **get_options(self))
        return self

    def fit_resample(self, X: Any, y: Any) -> tuple[Any, Any]:
        """Under-sampling: return the chosen rows and their labels, in the types that they came in.

        The weights are not returned, but left in `sample_weights_`.

        Examples
        --------
        >>> from pdd_stream.estimators import CoresetSampler
        >>> rows, labels = [[1.0], [2.0], [3.0], [9.0]], [0, 0, 0, 1]
        >>> CoresetSampler(size=2).fit_resample(rows, labels)
        ([[2.0], [9.0]], [0, 1])
        """
        rows = self.fit(X, y).sample_indices_
        return _safe_indexing(X.tocsr() if issparse(X) else X, rows), _safe_indexing(y, rows)
