# moved
"""Where a model came from. Nothing here changes the score of a row once it has been read."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pdd_stream.runtime.arrays import unshared
from pdd_stream.tables.spec import ReadSpec


@dataclass(frozen=True, eq=False, kw_only=True)
class Metadata:
    """The facts about a model's training. Most are the attributes of `Model` of the same name.

    Attributes:
        spec: how the training table was read; None in old models, which recorded only its names.
        categories: (prototypes, categories), the prototypes' categories as text, or None.
        ids_in_utc: whether `ids` are times that had a zone, and were converted to UTC.
    """

    rows: np.ndarray
    ids: np.ndarray | None
    feature_names: list[str] | None
    index_name: str | None
    n_rows: int
    n_training: int
    held_out: np.ndarray
    settings: dict[str, Any]
    stats: dict[str, Any]
    gains: np.ndarray | None = None
    complete: bool = True
    exact_radii: bool = True
    spec: ReadSpec | None = None
    categories: np.ndarray | None = None
    ids_in_utc: bool = False

    def __post_init__(self) -> None:
        names = self.feature_names
        vars(self).update(
            rows=unshared(self.rows, np.int64),
            ids=None if self.ids is None else unshared(self.ids),
            gains=None if self.gains is None else unshared(self.gains, np.float64),
            held_out=unshared(np.reshape(self.held_out, (-1, 2)), np.int64),
            feature_names=None if names is None else [str(name) for name in names],
            n_rows=int(self.n_rows),
            n_training=int(self.n_training),
        )

    @property
    def tolerance(self) -> float | None:
        """The share of training rows that may be rejected inliers; None if there is no claim."""
        if not self.complete:
            return None
        # CPDD tries every row, whatever tolerance was left at its default.
        is_exact = self.settings.get("method") == "cpdd"
        return 0.0 if is_exact else float(self.settings.get("tolerance") or 0)

    @property
    def per_group(self) -> bool:
        return bool(self.settings.get("per_group"))

    @property
    def max_prototypes(self) -> float | None:
        """The ceiling as it was asked for: a count, a share, or None."""
        return self.settings.get("max_prototypes")
