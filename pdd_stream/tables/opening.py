"""`as_table`: from whatever the user gives to a `TableReader`."""

import io
import os
import re
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError, warn
from pdd_stream.runtime.paths import expand
from pdd_stream.tables.iterators import find_chunks, open_chunks
from pdd_stream.tables.readers.files import open_files
from pdd_stream.tables.readers.objects import open_object
from pdd_stream.tables.schema import ColumnFinder
from pdd_stream.tables.shard import open_shards
from pdd_stream.tables.source import Source
from pdd_stream.tables.spec import ReadSpec
from pdd_stream.tables.table import TableReader

_DEFAULTS = ReadSpec()
# The columns that may be named for a table that is already open.
_LATER_COLUMNS = ("label", "by", "weights")


def as_table(
    data: Any, *, like: ReadSpec | None = None, announce: bool = True, **options: Any
) -> TableReader:
    """Open data for the library. A table that is already open keeps its own options.

    Args:
        data: A `Table`, a `TableReader`, or any source that `open_table` takes.
        like: The resolved spec of a model or of another table. The data is read with its columns,
            and it supplies the options that are not given.
        announce: Warn of what was left out or guessed. The table's `notes` have it either way.
        options: Those of `open_table`, and the library's own, which `ReadSpec` explains:
            `with_categories`, `label`, `by`, `weights`, `mask`, `bad_rows` and `fills_absent`.
    """
    asked = ReadSpec.from_options(**options) if options else _DEFAULTS
    data = data._pdd_reader if hasattr(type(data), "_pdd_reader") else data
    if isinstance(data, TableReader):
        table = _reopen(data, asked, like)
        # What `fit` adds to a table was announced when it was opened.
        notes = [note for note in table.notes if like and note not in data.notes]
    else:
        table = _open(data, asked.following(like) if like else asked)
        notes = table.notes
    notes = notes + _check_weights(table, asked)
    for note in notes if announce else ():
        warn(note)
    return table


def _open(data: Any, options: ReadSpec) -> TableReader:
    if type(data) is np.ndarray:  # scoring a few rows at a time must not pay for the rest
        return TableReader(open_shards([open_object(data, options)], options), options)
    if isinstance(data, io.IOBase):
        raise InputError("An open file cannot be read as a table; give its path instead.")
    chunks = find_chunks(data, options)
    if chunks is not None:
        first = list(islice(chunks, 1))
        if first and not _is_path(first[0]):
            shards, later_chunks = open_chunks(chain(first, chunks), options)
            return TableReader(shards, options, later_chunks)
        data = [*first, *chunks]  # paths, or nothing at all

    sources: list[Source] = []
    for item in _list_shards(data):
        sources += open_files(item, options) if _is_path(item) else [open_object(item, options)]
        if sources[-1].rows != 0 and not options.guesses and sources[-1].guesses():
            options = replace(options, guesses=sources[-1].guesses())
    for source in sources:
        source.learn_from(sources)
    table = TableReader(open_shards(sources, options), options)
    if _is_path(data) and table.index_name is None:
        table.notes += _check_file_order([source.label for source in sources])
    return table


def _reopen(table: TableReader, asked: ReadSpec, like: ReadSpec | None) -> TableReader:
    """Add to an open table what the library asks for, and refuse the options of `open_table`."""
    allowed = (*_LATER_COLUMNS, "missing", "bad_rows", "with_categories", "fills_absent")
    is_plain = asked is _DEFAULTS or asked == ReadSpec(**asked.given(allowed))
    if not is_plain or asked.mask is not None or asked.missing == "skip":
        raise InputError("This table is already open; give the options when first opening it.")
    options, columns = table.options, asked.given(_LATER_COLUMNS)
    if asked.bad_rows and not options.bad_rows:
        options = replace(options, bad_rows=asked.bad_rows)
    if columns:
        options = replace(options, **columns)
    if like and (columns or like not in (options.like, table.spec)):
        options = options.following(like)
    if asked.with_categories and not (like or options.with_categories):
        options = options.for_fit()
    return table if options is table.options else table.reopened(options)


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


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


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


def _check_weights(table: TableReader, asked: ReadSpec) -> list[str]:
    """Refuse weights that no file has. Return a note if some are missing or go unused."""
    if asked.weights is not None and not (table.has_weights or asked.fills_absent):
        # The call that keeps a running summary must also work on the day when there is none yet.
        if asked.weights != "weight" or not table.paths:
            ColumnFinder(table.shards[0].source).find(asked.weights)  # raises, and lists columns
        return ["No file has a column 'weight', so each row weighs 1."]
    summary = next((shard for shard in table.shards if shard.own_columns), None)
    if summary and asked.with_categories and table.options.weights is None:
        return [
            f"Each row of {summary.source.label} counts once, whatever its "
            f"{summary.own_columns[1]!r}; to merge summaries, name that column as weights."
        ]
    return []
