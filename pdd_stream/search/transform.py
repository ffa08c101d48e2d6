"""The transform that turns rows into points, between which all distances are measured."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.runtime.parameters import METRIC_ALIASES, METRICS, one_of
from pdd_stream.tables import TableReader

# Beyond this a sum of squared differences can overflow float64.
MAX_VALUE = 1e150
# NumPy pays for each row that it loops over, so narrow rows are scaled this many values at a time.
JOINED_VALUES = 512


def check_metric(metric: object, choices: Collection[str] = METRICS) -> str:
    """Return the name of a metric, given that name or an alias such as "cosine"."""
    name = one_of("metric", metric, (*choices, *METRIC_ALIASES))
    return METRIC_ALIASES.get(name, name)


@dataclass(frozen=True, eq=False)
class Transform:
    """Maps rows to points: `(row - centre) / divisor`, scaled to unit length under `angular`.

    Pickled models and estimators hold these fields by name.
    """

    metric: str = "euclidean"
    centre: np.ndarray | None = None
    divisor: np.ndarray | None = None

    def __post_init__(self) -> None:
        vars(self)["metric"] = check_metric(self.metric)

    @property
    def is_identity(self) -> bool:
        return self.divisor is None and self.metric != "angular"

    def keeps_values(self, dtype: np.dtype) -> bool:
        """Return whether rows of this type are their own points, and float32 holds them."""
        return self.is_identity and np.can_cast(dtype, np.float32)

    def apply(
        self, rows: np.ndarray, describe: Callable[[int], str] = "row {}".format
    ) -> np.ndarray:
        """Return finite `rows` (n, width) as C-ordered points, float32 only where that is exact.

        `describe` names a row, given its number in `rows`, for error messages.
        """
        if self.keeps_values(rows.dtype):
            return np.require(rows, np.float32, ["C", "A"])
        if self.centre is None or self.divisor is None:
            points = np.require(rows, np.float64, ["C", "A"])
        else:
            points = _scale_in_place(
                np.array(rows, np.float64, order="C"), self.centre, self.divisor
            )
        if self.metric == "angular":
            return _normalise(points, describe)
        if points.size and max(points.max(), -points.min()) > MAX_VALUE:
            row = int(np.abs(points).max(axis=1).argmax())
            raise InputError(
                f"A value in {describe(row)} is beyond {MAX_VALUE:g}, where distances "
                "overflow; rescale the column or mark the value as missing."
            )
        return points


def _scale_in_place(points: np.ndarray, centre: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    count = JOINED_VALUES // max(len(centre), 1)
    joined = len(points) - len(points) % count if 1 < count < len(points) // 8 else 0
    if joined:
        long = points[:joined].reshape(joined // count, -1)
        long -= np.tile(centre, count)
        long /= np.tile(divisor, count)
    points[joined:] -= centre
    points[joined:] /= divisor
    return points


def _normalise(points: np.ndarray, describe: Callable[[int], str]) -> np.ndarray:
    peak = np.maximum(points.max(axis=1), -points.min(axis=1))
    if not peak.all():
        raise InputError(
            f"The angular metric needs a direction, but {describe(int(peak.argmin()))} is all "
            "zeros; set missing to 'skip' to leave such rows out, or choose another metric."
        )
    # A power of two changes no digit, and keeps the squares from overflowing or vanishing.
    unit = np.ldexp(points, -np.frexp(peak)[1][:, None])
    unit /= np.sqrt(np.square(unit).sum(axis=1, keepdims=True))
    return unit


def skip_zero_rows(table: TableReader, transform: Transform) -> TableReader:
    """Under the angular metric, treat rows of zeros as missing, since they have no direction."""
    needs_direction = transform.metric == "angular" and transform.divisor is None
    return table.skipping_zero_rows() if needs_direction else table
