"""`Model.export`: the prototypes with their weights, as features or as the input's own rows."""

from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np

from pdd_stream.model.scoring import open_for_model, same_rows
from pdd_stream.model.storage import check_model_name, write_export
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.files import PathLike, check_output
from pdd_stream.runtime.progress import ProgressOption
from pdd_stream.tables.writers import check_format

if TYPE_CHECKING:
    from pdd_stream.model.model import Model


def export(
    model: "Model",
    path: PathLike,
    data: Any,
    memory: int,
    threads: int | None,
    progress: ProgressOption,
) -> None:
    table, writer = open_for_model(model, data), None
    if PurePath(path).suffix.lower() in (".csv", ".parquet"):
        check_format(path)
        from pdd_stream.tables.originals import RowWriter  # loads pyarrow

        writer = RowWriter(table, path)
    else:
        check_model_name(path)
        check_output(path, table.paths)

    weights, is_in_place = np.zeros(len(model), np.int64), np.zeros(len(model), bool)
    for chunk in model.iter_scores(table, memory=memory, threads=threads, progress=progress):
        weights += np.bincount(chunk.prototype[chunk.prototype >= 0], minlength=len(model))
        rows = model.rows - chunk.start
        here = np.flatnonzero((rows >= 0) & (rows < len(chunk)))
        is_in_place[here] = same_rows(chunk.values[rows[here]], model.prototypes[here])
    if writer is None:
        write_export(model, weights, path, table.paths)
        return
    if not is_in_place.all():
        raise InputError(
            f"The prototype from position {model.rows[is_in_place.argmin()]} is not there in this "
            "data; give the data that the model was made from, or export to a name ending in .h5."
        )
    # A row may be a prototype both of its group's detector and of the pooled one.
    positions, owners = np.unique(model.rows, return_inverse=True)
    writer.write([(positions, np.bincount(owners, weights).astype(np.int64))], memory)
