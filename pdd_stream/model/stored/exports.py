"""The prototypes as a weighted data set for other tools: docs/reference/model-format.md."""

from collections.abc import Iterable

import h5py
import numpy as np

from pdd_stream.model.fitted import Fitted
from pdd_stream.model.stored.formats import new_file
from pdd_stream.model.stored.layouts import stored_ids, utf8
from pdd_stream.runtime.disk.files import PathLike
from pdd_stream.tables.ids import spelling

EXPORT_FORMAT = "pdd-stream export"


def write_export(
    model: Fitted, weights: np.ndarray, path: PathLike, inputs: Iterable[PathLike]
) -> None:
    # Version 1 tells its readers that the threshold is on distance + radius.
    version = 1 if model.rule == "ball" else 2
    with new_file(path, EXPORT_FORMAT, version, inputs) as file:
        file.update(X=model.prototypes, positions=model.rows, radii=model.radii, weights=weights)
        file.attrs.update(k=model.k, theta=model.theta, threshold=model.threshold)
        file.attrs["metric"] = np.bytes_(model.metric)
        if version > 1:
            file.attrs["rule"] = np.bytes_(model.rule)
        if model.feature_names:
            file.attrs["feature_names"] = utf8(model.feature_names)
        centre, divisor = model.transform.centre, model.transform.divisor
        if divisor is not None and model.groups is None:
            file.update(centre=centre[: model.width], divisor=divisor[: model.width])
        if model.ids is not None:
            _write_ids(file, model)
        if model.record.categories is not None:
            file["categories"] = _texts(model.record.categories)
            file["categories"].attrs["names"] = utf8(model.category_names)
        if model.groups is not None:
            groups = np.array([one.group or "" for one in model.detectors], object)
            file["groups"] = _texts(np.repeat(groups, np.diff(model.firsts)))


def _write_ids(file: h5py.File, model: Fitted) -> None:
    ids, uneven = model.ids, model.ids.dtype.kind in "TO"
    if ids.dtype.kind == "O":
        ids = np.array([spelling(one) for one in ids], object)
    file["ids"] = _texts(ids) if uneven else stored_ids(ids)
    file["ids"].attrs["dtype"] = np.bytes_("<U" if uneven else ids.dtype.str)
    if model.index_name is not None:
        file["ids"].attrs["name"] = model.index_name
    if model.record.ids_in_utc:
        file["ids"].attrs["timezone"] = np.bytes_("UTC")


def _texts(values: np.ndarray) -> np.ndarray:
    """Text of any length, which HDF5 ends at a NUL."""
    texts = [text.replace("\0", "\ufffd") for text in values.ravel().tolist()]
    return np.array(texts, h5py.string_dtype()).reshape(values.shape)
