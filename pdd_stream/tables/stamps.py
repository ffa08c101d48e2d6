"""Noticing that input changed: stamps for files, and a hash for rows that have no file."""

import hashlib
import os
from typing import NamedTuple

import numpy as np

from pdd_stream.runtime.errors import InputError


class Stamp(NamedTuple):
    """What the file system said about a file, or a folder of files, when it was opened."""

    path: str
    state: str

    @classmethod
    def of(cls, path: str) -> "Stamp":
        return cls(os.path.abspath(path), _state(path))

    def check(self) -> None:
        try:
            same = _state(self.path) == self.state
        except OSError:
            same = False
        if not same:
            raise changed(self.path)


class ContentHash:
    """A fingerprint of rows that does not depend on how they were cut into blocks."""

    def __init__(self, columns: object) -> None:
        seed = repr(columns).encode()
        self.values, self.skipped, self.index = (hashlib.sha256(seed) for _ in range(3))

    def add(
        self, start: int, values: np.ndarray, usable: np.ndarray | None, index: np.ndarray | None
    ) -> None:
        self.values.update(values.data)
        if usable is not None:
            self.skipped.update((np.flatnonzero(~usable) + start).data)
        if index is not None and index.dtype.kind == "U":
            self.index.update("\0".join([*index.tolist(), ""]).encode(errors="replace"))
        elif index is not None:
            self.index.update(index.tobytes())

    def tokens(self) -> list[str]:
        parts = self.values.digest() + self.skipped.digest() + self.index.digest()
        return [f"content:{hashlib.sha256(parts).hexdigest()}"]


def changed(path: str) -> InputError:
    return InputError(
        f"{path} changed while it was being read; let its writer finish, or work on a copy."
    )


def _state(path: str) -> str:
    if not os.path.isdir(path):
        status = os.stat(path)
        return f"{status.st_size}:{status.st_mtime_ns}"
    digest = hashlib.sha256()
    for folder, folders, files in os.walk(path):
        folders.sort()
        for name in sorted(files):
            digest.update(os.fsencode(name) + _state(os.path.join(folder, name)).encode())
    return digest.hexdigest()[:32]
