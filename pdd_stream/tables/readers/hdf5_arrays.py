"""One HDF5 data set as a `RowArray`: read flat where that is safe, and else along its chunks.

HDF5 passes off values that are not there as fill values. So the chunks, raw files and virtual
sources behind a data set are inspected before it is read.
"""

import errno
import io
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from itertools import chain, repeat
from typing import Any

import h5py
import numpy as np

from pdd_stream.runtime.errors import InputError, MissingFileError, optional_module, refusing_damage
from pdd_stream.runtime.files import FileStat, changed_error
from pdd_stream.runtime.paths import MAX_RANGE, Url, absolute, open_unbuffered
from pdd_stream.tables.arrays import WINDOW, ChunkedArray, Fetch, FileArray, RowArray

# An uncompressed chunk of whole rows above this size is read in pieces rather than cached.
MAX_CACHED_CHUNK = 4 * WINDOW
# The cached index of many small chunks takes over ten times the size that is set here.
METADATA_CACHE = 1 << 17
# How file systems say that they have no locks; 524 is Linux's own ENOTSUPP.
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)


class _RemoteHdf5(io.BufferedReader):
    """A remote file for h5py, which takes the `repr` of such an object for its name."""

    def __repr__(self) -> str:
        return str(self.name)


@contextmanager
def open_file(path: str, max_range: int = MAX_RANGE) -> Iterator[h5py.File]:
    """Open a file for reading, with small caches."""
    with ExitStack() as stack:
        target: str | _RemoteHdf5 = path
        if isinstance(path, Url):
            target = stack.enter_context(_RemoteHdf5(open_unbuffered(path, max_range)))
        file = stack.enter_context(_open_locked(target))
        cache = file.id.get_mdc_config()
        cache.set_initial_size = True
        cache.initial_size = cache.min_size = cache.max_size = METADATA_CACHE
        file.id.set_mdc_config(cache)
        yield file


def _open_locked(path: str | _RemoteHdf5) -> h5py.File:
    try:
        try:
            return h5py.File(path, "r", rdcc_nbytes=0)
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            # A writer then goes unnoticed at first, but not the change that it makes.
            return h5py.File(path, "r", rdcc_nbytes=0, locking=False)
    except InputError:
        raise
    except OSError as error:
        if isinstance(error, BlockingIOError) or "already open for write" in str(error):
            raise InputError(
                f"{path} is locked by a program that is writing it, or that died doing so; "
                "close that program, or work on a copy."
            ) from error
        raise InputError(f"{path} cannot be opened as HDF5 ({error}); use a good copy.") from error


class Dataset(h5py.Dataset):
    """A data set that copes with the types of PyTables.

    Its times, for which h5py has no type, are left out. Its booleans are bit fields of one bit,
    which HDF5 cannot convert, so a table that has any is read as it is stored.
    """

    @cached_property
    def dtype(self) -> np.dtype:
        stored, names, formats, offsets = self.id.get_type(), [], [], []
        with suppress(TypeError):
            return stored.dtype
        for at in range(stored.get_nmembers() if stored.get_class() == h5py.h5t.COMPOUND else 0):
            with suppress(TypeError):
                formats.append(stored.get_member_type(at).dtype)
                names.append(stored.get_member_name(at).decode())
                offsets.append(stored.get_member_offset(at))
        size = stored.get_size()
        layout: Any = {"names": names, "formats": formats, "offsets": offsets, "itemsize": size}
        return np.dtype(layout if names else f"V{size}")

    def __getitem__(self, key: Any, **options: Any) -> Any:
        stored = self.id.get_type()
        has_bits = stored.detect_class(h5py.h5t.BITFIELD) and "CLASS" in self.attrs
        if options or not has_bits or self.dtype.hasobject:
            return super().__getitem__(key, **options)
        slices = chain(np.index_exp[key], repeat(slice(None)))
        spans = [range(size)[part] for size, part in zip(self.shape, slices, strict=False)]
        counts = tuple(map(len, spans))
        values = np.empty(counts, self.dtype)
        if values.size:
            region = self.id.get_space()
            region.select_hyperslab(tuple(span.start for span in spans), counts)
            self.id.read(h5py.h5s.create_simple(counts), region, values, stored)
        return values


def load_filters(dataset: h5py.Dataset) -> set[int]:
    """Make sure that a data set's compression can be undone, and return the filters' codes."""
    properties = dataset.id.get_create_plist()
    codes = {properties.get_filter(at)[0] for at in range(properties.get_nfilters())}
    for code in codes:
        _load_filter(code, f"{dataset.name} in {dataset.file.filename}")
    return codes


def _load_filter(code: int, label: str) -> None:
    if not h5py.h5z.filter_avail(code):
        optional_module("hdf5plugin", "plugins", f"The compression of {label}")
    if not h5py.h5z.filter_avail(code):
        raise InputError(
            f"{label} needs HDF5 filter {code}, which is not installed; "
            "put its plugin on HDF5_PLUGIN_PATH or save the data with gzip."
        )


def open_dataset(
    dataset: h5py.Dataset, url: Url | None, transposed: bool, keep_open: bool
) -> RowArray:
    """Return a data set's rows. `url` is that of its file, if that is remote.

    With `keep_open`, the caller's own handle does the reading.
    """
    file, path = dataset.file, url or dataset.file.filename
    # Otherwise the bytes on the disk may lag behind what the handle sees.
    on_disk = file.mode == "r" and not file.swmr_mode and (url or _is_at_its_path(file))
    if on_disk and _lies_flat(dataset):
        shape, order = (dataset.shape[::-1], "F") if transposed else (dataset.shape, "C")
        return FileArray(FileStat.of(path), dataset.id.get_offset(), shape, dataset.dtype, order)
    array = DatasetArray(dataset, absolute(path), transposed, keep_open)
    if on_disk or not keep_open:
        array.file_stats = [FileStat.of(path), *array.storage.file_stats]
    return array


def _is_at_its_path(file: h5py.File) -> bool:
    """Tell whether the file's name still leads to it, and not to one that has replaced it."""
    if file.driver != "sec2" or not os.path.exists(file.filename):
        return False
    if os.name == "nt":
        return True  # where an open file cannot be replaced
    return os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(file.filename))


def _lies_flat(dataset: h5py.Dataset) -> bool:
    """Tell whether the bytes at the data set's offset are exactly its NumPy array."""
    properties = dataset.id.get_create_plist()
    return (
        properties.get_layout() == h5py.h5d.CONTIGUOUS
        and properties.get_external_count() == 0
        and not (dataset.dtype.hasobject or dataset.dtype.shape)
        # A data set that was never written has no storage, but may still report an offset.
        and dataset.id.get_storage_size() == dataset.nbytes > 0
        and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    )


class DatasetArray(ChunkedArray):
    """A data set that the HDF5 library has to read."""

    access = "read through HDF5"
    cache_bytes = 0
    # The value of the rows that a netCDF variable lacks to reach the end of its dimension.
    fill: Any = None

    def __init__(self, dataset: h5py.Dataset, path: str, transposed: bool, keep_open: bool) -> None:
        self.path, self.name, self.transposed = path, dataset.name, transposed
        self.dataset: Any = dataset if keep_open else None
        self.portable = not keep_open
        self.shape, self.dtype = self._orient(dataset.shape, dataset), dataset.dtype.base
        self.external_folder = _find_external_folder(dataset) if dataset.external else ""
        self.storage = _Storage()
        try:
            self.storage.inspect(dataset)
        except InputError as error:
            self.problem = error
        self.notes = self.storage.notes
        if self.storage.chunks:
            self._plan_chunks(self._orient(self.storage.chunks, dataset), dataset.is_virtual)
        if isinstance(path, Url):
            self.overhead += 2 * self.max_range
            self.min_memory += 2 * self.max_range

    def _orient(self, shape: tuple[int, ...], dataset: h5py.Dataset) -> tuple[int, ...]:
        """Put the rows first, and the axes within a single cell last."""
        return (shape[::-1] if self.transposed else shape) + dataset.dtype.shape

    def _plan_chunks(self, chunks: tuple[int, ...], is_virtual: bool) -> None:
        size, is_filtered = math.prod(chunks) * self.dtype.itemsize, bool(self.storage.filters)
        self.access = ChunkedArray.access
        if is_filtered or size <= MAX_CACHED_CHUNK or chunks[1:] != self.shape[1:]:
            # Decoding holds the stored chunk, a buffer that grows by doubling, and its unshuffling.
            self.set_chunks(chunks, copies=3 if is_filtered else 2)
            # Uncached, a narrow chunk is read one value at a time. Virtual sources would each
            # keep a cache of their own.
            self.cache_bytes = 0 if is_filtered or is_virtual else size

    @contextmanager
    def open(self) -> Iterator[Fetch]:
        for code in self.storage.filters:  # this may be another process than the first
            _load_filter(code, f"{self.name} in {self.path}")
        if self.dataset is not None:
            yield partial(self._fetch, self.dataset)
            return
        with open_file(self.path, self.max_range) as file:
            yield partial(self._fetch, self._reopen(file))

    def _fetch(self, dataset: h5py.Dataset, start: int, stop: int, *columns: slice) -> np.ndarray:
        key = [slice(start, stop), *columns, *[slice(None)] * dataset.ndim][: dataset.ndim]
        what = f"Rows {start} to {stop - 1} of {self.name} in {self.path}"
        with refusing_damage(what, "check that the file is whole and still open"):
            rows = dataset[*key[::-1]].T if self.transposed else dataset[*key]
        if len(rows) == stop - start:
            return rows
        if self.fill is None:
            raise changed_error(self.path)
        rest = np.full((stop - start - len(rows), *rows.shape[1:]), self.fill)
        return np.concatenate([rows, rest])

    def _reopen(self, file: h5py.File) -> h5py.Dataset:
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        access.set_chunk_cache(1, self.cache_bytes, 1.0)
        if self.external_folder:
            access.set_efile_prefix(os.fsencode(self.external_folder))
        if self.storage.virtual_folder:
            access.set_virtual_prefix(os.fsencode(self.storage.virtual_folder))
        name = self.name if isinstance(self.name, bytes) else self.name.encode()
        return Dataset(h5py.h5d.open(file.id, name, access), readonly=True)


class _Storage:
    """The chunks and files behind a data set, and notes on the values that they lack."""

    def __init__(self) -> None:
        self.file_stats: list[FileStat] = []
        self.notes: list[str] = []
        self.chunks: tuple[int, ...] = ()
        self.filters: set[int] = set()
        # The working folder, if a virtual source was found only there.
        self.virtual_folder = ""
        self._inspected: set[tuple[str, str]] = set()

    def inspect(self, dataset: h5py.Dataset) -> None:
        """Record how a data set is stored, and raise an InputError if a file of it is missing."""
        key = os.path.realpath(dataset.file.filename), dataset.name
        if key in self._inspected or not dataset.size:
            return
        self._inspected.add(key)
        label = f"{dataset.name} in {dataset.file.filename}"
        sources = dataset.virtual_sources() if dataset.is_virtual else ()
        needs_other_files = dataset.external or any(source.file_name != "." for source in sources)
        if needs_other_files and dataset.file.driver == "fileobj":
            raise InputError(
                f"{label} keeps its values in other files, which HDF5 finds only on a disk; "
                "copy them all to one."
            )
        if dataset.is_virtual:
            self._inspect_virtual(dataset, label)
        elif dataset.external:
            self._inspect_external(dataset, label)
        elif dataset.chunks:
            self._inspect_chunks(dataset, label)
        elif not dataset.id.get_storage_size():
            self.notes.append(f"{label} was never written, so it reads as its fill value.")

    def _inspect_chunks(self, dataset: h5py.Dataset, label: str) -> None:
        self.filters |= load_filters(dataset)
        self.chunks = max(self.chunks, dataset.chunks, key=lambda shape: (math.prod(shape), shape))
        axes = zip(dataset.shape, dataset.chunks, strict=True)
        total = math.prod(-(-length // step) for length, step in axes)
        unwritten = total - dataset.id.get_num_chunks()
        if unwritten > 0:
            self.notes.append(
                f"{unwritten:,} of the {total:,} chunks of {label} were never written, "
                f"so they read as the fill value {dataset.fillvalue}."
            )

    def _inspect_external(self, dataset: h5py.Dataset, label: str) -> None:
        folder, remaining = _find_external_folder(dataset), dataset.nbytes
        for name, offset, size in dataset.external:
            path, needed = os.path.join(folder, name), min(size, remaining)
            if not needed:
                continue
            if not os.path.isfile(path) or os.path.getsize(path) < offset + needed:
                raise InputError(
                    f"{label} keeps its values in {path}, which is missing or too short; "
                    "restore that file."
                )
            self.file_stats.append(FileStat.of(path))
            remaining -= needed

    def _inspect_virtual(self, dataset: h5py.Dataset, label: str) -> None:
        mapped = 0
        for target, name, member, region in dataset.virtual_sources():
            if "%b" in name + member:
                self.notes.append(f"{label} finds its sources by a pattern, so gaps go unnoticed.")
                mapped = dataset.size
                continue
            path = None if name == "." else _find_source(dataset, name.replace("%%", "%"), label)
            if path:
                self.file_stats.append(FileStat.of(path))
                if not os.path.isabs(path):
                    self.virtual_folder = os.getcwd()
            with open_file(path) if path else nullcontext(dataset.file) as file:
                source, count = file.get(member), _count_values(target)
                if not isinstance(source, h5py.Dataset) or not _covers(source, region, count):
                    raise InputError(
                        f"The virtual data set {label} needs {member} in {file.filename}, which "
                        "is missing or too short; restore it."
                    )
                self.inspect(source)
                mapped += source.size if count is None else count
        if self.chunks and len(self.chunks) != dataset.ndim:
            self.chunks = (1,) * (dataset.ndim - 1) + (math.prod(self.chunks),)
        if mapped < dataset.size:
            self.notes.append(
                f"Parts of the virtual data set {label} have no source, "
                f"so they read as the fill value {dataset.fillvalue}."
            )


def _find_external_folder(dataset: h5py.Dataset) -> str:
    """Find the raw files of a data set: beside its file, or else where HDF5 would look."""
    folder = os.path.dirname(absolute(dataset.file.filename))
    is_beside = os.path.exists(os.path.join(folder, dataset.external[0][0]))
    prefix = os.environ.get("HDF5_EXTFILE_PREFIX") or (folder if is_beside else os.getcwd())
    return prefix.replace("${ORIGIN}", folder)


def _find_source(dataset: h5py.Dataset, name: str, label: str) -> str:
    """Find the file that HDF5 will read for a virtual source, since it does not tell."""
    folder = os.path.dirname(absolute(dataset.file.filename))
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(os.pathsep)
    real_folder = os.path.dirname(os.path.realpath(dataset.file.filename))
    folders = [*filter(None, prefixes), folder, "", real_folder]
    if os.path.isabs(name):
        paths = [name, *(os.path.join(place, os.path.basename(name)) for place in folders)]
    else:
        paths = [os.path.join(place, name) for place in folders]
    for path in paths:
        if os.path.isfile(path):
            return path
    raise MissingFileError(
        f"The virtual data set {label} needs the source file {name}, which is missing; "
        "put it beside that file."
    )


def _count_values(region: h5py.h5s.SpaceID) -> int | None:
    """Count a selection's values. Return None if it grows with its source."""
    if region.get_select_type() == h5py.h5s.SEL_HYPERSLABS and region.is_regular_hyperslab():
        _, _, count, block = region.get_regular_hyperslab()
        if h5py.h5s.UNLIMITED in count + block:
            return None
    with suppress(RuntimeError, ValueError):
        return int(region.get_select_npoints())
    return None


def _covers(source: h5py.Dataset, region: h5py.h5s.SpaceID, count: int | None) -> bool:
    """Tell whether a source is large enough for the `count` values in a region of it."""
    if not count:
        return True
    if region.get_select_type() == h5py.h5s.SEL_ALL:
        return source.size >= count
    last = region.get_select_bounds()[1]
    return len(last) == source.ndim and bool(np.less(last, source.shape).all())
