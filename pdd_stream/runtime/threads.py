"""Threads for kernels that release the GIL.

Numba's own `parallel=True` aborts under dask's threads and after fork, so the pool is ours.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, wait
from typing import Any, TypeVar

from pdd_stream.runtime.allocator import return_freed_memory
from pdd_stream.runtime.cores import available_cores
from pdd_stream.runtime.errors import whole_number
from pdd_stream.runtime.pools import shared_pool

Item = TypeVar("Item")
Result = TypeVar("Result")


class Threads:
    """A number of threads, the caller's among them. Setting `stop` abandons their work."""

    def __init__(self, count: int | None = None, stop: threading.Event | None = None) -> None:
        self.count = available_cores() if count is None else whole_number("threads", count)
        self.stop = stop

    def check(self) -> None:
        """Between two pieces of work: tidy up, and raise if the rest has been abandoned."""
        return_freed_memory()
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
