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
from pdd_stream.runtime.arrays import group_rows, unshared
from pdd_stream.runtime.errors import InputError
from pdd_stream.search.transform import skip_zero_rows
from pdd_stream.tables import TableReader, as_table
from pdd_stream.tables.ids import factorize
from pdd_stream.tables.spec import ReadSpec

if TYPE_CHECKING:
    from pdd_stream.model.model import Model


@dataclass(eq=False, kw_only=True, repr=False)
class Fitted:
    """Detectors, their calibration, and the facts about their training.

    Nothing may change it, since threads share it; `dataclasses.replace` makes a variant. The
    attributes that users see too are described in `Model`.

    Attributes:
        detectors: the first serves every row whose group has none of its own among the others.
            Prototypes are numbered through them in order.
        categories: (prototypes, categories), the prototypes' categories as text, or None.
        ids_in_utc: whether `ids` are times that had a zone, and were converted to UTC.
        stored_spec: how the training table was read. It is None in the first release's models,
            which recorded only the names. Use `spec`, which every model has.
        offsets: the number of each detector's first prototype, and then the count of all.
        preprocessor, transform: those of the first detector. The others have the same raw features
            and metric, but scales of their own.
        width: how many numeric columns the table has.
        column_names: the names of those and then of the categories, even if they had none.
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
        self.detectors, self.rows = tuple(self.detectors), unshared(self.rows, np.int64)
        self.ids = None if self.ids is None else unshared(self.ids)
        self.gains = None if self.gains is None else unshared(self.gains, np.float64)
        self.held_out = unshared(np.reshape(self.held_out, (-1, 2)), np.int64)
        self.n_rows, self.n_training = int(self.n_rows), int(self.n_training)
        if self.feature_names is not None:
            self.feature_names = [str(name) for name in self.feature_names]

        self.offsets = np.cumsum([0, *map(len, self.detectors)])
        if any(len(array) != len(self) for array in (self.rows, self.ids) if array is not None):
            raise InputError("A model needs a matrix of prototypes, each with one radius and row.")
        self.per_group = bool(self.settings.get("per_group"))
        self._numbers = {detector.group: number for number, detector in enumerate(self.detectors)}
        groups = [group for group in self._numbers if group is not None]
        self.groups = groups if groups or self.per_group else None

        rule, preprocessor = self.detectors[0].rule, self.detectors[0].preprocessor
        self.rule, self.k, self.theta = rule.name, rule.k, rule.theta
        self.preprocessor, self.transform = preprocessor, preprocessor.transform
        self.width, self.metric = preprocessor.width, preprocessor.transform.metric
        self.temporal = preprocessor.smoothing is not None
        # An empty model scores inf, and must go on rejecting everything.
        calibration = self.calibration if len(self) else None
        self.threshold = calibration.threshold() if calibration else self.theta

        ids_dtype = None if self.ids is None else self.ids.dtype
        self.spec = spec = self.stored_spec or ReadSpec.of_names(
            self.feature_names, self.width, self.index_name, ids_dtype
        )
        self.group_name = None if spec.group is None else str(spec.group)
        self.category_names = _name_columns(spec.categories)
        numeric_names = self.feature_names or _name_columns(spec.columns)
        self.column_names = numeric_names + self.category_names
        causes = preprocessor.conditions.columns if preprocessor.conditions else np.empty(0, int)
        self.conditions = [self.column_names[column] for column in causes]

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

    def open(self, data: Any, **options: Any) -> TableReader:
        """Open `data` as the training data was read, except where `options` say otherwise."""
        return skip_zero_rows(as_table(data, like=self.spec, **options), self.transform)

    def new_reader(self, memory: float = math.inf) -> RawFeatureReader:
        """Return a reader of the model's raw features that has seen no row."""
        return RawFeatureReader(self.preprocessor.history, memory, self.preprocessor.with_group)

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

    def detector_for(self, group: str | None) -> int:
        """Return the number of the detector that scores a group's rows."""
        return self._numbers.get(group, 0)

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
