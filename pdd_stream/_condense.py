"""`condense`: cover the normal rows with balls around a few of them, and set a threshold."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from pdd_stream import __version__
from pdd_stream.cpdd.cover import Cover, announce_cost, cover_at_theta, cover_within_size
from pdd_stream.cpdd.filling import fill
from pdd_stream.cpdd.problem import CoverOptions, Problem
from pdd_stream.cpdd.sampled import can_cover_by_sampling
from pdd_stream.cpdd.theta import Probes, choose_theta, default_k, measure_probes
from pdd_stream.model.calibration import calibrate
from pdd_stream.model.detector import Detector
from pdd_stream.model.metadata import Metadata
from pdd_stream.model.model import Model
from pdd_stream.runtime.defaults import DEFAULT_MEMORY, DEFAULT_SAMPLE_SIZE, DEFAULT_TOLERANCE
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.search.building import build_index
from pdd_stream.search.index import Index
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.search.rows import TrainingRows
from pdd_stream.search.sampling import sample_index
from pdd_stream.search.transform import Transform, skip_zero_rows
from pdd_stream.tables import TableReader, as_table, no_rows_error
from pdd_stream.tables.cache import fingerprint, materialize
from pdd_stream.training.calibration import (
    calibrate_scores,
    check_threshold,
    open_calibration_rows,
    score_rows_at,
)
from pdd_stream.training.checks import check_columns
from pdd_stream.training.options import CondenseOptions, count_for
from pdd_stream.training.passes import TrainingData
from pdd_stream.training.sampling import read_first_rows, sample_rows
from pdd_stream.training.scaling import fit_transform
from pdd_stream.training.split import MAX_THETA_ROWS, Split, split_rows

# A row is remote if its radius exceeds these multiples of the radii's 90% quantile and of the
# distance between two typical rows, which is measured on so many pairs.
REMOTE_QUANTILES, REMOTE_DISTANCES, TYPICAL_PAIRS = 5, 2, 96
# Clean real tables have up to half a percent of remote rows. They are counted in a sample.
MAX_REMOTE_SHARE, MIN_REMOTE_ROWS, REMOTE_SAMPLE_ROWS = 0.007, 5, 8000
NORM_ORDERS = {"manhattan": 1, "chebyshev": np.inf}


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
    """Condense normal rows into a few prototypes, by Prototype-based Domain Description (PDD).

    A row's radius is the distance to its k-th nearest training row, counting itself, and the row
    is an inlier if that is at most theta. The model scores a row by the least distance + radius
    over its prototypes, where higher is more anomalous. Every inlier scores at most theta.

    Unless theta is given, two sets of rows are kept out of training. The first chooses theta. The
    second sets the threshold, so that new rows like them raise at most `false_alarm_rate` alarms.
    A table too small to spare them is cross-fitted in five folds.

    The prototypes describe where the normal rows end, and are no sample of them; for that, use
    `coreset`. Any k anomalies that lie together are learned as normal. For categories and missing
    values, and usually for better detection, use `fit`.

    Args:
        data: A Table, or anything that `open_table` takes. It may be larger than memory.
        k: The smallest group of rows that counts as normal. The default is a thousandth of the
            training rows, kept within 4 to 1,000, and at most a thousandth of a given
            `max_prototypes`, down to 3.
        theta: The largest radius of an inlier, after any scaling. If given, it is also the
            threshold, no row is held out, and the next three options are refused.
        false_alarm_rate: The share of new normal rows that may be rejected; 0.01 by default.
        max_prototypes: A hard ceiling on the model's size, as a count or a share of the training
            rows; 100,000 by default. If given, the model is filled up to it with distinct inliers.
        calibration: "random" holds out single rows, and "blocks" long runs of them, as rows in
            time order need. "auto" picks one by comparing neighbouring rows. Anything else is
            opened as separate normal data, on which the threshold is then set.
        method: "fcpdd" draws candidates at random. "cpdd" tries every row, which is far slower.
        rho: Cover rows at rho × theta where that can be done. Below 1, more prototypes accept
            more of the new rows at theta.
        eta: Below 1, stop early: "cpdd" on covering this share of the inliers, and "fcpdd" when
            no candidate newly covers more than (1 − eta) × k rows.
        sample_size: The most candidates in one iteration of "fcpdd".
        tolerance: The share of the rows that "fcpdd" may leave as uncovered inliers, with 99%
            confidence. 0 decides every row; None stops at the first sample without gain.
        prune: Drop the prototypes that later ones made redundant.
        metric: "euclidean", "manhattan", "chebyshev", or "angular", also spelt "cosine"
            (Euclidean between rows brought to unit length).
        scale: Bring the columns to one scale by "auto" as in `fit`, "standard" (mean and standard
            deviation), "robust" (median and interquartile range) or "minmax". None keeps their
            units. "default" means "auto" without theta, and None with it.
        seed: The same rows, options, seed and `memory` always give the same model.
        memory: The most that the call adds to the process, beside the model, such as "512MB".
        threads: All available cores by default.
        workdir: A folder for scratch files and checkpoints. The same call resumes from it.
        client: A dask.distributed Client whose workers see the input and the workdir.
        progress: True to report on stderr, or a function that receives each event.

    Returns:
        A Model. Its `settings` hold the options, and its `stats` what was chosen and its cost.

    Raises:
        InputError: The data or the options are unfit.

    Warns:
        DataWarning: A column only rises or falls, or misleads under the given `scale`; many rows
            lie far from all the others; no row is an inlier; or the rows are too few for the rate.

    Examples:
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
        model = _learn_prototypes(rows, split, options, cover_options, run)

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


def _learn_prototypes(
    rows: TrainingRows,
    split: Split,
    options: CondenseOptions,
    cover_options: CoverOptions,
    run: Run,
) -> Model:
    """Index the training rows and cover their inliers. The model's threshold is still theta."""
    index = build_index(rows, run)
    if not index.size:
        raise no_rows_error(rows.table)
    max_prototypes = _count_max_prototypes(options, index.size)
    k = options.k or default_k(index.size, max_prototypes)
    if k > index.size:
        raise InputError(f"k is {k:,} but there are only {index.size:,} training rows; lower k.")
    radius_finder = RadiusFinder(index, k)
    input_bytes = len(rows.span) * rows.row_bytes
    announce_cost(radius_finder, cover_options, input_bytes, options.theta is not None)

    stats: dict[str, Any] = {"partitions": len(index.parts)}
    if options.theta is not None:
        cover = cover_at_theta(Problem(radius_finder, options.theta, cover_options))
    else:
        probes = _probe(radius_finder, rows, split.for_theta, options, cover_options)
        _check_remote_rows(radius_finder, rows, split.for_theta, probes.radii)
        cover = _choose_theta_and_cover(radius_finder, probes, options, cover_options)
        stats["trials"] = [{"theta": theta, "prototypes": round(n)} for theta, n in cover.trials]
    if not len(cover.prototypes):
        warn(
            f"No prototype was found with {k:,} rows within theta = {cover.theta:g}, so the "
            "model rejects everything; raise theta or lower k."
        )

    table, chosen = rows.table, cover.prototypes
    if rows.transform.is_identity and table.index_name is None:
        values, ids = chosen.points.astype(table.dtype, copy=False), None
    else:
        originals = table.gather(chosen.positions, index.plan.reader_bytes)
        values, ids = originals.values, originals.index
        run.bytes_read += values.nbytes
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
    detector = Detector.of_balls(values, chosen.radii, k, cover.theta, rows.transform)
    return Model([detector], None, metadata)


def _count_max_prototypes(options: CondenseOptions, n_training: int) -> int | None:
    return None if options.max_prototypes is None else count_for(options.max_prototypes, n_training)


def _probe(
    radius_finder: RadiusFinder,
    rows: TrainingRows,
    positions: np.ndarray,
    options: CondenseOptions,
    cover_options: CoverOptions,
    checkpoint: str = "probes",
) -> Probes:
    """Measure the rows that choose theta, or find their measurements in the workdir."""
    run = radius_finder.index.run
    saved = run.checkpoints.load(checkpoint)
    if saved:
        return Probes(**saved)
    with run.progress.phase("choosing theta"):
        probes = measure_probes(
            radius_finder,
            rows,
            positions,
            rate=options.rate,
            max_prototypes=_count_max_prototypes(options, radius_finder.index.size),
            estimate_radii=can_cover_by_sampling(radius_finder, cover_options),
            seed=options.seed,
        )
    run.save(checkpoint, probes._asdict())
    return probes


def _choose_theta_and_cover(
    radius_finder: RadiusFinder,
    probes: Probes,
    options: CondenseOptions,
    cover_options: CoverOptions,
    extra_seeds: tuple[int, ...] = (),
) -> Cover:
    """Cover at the least suitable theta that fits, and fill any room that the user gave."""
    n_training = radius_finder.index.size
    max_prototypes = _count_max_prototypes(options, n_training)
    floor, target = choose_theta(probes, options.rate, max_prototypes, n_training)
    problem = Problem(radius_finder, floor, cover_options, extra_seeds=extra_seeds)
    cover = cover_within_size(problem, target, will_fill=max_prototypes is not None)
    if max_prototypes is None:
        return cover
    filled = fill(replace(problem, theta=cover.theta), cover.prototypes, max_prototypes)
    return cover._replace(prototypes=filled)


def score_held_out_rows(
    model: Model, rows: TrainingRows, positions: np.ndarray, run: Run
) -> np.ndarray:
    """Return the model's scores of the rows that set its threshold."""
    scorer = model._detectors[0].scorer
    return score_rows_at(
        rows, positions, lambda points: scorer.min_score(points, run.threads)[0], run
    )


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
        index = build_index(others, run)
        k = options.k or default_k(index.size, _count_max_prototypes(options, index.size))
        radius_finder = RadiusFinder(index, min(k, index.size))
        positions = split.for_theta[fold.is_training(split.for_theta)]
        name = f"probes-{number}"
        probes = _probe(radius_finder, others, positions, options, cover_options, name)
        cover = _choose_theta_and_cover(radius_finder, probes, options, cover_options, (number,))
        balls = Index(cover.prototypes.points, index.metric, radii=cover.prototypes.radii)
        return score_rows_at(
            rows, fold.for_threshold, lambda points: balls.min_score(points, run.threads)[0], run
        )

    return np.concatenate([score_fold(number, fold) for number, fold in enumerate(split.folds)])


def _pick_theta_rows(folds: tuple[Split, ...]) -> np.ndarray:
    """Return rows from every fold. They stay in training, so as many as are useful may serve."""
    positions = np.concatenate([fold.for_threshold for fold in folds])
    return np.sort(positions[:: len(positions) // (MAX_THETA_ROWS + 1) + 1])


def _check_remote_rows(
    radius_finder: RadiusFinder, rows: TrainingRows, positions: np.ndarray, radii: np.ndarray
) -> None:
    """Warn if many training rows are remote. They are counted only if the probes hint at some."""
    index, run = radius_finder.index, radius_finder.index.run
    n_points = min(TYPICAL_PAIRS + 1, index.plan.block_rows)
    points = rows.points_at(np.random.default_rng(0).permutation(positions)[:n_points], run)
    differences = np.diff(points.astype(np.float64), axis=0)
    distances = np.linalg.norm(differences, NORM_ORDERS.get(index.metric), axis=1)
    if not len(distances) or not np.median(distances):
        return
    limit = max(REMOTE_QUANTILES * np.quantile(radii, 0.9), REMOTE_DISTANCES * np.median(distances))
    if np.mean(radii > limit) < MAX_REMOTE_SHARE / 2:
        return
    with run.progress.phase("looking at remote rows"):
        points = sample_index(index, min(REMOTE_SAMPLE_ROWS, index.plan.sample_rows), 0).points
        n_remote = np.count_nonzero(radius_finder(points, limit) > limit)
    if n_remote >= max(MIN_REMOTE_ROWS, MAX_REMOTE_SHARE * len(points)):
        warn(
            f"About {n_remote / len(points):.1%} of the rows have radii far above the rest, which "
            "can raise the threshold and hide real anomalies; remove them if they are anomalies, "
            f"or lower k from {radius_finder.k:,} if they are small normal groups."
        )


def record_filter(table: TableReader) -> dict[str, Any]:
    """Return the entry of `stats` by which `update` filters new rows as this table was filtered."""
    where = [condition.to_json() for condition in table.options.where]
    return {"where": where} if where else {}
