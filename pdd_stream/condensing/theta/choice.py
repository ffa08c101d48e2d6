"""Choosing k and theta, and with them the prototypes, when the user gives no theta.

docs/quality.md has the measurements behind the defaults.
"""

from typing import Any, NamedTuple

import numpy as np

from pdd_stream.condensing.covering.fast_cpdd.shortcut import shortcut_pays
from pdd_stream.condensing.covering.problem import CoverOptions, Problem
from pdd_stream.condensing.covering.prototypes import Prototypes
from pdd_stream.condensing.finishing.filling import fill
from pdd_stream.condensing.theta.probes import Probes, theta_level
from pdd_stream.condensing.theta.steering import steer_within
from pdd_stream.condensing.theta.trials import DEFAULT_CEILING, cover_within, guess_theta
from pdd_stream.preparing.requests import Request
from pdd_stream.search.radii import RadiusFinder

ROWS_PER_K, LEAST_K, MOST_K = 1000, 4, 1000
# Few prototypes need wide balls, and a ball's width is what the radius leaves of theta.
PROTOTYPES_PER_K, LEAST_TIGHT_K = 1000, 3


class Choice(NamedTuple):
    problem: Problem
    chosen: Prototypes
    stats: dict[str, Any]


def default_k(rows: int, max_prototypes: int | None) -> int:
    k = min(max(rows // ROWS_PER_K, LEAST_K), MOST_K, rows)
    if max_prototypes is None:
        return k
    return min(k, max(max_prototypes // PROTOTYPES_PER_K, LEAST_TIGHT_K))


def choose(
    radii_of: RadiusFinder, probes: Probes, request: Request, options: CoverOptions
) -> Choice:
    store, most = radii_of.store, request.max_prototypes or DEFAULT_CEILING
    level = theta_level(request.rate)
    tight, loose = probes.radii + probes.near, probes.radii + probes.far
    guess = guess_theta(tight, loose, int(probes.sampled), most, store.size)
    if request.max_prototypes is None:
        first = floor = float(np.quantile(probes.scores, level, method="lower"))
    else:
        level = max(level, min(most / store.size, 1))
        floor = float(np.quantile(probes.radii, level, method="higher"))
        first = max(guess.theta, floor) if tight.any() else floor
    filling = request.max_prototypes is not None
    problem = Problem(radii_of, floor, options)
    if shortcut_pays(radii_of, options):
        problem, chosen, trials = steer_within(problem, most, guess, first, filling)
    else:
        problem, chosen, trials = cover_within(problem, most, guess, first, filling)
    stats = {"trials": [{"theta": one.theta, "prototypes": round(one.size)} for one in trials]}
    if filling:
        chosen = fill(problem, chosen, most)
    return Choice(problem, chosen, stats)
