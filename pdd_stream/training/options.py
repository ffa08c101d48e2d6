"""The options that shape a model, each checked in one place for every verb and estimator."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral, Real
from typing import Any, Self, cast

import numpy as np

from pdd_stream.model.calibration import check_rate
from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.parameters import (
    DEFAULT_RATE,
    FIT_METRICS,
    HOLD_OUTS,
    SCALES,
    flag,
    number_in,
    one_of,
    whole_number,
)
from pdd_stream.search.transform import Transform, check_metric, skip_zero_rows
from pdd_stream.tables import TableReader

MAX_ROLLING = 10_000


@dataclass(frozen=True, kw_only=True)
class Options:
    """What every verb takes. `calibration` is one of `HOLD_OUTS`, or "separate"."""

    false_alarm_rate: float | None = None
    max_prototypes: Any = None
    calibration: str = "auto"
    metric: str = "euclidean"
    scale: str | None = "auto"
    seed: int = 0

    # Only `FitOptions` makes fields of these, but the shared steps may ask for them.
    temporal = cast(bool | str, False)
    conditions = cast(tuple[str | int, ...] | None, None)

    def __post_init__(self) -> None:
        vars(self).update({name: _CHECKS[name](value) for name, value in vars(self).items()})

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Take the options that belong here from a model's settings or an estimator's."""
        names = [field.name for field in fields(cls)]
        return cls(**{name: settings[name] for name in names if name in settings})

    @property
    def rate(self) -> float:
        return self.false_alarm_rate or DEFAULT_RATE

    @property
    def scaling(self) -> str | None:
        """The scale to fit. Directions are compared as they are, unless the user says otherwise."""
        return None if (self.scale, self.metric) == ("auto", "angular") else self.scale

    @property
    def point_metric(self) -> str:
        """The distance between points. Under the angular metric they have unit length already."""
        return "euclidean" if self.metric == "angular" else self.metric

    @property
    def unfitted_transform(self) -> Transform:
        """A transform of the kind that will be fitted."""
        return Transform(self.metric, *(2 * [np.ones(1)] if self.scaling else []))

    def select_rows(self, table: TableReader) -> TableReader:
        """Return the table without any rows to skip for having no direction."""
        if self.metric == "angular" and not table.width:
            raise InputError("The angular metric needs numeric columns; choose the euclidean one.")
        return skip_zero_rows(table, self.unfitted_transform)

    def count_prototypes(self, n_rows: int) -> int | None:
        """Return `max_prototypes` as a count, for so many training rows."""
        return None if self.max_prototypes is None else count_for(self.max_prototypes, n_rows)


@dataclass(frozen=True, kw_only=True)
class CondenseOptions(Options):
    """The options of `condense`, beside those of the cover."""

    scale: str | None = "default"
    k: int | None = None
    theta: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.scale, str) and self.scale == "default":
            # Whoever gives a distance means it in their own units.
            vars(self)["scale"] = "auto" if self.theta is None else None
        super().__post_init__()
        unset = {"false_alarm_rate": None, "max_prototypes": None, "calibration": "auto"}
        for name, default in unset.items():
            if self.theta is not None and getattr(self, name) != default:
                raise InputError(
                    f"theta and {name} cannot both be given; they exclude each other, because "
                    "theta already fixes the model's size and threshold, so leave one out."
                )


@dataclass(frozen=True, kw_only=True)
class FitOptions(Options):
    """The options of `fit`."""

    contamination: float = 0.0
    rolling: int | None = None
    per_group: bool = False
    temporal: bool | str = False
    conditions: tuple[str | int, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.metric not in FIT_METRICS:
            raise InputError(
                f"fit blends rows, which takes the metric euclidean or angular, not "
                f"{self.metric!r}; condense has the others."
            )
        if self.temporal is True and not (self.metric == "euclidean" and self.scale):
            raise InputError("temporal=True needs the euclidean metric and a scale.")
        if self.conditions and self.metric == "angular":
            raise InputError("conditions need the euclidean metric, since residuals have no angle.")
        if self.rate + self.contamination >= 1:
            raise InputError("false_alarm_rate and contamination must add up to less than 1.")


def check_size(name: str, value: object) -> float:
    """Return a count as an int, or a share below 1 as a float."""
    if isinstance(value, Real) and not isinstance(value, bool):
        if isinstance(value, Integral) and int(value) >= 1:
            return int(value)
        if 0 < float(value) < 1:
            return float(value)
    raise InputError(
        f"{name} must be a whole number of at least 1, or a share below 1, not {value!r}."
    )


def count_for(size: float, rows: int) -> int:
    """Return how many of `rows` a checked size stands for."""
    return int(size) if size >= 1 else max(math.floor(round(size * rows, 6)), 1)


def _check_rolling(value: object) -> int:
    rows = whole_number("rolling", value, 2)
    if rows > MAX_ROLLING:
        raise InputError(f"rolling may be at most {MAX_ROLLING:,} rows, not {rows:,}.")
    return rows


def _check_temporal(value: object) -> bool | str:
    if not (isinstance(value, bool | np.bool_) or (isinstance(value, str) and value == "auto")):
        raise InputError(f"temporal must be 'auto', True or False, not {value!r}.")
    return value if isinstance(value, str) else bool(value)


def _check_conditions(value: Any) -> tuple[str | int, ...] | None:
    names = list(value) if np.iterable(value) and not isinstance(value, str) else [value]
    if any(isinstance(name, bool) or not isinstance(name, str | Integral) for name in names):
        raise InputError(f"conditions must be the names or numbers of columns, not {value!r}.")
    return tuple(str(name) if isinstance(name, str) else int(name) for name in names) or None


def _allow_none(check: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else check(value)


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "k": _allow_none(partial(whole_number, "k")),
    "theta": _allow_none(partial(number_in, "theta", interval="[0, inf)")),
    "false_alarm_rate": _allow_none(check_rate),
    "max_prototypes": _allow_none(partial(check_size, "max_prototypes")),
    "contamination": partial(number_in, "contamination", interval="[0, 0.5)"),
    # Anything but a way to hold rows out is taken for rows to calibrate on.
    "calibration": lambda way: way if isinstance(way, str) and way in HOLD_OUTS else "separate",
    "metric": check_metric,
    "scale": _allow_none(partial(one_of, "scale", choices=SCALES)),
    "rolling": _allow_none(_check_rolling),
    "per_group": partial(flag, "per_group"),
    "temporal": _check_temporal,
    "conditions": _allow_none(_check_conditions),
    "seed": partial(whole_number, "seed", minimum=0),
}
