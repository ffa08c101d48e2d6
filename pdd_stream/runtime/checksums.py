"""Checksums for what a workdir keeps: recorded when it is written, checked when it is taken up.

They guard against accidents, not forgery, so the hash is XXH3, which is faster than any disk.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from pdd_stream.runtime.files import PathLike

SEAL = "checksums.json"
PIECE_BYTES = 2**18


def file_checksum(path: PathLike) -> str:
    found, piece = xxh3_128(), memoryview(bytearray(PIECE_BYTES))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(piece):
            found.update(piece[:count])
    return found.hexdigest()


def arrays_checksum(title: str, arrays: Mapping[str, np.ndarray]) -> str:
    """The checksum of some named arrays, and of the `title` that they are kept under."""
    found = xxh3_128(title.encode())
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
    (folder / SEAL).write_text(json.dumps(checksums))


def is_intact(folder: Path) -> bool:
    """Whether a folder was sealed, and its files are as they were then. This reads them all."""
    try:
        checksums = json.loads((folder / SEAL).read_bytes())
        if not isinstance(checksums, dict) or not checksums:
            return False
        return all(file_checksum(folder / name) == wanted for name, wanted in checksums.items())
    except (OSError, ValueError):
        return False
