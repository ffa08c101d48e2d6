"""The index of wide Euclidean rows, which is built only as far as their queries pay for.

The first search codes the rows as they are. Once the queries so far would have paid for it, they
are coded again on their principal axes. That follows from counts, and never changes a result.
"""

from pdd_stream.kernels.tree import Tree
from pdd_stream.runtime.threads import Threads
from pdd_stream.store.wide.coded import CodedRows, code_rows, exact_rows
from pdd_stream.store.wide.frames import (
    ordered_frame,
    principal_bytes,
    principal_frame,
    sample_size,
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


def rotated_queries_pay(size: int, width: int) -> bool:
    """Whether a query saves more on so many rotated rows than its own rotation costs."""
    return SAVING * size > width


def rotation_pays(size: int, width: int, queries: float) -> bool:
    building = (size + sample_size(size) + AXES_COST * width) * width**2
    return queries * width * (SAVING * size - width) > building + size * ORDERING_COST


class WideIndex:
    """Threads and forked processes can share it: at worst, two of them build the same codes."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._coded: CodedRows | None = None
        self._queries, self._final = 0, False

    def adopt(self, coded: CodedRows) -> None:
        """Take codes that were made earlier."""
        self._coded, self._final = coded, True

    def ready_for(self, queries: int, threads: Threads, memory: int) -> CodedRows:
        """The codes to search for `queries` more. Building may take `memory` beyond the plan's."""
        self._queries += queries
        tree, coded = self._tree, self._coded
        rows, width = exact_rows(tree), len(tree.origin)
        # The plan allows four bytes for each value, of which codes take a little over two.
        rotating = (
            not self._final
            and rotation_pays(tree.size, width, self._queries)
            and principal_bytes(width) <= 4 * rows.size + memory
        )
        if coded is None or rotating:
            coded = self._coded = None  # to make room
            frame = (principal_frame if rotating else ordered_frame)(rows, tree.divisors)
            coded = code_rows(tree, frame, threads, memory + rows.size)
            self._coded, self._final = coded, rotating
        return coded
