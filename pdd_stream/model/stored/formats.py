"""The model file: its arrays in HDF5, under a checksum."""

import hashlib
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import h5py
import numpy as np

from pdd_stream import __version__
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.stored.layouts import NEWEST_VERSION, Arrays, arrays_of, parts_of
from pdd_stream.runtime.budget import MEGABYTE
from pdd_stream.runtime.disk.files import PathLike, atomic_path
from pdd_stream.runtime.errors import InputError, MissingFileError

MODEL_FORMAT = "pdd-stream model"
# We never compress a model, but a user's tools may have. Beyond this, sizes are only declared.
MOST_COMPRESSION, ALWAYS_READ = 32, 8 * MEGABYTE

AnyModel = TypeVar("AnyModel", bound=Fitted)


def write_model(model: Fitted, path: PathLike) -> None:
    """Replace `path` with the model, whole or not at all."""
    version, arrays = arrays_of(model)
    with new_file(path, MODEL_FORMAT, version) as file:
        file.attrs["sha256"] = np.bytes_(_checksum(arrays))
        for name, array in arrays.items():
            file[name] = array


def read_model(path: PathLike, make: Callable[..., AnyModel]) -> AnyModel:
    if not Path(path).exists():
        raise MissingFileError(f"The model file {path} does not exist; check the path.")
    try:
        if not Path(path).is_file() or not h5py.is_hdf5(path):
            raise _not_a_model(path)
        with h5py.File(path, "r") as file:
            version, arrays = _version(file, path), _arrays(file, Path(path).stat().st_size)
            if _checksum(arrays) != file.attrs["sha256"].decode():
                raise ValueError("its checksum does not match")
        return make(**parts_of(version, arrays))
    except (InputError, PermissionError, BlockingIOError):
        raise
    except (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"The model file {path} is damaged or incomplete; restore it from a copy or "
            "make it again."
        ) from error


@contextmanager
def new_file(
    path: PathLike, name: str, version: int, inputs: Iterable[PathLike] = ()
) -> Iterator[h5py.File]:
    # HDF5 recovers badly from a failed write, so the file is built in memory and Python writes
    # it. The 1.8 layout is the oldest that checksums its own headers and allows long attributes.
    image = io.BytesIO()
    with atomic_path(path, inputs) as partial:
        with h5py.File(image, "w", libver=("v108", "v108")) as file:
            file.attrs.update(format=np.bytes_(name), format_version=version)
            file.attrs["written_by"] = np.bytes_(f"pdd-stream {__version__}")
            yield file
        partial.write_bytes(image.getbuffer())


def _version(file: h5py.File, path: PathLike) -> int:
    found = file.attrs["format"] if "format" in file.attrs else None  # noqa: SIM401
    if not isinstance(found, bytes) or found != MODEL_FORMAT.encode():
        raise _not_a_model(path)
    if (version := int(file.attrs["format_version"])) > NEWEST_VERSION:
        raise InputError(
            f"{path} has model format {version}, newer than the format {NEWEST_VERSION} that "
            f"pdd-stream {__version__} reads; upgrade pdd-stream."
        )
    return version


def _arrays(file: h5py.File, file_bytes: int) -> Arrays:
    """Read every data set, once it is clear that the file itself holds them."""
    if not all(isinstance(file.get(name, getlink=True), h5py.HardLink) for name in file):
        raise ValueError("it has links")
    found = {name: file[name] for name in file}
    if any(one.dtype.hasobject or one.external or one.is_virtual for one in found.values()):
        raise ValueError("it keeps data elsewhere")
    declared = sum(
        max(one.size, np.prod(one.chunks or 0, dtype=float)) * one.dtype.itemsize
        for one in found.values()
    )
    if declared > ALWAYS_READ + MOST_COMPRESSION * file_bytes:
        raise ValueError("it declares more data than it can hold")
    return {name: one[...] for name, one in found.items()}


def _not_a_model(path: PathLike) -> InputError:
    return InputError(
        f"{path} is not a pdd-stream model; give a file that fit, condense or save wrote."
    )


def _checksum(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        shape = "x".join(map(str, array.shape))
        digest.update(f"{name} {array.dtype.str} {shape}\n".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
