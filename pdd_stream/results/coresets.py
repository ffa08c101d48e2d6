"""Coreset files: the position, the ids and the weight of each chosen row."""

import numpy as np

from pdd_stream.results.columns import RowColumns, id_type
from pdd_stream.results.writing import check_format, open_file
from pdd_stream.runtime.disk.files import PathLike, atomic_path
from pdd_stream.runtime.threads import slices
from pdd_stream.store.plan import Plan
from pdd_stream.tables import Table

FORMAT = "pdd-stream coreset"


class _Columns(RowColumns):
    def __init__(self, table: Table, position: str, weight: str) -> None:
        self.table = table
        self.name_sides((position, weight))
        ids = {name: id_type(table, side) for name, side in self.sides.items()}
        self.types = {position: np.dtype(np.int64), **ids, weight: np.dtype(np.int64)}


def write_coreset(
    table: Table, positions: np.ndarray, weights: np.ndarray, path: PathLike, memory: int
) -> None:
    """Write a file that appears whole or not at all. Ids cost a pass, and `positions` ascend."""
    kind, plan = check_format(path), Plan(memory // 2, table.width + table.side_bytes // 8)
    # HDF5 has the names that an export has.
    position, weight = ("positions", "weights") if kind == "hdf5" else ("position", "weight")
    columns, rows = _Columns(table, position, weight), max(plan.block_rows, 1)
    with (
        atomic_path(path, table.paths) as partial,
        open_file(kind, partial, columns, FORMAT) as write,
    ):
        if not columns.sides:
            for part in slices(len(positions), rows):
                write({position: positions[part], weight: weights[part]})
            return
        for block in table.blocks(rows, max(plan.reader_bytes, table.least_memory)):
            part = slice(
                *np.searchsorted(positions, [block.start, block.start + len(block.values)])
            )
            if len(own := positions[part] - block.start):
                sides = columns.sides.items()
                ids = {name: columns.ids(getattr(block, side)[own], name) for name, side in sides}
                write({position: positions[part], **ids, weight: weights[part]})
