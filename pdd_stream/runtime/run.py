"""What one call of the library runs with, and what it has cost so far."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from pdd_stream.runtime.allocator import prompt_freeing
from pdd_stream.runtime.budget import parse_memory
from pdd_stream.runtime.executors import DaskExecutor, Executor, LocalExecutor
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.runtime.threads import Threads
from pdd_stream.runtime.workdir import Checkpoints, Workdir, digest


class Run:
    """A context manager. Nothing here but `memory` may influence a result."""

    def __init__(
        self,
        memory: str | float,
        threads: int | None = None,
        progress: ProgressOption = None,
        workdir: PathLike | None = None,
        client: Any = None,
    ) -> None:
        self.memory = parse_memory(memory)
        self.threads = Threads(threads)
        self.progress = Progress(progress)
        self.local = LocalExecutor(self.threads)
        self.cluster = None if client is None else DaskExecutor(client, self.memory)
        self.workdir = Workdir(workdir)
        self.checkpoints = Checkpoints()
        self.bytes_read = self.tasks = self.candidates = self.rounds = 0
        # Each raises if an input has changed. They run before anything is committed.
        self.guards: list[Callable[[], None]] = []

    def __enter__(self) -> Self:
        self._cleanup = ExitStack()
        self._cleanup.callback(self.workdir.close)
        self._cleanup.enter_context(prompt_freeing(self.memory))
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    @property
    def executor(self) -> Executor:
        return self.cluster or self.local

    def resume(self, *identity: object) -> None:
        """Use the workdir's checkpoints if they are of this very job, and discard all others."""
        name = f"checkpoints-{digest(self.memory, *identity)}"
        self.workdir.keep_only("checkpoints-", [name])
        self.checkpoints = Checkpoints(self.workdir.folder(name))

    def check_inputs(self) -> None:
        for guard in self.guards:
            guard()

    def stats(self) -> dict[str, Any]:
        return {
            "bytes_read": self.bytes_read,
            "candidates": self.candidates,
            "rounds": self.rounds,
            "tasks": self.tasks,
            "seconds": {name: round(spent, 4) for name, spent in self.progress.seconds.items()},
        }
