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


class Sieve(NamedTuple):
    """One thread's scratch space."""

    early: np.ndarray  # (nodes, seats) uint16: the leaves that each seat visits before the others
    visitors: np.ndarray  # (LANES, seats) int32: the seats that visit each leaf of a node
    counts: np.ndarray  # (LANES,) int64: how many those are
    left: np.ndarray  # (seats,) int32: the seats still left on a strip
    values: np.ndarray  # (seats, STRIP) float32: their values so far
    sums: np.ndarray  # (GROUP, STRIP) float32


@inline
def _box_values(tree: Tree, queries: Coded, seat: int, node: int) -> Any:
    """The value of the nearest point in each child's box."""
    even = odd = splat(0.0)
    for axis in range(BOX_AXES):
        query = broadcast(queries.rotated, seat * queries.rotated.shape[1] + axis)
        at = (2 * node * BOX_AXES + axis) * LANES
        nearest = maximum(query, load(tree.boxes, at))
        gap = subtract(minimum(nearest, load(tree.boxes, at + BOX_AXES * LANES)), query)
        even, odd = odd, multiply_add(gap, gap, even)
    return add(even, odd)


@kernel
def choose_early(
    codes: Codes, queries: Coded, sieve: Sieve, leaves: np.ndarray, gaps: np.ndarray
) -> None:
    """Mark for each seat the `len(leaves)` leaves with the nearest centres, to bound it early."""
    for seat in range(len(queries.norms)):
        for rank in range(len(gaps)):
            gaps[rank] = np.inf
        for node in range(len(codes.centres)):
            even = odd = splat(0.0)
            for axis in range(BOX_AXES):
                query = broadcast(queries.rotated, seat * queries.rotated.shape[1] + axis)
                gap = subtract(load(codes.centres, (node * BOX_AXES + axis) * LANES), query)
                even, odd = odd, multiply_add(gap, gap, even)
            store(sieve.sums, 0, add(even, odd))
            nearer = below(add(even, odd), splat(gaps[-1]))
            while nearer:
                child, rank = first_bit(nearer), len(gaps) - 1
                nearer = drop_first_bit(nearer)
                if sieve.sums[0, child] < gaps[rank]:
                    while rank and gaps[rank - 1] > sieve.sums[0, child]:
                        gaps[rank], leaves[rank] = gaps[rank - 1], leaves[rank - 1]
                        rank -= 1
                    gaps[rank], leaves[rank] = sieve.sums[0, child], node * LANES + child
        for rank in range(len(gaps)):
            if gaps[rank] < np.inf:
                sieve.early[leaves[rank] >> 4, seat] |= 1 << (leaves[rank] & (LANES - 1))


@inline
def _products(
    codes: Codes,
    at: int,
    words: int,
    queries: Coded,
    source: int,
    seats: np.ndarray,
    count: int,
    sums: np.ndarray,
) -> None:
    """Fill `sums` with a stage's dot products for `count` of `seats`, in the largest tiles."""
    rows, apart, done = codes.words, codes.words.shape[1] * LANES, 0
    while count - done >= FULL_TILE:
        code_tile(rows, at, apart, words, queries.words, source, words, seats, done, sums)
        done += FULL_TILE
    if count - done >= HALF_TILE:
        code_half_tile(rows, at, apart, words, queries.words, source, words, seats, done, sums)
        done += HALF_TILE
    while done < count:
        code_row(rows, at, apart, words, queries.words, source, words, seats, done, sums)
        done += 1


@inline
def _stage(
    job: Any,
    tree: Tree,
    work: Work,
    codes: Codes,
    queries: Coded,
    sieve: Sieve,
    panel: int,
    rows: int,
    stage: int,
    seats: np.ndarray,
    count: int,
) -> int:
    """Add a stage for `count` of `seats`. List those with hope of a wanted row, and count them."""
    start = codes.ends[np.uint64(stage)] >> 1
    words = (codes.ends[np.uint64(stage + 1)] >> 1) - start
    at, source = (panel * codes.words.shape[1] + start) * LANES, len(queries.norms) * start
    factors = (panel * codes.factors.shape[1] + stage) * 2 * LANES
    own, kept, apart = queries.factors[np.uint64(stage)], 0, codes.factors.shape[1] * 2 * LANES
    for first in range(0, count, GROUP):
        size, hopeful = min(count - first, GROUP), 0
        _products(codes, at, words, queries, source, seats[first:], size, sieve.sums)
        for part in range(STRIP_PANELS):
            steps = load(codes.factors, factors + part * apart)
            to_come = load(codes.factors, factors + part * apart + LANES)
            norms = only(load(tree.norms, (panel + part) * LANES), rows >> part * LANES)
            for member in range(size):
                seat = np.uint32(seats[np.uint64(first + member)])
                probe, place = work.probes[seat], (first + member) * STRIP + part * LANES
                values = load(sieve.values, place) if stage else add(norms, splat(probe["norm"]))
                products = multiply(load(sieve.sums, member * STRIP + part * LANES), steps)
                values = multiply_add(products, broadcast(own, 2 * seat), values)
                store(sieve.values, place, values)
                least = multiply_add(to_come, broadcast(own, 2 * seat + 1), values)
                within = at_most(least, outer_values(job, tree, probe, panel + part))
                hopeful |= int(within != 0) << member
        # Closing ranks a group at a time keeps the sums from waiting for where each result goes.
        while hopeful:
            number = first + first_bit(hopeful)
            hopeful = drop_first_bit(hopeful)
            for lane in range(0, STRIP, LANES):
                store(sieve.values, kept * STRIP + lane, load(sieve.values, number * STRIP + lane))
            sieve.left[np.uint64(kept)] = seats[np.uint64(number)]
            kept += 1
    return kept


@routine
def _visit_leaf(
    job: Any,
    tree: Tree,
    work: Work,
    codes: Codes,
    queries: Coded,
    sieve: Sieve,
    points: np.ndarray,
    leaf: int,
) -> None:
    child = leaf & (LANES - 1)
    for shift in range(0, LEAF, STRIP):
        panel = leaf * PANELS + (shift >> 4)
        rows = wanted_rows(job, tree, leaf) >> shift & low_bits(STRIP)
        seats, count = sieve.visitors[child], sieve.counts[child] if rows else 0
        for stage in range(len(codes.ends) - 1):
            if not count:
                break
            count = _stage(job, tree, work, codes, queries, sieve, panel, rows, stage, seats, count)
            seats = sieve.left
        for number in range(count):
            seat, within, sure = np.int64(sieve.left[number]), 0, 0
            probe = work.probes[seat]
            for lane in range(0, STRIP, LANES):
                values = load(sieve.values, number * STRIP + lane)
                store(work.values, shift + lane, values)
                within |= at_most(values, splat(probe["outer"])) << lane
                if not shrinks(job):
                    sure |= below(values, splat(probe["inner"])) << lane
            if within & rows:
                sure, maybe = (sure & rows) << shift, (within & ~sure & rows) << shift
                visit(job, tree, work, seat, points[seat], leaf, sure, maybe)


@kernel
def scan(
    job: Any,
    tree: Tree,
    work: Work,
    codes: Codes,
    queries: Coded,
    sieve: Sieve,
    points: np.ndarray,
    numbers: np.ndarray,
) -> None:
    """Run `job` for `points`, one in each seat, which are its queries `numbers`."""
    leaves = -(-tree.size // LEAF)
    for seat in range(len(points)):
        work.probes[seat]["query"] = numbers[seat]
        aim_coded(tree, np.float64(queries.norms[seat]), len(codes.ends) - 1, work.probes[seat])
        begin(job, tree, work, seat)
    for late in range(0 if shrinks(job) else 1, 2):
        for node in range(len(sieve.early)):
            for child in range(LANES):
                sieve.counts[child] = 0
            for seat in range(len(points)):
                children = np.int64(sieve.early[node, seat])
                if late:
                    children ^= low_bits(min(leaves - node * LANES, LANES))
                if late and len(tree.boxes):
                    near = _box_values(tree, queries, seat, node)
                    children &= at_most(near, splat(work.probes[seat]["outer"]))
                    children &= wanted_children(job, tree, work, seat, node, near)
                while children:
                    child = first_bit(children)
                    children = drop_first_bit(children)
                    sieve.visitors[np.uint64(child), np.uint64(sieve.counts[child])] = seat
                    sieve.counts[child] += 1
            for child in range(LANES):
                if sieve.counts[child]:
                    leaf = node * LANES + child
                    _visit_leaf(job, tree, work, codes, queries, sieve, points, leaf)
    for seat in range(len(points)):
        finish(job, tree, work, seat, points[seat])
