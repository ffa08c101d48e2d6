"""One detector's map from cells to points."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pdd_stream.features.cells import cell_count
from pdd_stream.features.encoding import Encoding
from pdd_stream.features.novelty import Marks, Novelty
from pdd_stream.store.transform import Transform

Describe = Callable[[int], str]


@dataclass(frozen=True, eq=False)
class Features:
    """`width` counts the table's numeric columns. `transform` covers their rolling ones too.

    Without an `encoding` the cells are just those numbers, and have no gaps.
    """

    width: int
    transform: Transform
    rolling: int | None = None
    encoding: Encoding | None = None
    novelty: Novelty | None = None

    @property
    def numbers(self) -> int:
        """How many of the first cells become coordinates by scaling."""
        return self.width * (3 if self.rolling else 1)

    @property
    def dimensions(self) -> int:
        return self.numbers + (self.encoding.width if self.encoding else 0)

    def points(self, cells: np.ndarray, describe: Describe = "row {}".format) -> np.ndarray:
        """`describe` names a row, given its number in `cells`, for error messages."""
        if self.encoding is None:
            return self.transform.apply(cells, describe)
        numbers, codes = cells[:, : self.numbers], self.as_read(cells)[1]
        scaled = self.transform.apply(self.encoding.filled(numbers), describe)
        if not self.encoding.width:
            return scaled
        points = np.zeros((len(cells), self.dimensions))
        points[:, : self.numbers] = scaled
        self.encoding.set_flags(numbers, codes, points[:, self.numbers :])
        return points

    def as_read(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The table's own numbers, and the codes of its categories."""
        return cells[:, : self.width], cells[:, cell_count(self.width, self.rolling, 0) :]

    def fullness(self, cells: np.ndarray) -> np.ndarray:
        """How full each row's rolling window is, from 0 for the row alone to 1."""
        return cells[:, self.numbers] if self.rolling else np.ones(len(cells))

    def marks(self, cells: np.ndarray) -> Marks:
        if self.novelty is None:
            return Marks(np.empty(0, np.int64), np.empty(0, np.int64))
        return self.novelty.marks(*self.as_read(cells))

    def by_column(self, parts: np.ndarray) -> np.ndarray:
        """Add up an amount for each coordinate into one for each number and category."""
        if self.encoding is None:
            return parts
        owners = np.arange(self.numbers) % max(self.width, 1)
        owners = np.concatenate([owners, self.encoding.owners(self.width)]).astype(np.int64)
        totals = np.zeros((self.width + len(self.encoding.levels), len(parts)))
        np.add.at(totals, owners, parts.T)
        return totals.T

    def values_of(self, points: np.ndarray, like: np.ndarray) -> np.ndarray:
        """Points in the table's units. The cells `like` give back the length that angles lose."""
        numbers, transform = points[:, : self.numbers], self.transform
        centre, divisor = transform.centre, transform.divisor
        if transform.metric == "angular":
            rows = like[:, : self.numbers]
            rows = self.encoding.filled(rows) if self.encoding else rows
            scaled = Transform("euclidean", centre, divisor).apply(rows).astype(np.float64)
            numbers = numbers * np.hypot.reduce(np.abs(scaled), axis=1, keepdims=True)
        return (numbers if divisor is None else numbers * divisor + centre)[:, : self.width]
