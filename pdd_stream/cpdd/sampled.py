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
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from pdd_stream.cpdd.coverage import Coverage, RowSample, RowSampler, UncoveredRows, open_scratch
from pdd_stream.cpdd.fast import MAX_OVERSHOOT, RoundState, cover_fast, run_in_memory
from pdd_stream.cpdd.problem import CoverOptions, Problem, Prototypes, TooManyPrototypes
from pdd_stream.cpdd.theta import SizeTarget, ThetaSearch, sample_reference
from pdd_stream.runtime.cache import Arrays
from pdd_stream.search.balls import all_rows
from pdd_stream.search.index import Index
from pdd_stream.search.radii import BRACKET, MAX_LIST_LENGTH, RadiusFinder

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
        and index.is_regrouped
        and index.size >= MIN_ROWS
        and radius_finder.k > MAX_LIST_LENGTH
        and radius_finder.estimated_rank >= MIN_ESTIMATED_RANK
    )


@dataclass(frozen=True, eq=False)
class Bracketed(Prototypes):
    """Prototypes whose radii are upper bounds, with the brackets that will make them exact."""

    brackets: np.ndarray

    def narrow_with(
        self, finder: RadiusFinder, new: Prototypes, bound: float, max_undecided: float
    ) -> "Bracketed":
        """Return these followed by the `new`, of which `max_undecided` may lack an exact radius.

        With no such limit, this takes one sweep. Otherwise all the earlier radii become exact.
        """
        brackets = np.concatenate([self.brackets, finder.bracket(new.points, bound)])
        both = Prototypes.concatenate([self, new])
        finder.narrow(both.points, brackets)
        while max_undecided < math.inf:
            old, added = np.split(np.isnan(brackets["radius"]), [len(self)])
            if not old.any() and added.sum() <= max_undecided:
                break
            finder.narrow(both.points, brackets)
        finder.index.run.candidates += len(new)
        return Bracketed(
            both.points, brackets["upper"].copy(), both.positions, both.gains, brackets
        )


def cover_by_sampling(
    problem: Problem, target: SizeTarget | None = None
) -> tuple[float, Prototypes]:
    """Return a theta and a cover at it. Theta is the problem's, unless a `target` raises it."""
    index, run = problem.index, problem.index.run
    chosen = Bracketed(**vars(Prototypes.empty(index.plan)), brackets=np.empty(0, BRACKET))
    theta, n_uncovered = problem.theta, math.inf
    with open_scratch(index) as scratch, run.progress.phase("choosing prototypes") as report:
        uncovered = UncoveredRows(index, scratch)
        for number in count():
            raised = replace(problem, theta=theta)
            step = partial(_take_step, raised, uncovered, chosen, n_uncovered, number, target)
            saved = run.step(problem.checkpoint_name(f"sampled-{number}"), step)
            theta, n_uncovered = float(saved["theta"]), float(saved["n_uncovered"])
            if not n_uncovered:
                break
            chosen = Bracketed.from_checkpoint(saved)
            report(index.size - int(n_uncovered), index.size)
    return theta, Prototypes.from_checkpoint(saved)


def _take_step(
    problem: Problem,
    uncovered: UncoveredRows,
    chosen: Bracketed,
    n_uncovered_before: float,
    number: int,
    target: SizeTarget | None,
) -> Arrays:
    """Cover one sample, and return all the prototypes so far as a checkpoint.

    It also holds `theta`, and `n_uncovered`: the rows that were uncovered at the start of the step,
    or 0 if the cover is now complete.
    """
    index, finder, theta = problem.index, problem.radius_finder, problem.theta
    size, seed = index.plan.sample_rows, problem.options.seed
    if number:
        rows = uncovered.sample(chosen.balls(theta), RowSampler(size, [seed, 2, number]))
    else:
        rows = sample_reference(finder, size, seed)
    n_uncovered = rows.population
    last_step_rows = max(LAST_STEP_ROWS, LAST_STEP_ROWS_PER_PROTOTYPE * len(chosen))
    is_last = n_uncovered <= min(len(rows.keys), max(last_step_rows, LAST_STEP_SHARE * index.size))
    is_covered = n_uncovered <= TOLERANCE_SPENT * problem.max_uncovered
    if is_covered or (not is_last and n_uncovered > MAX_SHARE_LEFT * n_uncovered_before):
        del rows
        exact: Prototypes = chosen.narrow_with(finder, chosen[:0], theta, max_undecided=0)
        if not is_covered:
            exact = cover_fast(problem, Coverage(index, theta, uncovered.scratch), exact, 0)
        return exact.to_checkpoint(theta=theta, n_uncovered=0)

    sample = UncoveredSample(problem, chosen, rows, number)
    del rows
    if is_last:
        sample.measure_all(theta * MAX_LAST_RISE if target else theta)
    theta, picks = _search_theta(sample, target) if target else (theta, sample.cover(theta)[0])
    assert picks is not None
    index.run.rounds += 1
    if theta > sample.exact_up_to:
        return sample.add_inliers(picks, theta).to_checkpoint(theta=theta, n_uncovered=n_uncovered)
    return Prototypes.concatenate([sample.chosen, picks]).to_checkpoint(theta=theta, n_uncovered=0)


def _search_theta(sample: "UncoveredSample", target: SizeTarget) -> tuple[float, Prototypes]:
    """Return about the least theta at which the whole cover should fit, and the sample's cover."""
    floor, max_size, n_chosen = sample.problem.theta, target.max_size, len(sample.chosen)
    if n_chosen:
        # Small counts are noisy, and squeezing a step into too little room would send theta far up.
        room = max(max_size - n_chosen, SPARE_SHARE * max_size + 2 * max_size**0.5)
        target = target._replace(max_size=room, first_theta=floor)
    search = ThetaSearch(
        target._replace(floor=floor), TARGET_SHARE, MAX_LATER_RISE if n_chosen else math.inf
    )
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
    """A sample of the rows that `chosen` leaves uncovered at the problem's theta.

    Its radii are estimates, until `measure_all` makes them exact.
    """

    def __init__(self, problem: Problem, chosen: Bracketed, rows: RowSample, number: int) -> None:
        self.problem, self.chosen, self._number = problem, chosen, number
        self.exact_up_to = -math.inf
        self._weight, order = rows.population / len(rows.keys), np.argsort(rows.positions)
        self._rows = problem.index.index_sample(rows.points[order], rows.positions[order])
        self._radii = np.full(len(order), np.nan)

    def measure_all(self, bound: float) -> None:
        """Find every radius up to `bound`, and in the same sweeps those of the `chosen`."""
        problem, slots, n_chosen = self.problem, np.arange(len(self._rows)), len(self.chosen)
        points = self._rows.points_at(slots, problem.index.plan.dtype)
        rows = Prototypes(points, self._radii, slots, self._radii)
        max_undecided = TOLERANCE_UNDECIDED * problem.max_uncovered
        both = self.chosen.narrow_with(problem.radius_finder, rows, bound, max_undecided)
        radii = both.brackets["radius"][n_chosen:]
        self._radii, self.exact_up_to = np.where(np.isnan(radii), np.inf, radii), bound
        self.chosen = both[np.arange(n_chosen)]  # a copy, so that the rest is freed

    def add_inliers(self, picks: Prototypes, theta: float) -> Bracketed:
        """Return the `chosen`, followed by the picks that one sweep proves to be inliers."""
        # In leaf order, consecutive searches read the same rows while they are in the cache.
        search_order = np.argsort(self._rows.find_slots(picks.positions))
        finder, n_chosen = self.problem.radius_finder, len(self.chosen)
        both = self.chosen.narrow_with(finder, picks[search_order], theta, max_undecided=math.inf)
        order = np.append(np.arange(n_chosen), n_chosen + np.argsort(search_order))
        return both[order[both.radii[order] <= theta]]

    def cover(self, theta: float, max_size: float = math.inf) -> tuple[Prototypes | None, float]:
        """Return new prototypes at `theta`, and how many all the uncovered rows should take.

        The prototypes are None if the cover was given up, for being far above `max_size`.
        """
        problem, live = self.problem, all_rows(len(self._rows))
        if theta > problem.theta or self.exact_up_to >= 0:  # the balls may have grown
            self.chosen.balls(theta).mark(self._rows, live)
        max_uncovered = TOLERANCE_SPENT * problem.max_uncovered / self._weight
        is_exact, seeds = theta <= self.exact_up_to, [problem.options.seed, self._number]
        settings = problem.plan_rounds(theta, 0 if is_exact else max_uncovered, seeds)

        state, pieces, n_picks, n_singletons = RoundState(settings), [], 0, 0
        for new in run_in_memory(self._rows, live, self._find_radii, settings, state):
            pieces.append(new)
            n_picks += len(new)
            n_singletons += int(np.count_nonzero(new.gains == 1))
            # Gains only fall, so this is too low rather than too high.
            n_to_come = state.inliers_left / state.gain_per_prototype
            expected = self._extrapolate(n_picks + n_to_come, n_singletons)
            if not state.done and expected > MAX_OVERSHOOT * max_size + max_uncovered:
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

    def _find_radii(self, rows: Index, slots: np.ndarray, limit: float) -> np.ndarray:
        unknown = slots[np.isnan(self._radii[slots])]
        if len(unknown):
            points = rows.points_at(unknown)
            self._radii[unknown] = self.problem.radius_finder.estimate(points, self._number == 0)
        return self._radii[slots]


def _drop_weakest(picks: Prototypes, max_lost: float) -> Prototypes:
    """Drop the picks of least gain, latest first, that together cover at most `max_lost` rows."""
    weakest = np.argsort(-picks.gains, kind="stable")[::-1]
    return picks[np.sort(weakest[np.cumsum(picks.gains[weakest]) > max_lost])]
