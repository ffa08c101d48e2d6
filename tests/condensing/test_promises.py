"""Promises 1, 2 and 4 against the oracle: on both kernels, in memory and beyond it."""

from functools import cache

import numpy as np
import oracle
import pytest
from numpy.testing import assert_array_equal
from shapes import SHAPES

import pdd_stream as ps

pytestmark = pytest.mark.usefixtures("route", "anywhere")


@cache
def draw_case(seed, shape):
    rng = np.random.default_rng([seed, list(SHAPES).index(shape)])
    rows = SHAPES[shape](rng, int(rng.integers(500, 1100)), int(rng.choice([1, 2, 3, 6, 20])))
    metric = str(rng.choice(["euclidean", "manhattan", "chebyshev"]))
    k = int(rng.choice([1, 2, 5, 60]))
    radii = oracle.kth_distances(rows, rows, k, metric)
    # Theta is some row's exact distance to a neighbour, so ties at the boundary are certain.
    farther = oracle.kth_distances(rows, rows, k + int(rng.choice([0, 3])), metric)
    theta = float(np.quantile(farther, rng.choice([0.5, 0.9, 1.0]), method="lower"))
    options = {"k": k, "theta": theta, "metric": metric, "rho": float(rng.choice([1, 1, 0.7]))}
    return rows, radii, options


@cache
def oracles_choices(shape, eta):
    rows, _, options = draw_case(2, shape)
    return oracle.cpdd(rows[:500], eta=eta, **options)


def scores_of(rows, model, metric):
    return oracle.scores(rows, rows[model.rows], model.radii, metric)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("prune", [False, True])
def test_fast_cpdd_is_sound_and_complete(shape, prune):
    rows, radii, options = draw_case(prune, shape)
    model = ps.condense(rows, tolerance=0, prune=prune, **options)
    assert_array_equal(model.prototypes, rows[model.rows])
    assert_array_equal(model.radii, radii[model.rows])
    assert len(set(model.rows)) == len(model.rows)
    scores = scores_of(rows, model, options["metric"])
    for limit in (options["theta"], options["rho"] * options["theta"]):
        assert (scores[radii <= limit] <= limit).all()


@pytest.mark.parametrize("shape", ["normal", "grid", "tenths", "duplicates", "offset"])
@pytest.mark.parametrize("eta", [1.0, 0.8])
@pytest.mark.slow
def test_cpdd_makes_the_oracles_choices(shape, eta):
    rows, _, options = draw_case(2, shape)
    model = ps.condense(rows[:500], method="cpdd", prune=False, eta=eta, **options)
    assert_array_equal(model.rows, oracles_choices(shape, eta))


def test_angular_is_euclidean_between_unit_rows(rng):
    rows = rng.standard_normal((600, 4)) * rng.lognormal(size=(600, 1))
    model = ps.condense(rows, k=5, theta=0.3, metric="angular", tolerance=0)
    radii = oracle.kth_distances(rows, rows, 5, "angular")
    assert_array_equal(model.prototypes, rows[model.rows])
    np.testing.assert_allclose(model.radii, radii[model.rows], rtol=1e-12)
    assert (model.predict(rows)[radii <= 0.3] == 1).all()


@pytest.mark.parametrize("method", ["fcpdd", "cpdd"])
@pytest.mark.slow
def test_threads_and_chunking_change_nothing(rng, method):
    rows = np.sort(rng.integers(0, 12, (900, 3)), axis=0) + rng.integers(0, 3, (900, 3))
    options = {"k": 6, "theta": 1.5, "method": method, "seed": 3}
    first = ps.condense(rows, threads=1, **options)
    chunks = iter(np.array_split(rows.astype(np.float32), 7))
    for other in (
        ps.condense(rows, threads=8, **options),
        ps.condense(chunks, threads=2, **options),
    ):
        assert_array_equal(other.rows, first.rows)
        assert_array_equal(other.radii, first.radii)


@pytest.mark.slow
def test_a_tolerance_bounds_the_inliers_left_among_many_outliers(rng):
    rows = np.vstack([rng.standard_normal((1500, 2)), rng.uniform(-300, 300, (1500, 2))])
    inliers = oracle.kth_distances(rows, rows, 4) <= 0.2
    sizes = {}
    for tolerance in (0, 0.01, 0.1):
        model = ps.condense(rows, k=4, theta=0.2, tolerance=tolerance)
        missed = np.count_nonzero(scores_of(rows, model, "euclidean")[inliers] > 0.2)
        assert missed <= tolerance * len(rows)
        sizes[tolerance] = len(model)
    assert sizes[0.1] <= sizes[0]


def test_eta_is_a_floor_on_the_gain_in_fast_cpdd(rng):
    rows = rng.standard_normal((1000, 2))
    model = ps.condense(rows, k=20, theta=0.6, eta=0.5, prune=False)
    assert 0 < len(model) < len(ps.condense(rows, k=20, theta=0.6, prune=False))
    assert model.gains.min() > 10
