"""Making a cover: at a given theta, at one that is chosen here, or from an earlier cover.

Which algorithm makes it depends on the options and on the index:

- `method="cpdd"` runs `exact`, wherever the rows are.
- Otherwise a very large index on disk is covered by `sampled`, if `can_cover_by_sampling`.
- All the rest is covered by `fast`.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pdd_stream.cpdd.coverage import Coverage, open_scratch
from pdd_stream.cpdd.exact import cover_exactly
from pdd_stream.cpdd.fast import cover_fast
from pdd_stream.cpdd.problem import CoverOptions, Problem, Prototypes, TooManyPrototypes
from pdd_stream.cpdd.resizing import fill, prune
from pdd_stream.cpdd.sampled import can_cover_by_sampling, cover_by_sampling
from pdd_stream.cpdd.theta import SizeTarget, ThetaSearch, Trial, check_remote_rows, choose_target
from pdd_stream.runtime.cache import Arrays
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.search.rows import TrainingRows

# The search for theta aims at 80% of the size limit, and accepts a cover of 55% or more.
TARGET_SHARE, MIN_SHARE = 0.8, 0.55
# With each trial beyond this many, half as much is good enough.
PATIENT_TRIALS = 3
# Pruning drops at least about this share of a large cover, and seldom more than a tenth. So a
# cover that passes this multiple of the largest size is given up.
MIN_PRUNED_SHARE, MAX_UNPRUNED_SIZE = 0.04, 1.25
# Each old radius is measured again once in every such growth of the data. All of them are, each
# time, while the number of prototypes times k is at most the second figure.
REMEASURE_GROWTH, MAX_CHEAP_REMEASURING = 0.05, 2 * 10**7

# A round figure for one thread of a scan, and the duration from which a scan is announced.
PRODUCTS_PER_SECOND, LONG_SECONDS = 25e9, 30
# Typical sweeps of an index: for one cover, and for finding theta on samples or by whole covers.
COVER_SWEEPS, SAMPLED_SEARCH_SWEEPS, WHOLE_SEARCH_SWEEPS = 13, 16, 35


class Cover(NamedTuple):
    """Prototypes that cover the inliers at `theta`, and the trials that led to that theta."""

    theta: float
    prototypes: Prototypes
    trials: list[Trial]


def cover_at_theta(problem: Problem) -> Cover:
    """Cover the inliers at the problem's theta, with as many prototypes as that takes."""
    if can_cover_by_sampling(problem.radius_finder, problem.options):
        _, chosen = cover_by_sampling(problem)
    else:
        chosen = _extend_cover(problem, Prototypes.empty(problem.index.plan))
    if problem.options.prune:
        chosen = _prune_cover(problem, chosen)
    return Cover(problem.theta, chosen, [])


def choose_cover(
    radius_finder: RadiusFinder,
    rows: TrainingRows,
    positions: np.ndarray,
    rate: float,
    max_prototypes: int | None,
    options: CoverOptions,
    fold: int | None = None,
) -> Cover:
    """Cover at the least suitable theta that fits, and fill any room that the user gave.

    The rows at `positions` choose theta. Each `fold` of a small table has random draws of its own.
    """
    run, by_sampling = radius_finder.index.run, can_cover_by_sampling(radius_finder, options)

    def measure_probes() -> Arrays:
        with run.progress.phase("choosing theta"):
            target, radii = choose_target(
                radius_finder, rows, positions, rate, max_prototypes, by_sampling, options.seed
            )
        return {"target": np.array(target), "radii": radii}

    saved = run.step(f"target-{fold}", measure_probes)
    if fold is None:
        check_remote_rows(radius_finder, rows, positions, saved["radii"])
    target = SizeTarget(*saved["target"].tolist())
    seeds = () if fold is None else (fold,)
    problem = Problem(radius_finder, target.floor, options, extra_seeds=seeds)
    cover = _cover_within_size(problem, target, will_fill=max_prototypes is not None)
    if max_prototypes is None:
        return cover
    filled = fill(replace(problem, theta=cover.theta), cover.prototypes, max_prototypes)
    return cover._replace(prototypes=filled)


def update_cover(
    problem: Problem,
    chosen: Prototypes,
    threshold: float,
    max_prototypes: int | None,
    n_old_rows: int,
) -> tuple[Prototypes, bool]:
    """Extend an earlier cover to an index of new rows, which holds all its old rows too or none.

    Also return whether every radius is now exact.
    """
    # Fast CPDD looks at uncovered rows only, which is what makes an update cheap.
    if problem.options.method == "cpdd":
        problem = replace(problem, options=replace(problem.options, method="fcpdd", tolerance=0.0))
    if n_old_rows:
        n_protected = 0
        chosen, are_exact = _tighten_radii(chosen, problem.radius_finder, n_old_rows)
    else:  # there is no telling which old prototypes are redundant
        n_protected, are_exact = len(chosen), False
    chosen = _extend_cover(problem, chosen)
    # Under `max_prototypes`, redundant ones were added on purpose, and go only to make room.
    if problem.options.prune and (not max_prototypes or len(chosen) > max_prototypes):
        # A threshold below theta rests on old scores, so the rows that it accepts must stay so.
        limits = sorted({*problem.options.limits(problem.theta), min(threshold, problem.theta)})
        chosen = prune(problem.index, chosen, limits, n_protected)
    if max_prototypes and n_old_rows:
        chosen = fill(problem, chosen, max_prototypes)
    return chosen, are_exact


def _tighten_radii(
    old: Prototypes, radius_finder: RadiusFinder, n_old_rows: int
) -> tuple[Prototypes, bool]:
    """Measure the radii that are due again, and also return whether that was all of them.

    Wider balls make others redundant, which keeps a model from swelling over many updates.
    """
    index, radii = radius_finder.index, old.radii.copy()
    # Each prototype has a fixed phase, and a window of phases moves on as the data grows.
    start, stop = (math.log(n_rows) / REMEASURE_GROWTH for n_rows in (n_old_rows, index.size))
    is_due = (old.positions * (math.sqrt(5) - 1) / 2 - start) % 1 < stop - start
    is_due |= len(old) * radius_finder.k <= MAX_CHEAP_REMEASURING
    if is_due.any():
        with index.run.progress.phase("tightening radii"):
            points = old.points if is_due.all() else old.points[is_due]
            radii[is_due] = np.minimum(radii[is_due], radius_finder(points, radii[is_due]))
    return replace(old, radii=radii), bool(is_due.all())


def _prune_cover(problem: Problem, chosen: Prototypes) -> Prototypes:
    limits = problem.options.limits(problem.theta)
    return prune(problem.index, chosen, limits, cache=problem.radius_finder.cache)


def _extend_cover(problem: Problem, chosen: Prototypes) -> Prototypes:
    """Return `chosen`, followed by prototypes for the inliers that they leave uncovered."""
    algorithm = cover_exactly if problem.options.method == "cpdd" else cover_fast
    for stage, limit in enumerate(problem.options.limits(problem.theta)):
        with open_scratch(problem.index) as scratch:
            coverage = Coverage(problem.index, limit, scratch)
            cover = partial(algorithm, problem, coverage, chosen, stage)
            chosen = problem.step(f"covered-{stage}", cover)
    return chosen


def _cover_within_size(problem: Problem, target: SizeTarget, will_fill: bool) -> Cover:
    """Return a cover that fits the target, at the problem's theta or as little above it as found.

    If the caller `will_fill` the cover up, pruning would make room only to have it refilled. The
    cover is then pruned only if it would not fit otherwise.
    """
    run, floor, max_size = problem.index.run, problem.theta, target.max_size
    # A cover by sampling raises theta by itself, so it starts at the floor, and any fit will do.
    by_sampling = can_cover_by_sampling(problem.radius_finder, problem.options)
    search = ThetaSearch(target, TARGET_SHARE)
    theta, best = floor if by_sampling else search.propose(), None
    while True:
        attempt = replace(problem, theta=theta)
        try_cover = partial(_try_cover, attempt, target, will_fill, by_sampling)
        saved = run.step(attempt.checkpoint_name("trial"), try_cover)
        theta, size = float(saved["theta"]), float(saved["size"])
        search.record(theta, size)
        if size <= max_size:
            best = Cover(theta, Prototypes.from_checkpoint(saved), search.trials)
        min_size = MIN_SHARE * max_size / 2 ** max(len(search.trials) - PATIENT_TRIALS, 0)
        if best and (by_sampling or best.theta == floor or len(best.prototypes) >= min_size):
            return best
        tried, theta = theta, search.propose()
        run.progress.say(
            f"Theta = {tried:.6g} takes about {size:,.0f} prototypes, with room for "
            f"{max_size:,.0f}; trying {theta:.6g}."
        )


def _try_cover(problem: Problem, target: SizeTarget, will_fill: bool, by_sampling: bool) -> Arrays:
    """Return a checkpoint with a cover's `theta` and `size`, and its prototypes if they fit."""
    prunes, nothing = problem.options.prune, Prototypes.empty(problem.index.plan)
    try:
        if by_sampling:
            room = target.max_size / (1 - MIN_PRUNED_SHARE) if prunes else target.max_size
            limited = replace(problem, max_size=MAX_UNPRUNED_SIZE * room + 8)
            theta, chosen = cover_by_sampling(limited, target._replace(max_size=room))
        else:
            room = MAX_UNPRUNED_SIZE * target.max_size + 8 if prunes else target.max_size
            theta, chosen = problem.theta, _extend_cover(replace(problem, max_size=room), nothing)
    except TooManyPrototypes as error:
        return nothing.to_checkpoint(theta=error.theta, size=error.expected_size)
    if prunes and (len(chosen) > target.max_size or not will_fill):
        chosen = _prune_cover(replace(problem, theta=theta), chosen)
    kept = chosen if len(chosen) <= target.max_size else nothing
    return kept.to_checkpoint(theta=theta, size=len(chosen))


def announce_cost(
    radius_finder: RadiusFinder, options: CoverOptions, input_bytes: int, has_theta: bool
) -> None:
    """Tell the user if scans will take long, and how often the rows will be read from disk."""
    index, run = radius_finder.index, radius_finder.index.run
    # A candidate takes one scan for its radius and up to another for its ball.
    seconds = 2 * index.size * index.plan.width / (PRODUCTS_PER_SECOND * run.threads.count)
    if not index.has_boxes and seconds * index.size > LONG_SECONDS:
        run.progress.say(
            "A spatial index does not speed up these rows, so each candidate is compared with all "
            f"{index.size:,}: at most about {_format_duration(1000 * seconds)} for 1,000 "
            f"candidates, and {_format_duration(seconds * index.size)} if every row is tried. A "
            "small model needs the fewest."
        )
    if index.resident is not None or options.method == "cpdd":
        return
    if has_theta:
        sweeps = COVER_SWEEPS
    elif can_cover_by_sampling(radius_finder, options):
        sweeps = SAMPLED_SEARCH_SWEEPS
    else:
        sweeps = WHOLE_SEARCH_SWEEPS
    sweep_bytes = sum(part.cost() for part in index.parts)
    total = run.bytes_read + sweeps * len(options.limits(1.0)) * sweep_bytes
    run.progress.say(f"In all, this will take about {total / input_bytes:.0f} reads of the rows.")


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.0f} h"
