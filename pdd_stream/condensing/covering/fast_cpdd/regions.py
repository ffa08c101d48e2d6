"""Covering each partition on its own, for balls too small for a sample of the store to see.

A radius within one partition is never below the true one, so the rows that it covers are truly
covered. One pass therefore does nearly all the work, however many prototypes it takes. Their
radii are made exact afterwards, and the main loop takes up whatever the borders left over.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pdd_stream.condensing.covering.fast_cpdd.draws import WholeDraw
from pdd_stream.condensing.covering.fast_cpdd.rounds import (
    Batches,
    Pace,
    in_memory_batches,
    new_greedy,
    rounds,
)
from pdd_stream.condensing.covering.marking import Coverage, Marking
from pdd_stream.condensing.covering.problem import CoverOptions
from pdd_stream.condensing.covering.prototypes import Prototypes
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.search.searcher import Searcher
from pdd_stream.search.sweep import Visit, sweep
from pdd_stream.store.plan import Plan
from pdd_stream.store.store import Store

# Partitions of one wave run in parallel and see only the prototypes of earlier waves.
WAVES = 8
# Neighbourhoods and balls must be this much smaller than a partition for borders not to matter.
ROWS_PER_NEIGHBOUR, ROWS_PER_GAIN = 200, 200


def regions_pay(store: Store, k: int, pace: Pace, batches: Batches, allowed: float) -> bool:
    """Whether balls are small, and so many are needed that more rounds would cost many sweeps."""
    rows = store.size / len(store.parts)
    return (
        store.is_regrouped
        and rows >= max(ROWS_PER_NEIGHBOUR * k, ROWS_PER_GAIN * pace.mean_gain)
        and pace.candidates_left(allowed) > batches.most
    )


def cover_wave(
    coverage: Coverage, wave: int, k: int, options: CoverOptions, seeds: list[int]
) -> Iterator[Prototypes]:
    """Yield the prototypes of each partition in a wave, with upper bounds for radii."""
    store = coverage.store
    visits = (
        Visit(part, (coverage.marking(part), k, options, store.plan, [*seeds, part]))
        for part in range(wave, len(store.parts), WAVES)
    )
    for _, (chosen, candidates) in sweep(store, _cover_region, visits, positions=True):
        store.run.candidates += candidates
        yield chosen


def with_exact_radii(chosen: Prototypes, radii_of: RadiusFinder) -> Prototypes:
    return replace(chosen, radii=radii_of(chosen.points, chosen.radii))


def _cover_region(
    searcher: Searcher,
    marking: Marking,
    k: int,
    options: CoverOptions,
    plan: Plan,
    seeds: list[int],
) -> tuple[Prototypes, int]:
    def radii_of(slots: np.ndarray, bound: float) -> np.ndarray:
        return searcher.kth_distance(searcher.partition.points_at(slots), k, bound)

    # The bitmap in the ledger must not learn of these choices, or a rerun would choose otherwise.
    live = marking.apply(searcher).copy()
    draw = WholeDraw(new_greedy(marking.limit, k, options, plan), searcher, live, seeds, {})
    batches = in_memory_batches(plan)
    pace, allowed = Pace(batches.first), options.allowed(len(searcher.partition))
    return Prototypes.joined(rounds(draw, radii_of, allowed, batches, pace)), pace.sampled
