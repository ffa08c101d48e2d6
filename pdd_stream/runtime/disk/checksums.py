"""Checksums for what a workdir keeps: recorded when it is written, checked when it is taken up.

They guard against accidents, not forgery, so the hash is XXH3, which is faster than any disk.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from xxhash import xxh3_128

from pdd_stream.runtime.files import file_checksum as file_checksum  # moved
from pdd_stream.runtime.threads import Threads

SEAL = "checksums.json"
PIECE_BYTES = 2**18

Checksum = xxh3_128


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
