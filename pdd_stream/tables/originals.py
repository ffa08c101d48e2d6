"""The input's own rows, with every column: for `Table.take`, and for files of chosen rows.

The chosen rows are first copied aside as their sources hold them. Only then is it known which
columns there are in all, and which type holds every value of each, so one read of the input does.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pdd_stream.runtime.errors import InputError, listing, optional_module, warn
from pdd_stream.runtime.files import PathLike, atomic_path, check_output
from pdd_stream.tables.arrays import WINDOW
from pdd_stream.tables.blocks import check_positions
from pdd_stream.tables.opening import as_table
from pdd_stream.tables.row_files import write_rows
from pdd_stream.tables.schema import OWN_PREFIX, ColumnFinder, restore_name
from pdd_stream.tables.shard import Shard
from pdd_stream.tables.source import OTHER, Batch, Field, Role, arrays_of, decoded
from pdd_stream.tables.spool import CellTypes, RowSpool, take_rows
from pdd_stream.tables.table import READER_MEMORY, TableReader
from pdd_stream.tables.writers import check_format

# The spool's names for our two columns. No column of the user's starts with NUL.
_POSITION, _WEIGHT = "\0position", "\0weight"

# Ascending positions, and their weights.
Chosen = Iterable[tuple[np.ndarray, np.ndarray]]


class _Rows(NamedTuple):
    """Consecutive input rows, of which `take` gives any, at most `max_taken` at a time."""

    length: int
    take: Callable[[np.ndarray], pa.RecordBatch]
    max_taken: int


# A file's number of rows if that is known, and its rows.
_File = tuple[int | None, Iterator[_Rows]]


def take(table: TableReader, positions: Any) -> Any:
    """Return the rows at `positions` as a pandas frame."""
    optional_module("pandas", "pandas", "Table.take")
    positions = check_positions(positions, table.known_rows)
    distinct, order = np.unique(positions, return_inverse=True)
    chosen = [(distinct, distinct)]
    with RowSpool() as spool, table.watching_files():
        _select(_read_table(table, READER_MEMORY, spool.cell_types), chosen, spool)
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
        self._chunks = RowSpool(folder)
        if table.later_chunks:
            table.later_chunks.observe = self._copy_chunk

    def _copy_chunk(self, chunk: Shard) -> None:
        for rows in _read_shard(self._table, chunk, 4 * WINDOW, self._chunks.cell_types):
            for start in range(0, rows.length, rows.max_taken):
                stop = min(start + rows.max_taken, rows.length)
                self._chunks.append(rows.take(np.arange(start, stop)))

    def write(self, chosen: Chosen, memory: int) -> None:
        """Write the rows, whole or not at all. This reads the table once, or only those rows."""
        table = self._table
        with self._chunks, RowSpool(self._folder) as spool:
            if table.one_shot:
                spool.cell_types = self._chunks.cell_types
                files: Iterable[_File] = [(None, map(_wrap_batch, self._chunks))]
            else:
                files = _read_table(table, memory // 2, spool.cell_types)
            with table.watching_files():
                _select(files, chosen, spool)
            schema = spool.find_schema(keeps_spelling=self._kind == "csv")
            names = [name for name in schema.names if name not in (_POSITION, _WEIGHT)]
            own = {_POSITION: _free_name("position", names), _WEIGHT: _free_name("weight", names)}
            schema = pa.schema([schema.field(name) for name in (*names, *own)], schema.metadata)
            with atomic_path(self._path) as path:
                vectors = _find_vectors(table)
                write_rows(self._kind, path, spool, schema, own, vectors, memory)


def find_weight_name(summary: Any) -> str | None:
    """Return the name of the weights in a file that `RowWriter` wrote, or None for other files."""
    finder = ColumnFinder(as_table(summary, with_categories=True, announce=False).shards[0].source)
    return next((str(finder.label(pick)) for pick in finder.find_own_columns()[1:]), None)


def _free_name(name: str, taken: Sequence[str]) -> str:
    # Columns are also found by names that differ in case.
    while name in map(str.casefold, taken):
        name = OWN_PREFIX + name
    return name


def _find_vectors(table: TableReader) -> dict[str, int]:
    """Return the length of each column of lists whose members are features."""
    members = [name.rpartition("[") for name in table.feature_names or () if name.endswith("]")]
    return {name: int(place[:-1]) + 1 for name, _, place in members if place[:-1].isdecimal()}


def _select(files: Iterable[_File], chosen: Chosen, spool: RowSpool) -> None:
    """Copy the chosen rows into the spool, and show it the columns of every file."""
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


def _read_table(table: TableReader, memory: int, cell_types: CellTypes) -> Iterator[_File]:
    for shard in table.iter_shards():
        yield shard.rows, _read_shard(table, shard, memory, cell_types)


def _read_shard(
    table: TableReader, shard: Shard, memory: int, cell_types: CellTypes
) -> Iterator[_Rows]:
    """Yield a shard's rows under the table's column names, less the columns that are replaced."""
    source = shard.source
    if shard.rows == 0:
        return
    rename = _plan_names(table, shard)
    batches = source.read_originals(max(memory, source.min_memory(source.fields)))
    if batches is None:
        for rows in _read_fields(shard, memory):
            yield rows._replace(take=partial(_take_renamed, rows.take, rename))
        return
    columns = [*shard.ids.values(), *(column for column, _ in shard.categories)]
    text_ids = {str(column.name) for column in columns if column.field.dtype.kind == "U"}
    for batch in map(rename, batches):
        if source.is_untyped:
            batch = cell_types.learn(batch, text_ids, is_escaped=bool(shard.own_columns))
        yield _wrap_batch(batch)


def _wrap_batch(batch: pa.RecordBatch) -> _Rows:
    max_taken = max(1, 2 * WINDOW * len(batch) // (batch.nbytes + 1))
    return _Rows(len(batch), partial(take_rows, batch), max_taken)


def _take_renamed(take: Any, rename: Any, rows: np.ndarray) -> pa.RecordBatch:
    return rename(take(rows))


def _plan_names(table: TableReader, shard: Shard) -> Callable[[pa.RecordBatch], pa.RecordBatch]:
    """Return a function that gives a batch the table's names, and drops earlier weights."""
    source, weights = shard.source, shard.ids.get("weights")
    replaced = set(shard.own_columns)
    if weights and str(weights.name).casefold().replace(OWN_PREFIX, "") == "weight":
        replaced.add(weights.name)
    # A file may have no names, or names in another case.
    new_names = dict(zip(map(_name_column, shard.labels), table.feature_names or (), strict=False))
    if source.is_untyped and source.fields[0].hint is Role.ROW_NUMBER:
        new_names.setdefault("column0", "Unnamed: 0")  # by which it is known as row numbers again

    def rename(batch: pa.RecordBatch) -> pa.RecordBatch:
        kept: dict[str, int] = {}
        for place, name in enumerate(batch.schema.names):
            name = restore_name(name, source) if shard.own_columns else name
            name = new_names.get(name, name)
            if name in kept:
                name = next(free for n in count(1) if (free := f"{name}.{n}") not in kept)
            if name not in replaced:
                kept[name] = place
        renamed = batch.select(list(kept.values())).rename_columns(list(kept))
        return renamed.replace_schema_metadata(batch.schema.metadata)

    return rename


def _name_column(label: str | int) -> str:
    return label if isinstance(label, str) else f"column{label}"


def _read_fields(shard: Shard, memory: int) -> Iterator[_Rows]:
    """Yield the rows of a source whose fields hold all that it has, such as an array."""
    source, places = shard.source, count()
    names: dict[Field, Sequence[str]] = {}
    lost: list[str] = []
    for field in source.fields:
        numbers = [] if field.side else [next(places) for _ in range(field.width)]
        labels = field.names or list(map(_name_column, numbers))
        if field.dtype == OTHER or any(array.problem for array in arrays_of([field])):
            lost += labels
        elif labels:
            names[field.exact or field] = labels
    if lost:
        warn(f"Columns of {source.label} that cannot be loaded were left out: {listing(lost)}.")
    fields, arrays = list(names), arrays_of(list(names))
    if not arrays or source.rows is None:
        raise InputError(f"The rows of {source.label} cannot be copied; save it as Parquet first.")
    row_bytes = sum(8 * field.width if field.numeric else 256 * field.width for field in fields)
    step = max(1, min(8 * WINDOW, max(WINDOW, memory // 8)) // row_bytes)

    def gather(rows: np.ndarray) -> pa.RecordBatch:
        stored = {array: array.gather(rows) for array in arrays}
        return _convert_fields(decoded(fields, stored), names, slice(None))

    if all(array.seekable for array in arrays):
        yield _Rows(source.rows, gather, step)
        return
    for batch in source.batches(fields, step, max(memory // 2, source.min_memory(fields))):
        yield _Rows(len(batch[fields[0]]), partial(_convert_fields, batch, names), step)


def _convert_fields(batch: Batch, names: dict[Field, Sequence[str]], rows: Any) -> pa.RecordBatch:
    columns = [
        _convert_column(cells, field.utc) for field in names for cells in batch[field][rows].T
    ]
    return pa.record_batch(columns, [name for labels in names.values() for name in labels])


def _convert_column(cells: np.ndarray, in_utc: bool) -> pa.Array:
    values, missing = np.asarray(cells), np.ma.getmaskarray(cells)
    if values.dtype.kind in "UTO":
        return pa.array(values.tolist(), pa.string(), missing)
    dtype = values.dtype.newbyteorder("=")
    if dtype.kind in "Mm":
        missing = missing | np.isnat(values)
        dtype = dtype if dtype == "M8[D]" else np.promote_types(dtype, f"{dtype.kind}8[s]")
    column = pa.array(values.astype(dtype if dtype.itemsize <= 8 else float), mask=missing)
    with suppress(AttributeError):  # dates have no unit, and no zone
        column = column.cast(pa.timestamp(column.type.unit, "UTC")) if in_utc else column
    return column
