"""Locks on folders, which the system frees when their holder is killed."""

import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from pdd_stream.runtime.errors import InputError

if sys.platform != "win32":
    import fcntl

LOCK = "lock"


class NoLocksError(InputError):
    """A folder that two runs must not share is on a file system without locks."""


def lock_folder(folder: Path) -> FileLock:
    """Take a folder's lock, for the caller to release. Raise filelock.Timeout if it is taken."""
    if not _has_locks(folder):
        raise NoLocksError(
            f"The file system of {folder} has no locks, so two runs could overwrite each other "
            "there; mount it with locking, or choose a folder on another disk."
        )
    lock = FileLock(folder / LOCK, timeout=0, thread_local=False)
    lock.acquire()
    return lock


def _has_locks(folder: Path) -> bool:
    """filelock would take some refusals for a rival, and others for a cue to lock less safely."""
    if sys.platform != "win32":
        with tempfile.TemporaryFile(dir=folder) as probe:
            try:
                fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return False
    return True
