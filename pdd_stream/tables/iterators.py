"""Iterators as tables. The first chunk sets the columns, and the later ones are read only once."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError, listing
from pdd_stream.tables.readers.feature_maps import split_positions
from pdd_stream.tables.readers.frames import open_records
from pdd_stream.tables.readers.objects import compute_partitions, open_object
from pdd_stream.tables.schema import find_roles
from pdd_stream.tables.shard import Shard, check_zones, open_shards, place_repeated_hours
from pdd_stream.tables.source import Role, Source
from pdd_stream.tables.spec import Column, ReadSpec
from pdd_stream.tables.timezones import RepeatedHours

# The rows of an iterator are read in batches of about this many cells.
BATCH_CELLS = 1 << 14
# Up to this many cells of an iterator are read ahead, to see what a blank column will hold.
MAX_PEEKED_CELLS = 1 << 19


def find_chunks(data: Any, options: ReadSpec) -> Iterator[Any] | None:
    """Return the chunks of an iterator, a data loader or a lazy frame; None for anything else."""
    partitions = compute_partitions(data)
    if partitions is not None:
        return partitions
    array_methods = ("__getitem__", "__array__", "__fspath__", "tocsr")
    is_ordered = hasattr(data, "__iter__") and not isinstance(data, set | frozenset)
    is_only_iterable = is_ordered and not any(hasattr(data, name) for name in array_methods)
    return _batch_rows(data, options) if is_only_iterable or isinstance(data, Iterator) else None


def _batch_rows(items: Any, options: ReadSpec) -> Iterator[Any]:
    """Yield the chunks of an iterator, or batches of its rows if it gives those singly."""
    description = getattr(items, "description", None) if hasattr(items, "fetchmany") else None
    iterator = iter(items)
    for first in islice(iterator, 1):
        rest = chain([first], iterator)
        if not (description or _is_row(first)):
            yield from rest
            return
        names = getattr(first, "_fields", None) or [column[0] for column in description or ()]
        # pandas' itertuples puts the frame's index first.
        index_fields = int(type(first).__name__ == "Pandas" and names[0] == "Index")
        # A model answers each row of a live stream as it comes.
        is_live = options.like and not (description or index_fields)
        size = 1 if is_live else max(1, BATCH_CELLS // max(1, len(first)))
        # A generator may fill the same dict again for each row.
        copies: Any = (dict(row) if isinstance(row, Mapping) else row for row in rest)
        while rows := list(islice(copies, size)):
            if is_live or isinstance(first, Mapping):
                yield rows
            else:
                yield open_records(names or None, rows, options, index_fields)


def _is_row(item: Any) -> bool:
    """Tell a tuple or dict of single values from one of arrays, such as a data loader's batch."""
    if not (isinstance(item, tuple | dict) or hasattr(item, "_fields")):
        return False
    cells = item.values() if isinstance(item, dict) else item
    return any(isinstance(cell, str | bytes) or not hasattr(cell, "__len__") for cell in cells)


def open_chunks(
    chunks: Iterator[Any], options: ReadSpec
) -> tuple[list[Shard], "LaterChunks | None"]:
    """Open the first chunk that has columns. Return its shard, and the rest if there may be any."""
    rest = (_open_chunk(chunk, options) for chunk in chunks)
    for chunk in chunks:
        source = _open_chunk(chunk, options)
        peeked = [] if options.like else _peek(source, rest)
        shards = open_shards([source], options, peeked)
        if peeked or (shards[0].fields and (source.rows or not _is_flat(chunk, source))):
            return shards, LaterChunks(peeked, rest)
    return shards, None


def _open_chunk(chunk: Any, options: ReadSpec) -> Source:
    source = chunk if isinstance(chunk, Source) else open_object(chunk, options)
    is_one_column = options.like and options.like.width == 1
    if (source.rows or 0) > 1 and _is_flat(chunk, source) and not is_one_column:
        raise InputError(
            "The iterator gives 1-D arrays, each of which could be a row or part of a column; give "
            "each as chunk.reshape(1, -1) if it is a row, or as chunk.reshape(-1, 1) if not."
        )
    return source


def _is_flat(chunk: Any, source: Source) -> bool:
    """Whether a chunk is a 1-D array or a list of numbers, and was read as one column."""
    if source.has_names or sum(field.width for field in source.fields if not field.side) != 1:
        return False
    return not isinstance(chunk, Source) and not hasattr(chunk, "iloc") and np.ndim(chunk) == 1


def _list_names(source: Source, blank: bool) -> set[Column]:
    """Return the names of the columns that have no values, or of those that have some."""
    return {name for field in source.fields if field.blank == blank for name in field.names or ()}


def _peek(first: Source, rest: Iterator[Source]) -> list[Source]:
    """Open more chunks until each column that is blank in the first has shown a value."""
    blank, peeked, cells = _list_names(first, blank=True), [], 0
    for source in rest if blank else ():
        peeked.append(source)
        blank -= _list_names(source, blank=False)
        # A field of its own takes about as much memory as a hundred cells.
        cells += sum(100 + (source.rows or 0) * field.width for field in source.fields)
        if not blank or cells >= MAX_PEEKED_CELLS:
            break
    return peeked


class LaterChunks:
    """The chunks of an iterator after its first. All views of the table share this object."""

    def __init__(self, peeked: list[Source], rest: Iterator[Source]) -> None:
        # Those that were opened early, to find out what a column is that starts blank.
        self.peeked = peeked
        self._rest: Iterator[Source] | None = rest
        # This is shown every chunk, the first too, when it is read.
        self.observe: Callable[[Shard], None] | None = None

    def iter_shards(self, first: Shard) -> Iterator[Shard]:
        """Yield the `first` chunk, and then use up the others, which are given its columns."""
        rest, self._rest = self._rest, None
        if rest is None:
            raise InputError(
                "An iterator can be read only once; give a list, an array or a file instead."
            )
        options = first.options_for_others("the first chunk")
        chunk, start, images = first, 0, 0
        repeated_hours = RepeatedHours(options.timezone or "UTC")
        unused_blanks = _find_unused_blanks(first)
        while True:
            place_repeated_hours([chunk], repeated_hours)
            if self.observe:
                self.observe(chunk)
            yield chunk
            source = self.peeked.pop(0) if self.peeked else next(rest, None)
            if source is None:
                return
            start, images = start + (chunk.rows or 0), images + chunk.source.images
            source.kind = f"chunk from row {start}"
            _check_still_blank(source, unused_blanks, options)
            dtype, chunk = chunk.dtype, Shard(split_positions(source, options, images), options)
            check_zones([first, chunk])
            # A later chunk may need wider types, and no value is ever rounded.
            chunk.dtype = dtype if chunk.rows == 0 else np.promote_types(dtype, chunk.dtype)
            chunk.id_types = {
                role: chunk.ids[role].dtype if role in chunk.ids else id_type
                for role, id_type in first.id_types.items()
            }


def _find_unused_blanks(first: Shard) -> set[Column]:
    """Return the columns that the first chunks had left out for having no values."""
    options = first.options
    if options.like or options.columns is not None:
        return set()
    named = {*options.exclude, *(condition.column for condition in options.where)}
    named |= {column.name for column in first.ids.values()}
    blank = _list_names(first.source, blank=True)
    return blank.intersection(first.spec.left_out) - set(options.known_roles) - named


def _check_still_blank(source: Source, names: set[Column], options: ReadSpec) -> None:
    roles = find_roles([source], options) if names else {}
    numbers = sorted(str(name) for name in names if roles.get(name) is Role.NUMBER)
    if numbers:
        raise InputError(
            f"{listing(numbers)} was left out for having no values in the first chunks, but has "
            f"numbers in {source.label}; name it in columns to use it, or in exclude."
        )
