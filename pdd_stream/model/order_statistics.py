"""The Beta law of a uniform order statistic, which bounds every rate that this package reports."""

import math

import numpy as np


def chance_of_at_least(hits: int, trials: int, rate: float) -> float:
    """Return the probability of `hits` or more in `trials` draws that each hit at `rate`."""
    if hits <= 0 or rate >= 1:
        return float(hits <= trials)
    if hits > trials or rate <= 0:
        return 0.0
    # Terms this far from the mean are below 1e-20, so the cost grows only with the spread.
    mean, reach = trials * rate, 10 * math.sqrt(trials * rate * (1 - rate)) + 40
    first, last = max(int(mean - reach), 0), min(int(mean + reach), trials)
    counts = np.arange(first, last)
    steps = np.log((trials - counts) / (counts + 1)) + math.log(rate) - math.log1p(-rate)
    log_terms = np.concatenate([[0.0], np.cumsum(steps)])
    terms = np.exp(log_terms - log_terms.max())
    return float(terms[max(hits - first, 0) :].sum() / terms.sum())


def order_quantile(rank: int, trials: int, level: float) -> float:
    """Return the `level` quantile of the `rank`-th smallest of `trials` uniform numbers.

    That is Beta(rank, trials + 1 - rank). Rank 0 stands for 0, and rank trials + 1 for 1.
    """
    if not 0 < rank <= trials:
        return float(rank > 0)
    low, high = 0.0, 1.0
    while high - low > 1e-12 * high:
        middle = (low + high) / 2
        if chance_of_at_least(rank, trials, middle) < level:
            low = middle
        else:
            high = middle
    return high
