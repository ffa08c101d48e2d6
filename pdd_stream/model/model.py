"""The model that users hold, and everything it can do."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdd_stream.model.alarms.gaps import GapOption
from pdd_stream.model.alarms.incidents import Incident, IncidentFinder, find_incidents
from pdd_stream.model.calibrating import calibrated_on
from pdd_stream.model.explaining import explain_rows
from pdd_stream.model.explanation import Explanation, joined
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.reading import table_for
from pdd_stream.model.scoring import Finish, ScoreChunk, chunks_of, score_whole
from pdd_stream.model.stored.layouts import arrays_of, parts_of, to_json
from pdd_stream.runtime.budget import parse_memory
from pdd_stream.runtime.disk.files import PathLike, check_output
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.options import DEFAULT_MEMORY, DEFAULT_RATE
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.runtime.threads import Threads


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Model(Fitted):
    """Training rows, the prototypes, each with the distance to its k-th nearest training row.

    A row is accepted when its anomaly score is at most `threshold`. Get a model from `fit`,
    `condense` or `load`. It never changes, so threads and forked processes can share it.

    Every method that takes `data` accepts a Table or anything that `open_table` does, and reads it
    as the training data was read. A dict, a named tuple or a vector counts as one row.

    Attributes:
        rule: "ball" if a score is the least distance + radius over the prototypes, as from
            `condense`; "blend" if it is the distance to a blend of the nearest, as from `fit`.
        prototypes: (m, width), the numbers of those rows, in the units of the source.
        radii: (m,), measured after scaling, like theta and the scores.
        rows: (m,), each prototype's position in the input.
        ids: (m,), each prototype's value in the index column `index_name`, or None.
        n_rows, n_training: the rows of the input, and those not skipped, filtered or held out.
        held_out: (r, 2), the [start, stop) ranges of positions that were kept out of training.
        settings, stats: the options that the model was made with, and what the run cost.
        gains: (m,), the rows that each prototype newly covered when it was chosen, or None.
        complete: whether it claims to accept every training inlier, within its tolerance.
        exact_radii: False if the radii are only upper bounds.
    """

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
        return self._for_each_row(data, np.asarray, memory, threads, progress)

    def predict(
        self,
        data: Any,
        *,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> Any:
        """Return an int8 label for each row: +1 accepted, -1 rejected, 0 skipped."""
        return self._for_each_row(data, self.label, memory, threads, progress)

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
        return self._for_each_row(data, self.calibration.p_value, memory, threads, progress)

    def iter_scores(
        self,
        data: Any,
        *,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> Iterator[ScoreChunk]:
        """Score rows as they are read, within `memory`. `data` may be an endless iterator."""
        return chunks_of(self, table_for(self, data), memory, threads, progress)

    def explain(self, points: Any, *, threads: int | None = None) -> Explanation:
        """Return what was expected of each row, and how it differs from that by column."""
        parts = [chunk.explain() for chunk in self.iter_scores(points, threads=threads)]
        if not parts:
            return explain_rows(self, self.detectors[0].cells[:0], self.radii[:0], self.rows[:0])
        return joined(parts)

    def incidents(
        self,
        data: Any,
        gap: GapOption = None,
        min_rows: int = 1,
        *,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> list[Incident]:
        """Join each group's rejected rows into incidents, and list them, the highest peak first.

        Args:
            gap: alarms at most this far apart join. It is a number of that group's scored rows
                (5 by default; 1 joins only neighbours), or a time such as "30min". Under
                `channel_axis`, all alarms of an image join.
            min_rows: incidents with fewer alarms are left out.
        """
        finder = IncidentFinder(self, table_for(self, data), gap, min_rows)
        return find_incidents(finder, parse_memory(memory), Threads(threads), Progress(progress))

    def calibrate(
        self,
        data: Any,
        false_alarm_rate: float = DEFAULT_RATE,
        *,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> "Model":
        """Return a copy whose threshold is set on `data`, normal rows that it has not seen."""
        limits = (parse_memory(memory), Threads(threads), Progress(progress))
        return calibrated_on(self, table_for(self, data), false_alarm_rate, *limits)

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
        from pdd_stream.model.stored.exports import write_export

        write_export(self, weights, path, table.paths)

    def save(self, path: PathLike) -> None:
        """Write the model as HDF5. The file appears whole or not at all."""
        from pdd_stream.model.stored.formats import write_model  # h5py is loaded only for its files

        write_model(self, path)

    def summary(self) -> dict[str, Any]:
        """Return the facts about the model as a dict that `json.dumps` accepts."""
        calibration = self.calibration and {
            "kind": self.calibration.kind,
            "rows": len(self.calibration.scores),
            "false_alarm_rate": self.calibration.false_alarm_rate,
            "lapsed": self.calibration.lapsed,
            "contamination": self.calibration.contamination,
        }
        facts = {"prototypes": len(self), "columns": self.width}
        facts |= {name: getattr(self, name) for name in _SUMMARY}
        held_out = np.diff(self.held_out).sum()
        details = {"calibration": calibration, "settings": self.settings, "stats": self.stats}
        return json.loads(to_json({**facts, "n_held_out": held_out, **details}))

    def __repr__(self) -> str:
        own = f"k={self.k}, theta={self.theta:.6g}" if self.rule == "ball" else self.rule
        groups = "" if self.groups is None else f", {len(self.groups):,} groups"
        text = (
            f"<Model: {len(self):,} prototypes of {self.n_training:,} rows, "
            f"{len(self.column_names)} columns{groups}, {self.metric}, {own}"
        )
        if (calibration := self.calibration) is None:
            return f"{text}, not calibrated>"
        rate = f"{100 * calibration.false_alarm_rate:.3g}%"
        if calibration.contamination:
            rate += f" to {100 * (calibration.false_alarm_rate + calibration.contamination):.3g}%"
        lapsed = " (lapsed)" if calibration.lapsed else ""
        return f"{text}, threshold={self.threshold:.6g} for {rate} false alarms{lapsed}>"

    def __getstate__(self) -> dict[str, Any]:
        # A pickle holds what a file does, and so names no class but this one.
        version, arrays = arrays_of(self)
        return {"format_version": version, "arrays": arrays}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "format_version" in state:
            state = parts_of(state["format_version"], state["arrays"])
        Fitted.__init__(self, **state)

    def _for_each_row(self, data: Any, finish: Finish, *options: Any) -> Any:
        lazy = getattr(sys.modules.get("dask.array"), "Array", ())
        if type(data) is not np.ndarray and isinstance(data, lazy):
            from pdd_stream.model.lazy import score_lazily

            return score_lazily(self, data, finish, *options[:2])
        return score_whole(self, data, finish, *options)


_SUMMARY = (
    *("rule", "feature_names", "category_names", "index_name", "group_name", "groups", "metric"),
    *("k", "theta", "threshold", "false_alarm_rate", "false_alarm_interval", "complete"),
    *("exact_radii", "n_rows", "n_training"),
)


def load(path: PathLike) -> Model:
    """Read a model that `Model.save` wrote. Nothing in the file is ever executed."""
    from pdd_stream.model.stored.formats import read_model

    return read_model(path, Model)
