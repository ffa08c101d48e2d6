"""Fast CPDD: the paper's Figure 3, with the repairs that docs/reference/paper.md lists.

The paper draws ten to a hundred rows in each iteration. Here a *round* draws a batch for many
iterations, finds its radii and balls in parallel, and then replays the iterations in order,
skipping the rows that were covered before their turn. Candidates are taken from the uncovered rows
in one fixed random order, so that every batch is a fresh uniform sample and no row comes twice.

Beyond memory, each round costs sweeps of the index. When balls are so small that many rounds
would be needed, each partition is covered on its own instead, as a *region*. A radius within one
partition is never below the true one, so the rows that it covers are truly covered, and one pass
does nearly all the work. The radii are made exact afterwards, and the rounds then take up what
the borders left over. At k = 4 that halves the time and saves two thirds of the reads.
"""

import math
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pdd_stream.cpdd.coverage import MIN_KEY, Coverage, PendingMarks, RowSampler
from pdd_stream.cpdd.greedy import NO_CANDIDATES, CandidateQueue, new_counters
from pdd_stream.cpdd.problem import Problem, Prototypes, RoundSettings, TooManyPrototypes
from pdd_stream.runtime.cache import Arrays
from pdd_stream.runtime.plan import Plan
from pdd_stream.search.balls import (
    BallCache,
    all_rows,
    clear_slots,
    count_live,
    draw_live,
    is_live,
    shuffle_keys,
)
from pdd_stream.search.index import Index
from pdd_stream.search.partitioned import Arguments

# The chance of stopping with more inliers uncovered than the tolerance allows. Round j spends
# RISK / (j (j + 1)) of it, so that all rounds together spend at most RISK.
RISK = 0.005
# Gains only fall, so a cover is given up early once it is forecast to reach this multiple of its
# largest size. A forecast is trusted only if it rests on a round of so many prototypes.
MAX_OVERSHOOT, MIN_PROTOTYPES_TO_FORECAST = 2, 32
# The regions of one wave run in parallel, and see only the prototypes of earlier waves.
WAVES = 8
# Neighbourhoods and balls must be this much smaller than a region for its borders not to matter.
MIN_ROWS_PER_NEIGHBOUR, MIN_ROWS_PER_GAIN = 200, 200

# Returns the radii of the rows in some slots of an index. Those beyond a limit may be inf.
FindRadii = Callable[[Index, np.ndarray, float], np.ndarray]


class BatchSizes(NamedTuple):
    """A batch grows while few of its rows are wasted, by being covered before their turn."""

    smallest: int
    largest: float
    growth: int
    max_waste: float

    def adapt(self, size: int, n_wasted: int) -> int:
        if n_wasted / size < self.max_waste:
            return size * self.growth
        return size // 2 if n_wasted / size > 2 * self.max_waste else size

    def clip(self, size: float, plan: Plan) -> int:
        return int(min(max(size, self.smallest), self.largest, plan.batch_rows))


IN_MEMORY = BatchSizes(128, 4096, 2, 0.15)
# On disk every round costs sweeps, so more waste is worth fewer rounds; less so without boxes.
REGROUPED, IN_PLACE = BatchSizes(4096, math.inf, 4, 0.7), BatchSizes(512, math.inf, 2, 0.3)


class RoundState:
    """How far the rounds have come. With the prototypes, this is all that a checkpoint holds."""

    def __init__(self, settings: RoundSettings) -> None:
        self.rounds, self.done = 0, False
        self.wanted_size = 0.0  # of the next batch
        self.n_measured = 0  # the rows whose radii were found
        self.n_outliers = 0  # those of them whose radii are beyond the limit
        self.n_drawn = 0  # those of them that an iteration drew
        self.inliers_left = math.inf  # an estimate of those still uncovered
        self.gain_per_candidate = 1.0  # in the last round
        self.gain_per_prototype = math.inf  # in the last round that chose any
        self.counters, self.waiting = new_counters(settings), NO_CANDIDATES  # of the queue
        # In memory, the place reached in the order of the candidates.
        self.cursor = np.zeros(1, np.int64)
        # On disk, the key reached in it, and the rows of the waiting candidates.
        self.last_key, self.regions_done = MIN_KEY, False
        self.waiting_points = Prototypes.empty(settings.plan).points
        self.waiting_live = np.zeros(0, bool)

    def restore(self, saved: Arrays) -> None:
        for name in vars(self):
            setattr(self, name, saved[name] if saved[name].ndim else saved[name].item())

    def forecast(self, chosen: Prototypes, n_candidates: int, n_inliers: float) -> None:
        """Learn from a round that began with about `n_inliers` uncovered."""
        n_covered = max(float(chosen.gains.sum()), 1.0)
        # Gains chosen as the best of a sample are too high, so they are not trusted fully.
        self.inliers_left = max(n_inliers - n_covered, n_inliers / 16)
        self.gain_per_candidate = n_covered / n_candidates
        if len(chosen):
            self.gain_per_prototype = n_covered / len(chosen)

    def restart_after_regions(self) -> None:
        """Empty the queue and start on a new order, in which its rows can be drawn again."""
        self.waiting, self.waiting_live = NO_CANDIDATES, self.waiting_live[:0]
        self.waiting_points = self.waiting_points[:0]
        self.last_key, self.regions_done = MIN_KEY, True


def cover_fast(problem: Problem, coverage: Coverage, start: Prototypes, stage: int) -> Prototypes:
    """Return the prototypes of `start`, followed by those that complete the cover."""
    index, finder, run = problem.index, problem.radius_finder, problem.index.run
    seeds = [problem.options.seed, stage, *problem.extra_seeds]
    settings = problem.plan_rounds(coverage.limit, problem.max_uncovered, seeds)
    name, state = problem.checkpoint_name(f"rounds-{stage}"), RoundState(settings)
    saved = run.checkpoints.load(name)
    if saved:
        start = Prototypes.from_checkpoint(saved)
        state.restore(saved)
        run.progress.say(f"Resuming with {len(start):,} prototypes from the workdir.")
    pieces, n_chosen = [start], len(start)
    coverage.add(start)

    def make_checkpoint() -> Arrays:
        pieces[:] = [Prototypes.concatenate(pieces)]
        return pieces[0].to_checkpoint(**vars(state))

    if index.resident is None:
        rounds = _run_on_disk(coverage, finder.of_rows, settings, state)
    else:
        live = coverage.pending_marks(0).apply(index.resident)
        rounds = run_in_memory(index.resident, live, finder.of_rows, settings, state, finder.cache)
    with run.progress.phase("choosing prototypes") as report:
        for new in rounds:
            pieces.append(new)
            n_chosen += len(new)
            n_left = 0 if state.done else max(state.inliers_left - problem.max_uncovered, 0)
            n_to_choose = n_left / state.gain_per_prototype
            n_to_draw = n_left / state.gain_per_candidate
            _check_size(problem, n_chosen, len(new), n_to_choose)
            report(state.n_measured, state.n_measured + int(n_to_draw))
            if n_to_draw > index.plan.batch_rows and _regions_pay(problem, state):
                pieces.append(_cover_regions(problem, coverage, settings, n_chosen, stage))
                n_chosen += len(pieces[-1])
                _check_size(problem, n_chosen, len(pieces[-1]), n_to_choose)
                state.restart_after_regions()
            run.save_if_due(name, make_checkpoint)
    run.candidates += state.n_drawn
    run.rounds += state.rounds
    return Prototypes.concatenate(pieces)


def _check_size(problem: Problem, n_chosen: int, n_new: int, n_to_choose: float) -> None:
    """Give up on a cover that is too large already, or that is sure to become so."""
    expected, is_trusted = n_chosen + n_to_choose, n_new >= MIN_PROTOTYPES_TO_FORECAST
    if n_chosen > problem.max_size or (is_trusted and expected > MAX_OVERSHOOT * problem.max_size):
        raise TooManyPrototypes(problem.theta, expected)


def run_in_memory(
    rows: Index,
    live: np.ndarray,
    find_radii: FindRadii,
    settings: RoundSettings,
    state: RoundState,
    cache: BallCache | None = None,
) -> Iterator[Prototypes]:
    """Yield each round's prototypes. Gains are counted on all the `live` rows, as in the paper."""
    queue = CandidateQueue(rows, live, 1.0, settings, state.counters, state.waiting, cache)
    keys = shuffle_keys(*settings.seeds)
    while not state.done:
        state.waiting = NO_CANDIDATES  # or it would keep an array that the queue has outgrown
        size = IN_MEMORY.clip(state.wanted_size, settings.plan)
        slots = draw_live(live, size, keys, state.cursor)
        # Rounding can cover an outlier, so the difference may fall a little short.
        n_undrawn = max(count_live(live) - state.n_outliers, size + 1)
        if len(slots) < size:
            n_undrawn = len(slots)
        yield _run_round(queue, slots, n_undrawn, find_radii, state, IN_MEMORY)


def _run_on_disk(
    coverage: Coverage, find_radii: FindRadii, settings: RoundSettings, state: RoundState
) -> Iterator[Prototypes]:
    """Yield each round's prototypes. Gains are counted on a new sample of the uncovered rows."""
    sizes = REGROUPED if coverage.index.is_regrouped else IN_PLACE
    while not state.done:
        size = sizes.clip(state.wanted_size, settings.plan)
        queue, slots, n_undrawn = _draw_from_disk(coverage, size, settings, state)
        chosen = _run_round(queue, slots, n_undrawn, find_radii, state, sizes)
        coverage.add(chosen)
        state.waiting = queue.waiting
        state.waiting_points = queue.rows.points_at(state.waiting["slot"], settings.plan.dtype)
        state.waiting_live = is_live(queue.live, state.waiting["slot"])
        del queue  # before the next sample is drawn
        yield chosen


def _draw_from_disk(
    coverage: Coverage, size: int, settings: RoundSettings, state: RoundState
) -> tuple[CandidateQueue, np.ndarray, int]:
    """Draw candidates and evaluation rows, in the sweep that marks the last round's prototypes.

    Return a queue on all those rows, the new candidates' slots, and how many they were drawn from.
    """
    index, seeds, waiting = coverage.index, settings.seeds, state.waiting
    drawn, sample = coverage.sample(
        RowSampler(size, [*seeds, int(state.regions_done)], state.last_key),
        RowSampler(index.plan.sample_rows, [*seeds, 0, state.rounds + 1]),
    )
    state.last_key = int(drawn.keys.max(initial=state.last_key))
    weight = max(sample.population / max(len(sample.keys), 1), 1.0)
    positions = np.concatenate([drawn.positions, waiting["position"], sample.positions])
    positions, firsts = np.unique(positions, return_index=True)
    points = np.concatenate([drawn.points, state.waiting_points, sample.points])
    del sample
    # An index cannot be empty, even when no row is left.
    points = points[firsts] if len(firsts) else np.zeros((1, index.plan.width), points.dtype)
    rows = index.index_sample(points, positions)

    waiting["slot"], live = rows.find_slots(waiting["position"]), all_rows(len(rows))
    clear_slots(live, waiting["slot"][~state.waiting_live])
    queue = CandidateQueue(rows, live, weight, settings, state.counters, waiting)
    return queue, rows.find_slots(drawn.positions), drawn.population


def _run_round(
    queue: CandidateQueue,
    slots: np.ndarray,
    n_undrawn: int,
    find_radii: FindRadii,
    state: RoundState,
    sizes: BatchSizes,
) -> Prototypes:
    """Choose among the candidates in `slots`, a uniform sample of `n_undrawn` undecided rows.

    The rounds are done when at most `max_uncovered` inliers can be left, or no row is.
    """
    limit, max_uncovered = queue.settings.limit, queue.settings.max_uncovered
    # In leaf order, consecutive searches read the same rows while they are in the cache.
    search_order, radii = np.argsort(slots), np.empty(len(slots))
    radii[search_order] = find_radii(queue.rows, slots[search_order], limit)
    n_useful = queue.offer(slots, radii, search_order)
    state.rounds += 1
    state.n_measured += len(slots)
    state.n_outliers += int(np.count_nonzero(radii > limit))

    within_tolerance = max_uncovered > 0 and has_few_inliers(
        n_useful, len(slots), n_undrawn, state.rounds, max_uncovered
    )
    state.done, skipped_before = within_tolerance or len(slots) == n_undrawn, queue.n_skipped
    # The first batch is always used, so that a loose tolerance does not give an empty model.
    if not within_tolerance or state.rounds == 1:
        state.done |= queue.iterate()
    n_wasted = queue.n_skipped - skipped_before
    state.n_drawn += len(slots) - n_wasted - queue.n_undrawn
    if state.done:
        queue.drain()
    else:
        queue.shrink()
    chosen, state.waiting = queue.take_chosen(), queue.drawn
    if not state.done:
        state.forecast(chosen, len(slots), n_undrawn * n_useful / len(slots))
        state.wanted_size = sizes.adapt(len(slots), n_wasted)
        if max_uncovered:  # going far beyond the tolerance would only add prototypes
            surplus = 1 - 0.6 * max_uncovered / max(state.inliers_left, 1)
            state.wanted_size = min(state.wanted_size, max(0.8 * surplus * n_undrawn, 4096))
    return chosen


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


def _regions_pay(problem: Problem, state: RoundState) -> bool:
    """Return whether the partitions are regions, not yet covered so, and far larger than a ball."""
    index = problem.index
    min_rows = max(MIN_ROWS_PER_NEIGHBOUR * problem.k, MIN_ROWS_PER_GAIN * state.gain_per_prototype)
    are_large = index.size / len(index.parts) >= min_rows
    return index.is_regrouped and are_large and not state.regions_done


def _cover_regions(
    problem: Problem, coverage: Coverage, settings: RoundSettings, n_chosen: int, stage: int
) -> Prototypes:
    """Cover each partition on its own, and add the new prototypes to `coverage`."""
    index, run = problem.index, problem.index.run
    # Until their radii are exact, the new prototypes are pending in a copy only.
    provisional, chosen = copy(coverage), Prototypes.empty(index.plan)
    with run.progress.phase("covering region by region", WAVES + 1) as report:
        for wave in range(WAVES):
            cover_wave = partial(_cover_wave, provisional, settings, wave)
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


def _cover_wave(coverage: Coverage, settings: RoundSettings, wave: int) -> Prototypes:
    index, pieces = coverage.index, [Prototypes.empty(settings.plan)]

    def arguments(part: int) -> Arguments | None:
        return (coverage.pending_marks(part), settings) if part % WAVES == wave else None

    for _, (chosen, n_drawn) in index.sweep(_cover_region, arguments, positions=True):
        index.run.candidates += n_drawn
        pieces.append(chosen)
    return Prototypes.concatenate(pieces)


def _cover_region(
    region: Index, marks: PendingMarks, settings: RoundSettings
) -> tuple[Prototypes, int]:
    """Return one partition's prototypes, with upper bounds for radii, and the rows drawn."""

    def find_radii(rows: Index, slots: np.ndarray, limit: float) -> np.ndarray:
        return rows.kth_distance(rows.points_at(slots), settings.k, bounds=limit)

    max_uncovered = settings.options.max_uncovered(len(region))
    settings = settings._replace(max_uncovered=max_uncovered, seeds=[*settings.seeds, marks.part])
    # The stored bitmap must not learn of these choices, or a rerun would choose otherwise.
    live, state = marks.apply(region).copy(), RoundState(settings)
    chosen = Prototypes.concatenate(run_in_memory(region, live, find_radii, settings, state))
    return chosen, state.n_drawn
