"""The model file and the exported data set. docs/model-format.md describes both."""

from __future__ import annotations

import hashlib
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from pdd_stream import __version__
from pdd_stream.model.calibration import Calibration
from pdd_stream.runtime.errors import InputError, MissingFileError
from pdd_stream.runtime.files import PathLike, atomic_path
from pdd_stream.store.transform import Transform

if TYPE_CHECKING:
    from pdd_stream.model.model import Model

MODEL_FORMAT, MODEL_VERSION = "pdd-stream model", 1
EXPORT_FORMAT, EXPORT_VERSION = "pdd-stream export", 1

_ARRAYS = ("prototypes", "radii", "rows", "held_out", "gains")
_PLAIN = (
    *("k", "theta", "feature_names", "index_name", "n_rows", "n_training"),
    *("settings", "stats", "complete", "exact_radii"),
)


def to_json(value: Any) -> str:
    """Write JSON, taking NumPy's numbers and arrays for Python's."""
    return json.dumps(value, default=lambda number: number.tolist())


def write_model(model: Model, path: PathLike) -> None:
    """Replace `path` with the model, whole or not at all."""
    metadata = {name: getattr(model, name) for name in _PLAIN}
    metadata |= {"metric": model.metric, "ids_dtype": None, "calibration": None}
    arrays = {name: getattr(model, name) for name in _ARRAYS}
    arrays |= {"centre": model.transform.centre, "divisor": model.transform.divisor}
    if model.ids is not None:
        arrays["ids"], metadata["ids_dtype"] = _stored_ids(model.ids), model.ids.dtype.str
    if (calibration := model.calibration) is not None:
        arrays["calibration_scores"] = calibration.scores
        metadata["calibration"] = {
            name: getattr(calibration, name) for name in ("false_alarm_rate", "kind", "lapsed")
        }
    arrays["metadata"] = _utf8([to_json(metadata)])
    arrays = {name: array for name, array in arrays.items() if array is not None}
    with _new_file(path, MODEL_FORMAT, MODEL_VERSION) as file:
        file.attrs["sha256"] = np.bytes_(_checksum(arrays))
        for name, array in arrays.items():
            file[name] = array


def read_model(path: PathLike) -> dict[str, Any]:
    """Return the fields of the model in a file."""
    if not Path(path).exists():
        raise MissingFileError(f"The model file {path} does not exist; check the path.")
    try:
        if not Path(path).is_file() or not h5py.is_hdf5(path):
            raise _not_a_model(path)
        with h5py.File(path, "r") as file:
            _check_format(file, path)
            arrays = {name: file[name][...] for name in file}
            if _checksum(arrays) != file.attrs["sha256"].decode():
                raise ValueError("its checksum does not match")
        return _fields(arrays)
    except (InputError, PermissionError, BlockingIOError):
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"The model file {path} is damaged or incomplete; restore it from a copy or "
            "condense again."
        ) from error


def _check_format(file: h5py.File, path: PathLike) -> None:
    found = file.attrs["format"] if "format" in file.attrs else None  # noqa: SIM401
    if not isinstance(found, bytes) or found != MODEL_FORMAT.encode():
        raise _not_a_model(path)
    if (version := int(file.attrs["format_version"])) > MODEL_VERSION:
        raise InputError(
            f"{path} has model format {version}, newer than the format {MODEL_VERSION} that "
            f"pdd-stream {__version__} reads; upgrade pdd-stream."
        )


def _not_a_model(path: PathLike) -> InputError:
    return InputError(f"{path} is not a pdd-stream model; give a file that condense or save wrote.")


def _fields(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    metadata = json.loads(arrays["metadata"][0])
    fields = {name: metadata[name] for name in _PLAIN}
    fields |= {name: arrays.get(name) for name in _ARRAYS}
    fields["transform"] = Transform(metadata["metric"], arrays.get("centre"), arrays.get("divisor"))
    if (ids := arrays.get("ids")) is not None:
        dtype = np.dtype(metadata["ids_dtype"])
        ids = np.array([text.decode() for text in ids] if dtype.kind == "U" else ids).astype(dtype)
    fields["ids"] = ids
    if metadata["calibration"]:
        fields["calibration"] = Calibration(arrays["calibration_scores"], **metadata["calibration"])
    return fields


def write_export(
    model: Model, weights: np.ndarray, path: PathLike, inputs: Iterable[PathLike]
) -> None:
    """Write the prototypes as a data set for other tools."""
    with _new_file(path, EXPORT_FORMAT, EXPORT_VERSION, inputs) as file:
        file.update(X=model.prototypes, positions=model.rows, radii=model.radii, weights=weights)
        file.attrs.update(k=model.k, theta=model.theta, threshold=model.threshold)
        file.attrs["metric"] = np.bytes_(model.metric)
        if model.feature_names is not None:
            file.attrs["feature_names"] = _utf8(model.feature_names)
        if model.transform.divisor is not None:
            file.update(centre=model.transform.centre, divisor=model.transform.divisor)
        if model.ids is not None:
            file["ids"] = _stored_ids(model.ids)
            file["ids"].attrs["dtype"] = np.bytes_(model.ids.dtype.str)
            if model.index_name is not None:
                file["ids"].attrs["name"] = model.index_name


@contextmanager
def _new_file(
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


def _stored_ids(ids: np.ndarray) -> np.ndarray:
    if ids.dtype.kind == "U":
        return _utf8(ids.tolist())
    return ids.astype(np.int64) if ids.dtype.kind in "Mm" else ids


def _utf8(texts: list[str]) -> np.ndarray:
    # Fixed-length strings lie in the data set itself, where the checksum covers all of them.
    encoded = [text.encode() for text in texts]
    return np.array(encoded, h5py.string_dtype("utf-8", max([1, *map(len, encoded)])))


def _checksum(arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        shape = "x".join(map(str, array.shape))
        digest.update(f"{name} {array.dtype.str} {shape}\n".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
