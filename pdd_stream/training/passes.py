"""Passes over the input of a verb, and how they share the memory budget.

No size here depends on the file format, the type of the values or the threads, so neither does
a model.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, repeat
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from pdd_stream import __version__
from pdd_stream.model.features import History
from pdd_stream.model.history import RawFeatureReader
from pdd_stream.model.intervals import has_times
from pdd_stream.model.preprocessing import MAX_LEVELS, Preprocessor
from pdd_stream.runtime.arrays import group_rows
from pdd_stream.runtime.memory import MEGABYTE, Budget
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.plan import Plan
from pdd_stream.runtime.run import Run, blocks_of
from pdd_stream.search.transform import Transform
from pdd_stream.tables import Block, TableReader
from pdd_stream.tables.blocks import join_blocks
from pdd_stream.tables.cache import fingerprint, materialize, scan_on_workers, workers_can_decode
from pdd_stream.tables.ids import factorize

MIN_SAMPLE_ROWS = 500
# What `fit` and `coreset` need beside the sample: scratch space for searches, and rows in scoring.
SEARCH_BYTES = 8 * MEGABYTE
# The sample, the reader and a block each get one of so many parts of the budget.
SAMPLE_PARTS, READER_PARTS, BLOCK_PARTS = 5 / 3, 5, 16
# Larger blocks leave the processor's caches.
BLOCK_BYTES = 12 * MEGABYTE
# The groups' histories, and rows that wait to be sorted, together get one of so many parts.
HISTORY_PARTS = 4
NO_HISTORY = History()


class Collector(Protocol):
    """What a pass gathers. The result may not depend on how the rows were cut into blocks."""

    def add(self, block: Block, raw: np.ndarray, threads: Threads) -> object:
        """Take a block of rows, with their raw features."""

    def fork(self) -> Self:
        """Return an empty collector for later rows, which knows what is not worth keeping."""

    def merge(self, later: Self) -> None:
        """Take what a fork has gathered."""


@dataclass
class _Reduction:
    """The collector behind `TrainingData.reduce`."""

    step: Callable[[Block, np.ndarray, Threads], Any]
    combine: Callable[[Any, Any], Any]
    value: Any = None

    def add(self, block: Block, raw: np.ndarray, threads: Threads) -> None:
        self.merge(replace(self, value=self.step(block, raw, threads)))

    def fork(self) -> Self:
        return replace(self, value=None)

    def merge(self, later: Self) -> None:
        if later.value is not None:
            self.value = (
                later.value if self.value is None else self.combine(self.value, later.value)
            )


class _PlacedTable(NamedTuple):
    """A table whose first row has the position `offset`, with the reader of its raw features."""

    table: TableReader
    offset: int
    reader: RawFeatureReader

    @property
    def span(self) -> range:
        return range(self.offset, self.offset + (self.table.known_rows or 0))

    @property
    def row_bytes(self) -> int:
        return self.table.width * self.table.dtype.itemsize


@dataclass(frozen=True, eq=False)
class TrainingData:
    """One table, or the previous and the new table of an update, numbered one after the other.

    `reserved_bytes` of the budget are kept from the sample and the passes. `begun` has the
    blocks of a pass that has started already, if that is to be the only one.
    """

    tables: tuple[TableReader, ...]
    run: Run
    history: History = NO_HISTORY
    per_group: bool = False
    reserved_bytes: int = 0
    begun: Iterator[Block] | None = None

    @property
    def table(self) -> TableReader:
        """The first table, whose columns the others share."""
        return self.tables[0]

    @property
    def n_raw_features(self) -> int:
        n_codes = self.per_group + len(self.table.category_names)
        return self.history.count_numbers(self.table.width) + n_codes

    @property
    def max_dimensions(self) -> int:
        """The most coordinates that a point can have, before the rows have shown their flags."""
        return self.n_raw_features + self.table.width + MAX_LEVELS * len(self.table.category_names)

    @property
    def max_sorted_rows(self) -> int:
        """How many rows a pass can put in time order."""
        row_bytes = self.history.bytes_to_sort(self.table.width, len(self.table.category_names))
        return self.budget.share(2 * HISTORY_PARTS) // row_bytes

    @property
    def is_temporal(self) -> bool:
        return self.history.smoothing is not None

    @property
    def is_read_once(self) -> bool:
        """Whether `fit` gathers all that it needs in one pass."""
        return self.table.one_shot or self.is_temporal

    @property
    def known_rows(self) -> int | None:
        counts = [table.known_rows for table in self.tables]
        return None if None in counts else sum(rows or 0 for rows in counts)

    @property
    def is_read_in_tasks(self) -> bool:
        """Whether a pass can read several parts of the rows at once."""
        return not self.history.is_kept and all(
            (table.seekable and table.known_rows) or workers_can_decode(table, self.run)
            for table in self.tables
        )

    @property
    def budget(self) -> Budget:
        return Budget(self.run.memory).less(self.reserved_bytes)

    def check_budget(self) -> None:
        """Refuse a budget that cannot hold a small sample and the table's reader."""
        table = self.table
        rows = min(MIN_SAMPLE_ROWS, table.known_rows or MIN_SAMPLE_ROWS)
        self.require_room(rows, self.n_raw_features, advice=table.width_advice)
        reader_bytes = table.min_memory + table.resident_bytes
        self.budget.require("reading this table", reader_bytes, READER_PARTS)

    def require_room(
        self, rows: int, dimensions: int, job: str = "this table", advice: str = ""
    ) -> None:
        """Refuse a budget whose sample would have fewer rows."""
        self.budget.require(job, rows * self._row_bytes(dimensions) + 1, SAMPLE_PARTS, advice)

    def sample_room(self, dimensions: int) -> int:
        """Return how many rows can be held, when their points have this many coordinates."""
        return self.budget.share(SAMPLE_PARTS) // self._row_bytes(dimensions)

    def block_rows(self, dimensions: int) -> int:
        row_bytes = Plan(0, dimensions).block_row_bytes + self.table.id_bytes + 100
        return max(min(self.budget.share(BLOCK_PARTS), BLOCK_BYTES) // row_bytes, 1)

    def split_raw(self, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the table's own numbers among some raw features, and its categories' codes."""
        return raw[:, : self.table.width], raw[:, raw.shape[1] - len(self.table.category_names) :]

    def make_preprocessor(self, metric: str) -> Preprocessor:
        """Return a preprocessor for these raw features, with nothing fitted yet."""
        width, history = self.table.width, self.history._asdict()
        return Preprocessor(width, Transform(metric), with_group=self.per_group, **history)

    def resume(self, *identity: object) -> None:
        """Take up the checkpoints of an earlier try at the same call on the same rows."""
        if self.run.workdir.kept and not self.table.one_shot:
            self.run.resume(__version__, [fingerprint(table) for table in self.tables], *identity)

    def share_with_workers(self) -> Self:
        """Return tables that a cluster's workers can read, copied if need be."""
        # A history is carried from row to row, and an iterator is never copied.
        if self.run.cluster is None or self.history.is_kept or self.table.one_shot:
            return self
        tables = []
        for table, role in zip(self.tables, ("input", "new rows"), strict=False):
            if table.portable:
                self.run.cluster.check_visible(table.paths)
            tables.append(table if table.portable else materialize(table, self.run, role))
        return replace(self, tables=tuple(tables))

    def reduce(
        self,
        step: Callable[[Block, np.ndarray, Threads], Any],
        combine: Callable[[Any, Any], Any],
        phase: str,
        dimensions: int = 0,
    ) -> Any:
        """Make one pass, and combine in order what `step` returns for each block, unless None."""
        reduction = _Reduction(step, combine)
        self.collect(reduction, phase, dimensions)
        return reduction.value

    def collect(self, collector: Collector, phase: str, dimensions: int = 0) -> None:
        """Make one pass into `collector`, which turns rows into points of `dimensions`."""
        dimensions = max(dimensions, self.n_raw_features)
        if not self.is_read_in_tasks:
            for block, raw in self.blocks(phase, dimensions):
                collector.add(block, raw, self.run.threads)
            return
        rows = self.block_rows(dimensions)
        for placed in self._place_tables():
            forks = (collector.fork() for _ in count())
            if placed.table.seekable:
                parts = self.run.scan(phase, _collect_stripe, placed, rows, each=forks, bulky=True)
            else:
                memory = self._reader_bytes(placed.table, parts=2)
                calls = ((placed.offset, placed.reader, rows, memory, fork) for fork in forks)
                parts = scan_on_workers(phase, _collect_part, placed.table, self.run, calls)
            for part in parts:
                collector.merge(part)

    def blocks(self, phase: str, dimensions: int = 0) -> Iterator[tuple[Block, np.ndarray]]:
        """Make one pass in order, yielding each block with its raw features."""
        reader = RawFeatureReader(self.history, self.budget.share(HISTORY_PARTS), self.per_group)
        with self.run.progress.phase(phase, self.known_rows) as reach:
            for block, raw in reader.read_all(self.begun or self.read_blocks(dimensions)):
                yield block, raw
                reach(block.start + len(block.values))

    def read_blocks(self, dimensions: int = 0) -> Iterator[Block]:
        """Make one pass in order, in blocks that leave room for points of `dimensions`."""
        rows = self.block_rows(dimensions or self.n_raw_features)
        for table, offset, _ in self._place_tables():
            for block in table.blocks(rows, self._reader_bytes(table, parts=2)):
                self.run.bytes_read += block.values.nbytes
                yield block._replace(start=block.start + offset)

    def usable_positions(self, phase: str) -> Iterator[np.ndarray]:
        """Make one pass in order, yielding the positions of each block's usable rows."""
        return (block.start + usable_rows(block) for block, _ in self.blocks(phase))

    def gather(self, positions: np.ndarray) -> Block:
        """Return the rows at some positions, in the order given."""
        order = np.argsort(positions)
        placed = self._place_tables()
        cuts = np.searchsorted(positions[order], [offset for _, offset, _ in placed[1:]])
        found: list[Block] = []
        for (table, offset, _), own in zip(placed, np.split(positions[order], cuts), strict=True):
            call = (own - offset, self._reader_bytes(table))
            if workers_can_decode(table, self.run) and len(own):
                phase = "fetching prototypes"
                found += scan_on_workers(phase, _gather_part, table, self.run, repeat(call))
            else:
                found.append(table.gather(*call))
        return join_blocks(found).picked(np.argsort(order))

    def describe_row(self, position: int) -> str:
        last = [placed for placed in self._place_tables() if placed.offset <= position][-1]
        return last.table.describe_row(position - last.offset)

    def _place_tables(self) -> list[_PlacedTable]:
        offsets = np.cumsum([0, *(table.shape[0] or 0 for table in self.tables[:-1])])
        reader = RawFeatureReader(None, with_group=self.per_group)
        return list(map(_PlacedTable, self.tables, offsets.tolist(), repeat(reader)))

    def _reader_bytes(self, table: TableReader, parts: int = 1) -> int:
        return max(self.budget.share(parts * READER_PARTS), table.min_memory)

    def _row_bytes(self, dimensions: int) -> int:
        # While the sample is drawn, tasks hold parts of it, and trimming copies it. With groups no
        # task can tell ahead how much it will keep. Later come the points and their indexes.
        raw_bytes = 8 * self.n_raw_features
        while_sampling = (9 if self.per_group else 4) * (raw_bytes + 32)
        while_learning = raw_bytes + 24 * dimensions + 200
        # Ids and categories that cannot be read again are held too.
        id_bytes = self.table.id_bytes // 2 if self.is_read_once else 0
        return max(while_sampling, while_learning) + id_bytes


def _collect_stripe(
    threads: Threads, placed: _PlacedTable, stripe: range, block_rows: int, collector: Any
) -> Any:
    table, offset, reader = placed
    ids = ["group", "categories", "by", "weights"]
    if has_times(table):
        ids.append("index")
    for span in blocks_of(stripe, block_rows):
        threads.check()
        block = table.read(span.start - offset, span.stop - offset, ids)
        collector.add(block._replace(start=span.start), reader.read(block), threads)
    return collector


def _collect_part(
    threads: Threads,
    part: Any,
    offset: int,
    reader: RawFeatureReader,
    block_rows: int,
    memory: int,
    collector: Any,
) -> Any:
    for block in part.blocks(block_rows, memory):
        threads.check()
        collector.add(block._replace(start=block.start + offset), reader.read(block), threads)
    return collector


def _gather_part(threads: Threads, part: Any, positions: np.ndarray, memory: int) -> Block:
    inside = (part.span.start <= positions) & (positions < part.span.stop)
    return part.gather(positions[inside], memory)


def usable_rows(block: Block) -> np.ndarray:
    """Return the numbers of a block's rows that were neither filtered out nor skipped."""
    return np.arange(len(block.values)) if block.usable is None else np.flatnonzero(block.usable)


def split_block(block: Block, labels: np.ndarray | None) -> list[tuple[str | None, np.ndarray]]:
    """Return each label among a block's usable rows, with the numbers of the rows that have it."""
    rows = usable_rows(block)
    if not len(rows):
        return []
    if labels is None:
        return [(None, rows)]
    names, numbers = factorize(labels[rows])
    return [(names[number], rows[places]) for number, places in group_rows(numbers)]


def name_rows(describe_row: Callable[[int], str], positions: np.ndarray) -> Callable[[int], str]:
    """Return a function that names a row for an error message, given its place in `positions`."""
    return lambda row: describe_row(int(positions[row]))
