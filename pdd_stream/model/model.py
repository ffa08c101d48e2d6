"""The model that users hold, and everything that they can do with it.

Each method calls another module with the `Fitted` that lies behind the model. Released pickles name
this module, so it must stay where it is.
"""

import json
from collections import Counter
from collections.abc import Iterator
from copy import copy
from typing import Any

import numpy as np

from pdd_stream.model.calibrating import calibrate
from pdd_stream.model.explanation import Explanation
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.incidents import Incident, IncidentFinder
from pdd_stream.model.intervals import GapOption
from pdd_stream.model.monitor import Monitor
from pdd_stream.model.scoring import BlockScorer, Convert, Scan, ScoreChunk, score_all, score_chunks
from pdd_stream.model.serialization import pack_model, to_json, unpack_first_pickle, unpack_model
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.memory import parse_memory
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.parameters import DEFAULT_MEMORY, DEFAULT_RATE
from pdd_stream.runtime.progress import Progress, ProgressOption

_SUMMARY_ATTRIBUTES = (
    *("rule", "feature_names", "category_names", "index_name", "group_name", "groups", "metric"),
    *("k", "theta", "threshold", "false_alarm_rate", "false_alarm_interval", "complete"),
    *("conditions", "temporal", "exact_radii", "n_rows", "n_training"),
)


class Model:
    """Novelty detection by the distance to prototypes, which are a few of the training rows.

    Get a model from `fit`, `condense` or `load`. It gives each row an anomaly score, where higher
    is more anomalous, and rejects the row if that exceeds `threshold`. A model never changes, so
    threads and forked processes can share it, and it pickles.

    It knows only what its training rows showed. A normal state that they lacked is rejected, and a
    fault that was among them may be accepted. The false-alarm rate holds for rows like those that
    set the threshold, so when the data drifts, call `calibrate` or `update`. Unless the model is
    `temporal`, a sensor that sticks at a normal value is not noticed.

    Every method that takes `data` accepts a Table or anything that `open_table` does, and reads it
    as the training data was read. A dict, a named tuple or a vector counts as one row. `memory` is
    the most that a call adds to the process, beside the model and the result. `threads` defaults to
    all available cores. `progress` is True to report on stderr, or a function for each event.

    Attributes
    ----------
    threshold
        The largest score that is accepted: the calibrated one, or else theta.
    false_alarm_rate
        The rate that the threshold was set for; None if uncalibrated, or if that has lapsed.
    rule
        How a row is scored: "blend" from `fit`, or "ball" from `condense`.
    temporal
        Whether it judges each row together with its group's recent rows.
    metric
        The name of the distance between scaled rows.
    k
        How many training rows lie within a prototype's radius, counting itself.
    theta
        The score within which `condense` covered the training inliers; 0 for a blend.
    complete
        Whether it claims that every training inlier scores at most theta, within tolerance.
    radii
        Each prototype's distance to its k-th nearest training row, after scaling.
    exact_radii
        False if the radii are only upper bounds.
    rows, ids
        Each prototype's position in the input, and its value in the index column if there was one.
    gains
        How many rows each prototype newly covered when it was chosen, or None.
    feature_names
        The names of the numeric columns, or None if they had none.
    category_names, conditions
        The names of the columns that hold categories, and of those given as `conditions`.
    index_name, group_name
        The names of the training table's index and group columns, or None.
    groups
        The groups that have a detector of their own; None unless fitted `per_group`.
    n_rows, n_training
        How many rows the input had, and how many of them were not skipped, filtered or held out.
    held_out
        The [start, stop) ranges of positions that were kept out of training, as (ranges, 2). A
        range may span rows that were skipped.
    settings
        The options that the model was made with.
    stats
        What the run that made it cost, since any resumption. It has `bytes_read` from input or
        scratch, cached or not, and `tasks` and `seconds` by phase. `held_out_as` says how rows were
        held out. `fit` adds `sampled_rows`, and `condense` adds the paper's `candidates`, their
        `rounds`, its `partitions`, and its `trials` of theta.

    Examples
    --------
    Pressure follows heat. The second row is rejected although each of its values is ordinary.

    >>> import numpy as np
    >>> import pdd_stream as ps
    >>> rng = np.random.default_rng(0)
    >>> heat = rng.uniform(20, 80, 2000)
    >>> pressure = 3 * heat + rng.normal(0, 1, 2000)
    >>> model = ps.fit(np.column_stack([heat, pressure]))
    >>> model.predict([[50, 150], [50, 200]])
    array([ 1, -1], dtype=int8)
    >>> model.false_alarm_rate
    0.01
    """

    # Each of these is made a `_FittedAttribute` below the class.
    threshold: float
    false_alarm_rate: float | None
    rule: str
    temporal: bool
    metric: str
    k: int
    theta: float
    complete: bool
    radii: np.ndarray
    exact_radii: bool
    rows: np.ndarray
    ids: np.ndarray | None
    gains: np.ndarray | None
    feature_names: list[str] | None
    category_names: list[str]
    conditions: list[str]
    index_name: str | None
    group_name: str | None
    groups: list[str] | None
    n_rows: int
    n_training: int
    held_out: np.ndarray
    settings: dict[str, Any]
    stats: dict[str, Any]

    def __init__(self, fitted: Fitted) -> None:
        self._fitted = fitted
        self._lone_calls = Counter[str]()

    @property
    def prototypes(self) -> np.ndarray:
        """The numeric columns of the `len(model)` chosen rows, in the units of the source."""
        return self._fitted.prototypes

    @property
    def false_alarm_interval(self) -> tuple[float, float] | None:
        """A 95% interval for this model's own rate, or None when `false_alarm_rate` is None."""
        return self._fitted.false_alarm_interval

    def anomaly_score(
        self,
        data: Any,
        *,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> Any:
        """Anomaly scores: how far each row lies from normal ones. Higher is more anomalous.

        A temporal model knows only the past that comes in the same call; a `monitor` knows more.

        Parameters
        ----------
        data : Table or source
            The rows. A dask array gives a lazy dask array, here and in `predict` and `p_value`.
        memory : str or int, default "1GB"
            The most that the call adds to the process, beside the model and the result.
        threads : int, optional
            All available cores by default.
        progress : bool or callable, optional
            True to report on stderr, or a function that receives each event.

        Returns
        -------
        ndarray of float64
            A score for each row, or NaN if it is skipped.

        Raises
        ------
        InputError
            If a column is lacking or a cell is no finite number. Also if the model needs the rows
            in time order, and they are unsorted and do not fit in `memory`.

        Examples
        --------
        >>> import pdd_stream as ps
        >>> model = ps.condense([[0.0], [0.1], [0.2]], k=3, theta=0.5)
        >>> model.anomaly_score([[0.1], [2.1]]).round(1).tolist()
        [0.1, 2.1]
        """
        return self._score(data, np.asarray, memory, threads, progress)

    def predict(
        self,
        data: Any,
        *,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> Any:
        """Novelty labels: say for each row whether its score is within the threshold.

        About `false_alarm_rate` of normal rows are rejected too, so one alarm proves little. With a
        model from `condense` this is quicker than `anomaly_score`, since the search stops at the
        first ball that accepts a row.

        Parameters
        ----------
        data, memory, threads, progress
            As for `anomaly_score`.

        Returns
        -------
        ndarray of int8
            +1 for an accepted row, -1 for a rejected one, and 0 for one that is skipped.

        Examples
        --------
        >>> import pdd_stream as ps
        >>> model = ps.condense([[0.0], [0.1], [0.2]], k=3, theta=0.5)
        >>> model.predict([[0.3], [5.0]]).tolist()
        [1, -1]
        """
        return self._score(data, self._fitted.label, memory, threads, progress)

    def p_value(
        self,
        data: Any,
        *,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> Any:
        """Conformal p-values: the estimated chance that a normal row scores at least as high.

        Lower is more anomalous. No value is below 1 / (calibration rows + 1), so rank the worst
        rows by `anomaly_score`.

        Parameters
        ----------
        data, memory, threads, progress
            As for `anomaly_score`.

        Returns
        -------
        ndarray of float64
            A value in (0, 1] for each row, or NaN if it is skipped.

        Raises
        ------
        InputError
            If the model is not calibrated, as when `condense` was given `theta`.

        Examples
        --------
        >>> import numpy as np, pdd_stream as ps
        >>> model = ps.fit({"heat": np.random.default_rng(0).normal(20, 1, 500)})
        >>> (model.p_value({"heat": [20.0, 35.0]}) < 0.01).tolist()
        [False, True]
        """
        calibration = self._fitted.calibration
        if calibration is None:
            raise InputError(
                "This model is not calibrated, so it has no p-values; call calibrate with normal "
                "rows, or condense without theta."
            )
        return self._score(data, calibration.p_value, memory, threads, progress)

    def iter_scores(
        self,
        data: Any,
        *,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> Iterator[ScoreChunk]:
        """Streaming scores: yield the results for each block of rows as it is read.

        Nothing is kept, so the input may be endless. A bad row raises an error only when its block
        is reached, after the earlier chunks have been yielded.

        Parameters
        ----------
        data, memory, threads, progress
            As for `anomaly_score`.

        Returns
        -------
        iterator of ScoreChunk

        Examples
        --------
        >>> import pdd_stream as ps
        >>> model = ps.condense([[0.0], [0.1], [0.2]], k=3, theta=0.5)
        >>> sum(int((chunk.label == -1).sum()) for chunk in model.iter_scores([[0.3], [5.0]]))
        1
        """
        scan = Scan.within(self._fitted.open(data), parse_memory(memory), "scoring")
        return score_chunks(self._fitted, scan, Threads(threads), Progress(progress), is_live=True)

    def explain(self, points: Any, *, threads: int | None = None) -> Explanation:
        """Feature attribution: what was expected of each row, and how it differs from that.

        It names the columns that differ, which need not be the cause: of two columns that disagree,
        either may be at fault. The result holds several numbers for every cell, so give it the
        alarms of a large table and not all its rows. Printing it gives a line for each row.

        Parameters
        ----------
        points : Table or source
            The rows to explain. A temporal model needs the rows before them too.
        threads : int, optional
            All available cores by default.

        Returns
        -------
        Explanation

        Examples
        --------
        >>> import pdd_stream as ps
        >>> model = ps.condense([[0.0], [0.1], [0.2]], k=3, theta=0.5)
        >>> model.explain([[2.1]]).expected.tolist()
        [[0.1]]
        """
        scan = Scan.within(self._fitted.open(points), parse_memory(DEFAULT_MEMORY), "scoring")
        return BlockScorer(self._fitted, scan, Threads(threads)).score_whole().explain()

    def incidents(
        self,
        data: Any,
        gap: GapOption = None,
        min_rows: int = 1,
        once_in: GapOption = None,
        *,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> list[Incident]:
        """Event detection: join each group's rejected rows into incidents.

        Parameters
        ----------
        data, memory, threads, progress
            As for `anomaly_score`.
        gap : int, str or timedelta, default 5
            Alarms at most this far apart join. It is a number of that group's scored rows, where 1
            joins only neighbours, or a time such as "30min". Under `channel_axis`, all alarms of an
            image join.
        min_rows : int, default 1
            Incidents with fewer alarms are left out.
        once_in : int, str or timedelta, optional
            List only the incidents whose peak is so high that a group's normal rows give one about
            once in this many rows, or in a time such as "7d". Drift makes them commoner.

        Returns
        -------
        list of Incident
            The highest peak first.

        Warns
        -----
        DataWarning
            If the threshold was set on fewer rows than `once_in` spans. Incidents are then listed
            if they are stronger than any among those rows.

        Examples
        --------
        >>> import numpy as np, pdd_stream as ps
        >>> normal, new = np.random.default_rng(0).normal(20, 1, (2, 3000))
        >>> new[700:710] += 9
        >>> print(ps.fit({"heat": normal}).incidents({"heat": new}, once_in=2000)[0])
        heat too high from 700 to 709
        """
        finder = IncidentFinder(self._fitted, self._fitted.open(data), gap, min_rows, once_in)
        scan = Scan.within(finder.table, parse_memory(memory), "finding incidents", finder.reserved)
        chunks = score_chunks(
            self._fitted, scan, Threads(threads), Progress(progress), labels_only=True
        )
        for chunk in chunks:
            finder.add(chunk)
        return list(finder.worst_first())

    def monitor(
        self, gap: GapOption = None, min_rows: int = 1, once_in: GapOption = None
    ) -> Monitor:
        """Online detection: return a `Monitor`, which scores rows as they come.

        Parameters
        ----------
        gap, min_rows, once_in
            Shape its incidents, as in `incidents`.

        Returns
        -------
        Monitor
            It starts without a past, so each group's first rows are judged by their level alone.

        Examples
        --------
        >>> import numpy as np, pdd_stream as ps
        >>> model = ps.fit({"heat": np.random.default_rng(0).normal(20, 1, 500)})
        >>> model.monitor().score({"heat": 35.0}).label.tolist()
        [-1]
        """
        return Monitor(self, gap, min_rows, once_in)

    def calibrate(
        self,
        data: Any,
        false_alarm_rate: float = DEFAULT_RATE,
        *,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> "Model":
        """Split conformal calibration: set the threshold on normal rows that the model never saw.

        Missing values, categories and changed constants that are common in these rows are accepted
        from then on, even if training never showed them. A fault among them raises the threshold.

        Parameters
        ----------
        data : Table or source
            At least 1 / rate - 1 normal rows; 20 / rate are better.
        false_alarm_rate : float, default 0.01
            The share of rows like these that may be rejected.
        memory, threads, progress
            As for `anomaly_score`.

        Returns
        -------
        Model
            A copy with the new threshold.

        Examples
        --------
        >>> import numpy as np, pdd_stream as ps
        >>> old, new = np.random.default_rng(0).normal(size=(2, 500, 3))
        >>> ps.fit(old).calibrate(new, 0.05).false_alarm_rate
        0.05
        """
        resources = parse_memory(memory), Threads(threads), Progress(progress)
        return Model(calibrate(self._fitted, self._fitted.open(data), false_alarm_rate, *resources))

    def export(
        self,
        path: PathLike,
        data: Any,
        *,
        memory: str | float = DEFAULT_MEMORY,
        threads: int | None = None,
        progress: ProgressOption = None,
    ) -> None:
        """Prototype export: write the prototypes, each weighted by the rows that it decides.

        Parameters
        ----------
        path : str or path
            A name that ends in .parquet or .csv gets the prototypes' original rows, with every
            column of `data`, and with `position` and `weight`. A name such as "kept.h5" gets
            their features in HDF5.
        data : Table or source
            The rows to count. For .parquet and .csv, the data that the model was made from.
        memory, threads, progress
            As for `anomaly_score`.

        Raises
        ------
        InputError
            If the name says another format, or the original rows are not in `data`.

        Examples
        --------
        >>> import pdd_stream as ps, pathlib, tempfile
        >>> rows = {"heat": [20.0, 20.1, 30.0]}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "kept.csv")
        ...     ps.condense(rows, k=1, theta=1.0).export(path, rows)
        ...     print(ps.open_table(path).take([0, 1]).weight.tolist())
        [2, 1]
        """
        from pdd_stream.model.storage import export  # loads h5py

        export(self._fitted, path, data, parse_memory(memory), Threads(threads), Progress(progress))

    def save(self, path: PathLike) -> None:
        """Model persistence: write the model as HDF5, without pickle, for `load` to read.

        Parameters
        ----------
        path : str or path
            The file, or a URL. It appears whole or not at all.

        Raises
        ------
        InputError
            If the name says another format, such as ".csv".

        Examples
        --------
        >>> import pdd_stream as ps
        >>> model = ps.condense([[0.0], [0.1], [0.2]], k=3, theta=0.5)
        >>> model.save("model.h5")
        >>> ps.load("model.h5").threshold
        0.5
        """
        from pdd_stream.model.storage import write_model  # loads h5py

        write_model(self._fitted, path)

    def summary(self) -> dict[str, Any]:
        """Model summary: return all attributes but the arrays, as a dict that `json.dumps` accepts.

        Under "calibration" it says how the threshold was set, and under "remote_clusters" which
        small clusters of training rows `fit` found suspect. It does not say how well the model
        detects; `evaluate` does.

        Examples
        --------
        >>> import pdd_stream as ps
        >>> model = ps.condense([[0.0], [0.1], [0.2]], k=3, theta=0.5)
        >>> model.summary()["prototypes"]
        1
        """
        calibration = self._fitted.calibration
        facts: dict[str, Any] = {"prototypes": len(self), "columns": self._fitted.width}
        facts |= {name: getattr(self, name) for name in _SUMMARY_ATTRIBUTES}
        facts["remote_clusters"] = self.stats.get("remote_clusters", [])
        facts["n_held_out"] = np.diff(self.held_out).sum()
        facts["calibration"] = calibration and {
            "kind": calibration.kind,
            "rows": len(calibration.scores),
            "false_alarm_rate": calibration.false_alarm_rate,
            "lapsed": calibration.lapsed,
            "contamination": calibration.contamination,
            "note": None if calibration.lapsed else calibration.explain_interval(),
        }
        return json.loads(to_json(facts | {"settings": self.settings, "stats": self.stats}))

    def __len__(self) -> int:
        return len(self._fitted)

    def __repr__(self) -> str:
        rule = f"k={self.k}, theta={self.theta:.6g}" if self.rule == "ball" else self.rule
        rule += ", temporal" if self.temporal else ""
        groups = "" if self.groups is None else f", {len(self.groups):,} groups"
        text = (
            f"<Model: {len(self):,} prototypes of {self.n_training:,} rows, "
            f"{len(self._fitted.column_names)} columns{groups}, {self.metric}, {rule}"
        )
        calibration = self._fitted.calibration
        if calibration is None:
            return f"{text}, not calibrated>"
        rate = f"{100 * calibration.false_alarm_rate:.3g}%"
        if calibration.contamination:
            rate += f" to {100 * (calibration.false_alarm_rate + calibration.contamination):.3g}%"
        lapsed = " (lapsed)" if calibration.lapsed else ""
        return f"{text}, threshold={self.threshold:.6g} for {rate} false alarms{lapsed}>"

    def __getstate__(self) -> dict[str, Any]:
        # A pickle holds what a file does, and so names no class but this one.
        version, arrays = pack_model(self._fitted)
        return {"format_version": version, "arrays": arrays}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "format_version" in state:
            Model.__init__(self, unpack_model(state["format_version"], state["arrays"]))
        else:
            Model.__init__(self, unpack_first_pickle(state))

    def _score(
        self,
        data: Any,
        convert: Convert,
        memory: str | float,
        threads: int | None,
        progress: ProgressOption,
    ) -> Any:
        results = score_all(self._fitted, convert, data, memory, threads, progress)
        if self._fitted.preprocessor.history.is_kept and len(results) == 1:
            self._lone_calls[convert.__name__] += 1
            if self._lone_calls[convert.__name__] == 2:
                warn(
                    "This model judges a row with the rows before it, but each call starts without "
                    "a past; to score rows as they come, use model.monitor()."
                )
        return results


class _FittedAttribute:
    """Shows an attribute of a model's `Fitted`, without letting the user change it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, model: Model | None, owner: type | None = None) -> Any:
        if model is None:
            return self
        value = getattr(model._fitted, self._name)
        # The arrays are read-only, but a list could be sorted in place.
        return copy(value) if isinstance(value, list | dict) else value

    def __set__(self, model: Model, value: Any) -> None:
        raise AttributeError(f"A model never changes, so its {self._name} cannot be set.")


for _name in Model.__annotations__:
    setattr(Model, _name, _FittedAttribute(_name))


def load(path: PathLike) -> Model:
    """Model persistence: read a model that `Model.save` wrote, in this release or an earlier one.

    Nothing in the file is ever executed.

    Parameters
    ----------
    path : str or path
        The file, or a URL.

    Returns
    -------
    Model

    Raises
    ------
    InputError
        If the file is missing, is no model, is damaged, or comes from a newer release.

    Examples
    --------
    >>> import pdd_stream as ps
    >>> ps.condense([[0.0], [0.1], [0.2]], k=3, theta=0.5).save("model.h5")
    >>> ps.load("model.h5").predict([[0.3], [5.0]]).tolist()
    [1, -1]
    """
    from pdd_stream.model.storage import read_model  # loads h5py

    return Model(read_model(path))
