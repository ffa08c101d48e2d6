"""Fast CPDD on an index of any size: running its rounds, giving up in time, and resuming.

Beyond memory, each round costs sweeps of the index. When balls are so small that many rounds
would be needed, each partition is covered on its own instead, as a *region*. A radius within one
partition is never below the true one, so the rows that it covers are truly covered, and one pass
does nearly all the work. The radii are made exact afterwards, and the rounds then take up what
the borders left over. At k = 4 that halves the time and saves two thirds of the reads.
"""

from copy import copy
from dataclasses import asdict, fields, replace
from functools import partial

import numpy as np

from pdd_stream.cpdd.coverage import Coverage, PendingMarks
from pdd_stream.cpdd.greedy import CandidateQueue
from pdd_stream.cpdd.problem import CoverOptions, Problem, Prototypes, TooManyPrototypes
from pdd_stream.cpdd.rounds import InMemorySource, OnDiskSource, RoundStats, run_rounds
from pdd_stream.runtime.cache import Arrays
from pdd_stream.runtime.plan import Plan
from pdd_stream.search.partitioned import Visit
from pdd_stream.search.searcher import Searcher

# Gains only fall, so a cover is given up early once it is forecast to reach this multiple of its
# largest size. A forecast is trusted only if it rests on a round of so many prototypes.
MAX_OVERSHOOT, MIN_PROTOTYPES_TO_FORECAST = 2, 32
# The regions of one wave run in parallel, and see only the prototypes of earlier waves.
WAVES = 8
# Neighbourhoods and balls must be this much smaller than a region for its borders not to matter.
MIN_ROWS_PER_NEIGHBOUR, MIN_ROWS_PER_GAIN = 200, 200


def cover_fast(problem: Problem, coverage: Coverage, start: Prototypes, stage: int) -> Prototypes:
    """Return the prototypes of `start`, followed by those that complete the cover."""
    run, options = problem.index.run, problem.options
    name = problem.checkpoint_name(f"stage-{stage}")
    saved = run.checkpoints.load(name) or {}
    pieces = [Prototypes.from_checkpoint(saved) if saved else start]
    n_chosen, regions_done = len(pieces[0]), bool(saved.get("regions_done", False))
    coverage.add(pieces[0])

    seeds = [options.seed, stage, *problem.extra_seeds]
    source = _open_source(problem, coverage, seeds, saved)
    queue, stats = source.queue, RoundStats(source.batch_sizes.first)
    if saved:
        run.progress.say(f"Resuming with {n_chosen:,} prototypes from the workdir.")
        stats = RoundStats(*(saved[field.name].item() for field in fields(RoundStats)))

    def find_radii(slots: np.ndarray, limit: float) -> np.ndarray:
        return problem.radius_finder.of_rows(queue.searcher.partition, slots, limit)

    def make_checkpoint() -> Arrays:
        pieces[:] = [Prototypes.concatenate(pieces)]
        state = {"regions_done": regions_done, "counters": queue.counters}
        return pieces[0].to_checkpoint(**state, **asdict(stats), **source.to_checkpoint())

    max_uncovered = None if options.tolerance is None else problem.max_uncovered
    with run.progress.phase("choosing prototypes") as report:
        for new in run_rounds(source, find_radii, max_uncovered, stats):
            pieces.append(new)
            n_chosen += len(new)
            _check_size(problem, stats, n_chosen, len(new))
            n_left = stats.estimate_candidates_left(problem.max_uncovered)
            report(stats.n_measured, stats.n_measured + int(n_left))
            is_slow = n_left > source.batch_sizes.largest and not regions_done
            if is_slow and isinstance(source, OnDiskSource) and _has_small_balls(problem, stats):
                pieces.append(_cover_regions(problem, coverage, n_chosen, stage, seeds))
                n_chosen, regions_done = n_chosen + len(pieces[-1]), True
                _check_size(problem, stats, n_chosen, len(pieces[-1]))
                source.restart()
            run.save_if_due(name, make_checkpoint)
    run.candidates += stats.n_drawn
    run.rounds += stats.rounds
    return Prototypes.concatenate(pieces)


def _open_source(
    problem: Problem, coverage: Coverage, seeds: list[int], saved: Arrays
) -> InMemorySource | OnDiskSource:
    index = problem.index
    queue = CandidateQueue(coverage.limit, problem.k, problem.options, index.plan)
    if saved:
        queue.counters[:] = saved["counters"]
    if index.resident is None:
        return OnDiskSource(queue, coverage, seeds, saved)
    searcher = index.searcher(index.resident)
    live = coverage.pending_marks(0).apply(searcher)
    searcher = problem.radius_finder.caching_searcher or searcher
    return InMemorySource(queue, searcher, live, seeds, saved)


def _check_size(problem: Problem, stats: RoundStats, n_chosen: int, n_new: int) -> None:
    """Give up on a cover that is too large already, or that is sure to become so."""
    n_left = 0 if stats.done else max(stats.inliers_left - problem.max_uncovered, 0)
    expected = n_chosen + n_left / stats.gain_per_prototype
    is_trusted = n_new >= MIN_PROTOTYPES_TO_FORECAST
    if n_chosen > problem.max_size or (is_trusted and expected > MAX_OVERSHOOT * problem.max_size):
        raise TooManyPrototypes(problem.theta, expected)


def _has_small_balls(problem: Problem, stats: RoundStats) -> bool:
    """Return whether the partitions are regions of space, and far larger than a ball."""
    index = problem.index
    min_rows = max(MIN_ROWS_PER_NEIGHBOUR * problem.k, MIN_ROWS_PER_GAIN * stats.gain_per_prototype)
    return index.is_regrouped and index.size / len(index.parts) >= min_rows


def _cover_regions(
    problem: Problem, coverage: Coverage, n_chosen: int, stage: int, seeds: list[int]
) -> Prototypes:
    """Cover each partition on its own, and add the new prototypes to `coverage`."""
    index, run = problem.index, problem.index.run
    # Until their radii are exact, the new prototypes are pending in a copy only.
    provisional, chosen = copy(coverage), Prototypes.empty(index.plan)
    with run.progress.phase("covering region by region", WAVES + 1) as report:
        for wave in range(WAVES):
            cover_wave = partial(_cover_wave, problem, provisional, wave, seeds)
            new = problem.step(f"stage-{stage}-wave-{wave}", cover_wave)
            provisional.add(new)
            chosen = Prototypes.concatenate([chosen, new])
            growth = max(min(WAVES, len(index.parts)) / (wave + 1), 1)
            expected = n_chosen + len(chosen) * growth
            if expected > problem.max_size * min(growth, MAX_OVERSHOOT):
                raise TooManyPrototypes(problem.theta, expected)
            report(wave + 1)
        del provisional, cover_wave
        chosen = replace(chosen, radii=problem.radius_finder(chosen.points, chosen.radii))
    coverage.add(chosen)
    return chosen


def _cover_wave(problem: Problem, coverage: Coverage, wave: int, seeds: list[int]) -> Prototypes:
    index, pieces = problem.index, [Prototypes.empty(problem.index.plan)]
    shared = (problem.k, problem.options, index.plan)
    visits = (
        Visit(part, (coverage.pending_marks(part), *shared, [*seeds, part]))
        for part in range(wave, len(index.parts), WAVES)
    )
    for _, (chosen, n_drawn) in index.sweep(_cover_region, visits, positions=True):
        index.run.candidates += n_drawn
        pieces.append(chosen)
    return Prototypes.concatenate(pieces)


def _cover_region(
    searcher: Searcher,
    marks: PendingMarks,
    k: int,
    options: CoverOptions,
    plan: Plan,
    seeds: list[int],
) -> tuple[Prototypes, int]:
    """Return one partition's prototypes, with upper bounds for radii, and the rows drawn."""

    def find_radii(slots: np.ndarray, limit: float) -> np.ndarray:
        return searcher.kth_distance(searcher.partition.points_at(slots), k, limit)

    # The stored bitmap must not learn of these choices, or a rerun would choose otherwise.
    live = marks.apply(searcher).copy()
    source = InMemorySource(
        CandidateQueue(marks.limit, k, options, plan), searcher, live, seeds, {}
    )
    stats, n_rows = RoundStats(source.batch_sizes.first), len(searcher.partition)
    max_uncovered = None if options.tolerance is None else options.max_uncovered(n_rows)
    chosen = Prototypes.concatenate(run_rounds(source, find_radii, max_uncovered, stats))
    return chosen, stats.n_drawn
