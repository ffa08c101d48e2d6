"""A model as named arrays, which is what its file and its pickle hold.

docs/reference/model-format.md describes the result. Every stored key is spelt out in this module,
so that renaming an attribute cannot change a file. A model is given the oldest format version
whose readers would score it rightly.
"""

import json
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pdd_stream.model.calibration import Calibration, Peaks
from pdd_stream.model.conditions import Conditions
from pdd_stream.model.detector import Detector
from pdd_stream.model.history import Smoothing
from pdd_stream.model.metadata import Metadata
from pdd_stream.model.novelty import Novelty
from pdd_stream.model.preprocessing import Encoding, Preprocessor
from pdd_stream.model.rules import BallRule, BlendRule
from pdd_stream.model.temporal import TemporalRule
from pdd_stream.search.transform import Transform
from pdd_stream.tables.ids import pack_ids, unpack_ids
from pdd_stream.tables.spec import ReadSpec

if TYPE_CHECKING:
    from pdd_stream.model.model import Model

Arrays = dict[str, np.ndarray]
# The arguments of `Model`.
Parts = tuple[tuple[Detector, ...], Calibration | None, Metadata]

NEWEST_VERSION = 3


def _same(*keys: str) -> dict[str, str]:
    return {key: key for key in keys}


# Each of these maps the keys in a file to the attributes that they hold. Only the attributes, on
# the right, may ever change.
_METADATA_ARRAYS = _same("rows", "held_out", "gains")
_METADATA_KEYS = _same("feature_names", "index_name", "n_rows", "n_training")
_METADATA_KEYS |= _same("settings", "stats", "complete", "exact_radii")
_CALIBRATION_KEYS = _same("false_alarm_rate", "kind", "lapsed", "contamination", "fixed")
_PART_KEYS: dict[type, dict[str, str]] = {
    Preprocessor: _same(
        "width",
        "transform",
        "rolling",
        "encoding",
        "novelty",
        "conditions",
        "with_group",
        "clock",
        "smoothing",
    ),
    Smoothing: _same("level_rows", "move_rows", "counters", "max_moves"),
    TemporalRule: {
        **_same("forecast", "usual_moves", "rests", "max_runs", "units"),
        **_same("alone_factor", "alone_weight", "neighbours"),
    },
    Conditions: {
        **_same("columns", "inputs", "low", "high", "knots", "code_features", "levels", "offsets"),
        **_same("sloped", "weights", "trend", "noise", "unknown_errors", "curve_errors"),
    },
    Transform: _same("metric", "centre", "divisor"),
    Encoding: _same("fill", "flagged", "levels"),
    Novelty: _same("watched", "constants", "known", "distance", "tolerated", "ranges"),
    BallRule: _same("k", "theta"),
    BlendRule: {
        **_same("k", "theta"),
        "doubts": "penalties",
        "slack": "residual_axes",
        **_same("neighbours", "ridge", "cost_weight", "nearest_weight"),
        **_same("remoteness", "ceiling", "gaps", "gap_weight"),
    },
}
_RULES: dict[str, type] = {"ball": BallRule, "blend": BlendRule}
# The keys that version 3 added to a detector, with the values that their absence means. They are
# written only where they have another value.
_VERSION_3_DEFAULTS = {"nearest_weight": 0.0, "tolerated": None, "ranges": None}
_VERSION_3_DEFAULTS |= {"conditions": None, "with_group": False}
_VERSION_3_DEFAULTS |= {"clock": None, "smoothing": None}
_VERSION_3_DEFAULTS |= {"remoteness": None, "ceiling": 0.0, "gaps": None, "gap_weight": 0.0}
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


def pack_model(model: "Model") -> tuple[int, Arrays]:
    """Return the format version and the arrays that stand for a model."""
    metadata, calibration = model._metadata, model._calibration
    arrays: dict[str, Any] = {"prototypes": model.prototypes, "radii": model.radii}
    arrays |= _get_attributes(metadata, _METADATA_ARRAYS)
    header = {"k": model.k, "theta": model.theta, **_get_attributes(metadata, _METADATA_KEYS)}
    header |= {"metric": model.metric, "ids_dtype": None, "calibration": None}
    if metadata.spec is not None:
        header |= {"recipe": metadata.spec.to_json(), "ids_in_utc": metadata.ids_in_utc}
    if model.rule == "ball":
        # Programs that score without this library look for these here, in every version.
        arrays |= {"centre": model._transform.centre, "divisor": model._transform.divisor}

    has_fixed_ids = model.ids is None or model.ids.dtype.kind not in "TO"
    if model.rule == "ball" and has_fixed_ids and not model._spec.changes_values:
        version = 1
        if model.ids is not None:
            arrays["ids"], header["ids_dtype"] = to_fixed_ids(model.ids), model.ids.dtype.str
    else:
        packer = _DetectorPacker()
        header["detectors"] = [packer.pack(detector) for detector in model._detectors]
        version = packer.version
        arrays |= packer.pools()
        for name, texts in (("ids", metadata.ids), ("categories", metadata.categories)):
            if texts is not None:
                arrays |= {f"{name}_{part}": data for part, data in pack_ids(texts).items()}

    if set(header.get("recipe", ())) - _VERSION_2_RECIPE_KEYS:
        version = 3
    if calibration is not None:
        arrays["calibration_scores"] = calibration.scores
        version, header["calibration"] = _pack_calibration(calibration, model.theta, version)
        if calibration.peaks is not None:
            arrays["calibration_peaks"], header["peak_rows"] = calibration.peaks
    arrays["metadata"] = to_fixed_text([to_json(header)])
    return version, {name: array for name, array in arrays.items() if array is not None}


def unpack_model(version: int, arrays: Arrays) -> Parts:
    """Undo `pack_model`. Damaged arrays raise one of Python's ordinary errors."""
    header = json.loads(arrays["metadata"][0])
    fields = {name: header[key] for key, name in _METADATA_KEYS.items()}
    fields |= {name: arrays.get(key) for key, name in _METADATA_ARRAYS.items()}
    if "recipe" in header:
        fields |= {"spec": ReadSpec.from_json(header["recipe"]), "ids_in_utc": header["ids_in_utc"]}

    prototypes, radii = arrays["prototypes"], arrays["radii"]
    if "detectors" in header:
        ends = np.cumsum([stored["prototypes"] for stored in header["detectors"]])[:-1]
        stored_detectors = _read_pools(header["detectors"], arrays)
        own_rows = np.split(prototypes, ends), np.split(radii, ends)
        detectors = tuple(map(_unpack_detector, stored_detectors, *own_rows))
        for name in ("ids", "categories"):
            fields[name] = None
            if f"{name}_type" in arrays:
                packed = {part: arrays[f"{name}_{part}"] for part in ("type", "data")}
                fields[name] = unpack_ids(packed)
    else:
        transform = Transform(header["metric"], arrays.get("centre"), arrays.get("divisor"))
        detectors = (Detector.of_balls(prototypes, radii, header["k"], header["theta"], transform),)
        fields["ids"] = _from_fixed_ids(arrays["ids"], header) if "ids" in arrays else None

    calibration = None
    if header["calibration"]:
        options = {_CALIBRATION_KEYS[key]: value for key, value in header["calibration"].items()}
        if "peak_rows" in header:
            options["peaks"] = Peaks(arrays["calibration_peaks"], header["peak_rows"])
        calibration = Calibration(arrays["calibration_scores"], **options)
        if version < 3:
            calibration = _raise_to_theta(calibration, header["theta"])
    return detectors, calibration, Metadata(**fields)


def unpack_first_pickle(state: dict[str, Any]) -> Parts:
    """Read a pickle of the first release, which held the attributes of a model themselves."""
    names = ("prototypes", "radii", "k", "theta", "transform")
    detector = Detector.of_balls(*(state[name] for name in names))
    keys = _METADATA_KEYS | _METADATA_ARRAYS | _same("ids")
    metadata = Metadata(**{name: state[key] for key, name in keys.items()})
    calibration = state["calibration"] and _raise_to_theta(state["calibration"], state["theta"])
    return (detector,), calibration, metadata


def _get_attributes(part: object, keys: dict[str, str]) -> dict[str, Any]:
    return {key: getattr(part, name) for key, name in keys.items()}


def _from_fixed_ids(ids: np.ndarray, header: dict[str, Any]) -> np.ndarray:
    dtype = np.dtype(header["ids_dtype"])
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
        self._arrays: dict[str, list[np.ndarray]] = {kind: [] for kind in _POOLS}
        self._sizes = dict.fromkeys(_POOLS, 0)

    def pack(self, detector: Detector) -> dict[str, Any]:
        """Return all of a detector but its radii and the numeric columns of its prototypes."""
        other_features = detector.raw[:, detector.preprocessor.width :]
        return {
            "group": detector.group,
            "unit": detector.unit,
            "prototypes": len(detector),
            "other_cells": self._pack_value(other_features) if other_features.size else None,
            "features": self._pack_value(detector.preprocessor),
            "rule": {"name": detector.rule.name, **self._pack_value(detector.rule)},
        } | ({"temporal": self._pack_value(detector.temporal)} if detector.temporal else {})

    def pools(self) -> Arrays:
        return {
            name: np.concatenate([np.empty(0, dtype), *self._arrays[kind]])
            for kind, (name, dtype) in _POOLS.items()
        }

    def _pack_value(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return [self._pack_value(item) for item in value]
        if isinstance(value, np.ndarray):
            kind = value.dtype.kind
            place = {"pool": _POOLS[kind][0], "start": self._sizes[kind], "shape": value.shape}
            self._arrays[kind].append(value.ravel())
            self._sizes[kind] += value.size
            return place
        if type(value) not in _PART_KEYS:
            return value
        attributes = _get_attributes(value, _PART_KEYS[type(value)])
        stored = {key: self._pack_value(attribute) for key, attribute in attributes.items()}
        for key in _VERSION_3_DEFAULTS.keys() & stored.keys():
            if stored[key] == _VERSION_3_DEFAULTS[key]:
                del stored[key]
            else:
                self.version = 3
        return stored


def _read_pools(value: Any, arrays: Arrays) -> Any:
    """Return some JSON with each place in a pool replaced by its array, and lists as tuples."""
    if isinstance(value, list):
        return tuple(_read_pools(item, arrays) for item in value)
    if not isinstance(value, dict):
        return value
    if "pool" not in value:
        return {key: _read_pools(item, arrays) for key, item in value.items()}
    stop = value["start"] + math.prod(value["shape"])
    return arrays[value["pool"]][value["start"] : stop].reshape(value["shape"])


def _unpack_part(kind: type, stored: dict[str, Any] | None, **others: Any) -> Any:
    if stored is None:
        return None
    stored = _VERSION_3_DEFAULTS | stored
    return kind(**{name: stored[key] for key, name in _PART_KEYS[kind].items()}, **others)


def _unpack_detector(stored: dict[str, Any], values: np.ndarray, radii: np.ndarray) -> Detector:
    features, rule, other_features = stored["features"], stored["rule"], stored["other_cells"]
    kinds = {"transform": Transform, "encoding": Encoding, "novelty": Novelty}
    for key, kind in (kinds | {"conditions": Conditions, "smoothing": Smoothing}).items():
        features[key] = _unpack_part(kind, features.get(key))
    return Detector(
        _unpack_part(Preprocessor, features),
        _unpack_part(_RULES[rule["name"]], rule, radii=radii),
        values if other_features is None else np.hstack([values, other_features]),
        stored["group"],
        stored["unit"],
        _unpack_part(TemporalRule, stored.get("temporal")),
    )
