"""Pools of threads.

The standard library's pool refuses work once the main thread has ended, and starts a thread too
many whenever a call is cancelled before an idle one wakes. Its futures also take a tenth of a
millisecond when the cache is cold, as it is after each of a job's many short searches.
"""

import os
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from queue import SimpleQueue
from typing import Any, Self

from pdd_stream.runtime.host.allocator import return_threads_memory

# Ctrl-C cannot end a wait without a timeout on Windows, nor anywhere once Polars is imported.
WAKE_SECONDS = 0.1


class Call:
    """A call that is made or cancelled, whichever is asked first. One thread may wait for it."""

    def __init__(self, work: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._work: Callable[[], Any] | None = partial(work, *arguments)
        self._result: Any = None
        self._error: BaseException | None = None
        # `setdefault` settles this in one step, which neither a thread nor Ctrl-C can split.
        self._fate: dict[str, bool] = {}
        self._ended, self._ending = False, threading.Lock()
        self._ending.acquire()

    @property
    def is_over(self) -> bool:
        return self._ended or self._fate.get("cancelled", False)

    def make(self) -> None:
        try:
            if not self._fate.setdefault("cancelled", False) and self._work:
                self._result = self._work()
        except BaseException as error:
            self._error = error
        self._work, self._ended = None, True
        self._ending.release()

    def cancel(self) -> bool:
        """Call it off and let go of its arrays, unless it has begun. Return whether it is off."""
        if cancelled := self._fate.setdefault("cancelled", True):
            # It stays queued until a thread comes by, and on a busy machine many would pile up.
            self._work = None
        return cancelled

    def ends_within(self, seconds: float) -> bool:
        return self.is_over or self._ending.acquire(timeout=seconds)

    def wait(self) -> None:
        while not self.ends_within(WAKE_SECONDS):
            pass

    def result(self) -> Any:
        """Wait for it, and return or raise what it did. A cancelled one gives None."""
        self.wait()
        if self._error is not None:
            raise self._error
        return self._result


class Pool:
    """Up to `most` threads, and never more than there have been unfinished calls at once."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._lock = threading.Lock()
        self._calls: SimpleQueue[Call | None] = SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._unfinished: set[Call] = set()

    def submit(self, work: Callable[..., Any], *arguments: Any) -> Call:
        call = Call(work, arguments)
        with self._lock:
            # A call is over before a thread strikes it off, and a cancelled one long before.
            self._unfinished -= {one for one in self._unfinished.copy() if one.is_over}
            if len(self._threads) < min(len(self._unfinished) + 1, self._most):
                self._start_thread()
            if self._threads:
                self._unfinished.add(call)
                self._calls.put(call)
                return call
        call.make()
        return call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Drop the calls that have not begun, and wait for the others."""
        for call in self._unfinished.copy():
            call.cancel()
        self._calls.put(None)
        for thread in self._threads.copy():
            thread.join()

    def _start_thread(self) -> None:
        # Whoever submits also waits, so an idle thread need not keep the process alive.
        thread = threading.Thread(target=self._serve, name="pdd_stream", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the system allows no more, so those we have must do
            return
        self._threads.add(thread)

    def _serve(self) -> None:
        # Ctrl-C may have kept whoever started this thread from listing it.
        self._threads.add(threading.current_thread())
        while call := self._calls.get():
            call.make()
            self._unfinished.discard(call)
            del call  # or its arrays would stay for as long as this thread is idle
            return_threads_memory()
        self._calls.put(None)  # the sign to end, for the next thread


def shared_pool() -> Pool:
    """The process's pool. A forked child inherits none of its threads, and so gets its own."""
    return _pool_of(os.getpid())


@lru_cache(maxsize=1)
def _pool_of(process: int) -> Pool:
    return Pool(512)
