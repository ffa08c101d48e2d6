"""Running one step on the partitions of a store: the first half of every reduction."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.kernels.margins import SUM_ROUNDING
from pdd_stream.runtime.threads import Threads
from pdd_stream.search.searcher import Searcher
from pdd_stream.store.partition import distances_to_box
from pdd_stream.store.parts import Part
from pdd_stream.store.store import Store


class Visit(NamedTuple):
    part: int
    arguments: tuple[Any, ...]
    note: Any = None  # stays with the caller, who gets it back with the result


def sweep(
    store: Store, step: Callable[..., Any], visits: Iterable[Visit], positions: bool = False
) -> Iterator[tuple[Visit, Any]]:
    """Yield each visit, in order, with the result of `step(searcher, *arguments)` on its part.

    Visits are made only just before they run, so they can use bounds from earlier results.
    """
    sent: deque[Visit] = deque()
    run = store.run

    def calls() -> Iterator[tuple[int, tuple[Any, ...]]]:
        for visit in visits:
            part = store.parts[visit.part]
            if run.cluster is None:
                part.prefetch()
            sent.append(visit._replace(arguments=()))
            yield part.cost(positions), (part, store.plan.scratch_bytes, step, visit.arguments)

    for result in run.map(
        visit_partition, calls(), store.at_once, local=store.resident is not None
    ):
        yield sent.popleft(), result


def visit_partition(
    threads: Threads, part: Part, memory: int, step: Callable[..., Any], arguments: tuple[Any, ...]
) -> Any:
    return step(Searcher(part.load(threads), threads, memory), *arguments)


def reaching(store: Store, part: int, points: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """The numbers of the points that may have a row of the part within their `reach`."""
    box = store.parts[part].box
    return np.flatnonzero(
        (0 if box is None else distances_to_box(points, box, store.metric)) <= reach
    )


def ball_reach(radii: np.ndarray, limit: float) -> np.ndarray:
    return limit * (1 + SUM_ROUNDING) - radii


def query_visits(
    store: Store,
    points: np.ndarray,
    reach: np.ndarray,
    result_bytes: np.ndarray | int,
    arguments: Callable[[np.ndarray], tuple[Any, ...]],
) -> Iterator[Visit]:
    """Visits that take the points to the parts in their reach. The note is which points went.

    `arguments(which)` follow the points themselves. Each point's result takes `result_bytes`.
    """
    weights = np.broadcast_to(result_bytes + 8 * points.shape[1], len(points))
    for part in range(len(store.parts)):
        near = reaching(store, part, points, reach)
        pieces = np.cumsum(weights[near]) // store.plan.scratch_bytes
        for which in np.split(near, np.flatnonzero(np.diff(pieces)) + 1) if len(near) else ():
            yield Visit(part, (points[which], *arguments(which)), which)
