"""Paths, which are local or URLs: finding, listing and opening the files that they name.

`as_path` turns what the user gave into a plain string or a `Url`, and the other functions take
either. Everything remote is done by fsspec, which is imported only when a URL is met.
"""

import errno
import gc
import glob
import io
import os
import re
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple
from urllib.parse import unquote

from pdd_stream.runtime.errors import CREDENTIALS, InputError, MissingExtraError, MissingFileError

PathLike = str | os.PathLike[str]

# A request asks for at least so many bytes, and for more while a file is read from front to back.
MIN_RANGE, MAX_RANGE = 1 << 14, 1 << 21
# S3 takes at most 10,000 parts of a file, each of at least 5 MiB.
MIN_PART_BYTES, MAX_PARTS = 5 << 20, 9_000
# A `Path` has shortened "s3://bucket" to "s3:/bucket". One letter before the colon is a drive.
_SCHEME = re.compile(r"(?i)([a-z][a-z\d+.-]+(::[a-z\d+.-]+)*):[/\\]/?")
# The names under which stores tell when a file was written, and which version of it they hold.
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "updated", "modify", "created")
_VERSION_KEYS = (*_TIME_KEYS, "Last-Modified", "ETag", "etag", "generation")
_shared_file_lock = threading.Lock()


class RemoteError(InputError, OSError):
    """A store could not be reached, or refused. This says nothing against the file itself."""


class AccessError(RemoteError, PermissionError):
    """A store does not accept the credentials, or they do not reach this far."""


class Url(str):
    """A URL whose text lacks its credentials, so that it is safe to print. `full` has them."""

    full: str

    def __new__(cls, full: str) -> "Url":
        url = super().__new__(cls, CREDENTIALS.sub("", full))
        url.full = full
        return url

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (self.full,)

    @contextmanager
    def connect(self, **options: Any) -> Iterator[tuple[Any, str]]:
        """Give fsspec's file system and the path within it, and explain whatever then fails."""
        from fsspec.core import url_to_fs

        with self.explaining_errors():
            store, inner = url_to_fs(self.full, **options)
            store.invalidate_cache()  # an old listing would hide a change
            yield store, inner

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn a back end's error, which may quote the credentials, into one of ours."""
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # each back end has errors of its own
            raise self._explain(error) from None

    def _explain(self, error: BaseException) -> InputError:
        if isinstance(error, FileNotFoundError):
            # fsspec says this of every web address that fails, whatever the cause.
            is_web = self.startswith("http") and getattr(error.__cause__, "status", 0) != 404
            if not (is_web and error.__cause__):
                return missing_error(self)
            error = error.__cause__
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        hidden = re.sub(r"[?&][\w.-]+=", "&", "/".join(CREDENTIALS.findall(self.full)))
        for secret in re.findall("[^:@?&=/]+", f"{hidden}&{unquote(hidden)}"):
            reason = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "*", reason)
        if isinstance(error, ImportError):
            package = getattr(error.__cause__, "name", None) or error.name or "of its back end"
            return MissingExtraError(
                f"{self} is a URL that needs the package {package}; install it ({reason})."
            )
        if isinstance(error, NotImplementedError):
            return InputError(f"{self} lies in a store that is only for reading; choose another.")
        if reason.startswith("Protocol not known"):
            return InputError(f"{self} is a URL of a kind that fsspec does not know; check it.")
        if isinstance(error, PermissionError) or getattr(error, "status", 0) in (401, 403):
            return AccessError(f"Access to {self} was refused ({reason}); check the credentials.")
        return RemoteError(
            f"{self} cannot be reached ({reason}); check the address, the credentials and the "
            "connection, and try again."
        )

    def replace_path(self, old: str, new: str) -> "Url":
        """Return the URL of another path within the same store, given this one's own."""
        # Azure's URLs name the first folder apart from the others.
        shared = 0 if old in self.full else old.find("/")
        start = self.full.index(old[shared:], self.full.index("://") + 2)
        rest = self.full[start + len(old) - shared :].removeprefix("/")
        return Url(self.full[:start] + new[shared:] + rest)


class Status(NamedTuple):
    """A file's bytes, the seconds from 1970 until it was written, and a mark of that version."""

    size: int
    modified: float
    version: str


def is_url(path: PathLike) -> bool:
    return _SCHEME.match(os.fspath(path)) is not None


def as_path(path: PathLike) -> str:
    """Return a `Url` for a remote path, and a plain string for a local one, also for file://."""
    text = os.fspath(path)
    scheme = _SCHEME.match(text)
    if isinstance(text, Url) or not scheme:
        return text
    if scheme[1].lower() in ("file", "local"):
        from fsspec.implementations.local import LocalFileSystem

        return str(LocalFileSystem._strip_protocol(scheme[1].lower() + text[scheme.end(1) :]))
    return Url(f"{scheme[1].lower()}://{text[scheme.end() :]}")


def missing_error(path: str) -> MissingFileError:
    return MissingFileError(f"The file {path} does not exist; check the path.")


def _find_type(url: Url) -> str | None:
    with suppress(MissingFileError), url.connect() as (store, inner):
        return str(store.info(inner)["type"])
    return None


def exists(path: str) -> bool:
    return _find_type(path) is not None if isinstance(path, Url) else os.path.exists(path)


def is_folder(path: str) -> bool:
    return _find_type(path) == "directory" if isinstance(path, Url) else os.path.isdir(path)


def same_file(first: PathLike, second: PathLike) -> bool:
    """Tell whether two paths lead to the same file, or would if it existed."""
    first, second = as_path(first), as_path(second)
    if isinstance(first, Url) and isinstance(second, Url):
        with first.connect() as (store, inner), second.connect() as other:
            return bool((store, inner) == other)
    if isinstance(first, Url) or isinstance(second, Url):
        return False
    with suppress(OSError):
        return os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)


def absolute(path: str) -> str:
    """Return a path that leads to the same file from any working folder."""
    if isinstance(path, Url):
        return path
    # Shortening "link/.." as mere text would lead somewhere else.
    parts = Path(path).parts
    past_dots = len(parts) - parts[::-1].index("..") if ".." in parts else 0
    folder = os.path.realpath(Path(*parts[:past_dots])) if past_dots else ""
    return os.path.abspath(Path(folder, *parts[past_dots:]))


def join(folder: str, name: str) -> str:
    if not isinstance(folder, Url):
        return os.path.join(folder, name)
    with folder.connect() as (_, inner):
        return folder.replace_path(inner, f"{inner.rstrip('/')}/{name}")


def list_parents(path: str) -> dict[str, str]:
    """Return the folders above a file, innermost first, each with the file's path below it."""
    if not isinstance(path, Url):
        file = Path(path).resolve()
        return {str(folder): file.relative_to(folder).as_posix() for folder in file.parents}
    with path.connect() as (_, inner):
        # A web server has no folders.
        ends = [] if "://" in inner else [slash.start() for slash in re.finditer("/", inner)]
    return {path.replace_path(inner, inner[:end]): inner[end + 1 :] for end in ends[::-1] if end}


def find_matches(pattern: PathLike) -> list[str]:
    """Return the path itself if it exists, and else the sorted matches of it as a glob."""
    path = as_path(pattern)
    if not isinstance(path, Url):
        path = os.path.expanduser(path)
        return [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
    if exists(path):
        return [path]
    with suppress(MissingFileError), path.connect() as (store, inner):
        matches = store.glob(inner) if glob.has_magic(inner) else []
        # As in a shell, a wildcard does not match a hidden name.
        shown = (match for match in matches if match.count("/.") <= inner.count("/."))
        return sorted(path.replace_path(inner, match) for match in shown)
    return []


def expand(pattern: PathLike) -> list[str]:
    """Return what `find_matches` finds, and refuse a pattern for which that is nothing."""
    matches, path = find_matches(pattern), as_path(pattern)
    if matches:
        return matches
    if glob.has_magic(path):
        raise MissingFileError(f"No file matches {path}; check the pattern.")
    raise missing_error(path)


def list_files(path: str) -> dict[str, Status]:
    """Return a file, or all the files in and below a folder, sorted and with their status."""
    if not isinstance(path, Url):
        walk = os.walk(path, followlinks=True)
        files = [os.path.join(folder, name) for folder, _, names in walk for name in names]
        return {file: _stat(file) for file in (sorted(files) if os.path.isdir(path) else [path])}
    with path.connect() as (store, inner):
        info = store.info(inner)
        if info["type"] != "directory":
            return {path: _parse_info(info)}
        infos = sorted(store.find(inner, detail=True).items())
    # Some tools mark a folder with an empty file of its name.
    infos = [(name, info) for name, info in infos if name.rstrip("/") != inner and name[-1] != "/"]
    return {path.replace_path(inner, name): _parse_info(info) for name, info in infos}


def _stat(path: str) -> Status:
    with suppress(OSError):  # a dangling link, which reading will report
        status = os.stat(path)
        return Status(status.st_size, status.st_mtime, str(status.st_mtime_ns))
    return Status(0, 0.0, "")


def _parse_info(info: Mapping[str, Any]) -> Status:
    written: Any = next((info[key] for key in _TIME_KEYS if info.get(key)), 0.0)
    with suppress(TypeError, ValueError):
        written = datetime.fromisoformat(written)
    seconds = written.timestamp() if isinstance(written, datetime) else written
    version = " ".join(str(info[key]) for key in _VERSION_KEYS if key in info)
    return Status(info["size"] or 0, 0.0 if isinstance(seconds, str) else seconds, version)


def open_binary(path: str) -> io.BufferedReader:
    """Open a file for reading at any place. Of a remote one, only what is read is fetched."""
    return io.BufferedReader(open_unbuffered(path))


def open_unbuffered(path: str, max_range: int = MAX_RANGE) -> io.RawIOBase:
    """Like `open_binary`. A remote file holds up to `max_range` bytes, or twice that briefly."""
    return _RemoteFile(path, max_range) if isinstance(path, Url) else io.FileIO(path)


class _RemoteFile(io.RawIOBase):
    """A file in a store, which holds only the range that was last fetched."""

    file: Any = None

    def __init__(self, url: Url, max_range: int) -> None:
        self.name, self.max_range = url, max_range
        self.position, self.start, self.held = 0, 0, b""
        with url.connect() as (self.store, self.inner):
            self.file = self.store.open(self.inner, "rb", cache_type="none")
            # The store in memory hands the same open file to all its readers.
            self.lock = _shared_file_lock if isinstance(self.file, io.BytesIO) else nullcontext()
            with self.lock:
                self.file.seek(0, os.SEEK_END)
                self.size: int = self.file.tell()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self.position, self.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self.position = position
        return position

    def readinto(self, target: Any) -> int:
        if self.position >= self.size:
            return 0
        if not 0 <= self.position - self.start < len(self.held):
            goes_on = 0 <= self.position - self.start < 2 * len(self.held)
            wanted = max(len(target), MIN_RANGE, 2 * len(self.held) * goes_on)
            self._fetch(min(wanted, self.max_range, self.size - self.position))
        piece = memoryview(self.held)[self.position - self.start :][: len(target)]
        target[: len(piece)] = piece
        self.position += len(piece)
        return len(piece)

    def _fetch(self, count: int) -> None:
        self.start, self.held = self.position, b""
        with self.name.explaining_errors(), self.lock, _without_collecting():
            self.file.seek(self.start)
            try:
                fetched = self.file.read(count)
            except ValueError as error:
                if "range requests" not in str(error):
                    raise
                fetched = self._download(count)
            if len(fetched) != count:
                raise OSError(f"it gave {len(fetched):,} bytes for {count:,}")
        self.held = fetched

    def _download(self, count: int) -> bytes:
        """Read on from a temporary copy, for a web server that sends only whole files."""
        self.file.close()
        self.file = TemporaryFile()  # noqa: SIM115
        with self.store.open(self.inner, "rb", block_size=0) as stream:
            shutil.copyfileobj(stream, self.file)
        self.file.seek(self.start)
        return bytes(self.file.read(count))

    def close(self) -> None:
        if self.file is not None:
            self.file.close()
        super().close()


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector.

    h5py holds its lock while it waits for fsspec's thread, which would wait for that lock for ever
    if it came to free an object of h5py's.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def check_bucket(url: Url) -> None:
    """Refuse a URL in a bucket that does not exist. Folders within it need not."""
    with url.connect() as (store, inner):
        bucket = store.split_path(inner)[0] if hasattr(store, "split_path") else None
        if bucket and not store.exists(bucket):
            raise MissingFileError(f"The bucket {bucket} of {url} does not exist; create it first.")


def upload(path: Path, url: Url) -> None:
    """Copy a local file to a URL, where it appears only once it is whole."""
    part_bytes = max(MIN_PART_BYTES, path.stat().st_size // MAX_PARTS)
    # A transaction belongs to its file system object, so that must not be shared.
    with (
        open(path, "rb") as source,
        url.connect(skip_instance_cache=True) as (store, inner),
        store.transaction,
        store.open(inner, "wb", block_size=part_bytes) as target,
    ):
        shutil.copyfileobj(source, target)
