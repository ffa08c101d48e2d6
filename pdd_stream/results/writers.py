"""Writing batches of result columns to a CSV, Parquet or HDF5 file.

Arrow is optional and slow to load, so it is imported only when one of its formats is written.
"""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from pdd_stream import __version__
from pdd_stream.model.storage import clean_text, to_variable_text
from pdd_stream.runtime.errors import InputError, optional_module
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.memory import MEGABYTE

TEXT = np.dtype(str)
HDF5_VERSION, HDF5_CHUNK_ROWS = 1, 2**13
# Parquet keeps every row group's metadata in memory until the end, so they must not be tiny.
ROW_GROUP_BYTES = 8 * MEGABYTE
_FORMATS = {".h5": "hdf5", ".hdf5": "hdf5", ".csv": "csv", ".parquet": "parquet"}
# What stands for no value in HDF5, by the kind of the type. Whole numbers take their minimum.
_NO_VALUE: dict[str, Any] = {"f": np.nan, "M": "NaT", "m": "NaT", "U": "", "b": False}
# A spreadsheet set to split at semicolons or tabs ignores our quotes and starts new cells there.
_FORMULA = r"""(^|[;\t\r\n])([\f\v\p{Z}"]*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"""
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# The apostrophes that `_escape_formulas` adds. Python has no \p{Z}, and its \s includes those.
_ESCAPE = re.compile(r"""^'(?=[\t\r])|(?<![^;\t\r\n])'(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")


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


def check_format(path: PathLike) -> str:
    """Return the format that the name of a result file asks for, if it can be written."""
    kind = _FORMATS.get(Path(path).suffix.lower())
    if kind is None:
        raise InputError(
            f"The name {path} does not say which format to write; "
            "end it with .h5, .csv or .parquet."
        )
    if kind != "hdf5":
        optional_module("pyarrow", kind, f"Writing {path}")
    return kind


def open_writer(
    kind: str, path: Path, schema: Schema, contents: str, **attributes: float
) -> AbstractContextManager[WriteBatch]:
    """Create a file in a format from `check_format`, and give a function that appends a batch.

    Only HDF5 has room for the name of its `contents` and for the `attributes`.
    """
    if kind == "hdf5":
        return _open_hdf5(path, schema, contents, attributes)
    return _open_csv(path, schema) if kind == "csv" else _open_parquet(path, schema)


def unescape_formulas(text: str) -> str:
    """Return the text of a cell of our CSV files as it was before it was made safe to open."""
    return _ESCAPE.sub("", text)


@contextmanager
def _open_hdf5(
    path: Path, schema: Schema, contents: str, attributes: dict[str, float]
) -> Iterator[WriteBatch]:
    with _DeferringFile(path, "w+") as stream:
        with h5py.File(stream, "w", libver=("v108", "v108"), rdcc_nbytes=0) as file:
            file.attrs["format"] = np.bytes_(f"pdd-stream {contents}")
            file.attrs.update(format_version=HDF5_VERSION, **attributes)
            file.attrs["written_by"] = np.bytes_(f"pdd-stream {__version__}")
            datasets = {name: _create_dataset(file, name, schema) for name in schema.types}

            def write(batch: Batch) -> None:
                for name, column in batch.items():
                    values, dataset = _to_hdf5(column), datasets[name]
                    end = len(dataset)
                    dataset.resize((end + len(values),))
                    dataset[end:] = values
                    stream.raise_failure()

            yield write
        stream.raise_failure()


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


class _DeferringFile(io.FileIO):
    """Keeps a failed write from HDF5, which could not then close the file, and raises it later."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = self.failure or error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return 0

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure


@contextmanager
def _open_csv(path: Path, schema: Schema) -> Iterator[WriteBatch]:
    from pyarrow import csv

    arrow = _ArrowConverter(schema, escapes=True)
    with (
        path.open("wb") as file,
        csv.CSVWriter(file, arrow.schema, memory_pool=arrow.pool) as writer,
    ):
        yield lambda batch: writer.write(arrow.convert(batch))


@contextmanager
def _open_parquet(path: Path, schema: Schema) -> Iterator[WriteBatch]:
    import pyarrow as pa
    from pyarrow import parquet

    arrow = _ArrowConverter(schema, escapes=False)
    index = [name for name, column in schema.ids.items() if column.role == "index"]
    repetitive = [
        name
        for name, dtype in schema.types.items()
        if dtype in (TEXT, np.int8, np.int32) and name not in index
    ]
    options = {"use_dictionary": repetitive, "memory_pool": arrow.pool}
    row_group: list[pa.RecordBatch] = []
    row_group_bytes = 0
    with path.open("wb") as file, parquet.ParquetWriter(file, arrow.schema, **options) as writer:

        def write(batch: Batch) -> None:
            nonlocal row_group_bytes
            row_group.append(arrow.convert(batch))
            # A batch of a few rows costs more in bookkeeping than in values.
            row_group_bytes += row_group[-1].nbytes + 1000 * len(batch)
            if row_group_bytes >= ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(row_group))
                row_group.clear()
                row_group_bytes = 0

        yield write
        if row_group:
            writer.write_table(pa.Table.from_batches(row_group))


class _ArrowConverter:
    """Makes Arrow batches. If it `escapes`, no text can run as a formula in a spreadsheet.

    Arrays are built from buffers, because `pyarrow.array` imports pandas, which takes 36 MB.
    """

    def __init__(self, schema: Schema, escapes: bool) -> None:
        import pyarrow
        import pyarrow.compute

        self._pa, self._escapes = pyarrow, escapes
        # Arrow's default allocator keeps freed memory, which would count against the budget.
        self.pool = pyarrow.system_memory_pool()
        types = []
        for name, dtype in schema.types.items():
            kind = pyarrow.string() if dtype == TEXT else pyarrow.from_numpy_dtype(dtype)
            in_utc = dtype.kind == "M" and name in schema.ids and schema.ids[name].in_utc
            types.append(pyarrow.timestamp(kind.unit, "UTC") if in_utc else kind)
        names = self._convert_text(list(schema.types)).to_pylist()
        self.schema = pyarrow.schema(zip(names, types, strict=True))

    def convert(self, batch: Batch) -> Any:
        # The reasons all share one array of codes, which is converted once.
        converted_codes: dict[int, Any] = {}
        arrays = []
        for column, kind in zip(batch.values(), self.schema.types, strict=True):
            if isinstance(column, CodedColumn):
                key = id(column.codes)
                if key not in converted_codes:
                    converted_codes[key] = self._convert_numbers(column.codes, column.codes >= 0)
                values = self._convert_array(column.values)
                array = self._pa.compute.take(values, converted_codes[key], memory_pool=self.pool)
            else:
                array = self._convert_array(column)
            arrays.append(array if array.type == kind else array.view(kind))
        return self._pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def _convert_array(self, values: np.ndarray) -> Any:
        if values.dtype.kind in "UT":
            return self._convert_text(values.tolist())
        return self._convert_numbers(values, values == values)

    def _convert_numbers(self, values: np.ndarray, present: np.ndarray) -> Any:
        pa, is_bool = self._pa, values.dtype == bool
        data = _to_bits(values) if is_bool else np.ascontiguousarray(values).view(np.uint8)
        buffers = [None if present.all() else pa.py_buffer(_to_bits(present)), pa.py_buffer(data)]
        return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)

    def _convert_text(self, texts: list[str]) -> Any:
        pa, encoded = self._pa, [text.encode(errors="replace") for text in texts]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
        buffers = map(pa.py_buffer, (_to_bits(np.diff(offsets) > 0), offsets, b"".join(encoded)))
        array = pa.Array.from_buffers(pa.string(), len(texts), list(buffers))
        return self._escape_formulas(array) if self._escapes else array

    def _escape_formulas(self, text: Any) -> Any:
        """Put an apostrophe before whatever a spreadsheet would run, but not before a number."""
        compute, pool = self._pa.compute, self.pool
        escaped = compute.replace_substring_regex(text, _FORMULA, r"\1'\2", memory_pool=pool)
        escaped = compute.replace_substring_regex(escaped, r"^([\t\r])", r"'\1", memory_pool=pool)
        is_number = compute.match_substring_regex(text, _NUMBER, memory_pool=pool)
        return compute.if_else(is_number, text, escaped, memory_pool=pool)


def _to_bits(mask: np.ndarray) -> np.ndarray:
    return np.packbits(mask, bitorder="little")
