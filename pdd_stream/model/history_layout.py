"""Where the raw features of a temporal model lie. `history` says what they are."""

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


def row_feature(raw: np.ndarray, width: int, feature: int) -> np.ndarray:
    """Return the AGE, NUMBER or IS_REPEAT of each row of a temporal model."""
    return raw[:, (RUN + 1) * width + feature]


def column_feature(raw: np.ndarray, width: int, feature: int) -> np.ndarray:
    """Return the LEVEL, BEFORE, MOVE or RUN of each column in each row of a temporal model."""
    return raw[:, feature * width : (feature + 1) * width]
