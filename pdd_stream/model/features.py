"""Raw features: a row's numbers, what is kept of its group's recent rows, and its categories.

After a row's numbers, its raw features hold

- under `rolling`: each column's mean, each one's deviation, and how full the window is;
- in a temporal model: each column's LEVEL, BEFORE, MOVE and RUN, and the row's AGE, NUMBER and
  IS_REPEAT;

and then a code for the group of a `per_group` model, and one for each category.
"""

from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

# The running mean of a column, that of its previous value, that of the size of its change, and how
# many equal values it has had in a row. A counter's means are those of its increments.
LEVEL, BEFORE, MOVE, RUN = 1, 2, 3, 4
# How many rows of its history lie before a row, its number among its group's rows in time order,
# and whether it repeats an earlier row. The usual steps since the last row are no raw feature.
AGE, NUMBER, IS_REPEAT, TIME_PASSED = range(4)
# IS_REPEAT is 0, or else tells a copy of the row just before from one of an older row.
REPEATS_LAST, REPEATS_OLDER = 1, 2
# The place of the activity among the three views of a column; see `TemporalRule`.
ACTIVITY = 2
# Rows are refused a little beyond this many divisors, where squared distances overflow.
MAX_SCALED_VALUE = 1e140


@dataclass(frozen=True, eq=False)
class Smoothing:
    """How a temporal model keeps running means.

    Attributes:
        level_rows, move_rows: a new row makes up one part in so many of a level, and of a move.
        counters: 1 for each column that counts up, -1 if it counts down, and else 0.
        max_moves: the most that one move of each column counts for, so that a wild reading does
            not make it look noisy for hundreds of rows.
    """

    level_rows: float
    move_rows: float
    counters: np.ndarray
    max_moves: np.ndarray


class History(NamedTuple):
    """What is kept of each group's past: nothing, a window of rows, or running means.

    Attributes:
        clock: the shortest, usual and longest step from one row to the next, in microseconds or in
            the numbers of the index. If it is None, rows follow each other as they come.
    """

    rolling: int | None = None
    clock: tuple[float, float, float] | None = None
    smoothing: Smoothing | None = None

    @property
    def is_kept(self) -> bool:
        return bool(self.rolling or self.smoothing)

    def count_numbers(self, width: int) -> int:
        """Return how many raw features come before the codes of the categories."""
        if self.smoothing:
            return (RUN + 1) * width + TIME_PASSED
        return 3 * width + 1 if self.rolling else width

    def bytes_to_sort(self, width: int, n_categories: int) -> int:
        """Return what a row takes while it waits for the others: itself, its ids and features."""
        return 8 * (self.count_numbers(width) + 2 * width) + 100 * n_categories + 200


def row_feature(raw: np.ndarray, width: int, feature: int) -> np.ndarray:
    """Return the AGE, NUMBER or IS_REPEAT of each row of a temporal model."""
    return raw[:, (RUN + 1) * width + feature]


def column_feature(raw: np.ndarray, width: int, feature: int) -> np.ndarray:
    """Return the LEVEL, BEFORE, MOVE or RUN of each column in each row of a temporal model."""
    return raw[:, feature * width : (feature + 1) * width]


def hash_categories(texts: list[str]) -> np.ndarray:
    """Return a float64 code for each text. A hash needs no vocabulary to be shared or stored."""
    digests = b"".join(
        blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest() for text in texts
    )
    return (np.frombuffer(digests, "<u8") >> np.uint64(11)).astype(np.float64)


def find_codes(known: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return each code's place among the ascending `known` codes, or -1 if it is not there."""
    if not len(known):
        return np.full(len(codes), -1)
    places = np.minimum(np.searchsorted(known, codes), len(known) - 1)
    return np.where(known[places] == codes, places, -1)
