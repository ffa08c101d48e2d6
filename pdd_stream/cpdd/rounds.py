"""The loop of Fast CPDD: the paper's Figure 3, with the repairs that docs/reference/paper.md lists.

The paper draws ten to a hundred rows in each iteration. Here a *round* draws a batch for many
iterations, finds its radii and balls in parallel, and then replays the iterations in order,
skipping the rows that were covered before their turn.

Candidates are taken from the uncovered rows in one fixed random order, so that every batch is a
fresh uniform sample and no row is a candidate twice.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pdd_stream.cpdd.coverage import Coverage
from pdd_stream.cpdd.greedy import CandidateQueue
from pdd_stream.cpdd.problem import Prototypes
from pdd_stream.kernels.selection.greedy import CANDIDATE
from pdd_stream.runtime.cache import Arrays
from pdd_stream.search.bitmaps import (
    all_rows,
    clear_slots,
    count_live,
    is_live,
    next_live,
    shuffle_keys,
)
from pdd_stream.search.partitions import build_partition
from pdd_stream.search.sampling import MIN_KEY, RowSample, RowSampler, seed_key
from pdd_stream.search.searcher import Searcher

# The chance of stopping with more inliers uncovered than the tolerance allows. Round j spends
# RISK / (j (j + 1)) of it, so that all rounds together spend at most RISK.
RISK = 0.005


@dataclass
class RoundStats:
    """How far the rounds have come. All of it follows from the rows, never from timing."""

    batch_size: int  # of the next round
    rounds: int = 0
    n_measured: int = 0  # the rows whose radii were found
    n_drawn: int = 0  # those of them that an iteration drew
    inliers_left: float = math.inf  # an estimate of those still uncovered
    gain_per_candidate: float = 1.0  # in the last round
    gain_per_prototype: float = math.inf  # in the last round that chose any
    done: bool = False

    def estimate_candidates_left(self, max_uncovered: float) -> float:
        if self.done:
            return 0
        return max(self.inliers_left - max_uncovered, 0) / self.gain_per_candidate


class BatchSizes(NamedTuple):
    """A batch grows while few of its rows are wasted, by being covered before their turn."""

    first: int
    largest: int
    growth: int
    max_waste: float

    def choose_next(
        self, stats: RoundStats, waste: float, n_undrawn: int, max_uncovered: float
    ) -> int:
        size: float = stats.batch_size
        if waste < self.max_waste:
            size *= self.growth
        elif waste > 2 * self.max_waste:
            size //= 2
        if max_uncovered:
            # Going far beyond the tolerance would only add prototypes.
            surplus = 1 - 0.6 * max_uncovered / max(stats.inliers_left, 1)
            size = min(size, max(0.8 * surplus * n_undrawn, 4096))
        return int(min(max(size, self.first), self.largest))


def run_rounds(
    source: "InMemorySource | OnDiskSource",
    find_radii: Callable[[np.ndarray, float], np.ndarray],
    max_uncovered: float | None,
    stats: RoundStats,
) -> Iterator[Prototypes]:
    """Yield each round's prototypes, until at most `max_uncovered` inliers can be left.

    With None, stop as the paper does, at the first iteration without gain. `find_radii` takes
    slots among the queue's evaluation rows, and a limit. `stats` is updated in place.
    """
    queue = source.queue
    while not stats.done:
        slots, n_undrawn = source.draw(stats.batch_size)
        # In leaf order, consecutive searches read the same rows while they are in the cache.
        search_order, radii = np.argsort(slots), np.empty(len(slots))
        radii[search_order] = find_radii(slots[search_order], queue.limit)
        n_useful = queue.offer(slots, radii, search_order)
        stats.rounds += 1
        stats.n_measured += len(slots)

        within_tolerance = bool(max_uncovered) and has_few_inliers(
            n_useful, len(slots), n_undrawn, stats.rounds, max_uncovered or 0
        )
        stats.done = within_tolerance or len(slots) == n_undrawn
        skipped_before = queue.n_skipped
        # The first batch is always used, so that a loose tolerance does not give an empty model.
        if not within_tolerance or stats.rounds == 1:
            stats.done |= queue.iterate(stop_early=max_uncovered is None)
        n_wasted = queue.n_skipped - skipped_before
        stats.n_drawn += len(slots) - n_wasted - queue.n_undrawn
        if stats.done:
            queue.drain()
        else:
            queue.shrink()

        chosen = queue.take_chosen()
        source.finish_round(chosen, int(np.count_nonzero(radii > queue.limit)))
        if not stats.done:
            n_covered = max(float(chosen.gains.sum()), 1.0)
            n_inliers = n_undrawn * n_useful / len(slots)
            # Gains chosen as the best of a sample are too high, so they are not trusted fully.
            stats.inliers_left = max(n_inliers - n_covered, n_inliers / 16)
            stats.gain_per_candidate = n_covered / len(slots)
            if len(chosen):
                stats.gain_per_prototype = n_covered / len(chosen)
            stats.batch_size = source.batch_sizes.choose_next(
                stats, n_wasted / len(slots), n_undrawn, max_uncovered or 0
            )
        yield chosen


def has_few_inliers(
    n_found: int, n_sampled: int, n_rows: int, round_number: int, max_inliers: float
) -> bool:
    """Return whether `n_rows` rows hold at most `max_inliers`, if a fresh sample held `n_found`.

    This is Chernoff's bound, which Hoeffding showed to hold without replacement too.
    """
    if n_sampled == n_rows or max_inliers >= n_rows:
        return n_found <= max_inliers
    seen, allowed = n_found / n_sampled, max_inliers / n_rows
    divergence = sum(
        share * math.log(share / max(expected, 1e-300))
        for share, expected in ((seen, allowed), (1 - seen, 1 - allowed))
        if share
    )
    needed = math.log(round_number * (round_number + 1) / RISK) / n_sampled
    return seen < allowed and divergence >= needed


class InMemorySource:
    """Draws candidates from rows in memory, and counts gains on all of them, as in the paper."""

    def __init__(
        self,
        queue: CandidateQueue,
        searcher: Searcher,
        live: np.ndarray,
        seeds: list[int],
        saved: Arrays,
    ) -> None:
        largest = min(4096, queue.plan.batch_rows)
        self.queue, self.batch_sizes = queue, BatchSizes(min(128, largest), largest, 2, 0.15)
        self._keys = shuffle_keys(*seeds)
        self._cursor = np.array(saved.get("cursor", [0]), np.int64)
        self._n_outliers = int(saved.get("n_outliers", 0))
        queue.attach(searcher, live, 1.0, saved.get("waiting", np.zeros(0, CANDIDATE)))

    def draw(self, size: int) -> tuple[np.ndarray, int]:
        """Return the slots of up to `size` candidates, and how many rows they were drawn from."""
        slots = next_live(self.queue.live, self._keys, self._cursor, size)
        if len(slots) < size:
            return slots, len(slots)
        # Rounding can cover an outlier, so the difference may fall a little short.
        return slots, max(count_live(self.queue.live) - self._n_outliers, size + 1)

    def finish_round(self, chosen: Prototypes, n_outliers: int) -> None:
        self._n_outliers += n_outliers

    def to_checkpoint(self) -> Arrays:
        n_outliers = np.array(self._n_outliers)
        return {"cursor": self._cursor, "n_outliers": n_outliers, "waiting": self.queue.waiting}


class OnDiskSource:
    """Draws candidates from rows on disk, in the sweep that marks the last round's prototypes.

    Each round counts gains on a new sample of the uncovered rows, together with the candidates.
    """

    def __init__(
        self, queue: CandidateQueue, coverage: Coverage, seeds: list[int], saved: Arrays
    ) -> None:
        self.queue, self._coverage, self._seeds = queue, coverage, seeds
        # Every round costs sweeps, so more waste is worth fewer rounds; less so without boxes.
        largest = queue.plan.batch_rows
        if coverage.index.is_regrouped:
            self.batch_sizes = BatchSizes(min(4096, largest), largest, 4, 0.7)
        else:
            self.batch_sizes = BatchSizes(min(512, largest), largest, 2, 0.3)
        self._last_key, self._round, self._restarts = map(int, saved.get("cursor", (MIN_KEY, 0, 0)))
        self._waiting = saved.get("waiting", np.zeros(0, CANDIDATE))
        self._waiting_points = saved.get("waiting_points", Prototypes.empty(queue.plan).points)
        self._waiting_live = saved.get("waiting_live", np.zeros(0, bool))

    def draw(self, size: int) -> tuple[np.ndarray, int]:
        """Return the slots of up to `size` candidates, and how many rows they were drawn from."""
        index, seeds = self._coverage.index, self._seeds
        self._round += 1
        candidates = RowSampler(index, size, seed_key(*seeds, self._restarts), self._last_key)
        evaluation = RowSampler(index, index.plan.sample_rows, seed_key(*seeds, 0, self._round))
        self._coverage.feed_samplers(candidates, evaluation)
        drawn = candidates.result()
        if len(drawn.keys):
            self._last_key = int(drawn.keys[-1])
        return self._attach_evaluation_rows(drawn, evaluation), candidates.population

    def finish_round(self, chosen: Prototypes, n_outliers: int) -> None:
        self._coverage.add(chosen)
        partition, live = self.queue.searcher.partition, self.queue.live
        self.queue.detach()
        self._waiting = self.queue.waiting
        self._waiting_points = partition.points_at(self._waiting["slot"], chosen.points.dtype)
        self._waiting_live = is_live(live, self._waiting["slot"])

    def restart(self) -> None:
        """Empty the queue and start on a new order, in which its rows can be drawn again."""
        self._waiting, self._waiting_live = self._waiting[:0], self._waiting_live[:0]
        self._waiting_points, self._last_key = self._waiting_points[:0], MIN_KEY
        self._restarts += 1

    def to_checkpoint(self) -> Arrays:
        return {
            "cursor": np.array([self._last_key, self._round, self._restarts]),
            "waiting": self._waiting,
            "waiting_points": self._waiting_points,
            "waiting_live": self._waiting_live,
        }

    def _attach_evaluation_rows(self, drawn: RowSample, evaluation: RowSampler) -> np.ndarray:
        """Index the sample with the new and the waiting candidates, and return the new slots."""
        index, waiting, sample = self._coverage.index, self._waiting, evaluation.result()
        weight = max(evaluation.population / max(len(sample.keys), 1), 1.0)
        positions = np.concatenate([drawn.positions, waiting["position"], sample.positions])
        positions, firsts, numbers = np.unique(positions, return_index=True, return_inverse=True)
        points = np.concatenate([drawn.points, self._waiting_points, sample.points])
        del sample
        # A partition cannot be empty, even when no row is left.
        points = points[firsts] if len(firsts) else np.zeros((1, index.plan.width), points.dtype)
        threads = index.run.threads
        partition = build_partition(points, positions, index.metric, index.is_regrouped, threads)

        n_new = len(drawn.keys)
        slots = partition.slots_of_rows()[numbers[: n_new + len(waiting)]].astype(np.int64)
        waiting["slot"] = slots[n_new:]
        live = all_rows(len(partition))
        clear_slots(live, waiting["slot"][~self._waiting_live])
        self.queue.attach(index.searcher(partition), live, weight, waiting)
        return slots[:n_new]
