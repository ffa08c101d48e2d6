"""What every rule is."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from pdd_stream.runtime.arrays import unshared
from pdd_stream.runtime.threads import Threads


class Scorer(Protocol):
    """A rule over indexed prototypes. It never changes, so threads and forks can share it."""

    def least(
        self, points: np.ndarray, threads: Threads, enough: float = -np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each point's score, and the number of the prototype that decides it.

        Where the score is at most `enough`, any other that is may stand in for it.
        """


@dataclass(frozen=True, eq=False, kw_only=True)
class Rule:
    """Its fields, numbers and arrays, are saved with the model.

    Each radius reaches a prototype's k-th nearest training row. No threshold is below `theta`.
    """

    name: ClassVar[str]

    radii: np.ndarray
    k: int
    theta: float = 0.0

    def __post_init__(self) -> None:
        radii = unshared(self.radii, np.float64)
        vars(self).update(radii=radii, k=int(self.k), theta=float(self.theta))

    def over(self, prototypes: np.ndarray, metric: str) -> Scorer:
        """Index the prototypes' points. Kernels load here, so that opening a model needs none."""
        raise NotImplementedError

    def expected(self, scorer: Scorer, points: np.ndarray) -> np.ndarray | None:
        """What each point is measured against; None if that is its deciding prototype."""
        return None
