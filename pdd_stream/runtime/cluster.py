"""Running tasks on dask workers, and noticing when the cluster is no longer there."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pdd_stream.runtime.allocator import prompt_freeing, reusing_freed_memory
from pdd_stream.runtime.errors import InputError, optional_module
from pdd_stream.runtime.parallel import Task, Threads, run_task, shared_pool
from pdd_stream.runtime.paths import as_path, exists
from pdd_stream.runtime.progress import Progress

# How long to wait for a first worker, for a lost one's replacement, and for the scheduler's answer.
WORKER_WAIT_SECONDS, REPLACEMENT_SECONDS, ANSWER_SECONDS = 60, 30, 30
POLL_SECONDS, CLOSING_SECONDS = 1.0, 5
LOGS = ("distributed", "distributed.client")
RESUME = "run again, which resumes if a workdir was named"


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """Yield a client of the scheduler at `address`, or None if there is no address."""
    if address is None:
        yield None
        return
    distributed = optional_module("distributed", "cluster", "Using a scheduler")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No dask scheduler answers at {address!r}; check that it is running, and give its "
            "address as tcp://HOST:PORT."
        ) from error
    # A lost scheduler is reported in one line, to which dask would add its tracebacks.
    levels = {name: logging.getLogger(name).level for name in LOGS}
    for name in LOGS:
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    try:
        yield client
    finally:
        with suppress(OSError):
            client.close(timeout=CLOSING_SECONDS)
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)


class Cluster:
    """Runs tasks on a dask.distributed client whose workers share our file system."""

    def __init__(self, client: Any, memory: int, progress: Progress) -> None:
        self._distributed = optional_module("distributed", "cluster", "Running on a cluster")
        if not isinstance(client, self._distributed.Client):
            raise InputError(f"client must be a dask.distributed Client, not {client!r}.")
        self.client, self.memory, self.progress = client, memory, progress
        self._wait_for_workers(WORKER_WAIT_SECONDS)

    def check_visible(self, paths: Iterable[str | Path]) -> None:
        """Refuse paths that some worker cannot see."""
        self._wait_for_workers(WORKER_WAIT_SECONDS)
        with self._explaining_failure():
            answers = self.client.run(_find_missing, list(map(as_path, paths)))
        for worker, hidden in answers.items():
            if hidden:
                raise InputError(
                    f"The dask worker {worker} cannot see {hidden[0]}; keep the input and the "
                    "workdir on a file system that all workers share."
                )

    def map(self, task: Task, calls: Iterable[tuple[Any, ...]], at_once: int) -> Iterator[Any]:
        """Yield `task(threads, *call)` for each call, in order, `at_once` at most in a worker."""
        window = 3 * self._wait_for_workers(REPLACEMENT_SECONDS)
        running: deque[Any] = deque()
        try:
            for call in calls:
                # Wrapped, so that dask does not search the arguments for tasks of its own.
                wrapped = _WorkerCall(task, call, at_once, self.memory)
                with self._explaining_failure():
                    running.append(self.client.submit(wrapped, pure=False))
                if len(running) >= window:
                    yield self._first_result(running)
            while running:
                yield self._first_result(running)
        finally:
            if running:
                with suppress(InputError), self._explaining_failure():
                    self.client.cancel(list(running))

    def _first_result(self, running: deque[Any]) -> Any:
        # Dask's own timeout would cancel a slow transfer, and with it those that follow.
        fetching = shared_pool().submit(running[0].result)
        while not fetching.ends_within(POLL_SECONDS):
            self._wait_for_workers(REPLACEMENT_SECONDS)
        with self._explaining_failure():
            result, error = fetching.result()
        running.popleft()
        if error:
            raise error
        return result

    def _wait_for_workers(self, seconds: float) -> int:
        """Wait up to `seconds` for there to be workers, and return their number of threads."""
        deadline = request = None
        while True:
            with self._explaining_failure():
                count = sum(self.client.nthreads(callback_timeout=ANSWER_SECONDS).values())
            if count:
                return count
            if request is None or request.done():
                # An adaptive cluster starts a worker only while some task is waiting for one.
                with self._explaining_failure():
                    request = self.client.submit(int, pure=False)
            if deadline is None:
                deadline = time.monotonic() + seconds
                self.progress.say(f"Waiting up to {seconds:g} s for a dask worker.")
            if time.monotonic() >= deadline:
                raise InputError(f"The dask scheduler has no workers; start some and {RESUME}.")
            time.sleep(POLL_SECONDS / 10)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        """Say what has become of the cluster if a call to the client fails."""
        try:
            yield
        except self._distributed.KilledWorker as error:
            raise InputError(
                "One task ended several dask workers in turn, most likely at their memory limit; "
                f"raise that limit or lower memory, and {RESUME}."
            ) from error
        except Exception as error:
            if self.client.status == "running" and not isinstance(error, OSError | CancelledError):
                raise
            raise InputError(
                f"The dask scheduler has gone or does not answer; start it and {RESUME}."
            ) from error


class _WorkerCall:
    """A task with its arguments, which runs within the memory budget on a worker."""

    def __init__(self, task: Task, call: tuple[Any, ...], at_once: int, memory: int) -> None:
        self.task, self.call, self.at_once, self.memory = task, call, at_once, memory
        self.__name__ = task.__name__

    def __call__(self) -> tuple[Any, Exception | None]:
        """Return the result, or an error that, if raised, would pass for a network failure."""
        # However many threads a worker has, its budget pays for only so many tasks at once.
        gate = _worker_gates.setdefault(self.at_once, threading.Semaphore(self.at_once))
        with gate, prompt_freeing(self.memory), reusing_freed_memory(self.memory):
            try:
                return run_task(Threads(1), self.task, self.call), None
            except (InputError, OSError) as error:
                return None, error


_worker_gates: dict[int, threading.Semaphore] = {}


def _find_missing(paths: list[str]) -> list[str]:
    return [path for path in paths if not exists(path)]
