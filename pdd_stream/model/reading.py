"""Reading data for a model: columns in the model's order, in blocks that fit the budget."""

from __future__ import annotations

from collections.abc import Iterator
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pdd_stream.runtime.budget import MEGABYTE, require_memory
from pdd_stream.runtime.progress import Progress
from pdd_stream.tables import Block, Table, as_table

if TYPE_CHECKING:
    from pdd_stream.model.model import Model

# Larger blocks leave the processor's caches and gain nothing.
BLOCK_BYTES = 96 * MEGABYTE
MOST_BLOCK_ROWS = 2**18
LEAST_BLOCK_ROWS = 16
FIXED_BYTES = 4 * MEGABYTE


def as_rows(data: Any, width: int) -> Any:
    """Return a vector of `width` numbers as a table of one row, and anything else unchanged."""
    if isinstance(data, list | tuple) and data and isinstance(data[0], Real | np.bool_):
        data = np.asarray(data)
    if width > 1 and isinstance(data, np.ndarray):
        return data[None] if data.shape == (width,) and data.dtype.names is None else data
    if width > 1 and hasattr(data, "to_frame") and data.shape == (width,):  # a pandas Series
        return data.to_frame().T.infer_objects()
    return data


def table_for(model: Model, data: Any) -> Table:
    """Open `data` with its columns matched to the model's."""
    width = model.width
    if isinstance(data, Iterator):
        data = (as_rows(chunk, width) for chunk in data)
    return as_table(as_rows(data, width)).matched(model.feature_names, width)


class Reading(NamedTuple):
    """A table, with the block size and the reader's allowance that keep a pass within budget."""

    table: Table
    rows: int
    reader_memory: int

    @classmethod
    def within(cls, table: Table, memory: int, job: str, reserved: int = 0) -> Reading:
        """Plan passes for a job that holds `reserved` bytes itself, or refuse the budget."""
        least, row_bytes = cls.least_memory(table) + reserved, _row_bytes(table)
        require_memory(memory, least, job)
        spare = min((memory - least) // 2, BLOCK_BYTES)
        more = min(spare // row_bytes, MOST_BLOCK_ROWS - LEAST_BLOCK_ROWS)
        reader_memory = table.least_memory + memory - least - more * row_bytes
        return cls(table, LEAST_BLOCK_ROWS + more, reader_memory)

    @staticmethod
    def least_memory(table: Table) -> int:
        """Return the smallest budget for a pass over the table."""
        reader = table.least_memory + table.resident_bytes
        return FIXED_BYTES + reader + LEAST_BLOCK_ROWS * _row_bytes(table)

    def blocks(self, progress: Progress, phase: str) -> Iterator[Block]:
        """Make one pass, reporting it as `phase`."""
        with progress.phase(phase, self.table.known_rows) as reach:
            for block in self.table.blocks(self.rows, self.reader_memory):
                yield block
                reach(block.start + len(block.values))


def _row_bytes(table: Table) -> int:
    # The caller still holds one block while the next is read. Beside those come a copy of the
    # usable rows, the float64 arrays of the transform, and results and ids for each row.
    return table.width * (3 * table.dtype.itemsize + 32) + 128 + table.side_bytes


def points_of(model: Model, table: Table, block: Block, chosen: np.ndarray | None) -> np.ndarray:
    """Transform the rows of a block that the mask `chosen` picks; None picks all."""

    def describe(row: int) -> str:
        offset = row if chosen is None else int(np.flatnonzero(chosen)[row])
        return table.describe_row(block.start + offset)

    everything = chosen is None or chosen.all()
    return model.transform.apply(block.values if everything else block.values[chosen], describe)


def prototypes_in(model: Model, block: Block, eligible: np.ndarray | None) -> np.ndarray:
    """Return the prototypes that equal the block's eligible row at the position they claim."""
    offsets = model.rows - block.start
    claimed = np.flatnonzero((offsets >= 0) & (offsets < len(block.values)))
    same = (block.values[offsets[claimed]] == model.prototypes[claimed]).all(axis=1)
    return claimed[same if eligible is None else same & eligible[offsets[claimed]]]
