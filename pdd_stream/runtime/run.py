"""`Run`: the resources of one call of the library, and the passes over rows that it makes.

A pass cuts the rows into blocks, which are read at once, and groups those into stripes, each of
which is one task. Results come back in the order of the rows, whichever thread or worker computed
them, so neither `threads` nor `client` can change a result.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice, repeat
from typing import Any, Protocol, Self

from pdd_stream.runtime.allocator import prompt_freeing
from pdd_stream.runtime.cache import Arrays, digest
from pdd_stream.runtime.cluster import Cluster
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.memory import parse_memory
from pdd_stream.runtime.parallel import Task, Threads, map_tasks, run_task, slices
from pdd_stream.runtime.progress import Progress, ProgressOption
from pdd_stream.runtime.workdir import Checkpoints, Workdir

MAX_STRIPES = 64
# This many tasks run at once in each process, each with a block or a partition in memory.
TASKS_AT_ONCE = 2
# Reading this much takes about ten times as long as sending a task to a worker.
TASK_BYTES = 2**25


class Extent(Protocol):
    """The rows that a pass goes over, and what reading one costs."""

    @property
    def span(self) -> range: ...

    @property
    def row_bytes(self) -> int: ...


class Run:
    """The memory budget, threads, progress, workdir and cluster of one call, and its costs so far.

    Use it as a context manager. Of all these, only `memory` may influence a result.
    """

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
        self.cluster = None if client is None else Cluster(client, self.memory, self.progress)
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
        """Yield `task(threads, *arguments)` for each call, in order.

        A call is a pair: the bytes that it will read, for the statistics, and its arguments.
        `local` keeps the tasks off a cluster.
        """

        def count_calls() -> Iterator[tuple[Any, ...]]:
            for cost, arguments in calls:
                self.bytes_read += cost
                self.tasks += 1
                yield arguments

        if local or self.cluster is None:
            return map_tasks(self.threads, task, count_calls(), at_once)
        return self.cluster.map(task, count_calls(), at_once)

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
        max_stripes: int = MAX_STRIPES,
    ) -> Iterator[Any]:
        """Make one pass: yield `task(threads, source, stripe, block_rows, *arguments)` in order.

        `each` holds one more argument for every stripe. `local` keeps the pass off a cluster.
        A worker is sent several short stripes at once, unless their results are `bulky`.
        """
        stripes = stripes_of(source.span, block_rows, max_stripes)
        extras = repeat(()) if each is None else zip(each)
        calls: Iterator[tuple[Any, ...]] = (
            (source, stripe, block_rows, *arguments, *extra)
            for stripe, extra in zip(stripes, extras, strict=False)
        )
        batch_size = 1
        if self.cluster and stripes and not (local or bulky):
            batch_size = max(TASK_BYTES // max(len(stripes[0]) * source.row_bytes, 1), 1)
        tasks = (
            (sum(len(call[1]) for call in batch) * source.row_bytes, (task, batch))
            for batch in iter(lambda: list(islice(calls, batch_size)), [])
        )
        with self.progress.phase(phase, len(source.span)) as reach:
            results = chain.from_iterable(self.map(_run_batch, tasks, local=local))
            for stripe, result in zip(stripes, results, strict=True):
                reach(stripe.stop - source.span.start)
                yield result

    def step(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        """Return the arrays of a resumable step from its checkpoint, or compute and save them."""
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
        """Raise an InputError if an input has changed since it was opened."""
        for guard in self.guards:
            guard()

    def stats(self) -> dict[str, Any]:
        """Return what the run has cost so far, as a model records it."""
        return {
            "bytes_read": self.bytes_read,
            "candidates": self.candidates,
            "rounds": self.rounds,
            "tasks": self.tasks,
            "seconds": {name: round(spent, 4) for name, spent in self.progress.seconds.items()},
        }


def blocks_of(span: range, block_rows: int) -> list[range]:
    """Cut a range of rows into consecutive blocks."""
    return [span[part] for part in slices(len(span), block_rows)]


def stripes_of(span: range, block_rows: int, max_stripes: int = MAX_STRIPES) -> list[range]:
    """Cut a range of rows into at most `max_stripes` ranges of whole blocks."""
    blocks = -(-len(span) // block_rows)
    return blocks_of(span, -(-blocks // max_stripes) * block_rows)


def _run_batch(threads: Threads, task: Task, calls: list[tuple[Any, ...]]) -> list[Any]:
    """Run several calls as one task."""
    return [run_task(threads, task, call) for call in calls]
