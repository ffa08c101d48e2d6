"""Finding a theta whose complete cover fits under a ceiling, in few trials.

The size of a cover rises with theta while rows turn into inliers, and then falls as balls grow.
The search stays on the falling side, by never going below a floor at which most rows are inliers.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pdd_stream.condensing.covering.problem import Problem, TooManyPrototypes
from pdd_stream.condensing.covering.prototypes import Prototypes
from pdd_stream.condensing.covering.stages import cover
from pdd_stream.condensing.finishing.pruning import prune_cover

DEFAULT_CEILING = 100_000
# A cover is aimed at this share of the ceiling, and is good enough from that share up.
AIM, ENOUGH = 0.8, 0.55
# Pruning seldom drops more than a tenth, so a cover this far above the ceiling is given up.
BEFORE_PRUNING = 1.25
# With each trial beyond this many, half as much is good enough.
PATIENCE = 3


class Trial(NamedTuple):
    theta: float
    size: float  # an estimate, if it was given up

    def told(self, most: int, following: float) -> str:
        return (
            f"Theta = {self.theta:.6g} takes about {self.size:,.0f} prototypes, with room for "
            f"{most:,}; trying {following:.6g}."
        )


class Guess(NamedTuple):
    """Around `theta`, the size is thought to fall as theta to the power `-steepness`."""

    theta: float
    steepness: float


def guess_theta(tight: np.ndarray, loose: np.ndarray, sampled: int, most: int, rows: int) -> Guess:
    """Judge by the scores that random prototypes give to held-out rows.

    `tight` are from `sampled` of the `rows`, and `loose` from an eighth as many.
    """
    # The more prototypes there is room for, the more of the remote rows can have their own.
    level = min(max(1 - 2.3 * most / rows, 0.3), 0.98)
    low, high = (float(np.quantile(scores, level)) for scores in (tight, loose))
    steepness = math.log(8) / math.log(high / low) if high > low > 0 else 4
    steepness = min(max(steepness, 1), 16)
    # With copies everywhere, all scores can be 0 and yet some rare rows need a positive theta.
    low = low or float(loose.max()) / 8 or 1.0
    return Guess(low * (sampled / most) ** (1 / steepness), steepness)


def cover_within(
    problem: Problem, most: int, guess: Guess, first: float, filling: bool
) -> tuple[Problem, Prototypes, list[Trial]]:
    """A cover of at most `most` prototypes, at `problem.theta` or as little above it as is found.

    If `filling` is to follow, pruning would make room only to refill it, so it waits for a need.
    """
    floor, trials, best = problem.theta, [], None
    ceiling = BEFORE_PRUNING * most + 8 if problem.options.prune else most
    theta = max(first, floor)
    while True:
        attempt = replace(problem, theta=theta, ceiling=ceiling)
        chosen, size = _try(attempt, most if filling else 0)
        trials.append(Trial(theta, size))
        if size <= most:
            assert chosen is not None
            best = attempt, chosen
        del chosen
        enough = ENOUGH * most / 2 ** max(len(trials) - PATIENCE, 0)
        if best and (best[0].theta == floor or len(best[1]) >= enough):
            return *best, trials
        theta = max(next_theta(trials, most, guess), floor)
        problem.store.run.progress.say(trials[-1].told(most, theta))


def _try(problem: Problem, prune_above: int) -> tuple[Prototypes | None, float]:
    run, name = problem.store.run, problem.name("trial")
    if saved := run.checkpoints.load(name):
        whole = "chosen.radii" in saved
        return Prototypes.restored(saved, "chosen") if whole else None, float(saved["size"])
    try:
        chosen = cover(problem)
    except TooManyPrototypes as error:
        run.save(name, {"size": np.array(error.expected)})
        return None, float(error.expected)
    if problem.options.prune and len(chosen) > prune_above:
        chosen = prune_cover(problem, chosen)
        run.save(name, chosen.saved("chosen") | {"size": np.array(len(chosen))})
    return chosen, len(chosen)


def next_theta(trials: list[Trial], most: float, guess: Guess, aimed_share: float = AIM) -> float:
    """Follow a power law through the trials nearest to the aim."""
    aim = max(aimed_share * most, 1)
    over = max((trial for trial in trials if trial.size > most), default=None)
    under = min((trial for trial in trials if trial.size <= most), default=None)
    if over and under and over.theta > 0:
        share = math.log(over.size / aim) / math.log(over.size / max(under.size, 0.5))
        # A cover of one or two stays so at any larger theta, which says nothing of the slope.
        share = min(max(share, 0.15), 0.85 if under.size > 2 else 0.5)
        return over.theta * (under.theta / over.theta) ** share
    last, steepness = under or trials[-1], guess.steepness
    if last.theta == 0:
        return guess.theta
    if len(trials) > 1 and not (over and under) and min(trials[-2]) > 0 and last.size > 0:
        before = trials[-2]
        seen = math.log(before.size / last.size) / math.log(last.theta / before.theta)
        steepness = min(max(seen, steepness / 3 ** (len(trials) - 1)), 2 * steepness)
    step = math.log(max(last.size, 0.5) / aim) / steepness
    # Sizes can be rough or flat, so long strides are earned by short ones that fell short.
    stride = min(0.5 * 1.6 ** len(trials), 20)
    return last.theta * math.exp(min(max(step, -stride), stride))
