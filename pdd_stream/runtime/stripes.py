"""Cutting a pass over rows into blocks, which are read at once, and stripes, which are tasks."""

from typing import Protocol

from pdd_stream.runtime.threads import slices

MOST_STRIPES = 64
# Tasks at work at once in each process, each with a block or a partition in memory.
TASKS_AT_ONCE = 2


class Extent(Protocol):
    """The rows that a pass goes over, and what reading one costs."""

    @property
    def span(self) -> range: ...

    @property
    def row_bytes(self) -> int: ...


def blocks_of(span: range, rows: int) -> list[range]:
    return [span[part] for part in slices(len(span), rows)]


def stripes_of(span: range, rows: int) -> list[range]:
    """At most `MOST_STRIPES` ranges of whole blocks: the tasks of one pass."""
    blocks = -(-len(span) // rows)
    return blocks_of(span, -(-blocks // MOST_STRIPES) * rows)
