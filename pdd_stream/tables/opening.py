"""`open_table`: from whatever the user gives to a table."""

import glob
import io
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from pdd_stream.runtime.errors import DataWarning, InputError, MissingFileError
from pdd_stream.tables.files import open_files
from pdd_stream.tables.objects import chunks_of, open_object
from pdd_stream.tables.options import DEFAULTS, Options, parse_options
from pdd_stream.tables.parts import Part, StreamPart
from pdd_stream.tables.sources import Source
from pdd_stream.tables.table import Table


def open_table(
    source: Any,
    *,
    dataset: str | None = None,
    columns: Any = None,
    exclude: Any = None,
    index: str | int | None = None,
    where: Any = None,
    missing: str = "error",
    decimal: str | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    skip_rows: int | None = None,
    encoding: str | None = None,
) -> Table:
    """Open rows of numbers for reading in blocks; nothing is loaded whole.

    Args:
        source: A path, a glob, a list of those, an array (NumPy, h5py, Zarr, dask, SciPy sparse),
            a pandas or Arrow table, or a list or iterator of chunks.
        dataset: What to read from an HDF5 file or Zarr group that holds several tables.
        columns: The features, by name or number. By default, every numeric column.
        exclude: Columns to leave out, by name or number.
        index: A column that identifies rows. It is carried to results and is never a feature.
        where: Keep only the rows that match {column: value or values}, or a mask of bools.
        missing: "error" refuses NaN and infinity; "skip" leaves such rows out.
        decimal: The decimal mark of a CSV file, "." or ",", where the file leaves it in doubt.
        header: Whether a CSV file has a line of column names, where the file leaves it in doubt.
    """
    options, mask = parse_options(
        dataset,
        columns,
        exclude,
        index,
        where,
        missing,
        decimal,
        header,
        delimiter,
        skip_rows,
        encoding,
    )
    if isinstance(source, Table):
        if options != DEFAULTS or mask is not None:
            raise InputError("This table is already open; give the options when first opening it.")
        return source
    return _announced(build_table(source, options, mask))


def as_table(data: Any) -> Table:
    """Return a table as it is, and open anything else with the default options."""
    return data if isinstance(data, Table) else _announced(build_table(data, DEFAULTS, None))


def build_table(source: Any, options: Options, mask: np.ndarray | None) -> Table:
    return Table(_parts(source, options), options, mask)


def _announced(table: Table) -> Table:
    for note in table.notes:
        warnings.warn(note, DataWarning, stacklevel=3)
    return table


def _parts(source: Any, options: Options) -> list[Part]:
    if type(source) is np.ndarray:
        return [Part(open_object(source, options), options)]
    if isinstance(source, io.IOBase):
        raise InputError("An open file cannot be read as a table; give its path instead.")
    if (chunks := chunks_of(source)) is not None:
        return _stream(chunks, options)
    if isinstance(source, Iterator) or _only_iterable(source):
        return _stream(iter(source), options)
    shards = _shards(source, options)
    for shard in shards:
        shard.learn_from(shards)
    return [Part(shard, options) for shard in shards]


def _shards(source: Any, options: Options) -> list[Source]:
    if _is_path(source):
        return [shard for path in expand(source) for shard in open_files(path, options)]
    if isinstance(source, list | tuple):
        if not source:
            return [open_object(np.empty((0, 0)), options)]
        if _is_path(source[0]) or len(getattr(source[0], "shape", ())) > 1 or _is_node(source[0]):
            return [shard for item in source for shard in _shards(item, options)]
    return [open_object(source, options)]


def _stream(chunks: Iterator[Any], options: Options) -> list[Part]:
    def opener(chunk: Any) -> Part:
        return Part(open_object(chunk, options), options)

    empty = None
    for chunk in chunks:
        if _is_path(chunk):
            return _parts([chunk, *chunks], options)
        first = opener(chunk)
        flat = first.width == 1 and np.ndim(chunk) == 1
        if flat and (first.rows or 0) > 1 and first.names is None:
            first.notes.append(
                "The iterator's 1-D chunks are read as one column; if each is a row, "
                "give it the shape (1, columns)."
            )
        if first.width and (first.rows or not flat):
            return [StreamPart(first, chunks, opener)]
        empty = [first]
    return empty or _parts([], options)


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_node(source: Any) -> bool:
    """Tell an h5py, Zarr or pandas object from one row of numbers."""
    return hasattr(source, "attrs") and not hasattr(source, "iloc")


def _only_iterable(source: Any) -> bool:
    """Whether this yields chunks, like a data loader, rather than being an array or a group."""
    arraylike = ("__getitem__", "__array__", "__fspath__")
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
