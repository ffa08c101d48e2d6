"""Covering a large store in a few sweeps, by measuring only the rows that a rehearsal picked.

Each step draws a sample of the uncovered rows, covers it in memory with estimated radii, and makes
the radii of those picks exact. Only exact radii ever mark a row as covered, so a bad estimate costs
time and never a promise. Once few rows are left, all are measured, and the last step is exact.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from pdd_stream.condensing.covering.fast_cpdd.draws import draw_uncovered
from pdd_stream.condensing.covering.fast_cpdd.driver import FastCover
from pdd_stream.condensing.covering.fast_cpdd.rehearsal import TOLERANCE_SPENT, Rehearsal
from pdd_stream.condensing.covering.marking import Coverage
from pdd_stream.condensing.covering.problem import CoverOptions, Problem
from pdd_stream.condensing.covering.prototypes import Prototypes
from pdd_stream.runtime.disk.workdir import Arrays
from pdd_stream.search.radii import LONGEST_LIST, RadiusFinder
from pdd_stream.search.sampling import seed_key
from pdd_stream.store.ledger import fresh_ledger

# Fewer rows are covered quickly in any case.
LEAST_ROWS = 2**20
# A radius is estimated from at least this many neighbours.
LEAST_RANK = 5
# The rest is measured whole once it is no more than so many rows, or so many for each prototype.
FEW_ROWS, FEW_PER_PROTOTYPE = 8192, 1.5
# A step must shrink the uncovered rows to this share, or the plain rounds take over.
SHRINKING = 0.6
# How far the last step may raise theta.
LAST_RISE = 1.1

# Picks a theta no lower than that of a rehearsal's problem, and covers the sample at it.
Tuner = Callable[[Rehearsal], tuple[float, Prototypes]]


def shortcut_pays(radii_of: RadiusFinder, options: CoverOptions) -> bool:
    """Whether radii are dear and can be estimated, and the options ask only for a whole cover."""
    store = radii_of.store
    return (
        options.method == "fcpdd"
        and options.is_complete
        and options.rho == 1
        and store.resident is None
        and store.is_regrouped
        and store.size >= LEAST_ROWS
        and radii_of.k > LONGEST_LIST
        and radii_of.estimated_rank >= LEAST_RANK
    )


def cover_by_shortcut(problem: Problem, tune: Tuner | None = None) -> tuple[float, Prototypes]:
    """A cover, and its theta: the problem's, unless `tune` raises it along the way."""
    store, run = problem.store, problem.store.run
    theta, chosen, uncovered = problem.theta, Prototypes.none(store.plan), np.inf
    with fresh_ledger(store) as ledger, run.progress.phase("choosing prototypes") as reach:
        for number in count():
            # Balls only grow with theta, so the marks of earlier steps stay true.
            raised, coverage = replace(problem, theta=theta), Coverage(store, ledger, theta)
            step = partial(_step, raised, coverage, chosen, uncovered, number, tune)
            saved = run.step(problem.name(f"shortcut-{number}"), step)
            chosen = Prototypes.joined([chosen, Prototypes.restored(saved, "new")])
            theta, uncovered = float(saved["theta"]), float(saved["uncovered"])
            if not uncovered:
                break
            reach(store.size - int(uncovered), store.size)
    return theta, chosen


def _step(
    problem: Problem,
    coverage: Coverage,
    chosen: Prototypes,
    uncovered_before: float,
    number: int,
    tune: Tuner | None,
) -> Arrays:
    """The new prototypes, their theta, and the rows `uncovered` at the start; 0 if now complete."""
    store, options, theta = problem.store, problem.options, problem.theta

    def result(new: Prototypes, theta: float, uncovered: int) -> Arrays:
        return new.saved("new") | {"theta": np.array(theta), "uncovered": np.array(uncovered)}

    coverage.add(chosen)
    seed = seed_key(options.seed, 2, number)
    sample, uncovered = draw_uncovered(coverage, store.plan.sample_rows, seed)
    if uncovered <= TOLERANCE_SPENT * (options.allowed(store.size) or 0):
        return result(chosen[:0], theta, 0)
    last = uncovered <= min(len(sample.lots), max(FEW_ROWS, FEW_PER_PROTOTYPE * len(chosen)))
    if not last and uncovered > SHRINKING * uncovered_before:
        del sample
        return result(FastCover(problem, coverage, chosen, 0).run()[len(chosen) :], theta, 0)
    rehearsal = Rehearsal(problem, chosen, sample, uncovered, number)
    del sample
    if last:
        rehearsal.measure_all(theta * LAST_RISE if tune else theta)
    theta, picks = tune(rehearsal) if tune else (theta, rehearsal.cover(theta)[0])
    assert picks is not None
    store.run.rounds += 1
    new = rehearsal.measured(picks, theta)
    return result(new, theta, 0 if theta <= rehearsal.exact_up_to else uncovered)
