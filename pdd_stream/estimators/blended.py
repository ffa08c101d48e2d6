"""`fit` as an estimator."""

from typing import Any, ClassVar

import numpy as np
from sklearn.utils import Tags

from pdd_stream.estimators.base import BaseDetector
from pdd_stream.estimators.training import usable_rows
from pdd_stream.fitting.api import fit
from pdd_stream.fitting.selection import LEAST_SIZE
from pdd_stream.runtime.budget import parse_memory
from pdd_stream.runtime.disk.files import PathLike
from pdd_stream.runtime.options import DEFAULT_MEMORY, DEFAULT_RATE
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.tables import Table, open_mixed

# A prototype vouches for itself, so if all rows were kept, `fit_predict` could reject none.
SMALL_TABLE_ANOMALIES = 0.01


class BlendDetector(BaseDetector):
    """The detector of `pdd_stream.fit`, which takes gaps and categories. Start with this one.

    The parameters are those of `fit`, with `random_state` for `seed` and `anomaly_share` for
    `contamination`, a name that scikit-learn keeps for the share of training rows to reject.
    It is 0 by default, but 0.01 under 1,000 rows, which would otherwise all be prototypes.

    Attributes:
        model_: The `pdd_stream.Model`, which can explain, give p-values and be saved.
        prototypes_, radii_, support_: The rows kept, their radii and their positions.
        threshold_, false_alarm_rate_: The values in use.
    """

    _checks: ClassVar[dict[str, Any]] = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan"}

    def __init__(
        self,
        *,
        false_alarm_rate: float = DEFAULT_RATE,
        max_prototypes: float | None = None,
        anomaly_share: float | None = None,
        scale: str | None = "auto",
        metric: str = "euclidean",
        calibration: Any = "auto",
        random_state: Any = 0,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        workdir: PathLike | None = None,
        progress: ProgressOption = None,
    ) -> None:
        self.false_alarm_rate, self.max_prototypes = false_alarm_rate, max_prototypes
        self.anomaly_share, self.calibration = anomaly_share, calibration
        self.metric, self.scale, self.random_state = metric, scale, random_state
        self.memory, self.threads, self.workdir, self.progress = memory, threads, workdir, progress

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _open(self, X: Any) -> Table:
        return open_mixed(X)

    def _fit(self, table: Table) -> None:
        options = self.get_params(deep=False)
        del options["random_state"]
        if (share := options.pop("anomaly_share")) is None:
            budget = parse_memory(self.memory)
            small = not table.one_shot and usable_rows(table, LEAST_SIZE, budget) < LEAST_SIZE
            share = SMALL_TABLE_ANOMALIES if small else 0.0
        options["contamination"] = share
        self.model_ = model = fit(table, seed=self._seed(), **options)
        self._recipe = self._recipe and model.recipe
        self.prototypes_, self.radii_, self.support_ = model.prototypes, model.radii, model.rows
        self.false_alarm_rate_, self.threshold_ = model.false_alarm_rate, model.threshold

    def _anomaly_scores(self, table: Table) -> np.ndarray:
        return self.model_.anomaly_score(
            table, memory=self.memory, threads=self.threads, progress=self.progress
        )
