"""The figures that Angiulli's paper reports."""

from importlib.resources import files

import h5py
import numpy as np
import pytest

import pdd_stream as ps


@pytest.mark.parametrize(
    ("theta", "size", "rate"), [(10, 911, 92.2), (20, 106, 82.6), (30, 57, 68.6)]
)
@pytest.mark.slow
def test_cpdd_on_shuttle(theta, size, rate):
    with h5py.File(files("pdd_stream") / "data" / "shuttle.h5") as file:
        rows, normal = file["X"][:], file["y"][:] == 0
    model = ps.condense(rows[normal], k=8, theta=theta, method="cpdd", prune=False)
    assert len(model) == size
    assert round(100 * np.mean(model.predict(rows[~normal]) == -1), 1) == rate


@pytest.mark.parametrize(
    ("width", "theta", "size", "candidates"), [(1, 0.13, 57, 0.0010), (2, 0.68, 431, 0.0017)]
)
def test_fast_cpdd_on_a_million_normal_rows(rng, width, theta, size, candidates):
    rows = rng.standard_normal((10**6, width))
    model = ps.condense(rows, k=1000, theta=theta, tolerance=None, prune=False)
    assert len(model) == pytest.approx(size, rel=0.2)
    assert model.stats["candidates"] / len(rows) == pytest.approx(candidates, rel=0.5)
