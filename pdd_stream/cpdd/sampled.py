"""Covering a very large index in a few sweeps, by running Fast CPDD on samples of it.

Each step draws a sample of the uncovered rows and covers it in memory with estimated radii. One
sweep then proves an upper bound on the radius of each chosen row, and makes the bounds of the step
before exact. Only proven bounds ever mark a row as covered, so a bad estimate costs time and never
a promise. Once few rows are left, all of them are measured, and the last step is exact.

A sample can be covered at many thetas without a sweep. So a cover that must fit a size searches
for theta as it goes: the first sample settles it roughly, and each later one shows better how
large the cover will be. Theta only rises, and the prototypes chosen so far stay valid.
"""

import math
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from pdd_stream.cpdd.coverage import Coverage, UncoveredRows
from pdd_stream.cpdd.fast import MAX_OVERSHOOT, cover_fast
from pdd_stream.cpdd.greedy import CandidateQueue
from pdd_stream.cpdd.problem import CoverOptions, Problem, Prototypes, TooManyPrototypes
from pdd_stream.cpdd.rounds import InMemorySource, RoundStats, run_rounds
from pdd_stream.cpdd.theta import SizeTarget, ThetaSearch
from pdd_stream.runtime.cache import Arrays
from pdd_stream.search.bitmaps import all_rows
from pdd_stream.search.counting import BRACKET
from pdd_stream.search.partitioned import open_partition_state
from pdd_stream.search.partitions import build_partition
from pdd_stream.search.radii import MAX_LIST_LENGTH, RadiusFinder
from pdd_stream.search.sampling import RowSample, seed_key

# Fewer rows are covered quickly in any case.
MIN_ROWS = 2**20
# A radius is estimated from at least this many neighbours.
MIN_ESTIMATED_RANK = 5
# The last step measures all that is left: at most so many rows, or so many for each prototype, or
# the share of all rows that takes about as long to measure as the sweeps of a further step.
LAST_STEP_ROWS, LAST_STEP_ROWS_PER_PROTOTYPE, LAST_STEP_SHARE = 8192, 1.5, 1 / 300
# A step must leave at most this share of the uncovered rows, or the plain rounds take over.
MAX_SHARE_LEFT = 0.6
# The share of the tolerance that is spent. The rest lets a sampled `verify` confirm it.
TOLERANCE_SPENT = 0.8
# This much more of it may go to rows whose radii would take the last step a further sweep.
TOLERANCE_UNDECIDED = 0.02
# A cover's growth slows as rows are added, so over a long way it averages this share of its start.
GROWTH_DAMPING = 0.9

# The search for theta aims at this share of the room that is left, and accepts a cover that leaves
# this share of all the room unused.
TARGET_SHARE, MAX_UNUSED_SHARE = 0.96, 0.05
MAX_TRIALS = 8
# A later step always has this share of the room, since pruning may yet win it back.
SPARE_SHARE = 0.01
# What is left after the first step shrinks far faster with theta than a whole cover, and a rise
# cannot be taken back. So each later trial multiplies theta by at most this factor.
MAX_LATER_RISE = 1.03
# The last step measures radii up to this multiple of theta, in case theta has to rise.
MAX_LAST_RISE = 1.1


def can_cover_by_sampling(radius_finder: RadiusFinder, options: CoverOptions) -> bool:
    """Return whether radii are costly and can be estimated, and a plain cover is asked for."""
    index = radius_finder.index
    return (
        options.method == "fcpdd"
        and options.is_complete
        and options.rho == 1
        and index.resident is None
        and index.is_regrouped
        and index.size >= MIN_ROWS
        and radius_finder.k > MAX_LIST_LENGTH
        and radius_finder.estimated_rank >= MIN_ESTIMATED_RANK
    )


class Bracketed(NamedTuple):
    """Prototypes whose radii are upper bounds, with the brackets that will make them exact."""

    prototypes: Prototypes
    brackets: np.ndarray

    def narrow_with(
        self, finder: RadiusFinder, new: Prototypes, bound: float, max_undecided: float
    ) -> "Bracketed":
        """Return these followed by the `new`, of which `max_undecided` may lack an exact radius.

        With no such limit, this takes one sweep. Otherwise all the earlier radii become exact.
        """
        brackets = np.concatenate([self.brackets, finder.bracket(new.points, bound)])
        both = Prototypes.concatenate([self.prototypes, new])
        finder.narrow(both.points, brackets)
        while max_undecided < math.inf:
            old, added = np.split(np.isnan(brackets["radius"]), [len(self.brackets)])
            if not old.any() and added.sum() <= max_undecided:
                break
            finder.narrow(both.points, brackets)
        finder.index.run.candidates += len(new)
        return Bracketed(replace(both, radii=brackets["upper"].copy()), brackets)


def cover_by_sampling(
    problem: Problem, target: SizeTarget | None = None
) -> tuple[float, Prototypes]:
    """Return a theta and a cover at it. Theta is the problem's, unless a `target` raises it."""
    index, run = problem.index, problem.index.run
    chosen = Bracketed(Prototypes.empty(index.plan), np.empty(0, BRACKET))
    theta, n_uncovered = problem.theta, math.inf
    with open_partition_state(index) as state, run.progress.phase("choosing prototypes") as report:
        uncovered = UncoveredRows(index, state)
        for number in count():
            raised = replace(problem, theta=theta)
            step = partial(_take_step, raised, uncovered, chosen, n_uncovered, number, target)
            saved = run.step(problem.checkpoint_name(f"sampled-{number}"), step)
            chosen = Bracketed(Prototypes.from_checkpoint(saved), saved["brackets"])
            theta, n_uncovered = float(saved["theta"]), float(saved["n_uncovered"])
            if not n_uncovered:
                break
            report(index.size - int(n_uncovered), index.size)
    return theta, chosen.prototypes


def _take_step(
    problem: Problem,
    uncovered: UncoveredRows,
    chosen: Bracketed,
    n_uncovered_before: float,
    number: int,
    target: SizeTarget | None,
) -> Arrays:
    """Cover one sample, and return all the prototypes so far as a checkpoint.

    It also holds their `brackets` and `theta`, and `n_uncovered`: the rows that were uncovered at
    the start of the step, or 0 if the cover is now complete.
    """
    index, finder, theta = problem.index, problem.radius_finder, problem.theta
    if number:
        seed = seed_key(problem.options.seed, 2, number)
        rows, n_uncovered = uncovered.sample(chosen.prototypes, theta, index.plan.sample_rows, seed)
    else:
        rows = finder.sample_reference(index.plan.sample_rows, problem.options.seed)
        n_uncovered = index.size
    last_step_rows = max(LAST_STEP_ROWS, LAST_STEP_ROWS_PER_PROTOTYPE * len(chosen.prototypes))
    is_last = n_uncovered <= min(len(rows.keys), max(last_step_rows, LAST_STEP_SHARE * index.size))
    is_covered = n_uncovered <= TOLERANCE_SPENT * problem.max_uncovered
    if is_covered or (not is_last and n_uncovered > MAX_SHARE_LEFT * n_uncovered_before):
        del rows
        exact, brackets = chosen.narrow_with(finder, chosen.prototypes[:0], theta, max_undecided=0)
        if not is_covered:
            exact = cover_fast(problem, Coverage(index, uncovered.state, theta), exact, 0)
        return exact.to_checkpoint(brackets=brackets[:0], theta=theta, n_uncovered=0)

    sample = UncoveredSample(problem, chosen.prototypes, rows, n_uncovered, number)
    del rows
    if is_last:
        chosen = sample.measure_all(chosen, theta * MAX_LAST_RISE if target else theta)
    theta, picks = _search_theta(sample, target) if target else (theta, sample.cover(theta)[0])
    assert picks is not None
    index.run.rounds += 1
    if theta <= sample.exact_up_to:
        exact = Prototypes.concatenate([chosen.prototypes, picks])
        return exact.to_checkpoint(brackets=chosen.brackets[:0], theta=theta, n_uncovered=0)
    both, brackets = sample.add_inliers(chosen, picks, theta)
    return both.to_checkpoint(brackets=brackets, theta=theta, n_uncovered=n_uncovered)


def _search_theta(sample: "UncoveredSample", target: SizeTarget) -> tuple[float, Prototypes]:
    """Return about the least theta at which the whole cover should fit, and the sample's cover."""
    floor, max_size, n_chosen = sample.problem.theta, target.max_size, len(sample.chosen)
    if n_chosen:
        # Small counts are noisy, and squeezing a step into too little room would send theta far up.
        room = max(max_size - n_chosen, SPARE_SHARE * max_size + 2 * max_size**0.5)
        target = target._replace(max_size=room, first_theta=floor)
    search = ThetaSearch(target, floor, TARGET_SHARE, MAX_LATER_RISE if n_chosen else math.inf)
    best = None
    for _ in range(MAX_TRIALS):
        theta = search.propose()
        picks, size = sample.cover(theta, target.max_size)
        search.record(theta, size)
        if picks is not None and size <= target.max_size:
            best = theta, picks
            if theta == floor or target.max_size - size <= MAX_UNUSED_SHARE * max_size:
                break
    if best is None:
        raise TooManyPrototypes(theta, max(n_chosen + size, max_size + 1))
    return best


class UncoveredSample:
    """A sample of the `n_uncovered` rows that `chosen` leaves uncovered at the problem's theta.

    Its radii are estimates, until `measure_all` makes them exact.
    """

    def __init__(
        self, problem: Problem, chosen: Prototypes, rows: RowSample, n_uncovered: int, number: int
    ) -> None:
        self.problem, self.chosen, self._number = problem, chosen, number
        self.exact_up_to = -math.inf
        self._weight = n_uncovered / len(rows.keys)
        index, order = problem.index, np.argsort(rows.positions)
        points, positions = rows.points[order], rows.positions[order]
        self._partition = build_partition(points, positions, index.metric, True, index.run.threads)
        self._radii = np.full(len(order), np.nan)

    def measure_all(self, chosen: Bracketed, bound: float) -> Bracketed:
        """Find every radius up to `bound`, and in the same sweeps those of the `chosen`."""
        slots, n_chosen = np.arange(len(self._partition)), len(self.chosen)
        points = self._partition.points_at(slots, self.chosen.points.dtype)
        rows = Prototypes(points, self._radii, slots, self._radii)
        max_undecided = TOLERANCE_UNDECIDED * self.problem.max_uncovered
        both, brackets = chosen.narrow_with(self.problem.radius_finder, rows, bound, max_undecided)
        self.chosen = replace(self.chosen, radii=both.radii[:n_chosen])
        radii = brackets["radius"][n_chosen:]
        self._radii, self.exact_up_to = np.where(np.isnan(radii), np.inf, radii), bound
        return Bracketed(self.chosen, brackets[:n_chosen])

    def add_inliers(self, chosen: Bracketed, picks: Prototypes, theta: float) -> Bracketed:
        """Return the `chosen`, followed by the picks that one sweep proves to be inliers."""
        # In leaf order, consecutive searches read the same rows while they are in the cache.
        slots = self._partition.slots_of_rows()[self._partition.rows_at(picks.positions)]
        search_order, n_chosen = np.argsort(slots), len(self.chosen)
        both, brackets = chosen.narrow_with(
            self.problem.radius_finder, picks[search_order], theta, max_undecided=math.inf
        )
        order = np.append(np.arange(n_chosen), n_chosen + np.argsort(search_order))
        order = order[both.radii[order] <= theta]
        return Bracketed(both[order], brackets[order])

    def cover(self, theta: float, max_size: float = math.inf) -> tuple[Prototypes | None, float]:
        """Return new prototypes at `theta`, and how many all the uncovered rows should take.

        The prototypes are None if the cover was given up, for being far above `max_size`.
        """
        problem, index = self.problem, self.problem.index
        searcher, live = index.searcher(self._partition), all_rows(len(self._partition))
        if theta > problem.theta or self.exact_up_to >= 0:  # the balls may have grown
            searcher.mark(self.chosen.points, self.chosen.radii, theta, live)
        queue = CandidateQueue(theta, problem.k, problem.options, index.plan)
        source = InMemorySource(queue, searcher, live, [problem.options.seed, self._number], {})
        stats, is_exact = RoundStats(source.batch_sizes.first), theta <= self.exact_up_to
        max_uncovered = TOLERANCE_SPENT * problem.max_uncovered / self._weight

        pieces, n_picks, n_singletons = [], 0, 0
        for new in run_rounds(source, self._find_radii, 0 if is_exact else max_uncovered, stats):
            pieces.append(new)
            n_picks += len(new)
            n_singletons += int(np.count_nonzero(new.gains == 1))
            # Gains only fall, so this is too low rather than too high.
            n_to_come = stats.inliers_left / stats.gain_per_prototype
            expected = self._extrapolate(n_picks + n_to_come, n_singletons)
            if not stats.done and expected > MAX_OVERSHOOT * max_size + max_uncovered:
                return None, expected
        picks = Prototypes.concatenate(pieces)
        if is_exact:
            picks = _drop_weakest(picks, max_uncovered)
        gains = 1 + (picks.gains - 1) * self._weight
        return replace(picks, gains=gains), self._extrapolate(len(picks), n_singletons)

    def _extrapolate(self, size: float, n_singletons: int) -> float:
        """Scale the size of the sample's cover up to all the uncovered rows.

        A cover grows as a power of the rows. One more row needs a prototype about as often as the
        others needed one to themselves, so the share of such singletons is the exponent.
        """
        return size * self._weight ** (GROWTH_DAMPING * n_singletons / max(size, 1))

    def _find_radii(self, slots: np.ndarray, limit: float) -> np.ndarray:
        unknown = slots[np.isnan(self._radii[slots])]
        if len(unknown):
            points = self._partition.points_at(unknown)
            self._radii[unknown] = self.problem.radius_finder.estimate(points, self._number == 0)
        return self._radii[slots]


def _drop_weakest(picks: Prototypes, max_lost: float) -> Prototypes:
    """Drop the picks of least gain, latest first, that together cover at most `max_lost` rows."""
    weakest = np.argsort(-picks.gains, kind="stable")[::-1]
    return picks[np.sort(weakest[np.cumsum(picks.gains[weakest]) > max_lost])]
