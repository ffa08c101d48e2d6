"""Reading data for a model: columns in the model's order, in blocks that fit the budget."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from pdd_stream.model.fitted import Fitted
from pdd_stream.runtime.budget import MEGABYTE, Budget
from pdd_stream.runtime.progress import Progress
from pdd_stream.store.transform import with_directions
from pdd_stream.tables import Block, Table, open_like

# Larger blocks leave the processor's caches and gain nothing.
BLOCK_BYTES = 96 * MEGABYTE
MOST_BLOCK_ROWS = 2**18
LEAST_BLOCK_ROWS = 16
# The scratch space of the searches.
SCORING_BYTES = 2 * MEGABYTE


def table_for(model: Fitted, data: Any, **options: Any) -> Table:
    """Open `data` as the model's training data was read, but for any `options`."""
    return with_directions(open_like(data, model.recipe, **options), model.transform)


class Reading(NamedTuple):
    """A table, with the block size and the reader's allowance that keep a pass within budget."""

    table: Table
    rows: int
    reader_memory: int
    # What the past of rolling windows may take.
    spare: int

    @classmethod
    def within(cls, table: Table, memory: int, job: str, reserved: int = 0) -> Self:
        """Plan passes for a job that holds `reserved` bytes itself, or refuse the budget."""
        budget, row_bytes = _for_blocks(table, memory).less(reserved), _row_bytes(table)
        budget.require(job)
        more = min(budget.share(2), BLOCK_BYTES) // row_bytes
        more = min(more, MOST_BLOCK_ROWS - LEAST_BLOCK_ROWS)
        rest = budget.less(more * row_bytes).free
        spare = rest // 2 if table.recipe.mixed else 0
        return cls(table, LEAST_BLOCK_ROWS + more, table.least_memory + rest - spare, spare)

    @staticmethod
    def least_memory(table: Table) -> int:
        """Return the smallest budget for a pass over the table."""
        return _for_blocks(table, 0).least()

    def blocks(self, progress: Progress, phase: str) -> Iterator[Block]:
        """Make one pass, reporting it as `phase`."""
        with progress.phase(phase, self.table.known_rows) as reach:
            for block in self.table.blocks(self.rows, self.reader_memory):
                yield block
                reach(block.start + len(block.values))


def _for_blocks(table: Table, memory: int) -> Budget:
    """What is left once the reader and the smallest block have theirs."""
    reader = table.least_memory + table.resident_bytes
    return Budget(memory).less(SCORING_BYTES + reader + LEAST_BLOCK_ROWS * _row_bytes(table))


def _row_bytes(table: Table) -> int:
    # The caller still holds one block while the next is read. Beside those come a copy of the
    # usable rows, the float64 arrays of the transform, and results and ids for each row.
    cells = 48 if table.recipe.mixed else 32
    return table.width * (3 * table.dtype.itemsize + cells) + 128 + table.side_bytes


def describer(table: Table, block: Block, rows: np.ndarray | None = None) -> Callable[[int], str]:
    """Names a row for messages, given its number among the `rows` picked from a block."""
    return lambda row: table.describe_row(block.start + (row if rows is None else int(rows[row])))


def points_of(model: Fitted, table: Table, block: Block, chosen: np.ndarray | None) -> np.ndarray:
    """Transform the rows of a block that the mask `chosen` picks; None picks all."""
    rows = None if chosen is None or chosen.all() else np.flatnonzero(chosen)
    values = block.values if rows is None else block.values[rows]
    return model.transform.apply(values, describer(table, block, rows))


def prototypes_in(model: Fitted, block: Block, eligible: np.ndarray | None) -> np.ndarray:
    """Return the prototypes that equal the block's eligible row at the position they claim."""
    offsets = model.rows - block.start
    claimed = np.flatnonzero((offsets >= 0) & (offsets < len(block.values)))
    same = same_rows(block.values[offsets[claimed]], model.prototypes[claimed])
    return claimed[same if eligible is None else same & eligible[offsets[claimed]]]


def same_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether each pair of rows is equal, with a gap equal to a gap."""
    return ((first == second) | ((first != first) & (second != second))).all(axis=1)
