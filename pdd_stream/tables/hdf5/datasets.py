"""One HDF5 data set as an array of rows: mapped where that is safe, else read along its chunks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import h5py
import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays import ChunkedArray, FileArray, Reader, RowArray
from pdd_stream.tables.stamps import Stamp


@contextmanager
def opened(path: str) -> Iterator[h5py.File]:
    """Open a file for reading. Reads follow the chunks, so a chunk cache would be wasted."""
    try:
        file = h5py.File(path, "r", rdcc_nbytes=0)
    except OSError as error:
        if isinstance(error, BlockingIOError) or "already open for write" in str(error):
            raise InputError(
                f"{path} is locked by a program that is writing it, or that died doing so; "
                "close that program, or work on a copy."
            ) from error
        raise InputError(f"{path} cannot be opened as HDF5 ({error}); copy it again.") from error
    with file:
        yield file


class DatasetArray(ChunkedArray):
    """A data set that the HDF5 library has to read."""

    def __init__(self, dataset: h5py.Dataset, transposed: bool, keep_open: bool) -> None:
        self.path, self.name = os.path.abspath(dataset.file.filename), dataset.name
        self.dataset = dataset if keep_open else None
        self.transposed = transposed
        way = -1 if transposed else 1
        self.shape = dataset.shape[::way] + dataset.dtype.shape
        self.dtype = dataset.dtype.base
        if dataset.chunks:
            filtered = dataset.id.get_create_plist().get_nfilters()
            self.set_chunks(dataset.chunks[::way] + dataset.dtype.shape, 3 if filtered else 1)
        else:
            self.access = "read through HDF5"

    @contextmanager
    def open(self) -> Iterator[Reader]:
        with opened(self.path) if self.dataset is None else nullcontext() as file:
            dataset = self.dataset if file is None else file[self.name]

            def fetch(start: int, stop: int) -> np.ndarray:
                try:
                    return dataset[..., start:stop].T if self.transposed else dataset[start:stop]
                except (OSError, RuntimeError, ValueError) as error:
                    raise InputError(
                        f"Rows {start} to {stop - 1} of {self.name} in {self.path} cannot be read "
                        f"({error}); the file is damaged or closed, so open a good copy."
                    ) from error

            yield fetch


def array_of(dataset: h5py.Dataset, transposed: bool, keep_open: bool) -> RowArray:
    """Return a data set's rows; with `keep_open`, the caller's handle is used for reading."""
    file = dataset.file
    settled = file.mode == "r" and file.driver in ("sec2", "windows") and not file.swmr_mode
    if settled and not transposed and _lies_flat(dataset):
        stamp = Stamp.of(file.filename)
        return FileArray(stamp, dataset.id.get_offset(), dataset.shape, dataset.dtype)
    array = DatasetArray(dataset, transposed, keep_open)
    array.stamps = [Stamp.of(file.filename)] if settled else []
    return array


def _lies_flat(dataset: h5py.Dataset) -> bool:
    """Whether the bytes at the data set's offset are exactly its NumPy array."""
    plist = dataset.id.get_create_plist()
    return (
        plist.get_layout() == h5py.h5d.CONTIGUOUS
        and plist.get_external_count() == 0
        and not (dataset.dtype.hasobject or dataset.dtype.shape)
        # A data set that was never written has no storage, but may still report an offset.
        and dataset.id.get_storage_size() == dataset.nbytes > 0
        and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    )
