"""A model as named arrays, for files and pickles. See docs/reference/model-format.md."""

import json
import math
from typing import Any

import numpy as np

from pdd_stream.features import Features
from pdd_stream.features.encoding import Encoding
from pdd_stream.features.novelty import Novelty
from pdd_stream.model.calibration import Calibration
from pdd_stream.model.detector import Detector
from pdd_stream.model.fitted import Fitted
from pdd_stream.rules import RULES, BallRule, BlendRule
from pdd_stream.runtime.disk.workdir import Arrays
from pdd_stream.store.transform import Transform
from pdd_stream.tables.ids import pack_ids, unpack_ids
from pdd_stream.tables.recipe import Recipe

NEWEST_VERSION = 2

_ARRAYS = ("prototypes", "radii", "rows", "held_out", "gains")
_RECORDED = (
    *("feature_names", "index_name", "n_rows", "n_training"),
    *("settings", "stats", "complete", "exact_radii"),
)
_CALIBRATION = ("false_alarm_rate", "kind", "lapsed")
# The keys in a file, which no renaming of an attribute may change.
_KEYS = {
    Features: ("width", "transform", "rolling", "encoding", "novelty"),
    Transform: ("metric", "centre", "divisor"),
    Encoding: ("fill", "flagged", "levels"),
    Novelty: ("watched", "constants", "known", "distance"),
    BallRule: ("k", "theta"),
    BlendRule: ("k", "theta", "doubts", "slack", "neighbours", "ridge", "cost_weight"),
}
_POOLS = {"f": ("floats", np.float64), "i": ("integers", np.int64), "b": ("flags", np.bool_)}


def to_json(value: Any) -> str:
    """Write JSON, taking NumPy's numbers and arrays for Python's."""
    return json.dumps(value, default=lambda number: number.tolist())


def version_for(model: Fitted) -> int:
    """The oldest version whose readers would score the model rightly."""
    plain_ids = model.ids is None or model.ids.dtype.kind not in "TO"
    return 1 if model.rule == "ball" and plain_ids and not model.recipe.changes_values else 2


def arrays_of(model: Fitted) -> tuple[int, Arrays]:
    version, record, calibration = version_for(model), model.record, model.calibration
    metadata = {name: getattr(model, name) for name in ("k", "theta", *_RECORDED, "metric")}
    metadata |= {"ids_dtype": None, "calibration": None}
    arrays = {name: getattr(model, name) for name in _ARRAYS}
    if calibration is not None:
        arrays["calibration_scores"] = calibration.scores
        names = _CALIBRATION + (("contamination", "fixed") if version > 1 else ())
        metadata["calibration"] = {name: getattr(calibration, name) for name in names}
    if record.recipe is not None:
        metadata |= {"recipe": record.recipe.to_json(), "ids_in_utc": record.ids_in_utc}
    if version == 1:
        arrays |= {"centre": model.transform.centre, "divisor": model.transform.divisor}
        if model.ids is not None:
            arrays["ids"], metadata["ids_dtype"] = stored_ids(model.ids), model.ids.dtype.str
    else:
        pools = _Pools()
        metadata["detectors"] = [_described(one, pools) for one in model.detectors]
        arrays |= pools.arrays()
        for name in ("ids", "categories"):
            if (texts := getattr(record, name)) is not None:
                arrays |= {f"{name}_{part}": data for part, data in pack_ids(texts).items()}
    arrays["metadata"] = utf8([to_json(metadata)])
    return version, {name: array for name, array in arrays.items() if array is not None}


def parts_of(version: int, arrays: Arrays) -> dict[str, Any]:
    """The arguments that make the model again."""
    metadata = json.loads(arrays["metadata"][0])
    parts = {name: metadata[name] for name in _RECORDED}
    parts |= {name: arrays.get(name) for name in _ARRAYS}
    if metadata["calibration"]:
        parts["calibration"] = Calibration(arrays["calibration_scores"], **metadata["calibration"])
    if "recipe" in metadata:
        parts |= {"recipe": Recipe.from_json(metadata["recipe"])}
        parts["ids_in_utc"] = metadata["ids_in_utc"]
    if version == 1:
        if (ids := arrays.get("ids")) is not None:
            dtype = np.dtype(metadata["ids_dtype"])
            texts = dtype.kind == "U"
            ids = np.array([text.decode() for text in ids] if texts else ids).astype(dtype)
        transform = Transform(metadata["metric"], arrays.get("centre"), arrays.get("divisor"))
        return parts | {
            "ids": ids,
            "transform": transform,
            **{n: metadata[n] for n in ("k", "theta")},
        }
    for name in ("ids", "categories"):
        packed = {part: arrays.get(f"{name}_{part}") for part in ("type", "data")}
        parts[name] = None if packed["type"] is None else unpack_ids(packed)  # type: ignore[arg-type]
    described = [_restored(one, arrays) for one in metadata["detectors"]]
    ends = np.cumsum([one["prototypes"] for one in described])[:-1]
    shares = (np.split(parts.pop(name), ends) for name in ("prototypes", "radii"))
    return parts | {"detectors": tuple(map(_detector, described, *shares))}


def stored_ids(ids: np.ndarray) -> np.ndarray:
    """Ids of fixed width, in a type that HDF5 has."""
    if ids.dtype.kind == "U":
        return utf8(ids.tolist())
    return ids.astype(np.int64) if ids.dtype.kind in "Mm" else ids


def utf8(texts: list[str]) -> np.ndarray:
    import h5py

    # Fixed-length strings lie in the data set itself, where the checksum covers all of them.
    encoded = [text.encode() for text in texts]
    return np.array(encoded, h5py.string_dtype("utf-8", max([1, *map(len, encoded)])))


class _Pools:
    """Small arrays end to end, so that a thousand detectors need not be ten thousand data sets."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[np.ndarray]] = {kind: [] for kind in _POOLS}
        self._sizes = dict.fromkeys(_POOLS, 0)

    def plain(self, value: Any) -> Any:
        """`value` for JSON, with each array in it replaced by its place in a pool."""
        if type(value) in _KEYS:
            return {key: self.plain(getattr(value, key)) for key in _KEYS[type(value)]}
        if isinstance(value, tuple):
            return [self.plain(one) for one in value]
        if not isinstance(value, np.ndarray):
            return value
        kind = value.dtype.kind
        place = {"pool": _POOLS[kind][0], "start": self._sizes[kind], "shape": value.shape}
        self._pieces[kind].append(value.ravel())
        self._sizes[kind] += value.size
        return place

    def arrays(self) -> Arrays:
        return {
            name: np.concatenate([np.empty(0, dtype), *self._pieces[kind]])
            for kind, (name, dtype) in _POOLS.items()
        }


def _described(detector: Detector, pools: _Pools) -> dict[str, Any]:
    rule, extra = detector.rule, detector.cells[:, detector.features.width :]
    constants = _KEYS[type(rule)]
    return {
        "group": detector.group,
        "unit": detector.unit,
        "prototypes": len(detector),
        "other_cells": pools.plain(extra) if extra.size else None,
        "features": pools.plain(detector.features),
        "rule": {"name": rule.name} | {one: pools.plain(getattr(rule, one)) for one in constants},
    }


def _restored(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, list):
        return tuple(_restored(one, arrays) for one in value)
    if not isinstance(value, dict):
        return value
    if "pool" not in value:
        return {name: _restored(one, arrays) for name, one in value.items()}
    stop = value["start"] + math.prod(value["shape"])
    return arrays[value["pool"]][value["start"] : stop].reshape(value["shape"])


def _detector(described: dict[str, Any], values: np.ndarray, radii: np.ndarray) -> Detector:
    features, rule, extra = described["features"], described["rule"], described["other_cells"]
    for name, kind in (("transform", Transform), ("encoding", Encoding), ("novelty", Novelty)):
        features[name] = features[name] and kind(**features[name])
    return Detector(
        Features(**features),
        RULES[rule.pop("name")](radii=radii, **rule),
        values if extra is None else np.hstack([values, extra]),
        described["group"],
        described["unit"],
    )
