"""Counting a table's usable rows, so that they can be picked by number.

A *rank* counts usable rows only. Samples and held-out sets are drawn as ranks, so they come out
at the size asked for however many rows are skipped or filtered.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pdd_stream.runtime.run import Run
from pdd_stream.runtime.stripes import blocks_of
from pdd_stream.runtime.threads import Threads
from pdd_stream.store.plan import Plan
from pdd_stream.store.rows import TrainingRows
from pdd_stream.store.transform import Transform
from pdd_stream.tables import Table
from pdd_stream.tables.columns.values import finite_rows
from pdd_stream.tables.ids import coded

# Beyond this many groups, each is too small a part of the rows to need a block of its own.
MOST_GROUPS = 2**14

# The first rank of each group, and the one after its last.
Spans = dict[str, tuple[int, int]]


@dataclass(frozen=True, eq=False)
class Census:
    """`firsts` holds the rank at which each block of `block_rows` starts, and then the total.

    `group_edges` are the `edges_between` the groups.
    """

    table: Table
    run: Run
    block_rows: int
    firsts: np.ndarray
    group_edges: np.ndarray

    @classmethod
    def of(cls, table: Table, run: Run, checked: bool = False) -> Self:
        """Count a seekable table. It is read only to be `checked`, or for groups or lost rows."""
        rows = Plan(run.memory, table.width + table.side_bytes // 28).block_rows
        counts, spans = [0], Spans()
        if table.keeps_every_row and table.group_name is None and not checked:
            counts += map(len, blocks_of(range(table.known_rows or 0), rows))
        elif table.known_rows:
            source, grouped = TrainingRows(table, Transform()), table.group_name is not None
            for found, groups in run.scan("counting the rows", _count, source, rows, bulky=grouped):
                _widen(spans, groups, sum(counts))
                counts += found
        firsts = np.cumsum(counts)
        return cls(table, run, rows, firsts, edges_between(list(spans.values()), firsts[-1]))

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
                block = self.table.read(start, stop, sides=())
                assert block.usable is not None
                offsets = np.flatnonzero(block.usable)[offsets]
                self.run.bytes_read += block.values.nbytes
            positions[which] = start + offsets
        return positions


def spans_of(groups: np.ndarray) -> list[tuple[int, int]]:
    """For each distinct value, ascending, its first place and the one after its last."""
    starts = np.unique(groups, return_index=True)[1]
    stops = len(groups) - np.unique(groups[::-1], return_index=True)[1]
    return list(zip(starts.tolist(), stops.tolist(), strict=True))


def edges_between(spans: list[tuple[int, int]], rows: int) -> np.ndarray:
    """0, `rows`, and the ranks that no span reaches across. Interleaved groups have none."""
    starts, stops = np.array(sorted(spans)[:MOST_GROUPS], np.int64).reshape(-1, 2).T
    apart = starts[1:][starts[1:] >= np.maximum.accumulate(stops)[:-1]]
    return np.concatenate([[0], apart, [rows]])


def values_at(table: Table, positions: np.ndarray, run: Run) -> np.ndarray:
    """Some rows that a census takes for usable. They may be the first of the table to be read."""
    values, _ = table.take(positions, Plan(run.memory, table.width).reader_bytes)
    if finite_rows(values, table.options.takes_gaps) is not None:
        Census.of(table, run, checked=True)  # which names the first unfit row
    run.bytes_read += values.nbytes
    return values


def _count(
    threads: Threads, source: TrainingRows, stripe: range, rows: int
) -> tuple[list[int], Spans]:
    counts, spans, before = [], Spans(), 0
    for span in blocks_of(stripe, rows):
        threads.check()
        block = source.table.read(span.start, span.stop, sides=["group"])
        counts.append(len(span) if block.usable is None else int(np.count_nonzero(block.usable)))
        if block.group is not None and counts[-1]:
            groups = block.group if block.usable is None else block.group[block.usable]
            names, numbers = coded(groups)
            _widen(spans, dict(zip(names, spans_of(numbers), strict=True)), before)
        before += counts[-1]
    return counts, spans


def _widen(spans: Spans, later: Spans, offset: int) -> None:
    for name, (start, stop) in later.items():
        if name in spans or len(spans) < MOST_GROUPS:
            spans[name] = (spans[name][0] if name in spans else offset + start, offset + stop)
