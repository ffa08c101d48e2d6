"""`fit`: learn normal rows as typical and rare prototypes, and score a row by their best blend.

`_learn` has the steps. An iterator, and the table of a temporal model, is read once. Other tables
are read for a sample, and again for rare rows if the sample does not hold them all. A sample that
comes out short or full of copies, a very low false-alarm rate, and fetching the prototypes' ids
from a file that cannot seek may each take a further pass.

The threshold is a quantile of the scores of rows that the detector has not seen, as
`model.calibration` explains.
"""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from pdd_stream.model.calibrating import calibrate
from pdd_stream.model.calibration import Calibration, calibrate_groups
from pdd_stream.model.detector import Detector
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.model import Model
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.parameters import DEFAULT_MEMORY, DEFAULT_RATE
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.tables import Block, TableReader, as_table
from pdd_stream.training import blend as blend_steps
from pdd_stream.training import temporal as temporal_steps
from pdd_stream.training.checks import (
    check_columns,
    check_threshold,
    find_blank_columns,
    report_calibrations,
    select_categories,
)
from pdd_stream.training.clock import choose_history
from pdd_stream.training.clusters import report_remote_clusters
from pdd_stream.training.conditions import find_condition_columns
from pdd_stream.training.groups import Group, list_held_out, map_groups, split_by_group
from pdd_stream.training.options import FitOptions
from pdd_stream.training.passes import SEARCH_BYTES, TrainingData
from pdd_stream.training.rare_rows import OnePassReader, RereadingReader
from pdd_stream.training.sampling import Sample
from pdd_stream.training.split import open_calibration_rows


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
    a row together with its group's recent rows, and so also finds stuck and noisy sensors. Such a
    model keeps evenly spaced rows instead of typical and rare ones.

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
        unseen groups use it too. From an iterator, only the sampled rows can then be prototypes.
    conditions : column or list of columns, optional
        Columns that are causes, such as the weather, the load or a mode. The other numeric columns
        are judged by what a regression on these leaves, and these are never blamed. The response
        may be curved; beyond the range of training only a trend goes on.
    calibration : {"auto", "random", "blocks"} or source, default "auto"
        "random" holds out single rows, and "blocks" long runs of them, as rows in time order need.
        "auto" picks one by comparing neighbouring rows. A temporal model is cross-fitted in five
        folds instead. So is a table of under 10,000 rows, or under about 5 / `false_alarm_rate`,
        if it fits in memory. Anything else is opened as separate normal data, on which the
        threshold is then set.
    seed : int, default 0
        The same rows, options, seed and `memory` always give the same model.
    memory : str or int, default "1GB"
        The most that the call adds to the process, beside the model.
    threads : int, optional
        All available cores by default.
    workdir : str or path, optional
        A folder for checkpoints. The same call resumes from it.
    client : dask.distributed.Client, optional
        Its workers must see the input and the workdir. With `rolling`, and for a temporal model,
        the rows are read in order, in this process.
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
        separate = model.open(separate)
        model = calibrate(model, separate, options.rate, run.memory, run.threads, run.progress)
    check_threshold(model, run.progress)
    settings = asdict(replace(options, temporal=model.temporal))
    return Model(replace(model, settings=settings, stats=model.stats | run.stats()))


def fit_uncalibrated(tables: list[TableReader], options: FitOptions, run: Run) -> Fitted:
    """Learn from all the rows, and leave the threshold to the caller."""
    # To the steps this is like separate calibration rows: they hold out none of the table's own.
    model = _learn(tables, replace(options, calibration="separate"), run)
    settings = model.settings | {"calibration": options.calibration}
    return replace(model, settings=settings, stats=model.stats | run.stats())


def _learn(tables: list[TableReader], options: FitOptions, run: Run) -> Fitted:
    """The steps of `fit`. With separate calibration rows, the model has no threshold yet."""
    # The first rows tell whether each row is to be judged with its past. That decides which of
    # two modules has the steps below, and whether the rows can be read more than once.
    data = _open_rows(tables, options, run)
    options = replace(options, temporal=data.is_temporal)
    steps = temporal_steps if data.is_temporal else blend_steps
    reader = OnePassReader(data, options) if data.is_read_once else RereadingReader(data, options)

    # Draw a sample, which for most tables is all their rows, and drop what cannot be learned.
    sample = reader.sample_rows()
    if sample.total < 2:
        raise InputError("No threshold can be set with n_samples=1; give more normal rows.")
    data = select_categories(data, sample)
    counters = check_columns(data, options, sample.rows)

    with run.progress.phase("choosing prototypes"):
        # Each group gets a detector, and holds some rows out. Without per_group there is one.
        groups = split_by_group(data, options, sample, counters)
        # Scale the columns, and keep the typical rows of the sample.
        typical = map_groups(steps.choose_typical_rows, groups)
        # Collect the rows outside the sample that lie farthest from those.
        groups = reader.collect_far_rows(groups, typical)
        # Add the farthest of all, sampled or not, as rare prototypes, and fit the scoring rule.
        completed = map_groups(steps.complete_detector, groups, typical)
        # Set each threshold on rows that its detector has not seen.
        calibrated = map_groups(steps.calibrate_detector, groups, [pair[0] for pair in completed])

    positions = np.concatenate([chosen for _, chosen in completed])
    has_ids = data.table.index_name or data.table.category_names
    ids = reader.gather_ids(data, positions) if has_ids else None
    run.check_inputs()
    detectors, calibration = _join_thresholds(groups, calibrated)
    origin = _describe_origin(groups, sample, ids)
    model = Fitted.of_table(
        data.table, detectors=detectors, calibration=calibration, rows=positions, **origin
    )
    clusters = report_remote_clusters(model, groups)
    return replace(model, stats=model.stats | {"remote_clusters": clusters})


def _open_rows(tables: list[TableReader], options: FitOptions, run: Run) -> TrainingData:
    """Refuse what cannot be fitted, choose the history, and take up any checkpoints."""
    if options.per_group and any(table.group_name is None for table in tables):
        raise InputError("per_group needs a group column; open the table with group.")
    ready = tuple(map(options.select_rows, tables))
    find_condition_columns(tables[0], options.conditions)  # which refuses unknown ones
    run.guards += [table.check_unchanged for table in ready]
    data = TrainingData(ready, run, per_group=options.per_group, reserved_bytes=SEARCH_BYTES)
    data.check_budget()
    data = choose_history(data, options)
    data.check_budget()  # a history makes the rows wider
    data = data.share_with_workers()
    data.resume(options)
    return data


def _join_thresholds(
    groups: list[Group], calibrated: list[tuple[Detector, Calibration | None]]
) -> tuple[tuple[Detector, ...], Calibration | None]:
    """Return the detectors under one threshold. Each group's scores are divided by its own."""
    detectors, calibrations = [], {}
    for group, (detector, calibration) in zip(groups, calibrated, strict=True):
        if calibration is not None:
            calibrations[group.name] = calibration
            detector = detector.with_novelty_above(calibration.threshold())
        # The categories and blanks of held-out rows are learned only now, so that they counted as
        # novel when the threshold was set. Learning them can only remove alarms.
        detectors.append(group.learn_all_values(detector))
    options, progress = groups[0].options, groups[0].data.run.progress
    report_calibrations(
        calibrations, options, progress, all(group.is_fully_sampled for group in groups)
    )
    if options.per_group and calibrations:
        return calibrate_groups(tuple(detectors), list(calibrations.values()), options.rate)
    return tuple(detectors), calibrations.get(None)


def _describe_origin(groups: list[Group], sample: Sample, ids: Block | None) -> dict[str, Any]:
    """Return the fields of the model that say what it was made from."""
    table, options = groups[0].data.table, groups[0].options
    held_out, n_held_out = list_held_out(groups)
    blank = find_blank_columns(sample.rows.raw[:, : table.width])
    # A radius is exact only if it was measured among all the training rows, each as it stands.
    uses_every_row = groups[0].is_fully_sampled and groups[0].split.originals is None
    drops_or_splits_rows = options.contamination or options.per_group
    adds_the_past = options.rolling or options.temporal
    return {
        "ids": None if ids is None else ids.index,
        "categories": None if ids is None else ids.categories,
        "stored_spec": replace(table.spec, blank=tuple(table.spec.columns[at] for at in blank)),
        "n_rows": sample.n_rows,
        "n_training": sample.total - n_held_out,
        "held_out": held_out,
        "settings": asdict(options),
        "stats": {
            "sampled_rows": sample.size,
            "held_out_as": groups[-1].split.order if len(held_out) else None,
        },
        "complete": False,  # only `condense` promises to accept every inlier
        "exact_radii": uses_every_row and not (drops_or_splits_rows or adds_the_past),
    }
