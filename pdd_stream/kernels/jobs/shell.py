"""The job that counts the rows before and inside a shell, low <= d <= high, around each query.

Narrowing such shells finds the k-th distance in memory that does not grow with k.
"""

from typing import NamedTuple

import numpy as np

from pdd_stream.kernels.jit import inline
from pdd_stream.kernels.lanes import (
    LANES,
    below,
    count_bits,
    drop_first_bit,
    first_bit,
    load,
    maximum,
    minimum,
    multiply_add,
    splat,
    square_root,
    store,
    subtract,
)
from pdd_stream.kernels.margins import Work, inner_value, max_distance, outer_value
from pdd_stream.kernels.structs import struct
from pdd_stream.kernels.traversals import traversal
from pdd_stream.kernels.tree import EUCLIDEAN, LEAF, PANELS, Tree, distance

COUNTS = np.dtype(
    [
        ("before", np.int64),
        ("inside", np.int64),
        ("least", np.float64),  # the extreme distances inside, of those taken exactly
        ("most", np.float64),
        ("slack", np.float64),  # no row in a bin is farther than this beyond the bin's end
    ]
)


@struct
class Shell(NamedTuple):
    """Counts are exact. Unless a query is `exact`, a row may land next to its true bin.

    A query with room in `collected` gets the distances inside its shell instead of a histogram.
    """

    exact: np.ndarray  # (queries,) bool
    shells: np.ndarray  # (queries, 2) float64
    counts: np.ndarray  # (queries,) COUNTS, out
    histograms: np.ndarray  # (queries without room, bins) uint32, zeroed, out
    histogram_of: np.ndarray  # (queries,) int64
    starts: np.ndarray  # (queries + 1,) int64: each query's room in `collected`
    collected: np.ndarray  # float64, out: the first distances found inside


@traversal.begin.register(Shell)
def _begin(job: Shell, tree: Tree, work: Work, query_slot: int) -> None:
    probe = work.probes[query_slot]
    query = probe["query"]
    probe["inner"] = inner_value(tree, probe, job.shells[query, 0])
    probe["outer"] = outer_value(tree, probe, job.shells[query, 1])
    counts = job.counts[query]
    counts["before"], counts["inside"], counts["least"], counts["most"] = 0, 0, np.inf, -np.inf
    # A part of the filter's error is greatest at the shell's near end, and the rest at its far end.
    counts["slack"] = 0.0
    for end in job.shells[query]:
        counts["slack"] += max_distance(tree, probe, outer_value(tree, probe, end)) - end


@inline
def _bin_clear_rows(
    job: Shell, tree: Tree, work: Work, query_slot: int, rows: int, per_unit: float
) -> int:
    """Bin, by their values alone, those of `rows` that are surely inside. Return which they are."""
    probe = work.probes[query_slot]
    query, zero = probe["query"], splat(0.0)
    low, high = job.shells[query, 0], job.shells[query, 1]
    after, before = splat(outer_value(tree, probe, low)), splat(inner_value(tree, probe, high))
    start, factor = splat(low * tree.scale), splat(min(per_unit / tree.scale, 1e30))
    histogram = job.histograms[job.histogram_of[query]]
    clear, last_bin = 0, splat(len(histogram) - 1)
    for part in range(PANELS):
        values = load(work.values, part * LANES)
        clear |= (below(after, values) & below(values, before)) << part * LANES
        gaps = subtract(square_root(values) if tree.metric == EUCLIDEAN else values, start)
        store(
            work.values,
            part * LANES,
            minimum(maximum(multiply_add(gaps, factor, zero), zero), last_bin),
        )
    clear = rows = clear & rows
    while rows:
        histogram[np.uint32(work.values[0, np.uint64(first_bit(rows))])] += 1
        rows = drop_first_bit(rows)
    return clear


@traversal.visit.register(Shell)
def _visit(
    job: Shell,
    tree: Tree,
    work: Work,
    query_slot: int,
    point: np.ndarray,
    leaf: int,
    sure: int,
    maybe: int,
) -> None:
    probe = work.probes[query_slot]
    query = probe["query"]
    counts = job.counts[query]
    counts["before"] += count_bits(sure)
    if not maybe:
        return
    low, high = job.shells[query, 0], job.shells[query, 1]
    histogram, bins = job.histograms[job.histogram_of[query]], job.histograms.shape[1]
    per_unit = min(bins / (high - low), 1e300)
    if not job.exact[query]:
        clear = _bin_clear_rows(job, tree, work, query_slot, maybe, per_unit)
        counts["inside"] += count_bits(clear)
        maybe ^= clear
    collected = job.collected[job.starts[query] : job.starts[query + 1]]
    while maybe:
        found = distance(tree, leaf * LEAF + first_bit(maybe), point)
        maybe = drop_first_bit(maybe)
        counts["before"] += found < low
        if low <= found <= high:
            counts["least"] = min(counts["least"], found)
            counts["most"] = max(counts["most"], found)
            if counts["inside"] < len(collected):
                collected[counts["inside"]] = found
            elif not len(collected):
                histogram[int(min((found - low) * per_unit, bins - 1.0))] += 1
            counts["inside"] += 1
