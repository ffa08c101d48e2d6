"""Writing files so that they appear whole or not at all, and a full disk is an ordinary error."""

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

from pdd_stream.runtime.errors import InputError, MissingFileError

PathLike = str | os.PathLike[str]

# This many letters of a name, with what a temporary name adds, fit in any file system's 255 bytes.
NAME_LETTERS = 50
# A writer that cannot be asked, as on another machine, is given up after so long a silence.
ABANDONED_SECONDS = 24 * 3600
_PARTIAL = re.compile(r"\..+\.((?P<machine>[\da-f]{8})-(?P<pid>\d{1,9})-)?[\da-f]{8}\.partial")


def check_output(path: PathLike, inputs: Iterable[PathLike] = ()) -> Path:
    """Refuse an output path that cannot be written or that is one of the inputs."""
    target = Path(path)
    if target.is_dir():
        raise InputError(f"The output {target} is a folder; name a file.")
    if target.exists() and not target.is_file():
        raise InputError(f"The output {target} is not an ordinary file; name a file.")
    if not target.parent.is_dir():
        raise MissingFileError(f"The folder {target.parent} does not exist; create it first.")
    if target.exists() and any(os.path.exists(one) and target.samefile(one) for one in inputs):
        raise InputError(f"The output {target} is also an input; choose another output path.")
    return target


@contextmanager
def atomic_path(
    path: PathLike, inputs: Iterable[PathLike] = (), *, durable: bool = True
) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block ends without an error.

    A link is followed, and a replaced file keeps its owner and mode. Scratch files need none of
    that, nor to be `durable`.
    """
    target = check_output(path, inputs)
    if durable:
        if target.is_symlink():
            target = check_output(os.path.realpath(target))
        _remove_leftovers(target.parent)
    writer = f"{_machine()}-{os.getpid()}-{secrets.token_hex(4)}"
    partial = target.with_name(f".{target.name[:NAME_LETTERS]}.{writer}.partial")
    old = target.stat() if durable and target.exists() else None
    try:
        if old:  # what is private must be so while it is written, too
            partial.touch(0o600)
        yield partial
        if durable:
            sync(partial)
        if old:
            _inherit(partial, old)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _inherit(path: Path, old: os.stat_result) -> None:
    """Give a file the group, owner and mode of another, as far as we may and the disk has them."""
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(path, -1, old.st_gid)
            os.chown(path, old.st_uid, -1)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(old.st_mode))


def _remove_leftovers(folder: Path) -> None:
    """A killed run cannot remove its unfinished file, so the next to write beside it does."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if named := _PARTIAL.fullmatch(entry.name):
                with suppress(OSError):
                    has_ended = named["machine"] == _machine() and _has_ended(int(named["pid"]))
                    if has_ended or time.time() - entry.stat().st_mtime > ABANDONED_SECONDS:
                        os.unlink(entry)


def _machine() -> str:
    """A name for this host, or this container: for wherever a process id means the same."""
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


def sync(path: PathLike) -> None:
    """Wait until a file's contents are on the disk."""
    with open(path, "r+b") as file:  # Windows syncs only what is open for writing
        os.fsync(file.fileno())


def reserve(path: PathLike, size: int) -> None:
    """Create a file of `size` bytes with its disk space taken, where the system can do that."""
    with open(path, "wb") as file:
        if size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.truncate(size)
