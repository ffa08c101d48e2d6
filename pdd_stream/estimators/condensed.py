"""CPDD and Fast CPDD: `condense` as estimators."""

from pathlib import Path
from typing import Any

import numpy as np

from pdd_stream.condensing.api import condense
from pdd_stream.estimators.base import BaseDetector
from pdd_stream.estimators.training import suited_to
from pdd_stream.preparing.requests import Request
from pdd_stream.runtime.disk.files import PathLike
from pdd_stream.runtime.disk.workdir import SUBFOLDER
from pdd_stream.runtime.options import DEFAULT_MEMORY, DEFAULT_SAMPLE_SIZE, DEFAULT_TOLERANCE
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.store.rows import settle
from pdd_stream.tables import Table


class _Condensed(BaseDetector):
    _method: str

    def _fit(self, table: Table) -> None:
        options = self.get_params(deep=False)
        del options["random_state"]
        request = Request.of(options)
        # An iterator cannot be looked at and then read again, so it is copied first. The copy
        # has a folder of its own, because condense locks the workdir.
        spooled = table.one_shot and self.workdir is not None
        folder = Path(self.workdir or "") / SUBFOLDER / "iterator" if spooled else None
        with Run(self.memory, self.threads, self.progress, folder) as run:
            table = settle(table, run) if table.one_shot else table
            request = suited_to(table, request, run)
            options |= {"k": request.k, "false_alarm_rate": request.false_alarm_rate}
            model = condense(table, method=self._method, seed=self._seed(), **options)
        self.model_, self.support_ = model, model.rows
        self.prototypes_, self.radii_ = model.prototypes, model.radii
        self.k_, self.theta_, self.false_alarm_rate_ = model.k, model.theta, model.false_alarm_rate
        self.threshold_ = model.threshold

    def _anomaly_scores(self, table: Table) -> np.ndarray:
        return self.model_.anomaly_score(
            table, memory=self.memory, threads=self.threads, progress=self.progress
        )


class CPDD(_Condensed):
    """The paper's greedy cover, in which every inlier is a candidate. Its cost is quadratic.

    The parameters are those of `pdd_stream.condense`, with `random_state` for `seed`.

    Attributes:
        model_: The `pdd_stream.Model`, which can explain, give p-values and be saved.
        prototypes_, radii_, support_: The rows kept, their radii and their positions.
        k_, theta_, threshold_, false_alarm_rate_: The values in use, given or chosen.
    """

    _method = "cpdd"

    def __init__(
        self,
        *,
        k: int | None = None,
        theta: float | None = None,
        false_alarm_rate: float | None = None,
        max_prototypes: float | None = None,
        calibration: Any = "auto",
        rho: float = 1.0,
        eta: float = 1.0,
        prune: bool = True,
        metric: str = "euclidean",
        scale: str | None = None,
        random_state: Any = 0,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        workdir: PathLike | None = None,
        progress: ProgressOption = None,
    ) -> None:
        self.k, self.theta, self.false_alarm_rate = k, theta, false_alarm_rate
        self.max_prototypes, self.calibration = max_prototypes, calibration
        self.rho, self.eta, self.prune = rho, eta, prune
        self.metric, self.scale, self.random_state = metric, scale, random_state
        self.memory, self.threads, self.workdir, self.progress = memory, threads, workdir, progress


class FastCPDD(_Condensed):
    """A cover chosen from samples of the rows still uncovered.

    The parameters are those of `pdd_stream.condense`, with `random_state` for `seed`. The
    attributes are those of `CPDD`.
    """

    _method = "fcpdd"

    def __init__(
        self,
        *,
        k: int | None = None,
        theta: float | None = None,
        false_alarm_rate: float | None = None,
        max_prototypes: float | None = None,
        calibration: Any = "auto",
        rho: float = 1.0,
        eta: float = 1.0,
        sample_size: int = DEFAULT_SAMPLE_SIZE,
        tolerance: float | None = DEFAULT_TOLERANCE,
        prune: bool = True,
        metric: str = "euclidean",
        scale: str | None = None,
        random_state: Any = 0,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        workdir: PathLike | None = None,
        progress: ProgressOption = None,
    ) -> None:
        self.k, self.theta, self.false_alarm_rate = k, theta, false_alarm_rate
        self.max_prototypes, self.calibration = max_prototypes, calibration
        self.rho, self.eta, self.prune = rho, eta, prune
        self.sample_size, self.tolerance = sample_size, tolerance
        self.metric, self.scale, self.random_state = metric, scale, random_state
        self.memory, self.threads, self.workdir, self.progress = memory, threads, workdir, progress
