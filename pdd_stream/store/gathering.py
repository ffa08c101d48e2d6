"""Reading rows that fit in memory into one partition."""

from dataclasses import replace

import numpy as np

from pdd_stream.runtime.run import Run
from pdd_stream.runtime.threads import slices
from pdd_stream.store.partition import Partition, build_partition, wide_partition
from pdd_stream.store.plan import Plan
from pdd_stream.store.route import NEVER_BOXES, boxes_prune
from pdd_stream.store.rows import TrainingRows, read_joined
from pdd_stream.store.transform import Transform
from pdd_stream.store.wide.index import is_wide


def gather_rows(
    sources: list[TrainingRows], size: int, plan: Plan, run: Run, boxes: bool = False
) -> Partition:
    """The `size` training rows of `sources` as one partition, under boxes if asked or useful."""
    with run.progress.phase("indexing the rows"):
        points, positions = _read_whole(sources, size, plan, run)
        metric = sources[0].transform.metric
        boxes = boxes or boxes_prune(points, metric)
        return build_partition(points, positions, metric, boxes, run.threads)


def directions_fit(rows: TrainingRows, size: int, plan: Plan) -> bool:
    """Whether these are wide angular rows that fit in memory as they were read, in float32."""
    return (
        rows.transform.metric == "angular"
        and rows.transform.divisor is None
        and np.can_cast(rows.table.dtype, np.float32)
        and plan.width > NEVER_BOXES
        and is_wide(size, plan.width)
        and size <= replace(plan, itemsize=4).resident_rows
    )


def gather_directions(rows: TrainingRows, size: int, plan: Plan, run: Run) -> Partition:
    """A row over its length is its point to the last bit, and takes half as much memory."""
    with run.progress.phase("indexing the rows"):
        as_read = replace(rows, transform=Transform())
        values, positions = _read_whole([as_read], size, replace(plan, itemsize=4), run)
        squares = [
            np.square(values[block], dtype=np.float64).sum(axis=1)
            for block in slices(size, plan.block_rows)
        ]
        return wide_partition(values, np.sqrt(np.concatenate(squares)), positions)


def _read_whole(
    sources: list[TrainingRows], size: int, plan: Plan, run: Run
) -> tuple[np.ndarray, np.ndarray | int]:
    run.bytes_read += sum(len(rows.span) * rows.row_bytes for rows in sources)
    return read_joined(
        [(rows, rows.span) for rows in sources], size, plan.itemsize, plan.block_rows, run.threads
    )
