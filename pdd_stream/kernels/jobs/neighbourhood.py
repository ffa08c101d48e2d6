"""The job that finds a query's radius and, where that search has seen it all, its ball.

If r + r > limit, a row with d + r <= limit is nearer than the k-th, and so it is in the list that
`Nearest` ends with.
"""

from typing import NamedTuple

import numpy as np

from pdd_stream.kernels.jobs.nearest import Nearest
from pdd_stream.kernels.margins import SUM_ROUNDING, Work, inner_value, outer_value
from pdd_stream.kernels.structs import struct
from pdd_stream.kernels.traversals import traversal
from pdd_stream.kernels.tree import Tree, distance


@struct
class Neighbourhood(NamedTuple):
    """The limit of a query's ball is its bound in `nearest`, which writes only the k-th."""

    nearest: Nearest
    rows: np.ndarray  # (queries, k) int32, out: the rows of each ball, in any order
    counts: np.ndarray  # (queries,) int64, out: how many; -1 if the ball is not known
    slots: np.ndarray  # (list_length(k),) int32


@traversal.shrinks.register(Neighbourhood)
def _shrinks(job: Neighbourhood) -> bool:
    return True


@traversal.begin.register(Neighbourhood)
def _begin(job: Neighbourhood, tree: Tree, work: Work, query_slot: int) -> None:
    traversal.begin(job.nearest, tree, work, query_slot)


@traversal.visit.register(Neighbourhood)
def _visit(
    job: Neighbourhood,
    tree: Tree,
    work: Work,
    query_slot: int,
    point: np.ndarray,
    leaf: int,
    sure: int,
    maybe: int,
) -> None:
    traversal.visit(job.nearest, tree, work, query_slot, point, leaf, sure, maybe)


@traversal.finish.register(Neighbourhood)
def _finish(job: Neighbourhood, tree: Tree, work: Work, query_slot: int, point: np.ndarray) -> None:
    nearest, probe = job.nearest, work.probes[query_slot]
    query, listed = probe["query"], nearest.tallies[query_slot]["count"]
    for entry in range(listed):  # finishing reorders the slots, but not their values
        job.slots[entry] = nearest.listed_slots[query_slot, entry]
    traversal.finish(nearest, tree, work, query_slot, point)
    radius, limit = nearest.distances[query, 0], nearest.bounds[query]
    if not radius <= limit < radius + radius:
        job.counts[query] = -1
        return
    outer = outer_value(tree, probe, limit - radius + SUM_ROUNDING * limit)
    inner = inner_value(tree, probe, limit - radius - SUM_ROUNDING * limit)
    count = 0
    for entry in range(listed):
        slot, value = np.int64(job.slots[entry]), nearest.listed_values[query_slot, entry]
        if value < inner or (value <= outer and distance(tree, slot, point) + radius <= limit):
            job.rows[query, count] = tree.row_of[slot]
            count += 1
    job.counts[query] = count
