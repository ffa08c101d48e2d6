"""Pools of threads.

The standard library's pool refuses work once the main thread has ended, and starts a thread too
many whenever a call is cancelled before an idle one wakes.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache
from queue import SimpleQueue
from typing import Any, Self

from pdd_stream.runtime.host.allocator import return_threads_memory

Job = tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]


class Pool:
    """Up to `most` threads, and never more than there have been unfinished calls at once."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._lock = threading.Lock()
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._unfinished: set[Future[Any]] = set()

    def submit(self, work: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            # A future is done a moment before its callback has struck it off.
            busy = sum(not one.done() for one in self._unfinished.copy())
            if len(self._threads) < min(busy + 1, self._most):
                self._start_thread()
            self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        if self._threads:
            self._jobs.put((future, work, arguments))
        else:
            _carry_out(future, work, arguments)
        return future

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Drop the calls that have not begun, and wait for the others."""
        for future in self._unfinished.copy():
            future.cancel()
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _start_thread(self) -> None:
        # Whoever submits also waits, so an idle thread need not keep the process alive.
        thread = threading.Thread(target=self._serve, name="pdd_stream", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the system allows no more, so those we have must do
            return
        self._threads.append(thread)

    def _serve(self) -> None:
        while job := self._jobs.get():
            _carry_out(*job)
            del job  # or its arrays would stay for as long as this thread is idle
            return_threads_memory()


def shared_pool() -> Pool:
    """The process's pool. A forked child inherits none of its threads, and so gets its own."""
    return _pool_of(os.getpid())


@lru_cache(maxsize=1)
def _pool_of(process: int) -> Pool:
    return Pool(512)


def _carry_out(future: Future[Any], work: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)
