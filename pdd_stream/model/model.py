"""The model that users hold: prototypes with their radii, and everything it can do."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from pdd_stream.model import formats
from pdd_stream.model.calibration import Calibration
from pdd_stream.model.explanation import Explanation, explain_rows, joined
from pdd_stream.model.reading import Reading, table_for
from pdd_stream.model.scoring import ScoreChunk, calibration_from, score_chunks, score_whole
from pdd_stream.runtime.budget import DEFAULT_MEMORY, parse_memory
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.files import PathLike, check_output
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.runtime.threads import Threads
from pdd_stream.store.transform import Transform


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """Training rows, the prototypes, each with the distance to its k-th nearest training row.

    A row's anomaly score is the least distance + radius over the prototypes, and the row is
    accepted when that is at most `threshold`. Get a model from `condense` or `load`. It never
    changes, so threads and forked processes can share it.

    Every method that takes `data` accepts a Table or anything that `open_table` does, and matches
    named columns by name. A vector as long as the model is wide counts as one row.

    Attributes:
        prototypes: (m, width), in the units and dtype of the source.
        radii: (m,), measured after the transform, like theta and the scores.
        rows: (m,), each prototype's position in the input.
        ids: (m,), each prototype's value in the index column `index_name`, or None.
        n_rows, n_training: the rows of the input, and those not skipped, filtered or held out.
        held_out: (r, 2), the [start, stop) ranges of positions that were kept out of training.
        settings, stats: the options that the model was made with, and what the run cost.
        gains: (m,), the rows that each prototype newly covered when it was chosen, or None.
        complete: whether it claims to accept every training inlier, within its tolerance.
        exact_radii: False after `update`, when the radii are only upper bounds.
    """

    prototypes: np.ndarray
    radii: np.ndarray
    rows: np.ndarray
    ids: np.ndarray | None
    k: int
    theta: float
    transform: Transform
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
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        names = self.feature_names
        vars(self).update(
            prototypes=_frozen(self.prototypes),
            radii=_frozen(self.radii, np.float64),
            rows=_frozen(self.rows, np.int64),
            ids=None if self.ids is None else _frozen(self.ids),
            gains=None if self.gains is None else _frozen(self.gains, np.float64),
            held_out=_frozen(self.held_out, np.int64).reshape(-1, 2),
            feature_names=None if names is None else [str(name) for name in names],
            k=int(self.k),
            theta=float(self.theta),
            n_rows=int(self.n_rows),
            n_training=int(self.n_training),
        )
        lengths = {len(one) for one in (self.radii, self.rows, self.ids) if one is not None}
        if self.prototypes.ndim != 2 or lengths != {len(self.prototypes)}:
            raise InputError("A model needs a matrix of prototypes, each with one radius and row.")
        # An empty model scores inf, and must go on rejecting everything.
        calibration = self.calibration if len(self) else None
        vars(self)["_threshold"] = calibration.threshold(self.theta) if calibration else self.theta

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.prototypes.shape[1]

    @property
    def metric(self) -> str:
        return self.transform.metric

    @property
    def threshold(self) -> float:
        """The largest score that is accepted: theta, unless calibration raised it."""
        return vars(self)["_threshold"]

    @property
    def false_alarm_rate(self) -> float | None:
        """The rate that the threshold was set for; None if uncalibrated, or if that has lapsed."""
        calibration = self.calibration
        return None if calibration is None or calibration.lapsed else calibration.false_alarm_rate

    @property
    def false_alarm_interval(self) -> tuple[float, float] | None:
        """A 95% interval for this model's own rate, or None when `false_alarm_rate` is None."""
        calibration = self.calibration
        if calibration is None or calibration.lapsed:
            return None
        return calibration.interval(self.theta)

    def anomaly_score(
        self,
        data: Any,
        *,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> Any:
        """Return a float64 score for each row, NaN if skipped. Higher is more anomalous.

        A dask array gives a lazy dask array, here and in `predict` and `p_value`.
        """
        return score_whole(self, data, np.asarray, memory, threads, progress)

    def predict(
        self,
        data: Any,
        *,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> Any:
        """Return an int8 label for each row: +1 accepted, -1 rejected, 0 skipped."""
        return score_whole(self, data, self._label, memory, threads, progress)

    def p_value(
        self,
        data: Any,
        *,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> Any:
        """Return for each row the estimated chance that a normal row scores at least as high."""
        if self.calibration is None:
            raise InputError(
                "This model is not calibrated, so it has no p-values; call calibrate with normal "
                "rows, or condense without theta."
            )
        return score_whole(self, data, self.calibration.p_value, memory, threads, progress)

    def iter_scores(
        self,
        data: Any,
        *,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> Iterator[ScoreChunk]:
        """Score rows as they are read, within `memory`. `data` may be an endless iterator."""
        budget, pool = parse_memory(memory), Threads(threads)
        reading = Reading.within(table_for(self, data), budget, "scoring")
        return score_chunks(self, reading, pool, Progress(progress))

    def explain(self, points: Any, *, threads: int | None = None) -> Explanation:
        """Return each row's deciding prototype, and how the row differs from it by column."""
        parts = [chunk.explain() for chunk in self.iter_scores(points, threads=threads)]
        if not parts:
            return explain_rows(self, self.prototypes[:0], np.empty(0), np.empty(0, np.int64))
        return joined(parts)

    def calibrate(
        self,
        data: Any,
        false_alarm_rate: float = 0.01,
        *,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> "Model":
        """Return a copy whose threshold is set on `data`, normal rows that it has not seen."""
        calibration = calibration_from(
            self, data, false_alarm_rate, memory, Threads(threads), Progress(progress)
        )
        return replace(self, calibration=calibration)

    def export(
        self,
        path: PathLike,
        data: Any,
        *,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> None:
        """Write the prototypes to HDF5, each weighted by the rows of `data` that it decides."""
        table = table_for(self, data)
        check_output(path, table.paths)
        weights = np.zeros(len(self), np.int64)
        for chunk in self.iter_scores(table, memory=memory, threads=threads, progress=progress):
            weights += np.bincount(chunk.prototype[chunk.prototype >= 0], minlength=len(self))
        formats.write_export(self, weights, path, table.paths)

    def save(self, path: PathLike) -> None:
        """Write the model as HDF5. The file appears whole or not at all."""
        formats.write_model(self, path)

    def summary(self) -> dict[str, Any]:
        """Return the facts about the model as a dict that `json.dumps` accepts."""
        calibration = self.calibration and {
            "kind": self.calibration.kind,
            "rows": len(self.calibration.scores),
            "false_alarm_rate": self.calibration.false_alarm_rate,
            "lapsed": self.calibration.lapsed,
        }
        facts = {"prototypes": len(self), "columns": self.width}
        facts |= {name: getattr(self, name) for name in _SUMMARY}
        held_out = np.diff(self.held_out).sum()
        details = {"calibration": calibration, "settings": self.settings, "stats": self.stats}
        return json.loads(formats.to_json({**facts, "n_held_out": held_out, **details}))

    def __len__(self) -> int:
        return len(self.prototypes)

    def __repr__(self) -> str:
        text = (
            f"<Model: {len(self):,} prototypes of {self.n_training:,} rows, {self.width} columns, "
            f"{self.metric}, k={self.k}, theta={self.theta:.6g}"
        )
        if self.calibration is None:
            return f"{text}, not calibrated>"
        lapsed = " (lapsed)" if self.calibration.lapsed else ""
        rate = f"{100 * self.calibration.false_alarm_rate:g}% false alarms{lapsed}"
        return f"{text}, threshold={self.threshold:.6g} for {rate}>"

    def __getstate__(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def _scorer(self) -> Any:
        # Not cached_property, whose lock a fork could inherit held. A race only builds it twice.
        state = vars(self)
        if "_built_scorer" not in state:
            from pdd_stream.search.scoring import Scorer

            points = self.transform.apply(self.prototypes)
            state["_built_scorer"] = Scorer(points, self.radii, self.metric)
        return state["_built_scorer"]

    def _label(self, score: np.ndarray) -> np.ndarray:
        threshold = self.threshold
        return (score <= threshold).view(np.int8) - (score > threshold).view(np.int8)


_SUMMARY = (
    *("feature_names", "index_name", "metric", "k", "theta", "threshold", "false_alarm_rate"),
    *("false_alarm_interval", "complete", "exact_radii", "n_rows", "n_training"),
)


def _frozen(values: Any, dtype: type | None = None) -> np.ndarray:
    """Return a read-only array that no writable array shares, so the scorer cannot go stale."""
    array = np.asarray(values, dtype)
    if array.flags.writeable or not array.flags.owndata:
        array = array.copy()
        array.flags.writeable = False
    return array


def load(path: PathLike) -> Model:
    """Read a model that `Model.save` wrote. Nothing in the file is ever executed."""
    return Model(**formats.read_model(path))
