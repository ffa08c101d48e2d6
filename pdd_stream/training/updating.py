"""The steps of `update` that concern its rows: opening, checking, splitting and scoring them."""

from dataclasses import replace
from typing import Any

import numpy as np

from pdd_stream.model.calibration import Calibration, rows_needed
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.novelty import has_spread
from pdd_stream.model.scoring import BlockScorer, Scan
from pdd_stream.runtime.arrays import same_rows, within
from pdd_stream.runtime.errors import InputError, listing, warn
from pdd_stream.runtime.parameters import HOLD_OUTS
from pdd_stream.runtime.run import Run
from pdd_stream.search.building import grow_index, plan_segments
from pdd_stream.search.partitioned import PartitionedIndex
from pdd_stream.search.rows import TrainingRows
from pdd_stream.search.transform import Transform
from pdd_stream.tables import TableReader
from pdd_stream.tables.cache import materialize
from pdd_stream.tables.ids import join_ids
from pdd_stream.tables.spec import Condition
from pdd_stream.training.options import CondenseOptions
from pdd_stream.training.passes import TrainingData
from pdd_stream.training.preparation import Training
from pdd_stream.training.sampling import sample_rows
from pdd_stream.training.scaling import find_ranges, fit_scale
from pdd_stream.training.split import Split, merge_ranges, split_rows

NO_RANGES = np.empty((0, 2), np.int64)
# So many prototypes are looked up in `previous`.
SPOT_CHECKS = 200
# New rows that make up less than this share may raise the threshold by at most this factor.
FEW_ROWS_SHARE, MAX_THRESHOLD_RISE = 0.1, 3
# The user is told of a column whose divisor grows so many times more than another's.
MAX_SCALE_GROWTH = 10
# The new rows are tried in so many runs of so many rows. They were not learned if this share is
# still rejected, and also this multiple of the false-alarm rate.
TRIED_RUNS, RUN_ROWS, MAX_REJECTED_SHARE, MAX_REJECTED_RATES = 16, 64, 0.25, 3


def record_filter(table: TableReader) -> dict[str, Any]:
    """Return the entry of `stats` by which `update` filters new rows as this table was filtered."""
    where = [condition.to_json() for condition in table.options.where]
    return {"where": where} if where else {}


def open_rows(model: Fitted, data: Any) -> TableReader:
    """Open rows as the model's were opened."""
    table = model.open(data)
    if model.ids is not None and table.index_name is None:
        raise InputError(
            f"The model identifies its prototypes by the column {model.index_name!r}; "
            "open the data with that column as its index."
        )
    return table


def read_new_rows(model: Fitted, data: Any, where: list[Any], run: Run) -> TableReader:
    """Open the new rows, and filter them as the old ones were unless they have their own filter."""
    table = open_rows(model, data)
    conditions = tuple(
        Condition.from_json(stored)
        for stored in where
        if table.has_column(stored[0], model.spec.file_width)
    )
    if not conditions or table.options.where or table.options.mask is not None:
        return materialize(table, run, "new rows")
    table = materialize(table.reopened(replace(table.options, where=conditions)), run, "new rows")
    if table.known_rows and not count_training_rows(table, run):
        raise InputError(
            f"The model's rows were filtered by {listing({test.column for test in conditions})}, "
            "and no new row passes that filter; open the new rows with a where of their own."
        )
    return table


def count_training_rows(table: TableReader, run: Run, held_out: np.ndarray = NO_RANGES) -> int:
    """Count the usable rows outside some ranges. That takes a pass if any row may be left out."""
    if table.keeps_every_row:
        return (table.shape[0] or 0) - int(np.diff(held_out).sum())
    blocks = TrainingData((table,), run).usable_positions("counting the rows")
    return sum(int(np.count_nonzero(~within(held_out, positions))) for positions in blocks)


def check_previous_rows(model: Fitted, n_rows: int, table: TableReader | None) -> None:
    """Check the number of old rows, and if there is a table to look into, some prototypes."""
    if n_rows != model.n_rows:
        raise _wrong_previous(
            f"it has {n_rows:,} rows, and the model was made from {model.n_rows:,}"
        )
    some = slice(None, None, len(model) // SPOT_CHECKS + 1)
    if table and not same_rows(table.gather(model.rows[some]).values, model.prototypes[some]).all():
        raise _wrong_previous("the prototypes are not at their positions in it")


def check_previous_filter(model: Fitted, n_training: int) -> None:
    """Refuse old rows of which another number passes the filters."""
    if n_training != model.n_training:
        counts = f"it has {n_training:,} training rows, and the model had {model.n_training:,}"
        raise _wrong_previous(counts)


def _wrong_previous(reason: str) -> InputError:
    return InputError(
        f"previous is not the data that the model was made from ({reason}); "
        "give all of that data, in the same order and with the same filters."
    )


def prepare_new_rows(model: Fitted, new: TableReader, run: Run) -> Training:
    """Choose the new rows to hold out, and scale the constant columns that vary among them.

    The rows are numbered after the old ones, but the split counts from the first new row.
    """
    calibration, transform, split = model.calibration, model.transform, Split()
    options = CondenseOptions(
        false_alarm_rate=calibration.false_alarm_rate if calibration else None,
        calibration=calibration.kind if calibration and calibration.kind in HOLD_OUTS else "auto",
        metric=model.metric,
        scale=model.settings.get("scale"),
        seed=model.settings.get("seed", 0),
    )
    if calibration or options.scale == "auto":
        data = TrainingData((new,), run)
        sample = sample_rows(data, options)
        if options.scale == "auto":
            transform = _rescale_constants(model, sample.rows.raw)
        if calibration and sample.total >= 2 * rows_needed(options.rate):
            split = _hold_out_enough(split_rows(data, options, sample.rows, sample.total), options)
    held_out = np.concatenate([model.held_out, split.held_out + model.n_rows])
    return Training(TrainingRows(new, transform, held_out, model.n_rows), options, split, None, run)


def _hold_out_enough(split: Split, options: CondenseOptions) -> Split:
    """Return a split without folds that has enough rows for the rate, or else one that has none."""
    n_needed = rows_needed(options.rate)
    if len(split.folds) > 1:
        # Extending the cover once for each fold is too costly, so some folds are held out.
        sizes = np.cumsum([len(fold.for_threshold) for fold in split.folds])
        folds = split.folds[:-1][: np.searchsorted(sizes, n_needed) + 1]
        held_out = merge_ranges(*np.concatenate([fold.held_out for fold in folds]).T)
        positions = np.sort(np.concatenate([fold.for_threshold for fold in folds]))
        split = Split(split.order, held_out, None, for_threshold=positions)
    return split if len(split.for_threshold) >= n_needed else Split()


def _rescale_constants(model: Fitted, new_values: np.ndarray) -> Transform:
    """Return the model's transform, with a divisor for each constant that has begun to vary.

    Its tiny divisor would keep all the new rows apart. A larger one only shrinks distances, so the
    old radii stay upper bounds.
    """
    transform = model.transform
    if transform.centre is None or transform.divisor is None or not len(model):
        return transform
    low = np.minimum(model.prototypes.min(axis=0), transform.centre)
    high = np.maximum(model.prototypes.max(axis=0), transform.centre)
    columns = np.flatnonzero(~has_spread(low, high) & has_spread(*find_ranges(new_values)))
    divisor = transform.divisor.copy()
    divisor[columns] = np.maximum(divisor[columns], fit_scale(new_values[:, columns], "auto")[1])
    return replace(transform, divisor=divisor)


def index_rows(
    model: Fitted, old: TableReader | None, new_rows: TrainingRows, n_new_training: int, run: Run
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
        check_previous_rows(model, old.known_rows or 0, old)
    else:
        check_previous_rows(model, segments.kept[-1].stop, old if old.seekable else None)
    index, stops = grow_index(new_rows, run, replace(old_rows, table=old), segments)
    check_previous_filter(model, index.size - n_new_training)
    return index, stops, old


def gather_originals(
    model: Fitted, positions: np.ndarray, old: TableReader | None, new: TableReader, memory: int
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

    gathered = np.empty((len(positions), model.width), np.result_type(*values))
    for mask, rows in zip(masks, values, strict=True):
        gathered[mask] = rows
    if model.ids is None:
        return gathered, None
    places = np.concatenate([np.flatnonzero(mask) for mask in masks])
    return gathered, join_ids(ids)[np.argsort(places)]


def recalibrate(
    model: Fitted, updated: Fitted, training: Training, n_new: int
) -> Calibration | None:
    """Pool the held-out new rows' scores with the old ones, or else let the rate lapse."""
    old, split = model.calibration, training.split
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
    scores = training.score_at(split.for_threshold + model.n_rows, training.scorer_of(updated))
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


def check_scale_growth(model: Fitted, updated: Fitted) -> None:
    """Warn of the first column that the new rows have stretched far more than the others."""
    for new in updated.detectors:
        old = model.detectors[model.detector_for(new.group)]
        before, after = old.preprocessor.transform.divisor, new.preprocessor.transform.divisor
        if old.group != new.group or before is None or after is None or not model.width:
            continue
        growth = after[: model.width] / before[: model.width]
        if growth.max() > MAX_SCALE_GROWTH * growth.min():
            warn(
                f"The new rows stretch column {model.column_names[growth.argmax()]!r} "
                f"{growth.max():,.0f} times, so a fault in it must now be that much larger to be "
                "caught; leave them out if they are not normal, or fit the two states per_group."
            )
            return


def check_learned(model: Fitted, new: TableReader, run: Run) -> None:
    """Score a few runs of the new rows, and warn if many of them are still rejected."""
    scan, n_rows = Scan.within(new, run.memory, "updating"), new.known_rows or 0
    scorer, length = BlockScorer(model, scan, run.threads, quiet=True), min(RUN_ROWS, scan.rows)
    n_rejected = n_tried = 0
    for start in range(0, n_rows, max(n_rows // TRIED_RUNS, length)):
        block = new.read(start, min(start + length, n_rows))
        labels = scorer.make_chunk(block).label
        n_rejected += int(np.count_nonzero(labels < 0))
        n_tried += int(np.count_nonzero(labels))
    rate = model.calibration.false_alarm_rate if model.calibration else 0
    if n_rejected > n_tried * max(MAX_REJECTED_SHARE, MAX_REJECTED_RATES * rate):
        is_ball = model.rule == "ball"
        need = f"{model.k:,} rows within theta of each other" if is_ball else "more rows"
        warn(
            f"About {n_rejected / n_tried:.0%} of the new rows are still rejected: they are too "
            f"few to be learned, since a new state takes {need}. Update again when there are more."
        )
