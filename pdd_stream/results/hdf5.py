"""Score and coreset files in HDF5: one data set for each column."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from pdd_stream import __version__
from pdd_stream.results.columns import Repeating, ResultBatch, RowColumns

FORMAT, VERSION = "pdd-stream scores", 1
CHUNK_ROWS = 2**13


@contextmanager
def open_hdf5(
    path: Path, columns: RowColumns, form: str, **attributes: float
) -> Iterator[Callable[[ResultBatch], None]]:
    """Yield a function that appends a batch to a new file."""
    with _DeferringFile(path, "w+") as raw:
        with h5py.File(raw, "w", libver=("v108", "v108"), rdcc_nbytes=0) as file:
            file.attrs.update(format=np.bytes_(form), format_version=VERSION, **attributes)
            file.attrs["written_by"] = np.bytes_(f"pdd-stream {__version__}")
            # Sides have fixed names here, because a user's name could be a path, like "a/b".
            datasets = {
                name: _create(file, columns.sides.get(name, name), dtype)
                for name, dtype in columns.types.items()
            }
            for name, side in columns.sides.items():
                file[side].attrs["name"] = columns.table.side_names[side]
                if name in columns.in_utc:
                    file[side].attrs["timezone"] = np.bytes_("UTC")

            def write(batch: ResultBatch) -> None:
                for name, column in batch.items():
                    values, dataset = _stored(column), datasets[name]
                    end = len(dataset)
                    dataset.resize((end + len(values),))
                    dataset[end:] = values
                    raw.raise_failure()

            yield write
        raw.raise_failure()


def _create(file: h5py.File, name: str, dtype: np.dtype) -> h5py.Dataset:
    stored = h5py.string_dtype() if dtype.kind == "U" else np.int64 if dtype.kind in "Mm" else dtype
    dataset = file.create_dataset(name, (0,), stored, maxshape=(None,), chunks=(CHUNK_ROWS,))
    if dtype.kind in "Mm":
        dataset.attrs["dtype"] = np.bytes_(dtype.str)
    return dataset


def _stored(column: np.ndarray | Repeating) -> np.ndarray:
    if isinstance(column, Repeating):
        dtype = column.values.dtype
        nothing = np.iinfo(dtype).min if dtype.kind in "iu" else _NOTHING[dtype.kind]
        choices = np.append(column.values, np.array(nothing, dtype))
        return _stored(choices)[column.codes]
    if column.dtype.kind in "UT":
        return column.astype(object)
    return column.view(np.int64) if column.dtype.kind in "Mm" else column


_NOTHING: dict[str, Any] = {"f": np.nan, "M": "NaT", "m": "NaT", "U": "", "b": False}


class _DeferringFile(io.FileIO):
    """Keeps a failed write from HDF5, which cannot then close the file, and raises it later."""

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
