"""`update`: a model that also describes new rows, whichever verb made it."""

from dataclasses import replace
from typing import Any

import numpy as np

from pdd_stream.condensing.extending import extend
from pdd_stream.fitting.api import fit_tables
from pdd_stream.model import Model
from pdd_stream.model.reading import Reading, table_for
from pdd_stream.model.scoring import BlockScorer
from pdd_stream.preparing.previous import check_previous
from pdd_stream.preparing.requests import FitRequest
from pdd_stream.runtime.disk.files import PathLike
from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.options import DEFAULT_MEMORY
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.runtime.run import Run
from pdd_stream.store.rows import settle
from pdd_stream.tables import Table

# The new rows are tried in so many runs of so many rows.
RUNS, RUN_ROWS = 16, 64
# They were not learned if this share is still rejected, and several times what was asked for.
STILL_REJECTED, TIMES_THE_RATE = 0.25, 3
WIDER_SCALE = 10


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

    `previous` is all the data that the model was made from, in the same order and with the same
    filters. A model from `fit` needs it, and is fitted again with its own options.

    A model from `condense` keeps k, theta and the scaling. Added rows only shrink radii, so it
    stays sound, but it stays complete only with `previous`. If calibrated, it holds out some new
    rows and pools their scores with the old; if they are too few, it warns that its false-alarm
    rate has lapsed. With the `workdir` and `memory` of the last run, the new rows join the store
    that is there.

    The other options are those of `condense`. It warns if the new rows were too few to be learned.
    """
    if not isinstance(model, Model):
        raise InputError("update needs a Model first; open a model file with load().")
    if model.rule != "ball" and previous is None:
        raise InputError(
            "A model from fit is updated by fitting again, so it needs previous: all the data that "
            "it was made from."
        )
    with Run(memory, threads, progress, workdir, client) as run:
        table = settle(_opened(model, new), run, "new rows")
        old = None if previous is None else _opened(model, previous)
        if old is None or model.rule == "ball":
            updated = extend(model, table, old, run)
        else:
            updated = _fitted_again(model, table, old, run)
        _warn_if_not_learned(updated, table, run)
        return updated.changed(stats=updated.stats | run.stats())


def _opened(model: Model, data: Any) -> Table:
    table = table_for(model, data)
    if model.ids is not None and table.index_name is None:
        raise InputError(
            f"The model identifies its prototypes by the column {model.index_name!r}; "
            "open the data with that column as its index."
        )
    return table


def _fitted_again(model: Model, new: Table, old: Table, run: Run) -> Model:
    old = settle(old, run, "previous rows") if old.one_shot else old
    check_previous(model, old.shape[0] or 0, old)
    request = FitRequest.of(model.settings)
    if model.calibration is not None and model.calibration.kind == "separate":
        warn(
            "The threshold was set on separate rows, which update does not have, so it is set on "
            "the training rows now; calibrate the new model on those rows again."
        )
        kind = "auto" if request.calibration == "separate" else request.calibration
        rate = model.calibration.false_alarm_rate
        request = replace(request, calibration=kind, false_alarm_rate=rate)
    updated = fit_tables([old, new], request, None, run)
    _warn_of_wider_scale(model, updated)
    # The model's own recipe also knows which columns were left out.
    same = updated.recipe.categories == model.recipe.categories
    return updated.changed(recipe=model.recipe) if same else updated


def _warn_of_wider_scale(model: Model, updated: Model) -> None:
    for new in updated.detectors:
        old = model.detectors[model.detector_for(new.group)]
        before, after = (one.features.transform.divisor for one in (old, new))
        if old.group != new.group or before is None or after is None or not model.width:
            continue
        growth = after[: model.width] / before[: model.width]
        if growth.max() > WIDER_SCALE * growth.min():
            warn(
                f"The new rows stretch column {model.column_names[growth.argmax()]!r} "
                f"{growth.max():,.0f} times, so a fault in it must now be that much larger to be "
                "caught; leave them out if they are not normal, or fit the two states per_group."
            )
            return


def _warn_if_not_learned(model: Model, new: Table, run: Run) -> None:
    rows, labels = new.known_rows or 0, [np.empty(0, np.int8)]
    reading = Reading.within(new, run.memory, "updating")
    scorer = BlockScorer(model, reading, run.threads, quiet=True)
    length = min(RUN_ROWS, reading.rows)
    for start in range(0, rows, max(rows // RUNS, length)):
        block = new.read(start, min(start + length, rows))
        labels.append(model.label(scorer.score(block, block.usable)[1]))
    found = np.concatenate(labels)
    rejected, tried = np.count_nonzero(found < 0), np.count_nonzero(found)
    rate = model.calibration.false_alarm_rate if model.calibration else 0
    if rejected > tried * max(STILL_REJECTED, TIMES_THE_RATE * rate):
        need = (
            f"{model.k:,} rows within theta of each other" if model.rule == "ball" else "more rows"
        )
        warn(
            f"About {rejected / tried:.0%} of the new rows are still rejected: they are too few to "
            f"be learned, since a new state takes {need}. Update again when there are more."
        )
