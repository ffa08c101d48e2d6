"""The folder for scratch files and checkpoints: chosen, locked, and removed or kept."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pdd_stream.runtime.cache import ArrayCache, Arrays
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.files import LOCK, NoLocksError, PathLike, local_path, lock_folder
from pdd_stream.runtime.memory import format_size

# Everything lives in this subfolder, so a workdir may hold the user's own files too.
SUBFOLDER = "pdd-stream-work"
TEMPORARY_PREFIX = "pdd-stream-scratch-"
# Saving checkpoints may take up to about this share of the time.
CHECKPOINT_SHARE = 0.02


class Workdir:
    """Where a run keeps its files.

    A workdir that the user named is locked at once, and is `kept` for later runs. Otherwise a
    temporary one is made on first use, and removed by `close`.
    """

    def __init__(self, path: PathLike | None) -> None:
        self.kept = path is not None
        self._root: Path | None = None
        self._lock: FileLock | None = None
        if path is not None:
            try:
                self._open(local_path(path, "workdir").absolute() / SUBFOLDER)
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
        """Return a subfolder, which is created if need be, and emptied if asked."""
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
        """Refuse to go on unless the disk has `size` bytes free."""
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
    """The saved progress of one job, as named sets of arrays. Without a folder nothing is kept."""

    def __init__(self, folder: Path | None = None) -> None:
        self._cache = None if folder is None else ArrayCache(folder)
        self._next_due = 0.0

    @property
    def due(self) -> bool:
        """Whether so much time has passed since the last save that another costs little."""
        return self._cache is not None and time.monotonic() >= self._next_due

    def load(self, name: str) -> Arrays | None:
        """Return the arrays last saved under `name`. A damaged checkpoint counts as none."""
        return None if self._cache is None else self._cache.load(f"{name}.checkpoint")

    def save(self, name: str, arrays: Arrays) -> None:
        if self._cache is not None:
            started = time.monotonic()
            self._cache.save(f"{name}.checkpoint", arrays, durable=True)
            self._next_due = started + (time.monotonic() - started) / CHECKPOINT_SHARE


def _folder_on_disk() -> str:
    """Return a temporary folder that is not in RAM, where files would defeat the budget."""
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
    """Remove the temporary workdirs of killed runs, which could not do so themselves."""
    for lock in Path(base).glob(f"{TEMPORARY_PREFIX}*/{LOCK}"):
        with suppress(OSError, NoLocksError):
            made = lock.stat()
            is_ours = not hasattr(os, "getuid") or made.st_uid == os.getuid()
            # The age spares a folder whose owner is between making the lock and taking it.
            if is_ours and time.time() - made.st_mtime > 10:
                lock_folder(lock.parent).release()
                shutil.rmtree(lock.parent)
