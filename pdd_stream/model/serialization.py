"""A model as named arrays, which is what its file and its pickle hold.

docs/reference/model-format.md describes the result. Every stored key is spelt out in this module,
so that renaming an attribute cannot change a file. A model is given the oldest format version
whose readers would score it rightly.
"""

import json
import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pdd_stream.model.calibration import Calibration, Peaks
from pdd_stream.model.conditions import Conditions
from pdd_stream.model.detector import Detector
from pdd_stream.model.features import Smoothing
from pdd_stream.model.fitted import Fitted
from pdd_stream.model.novelty import Novelty
from pdd_stream.model.preprocessing import Encoding, Preprocessor
from pdd_stream.model.rules import BallRule, BlendRule
from pdd_stream.model.temporal import TemporalRule
from pdd_stream.search.transform import Transform
from pdd_stream.tables.ids import pack_ids, unpack_ids
from pdd_stream.tables.spec import ReadSpec

Arrays = dict[str, np.ndarray]

NEWEST_VERSION = 3

# The keys in a file, which may never change. Each holds the attribute of its name, unless
# `_ATTRIBUTES` has another.
_ATTRIBUTES = {"doubts": "penalties", "slack": "residual_axes"}
_MODEL_ARRAYS = "rows held_out gains"
_MODEL_KEYS = "feature_names index_name n_rows n_training settings stats complete exact_radii"
_CALIBRATION_KEYS = "false_alarm_rate kind lapsed contamination fixed"
# Each part of a detector, by its key or by the name of its rule, with its class and its own keys.
_PARTS: dict[str, tuple[type, str]] = {
    "features": (
        Preprocessor,
        "width transform rolling encoding novelty conditions with_group clock smoothing",
    ),
    "transform": (Transform, "metric centre divisor"),
    "encoding": (Encoding, "fill flagged levels"),
    "novelty": (Novelty, "watched constants known distance tolerated ranges"),
    "conditions": (
        Conditions,
        "columns inputs low high knots code_features levels offsets sloped weights trend noise "
        "unknown_errors curve_errors",
    ),
    "smoothing": (Smoothing, "level_rows move_rows counters max_moves"),
    "temporal": (
        TemporalRule,
        "forecast usual_moves rests max_runs units alone_factor alone_weight neighbours",
    ),
    "ball": (BallRule, "k theta"),
    "blend": (
        BlendRule,
        "k theta doubts slack neighbours ridge cost_weight nearest_weight remoteness ceiling gaps "
        "gap_weight",
    ),
}
# The keys that version 3 added to those parts, with the values that their absence means. They are
# written only where they have another value.
_VERSION_3_DEFAULTS = {
    **dict.fromkeys(("tolerated", "ranges", "conditions", "clock", "smoothing"), None),
    **dict.fromkeys(("remoteness", "gaps"), None),
    **dict.fromkeys(("nearest_weight", "ceiling", "gap_weight"), 0.0),
    "with_group": False,
}
# Earlier releases refuse a stored `ReadSpec` that has any other key as damaged.
_VERSION_2_RECIPE_KEYS = {
    *("columns", "categories", "index", "group", "left_out", "blank", "file_width"),
    *("category_slots", "mixed", "na_values", "channel_axis", "map_axes", "text_options"),
    *("guesses", "ids_dtype"),
}
# The data sets in which the small arrays of all detectors lie, by the kind of their type.
_POOLS = {"f": ("floats", np.float64), "i": ("integers", np.int64), "b": ("flags", np.bool_)}


def to_json(value: Any) -> str:
    """Write JSON, taking NumPy's numbers and arrays for Python's."""
    return json.dumps(value, default=lambda number: number.tolist())


def to_fixed_text(texts: list[str]) -> np.ndarray:
    """Return UTF-8 of fixed length, which lies in the data set itself, under its checksum."""
    import h5py

    encoded = [text.encode() for text in texts]
    return np.array(encoded, h5py.string_dtype("utf-8", max([1, *map(len, encoded)])))


def to_fixed_ids(ids: np.ndarray) -> np.ndarray:
    """Return ids of fixed width in a type that HDF5 has."""
    if ids.dtype.kind == "U":
        return to_fixed_text(ids.tolist())
    return ids.astype(np.int64) if ids.dtype.kind in "Mm" else ids


def pack_model(fitted: Fitted) -> tuple[int, Arrays]:
    """Return the format version and the arrays that stand for a model."""
    arrays = _get_attributes(fitted, f"prototypes radii {_MODEL_ARRAYS}")
    header = _get_attributes(fitted, f"k theta {_MODEL_KEYS} metric")
    header |= {"ids_dtype": None, "calibration": None}
    if fitted.stored_spec is not None:
        header |= {"recipe": fitted.stored_spec.to_json(), "ids_in_utc": fitted.ids_in_utc}
    if fitted.rule == "ball":
        # Programs that score without this library look for these here, in every version.
        arrays |= _get_attributes(fitted.transform, "centre divisor")

    has_fixed_ids = fitted.ids is None or fitted.ids.dtype.kind not in "TO"
    if fitted.rule == "ball" and has_fixed_ids and not fitted.spec.changes_values:
        version = 1
        if fitted.ids is not None:
            arrays["ids"], header["ids_dtype"] = to_fixed_ids(fitted.ids), fitted.ids.dtype.str
    else:
        packer = _DetectorPacker()
        header["detectors"] = [packer.pack(detector) for detector in fitted.detectors]
        version = packer.version
        arrays |= packer.pools()
        for key, texts in _get_attributes(fitted, "ids categories").items():
            if texts is not None:
                arrays |= {f"{key}_{part}": data for part, data in pack_ids(texts).items()}

    if set(header.get("recipe", ())) - _VERSION_2_RECIPE_KEYS:
        version = 3
    calibration = fitted.calibration
    if calibration is not None:
        arrays["calibration_scores"] = calibration.scores
        version, header["calibration"] = _pack_calibration(calibration, fitted.theta, version)
        if calibration.peaks is not None:
            arrays["calibration_peaks"], header["peak_rows"] = calibration.peaks
    arrays["metadata"] = to_fixed_text([to_json(header)])
    return version, {name: array for name, array in arrays.items() if array is not None}


def unpack_model(version: int, arrays: Arrays) -> Fitted:
    """Undo `pack_model`. Damaged arrays raise one of Python's ordinary errors."""
    header = json.loads(arrays["metadata"][0])
    stored = {key: header[key] for key in _MODEL_KEYS.split()}
    stored |= {key: arrays.get(key) for key in _MODEL_ARRAYS.split()}
    fields = _name_attributes(stored)
    if "recipe" in header:
        fields["stored_spec"] = ReadSpec.from_json(header["recipe"])
        fields["ids_in_utc"] = header["ids_in_utc"]

    prototypes, radii = arrays["prototypes"], arrays["radii"]
    if "detectors" in header:
        ends = np.cumsum([detector["prototypes"] for detector in header["detectors"]])[:-1]
        parts = header["detectors"], np.split(prototypes, ends), np.split(radii, ends)
        detectors = tuple(map(partial(_unpack_detector, arrays), *parts))
        for key in ("ids", "categories"):
            if f"{key}_type" in arrays:
                fields[key] = unpack_ids(
                    {part: arrays[f"{key}_{part}"] for part in ("type", "data")}
                )
    else:
        transform = Transform(header["metric"], arrays.get("centre"), arrays.get("divisor"))
        detectors = (Detector.of_balls(prototypes, radii, header["k"], header["theta"], transform),)
        if "ids" in arrays:
            fields["ids"] = _from_fixed_ids(arrays["ids"], np.dtype(header["ids_dtype"]))

    if header["calibration"]:
        options = _name_attributes(header["calibration"])
        if "peak_rows" in header:
            options["peaks"] = Peaks(arrays["calibration_peaks"], header["peak_rows"])
        calibration = Calibration(arrays["calibration_scores"], **options)
        is_old = version < 3
        fields["calibration"] = (
            _raise_to_theta(calibration, header["theta"]) if is_old else calibration
        )
    return Fitted(detectors=detectors, **fields)


def unpack_first_pickle(state: dict[str, Any]) -> Fitted:
    """Read a pickle of the first release, which held the attributes of a model themselves."""
    balls = (state[key] for key in ("prototypes", "radii", "k", "theta", "transform"))
    stored = {key: state[key] for key in f"{_MODEL_KEYS} {_MODEL_ARRAYS} ids".split()}
    calibration = state["calibration"] and _raise_to_theta(state["calibration"], state["theta"])
    detectors = (Detector.of_balls(*balls),)
    return Fitted(detectors=detectors, calibration=calibration, **_name_attributes(stored))


def _get_attributes(part: object, keys: str) -> dict[str, Any]:
    return {key: getattr(part, _ATTRIBUTES.get(key, key)) for key in keys.split()}


def _name_attributes(stored: dict[str, Any]) -> dict[str, Any]:
    return {_ATTRIBUTES.get(key, key): value for key, value in stored.items()}


def _from_fixed_ids(ids: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.array([text.decode() for text in ids] if dtype.kind == "U" else ids).astype(dtype)


def _raise_to_theta(calibration: Calibration, theta: float) -> Calibration:
    """Return a calibration as versions 1 and 2 mean it: its scores never set less than theta."""
    if calibration.fixed is None and calibration.threshold() < theta:
        return replace(calibration, fixed=theta)
    return calibration


def _pack_calibration(
    calibration: Calibration, theta: float, version: int
) -> tuple[int, dict[str, Any]]:
    """Return the oldest version, from `version` on, that holds the calibration, and its keys."""
    stored = _get_attributes(calibration, _CALIBRATION_KEYS)
    if _raise_to_theta(calibration, theta) is not calibration:
        return 3, stored
    if version > 1:
        return version, stored
    # Version 1 lacks two keys, and so holds only what its readers would arrive at without them.
    as_read = _raise_to_theta(replace(calibration, fixed=None), theta)
    if as_read.fixed != calibration.fixed or calibration.contamination:
        return 3, stored
    del stored["contamination"], stored["fixed"]
    return 1, stored


class _DetectorPacker:
    """Turns detectors into JSON, and notes the format `version` that they need.

    Their arrays are laid end to end in three pools, so that a thousand detectors need not be ten
    thousand data sets.
    """

    def __init__(self) -> None:
        self.version = 2
        self._pools = {name: bytearray() for name, _ in _POOLS.values()}

    def pack(self, detector: Detector) -> dict[str, Any]:
        """Return all of a detector but its radii and the numeric columns of its prototypes."""
        other_cells, rule = detector.raw[:, detector.preprocessor.width :], detector.rule
        stored = {
            "group": detector.group,
            "unit": detector.unit,
            "prototypes": len(detector),
            "other_cells": self._pack("other_cells", other_cells) if other_cells.size else None,
            "features": self._pack("features", detector.preprocessor),
            "rule": {"name": rule.name, **self._pack(rule.name, rule)},
        }
        if detector.temporal:
            stored["temporal"] = self._pack("temporal", detector.temporal)
        return stored

    def pools(self) -> Arrays:
        return {name: np.frombuffer(self._pools[name], dtype) for name, dtype in _POOLS.values()}

    def _pack(self, key: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return [self._pack(key, item) for item in value]
        if isinstance(value, np.ndarray):
            name, dtype = _POOLS[value.dtype.kind]
            start = len(self._pools[name]) // np.dtype(dtype).itemsize
            self._pools[name] += value.astype(dtype).tobytes()
            return {"pool": name, "start": start, "shape": value.shape}
        if value is None or key not in _PARTS:
            return value
        attributes = _get_attributes(value, _PARTS[key][1])
        stored = {name: self._pack(name, attribute) for name, attribute in attributes.items()}
        for name in _VERSION_3_DEFAULTS.keys() & stored.keys():
            if stored[name] == _VERSION_3_DEFAULTS[name]:
                del stored[name]
            else:
                self.version = 3
        return stored


def _unpack_detector(
    arrays: Arrays, stored: dict[str, Any], values: np.ndarray, radii: np.ndarray
) -> Detector:
    """Undo `_DetectorPacker.pack`. The pools are among `arrays`."""

    def unpack(key: str, value: Any, **others: Any) -> Any:
        if isinstance(value, list):
            return tuple(unpack(key, item) for item in value)
        if not isinstance(value, dict):
            return value
        if "pool" in value:
            stop = value["start"] + math.prod(value["shape"])
            return arrays[value["pool"]][value["start"] : stop].reshape(value["shape"])
        (kind, keys), value = _PARTS[key], _VERSION_3_DEFAULTS | value
        fields = {name: unpack(name, value[name]) for name in keys.split()}
        return kind(**_name_attributes(fields), **others)

    other_cells = unpack("other_cells", stored["other_cells"])
    return Detector(
        unpack("features", stored["features"]),
        unpack(stored["rule"]["name"], stored["rule"], radii=radii),
        values if other_cells is None else np.hstack([values, other_cells]),
        stored["group"],
        stored["unit"],
        unpack("temporal", stored.get("temporal")),
    )
