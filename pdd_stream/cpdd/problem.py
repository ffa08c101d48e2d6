"""What a cover is asked to do, and the prototypes that it returns."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np

from pdd_stream.runtime.cache import Arrays, digest
from pdd_stream.runtime.parameters import (
    DEFAULT_SAMPLE_SIZE,
    DEFAULT_TOLERANCE,
    METHODS,
    number_in,
    one_of,
    whole_number,
)
from pdd_stream.runtime.plan import Plan
from pdd_stream.search.balls import Balls
from pdd_stream.search.partitioned import PartitionedIndex
from pdd_stream.search.radii import RadiusFinder


@dataclass(frozen=True)
class CoverOptions:
    """The options of `condense` that decide which rows are chosen, other than k and theta."""

    method: str = "fcpdd"
    rho: float = 1.0
    eta: float = 1.0
    sample_size: int = DEFAULT_SAMPLE_SIZE
    tolerance: float | None = DEFAULT_TOLERANCE
    prune: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        one_of("method", self.method, METHODS)
        vars(self).update(
            rho=number_in("rho", self.rho, "(0, 1]"),
            eta=number_in("eta", self.eta, "(0, 1]"),
            sample_size=min(whole_number("sample_size", self.sample_size), 2**53),
            prune=bool(self.prune),
            seed=whole_number("seed", self.seed, 0),
        )
        if self.tolerance is not None:
            vars(self)["tolerance"] = number_in("tolerance", self.tolerance, "[0, 1)")

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Take the options that belong here from a model's settings."""
        names = [field.name for field in fields(cls)]
        return cls(**{name: settings[name] for name in names if name in settings})

    @property
    def is_complete(self) -> bool:
        """Whether the cover will hold every inlier, within the tolerance."""
        return self.eta == 1 and (self.method == "cpdd" or self.tolerance is not None)

    def max_uncovered(self, n_rows: int) -> float:
        """Return how many inliers among `n_rows` rows the tolerance lets stay uncovered."""
        return (self.tolerance or 0) * n_rows

    def limits(self, theta: float) -> list[float]:
        """Return the limits at which to cover, one after the other.

        An inlier whose radius exceeds ρθ covers nothing at ρθ, so a second cover follows at θ.
        """
        return [self.rho * theta, theta] if self.rho * theta < theta else [theta]


class RoundSettings(NamedTuple):
    """What Fast CPDD needs to cover some rows at one limit. It can be sent to a worker."""

    k: int
    limit: float
    options: CoverOptions
    plan: Plan
    max_uncovered: float
    seeds: list[int]


@dataclass(frozen=True, eq=False)
class Problem:
    """The task of covering the inliers of an index at one k and theta.

    The cover is given up once it has more than `max_size` prototypes. `extra_seeds` set a problem
    apart from an earlier one with the same options, whose random draws it must not repeat.
    """

    radius_finder: RadiusFinder
    theta: float
    options: CoverOptions
    max_size: float = math.inf
    extra_seeds: tuple[int, ...] = ()

    @property
    def index(self) -> PartitionedIndex:
        return self.radius_finder.index

    @property
    def k(self) -> int:
        return self.radius_finder.k

    @property
    def max_uncovered(self) -> float:
        return self.options.max_uncovered(self.index.size)

    def plan_rounds(self, limit: float, max_uncovered: float, seeds: list[int]) -> RoundSettings:
        return RoundSettings(self.k, limit, self.options, self.index.plan, max_uncovered, seeds)

    def step(self, name: str, compute: Callable[[], "Prototypes"]) -> "Prototypes":
        """Return the prototypes of a resumable step from its checkpoint, or compute them."""
        saved = self.index.run.step(self.checkpoint_name(name), lambda: compute().to_checkpoint())
        return Prototypes.from_checkpoint(saved)

    def checkpoint_name(self, step: str) -> str:
        """Return a name for a step that no other problem of the same run shares."""
        return f"{step}-{digest(self.k, self.theta, self.options, self.max_size, self.extra_seeds)}"


class TooManyPrototypes(Exception):
    """A cover was given up. At `theta` it would have needed about `expected_size` prototypes."""

    def __init__(self, theta: float, expected_size: float) -> None:
        super().__init__(theta, expected_size)
        self.theta, self.expected_size = theta, expected_size


@dataclass(frozen=True, eq=False)
class Prototypes:
    """Scaled rows in the order in which they were chosen. They can be indexed like an array.

    `positions` are their places in the input, and `gains` the rows that each newly covered.
    """

    points: np.ndarray
    radii: np.ndarray
    positions: np.ndarray
    gains: np.ndarray

    @classmethod
    def empty(cls, plan: Plan) -> Self:
        points = np.empty((0, plan.width), plan.dtype)
        return cls(points, np.empty(0), np.empty(0, np.int64), np.empty(0))

    @classmethod
    def concatenate(cls, pieces: Iterable["Prototypes"]) -> Self:
        pieces, names = list(pieces), [field.name for field in fields(cls)]
        return cls(*(np.concatenate([getattr(piece, name) for piece in pieces]) for name in names))

    @classmethod
    def from_checkpoint(cls, arrays: Arrays) -> Self:
        return cls(*(arrays[field.name] for field in fields(cls)))

    def to_checkpoint(self, **extras: Any) -> Arrays:
        """Return the arrays by name, together with any further numbers or arrays."""
        return vars(self) | {name: np.asarray(value) for name, value in extras.items()}

    def balls(self, limit: float) -> Balls:
        return Balls(self.points, self.radii, limit)

    def __len__(self) -> int:
        return len(self.radii)

    def __getitem__(self, which: Any) -> Self:
        return type(self)(*(array[which] for array in vars(self).values()))
