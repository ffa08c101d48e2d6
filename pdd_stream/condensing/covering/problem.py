"""What a cover is asked to do."""

import math
from dataclasses import dataclass

from pdd_stream.runtime.disk.workdir import digest
from pdd_stream.runtime.errors import number_in, one_of, whole_number
from pdd_stream.runtime.options import DEFAULT_SAMPLE_SIZE, DEFAULT_TOLERANCE, METHODS
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.store.store import Store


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
            seed=whole_number("seed", self.seed, least=0),
        )
        if self.tolerance is not None:
            vars(self)["tolerance"] = number_in("tolerance", self.tolerance, "[0, 1)")

    @property
    def is_complete(self) -> bool:
        """Whether the model will accept every inlier, within the tolerance."""
        return self.eta == 1 and (self.method == "cpdd" or self.tolerance is not None)

    def allowed(self, rows: int) -> float | None:
        """How many inliers among `rows` may stay uncovered; None for the paper's stopping rule."""
        return None if self.tolerance is None else self.tolerance * rows

    def limits(self, theta: float) -> list[float]:
        """An inlier with r > ρθ covers nothing at ρθ, so a second cover follows at θ."""
        return [self.rho * theta, theta] if self.rho * theta < theta else [theta]


@dataclass(frozen=True, eq=False)
class Problem:
    """One condensing of a store at one theta. It is given up on passing `ceiling` prototypes."""

    radii_of: RadiusFinder
    theta: float
    options: CoverOptions
    ceiling: float = math.inf
    salt: tuple[int, ...] = ()  # further seeds, for a problem that must not repeat an earlier draw

    @property
    def store(self) -> Store:
        return self.radii_of.store

    @property
    def k(self) -> int:
        return self.radii_of.k

    def name(self, step: str) -> str:
        """The name of a step's checkpoint, apart from those of any other problem in the run."""
        return f"{step}-{digest(self.k, self.theta, self.options, self.ceiling, self.salt)}"


class TooManyPrototypes(Exception):
    """A cover passed its ceiling and was given up. `expected` estimates its size at `theta`."""

    def __init__(self, theta: float, expected: float) -> None:
        super().__init__(theta, expected)
        self.theta, self.expected = theta, expected
