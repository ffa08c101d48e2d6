"""The staged scan: the traversal for wide Euclidean rows, on int16 codes.

Many queries go through the leaves together. Boxes on the leading axes say which of them visit a
leaf. On each of its strips those are then sifted, a stage of columns at a time: a query drops out
as soon as no row can come within its bound, and the others close ranks into full tiles.
"""

from typing import Any, NamedTuple

import numpy as np

from pdd_stream.kernels.coding import BOX_AXES, Coded, Codes
from pdd_stream.kernels.jit import inline, kernel, routine
from pdd_stream.kernels.lanes import (
    FULL_TILE,
    HALF_TILE,
    LANES,
    STRIP,
    STRIP_PANELS,
    add,
    at_most,
    below,
    broadcast,
    code_half_tile,
    code_row,
    code_tile,
    drop_first_bit,
    first_bit,
    load,
    maximum,
    minimum,
    multiply,
    multiply_add,
    only,
    splat,
    store,
    subtract,
)
from pdd_stream.kernels.margins import Work, aim_coded
from pdd_stream.kernels.structs import struct
from pdd_stream.kernels.traversals.traversal import (
    begin,
    finish,
    outer_values,
    shrinks,
    visit,
    wanted_children,
    wanted_rows,
)
from pdd_stream.kernels.tree import LEAF, PANELS, Tree, low_bits

# Whole tiles, and at most the bits of a word.
GROUP = 48


@struct
class FilterBuffer(NamedTuple):
    """One thread's scratch space."""

    early: np.ndarray  # (nodes, query_slots) uint16: the leaves that each query visits first
    visitors: np.ndarray  # (LANES, query_slots) int32: the queries that visit each leaf of a node
    counts: np.ndarray  # (LANES,) int64: how many those are
    left: np.ndarray  # (query_slots,) int32: the query slots still left on a strip
    values: np.ndarray  # (query_slots, STRIP) float32: their values so far
    sums: np.ndarray  # (GROUP, STRIP) float32


@inline
def _box_values(tree: Tree, queries: Coded, query_slot: int, node: int) -> Any:
    """The value of the nearest point in each child's box."""
    even = odd = splat(0.0)
    for axis in range(BOX_AXES):
        query = broadcast(queries.rotated, query_slot * queries.rotated.shape[1] + axis)
        at = (2 * node * BOX_AXES + axis) * LANES
        nearest = maximum(query, load(tree.boxes, at))
        gap = subtract(minimum(nearest, load(tree.boxes, at + BOX_AXES * LANES)), query)
        even, odd = odd, multiply_add(gap, gap, even)
    return add(even, odd)


@kernel
def choose_early(
    codes: Codes, queries: Coded, buffer: FilterBuffer, leaves: np.ndarray, gaps: np.ndarray
) -> None:
    """Mark for each query the `len(leaves)` leaves with the nearest centres, to bound it early."""
    for query_slot in range(len(queries.norms)):
        for rank in range(len(gaps)):
            gaps[rank] = np.inf
        for node in range(len(codes.centres)):
            even = odd = splat(0.0)
            for axis in range(BOX_AXES):
                query = broadcast(queries.rotated, query_slot * queries.rotated.shape[1] + axis)
                gap = subtract(load(codes.centres, (node * BOX_AXES + axis) * LANES), query)
                even, odd = odd, multiply_add(gap, gap, even)
            store(buffer.sums, 0, add(even, odd))
            nearer = below(add(even, odd), splat(gaps[-1]))
            while nearer:
                child, rank = first_bit(nearer), len(gaps) - 1
                nearer = drop_first_bit(nearer)
                if buffer.sums[0, child] < gaps[rank]:
                    while rank and gaps[rank - 1] > buffer.sums[0, child]:
                        gaps[rank], leaves[rank] = gaps[rank - 1], leaves[rank - 1]
                        rank -= 1
                    gaps[rank], leaves[rank] = buffer.sums[0, child], node * LANES + child
        for rank in range(len(gaps)):
            if gaps[rank] < np.inf:
                buffer.early[leaves[rank] >> 4, query_slot] |= 1 << (leaves[rank] & (LANES - 1))


@inline
def _products(
    codes: Codes,
    at: int,
    words: int,
    queries: Coded,
    source: int,
    query_slots: np.ndarray,
    count: int,
    sums: np.ndarray,
) -> None:
    """Fill `sums` with a stage's dot products for `count` queries, in the largest tiles."""
    rows, apart, done = codes.words, codes.words.shape[1] * LANES, 0
    while count - done >= FULL_TILE:
        code_tile(rows, at, apart, words, queries.words, source, words, query_slots, done, sums)
        done += FULL_TILE
    if count - done >= HALF_TILE:
        code_half_tile(
            rows, at, apart, words, queries.words, source, words, query_slots, done, sums
        )
        done += HALF_TILE
    while done < count:
        code_row(rows, at, apart, words, queries.words, source, words, query_slots, done, sums)
        done += 1


@inline
def _stage(
    job: Any,
    tree: Tree,
    work: Work,
    codes: Codes,
    queries: Coded,
    buffer: FilterBuffer,
    panel: int,
    rows: int,
    stage: int,
    query_slots: np.ndarray,
    count: int,
) -> int:
    """Add a stage for `count` queries. List those that may find a wanted row, and count them."""
    start = codes.ends[np.uint64(stage)] >> 1
    words = (codes.ends[np.uint64(stage + 1)] >> 1) - start
    at, source = (panel * codes.words.shape[1] + start) * LANES, len(queries.norms) * start
    factors = (panel * codes.factors.shape[1] + stage) * 2 * LANES
    own, kept, apart = queries.factors[np.uint64(stage)], 0, codes.factors.shape[1] * 2 * LANES
    for first in range(0, count, GROUP):
        size, hopeful = min(count - first, GROUP), 0
        _products(codes, at, words, queries, source, query_slots[first:], size, buffer.sums)
        for part in range(STRIP_PANELS):
            steps = load(codes.factors, factors + part * apart)
            to_come = load(codes.factors, factors + part * apart + LANES)
            norms = only(load(tree.norms, (panel + part) * LANES), rows >> part * LANES)
            for member in range(size):
                query_slot = np.uint32(query_slots[np.uint64(first + member)])
                probe, place = work.probes[query_slot], (first + member) * STRIP + part * LANES
                values = load(buffer.values, place) if stage else add(norms, splat(probe["norm"]))
                products = multiply(load(buffer.sums, member * STRIP + part * LANES), steps)
                values = multiply_add(products, broadcast(own, 2 * query_slot), values)
                store(buffer.values, place, values)
                least = multiply_add(to_come, broadcast(own, 2 * query_slot + 1), values)
                within = at_most(least, outer_values(job, tree, probe, panel + part))
                hopeful |= int(within != 0) << member
        # Closing ranks a group at a time keeps the sums from waiting for where each result goes.
        while hopeful:
            number = first + first_bit(hopeful)
            hopeful = drop_first_bit(hopeful)
            for lane in range(0, STRIP, LANES):
                store(
                    buffer.values, kept * STRIP + lane, load(buffer.values, number * STRIP + lane)
                )
            buffer.left[np.uint64(kept)] = query_slots[np.uint64(number)]
            kept += 1
    return kept


@routine
def _visit_leaf(
    job: Any,
    tree: Tree,
    work: Work,
    codes: Codes,
    queries: Coded,
    buffer: FilterBuffer,
    points: np.ndarray,
    leaf: int,
) -> None:
    child = leaf & (LANES - 1)
    for shift in range(0, LEAF, STRIP):
        panel = leaf * PANELS + (shift >> 4)
        rows = wanted_rows(job, tree, leaf) >> shift & low_bits(STRIP)
        query_slots, count = buffer.visitors[child], buffer.counts[child] if rows else 0
        for stage in range(len(codes.ends) - 1):
            if not count:
                break
            count = _stage(
                job, tree, work, codes, queries, buffer, panel, rows, stage, query_slots, count
            )
            query_slots = buffer.left
        for number in range(count):
            query_slot, within, sure = np.int64(buffer.left[number]), 0, 0
            probe = work.probes[query_slot]
            for lane in range(0, STRIP, LANES):
                values = load(buffer.values, number * STRIP + lane)
                store(work.values, shift + lane, values)
                within |= at_most(values, splat(probe["outer"])) << lane
                if not shrinks(job):
                    sure |= below(values, splat(probe["inner"])) << lane
            if within & rows:
                sure, maybe = (sure & rows) << shift, (within & ~sure & rows) << shift
                visit(job, tree, work, query_slot, points[query_slot], leaf, sure, maybe)


@kernel
def scan(
    job: Any,
    tree: Tree,
    work: Work,
    codes: Codes,
    queries: Coded,
    buffer: FilterBuffer,
    points: np.ndarray,
    numbers: np.ndarray,
) -> None:
    """Run `job` for `points`, one in each query_slot, which are its queries `numbers`."""
    leaves = -(-tree.size // LEAF)
    for query_slot in range(len(points)):
        work.probes[query_slot]["query"] = numbers[query_slot]
        aim_coded(
            tree,
            np.float64(queries.norms[query_slot]),
            len(codes.ends) - 1,
            work.probes[query_slot],
        )
        begin(job, tree, work, query_slot)
    for late in range(0 if shrinks(job) else 1, 2):
        for node in range(len(buffer.early)):
            for child in range(LANES):
                buffer.counts[child] = 0
            for query_slot in range(len(points)):
                children = np.int64(buffer.early[node, query_slot])
                if late:
                    children ^= low_bits(min(leaves - node * LANES, LANES))
                if late and len(tree.boxes):
                    near = _box_values(tree, queries, query_slot, node)
                    children &= at_most(near, splat(work.probes[query_slot]["outer"]))
                    children &= wanted_children(job, tree, work, query_slot, node, near)
                while children:
                    child = first_bit(children)
                    children = drop_first_bit(children)
                    buffer.visitors[np.uint64(child), np.uint64(buffer.counts[child])] = query_slot
                    buffer.counts[child] += 1
            for child in range(LANES):
                if buffer.counts[child]:
                    leaf = node * LANES + child
                    _visit_leaf(job, tree, work, codes, queries, buffer, points, leaf)
    for query_slot in range(len(points)):
        finish(job, tree, work, query_slot, points[query_slot])
