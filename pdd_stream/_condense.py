"""`condense`: cover the normal rows with balls around a few of them, and set a threshold.

1. Sample the table, hold some rows out, and fit the scale on the others (`training`).
2. Index the training rows, in memory or on disk (`search`).
3. Choose k, and choose theta on some of the held-out rows (`cpdd.theta`).
4. Choose prototypes until every inlier is covered, and prune those not needed (`cpdd.cover`).
5. Set the threshold on the scores of the other held-out rows.
"""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from pdd_stream import __version__
from pdd_stream.cpdd.cover import Cover, announce_cost, choose_theta_and_cover, cover_at_theta
from pdd_stream.cpdd.problem import CoverOptions, Problem
from pdd_stream.cpdd.sampled import can_cover_by_sampling
from pdd_stream.cpdd.theta import Probes, check_remote_rows, default_k, measure_probes
from pdd_stream.model.calibration import calibrate
from pdd_stream.model.detector import Detector
from pdd_stream.model.metadata import Metadata
from pdd_stream.model.model import Model
from pdd_stream.runtime.cache import Arrays
from pdd_stream.runtime.defaults import DEFAULT_MEMORY, DEFAULT_SAMPLE_SIZE, DEFAULT_TOLERANCE
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.search.building import build_index
from pdd_stream.search.index import Index
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.search.rows import TrainingRows
from pdd_stream.search.transform import Transform, skip_zero_rows
from pdd_stream.tables import TableReader, as_table, no_rows_error
from pdd_stream.tables.cache import fingerprint, materialize
from pdd_stream.training.calibration import (
    calibrate_scores,
    check_threshold,
    open_calibration_rows,
    score_held_out_rows,
    score_rows_at,
)
from pdd_stream.training.checks import check_columns
from pdd_stream.training.options import CondenseOptions, count_for
from pdd_stream.training.passes import TrainingData
from pdd_stream.training.sampling import read_first_rows, sample_rows
from pdd_stream.training.scaling import fit_transform
from pdd_stream.training.split import MAX_THETA_ROWS, Split, split_rows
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

    Unless theta is given, two sets of rows are kept out of training. The first chooses theta. The
    second sets the threshold, so that new rows like them raise at most `false_alarm_rate` alarms.
    A table too small to spare them is cross-fitted in five folds.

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
    max_prototypes : int or float, default 100,000
        A hard ceiling on the model's size, as a count or a share of the training rows. If given,
        the model is filled up to it with distinct inliers.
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
        if run.workdir.kept:
            # Separate rows only set the threshold, on which no checkpoint depends.
            run.resume(__version__, fingerprint(table), options, cover_options)
        table = skip_zero_rows(table, options.unfitted_transform)
        separate = open_calibration_rows(calibration, table, options, run)

        split, transform = _split_and_scale(table, options, run)
        rows = TrainingRows(table, transform, split.held_out)
        radius_finder = _index_and_choose_k(rows, options, run)
        cover = _cover(radius_finder, rows, split, options, cover_options)
        model = _build_model(radius_finder, rows, split, cover, options, cover_options)
        del radius_finder, cover  # calibrating needs their memory

        if separate is not None and len(model):
            model = calibrate(
                model, separate, options.rate, run.memory // 2, run.threads, run.progress
            )
        elif options.theta is None and len(model):
            if split.folds:
                scores = _score_folds(rows, split, options, cover_options, run)
            else:
                scores = score_held_out_rows(model, rows, split.for_threshold, run)
            model = model._with_calibration(calibrate_scores(scores, options, split.kind, run))
        check_threshold(model, run.progress)
        run.check_inputs()
        return model._with_metadata(stats=model.stats | run.stats() | record_filter(source))


def _split_and_scale(
    table: TableReader, options: CondenseOptions, run: Run
) -> tuple[Split, Transform]:
    """Look a sample over, choose the rows to hold out, and fit the scale on the others."""
    data = TrainingData((table,), run)
    if options.theta is not None and not options.scaling:
        check_columns(data, options, read_first_rows(data))
        return Split(), Transform(options.metric)
    sample = sample_rows(data, options)
    counters = check_columns(data, options, sample.rows)
    split = Split()
    if options.theta is None:
        split = split_rows(data, options, sample.rows, sample.total, for_theta=True)
    if options.calibration == "separate":
        split = replace(split, folds=())
    elif len(split.folds) == 1:
        raise InputError("No threshold can be set with n_samples=1; give more rows, or theta.")
    elif split.folds:
        split = replace(split, for_theta=_pick_theta_rows(split.folds))
    return split, fit_transform(data, options, sample, split, counters)


def _index_and_choose_k(rows: TrainingRows, options: CondenseOptions, run: Run) -> RadiusFinder:
    index = build_index(rows, run)
    if not index.size:
        raise no_rows_error(rows.table)
    k = options.k or default_k(index.size, _count_max_prototypes(options, index.size))
    return RadiusFinder(index, k)


def _cover(
    radius_finder: RadiusFinder,
    rows: TrainingRows,
    split: Split,
    options: CondenseOptions,
    cover_options: CoverOptions,
) -> Cover:
    """Cover the inliers at the theta that was given, or at one that the held-out rows choose."""
    k, size = radius_finder.k, radius_finder.index.size
    if k > size:
        raise InputError(f"k is {k:,} but there are only {size:,} training rows; lower k.")
    input_bytes = len(rows.span) * rows.row_bytes
    announce_cost(radius_finder, cover_options, input_bytes, options.theta is not None)
    if options.theta is not None:
        cover = cover_at_theta(Problem(radius_finder, options.theta, cover_options))
    else:
        max_size = _count_max_prototypes(options, size)
        probes = _probe(radius_finder, rows, split.for_theta, options, cover_options, "probes")
        check_remote_rows(radius_finder, rows, split.for_theta, probes.radii)
        cover = choose_theta_and_cover(radius_finder, probes, options.rate, max_size, cover_options)
    if not len(cover.prototypes):
        warn(
            f"No prototype was found with {k:,} rows within theta = {cover.theta:g}, so the "
            "model rejects everything; raise theta or lower k."
        )
    return cover


def _build_model(
    radius_finder: RadiusFinder,
    rows: TrainingRows,
    split: Split,
    cover: Cover,
    options: CondenseOptions,
    cover_options: CoverOptions,
) -> Model:
    """Return the prototypes in their own units, as a model whose threshold is still theta."""
    index, table, chosen = radius_finder.index, rows.table, cover.prototypes
    if rows.transform.is_identity and table.index_name is None:
        values, ids = chosen.points.astype(table.dtype, copy=False), None
    else:
        originals = table.gather(chosen.positions, index.plan.reader_bytes)
        values, ids = originals.values, originals.index
        index.run.bytes_read += values.nbytes
    stats: dict[str, Any] = {"partitions": len(index.parts)}
    if cover.trials:
        stats["trials"] = [{"theta": theta, "prototypes": round(n)} for theta, n in cover.trials]
    metadata = Metadata(
        rows=chosen.positions,
        ids=ids,
        gains=chosen.gains,
        feature_names=table.feature_names,
        index_name=table.index_name,
        ids_in_utc=table.times_in_utc,
        spec=table.spec,
        n_rows=rows.span.stop,
        n_training=index.size,
        held_out=rows.held_out,
        settings=asdict(cover_options) | asdict(options),
        stats=stats | {"held_out_as": split.order if len(rows.held_out) else None},
        complete=cover_options.is_complete,
    )
    detector = Detector.of_balls(values, chosen.radii, radius_finder.k, cover.theta, rows.transform)
    return Model([detector], None, metadata)


def _count_max_prototypes(options: CondenseOptions, n_training: int) -> int | None:
    return None if options.max_prototypes is None else count_for(options.max_prototypes, n_training)


def _probe(
    radius_finder: RadiusFinder,
    rows: TrainingRows,
    positions: np.ndarray,
    options: CondenseOptions,
    cover_options: CoverOptions,
    checkpoint: str,
) -> Probes:
    """Measure the rows that choose theta, or find their measurements in the workdir."""
    index = radius_finder.index

    def measure() -> Arrays:
        with index.run.progress.phase("choosing theta"):
            return measure_probes(
                radius_finder,
                rows,
                positions,
                rate=options.rate,
                max_prototypes=_count_max_prototypes(options, index.size),
                estimate_radii=can_cover_by_sampling(radius_finder, cover_options),
                seed=options.seed,
            )._asdict()

    return Probes(**index.run.step(checkpoint, measure))


def _score_folds(
    rows: TrainingRows,
    split: Split,
    options: CondenseOptions,
    cover_options: CoverOptions,
    run: Run,
) -> np.ndarray:
    """Score each fold of a small table by prototypes that are chosen from the other folds."""

    def score_fold(number: int, fold: Split) -> np.ndarray:
        others = replace(rows, held_out=fold.held_out)
        radius_finder = _index_and_choose_k(others, options, run)
        index = radius_finder.index
        radius_finder.k = min(radius_finder.k, index.size)
        positions = split.for_theta[fold.is_training(split.for_theta)]
        name, max_size = f"probes-{number}", _count_max_prototypes(options, index.size)
        probes = _probe(radius_finder, others, positions, options, cover_options, name)
        cover = choose_theta_and_cover(
            radius_finder, probes, options.rate, max_size, cover_options, (number,)
        )
        balls = Index(cover.prototypes.points, index.metric, radii=cover.prototypes.radii)
        return score_rows_at(
            rows, fold.for_threshold, lambda points: balls.min_score(points, run.threads)[0], run
        )

    return np.concatenate([score_fold(number, fold) for number, fold in enumerate(split.folds)])


def _pick_theta_rows(folds: tuple[Split, ...]) -> np.ndarray:
    """Return rows from every fold. They stay in training, so as many as are useful may serve."""
    positions = np.concatenate([fold.for_threshold for fold in folds])
    return np.sort(positions[:: len(positions) // (MAX_THETA_ROWS + 1) + 1])
