"""Files of the user's: writing them whole or not at all, locking folders, and noticing changes."""

import errno
import hashlib
import os
import platform
import re
import secrets
import stat
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from filelock import FileLock
from xxhash import xxh3_128

from pdd_stream.runtime.errors import InputError, MissingFileError
from pdd_stream.runtime.paths import (
    PathLike,
    RemoteError,
    Url,
    absolute,
    as_path,
    check_bucket,
    is_folder,
    is_url,
    list_files,
    open_binary,
    same_file,
    upload,
)

# This much of a name, with what a temporary name adds, fits in any file system's 255 bytes.
MAX_NAME_LETTERS = 50
# An unfinished file from another machine is removed once it has not changed for this long.
ABANDONED_SECONDS = 24 * 3600
_PARTIAL = re.compile(r"\..+\.((?P<machine>[\da-f]{8})-(?P<pid>\d{1,9})-)?[\da-f]{8}\.partial")
LOCK = "lock"
CHECKSUM_PIECE_BYTES = 2**18


def local_path(path: PathLike, role: str) -> Path:
    """Return `path`, refusing a URL. `role` says what the path is for, such as "workdir"."""
    if is_url(path):
        shown = as_path(path) if isinstance(as_path(path), Url) else os.fspath(path)
        raise InputError(f"The {role} {shown} is a URL; give a path on a local or mounted disk.")
    return Path(path)


def check_output(path: PathLike, inputs: Iterable[PathLike] = ()) -> Path | Url:
    """Refuse an output path that cannot be written or that is one of the inputs."""
    target = as_path(path)
    if is_folder(target):
        raise InputError(f"The output {target} is a folder; name a file.")
    if any(same_file(target, file) for file in inputs):
        raise InputError(f"The output {target} is also an input; choose another output path.")
    if isinstance(target, Url):
        check_bucket(target)
        return target
    local = Path(target)
    if local.exists() and not local.is_file():
        raise InputError(f"The output {local} is not an ordinary file; name a file.")
    if not local.parent.is_dir():
        raise MissingFileError(f"The folder {local.parent} does not exist; create it first.")
    return local


@contextmanager
def atomic_path(
    path: PathLike, inputs: Iterable[PathLike] = (), *, durable: bool = True
) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block ends without an error.

    A link is followed, a replaced file keeps its owner and mode, and the new contents are on the
    disk before they replace the old. Scratch files, which are not `durable`, skip all that.
    The temporary path is local also if `path` is a URL.
    """
    target = check_output(path, inputs)
    if isinstance(target, Url):
        with TemporaryDirectory(prefix="pdd-stream-output-") as folder:
            yield Path(folder, "output")
            upload(Path(folder, "output"), target)
        return
    if durable:
        if target.is_symlink():
            target = Path(check_output(os.path.realpath(target)))
        _remove_leftovers(target.parent)
    writer = f"{_machine_id()}-{os.getpid()}-{secrets.token_hex(4)}"
    partial = target.with_name(f".{target.name[:MAX_NAME_LETTERS]}.{writer}.partial")
    old = target.stat() if durable and target.exists() else None
    try:
        if old:  # what is private must be so while it is written, too
            partial.touch(0o600)
        yield partial
        if durable:
            with open(partial, "r+b") as file:  # Windows syncs only what is open for writing
                os.fsync(file.fileno())
        if old:
            _copy_permissions(partial, old)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _copy_permissions(path: Path, old: os.stat_result) -> None:
    """Give a file the group, owner and mode of another, as far as we may and the disk has them."""
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(path, -1, old.st_gid)
            os.chown(path, old.st_uid, -1)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(old.st_mode))


def _remove_leftovers(folder: Path) -> None:
    """Remove the unfinished files of killed runs, which could not do so themselves."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if named := _PARTIAL.fullmatch(entry.name):
                with suppress(OSError):
                    has_ended = named["machine"] == _machine_id() and _has_ended(int(named["pid"]))
                    if has_ended or time.time() - entry.stat().st_mtime > ABANDONED_SECONDS:
                        os.unlink(entry)


def _machine_id() -> str:
    """Return a name for this host or container, within which a process id is unambiguous."""
    place = platform.node()
    with suppress(OSError):
        place += os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(place)):08x}"


def _has_ended(pid: int) -> bool:
    if sys.platform == "win32":  # where signal 0 is Ctrl-C
        return False
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


class NoLocksError(InputError):
    """A folder that two runs must not share is on a file system without locks."""


def lock_folder(folder: Path) -> FileLock:
    """Take a folder's lock, which the system frees if its holder is killed.

    The caller releases it. `filelock.Timeout` is raised if another run holds it.
    """
    lock = FileLock(folder / LOCK, timeout=0, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        raise NoLocksError(
            f"The file system of {folder} has no locks, so two runs could overwrite each other "
            "there; mount it with locking, or choose a folder on another disk."
        ) from None
    return lock


def file_checksum(path: PathLike) -> str:
    """Return a checksum of a file's contents."""
    with open_binary(as_path(path)) as file:
        return checksum_pieces(file, xxh3_128(), sys.maxsize)


def checksum_pieces(file: Any, checksum: xxh3_128, length: int) -> str:
    """Add the next `length` bytes of a file to a checksum, in little memory, and return it."""
    piece = memoryview(bytearray(min(length, CHECKSUM_PIECE_BYTES)))
    while count := file.readinto(piece[:length]):
        checksum.update(piece[:count])
        length -= count
    return checksum.hexdigest()


class FileStat(NamedTuple):
    """The size and time of a file, or of a folder's files, when it was opened for reading."""

    path: str
    state: str

    @classmethod
    def of(cls, path: str) -> "FileStat":
        return cls(absolute(path), _read_state(path))

    def check(self) -> None:
        """Raise an InputError if the file has changed since."""
        try:
            same = _read_state(self.path) == self.state
        except RemoteError:
            raise
        except OSError:
            same = False
        if not same:
            raise changed_error(self.path)

    def identity(self) -> object:
        """Return a value that changes even if a file of the same size and time replaces this."""
        try:
            return self.path, self.state, _read_state(self.path, "st_ctime_ns")
        except RemoteError:
            raise
        except OSError:
            raise changed_error(self.path) from None


def changed_error(path: str) -> InputError:
    return InputError(
        f"{path} changed while it was being read; let its writer finish, or work on a copy."
    )


def _read_state(path: str, clock: str = "st_mtime_ns") -> str:
    if isinstance(path, Url):
        files = [(file, status.size, status.version) for file, status in list_files(path).items()]
        return hashlib.sha256(ascii(files).encode()).hexdigest()[:32]
    if not os.path.isdir(path):
        status = os.stat(path)
        return f"{status.st_size}:{getattr(status, clock)}"
    digest = hashlib.sha256()
    for folder, folders, names in os.walk(path):
        folders.sort()
        for name in sorted(names):
            digest.update(
                os.fsencode(name) + _read_state(os.path.join(folder, name), clock).encode()
            )
    return digest.hexdigest()[:32]
