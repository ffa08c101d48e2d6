"""The job that finds the live rows which a prototype covers: those with d + r <= limit.

A ball is written as a sparse bitmap: pairs of a leaf and the word of its covered rows.
"""

from typing import Any, NamedTuple

import numpy as np

from pdd_stream.kernels.jit import inline, kernel
from pdd_stream.kernels.lanes import LANES, count_bits, drop_first_bit, first_bit
from pdd_stream.kernels.margins import SUM_ROUNDING, Work, inner_value, outer_value
from pdd_stream.kernels.structs import struct
from pdd_stream.kernels.traversals import traversal
from pdd_stream.kernels.tree import LEAF, Tree, distance


@struct
class Ball(NamedTuple):
    """A query writes as many pairs as its room holds; the rest are only counted."""

    limit: float
    radii: np.ndarray  # (queries,) float64
    live: np.ndarray  # (leaves,) int64
    live_children: np.ndarray  # (nodes,) int64
    rooms: np.ndarray  # (queries, 2) int64: a start and a stop in `leaves` and `words`
    gains: np.ndarray  # (queries,) int64, out: rows
    lengths: np.ndarray  # (queries,) int64, out: pairs
    leaves: np.ndarray  # int32, out
    words: np.ndarray  # int64, out


@kernel
def find_live_children(levels: np.ndarray, live: np.ndarray, children: np.ndarray) -> None:
    """Set, in zeroed `children`, a bit for each child with a live row somewhere below it."""
    for level in range(len(levels) - 1):
        below = children[levels[level - 1] : levels[level]] if level else live
        for child in range(len(below)):
            children[levels[level] + (child >> 4)] |= (below[child] != 0) << (child & (LANES - 1))


@traversal.wanted_rows.register(Ball)
def _wanted_rows(job: Ball, tree: Tree, leaf: int) -> int:
    return job.live[leaf]


@traversal.wanted_children.register(Ball)
def _wanted_children(
    job: Ball, tree: Tree, work: Work, query_slot: int, node: int, near: Any
) -> int:
    return job.live_children[node]


@traversal.begin.register(Ball)
def _begin(job: Ball, tree: Tree, work: Work, query_slot: int) -> None:
    probe = work.probes[query_slot]
    query = probe["query"]
    room, fuzz = job.limit - job.radii[query], SUM_ROUNDING * job.limit
    probe["outer"] = outer_value(tree, probe, room + fuzz) if room >= 0 else -np.inf
    probe["inner"] = inner_value(tree, probe, room - fuzz)
    job.gains[query] = job.lengths[query] = 0


@inline
def _covered(job: Ball, tree: Tree, query: int, point: np.ndarray, leaf: int, maybe: int) -> int:
    covered = 0
    while maybe:
        row = first_bit(maybe)
        maybe = drop_first_bit(maybe)
        if distance(tree, leaf * LEAF + row, point) + job.radii[query] <= job.limit:
            covered |= 1 << row
    return covered


@inline
def _append(job: Ball, query: int, leaf: int, word: int) -> None:
    if word:
        at = job.rooms[query, 0] + job.lengths[query]
        if at < job.rooms[query, 1]:
            job.leaves[at], job.words[at] = leaf, word
        job.lengths[query] += 1
        job.gains[query] += count_bits(word)


@traversal.visit.register(Ball)
def _visit(
    job: Ball,
    tree: Tree,
    work: Work,
    query_slot: int,
    point: np.ndarray,
    leaf: int,
    sure: int,
    maybe: int,
) -> None:
    query = work.probes[query_slot]["query"]
    _append(job, query, leaf, sure | _covered(job, tree, query, point, leaf, maybe))


@struct
class BallByRow(NamedTuple):
    """A `Ball` that is written as if the rows were in their own order, and not the tree's."""

    ball: Ball
    bitmaps: np.ndarray  # (query_slots, leaves) int64, zeroed


@traversal.wanted_rows.register(BallByRow)
def _wanted_rows_by_row(job: BallByRow, tree: Tree, leaf: int) -> int:
    return job.ball.live[leaf]


@traversal.wanted_children.register(BallByRow)
def _wanted_children_by_row(
    job: BallByRow, tree: Tree, work: Work, query_slot: int, node: int, near: Any
) -> int:
    return job.ball.live_children[node]


@traversal.begin.register(BallByRow)
def _begin_by_row(job: BallByRow, tree: Tree, work: Work, query_slot: int) -> None:
    traversal.begin(job.ball, tree, work, query_slot)


@traversal.visit.register(BallByRow)
def _visit_by_row(
    job: BallByRow,
    tree: Tree,
    work: Work,
    query_slot: int,
    point: np.ndarray,
    leaf: int,
    sure: int,
    maybe: int,
) -> None:
    covered = sure | _covered(job.ball, tree, work.probes[query_slot]["query"], point, leaf, maybe)
    while covered:
        row = tree.row_of[leaf * LEAF + first_bit(covered)]
        covered = drop_first_bit(covered)
        job.bitmaps[query_slot, row >> 6] |= 1 << (row & (LEAF - 1))


@traversal.finish.register(BallByRow)
def _finish_by_row(
    job: BallByRow, tree: Tree, work: Work, query_slot: int, point: np.ndarray
) -> None:
    for leaf in range(job.bitmaps.shape[1]):
        _append(job.ball, work.probes[query_slot]["query"], leaf, job.bitmaps[query_slot, leaf])


@kernel
def live_by_slot(live: np.ndarray, row_of: np.ndarray, by_slot: np.ndarray) -> None:
    """Set in zeroed `by_slot` the bits of the rows that are set in `live`."""
    for slot in range(len(row_of)):
        row = np.uint32(row_of[slot])
        by_slot[slot >> 6] |= (live[row >> 6] >> (row & (LEAF - 1)) & 1) << (slot & (LEAF - 1))


@kernel
def copy_balls(job: Ball, spans: np.ndarray, leaves: np.ndarray, words: np.ndarray) -> None:
    """Do the job without a search: each query's whole ball is the pairs in its span."""
    for query in range(len(spans)):
        job.gains[query] = job.lengths[query] = 0
        for pair in range(spans[query, 0], spans[query, 1]):
            _append(job, query, leaves[pair], words[pair] & job.live[leaves[pair]])
