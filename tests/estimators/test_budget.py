"""Fitting and scoring from a file over twice the budget."""

import numpy as np
import peak
import pytest

pytestmark = pytest.mark.slow

BUDGET = 16 * 10**6
JOB = """
from pdd_stream.estimators import *
result = eval(detector).set_params(memory=memory, threads=2).fit(data).predict(points)
"""


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("large") / "rows.npy"
    np.save(path, rng.standard_normal((110_000, 1)) @ rng.standard_normal((1, 40)))
    assert path.stat().st_size > 2 * BUDGET
    yield path
    path.unlink()


@pytest.mark.parametrize(
    "detector",
    [
        "FSEOCC(FastCPDD(k=5, theta=2), n_clusters=12, theta=0)",
        "NNDD(k=20, norm=1, theta=9)",
        "CNNDD(theta=3)",
    ],
)
def test_the_process_stays_within_the_budget(detector, large_file):
    few = np.array(np.load(large_file, mmap_mode="r")[: 12_000 if "FSEOCC" in detector else 40_000])
    points = np.vstack([few[:500], few[:500] + 100])
    names = {"data": str(large_file), "detector": detector, "points": points}
    labels = peak.within(BUDGET, JOB, {"data": few}, **names)
    assert np.mean(labels[:500] == 1) > 0.95 and (labels[500:] == -1).all()
