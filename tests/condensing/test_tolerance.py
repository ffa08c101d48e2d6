"""The test by which Fast CPDD stops early."""

import numpy as np
import pytest
from scipy.stats import hypergeom

from pdd_stream.cpdd.fast import RISK, has_few_inliers


@pytest.mark.parametrize("allowed", [0, 30, 400, 5000])
@pytest.mark.parametrize("sample", [50, 1000, 9000])
def test_too_many_inliers_seldom_pass_for_few(sample, allowed):
    found = np.arange(sample + 1)
    chances = hypergeom.pmf(found, 10_000, allowed + 1, sample)
    for check in (1, 7):
        passes = [has_few_inliers(count, sample, 10_000, check, allowed) for count in found]
        assert chances[passes].sum() <= RISK / (check * (check + 1))


def test_clear_evidence_suffices():
    assert has_few_inliers(2, 1000, 10_000, 1, max_inliers=400)
    assert has_few_inliers(3, 100, 100, 1, max_inliers=3)
    assert not has_few_inliers(4, 100, 100, 1, max_inliers=3)
