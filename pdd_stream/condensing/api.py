"""`condense`: the user's options in, a model out."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from pdd_stream import __version__
from pdd_stream.condensing.covering.problem import CoverOptions, Problem
from pdd_stream.condensing.covering.stages import cover
from pdd_stream.condensing.diagnostics import doubts_about, say_reads, say_scan_cost
from pdd_stream.condensing.finishing.assembly import assemble
from pdd_stream.condensing.finishing.pruning import prune_cover
from pdd_stream.condensing.theta.choice import choose, default_k
from pdd_stream.condensing.theta.probes import probe
from pdd_stream.model import Model
from pdd_stream.preparing.doubts import tell_of_zero_threshold
from pdd_stream.preparing.requests import Request, count_for
from pdd_stream.preparing.training import Prepared, prepare
from pdd_stream.runtime.disk.files import PathLike
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.options import DEFAULT_MEMORY, DEFAULT_SAMPLE_SIZE, DEFAULT_TOLERANCE
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.store.fingerprints import fingerprint
from pdd_stream.store.rows import settle
from pdd_stream.store.store import open_store
from pdd_stream.tables import as_table, no_rows_error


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
    scale: str | None = None,
    seed: int = 0,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    workdir: PathLike | None = None,
    client: Any = None,
    progress: ProgressOption = None,
) -> Model:
    """Condense normal rows into a few of them, the prototypes, that tell novel rows from normal.

    A row's radius is the distance to its k-th nearest training row, counting itself, and it is an
    inlier if that is at most theta. The prototypes give every inlier a score of at most theta.

    Unless theta is given, two sets of rows are kept out of training. The first chooses theta. The
    second sets the threshold, so that new rows like them raise at most `false_alarm_rate` alarms.

    Args:
        data: A Table, or anything that `open_table` takes. It may be larger than memory.
        k: The smallest group of rows that counts as normal. The default is a thousandth of the
            training rows, kept within 4 to 1,000, and at most a thousandth of a given
            `max_prototypes`, down to 3.
        theta: The largest radius of an inlier, after scaling. If given, it is also the threshold,
            no row is held out, and the next three options are refused.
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
        tolerance: The share of the rows that "fcpdd" may leave as rejected inliers, with 99%
            confidence. 0 decides every row; None stops at the first sample without gain.
        prune: Drop the prototypes that later ones made redundant.
        metric: "euclidean", "manhattan", "chebyshev", or "angular", also spelt "cosine"
            (Euclidean between rows brought to unit length).
        scale: Bring the columns to one scale by "standard" (mean and standard deviation),
            "robust" (median and interquartile range), "minmax", or "auto" as in `fit`.
        seed: The same rows, options, seed and `memory` always give the same model.
        memory: The most that the call adds to the process, beside the model, such as "512MB".
        threads: All available cores by default.
        workdir: A folder for scratch files and checkpoints. The same call resumes from it.
        client: A dask.distributed Client whose workers see the input and the workdir.
        progress: True to report on stderr, or a function that receives each event.

    Returns:
        A Model. Its `settings` hold the options, and its `stats` what was chosen and its cost.

    Raises:
        InputError: Bad data or options, or too few rows for the rate: 198 for the default.

    Warns:
        DataWarning: A column only rises or falls, has a filler such as -9999, or dominates the
            distance; many rows lie far from all the others; no row is an inlier; or the ceiling
            lifts theta above the threshold for the rate.
    """
    options = CoverOptions(method, rho, eta, sample_size, tolerance, prune, seed)
    request = Request(
        k=k,
        theta=theta,
        false_alarm_rate=false_alarm_rate,
        max_prototypes=max_prototypes,
        calibration=calibration,
        metric=metric,
        scale=scale,
    )
    with Run(memory, threads, progress, workdir, client) as run:
        table = settle(as_table(data), run)
        if run.workdir.kept:
            # Separate rows only set the threshold, of which no checkpoint knows.
            run.resume(__version__, fingerprint(table), request, options)
        prepared = prepare(table, request, calibration, options.seed, run)
        model = _uncalibrated(prepared, request, options, run)
        if len(model) and request.theta is None:
            model = prepared.calibrated(model)
            _warn_of_ceiling(model)
            tell_of_zero_threshold(model, run.progress)
        run.check_inputs()
        return model.changed(stats=model.stats | run.stats())


def _uncalibrated(prepared: Prepared, request: Request, options: CoverOptions, run: Run) -> Model:
    """Warnings come before the long work, while they can still save it."""
    rows, settings = prepared.rows, asdict(request)
    store = open_store(rows, run)
    if not store.size:
        raise no_rows_error(rows.table)
    if request.max_prototypes is not None:
        request = replace(request, max_prototypes=count_for(request.max_prototypes, store.size))
    k = request.k or default_k(store.size, request.max_prototypes)
    if k > store.size:
        raise InputError(f"k is {k:,} but there are only {store.size:,} training rows; lower k.")
    say_scan_cost(store)
    radii_of = RadiusFinder(store, k)
    say_reads(rows, radii_of, options, request.theta is not None)
    probes = None if request.theta is not None else probe(radii_of, prepared, request, options)
    for doubt in doubts_about(rows, radii_of, np.empty(0) if probes is None else probes.radii):
        warn(doubt)
    if probes is not None:
        problem, chosen, stats = choose(radii_of, probes, request, options)
    else:
        problem = Problem(radii_of, request.theta or 0.0, options)
        chosen, stats = cover(problem), {}
        if options.prune:
            chosen = prune_cover(problem, chosen)
    if not len(chosen):
        warn(
            f"No prototype was found with {k:,} rows within theta = {problem.theta:g}, so the "
            "model rejects everything; raise theta or lower k."
        )
    held_out_as = prepared.kind if len(rows.held_out) else None
    model = assemble(problem, chosen, rows, **settings)
    return model.changed(stats=model.stats | stats | {"held_out_as": held_out_as})


def _warn_of_ceiling(model: Model) -> None:
    calibration = model.calibration
    assert calibration is not None
    limited = model.record.max_prototypes is not None or len(model.stats["trials"]) > 1
    if limited and model.theta > calibration.threshold(0.0):
        share = np.mean(calibration.scores > model.theta)
        warn(
            f"With this few prototypes theta is {model.theta:.4g}, above the threshold of "
            f"{calibration.threshold(0.0):.4g} that {calibration.false_alarm_rate:.2%} false "
            f"alarms call for, so the model raises about {share:.2%} "
            "and catches less; raise max_prototypes, or use fit, which keeps the rate at any size."
        )
