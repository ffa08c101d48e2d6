"""Noticing that input changed, by what the file system says about it."""

import hashlib
import os
from pathlib import PurePath
from typing import NamedTuple

from pdd_stream.runtime.errors import InputError


class Stamp(NamedTuple):
    """What the file system said about a file, or a folder of files, when it was opened."""

    path: str
    state: str

    @classmethod
    def of(cls, path: str) -> "Stamp":
        # Shortening "link/.." as mere text would lead somewhere else.
        parts = PurePath(path).parts
        past_dots = len(parts) - parts[::-1].index("..") if ".." in parts else 0
        folder = os.path.realpath(PurePath(*parts[:past_dots])) if past_dots else ""
        return cls(os.path.abspath(PurePath(folder, *parts[past_dots:])), _state(path))

    def check(self) -> None:
        try:
            same = _state(self.path) == self.state
        except OSError:
            same = False
        if not same:
            raise changed(self.path)

    def identity(self) -> object:
        """What changes even if the file is replaced by one of the same size and time."""
        try:
            return self.path, self.state, _state(self.path, "st_ctime_ns")
        except OSError:
            raise changed(self.path) from None


def changed(path: str) -> InputError:
    return InputError(
        f"{path} changed while it was being read; let its writer finish, or work on a copy."
    )


def _state(path: str, clock: str = "st_mtime_ns") -> str:
    if not os.path.isdir(path):
        status = os.stat(path)
        return f"{status.st_size}:{getattr(status, clock)}"
    digest = hashlib.sha256()
    for folder, folders, files in os.walk(path):
        folders.sort()
        for name in sorted(files):
            digest.update(os.fsencode(name) + _state(os.path.join(folder, name), clock).encode())
    return digest.hexdigest()[:32]
