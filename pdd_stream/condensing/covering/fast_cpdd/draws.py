"""Where Fast CPDD's candidates and witnesses come from, in memory and beyond it.

Both kinds of draw go through the uncovered rows in one fixed random order, so that every batch
is a fresh uniform sample and no row is a candidate twice. `cursor` is the place in that order.
"""

from typing import Protocol

import numpy as np

from pdd_stream.condensing.covering.greedy import Greedy
from pdd_stream.condensing.covering.marking import Coverage, Marking
from pdd_stream.condensing.covering.prototypes import Prototypes
from pdd_stream.kernels.selection.greedy import CANDIDATE
from pdd_stream.search.live import all_rows, count_live, is_live, next_live, shuffle_keys, strike
from pdd_stream.search.sampling import NO_LOT, Lottery, StoreSample, Ticket, draw, seed_key
from pdd_stream.search.searcher import Searcher
from pdd_stream.search.sweep import Visit, sweep
from pdd_stream.store.partition import build_partition

Saved = dict[str, np.ndarray]


class Draw(Protocol):
    greedy: Greedy

    def candidates(self, size: int) -> tuple[np.ndarray, int]:
        """Up to `size` new candidates as slots among the witnesses, and the rows still undrawn."""

    def record(self, chosen: Prototypes, outliers: int) -> None:
        """Take note of what a round chose, and of how many of its candidates were outliers."""

    def save(self) -> Saved: ...


class WholeDraw:
    """The rows are in memory, and all of them are witnesses, as in the paper."""

    def __init__(
        self, greedy: Greedy, searcher: Searcher, live: np.ndarray, seeds: list[int], saved: Saved
    ) -> None:
        self.greedy, self._keys = greedy, shuffle_keys(*seeds)
        self._cursor = saved.get("cursor", np.zeros(1, np.int64))
        self._outliers = int(saved.get("outliers", 0))
        greedy.watch(searcher, live, 1.0, saved.get("waiting", np.zeros(0, CANDIDATE)))

    def candidates(self, size: int) -> tuple[np.ndarray, int]:
        count = len(slots := next_live(self.greedy.live, self._keys, self._cursor, size))
        # Rounding can cover an outlier, so the difference may fall a little short.
        undrawn = max(count_live(self.greedy.live) - self._outliers, count + 1)
        return slots, undrawn if count == size else count

    def record(self, chosen: Prototypes, outliers: int) -> None:
        self._outliers += outliers

    def save(self) -> Saved:
        waiting = self.greedy.waiting()
        return {"cursor": self._cursor, "outliers": np.array(self._outliers), "waiting": waiting}


class SampledDraw:
    """The rows are on disk. One sweep marks the new prototypes and draws the next round.

    The witnesses are a new sample of the uncovered rows, together with all the candidates.
    """

    def __init__(self, greedy: Greedy, coverage: Coverage, seeds: list[int], saved: Saved) -> None:
        self.greedy, self.coverage, self._seeds = greedy, coverage, seeds
        self._cursor, self._round, self._restart = map(int, saved.get("cursor", (NO_LOT, 0, 0)))
        self._waiting = saved.get("waiting", np.zeros(0, CANDIDATE))
        self._waiting_points = saved.get(
            "waiting points", Prototypes.none(coverage.store.plan).points
        )
        self._waiting_live = saved.get("waiting live", np.zeros(0, bool))

    def candidates(self, size: int) -> tuple[np.ndarray, int]:
        store = self.coverage.store
        self._round += 1
        order = Lottery(store, size, seed_key(*self._seeds, self._restart), self._cursor)
        panel = Lottery(store, store.plan.sample_rows, seed_key(*self._seeds, 0, self._round))
        visits = (
            Visit(part, (self.coverage.marking(part), order.ticket(part), panel.ticket(part)))
            for part in range(len(store.parts))
        )
        for _, (for_order, for_panel) in sweep(store, _mark_and_draw, visits, positions=True):
            order.add(for_order)
            panel.add(for_panel)
        self.coverage.all_marked()
        drawn = order.winners()
        if len(drawn.lots):
            self._cursor = int(drawn.lots[-1])
        return self._watch(drawn, panel), order.entrants

    def record(self, chosen: Prototypes, outliers: int) -> None:
        self.coverage.add(chosen)
        partition, live = self.greedy.searcher.partition, self.greedy.live
        self._waiting = self.greedy.release()
        self._waiting_points = partition.points_at(self._waiting["slot"], chosen.points.dtype)
        self._waiting_live = is_live(live, self._waiting["slot"])

    def forget_waiting(self) -> None:
        """Empty the queue and start on a new order, in which its rows can be drawn again."""
        self._waiting, self._waiting_live = self._waiting[:0], self._waiting_live[:0]
        self._waiting_points, self._cursor = self._waiting_points[:0], NO_LOT
        self._restart += 1

    def save(self) -> Saved:
        return {
            "cursor": np.array([self._cursor, self._round, self._restart]),
            "waiting": self._waiting,
            "waiting points": self._waiting_points,
            "waiting live": self._waiting_live,
        }

    def _watch(self, drawn: StoreSample, panel: Lottery) -> np.ndarray:
        """Give the queue its new witnesses, and return the slots of the `drawn` rows."""
        store, waiting, sample = self.coverage.store, self._waiting, panel.winners()
        weight = panel.entrants / max(len(sample.lots), 1)
        every = np.concatenate([drawn.positions, waiting["position"], sample.positions])
        positions, firsts, rows = np.unique(every, return_index=True, return_inverse=True)
        points = np.concatenate([drawn.points, self._waiting_points, sample.points])
        del sample, every
        points = points[firsts] if len(firsts) else np.zeros((1, store.plan.width), points.dtype)
        threads = store.run.threads
        witnesses = build_partition(points, positions, store.metric, store.is_regrouped, threads)
        slots = witnesses.slots_of_rows()[rows[: len(drawn.lots) + len(waiting)]].astype(np.int64)
        slots, waiting["slot"] = np.split(slots, [len(drawn.lots)])
        live = all_rows(len(witnesses))
        searcher = Searcher(witnesses, threads, store.plan.scratch_bytes)
        strike(live, waiting["slot"][~self._waiting_live])
        self.greedy.watch(searcher, live, max(weight, 1.0), waiting)
        return slots


def draw_uncovered(coverage: Coverage, size: int, seed: int) -> tuple[StoreSample, int]:
    """Mark, and return a uniform sample of the uncovered rows, and how many of them there are."""
    store = coverage.store
    lottery = Lottery(store, size, seed)
    visits = (
        Visit(part, (coverage.marking(part), lottery.ticket(part)))
        for part in range(len(store.parts))
    )
    for _, (drawn,) in sweep(store, _mark_and_draw, visits, positions=True):
        lottery.add(drawn)
    coverage.all_marked()
    return lottery.winners(), lottery.entrants


def _mark_and_draw(
    searcher: Searcher, marking: Marking, *tickets: Ticket
) -> list[tuple[StoreSample, int]]:
    live = marking.apply(searcher)
    return [draw(searcher, live, ticket) for ticket in tickets]
