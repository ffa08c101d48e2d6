"""`TableReader`: shards strung together, with one count of positions across them."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np

from pdd_stream.runtime.errors import InputError, listing, warn, whole_number
from pdd_stream.runtime.memory import require_memory
from pdd_stream.tables.arrays import WINDOW
from pdd_stream.tables.blocks import ALL_IDS, ID_ROLES, Block, Extents, check_positions, join_blocks
from pdd_stream.tables.ids import ids_of, shared_type
from pdd_stream.tables.readers.feature_maps import split_positions
from pdd_stream.tables.schema import find_roles, width_advice
from pdd_stream.tables.shard import Shard, open_shards, place_repeated_hours
from pdd_stream.tables.source import STRINGS, Role, Source
from pdd_stream.tables.spec import Column, ReadSpec
from pdd_stream.tables.timezones import RepeatedHours
from pdd_stream.tables.values import finite_rows

# What a reader may hold when the caller names no limit.
READER_MEMORY = 256 * 10**6
# How often a text is held at once on its way from a file to a result.
TEXT_COPIES = 8


class LaterChunks:
    """The chunks of an iterator after its first. They can be read only once."""

    def __init__(self, peeked: list[Source], rest: Iterator[Source]) -> None:
        # Those that were opened early, to find out what a column is that starts blank.
        self.peeked = peeked
        self._rest: Iterator[Source] | None = rest
        # This is shown every chunk, the first too, when it is read.
        self.observe: Callable[[Shard], None] | None = None

    def claim(self) -> Iterator[Source]:
        rest, self._rest = self._rest, None
        if rest is None:
            raise InputError(
                "An iterator can be read only once; give a list, an array or a file instead."
            )
        return self._drain(rest)

    def _drain(self, rest: Iterator[Source]) -> Iterator[Source]:
        while self.peeked:
            yield self.peeked.pop(0)
        yield from rest


class TableReader:
    """Reads rows of numbers in blocks. This is the library's side of a `Table`; see `as_table`.

    Args:
        shards: The files or objects, in order. For an iterator, just its first chunk.
        options: How they were opened. `spec` has what was found in them.
        mask: One flag for each row, which is False if `where` drops it.
        later_chunks: The rest of an iterator.
    """

    # The memory that its own rows take.
    resident_bytes = 0
    # The positions that it reads, if `split` made it. Each shard then has a range of its own.
    span: Any = None
    _shard_spans: Sequence[range] = ()

    def __init__(
        self,
        shards: list[Shard],
        options: ReadSpec,
        mask: np.ndarray | None = None,
        later_chunks: LaterChunks | None = None,
    ) -> None:
        self.options, self._mask, self.later_chunks = options, mask, later_chunks
        self.file_stats = list({stat: None for shard in shards for stat in shard.file_stats})
        self.notes = list({note: None for shard in shards for note in shard.notes})
        self.has_weights = any("weights" in shard.ids for shard in shards)
        # An empty shard often has no columns to speak of.
        self.shards = shards = [shard for shard in shards if shard.rows != 0] or shards[:1]
        first = next((shard for shard in shards if shard.names), shards[0])
        self.spec, self.width, self.feature_names = first.spec, first.width, first.names
        self.column_labels: Sequence[Column] = first.names or first.labels or first.spec.columns
        self.category_names = list(map(str, first.spec.categories))
        self.declared_categories = first.declared_categories
        self.dtype = np.result_type(*{shard.dtype for shard in shards})
        self.id_names, self.id_types = dict(first.id_names), first.id_types
        if len(shards) > 1:
            self._share_id_types()
        # The roles of the ids whose times had a zone.
        self.in_utc = {role for shard in shards for role, column in shard.ids.items() if column.utc}
        _check_zones(shards)
        self.one_shot = later_chunks is not None
        if options.timezone and not self.one_shot:
            self.notes += place_repeated_hours(shards, RepeatedHours(options.timezone))
        sizes = [None if self.one_shot else shard.rows for shard in shards]
        self.extents = Extents([shard.source.path for shard in shards], sizes)
        # Where positions came from; a copy keeps those of its original.
        self.origins = self.extents
        self.seekable = not self.one_shot and all(shard.seekable for shard in shards)
        self.portable = (
            not self.one_shot and mask is None and all(shard.portable for shard in shards)
        )
        self.min_memory = max(shard.min_memory for shard in shards)
        self._has_warned = False
        if self.known_rows is not None:
            self._check_mask(self.known_rows, whole=True)

    def _share_id_types(self) -> None:
        self.id_types = {}
        for role in ID_ROLES:
            columns = [shard.ids[role] for shard in self.shards if role in shard.ids]
            if columns:
                typed = [column for column in columns if not column.field.blank] or columns
                self.id_types[role] = shared_type(column.dtype for column in typed)
                self.id_names.setdefault(role, str(columns[0].name))
        if self.options.weights is not None:
            self.id_types["weights"] = np.dtype(float)
        for shard in self.shards:
            shard.id_types = self.id_types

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
        return self.extents.total

    @property
    def keeps_every_row(self) -> bool:
        filtered = self._mask is not None or any(shard.filters for shard in self.shards)
        return not filtered and "skip" not in (self.options.missing, self.options.bad_rows)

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
    def has_mask(self) -> bool:
        return self._mask is not None

    @property
    def paths(self) -> list[str]:
        return [stat.path for stat in self.file_stats]

    def locate(self, positions: Any) -> Any:
        """Return (file, row in that file) for a position, or a list of them for several."""
        checked = check_positions(positions, self.shape[0]).tolist()
        found = [self.origins.locate(position) for position in checked]
        return found if np.ndim(positions) else found[0]

    def describe_row(self, position: int) -> str:
        path, row = self.origins.locate(int(position))
        return f"row {row}" if path is None else f"row {row} of {path}"

    def check_unchanged(self) -> None:
        for stat in self.file_stats:
            stat.check()

    # Reading

    def block_rows(self, size: int = WINDOW) -> int:
        """Return how many rows take about `size` bytes as float64."""
        return max(1, size // (8 * self.width + 8 + self.id_bytes // 16))

    def iter_chunks(self, rows: int = 65_536) -> Iterator[np.ndarray]:
        """Yield the values of every input row, unchecked."""
        return (block.values for block in self._read_all(whole_number("rows", rows), None))

    def blocks(self, rows: int, memory: int | None = None) -> Iterator[Block]:
        """Yield checked blocks of at most `rows` rows, holding `memory` bytes beside them."""
        self._check_memory(memory)
        return map(self._check_block, self._read_all(rows, memory))

    def read(self, start: int, stop: int, ids: Collection[str] = ALL_IDS) -> Block:
        """Return exactly these positions of a seekable table, with only those `ids`."""
        if not (self.seekable and 0 <= start <= stop <= (self.known_rows or 0)):
            raise IndexError(f"cannot read rows {start} to {stop} of {self!r}")
        if not self.known_rows:
            return self.gather([])
        pieces = [
            self.shards[number].read(low, high, self.dtype, ids)
            for number, low, high in self.extents.spans(start, stop)
        ]
        return self._check_block(join_blocks(pieces)._replace(start=start))

    def gather(self, positions: Any, memory: int | None = None) -> Block:
        """Return the rows at `positions`, in the order given, whether usable or not."""
        self._check_memory(memory)
        positions = check_positions(positions, self.known_rows)
        order = np.argsort(positions, kind="stable")
        values, done = np.empty((len(order), self.width), self.dtype), 0
        no_ids = {role: ids_of(np.empty(0, dtype)) for role, dtype in self.id_types.items()}
        if self.category_names:
            no_ids["categories"] = np.empty((0, len(self.category_names)), STRINGS)
        # The values go straight to their places, so these blocks hold only ids.
        id_blocks = [Block(0, np.empty((0, 0)), None, no_ids.pop("index", None), **no_ids)]
        for block in self._gather_ascending(positions[order], memory):
            values = values.astype(block.values.dtype, copy=False)
            values[order[done : done + len(block.values)]] = block.values
            id_blocks.append(block._replace(values=np.empty((len(block.values), 0)), usable=None))
            done += len(block.values)
        check_positions(positions, self.known_rows)  # a pass may have counted the rows
        return join_blocks(id_blocks).picked(np.argsort(order))._replace(values=values)

    def _gather_ascending(self, positions: np.ndarray, memory: int | None) -> Iterator[Block]:
        step = self.block_rows()
        if not len(positions):
            return
        if self.seekable:
            for shard, first in zip(self.shards, self.extents.starts, strict=False):
                low, high = np.searchsorted(positions, [first, first + (shard.rows or 0)])
                for start in range(low, high, step):
                    yield shard.gather(
                        positions[start : min(start + step, high)] - first, self.dtype
                    )
            return
        for block in self._read_all(step, memory):
            low, high = np.searchsorted(positions, [block.start, block.start + len(block.values)])
            if low < high:
                yield block.picked(positions[low:high] - block.start)
            if high == len(positions):
                self.check_unchanged()
                return

    def _read_all(self, rows: int, memory: int | None) -> Iterator[Block]:
        """Make one pass over the rows, and note where each shard ends."""
        memory = max(READER_MEMORY, 2 * self.min_memory) if memory is None else memory
        start = self.span.start if self.span else 0
        with self.watching_files():
            for number, shard in enumerate(self.iter_shards()):
                # A later chunk may need a wider type, and no value is ever rounded.
                if shard.rows != 0:
                    self.dtype = np.promote_types(self.dtype, shard.dtype)
                span = self._shard_spans[number] if self.span else None
                for block in shard.stream(rows, max(memory, shard.min_memory), self.dtype, span):
                    yield block._replace(start=start)
                    start += len(block.values)
                    del block  # its memory is released before the next is read
                if not (self.span or self.one_shot):
                    self.extents.ends_at(number, start)
        if self.one_shot:
            self.extents.ends_at(0, start)
        self._check_mask(start, whole=True)

    def iter_shards(self) -> Iterator[Shard]:
        """Yield the shards, or use up an iterator's chunks, of which the first sets the columns."""
        if self.later_chunks is None:
            yield from self.shards
            return
        later, first = self.later_chunks.claim(), self.shards[0]
        options = first.options_for_others("the first chunk")
        chunk, start, images = first, 0, 0
        repeated_hours = RepeatedHours(options.timezone or "UTC")
        unused_blanks = _find_unused_blanks(first)
        while True:
            chunk.id_types = {
                role: chunk.id_types.get(role, id_type) for role, id_type in self.id_types.items()
            }
            place_repeated_hours([chunk], repeated_hours)
            if self.later_chunks.observe:
                self.later_chunks.observe(chunk)
            yield chunk
            source = next(later, None)
            if source is None:
                return
            start, images = start + (chunk.rows or 0), images + chunk.source.images
            source.kind = f"chunk from row {start}"
            _check_still_blank(source, unused_blanks, options)
            chunk = Shard(split_positions(source, options, images), options)
            _check_zones([first, chunk])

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

    # Checks

    def _check_memory(self, memory: int | None) -> None:
        if memory is not None and memory < self.min_memory:
            source = max(self.shards, key=lambda shard: shard.min_memory).source
            require_memory(memory, self.min_memory, f"decoding a chunk of {source.label}")

    def _check_mask(self, rows: int, whole: bool) -> None:
        size = rows if self._mask is None else len(self._mask)
        if size < rows or (whole and size > rows):
            raise InputError(
                f"The where mask has {size:,} values but the input has "
                f"{'' if whole else 'at least '}{rows:,} rows; give one for each row."
            )

    def _check_block(self, block: Block) -> Block:
        """Mark the rows that are not to be used, and refuse a value that cannot be."""
        options, (start, values, usable) = self.options, block[:3]
        if self._mask is not None:
            self._check_mask(start + len(values), whole=False)
            usable = _both(usable, self._mask[start : start + len(values)])
        finite = finite_rows(values, options.takes_gaps)
        bad = None if finite is None else _both(usable, ~finite)
        if bad is not None and bad.any():
            if options.missing != "skip":
                self._report_bad_row(block, int(bad.argmax()))
            if "skip" in (options.missing, options.bad_rows):
                usable = _both(usable, ~bad)
        if options.skips_zeros:
            usable = _both(usable, np.asarray(values.any(axis=1)))
        if block.weights is not None:
            self._check_weights(block.weights, usable, start)
        return block._replace(usable=None if usable is None or usable.all() else usable)

    def _check_weights(self, weights: np.ndarray, usable: np.ndarray | None, start: int) -> None:
        wrong = _both(usable, ~np.isfinite(weights) | (weights < 0))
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
        """Return the same sources and mask, seen through other options."""
        peeked = self.later_chunks.peeked if self.later_chunks else ()
        shards = open_shards([shard.source for shard in self.shards], options, peeked)
        table = type(self)(shards, options, self._mask, self.later_chunks)
        table.file_stats = self.file_stats
        if table.shards[0].source is self.shards[0].source:
            table.extents, table.origins = self.extents, self.origins
        return table

    def with_categories(self, without: Sequence[Column] = ()) -> Self:
        """Return the table as `fit` reads it: with missing values, and categories but `without`."""
        options = self.options
        if options.with_categories and not without:
            return self
        if options.like:
            return self.reopened(options.following(options.like.for_fit(without), options.owner))
        exclude = (*options.exclude, *without)
        return self.reopened(replace(options, with_categories=True, exclude=exclude))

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

    def shard_masks(self) -> Sequence[np.ndarray | None]:
        """Return each shard's share of a `where` mask."""
        if self._mask is None or not self.shape[0]:
            return [None] * len(self.shards)
        return np.split(self._mask, self.extents.starts[1:-1])

    def split(self, rows: int) -> Iterator["TableReader"]:
        """Cut a portable table into parts that several processes can read at once.

        Each cut is at the first row group, chunk or file that begins after `rows` more rows. A part
        keeps the table's positions, and has only its own files.
        """
        start, total = 0, self.known_rows or 0
        while start < total:
            *_, (number, _, min_stop) = self.extents.spans(start, min(start + rows, total))
            shard = self.shards[number]
            entries = shard.source.entries(shard.fields)
            after = bisect_left(entries, min_stop)
            first, end = self.extents.starts[number : number + 2]
            stop = first + entries[after] if after < len(entries) else end
            yield self._restricted(range(start, stop))
            start = stop

    def _restricted(self, span: range) -> "TableReader":
        part = TableReader.__new__(TableReader)
        vars(part).update(vars(self))
        pieces = list(self.extents.spans(span.start, span.stop))
        part.span, part._shard_spans = span, [range(low, high) for _, low, high in pieces]
        part.shards = [self.shards[number] for number, _, _ in pieces]
        part.file_stats = [stat for shard in part.shards for stat in shard.file_stats]
        part.seekable = False
        return part


def _both(first: np.ndarray | None, second: np.ndarray) -> np.ndarray:
    return second if first is None else first & second


def _check_zones(shards: Sequence[Shard]) -> None:
    """Refuse times with a zone in one shard beside times without in another."""
    for role in ID_ROLES if len(shards) > 1 else ():
        columns = [shard.ids[role] for shard in shards if role in shard.ids and shard.rows != 0]
        by_zone = {column.utc: column for column in columns if column.dtype.kind == "M"}
        if len(by_zone) > 1:
            remedy = "set timezone to the zone of those" if role == "index" else "give all a zone"
            raise InputError(
                f"The times in column {by_zone[True].name!r} have a zone in "
                f"{by_zone[True].source.label} but none in {by_zone[False].source.label}; {remedy}."
            )


def _find_unused_blanks(first: Shard) -> set[Column]:
    """Return the columns that an iterator's first chunks had left out for having no values."""
    options = first.options
    if options.like or options.columns is not None:
        return set()
    fields = [field for field in first.source.fields if field.blank]
    blank: set[Column] = {name for field in fields for name in field.names or ()}
    named = {*options.exclude, *first.id_names.values(), *(test.column for test in options.where)}
    return (blank & set(first.spec.left_out)) - set(options.known_roles) - named


def _check_still_blank(source: Source, names: set[Column], options: ReadSpec) -> None:
    roles = find_roles([source], options) if names else {}
    numbers = sorted(str(name) for name in names if roles.get(name) is Role.NUMBER)
    if numbers:
        raise InputError(
            f"{listing(numbers)} was left out for having no values in the first chunks, but has "
            f"numbers in {source.label}; name it in columns to use it, or in exclude."
        )
