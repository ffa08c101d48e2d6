"""Creating CSV, Parquet and HDF5 files, for results and for chosen rows alike.

Arrow is optional and slow to load, so it is imported only when one of its formats is written. Its
default allocator keeps freed memory, which would count against the budget, so the system's is used.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from pdd_stream import __version__
from pdd_stream.runtime.errors import InputError, optional_module
from pdd_stream.runtime.files import PathLike

HDF5_VERSION = 1
_FORMATS = {".h5": "hdf5", ".hdf5": "hdf5", ".csv": "csv", ".parquet": "parquet"}
# A spreadsheet set to split at semicolons or tabs ignores our quotes and starts new cells there.
_FORMULA = r"""(^|[;\t\r\n])([\f\v\p{Z}"]*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"""
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"

# Appends an Arrow batch to a file.
WriteArrow = Callable[[Any], None]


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


def clean_text(text: str) -> str:
    """Replace what HDF5's text of variable length cannot hold: a NUL, or a lone surrogate."""
    text = text if text.isascii() else text.encode(errors="replace").decode()
    return text.replace("\0", "\ufffd")


@contextmanager
def create_hdf5(path: Path, contents: str) -> Iterator[tuple[h5py.File, Callable[[], None]]]:
    """Give a new file, and a function that raises the error of any write that has failed."""
    with _DeferringFile(path, "w+") as stream:
        with h5py.File(stream, "w", libver=("v108", "v108"), rdcc_nbytes=0) as file:
            file.attrs["format"] = np.bytes_(f"pdd-stream {contents}")
            file.attrs["format_version"] = HDF5_VERSION
            file.attrs["written_by"] = np.bytes_(f"pdd-stream {__version__}")
            yield file, stream.raise_failure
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


@contextmanager
def open_csv(file: IO[bytes], schema: Any) -> Iterator[WriteArrow]:
    """Write batches as CSV, in which no text can run as a formula in a spreadsheet."""
    import pyarrow as pa
    from pyarrow import csv

    names = _escape_formulas(to_arrow_text(schema.names)).to_pylist()
    header = pa.schema(zip(names, schema.types, strict=True))
    with csv.CSVWriter(file, header, memory_pool=pa.system_memory_pool()) as writer:

        def write(batch: Any) -> None:
            columns = [
                _escape_formulas(column) if column.type == pa.string() else column
                for column in batch.columns
            ]
            writer.write(pa.RecordBatch.from_arrays(columns, schema=header))
            file.flush()  # whoever reads a pipe is waiting for these rows

        yield write


def _escape_formulas(text: Any) -> Any:
    """Put an apostrophe before whatever a spreadsheet would run, but not before a number."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if text.null_count == len(text):
        return text
    pool = pa.system_memory_pool()
    escaped = pc.replace_substring_regex(text, _FORMULA, r"\1'\2", memory_pool=pool)
    escaped = pc.replace_substring_regex(escaped, r"^([\t\r])", r"'\1", memory_pool=pool)
    is_number = pc.match_substring_regex(text, _NUMBER, memory_pool=pool)
    return pc.if_else(is_number, text, escaped, memory_pool=pool)


@contextmanager
def open_parquet(
    path: Path, schema: Any, repetitive: Sequence[str], row_group_bytes: int
) -> Iterator[WriteArrow]:
    """Write batches in row groups of about this size. `repetitive` columns get dictionaries."""
    import pyarrow as pa
    from pyarrow import parquet

    options = {"use_dictionary": repetitive, "memory_pool": pa.system_memory_pool()}
    row_group: list[pa.RecordBatch] = []
    size = 0
    with path.open("wb") as file, parquet.ParquetWriter(file, schema, **options) as writer:

        def write(batch: Any) -> None:
            nonlocal size
            row_group.append(batch)
            # A batch of a few rows costs more in bookkeeping than in values.
            size += batch.nbytes + 1000 * batch.num_columns
            if size >= row_group_bytes:
                writer.write_table(pa.Table.from_batches(row_group))
                row_group.clear()
                size = 0

        yield write
        if row_group:
            writer.write_table(pa.Table.from_batches(row_group))


def to_arrow_text(texts: Sequence[str]) -> Any:
    """Return an Arrow array, in which an empty text is null.

    Arrays are built from buffers, because `pyarrow.array` imports pandas, which takes 36 MB.
    """
    import pyarrow as pa

    encoded = [text.encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = map(pa.py_buffer, (_to_bits(np.diff(offsets) > 0), offsets, b"".join(encoded)))
    return pa.Array.from_buffers(pa.string(), len(texts), list(buffers))


def to_arrow_numbers(values: np.ndarray, present: np.ndarray) -> Any:
    """Return numbers or times as an Arrow array, which is null outside the mask `present`."""
    import pyarrow as pa

    data = _to_bits(values) if values.dtype == bool else np.ascontiguousarray(values).view(np.uint8)
    buffers = [None if present.all() else pa.py_buffer(_to_bits(present)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _to_bits(mask: np.ndarray) -> np.ndarray:
    return np.packbits(mask, bitorder="little")
