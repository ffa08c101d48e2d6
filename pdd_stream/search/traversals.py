"""Running a kernel job over many queries, on several threads and in bounded scratch memory.

A *job* says what to find, such as the nearest rows or those in a ball. A *traversal* says how the
rows are gone through: `walk` descends a tree of boxes, `scan` filters every leaf, and `scan_codes`
reads quantized rows in stages. Any job runs on any traversal. The scans serve a batch of queries
at once, and each query of a batch has a *query slot* in the job's scratch arrays.
"""

from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import numpy as np

from pdd_stream.kernels.lanes import LANES, STRIP
from pdd_stream.kernels.margins import PROBE, Work
from pdd_stream.kernels.traversals import stages, traversal
from pdd_stream.kernels.traversals.filters import TILE
from pdd_stream.kernels.tree import LEAF, Tree
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.search.quantize import (
    CODING_BYTES,
    NO_DIVISORS,
    CodedRows,
    encode_points,
    sort_by_leading_axes,
)
from pdd_stream.search.trees import aligned_empty, frozen

MAX_QUERY_SLOTS, MAX_CODED_QUERY_SLOTS = 40 * TILE, 512
# Ctrl-C waits for the kernel, so a call gets at most about half a second's work.
PRODUCTS_PER_CALL, CODED_PRODUCTS_PER_CALL = 5 * 10**9, 4 * 10**10
# Less work than this is not worth waking a thread for.
QUERIES_PER_THREAD, PRODUCTS_PER_THREAD, CODED_PRODUCTS_PER_THREAD = 32, 10**6, 10**7
# Without principal axes every query is read for every strip of codes, so all must stay in cache.
MAX_UNROTATED_VALUES = 100_000
# For each query that is being sorted: its leading axes, and the sort's keys.
SORTING_BYTES = 100
# A query first visits the nearest leaves of codes, with this many rows for each that it needs.
EARLY_ROWS_PER_K, MIN_EARLY_LEAVES, MAX_EARLY_LEAVES = 3, 3, 64
NO_POINTS, NO_SLOTS = frozen(np.empty((0, 0))), frozen(np.empty(0, np.int64))

# Makes the job of one thread, given its number of query slots.
JobMaker = Callable[[int], Any]


def walk(tree: Tree, points: np.ndarray, make_job: JobMaker, threads: Threads) -> None:
    """Walk the boxes for each point. A vector of slots stands for the tree's own rows."""
    width, count = len(tree.origin), min(threads.count, -(-len(points) // QUERIES_PER_THREAD))
    part_size = max(min(PRODUCTS_PER_CALL // (tree.size * width), 4096), 4)
    # Each part has a counter of the queries that have been taken, so that threads can share it.
    parts = [(part, np.zeros(1, np.int64)) for part in slices(len(points), part_size)]
    if count > 1:  # a thread that finds no part left joins those that may still be running
        parts += islice(cycle(parts[::-1]), count - (len(parts) < count))

    by_slot = points.ndim == 1
    slots = frozen(np.ascontiguousarray(points, np.int64)) if by_slot else NO_SLOTS
    # Whatever a thread does before its kernel keeps the others from starting theirs.
    idle = [(make_job(1), _new_work(1, width)) for _ in range(count)]

    def walk_part(shared: tuple[slice, np.ndarray]) -> None:
        part, taken = shared
        if taken[0] < part.stop - part.start:
            given = NO_POINTS if by_slot else _as_float64(points[part])
            job, work = idle.pop()
            turns = traversal.Turns(given, slots[part], part.start, 2 * count, taken)
            traversal.walk(job, tree, work, turns)
            idle.append((job, work))

    Threads(max(count, 1)).map(walk_part, parts)


def scan(
    tree: Tree, points: np.ndarray, make_job: JobMaker, threads: Threads, query_slots: int
) -> None:
    """Scan all the leaves for each point, in batches of at most `query_slots` for each thread."""
    width = len(tree.origin)
    products = tree.size * width
    query_slots = min(query_slots, MAX_QUERY_SLOTS, PRODUCTS_PER_CALL // products + TILE)
    query_slots = query_slots - query_slots % TILE if query_slots > TILE else query_slots
    rounds = -(-len(points) // (query_slots * threads.count))
    share = max(-(-len(points) // max(rounds * threads.count, 1)), 1)
    share = -(-max(share, PRODUCTS_PER_THREAD // products) // TILE) * TILE
    query_slots = min(query_slots, share, len(points))

    def scan_part(part: slice) -> None:
        work, queries = _new_work(query_slots, width), _as_float64(points[part])
        traversal.scan(make_job(query_slots), tree, work, queries, part.start)

    threads.map(scan_part, slices(len(points), share))


def scan_codes(
    coded: CodedRows,
    points: np.ndarray,
    make_job: JobMaker,
    query_slot_bytes: int,
    k: int,
    threads: Threads,
    memory: int,
) -> None:
    """Scan the codes for each point. Near points share a batch, since they need the same leaves."""
    tree, codes, frame = coded
    width, nodes = len(tree.origin), -(-tree.size // (LEAF * LANES))
    filter_bytes = 2 * nodes + 4 * (LANES + STRIP + 1)
    query_slot_bytes += (8 + CODING_BYTES) * width + PROBE.itemsize + filter_bytes
    affordable = max(memory // query_slot_bytes, 1)
    if affordable < threads.count:
        threads = Threads(affordable)
    products = tree.size * width
    max_slots = min(affordable // threads.count, MAX_CODED_QUERY_SLOTS)
    max_slots = min(max_slots, CODED_PRODUCTS_PER_CALL // products + 1)
    if frame.axes is None:
        max_slots = min(
            max_slots, max(MAX_UNROTATED_VALUES // width, LEAF), MAX_CODED_QUERY_SLOTS // 2
        )
    early = min(EARLY_ROWS_PER_K * k // LEAF + MIN_EARLY_LEAVES, MAX_EARLY_LEAVES)

    def search(numbers: np.ndarray) -> None:
        query_slots, batch = len(numbers), _as_float64(points[numbers])
        queries = encode_points(frame, batch, NO_DIVISORS, np.arange(query_slots))
        buffer = _new_filter_buffer(query_slots, nodes)
        if k and len(tree.boxes):
            ranking = np.empty(early, np.int64), np.empty(early, np.float32)
            stages.choose_early(codes, queries, buffer, *ranking)
        job, work = make_job(query_slots), _new_work(query_slots, 0)
        stages.scan(job, tree, work, codes, queries, buffer, batch, numbers)

    for chunk in slices(len(points), max(memory // (4 * SORTING_BYTES), max_slots)):
        numbers = np.arange(chunk.start, chunk.stop)
        batches = -(-len(numbers) // (max_slots * threads.count)) * threads.count
        query_slots = max(-(-len(numbers) // batches), CODED_PRODUCTS_PER_THREAD // products)
        query_slots = min(query_slots, max_slots)
        if len(tree.boxes) and len(numbers) > max(query_slots, LEAF) and _kernels_can_read(points):
            numbers = numbers[sort_by_leading_axes(frame, points[chunk], NO_DIVISORS, threads)]
        threads.map(search, [numbers[part] for part in slices(len(numbers), query_slots)])


def _kernels_can_read(points: np.ndarray) -> bool:
    return points.flags.c_contiguous and points.dtype in (np.float32, np.float64)


def _as_float64(points: np.ndarray) -> np.ndarray:
    """Only a part of the queries is float64 at a time, so a job sees it through an offset."""
    return frozen(np.ascontiguousarray(points, np.float64))


def _new_work(query_slots: int, width: int) -> Work:
    depth = 8  # 16**8 leaves are more than a partition can hold
    return Work(
        np.empty(query_slots, PROBE),
        np.empty((query_slots, width), np.float32),
        aligned_empty((TILE, LEAF)),
        np.empty((query_slots + TILE) * width, np.float32),
        np.empty((depth, LANES), np.float32),
        np.empty((depth, 3), np.int64),
        np.empty(width),
    )


def _new_filter_buffer(query_slots: int, nodes: int) -> stages.FilterBuffer:
    return stages.FilterBuffer(
        np.zeros((nodes, query_slots), np.uint16),
        np.empty((LANES, query_slots), np.int32),
        np.empty(LANES, np.int64),
        np.empty(query_slots, np.int32),
        aligned_empty((query_slots, STRIP)),
        aligned_empty((stages.GROUP, STRIP)),
    )
