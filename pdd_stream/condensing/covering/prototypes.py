"""The rows that a cover has chosen."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from pdd_stream.store.plan import Plan


@dataclass(frozen=True, eq=False)
class Prototypes:
    """Transformed rows in the order chosen. `gains` are the rows that each newly covered."""

    points: np.ndarray
    radii: np.ndarray
    positions: np.ndarray
    gains: np.ndarray

    @classmethod
    def none(cls, plan: Plan) -> Self:
        points = np.empty((0, plan.width), f"f{plan.itemsize}")
        return cls(points, np.empty(0), np.empty(0, np.int64), np.empty(0))

    @classmethod
    def joined(cls, pieces: Iterable["Prototypes"]) -> Self:
        columns = zip(*(vars(piece).values() for piece in pieces), strict=True)
        return cls(*map(np.concatenate, columns))

    @classmethod
    def restored(cls, saved: dict[str, np.ndarray], name: str) -> Self:
        return cls(*(saved[f"{name}.{field.name}"] for field in fields(cls)))

    def saved(self, name: str) -> dict[str, np.ndarray]:
        return {f"{name}.{field}": array for field, array in vars(self).items()}

    def __len__(self) -> int:
        return len(self.radii)

    def __getitem__(self, which: Any) -> Self:
        return type(self)(*(array[which] for array in vars(self).values()))
