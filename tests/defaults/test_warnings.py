"""Each warning comes for its cause, and none for ordinary rows."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import pdd_stream as ps

pytestmark = pytest.mark.filterwarnings("error::pdd_stream.DataWarning")


@pytest.mark.parametrize("options", [{}, {"scale": "standard"}, {"theta": 1e6}])
@pytest.mark.parametrize(("sign", "word"), [(1, "rises"), (-1, "falls")])
def test_a_time_among_the_features(rng, options, sign, word):
    frame = pd.DataFrame(rng.standard_normal((2000, 2)), columns=["a", "b"])
    frame["day"] = sign * (np.arange(2000) // 100)
    with pytest.warns(ps.DataWarning, match=f"'day' only {word}") as caught:
        ps.condense(ps.open_table(frame, where=rng.random(2000) < 0.2), **options)
    assert [one.filename for one in caught] == [__file__]
    ps.condense(ps.open_table(frame, index="day"), **options)


@pytest.mark.parametrize("width", [4, 40])
def test_a_dominant_column(rng, anywhere, width):
    rows = rng.standard_normal((600, width))
    rows[:, 2] *= 100
    with pytest.warns(ps.DataWarning, match="Column 2 dominates.*scale"):
        ps.condense(rows, scale=None)
    ps.condense(rows)
    ps.condense(rows, scale="standard")


def test_scattered_noise(rng):
    rows = rng.standard_normal((10_000, 5))
    rows[::80] = rng.uniform(-40, 40, (125, 5))
    with pytest.warns(ps.DataWarning, match=r"About 1\.\d% of the rows have radii far above"):
        ps.condense(rows)


def test_groups_smaller_than_k(rng):
    rows = rng.standard_normal((5000, 3))
    rows[:150] += np.repeat(rng.uniform(-200, 200, (10, 3)), 15, axis=0)
    rows = rng.permutation(rows)
    with pytest.warns(ps.DataWarning, match="lower k from 30"):
        ps.condense(rows, k=30)
    ps.condense(rows, k=4)


@pytest.mark.parametrize("width", [1, 2, 8])
@pytest.mark.parametrize("law", ["standard_normal", "exponential", "lognormal", "poisson"])
def test_ordinary_rows_are_quiet(rng, law, width):
    for n in (200, 3000):
        rows = getattr(rng, law)(size=(n, width))
        ps.condense(rows)
        ps.condense(np.column_stack([rows, np.ones(n)]))


def test_the_shuttles_normal_rows_are_quiet():
    with h5py.File(Path(ps.__file__).parent / "data" / "shuttle.h5") as file:
        rows = file["X"][:][file["y"][:] == 0]
    for seed in range(5):
        ps.condense(rows, seed=seed)
