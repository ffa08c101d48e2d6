"""How `fit` shares out its budget. No size depends on the format, the dtype or the threads."""

from dataclasses import dataclass
from typing import Self

from pdd_stream.features.cells import cell_count
from pdd_stream.model.calibration import FEWEST_ALARMS
from pdd_stream.preparing.requests import FitRequest
from pdd_stream.runtime.budget import MEGABYTE, require_memory
from pdd_stream.store.plan import Plan
from pdd_stream.tables import Table

# A larger sample would only tighten radii, and the rest of the rows get a pass of their own.
MOST_SAMPLE_ROWS = 2**19
LEAST_SAMPLE_ROWS = 500
# The scratch space of the searches, and the slices that are scored.
FIXED_BYTES = 10 * MEGABYTE
SAMPLE_SHARE, READER_SHARE = 0.6, 0.2
# Larger blocks leave the processor's caches.
BLOCK_BYTES = 12 * MEGABYTE


@dataclass(frozen=True)
class Limits:
    memory: int
    cells: int
    per_group: bool
    rate: float
    side_bytes: int

    @classmethod
    def of(cls, table: Table, request: FitRequest, memory: int) -> Self:
        cells = cell_count(table.width, request.rolling, len(table.category_names))
        limits = cls(memory, cells, request.per_group, request.rate, table.side_bytes)
        limits.require(
            min(LEAST_SAMPLE_ROWS, table.known_rows or LEAST_SAMPLE_ROWS),
            cells,
            advice=table.width_advice,
        )
        reader = table.least_memory + table.resident_bytes
        require_memory(memory, FIXED_BYTES + int(reader / READER_SHARE), "reading this table")
        return limits

    def require(
        self, rows: int, dimensions: int, job: str = "this table", advice: str = ""
    ) -> None:
        least = FIXED_BYTES + int(rows * self._row_bytes(dimensions) / SAMPLE_SHARE) + 1
        require_memory(self.memory, least, job, advice)

    def sample_rows(self, dimensions: int) -> int:
        """The rows that can be held, when their points have this many coordinates."""
        return int(SAMPLE_SHARE * (self.memory - FIXED_BYTES)) // self._row_bytes(dimensions)

    @property
    def group_rows(self) -> int:
        """The most that one detector wants of them, those that set its threshold included."""
        return max(
            MOST_SAMPLE_ROWS, min(3 * round(FEWEST_ALARMS / self.rate), 2 * MOST_SAMPLE_ROWS)
        )

    def block_rows(self, dimensions: int) -> int:
        row_bytes = Plan(0, dimensions).block_row_bytes + self.side_bytes + 100
        return max(min((self.memory - FIXED_BYTES) // 16, BLOCK_BYTES) // row_bytes, 1)

    @property
    def reader_bytes(self) -> int:
        return int(READER_SHARE * (self.memory - FIXED_BYTES))

    def _row_bytes(self, dimensions: int) -> int:
        # While the sample is drawn, tasks hold parts of it, and trimming copies it. With groups no
        # task can tell ahead how much it will keep. Later come the points and their indexes.
        drawing = (9 if self.per_group else 4) * (8 * self.cells + 32)
        return max(drawing, 8 * self.cells + 24 * dimensions + 200)
