"""Fast CPDD: the loop of the paper's Figure 3, with its repairs.

The paper draws ten to a hundred rows an iteration. Here a *round* draws a batch for many
iterations, finds its radii and balls in parallel, and then replays the iterations in order,
skipping the rows that were covered before their turn.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from pdd_stream.condensing.covering.fast_cpdd.draws import Draw
from pdd_stream.condensing.covering.fast_cpdd.tolerance import few_inliers
from pdd_stream.condensing.covering.greedy import Greedy
from pdd_stream.condensing.covering.problem import CoverOptions
from pdd_stream.condensing.covering.prototypes import Prototypes
from pdd_stream.runtime.threads import meanwhile
from pdd_stream.store.plan import Plan


@dataclass
class Pace:
    """How far the rounds have come. All of it follows from the rows, never from timing."""

    batch: int
    rounds: int = 0
    candidates: int = 0  # rows whose radii were found
    sampled: int = 0  # those of them that iterations drew
    inliers_left: float = np.inf  # an estimate
    rows_per_candidate: float = 1.0  # newly covered in the last round
    mean_gain: float = np.inf  # in the last round that chose any
    done: bool = False

    def candidates_left(self, allowed: float) -> float:
        return max(self.inliers_left - allowed, 0) / self.rows_per_candidate


@dataclass(frozen=True)
class Batches:
    """A batch grows while few of its rows are wasted, by being covered before their turn."""

    first: int
    most: int
    growth: int
    waste: float

    def after(self, pace: Pace, wasted: float, undrawn: int, allowed: float) -> int:
        size = pace.batch
        if wasted < self.waste:
            size *= self.growth
        elif wasted > 2 * self.waste:
            size //= 2
        # Going far beyond the tolerance would only add prototypes.
        surplus = 1 - 0.6 * allowed / max(pace.inliers_left, 1)
        enough = 0.8 * surplus * undrawn if allowed else size
        return int(min(max(min(size, max(enough, 4096)), self.first), self.most))


def in_memory_batches(plan: Plan) -> Batches:
    most = min(4096, plan.batch_rows)
    return Batches(first=min(128, most), most=most, growth=2, waste=0.15)


def on_disk_batches(plan: Plan, boxes: bool) -> Batches:
    """Every round costs sweeps, so more waste is worth fewer rounds; less so if nothing prunes."""
    if boxes:
        return Batches(first=min(4096, plan.batch_rows), most=plan.batch_rows, growth=4, waste=0.7)
    return Batches(first=min(512, plan.batch_rows), most=plan.batch_rows, growth=2, waste=0.3)


def new_greedy(limit: float, k: int, options: CoverOptions, plan: Plan) -> Greedy:
    # Rounded, because (1 - 0.9) * 10 is a hair below 1.
    return Greedy(limit, round((1 - options.eta) * k, 9), options.sample_size, plan)


def rounds(
    draw: Draw,
    radii_of: Callable[[np.ndarray, float], np.ndarray],
    allowed: float | None,
    batches: Batches,
    pace: Pace,
) -> Iterator[Prototypes]:
    """Yield each round's prototypes, until at most `allowed` inliers can be left uncovered.

    With None, stop as the paper does, at the first iteration without gain. `radii_of` takes
    slots among the witnesses.
    """
    greedy = draw.greedy
    while not pace.done:
        slots, undrawn = draw.candidates(pace.batch)
        # In leaf order, consecutive searches read the same rows while they are in the cache.
        nearby = np.argsort(slots)
        with meanwhile(partial(greedy.line_up, slots)):
            radii = radii_of(slots[nearby], greedy.limit)
        useful = greedy.offer(nearby, radii)
        pace.rounds += 1
        pace.candidates += len(slots)

        within_tolerance = bool(allowed) and few_inliers(
            useful, len(slots), undrawn, pace.rounds, allowed or 0
        )
        skipped = int(greedy.clock["skipped"][0])
        pace.done = within_tolerance or len(slots) == undrawn
        # The first batch is always used, so that a loose tolerance does not give an empty model.
        if not within_tolerance or pace.rounds == 1:
            pace.done |= not greedy.iterate(stop_early=allowed is None)
        wasted = int(greedy.clock["skipped"][0]) - skipped
        pace.sampled += len(slots) - wasted - greedy.undrawn
        if pace.done:
            greedy.drain()
        else:
            greedy.shrink_queue()

        chosen = greedy.take_chosen()
        draw.record(chosen, int(np.count_nonzero(radii > greedy.limit)))
        if not pace.done:
            covered = max(float(chosen.gains.sum()), 1.0)
            inliers = undrawn * useful / len(slots)
            # Gains chosen as the best of a sample are too high, so they are not trusted fully.
            pace.inliers_left = max(inliers - covered, inliers / 16)
            pace.rows_per_candidate = covered / len(slots)
            pace.mean_gain = covered / len(chosen) if len(chosen) else pace.mean_gain
            pace.batch = batches.after(pace, wasted / len(slots), undrawn, allowed or 0)
        yield chosen
