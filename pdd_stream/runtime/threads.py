"""Threads for kernels that release the GIL.

Numba's own `parallel=True` aborts under dask's threads and after fork, so the pool is ours.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeVar

from pdd_stream.runtime.errors import whole_number

Item = TypeVar("Item")
Result = TypeVar("Result")


@cache
def shared_pool() -> ThreadPoolExecutor:
    """The process's pool. It starts a thread only when none is idle."""
    return ThreadPoolExecutor(max_workers=512, thread_name_prefix="pdd_stream")


# A forked child inherits the pool but none of its threads.
os.register_at_fork(after_in_child=shared_pool.cache_clear)


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Threads:
    """A number of threads, the caller's among them. Setting `stop` abandons their work."""

    def __init__(self, count: int | None = None, stop: threading.Event | None = None) -> None:
        self.count = available_cores() if count is None else whole_number("threads", count)
        self.stop = stop

    def check(self) -> None:
        """Raise if the work has been abandoned."""
        if self.stop is not None and self.stop.is_set():
            raise CancelledError

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Return `work(item)` for each item, in order. An error or Ctrl-C drops the rest."""
        results: list[Any] = [None] * len(items)
        waiting = iter(range(len(items)))

        def take_turns() -> None:
            try:
                for number in waiting:
                    self.check()
                    results[number] = work(items[number])
            finally:
                for _ in waiting:
                    pass

        helpers = [shared_pool().submit(take_turns) for _ in range(min(self.count, len(items)) - 1)]
        try:
            take_turns()
        finally:
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)
        for helper in started:
            helper.result()
        return results

    def split(self, total: int, least: int, most: int) -> list[slice]:
        """Cut `total` items into slices of `least` to `most`, a few for each thread."""
        pieces = 1 if self.count == 1 else 4 * self.count
        return slices(total, min(max(-(-total // pieces), least), most))


def slices(total: int, size: int) -> list[slice]:
    """Cut `range(total)` into consecutive slices of `size`."""
    size = max(size, 1)
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]
