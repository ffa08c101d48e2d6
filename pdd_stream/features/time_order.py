"""Noticing rows that are not in the order of their times, where that order matters."""

import numpy as np

from pdd_stream.runtime.errors import warn
from pdd_stream.tables.ids import coded

# A clock that is put back, or a file out of turn, is one step the wrong way. Shuffling makes many.
LEAST_TURNS, TURNING_SHARE = 5, 0.25
ROWS_SEEN = 4096


class OrderWatch:
    """Warns once in a pass. `what` counts rows as they come, as in "rolling"."""

    def __init__(self, what: str) -> None:
        self._what, self._has_warned = what, False

    def see(self, index: np.ndarray | None, group: np.ndarray | None) -> None:
        if self._has_warned or index is None or index.dtype.kind not in "Mm":
            return
        times = index[:ROWS_SEEN]
        codes = np.zeros(len(times), int) if group is None else coded(group[:ROWS_SEEN])[1]
        order = np.argsort(codes, kind="stable")
        times, same = times[order], np.diff(codes[order]) == 0
        # Newest first is as good an order as oldest first.
        turns = min(
            np.sum(same & (times[1:] > times[:-1])), np.sum(same & (times[1:] < times[:-1]))
        )
        if turns >= max(LEAST_TURNS, TURNING_SHARE * same.sum()):
            self._has_warned = True
            warn(f"The rows are not in time order, but {self._what} needs that; sort them by time.")
