"""Opening HDF5 files, and checking that what a data set refers to is really there."""

import errno
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import h5py
import numpy as np

from pdd_stream.runtime.disk.stamps import Stamp
from pdd_stream.runtime.errors import InputError, MissingFileError, optional_module

METADATA_CACHE = 1 << 17
# How file systems say that they have no locks; 524 is Linux's own ENOTSUPP.
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)


@contextmanager
def opened(path: str) -> Iterator[h5py.File]:
    try:
        try:
            file = h5py.File(path, "r", rdcc_nbytes=0)
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            # A writer then goes unnoticed at first, but not the change that it makes.
            file = h5py.File(path, "r", rdcc_nbytes=0, locking=False)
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


def require_filter(code: int, label: str) -> None:
    if not h5py.h5z.filter_avail(code):
        optional_module("hdf5plugin", "plugins", f"The compression of {label}")
    if not h5py.h5z.filter_avail(code):
        raise InputError(
            f"{label} needs HDF5 filter {code}, which is not installed; "
            "put its plugin on HDF5_PLUGIN_PATH or save the data with gzip."
        )


class Storage:
    """Finds what HDF5 would pass off as fill values, and the chunks and files behind a data set."""

    def __init__(self) -> None:
        self.stamps: list[Stamp] = []
        self.notes: list[str] = []
        self.chunks: tuple[int, ...] = ()
        self.filters: set[int] = set()
        # The working folder, if a virtual source was found only there.
        self.folder = ""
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
            require_filter(code, label)
            self.filters.add(code)
        self.chunks = max(self.chunks, dataset.chunks, key=lambda one: (math.prod(one), one))
        grid = math.prod(-(-a // b) for a, b in zip(dataset.shape, dataset.chunks, strict=True))
        if (absent := grid - dataset.id.get_num_chunks()) > 0:
            self.notes.append(
                f"{absent:,} of the {grid:,} chunks of {label} were never written, "
                f"so they read as the fill value {dataset.fillvalue}."
            )

    def _external(self, dataset: h5py.Dataset, label: str) -> None:
        folder, left = external_folder(dataset), dataset.nbytes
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
            if path and not os.path.isabs(path):
                self.folder = os.getcwd()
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


def path_of(dataset: h5py.Dataset) -> str:
    # Not `abspath`, which would drop a link that is followed by "..".
    return os.path.join(os.getcwd(), dataset.file.filename)


def external_folder(dataset: h5py.Dataset) -> str:
    """Find the raw files of a data set: beside its file, or else where HDF5 would look."""
    home = os.path.dirname(path_of(dataset))
    beside = os.path.exists(os.path.join(home, dataset.external[0][0]))
    prefix = os.environ.get("HDF5_EXTFILE_PREFIX") or (home if beside else os.getcwd())
    return prefix.replace("${ORIGIN}", home)


def _source_path(dataset: h5py.Dataset, name: str, label: str) -> str | None:
    """Find a virtual source in the places where HDF5 looks; None stands for the same file."""
    if name == ".":
        return None
    home = os.path.dirname(path_of(dataset))
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", home).split(os.pathsep)
    short = os.path.basename(name) if os.path.isabs(name) else name
    places = [name] * os.path.isabs(name)
    linked = os.path.dirname(os.path.realpath(dataset.file.filename))
    places += [os.path.join(one, short) for one in (*filter(None, prefixes), home, "", linked)]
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
