"""Model files and exports in HDF5. docs/reference/model-format.md describes both."""

import hashlib
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from pdd_stream import __version__
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.scoring import Scan, score_chunks
from pdd_stream.model.serialization import (
    NEWEST_VERSION,
    Arrays,
    pack_model,
    to_fixed_ids,
    to_fixed_text,
    unpack_model,
)
from pdd_stream.runtime.arrays import same_rows
from pdd_stream.runtime.errors import InputError, MissingFileError
from pdd_stream.runtime.files import PathLike, atomic_path, check_output
from pdd_stream.runtime.memory import MEGABYTE
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.paths import Url, as_path, exists, is_folder, open_binary
from pdd_stream.runtime.progress import Progress
from pdd_stream.tables.ids import spell_id
from pdd_stream.tables.readers.files import HDF5_SIGNATURE
from pdd_stream.tables.writers import check_format, clean_text, to_variable_text

MODEL_FORMAT, EXPORT_FORMAT = "pdd-stream model", "pdd-stream export"
# We never compress a model, but a user's tools may have. A file that declares more data than this
# many times its size, plus the allowance, is refused before it is read.
MAX_COMPRESSION, SIZE_ALLOWANCE = 32, 8 * MEGABYTE
# A name with one of these endings promises a table, or a compressed one, that is not plain HDF5.
TABLE_SUFFIXES = {
    *(".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson"),
    *(".xlsx", ".xlsm", ".xls", ".ods"),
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


def write_model(fitted: Fitted, path: PathLike) -> None:
    """Replace `path` with the model, whole or not at all."""
    version, arrays = pack_model(fitted)
    with _new_file(path, MODEL_FORMAT, version) as file:
        file.attrs["sha256"] = np.bytes_(_checksum(arrays))
        for name, array in arrays.items():
            file[name] = array


def read_model(path: PathLike) -> Fitted:
    """Return the model in a file, or say what is wrong with the file."""
    path = as_path(path)
    if not exists(path):
        raise MissingFileError(f"The model file {path} does not exist; check the path.")
    if is_folder(path) or not (isinstance(path, Url) or Path(path).is_file()):
        raise _not_a_model(path)
    try:
        with open_binary(path) as source:
            version, arrays = _read_file(source, path)
        return unpack_model(version, arrays)
    except (InputError, PermissionError, BlockingIOError):
        raise
    except (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"The model file {path} is damaged or incomplete; restore it from a copy or "
            "make it again."
        ) from error


def _read_file(source: io.BufferedReader, path: PathLike) -> tuple[int, Arrays]:
    """Return the format version and the arrays of a model file, once its checksum has matched."""
    if source.read(len(HDF5_SIGNATURE)) != HDF5_SIGNATURE:
        raise _not_a_model(path)
    size = source.seek(0, io.SEEK_END)
    with h5py.File(source, "r") as file:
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
        arrays = _read_arrays(file, size)
        if _checksum(arrays) != file.attrs["sha256"].decode():
            raise ValueError("its checksum does not match")
    return version, arrays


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


def export(
    fitted: Fitted, path: PathLike, data: Any, memory: int, threads: Threads, progress: Progress
) -> None:
    """Write the prototypes with their weights: as the rows of `data`, or as features in HDF5."""
    table, writer = fitted.open(data), None
    if Path(path).suffix.lower() in (".csv", ".parquet"):
        check_format(path)
        from pdd_stream.tables.originals import RowWriter  # loads pyarrow

        writer = RowWriter(table, path)
    else:
        check_model_name(path)
        check_output(path, table.paths)

    weights, is_in_place = np.zeros(len(fitted), np.int64), np.zeros(len(fitted), bool)
    scan = Scan.within(table, memory, "scoring")
    for chunk in score_chunks(fitted, scan, threads, progress, is_live=True):
        weights += np.bincount(chunk.prototype[chunk.prototype >= 0], minlength=len(fitted))
        rows = fitted.rows - chunk.start
        here = np.flatnonzero((rows >= 0) & (rows < len(chunk)))
        is_in_place[here] = same_rows(chunk.values[rows[here]], fitted.prototypes[here])
    if writer is None:
        _write_features(fitted, weights, path, table.paths)
        return
    if not is_in_place.all():
        raise InputError(
            f"The prototype from position {fitted.rows[is_in_place.argmin()]} is not there in this "
            "data; give the data that the model was made from, or export to a name ending in .h5."
        )
    # A row may be a prototype both of its group's detector and of the pooled one.
    positions, owners = np.unique(fitted.rows, return_inverse=True)
    writer.write([(positions, np.bincount(owners, weights).astype(np.int64))], memory)


def _write_features(
    fitted: Fitted, weights: np.ndarray, path: PathLike, inputs: Iterable[PathLike]
) -> None:
    """Write the prototypes as a weighted data set for other tools, but never over an input."""
    # Version 1 tells its readers that the threshold is on distance + radius.
    version = 1 if fitted.rule == "ball" else 2
    with _new_file(path, EXPORT_FORMAT, version, inputs) as file:
        file.update(X=fitted.prototypes, positions=fitted.rows, radii=fitted.radii, weights=weights)
        file.attrs.update(k=fitted.k, theta=fitted.theta, threshold=fitted.threshold)
        file.attrs["metric"] = np.bytes_(fitted.metric)
        if version > 1:
            file.attrs["rule"] = np.bytes_(fitted.rule)
        if fitted.feature_names:
            file.attrs["feature_names"] = to_fixed_text(fitted.feature_names)
        centre, divisor = fitted.transform.centre, fitted.transform.divisor
        if centre is not None and divisor is not None and fitted.groups is None:
            file.update(centre=centre[: fitted.width], divisor=divisor[: fitted.width])
        if fitted.ids is not None:
            _write_ids(file, fitted, fitted.ids)
        if fitted.categories is not None:
            file["categories"] = to_variable_text(fitted.categories)
            file["categories"].attrs["names"] = to_fixed_text(fitted.category_names)
        if fitted.groups is not None:
            groups = np.array([detector.group or "" for detector in fitted.detectors], object)
            file["groups"] = to_variable_text(np.repeat(groups, np.diff(fitted.offsets)))


def _write_ids(file: h5py.File, fitted: Fitted, ids: np.ndarray) -> None:
    has_fixed_width = ids.dtype.kind not in "TO"
    if ids.dtype.kind == "O":
        ids = np.array([spell_id(value) for value in ids], object)
    file["ids"] = to_fixed_ids(ids) if has_fixed_width else to_variable_text(ids)
    file["ids"].attrs["dtype"] = np.bytes_(ids.dtype.str if has_fixed_width else "<U")
    if fitted.index_name is not None:
        file["ids"].attrs["name"] = clean_text(fitted.index_name)
    if fitted.ids_in_utc:
        file["ids"].attrs["timezone"] = np.bytes_("UTC")
