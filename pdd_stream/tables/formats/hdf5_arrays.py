"""One HDF5 data set as an array of rows: mapped where that is safe, else read along its chunks."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import h5py
import numpy as np

from pdd_stream.runtime.errors import InputError, MissingFileError, optional_module
from pdd_stream.tables.arrays import WINDOW, FileArray, RowArray
from pdd_stream.tables.chunks import ChunkedArray, Fetch
from pdd_stream.tables.stamps import Stamp

# An uncompressed chunk of whole rows above this size is read in pieces rather than cached.
LARGEST_CACHED = 4 * WINDOW
METADATA_CACHE = 1 << 17


@contextmanager
def opened(path: str) -> Iterator[h5py.File]:
    try:
        file = h5py.File(path, "r", rdcc_nbytes=0)
    except OSError as error:
        if isinstance(error, BlockingIOError) or "already open for write" in str(error):
            raise InputError(
                f"{path} is locked by a program that is writing it, or that died doing so; "
                "close that program, or work on a copy."
            ) from error
        raise InputError(f"{path} cannot be opened as HDF5 ({error}); use a good copy.") from error
    with file:
        # The cached index of many small chunks takes over ten times the size that is set here.
        cache = file.id.get_mdc_config()
        cache.set_initial_size = True
        cache.initial_size = cache.min_size = cache.max_size = METADATA_CACHE
        file.id.set_mdc_config(cache)
        yield file


def array_of(dataset: h5py.Dataset, transposed: bool, keep_open: bool) -> RowArray:
    """Return a data set's rows; with `keep_open`, the caller's own handle does the reading."""
    file = dataset.file
    # Otherwise the bytes on the disk may lag behind what the handle sees.
    settled = file.mode == "r" and not file.swmr_mode and _is_at_its_path(file)
    if settled and _lies_flat(dataset):
        shape, order = (dataset.shape[::-1], "F") if transposed else (dataset.shape, "C")
        stamp = Stamp.of(file.filename)
        return FileArray(stamp, dataset.id.get_offset(), shape, dataset.dtype, order)
    storage = _Storage()
    array = DatasetArray(dataset, transposed, keep_open)
    try:
        storage.inspect(dataset)
    except InputError as error:
        array.problem = error
    array.notes = storage.notes
    if settled or not keep_open:
        array.stamps = [Stamp.of(file.filename), *storage.stamps]
    if storage.chunks:
        array.follow(storage.chunks, storage.filtered, dataset.is_virtual)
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

    def __init__(self, dataset: h5py.Dataset, transposed: bool, keep_open: bool) -> None:
        self.path, self.name = os.path.abspath(dataset.file.filename), dataset.name
        self.dataset: Any = dataset if keep_open else None
        self.external = dataset.external and _external_folder(dataset)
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
        with opened(self.path) if self.dataset is None else nullcontext() as file:
            dataset = self.dataset if file is None else self._reopened(file)

            def fetch(start: int, stop: int, *within: slice) -> np.ndarray:
                key = (slice(start, stop), *within[: dataset.ndim - 1], ...)[:: self.way]
                try:
                    return dataset[key] if self.way > 0 else dataset[key].T
                except (OSError, RuntimeError, ValueError) as error:
                    raise InputError(
                        f"Rows {start} to {stop - 1} of {self.name} in {self.path} cannot be read "
                        f"({error}); the file is damaged or closed, so open a good copy."
                    ) from error

            yield fetch

    def _reopened(self, file: h5py.File) -> h5py.Dataset:
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        access.set_chunk_cache(1, self.cache, 1.0)
        if self.external:
            access.set_efile_prefix(os.fsencode(self.external))
        return h5py.Dataset(h5py.h5d.open(file.id, self.name.encode(), access), readonly=True)


class _Storage:
    """Finds what HDF5 would pass off as fill values, and the chunks and files behind a data set."""

    def __init__(self) -> None:
        self.stamps: list[Stamp] = []
        self.notes: list[str] = []
        self.chunks: tuple[int, ...] = ()
        self.filtered = False
        self._seen: set[tuple[str, str]] = set()

    def inspect(self, dataset: h5py.Dataset) -> None:
        key = os.path.realpath(dataset.file.filename), dataset.name
        if key in self._seen or not dataset.size:
            return
        self._seen.add(key)
        label = f"{dataset.name} in {dataset.file.filename}"
        if dataset.is_virtual:
            self._virtual(dataset, label)
        elif dataset.external:
            self._external(dataset, label)
        elif dataset.chunks:
            self._chunked(dataset, label)
        elif not dataset.id.get_storage_size():
            self.notes.append(f"{label} was never written, so it reads as its fill value.")

    def _chunked(self, dataset: h5py.Dataset, label: str) -> None:
        plist = dataset.id.get_create_plist()
        for number in range(plist.get_nfilters()):
            code = plist.get_filter(number)[0]
            self.filtered = True
            if not h5py.h5z.filter_avail(code):
                optional_module("hdf5plugin", "plugins", f"The compression of {label}")
            if not h5py.h5z.filter_avail(code):
                raise InputError(
                    f"{label} needs HDF5 filter {code}, which is not installed; "
                    "put its plugin on HDF5_PLUGIN_PATH or save the data with gzip."
                )
        self.chunks = max(self.chunks, dataset.chunks, key=lambda one: (math.prod(one), one))
        grid = math.prod(-(-a // b) for a, b in zip(dataset.shape, dataset.chunks, strict=True))
        if (absent := grid - dataset.id.get_num_chunks()) > 0:
            self.notes.append(
                f"{absent:,} of the {grid:,} chunks of {label} were never written, "
                f"so they read as the fill value {dataset.fillvalue}."
            )

    def _external(self, dataset: h5py.Dataset, label: str) -> None:
        folder, left = _external_folder(dataset), dataset.nbytes
        for name, offset, size in dataset.external:
            path, needed = os.path.join(folder, name), min(size, left)
            if needed and not (os.path.isfile(path) and os.path.getsize(path) >= offset + needed):
                raise InputError(
                    f"{label} keeps its values in {path}, which is missing or too short; "
                    "restore that file."
                )
            self.stamps += [Stamp.of(path)] if needed else []
            left -= needed

    def _virtual(self, dataset: h5py.Dataset, label: str) -> None:
        mapped = 0
        for target, name, member, region in dataset.virtual_sources():
            if "%b" in name + member:
                self.notes.append(f"{label} finds its sources by a pattern, so gaps go unnoticed.")
                mapped = dataset.size
                continue
            path = _source_path(dataset, name.replace("%%", "%"), label)
            with nullcontext(dataset.file) if path is None else opened(path) as file:
                source = file.get(member)
                count = _points(target)
                if not isinstance(source, h5py.Dataset) or not _holds(source, region, count):
                    raise InputError(
                        f"The virtual data set {label} needs {member} in {file.filename}, which "
                        "is missing or too short; restore it."
                    )
                self.inspect(source)
                mapped += source.size if count is None else count
            self.stamps += [Stamp.of(path)] if path else []
        if self.chunks and len(self.chunks) != dataset.ndim:
            self.chunks = (1,) * (dataset.ndim - 1) + (math.prod(self.chunks),)
        if mapped < dataset.size:
            self.notes.append(
                f"Parts of the virtual data set {label} have no source, "
                f"so they read as the fill value {dataset.fillvalue}."
            )


def _external_folder(dataset: h5py.Dataset) -> str:
    """Find the raw files of a data set: beside its file, or else where HDF5 would look."""
    home = os.path.dirname(os.path.abspath(dataset.file.filename))
    beside = os.path.exists(os.path.join(home, dataset.external[0][0]))
    prefix = os.environ.get("HDF5_EXTFILE_PREFIX") or (home if beside else os.getcwd())
    return prefix.replace("${ORIGIN}", home)


def _source_path(dataset: h5py.Dataset, name: str, label: str) -> str | None:
    """Find a virtual source in the places where HDF5 looks; None stands for the same file."""
    if name == ".":
        return None
    home = os.path.dirname(os.path.abspath(dataset.file.filename))
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", home).split(os.pathsep)
    short = os.path.basename(name) if os.path.isabs(name) else name
    places = [name] * os.path.isabs(name)
    places += [os.path.join(folder, short) for folder in (*filter(None, prefixes), home, "")]
    for place in places:
        if os.path.isfile(place):
            return place
    raise MissingFileError(
        f"The virtual data set {label} needs the source file {name}, which is missing; "
        "put it beside that file."
    )


def _points(region: h5py.h5s.SpaceID) -> int | None:
    """Count a selection's values; None if it grows with its source."""
    if region.get_select_type() == h5py.h5s.SEL_HYPERSLABS and region.is_regular_hyperslab():
        _, _, count, block = region.get_regular_hyperslab()
        if h5py.h5s.UNLIMITED in count + block:
            return None
    with suppress(RuntimeError, ValueError):
        return int(region.get_select_npoints())
    return None


def _holds(source: h5py.Dataset, region: h5py.h5s.SpaceID, count: int | None) -> bool:
    if not count:
        return True
    if region.get_select_type() == h5py.h5s.SEL_ALL:
        return source.size >= count
    last = region.get_select_bounds()[1]
    return len(last) == source.ndim and bool(np.less(last, source.shape).all())
