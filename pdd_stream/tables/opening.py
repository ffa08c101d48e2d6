"""`as_table`: from whatever the user gives to a `TableReader`."""

import io
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.paths import expand
from pdd_stream.tables.readers.files import open_files
from pdd_stream.tables.readers.frames import open_records
from pdd_stream.tables.readers.objects import compute_partitions, open_object
from pdd_stream.tables.schema import ColumnFinder
from pdd_stream.tables.shard import open_shards
from pdd_stream.tables.source import Source
from pdd_stream.tables.spec import ReadSpec, parse_options
from pdd_stream.tables.table import LaterChunks, TableReader

# The rows of an iterator are read in batches of about this many cells.
BATCH_CELLS = 1 << 14
# Up to this many cells of an iterator are read ahead, to see what a blank column will hold.
MAX_PEEKED_CELLS = 1 << 19
_DEFAULTS = ReadSpec()
# The columns that may be named for a table that is already open.
_LATER_COLUMNS = ("label", "by", "weights")


def as_table(
    data: Any,
    *,
    like: ReadSpec | None = None,
    with_categories: bool = False,
    bad_rows: str | None = None,
    fills_absent: bool = False,
    announce: bool = True,
    **options: Any,
) -> TableReader:
    """Open data for the library. A table that is already open keeps its own options.

    Args:
        data: A `Table`, a `TableReader`, or any source that `open_table` takes.
        like: The resolved spec of a model or of another table. The data is read with its columns,
            and it supplies the options that are not given.
        with_categories: Read the data as `fit` does, with its categories and missing values.
            Under `like`, that spec decides this.
        bad_rows: What becomes of a row with a value that would be refused, such as infinity or a
            word, which is read as infinity. "skip" marks it as not usable. "keep" lets it through,
            and the caller must then look for values that are not finite.
        fills_absent: Under the spec of a model that takes missing values, read a column that a file
            lacks as missing. The table's `absent_columns` names those.
        announce: Warn of what was left out or guessed. The table's `notes` have it either way.
        options: Those of `open_table`, and three more columns that are never features: `label`,
            `by` and `weights`. The rows of a file without the column of weights weigh 1.
    """
    given = {name: value for name, value in options.items() if value is not None}
    spec, mask = parse_options(**given) if given else (_DEFAULTS, None)
    opened = data._pdd_reader if hasattr(type(data), "_pdd_reader") else data
    if isinstance(opened, TableReader):
        _refuse_options(spec, mask)
        table = _reopen(opened, like, with_categories, bad_rows, spec)
        # What `fit` adds to a table was announced when it was opened.
        notes = [note for note in table.notes if like and note not in opened.notes]
    else:
        if with_categories or bad_rows or fills_absent:
            spec = replace(
                spec, with_categories=with_categories, bad_rows=bad_rows, fills_absent=fills_absent
            )
        table = open_reader(data, spec.following(like) if like else spec, mask)
        notes = table.notes
    if spec.weights is not None and not table.has_weights:
        # The call that keeps a running summary must also work on the day when there is none yet.
        if spec.weights != "weight" or not table.paths:
            ColumnFinder(table.shards[0].source).find(spec.weights)  # raises, and lists the columns
        notes = [*notes, "No file has a column 'weight', so each row weighs 1."]
    if with_categories and table.options.weights is None:
        summaries = [shard for shard in table.shards if shard.own_columns]
        notes = notes + [
            f"Each row of {shard.source.label} counts once, whatever its {shard.own_columns[1]!r}; "
            "to merge summaries, name that column as weights."
            for shard in summaries[:1]
        ]
    for note in notes if announce else ():
        warn(note)
    return table


def _refuse_options(spec: ReadSpec, mask: np.ndarray | None) -> None:
    allowed: dict[str, Any] = dict.fromkeys(("missing", *_LATER_COLUMNS))
    is_plain = spec is _DEFAULTS or replace(spec, **allowed) == _DEFAULTS
    if mask is not None or spec.missing == "skip" or not is_plain:
        raise InputError("This table is already open; give the options when first opening it.")


def _reopen(
    table: TableReader,
    like: ReadSpec | None,
    with_categories: bool,
    bad_rows: str | None,
    spec: ReadSpec,
) -> TableReader:
    options = table.options
    if bad_rows and not options.bad_rows:
        options = replace(options, bad_rows=bad_rows)
    columns = spec.given(_LATER_COLUMNS)
    if columns:
        options = replace(options, **columns)
    if like and (columns or like not in (options.like, table.spec)):
        options = options.following(like)
    if options is not table.options:
        table = table.reopened(options)
    return table.with_categories() if with_categories and not like else table


def open_reader(data: Any, options: ReadSpec, mask: np.ndarray | None = None) -> TableReader:
    """Open a source under options that are checked already."""
    if type(data) is np.ndarray:
        return TableReader(open_shards([open_object(data, options)], options), options, mask)
    if isinstance(data, io.IOBase):
        raise InputError("An open file cannot be read as a table; give its path instead.")
    partitions = compute_partitions(data)
    if partitions is not None:
        return _open_iterator(partitions, options, mask)
    if isinstance(data, Iterator) or _is_only_iterable(data):
        return _open_iterator(_batch_rows(data, options), options, mask)
    sources: list[Source] = []
    for item in _list_shards(data):
        sources += open_files(item, options) if _is_path(item) else [open_object(item, options)]
        if sources[-1].rows != 0 and not options.guesses and sources[-1].guesses():
            options = replace(options, guesses=sources[-1].guesses())
    for source in sources:
        source.learn_from(sources)
    table = TableReader(open_shards(sources, options), options, mask)
    if _is_path(data) and table.index_name is None:
        table.notes += _check_file_order([source.label for source in sources])
    return table


def _check_file_order(paths: list[str]) -> list[str]:
    """Return a note if sorting by name has put numbered files out of the order of their numbers.

    The order stays that of shells and of pandas, by which stored positions and masks count.
    """
    if len({re.sub(r"\d+", "0", path) for path in paths}) == 1:
        for first, second in pairwise(paths):
            numbers = [list(map(int, re.findall(r"\d+", path))) for path in (first, second)]
            if numbers[0] > numbers[1]:
                return [
                    f"Files are read in the order of their names, so {first} comes before "
                    f"{second}; if the order of the rows matters, give the files as a list."
                ]
    return []


def _list_shards(data: Any) -> list[Any]:
    """Return the files or objects that are the shards of a table."""
    if _is_path(data):
        return expand(data)
    if isinstance(data, list | tuple) and not hasattr(data, "_fields"):
        if not data:
            return [np.empty((0, 0))]
        first = data[0]
        # An h5py or Zarr object has attributes, and so has a pandas Series, which is one row.
        is_node = hasattr(first, "attrs") and not hasattr(first, "iloc")
        if _is_path(first) or len(getattr(first, "shape", ())) > 1 or is_node:
            return [shard for item in data for shard in _list_shards(item)]
    return [data]


def _batch_rows(items: Any, options: ReadSpec) -> Iterator[Any]:
    """Yield the chunks of an iterator, or batches of its rows if it gives those singly."""
    description = getattr(items, "description", None) if hasattr(items, "fetchmany") else None
    iterator = iter(items)
    for first in iterator:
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
        while True:
            # A generator may fill the same dict again for each row.
            rows: list[Any] = [
                dict(row) if isinstance(row, Mapping) else row for row in islice(rest, size)
            ]
            if not rows:
                return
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


def _open_iterator(
    chunks: Iterator[Any], options: ReadSpec, mask: np.ndarray | None
) -> TableReader:
    """Open the first chunk that has columns, which the others must match."""
    empty = None
    for chunk in chunks:
        if _is_path(chunk):
            return open_reader([chunk, *chunks], options, mask)
        source = _open_chunk(chunk, options)
        rest = (_open_chunk(later, options) for later in chunks)
        peeked = [] if options.like else _peek(source, rest)
        shards = open_shards([source], options, peeked)
        if peeked or (shards[0].fields and (source.rows or not _is_flat(chunk, source))):
            return TableReader(shards, options, mask, LaterChunks(peeked, rest))
        empty = shards
    return TableReader(empty, options, mask) if empty else open_reader([], options, mask)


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


def _peek(first: Source, rest: Iterator[Source]) -> list[Source]:
    """Open more chunks until each column that is blank in the first has shown a value."""
    blank = {name for field in first.fields if field.blank for name in field.names or ()}
    peeked: list[Source] = []
    cells = 0
    while blank and cells < MAX_PEEKED_CELLS:
        source = next(rest, None)
        if source is None:
            break
        peeked.append(source)
        # A field of its own takes about as much memory as a hundred cells.
        cells += sum(100 + (source.rows or 0) * field.width for field in source.fields)
        blank -= {name for field in source.fields if not field.blank for name in field.names or ()}
    return peeked


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_only_iterable(source: Any) -> bool:
    """Whether this yields chunks, like a data loader, rather than being an array or a group."""
    array_methods = ("__getitem__", "__array__", "__fspath__", "tocsr")
    is_ordered = hasattr(source, "__iter__") and not isinstance(source, set | frozenset)
    return is_ordered and not any(hasattr(source, name) for name in array_methods)
