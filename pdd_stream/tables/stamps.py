"""Noticing that input changed, by what the file system says about it."""

import hashlib
import os
from typing import NamedTuple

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
