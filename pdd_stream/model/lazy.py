"""Scoring a dask array, one task for each block of rows."""

import math
from typing import Any

import dask
import numpy as np

from pdd_stream.model.fitted import Fitted
from pdd_stream.model.scoring import Finish, score_whole
from pdd_stream.runtime.budget import parse_memory
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.threads import Threads


def score_lazily(
    model: Fitted, array: Any, finish: Finish, memory: str | float, threads: int | None
) -> Any:
    """Return a dask array of `finish(scores)` with the same row chunks as `array`."""
    if model.features.rolling:
        raise InputError(
            "With rolling, a score depends on the rows before it, so the blocks of a dask array "
            "cannot be scored apart; give open_table(array) to score them in order."
        )
    if array.ndim == 1:
        array = array[None] if model.width > 1 and array.shape == (model.width,) else array[:, None]
    width = math.prod(array.shape[1:])
    if width not in (model.width + len(model.category_names), model.recipe.file_width):
        raise InputError(
            f"The model has {model.width} columns but the dask array has {width}; "
            "give it the columns that the model was made from."
        )
    # The scheduler already runs a task on every core.
    job = (model, finish, parse_memory(memory), Threads(1 if threads is None else threads).count)
    trailing = list(range(1, array.ndim))
    return array.rechunk(dict.fromkeys(trailing, -1)).map_blocks(
        _score_task,
        # As a node of its own, the model is sent to each worker once, not with every task.
        dask.delayed(_Job(*job), traverse=False),
        drop_axis=trailing,
        meta=finish(np.empty(0)),
    )


class _Job:
    """What every task needs, in an object that dask does not look inside."""

    def __init__(self, model: Fitted, finish: Finish, memory: int, threads: int) -> None:
        self.model, self.finish, self.memory, self.threads = model, finish, memory, threads


def _score_task(rows: np.ndarray, job: _Job, block_info: Any = None) -> np.ndarray:
    if not len(rows):
        return job.finish(np.empty(0))
    rows = rows.reshape(len(rows), -1)
    try:
        return score_whole(job.model, rows, job.finish, job.memory, job.threads, None)
    except InputError as error:
        start, block = block_info[0]["array-location"][0][0], block_info[0]["chunk-location"][0]
        where = "" if math.isnan(start) else f" (its row 0 is row {start} of the whole)"
        raise InputError(f"In block {block} of the dask array{where}: {error}") from None
