"""Passes over the rows of `fit`, straight from the input."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any, Protocol, Self

import numpy as np

from pdd_stream.features.cells import CellReader
from pdd_stream.fitting.limits import Limits
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.stripes import blocks_of
from pdd_stream.runtime.threads import Threads
from pdd_stream.store.rows import TrainingRows
from pdd_stream.store.spools.decoding import scan_stretches, workers_decode
from pdd_stream.store.transform import Transform
from pdd_stream.tables import Block, Table
from pdd_stream.tables.blocks import joined
from pdd_stream.tables.stretches import Stretch


class Collector(Protocol):
    """What a pass gathers. The result may not depend on how the rows were cut into blocks."""

    def add(self, block: Block, cells: np.ndarray, threads: Threads) -> object: ...

    def fresh(self) -> Self:
        """An empty one for later rows, which knows what is no longer worth keeping."""

    def merge(self, later: Self) -> None: ...


@dataclass(frozen=True, eq=False)
class Passes:
    """One table, or the previous and the new one of an update, with their positions in a row."""

    tables: tuple[Table, ...]
    rolling: int | None
    limits: Limits
    run: Run

    @property
    def known_rows(self) -> int | None:
        counts = [table.known_rows for table in self.tables]
        return None if None in counts else sum(one or 0 for one in counts)

    @property
    def in_tasks(self) -> bool:
        """Whether the rows can be read apart."""
        return all(
            (table.seekable and table.known_rows) or workers_decode(table, self.run)
            for table in self.tables
        )

    def feed(self, collector: Collector, phase: str, dimensions: int) -> None:
        """Make one pass: in stripes where rows can be read apart, and else in order."""
        run, rows = self.run, self.limits.block_rows(dimensions)
        if self.rolling or not self.in_tasks:
            for block, cells in self.in_order(phase, dimensions):
                collector.add(block, cells, run.threads)
            return
        for table, offset in self._placed():
            each = (collector.fresh() for _ in count())
            if table.seekable:
                source = TrainingRows(table, Transform(), offset=offset)
                results = run.scan(phase, _collect, source, rows, each=each, bulky=True)
            else:
                memory = max(self.limits.reader_bytes // 2, table.least_memory)
                arguments = ((offset, rows, memory, one) for one in each)
                results = scan_stretches(phase, _collect_stretch, table, run, arguments)
            for found in results:
                collector.merge(found)

    def in_order(self, phase: str, dimensions: int) -> Iterator[tuple[Block, np.ndarray]]:
        """Make one pass here, yielding each block with its cells."""
        run, rows, spare = self.run, self.limits.block_rows(dimensions), self.limits.reader_bytes
        reader = CellReader(self.rolling, spare // 2)
        for table, offset in self._placed():
            with run.progress.phase(phase, table.known_rows) as reach:
                for block in table.blocks(rows, max(spare // 2, table.least_memory)):
                    yield block._replace(start=block.start + offset), reader.cells(block)
                    run.bytes_read += block.values.nbytes
                    reach(block.start + len(block.values))

    def gather(self, positions: np.ndarray) -> Block:
        """The rows at some positions, in the order given."""
        order = np.argsort(positions)
        found: list[Block] = []
        numbers = np.searchsorted([offset for _, offset in self._placed()], positions, "right") - 1
        for number, (table, offset) in enumerate(self._placed()):
            own = positions[order][numbers[order] == number] - offset
            memory = max(self.limits.reader_bytes, table.least_memory)
            if workers_decode(table, self.run) and len(own):
                each = repeat((own, memory))
                found += scan_stretches("fetching prototypes", _gather, table, self.run, each)
            else:
                found.append(table.gather(own, memory))
        return joined(found).picked(np.argsort(order))

    def describe(self, position: int) -> str:
        table, offset = [one for one in self._placed() if one[1] <= position][-1]
        return table.describe_row(position - offset)

    def _placed(self) -> list[tuple[Table, int]]:
        offsets = np.cumsum([0, *(table.shape[0] or 0 for table in self.tables[:-1])])
        return list(zip(self.tables, offsets.tolist(), strict=True))


def _collect(threads: Threads, source: TrainingRows, stripe: range, rows: int, into: Any) -> Any:
    reader = CellReader(None)
    for span in blocks_of(stripe, rows):
        threads.check()
        start, stop = span.start - source.offset, span.stop - source.offset
        block = source.table.read(start, stop, sides=["group", "categories"])
        into.add(block._replace(start=span.start), reader.cells(block), threads)
    return into


def _collect_stretch(
    threads: Threads, stretch: Stretch, offset: int, rows: int, memory: int, into: Any
) -> Any:
    reader = CellReader(None)
    for block in stretch.blocks(rows, memory):
        threads.check()
        into.add(block._replace(start=block.start + offset), reader.cells(block), threads)
    return into


def _gather(threads: Threads, stretch: Stretch, positions: np.ndarray, memory: int) -> Block:
    span = stretch.span
    return stretch.gather(positions[(span.start <= positions) & (positions < span.stop)], memory)
