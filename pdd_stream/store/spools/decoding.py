"""Passes in which a cluster's workers decode the input, each task a stretch of it."""

from collections.abc import Iterable, Iterator
from typing import Any

from pdd_stream.runtime.executors import Task
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.stripes import MOST_STRIPES
from pdd_stream.tables import Table
from pdd_stream.tables.stretches import stretches_of

# Less than this is decoded in the time that it takes to send a task.
LEAST_BYTES = 2**22


def workers_decode(table: Table, run: Run) -> bool:
    """Whether the table is in files that workers can read, though not at any row."""
    return bool(run.cluster and table.portable and not table.seekable and table.known_rows)


def scan_stretches(
    phase: str, task: Task, table: Table, run: Run, each: Iterable[tuple[Any, ...]]
) -> Iterator[Any]:
    """Make one pass: yield `task(threads, stretch, *arguments)` in order, for `each` arguments."""
    assert table.known_rows
    row_bytes = max(table.width, 1) * table.dtype.itemsize
    rows = max(table.known_rows // MOST_STRIPES, LEAST_BYTES // row_bytes) + 1
    stretches = list(stretches_of(table, rows))
    calls = (
        (len(one.span) * row_bytes, (one, *own)) for one, own in zip(stretches, each, strict=False)
    )
    with run.progress.phase(phase, table.known_rows) as reach:
        for stretch, result in zip(stretches, run.map(task, calls), strict=True):
            reach(stretch.span.stop)
            yield result
