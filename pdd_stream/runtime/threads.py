"""Threads for kernels that release the GIL.

Numba's own `parallel=True` aborts under dask's threads and after fork, so the pool is ours.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, TypeVar

from pdd_stream.runtime.errors import whole_number
from pdd_stream.runtime.host.allocator import return_freed_memory
from pdd_stream.runtime.host.cores import available_cores
from pdd_stream.runtime.pools import Call, shared_pool

Item = TypeVar("Item")
Result = TypeVar("Result")


_this_thread = threading.local()


class Errand:
    """Work handed to other threads. Abandoning it also abandons whatever those hand on."""

    def __init__(self) -> None:
        self._outer: Errand | None = getattr(_this_thread, "errand", None)
        self._given_up = False

    def abandon(self) -> None:
        self._given_up = True

    @property
    def is_abandoned(self) -> bool:
        return self._given_up or (self._outer is not None and self._outer.is_abandoned)

    def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        before, _this_thread.errand = getattr(_this_thread, "errand", None), self
        try:
            return work(*arguments)
        finally:
            _this_thread.errand = before


@contextmanager
def meanwhile(chore: Callable[[], object]) -> Iterator[None]:
    """Do a chore on this thread while others start on the block's first shared `map`, or last."""
    before, chores = getattr(_this_thread, "chores", []), [chore]
    _this_thread.chores = chores
    try:
        yield
        _do_chores()
    finally:
        _this_thread.chores = before


def _do_chores() -> None:
    while chores := getattr(_this_thread, "chores", None):
        chores.pop()()


class Threads:
    """A number of threads, the caller's among them."""

    def __init__(self, count: int | None = None) -> None:
        self.count = available_cores() if count is None else whole_number("threads", count)

    def check(self) -> None:
        """Between two pieces of work: tidy up, and raise if the rest has been abandoned."""
        return_freed_memory()
        if (errand := getattr(_this_thread, "errand", None)) and errand.is_abandoned:
            raise CancelledError

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Return `work(item)` for each item, in order. An error or Ctrl-C drops the rest."""
        results: list[Any] = [None] * len(items)
        waiting = iter(range(len(items)))

        def drop_rest() -> None:
            for _ in waiting:
                pass

        def take_turns() -> None:
            try:
                for number in waiting:
                    # The first turns start together, and checking would make them queue.
                    if number >= self.count:
                        self.check()
                    results[number] = work(items[number])
            finally:
                drop_rest()

        self.check()
        errand, helpers = Errand(), list[Call]()
        try:
            for _ in range(min(self.count, len(items)) - 1):
                helpers.append(shared_pool().submit(errand.run, take_turns))
            if helpers:
                _do_chores()
            take_turns()
            _dismiss(helpers)
        except BaseException:
            errand.abandon()
            drop_rest()
            _dismiss(helpers)
            raise
        for helper in helpers:
            helper.result()
        return results

    def split(self, total: int, least: int, most: int) -> list[slice]:
        """Cut `total` items into slices of `least` to `most`, a few for each thread."""
        pieces = 1 if self.count == 1 else 4 * self.count
        return slices(total, min(max(-(-total // pieces), least), most))


def _dismiss(helpers: list[Call]) -> None:
    """Call off the helpers that have not begun, and wait for the others."""
    for helper in [helper for helper in helpers if not helper.cancel()]:
        helper.wait()


def slices(total: int, size: int) -> list[slice]:
    """Cut `range(total)` into consecutive slices of `size`."""
    size = max(size, 1)
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]
