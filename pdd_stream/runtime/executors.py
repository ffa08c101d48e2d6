"""Where tasks run: on local threads or on dask workers. Results come back in the order asked.

A task is a module-level function that takes `Threads` and then arguments that can be pickled.
It keeps no state and may be run twice, so a lost worker costs only time.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from pdd_stream.runtime.allocator import prompt_freeing
from pdd_stream.runtime.errors import InputError, optional_module
from pdd_stream.runtime.threads import Threads

Task = Callable[..., Any]
WORKER_WAIT_SECONDS = 60


class Executor(Protocol):
    def map(self, task: Task, calls: Iterable[tuple[Any, ...]], lanes: int) -> Iterator[Any]:
        """Yield `task(threads, *call)` for each call, running at most `lanes` in one process."""


class LocalExecutor:
    def __init__(self, threads: Threads) -> None:
        self.threads = threads

    def map(self, task: Task, calls: Iterable[tuple[Any, ...]], lanes: int) -> Iterator[Any]:
        lanes = min(lanes, self.threads.count)
        if lanes == 1:
            for call in calls:
                yield task(self.threads, *call)
            return
        share = Threads(self.threads.count // lanes, threading.Event())
        pool = ThreadPoolExecutor(lanes, thread_name_prefix="pdd_stream-lane")
        running: deque[Any] = deque()
        try:
            for call in calls:
                running.append(pool.submit(task, share, *call))
                # Calls beyond the lanes keep them busy while an earlier, slower one finishes.
                if len(running) >= 2 * lanes:
                    yield _first_result(running)
            while running:
                yield _first_result(running)
        finally:
            assert share.stop is not None
            share.stop.set()
            pool.shutdown(cancel_futures=True)


class DaskExecutor:
    """Runs tasks on a dask.distributed client whose workers share our file system."""

    def __init__(self, client: Any, memory: int) -> None:
        distributed = optional_module("distributed", "cluster", "Running on a cluster")
        if not isinstance(client, distributed.Client):
            raise InputError(f"client must be a dask.distributed Client, not {client!r}.")
        try:
            client.wait_for_workers(1, timeout=WORKER_WAIT_SECONDS)
        except TimeoutError:
            raise InputError("The dask scheduler has no workers; start some first.") from None
        self.client, self.memory = client, memory

    def check_visible(self, paths: Iterable[str | Path]) -> None:
        """Refuse paths that some worker cannot see."""
        for worker, hidden in self.client.run(_missing, [str(path) for path in paths]).items():
            if hidden:
                raise InputError(
                    f"The dask worker {worker} cannot see {hidden[0]}; keep the input and the "
                    "workdir on a file system that all workers share."
                )

    def map(self, task: Task, calls: Iterable[tuple[Any, ...]], lanes: int) -> Iterator[Any]:
        window = 3 * max(sum(self.client.nthreads().values()), 1)
        running: deque[Any] = deque()
        try:
            for call in calls:
                # Wrapped, so that dask does not search the arguments for tasks of its own.
                running.append(
                    self.client.submit(_Call(task, call, lanes, self.memory), pure=False)
                )
                if len(running) >= window:
                    yield _first_result(running)
            while running:
                yield _first_result(running)
        finally:
            if running:
                self.client.cancel(list(running))


class _Call:
    def __init__(self, task: Task, call: tuple[Any, ...], lanes: int, memory: int) -> None:
        self.task, self.call, self.lanes, self.memory = task, call, lanes, memory
        self.__name__ = task.__name__

    def __call__(self) -> Any:
        # However many threads a worker has, its budget pays for only so many tasks at once.
        gate = _worker_gates.setdefault(self.lanes, threading.Semaphore(self.lanes))
        with gate, prompt_freeing(self.memory):
            return self.task(Threads(1), *self.call)


_worker_gates: dict[int, threading.Semaphore] = {}


def _first_result(running: deque[Any]) -> Any:
    result = running[0].result()
    running.popleft()
    return result


def _missing(paths: list[str]) -> list[str]:
    return [path for path in paths if not Path(path).exists()]
