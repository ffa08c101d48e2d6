"""Running a job by the staged scan: near queries share a batch, and batches go to threads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pdd_stream.kernels.lanes import LANES
from pdd_stream.kernels.margins import PROBE
from pdd_stream.kernels.traversals import stages
from pdd_stream.kernels.tree import LEAF
from pdd_stream.runtime.threads import Threads, slices
from pdd_stream.search.scratch import filter_buffer_bytes, new_filter_buffer, new_work
from pdd_stream.store.arrays import frozen
from pdd_stream.store.wide.coded import CODING_BYTES, CodedRows, code_points, nearby_order
from pdd_stream.store.wide.frames import NO_DIVISORS

MOST_QUERY_SLOTS = 512
# Where nothing prunes, every query is read for every strip, so all must stay in the cache.
MOST_PLAIN_VALUES = 100_000
# Products in one call if nothing prunes. Ctrl-C waits for the call, so this is half a second's.
PRODUCTS_PER_CALL = 4 * 10**10
# Less work than this is not worth waking a thread for.
PRODUCTS_PER_THREAD = 10**7
# For each query that is being put in order: its leading axes, and the sort's keys.
ORDERING_BYTES = 100
# A query first visits the nearest leaves, with this many rows for each that it needs.
EARLY_ROWS_PER_K, LEAST_EARLY, MOST_EARLY = 3, 3, 64


def run_staged(
    coded: CodedRows,
    points: np.ndarray,
    make_job: Callable[[int], Any],
    query_slot_bytes: int,
    k: int,
    threads: Threads,
    memory: int,
) -> None:
    """As `Searcher.run`."""
    tree, codes, frame = coded
    width, nodes = len(tree.origin), -(-tree.size // (LEAF * LANES))
    query_slot_bytes += (8 + CODING_BYTES) * width + PROBE.itemsize + filter_buffer_bytes(nodes)
    affordable = max(memory // query_slot_bytes, 1)
    if affordable < threads.count:
        threads = Threads(affordable)
    products = tree.size * width
    most = min(affordable // threads.count, MOST_QUERY_SLOTS, PRODUCTS_PER_CALL // products + 1)
    if frame.axes is None:
        most = min(most, max(MOST_PLAIN_VALUES // width, LEAF), MOST_QUERY_SLOTS // 2)
    early = min(EARLY_ROWS_PER_K * k // LEAF + LEAST_EARLY, MOST_EARLY)

    def search(numbers: np.ndarray) -> None:
        query_slots, batch = len(numbers), frozen(np.ascontiguousarray(points[numbers], np.float64))
        queries = code_points(frame, batch, NO_DIVISORS, np.arange(query_slots))
        buffer = new_filter_buffer(query_slots, nodes)
        if k and len(tree.boxes):
            ranking = np.empty(early, np.int64), np.empty(early, np.float32)
            stages.choose_early(codes, queries, buffer, *ranking)
        stages.scan(
            make_job(query_slots),
            tree,
            new_work(query_slots, 0),
            codes,
            queries,
            buffer,
            batch,
            numbers,
        )

    for chunk in slices(len(points), max(memory // (4 * ORDERING_BYTES), most)):
        numbers = np.arange(chunk.start, chunk.stop)
        batches = -(-len(numbers) // (most * threads.count)) * threads.count
        query_slots = min(max(-(-len(numbers) // batches), PRODUCTS_PER_THREAD // products), most)
        if len(tree.boxes) and len(numbers) > max(query_slots, LEAF) and _kernels_can_read(points):
            numbers = numbers[nearby_order(frame, points[chunk], NO_DIVISORS, threads)]
        threads.map(search, [numbers[part] for part in slices(len(numbers), query_slots)])


def _kernels_can_read(points: np.ndarray) -> bool:
    return points.flags.c_contiguous and points.dtype in (np.float32, np.float64)
