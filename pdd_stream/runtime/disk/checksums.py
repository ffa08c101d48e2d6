"""Checksums for what a workdir keeps: recorded when it is written, checked when it is taken up.

They guard against accidents, not forgery, so the hash is XXH3, which is faster than any disk.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from pdd_stream.runtime.disk.files import PathLike
from pdd_stream.runtime.threads import Threads

SEAL = "checksums.json"
PIECE_BYTES = 2**18

Checksum = xxh3_128


def file_checksum(path: PathLike) -> str:
    found, piece = Checksum(), memoryview(bytearray(PIECE_BYTES))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(piece):
            found.update(piece[:count])
    return found.hexdigest()


def arrays_checksum(title: str, arrays: Mapping[str, np.ndarray]) -> str:
    """The checksum of some named arrays, and of the `title` that they are kept under."""
    found = Checksum(title.encode())
    for name in sorted(arrays):
        array = np.asarray(arrays[name])
        found.update(repr((name, array.dtype.str, array.shape)).encode())
        # A record's padding is not copied with it, so it cannot be hashed.
        fields = array.dtype.names or ()
        if fields:
            found.update(arrays_checksum(name, {one: array[one] for one in fields}).encode())
        else:
            found.update(np.ravel(array).view(np.uint8).data)
    return found.hexdigest()


def seal(folder: Path, known: Mapping[str, str] | None = None) -> None:
    """Record the checksum of each file in a finished folder; `known` ones, by name, are not read.

    The files need no fsync: whatever a power cut loses, `is_intact` notices.
    """
    known = known or {}
    names = sorted(path.name for path in folder.iterdir() if path.name != SEAL)
    checksums = {name: known.get(name) or file_checksum(folder / name) for name in names}
    (folder / SEAL).write_text(json.dumps([_summary(checksums), checksums]))


def is_intact(folder: Path, threads: int = 1) -> bool:
    """Whether a folder was sealed, and its files are as they were then. This reads them all."""
    try:
        summary, checksums = json.loads((folder / SEAL).read_bytes())
        if summary != _summary(checksums):
            return False
        found = Threads(threads).map(file_checksum, [folder / name for name in checksums])
    except (OSError, ValueError, TypeError):
        return False
    return found == list(checksums.values())


def _summary(checksums: object) -> str:
    """The checksum of the list itself, which would still be JSON with some files cut out of it."""
    return Checksum(json.dumps(checksums).encode()).hexdigest()
