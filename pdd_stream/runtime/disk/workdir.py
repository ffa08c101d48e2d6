"""The folder for scratch files and checkpoints: chosen, locked, and removed or kept."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from pdd_stream.runtime.budget import format_size
from pdd_stream.runtime.disk.checksums import arrays_checksum
from pdd_stream.runtime.disk.files import PathLike, atomic_path
from pdd_stream.runtime.disk.locks import LOCK, NoLocksError, lock_folder
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.host.python_parser import PYTHON_PARSER

# Everything lives in this subfolder, so a workdir may hold the user's own files too.
SUBFOLDER = "pdd-stream-work"
TEMPORARY_PREFIX = "pdd-stream-scratch-"
# Saving checkpoints may take up to about this share of the time.
CHECKPOINT_SHARE = 0.02
CHECKSUM = ".checksum"

Arrays = dict[str, np.ndarray]


class Workdir:
    """A named workdir is locked at once and kept. Otherwise one is made on first use."""

    def __init__(self, path: PathLike | None) -> None:
        self.kept = path is not None
        self._root: Path | None = None
        self._lock: FileLock | None = None
        if path is not None:
            try:
                self._open(Path(path).absolute() / SUBFOLDER)
            except Timeout:
                raise InputError(
                    f"The workdir {path} is in use by another run; wait for it or name another."
                ) from None
            except OSError as error:
                raise InputError(
                    f"The workdir {path} cannot be used ({error.strerror}); name a writable folder."
                ) from None

    @property
    def root(self) -> Path:
        if self._root is None:
            base = _folder_on_disk()
            _remove_orphans(base)
            return self._open(Path(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX, dir=base)))
        return self._root

    def folder(self, name: str, empty: bool = False) -> Path:
        path = self.root / name
        if empty and path.exists():
            shutil.rmtree(path)
        path.mkdir(exist_ok=True)
        return path

    def keep_only(self, prefix: str, names: list[str]) -> None:
        """Remove the folders that start with `prefix`, other than `names`."""
        for path in self.root.glob(f"{prefix}*"):
            if path.name not in names:
                shutil.rmtree(path)

    def require_space(self, size: int) -> None:
        free = shutil.disk_usage(self.root).free
        if size > free:
            raise InputError(
                f"This run needs about {format_size(size)} of scratch space but {self.root.parent} "
                f"has {format_size(free)} free; free some or name a workdir on a larger disk."
            )

    def close(self) -> None:
        # The lock goes first, because Windows deletes no open file.
        if self._lock is not None:
            self._lock.release()
        if self._root is not None and not self.kept:
            shutil.rmtree(self._root, ignore_errors=True)

    def _open(self, root: Path) -> Path:
        root.mkdir(parents=True, exist_ok=True)
        try:
            self._lock = lock_folder(root)
        except NoLocksError:
            if self.kept:  # no other run knows of a temporary one
                raise
        self._root = root
        return root


class Checkpoints:
    """Named sets of arrays, each committed by rename. Without a folder nothing is kept."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self._next_due = 0.0

    @property
    def due(self) -> bool:
        return self.folder is not None and time.monotonic() >= self._next_due

    def load(self, name: str) -> Arrays | None:
        """The arrays last saved under `name`. A damaged checkpoint is as good as none."""
        if self.folder is not None:
            path = self.folder / f"{name}.npz"
            # Damage makes the readers of zip and npy raise almost anything.
            with suppress(Exception), PYTHON_PARSER, open(path, "rb") as file:
                arrays = dict(np.load(file))
                if str(arrays.pop(CHECKSUM)) == self._checksum(name, arrays):
                    return arrays
        return None

    def save(self, name: str, arrays: Arrays) -> None:
        if self.folder is None:
            return
        started = time.monotonic()
        members: dict[str, Any] = {CHECKSUM: self._checksum(name, arrays), **arrays}
        with atomic_path(self.folder / f"{name}.npz") as partial, open(partial, "wb") as file:
            np.savez(file, **members)
        self._next_due = started + (time.monotonic() - started) / CHECKPOINT_SHARE

    def _checksum(self, name: str, arrays: Arrays) -> str:
        assert self.folder is not None
        return arrays_checksum(f"{self.folder.name}/{name}", arrays)


def digest(*identity: object) -> str:
    """A short name for some plain values, arrays, and containers or dataclasses of them."""
    found = hashlib.sha256()
    for value in identity:
        for piece in _spelt_out(value):
            found.update(piece)
            found.update(b"|")
    return found.hexdigest()[:20]


def _spelt_out(value: object) -> Iterator[bytes]:
    """All of a value. Its repr would round and shorten any array within it."""
    if is_dataclass(value) and not isinstance(value, type):
        value = {one.name: getattr(value, one.name) for one in fields(value)}
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, np.ndarray):
        yield repr((value.dtype, value.shape)).encode()
        # Such arrays hold addresses, and not the values themselves.
        yield repr(value.tolist()).encode() if value.dtype.kind in "OT" else value.tobytes()
    elif isinstance(value, list | tuple):
        yield b"[%d" % len(value)
        for item in value:
            yield from _spelt_out(item)
    else:
        yield repr(value).encode()


def _folder_on_disk() -> str:
    """The temporary folder, unless it is in RAM, where scratch files would defeat the budget."""
    for folder in (tempfile.gettempdir(), "/var/tmp", os.getcwd()):
        if os.access(folder, os.W_OK) and _file_system(folder) not in ("tmpfs", "ramfs"):
            return folder
    raise InputError("No writable folder on a disk was found for scratch files; name a workdir.")


def _file_system(folder: str) -> str | None:
    with suppress(OSError):
        path = Path(folder).resolve()
        mounts = [line.split()[1:3] for line in Path("/proc/mounts").read_text().splitlines()]
        holders = {len(point): kind for point, kind in mounts if path.is_relative_to(point)}
        return holders[max(holders)] if holders else None
    return None


def _remove_orphans(base: str) -> None:
    """A killed run cannot remove its scratch files, so the next run does."""
    for lock in Path(base).glob(f"{TEMPORARY_PREFIX}*/{LOCK}"):
        with suppress(OSError, NoLocksError):
            made = lock.stat()
            is_ours = not hasattr(os, "getuid") or made.st_uid == os.getuid()
            # The age spares a folder whose owner is between making the lock and taking it.
            if is_ours and time.time() - made.st_mtime > 10:
                lock_folder(lock.parent).release()
                shutil.rmtree(lock.parent)
