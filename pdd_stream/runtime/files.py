"""Writing files so that they appear whole or not at all, and a full disk is an ordinary error."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pdd_stream.runtime.errors import InputError, MissingFileError

PathLike = str | os.PathLike[str]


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
    """Yield a temporary path that replaces `path` if the block ends without an error."""
    target = check_output(path, inputs)
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        if durable:
            sync(partial)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: PathLike) -> None:
    """Wait until a file's contents are on the disk."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def reserve(path: PathLike, size: int) -> None:
    """Create a file of `size` bytes with its disk space taken, where the system can do that."""
    with open(path, "wb") as file:
        if size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.truncate(size)
