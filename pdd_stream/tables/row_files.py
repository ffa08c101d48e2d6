"""How each format holds the input's own rows. Parquet holds all that Arrow does."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from pdd_stream.runtime.memory import MEGABYTE
from pdd_stream.tables.schema import HDF5_SLASH
from pdd_stream.tables.spool import RowSpool, convert
from pdd_stream.tables.writers import clean_text, create_hdf5, open_csv, open_parquet

MIN_ROW_GROUP_BYTES, MAX_ROW_GROUP_BYTES = MEGABYTE, 64 * MEGABYTE
# A decimal with this many digits comes back from float64 as it was.
MAX_FLOAT_DIGITS = 15
_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


def write_rows(
    kind: str,
    path: Path,
    spool: RowSpool,
    schema: pa.Schema,
    new_names: Mapping[str, str],
    vectors: Mapping[str, int],
    memory: int,
) -> None:
    """Write a spool's columns in the `schema`, some under `new_names`.

    `vectors` has the length of each column of lists that are features. CSV and HDF5 get a column
    for each member of those, so that they are read as the same features again.
    """
    names = [new_names.get(name, name) for name in schema.names]
    named = pa.schema(zip(names, schema.types, strict=True), schema.metadata)

    if kind == "parquet":  # which keeps its lists, unless some input had them spread out
        vectors = {name: length for name, length in vectors.items() if f"{name}[0]" in names}

    def read() -> Iterator[pa.RecordBatch]:
        """Yield an empty batch, which shows the columns, and then the rows."""
        empty = [pa.array([], column_type) for column_type in schema.types]
        yield adapt(pa.record_batch(empty, named))
        yield from (adapt(pa.record_batch(batch.columns, named)) for batch in spool.read(schema))

    def adapt(batch: pa.RecordBatch) -> pa.RecordBatch:
        batch = _spread(batch, vectors)
        return batch if kind == "parquet" else _flatten(batch, kind)

    if kind == "hdf5":
        _write_hdf5(path, read(), _find_nullable(read()), spool.rows)
        return
    batches = read()
    file_schema = next(batches).schema
    group_bytes = min(max(memory // 16, MIN_ROW_GROUP_BYTES), MAX_ROW_GROUP_BYTES)
    # Each dictionary costs memory until its row group is written, and numbers seldom repeat.
    coded = [field.name for field in file_schema if not types.is_floating(field.type)]
    with ExitStack() as stack:
        if kind == "csv":
            writer = open_csv(stack.enter_context(path.open("wb")), file_schema)
        else:
            writer = open_parquet(path, file_schema, coded, group_bytes)
        write = stack.enter_context(writer)
        for batch in batches:
            write(batch)


def _spread(batch: pa.RecordBatch, vectors: Mapping[str, int]) -> pa.RecordBatch:
    """Replace columns of lists by their members, which the rows of other files may have already."""
    if not vectors.keys() & batch.schema.names:
        return batch
    columns: dict[str, pa.Array] = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        members = {name: column}
        if name in vectors:
            lists = column.storage if isinstance(column, pa.ExtensionArray) else column
            members = {f"{name}[{n}]": pc.list_element(lists, n) for n in range(vectors[name])}
        for member, values in members.items():
            columns[member] = pc.coalesce(columns[member], values) if member in columns else values
    return pa.record_batch(columns)


def _flatten(batch: pa.RecordBatch, file_kind: str) -> pa.RecordBatch:
    """Return a batch of only numbers, times and text."""
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        kind = column.type.value_type if types.is_dictionary(column.type) else column.type
        is_plain = types.is_primitive(kind) or types.is_decimal(kind)
        if types.is_time(kind) or (types.is_duration(kind) and file_kind == "csv") or not is_plain:
            kind = pa.string()
        columns[name] = convert(column, pa.float32() if types.is_float16(kind) else kind)
    return pa.record_batch(columns)


def _find_nullable(batches: Iterator[pa.RecordBatch]) -> set[str]:
    return {name for batch in batches for name in batch.schema.names if batch[name].null_count}


def _write_hdf5(
    path: Path, batches: Iterator[pa.RecordBatch], nullable: set[str], rows: int
) -> None:
    """Write a data set for each column. Times and missing values are marked as in netCDF."""
    with create_hdf5(path, "rows") as (file, raise_failure):
        datasets, empty, start = {}, next(batches), 0
        for name in empty.schema.names:
            values, attributes = _encode_for_hdf5(empty[name], name in nullable)
            key = clean_text(name).replace("/", HDF5_SLASH) if name.strip(".") else f"_{name}"
            datasets[name] = file.create_dataset(key, (rows,), values.dtype)
            datasets[name].attrs.update(attributes)
        order = [dataset.name[1:] for dataset in datasets.values()]
        file.attrs["column-order"] = np.array(order, h5py.string_dtype())
        for batch in batches:
            for name, dataset in datasets.items():
                values, _ = _encode_for_hdf5(batch[name], name in nullable)
                dataset[start : start + len(batch)] = values
                raise_failure()
            start += len(batch)


def _encode_for_hdf5(column: pa.Array, is_nullable: bool) -> tuple[np.ndarray, dict[str, Any]]:
    kind, attributes = column.type, {}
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
        fill = limits.min or limits.max
        return np.asarray(column.fill_null(fill)), attributes | {
            "_FillValue": limits.dtype.type(fill)
        }
    if types.is_primitive(column.type):
        return np.asarray(column), attributes
    texts = [clean_text(text or "") for text in convert(column, pa.string()).to_pylist()]
    return np.array(texts, h5py.string_dtype()), attributes
