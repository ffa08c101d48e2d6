"""The job that finds a query's k nearest rows, or only the distance to the k-th.

Rows within the bound are appended to a list and counted in a histogram of their filter values.
The bin that holds rank k gives the bound, so it tightens at a constant cost per row, whatever k.
Exact distances are taken at the end, or when ties fill the list.
"""

from typing import NamedTuple

import numpy as np

from pdd_stream.kernels.jit import inline, routine
from pdd_stream.kernels.lanes import drop_first_bit, first_bit
from pdd_stream.kernels.margins import (
    Work,
    inner_value,
    max_distance,
    min_distance,
    outer_value,
)
from pdd_stream.kernels.structs import struct
from pdd_stream.kernels.traversals import traversal
from pdd_stream.kernels.tree import EUCLIDEAN, LEAF, Tree, distance

TALLY = np.dtype(
    [
        ("count", np.int64),  # rows in the list
        ("top", np.int64),  # the bin that holds rank k; -1 until there are k rows
        ("ranked", np.int64),  # rows in the bins up to `top`
        ("low", np.float64),  # the histogram's range
        ("high", np.float64),
        ("per_unit", np.float64),
    ]
)


@struct
class Nearest(NamedTuple):
    """Results beyond a query's bound are infinity. Without `slots`, only the k-th is written."""

    k: int
    bounds: np.ndarray  # (queries,) float64
    distances: np.ndarray  # (queries, k or 1) float64, out
    slots: np.ndarray  # (queries, k or 0) int32, out; -1 where the distance is infinity
    tallies: np.ndarray  # (query_slots,) TALLY
    histograms: np.ndarray  # (query_slots, bins) int32
    listed_values: np.ndarray  # (query_slots, list_length(k)) float32
    listed_slots: np.ndarray  # (query_slots, list_length(k)) int32
    exact: np.ndarray  # (list_length(k),) float64


def list_length(k: int) -> int:
    return 3 * k + 3 * LEAF


@inline
def _bin(tally: np.void, bins: int, value: float) -> int:
    return int(min(max((value - tally["low"]) * tally["per_unit"], 0.0), bins - 1.0))


@inline
def _lower_bound(tree: Tree, probe: np.void, limit: float) -> None:
    probe["outer"] = min(probe["outer"], outer_value(tree, probe, limit))


@inline
def _drop_bins(job: Nearest, tree: Tree, probe: np.void, query_slot: int) -> bool:
    """Move `top` down to the bin of rank k, tightening the bound. Say whether it moved."""
    tally, histogram = job.tallies[query_slot], job.histograms[query_slot]
    top, ranked = tally["top"], tally["ranked"]
    while ranked - histogram[top] >= job.k:
        ranked -= histogram[top]
        top -= 1
    if top == tally["top"]:
        return False
    tally["top"], tally["ranked"] = top, ranked
    edge = tally["low"] + (top + 1.01) / tally["per_unit"] if tally["per_unit"] else tally["high"]
    _lower_bound(tree, probe, max_distance(tree, probe, edge))
    return True


@routine
def _rebin(job: Nearest, tree: Tree, probe: np.void, query_slot: int) -> None:
    """Drop the rows beyond the bound, and spread the histogram over the k or more that are left."""
    tally, histogram = job.tallies[query_slot], job.histograms[query_slot]
    values, slots, bins = (
        job.listed_values[query_slot],
        job.listed_slots[query_slot],
        len(histogram),
    )
    while True:
        count, outer = 0, probe["outer"]
        for entry in range(tally["count"]):
            value = values[entry]
            values[count], slots[count] = value, slots[entry]
            count += value <= outer
        low = high = values[0]
        for entry in range(count):
            low, high = min(low, values[entry]), max(high, values[entry])
        progress = count < tally["count"] or tally["top"] < 0
        tally["count"], tally["ranked"], tally["top"] = count, count, bins - 1
        tally["low"], tally["high"] = low, high
        tally["per_unit"] = bins / (np.float64(high) - low) if high > low else 0.0
        for number in range(bins):
            histogram[number] = 0
        for entry in range(count):
            histogram[_bin(tally, bins, values[entry])] += 1
        _lower_bound(tree, probe, max_distance(tree, probe, np.float64(high)))
        _drop_bins(job, tree, probe, query_slot)
        if not (progress and high > low and tally["top"] < bins // 8):
            return


@inline
def _after(tree: Tree, exact: np.ndarray, slots: np.ndarray, a: int, b: int) -> bool:
    if exact[a] != exact[b]:
        return exact[a] > exact[b]
    return tree.row_of[slots[a]] > tree.row_of[slots[b]]


@routine
def _sink(tree: Tree, exact: np.ndarray, slots: np.ndarray, parent: int, size: int) -> None:
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and _after(tree, exact, slots, child + 1, child):
            child += 1
        if not _after(tree, exact, slots, child, parent):
            return
        exact[parent], exact[child] = exact[child], exact[parent]
        slots[parent], slots[child] = slots[child], slots[parent]
        parent = child


@routine
def _keep_nearest(
    tree: Tree, point: np.ndarray, exact: np.ndarray, slots: np.ndarray, count: int, keep: int
) -> None:
    """Leave the `keep` nearest of `count` rows in a heap, the farthest of them first."""
    for entry in range(count):
        exact[entry] = distance(tree, np.int64(slots[entry]), point)
    for parent in range(keep // 2 - 1, -1, -1):
        _sink(tree, exact, slots, parent, keep)
    for entry in range(keep, count):
        if _after(tree, exact, slots, np.int64(0), entry):
            exact[0], slots[0] = exact[entry], slots[entry]
            _sink(tree, exact, slots, np.int64(0), keep)


@routine
def _make_room(
    job: Nearest, tree: Tree, probe: np.void, query_slot: int, point: np.ndarray
) -> None:
    """Rebin; and where the filter cannot tell the rows apart, keep the exact k nearest."""
    tally, values = job.tallies[query_slot], job.listed_values[query_slot]
    _rebin(job, tree, probe, query_slot)
    if tally["count"] > 2 * job.k + LEAF:
        _rebin(job, tree, probe, query_slot)
    only_kth = job.slots.shape[1] == 0
    may_be_zero = only_kth and tally["high"] <= outer_value(tree, probe, 0.0)
    if tally["count"] <= 2 * job.k + LEAF and not may_be_zero:
        return
    _keep_nearest(tree, point, job.exact, job.listed_slots[query_slot], tally["count"], job.k)
    if only_kth and job.exact[0] == 0:
        probe["outer"] = -np.inf  # nothing can be nearer
        return
    for entry in range(job.k):
        framed = job.exact[entry] * tree.scale
        value = framed * framed if tree.metric == EUCLIDEAN else framed
        values[entry] = min(value, np.float64(probe["outer"]), 1e38)
    tally["count"] = job.k
    _lower_bound(tree, probe, job.exact[0])
    _rebin(job, tree, probe, query_slot)


@traversal.shrinks.register(Nearest)
def _shrinks(job: Nearest) -> bool:
    return True


@traversal.begin.register(Nearest)
def _begin(job: Nearest, tree: Tree, work: Work, query_slot: int) -> None:
    probe = work.probes[query_slot]
    probe["outer"] = outer_value(tree, probe, job.bounds[probe["query"]])
    job.tallies[query_slot]["count"], job.tallies[query_slot]["top"] = 0, -1


@traversal.visit.register(Nearest)
def _visit(
    job: Nearest,
    tree: Tree,
    work: Work,
    query_slot: int,
    point: np.ndarray,
    leaf: int,
    sure: int,
    maybe: int,
) -> None:
    tally, histogram, probe = (
        job.tallies[query_slot],
        job.histograms[query_slot],
        work.probes[query_slot],
    )
    values, slots = job.listed_values[query_slot], job.listed_slots[query_slot]
    first = count = tally["count"]
    while maybe:
        row = first_bit(maybe)
        maybe = drop_first_bit(maybe)
        values[count], slots[count] = work.values[0, row], leaf * LEAF + row
        count += 1
    tally["count"] = count
    top, bins = tally["top"], len(histogram)
    if top < 0:
        crowded = count >= job.k
    else:
        ranked = 0
        for entry in range(first, count):
            number = _bin(tally, bins, values[entry])
            histogram[number] += 1
            ranked += number <= top
        tally["ranked"] += ranked
        coarse = _drop_bins(job, tree, probe, query_slot) and tally["top"] < bins // 8
        crowded = coarse or count + LEAF > len(values)
    if crowded:
        _make_room(job, tree, probe, query_slot, point)


@routine
def _write_result(
    job: Nearest, tree: Tree, probe: np.void, query_slot: int, point: np.ndarray
) -> None:
    tally, query, exact = job.tallies[query_slot], probe["query"], job.exact
    values, slots = job.listed_values[query_slot], job.listed_slots[query_slot]
    only_kth, bound = job.slots.shape[1] == 0, job.bounds[query]
    if only_kth and (tally["top"] < 0 or probe["outer"] == -np.inf):
        job.distances[query, 0] = np.inf if tally["top"] < 0 else 0.0
        return
    # Rows that are surely nearer than the k-th need only be counted.
    inner = -np.inf
    if only_kth and tally["top"] > 0 and tally["per_unit"]:
        edge = tally["low"] + (tally["top"] - 0.01) / tally["per_unit"]
        inner = inner_value(tree, probe, min_distance(tree, probe, edge))
    count = nearer = np.int64(0)
    for entry in range(tally["count"]):
        slots[count] = slots[entry]
        nearer += values[entry] < inner
        count += (values[entry] >= inner) & (values[entry] <= probe["outer"])
    keep = min(job.k - nearer, count)
    _keep_nearest(tree, point, exact, slots, count, keep)
    if only_kth:
        job.distances[query, 0] = exact[0] if exact[0] <= bound else np.inf
        return
    for rank in range(job.k - 1, -1, -1):
        found = rank < keep and exact[0] <= bound
        job.distances[query, rank] = exact[0] if found else np.inf
        job.slots[query, rank] = slots[0] if found else -1
        if rank < keep:
            exact[0], slots[0] = exact[rank], slots[rank]
            _sink(tree, exact, slots, np.int64(0), rank)


@traversal.finish.register(Nearest)
def _finish(job: Nearest, tree: Tree, work: Work, query_slot: int, point: np.ndarray) -> None:
    _write_result(job, tree, work.probes[query_slot], query_slot, point)
