"""From blocks to cells, carrying each group's recent rows from one block to the next."""

import math

import numpy as np

from pdd_stream.features.codes import codes_of
from pdd_stream.features.time_order import OrderWatch
from pdd_stream.runtime.budget import format_size
from pdd_stream.runtime.errors import InputError
from pdd_stream.tables import Block
from pdd_stream.tables.ids import coded


def cell_count(width: int, rolling: int | None, categories: int) -> int:
    return (3 * width + 1 if rolling else width) + categories


class CellReader:
    """For one pass. With `rolling`, blocks must come in order, and their past take `memory`."""

    def __init__(self, rolling: int | None, memory: float = math.inf) -> None:
        self.rolling, self.memory = rolling, memory
        self._order = OrderWatch("rolling")
        self._slots: dict[str, int] = {}
        self._rings, self._seen = np.empty((0, 0, 0)), np.empty(0, np.int64)

    def cells(self, block: Block) -> np.ndarray:
        """The cells of every row. Those of unusable rows mean nothing."""
        values, texts = block.values, block.categories
        categories = 0 if texts is None else texts.shape[1]
        if not self.rolling and not categories:
            return values
        cells = np.zeros((len(values), cell_count(values.shape[1], self.rolling, categories)))
        cells[:, : values.shape[1]] = values
        for column in range(-categories, 0):
            assert texts is not None
            names, numbers = coded(texts[:, column])
            cells[:, column] = codes_of(names)[numbers]
        if self.rolling:
            from pdd_stream.kernels.windows import roll

            self._order.see(block.index, block.group)
            groups = self._groups_of(block, self.rolling)
            roll(self._rings, self._seen, groups, np.empty(values.shape[1]), cells)
        return cells

    def _groups_of(self, block: Block, window: int) -> np.ndarray:
        count, width = block.values.shape
        names, numbers = [""], np.zeros(count, np.int64)
        if block.group is not None:
            names, numbers = coded(block.group)
        slots = [self._slots.setdefault(name, len(self._slots)) for name in names]
        if (groups := len(self._slots)) > len(self._seen):
            # Twice the room is taken, and the old rings are held while they are copied.
            if (needed := 3 * groups * (8 * window * width + 100)) > self.memory:
                raise InputError(
                    f"The last {window:,} rows of {groups:,} groups take {format_size(needed)}, "
                    "more than the memory budget leaves; raise memory or lower rolling."
                )
            rings = np.empty((2 * groups, window, width))
            rings[: len(self._seen)] = self._rings if len(self._seen) else 0
            self._rings = rings
            self._seen = np.pad(self._seen, (0, 2 * groups - len(self._seen)))
        found = np.array(slots, np.int64)[numbers]
        return found if block.usable is None else np.where(block.usable, found, -1)
