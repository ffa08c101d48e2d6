"""`condense`: cover the normal rows with balls around a few of them, and set a threshold.

The steps that it shares with the estimators are in `training.preparation`, and the paper's
covering algorithms are in `cpdd`, where `theta.choose_target` chooses theta.

Every search is made on the index that `search.building.build_index` returns. Rows that fit in
memory stay there. Others are sorted into partitions on disk, so that a search reads only those near
it. If no spatial index would speed them up, as with wide rows, they are scanned again and again.
"""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from pdd_stream.cpdd.cover import Cover, announce_cost, choose_cover, cover_at_theta
from pdd_stream.cpdd.problem import CoverOptions, Problem
from pdd_stream.cpdd.theta import default_k
from pdd_stream.model.calibrating import calibrate
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.model import Model
from pdd_stream.runtime.arrays import within
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.parameters import DEFAULT_MEMORY, DEFAULT_SAMPLE_SIZE, DEFAULT_TOLERANCE
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.search.building import build_index
from pdd_stream.search.index import Index
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.tables import as_table, no_rows_error
from pdd_stream.tables.cache import materialize
from pdd_stream.training.checks import check_threshold
from pdd_stream.training.options import CondenseOptions
from pdd_stream.training.passes import TrainingData
from pdd_stream.training.preparation import PointScorer, Training, prepare_training
from pdd_stream.training.split import MAX_THETA_ROWS
from pdd_stream.training.updating import record_filter


def condense(
    data: Any,
    *,
    k: int | None = None,
    theta: float | None = None,
    false_alarm_rate: float | None = None,
    max_prototypes: float | None = None,
    calibration: Any = "auto",
    method: str = "fcpdd",
    rho: float = 1.0,
    eta: float = 1.0,
    sample_size: int = DEFAULT_SAMPLE_SIZE,
    tolerance: float | None = DEFAULT_TOLERANCE,
    prune: bool = True,
    metric: str = "euclidean",
    scale: str | None = "default",
    seed: int = 0,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    workdir: PathLike | None = None,
    client: Any = None,
    progress: ProgressOption = None,
) -> Model:
    """Prototype-based Domain Description (PDD): condense normal rows into a few prototypes.

    A row's radius is the distance to its k-th nearest training row, counting itself, and the row
    is an inlier if that is at most theta. The model scores a row by the least distance + radius
    over its prototypes, where higher is more anomalous. Every inlier scores at most theta.

    Unless theta is given, up to 1,000 rows choose it, so that about 95% of new rows would score
    at most theta. It is raised if the model would be too large. Other rows set the threshold, so
    that new rows like them raise at most `false_alarm_rate` alarms. Both sets are kept out of
    training, unless separate `calibration` rows make that needless. A table of fewer than about
    5 / `false_alarm_rate` rows cannot spare them, and is cross-fitted in five folds.

    The prototypes describe where the normal rows end, and are no sample of them; for that, use
    `coreset`. Any k anomalies that lie together are learned as normal. For categories and missing
    values, and usually for better detection, use `fit`.

    Parameters
    ----------
    data : Table, or anything that `open_table` takes
        The normal rows. They may be larger than memory.
    k : int, optional
        The smallest group of rows that counts as normal. The default is a thousandth of the
        training rows, kept within 4 to 1,000, and at most a thousandth of a given
        `max_prototypes`, down to 3.
    theta : float, optional
        The largest radius of an inlier, after any scaling. If given, it is also the threshold,
        no row is held out, and the next three options are refused.
    false_alarm_rate : float, default 0.01
        The share of new normal rows that may be rejected.
    max_prototypes : int or float, optional
        The model's size, as a count or a share of the training rows. It also decides k and theta,
        and the model is filled up to it with distinct inliers. Only `update` can exceed it.
        Without it, the model is as small as the cover allows, and at most 100,000 rows.
    calibration : {"auto", "random", "blocks"} or data, default "auto"
        "random" holds out single rows, and "blocks" long runs of them, as rows in time order
        need. "auto" picks one by comparing neighbouring rows. Anything else is opened as
        separate normal data, on which the threshold is then set.
    method : {"fcpdd", "cpdd"}, default "fcpdd"
        Fast CPDD draws candidates at random. CPDD tries every row, which is far slower.
    rho : float, default 1
        Cover rows at rho × theta where that can be done. Below 1, more prototypes accept more of
        the new rows at theta.
    eta : float, default 1
        Below 1, stop early: "cpdd" on covering this share of the inliers, and "fcpdd" when no
        candidate newly covers more than (1 − eta) × k rows.
    sample_size : int, default 100
        The most candidates in one iteration of "fcpdd".
    tolerance : float or None, default 0.0001
        The share of the rows that "fcpdd" may leave as uncovered inliers, with 99% confidence.
        0 decides every row, and None stops at the first sample without gain.
    prune : bool, default True
        Drop the prototypes that later ones made redundant.
    metric : {"euclidean", "manhattan", "chebyshev", "angular"}, default "euclidean"
        The distance. "angular", also spelt "cosine", is the Euclidean distance between rows that
        are brought to unit length.
    scale : {"default", "auto", "standard", "robust", "minmax"} or None, default "default"
        How the columns are brought to one scale: "auto" as in `fit`, "standard" by mean and
        standard deviation, "robust" by median and interquartile range, or "minmax" by their
        range. None keeps their units. "default" means "auto" without theta, and None with it.
    seed : int, default 0
        The same rows, options, seed and `memory` always give the same model.
    memory : str or int, default "1GB"
        The most that the call adds to the process, beside the model.
    threads : int, optional
        The number of threads. The default is one for each available core.
    workdir : path, optional
        A local folder for scratch files and checkpoints. The same call resumes from it.
    client : distributed.Client, optional
        A dask cluster whose workers see the input and the workdir.
    progress : bool or callable, optional
        True to report on standard error, or a function that receives each event.

    Returns
    -------
    Model
        Its `settings` hold the options, and its `stats` what was chosen and what that cost.

    Raises
    ------
    InputError
        If the data or the options are unfit.

    Warns
    -----
    DataWarning
        If a column only rises or falls, or misleads under the given `scale`; if many rows lie far
        from all the others; if no row is an inlier; or if the rows are too few for the rate.

    Examples
    --------
    Two groups of rows each need one prototype. The lone row at 5 is not an inlier.

    >>> import pdd_stream as ps
    >>> rows = [[0.0], [0.1], [0.2], [5.0], [9.0], [9.1], [9.2]]
    >>> model = ps.condense(rows, k=3, theta=0.5)
    >>> sorted(model.rows.tolist())
    [1, 5]
    >>> model.predict([[0.3], [5.0]])
    array([ 1, -1], dtype=int8)
    """
    cover_options = CoverOptions(method, rho, eta, sample_size, tolerance, prune, seed)
    options = CondenseOptions(
        k=k,
        theta=theta,
        false_alarm_rate=false_alarm_rate,
        max_prototypes=max_prototypes,
        calibration=calibration,
        metric=metric,
        scale=scale,
        seed=seed,
    )
    with Run(memory, threads, progress, workdir, client) as run:
        source = as_table(data)
        table = materialize(source, run)
        # Separate rows only set the threshold, on which no checkpoint depends.
        TrainingData((table,), run).resume(options, cover_options)

        # Check the columns, hold some rows out, and fit the scale on the others.
        training = prepare_training(table, options, run, calibration, for_theta=True)
        model = _choose_prototypes(training, cover_options)
        if options.theta is None and len(model):
            model = _set_threshold(model, training, cover_options)

        check_threshold(model, run.progress)
        run.check_inputs()
        return Model(replace(model, stats=model.stats | run.stats() | record_filter(source)))


def _choose_prototypes(training: Training, cover_options: CoverOptions) -> Fitted:
    """Index the training rows and cover their inliers. The model's threshold is still theta."""
    rows, options = training.rows, training.options
    radius_finder = _index_and_choose_k(training)
    index, k = radius_finder.index, radius_finder.k
    if k > index.size:
        raise InputError(f"k is {k:,} but there are only {index.size:,} training rows; lower k.")

    input_bytes = len(rows.span) * rows.row_bytes
    announce_cost(radius_finder, cover_options, input_bytes, options.theta is not None)
    theta, chosen, trials = _cover(radius_finder, training, cover_options)
    if not len(chosen):
        warn(
            f"No prototype was found with {k:,} rows within theta = {theta:g}, so the "
            "model rejects everything; raise theta or lower k."
        )

    stats: dict[str, Any] = {"partitions": len(index.parts)}
    if trials:
        stats["trials"] = [{"theta": tried, "prototypes": round(size)} for tried, size in trials]
    stats["held_out_as"] = training.split.order if len(rows.held_out) else None
    return training.make_model(
        chosen.positions,
        chosen.radii,
        k,
        theta,
        chosen.points,
        gains=chosen.gains,
        n_training=index.size,
        settings=asdict(cover_options) | asdict(options),
        stats=stats,
        complete=cover_options.is_complete,
    )


def _index_and_choose_k(training: Training) -> RadiusFinder:
    index, options = build_index(training.rows, training.run), training.options
    if not index.size:
        raise no_rows_error(training.rows.table)
    k = options.k or default_k(index.size, options.count_prototypes(index.size))
    return RadiusFinder(index, k)


def _cover(radius_finder: RadiusFinder, training: Training, cover_options: CoverOptions) -> Cover:
    """Cover the inliers at the theta that was given, or at one that some of the rows choose."""
    rows, options, split = training.rows, training.options, training.split
    if options.theta is not None:
        return cover_at_theta(Problem(radius_finder, options.theta, cover_options))
    positions = split.for_theta
    if split.folds:
        # A small table holds out no rows for theta, so as many as are useful may serve.
        positions = np.concatenate([fold.for_threshold for fold in split.folds])
        positions = np.sort(positions[:: len(positions) // (MAX_THETA_ROWS + 1) + 1])
        positions = positions[~within(rows.held_out, positions)]
    max_size = options.count_prototypes(radius_finder.index.size)
    return choose_cover(
        radius_finder, rows, positions, options.rate, max_size, cover_options, training.fold
    )


def _set_threshold(model: Fitted, training: Training, cover_options: CoverOptions) -> Fitted:
    """Calibrate on the separate rows, on the held-out ones, or on the folds of a small table."""
    run, separate = training.run, training.calibration_rows
    if separate is not None:
        # Unlike a bare scoring function, a model can tell its own training rows among these.
        rate = training.options.rate
        return calibrate(model, separate, rate, run.memory // 2, run.threads, run.progress)
    calibration = training.calibrate(training.scorer_of(model), partial(_cover_fold, cover_options))
    return replace(model, calibration=calibration)


def _cover_fold(cover_options: CoverOptions, training: Training) -> PointScorer:
    """Condense a small table without one fold, and return the function that scores that fold."""
    radius_finder = _index_and_choose_k(training)
    radius_finder.k = min(radius_finder.k, radius_finder.index.size)
    chosen = _cover(radius_finder, training, cover_options).prototypes
    balls = Index(chosen.points, training.options.metric, radii=chosen.radii)
    return lambda points: balls.min_score(points, training.run.threads)[0]
