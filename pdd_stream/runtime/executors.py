"""Where tasks run: on local threads or on dask workers. Results come back in the order asked.

A task is a module-level function that takes `Threads` and then arguments that can be pickled.
It keeps no state and may be run twice, so a lost worker costs only time.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from pdd_stream.runtime.pools import Pool
from pdd_stream.runtime.threads import Errand, Threads

Task = Callable[..., Any]


class Executor(Protocol):
    def map(self, task: Task, calls: Iterable[tuple[Any, ...]], at_once: int) -> Iterator[Any]:
        """Yield `task(threads, *call)` for each call, running at most `at_once` in one process."""


class LocalExecutor:
    def __init__(self, threads: Threads) -> None:
        self.threads = threads

    def map(self, task: Task, calls: Iterable[tuple[Any, ...]], at_once: int) -> Iterator[Any]:
        at_once = min(at_once, self.threads.count)
        if at_once == 1:
            for call in calls:
                yield perform(task, self.threads, call)
            return
        errand, share = Errand(), Threads(self.threads.count // at_once)
        running: deque[Any] = deque()
        with Pool(at_once) as pool:
            try:
                for call in calls:
                    running.append(pool.submit(errand.run, perform, task, share, call))
                    # Calls in reserve keep the threads busy while an earlier, slower one finishes.
                    if len(running) >= 2 * at_once:
                        yield running.popleft().result()
                while running:
                    yield running.popleft().result()
            finally:
                errand.abandon()


def perform(task: Task, threads: Threads, call: tuple[Any, ...]) -> Any:
    threads.check()
    result = task(threads, *call)
    threads.check()
    return result


def perform_each(threads: Threads, task: Task, calls: list[tuple[Any, ...]]) -> list[Any]:
    """Several calls as one task."""
    return [perform(task, threads, call) for call in calls]
