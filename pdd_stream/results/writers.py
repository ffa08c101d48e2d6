"""Writing batches of result columns, which are NumPy arrays, as CSV, Parquet or HDF5."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import h5py
import numpy as np

from pdd_stream.model.storage import to_variable_text
from pdd_stream.runtime.memory import MEGABYTE
from pdd_stream.tables.writers import (
    clean_text,
    create_hdf5,
    open_csv,
    open_parquet,
    to_arrow_numbers,
    to_arrow_text,
)

TEXT = np.dtype(str)
HDF5_CHUNK_ROWS = 2**13
# Parquet keeps every row group's metadata in memory until the end, so they must not be tiny.
ROW_GROUP_BYTES = 8 * MEGABYTE
# What stands for no value in HDF5, by the kind of the type. Whole numbers take their minimum.
_NO_VALUE: dict[str, Any] = {"f": np.nan, "M": "NaT", "m": "NaT", "U": "", "b": False}


class CodedColumn(NamedTuple):
    """A column in which row i holds `values[codes[i]]`, or nothing where its code is -1."""

    values: np.ndarray
    codes: np.ndarray

    @classmethod
    def of_present(cls, values: np.ndarray, present: np.ndarray) -> "CodedColumn":
        """Return the column whose rows in the mask `present` hold `values`, in order."""
        return cls(values, np.where(present, np.cumsum(present) - 1, -1))


# Consecutive rows of every column of a file. NaN, NaT and "" also stand for no value.
Batch = dict[str, np.ndarray | CodedColumn]
WriteBatch = Callable[[Batch], None]


class IdColumn(NamedTuple):
    """What a file says of a column that was copied from the input.

    Attributes:
        role: "index" or "group".
        source_name: its name in the input.
        in_utc: whether it holds times that had a zone. Other times are written without one.
    """

    role: str
    source_name: str
    in_utc: bool


@dataclass(frozen=True)
class Schema:
    """The types of a file's columns in order, and which of the columns are ids."""

    types: dict[str, np.dtype]
    ids: dict[str, IdColumn]


@contextmanager
def open_writer(
    kind: str, path: Path, schema: Schema, contents: str, **attributes: float
) -> Iterator[WriteBatch]:
    """Create a file in a format from `check_format`, and give a function that appends a batch.

    Only HDF5 has room for the name of its `contents` and for the `attributes`.
    """
    if kind == "hdf5":
        with create_hdf5(path, contents) as (file, raise_failure):
            file.attrs.update(attributes)
            datasets = {name: _create_dataset(file, name, schema) for name in schema.types}

            def append(batch: Batch) -> None:
                for name, column in batch.items():
                    values, dataset = _to_hdf5(column), datasets[name]
                    end = len(dataset)
                    dataset.resize((end + len(values),))
                    dataset[end:] = values
                    raise_failure()

            yield append
    elif kind == "csv":
        with path.open("wb") as stream, open_csv_stream(stream, schema) as write:
            yield write
    else:
        arrow_schema = _to_arrow_schema(schema)
        index = [name for name, column in schema.ids.items() if column.role == "index"]
        repetitive = [
            name
            for name, dtype in schema.types.items()
            if dtype in (TEXT, np.int8, np.int32) and name not in index
        ]
        with open_parquet(path, arrow_schema, repetitive, ROW_GROUP_BYTES) as write:
            yield lambda batch: write(_to_arrow(batch, arrow_schema))


@contextmanager
def open_csv_stream(stream: IO[bytes], schema: Schema) -> Iterator[WriteBatch]:
    """Like `open_writer`, for CSV in a file or pipe that is open already."""
    arrow_schema = _to_arrow_schema(schema)
    with open_csv(stream, arrow_schema) as write:
        yield lambda batch: write(_to_arrow(batch, arrow_schema))


def _create_dataset(file: h5py.File, name: str, schema: Schema) -> h5py.Dataset:
    dtype, id_column = schema.types[name], schema.ids.get(name)
    stored = {"U": h5py.string_dtype(), "M": np.int64, "m": np.int64}.get(dtype.kind, dtype)
    # Ids go by their role here, because a user's name could be a path, like "a/b".
    key = name if id_column is None else id_column.role
    dataset = file.create_dataset(key, (0,), stored, maxshape=(None,), chunks=(HDF5_CHUNK_ROWS,))
    if dtype.kind in "Mm":
        dataset.attrs["dtype"] = np.bytes_(dtype.str)
    if id_column is not None:
        dataset.attrs["name"] = clean_text(id_column.source_name)
        if id_column.in_utc:
            dataset.attrs["timezone"] = np.bytes_("UTC")
    return dataset


def _to_hdf5(column: np.ndarray | CodedColumn) -> np.ndarray:
    if isinstance(column, CodedColumn):
        dtype = column.values.dtype
        no_value = np.iinfo(dtype).min if dtype.kind in "iu" else _NO_VALUE[dtype.kind]
        return _to_hdf5(np.append(column.values, np.array(no_value, dtype)))[column.codes]
    if column.dtype.kind in "UT":
        return to_variable_text(column)
    return column.view(np.int64) if column.dtype.kind in "Mm" else column


def _to_arrow_schema(schema: Schema) -> Any:
    import pyarrow as pa

    types = []
    for name, dtype in schema.types.items():
        kind = pa.string() if dtype == TEXT else pa.from_numpy_dtype(dtype)
        in_utc = dtype.kind == "M" and name in schema.ids and schema.ids[name].in_utc
        types.append(pa.timestamp(kind.unit, "UTC") if in_utc else kind)
    return pa.schema(zip(to_arrow_text(list(schema.types)).to_pylist(), types, strict=True))


def _to_arrow(batch: Batch, schema: Any) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    arrays = []
    for column, kind in zip(batch.values(), schema.types, strict=True):
        values = column.values if isinstance(column, CodedColumn) else column
        if values.dtype.kind in "UT":
            array = to_arrow_text(values.tolist())
        else:
            array = to_arrow_numbers(values, values == values)
        if isinstance(column, CodedColumn):
            codes = to_arrow_numbers(column.codes, column.codes >= 0)
            array = pc.take(array, codes, memory_pool=pa.system_memory_pool())
        arrays.append(array if array.type == kind else array.view(kind))
    return pa.RecordBatch.from_arrays(arrays, schema=schema)
