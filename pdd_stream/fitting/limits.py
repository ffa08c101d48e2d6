"""How `fit` shares out its budget. No size depends on the format, the dtype or the threads."""

from dataclasses import dataclass
from typing import Self

from pdd_stream.features.cells import cell_count
from pdd_stream.model.calibration import FEWEST_ALARMS
from pdd_stream.preparing.requests import FitRequest
from pdd_stream.runtime.budget import MEGABYTE, Budget
from pdd_stream.store.plan import Plan
from pdd_stream.tables import Table

# A larger sample would only tighten radii, and the rest of the rows get a pass of their own.
MOST_SAMPLE_ROWS = 2**19
LEAST_SAMPLE_ROWS = 500
# The scratch space of the searches, and the slices that are scored.
SEARCHING_BYTES = 8 * MEGABYTE
SAMPLE_PARTS, READER_PARTS, BLOCK_PARTS = 5 / 3, 5, 16
# Larger blocks leave the processor's caches.
BLOCK_BYTES = 12 * MEGABYTE


@dataclass(frozen=True)
class Limits:
    budget: Budget
    cells: int
    per_group: bool
    rate: float
    side_bytes: int
    # What the ids and categories of a sampled row take, where they cannot be read again.
    noted_bytes: int = 0

    @classmethod
    def of(cls, table: Table, request: FitRequest, memory: int) -> Self:
        cells = cell_count(table.width, request.rolling, len(table.category_names))
        budget = Budget(memory).less(SEARCHING_BYTES)
        noted = table.side_bytes // 2 if table.one_shot else 0
        limits = cls(budget, cells, request.per_group, request.rate, table.side_bytes, noted)
        limits.require(
            min(LEAST_SAMPLE_ROWS, table.known_rows or LEAST_SAMPLE_ROWS),
            cells,
            advice=table.width_advice,
        )
        reader = table.least_memory + table.resident_bytes
        budget.require("reading this table", reader, READER_PARTS)
        return limits

    def require(
        self, rows: int, dimensions: int, job: str = "this table", advice: str = ""
    ) -> None:
        self.budget.require(job, rows * self._row_bytes(dimensions) + 1, SAMPLE_PARTS, advice)

    def sample_rows(self, dimensions: int) -> int:
        """The rows that can be held, when their points have this many coordinates."""
        return self.budget.share(SAMPLE_PARTS) // self._row_bytes(dimensions)

    @property
    def group_rows(self) -> int:
        """The most that one detector wants of them, those that set its threshold included."""
        return max(
            MOST_SAMPLE_ROWS, min(3 * round(FEWEST_ALARMS / self.rate), 2 * MOST_SAMPLE_ROWS)
        )

    def block_rows(self, dimensions: int) -> int:
        row_bytes = Plan(0, dimensions).block_row_bytes + self.side_bytes + 100
        return max(min(self.budget.share(BLOCK_PARTS), BLOCK_BYTES) // row_bytes, 1)

    @property
    def reader_bytes(self) -> int:
        return self.budget.share(READER_PARTS)

    def _row_bytes(self, dimensions: int) -> int:
        # While the sample is drawn, tasks hold parts of it, and trimming copies it. With groups no
        # task can tell ahead how much it will keep. Later come the points and their indexes.
        drawing = (9 if self.per_group else 4) * (8 * self.cells + 32)
        return max(drawing, 8 * self.cells + 24 * dimensions + 200) + self.noted_bytes
