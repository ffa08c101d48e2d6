"""Running tasks on dask workers, and noticing when the cluster is no longer there."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pdd_stream.runtime.errors import InputError, optional_module
from pdd_stream.runtime.executors import Task, perform
from pdd_stream.runtime.host.allocator import prompt_freeing, reusing_freed_memory
from pdd_stream.runtime.pools import shared_pool
from pdd_stream.runtime.progress import Progress
from pdd_stream.runtime.threads import Threads

# How long to wait for a first worker, for a lost one's replacement, and for the scheduler's answer.
WORKER_WAIT_SECONDS, REPLACEMENT_SECONDS, ANSWER_SECONDS = 60, 30, 30
POLL_SECONDS = 1.0
GO_ON = "run again, which resumes if a workdir was named"


class DaskExecutor:
    """Runs tasks on a dask.distributed client whose workers share our file system."""

    def __init__(self, client: Any, memory: int, progress: Progress) -> None:
        self._distributed = optional_module("distributed", "cluster", "Running on a cluster")
        if not isinstance(client, self._distributed.Client):
            raise InputError(f"client must be a dask.distributed Client, not {client!r}.")
        self.client, self.memory, self.progress = client, memory, progress
        self._worker_threads(WORKER_WAIT_SECONDS)

    def check_visible(self, paths: Iterable[str | Path]) -> None:
        """Refuse paths that some worker cannot see."""
        with self._talking():
            answers = self.client.run(_missing, [str(path) for path in paths])
        for worker, hidden in answers.items():
            if hidden:
                raise InputError(
                    f"The dask worker {worker} cannot see {hidden[0]}; keep the input and the "
                    "workdir on a file system that all workers share."
                )

    def map(self, task: Task, calls: Iterable[tuple[Any, ...]], at_once: int) -> Iterator[Any]:
        window = 3 * self._worker_threads(REPLACEMENT_SECONDS)
        running: deque[Any] = deque()
        try:
            for call in calls:
                # Wrapped, so that dask does not search the arguments for tasks of its own.
                wrapped = _Call(task, call, at_once, self.memory)
                with self._talking():
                    running.append(self.client.submit(wrapped, pure=False))
                if len(running) >= window:
                    yield self._first_result(running)
            while running:
                yield self._first_result(running)
        finally:
            if running:
                with suppress(InputError), self._talking():
                    self.client.cancel(list(running))

    def _first_result(self, running: deque[Any]) -> Any:
        # Dask's own timeout would cancel a slow transfer, and with it those that follow.
        fetching = shared_pool().submit(running[0].result)
        while not fetching.ends_within(POLL_SECONDS):
            self._worker_threads(REPLACEMENT_SECONDS)
        with self._talking():
            result, error = fetching.result()
        running.popleft()
        if error:
            raise error
        return result

    def _worker_threads(self, seconds: float) -> int:
        """The number of threads on all workers, waiting up to `seconds` for there to be some."""
        deadline = None
        while True:
            with self._talking():
                count = sum(self.client.nthreads(callback_timeout=ANSWER_SECONDS).values())
            if count:
                return count
            if deadline is None:
                deadline = time.monotonic() + seconds
                self.progress.say(f"Waiting up to {seconds:g} s for a dask worker.")
            if time.monotonic() >= deadline:
                raise InputError(f"The dask scheduler has no workers; start some and {GO_ON}.")
            time.sleep(POLL_SECONDS / 10)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """Say what has become of the cluster if a call to the client fails."""
        try:
            yield
        except self._distributed.KilledWorker as error:
            raise InputError(
                "One task ended several dask workers in turn, most likely at their memory limit; "
                f"raise that limit or lower memory, and {GO_ON}."
            ) from error
        except Exception as error:
            if self.client.status == "running" and not isinstance(error, OSError | CancelledError):
                raise
            raise InputError(
                f"The dask scheduler has gone or does not answer; start it and {GO_ON}."
            ) from error


class _Call:
    def __init__(self, task: Task, call: tuple[Any, ...], at_once: int, memory: int) -> None:
        self.task, self.call, self.at_once, self.memory = task, call, at_once, memory
        self.__name__ = task.__name__

    def __call__(self) -> tuple[Any, Exception | None]:
        """The result, or an error that the client must not mistake for one of the network."""
        # However many threads a worker has, its budget pays for only so many tasks at once.
        gate = _worker_gates.setdefault(self.at_once, threading.Semaphore(self.at_once))
        with gate, prompt_freeing(self.memory), reusing_freed_memory(self.memory):
            try:
                return perform(self.task, Threads(1), self.call), None
            except (InputError, OSError) as error:
                return None, error


_worker_gates: dict[int, threading.Semaphore] = {}


def _missing(paths: list[str]) -> list[str]:
    return [path for path in paths if not Path(path).exists()]
