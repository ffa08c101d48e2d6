"""The index of wide Euclidean rows, which is built only as far as their queries pay for.

The first search codes the rows as they are. Once the queries so far would have paid for it, they
are coded again on their principal axes. That follows from counts, and never changes a result.
"""

from pdd_stream.kernels.tree import Tree
from pdd_stream.runtime.threads import Threads
from pdd_stream.store.coded import CodedRows, code_rows, exact_rows
from pdd_stream.store.frames import (
    SAMPLE_ROWS,
    Frame,
    plain_frame,
    principal_bytes,
    principal_frame,
)

# With fewer columns, rows or values, a float32 scan is about as fast and has less to set up.
LEAST_WIDTH, LEAST_ROWS, LEAST_VALUES = 48, 1024, 400_000
# Beyond this the margins would be too wide to filter anything.
MOST_WIDTH = 2**16
# In float32 products for each row: ordering it. And for each cubed column: finding the axes.
ORDERING_COST, AXES_COST = 30_000, 12
# Rotating saves about this many float32 products for each that a plain scan would take.
SAVING = 0.4


def is_wide(size: int, width: int) -> bool:
    return LEAST_WIDTH <= width <= MOST_WIDTH and size >= max(LEAST_ROWS, LEAST_VALUES / width)


def rotation_pays(size: int, width: int, queries: float, axes_known: bool) -> bool:
    building = size * (width**2 + ORDERING_COST)
    if not axes_known:
        building += (min(size, SAMPLE_ROWS) + AXES_COST * width) * width**2
    return queries * width * (SAVING * size - width) > building


class WideIndex:
    """Threads and forked processes can share it: at worst, two of them build the same codes."""

    def __init__(self, tree: Tree, frame: Frame | None) -> None:
        self._tree, self._best_frame = tree, frame
        self._coded: CodedRows | None = None
        self._queries = 0

    def ready_for(self, queries: int, threads: Threads, memory: int) -> CodedRows:
        """The codes to search for `queries` more. Building may take `memory` beyond the plan's."""
        self._queries += queries
        tree, coded, best = self._tree, self._coded, self._best_frame
        rows, width = exact_rows(tree), len(tree.origin)
        # The plan allows four bytes for each value, of which codes take a little over two.
        allowed = 4 * rows.size + memory
        if rotation_pays(tree.size, width, self._queries, best is not None):
            if best is None and principal_bytes(width) <= allowed:
                coded = self._coded = None
                best = self._best_frame = principal_frame(rows, tree.divisors)
            if best is not None and coded is not None and coded.frame.axes is not best.axes:
                coded = self._coded = None
        else:
            best = None
        if coded is None:
            frame = best or plain_frame(rows, tree.divisors)
            coded = self._coded = code_rows(tree, frame, threads, memory + rows.size)
        return coded
