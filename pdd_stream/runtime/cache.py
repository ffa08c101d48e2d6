"""The cache on disk: named arrays that are written whole, checksummed and read back.

Checkpoints, the copy of a table, the partitions of an index and its codes are all kept this way.
Each file holds the bytes of its arrays, one after another, and then describes itself:

    arrays | header (JSON) | the header's length (8 bytes) | checksum of all that (16 bytes)

A file appears by rename once it is whole. It need not be synced to the disk, because a file that
a power cut damaged fails its checksum and is made again. The checksum guards against accidents,
not forgery, so it is XXH3, which is faster than any disk. Other versions need not read these files.
"""

import hashlib
import json
import mmap
import os
import shutil
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from xxhash import xxh3_128

from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.files import atomic_path, checksum_pieces
from pdd_stream.runtime.parallel import Threads

Arrays = dict[str, np.ndarray]

# This is part of every checksum, so files of another layout count as damaged and are rebuilt.
LAYOUT_VERSION = 2
INDEX = "index"
ALIGNMENT = 64
READ_AHEAD_BYTES = 2**20  # Linux cuts a longer request short
_HEADER_LENGTH = struct.Struct("<Q")
_CHECKSUM_BYTES = 16
_TRAILER_BYTES = _HEADER_LENGTH.size + _CHECKSUM_BYTES


@dataclass(frozen=True, eq=False, slots=True)
class ArrayFile:
    """A handle on one file of a cache. It holds nothing open, and can be sent to a worker."""

    path: str
    length: int
    header: str  # kept as JSON, which is far smaller than its objects; there can be many handles
    checksum: str

    @property
    def metadata(self) -> Any:
        """The plain values that were saved with the arrays."""
        return json.loads(self.header)["metadata"]

    def layout(self, name: str = "rows") -> tuple[np.dtype, tuple[int, ...], int]:
        """Return an array's type, its shape and its offset in the file."""
        descr, shape, _, offset = json.loads(self.header)["arrays"][name]
        return descr_to_dtype(descr), tuple(shape), offset

    def map(self) -> Arrays:
        """Map every array read-only. The resident pages are released with the last of them."""
        with self._open("rb") as file:
            mapping = mmap.mmap(file.fileno(), self.length, access=mmap.ACCESS_READ)
        return {
            name: np.ndarray(shape, descr_to_dtype(descr), mapping, offset, order=order)
            for name, (descr, shape, order, offset) in json.loads(self.header)["arrays"].items()
        }

    def load(self) -> Arrays:
        """Read every array into memory of its own."""
        arrays = {}
        with self._open("rb") as file:
            for name, (descr, shape, order, offset) in json.loads(self.header)["arrays"].items():
                arrays[name] = np.empty(shape, descr_to_dtype(descr), order)
                file.seek(offset)
                file.readinto(_as_bytes(arrays[name], order))
        return arrays

    def read(self, start: int = 0, stop: int | None = None, name: str = "rows") -> np.ndarray:
        """Read a range of the rows of an array in C order, without mapping the file."""
        dtype, shape, offset = self.layout(name)
        rows = np.empty(((shape[0] if stop is None else stop) - start, *shape[1:]), dtype)
        with self._open("rb") as file:
            file.seek(offset + start * rows[:1].nbytes)
            file.readinto(_as_bytes(rows))
        return rows

    def write(self, start: int, rows: np.ndarray, name: str = "rows") -> None:
        """Overwrite rows in place. Several tasks may write different ranges at the same time.

        The checksum is not renewed, so such a file serves only the run that wrote it.
        """
        dtype, _, offset = self.layout(name)
        rows = np.asarray(rows, dtype)
        with self._open("r+b") as file:
            file.seek(offset + start * rows[:1].nbytes)
            file.write(_as_bytes(rows))

    def prefetch(self, length: int | None = None) -> None:
        """Ask the system to start reading the file, or its first `length` bytes."""
        if hasattr(os, "posix_fadvise"):
            with open(self.path, "rb") as file:
                for start in range(0, self.length if length is None else length, READ_AHEAD_BYTES):
                    os.posix_fadvise(file.fileno(), start, READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)

    @contextmanager
    def _open(self, mode: str) -> Iterator[Any]:
        with open(self.path, mode) as file:
            if os.fstat(file.fileno()).st_size < self.length:
                raise InputError(f"The scratch file {self.path} was cut short; run again.")
            yield file


# The files of a finished piece of work, and the metadata that was committed with them.
Committed = tuple[list[ArrayFile], Any]


class ArrayWriter:
    """Writes the arrays of one file, piece by piece. `ArrayCache.writer` makes one."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path = file, path
        self._checksum = _start_checksum(path)
        self._arrays: dict[str, list[Any]] = {}

    def add(self, name: str, array: np.ndarray) -> None:
        """Write a whole array, or the first rows of one."""
        array = np.asarray(array)
        if array.dtype.hasobject:
            raise TypeError(f"The array {name!r} holds objects, which cannot be cached.")
        # Sums can depend on the order in memory, and a resumed run must get the same ones.
        order = "F" if np.isfortran(array) else "C"
        self._write(bytes(-self._file.tell() % ALIGNMENT))
        descr = dtype_to_descr(array.dtype)
        self._arrays[name] = [descr, list(array.shape), order, self._file.tell()]
        self._write(_as_bytes(array, order))

    def append(self, rows: np.ndarray) -> None:
        """Add rows of the same type to the last array, which must be in C order."""
        _, shape, _, _ = next(reversed(self._arrays.values()))
        shape[0] += len(rows)
        self._write(_as_bytes(rows))

    def finish(self, metadata: Any = None) -> ArrayFile:
        """Write the header and the checksum. The file appears when the `with` block ends."""
        header = _format_header(self._arrays, metadata)
        self._write(header.encode() + _HEADER_LENGTH.pack(len(header)))
        self._file.write(self._checksum.digest())
        return ArrayFile(str(self._path), self._file.tell(), header, self._checksum.hexdigest())

    def _write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._checksum.update(data)


@dataclass(frozen=True)
class ArrayCache:
    """A folder of `ArrayFile`s. It can be sent to tasks and workers, which each write their own.

    A file that is missing, unfinished or damaged is reported as None, and the caller computes it
    again. Work that spans several files calls `commit` at its end, and `reopen` in a later run.
    """

    folder: Path

    def save(
        self,
        name: str,
        arrays: Mapping[str, np.ndarray],
        metadata: Any = None,
        durable: bool = False,
    ) -> ArrayFile:
        """Write arrays, with any `metadata` that JSON can hold, as the file `name`."""
        with self.writer(name, durable) as writer:
            for array_name, array in arrays.items():
                writer.add(array_name, array)
            return writer.finish(metadata)

    @contextmanager
    def writer(self, name: str, durable: bool = False) -> Iterator[ArrayWriter]:
        """Write a file piece by piece. A `durable` one is on the disk before it replaces another.

        A task may be run twice, so an existing file is replaced, never cut short under a reader.
        """
        path = self.folder / name
        with atomic_path(path, durable=durable) as partial, open(partial, "wb") as file:
            yield ArrayWriter(file, path)

    def reserve(self, name: str, dtype: Any, shape: int | tuple[int, ...]) -> ArrayFile:
        """Make a file with one array of zeros, "rows", for tasks to fill with `ArrayFile.write`.

        Its disk space is taken at once, where the system can do that.
        """
        dtype, lengths = np.dtype(dtype), np.atleast_1d(shape).tolist()
        size = int(np.prod(lengths)) * dtype.itemsize
        header = _format_header({"rows": [dtype_to_descr(dtype), lengths, "C", 0]}, None)
        with open(self.folder / name, "wb") as file:
            if size and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            file.seek(size)
            file.write(header.encode() + _HEADER_LENGTH.pack(len(header)) + bytes(_CHECKSUM_BYTES))
            return ArrayFile(str(self.folder / name), file.tell(), header, "")

    def open(self, name: str, verify: bool = True) -> ArrayFile | None:
        """Return the file `name` if it is as it was written. Verifying that reads all of it."""
        path = self.folder / name
        try:
            with open(path, "rb") as file:
                length = file.seek(-_TRAILER_BYTES, os.SEEK_END) + _TRAILER_BYTES
                (header_length,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
                checksum = file.read().hex()
                if verify:
                    file.seek(0)
                    found = checksum_pieces(file, _start_checksum(path), length - _CHECKSUM_BYTES)
                    if found != checksum:
                        return None
                file.seek(length - _TRAILER_BYTES - header_length)
                return ArrayFile(str(path), length, file.read(header_length).decode(), checksum)
        except OSError:
            return None

    def load(self, name: str) -> Arrays | None:
        """Return the arrays that were saved as `name`, if that file is intact."""
        file = self.open(name)
        return None if file is None else file.load()

    def commit(self, files: Iterable[ArrayFile], metadata: Any = None) -> None:
        """Record that these files of the folder, in this order, are a finished piece of work."""
        listed = [[os.path.basename(file.path), file.checksum] for file in files]
        self.save(INDEX, {}, {"files": listed, "metadata": metadata})

    def reopen(self, threads: Threads | int = 1, verify: bool = True) -> Committed | None:
        """Return what was passed to `commit`, if every file is intact. Verifying reads them all."""
        index = self.open(INDEX)
        if index is None:
            return None
        record = index.metadata
        threads = threads if isinstance(threads, Threads) else Threads(threads)
        found = threads.map(
            lambda name: self.open(name, verify), [name for name, _ in record["files"]]
        )
        files = [file for file in found if file is not None]
        if [file.checksum for file in files] != [checksum for _, checksum in record["files"]]:
            return None
        return files, record["metadata"]

    def clear(self) -> None:
        """Make the folder exist and be empty."""
        if self.folder.exists():
            shutil.rmtree(self.folder)
        self.folder.mkdir(parents=True)


def _start_checksum(path: Path) -> xxh3_128:
    """The checksum covers the names of the file and its folder, which say whose work it is."""
    return xxh3_128(os.fsencode(f"{LAYOUT_VERSION}/{path.parent.name}/{path.name}"))


def _format_header(arrays: dict[str, list[Any]], metadata: Any) -> str:
    return json.dumps({"arrays": arrays, "metadata": metadata}, separators=(",", ":"))


def _as_bytes(array: np.ndarray, order: Any = "C") -> memoryview:
    """Return an array's bytes in `order`. They are its own memory if it lies in that order."""
    return array.ravel(order).view(np.uint8).data


def digest(*identity: object) -> str:
    """Return a short name for plain values, arrays, and containers or dataclasses of them."""
    found = hashlib.sha256()
    for value in identity:
        for piece in _serialize(value):
            found.update(piece)
            found.update(b"|")
    return found.hexdigest()[:20]


def _serialize(value: object) -> Iterator[bytes]:
    """Yield all of a value as bytes. Its repr would round and shorten any array within it."""
    if is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, np.ndarray):
        yield repr((value.dtype, value.shape)).encode()
        # Arrays of objects and of strings hold addresses, and not the values themselves.
        yield repr(value.tolist()).encode() if value.dtype.kind in "OT" else value.tobytes()
    elif isinstance(value, list | tuple):
        yield b"[%d" % len(value)
        for item in value:
            yield from _serialize(item)
    else:
        yield repr(value).encode()
