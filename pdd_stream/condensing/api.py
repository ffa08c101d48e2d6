"""`condense`: the user's options in, a model out."""

import warnings
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from pdd_stream import __version__
from pdd_stream.condensing.choosing import choose, default_k, probe
from pdd_stream.condensing.diagnostics import doubts_about, say_scan_cost
from pdd_stream.condensing.fitting import assemble, choose_prototypes
from pdd_stream.condensing.prototypes import Method, Task
from pdd_stream.model import Model
from pdd_stream.model.calibration import Calibration
from pdd_stream.model.scoring import calibration_from
from pdd_stream.preparing import holdout
from pdd_stream.preparing.training import Prepared, Request, open_calibration, prepare
from pdd_stream.runtime.budget import DEFAULT_MEMORY
from pdd_stream.runtime.errors import DataWarning, InputError
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.search.scoring import Scorer
from pdd_stream.store.rows import NO_ROWS, settle
from pdd_stream.store.store import open_store
from pdd_stream.tables import as_table


def condense(
    data: Any,
    *,
    k: int | None = None,
    theta: float | None = None,
    false_alarm_rate: float | None = None,
    max_prototypes: int | None = None,
    calibration: Any = "auto",
    method: str = "fcpdd",
    rho: float = 1.0,
    eta: float = 1.0,
    sample_size: int = 100,
    tolerance: float | None = 1e-4,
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
        max_prototypes: A hard ceiling on the model's size, 100,000 by default. If given, the
            model is filled up to it, as far as there are distinct inliers.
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
        metric: "euclidean", "manhattan", "chebyshev", or "angular" (Euclidean between rows
            brought to unit length).
        scale: Bring the columns to one scale by "standard" (mean and standard deviation),
            "robust" (median and interquartile range) or "minmax". The model stores it.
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
        DataWarning: A column only rises or falls, one column dominates the distance, many rows
            lie far from all the others, or no row is an inlier.
    """
    rule = Method(method, rho, eta, sample_size, tolerance, prune, seed)
    kind = calibration if isinstance(calibration, str) and calibration in holdout.KINDS else None
    request = Request(k, theta, false_alarm_rate, max_prototypes, kind or "separate", metric, scale)
    with Run(memory, threads, progress, workdir, client) as run:
        table = settle(as_table(data), run)
        separate = None if kind else open_calibration(calibration, table, request.rate, run)
        if run.workdir.kept:
            # Separate rows only set the threshold, of which no checkpoint knows.
            run.resume(__version__, table.fingerprint(), request, rule)
        prepared = prepare(table, request, rule.seed, run)
        model = _fit(prepared, request, rule, run)
        found = None
        if len(model) and separate is not None:
            limits = (run.memory // 2, run.threads, run.progress)
            found = calibration_from(model, separate, request.rate, *limits)
        elif len(model) and request.theta is None:
            scorer = Scorer(model.transform.apply(model.prototypes), model.radii, model.metric)
            positions = prepared.held.for_threshold
            scores = holdout.score_rows(table, positions, model.transform, scorer, run)
            found = Calibration(scores, request.rate, prepared.kind)
        run.check_inputs()
        return replace(model, calibration=found, stats=model.stats | run.stats())


def _fit(prepared: Prepared, request: Request, rule: Method, run: Run) -> Model:
    """The uncalibrated model. Warnings come before the long work, while they can still save it."""
    rows = prepared.rows
    store = open_store(rows, run)
    if not store.size:
        raise InputError(NO_ROWS)
    k = request.k or default_k(store.size, request.max_prototypes)
    if k > store.size:
        raise InputError(f"k is {k:,} but there are only {store.size:,} training rows; lower k.")
    say_scan_cost(store)
    radii_of = RadiusFinder(store, k)
    if request.theta is None:
        probes = probe(radii_of, prepared, request, rule.seed)
        _warn(doubts_about(rows, radii_of, probes.radii))
        task, chosen, stats = choose(radii_of, probes, request, rule)
    else:
        _warn(doubts_about(rows, radii_of, np.empty(0)))
        task = Task(radii_of, request.theta, rule)
        chosen, stats = choose_prototypes(task), {}
    if not len(chosen):
        _warn(
            [
                f"No prototype was found with {k:,} rows within theta = {task.theta:g}, so the "
                "model rejects everything; raise theta or lower k."
            ]
        )
    held_out_as = prepared.kind if len(rows.held_out) else None
    model = assemble(task, chosen, rows, **asdict(request))
    return replace(model, stats=model.stats | stats | {"held_out_as": held_out_as})


def _warn(doubts: list[str]) -> None:
    for doubt in doubts:
        warnings.warn(doubt, DataWarning, stacklevel=4)
