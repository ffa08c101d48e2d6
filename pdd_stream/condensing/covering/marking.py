"""The paper's set C, as a bitmap of uncovered rows for each partition.

Marking is put off until a partition is next visited anyway, so it needs no sweep of its own.
"""

from typing import NamedTuple

import numpy as np

from pdd_stream.condensing.covering.prototypes import Prototypes
from pdd_stream.search.live import all_rows
from pdd_stream.search.searcher import Searcher
from pdd_stream.search.sweep import ball_reach, reaching
from pdd_stream.store.ledger import Ledger
from pdd_stream.store.store import Store


class Marking(NamedTuple):
    """What a task needs to bring one partition's bitmap up to date."""

    ledger: Ledger
    part: int
    points: np.ndarray
    radii: np.ndarray
    limit: float

    def apply(self, searcher: Searcher) -> np.ndarray:
        """Return the bitmap. Marking twice does no harm, so a task may be run again."""
        live = self.ledger.get(f"live-{self.part}", np.int64)
        if live is None:
            live = all_rows(len(searcher.partition))
        if len(self.points):
            searcher.mark(self.points, self.radii, self.limit, live)
            self.ledger.put(f"live-{self.part}", live)
        return live


class Coverage:
    def __init__(self, store: Store, ledger: Ledger, limit: float) -> None:
        self.store, self.ledger, self.limit = store, ledger, limit
        self._unmarked = Prototypes.none(store.plan)

    def add(self, chosen: Prototypes) -> None:
        self._unmarked = Prototypes.joined([self._unmarked, chosen]) if self._unmarked else chosen

    def withdraw(self, count: int) -> None:
        """Forget the last `count` prototypes added, which will come back with wider balls."""
        self._unmarked = self._unmarked[: len(self._unmarked) - count]

    def marking(self, part: int) -> Marking:
        new = self._unmarked
        near = reaching(self.store, part, new.points, ball_reach(new.radii, self.limit))
        if len(near) < len(new):
            new = new[near]
        return Marking(self.ledger, part, new.points, new.radii, self.limit)

    def all_marked(self) -> None:
        """Say that every partition has had its marking applied."""
        self._unmarked = Prototypes.none(self.store.plan)
