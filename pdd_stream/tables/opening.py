"""`open_table`: from whatever the user gives to a table."""

import glob
import io
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import InputError, MissingFileError, warn
from pdd_stream.tables.columns.fields import Source
from pdd_stream.tables.formats.events import as_rows, is_event, open_events
from pdd_stream.tables.formats.files import open_files
from pdd_stream.tables.formats.objects import chunks_of, open_object
from pdd_stream.tables.options import DEFAULTS, Options, parse_options
from pdd_stream.tables.recipe import Recipe
from pdd_stream.tables.shards import Shard, StreamShard, shards_of
from pdd_stream.tables.table import Table


def open_table(
    source: Any,
    *,
    dataset: str | None = None,
    columns: Any = None,
    exclude: Any = None,
    index: str | int | None = None,
    group: str | int | None = None,
    categories: Any = None,
    where: Any = None,
    missing: str | None = None,
    na_values: Any = None,
    decimal: str | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    skip_rows: int | None = None,
    encoding: str | None = None,
    channel_axis: int | None = None,
) -> Table:
    """Open rows of numbers for reading in blocks; nothing is loaded whole.

    Args:
        source: A path, a glob, a list of those, an array (NumPy, h5py, Zarr, dask, SciPy sparse),
            a pandas or Arrow table, or a list or iterator of chunks.
        dataset: What to read from an HDF5 file or Zarr group that holds several tables.
        columns: The features, by name or number. By default, every numeric column.
        exclude: Columns to leave out, by name or number.
        index: A column that identifies rows. It is carried to results and is never a feature.
        group: A column that names each row's machine, site or image, carried in the same way.
        categories: Columns that are categories although they hold numbers. Only `fit` uses them.
        where: Keep only the rows that match {column: value or values}, or a mask of bools.
        missing: "error" refuses NaN and infinity; "skip" leaves such rows out. By default `fit`
            and its models take gaps, and everything else refuses them.
        na_values: Fillers such as -9999 that stand for a gap: a list, or {column: list}.
        decimal: The decimal mark of a text file, "." or ",", where the file leaves it in doubt.
        header: Whether a text file has a line of column names, where the file leaves it in doubt.
        delimiter: The character between the cells of a text file, where the guess is wrong.
        skip_rows: The lines above a text file's header or first row, where the guess is wrong.
        encoding: The encoding of a text file that is not UTF-8. It is never guessed.
        channel_axis: For feature maps, the axis of the channels. Each position is then a row,
            in C order, and its image is its group.
    """
    given = {name: value for name, value in locals().items() if name != "source"}
    options, mask = parse_options(**given)
    if isinstance(source, Table):
        _refuse_options(options, mask)
        return source
    return _announced(build_table(source, options, mask))


def as_table(data: Any) -> Table:
    """Return a table as it is, and open anything else with the default options."""
    return data if isinstance(data, Table) else _announced(build_table(data, DEFAULTS, None))


def open_mixed(data: Any, **options: Any) -> Table:
    """Open data as `fit` reads it: see `Table.mixed`."""
    if isinstance(data, Table):
        return open_table(data, **options).mixed()
    parsed, mask = parse_options(**options)
    return _announced(build_table(data, replace(parsed, mixed=True), mask))


def open_like(data: Any, recipe: Recipe, *, label: Any = None, **options: Any) -> Table:
    """Open data with the columns of a recipe, which also supplies the options that are not given.

    `label` names one more side column. A table that is already open keeps its own options.
    """
    parsed, mask = (
        (DEFAULTS, None) if label is None and not options else parse_options(label=label, **options)
    )
    if not isinstance(data, Table):
        return _announced(build_table(data, parsed.following(recipe), mask))
    _refuse_options(parsed, mask)
    if label is None and recipe in (data.options.like, data.recipe):
        return data
    own = data.options if label is None else replace(data.options, label=parsed.label)
    table = data.reopened(own.following(recipe))
    return _announced(table, known=data.notes)


def build_table(source: Any, options: Options, mask: np.ndarray | None) -> Table:
    return Table(_shards(source, options), options, mask)


def _refuse_options(options: Options, mask: np.ndarray | None) -> None:
    if (
        mask is not None
        or options.missing == "skip"
        or replace(options, missing=None, label=None) != DEFAULTS
    ):
        raise InputError("This table is already open; give the options when first opening it.")


def _announced(table: Table, known: Any = ()) -> Table:
    for note in table.notes:
        if note not in known:
            warn(note)
    return table


def _shards(source: Any, options: Options) -> list[Shard]:
    if type(source) is np.ndarray:
        return shards_of([_object(source, options)], options)
    if isinstance(source, io.IOBase):
        raise InputError("An open file cannot be read as a table; give its path instead.")
    if (chunks := chunks_of(source)) is not None:
        return _stream(chunks, options)
    if isinstance(source, Iterator) or _only_iterable(source):
        return _stream(iter(source), options)
    sources: list[Source] = []
    for item in _items(source):
        sources += open_files(item, options) if _is_path(item) else [_object(item, options)]
        if sources[-1].rows != 0 and not options.guesses:
            options = replace(options, guesses=sources[-1].guesses())
    for one in sources:
        one.learn_from(sources)
    return shards_of(sources, options)


def _items(source: Any) -> list[Any]:
    """Return the files or objects that are the shards of a table."""
    if _is_path(source):
        return expand(source)
    if isinstance(source, list | tuple) and not hasattr(source, "_fields"):
        if not source:
            return [np.empty((0, 0))]
        if _is_path(source[0]) or len(getattr(source[0], "shape", ())) > 1 or _is_node(source[0]):
            return [one for item in source for one in _items(item)]
    return [source]


def _object(data: Any, options: Options) -> Source:
    data = as_rows(data, options.like) if options.like else data
    if type(data) is not np.ndarray:
        events = [data] if is_event(data, options.like) else data
        if isinstance(events, list | tuple) and all(is_event(one, options.like) for one in events):
            return open_events(events, options)
    return open_object(data, options)


def _stream(chunks: Iterator[Any], options: Options) -> list[Shard]:
    empty = None
    for chunk in chunks:
        if _is_path(chunk):
            return _shards([chunk, *chunks], options)
        (first,) = shards_of([_object(chunk, options)], options)
        flat = first.width == 1 and len(np.shape(chunk)) == 1
        if flat and (first.rows or 0) > 1 and first.names is None:
            first.notes.append(
                "The iterator's 1-D chunks are read as one column; if each is a row, "
                "give it the shape (1, columns)."
            )
        if first.fields and (first.rows or not flat):
            return [StreamShard(first, [(_object(one, options) for one in chunks)])]
        empty = [first]
    return empty or _shards([], options)


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_node(source: Any) -> bool:
    """Tell an h5py, Zarr or pandas object from one row of numbers."""
    return hasattr(source, "attrs") and not hasattr(source, "iloc")


def _only_iterable(source: Any) -> bool:
    """Whether this yields chunks, like a data loader, rather than being an array or a group."""
    arraylike = ("__getitem__", "__array__", "__fspath__", "tocsr")
    ordered = hasattr(source, "__iter__") and not isinstance(source, set | frozenset)
    return ordered and not any(hasattr(source, name) for name in arraylike)


def expand(pattern: str | os.PathLike[str]) -> list[str]:
    """Return the path itself if it exists, else the sorted matches of it as a glob."""
    path = os.path.expanduser(os.fspath(pattern))
    if os.path.exists(path):
        return [path]
    if matches := sorted(glob.glob(path, recursive=True)):
        return matches
    if glob.escape(path) != path:
        raise MissingFileError(f"No file matches {path}; check the pattern.")
    raise MissingFileError(f"The file {path} does not exist; check the path.")
