"""Labels that say which rows are faults: a column of the data, or an array beside it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pdd_stream.model import Model, ScoreChunk
from pdd_stream.model.reading import table_for
from pdd_stream.runtime.errors import InputError
from pdd_stream.tables import Table
from pdd_stream.tables.ids import coded

_WORDS = {"False": 0.0, "True": 1.0}


def check_unlearned(model: Model, label: str | int) -> None:
    """Refuse a label column that the model has among its features."""
    recipe = model.recipe
    # Without the file's width, the places of unnamed features are only their order.
    placed = recipe.names is not None or recipe.file_width is not None
    if placed and str(label) in map(str, (*recipe.columns, *recipe.categories)):
        raise InputError(
            f"The model learned from the column {label!r}, so that cannot judge it; make the "
            "model again with this column excluded."
        )


def faults_in(labels: np.ndarray, scored: np.ndarray, describe: Callable[[int], str]) -> np.ndarray:
    """Return the mask of the nonzero labels. A row that is `scored` must have a clear one."""
    if labels.dtype.kind in "biuf":
        numbers = labels
    else:
        texts, codes = coded(labels)
        numbers = np.array([_number(text) for text in texts])[codes]
    if (unclear := scored & np.isnan(numbers)).any():
        row = int(unclear.argmax())
        (text,), _ = coded(labels[row : row + 1])
        raise InputError(
            f"The label of {describe(row)} is {repr(text[:50]) if text else 'blank'}; write 0 or "
            "false for a normal row and 1 or true for a fault, or leave the row out with where."
        )
    return scored & (numbers != 0)


def _number(text: str) -> float:
    try:
        return _WORDS[text] if text in _WORDS else float(text)
    except ValueError:
        return np.nan


class Labels:
    """Opens data for a model, and gives the faults of each of its chunks."""

    def __init__(self, model: Model, data: Any, label: Any) -> None:
        self._array: np.ndarray | None = None
        if isinstance(label, str | int | np.integer):
            label = label if isinstance(label, str) else int(label)
            check_unlearned(model, label)
            self.table: Table = table_for(model, data, label=label)
            return
        self.table, array = table_for(model, data), np.asanyarray(label)
        # Feature maps may come with a mask, or one label, for each image.
        if array.ndim != 1 and array.shape[1:] != (1,) and self.table.recipe.channel_axis is None:
            raise InputError("label must name a column, or be an array with a value for each row.")
        self._array = array.reshape(-1)
        sources = [shard.source for shard in self.table.shards if shard.source.images]
        if sources and self.table.known_rows and array.size == sum(one.images for one in sources):
            rows = [np.full(one.images, (one.rows or 0) // one.images) for one in sources]
            self._array = self._array.repeat(np.concatenate(rows))
        if self.table.known_rows is not None:
            self.check_length(self.table.known_rows)

    def faults(self, chunk: ScoreChunk) -> np.ndarray:
        labels, stop = chunk._truth, chunk.start + len(chunk)
        if self._array is not None:
            self.check_length(stop, whole=False)
            labels = self._array[chunk.start : stop]
            if np.ma.isMaskedArray(labels):
                labels = np.where(np.ma.getmaskarray(labels), None, labels)  # type: ignore
        if labels is None:
            raise InputError(f"From {self.table.describe_row(chunk.start)} on, there is no label.")
        return faults_in(
            labels, chunk.label != 0, lambda row: self.table.describe_row(chunk.start + row)
        )

    def check_length(self, rows: int, whole: bool = True) -> None:
        size = rows if self._array is None else len(self._array)
        if size < rows or (whole and size > rows):
            raise InputError(
                f"There are {size:,} labels for {'' if whole else 'at least '}{rows:,} rows; "
                "give one for each row, skipped or not."
            )
