"""What one call of the library runs with, and what it has cost so far."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice, repeat
from typing import Any, Self

from pdd_stream.runtime.budget import parse_memory
from pdd_stream.runtime.disk.files import PathLike
from pdd_stream.runtime.disk.workdir import Arrays, Checkpoints, Workdir, digest
from pdd_stream.runtime.executors import Executor, LocalExecutor, Task, perform_each
from pdd_stream.runtime.host.allocator import prompt_freeing
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.runtime.remote.cluster import DaskExecutor
from pdd_stream.runtime.stripes import TASKS_AT_ONCE, Extent, stripes_of
from pdd_stream.runtime.threads import Threads

# Reading this much takes about ten times as long as sending a task to a worker.
TASK_BYTES = 2**25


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
        self.cluster = None if client is None else DaskExecutor(client, self.memory, self.progress)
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

    def map(
        self,
        task: Task,
        calls: Iterable[tuple[int, tuple[Any, ...]]],
        at_once: int = TASKS_AT_ONCE,
        local: bool = False,
    ) -> Iterator[Any]:
        """Yield `task(threads, *arguments)` for each (bytes it reads, arguments), and count it."""

        def counted() -> Iterator[tuple[Any, ...]]:
            for cost, arguments in calls:
                self.bytes_read += cost
                self.tasks += 1
                yield arguments

        executor: Executor = self.local if local or self.cluster is None else self.cluster
        return executor.map(task, counted(), at_once)

    def scan(
        self,
        phase: str,
        task: Task,
        source: Extent,
        block_rows: int,
        *arguments: Any,
        each: Iterable[Any] | None = None,
        local: bool = False,
        bulky: bool = False,
    ) -> Iterator[Any]:
        """Make one pass: yield `task(threads, source, stripe, block_rows, *arguments)` in order.

        `each` holds one more argument for every stripe. `local` keeps the pass off a cluster.
        A worker is sent several short stripes at once, unless their results are `bulky`.
        """
        stripes = stripes_of(source.span, block_rows)
        last = repeat(()) if each is None else zip(each)
        calls: Iterator[tuple[Any, ...]] = (
            (source, stripe, block_rows, *arguments, *own)
            for stripe, own in zip(stripes, last, strict=False)
        )
        together = 1
        if self.cluster and stripes and not (local or bulky):
            together = max(TASK_BYTES // max(len(stripes[0]) * source.row_bytes, 1), 1)
        tasks = (
            (sum(len(call[1]) for call in some) * source.row_bytes, (task, some))
            for some in iter(lambda: list(islice(calls, together)), [])
        )
        with self.progress.phase(phase, len(source.span)) as reach:
            results = chain.from_iterable(self.map(perform_each, tasks, local=local))
            for stripe, result in zip(stripes, results, strict=True):
                reach(stripe.stop - source.span.start)
                yield result

    def step(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        """The arrays of a resumable step: from its checkpoint, or else computed and saved."""
        arrays = self.checkpoints.load(name)
        if arrays is None:
            arrays = compute()
            self.save(name, arrays)
        return arrays

    def save(self, name: str, arrays: Arrays) -> None:
        """Commit a checkpoint, unless an input has changed."""
        self.check_inputs()
        self.checkpoints.save(name, arrays)

    def save_if_due(self, name: str, state: Callable[[], Arrays]) -> None:
        """Commit the state of a long step, as often as that costs little."""
        if self.checkpoints.due:
            self.save(name, state())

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
