"""The job that finds the live rows which a prototype covers: those with d + r <= limit.

A ball is written as a sparse bitmap: pairs of a leaf and the word of its covered rows.
"""

from typing import Any, NamedTuple

import numpy as np

from pdd_stream.kernels import traversal
from pdd_stream.kernels.jit import kernel
from pdd_stream.kernels.lanes import LANES, count_bits, drop_first_bit, first_bit
from pdd_stream.kernels.margins import SUM_ROUNDING, Work, inner_value, outer_value
from pdd_stream.kernels.tree import LEAF, Tree, distance


class Ball(NamedTuple):
    """Query q may write pairs from `starts[q]` to `starts[q + 1]`; the rest are only counted."""

    limit: float
    radii: np.ndarray  # (queries,) float64
    live: np.ndarray  # (leaves,) int64
    live_children: np.ndarray  # (nodes,) int64
    starts: np.ndarray  # (queries + 1,) int64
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
def _wanted_children(job: Ball, tree: Tree, work: Work, lane: int, node: int, near: Any) -> int:
    return job.live_children[node]


@traversal.begin.register(Ball)
def _begin(job: Ball, tree: Tree, work: Work, lane: int) -> None:
    probe = work.probes[lane]
    query = probe["query"]
    room, fuzz = job.limit - job.radii[query], SUM_ROUNDING * job.limit
    probe["outer"] = outer_value(tree, probe, room + fuzz) if room >= 0 else -np.inf
    probe["inner"] = inner_value(tree, probe, room - fuzz)
    job.gains[query] = job.lengths[query] = 0


@traversal.visit.register(Ball)
def _visit(
    job: Ball,
    tree: Tree,
    work: Work,
    lane: int,
    point: np.ndarray,
    leaf: int,
    sure: int,
    maybe: int,
) -> None:
    query = work.probes[lane]["query"]
    while maybe:
        row = first_bit(maybe)
        maybe = drop_first_bit(maybe)
        if distance(tree, leaf * LEAF + row, point) + job.radii[query] <= job.limit:
            sure |= 1 << row
    if sure:
        at = job.starts[query] + job.lengths[query]
        if at < job.starts[query + 1]:
            job.leaves[at], job.words[at] = leaf, sure
        job.lengths[query] += 1
        job.gains[query] += count_bits(sure)
