"""The job that counts the rows before and inside a shell, low <= d <= high, around each query.

Narrowing such shells finds the k-th distance in memory that does not grow with k.
"""

import math
from typing import NamedTuple

import numpy as np

from pdd_stream.kernels import traversal
from pdd_stream.kernels.lanes import count_bits, drop_first_bit, first_bit
from pdd_stream.kernels.margins import Work, inner_value, outer_value
from pdd_stream.kernels.tree import EUCLIDEAN, LEAF, Tree, distance

COUNTS = np.dtype(
    [
        ("before", np.int64),
        ("inside", np.int64),
        ("least", np.float64),  # the extreme distances inside, of those taken exactly
        ("most", np.float64),
    ]
)


class Shell(NamedTuple):
    """Counts are exact. Unless `exact` is set, a row may land next to its true bin.

    A query with room in `collected` gets the distances inside its shell instead of a histogram.
    """

    exact: bool
    shells: np.ndarray  # (queries, 2) float64
    counts: np.ndarray  # (queries,) COUNTS, out
    histograms: np.ndarray  # (queries without room, bins) uint32, zeroed, out
    histogram_of: np.ndarray  # (queries,) int64
    starts: np.ndarray  # (queries + 1,) int64: each query's room in `collected`
    collected: np.ndarray  # float64, out: the first distances found inside


@traversal.begin.register(Shell)
def _begin(job: Shell, tree: Tree, work: Work, lane: int) -> None:
    probe = work.probes[lane]
    query = probe["query"]
    probe["inner"] = inner_value(tree, probe, job.shells[query, 0])
    probe["outer"] = outer_value(tree, probe, job.shells[query, 1])
    counts = job.counts[query]
    counts["before"], counts["inside"], counts["least"], counts["most"] = 0, 0, np.inf, -np.inf


@traversal.visit.register(Shell)
def _visit(
    job: Shell,
    tree: Tree,
    work: Work,
    lane: int,
    point: np.ndarray,
    leaf: int,
    sure: int,
    maybe: int,
) -> None:
    probe = work.probes[lane]
    query = probe["query"]
    counts = job.counts[query]
    counts["before"] += count_bits(sure)
    if not maybe:
        return
    low, high = job.shells[query, 0], job.shells[query, 1]
    collected = job.collected[job.starts[query] : job.starts[query + 1]]
    histogram, bins = job.histograms[job.histogram_of[query]], job.histograms.shape[1]
    per_unit = min(bins / (high - low), 1e300)
    clear_low, clear_high = outer_value(tree, probe, low), inner_value(tree, probe, high)
    unscale, inside = 1 / tree.scale, counts["inside"]
    while maybe:
        row = first_bit(maybe)
        maybe = drop_first_bit(maybe)
        value = work.values[0, row]
        if clear_low < value < clear_high and not job.exact:
            found = (math.sqrt(value) if tree.metric == EUCLIDEAN else value) * unscale
        else:
            found = distance(tree, leaf * LEAF + row, point)
            counts["before"] += found < low
            if not low <= found <= high:
                continue
            counts["least"] = min(counts["least"], found)
            counts["most"] = max(counts["most"], found)
            if inside < len(collected):
                collected[inside] = found
        if not len(collected):
            histogram[int(min(max((found - low) * per_unit, 0.0), bins - 1.0))] += 1
        inside += 1
    counts["inside"] = inside
