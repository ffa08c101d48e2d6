"""A model's parts, and the facts that follow from them. `Model` adds what users do with it."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from pdd_stream.features import Features
from pdd_stream.model.calibration import Calibration
from pdd_stream.model.detector import Detector
from pdd_stream.model.record import Record
from pdd_stream.rules import BallRule
from pdd_stream.runtime.arrays import unshared
from pdd_stream.runtime.errors import InputError
from pdd_stream.store.transform import Transform
from pdd_stream.tables.recipe import Recipe

_RECORDED = [one.name for one in fields(Record)]


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Fitted:
    """The first detector serves every row whose group has none of its own among the others.

    Prototypes are numbered through the detectors in order. A field of the record, or of a single
    detector, may be given by its own name, which is how format 1 and its pickles hold them.
    """

    detectors: tuple[Detector, ...]
    calibration: Calibration | None
    record: Record

    def __init__(
        self,
        *,
        detectors: tuple[Detector, ...] = (),
        calibration: Calibration | None = None,
        record: Record | None = None,
        **named: Any,
    ) -> None:
        recorded = {name: named.pop(name) for name in _RECORDED if name in named}
        record = Record(**recorded) if record is None else replace(record, **recorded)
        if named:
            detectors = (_changed(detectors, **named) if detectors else _ball(**named),)
        firsts = np.cumsum([0, *map(len, detectors)])
        if {len(one) for one in (record.rows, record.ids) if one is not None} != {firsts[-1]}:
            raise InputError("A model needs a matrix of prototypes, each with one radius and row.")
        theta = detectors[0].rule.theta
        # An empty model scores inf, and must go on rejecting everything.
        threshold = calibration.threshold(theta) if calibration and firsts[-1] else theta
        vars(self).update(detectors=tuple(detectors), calibration=calibration, record=record)
        vars(self).update(_firsts=firsts, _threshold=threshold)

    def changed(self, **parts: Any) -> Self:
        """A copy with other parts, or other fields of them."""
        return replace(self, **parts)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    @property
    def firsts(self) -> np.ndarray:
        """The number of each detector's first prototype, and then of all."""
        return vars(self)["_firsts"]

    @property
    def threshold(self) -> float:
        """The largest score that is accepted: theta, unless calibration raised it."""
        return vars(self)["_threshold"]

    @property
    def prototypes(self) -> np.ndarray:
        return self._joined("_prototypes", [one.cells for one in self.detectors], self.width)

    @property
    def cells(self) -> np.ndarray:
        """The prototypes with their rolling columns and the codes of their categories."""
        return self._joined("_cells", [one.cells for one in self.detectors], None)

    @property
    def radii(self) -> np.ndarray:
        return self._joined("_radii", [one.rule.radii for one in self.detectors], None)

    @property
    def groups(self) -> list[str] | None:
        """The groups that have a detector of their own; None unless fitted `per_group`."""
        own = [one.group for one in self.detectors if one.group is not None]
        return own if own or self.record.per_group else None

    @property
    def recipe(self) -> Recipe:
        if (recipe := self.record.recipe or vars(self).get("_recipe")) is None:
            ids = None if self.ids is None else self.ids.dtype
            recipe = Recipe.of_release(self.feature_names, self.width, self.index_name, ids)
            vars(self)["_recipe"] = recipe
        return recipe

    @property
    def category_names(self) -> list[str]:
        return [_name(label) for label in self.recipe.categories]

    @property
    def column_names(self) -> list[str]:
        """The numbers and then the categories. An unnamed one goes by its place in the file."""
        numbers = self.feature_names or [_name(label) for label in self.recipe.columns]
        return numbers + self.category_names

    @property
    def group_name(self) -> str | None:
        return None if self.recipe.group is None else str(self.recipe.group)

    @property
    def false_alarm_rate(self) -> float | None:
        """The rate that the threshold was set for; None if uncalibrated, or if that has lapsed."""
        calibration = self.calibration
        return None if calibration is None or calibration.lapsed else calibration.false_alarm_rate

    @property
    def false_alarm_interval(self) -> tuple[float, float] | None:
        """A 95% interval for this model's own rate, or None when `false_alarm_rate` is None."""
        calibration = self.calibration
        if calibration is None or calibration.lapsed:
            return None
        return calibration.interval(self.theta)

    @property
    def features(self) -> Features:
        """Those of the first detector. All agree in their cells."""
        return self.detectors[0].features

    rule = property(lambda self: self.detectors[0].rule.name)
    k = property(lambda self: self.detectors[0].rule.k)
    theta = property(lambda self: self.detectors[0].rule.theta)
    width = property(lambda self: self.features.width)
    transform = property(lambda self: self.features.transform)
    metric = property(lambda self: self.transform.metric)
    rows = property(lambda self: self.record.rows)
    ids = property(lambda self: self.record.ids)
    gains = property(lambda self: self.record.gains)
    feature_names = property(lambda self: self.record.feature_names)
    index_name = property(lambda self: self.record.index_name)
    n_rows = property(lambda self: self.record.n_rows)
    n_training = property(lambda self: self.record.n_training)
    held_out = property(lambda self: self.record.held_out)
    settings = property(lambda self: self.record.settings)
    stats = property(lambda self: self.record.stats)
    complete = property(lambda self: self.record.complete)
    exact_radii = property(lambda self: self.record.exact_radii)

    def label(self, score: np.ndarray) -> np.ndarray:
        """+1 for an accepted score, -1 for a rejected one, and 0 for NaN."""
        threshold = self.threshold
        return (score <= threshold).view(np.int8) - (score > threshold).view(np.int8)

    def detector_of(self, prototypes: np.ndarray) -> np.ndarray:
        """The number of each prototype's detector; -1 for -1."""
        return np.searchsorted(self.firsts[:-1], prototypes, side="right") - 1

    def detector_for(self, group: str | None) -> int:
        if "_by_group" not in vars(self):
            vars(self)["_by_group"] = {one.group: at for at, one in enumerate(self.detectors)}
        return vars(self)["_by_group"].get(group, 0)

    def _joined(self, name: str, arrays: list[np.ndarray], width: int | None) -> np.ndarray:
        if len(arrays) == 1 and width in (None, arrays[0].shape[-1]):
            return arrays[0]
        if name not in vars(self):
            vars(self)[name] = unshared(np.concatenate([one[..., :width] for one in arrays]))
        return vars(self)[name]


def _name(label: str | int) -> str:
    return label if isinstance(label, str) else f"column {label}"


def _ball(prototypes: Any, transform: Transform, **rule: Any) -> Detector:
    return Detector(Features(np.shape(prototypes)[-1], transform), BallRule(**rule), prototypes)


def _changed(
    detectors: tuple[Detector, ...],
    prototypes: Any = None,
    transform: Transform | None = None,
    **rule: Any,
) -> Detector:
    (detector,) = detectors
    features = replace(detector.features, transform=transform or detector.features.transform)
    if prototypes is not None and features.encoding is None:
        features = replace(features, width=np.shape(prototypes)[-1])
    cells = detector.cells if prototypes is None else prototypes
    return replace(detector, features=features, rule=replace(detector.rule, **rule), cells=cells)
