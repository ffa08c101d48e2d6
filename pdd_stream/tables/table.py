"""`TableReader`: shards strung together, with one count of positions across them."""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np

from pdd_stream.runtime.errors import InputError, listing, warn
from pdd_stream.runtime.memory import require_memory
from pdd_stream.runtime.parameters import whole_number
from pdd_stream.tables.arrays import WINDOW
from pdd_stream.tables.blocks import ALL_IDS, ID_ROLES, Block, Extents, check_positions, join_blocks
from pdd_stream.tables.ids import shared_type, to_ids
from pdd_stream.tables.iterators import LaterChunks
from pdd_stream.tables.schema import ColumnFinder, width_advice
from pdd_stream.tables.shard import Shard, check_zones, open_shards, place_repeated_hours
from pdd_stream.tables.source import STRINGS
from pdd_stream.tables.spec import Column, ReadSpec
from pdd_stream.tables.timezones import RepeatedHours
from pdd_stream.tables.values import finite_rows

# What a reader may hold when the caller names no limit.
READER_MEMORY = 256 * 10**6
# How often a text is held at once on its way from a file to a result.
TEXT_COPIES = 8


class TableReader:
    """Reads rows of numbers in blocks. This is the library's side of a `Table`; see `as_table`.

    Args:
        shards: The files or objects, in order. For an iterator, just its first chunk.
        options: How they were opened.
        later_chunks: The rest of an iterator.

    Attributes:
        spec: What was found on opening, by which other data can be read alike.
        column_labels: The features' names or, if they have none, their places in the file.
        id_names, id_types: The name and type of the column in each of the `ID_ROLES` that is used.
        in_utc: The roles of the ids whose times had a zone.
        one_shot: Whether the rows can be read only once.
        seekable: Whether any rows can be read at any time, with `read`.
        portable: Whether another process can read the rows from a pickle that does not hold them.
        min_memory: What `blocks` must hold beside the blocks themselves.
        origins: The files that the positions came from, even if this is a copy of them.
    """

    # The memory that its own rows take.
    resident_bytes = 0
    # The positions that it reads, if `split` made it.
    span: Any = None
    _has_warned = False

    def __init__(
        self, shards: list[Shard], options: ReadSpec, later_chunks: LaterChunks | None = None
    ) -> None:
        self.options, self.later_chunks = options, later_chunks
        self.file_stats = list({stat: None for shard in shards for stat in shard.file_stats})
        self.notes = list({note: None for shard in shards for note in shard.notes})
        self.has_weights = any("weights" in shard.ids for shard in shards)
        # An empty shard often has no columns to speak of.
        self.shards = shards = [shard for shard in shards if shard.rows != 0] or shards[:1]

        first = next((shard for shard in shards if shard.names), shards[0])
        self.spec, self.width, self.feature_names = first.spec, first.spec.width, first.names
        self.column_labels: Sequence[Column] = first.names or first.labels or first.spec.columns
        self.category_names = list(map(str, first.spec.categories))
        self.declared_categories = first.declared_categories
        self.id_names = {
            role: str(column.name)
            for shard in (*reversed(shards), first)  # the last one counts
            for role, column in shard.ids.items()
        }
        self.in_utc = {role for shard in shards for role, column in shard.ids.items() if column.utc}
        self.dtype = np.result_type(*{shard.dtype for shard in shards})
        self.id_types = _choose_id_types(shards, options)
        for shard in shards:
            shard.dtype, shard.id_types = self.dtype, self.id_types

        self.one_shot = later_chunks is not None
        self.seekable = not self.one_shot and all(shard.seekable for shard in shards)
        self.portable = not self.one_shot and all(shard.portable for shard in shards)
        self.min_memory = max(shard.min_memory for shard in shards)
        sizes = [None if self.one_shot else shard.rows for shard in shards]
        self.origins = self._extents = Extents([shard.source.path for shard in shards], sizes)
        check_zones(shards)
        if options.timezone and not self.one_shot:
            self.notes += place_repeated_hours(shards, RepeatedHours(options.timezone))
        if self.known_rows is not None:
            self._check_mask(self.known_rows, is_total=True)

    def __repr__(self) -> str:
        rows = "?" if self.known_rows is None else f"{self.known_rows:,}"
        return f"<Table of {rows} rows and {self.width:,} {self.dtype} columns>"

    @property
    def shape(self) -> tuple[int | None, int]:
        """The input rows and the features. A CSV file is read to count its rows."""
        if self.known_rows is None and not self.one_shot:
            for _ in self._read_all(self.block_rows(), None):
                pass
        return self.known_rows, self.width

    @property
    def known_rows(self) -> int | None:
        return self._extents.total

    @property
    def keeps_every_row(self) -> bool:
        options = self.options
        is_filtered = options.mask is not None or any(shard.filters for shard in self.shards)
        return not is_filtered and "skip" not in (options.missing, options.bad_rows)

    @property
    def index_name(self) -> str | None:
        return self.id_names.get("index")

    @property
    def group_name(self) -> str | None:
        return self.id_names.get("group")

    @property
    def times_in_utc(self) -> bool:
        return "index" in self.in_utc

    @property
    def id_bytes(self) -> int:
        """What a row's ids and categories take while blocks are read."""
        usual = 512 * len(self.id_names.keys() - {"weights"}) + 256 * len(self.category_names)
        return usual and max(usual, TEXT_COPIES * self.shards[0].text_length)

    @property
    def width_advice(self) -> str:
        return width_advice(self.shards[0].source)

    @property
    def absent_columns(self) -> list[str]:
        """The columns that some file lacks, and that `fills_absent` reads as missing values."""
        fields = [field for shard in self.shards for field in shard.absent]
        return list({name: None for field in fields for name in field.names or ()})

    @property
    def paths(self) -> list[str]:
        return [stat.path for stat in self.file_stats]

    def has_column(self, column: Column, file_width: int | None) -> bool:
        """Return whether any file has a column. A number counts only in a file of that width."""
        is_number = str(column).removeprefix("-").isdecimal()
        return any(
            finder.with_name(column) or (is_number and len(finder.numbered) == file_width)
            for finder in (ColumnFinder(shard.source) for shard in self.shards)
        )

    def locate(self, positions: Any) -> Any:
        """Return (file, row in that file) for a position, or a list of them for several."""
        found = list(map(self.origins.locate, check_positions(positions, self.shape[0]).tolist()))
        return found if np.ndim(positions) else found[0]

    def describe_row(self, position: int) -> str:
        path, row = self.origins.locate(int(position))
        return f"row {row}" if path is None else f"row {row} of {path}"

    # Reading

    def block_rows(self, size: int = WINDOW) -> int:
        """Return how many rows take about `size` bytes as float64."""
        return max(1, size // (8 * self.width + 8 + self.id_bytes // 16))

    def iter_chunks(self, rows: int = 65_536) -> Iterator[np.ndarray]:
        """Yield the values of every input row, unchecked."""
        return (block.values for block in self._read_all(whole_number("rows", rows), None))

    def blocks(self, rows: int, memory: int | None = None) -> Iterator[Block]:
        """Yield checked blocks of at most `rows` rows, holding `memory` bytes beside them."""
        self.check_memory(memory)
        return map(self._check_block, self._read_all(rows, memory))

    def read(self, start: int, stop: int, ids: Collection[str] = ALL_IDS) -> Block:
        """Return exactly these positions of a seekable table, with only those `ids`."""
        if not (self.seekable and 0 <= start <= stop <= (self.known_rows or 0)):
            raise IndexError(f"cannot read rows {start} to {stop} of {self!r}")
        if not self.known_rows:
            return self.gather([])
        spans = self._extents.cut(start, stop)
        pieces = [self.shards[number].read(span, ids) for number, span in spans]
        return self._check_block(join_blocks(pieces)._replace(start=start))

    def gather(self, positions: Any, memory: int | None = None) -> Block:
        """Return the rows at `positions`, in the order given, whether usable or not."""
        self.check_memory(memory)
        positions = check_positions(positions, self.known_rows)
        order = np.argsort(positions, kind="stable")
        values, done = np.empty((len(order), self.width), self.dtype), 0
        no_ids = {role: to_ids(np.empty(0, dtype)) for role, dtype in self.id_types.items()}
        if self.category_names:
            no_ids["categories"] = np.empty((0, len(self.category_names)), STRINGS)
        # The values go straight to their places, so these blocks hold only ids.
        id_blocks = [Block(0, np.empty((0, 0)), **no_ids)]
        for block in self._gather_ascending(positions[order], memory) if len(order) else ():
            values = values.astype(block.values.dtype, copy=False)
            values[order[done : done + len(block.values)]] = block.values
            id_blocks.append(block._replace(values=np.empty((len(block.values), 0)), usable=None))
            done += len(block.values)
        check_positions(positions, self.known_rows)  # a pass may have counted the rows
        return join_blocks(id_blocks).picked(np.argsort(order))._replace(values=values)

    def iter_shards(self) -> Iterator[Shard]:
        """Yield the shards, or use up the chunks of an iterator."""
        later = self.later_chunks
        return later.iter_shards(self.shards[0]) if later else iter(self.shards)

    def _gather_ascending(self, positions: np.ndarray, memory: int | None) -> Iterator[Block]:
        step = self.block_rows()
        if self.seekable:
            for shard, first in zip(self.shards, self._extents.starts, strict=False):
                low, high = np.searchsorted(positions, [first, first + (shard.rows or 0)])
                for start in range(low, high, step):
                    yield shard.read(positions[start : min(start + step, high)] - first)
            return
        for block in self._read_all(step, memory):
            low, high = np.searchsorted(positions, [block.start, block.start + len(block.values)])
            if low < high:
                yield block.picked(positions[low:high] - block.start)
            if high == len(positions):
                self.check_unchanged()
                return

    def _read_all(self, rows: int, memory: int | None) -> Iterator[Block]:
        """Make one pass over the rows, and note where each shard ends if that is not known."""
        memory = max(READER_MEMORY, 2 * self.min_memory) if memory is None else memory
        start = self.span.start if self.span else 0
        with self.watching_files():
            for number, shard in enumerate(self.iter_shards()):
                self.dtype = shard.dtype  # a later chunk may need a wider type
                for block in shard.stream(rows, max(memory, shard.min_memory)):
                    yield block._replace(start=start)
                    start += len(block.values)
                    del block  # its memory is released before the next is read
                if self.known_rows is None and not self.one_shot:
                    self._extents.set_end(number, start)
        if self.one_shot:
            self._extents.set_end(0, start)
        self._check_mask(start, is_total=True)

    # Checks

    def check_unchanged(self) -> None:
        for stat in self.file_stats:
            stat.check()

    @contextmanager
    def watching_files(self) -> Iterator[None]:
        """Refuse the files if they have changed before or during a pass."""
        self.check_unchanged()
        try:
            yield
        except InputError:
            self.check_unchanged()  # a change is the likelier cause of whatever went wrong
            raise
        self.check_unchanged()

    def check_memory(self, memory: int | None) -> None:
        if memory is not None and memory < self.min_memory:
            source = max(self.shards, key=lambda shard: shard.min_memory).source
            require_memory(memory, self.min_memory, f"decoding a chunk of {source.label}")

    def _check_mask(self, rows: int, is_total: bool) -> None:
        mask = self.options.mask
        if mask is not None and (len(mask) < rows or (is_total and len(mask) > rows)):
            raise InputError(
                f"The where mask has {len(mask):,} values but the input has "
                f"{'' if is_total else 'at least '}{rows:,} rows; give one for each row."
            )

    def _check_block(self, block: Block) -> Block:
        """Mark the rows that are not to be used, and refuse a value that cannot be."""
        options, (start, values, usable) = self.options, block[:3]
        if options.mask is not None:
            self._check_mask(start + len(values), is_total=False)
            usable = _intersect(usable, options.mask[start : start + len(values)])
        finite = finite_rows(values, options.takes_gaps)
        bad = None if finite is None else _intersect(usable, ~finite)
        if bad is not None and bad.any():
            if options.missing != "skip":
                self._report_bad_row(block, int(bad.argmax()))
            if "skip" in (options.missing, options.bad_rows):
                usable = _intersect(usable, ~bad)
        if options.skips_zeros:
            usable = _intersect(usable, np.asarray(values.any(axis=1)))
        if block.weights is not None:
            self._check_weights(block.weights, usable, start)
        return block._replace(usable=None if usable is None or usable.all() else usable)

    def _check_weights(self, weights: np.ndarray, usable: np.ndarray | None, start: int) -> None:
        wrong = _intersect(usable, ~np.isfinite(weights) | (weights < 0))
        if wrong.any():
            weight = weights[wrong.argmax()]
            raise InputError(
                f"The weight of {self.describe_row(start + int(wrong.argmax()))} is "
                f"{'missing' if np.isnan(weight) else weight}; weights must be finite and not "
                f"negative, so repair column {self.id_names['weights']!r}."
            )

    def _report_bad_row(self, block: Block, row: int) -> None:
        options, cells = self.options, block.values[row]
        column = int((np.isinf(cells) if options.takes_gaps else ~np.isfinite(cells)).argmax())
        value = "infinity or a word" if options.tolerates_bad_rows else "infinity"
        value = "a missing value (NaN)" if np.isnan(cells[column]) else value
        name = (self.feature_names or self.column_labels)[column]
        fault = f"There is {value} in column {name!r}, {self.describe_row(block.start + row)}"
        if not options.tolerates_bad_rows:
            raise InputError(
                f"{fault}; repair it, exclude the column, or set missing to 'skip' to drop "
                "such rows."
            )
        if not self._has_warned:
            self._has_warned = True
            warn(f"{fault}; such rows are {'left out' if options.bad_rows == 'skip' else 'novel'}.")

    # Other views of the same rows

    def reopened(self, options: ReadSpec) -> Self:
        """Return the same sources, seen through other options."""
        peeked = self.later_chunks.peeked if self.later_chunks else ()
        shards = open_shards([shard.source for shard in self.shards], options, peeked)
        table = type(self)(shards, options, self.later_chunks)
        table.file_stats = self.file_stats
        if table.shards[0].source is self.shards[0].source:
            table._extents, table.origins = self._extents, self.origins
        return table

    def without_categories(self, labels: Sequence[Column]) -> Self:
        """Return the table without some of the categories in its `spec`."""
        return self.reopened(self.options.for_fit(without=labels))

    def matched(self, names: Sequence[str] | None, width: int) -> Self:
        """Return the table with a model's columns and no others, by name if both have names."""
        if self.width == width and (not names or self.feature_names in (None, list(names))):
            return self
        return self.reopened(self.options.following(ReadSpec.of_names(names, width), "the model"))

    def skipping_zero_rows(self) -> Self:
        """Return the table with rows of zeros, which have no direction, counted as missing."""
        if self.options.missing != "skip" or self.options.skips_zeros:
            return self
        table = copy.copy(self)
        table.options = replace(self.options, skips_zeros=True)
        return table

    def split(self, rows: int) -> Iterator[Self]:
        """Cut a portable table into parts that several processes can read at once.

        Each cut is at the first row group, chunk or file that begins after `rows` more rows. A part
        keeps the table's positions, and has only its own files.
        """
        start, total = 0, self.known_rows or 0
        while start < total:
            spans = self._extents.cut(start, min(start + rows, total))
            part = copy.copy(self)
            part.shards = [self.shards[number].restricted(span) for number, span in spans]
            part.span = range(start, start + sum(len(shard.span or ()) for shard in part.shards))
            part.file_stats = [stat for shard in part.shards for stat in shard.file_stats]
            part.seekable, start = False, part.span.stop
            yield part


def no_rows_error(table: TableReader) -> InputError:
    """Return the error for a table without a usable row, naming any column that is to blame."""
    blank = np.full(table.width, not table.one_shot and table.known_rows != 0)
    for values in table.iter_chunks(table.block_rows()) if blank.any() else ():
        blank &= ~np.isfinite(values).any(axis=0)
        if not blank.any():
            break
    if not blank.any():
        return InputError("The data has no usable rows; check the input and its filters.")
    names = listing(table.column_labels[number] for number in np.flatnonzero(blank).tolist())
    return InputError(
        f"The data has no usable rows, because none has a value in {names}; exclude what is blank."
    )


def _choose_id_types(shards: Sequence[Shard], options: ReadSpec) -> dict[str, np.dtype]:
    """Return for each role a type that holds the ids of all shards."""
    id_types = {}
    for role in ID_ROLES:
        columns = [shard.ids[role] for shard in shards if role in shard.ids]
        if columns:
            typed = [column for column in columns if not column.field.blank] or columns
            id_types[role] = shared_type(column.dtype for column in typed)
    if options.weights is not None:
        id_types["weights"] = np.dtype(float)
    return id_types


def _intersect(usable: np.ndarray | None, mask: np.ndarray) -> np.ndarray:
    return mask if usable is None else usable & mask
