"""The table: shards strung together, with one count of positions across them."""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from pdd_stream.runtime.budget import require_memory
from pdd_stream.runtime.errors import InputError, whole_number
from pdd_stream.tables.arrays.rows import WINDOW
from pdd_stream.tables.blocks import BESIDE, SIDES, Block, joined
from pdd_stream.tables.columns.fields import STRINGS
from pdd_stream.tables.columns.values import finite_rows
from pdd_stream.tables.ids import ids_of, shared_type
from pdd_stream.tables.options import Options
from pdd_stream.tables.positions import Extents, checked_positions
from pdd_stream.tables.recipe import Column, Recipe
from pdd_stream.tables.released import shards_again
from pdd_stream.tables.schema.lookup import width_advice
from pdd_stream.tables.shards import Shard, StreamShard, shards_of

# What a reader may hold when the caller names no limit.
READER_MEMORY = 256 * 10**6
# How often a text is held at once on its way from a file to a result.
TEXT_COPIES = 8


class Table:
    """Rows of numbers from any source, read in blocks. Made by `open_table`.

    `shape`, `feature_names`, `locate` and `iter_chunks` are public; the rest serves the library.
    """

    # The memory that its own rows take.
    resident_bytes = 0

    def __init__(
        self, shards: list[Shard], options: Options, mask: np.ndarray | None = None
    ) -> None:
        self.options, self._mask = options, mask
        self.stamps = list({stamp: None for shard in shards for stamp in shard.stamps})
        self.notes = list({note: None for shard in shards for note in shard.notes})
        # An empty shard often has no columns to speak of.
        self.shards = shards = [shard for shard in shards if shard.rows != 0] or shards[:1]
        first = next((shard for shard in shards if shard.names), shards[0])
        self.recipe, self.width, self.feature_names = first.recipe, first.width, first.names
        self.column_labels: Sequence[Column] = first.names or first.labels or first.recipe.columns
        self.category_names = list(map(str, first.recipe.categories))
        self.declared_categories = first.declared
        self.dtype = np.result_type(*{shard.dtype for shard in shards})
        self.side_names, self.id_types = dict(first.side_names), first.id_types
        if len(shards) > 1:
            self._share_sides()
        # The sides whose times had a zone.
        self.in_utc = {
            side for shard in shards for side, (one, _) in shard.sides.items() if one.utc
        }
        self.extents = Extents(
            [shard.source.path for shard in shards], [shard.rows for shard in shards]
        )
        # Where positions came from; a copy keeps those of its original.
        self.origins = self.extents
        self.one_shot = first.one_shot
        self.seekable = all(shard.seekable for shard in shards)
        self.portable = mask is None and all(shard.portable for shard in shards)
        self.least_memory = max(shard.least_memory for shard in shards)
        if self.known_rows is not None:
            self._check_mask(self.known_rows, whole=True)

    def _share_sides(self) -> None:
        self.id_types = {}
        for side in SIDES:
            if having := [shard for shard in self.shards if side in shard.sides]:
                fields = [shard.sides[side][0] for shard in having]
                typed = [field for field in fields if not field.blank] or fields
                self.id_types[side] = shared_type(field.dtype for field in typed)
                self.side_names.setdefault(side, having[0].side_names[side])
        for shard in self.shards:
            shard.id_types = self.id_types

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "recipe" not in state:
            self.extents = state["layout"]
            # If its files are gone or changed, that is said when the table is used.
            with suppress(InputError):
                self.check_unchanged()
                Table.__init__(self, *shards_again(state), self._mask)

    def __repr__(self) -> str:
        rows = "?" if self.known_rows is None else f"{self.known_rows:,}"
        return f"<Table of {rows} rows and {self.width:,} {self.dtype} columns>"

    @property
    def shape(self) -> tuple[int | None, int]:
        """(input rows, features). A CSV file is read to count; an unread iterator gives None."""
        if self.known_rows is None and not self.one_shot:
            for _ in self._pass(self.block_rows(), None):
                pass
        return self.known_rows, self.width

    def locate(self, positions: Any) -> Any:
        """Return (file, row in that file) for a position, or a list of them for several.

        Rows count from 0 and leave out a header. The file is None for data in memory.
        """
        rows = self.shape[0]
        found = [self.origins.locate(one) for one in checked_positions(positions, rows).tolist()]
        return found if np.ndim(positions) else found[0]

    def iter_chunks(self, rows: int = 65_536) -> Iterator[np.ndarray]:
        """Yield every input row in order, at most `rows` at a time; missing values are NaN."""
        return (found.values for found in self._pass(whole_number("rows", rows), None))

    @property
    def known_rows(self) -> int | None:
        return self.extents.total

    @property
    def keeps_every_row(self) -> bool:
        filtered = self._mask is not None or any(shard.filters for shard in self.shards)
        return not filtered and self.options.missing != "skip"

    @property
    def index_name(self) -> str | None:
        return self.side_names.get("index")

    @property
    def group_name(self) -> str | None:
        return self.side_names.get("group")

    @property
    def times_in_utc(self) -> bool:
        return "index" in self.in_utc

    @property
    def side_bytes(self) -> int:
        """What a row's ids and categories take while blocks are read."""
        usual = 512 * len(self.side_names) + 256 * len(self.category_names)
        return usual and max(usual, TEXT_COPIES * self.shards[0].text_length)

    @property
    def width_advice(self) -> str:
        return width_advice(self.shards[0].source)

    @property
    def paths(self) -> list[str]:
        return [stamp.path for stamp in self.stamps]

    def block_rows(self, size: int = WINDOW) -> int:
        """Return how many rows take about `size` bytes as float64."""
        return max(1, size // (8 * self.width + 8 + self.side_bytes // 16))

    def blocks(self, rows: int, memory: int | None = None) -> Iterator[Block]:
        """Yield checked blocks of at most `rows` rows, holding `memory` bytes beside them."""
        self._check_memory(memory)
        return map(self._checked, self._pass(rows, memory))

    def read(self, start: int, stop: int, sides: Collection[str] = BESIDE) -> Block:
        """Return exactly these positions of a seekable table, with only those `sides`."""
        if not (self.seekable and 0 <= start <= stop <= (self.known_rows or 0)):
            raise IndexError(f"cannot read rows {start} to {stop} of {self!r}")
        if not self.known_rows:
            return self.gather([])
        found = [
            self.shards[number].read(low, high, self.dtype, sides)
            for number, low, high in self.extents.spans(start, stop)
        ]
        return self._checked(joined(found)._replace(start=start))

    def gather(self, positions: Any, memory: int | None = None) -> Block:
        """Return the rows at `positions`, in the order given, whether usable or not."""
        self._check_memory(memory)
        positions = checked_positions(positions, self.known_rows)
        order = np.argsort(positions, kind="stable")
        values, done = np.empty((len(order), self.width), self.dtype), 0
        none = {side: ids_of(np.empty(0, dtype)) for side, dtype in self.id_types.items()}
        if self.category_names:
            none["categories"] = np.empty((0, len(self.category_names)), STRINGS)
        beside = [Block(0, np.empty((0, 0)), None, none.pop("index", None), **none)]
        for found in self._gathered(positions[order], memory):
            values = values.astype(found.values.dtype, copy=False)
            values[order[done : done + len(found.values)]] = found.values
            beside.append(found._replace(values=np.empty((len(found.values), 0)), usable=None))
            done += len(found.values)
        checked_positions(positions, self.known_rows)
        return joined(beside).picked(np.argsort(order))._replace(values=values)

    def take(self, positions: Any, memory: int | None = None) -> tuple[np.ndarray, Any]:
        """Return the values and the index (or None) at `positions`, in the order given."""
        found = self.gather(positions, memory)
        return found.values, found.index

    def reopened(self, options: Options) -> "Table":
        """Return the same sources and mask, seen through other options."""
        first = self.shards[0]
        if isinstance(first, StreamShard):
            shards = [first.reopened(options)]
        else:
            shards = shards_of([shard.source for shard in self.shards], options)
        table = type(self)(shards, options, self._mask)
        table.stamps = self.stamps
        if table.shards[0].source is first.source:
            table.extents, table.origins = self.extents, self.origins
        return table

    def mixed(self, without: Sequence[Column] = ()) -> "Table":
        """Return the table as `fit` reads it: with its categories less `without`, and its gaps."""
        options, like = self.options, self.options.like
        if options.mixed and not without:
            return self
        if like:
            return self.reopened(options.following(like.as_mixed(without), options.owner))
        return self.reopened(replace(options, mixed=True, without=(*options.without, *without)))

    def matched(self, names: Sequence[str] | None, width: int) -> "Table":
        """Return the table with a model's columns and no others, by name if both have names."""
        if self.width == width and (not names or self.feature_names in (None, list(names))):
            return self
        return self.reopened(self.options.following(Recipe.of_release(names, width), "the model"))

    def skipping_zero_rows(self) -> "Table":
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

    def check_unchanged(self) -> None:
        for stamp in self.stamps:
            stamp.check()

    def describe_row(self, position: int) -> str:
        path, row = self.origins.locate(int(position))
        return f"row {row}" if path is None else f"row {row} of {path}"

    def _check_memory(self, memory: int | None) -> None:
        if memory is not None and memory < self.least_memory:
            source = max(self.shards, key=lambda shard: shard.least_memory).source
            require_memory(memory, self.least_memory, f"decoding a chunk of {source.label}")

    def _check_mask(self, rows: int, whole: bool) -> None:
        size = rows if self._mask is None else len(self._mask)
        if size < rows or (whole and size > rows):
            raise InputError(
                f"The where mask has {size:,} values but the input has "
                f"{'' if whole else 'at least '}{rows:,} rows; give one for each row."
            )

    def _pass(self, rows: int, memory: int | None) -> Iterator[Block]:
        memory = max(READER_MEMORY, 2 * self.least_memory) if memory is None else memory
        start = 0
        with self._unchanging():
            for number, shard in enumerate(self.shards):
                for found in shard.stream(rows, memory, self.dtype):
                    self.dtype = found.values.dtype
                    yield found._replace(start=start)
                    start += len(found.values)
                    del found  # a mapped window is released before the next is made
                self.extents.ends_at(number, start)
        self._check_mask(start, whole=True)

    @contextmanager
    def _unchanging(self) -> Iterator[None]:
        self.check_unchanged()
        try:
            yield
        except InputError:
            self.check_unchanged()  # the likelier cause of whatever went wrong
            raise
        self.check_unchanged()

    def _checked(self, block: Block) -> Block:
        start, values, usable = block[:3]
        masks: list[Any] = [usable]
        if self._mask is not None:
            self._check_mask(start + len(values), whole=False)
            masks.append(self._mask[start : start + len(values)])
        finite = finite_rows(values, self.options.takes_gaps)
        if self.options.missing == "skip":
            masks += [finite, values.any(axis=1) if self.options.skips_zeros else None]
        for mask in masks[1:]:
            usable = usable if mask is None else mask if usable is None else usable & mask
        if finite is not None and (bad := ~finite if usable is None else usable & ~finite).any():
            row = int(bad.argmax())
            faulty = np.isinf(values[row]) if self.options.takes_gaps else ~np.isfinite(values[row])
            column = int(faulty.argmax())
            fault = "a missing value (NaN)" if np.isnan(values[row, column]) else "infinity"
            raise InputError(
                f"There is {fault} in column {(self.feature_names or self.column_labels)[column]!r}"
                f", {self.describe_row(start + row)}; repair it, exclude the column, or set "
                "missing to 'skip' to drop such rows."
            )
        return block._replace(usable=None if usable is None or usable.all() else usable)

    def _gathered(self, ascending: np.ndarray, memory: int | None) -> Iterator[Block]:
        step = self.block_rows()
        if not len(ascending):
            return
        if self.seekable:
            for shard, first in zip(self.shards, self.extents.starts, strict=False):
                low, high = np.searchsorted(ascending, [first, first + (shard.rows or 0)])
                for at in range(low, high, step):
                    yield shard.gather(ascending[at : min(at + step, high)] - first, self.dtype)
            return
        for found in self._pass(step, memory):
            low, high = np.searchsorted(ascending, [found.start, found.start + len(found.values)])
            if low < high:
                yield found.picked(ascending[low:high] - found.start)
            if high == len(ascending):
                return self.check_unchanged()
