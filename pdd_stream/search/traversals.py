"""Running a kernel job over many queries, on several threads and in bounded scratch memory.

A *job* says what to find, such as the nearest rows or those in a ball. A *traversal* says how the
rows are gone through: by walking down a tree of boxes, by scanning every leaf, or by scanning the
codes of quantized rows in stages. Any job runs on any traversal. The scans serve a batch of
queries at once, and each query of a batch has a *query slot* in the job's scratch arrays.
"""

from collections.abc import Callable
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.kernels.lanes import LANES, STRIP
from pdd_stream.kernels.margins import PROBE, Work
from pdd_stream.kernels.traversals import stages, traversal
from pdd_stream.kernels.traversals.filters import TILE
from pdd_stream.kernels.tree import LEAF, Tree
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.search.quantize import CODING_BYTES, CodedRows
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


class Traversal(NamedTuple):
    """A tree that is ready for jobs. `memory` bounds the scratch space of all the threads.

    The tree of `coded` rows has slots of its own, and its `row_of` gives those of the index.
    """

    tree: Tree
    coded: CodedRows | None
    threads: Threads
    memory: int

    def run(self, points: np.ndarray, make_job: JobMaker, job_bytes: int = 0, k: int = 0) -> None:
        """Run a job for each point. A walk also takes slots, which stand for the tree's own rows.

        The job's scratch arrays take `job_bytes` for each query slot. If the job narrows its
        search as it goes, `k` is the number of rows that it must see before it can.
        """
        tree, width = self.tree, len(self.tree.origin)
        query_bytes = 16 * width
        if self.coded is not None:
            filter_bytes = 2 * _count_nodes(tree) + 4 * (LANES + STRIP + 1)
            query_bytes = (8 + CODING_BYTES) * width + filter_bytes
        affordable = max(self.memory // (job_bytes + query_bytes + PROBE.itemsize), 1)
        threads = self.threads if self.threads.count <= affordable else Threads(affordable)
        max_slots = affordable // threads.count
        if self.coded is not None:
            _scan_codes(self.coded, points, make_job, threads, max_slots, k, self.memory)
        elif len(tree.boxes):
            _walk(tree, points, make_job, threads)
        else:
            _scan(tree, points, make_job, threads, max_slots)


def _walk(tree: Tree, points: np.ndarray, make_job: JobMaker, threads: Threads) -> None:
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
            given = NO_POINTS if by_slot else as_float64(points[part])
            job, work = idle.pop()
            turns = traversal.Turns(given, slots[part], part.start, 2 * count, taken)
            traversal.walk(job, tree, work, turns)
            idle.append((job, work))

    Threads(max(count, 1)).map(walk_part, parts)


def _scan(
    tree: Tree, points: np.ndarray, make_job: JobMaker, threads: Threads, max_slots: int
) -> None:
    width = len(tree.origin)
    products = tree.size * width
    max_slots = min(max_slots, MAX_QUERY_SLOTS, PRODUCTS_PER_CALL // products + TILE)
    if max_slots > TILE:
        max_slots -= max_slots % TILE
    share = _size_batches(len(points), max_slots, threads, PRODUCTS_PER_THREAD // products)
    share = -(-share // TILE) * TILE
    query_slots = min(max_slots, share, len(points))

    def scan_part(part: slice) -> None:
        work, queries = _new_work(query_slots, width), as_float64(points[part])
        traversal.scan(make_job(query_slots), tree, work, queries, part.start)

    threads.map(scan_part, slices(len(points), share))


def _scan_codes(
    coded: CodedRows,
    points: np.ndarray,
    make_job: JobMaker,
    threads: Threads,
    max_slots: int,
    k: int,
    memory: int,
) -> None:
    """Scan the codes for each point. Near points share a batch, since they need the same leaves."""
    tree, codes, frame = coded
    width = len(tree.origin)
    products = tree.size * width
    max_slots = min(max_slots, MAX_CODED_QUERY_SLOTS, CODED_PRODUCTS_PER_CALL // products + 1)
    if frame.axes is None:
        max_cached = max(MAX_UNROTATED_VALUES // width, LEAF)
        max_slots = min(max_slots, max_cached, MAX_CODED_QUERY_SLOTS // 2)
    early = min(EARLY_ROWS_PER_K * k // LEAF + MIN_EARLY_LEAVES, MAX_EARLY_LEAVES)

    def search(numbers: np.ndarray) -> None:
        query_slots, batch = len(numbers), as_float64(points[numbers])
        queries = frame.encode(batch, np.arange(query_slots))
        buffer = _new_filter_buffer(query_slots, _count_nodes(tree))
        if k and len(tree.boxes):
            ranking = np.empty(early, np.int64), np.empty(early, np.float32)
            stages.choose_early(codes, queries, buffer, *ranking)
        job, work = make_job(query_slots), _new_work(query_slots, 0)
        stages.scan(job, tree, work, codes, queries, buffer, batch, numbers)

    can_sort = points.flags.c_contiguous and points.dtype in (np.float32, np.float64)
    for chunk in slices(len(points), max(memory // (4 * SORTING_BYTES), max_slots)):
        numbers = np.arange(chunk.start, chunk.stop)
        size = _size_batches(
            len(numbers), max_slots, threads, CODED_PRODUCTS_PER_THREAD // products
        )
        size = min(size, max_slots)
        if len(tree.boxes) and len(numbers) > max(size, LEAF) and can_sort:
            numbers = numbers[frame.sort(points[chunk], threads)]
        threads.map(search, [numbers[part] for part in slices(len(numbers), size)])


def _size_batches(count: int, max_size: int, threads: Threads, min_size: int) -> int:
    """Return a size that gives each thread the same number of batches. `min_size` comes first."""
    batches = -(-count // (max_size * threads.count)) * threads.count
    return max(-(-count // max(batches, 1)), min_size, 1)


def as_float64(values: np.ndarray) -> np.ndarray:
    """Return queries, or numbers that belong to them, as the kernels read them."""
    return frozen(np.ascontiguousarray(values, np.float64))


def _count_nodes(tree: Tree) -> int:
    return -(-tree.size // (LEAF * LANES))


def _new_work(query_slots: int, width: int) -> Work:
    depth = 8  # 16**8 leaves are more than an index can hold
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
