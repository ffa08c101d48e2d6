"""`update`: make a model describe new rows too.

A model from `fit` is fitted again on the old and the new rows. A model from `condense` keeps its
k, theta and prototypes, and its cover is extended to the inliers that are not covered yet.
`training.updating` has the steps that concern the rows, and `cpdd.cover` those of the cover.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from pdd_stream import __version__
from pdd_stream._fit import fit_tables
from pdd_stream.cpdd.cover import update_cover
from pdd_stream.cpdd.problem import CoverOptions, Problem, Prototypes
from pdd_stream.model.detector import Detector
from pdd_stream.model.fitted import Fitted, as_fitted
from pdd_stream.model.model import Model
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.memory import require_memory
from pdd_stream.runtime.parallel import slices
from pdd_stream.runtime.parameters import DEFAULT_MEMORY
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.search.partitioned import PartitionedIndex
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.search.transform import Transform
from pdd_stream.search.trees import narrowest
from pdd_stream.tables import TableReader
from pdd_stream.tables.cache import fingerprint, materialize
from pdd_stream.training import updating
from pdd_stream.training.options import FitOptions, count_for

# What a prototype takes beside its points: its flags, its reach and its places in sorts.
PROTOTYPE_BYTES = 100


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
    """Incremental learning: return a model that also describes the rows of `new`.

    A model from `fit` is fitted again with its own options. A model from `condense` keeps k, theta
    and the scaling. Added rows only shrink radii, so the stored ones remain upper bounds, and no
    outlier scores at most theta. But only with `previous` is every inlier among the old rows sure
    to be covered. If the model is calibrated, it holds out some new rows and pools their scores
    with the old ones. No row is ever forgotten, and a new state with too few rows is not learned.

    Parameters
    ----------
    model : Model
        A model from `fit`, `condense` or `update`. It is not changed.
    new : Table, or anything that `open_table` takes
        Further normal rows, which are numbered after the old. If the model's rows were chosen by
        a `where` on columns, so are these, unless they have their own or lack the column.
    previous : Table, or anything that `open_table` takes, optional
        All the data that the model was made from, in the same order and with the same filters.
        A model from `fit` needs it.
    memory, threads, workdir, client, progress
        As in `condense`. With the `workdir` and `memory` of the last run, the new rows join the
        index that is there.

    Returns
    -------
    Model

    Raises
    ------
    InputError
        If `previous` is needed and missing, or is not the model's data. Also if the model's
        `where` would leave none of the new rows.

    Warns
    -----
    DataWarning
        If the new rows were too few to be learned, or to keep up the false-alarm rate; if they
        stretch a column's scale; or if they take the model over its `max_prototypes`.

    Examples
    --------
    >>> import pdd_stream as ps
    >>> old, new = [[0.0], [0.1], [0.2]], [[9.0], [9.1], [9.2]]
    >>> model = ps.condense(old, k=3, theta=0.5)
    >>> model.predict([[9.1]]).tolist()
    [-1]
    >>> ps.update(model, new, previous=old).predict([[9.1]]).tolist()
    [1]
    """
    if not isinstance(model, Model):
        raise InputError("update needs a Model first; open a model file with load().")
    is_from_fit = model.rule != "ball"
    if is_from_fit and previous is None:
        raise InputError(
            "A model from fit is updated by fitting again, so it needs previous: all the data that "
            "it was made from."
        )
    fitted = as_fitted(model)
    with Run(memory, threads, progress, workdir, client) as run:
        # The new rows are read and filtered as the old ones were.
        old = None if previous is None else updating.open_rows(fitted, previous)
        inherited = {} if old is None else updating.record_filter(old)
        where = inherited.get("where") or fitted.stats.get("where", [])
        table = updating.read_new_rows(fitted, new, where, run)

        if is_from_fit:
            assert old is not None
            updated = _fit_again(fitted, table, old, run)
        else:
            updated = _condense_further(fitted, table, old, run)

        updating.check_learned(updated, table, run)
        stats = updated.stats | run.stats() | ({"where": where} if where else {})
        return Model(replace(updated, stats=stats))


def _fit_again(model: Fitted, new: TableReader, old: TableReader, run: Run) -> Fitted:
    """Update a model from `fit`."""
    old = materialize(old, run, "previous rows") if old.one_shot else old
    updating.check_previous_rows(model, old.shape[0] or 0, old)
    updating.check_previous_filter(model, updating.count_training_rows(old, run, model.held_out))

    options, calibration = FitOptions.of(model.settings), model.calibration
    if calibration is not None and calibration.kind == "separate":
        warn(
            "The threshold was set on separate rows, which update does not have, so it is set on "
            "the training rows now; calibrate the new model on those rows again."
        )
        kind = "auto" if options.calibration == "separate" else options.calibration
        options = replace(options, calibration=kind, false_alarm_rate=calibration.false_alarm_rate)
    updated = as_fitted(fit_tables([old, new], options, run))
    updating.check_scale_growth(model, updated)
    if updated.spec.categories != model.spec.categories:
        return updated
    # The model's own record of how it was read also knows which columns were left out.
    return replace(updated, stored_spec=model.spec)


def _condense_further(model: Fitted, new: TableReader, old: TableReader | None, run: Run) -> Fitted:
    """Update a model from `condense`."""
    # Three copies of the prototypes come on top of a budget, and half of it must hold the rest.
    widening = 0 if model.transform.is_identity else 8 - model.prototypes.itemsize
    needed = 2 * len(model) * (3 * widening * model.width + PROTOTYPE_BYTES)
    require_memory(run.memory, needed, f"updating {len(model):,} prototypes")
    n_new = n_added = updating.count_training_rows(new, run)
    if not n_new:
        return replace(model, n_rows=model.n_rows + (new.known_rows or 0))

    # Hold some new rows out for the threshold, and index the others with any old ones.
    training = updating.prepare_new_rows(model, new, run)
    rows = training.rows
    if len(training.split.held_out):
        n_added = updating.count_training_rows(new, run, training.split.held_out)
    index, segments, old = updating.index_rows(model, old, rows, n_added, run)
    if run.workdir.kept:
        tables = fingerprint(new), old and fingerprint(old), [part.size for part in index.parts]
        run.resume(
            __version__, model.prototypes, model.radii, rows.held_out, rows.transform, *tables
        )

    n_training, has_old_rows = model.n_training + n_added, old is not None
    chosen, are_exact = _extend_cover(model, index, rows.transform, n_training, has_old_rows)
    radii, positions, gains = chosen.radii, chosen.positions, chosen.gains
    del chosen  # its points are as large as the model, or larger
    values, ids = updating.gather_originals(model, positions, old, new, index.plan.reader_bytes)
    run.check_inputs()
    updated = replace(
        model,
        detectors=(Detector.of_balls(values, radii, model.k, model.theta, rows.transform),),
        rows=positions,
        ids=ids,
        gains=gains,
        n_rows=rows.span.stop,
        n_training=n_training,
        held_out=rows.held_out,
        stats={"partitions": len(index.parts), "segments": segments},
        complete=has_old_rows and CoverOptions.of(model.settings).is_complete,
        exact_radii=are_exact,
    )
    return replace(updated, calibration=updating.recalibrate(model, updated, training, n_new))


def _extend_cover(
    model: Fitted,
    index: PartitionedIndex,
    transform: Transform,
    n_training: int,
    has_old_rows: bool,
) -> tuple[Prototypes, bool]:
    """Cover the inliers that the model leaves uncovered. Also tell whether all radii are exact."""
    max_size = count_for(model.max_prototypes, n_training) if model.max_prototypes else None
    options, radius_finder = CoverOptions.of(model.settings), RadiusFinder(index, model.k)
    chosen, are_exact = update_cover(
        Problem(radius_finder, model.theta, options, extra_seeds=(model.n_rows,)),
        _scale_prototypes(model, transform, index.plan.block_rows),
        model.threshold,
        max_size,
        n_old_rows=model.n_training if has_old_rows else 0,
    )
    if max_size and len(chosen) > max_size:
        warn(
            f"The update keeps theta, and so has {len(chosen):,} prototypes, more than the "
            f"max_prototypes of {max_size:,}; condense again to get back under it."
        )
    return chosen, are_exact


def _scale_prototypes(model: Fitted, transform: Transform, block_rows: int) -> Prototypes:
    if transform.is_identity:
        points = transform.apply(model.prototypes)
    else:
        # The transform makes copies of its own, so it gets a block at a time.
        points = np.empty(model.prototypes.shape)
        for block in slices(len(model), block_rows):
            points[block] = transform.apply(model.prototypes[block])
    gains = np.zeros(len(model)) if model.gains is None else model.gains
    return Prototypes(narrowest(points), model.radii, model.rows, gains)
