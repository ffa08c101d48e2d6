"""Running work on threads, with results in the order in which it was asked for.

The kernels release the GIL, so plain threads keep every core busy. Numba's `parallel=True` is not
used, because it aborts the process under dask's threads and after a fork.

There are two ways to share work. `Threads.map` spreads small pieces of one computation, such as
batches of queries. `map_tasks` runs tasks, which each hold a block of rows in memory, and which
could as well be sent to a cluster.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from threadpoolctl import ThreadpoolController

from pdd_stream.runtime.allocator import return_freed_memory, return_threads_memory
from pdd_stream.runtime.parameters import whole_number

Item = TypeVar("Item")
Result = TypeVar("Result")

# A task is a module-level function that takes `Threads` and then arguments that can be pickled.
# It keeps no state and may be run twice, so losing a dask worker costs only time.
Task = Callable[..., Any]

# Ctrl-C cannot end a wait without a timeout on Windows, nor anywhere once Polars is imported.
WAKE_SECONDS = 0.1
MAX_SHARED_THREADS = 512

# Hold this around `ast.literal_eval` and `np.load`, which calls it. Before Python 3.11.8, two
# threads that parse at once can raise a SystemError (CPython's gh-106905).
PYTHON_PARSER = threading.RLock()

_this_thread = threading.local()


class Threads:
    """A number of threads to work with, including the caller's. The default is one per core."""

    def __init__(self, count: int | None = None) -> None:
        if count is None:
            from dask.system import CPU_COUNT  # not at the top, since opening a table needs no dask

            count = CPU_COUNT
        self.count = whole_number("threads", count)

    def check(self) -> None:
        """Return freed memory to the system, and raise if this thread's work was cancelled.

        Call this between two pieces of a long computation.
        """
        return_freed_memory()
        token = getattr(_this_thread, "token", None)
        if token is not None and token.is_cancelled:
            raise CancelledError

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Return `work(item)` for each item, in order. An error or Ctrl-C drops the rest."""
        results: list[Any] = [None] * len(items)
        waiting = iter(range(len(items)))

        def drop_rest() -> None:
            for _ in waiting:
                pass

        def take_items() -> None:
            try:
                for number in waiting:
                    # The first items start together, and checking would make their threads queue.
                    if number >= self.count:
                        self.check()
                    results[number] = work(items[number])
            finally:
                drop_rest()

        self.check()
        token = CancelToken()
        helpers: list[Call] = []
        try:
            for _ in range(min(self.count, len(items)) - 1):
                helpers.append(shared_pool().submit(token.run, take_items))
            take_items()
            _cancel_or_wait(helpers)
        except BaseException:
            token.cancel()
            drop_rest()
            _cancel_or_wait(helpers)
            raise
        for helper in helpers:
            helper.result()
        return results

    def split(self, total: int, min_size: int, max_size: int) -> list[slice]:
        """Cut `range(total)` into a few slices for each thread, of `min_size` to `max_size`."""
        pieces = 1 if self.count == 1 else 4 * self.count
        return slices(total, min(max(-(-total // pieces), min_size), max_size))


def slices(total: int, size: int) -> list[slice]:
    """Cut `range(total)` into consecutive slices of `size`."""
    size = max(size, 1)
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def map_tasks(
    threads: Threads, task: Task, calls: Iterable[tuple[Any, ...]], at_once: int
) -> Iterator[Any]:
    """Yield `task(threads, *call)` for each call, in order.

    At most `at_once` tasks run at a time, and they divide the threads between them.
    """
    at_once = min(at_once, threads.count)
    if at_once == 1:
        for call in calls:
            yield run_task(threads, task, call)
        return
    token, share = CancelToken(), Threads(threads.count // at_once)
    running: deque[Call] = deque()
    with Pool(at_once) as pool:
        try:
            for call in calls:
                running.append(pool.submit(token.run, run_task, share, task, call))
                # Calls in reserve keep the threads busy while an earlier, slower one finishes.
                if len(running) >= 2 * at_once:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            token.cancel()


def run_task(threads: Threads, task: Task, call: tuple[Any, ...]) -> Any:
    """Run one task, checking for cancellation and returning freed memory before and after."""
    threads.check()
    result = task(threads, *call)
    threads.check()
    return result


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep NumPy's linear algebra on the calling thread, so that `threads` means what it says."""
    lock, controller = _blas_control()
    # The limit is the whole process's, so threads take turns at setting and restoring it.
    with lock, controller.limit(limits=1, user_api="blas"):
        yield


@cache
def _blas_control() -> tuple[threading.RLock, ThreadpoolController]:
    return threading.RLock(), ThreadpoolController()


class CancelToken:
    """Cancels work that runs on other threads, and any work that those have handed on in turn.

    The work finds out at its next `Threads.check`.
    """

    def __init__(self) -> None:
        self._parent: CancelToken | None = getattr(_this_thread, "token", None)
        self._cancelled = False

    def cancel(self) -> None:
        self._cancelled = True

    @property
    def is_cancelled(self) -> bool:
        return self._cancelled or (self._parent is not None and self._parent.is_cancelled)

    def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Call `work` on this thread, under this token."""
        previous = getattr(_this_thread, "token", None)
        _this_thread.token = self
        try:
            return work(*arguments)
        finally:
            _this_thread.token = previous


class Call:
    """A call submitted to a `Pool`. It is like a future, but only one thread may wait for it."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work: Callable[[], Any] | None = work
        self._result: Any = None
        self._error: BaseException | None = None
        # Whether it runs or is cancelled is settled by one `setdefault`, which neither another
        # thread nor Ctrl-C can interrupt.
        self._state: dict[str, bool] = {}
        self._ended = False
        self._held_until_end = threading.Lock()
        self._held_until_end.acquire()

    @property
    def is_done(self) -> bool:
        return self._ended or self._state.get("cancelled", False)

    def run(self) -> None:
        try:
            if not self._state.setdefault("cancelled", False) and self._work:
                self._result = self._work()
        except BaseException as error:
            self._error = error
        self._work, self._ended = None, True
        self._held_until_end.release()

    def cancel(self) -> bool:
        """Cancel the call unless it has begun, and return whether it is cancelled."""
        cancelled = self._state.setdefault("cancelled", True)
        if cancelled:
            # It stays queued until a thread is free, and must not keep its arrays that long.
            self._work = None
        return cancelled

    def ends_within(self, seconds: float) -> bool:
        return self.is_done or self._held_until_end.acquire(timeout=seconds)

    def wait(self) -> None:
        while not self.ends_within(WAKE_SECONDS):
            pass

    def result(self) -> Any:
        """Wait for the call, and return or raise what it did. A cancelled call returns None."""
        self.wait()
        if self._error is not None:
            raise self._error
        return self._result


def _cancel_or_wait(calls: list[Call]) -> None:
    """Cancel the calls that have not begun, and then wait for the others."""
    for call in [call for call in calls if not call.cancel()]:
        call.wait()


class Pool:
    """Up to `max_threads` threads, and never more than there have been unfinished calls at once.

    `ThreadPoolExecutor` will not do. Once the main thread has ended it refuses work, and cannot
    even be imported. Its cancelled calls keep their arrays, and each can make it start another
    thread; both break the memory budget.
    """

    def __init__(self, max_threads: int) -> None:
        self._max_threads = max_threads
        self._lock = threading.Lock()
        self._calls: SimpleQueue[Call | None] = SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._unfinished: set[Call] = set()

    def submit(self, work: Callable[..., Any], *arguments: Any) -> Call:
        """Queue `work(*arguments)`. If the system allows no thread at all, run it here."""
        call = Call(partial(work, *arguments))
        with self._lock:
            # A call is done before its thread removes it, and a cancelled one long before.
            self._unfinished -= {other for other in self._unfinished.copy() if other.is_done}
            if len(self._threads) < min(len(self._unfinished) + 1, self._max_threads):
                self._start_thread()
            if self._threads:
                self._unfinished.add(call)
                self._calls.put(call)
                return call
        call.run()
        return call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Cancel the calls that have not begun, and wait for the others."""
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
            call.run()
            self._unfinished.discard(call)
            del call  # or its arrays would stay for as long as this thread is idle
            return_threads_memory()
        self._calls.put(None)  # tells the next thread to end


def shared_pool() -> Pool:
    """Return the process's pool. A forked child inherits no threads, and so gets its own."""
    return _pool_of(os.getpid())


@lru_cache(maxsize=1)
def _pool_of(process_id: int) -> Pool:
    return Pool(MAX_SHARED_THREADS)


# A forked child must not inherit a lock that another thread holds.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_blas_control.cache_clear)
    os.register_at_fork(
        before=PYTHON_PARSER.acquire,
        after_in_parent=PYTHON_PARSER.release,
        after_in_child=PYTHON_PARSER.release,
    )
