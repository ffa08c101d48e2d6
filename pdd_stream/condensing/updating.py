"""`update`: extending a model to new rows without condensing all the rows again."""

import math
import warnings
from dataclasses import fields, replace
from typing import Any

import numpy as np

from pdd_stream import __version__
from pdd_stream.condensing.fitting import choose_prototypes
from pdd_stream.condensing.prototypes import Method, Prototypes, Task
from pdd_stream.condensing.pruning import prune
from pdd_stream.model import Calibration, Model
from pdd_stream.preparing import holdout
from pdd_stream.preparing.census import Census
from pdd_stream.runtime.budget import DEFAULT_MEMORY
from pdd_stream.runtime.errors import DataWarning, InputError
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.search.scoring import Scorer
from pdd_stream.store.joining import join_store, kept_prefix
from pdd_stream.store.partition import narrowest
from pdd_stream.store.rows import TrainingRows, settle
from pdd_stream.store.store import Store
from pdd_stream.tables import Table, as_table

# Each old radius is measured again once in every such growth of the data; if that is cheap
# (prototypes times k), all of them are, each time.
REMEASURE_GROWTH, CHEAP_REMEASURING = 0.05, 2 * 10**7
SPOT_CHECKS = 200


def update(
    model: Model,
    new: Any,
    previous: Any = None,
    *,
    memory: str | float = DEFAULT_MEMORY,
    threads: int | None = None,
    workdir: PathLike | None = None,
    client: Any = None,
    progress: ProgressOption = None,
) -> Model:
    """Return a model that also describes the rows of `new`, which are numbered after the old.

    It keeps k, theta and the scaling. Added rows only shrink radii, so the model stays sound. It
    stays complete only with `previous`: all the data that it was made from, in the same order and
    with the same filters. A calibrated model holds out some new rows and is calibrated on those;
    if they are too few, it warns that its false-alarm rate has lapsed.

    With the `workdir` and `memory` of the last run, the new rows join the store that is there.
    The other options are those of `condense`.
    """
    if not isinstance(model, Model):
        raise InputError("update needs a Model first; open a model file with load().")
    rule = Method(**{one.name: model.settings.get(one.name, one.default) for one in fields(Method)})
    with Run(memory, threads, progress, workdir, client) as run:
        table = settle(_matched(model, new), run, "new rows")
        census = Census.of(table, run)
        if not census.size:
            return replace(model, n_rows=model.n_rows + (table.known_rows or 0))
        ranges, for_threshold, held, kind = _hold_out(model, census, rule.seed)
        held_out = np.concatenate([model.held_out, ranges + model.n_rows])
        new_rows = TrainingRows(table, model.transform, held_out, offset=model.n_rows)
        old_table = None if previous is None else _matched(model, previous)
        store, old_table = _open(model, old_table, new_rows, run)
        old_training = store.size - (census.size - held)
        if previous is not None and old_training != model.n_training:
            raise _not_previous(
                f"it has {old_training:,} training rows, and the model had {model.n_training:,}"
            )
        if run.workdir.kept:
            old_files = old_table and old_table.fingerprint()
            identity = (table.fingerprint(), old_files, [part.size for part in store.parts])
            frame = (model.metric, model.transform.centre, model.transform.divisor)
            run.resume(__version__, model.prototypes, model.radii, held_out, *frame, *identity)

        # Fast CPDD looks at uncovered rows only, which is what makes an update cheap.
        tolerance = 0.0 if rule.method == "cpdd" else rule.tolerance
        extending = replace(rule, method="fcpdd", tolerance=tolerance, prune=False)
        task = Task(RadiusFinder(store, model.k), model.theta, extending, salt=(model.n_rows,))
        chosen, exact = _old_prototypes(model, task, whole=previous is not None)
        chosen = choose_prototypes(task, chosen)
        if rule.prune:
            # Without the old rows there is no telling which old prototypes are redundant.
            needed = np.arange(len(chosen)) < (len(model) if previous is None else 0)
            chosen = prune(store, chosen, rule.limits(model.theta), needed)
        values, ids = _originals(model, chosen, old_table, new_rows, store)
        run.check_inputs()
        updated = replace(
            model,
            prototypes=values,
            radii=chosen.radii,
            rows=chosen.positions,
            ids=ids,
            gains=chosen.gains,
            n_rows=new_rows.span.stop,
            n_training=store.size + (model.n_training if previous is None else 0),
            held_out=held_out,
            stats={"partitions": len(store.parts)},
            complete=rule.is_complete and previous is not None,
            exact_radii=exact,
        )
        updated = _recalibrated(updated, table, for_threshold, kind, run)
    ceiling = model.settings.get("max_prototypes")
    if ceiling and len(updated) > ceiling:
        warnings.warn(
            f"The update keeps theta, and so has {len(updated):,} prototypes, more than the "
            f"max_prototypes of {ceiling:,}; condense again to get back under it.",
            DataWarning,
            stacklevel=2,
        )
    return replace(updated, stats=updated.stats | run.stats())


def _hold_out(model: Model, census: Census, seed: int) -> tuple[np.ndarray, np.ndarray, int, str]:
    """The new ranges to hold out, the rows in them to score, their usable rows, and the kind."""
    nothing = np.empty(0, np.int64)
    if model.calibration is None:
        return nothing.reshape(0, 2), nothing, 0, ""
    rate = model.calibration.false_alarm_rate
    if census.size < holdout.least_rows(rate):
        return nothing.reshape(0, 2), nothing, 0, ""
    kind, scaled = model.calibration.kind, model.transform.divisor is not None
    if kind == "separate":
        kind = "blocks" if holdout.looks_ordered(census, scaled, seed) else "random"
    sizes = (0, holdout.set_sizes(census.size, rate, kind)[1])
    held = holdout.hold_out(census, sizes, rate, kind, seed)
    return held.ranges, held.for_threshold, sum(sizes), kind


def _recalibrated(model: Model, new: Table, rows: np.ndarray, kind: str, run: Run) -> Model:
    if model.calibration is None:
        return model
    rate = model.calibration.false_alarm_rate
    if len(rows):
        scorer = Scorer(model.transform.apply(model.prototypes), model.radii, model.metric)
        scores = holdout.score_rows(new, rows, model.transform, scorer, run)
        return replace(model, calibration=Calibration(scores, rate, kind))
    warnings.warn(
        f"The model's false-alarm rate has lapsed, because calibrating at {rate:g} takes "
        f"{holdout.least_rows(rate):,} new rows; it keeps its threshold until it is calibrated.",
        DataWarning,
        stacklevel=3,
    )
    return replace(model, calibration=replace(model.calibration, lapsed=True))


def _matched(model: Model, data: Any) -> Table:
    table = as_table(data).matched(model.feature_names, model.width)
    if model.ids is not None and table.index_name is None:
        raise InputError(
            f"The model identifies its prototypes by the column {model.index_name!r}; "
            "open the data with that column as its index."
        )
    return table


def _open(
    model: Model, old: Table | None, new_rows: TrainingRows, run: Run
) -> tuple[Store, Table | None]:
    """The store of all the rows at hand, and the old table, which is read only if it must be."""
    if old is None:
        return join_store([], [new_rows], run), None
    run.guards.append(old.check_unchanged)
    kept = (
        [] if old.one_shot else kept_prefix(TrainingRows(old, model.transform, model.held_out), run)
    )
    sources = [new_rows]
    if sum(len(segment.files) for segment in kept) < len(old.fingerprint() if kept else [0]):
        old = settle(old, run, "previous rows")
        start = kept[-1].stop if kept else 0
        sources.insert(0, TrainingRows(old, model.transform, model.held_out, start=start))
    rows = sources[0].span.stop if len(sources) > 1 else kept[-1].stop
    if rows != model.n_rows:
        raise _not_previous(f"it has {rows:,} rows, and the model was made from {model.n_rows:,}")
    if old.seekable:
        some = slice(None, None, len(model) // SPOT_CHECKS + 1)
        if not np.array_equal(old.take(model.rows[some])[0], model.prototypes[some]):
            raise _not_previous("the prototypes are not at their positions in it")
    return join_store(kept, sources, run), old


def _not_previous(reason: str) -> InputError:
    return InputError(
        f"previous is not the data that the model was made from ({reason}); "
        "give all of that data, in the same order and with the same filters."
    )


def _old_prototypes(model: Model, task: Task, whole: bool) -> tuple[Prototypes, bool]:
    """The model's prototypes with some radii tightened, and whether all are now exact.

    Wider balls make others redundant, which keeps a model from swelling over many updates.
    """
    points = narrowest(model.transform.apply(model.prototypes))
    gains = np.zeros(len(model)) if model.gains is None else model.gains
    radii, store = model.radii.copy(), task.store
    due = np.full(len(model), whole and len(model) * model.k <= CHEAP_REMEASURING)
    if whole:
        # Each prototype has a fixed phase, and a window of phases moves on as the data grows.
        first, last = (math.log(n) / REMEASURE_GROWTH for n in (model.n_training, store.size))
        due |= (model.rows * (math.sqrt(5) - 1) / 2 - first) % 1 < last - first
    if due.any():
        with store.run.progress.phase("tightening radii"):
            radii[due] = np.minimum(radii[due], task.radii_of(points[due], radii[due]))
    return Prototypes(points, radii, model.rows, gains), whole and bool(due.all())


def _originals(
    model: Model, chosen: Prototypes, old: Table | None, new_rows: TrainingRows, store: Store
) -> tuple[np.ndarray, np.ndarray | None]:
    """The chosen rows in original units, and their ids: from the model, `old` or the new rows."""
    positions, memory = chosen.positions, store.plan.reader_bytes
    from_model, from_new = np.isin(positions, model.rows), positions >= model.n_rows
    from_old = ~from_model & ~from_new
    by_position = np.argsort(model.rows)
    numbers = by_position[np.searchsorted(model.rows[by_position], positions[from_model])]
    pieces = [(model.prototypes[numbers], None if model.ids is None else model.ids[numbers])]
    if old is not None and from_old.any():
        pieces.append(old.take(positions[from_old], max(memory, old.least_memory)))
    if from_new.any():
        pieces.append(new_rows.table.take(positions[from_new] - model.n_rows, memory))
    places = np.concatenate([np.flatnonzero(part) for part in (from_model, from_old, from_new)])
    order = np.argsort(places)
    values = np.concatenate([piece[0] for piece in pieces])[order]
    if model.ids is None:
        return values, None
    return values, np.concatenate([piece[1] for piece in pieces])[order]
