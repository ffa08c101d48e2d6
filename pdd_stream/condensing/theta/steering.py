"""Meeting a ceiling on a large store, where trials are rehearsed on samples and one cover is made.

The first sample settles theta roughly. Each later one, of the rows still uncovered, shows better
how large the cover will be, and theta rises if it must. The prototypes so far stay valid.
"""

import math
from dataclasses import replace
from functools import partial

from pdd_stream.condensing.covering.fast_cpdd.rehearsal import Rehearsal
from pdd_stream.condensing.covering.fast_cpdd.shortcut import cover_by_shortcut
from pdd_stream.condensing.covering.problem import Problem, TooManyPrototypes
from pdd_stream.condensing.covering.prototypes import Prototypes
from pdd_stream.condensing.finishing.pruning import prune_cover
from pdd_stream.condensing.theta.trials import BEFORE_PRUNING, Guess, Trial, next_theta

# A rehearsal is aimed at this share of the room left, and may leave that share of all room unused.
AIM, SLACK = 0.96, 0.05
MOST_REHEARSALS = 8
# A later step always has this share of the room, since pruning may yet win it back.
SPARE = 0.01
# What is left after the first step shrinks far faster with theta than a whole cover, and a stride
# too far cannot be taken back. So each later rehearsal raises theta by at most this factor.
LATER_RISE = 1.03
# Pruning drops at least about this share of a large cover, so it may be so much over its ceiling.
PRUNED = 0.04


def steer_within(
    problem: Problem, most: int, guess: Guess, first: float, filling: bool
) -> tuple[Problem, Prototypes, list[Trial]]:
    """What `cover_within` returns, but seldom with more than one trial."""
    run, pruning, trials = problem.store.run, problem.options.prune, []
    room = most / (1 - PRUNED) if pruning else most
    problem = replace(problem, ceiling=BEFORE_PRUNING * room + 8)
    while True:
        try:
            theta, chosen = cover_by_shortcut(problem, partial(_tune, room, guess, first))
        except TooManyPrototypes as error:
            trials.append(Trial(error.theta, error.expected))
        else:
            problem = replace(problem, theta=theta)
            if pruning and (not filling or len(chosen) > most):
                chosen = _pruned(problem, chosen)
            trials.append(Trial(theta, len(chosen)))
            if len(chosen) <= most:
                return problem, chosen, trials
            del chosen
        problem = replace(problem, theta=next_theta(trials, most, guess))
        run.progress.say(trials[-1].told(most, problem.theta))


def _pruned(problem: Problem, chosen: Prototypes) -> Prototypes:
    saved = problem.store.run.step(
        problem.name("pruned"), lambda: prune_cover(problem, chosen).saved("chosen")
    )
    return Prototypes.restored(saved, "chosen")


def _tune(
    room: float, guess: Guess, first: float, rehearsal: Rehearsal
) -> tuple[float, Prototypes]:
    """About the least theta at which the whole cover is expected to fit in `room`."""
    floor, trials, best = rehearsal.problem.theta, [], None
    theta, left = max(first, floor), room
    if len(rehearsal.chosen):
        # Small counts are noisy, and squeezing a step into too little room would send theta far up.
        theta, left = floor, max(room - len(rehearsal.chosen), SPARE * room + 2 * room**0.5)
    for _ in range(MOST_REHEARSALS):
        picks, size = rehearsal.cover(theta, left)
        trials.append(Trial(theta, size))
        if picks is not None and size <= left:
            best = theta, picks
            if theta == floor or left - size <= SLACK * room:
                break
        most_theta = LATER_RISE * theta if len(rehearsal.chosen) and theta else math.inf
        theta = max(min(next_theta(trials, left, guess, AIM), most_theta), floor)
    if best is None:
        raise TooManyPrototypes(trials[-1].theta, max(len(rehearsal.chosen) + size, room + 1))
    return best
