"""`scale` is fitted on the training rows alone."""

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pdd_stream as ps
from pdd_stream.model.fitted import as_fitted


def expected(rows, scale):
    if scale == "standard":
        return rows.mean(axis=0), rows.std(axis=0)
    if scale == "minmax":
        return rows.min(axis=0), np.ptp(rows, axis=0)
    lower, middle, upper = np.percentile(rows, [25, 50, 75], axis=0)
    return middle, upper - lower


@pytest.mark.parametrize("scale", ["standard", "robust", "minmax"])
@pytest.mark.parametrize("theta", [None, 0.8])
def test_against_numpy(rng, scale, theta, anywhere):
    rows = rng.standard_normal((1000, 3)) * [1e-3, 1, 1e4] + [1e3, 0, 0]
    trained = rng.random(1000) < 0.8
    rows[~trained] *= 50
    model = ps.condense(ps.open_table(rows, where=trained.copy()), scale=scale, theta=theta)
    for start, stop in model.held_out:
        trained[start:stop] = False
    centre, divisor = expected(rows[trained], scale)
    assert_allclose(as_fitted(model).transform.centre, centre, rtol=1e-9)
    assert_allclose(as_fitted(model).transform.divisor, divisor, rtol=1e-9)
    assert_array_equal(model.prototypes, rows[model.rows])
    points = (rows - centre) / divisor
    radii = oracle.kth_distances(points[model.rows], points[trained], model.k)
    assert_allclose(model.radii, radii, rtol=1e-6)


@pytest.mark.parametrize("scale", ["standard", "robust", "minmax"])
def test_a_constant_column_is_left_unscaled(rng, scale, anywhere):
    rows = np.column_stack([np.full(900, 0.1), rng.standard_normal(900)])
    assert as_fitted(ps.condense(rows, scale=scale, theta=1)).transform.divisor[0] == 1


def test_a_zero_quartile_range_falls_back_to_the_deviation(rng):
    rows = (rng.random((900, 1)) < 0.1) * 7.0
    assert_allclose(
        as_fitted(ps.condense(rows, scale="robust", theta=1)).transform.divisor, rows.std()
    )


@pytest.mark.parametrize("unit", [1e-200, 1e140])
def test_squares_neither_vanish_nor_overflow(rng, unit, anywhere):
    rows = rng.standard_normal((900, 2))
    model = ps.condense(rows * unit, scale="standard", theta=1)
    assert_allclose(as_fitted(model).transform.divisor / unit, rows.std(axis=0))


def test_quartiles_of_more_rows_than_fit(rng):
    rows = np.sort(rng.standard_normal((300_000, 1)), axis=0)
    model = ps.condense(rows, scale="robust", theta=1, k=4, memory="8MB")
    assert_allclose(as_fitted(model).transform.divisor, expected(rows, "robust")[1], rtol=0.01)
