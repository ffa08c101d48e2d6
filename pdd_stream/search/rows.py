"""Reading a table's training rows as points: filtered, without those held out, and transformed."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from pdd_stream.runtime.arrays import count_within, outside, within
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.parallel import Threads, slices
from pdd_stream.runtime.plan import Plan
from pdd_stream.runtime.run import Extent, Run, blocks_of, stripes_of
from pdd_stream.search.layouts import Positions, position_array
from pdd_stream.search.transform import Transform
from pdd_stream.search.trees import fits_float32
from pdd_stream.tables import Block, TableReader

# If float32 does not hold the first few rows exactly, no pass is needed to learn their type.
TRIAL_ROWS = 16
# Rows are transformed this many values at a time, so that they stay in the processor's cache.
CACHED_VALUES = 2**19


class RowSource(Extent, Protocol):
    """Anything that points can be read from, by ranges within its `span`."""

    def read(self, span: range) -> tuple[np.ndarray, Positions]: ...


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """The usable rows of a table that can be read at any row, less those held out.

    Attributes:
        held_out: Ascending [start, stop) ranges of positions.
        offset: The position of the table's first row. An update numbers new rows after the old.
        start, stop: Only this slice of the table's rows is meant.
    """

    table: TableReader
    transform: Transform
    held_out: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    offset: int = 0
    start: int = 0
    stop: int | None = None

    @property
    def span(self) -> range:
        """The range of positions, including those of rows that are left out."""
        whole_table = range(self.offset, self.offset + (self.table.known_rows or 0))
        return whole_table[self.start : self.stop]

    @property
    def row_bytes(self) -> int:
        return self.table.width * self.table.dtype.itemsize

    def block(self, span: range) -> Block:
        """Read all the rows in a range of positions, as the table has them."""
        return self.table.read(span.start - self.offset, span.stop - self.offset, ids=())

    def read(self, span: range) -> tuple[np.ndarray, Positions]:
        """Read the training points in a range of positions, with the position of each."""
        block = self.block(span)
        kept = outside(self.held_out, span) if span else None
        if kept is not None:
            block = block._replace(usable=kept if block.usable is None else kept & block.usable)
        points, positions = usable_points(self.table, block, self.transform)
        return points, positions + self.offset

    def points_at(self, positions: np.ndarray, run: Run) -> np.ndarray:
        """Read the points of rows that are known to be usable, whether held out or not."""
        table, rows = self.table, positions - self.offset
        values = table.gather(rows, Plan(run.memory, table.width).reader_bytes).values
        run.bytes_read += values.nbytes
        return self.transform.apply(values, lambda row: table.describe_row(rows[row]))


def usable_points(
    table: TableReader, block: Block, transform: Transform
) -> tuple[np.ndarray, Positions]:
    """Return the usable rows of a block as points, with their positions."""
    if block.usable is None:
        points = transform.apply(block.values, lambda row: table.describe_row(block.start + row))
        return points, block.start
    positions = np.flatnonzero(block.usable)
    values = block.values.take(positions, axis=0)  # several times as fast as a mask
    positions += block.start
    return transform.apply(values, lambda row: table.describe_row(positions[row])), positions


def read_joined(
    spans: list[tuple[TrainingRows, range]],
    size: int,
    dtype: np.dtype,
    block_rows: int,
    threads: Threads,
) -> tuple[np.ndarray, Positions]:
    """Read the `size` points of some spans into one array, `block_rows` at a time."""
    first, span = spans[0]
    is_consecutive = len(spans) == 1 and size == len(span)
    if is_consecutive and first.transform.is_identity and first.table.dtype == dtype:
        return first.read(span)  # a view of the user's array or file
    points = np.empty((size, first.table.width), dtype)
    if is_consecutive:
        # No row is left out, so each block's place is known and threads can share the work.
        as_given = first.transform.keeps_values(first.table.dtype)

        def copy(part: slice) -> None:
            points[part] = first.block(span[part]).values if as_given else first.read(span[part])[0]

        part_rows = -(-min(block_rows, size) // threads.count)
        if not as_given:
            part_rows = min(part_rows, CACHED_VALUES // first.table.width)
        # Which bad row threads meet first is chance, so the loop below names the earliest.
        with suppress(InputError):
            threads.map(copy, slices(size, part_rows))
            return points, span.start
    positions, done = np.empty(size, np.int64), 0
    for rows, span in spans:
        for piece in blocks_of(span, block_rows):
            block, block_positions = rows.read(piece)
            points[done : done + len(block)] = block
            positions[done : done + len(block)] = position_array(block_positions, len(block))
            done += len(block)
    return points, positions


class RowSummary(NamedTuple):
    """What must be known of some rows to choose the layout of their index."""

    counts: np.ndarray  # the number of training rows in each block
    itemsize: int  # 4 if float32 holds every point exactly, and otherwise 8
    sample: np.ndarray  # float64 points, in the order of their positions
    sample_positions: np.ndarray

    @property
    def size(self) -> int:
        return int(self.counts.sum())

    @classmethod
    def join(cls, summaries: list["RowSummary"]) -> "RowSummary":
        counts, itemsizes, samples, positions = zip(*summaries, strict=True)
        sample, sample_positions = np.concatenate(samples), np.concatenate(positions)
        return cls(np.concatenate(counts), max(itemsizes), sample, sample_positions)


def summarise_rows(
    source: RowSource, block_rows: int, rate: float, run: Run, local: bool = False
) -> RowSummary:
    """Count the rows, in a pass if it takes one, and sample about a share `rate` of them."""
    phase = "checking the rows"
    if isinstance(source, TrainingRows):
        # The sample may hold any of the bad rows, and only the pass names the earliest.
        with run.progress.phase(phase), suppress(InputError):
            summary = _summarise_without_pass(source, block_rows, rate, run)
            if summary is not None and np.isfinite(summary.sample).all():
                return summary
    stripes = run.scan(phase, _summarise_stripe, source, block_rows, rate, local=local)
    return RowSummary.join(list(stripes))


def _summarise_stripe(
    threads: Threads, source: RowSource, stripe: range, block_rows: int, rate: float
) -> RowSummary:
    summaries, wanted = [], _pick_rows(stripe, rate)
    for block in blocks_of(stripe, block_rows):
        threads.check()
        points, positions = source.read(block)
        picks = wanted[slice(*np.searchsorted(wanted, [block.start, block.stop]))]
        if len(points) < len(block):  # some rows were left out, so only their positions tell
            picks = np.flatnonzero(np.isin(positions, picks))
        else:
            picks = picks - block.start
        picked = picks + positions if isinstance(positions, int) else positions[picks]
        counts, itemsize = np.array([len(points)]), 4 if fits_float32(points) else 8
        summaries.append(RowSummary(counts, itemsize, points[picks].astype(float), picked))
    return RowSummary.join(summaries)


def _pick_rows(stripe: range, rate: float) -> np.ndarray:
    rng = np.random.default_rng(stripe.start)
    return np.unique(rng.integers(stripe.start, stripe.stop, rng.binomial(len(stripe), rate)))


def _summarise_without_pass(
    rows: TrainingRows, block_rows: int, rate: float, run: Run
) -> RowSummary | None:
    """Return what a pass would find, if the rows' number and type are evident without one."""
    table, span, held_out = rows.table, rows.span, rows.held_out
    if not table.keeps_every_row or rows.transform.metric == "angular":
        return None
    is_narrow = rows.transform.keeps_values(table.dtype)
    if not is_narrow and fits_float32(rows.read(span[:TRIAL_ROWS])[0]):
        return None
    positions = np.concatenate(
        [_pick_rows(stripe, rate) for stripe in stripes_of(span, block_rows)]
    )
    positions = positions[~within(held_out, positions)]
    sample = np.empty((len(positions), table.width))
    for part in slices(len(positions), block_rows):
        sample[part] = rows.points_at(positions[part], run)
    edges = [*range(span.start, span.stop, block_rows), span.stop]
    counts = np.diff(edges) - np.diff(count_within(held_out, np.array(edges)))
    return RowSummary(counts, 4 if is_narrow else 8, sample, positions)
