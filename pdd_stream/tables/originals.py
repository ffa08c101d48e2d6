"""The input's own rows, with every column: for `Table.take`, and for files of chosen rows.

The chosen rows are first copied into a `RowSpool` as their sources hold them. Only then is it known
which columns there are in all, and which type holds every value of each, so one read of the input
does. Parquet holds all that Arrow does, whereas CSV and HDF5 get only numbers, times and text.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from pdd_stream.runtime.errors import InputError, listing, optional_module, warn
from pdd_stream.runtime.files import PathLike, atomic_path, check_output
from pdd_stream.runtime.memory import MEGABYTE
from pdd_stream.tables.arrays import WINDOW
from pdd_stream.tables.blocks import check_positions
from pdd_stream.tables.opening import as_table
from pdd_stream.tables.readers.arrow import name_original
from pdd_stream.tables.schema import HDF5_SLASH, OWN_PREFIX, ColumnFinder, restore_name
from pdd_stream.tables.shard import Shard
from pdd_stream.tables.source import OTHER, Batch, Field, Role, Source, decode_batch, list_arrays
from pdd_stream.tables.spool import CellTypes, RowSpool, convert, take_rows
from pdd_stream.tables.table import READER_MEMORY, TableReader
from pdd_stream.tables.writers import check_format, clean_text, open_arrow, open_hdf5

MIN_ROW_GROUP_BYTES, MAX_ROW_GROUP_BYTES = MEGABYTE, 64 * MEGABYTE
# A decimal with this many digits comes back from float64 as it was.
MAX_FLOAT_DIGITS = 15
_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
# The spool's names for our two columns. No column of the user's starts with NUL.
_POSITION, _WEIGHT = "\0position", "\0weight"

# Ascending positions, and their weights.
Chosen = Iterable[tuple[np.ndarray, np.ndarray]]
Rename = Callable[[pa.RecordBatch], pa.RecordBatch]


class _Part(NamedTuple):
    """Consecutive input rows, of which `take` gives any, at most `max_taken` at a time."""

    length: int
    take: Callable[[np.ndarray], pa.RecordBatch]
    max_taken: int

    @classmethod
    def of_batch(cls, batch: pa.RecordBatch) -> "_Part":
        max_taken = max(1, 2 * WINDOW * len(batch) // (batch.nbytes + 1))
        return cls(len(batch), partial(take_rows, batch), max_taken)


def take(table: TableReader, positions: Any) -> Any:
    """Return the rows at `positions` as a pandas frame."""
    optional_module("pandas", "pandas", "Table.take")
    distinct, order = np.unique(check_positions(positions, table.known_rows), return_inverse=True)
    with RowSpool(CellTypes()) as spool, table.watching_files():
        _copy_chosen(_read_table(table, READER_MEMORY, spool), [(distinct, distinct)], spool)
        schema = spool.find_schema(without=(_POSITION, _WEIGHT))
        rows = pa.Table.from_batches(spool.read(schema), schema)
    # Without this, one missing value would turn whole numbers into floats, and round large ones.
    frame = rows.to_pandas(integer_object_nulls=True)
    if not (schema.pandas_metadata or {}).get("index_columns"):
        frame.index = distinct
    return frame.iloc[order].copy()


class RowWriter:
    """Writes chosen rows of a table as they were given, each with its position and its weight.

    It must be made before the table is read, because an iterator's chunks are copied into
    `folder()` as they pass. The name of `path` sets the format, and it may be one of the inputs.
    """

    def __init__(
        self, table: TableReader, path: PathLike, folder: Callable[[], Path] | None = None
    ) -> None:
        self._table, self._path, self._folder = table, path, folder
        self._kind = check_format(path)
        check_output(path)
        self.min_memory = table.min_memory
        self._chunks = RowSpool(CellTypes(), folder)
        if table.later_chunks:
            table.later_chunks.observe = self._copy_chunk

    def _copy_chunk(self, chunk: Shard) -> None:
        for part in _read_shard(self._table, chunk, 4 * WINDOW, self._chunks.cell_types):
            for start in range(0, part.length, part.max_taken):
                stop = min(start + part.max_taken, part.length)
                self._chunks.append(part.take(np.arange(start, stop)))

    def write(self, chosen: Chosen, memory: int) -> None:
        """Write the rows, whole or not at all. This reads the table once, or only those rows."""
        table, kind = self._table, self._kind
        with self._chunks, RowSpool(self._chunks.cell_types, self._folder) as spool:
            copied = [(None, map(_Part.of_batch, self._chunks))]
            with table.watching_files():
                files = copied if table.one_shot else _read_table(table, memory // 2, spool)
                _copy_chosen(files, chosen, spool)
            schema = spool.find_schema(keeps_spelling=kind == "csv")
            read = partial(_read_for_file, spool, schema, kind, table.feature_names or ())
            with atomic_path(self._path) as path:
                if kind == "hdf5":
                    _write_hdf5(path, read, spool.rows)
                else:
                    _write_arrow(kind, path, read(), memory)


def find_weight_name(summary: Any) -> str | None:
    """Return the name of the weights in a file that `RowWriter` wrote, or None for other files."""
    finder = ColumnFinder(as_table(summary, with_categories=True, announce=False).shards[0].source)
    return next((str(finder.label(pick)) for pick in finder.find_own_columns()[1:]), None)


# From the sources to the spool


def _copy_chosen(
    files: Iterable[tuple[int | None, Iterator[_Part]]], chosen: Chosen, spool: RowSpool
) -> None:
    """Copy the chosen rows into the spool, and show it the columns of every file.

    A file comes with its number of rows. If that is known, it is read only to its last chosen row.
    """
    chunks = (chunk for chunk in chosen if len(chunk[0]))
    none = np.empty(0, np.int64)
    (positions, weights), start = next(chunks, (none, none)), 0

    def wants_rows_before(stop: int) -> bool:
        return len(positions) > 0 and positions[0] < stop

    for n_rows, parts in files:
        end = None if n_rows is None else start + n_rows
        for part in parts:
            stop = start + part.length
            while True:
                n_taken = min(int(np.searchsorted(positions, stop)), part.max_taken)
                batch = part.take(positions[:n_taken] - start)
                batch = batch.append_column(_POSITION, pa.array(positions[:n_taken], pa.int64()))
                spool.append(batch.append_column(_WEIGHT, pa.array(weights[:n_taken])))
                positions, weights = positions[n_taken:], weights[n_taken:]
                if not len(positions):
                    positions, weights = next(chunks, (positions, weights))
                if not wants_rows_before(stop):
                    break
            start = stop
            if end is not None and not wants_rows_before(end):
                start = end
                break
    check_positions(positions, start)
    if not start:
        spool.append(pa.record_batch({_POSITION: none, _WEIGHT: none}))


def _read_table(table: TableReader, memory: int, spool: RowSpool) -> Iterator[Any]:
    for shard in table.iter_shards():
        yield shard.rows, _read_shard(table, shard, memory, spool.cell_types)


def _read_shard(
    table: TableReader, shard: Shard, memory: int, cell_types: CellTypes
) -> Iterator[_Part]:
    """Yield a shard's rows under the table's column names, less the columns that are replaced."""
    source = shard.source
    if shard.rows == 0:
        return
    rename = _plan_names(table, shard)
    batches = source.read_originals(max(memory, source.min_memory(source.fields)))
    if batches is None:
        yield from _read_fields(source, memory, rename)
        return
    columns = [*shard.ids.values(), *(column for column, _ in shard.categories)]
    text_ids = {str(column.name) for column in columns if column.field.dtype.kind == "U"}
    for batch in map(rename, batches):
        if source.is_untyped:
            batch = cell_types.learn(batch, text_ids, is_escaped=bool(shard.own_columns))
        yield _Part.of_batch(batch)


def _plan_names(table: TableReader, shard: Shard) -> Rename:
    """Return a function that gives a batch the table's names, and drops earlier weights."""
    source, weights = shard.source, shard.ids.get("weights")
    replaced = set(shard.own_columns)
    if weights and str(weights.name).casefold().replace(OWN_PREFIX, "") == "weight":
        replaced.add(weights.name)
    # A file may have no names, or names in another case.
    new_names = dict(zip(map(name_original, shard.labels), table.feature_names or (), strict=False))
    if source.is_untyped and source.fields[0].hint is Role.ROW_NUMBER:
        new_names.setdefault("column0", "Unnamed: 0")  # by which it is known as row numbers again

    def rename(batch: pa.RecordBatch) -> pa.RecordBatch:
        kept: dict[str, int] = {}
        for place, name in enumerate(batch.schema.names):
            name = restore_name(name, source) if shard.own_columns else name
            name = new_names.get(name, name)
            if name in kept:
                name = next(f"{name}.{n}" for n in count(1) if f"{name}.{n}" not in kept)
            if name not in replaced:
                kept[name] = place
        renamed = batch.select(list(kept.values())).rename_columns(list(kept))
        return renamed.replace_schema_metadata(batch.schema.metadata)

    return rename


def _read_fields(source: Source, memory: int, rename: Rename) -> Iterator[_Part]:
    """Yield the rows of a source whose fields hold all that it has, such as an array."""
    fields: list[Field] = []
    names, lost, places = list[str](), list[str](), count()
    for field in source.fields:
        numbers = [] if field.side else [next(places) for _ in range(field.width)]
        labels = field.names or list(map(name_original, numbers))
        if field.dtype == OTHER or any(array.problem for array in list_arrays([field])):
            lost += labels
        elif labels:
            fields.append(field.exact or field)
            names += labels
    if lost:
        warn(f"Columns of {source.label} that cannot be loaded were left out: {listing(lost)}.")
    arrays = list_arrays(fields)
    if not arrays or source.rows is None:
        raise InputError(f"The rows of {source.label} cannot be copied; save it as Parquet first.")
    row_bytes = sum(8 * field.width if field.numeric else 256 * field.width for field in fields)
    step = max(1, min(8 * WINDOW, max(WINDOW, memory // 8)) // row_bytes)

    def take_from(batch: Batch, rows: Any) -> pa.RecordBatch:
        columns = [
            _to_arrow(cells, field.utc) for field in fields for cells in batch[field][rows].T
        ]
        return rename(pa.record_batch(columns, names))

    def gather(rows: np.ndarray) -> pa.RecordBatch:
        return take_from(decode_batch(fields, {array: array.gather(rows) for array in arrays}), ...)

    if all(array.seekable for array in arrays):
        yield _Part(source.rows, gather, step)
        return
    for batch in source.batches(fields, step, max(memory // 2, source.min_memory(fields))):
        yield _Part(len(batch[fields[0]]), partial(take_from, batch), step)


def _to_arrow(cells: np.ndarray, in_utc: bool) -> pa.Array:
    values, missing = np.asarray(cells), np.ma.getmaskarray(cells)
    if values.dtype.kind in "UTO":
        return pa.array(values.tolist(), pa.string(), missing)
    dtype = values.dtype.newbyteorder("=")
    if dtype.kind in "Mm":
        missing = missing | np.isnat(values)
        dtype = dtype if dtype == "M8[D]" else np.promote_types(dtype, f"{dtype.kind}8[s]")
    column = pa.array(values.astype(dtype if dtype.itemsize <= 8 else float), mask=missing)
    has_zone = in_utc and types.is_timestamp(column.type)
    return column.cast(pa.timestamp(column.type.unit, "UTC")) if has_zone else column


# From the spool to a file


def _read_for_file(
    spool: RowSpool, schema: pa.Schema, kind: str, features: Sequence[str]
) -> Iterator[pa.RecordBatch]:
    """Yield the spool's batches as a file of this format holds them, with our columns last."""
    names = [name for name in schema.names if name not in (_POSITION, _WEIGHT)]
    schema = pa.schema(map(schema.field, (*names, _POSITION, _WEIGHT)), schema.metadata)
    names += [_find_free_name("position", names), _find_free_name("weight", names)]
    # CSV and HDF5 get a column for each member of a list of features, so that they are read as the
    # same features again. Parquet keeps its lists, unless some input had them spread out.
    members = [name.rpartition("[") for name in features if name.endswith("]")]
    lengths = {name: int(place[:-1]) + 1 for name, _, place in members if place[:-1].isdecimal()}
    if kind == "parquet":
        lengths = {name: length for name, length in lengths.items() if f"{name}[0]" in names}
    for batch in spool.read(schema):
        batch = batch.rename_columns(names).replace_schema_metadata(schema.metadata)
        if lengths.keys() & names:
            batch = _spread_lists(batch, lengths)
        if kind != "parquet":
            columns = [_flatten(column, kind) for column in batch.columns]
            batch = pa.record_batch(columns, batch.schema.names)
        yield batch


def _find_free_name(name: str, taken: Sequence[str]) -> str:
    # Columns are also found by names that differ in case.
    while name in map(str.casefold, taken):
        name = OWN_PREFIX + name
    return name


def _spread_lists(batch: pa.RecordBatch, lengths: dict[str, int]) -> pa.RecordBatch:
    """Replace columns of lists by their members, which the rows of other files may have already."""
    columns: dict[str, pa.Array] = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        members = {name: column}
        if name in lengths:
            lists = column.storage if isinstance(column, pa.ExtensionArray) else column
            members = {f"{name}[{n}]": pc.list_element(lists, n) for n in range(lengths[name])}
        for member, values in members.items():
            columns[member] = pc.coalesce(columns[member], values) if member in columns else values
    return pa.record_batch(columns)


def _flatten(column: pa.Array, file_kind: str) -> pa.Array:
    """Return a column as numbers, times or text."""
    kind = column.type.value_type if types.is_dictionary(column.type) else column.type
    is_plain = types.is_primitive(kind) or types.is_decimal(kind)
    if types.is_time(kind) or (types.is_duration(kind) and file_kind == "csv") or not is_plain:
        kind = pa.string()
    return convert(column, pa.float32() if types.is_float16(kind) else kind)


def _write_arrow(kind: str, path: Path, batches: Iterator[pa.RecordBatch], memory: int) -> None:
    schema = next(batches).schema
    # Each dictionary costs memory until its row group is written, and numbers seldom repeat.
    repetitive = [field.name for field in schema if not types.is_floating(field.type)]
    group_bytes = min(max(memory // 16, MIN_ROW_GROUP_BYTES), MAX_ROW_GROUP_BYTES)
    with open_arrow(kind, path, schema, repetitive, group_bytes) as write:
        for batch in batches:
            write(batch)


def _write_hdf5(path: Path, read: Callable[[], Iterator[pa.RecordBatch]], n_rows: int) -> None:
    nullable = {name for batch in read() for name in batch.schema.names if batch[name].null_count}

    def encode(batch: pa.RecordBatch) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
        return (_encode_for_hdf5(batch[name], name in nullable) for name in batch.schema.names)

    batches = read()
    empty = next(batches)
    keys = [
        clean_text(name).replace("/", HDF5_SLASH) if name.strip(".") else f"_{name}"
        for name in empty.schema.names
    ]
    datasets = dict(zip(keys, encode(empty), strict=True))
    order = {"column-order": np.array(keys, h5py.string_dtype())}
    with open_hdf5(path, "rows", datasets, order, n_rows) as write:
        for batch in batches:
            write(values for values, _ in encode(batch))


def _encode_for_hdf5(column: pa.Array, is_nullable: bool) -> tuple[np.ndarray, dict[str, Any]]:
    """Return a column's values and attributes. Times and gaps are marked as in netCDF."""
    kind, attributes = column.type, dict[str, Any]()
    if types.is_decimal(kind) and kind.precision <= MAX_FLOAT_DIGITS:
        column = convert(column, pa.float64())
    elif types.is_date(kind):
        column = column.cast(pa.date32()).cast(pa.int32()).cast(pa.int64())
        attributes = {"units": "days since 1970-01-01", "calendar": "proleptic_gregorian"}
    elif types.is_timestamp(kind):
        units = f"{_UNITS[kind.unit]} since 1970-01-01" + (" 00:00:00 UTC" if kind.tz else "")
        column = column.cast(pa.int64())
        attributes = {"units": units, "calendar": "proleptic_gregorian"}
    elif types.is_duration(kind):
        column = column.cast(pa.int64())
        attributes = {"units": _UNITS[kind.unit], "dtype": f"timedelta64[{kind.unit}]"}
    elif types.is_boolean(kind) and is_nullable:
        column = column.cast(pa.int8())

    if types.is_integer(column.type) and is_nullable:
        limits = np.iinfo(column.type.to_pandas_dtype())
        attributes["_FillValue"] = limits.dtype.type(limits.min or limits.max)
        column = column.fill_null(attributes["_FillValue"])
    if types.is_primitive(column.type):
        return np.asarray(column), attributes
    texts = [clean_text(text or "") for text in convert(column, pa.string()).to_pylist()]
    return np.array(texts, h5py.string_dtype()), attributes
