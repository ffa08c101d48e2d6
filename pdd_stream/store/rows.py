"""Training rows as they come from a table: filtered, held out, transformed, and surveyed."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from pdd_stream.runtime.arrays import outside
from pdd_stream.runtime.budget import Budget, require_memory
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.stripes import blocks_of
from pdd_stream.runtime.threads import Threads, slices
from pdd_stream.store.partition import fits_float32
from pdd_stream.store.plan import READER_PARTS, Plan
from pdd_stream.store.spools.decoding import workers_decode
from pdd_stream.store.spools.spooling import spool, spool_on_workers
from pdd_stream.store.transform import Transform
from pdd_stream.tables import Block, Table

GLANCE_ROWS = 16
CACHED_VALUES = 2**19


class RowSource(Protocol):
    """Something to read rows from, by ranges of `span`."""

    @property
    def span(self) -> range: ...

    @property
    def row_bytes(self) -> int: ...

    def read(self, span: range) -> tuple[np.ndarray, np.ndarray | int]:
        """The points in a range, and their positions as `Partition` takes them."""


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """The usable rows of a seekable table, less those held out.

    The table's row 0 has position `offset`; `held_out` ranges are in positions, ascending.
    Its rows before `start` and from `stop` on are left out, being in another part of the store.
    """

    table: Table
    transform: Transform
    held_out: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    offset: int = 0
    start: int = 0
    stop: int | None = None

    @property
    def span(self) -> range:
        return range(self.offset, self.offset + (self.table.known_rows or 0))[
            self.start : self.stop
        ]

    @property
    def row_bytes(self) -> int:
        return self.table.width * self.table.dtype.itemsize

    def block(self, span: range) -> Block:
        """All the rows in a range, as the table has them."""
        return self.table.read(span.start - self.offset, span.stop - self.offset, sides=())

    def read(self, span: range) -> tuple[np.ndarray, np.ndarray | int]:
        block = self.block(span)
        if span and (kept := outside(self.held_out, span)) is not None:
            block = block._replace(usable=kept if block.usable is None else kept & block.usable)
        points, positions = usable_points(self.table, block, self.transform)
        return points, positions + self.offset


def read_joined(
    spans: list[tuple[TrainingRows, range]],
    size: int,
    itemsize: int,
    block_rows: int,
    threads: Threads,
) -> tuple[np.ndarray, np.ndarray | int]:
    """The `size` points of some spans and their positions, with `block_rows` on their way in."""
    (first, span), dtype = spans[0], np.dtype(f"f{itemsize}")
    whole = len(spans) == 1 and size == len(span)
    if whole and first.transform.is_identity and first.table.dtype == dtype:
        return first.read(span)  # a view of the user's array or file
    points = np.empty((size, first.table.width), dtype)
    if whole:
        # No row is left out, so each block's place is known before the others are read.
        as_given = first.transform.keeps_values(first.table.dtype)

        def copy(part: slice) -> None:
            points[part] = first.block(span[part]).values if as_given else first.read(span[part])[0]

        most = -(-min(block_rows, size) // threads.count)
        most = most if as_given else min(most, CACHED_VALUES // first.table.width)
        # Which bad row threads meet first is chance, so the loop below names the earliest.
        with suppress(InputError):
            threads.map(copy, slices(size, most))
            return points, span.start
    positions, done = np.empty(size, np.int64), 0
    for rows, span in spans:
        for piece in blocks_of(span, block_rows):
            block, where = rows.read(piece)
            points[done : done + len(block)] = block
            positions[done : done + len(block)] = listed(where, len(block))
            done += len(block)
    return points, positions


def usable_points(
    table: Table, block: Block, transform: Transform
) -> tuple[np.ndarray, np.ndarray | int]:
    """The transformed usable rows of a block, and their positions as `Partition` takes them."""
    if block.usable is None:
        points = transform.apply(block.values, lambda row: table.describe_row(block.start + row))
        return points, block.start
    positions = np.flatnonzero(block.usable)
    values = block.values.take(positions, axis=0)  # several times as fast as a mask
    positions += block.start
    return transform.apply(values, lambda row: table.describe_row(positions[row])), positions


def listed(positions: np.ndarray | int, count: int) -> np.ndarray:
    return np.arange(positions, positions + count) if isinstance(positions, int) else positions


def settle(table: Table, run: Run, role: str = "input") -> Table:
    """A table that is cheap to read many times: the same one if it is mapped, else a spool."""
    least = Plan.least_memory(table.width, table.known_rows or 0)
    least = max(least, Budget(run.memory).least(table.least_memory, READER_PARTS))
    require_memory(run.memory, least, "this table", table.width_advice)
    run.guards.append(table.check_unchanged)
    if run.cluster:
        run.cluster.check_visible([run.workdir.root, *(table.paths if table.portable else [])])
    if table.seekable and (table.portable or not run.cluster):
        return table
    phase, memory = f"reading the {role}", Plan(run.memory, table.width).reader_bytes
    folder = partial(run.workdir.folder, f"spool-{role.replace(' ', '-')}")
    if workers_decode(table, run):
        return spool_on_workers(table, folder(), memory, phase, run)
    with run.progress.phase(phase):
        copy = spool(table, folder, memory, to_disk=run.cluster is not None)
    require_memory(run.memory, Plan.least_memory(table.width, copy.known_rows or 0), "this table")
    run.bytes_read += (copy.known_rows or 0) * copy.width * copy.dtype.itemsize
    return copy


def read_blocks(
    threads: Threads, source: RowSource, stripe: range, rows: int
) -> Iterator[tuple[np.ndarray, np.ndarray | int]]:
    for block in blocks_of(stripe, rows):
        threads.check()
        yield source.read(block)


class Survey(NamedTuple):
    counts: np.ndarray  # training rows in each block
    itemsize: int
    sample: np.ndarray  # float64 points
    sample_positions: np.ndarray


def survey(source: RowSource, rows: int, rate: float, run: Run, local: bool = False) -> Survey:
    """Check and count the rows in blocks of `rows`, and sample about a share `rate` of them."""
    found = run.scan("checking the rows", _survey_stripe, source, rows, rate, local=local)
    return join_surveys(list(found))


def evident_survey(rows: TrainingRows) -> Survey | None:
    """The size and type of rows that are checked when read whole, if these need no pass."""
    table, span = rows.table, rows.span
    if not table.keeps_every_row or len(rows.held_out) or rows.transform.metric == "angular":
        return None
    narrow = rows.transform.keeps_values(table.dtype)
    if not narrow and fits_float32(rows.read(span[:GLANCE_ROWS])[0]):
        return None
    nothing = np.empty((0, table.width)), np.empty(0, np.int64)
    return Survey(np.array([len(span)]), 4 if narrow else 8, *nothing)


def join_surveys(found: list[Survey]) -> Survey:
    counts, itemsizes, samples, positions = zip(*found, strict=True)
    return Survey(
        np.concatenate(counts), max(itemsizes), np.concatenate(samples), np.concatenate(positions)
    )


def _survey_stripe(
    threads: Threads, source: RowSource, stripe: range, rows: int, rate: float
) -> Survey:
    found = []
    rng = np.random.default_rng(stripe.start)
    for points, positions in read_blocks(threads, source, stripe, rows):
        picks = np.unique(rng.integers(len(points) or 1, size=rng.binomial(len(points), rate)))
        picked = picks + positions if isinstance(positions, int) else positions[picks]
        itemsize = 4 if fits_float32(points) else 8
        found.append(Survey(np.array([len(points)]), itemsize, points[picks].astype(float), picked))
    return join_surveys(found)
