"""Extending a cover to new rows without condensing all the rows again."""

import math
from dataclasses import fields, replace

import numpy as np

from pdd_stream import __version__
from pdd_stream.condensing.covering.problem import CoverOptions, Problem
from pdd_stream.condensing.covering.prototypes import Prototypes
from pdd_stream.condensing.covering.stages import cover
from pdd_stream.condensing.finishing.filling import fill
from pdd_stream.condensing.finishing.pruning import prune
from pdd_stream.model import Model
from pdd_stream.preparing import holdout
from pdd_stream.preparing.census import Census
from pdd_stream.preparing.holdout import HeldOut
from pdd_stream.preparing.ordering import table_looks_ordered
from pdd_stream.preparing.previous import check_previous, not_previous
from pdd_stream.preparing.requests import count_for
from pdd_stream.preparing.training import Prepared
from pdd_stream.runtime.budget import require_memory
from pdd_stream.runtime.errors import warn
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.threads import slices
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.store import growing
from pdd_stream.store.fingerprints import fingerprint
from pdd_stream.store.partition import narrowest
from pdd_stream.store.rows import TrainingRows, settle
from pdd_stream.store.store import Store
from pdd_stream.tables import Table
from pdd_stream.tables.ids import joined_ids

# Each old radius is measured again once in every such growth of the data; if that is cheap
# (prototypes times k), all of them are, each time.
REMEASURE_GROWTH, CHEAP_REMEASURING = 0.05, 2 * 10**7
# Beside the working copies, for each prototype: its flags, its reach and its places in sorts.
TALLY_BYTES = 100
# Under this share of the rows may not multiply the threshold by more than this.
FEW_ROWS, MOST_RISE = 0.1, 3


def extend(model: Model, new: Table, old: Table | None, run: Run) -> Model:
    """Cover the rows of the settled table `new` too, at the model's k, theta and scaling."""
    options = CoverOptions(
        **{one.name: model.settings.get(one.name, one.default) for one in fields(CoverOptions)}
    )
    require_memory(run.memory, _least_memory(model), f"updating {len(model):,} prototypes")
    census, whole = Census.of(new, run), old is not None
    if not census.size:
        return model.changed(n_rows=model.n_rows + (new.known_rows or 0))
    held, held_rows, kind = _hold_out(model, census, options.seed)
    held_out = np.concatenate([model.held_out, held.ranges + model.n_rows])
    new_rows = TrainingRows(new, model.transform, held_out, offset=model.n_rows)
    store, stops, old = _open(model, old, new_rows, census.size - held_rows, run)
    old_training = store.size - (census.size - held_rows)
    if whole and old_training != model.n_training:
        raise not_previous(
            f"it has {old_training:,} training rows, and the model had {model.n_training:,}"
        )
    if run.workdir.kept:
        identity = (fingerprint(new), old and fingerprint(old), [one.size for one in store.parts])
        frame = (model.metric, model.transform.centre, model.transform.divisor)
        run.resume(__version__, model.prototypes, model.radii, held_out, *frame, *identity)

    n_training = store.size + (0 if whole else model.n_training)
    size = model.record.max_prototypes
    ceiling = count_for(size, n_training) if size else None
    chosen, exact = _covered(model, options, store, whole, ceiling)
    radii, positions, gains = chosen.radii, chosen.positions, chosen.gains
    del chosen  # its points are as large as the model, or larger
    values, ids = _originals(model, positions, old, new_rows, store)
    run.check_inputs()
    updated = model.changed(
        prototypes=values,
        radii=radii,
        rows=positions,
        ids=ids,
        gains=gains,
        n_rows=new_rows.span.stop,
        n_training=n_training,
        held_out=held_out,
        stats={"partitions": len(store.parts), "segments": stops},
        complete=options.is_complete and whole,
        exact_radii=exact,
    )
    if ceiling and len(updated) > ceiling:
        warn(
            f"The update keeps theta, and so has {len(updated):,} prototypes, more than the "
            f"max_prototypes of {ceiling:,}; condense again to get back under it."
        )
    if (calibration := model.calibration) is None:
        return updated
    rate = calibration.false_alarm_rate
    if not held_rows:
        warn(
            f"The model's false-alarm rate has lapsed, because calibrating at {rate:g} takes "
            f"{holdout.least_rows(rate):,} new rows; it keeps its threshold until it is calibrated."
        )
        return updated.changed(calibration=replace(calibration, lapsed=True))
    fresh = Prepared(new_rows, held, kind, rate, run).calibrated(updated).calibration
    assert fresh is not None
    # The old scores are of the old prototypes, which the new ones can only have helped.
    pooled = calibration.pooled(model.n_training, fresh, census.size - held_rows)
    before, after = model.threshold, pooled.threshold(model.theta)
    if 0 < MOST_RISE * before < after and census.size < FEW_ROWS * n_training:
        warn(
            f"A few new rows that could not be learned would lift the threshold from {before:.4g} "
            f"to {after:.4g} and hide real faults, so it is kept, and the false-alarm rate has "
            "lapsed; calibrate or condense again if those rows are normal."
        )
        pooled = replace(calibration, lapsed=True)
    return updated.changed(calibration=pooled)


def _least_memory(model: Model) -> int:
    """Three copies of the prototypes come on top of a budget, and half of it must hold the rest."""
    widened = 0 if model.transform.is_identity else 8 - model.prototypes.itemsize
    return 2 * len(model) * (3 * widened * model.width + TALLY_BYTES)


def _covered(
    model: Model, options: CoverOptions, store: Store, whole: bool, ceiling: int | None
) -> tuple[Prototypes, bool]:
    """The old prototypes with the new ones, and whether all their radii are exact."""
    # Fast CPDD looks at uncovered rows only, which is what makes an update cheap.
    tolerance = 0.0 if options.method == "cpdd" else options.tolerance
    extending = replace(options, method="fcpdd", tolerance=tolerance)
    problem = Problem(RadiusFinder(store, model.k), model.theta, extending, salt=(model.n_rows,))
    chosen, exact = _old_prototypes(model, problem, whole)
    chosen = cover(problem, chosen)
    # Under a ceiling the redundant prototypes are its fill, so they go only to make room.
    if options.prune and (not ceiling or len(chosen) > ceiling):
        # Without the old rows there is no telling which old prototypes are redundant.
        needed = np.arange(len(chosen)) < (0 if whole else len(model))
        chosen = prune(store, chosen, options.limits(model.theta), needed)
    return fill(problem, chosen, ceiling) if ceiling and whole else chosen, exact


def _hold_out(model: Model, census: Census, seed: int) -> tuple[HeldOut, int, str]:
    """The new rows to hold out, how many usable rows that takes, and the kind."""
    calibration = model.calibration
    if calibration is None or census.size < holdout.least_rows(calibration.false_alarm_rate):
        return holdout.NOTHING, 0, ""
    rate, kind = calibration.false_alarm_rate, calibration.kind
    if kind == "separate":
        scaled = model.transform.divisor is not None
        kind = "blocks" if table_looks_ordered(census, scaled, seed) else "random"
    sizes = (0, holdout.sizes_for(census, rate, kind)[1])
    held, count = holdout.hold_out(census, sizes, rate, kind, seed)
    return held, count, kind


def _open(
    model: Model, old: Table | None, new_rows: TrainingRows, new_size: int, run: Run
) -> tuple[Store, list[int], Table | None]:
    """The store of the rows at hand, its segments' ends, and the old table, read if need be."""
    recorded = model.stats.get("segments", [])
    if old is None:
        return growing.grown_store([], [new_rows], False, run)[0], recorded, None
    run.guards.append(old.check_unchanged)
    rows, kept = TrainingRows(old, model.transform, model.held_out), []
    if growing.fits_in_memory(model.n_training + new_size, [rows, new_rows], run):
        recorded, stops = [], [model.n_rows]
    else:
        stops = growing.stops_for(recorded, model.n_rows)
        kept = [] if old.one_shot else growing.kept_for(rows, recorded, stops, run)
    if len(kept) < len(stops) or sum(len(one.files) for one in kept) < len(fingerprint(old)):
        old = settle(old, run, "previous rows")
        check_previous(model, old.known_rows or 0, old)
    else:
        check_previous(model, kept[-1].stop, old if old.seekable else None)
    sources = [*growing.spans_of(replace(rows, table=old), kept, stops), new_rows]
    return *growing.grown_store(kept, sources, bool(recorded), run), old


def _old_prototypes(model: Model, problem: Problem, whole: bool) -> tuple[Prototypes, bool]:
    """The model's prototypes with some radii tightened, and whether all are now exact.

    Wider balls make others redundant, which keeps a model from swelling over many updates.
    """
    points = _points_of(model, problem.store.plan.block_rows)
    gains = np.zeros(len(model)) if model.gains is None else model.gains
    radii, store = model.radii.copy(), problem.store
    due = np.full(len(model), whole and len(model) * model.k <= CHEAP_REMEASURING)
    if whole:
        # Each prototype has a fixed phase, and a window of phases moves on as the data grows.
        first, last = (math.log(n) / REMEASURE_GROWTH for n in (model.n_training, store.size))
        due |= (model.rows * (math.sqrt(5) - 1) / 2 - first) % 1 < last - first
    if due.any():
        with store.run.progress.phase("tightening radii"):
            found = problem.radii_of(points if due.all() else points[due], radii[due])
            radii[due] = np.minimum(radii[due], found)
    return Prototypes(points, radii, model.rows, gains), whole and bool(due.all())


def _points_of(model: Model, step: int) -> np.ndarray:
    """The transformed prototypes, made in pieces since the transform takes copies of its own."""
    if model.transform.is_identity:
        return narrowest(model.transform.apply(model.prototypes))
    points = np.empty(model.prototypes.shape)
    for part in slices(len(model), step):
        points[part] = model.transform.apply(model.prototypes[part])
    return narrowest(points)


def _originals(
    model: Model, positions: np.ndarray, old: Table | None, new_rows: TrainingRows, store: Store
) -> tuple[np.ndarray, np.ndarray | None]:
    """The chosen rows in original units, and their ids: from the model, `old` or the new rows."""
    memory = store.plan.reader_bytes
    from_model, from_new = np.isin(positions, model.rows), positions >= model.n_rows
    from_old = ~from_model & ~from_new
    by_position = np.argsort(model.rows)
    numbers = by_position[np.searchsorted(model.rows[by_position], positions[from_model])]
    pieces = [(model.prototypes[numbers], None if model.ids is None else model.ids[numbers])]
    if old is not None and from_old.any():
        pieces.append(old.take(positions[from_old], max(memory, old.least_memory)))
    if from_new.any():
        pieces.append(new_rows.table.take(positions[from_new] - model.n_rows, memory))
    filled = [from_model, *(part for part in (from_old, from_new) if part.any())]
    places = np.concatenate([np.flatnonzero(part) for part in filled])
    values = np.empty((len(places), model.width), np.result_type(*(one for one, _ in pieces)))
    for part, (rows, _) in zip(filled, pieces, strict=True):
        values[part] = rows
    if model.ids is None:
        return values, None
    return values, joined_ids([ids for _, ids in pieces if ids is not None])[np.argsort(places)]
