"""Score and incident files in CSV and Parquet, both written by Arrow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, csv, parquet

from pdd_stream.results.columns import TEXT, FileColumns, Repeating, ResultBatch
from pdd_stream.runtime.budget import MEGABYTE

# Parquet keeps every row group's metadata in memory until the end, so they must not be tiny.
ROW_GROUP_BYTES = 8 * MEGABYTE

# Arrow's default allocator keeps freed memory, which would count against the budget.
POOL = pa.system_memory_pool()

# A spreadsheet set to split at semicolons or tabs ignores our quotes and starts new cells there.
_FORMULA = r"""(^|[;\t\r\n])([\f\v\p{Z}"]*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"""
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


@contextmanager
def open_csv(path: Path, columns: FileColumns) -> Iterator[Callable[[ResultBatch], None]]:
    """Yield a function that appends a batch to a new CSV file."""
    names = _defused(_text_array(list(columns.types))).to_pylist()
    schema = _schema(names, columns)
    with path.open("wb") as file, csv.CSVWriter(file, schema, memory_pool=POOL) as writer:
        yield lambda batch: writer.write(_record_batch(batch, schema, _defused))


@contextmanager
def open_parquet(path: Path, columns: FileColumns) -> Iterator[Callable[[ResultBatch], None]]:
    """Yield a function that appends a batch to a new Parquet file."""
    schema = _schema(list(columns.types), columns)
    results = [name for name in columns.types if columns.sides.get(name) != "index"]
    repeating = [name for name in results if columns.types[name] in (TEXT, np.int8, np.int32)]
    options = {"use_dictionary": repeating, "memory_pool": POOL}
    held: list[pa.RecordBatch] = []
    held_bytes = 0
    with path.open("wb") as file, parquet.ParquetWriter(file, schema, **options) as writer:

        def flush() -> None:
            nonlocal held_bytes
            if held:
                writer.write_table(pa.Table.from_batches(held))
            held.clear()
            held_bytes = 0

        def write(batch: ResultBatch) -> None:
            nonlocal held_bytes
            held.append(_record_batch(batch, schema, lambda text: text))
            # A batch of a few rows costs more in bookkeeping than in values.
            held_bytes += held[-1].nbytes + 1000 * len(schema)
            if held_bytes >= ROW_GROUP_BYTES:
                flush()

        yield write
        flush()


def _schema(names: list[str], columns: FileColumns) -> pa.Schema:
    types = []
    for name, dtype in columns.types.items():
        kind = pa.string() if dtype == TEXT else pa.from_numpy_dtype(dtype)
        zoned = dtype.kind == "M" and name in columns.in_utc
        types.append(pa.timestamp(kind.unit, "UTC") if zoned else kind)
    return pa.schema(zip(names, types, strict=True))


def _record_batch(
    batch: ResultBatch, schema: pa.Schema, protect: Callable[[Any], Any]
) -> pa.RecordBatch:
    def plain(values: np.ndarray) -> pa.Array:
        if values.dtype.kind in "UT":
            return protect(_text_array(values.tolist()))
        return _array(values, values == values)

    # The reasons all share one array of codes.
    codes: dict[int, pa.Array] = {}
    arrays = []
    for column in batch.values():
        if isinstance(column, Repeating):
            key = id(column.codes)
            if key not in codes:
                codes[key] = _array(column.codes, column.codes >= 0)
            arrays.append(compute.take(plain(column.values), codes[key], memory_pool=POOL))
        else:
            arrays.append(plain(column))
    arrays = [
        one if one.type == kind else one.view(kind)
        for one, kind in zip(arrays, schema.types, strict=True)
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _array(values: np.ndarray, present: np.ndarray) -> pa.Array:
    # Not pa.array, which imports pandas and so takes 36 MB of the budget.
    data = _bits(values) if values.dtype == bool else np.ascontiguousarray(values).view(np.uint8)
    buffers = [None if present.all() else pa.py_buffer(_bits(present)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _text_array(texts: list[str]) -> pa.Array:
    encoded = [text.encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = (_bits(np.diff(offsets) > 0), offsets, b"".join(encoded))
    return pa.Array.from_buffers(pa.string(), len(texts), [pa.py_buffer(one) for one in buffers])


def _bits(mask: np.ndarray) -> np.ndarray:
    return np.packbits(mask, bitorder="little")


def _defused(text: pa.Array) -> pa.Array:
    """Put an apostrophe before whatever a spreadsheet would run as a formula, but not numbers."""
    marked = compute.replace_substring_regex(text, _FORMULA, r"\1'\2", memory_pool=POOL)
    marked = compute.replace_substring_regex(marked, r"^([\t\r])", r"'\1", memory_pool=POOL)
    is_number = compute.match_substring_regex(text, _NUMBER, memory_pool=POOL)
    return compute.if_else(is_number, text, marked, memory_pool=POOL)
