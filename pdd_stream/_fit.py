"""`fit`: learn normal rows as typical and rare prototypes, and score a row by their best blend."""

from dataclasses import asdict, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from pdd_stream import __version__
from pdd_stream.model.calibration import Calibration, calibrate, calibrate_groups
from pdd_stream.model.detector import Detector
from pdd_stream.model.metadata import Metadata
from pdd_stream.model.model import Model
from pdd_stream.model.scoring import open_for_model
from pdd_stream.runtime.defaults import DEFAULT_MEMORY, DEFAULT_RATE
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.search.transform import skip_zero_rows
from pdd_stream.tables import Block, TableReader, as_table
from pdd_stream.tables.cache import fingerprint, materialize
from pdd_stream.training.blend import (
    Group,
    Settings,
    TypicalRows,
    choose_typical_rows,
    complete_detector,
)
from pdd_stream.training.calibration import (
    check_threshold,
    open_calibration_rows,
    report_calibrations,
    score_held_out,
)
from pdd_stream.training.checks import check_columns, count_dimensions, select_categories
from pdd_stream.training.clock import choose_history
from pdd_stream.training.clusters import report_remote_clusters
from pdd_stream.training.conditions import find_condition_columns
from pdd_stream.training.groups import list_held_out, map_groups, split_by_group
from pdd_stream.training.options import FitOptions
from pdd_stream.training.passes import SEARCH_BYTES, TrainingData
from pdd_stream.training.rare_rows import Missed, OnlyPass, find_rare_rows
from pdd_stream.training.sampling import Sample, sample_rows
from pdd_stream.training.temporal import Learned, learn_temporal_detector


def fit(
    data: Any,
    *,
    false_alarm_rate: float = DEFAULT_RATE,
    max_prototypes: float | None = None,
    contamination: float = 0.0,
    scale: str | None = "auto",
    metric: str = "euclidean",
    rolling: int | None = None,
    temporal: bool | str = "auto",
    per_group: bool = False,
    conditions: Any = None,
    calibration: Any = "auto",
    seed: int = 0,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    workdir: PathLike | None = None,
    client: Any = None,
    progress: ProgressOption = None,
) -> Model:
    """Novelty detection: learn what normal rows look like, and return a model that scores new ones.

    The model keeps typical rows and rare ones, and scores a row by its distance from a blend of
    the nearest. A higher score is more novel. Text columns count as categories, and missing values
    are part of what is normal. A category, a missing value or a change that training never showed
    is novel by itself.

    If the index is a clock and each row says much about the next, the model is temporal: it judges
    a row together with its group's recent rows, and so also finds stuck and noisy sensors.

    It takes every training row for normal, so a fault that recurs among them is learned unless
    `contamination` allows for it. A small cluster of remote rows is named in a warning and in the
    model's summary. The rate holds only while new rows are like the old.

    Parameters
    ----------
    data : Table or source
        The normal rows, as anything that `open_table` takes. They may be larger than memory.
    false_alarm_rate : float, default 0.01
        The share of new normal rows that may be rejected.
    max_prototypes : int or float, optional
        The most rows to keep, as a count or a share below 1. By default 2% of them, within 1,000
        to 16,384, and 1,000 in a temporal model.
    contamination : float, default 0
        The share of the training rows that may be anomalies. Remote rows are then not learned, and
        the false alarms lie between the rate and the rate plus this.
    scale : {"auto", "standard", "robust", "minmax", None}, default "auto"
        "auto" divides a column by the spread of its usual values, and leaves angles alone.
    metric : {"euclidean", "angular", "cosine"}, default "euclidean"
        The last two are the same, and compare directions.
    rolling : int, optional
        Add each column's mean and deviation over this many rows of the same group. In a temporal
        model, make the running means as steady as the mean of this many rows.
    temporal : "auto" or bool, default "auto"
        True says that each group's rows are consecutive, with or without a clock. False judges
        every row alone. "auto" looks at the first rows, and needs an index of times, of epoch
        numbers, or of numbers with a name such as "time" or "cycle". It is off under the angular
        metric, `scale=None` and `calibration="random"`.
    per_group : bool, default False
        Give each of the table's groups a detector and a threshold of its own. Scores are divided
        by that threshold. Small groups share a pooled detector, each about its own centre, and
        unseen groups use it too.
    conditions : column or list of columns, optional
        Columns that are causes, such as the weather, the load or a mode. The other numeric columns
        are judged by what a regression on these leaves, and these are never blamed. The response
        may be curved; beyond the range of training only a trend goes on.
    calibration : {"auto", "random", "blocks"} or source, default "auto"
        "random" holds out single rows, and "blocks" long runs of them, as rows in time order need.
        "auto" picks one by comparing neighbouring rows. A temporal model, and a table of under
        10,000 rows, is cross-fitted in five folds instead. Anything else is opened as separate
        normal data, on which the threshold is then set.
    seed : int, default 0
        The same rows, options, seed and `memory` always give the same model.
    memory : str or int, default "1GB"
        The most that the call adds to the process, beside the model.
    threads : int, optional
        All available cores by default.
    workdir : str or path, optional
        A folder for checkpoints. The same call resumes from it.
    client : dask.distributed.Client, optional
        Its workers must see the input and the workdir. Rows that have a past are read in order, in
        this process.
    progress : bool or callable, optional
        True to report on stderr, or a function that receives each event.

    Returns
    -------
    Model

    Raises
    ------
    InputError
        If an option or the data cannot be used, or `memory` is too small.

    Warns
    -----
    DataWarning
        If a column was left out, is blank, or only rises or falls; or there are too few rows for
        the rate.

    Examples
    --------
    >>> import numpy as np, pdd_stream as ps
    >>> model = ps.fit({"heat": np.random.default_rng(0).normal(20, 1, 500)})
    >>> model.predict({"heat": [20.5, 31.0]})
    array([ 1, -1], dtype=int8)
    """
    options = FitOptions(
        false_alarm_rate=false_alarm_rate,
        max_prototypes=max_prototypes,
        contamination=contamination,
        scale=scale,
        metric=metric,
        rolling=rolling,
        temporal=temporal,
        per_group=per_group,
        conditions=conditions,
        calibration=calibration,
        seed=seed,
    )
    with Run(memory, threads, progress, workdir, client) as run:
        return fit_tables([as_table(data, with_categories=True)], options, run, calibration)


def fit_tables(
    tables: list[TableReader], options: FitOptions, run: Run, calibration: Any = None
) -> Model:
    """Fit the rows of one table after another, and set the threshold as the options say."""
    separate = open_calibration_rows(calibration, tables[0], options)
    if separate is None:
        model = _learn(tables, options, run)
    else:
        # The pooled detector, and groups that the separate rows lack, need their own thresholds.
        first = replace(options, calibration="auto") if options.per_group else options
        model = _learn(tables, first, run)
        separate = open_for_model(model, separate)
        model = calibrate(model, separate, options.rate, run.memory, run.threads, run.progress)
    check_threshold(model, run.progress)
    settings = asdict(replace(options, temporal=model.temporal))
    return model._with_metadata(settings=settings, stats=model.stats | run.stats())


def fit_uncalibrated(tables: list[TableReader], options: FitOptions, run: Run) -> Model:
    """Learn from all the rows, and leave the threshold to the caller."""
    return _learn(tables, replace(options, calibration="separate"), run)


class _Fitted(NamedTuple):
    """One group's detector, its prototypes' positions, and what sets its threshold."""

    detector: Detector
    positions: np.ndarray
    calibration: Calibration | None


def _learn(tables: list[TableReader], options: FitOptions, run: Run) -> Model:
    """The steps of `fit`. With separate calibration rows, the model has no threshold yet."""
    # The first rows tell whether each row is to be judged with its past.
    data = _prepare_tables(tables, options, run)
    options = replace(options, temporal=data.history.smoothing is not None)

    # Draw a sample, which for most tables is all of their rows. An iterator, and the table of a
    # temporal model, is read only this once, so that pass also gathers what later steps need.
    only_pass = OnlyPass(data, options) if data.is_read_once else None
    sample = only_pass.sample_rows() if only_pass else sample_rows(data, options)
    if sample.total < 2:
        raise InputError("No threshold can be set with n_samples=1; give more normal rows.")

    # Leave out the columns that cannot be learned.
    data = select_categories(data, sample)
    counters = check_columns(data, options, sample.rows)
    dimensions = count_dimensions(data, sample)
    settings = Settings.of(data, options, counters, sample.room)

    with run.progress.phase("choosing prototypes"):
        # Each detector's rows are split into those to learn from and those to set its threshold.
        groups = split_by_group(data, options, sample, dimensions)
        learned, missed = _learn_detectors(data, settings, groups, only_pass, dimensions)
        fitted = map_groups(_finish_detector, settings, groups, learned, missed)

    # Put the detectors under one threshold, and record where their prototypes came from.
    ids = _fetch_ids(data, fitted, only_pass)
    run.check_inputs()
    detectors, calibration = _join_thresholds(fitted, groups, options, run)
    origin = _describe_origin(fitted, ids, groups, sample, data.table, options)
    model = Model(detectors, calibration, origin)
    clusters = report_remote_clusters(settings, groups, detectors, model._column_names)
    return model._with_metadata(stats=model.stats | {"remote_clusters": clusters})


def _prepare_tables(tables: list[TableReader], options: FitOptions, run: Run) -> TrainingData:
    """Refuse what cannot be fitted, and take up the checkpoints of an earlier try."""
    if options.per_group and any(table.group_name is None for table in tables):
        raise InputError("per_group needs a group column; open the table with group.")
    if options.metric == "angular" and not tables[0].width:
        raise InputError("The angular metric needs numeric columns; choose the euclidean one.")
    find_condition_columns(tables[0], options.conditions)
    ready = tuple(skip_zero_rows(table, options.unfitted_transform) for table in tables)
    run.guards += [table.check_unchanged for table in ready]
    data = TrainingData(ready, run, per_group=options.per_group, reserved_bytes=SEARCH_BYTES)
    data.check_budget()
    data = choose_history(data, options)
    data.check_budget()
    # A history is carried from row to row, so workers cannot share those passes.
    if run.cluster and not data.history.is_kept:
        ready = tuple(map(partial(_show_to_workers, run=run), ready, ("input", "new rows")))
    if run.workdir.kept and not ready[0].one_shot:
        run.resume(__version__, [fingerprint(table) for table in ready], options)
    return replace(data, tables=ready)


def _show_to_workers(table: TableReader, role: str, run: Run) -> TableReader:
    """Return a table that the workers can read, or an iterator, which they are not given."""
    assert run.cluster is not None
    if table.portable:
        run.cluster.check_visible(table.paths)
    return table if table.portable or table.one_shot else materialize(table, run, role)


def _learn_detectors(
    data: TrainingData,
    settings: Settings,
    groups: list[Group],
    only_pass: OnlyPass | None,
    dimensions: int,
) -> tuple[list[Learned], list[Missed]]:
    """Return each group's detector, and what the rows outside its sample have shown."""
    if only_pass and settings.options.temporal:
        learned = map_groups(learn_temporal_detector, settings, groups)
        return learned, only_pass.find_rare_rows(data.table, groups)

    typical = map_groups(choose_typical_rows, settings, groups)
    if only_pass:
        missed = only_pass.find_rare_rows(data.table, groups)
    else:
        # Second read, only if there are rows outside the sample: those far from typical ones.
        missed = find_rare_rows(data, settings, groups, typical, dimensions)
    step = partial(_learn_blend_detector, data=data)
    return map_groups(step, settings, groups, typical, missed), missed


def _learn_blend_detector(
    settings: Settings, group: Group, typical: TypicalRows, missed: Missed, data: TrainingData
) -> Learned:
    """Add the rare prototypes, and score the rows that are to set the threshold."""
    detector, positions = complete_detector(settings, group.rows, typical, missed.candidates)
    if settings.options.calibration == "separate":
        return Learned(detector, positions)
    return Learned(detector, positions, score_held_out(settings, group, detector, data))


def _finish_detector(settings: Settings, group: Group, learned: Learned, missed: Missed) -> _Fitted:
    """Set the threshold, and learn which values the other rows showed."""
    options, calibration = settings.options, None
    detector, positions, scores, peaks = learned
    if scores is not None and options.calibration != "separate":
        asked = (options.rate, group.split.kind, options.contamination)
        calibration = replace(Calibration.nearest_to_rate(scores, *asked), peaks=peaks)
        detector = detector.with_novelty_above(calibration.threshold())

    # This comes after calibration, which must see the surprises, and only lowers the false alarms.
    preprocessor = detector.preprocessor
    assert preprocessor.novelty is not None
    novelty = preprocessor.novelty.learn(*preprocessor.split(group.rows.raw))
    novelty = novelty if missed.novelty is None else novelty.merge(missed.novelty)
    detector = replace(
        detector, preprocessor=replace(preprocessor, novelty=novelty), group=group.name
    )
    return _Fitted(detector, positions, calibration)


def _fetch_ids(
    data: TrainingData, fitted: list[_Fitted], only_pass: OnlyPass | None
) -> Block | None:
    """Return the index values and the categories of the prototypes, if the table has any."""
    if not (data.table.index_name or data.table.category_names):
        return None
    positions = np.concatenate([found.positions for found in fitted])
    return only_pass.gather_ids(data.table, positions) if only_pass else data.gather(positions)


def _join_thresholds(
    fitted: list[_Fitted], groups: list[Group], options: FitOptions, run: Run
) -> tuple[tuple[Detector, ...], Calibration | None]:
    """Return the detectors under one threshold. Each group's scores are divided by its own."""
    detectors = tuple(found.detector for found in fitted)
    by_group = {found.detector.group: found.calibration for found in fitted if found.calibration}
    report_calibrations(by_group, options, run.progress, all(group.is_whole for group in groups))
    if options.per_group and by_group:
        return calibrate_groups(detectors, list(by_group.values()), options.rate)
    return detectors, by_group.get(None)


def _describe_origin(
    fitted: list[_Fitted],
    ids: Block | None,
    groups: list[Group],
    sample: Sample,
    table: TableReader,
    options: FitOptions,
) -> Metadata:
    held_out, n_held_out = list_held_out(groups, options.per_group)
    is_blank = np.isnan(np.fmax.reduce(sample.rows.raw[:, : table.width]))
    uses_every_row = groups[0].is_whole and groups[0].split.originals is None
    return Metadata(
        rows=np.concatenate([found.positions for found in fitted]),
        ids=None if ids is None else ids.index,
        categories=None if ids is None else ids.categories,
        feature_names=table.feature_names,
        index_name=table.index_name,
        ids_in_utc=table.times_in_utc,
        spec=replace(table.spec, blank=tuple(compress(table.spec.columns, is_blank))),
        n_rows=sample.n_rows,
        n_training=sample.total - n_held_out,
        held_out=held_out,
        settings=asdict(options),
        stats={
            "sampled_rows": sample.size,
            "held_out_as": groups[-1].split.order if len(held_out) else None,
        },
        complete=False,
        exact_radii=uses_every_row
        and not (options.contamination or options.rolling or options.per_group or options.temporal),
    )
