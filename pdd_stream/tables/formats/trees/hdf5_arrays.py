"""One HDF5 data set as an array of rows: mapped where that is safe, else read along its chunks."""

import math
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any

import h5py
import numpy as np

from pdd_stream.runtime.disk.stamps import Stamp
from pdd_stream.runtime.errors import InputError, refusing_damage
from pdd_stream.tables.arrays.chunks import ChunkedArray, Fetch
from pdd_stream.tables.arrays.rows import WINDOW, FileArray, RowArray
from pdd_stream.tables.formats.trees.hdf5_storage import (
    Storage,
    external_folder,
    opened,
    path_of,
    require_filter,
)

# An uncompressed chunk of whole rows above this size is read in pieces rather than cached.
LARGEST_CACHED = 4 * WINDOW


class Readable(h5py.Dataset):
    """A data set less the parts that h5py has no type for, such as PyTables's times."""

    @cached_property
    def dtype(self) -> np.dtype:
        kind, members = self.id.get_type(), []
        with suppress(TypeError):
            return kind.dtype
        for at in range(kind.get_nmembers() if kind.get_class() == h5py.h5t.COMPOUND else 0):
            with suppress(TypeError):
                members.append((kind.get_member_name(at).decode(), kind.get_member_type(at).dtype))
        return np.dtype(members or f"V{kind.get_size()}")

    def __getitem__(self, key: Any, new_dtype: Any = None) -> Any:
        if new_dtype is not None or not _has_bit_field(self.id.get_type()):
            return super().__getitem__(key, new_dtype)
        parts = [part for part in np.index_exp[key] if part is not ...]
        if np.index_exp[key][0] is ...:
            parts = [slice(None)] * (self.ndim - len(parts)) + parts
        parts += [slice(None)] * (self.ndim - len(parts))
        spans = [range(size)[part] for size, part in zip(self.shape, parts, strict=True)]
        counts = tuple(map(len, spans))
        values = np.empty(counts, self.dtype)
        if values.size:
            region = self.id.get_space()
            region.select_hyperslab(tuple(span.start for span in spans), counts)
            memory_type = _memory_type(self.id.get_type(), self.dtype)
            self.id.read(h5py.h5s.create_simple(counts), region, values, memory_type)
        return values


def _has_bit_field(kind: Any) -> bool:
    if isinstance(kind, h5py.h5t.TypeCompoundID):
        return any(_has_bit_field(kind.get_member_type(at)) for at in range(kind.get_nmembers()))
    if isinstance(kind, h5py.h5t.TypeArrayID):
        return _has_bit_field(kind.get_super())
    return isinstance(kind, h5py.h5t.TypeBitfieldID)


def _memory_type(kind: Any, dtype: np.dtype) -> Any:
    """Keep bit fields as they are stored, since HDF5 cannot convert PyTables's one-bit booleans."""
    if not dtype.names:
        return kind if _has_bit_field(kind) else h5py.h5t.py_create(dtype)
    record = h5py.h5t.create(h5py.h5t.COMPOUND, dtype.itemsize)
    for name, (member, offset, *_) in (dtype.fields or {}).items():
        stored = kind.get_member_type(kind.get_member_index(name.encode()))
        record.insert(name.encode(), offset, _memory_type(stored, member))
    return record


def read_flag(held: Any, name: str, default: bool) -> bool:
    """Return an attribute that holds a boolean, which PyTables stores as a bit field."""
    if name not in held.attrs:
        return default
    attribute = held.attrs.get_id(name)
    value = np.empty(attribute.shape, attribute.dtype)
    attribute.read(value, _memory_type(attribute.get_type(), value.dtype))
    return bool(value)


def array_of(dataset: h5py.Dataset, transposed: bool, keep_open: bool) -> RowArray:
    """Return a data set's rows; with `keep_open`, the caller's own handle does the reading."""
    file = dataset.file
    # Otherwise the bytes on the disk may lag behind what the handle sees.
    settled = file.mode == "r" and not file.swmr_mode and _is_at_its_path(file)
    if settled and _lies_flat(dataset):
        shape, order = (dataset.shape[::-1], "F") if transposed else (dataset.shape, "C")
        stamp = Stamp.of(file.filename)
        return FileArray(stamp, dataset.id.get_offset(), shape, dataset.dtype, order)
    storage = Storage()
    array = DatasetArray(dataset, transposed, keep_open)
    try:
        storage.inspect(dataset)
    except InputError as error:
        array.problem = error
    array.notes, array.folder, array.filters = storage.notes, storage.folder, storage.filters
    if settled or not keep_open:
        array.stamps = [Stamp.of(file.filename), *storage.stamps]
    if storage.chunks:
        array.follow(storage.chunks, bool(storage.filters), dataset.is_virtual)
    return array


def _is_at_its_path(file: h5py.File) -> bool:
    """Whether the file's name still leads to it, and not to one that has replaced it."""
    if file.driver != "sec2" or not os.path.exists(file.filename):
        return False
    if os.name == "nt":
        return True  # where an open file cannot be replaced
    return os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(file.filename))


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


class DatasetArray(ChunkedArray):
    """A data set that the HDF5 library has to read."""

    access = "read through HDF5"
    cache = 0
    folder = ""
    filters: Collection[int] = ()

    def __init__(self, dataset: h5py.Dataset, transposed: bool, keep_open: bool) -> None:
        self.path, self.name = path_of(dataset), dataset.name
        self.dataset: Any = dataset if keep_open else None
        self.portable = not keep_open
        self.external = dataset.external and external_folder(dataset)
        self.way, self.cell = -1 if transposed else 1, dataset.dtype.shape
        self.shape, self.dtype = dataset.shape[:: self.way] + self.cell, dataset.dtype.base

    def follow(self, chunks: tuple[int, ...], filtered: bool, virtual: bool) -> None:
        chunks = chunks[:: self.way] + self.cell
        size = math.prod(chunks) * self.dtype.itemsize
        self.access = ChunkedArray.access
        if filtered or size <= LARGEST_CACHED or chunks[1:] != self.shape[1:]:
            # Decoding holds the stored chunk, a buffer that grows by doubling, and its unshuffling.
            self.set_chunks(chunks, 3 if filtered else 2)
            # Uncached, a narrow chunk is read one value at a time. Virtual sources would each
            # keep a cache of their own.
            self.cache = 0 if filtered or virtual else size

    @contextmanager
    def open(self) -> Iterator[Fetch]:
        for code in self.filters:  # this may be another process than the one that opened it
            require_filter(code, f"{self.name} in {self.path}")
        with opened(self.path) if self.dataset is None else nullcontext() as file:
            dataset = self.dataset if file is None else self._reopened(file)

            def fetch(start: int, stop: int, *within: slice) -> np.ndarray:
                key = (slice(start, stop), *within[: dataset.ndim - 1], ...)[:: self.way]
                what = f"Rows {start} to {stop - 1} of {self.name} in {self.path}"
                with refusing_damage(what, "the file is damaged or closed, so open a good copy"):
                    rows = dataset[key] if self.way > 0 else dataset[key].T
                if len(rows) == stop - start:
                    return rows
                # A netCDF variable may end before its unlimited dimension does.
                rest = np.full((stop - start - len(rows), *rows.shape[1:]), dataset.fillvalue)
                return np.concatenate([rows, rest])

            yield fetch

    def _reopened(self, file: h5py.File) -> h5py.Dataset:
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        access.set_chunk_cache(1, self.cache, 1.0)
        if self.external:
            access.set_efile_prefix(os.fsencode(self.external))
        if self.folder:
            access.set_virtual_prefix(os.fsencode(self.folder))
        name = self.name if isinstance(self.name, bytes) else self.name.encode()
        return Readable(h5py.h5d.open(file.id, name, access), readonly=True)
