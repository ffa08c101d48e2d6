"""One source seen through the options: its features, its index and the rows that it keeps."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.columns import Columns, check_width, order_like
from pdd_stream.tables.options import Options
from pdd_stream.tables.sources import OTHER, TEXT, Batch, Field, Pick, Source, arrays_of, decoded
from pdd_stream.tables.values import coerce, feature_dtype, first_inexact, may_round


class Rows(NamedTuple):
    values: np.ndarray
    keep: np.ndarray | None
    index: np.ndarray | None  # type: ignore[assignment]


class Part:
    """Turns the batches of one source into rows of features."""

    one_shot = False
    # The type that the index is given in, where the parts of a table differ.
    index_dtype: np.dtype | None = None

    def __init__(self, source: Source, options: Options) -> None:
        self.source, self.rows = source, source.rows
        self.index: Pick | None = None
        self.index_name: str | None = None
        self.conditions: list[tuple[Pick, np.ndarray]] = []
        self.notes = list(source.notes)
        main = [field for field in source.fields if not field.side]
        chosen = options.columns is not None or options.exclude or options.where
        plain = len(main) == 1 and main[0].numeric and not main[0].hint
        if plain and not chosen and options.index is None:
            check_width(source.label, main[0].width)
            self._set_runs([(main[0], slice(0, main[0].width))])
        elif self.rows == 0:
            # An empty shard often lacks the columns that the options name.
            self._set_runs([])
            with suppress(InputError):
                self._choose(options)
        else:
            self._choose(options)
        if not self.width and self.rows != 0:
            raise InputError(f"No numeric column is left in {source.label}; give at least one.")
        used = [field for field, _ in self.runs] + [pick[0] for pick, _ in self.conditions]
        self.fields = list(dict.fromkeys([*used, self.index[0]] if self.index else used))
        self.arrays = arrays_of(self.fields)
        self.stamps = list(source.stamps)
        self.seekable = self.portable = bool(self.arrays)
        for array in self.arrays:
            if array.problem:
                raise array.problem
            self.notes += array.notes
            self.stamps += array.stamps
            self.seekable &= array.seekable
            self.portable &= array.portable
        self.least_memory = 0 if self.seekable else source.least_memory(self.fields)

    def _choose(self, options: Options) -> None:
        columns = Columns(self.source)

        def usable(column: str | int) -> Pick:
            pick = columns.find(column)
            if pick[0].dtype == OTHER:
                raise InputError(
                    f"Column {column!r} of {self.source.label} holds objects that are never "
                    "loaded; choose another, or save it as plain text, numbers or dates."
                )
            return pick

        if options.index is not None:
            self.index = usable(options.index)
            self.index_name = columns.name(self.index)
        for column, wanted in options.where:
            pick = usable(column)
            self.conditions.append((pick, coerce(wanted, pick[0].dtype, columns.name(pick))))
        picks, notes = columns.features(options, [pick for pick, _ in self.conditions])
        self.notes += notes
        self._set_runs(_runs(picks))

    def _set_runs(self, runs: list[tuple[Field, Any]]) -> None:
        """Take the features from `runs`: pairs of a field and a slice or list of its columns."""
        self.runs = runs
        self.width = sum(len(_numbers(within)) for _, within in runs)
        self.names = None
        if runs and all(field.names for field, _ in runs):
            self.names = [(field.names or ())[at] for field, at in self._picks()]
        dtypes = {feature_dtype(field.dtype, field.nullable) for field, _ in runs}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(*dtypes or [float])

    def _picks(self) -> list[Pick]:
        return [(field, at) for field, within in self.runs for at in _numbers(within)]

    def like(self, names: Sequence[str] | None, width: int, owner: str) -> "Part":
        """Return this part with the columns of `owner`, in their order."""
        order = order_like(self.names, self.width, self.source.label, names, width, owner)
        return self.reordered(order)

    def reordered(self, order: list[int] | None) -> "Part":
        if order is None:
            return self
        part, picks = copy.copy(self), self._picks()
        part._set_runs(_runs([picks[at] for at in order]))
        return part

    def stream(self, rows: int, memory: int, dtype: np.dtype) -> Iterator[Rows]:
        if self.seekable:
            assert self.rows is not None
            for start in range(0, self.rows, rows):
                yield self.read(start, min(start + rows, self.rows), dtype)
            return
        start = 0
        for batch in self.source.batches(self.fields, rows, memory):
            count = len(batch[self.fields[0]])
            yield self._assemble(batch, dtype, range(start, start + count))
            start += count

    def read(self, start: int, stop: int, dtype: np.dtype) -> Rows:
        stored = {array: array.read(start, stop) for array in self.arrays}
        return self._assemble(decoded(self.fields, stored), dtype, range(start, stop))

    def gather(self, rows: np.ndarray, dtype: np.dtype) -> Rows:
        stored = {array: array.gather(rows) for array in self.arrays}
        return self._assemble(decoded(self.fields, stored), dtype, rows)

    def _assemble(self, batch: Batch, dtype: np.dtype, numbers: range | np.ndarray) -> Rows:
        keep = None
        for (field, at), wanted in self.conditions:
            column = batch[field][:, at]
            equal = np.isin(np.asarray(column), wanted) & ~np.ma.getmaskarray(column)
            keep = equal if keep is None else keep & equal
        pieces = [batch[field][:, within] for field, within in self.runs]
        before = 0
        for piece in pieces:
            if may_round(piece.dtype) and (cell := first_inexact(np.ma.filled(piece, 0))):
                name = self.names[before + cell[1]] if self.names else before + cell[1]
                raise InputError(
                    f"Column {name!r} holds {piece[cell]!s} in row {numbers[cell[0]]} of "
                    f"{self.source.label}, which float64 cannot hold exactly; make that column "
                    "the index, exclude it, or convert it yourself."
                )
            before += piece.shape[1]
        index = None if self.index is None else _labels(batch[self.index[0]][:, self.index[1]])
        if index is not None and self.index_dtype is not None:
            index = index.astype(self.index_dtype)
        return Rows(_side_by_side(pieces, self.width, dtype), keep, index)


class StreamPart(Part):
    """The chunks of an iterator. The first is at hand and sets the columns."""

    one_shot = True

    def __init__(self, first: Part, rest: Iterator[Any], opener: Callable[[Any], Part]) -> None:
        vars(self).update(vars(first))
        self.rows, self.seekable, self.portable = None, False, False
        self._opener, self._rest = opener, rest
        self._first_names, self._order = first.names, list(range(first.width))
        # Shared with reordered copies, so that whichever reads first uses the iterator up.
        self._unread = [first]
        self.source = Source("iterator", first.source.fields, None)

    def reordered(self, order: list[int] | None) -> Part:
        part = super().reordered(order)
        if order is not None and isinstance(part, StreamPart):
            part._order = [self._order[at] for at in order]
        return part

    def stream(self, rows: int, memory: int, dtype: np.dtype) -> Iterator[Rows]:
        if not self._unread:
            raise InputError(
                "An iterator can be read only once; give a list, an array or a file instead."
            )
        chunk, start = self._unread.pop(), 0
        while True:
            if chunk.rows != 0:
                chunk.source.kind = f"chunk from row {start}"
                chunk = chunk.like(self._first_names, self.width, "the first chunk")
                if self.names != self._first_names:
                    chunk = chunk.reordered(self._order)
                # A later chunk may need a wider type, and no value is ever rounded.
                dtype = np.promote_types(dtype, chunk.dtype)
                for found in chunk.stream(rows, max(memory, chunk.least_memory), dtype):
                    start += len(found.values)
                    yield found
            try:
                following = next(self._rest)
            except StopIteration:
                return
            chunk = self._opener(following)


def share_index_type(parts: Sequence[Part]) -> None:
    """Give all parts' indexes one type: the widest if they are of a kind, else text."""
    dtypes = {part.index[0].dtype for part in parts if part.index}
    if len(dtypes) > 1:
        kinds = {"f" if dtype.kind in "biu" else dtype.kind for dtype in dtypes}
        shared = np.result_type(*dtypes) if len(kinds) == 1 else TEXT
        for part in parts:
            part.index_dtype = shared


def _numbers(within: slice | list[int]) -> Sequence[int]:
    return range(within.start, within.stop) if isinstance(within, slice) else within


def _runs(picks: Sequence[Pick]) -> list[tuple[Field, Any]]:
    runs = []
    for field, group in groupby(picks, key=lambda pick: pick[0]):
        numbers = [at for _, at in group]
        adjacent = numbers == list(range(numbers[0], numbers[-1] + 1))
        runs.append((field, slice(numbers[0], numbers[-1] + 1) if adjacent else numbers))
    return runs


def _side_by_side(pieces: list[np.ndarray], width: int, dtype: np.dtype) -> np.ndarray:
    first = pieces[0]
    whole = len(pieces) == 1 and type(first) is np.ndarray and first.dtype == dtype
    if whole and first.flags.c_contiguous and first.flags.aligned:
        return first
    values, column = np.empty((len(first), width), dtype), 0
    for piece in pieces:
        target = values[:, column : column + piece.shape[1]]
        target[...] = np.asarray(piece)
        if type(piece) is not np.ndarray and np.ma.is_masked(piece):
            target[np.ma.getmaskarray(piece)] = np.nan
        column += piece.shape[1]
    return values


def _labels(column: np.ndarray) -> np.ndarray:
    if np.ma.is_masked(column) and column.dtype.kind in "UMm":
        blank = np.array("" if column.dtype.kind == "U" else "NaT", column.dtype)
        return np.where(np.ma.getmaskarray(column), blank, np.asarray(column))
    if np.ma.is_masked(column):
        return np.ma.filled(column.astype(np.float64), np.nan)
    return np.array(column, column.dtype.newbyteorder("="))
