"""`update`: make a model describe new rows too.

A model from `fit` is fitted again on the old and the new rows. A model from `condense` keeps its
k, theta and prototypes, and its cover is extended to the inliers that are not covered yet.
"""

import math
from dataclasses import fields, replace
from typing import Any

import numpy as np

from pdd_stream import __version__
from pdd_stream._condense import record_filter, score_held_out_rows
from pdd_stream._fit import fit_tables
from pdd_stream.cpdd.cover import extend_cover
from pdd_stream.cpdd.filling import fill
from pdd_stream.cpdd.problem import CoverOptions, Problem, Prototypes
from pdd_stream.cpdd.pruning import prune
from pdd_stream.model.calibration import Calibration, rows_needed
from pdd_stream.model.detector import Detector
from pdd_stream.model.model import Model
from pdd_stream.model.novelty import has_spread
from pdd_stream.model.scoring import BlockScorer, Scan, open_for_model, same_rows
from pdd_stream.runtime.arrays import within
from pdd_stream.runtime.defaults import DEFAULT_MEMORY, HOLD_OUTS
from pdd_stream.runtime.errors import InputError, listing, warn
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.memory import require_memory
from pdd_stream.runtime.parallel import slices
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.search.building import grow_index, plan_segments
from pdd_stream.search.partitioned import PartitionedIndex
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.search.rows import TrainingRows
from pdd_stream.search.transform import Transform
from pdd_stream.search.trees import narrowest
from pdd_stream.tables import TableReader
from pdd_stream.tables.cache import fingerprint, materialize
from pdd_stream.tables.ids import joined_ids
from pdd_stream.tables.schema import ColumnFinder
from pdd_stream.tables.spec import Condition
from pdd_stream.training.options import CondenseOptions, FitOptions, count_for
from pdd_stream.training.passes import TrainingData, usable_rows
from pdd_stream.training.sampling import sample_rows
from pdd_stream.training.scaling import fit_scale
from pdd_stream.training.split import Split, count_held_out, merge_ranges, split_rows

# So many prototypes are looked up in `previous`.
SPOT_CHECKS = 200
# Each old radius is measured again once in every such growth of the data. All of them are, each
# time, while the number of prototypes times k is at most the second figure.
REMEASURE_GROWTH, MAX_CHEAP_REMEASURING = 0.05, 2 * 10**7
# What a prototype takes beside its points: its flags, its reach and its places in sorts.
PROTOTYPE_BYTES = 100
# Under this share of the rows may not multiply the threshold by more than this factor.
FEW_ROWS_SHARE, MAX_THRESHOLD_RISE = 0.1, 3
# The user is told of a column whose divisor grows so many times more than another's.
MAX_SCALE_GROWTH = 10
# The new rows are tried in so many runs of so many rows. They were not learned if this share is
# still rejected, and also this multiple of the false-alarm rate.
TRIED_RUNS, RUN_ROWS, MAX_REJECTED_SHARE, MAX_REJECTED_RATES = 16, 64, 0.25, 3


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

    A model from `fit` is fitted again with its own options. A model from `condense` keeps k, theta
    and the scaling. Added rows only shrink radii, so it stays sound, but it stays complete only
    with `previous`. If it is calibrated, it holds out some new rows and pools their scores with
    the old ones.

    Args:
        model: A model from `fit`, `condense` or `update`. It is not changed.
        new: Further normal rows. If the model's rows were chosen by `where={column: value}`, so
            are these, unless they have a `where` of their own or lack the column.
        previous: All the data that the model was made from, in the same order and with the same
            filters. A model from `fit` needs it.
        memory, threads, workdir, client, progress: As in `condense`. With the `workdir` and
            `memory` of the last run, the new rows join the index that is there.

    Raises:
        InputError: `previous` is needed and missing, or is not the model's data.

    Warns:
        DataWarning: The new rows were too few to be learned, or to keep up the false-alarm rate;
            they stretch a column's scale; or they take the model over its `max_prototypes`.
    """
    if not isinstance(model, Model):
        raise InputError("update needs a Model first; open a model file with load().")
    if model.rule != "ball" and previous is None:
        raise InputError(
            "A model from fit is updated by fitting again, so it needs previous: all the data that "
            "it was made from."
        )
    with Run(memory, threads, progress, workdir, client) as run:
        old = None if previous is None else _open_table(model, previous)
        inherited = {} if old is None else record_filter(old)
        where = inherited.get("where") or model.stats.get("where", [])
        table = _read_new_rows(model, new, where, run)

        if old is None or model.rule == "ball":
            updated = _extend(model, table, old, run)
        else:
            updated = _fit_again(model, table, old, run)

        _check_learned(updated, table, run)
        stats = updated.stats | run.stats() | ({"where": where} if where else {})
        return updated._with_metadata(stats=stats)


def _fit_again(model: Model, new: TableReader, old: TableReader, run: Run) -> Model:
    """Update a model from `fit`."""
    old = materialize(old, run, "previous rows") if old.one_shot else old
    _check_previous_rows(model, old.shape[0] or 0, old)
    _check_previous_filter(model, _count_training_rows(old, model.held_out, run))

    options, calibration = FitOptions.of(model.settings), model._calibration
    if calibration is not None and calibration.kind == "separate":
        warn(
            "The threshold was set on separate rows, which update does not have, so it is set on "
            "the training rows now; calibrate the new model on those rows again."
        )
        kind = "auto" if options.calibration == "separate" else options.calibration
        options = replace(options, calibration=kind, false_alarm_rate=calibration.false_alarm_rate)
    updated = fit_tables([old, new], options, run)
    _check_scale_growth(model, updated)
    if updated._spec.categories != model._spec.categories:
        return updated
    # The model's own record of how it was read also knows which columns were left out.
    return updated._with_metadata(spec=model._spec)


def _extend(model: Model, new: TableReader, old: TableReader | None, run: Run) -> Model:
    """Update a model from `condense`."""
    # Three copies of the prototypes come on top of a budget, and half of it must hold the rest.
    widening = 0 if model._transform.is_identity else 8 - model.prototypes.itemsize
    needed = 2 * len(model) * (3 * widening * model._width + PROTOTYPE_BYTES)
    require_memory(run.memory, needed, f"updating {len(model):,} prototypes")
    n_new = _count_training_rows(new, Split().held_out, run)
    if not n_new:
        return model._with_metadata(n_rows=model.n_rows + (new.known_rows or 0))

    split, transform = _split_and_scale(model, new, run)
    n_new_training = n_new - (split.n_held_out or 0)
    held_out = np.concatenate([model.held_out, split.held_out + model.n_rows])
    new_rows = TrainingRows(new, transform, held_out, offset=model.n_rows)
    index, segments, old = _index_rows(model, old, new_rows, n_new_training, run)
    if run.workdir.kept:
        inputs = (fingerprint(new), old and fingerprint(old), [part.size for part in index.parts])
        run.resume(__version__, model.prototypes, model.radii, held_out, transform, *inputs)

    has_all_rows = old is not None
    n_training, max_size = model.n_training + n_new_training, model._metadata.max_prototypes
    max_prototypes = count_for(max_size, n_training) if max_size else None
    chosen, are_exact = _extend_prototypes(model, transform, index, has_all_rows, max_prototypes)
    radii, positions, gains = chosen.radii, chosen.positions, chosen.gains
    del chosen  # its points are as large as the model, or larger
    if max_prototypes and len(positions) > max_prototypes:
        warn(
            f"The update keeps theta, and so has {len(positions):,} prototypes, more than the "
            f"max_prototypes of {max_prototypes:,}; condense again to get back under it."
        )

    values, ids = _gather_originals(model, positions, old, new, index.plan.reader_bytes)
    run.check_inputs()
    metadata = replace(
        model._metadata,
        rows=positions,
        ids=ids,
        gains=gains,
        n_rows=new_rows.span.stop,
        n_training=n_training,
        held_out=held_out,
        stats={"partitions": len(index.parts), "segments": segments},
        complete=has_all_rows and _read_cover_options(model).is_complete,
        exact_radii=are_exact,
    )
    detector = Detector.of_balls(values, radii, model.k, model.theta, transform)
    updated = Model([detector], None, metadata)
    return updated._with_calibration(_recalibrate(model, updated, new_rows, split, n_new, run))


def _split_and_scale(model: Model, new: TableReader, run: Run) -> tuple[Split, Transform]:
    """Choose the new rows to hold out, and scale the constant columns that vary among them."""
    calibration, scale, transform = (
        model._calibration,
        model.settings.get("scale"),
        model._transform,
    )
    if calibration is None and scale != "auto":
        return Split(), transform
    options = CondenseOptions(
        false_alarm_rate=calibration.false_alarm_rate if calibration else None,
        calibration=calibration.kind if calibration and calibration.kind in HOLD_OUTS else "auto",
        metric=model.metric,
        scale=scale,
        seed=model.settings.get("seed", 0),
    )
    data = TrainingData((new,), run)
    sample = sample_rows(data, options)
    if scale == "auto":
        transform = _rescale_constants(model, sample.rows.raw)
    n_needed = rows_needed(options.rate)
    if calibration is None or sample.total < 2 * n_needed:
        return Split(), transform

    split = split_rows(data, options, sample.rows, sample.total)
    if split.folds:
        # Extending the cover once for each fold is too costly, so enough folds are held out.
        sizes = np.cumsum([len(fold.for_threshold) for fold in split.folds])
        folds = split.folds[:-1][: np.searchsorted(sizes, n_needed) + 1]
        if not folds:
            return Split(), transform
        held_out = merge_ranges(*np.concatenate([fold.held_out for fold in folds]).T)
        positions = np.sort(np.concatenate([fold.for_threshold for fold in folds]))
        n_held_out = sum(count_held_out(data, fold) for fold in folds)
        split = Split(split.order, held_out, n_held_out, for_threshold=positions)
    if len(split.for_threshold) < n_needed:
        return Split(), transform
    return replace(split, n_held_out=count_held_out(data, split)), transform


def _rescale_constants(model: Model, new_values: np.ndarray) -> Transform:
    """Return the model's transform, with a divisor for each constant that has begun to vary.

    Its tiny divisor would keep all the new rows apart. A larger one only shrinks distances, so the
    old radii stay upper bounds.
    """
    transform = model._transform
    if transform.centre is None or transform.divisor is None or not len(model):
        return transform
    low = np.minimum(model.prototypes.min(axis=0), transform.centre)
    high = np.maximum(model.prototypes.max(axis=0), transform.centre)
    new_low, new_high = new_values.min(axis=0).astype(float), new_values.max(axis=0).astype(float)
    columns = np.flatnonzero(~has_spread(low, high) & has_spread(new_low, new_high))
    divisor = transform.divisor.copy()
    divisor[columns] = np.maximum(divisor[columns], fit_scale(new_values[:, columns], "auto")[1])
    return replace(transform, divisor=divisor)


def _index_rows(
    model: Model, old: TableReader | None, new_rows: TrainingRows, n_new_training: int, run: Run
) -> tuple[PartitionedIndex, list[int], TableReader | None]:
    """Index the new rows with any old ones.

    Also return where the index's segments end, and the old table, copied if it had to be read.
    """
    recorded = model.stats.get("segments", [])
    if old is None:
        return grow_index(new_rows, run)[0], recorded, None
    run.guards.append(old.check_unchanged)
    old_rows = TrainingRows(old, new_rows.transform, model.held_out)
    segments = plan_segments(old_rows, new_rows, model.n_training + n_new_training, recorded, run)
    if segments.needs_old_rows:
        old = materialize(old, run, "previous rows")
        _check_previous_rows(model, old.known_rows or 0, old)
    else:
        _check_previous_rows(model, segments.kept[-1].stop, old if old.seekable else None)
    index, stops = grow_index(new_rows, run, replace(old_rows, table=old), segments)
    _check_previous_filter(model, index.size - n_new_training)
    return index, stops, old


def _read_cover_options(model: Model) -> CoverOptions:
    names = [field.name for field in fields(CoverOptions) if field.name in model.settings]
    return CoverOptions(**{name: model.settings[name] for name in names})


def _extend_prototypes(
    model: Model,
    transform: Transform,
    index: PartitionedIndex,
    has_all_rows: bool,
    max_prototypes: int | None,
) -> tuple[Prototypes, bool]:
    """Return the old prototypes with the new ones, and whether all their radii are exact."""
    # Fast CPDD looks at uncovered rows only, which is what makes an update cheap.
    options = _read_cover_options(model)
    if options.method == "cpdd":
        options = replace(options, method="fcpdd", tolerance=0.0)
    radius_finder = RadiusFinder(index, model.k)
    problem = Problem(radius_finder, model.theta, options, extra_seeds=(model.n_rows,))

    chosen, are_exact = _scale_prototypes(model, transform, index.plan.block_rows), False
    if has_all_rows:
        chosen, are_exact = _tighten_radii(chosen, radius_finder, model.n_training)
    chosen = extend_cover(problem, chosen)
    # Under a ceiling the redundant prototypes are its fill, so they go only to make room.
    if options.prune and (not max_prototypes or len(chosen) > max_prototypes):
        # A threshold below theta rests on old scores, so the rows that it accepts must stay so.
        limits = sorted({*options.limits(model.theta), min(model.threshold, model.theta)})
        # Without the old rows there is no telling which old prototypes are redundant.
        chosen = prune(index, chosen, limits, n_protected=0 if has_all_rows else len(model))
    if max_prototypes and has_all_rows:
        chosen = fill(problem, chosen, max_prototypes)
    return chosen, are_exact


def _scale_prototypes(model: Model, transform: Transform, block_rows: int) -> Prototypes:
    if transform.is_identity:
        points = transform.apply(model.prototypes)
    else:
        # The transform makes copies of its own, so it gets a block at a time.
        points = np.empty(model.prototypes.shape)
        for block in slices(len(model), block_rows):
            points[block] = transform.apply(model.prototypes[block])
    gains = np.zeros(len(model)) if model.gains is None else model.gains
    return Prototypes(narrowest(points), model.radii, model.rows, gains)


def _tighten_radii(
    old: Prototypes, radius_finder: RadiusFinder, n_old_rows: int
) -> tuple[Prototypes, bool]:
    """Measure the radii that are due again, and also return whether that was all of them.

    Wider balls make others redundant, which keeps a model from swelling over many updates.
    """
    index, radii = radius_finder.index, old.radii.copy()
    # Each prototype has a fixed phase, and a window of phases moves on as the data grows.
    start, stop = (math.log(n_rows) / REMEASURE_GROWTH for n_rows in (n_old_rows, index.size))
    is_due = (old.positions * (math.sqrt(5) - 1) / 2 - start) % 1 < stop - start
    is_due |= len(old) * radius_finder.k <= MAX_CHEAP_REMEASURING
    if is_due.any():
        with index.run.progress.phase("tightening radii"):
            points = old.points if is_due.all() else old.points[is_due]
            radii[is_due] = np.minimum(radii[is_due], radius_finder(points, radii[is_due]))
    return replace(old, radii=radii), bool(is_due.all())


def _gather_originals(
    model: Model, positions: np.ndarray, old: TableReader | None, new: TableReader, memory: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the rows at `positions` in their own units, and their ids if the model has any."""
    in_model, in_new = np.isin(positions, model.rows), positions >= model.n_rows
    by_position = np.argsort(model.rows)
    numbers = by_position[np.searchsorted(model.rows[by_position], positions[in_model])]
    masks, values = [in_model], [model.prototypes[numbers]]
    ids = [] if model.ids is None else [model.ids[numbers]]
    for table, mask, offset in ((old, ~in_model & ~in_new, 0), (new, in_new, model.n_rows)):
        if table is not None and mask.any():
            block = table.gather(positions[mask] - offset, max(memory, table.min_memory))
            masks.append(mask)
            values.append(block.values)
            if block.index is not None:
                ids.append(block.index)

    gathered = np.empty((len(positions), model._width), np.result_type(*values))
    for mask, rows in zip(masks, values, strict=True):
        gathered[mask] = rows
    if model.ids is None:
        return gathered, None
    places = np.concatenate([np.flatnonzero(mask) for mask in masks])
    return gathered, joined_ids(ids)[np.argsort(places)]


def _recalibrate(
    model: Model, updated: Model, new_rows: TrainingRows, split: Split, n_new: int, run: Run
) -> Calibration | None:
    """Pool the held-out new rows' scores with the old ones, or else let the rate lapse."""
    old = model._calibration
    if old is None:
        return None
    rate = old.false_alarm_rate
    if not len(split.for_threshold):
        warn(
            f"The model's false-alarm rate has lapsed, because calibrating at {rate:g} takes at "
            f"least {2 * rows_needed(rate):,} new rows; it keeps its threshold until it is "
            "calibrated."
        )
        return replace(old, lapsed=True)
    scores = score_held_out_rows(updated, new_rows, split.for_threshold + model.n_rows, run)
    # The old scores are of the old prototypes, which the new ones can only have helped.
    n_new_training = updated.n_training - model.n_training
    pooled = old.pool(model.n_training, Calibration(scores, rate, split.order), n_new_training)
    before, after = model.threshold, pooled.threshold()
    if 0 < MAX_THRESHOLD_RISE * before < after and n_new < FEW_ROWS_SHARE * updated.n_training:
        warn(
            f"A few new rows that could not be learned would lift the threshold from {before:.4g} "
            f"to {after:.4g} and hide real faults, so it is kept, and the false-alarm rate has "
            "lapsed; calibrate or condense again if those rows are normal."
        )
        return replace(old, lapsed=True)
    return pooled


def _open_table(model: Model, data: Any) -> TableReader:
    table = open_for_model(model, data)
    if model.ids is not None and table.index_name is None:
        raise InputError(
            f"The model identifies its prototypes by the column {model.index_name!r}; "
            "open the data with that column as its index."
        )
    return table


def _read_new_rows(model: Model, data: Any, where: list[Any], run: Run) -> TableReader:
    """Open the new rows, and filter them as the old ones were unless they have their own filter."""
    table = _open_table(model, data)
    conditions = tuple(
        Condition.from_json(stored) for stored in where if _has_column(model, table, stored[0])
    )
    if not conditions or table.options.where or table.has_mask:
        return materialize(table, run, "new rows")
    table = materialize(table.reopened(replace(table.options, where=conditions)), run, "new rows")
    if table.known_rows and not _count_training_rows(table, Split().held_out, run):
        raise InputError(
            f"The model's rows were filtered by {listing({test.column for test in conditions})}, "
            "and no new row passes that filter; open the new rows with a where of their own."
        )
    return table


def _has_column(model: Model, table: TableReader, column: str | int) -> bool:
    """Return whether any file has a column. A number counts only in a file as wide as the old."""
    is_number = str(column).removeprefix("-").isdecimal()
    return any(
        finder.with_name(column) or (is_number and len(finder.numbered) == model._spec.file_width)
        for finder in (ColumnFinder(shard.source) for shard in table.shards)
    )


def _count_training_rows(table: TableReader, held_out: np.ndarray, run: Run) -> int:
    """Count the usable rows outside some ranges. That takes a pass if any row may be left out."""
    if table.keeps_every_row:
        return (table.shape[0] or 0) - int(np.diff(held_out).sum())
    count = 0
    for block, _ in TrainingData((table,), run).blocks("counting the rows"):
        count += int(np.count_nonzero(~within(held_out, block.start + usable_rows(block))))
    return count


def _check_previous_rows(model: Model, n_rows: int, table: TableReader | None) -> None:
    """Check the number of old rows, and if there is a table to look into, some prototypes."""
    if n_rows != model.n_rows:
        raise _wrong_previous(
            f"it has {n_rows:,} rows, and the model was made from {model.n_rows:,}"
        )
    some = slice(None, None, len(model) // SPOT_CHECKS + 1)
    if table and not same_rows(table.gather(model.rows[some]).values, model.prototypes[some]).all():
        raise _wrong_previous("the prototypes are not at their positions in it")


def _check_previous_filter(model: Model, n_training: int) -> None:
    if n_training != model.n_training:
        counts = f"it has {n_training:,} training rows, and the model had {model.n_training:,}"
        raise _wrong_previous(counts)


def _wrong_previous(reason: str) -> InputError:
    return InputError(
        f"previous is not the data that the model was made from ({reason}); "
        "give all of that data, in the same order and with the same filters."
    )


def _check_scale_growth(model: Model, updated: Model) -> None:
    """Warn of the first column that the new rows have stretched far more than the others."""
    for new in updated._detectors:
        old = model._detectors[model._detector_for(new.group)]
        before, after = old.preprocessor.transform.divisor, new.preprocessor.transform.divisor
        if old.group != new.group or before is None or after is None or not model._width:
            continue
        growth = after[: model._width] / before[: model._width]
        if growth.max() > MAX_SCALE_GROWTH * growth.min():
            warn(
                f"The new rows stretch column {model._column_names[growth.argmax()]!r} "
                f"{growth.max():,.0f} times, so a fault in it must now be that much larger to be "
                "caught; leave them out if they are not normal, or fit the two states per_group."
            )
            return


def _check_learned(model: Model, new: TableReader, run: Run) -> None:
    """Score a few runs of the new rows, and warn if many of them are still rejected."""
    scan, n_rows = Scan.within(new, run.memory, "updating"), new.known_rows or 0
    scorer, length = BlockScorer(model, scan, run.threads, quiet=True), min(RUN_ROWS, scan.rows)
    n_rejected = n_tried = 0
    for start in range(0, n_rows, max(n_rows // TRIED_RUNS, length)):
        block = new.read(start, min(start + length, n_rows))
        labels = model._label(scorer.score(block, block.usable)[1])
        n_rejected += int(np.count_nonzero(labels < 0))
        n_tried += int(np.count_nonzero(labels))
    rate = model._calibration.false_alarm_rate if model._calibration else 0
    if n_rejected > n_tried * max(MAX_REJECTED_SHARE, MAX_REJECTED_RATES * rate):
        is_ball = model.rule == "ball"
        need = f"{model.k:,} rows within theta of each other" if is_ball else "more rows"
        warn(
            f"About {n_rejected / n_tried:.0%} of the new rows are still rejected: they are too "
            f"few to be learned, since a new state takes {need}. Update again when there are more."
        )
