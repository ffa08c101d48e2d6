"""Model files and exports in HDF5. docs/reference/model-format.md describes both."""

import hashlib
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import h5py
import numpy as np

from pdd_stream import __version__
from pdd_stream.model.serialization import (
    NEWEST_VERSION,
    Arrays,
    Parts,
    pack_model,
    to_fixed_ids,
    to_fixed_text,
    unpack_model,
)
from pdd_stream.runtime.errors import InputError, MissingFileError
from pdd_stream.runtime.files import PathLike, atomic_path
from pdd_stream.runtime.memory import MEGABYTE
from pdd_stream.runtime.paths import Url, as_path, exists, is_folder, open_binary
from pdd_stream.tables.ids import spelling
from pdd_stream.tables.readers.files import HDF5_SIGNATURE
from pdd_stream.tables.writers import clean_text

if TYPE_CHECKING:
    from pdd_stream.model.model import Model

MODEL_FORMAT, EXPORT_FORMAT = "pdd-stream model", "pdd-stream export"
# We never compress a model, but a user's tools may have. A file that declares more data than this
# many times its size, plus the allowance, is refused before it is read.
MAX_COMPRESSION, SIZE_ALLOWANCE = 32, 8 * MEGABYTE
# A name with one of these endings promises a table, or a compressed one, that is not plain HDF5.
TABLE_SUFFIXES = {
    *(
        ".csv",
        ".tsv",
        ".tab",
        ".txt",
        ".json",
        ".jsonl",
        ".ndjson",
        ".xlsx",
        ".xlsm",
        ".xls",
        ".ods",
    ),
    *(".parquet", ".parq", ".pq", ".feather", ".arrow", ".ipc", ".orc", ".avro"),
    *(".npy", ".npz", ".mat", ".nc", ".nc4", ".h5ad", ".zarr"),
    *(".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip"),
}


def check_model_name(path: PathLike) -> None:
    """Refuse a name for a model or an export that says another format than HDF5."""
    suffix = Path(path).suffix
    if suffix.lower() in TABLE_SUFFIXES:
        raise InputError(
            f"A model or its export is an HDF5 file, but the name {path} says {suffix}; "
            "end it with .h5."
        )


def write_model(model: "Model", path: PathLike) -> None:
    """Replace `path` with the model, whole or not at all."""
    version, arrays = pack_model(model)
    with _new_file(path, MODEL_FORMAT, version) as file:
        file.attrs["sha256"] = np.bytes_(_checksum(arrays))
        for name, array in arrays.items():
            file[name] = array


def read_model(path: PathLike) -> Parts:
    """Return the parts of the model in a file, or say what is wrong with the file."""
    path = as_path(path)
    if not exists(path):
        raise MissingFileError(f"The model file {path} does not exist; check the path.")
    if is_folder(path) or not (isinstance(path, Url) or Path(path).is_file()):
        raise _not_a_model(path)
    try:
        with open_binary(path) as source, _open_model(source, path) as file:
            size = source.seek(0, io.SEEK_END)
            version, arrays = _read_version(file, path), _read_arrays(file, size)
            if _checksum(arrays) != file.attrs["sha256"].decode():
                raise ValueError("its checksum does not match")
        return unpack_model(version, arrays)
    except (InputError, PermissionError, BlockingIOError):
        raise
    except (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"The model file {path} is damaged or incomplete; restore it from a copy or "
            "make it again."
        ) from error


def _open_model(source: io.BufferedReader, path: str) -> h5py.File:
    if source.read(len(HDF5_SIGNATURE)) != HDF5_SIGNATURE:
        raise _not_a_model(path)
    return h5py.File(source, "r")


def write_export(
    model: "Model", weights: np.ndarray, path: PathLike, inputs: Iterable[PathLike]
) -> None:
    """Write the prototypes as a weighted data set for other tools, but never over an input."""
    # Version 1 tells its readers that the threshold is on distance + radius.
    version = 1 if model.rule == "ball" else 2
    with _new_file(path, EXPORT_FORMAT, version, inputs) as file:
        file.update(X=model.prototypes, positions=model.rows, radii=model.radii, weights=weights)
        file.attrs.update(k=model.k, theta=model.theta, threshold=model.threshold)
        file.attrs["metric"] = np.bytes_(model.metric)
        if version > 1:
            file.attrs["rule"] = np.bytes_(model.rule)
        if model.feature_names:
            file.attrs["feature_names"] = to_fixed_text(model.feature_names)
        centre, divisor = model._transform.centre, model._transform.divisor
        if centre is not None and divisor is not None and model.groups is None:
            file.update(centre=centre[: model._width], divisor=divisor[: model._width])
        if model.ids is not None:
            _write_ids(file, model, model.ids)
        if model._metadata.categories is not None:
            file["categories"] = to_variable_text(model._metadata.categories)
            file["categories"].attrs["names"] = to_fixed_text(model.category_names)
        if model.groups is not None:
            groups = np.array([detector.group or "" for detector in model._detectors], object)
            file["groups"] = to_variable_text(np.repeat(groups, np.diff(model._offsets)))


def to_variable_text(texts: np.ndarray) -> np.ndarray:
    """Return text of any length for HDF5."""
    cleaned = [clean_text(text) for text in texts.ravel().tolist()]
    return np.array(cleaned, h5py.string_dtype()).reshape(texts.shape)


def _write_ids(file: h5py.File, model: "Model", ids: np.ndarray) -> None:
    has_fixed_width = ids.dtype.kind not in "TO"
    if ids.dtype.kind == "O":
        ids = np.array([spelling(value) for value in ids], object)
    file["ids"] = to_fixed_ids(ids) if has_fixed_width else to_variable_text(ids)
    file["ids"].attrs["dtype"] = np.bytes_(ids.dtype.str if has_fixed_width else "<U")
    if model.index_name is not None:
        file["ids"].attrs["name"] = clean_text(model.index_name)
    if model._metadata.ids_in_utc:
        file["ids"].attrs["timezone"] = np.bytes_("UTC")


@contextmanager
def _new_file(
    path: PathLike, format_name: str, version: int, inputs: Iterable[PathLike] = ()
) -> Iterator[h5py.File]:
    check_model_name(path)
    # HDF5 recovers badly from a failed write, so the file is built in memory and Python writes
    # it. The 1.8 layout is the oldest that checksums its own headers and allows long attributes.
    image = io.BytesIO()
    with atomic_path(path, inputs) as partial:
        with h5py.File(image, "w", libver=("v108", "v108")) as file:
            file.attrs.update(format=np.bytes_(format_name), format_version=version)
            file.attrs["written_by"] = np.bytes_(f"pdd-stream {__version__}")
            yield file
        partial.write_bytes(image.getbuffer())


def _read_version(file: h5py.File, path: PathLike) -> int:
    # attrs.get would take a damaged attribute for a missing one.
    found = file.attrs["format"] if "format" in file.attrs else None  # noqa: SIM401
    if not isinstance(found, bytes) or found != MODEL_FORMAT.encode():
        raise _not_a_model(path)
    version = int(file.attrs["format_version"])
    if version > NEWEST_VERSION:
        raise InputError(
            f"{path} has model format {version}, newer than the format {NEWEST_VERSION} that "
            f"pdd-stream {__version__} reads; upgrade pdd-stream."
        )
    return version


def _read_arrays(file: h5py.File, file_bytes: int) -> Arrays:
    """Read every data set, once it is clear that the file itself holds them."""
    if not all(isinstance(file.get(name, getlink=True), h5py.HardLink) for name in file):
        raise ValueError("it has links")
    datasets = {name: file[name] for name in file}
    if any(data.dtype.hasobject or data.external or data.is_virtual for data in datasets.values()):
        raise ValueError("it keeps data elsewhere")
    declared_bytes = sum(
        max(data.size, np.prod(data.chunks or 0, dtype=float)) * data.dtype.itemsize
        for data in datasets.values()
    )
    if declared_bytes > SIZE_ALLOWANCE + MAX_COMPRESSION * file_bytes:
        raise ValueError("it declares more data than it can hold")
    return {name: data[...] for name, data in datasets.items()}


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
