"""What a scorer must give on any traversal."""

import numpy as np
from numpy.testing import assert_array_equal

from pdd_stream.runtime.parallel import Threads


def check_least(scorer, queries, sums):
    """`sums` holds the oracle's d + r for each query and prototype."""
    lowest = sums.min(axis=1)
    for enough in (-np.inf, np.sort(lowest)[-4]):
        scores, winners = scorer.min_score(queries, Threads(2), enough)
        above = lowest > enough
        assert_array_equal(scores, sums[np.arange(len(sums)), winners])
        assert_array_equal(winners[above], sums.argmin(axis=1)[above])
        assert (scores[~above] <= enough).all()
