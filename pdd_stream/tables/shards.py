"""One source seen through the options: its batches of columns turned into blocks."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays.rows import WINDOW
from pdd_stream.tables.blocks import BESIDE, SIDES, Block, joined
from pdd_stream.tables.columns.fields import TEXT, Batch, Field, Pick, Source, arrays_of, decoded
from pdd_stream.tables.columns.values import (
    among,
    feature_dtype,
    first_inexact,
    may_round,
    number_of,
)
from pdd_stream.tables.columns.words import is_missing
from pdd_stream.tables.formats.maps import by_position
from pdd_stream.tables.ids import ids_of, spelled, spelling
from pdd_stream.tables.options import Options
from pdd_stream.tables.recipe import Column, Recipe
from pdd_stream.tables.schema.choice import recipe_of, schema_of
from pdd_stream.tables.schema.filters import Filter
from pdd_stream.tables.schema.lookup import check_width
from pdd_stream.tables.schema.roles import roles_in

# A block has room for about so much of ids and filter columns in each row.
SIDE_BYTES = 32
_INEXACT = "float64 cannot hold exactly; make that column the index, exclude it, or convert it"


class NoFeaturesError(InputError):
    """Nothing in the source can be used."""


class Span(NamedTuple):
    """Features that lie in one field and have the same fillers."""

    field: Field
    within: slice | list[int]
    fillers: tuple[float | str, ...]


class Shard:
    """Turns the batches of one source into blocks, whose `start` counts within the source."""

    one_shot = False
    order: tuple[int, ...] = ()
    declared: Sequence[str] = ()

    def __init__(self, source: Source, options: Options) -> None:
        self.source, self.rows, self.options = source, source.rows, options
        self.notes: list[str] = []
        self.spans: list[Span] = []
        self.filters: list[Filter] = []
        self.categories: list[tuple[Pick, list[str]]] = []
        self.sides: dict[str, Pick] = {}
        self.side_names: dict[str, str] = {}
        # The features' names, and their names or places, in this source.
        self.names = options.like.names if options.like and self.rows == 0 else None
        self.labels: Sequence[Column] = ()
        self.recipe = options.like or Recipe(())
        if not self._take_whole():
            # An empty shard often lacks the columns that the options name; an array has them.
            vague = source.stamps or not options.like or options.owner not in (None, "the model")
            vague = vague or not any(field.width for field in source.fields if not field.side)
            with suppress(*[InputError] * bool(self.rows == 0 and vague)):
                self._choose()
        if not (self.spans or self.categories) and self.rows != 0:
            raise NoFeaturesError(
                f"No numeric column is left in {source.label}; give at least one."
            )
        self.notes, self.stamps = [*source.notes, *self.notes], list(source.stamps)
        self.width = self.recipe.width
        dtypes = {feature_dtype(one.dtype, one.nullable or bool(f)) for one, _, f in self.spans}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(*dtypes or [float])
        # The types that the sides are given in. A table sets them where its shards differ.
        self.id_types = {side: field.dtype for side, (field, _) in self.sides.items()}
        self.fields = self._fields_for(BESIDE)
        self.arrays = arrays_of(self.fields)
        self.seekable, self.portable = bool(self.arrays), bool(source.entries(self.fields))
        for array in self.arrays:
            if array.problem:
                raise array.problem
            self.notes += array.notes
            self.stamps += array.stamps
            self.seekable &= array.seekable
        self.least_memory = 0 if self.seekable else source.least_memory(self.fields)

    def _take_whole(self) -> bool:
        """Take a lone matrix as it is if nothing is to be chosen, with no work for each column."""
        source, options, like = self.source, self.options, self.options.like
        if len(source.fields) != 1 or not (field := source.fields[0]).numeric:
            return False
        if field.names or field.hint or field.side or not field.width:
            return False
        if options.columns is not None or options.exclude or options.where or options.categories:
            return False
        if options.fillers or any(getattr(options, side) is not None for side in SIDES):
            return False
        if like and (like.width != field.width or like.categories or options.order):
            return False
        check_width(source, field.width)
        self.labels = range(field.width)
        # Its columns may have been listed in another order.
        if like and like.file_width == field.width and not like.in_order:
            return False
        self.spans = [Span(field, slice(0, field.width), ())]
        self.recipe = like or recipe_of(
            source, options, (), columns=self.labels, file_width=field.width
        )
        return True

    def _choose(self) -> None:
        source, schema = self.source, schema_of(self.source, self.options)
        fillers = schema.fillers()

        def fillers_of(label: Column) -> tuple[float | str, ...]:
            return fillers.get(None, ()) + fillers.get(label, ())

        stored = list(dict.fromkeys([*schema.filtered, *schema.categories, *schema.sides.values()]))
        exact = dict(zip(stored, source.as_ids(stored), strict=True))
        for pick, (_, wanted) in zip(schema.filtered, self.options.where, strict=True):
            name = str(schema.label(pick))
            self.filters.append(Filter.on(source, pick, exact[pick], wanted, name))
        keyed = zip(schema.features, map(fillers_of, schema.labels), strict=True)
        for (field, own), picks in groupby(keyed, lambda one: (one[0][0], one[1])):
            at = [number for (_, number), _ in picks]
            if self.options.filler_words and field.array and not (field.hint or field.exact):
                field = source.as_id(field, at[0])[0]  # objects, among which words may lie
            field, at = source.narrowed(field, at)
            adjacent = at == list(range(at[0], at[-1] + 1))
            self.spans.append(Span(field, slice(at[0], at[-1] + 1) if adjacent else at, own))
        for pick, label in zip(schema.categories, schema.category_labels, strict=True):
            self.categories.append((exact[pick], list(map(spelling, fillers_of(label)))))
        for side, pick in schema.sides.items():
            self.sides[side], self.side_names[side] = exact[pick], str(schema.label(pick))
        self.recipe, self.labels = schema.recipe(), list(map(schema.label, schema.features))
        if self.recipe.ids_dtype and (index := schema.sides.get("index")):
            kinds = {np.dtype(self.recipe.ids_dtype).kind, index[0].dtype.kind}
            if not exact[index][0].numeric and (kinds == {"f"} or kinds <= set("biu")):
                # Plain numbers, as they were for the model that asks.
                field, (number,) = source.narrowed(index[0], [index[1]])
                self.sides["index"] = field, number
        if self.labels and all(isinstance(label, str) for label in self.labels):
            self.names = self.recipe.names or list(map(str, self.labels))
        self.notes = [*schema.notes, *(note for one in self.filters for note in one.notes)]
        self.order = schema.order()
        named = zip(schema.categories, schema.category_labels, strict=True)
        self.declared = [str(label) for pick, label in named if pick in schema.declared]

    def stream(
        self, rows: int, memory: int, dtype: np.dtype, span: range | None = None
    ) -> Iterator[Block]:
        """Yield all the rows, or a `span` that lies between entries of the source."""
        if self.seekable:
            span = span or range(self.rows or 0)
            for start in span[::rows]:
                yield self.read(start, min(start + rows, span.stop), dtype)
            return
        start = span.start if span else 0
        batches = partial(self.source.batches_in, span) if span else self.source.batches
        for batch in batches(self.fields, rows, memory):
            count = len(batch[self.fields[0]])
            yield self._assemble(batch, dtype, range(start, start + count))
            start += count

    def read(
        self, start: int, stop: int, dtype: np.dtype, sides: Collection[str] = BESIDE
    ) -> Block:
        fields = self._fields_for(sides)
        arrays = arrays_of(fields)
        # Blocks are sized for the columns in use, which may be few of those that are read.
        row_bytes = sum(array.row_bytes for array in arrays if not array.dtype.hasobject)
        step = max(WINDOW // max(row_bytes, 1), 2)
        if stop - start > step and row_bytes > 2 * self.width * dtype.itemsize + SIDE_BYTES:
            starts = range(start, stop, step)
            return joined([self.read(at, min(at + step, stop), dtype, sides) for at in starts])
        stored = {array: array.read(start, stop) for array in arrays}
        return self._assemble(decoded(fields, stored), dtype, range(start, stop), sides)

    def _fields_for(self, sides: Collection[str]) -> list[Field]:
        picks: list[Any] = [*self.spans, *(self.sides[one] for one in self.sides if one in sides)]
        picks += [one.pick for one in self.filters]
        picks += [pick for pick, _ in self.categories if "categories" in sides]
        return list(dict.fromkeys(pick[0] for pick in picks))

    @cached_property
    def text_length(self) -> int:
        """The characters in a row's ids and categories. Streams bound their own batches."""
        fields = (one for one in self.fields if one.dtype == TEXT and one.array and self.rows)
        samples = filter(None, map(self.source.sample, fields))
        return sum(sum(map(len, cells)) // len(cells) for cells in samples)

    def gather(self, rows: np.ndarray, dtype: np.dtype) -> Block:
        stored = {array: array.gather(rows) for array in self.arrays}
        return self._assemble(decoded(self.fields, stored), dtype, rows)

    def _assemble(
        self,
        batch: Batch,
        dtype: np.dtype,
        numbers: range | np.ndarray,
        wanted: Collection[str] = BESIDE,
    ) -> Block:
        keep, count = None, len(numbers)
        for one in self.filters:
            kept = one.keeps(batch[one.pick[0]][:, one.pick[1]])
            keep = kept if keep is None else keep & kept
        pieces, before = [], 0
        for field, within, fillers in self.spans:
            pieces.append(self._numbers(batch[field][:, within], fillers, before, numbers))
            before += pieces[-1].shape[1]
        sides: dict[str, Any] = {"index": None}
        for side, id_type in self.id_types.items():
            if side not in wanted:
                continue
            if (pick := self.sides.get(side)) and not pick[0].blank:
                sides[side] = ids_of(batch[pick[0]][:, pick[1]], id_type)
            else:
                sides[side] = ids_of(np.ma.MaskedArray(np.zeros(count, id_type), True))
        if self.categories and "categories" in wanted:
            columns = [spelled(ids_of(batch[field][:, at])) for (field, at), _ in self.categories]
            for column, (_, blanks) in zip(columns, self.categories, strict=True):
                for blank in blanks:
                    column[column == blank] = ""
            sides["categories"] = np.stack(columns, axis=1)
        return Block(0, _side_by_side(pieces, (count, self.width), dtype), keep, **sides)

    def _numbers(self, piece: np.ndarray, fillers: Any, before: int, numbers: Any) -> np.ndarray:
        """Return one span's values as numbers that float64 holds, with its fillers masked."""

        def fault(row: int, column: int, value: str, cause: str) -> InputError:
            return InputError(
                f"Column {self.labels[before + column]!r} holds {value} in row {numbers[row]} of "
                f"{self.source.label}, which {cause}."
            )

        if piece.dtype.kind in "UT":
            cells = ids_of(piece)
            piece = np.full(cells.shape, np.nan)
            for (row, column), text in np.ndenumerate(cells):
                if "," not in text and (number := number_of(text)) is not None:
                    piece[row, column] = number
                    if text.lstrip("+-").isdecimal() and number != float(number):
                        raise fault(row, column, text[:60], _INEXACT)
                elif self.recipe.columns[before + column] in self.recipe.blank:
                    continue
                elif not is_missing(text) and text.strip() not in fillers:
                    cause = "is not a number; repair it, or name it in na_values"
                    raise fault(row, column, repr(str(text[:60])), cause)
        if fillers:
            piece = np.ma.MaskedArray(piece, among(piece, fillers) | np.ma.getmaskarray(piece))
        if may_round(piece.dtype) and (cell := first_inexact(np.ma.filled(piece, 0))):
            raise fault(*cell, str(piece[cell]), _INEXACT)
        return piece


class StreamShard(Shard):
    """The chunks of an iterator. The first is at hand and sets the columns."""

    one_shot = True

    def __init__(self, first: Shard, unread: list[Iterator[Source]]) -> None:
        vars(self).update(vars(first))
        self.rows, self.seekable, self.portable = None, False, False
        # Shared with reopened copies, so that whichever reads first uses the iterator up.
        self._first, self._unread = first, unread

    def reopened(self, options: Options) -> Shard:
        return StreamShard(shards_of([self.source], options)[0], self._unread)

    def stream(
        self, rows: int, memory: int, dtype: np.dtype, span: range | None = None
    ) -> Iterator[Block]:
        if not self._unread:
            raise InputError(
                "An iterator can be read only once; give a list, an array or a file instead."
            )
        chunk, rest, start = self._first, self._unread.pop(), 0
        options, images = _like_first(self, "the first chunk"), 0
        while True:
            # A later chunk may need a wider type, and no value is ever rounded.
            dtype = np.promote_types(dtype, chunk.dtype) if chunk.rows != 0 else dtype
            chunk.id_types = {
                side: chunk.id_types.get(side, first) for side, first in self.id_types.items()
            }
            for found in chunk.stream(rows, max(memory, chunk.least_memory), dtype):
                start += len(found.values)
                yield found
            if (source := next(rest, None)) is None:
                return
            source.kind, images = f"chunk from row {start}", images + chunk.source.images
            chunk = Shard(by_position(source, options, images), options)


def shards_of(sources: Sequence[Source], options: Options) -> list[Shard]:
    """Give all sources the columns of the first that has rows, and names if any has."""
    seen, images = [], 0
    for source in sources:
        seen.append(by_position(source, options, images))
        images += seen[-1].images
    if len(seen) == 1:
        return [Shard(seen[0], options)]
    filled = [source for source in seen if source.rows != 0] or seen
    named = (one for one in filled if any(field.names and not field.side for field in one.fields))
    lead = next(named, filled[0])
    if not options.like and any(field.blank for field in lead.fields):
        options = replace(options, roles=roles_in(filled, options))
    first = Shard(lead, options)
    others = _like_first(first, lead.label)
    return [first if source is lead else Shard(source, others) for source in seen]


def _like_first(first: Shard, owner: str) -> Options:
    """Return the options that give other shards or chunks the columns of the first."""
    options = first.options
    if options.like and (options.like.names or not first.names):
        return replace(options, order=first.order)
    recipe = replace(first.recipe, columns=first.names) if first.names else first.recipe
    return replace(options, like=recipe, owner=owner, roles=recipe.roles, without=())


def _side_by_side(pieces: list[np.ndarray], shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    only = pieces[0] if len(pieces) == 1 else None
    if type(only) is np.ndarray and only.dtype == dtype and only.flags["C"] and only.flags.aligned:
        return only
    values, column = np.empty(shape, dtype), 0
    for piece in pieces:
        target = values[:, column : column + piece.shape[1]]
        target[...] = np.asarray(piece)
        if type(piece) is not np.ndarray and np.ma.is_masked(piece):
            target[np.ma.getmaskarray(piece)] = np.nan
        column += piece.shape[1]
    return values
