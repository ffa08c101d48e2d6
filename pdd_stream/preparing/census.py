"""Counting a table's usable rows, so that they can be picked by number.

A *rank* counts usable rows only. Samples and held-out sets are drawn as ranks, so they come out
at the size asked for however many rows are skipped or filtered.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pdd_stream.runtime.run import Run
from pdd_stream.runtime.stripes import LANES, blocks_of, stripes_of
from pdd_stream.runtime.threads import Threads
from pdd_stream.store.plan import Plan
from pdd_stream.tables import Table


@dataclass(frozen=True, eq=False)
class Census:
    """`firsts` holds the rank at which each block of `block_rows` starts, and then the total."""

    table: Table
    run: Run
    block_rows: int
    firsts: np.ndarray

    @classmethod
    def of(cls, table: Table, run: Run) -> Self:
        """Count a seekable table in one pass."""
        rows = Plan(run.memory, table.width).block_rows
        stripes = stripes_of(range(table.known_rows), rows) if table.known_rows else []
        counts = [0]
        with run.progress.phase("counting the rows", table.known_rows) as reach:
            calls = ((table, stripe, rows) for stripe in stripes)
            for stripe, found in zip(stripes, run.executor.map(_count, calls, LANES), strict=True):
                counts += found
                reach(stripe.stop)
        run.bytes_read += (table.known_rows or 0) * table.width * table.dtype.itemsize
        run.tasks += len(stripes)
        return cls(table, run, rows, np.cumsum(counts))

    @property
    def size(self) -> int:
        return int(self.firsts[-1])

    def positions(self, ranks: np.ndarray) -> np.ndarray:
        """The positions of `ranks`, in any order. Only blocks with unusable rows are read."""
        order = np.argsort(ranks, kind="stable")
        edges = np.searchsorted(ranks[order], self.firsts)
        positions = np.empty(len(ranks), np.int64)
        for number in np.flatnonzero(np.diff(edges)).tolist():
            which = order[edges[number] : edges[number + 1]]
            start, offsets = number * self.block_rows, ranks[which] - self.firsts[number]
            stop = min(start + self.block_rows, self.table.known_rows or 0)
            if self.firsts[number + 1] - self.firsts[number] < stop - start:
                block = self.table.read(start, stop)
                assert block.usable is not None
                offsets = np.flatnonzero(block.usable)[offsets]
                self.run.bytes_read += block.values.nbytes
            positions[which] = start + offsets
        return positions


def values_at(table: Table, positions: np.ndarray, run: Run) -> np.ndarray:
    values, _ = table.take(positions, Plan(run.memory, table.width).reader_bytes)
    run.bytes_read += values.nbytes
    return values


def _count(threads: Threads, table: Table, stripe: range, rows: int) -> list[int]:
    counts = []
    for span in blocks_of(stripe, rows):
        threads.check()
        usable = table.read(span.start, span.stop).usable
        counts.append(len(span) if usable is None else int(np.count_nonzero(usable)))
    return counts
