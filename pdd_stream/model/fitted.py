"""What a model consists of. The library works on a `Fitted`, and users see it as a `Model`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pdd_stream.model.calibration import Calibration
from pdd_stream.model.detector import Detector
from pdd_stream.model.history import RawFeatureReader
from pdd_stream.model.preprocessing import Preprocessor
from pdd_stream.runtime.arrays import group_rows, unshared
from pdd_stream.runtime.errors import InputError
from pdd_stream.search.transform import Transform, skip_zero_rows
from pdd_stream.tables import TableReader, as_table
from pdd_stream.tables.ids import factorize
from pdd_stream.tables.spec import ReadSpec

if TYPE_CHECKING:
    from pdd_stream.model.model import Model


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Fitted:
    """Detectors, their calibration, and the facts about their training.

    It never changes; `dataclasses.replace` makes a variant. The attributes that users see too are
    described in `Model`.

    Attributes:
        detectors: the first serves every row whose group has none of its own among the others.
            Prototypes are numbered through them in order.
        categories: (prototypes, categories), the prototypes' categories as text, or None.
        ids_in_utc: whether `ids` are times that had a zone, and were converted to UTC.
        stored_spec: how the training table was read. It is None in the first release's models,
            which recorded only the names. Use `spec`, which every model has.
    """

    detectors: tuple[Detector, ...]
    calibration: Calibration | None = None
    rows: np.ndarray
    ids: np.ndarray | None = None
    gains: np.ndarray | None = None
    categories: np.ndarray | None = None
    feature_names: list[str] | None = None
    index_name: str | None = None
    ids_in_utc: bool = False
    stored_spec: ReadSpec | None = None
    n_rows: int
    n_training: int
    held_out: np.ndarray = field(default_factory=lambda: np.empty(0))
    settings: dict[str, Any] = field(default_factory=dict)
    stats: dict[str, Any] = field(default_factory=dict)
    complete: bool = True
    exact_radii: bool = True

    def __post_init__(self) -> None:
        names = self.feature_names
        vars(self).update(
            detectors=tuple(self.detectors),
            rows=unshared(self.rows, np.int64),
            ids=None if self.ids is None else unshared(self.ids),
            gains=None if self.gains is None else unshared(self.gains, np.float64),
            held_out=unshared(np.reshape(self.held_out, (-1, 2)), np.int64),
            feature_names=None if names is None else [str(name) for name in names],
            n_rows=int(self.n_rows),
            n_training=int(self.n_training),
        )
        if any(len(array) != len(self) for array in (self.rows, self.ids) if array is not None):
            raise InputError("A model needs a matrix of prototypes, each with one radius and row.")

    @classmethod
    def of_table(cls, table: TableReader, **fields: Any) -> Self:
        """Make a model that reads new data as `table` was read. `fields` are all the others."""
        reading: dict[str, Any] = {
            "feature_names": table.feature_names,
            "index_name": table.index_name,
            "ids_in_utc": table.times_in_utc,
            "stored_spec": table.spec,
        }
        return cls(**reading | fields)

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __getattr__(self, name: str) -> Any:  # moved
        if name[0] != "_" or name[1] == "_":
            raise AttributeError(name)
        return self if name == "_metadata" else getattr(self, name[1:])

    # Reading a table.

    @cached_property
    def spec(self) -> ReadSpec:
        ids_dtype = None if self.ids is None else self.ids.dtype
        return self.stored_spec or ReadSpec.of_names(
            self.feature_names, self.width, self.index_name, ids_dtype
        )

    def open(self, data: Any, **options: Any) -> TableReader:
        """Open `data` as the training data was read, except where `options` say otherwise."""
        return skip_zero_rows(as_table(data, like=self.spec, **options), self.transform)

    def new_reader(self, memory: float = math.inf) -> RawFeatureReader:
        """Return a reader of the model's raw features that has seen no row."""
        return RawFeatureReader(self.preprocessor.history, memory, self.preprocessor.with_group)

    @property
    def column_names(self) -> list[str]:
        """The names of the numeric columns and then of the categories, even if they had none."""
        return (self.feature_names or _name_columns(self.spec.columns)) + self.category_names

    @property
    def category_names(self) -> list[str]:
        return _name_columns(self.spec.categories)

    @property
    def group_name(self) -> str | None:
        return None if self.spec.group is None else str(self.spec.group)

    # The kind of model, which the first detector shows.

    @property
    def preprocessor(self) -> Preprocessor:
        """The first detector's. The others have the same raw features, but their own scales."""
        return self.detectors[0].preprocessor

    @property
    def transform(self) -> Transform:
        return self.preprocessor.transform

    @property
    def width(self) -> int:
        """How many numeric columns the table has."""
        return self.preprocessor.width

    @property
    def metric(self) -> str:
        return self.transform.metric

    @property
    def rule(self) -> str:
        return self.detectors[0].rule.name

    @property
    def k(self) -> int:
        return self.detectors[0].rule.k

    @property
    def theta(self) -> float:
        return self.detectors[0].rule.theta

    @property
    def temporal(self) -> bool:
        return self.preprocessor.smoothing is not None

    @property
    def conditions(self) -> list[str]:
        conditions = self.preprocessor.conditions
        return [self.column_names[column] for column in conditions.columns] if conditions else []

    # The prototypes of all the detectors, and which detector has which.

    @cached_property
    def raw(self) -> np.ndarray:
        """The raw features of the prototypes."""
        return _join([detector.raw for detector in self.detectors])

    @cached_property
    def prototypes(self) -> np.ndarray:
        if self.detectors[0].raw.shape[1] == self.width:
            return self.raw
        return _join([detector.raw[:, : self.width] for detector in self.detectors])

    @cached_property
    def radii(self) -> np.ndarray:
        return _join([detector.rule.radii for detector in self.detectors])

    @cached_property
    def offsets(self) -> np.ndarray:
        """The number of each detector's first prototype, and then the count of all."""
        return np.cumsum([0, *map(len, self.detectors)])

    @property
    def per_group(self) -> bool:
        return bool(self.settings.get("per_group"))

    @property
    def groups(self) -> list[str] | None:
        groups = [detector.group for detector in self.detectors if detector.group is not None]
        return groups if groups or self.per_group else None

    def detector_for(self, group: str | None) -> int:
        """Return the number of the detector that scores a group's rows."""
        return self._detector_numbers.get(group, 0)

    def assign_detectors(
        self, group: np.ndarray | None, rows: np.ndarray
    ) -> list[tuple[int, np.ndarray]]:
        """Divide some rows of a block by its group column into (detector number, rows)."""
        if not self.per_group or not len(rows) or group is None:
            return [(0, rows)]
        names, codes = factorize(group[rows])
        numbers = np.array([self.detector_for(name) for name in names])
        return [(number, rows[places]) for number, places in group_rows(numbers[codes])]

    def detector_of(self, prototypes: np.ndarray) -> np.ndarray:
        """Return the number of each prototype's detector, and -1 for -1."""
        return np.searchsorted(self.offsets[:-1], prototypes, side="right") - 1

    def split_by_detector(self, prototypes: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Given some rows' deciding prototypes, return each detector's number with its rows."""
        return [pair for pair in group_rows(self.detector_of(prototypes)) if pair[0] >= 0]

    @cached_property
    def _detector_numbers(self) -> dict[str | None, int]:
        return {detector.group: number for number, detector in enumerate(self.detectors)}

    # The threshold, and what the model promises.

    @cached_property
    def threshold(self) -> float:
        # An empty model scores inf, and must go on rejecting everything.
        return self.calibration.threshold() if self.calibration and len(self) else self.theta

    def label(self, score: np.ndarray) -> np.ndarray:
        """Return +1 for an accepted score, -1 for a rejected one, and 0 for NaN."""
        return (score <= self.threshold).view(np.int8) - (score > self.threshold).view(np.int8)

    @property
    def false_alarm_rate(self) -> float | None:
        calibration = self.calibration
        return None if calibration is None or calibration.lapsed else calibration.false_alarm_rate

    @property
    def false_alarm_interval(self) -> tuple[float, float] | None:
        calibration = self.calibration
        return None if calibration is None or calibration.lapsed else calibration.interval()

    @property
    def tolerance(self) -> float | None:
        """The share of training rows that may be rejected inliers; None if there is no claim."""
        if not self.complete:
            return None
        # CPDD tries every row, whatever tolerance was left at its default.
        is_exact = self.settings.get("method") == "cpdd"
        return 0.0 if is_exact else float(self.settings.get("tolerance") or 0)

    @property
    def max_prototypes(self) -> float | None:
        """The ceiling as it was asked for: a count, a share, or None."""
        return self.settings.get("max_prototypes")


def as_fitted(model: "Model | Fitted") -> Fitted:
    """Return what lies behind a user's model."""
    return model if isinstance(model, Fitted) else model._fitted


def _name_columns(labels: Iterable[str | int]) -> list[str]:
    return [label if isinstance(label, str) else f"column {label}" for label in labels]


def _join(arrays: list[np.ndarray]) -> np.ndarray:
    return unshared(arrays[0] if len(arrays) == 1 else np.concatenate(arrays))
