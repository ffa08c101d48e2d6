"""The one writer of CSV, Parquet and HDF5 files, for results and for chosen rows alike.

`open_arrow` and `open_hdf5` append batches to a file, and `open_writer` takes NumPy columns to
either. Arrow is optional and slow to load, so it is imported only when one of its formats is
written. Its default allocator keeps freed memory, which would count against the budget, so the
system's is used.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import h5py
import numpy as np

from pdd_stream import __version__
from pdd_stream.runtime.errors import InputError, optional_module
from pdd_stream.runtime.files import PathLike
from pdd_stream.runtime.memory import MEGABYTE

HDF5_VERSION = 1
HDF5_CHUNK_ROWS = 2**13
# Parquet keeps every row group's metadata in memory until the end, so they must not be tiny.
ROW_GROUP_BYTES = 8 * MEGABYTE
_FORMATS = {".h5": "hdf5", ".hdf5": "hdf5", ".csv": "csv", ".parquet": "parquet"}
# A spreadsheet set to split at semicolons or tabs ignores our quotes and starts new cells there.
_FORMULA = r"""(^|[;\t\r\n])([\f\v\p{Z}"]*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"""
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# What stands for no value in HDF5, by the kind of the type. Whole numbers take their minimum.
_NO_VALUE: dict[str, Any] = {"f": np.nan, "M": "NaT", "m": "NaT", "U": "", "b": False}

# Appends a batch of rows to a file.
Write = Callable[[Any], None]


class OutputColumn(NamedTuple):
    """A column of a file that is written from NumPy arrays.

    Attributes:
        dtype: The type of its values.
        role: "index" or "group", if it is copied from the input.
        source_name: Its name in the input.
        in_utc: Whether it holds times that had a zone. Other times are written without one.
    """

    dtype: np.dtype
    role: str = ""
    source_name: str = ""
    in_utc: bool = False


class CodedValues(NamedTuple):
    """Rows of a column, of which row i holds `values[codes[i]]`, or nothing if its code is -1."""

    values: np.ndarray
    codes: np.ndarray

    @classmethod
    def of_present(cls, values: np.ndarray, present: np.ndarray) -> "CodedValues":
        """Return the rows of which those in the mask `present` hold `values`, in order."""
        return cls(values, np.where(present, np.cumsum(present) - 1, -1))


# Rows of a column. NaN, NaT and "" also stand for no value.
Values = np.ndarray | CodedValues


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


@contextmanager
def open_writer(
    kind: str, target: Any, columns: Mapping[str, OutputColumn], contents: str, **attributes: Any
) -> Iterator[Write]:
    """Create a file in a format from `check_format`. A batch is a dict of `Values` by name.

    Only HDF5 has room for the name of its `contents` and for the `attributes`.
    """
    empty = {name: np.empty(0, column.dtype) for name, column in columns.items()}
    if kind == "hdf5":
        # Ids go by their role here, because a user's name could be a path, like "a/b".
        datasets = {
            column.role or name: (_to_hdf5(empty[name]), _describe_for_hdf5(column))
            for name, column in columns.items()
        }
        with open_hdf5(target, contents, datasets, attributes) as write:
            yield lambda batch: write(_to_hdf5(batch[name]) for name in columns)
        return
    schema = _to_arrow_batch(empty, columns).schema
    repetitive = [
        name
        for name, column in columns.items()
        if column.dtype in (str, np.int8, np.int32) and column.role != "index"
    ]
    with open_arrow(kind, target, schema, repetitive, ROW_GROUP_BYTES) as write:
        yield lambda batch: write(_to_arrow_batch(batch, columns))


# HDF5


@contextmanager
def open_hdf5(
    path: Path,
    contents: str,
    datasets: Mapping[str, tuple[np.ndarray, Mapping[str, Any]]],
    attributes: Mapping[str, Any],
    n_rows: int | None = None,
) -> Iterator[Write]:
    """Create a file with a data set for each column. A batch gives an array for each, in order.

    `datasets` has an array of each one's type, and its attributes. They are contiguous if `n_rows`
    is known.
    """
    growing = {"maxshape": (None,), "chunks": (HDF5_CHUNK_ROWS,)} if n_rows is None else {}
    start = 0
    with _DeferringFile(path, "w+") as stream:
        with h5py.File(stream, "w", libver=("v108", "v108"), rdcc_nbytes=0) as file:
            file.attrs["format"] = np.bytes_(f"pdd-stream {contents}")
            file.attrs["format_version"] = HDF5_VERSION
            file.attrs["written_by"] = np.bytes_(f"pdd-stream {__version__}")
            file.attrs.update(attributes)
            created = []
            for name, (example, own_attributes) in datasets.items():
                created.append(file.create_dataset(name, (n_rows or 0,), example.dtype, **growing))
                created[-1].attrs.update(own_attributes)

            def write(batch: Iterable[np.ndarray]) -> None:
                nonlocal start
                for dataset, values in zip(created, batch, strict=True):
                    stop = start + len(values)
                    if growing:
                        dataset.resize((stop,))
                    dataset[start:stop] = values
                    stream.raise_failure()
                start = stop

            yield write
        stream.raise_failure()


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


def clean_text(text: str) -> str:
    """Replace what HDF5's text of variable length cannot hold: a NUL, or a lone surrogate."""
    text = text if text.isascii() else text.encode(errors="replace").decode()
    return text.replace("\0", "\ufffd")


def to_variable_text(texts: np.ndarray) -> np.ndarray:
    """Return an array of text as HDF5's text of variable length."""
    cleaned = [clean_text(text) for text in texts.ravel().tolist()]
    return np.array(cleaned, h5py.string_dtype()).reshape(texts.shape)


def _to_hdf5(values: Values) -> np.ndarray:
    if isinstance(values, CodedValues):
        dtype = values.values.dtype
        no_value = np.iinfo(dtype).min if dtype.kind in "iu" else _NO_VALUE[dtype.kind]
        return _to_hdf5(np.append(values.values, np.array(no_value, dtype)))[values.codes]
    if values.dtype.kind in "UT":
        return to_variable_text(values)
    return values.view(np.int64) if values.dtype.kind in "Mm" else values


def _describe_for_hdf5(column: OutputColumn) -> dict[str, Any]:
    dtype = column.dtype
    attributes: dict[str, Any] = {"dtype": np.bytes_(dtype.str)} if dtype.kind in "Mm" else {}
    if column.role:
        attributes["name"] = clean_text(column.source_name)
    if column.in_utc:
        attributes["timezone"] = np.bytes_("UTC")
    return attributes


# CSV and Parquet


@contextmanager
def open_arrow(
    kind: str, target: Path | IO[bytes], schema: Any, repetitive: Sequence[str], group_bytes: int
) -> Iterator[Write]:
    """Write Arrow batches as CSV or Parquet, to a new file or to an open stream.

    Parquet gets row groups of about `group_bytes`, and dictionaries for the `repetitive` columns.
    """
    with ExitStack() as stack:
        file = stack.enter_context(target.open("wb")) if isinstance(target, Path) else target
        if kind == "csv":
            yield stack.enter_context(open_csv(file, schema))
        else:
            yield stack.enter_context(_open_parquet(file, schema, repetitive, group_bytes))


@contextmanager
def open_csv(file: IO[bytes], schema: Any) -> Iterator[Write]:
    """Write Arrow batches as CSV, in which no text can run as a formula in a spreadsheet."""
    import pyarrow as pa
    from pyarrow import csv

    names = _escape_formulas(_to_arrow(np.array(schema.names, "T"))).to_pylist()
    header = pa.schema(zip((name or "" for name in names), schema.types, strict=True))
    with csv.CSVWriter(file, header, memory_pool=pa.system_memory_pool()) as writer:

        def write(batch: Any) -> None:
            columns = list(map(_escape_formulas, batch.columns))
            writer.write(pa.RecordBatch.from_arrays(columns, schema=header))
            file.flush()  # whoever reads a pipe is waiting for these rows

        yield write


def _escape_formulas(column: Any) -> Any:
    """Put an apostrophe before whatever a spreadsheet would run, but not before a number."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if column.type != pa.string() or column.null_count == len(column):
        return column
    pool = pa.system_memory_pool()
    escaped = pc.replace_substring_regex(column, _FORMULA, r"\1'\2", memory_pool=pool)
    escaped = pc.replace_substring_regex(escaped, r"^([\t\r])", r"'\1", memory_pool=pool)
    is_number = pc.match_substring_regex(column, _NUMBER, memory_pool=pool)
    return pc.if_else(is_number, column, escaped, memory_pool=pool)


@contextmanager
def _open_parquet(
    file: IO[bytes], schema: Any, repetitive: Sequence[str], group_bytes: int
) -> Iterator[Write]:
    import pyarrow as pa
    from pyarrow import parquet

    options = {"use_dictionary": repetitive, "memory_pool": pa.system_memory_pool()}
    row_group: list[pa.RecordBatch] = []
    size = 0
    with parquet.ParquetWriter(file, schema, **options) as writer:

        def write(batch: Any) -> None:
            nonlocal size
            row_group.append(batch)
            # A batch of a few rows costs more in bookkeeping than in values.
            size += batch.nbytes + 1000 * batch.num_columns
            if size >= group_bytes:
                writer.write_table(pa.Table.from_batches(row_group))
                row_group.clear()
                size = 0

        yield write
        if row_group:
            writer.write_table(pa.Table.from_batches(row_group))


def _to_arrow_batch(batch: Mapping[str, Values], columns: Mapping[str, OutputColumn]) -> Any:
    import pyarrow as pa

    arrays = []
    for name, column in columns.items():
        array = _to_arrow(batch[name])
        has_zone = column.in_utc and pa.types.is_timestamp(array.type)
        arrays.append(array.view(pa.timestamp(array.type.unit, "UTC")) if has_zone else array)
    return pa.RecordBatch.from_arrays(arrays, [name.encode(errors="replace") for name in columns])


def _to_arrow(values: Values, present: np.ndarray | None = None) -> Any:
    """Return an Arrow array, which is null where there is no value, or outside a mask `present`.

    It is built from buffers, because `pyarrow.array` imports pandas, which takes 36 MB.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(values, CodedValues):
        codes = _to_arrow(values.codes, values.codes >= 0)
        return pc.take(_to_arrow(values.values), codes, memory_pool=pa.system_memory_pool())
    data: list[Any]
    if values.dtype.kind in "UT":
        texts = [text.encode(errors="replace") for text in values.tolist()]
        offsets = np.cumsum([0, *map(len, texts)], dtype=np.int32)
        kind, present, data = pa.string(), np.diff(offsets) > 0, [offsets, b"".join(texts)]
    else:
        kind = pa.from_numpy_dtype(values.dtype)
        present = values == values if present is None else present
        data = [_to_bits(values) if values.dtype == bool else values.ravel().view(np.uint8)]
    validity = None if present.all() else pa.py_buffer(_to_bits(present))
    return pa.Array.from_buffers(kind, len(values), [validity, *map(pa.py_buffer, data)])


def _to_bits(mask: np.ndarray) -> np.ndarray:
    return np.packbits(mask, bitorder="little")
