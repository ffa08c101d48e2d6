"""Distance-based outliers against a count of every pair."""

import math

import h5py
import numpy as np
import oracle
import pytest
from numpy.testing import assert_array_equal
from shapes import SHAPES

import pdd_stream as ps


def by_counting(rows, far_rows, distance, metric="euclidean"):
    return np.flatnonzero((oracle.distances(rows, rows, metric) > distance).sum(axis=1) >= far_rows)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_outliers_are_those_of_the_definition(shape, route, anywhere):
    rng = np.random.default_rng(list(SHAPES).index(shape))
    rows = SHAPES[shape](rng, 400, int(rng.choice([1, 2, 3, 12])))
    metric = str(rng.choice(["euclidean", "manhattan", "chebyshev"]))
    d = oracle.distances(rows, rows, metric)
    for far_rows in (50, 320, 396):
        # Some row's own radius, so that a tie at the boundary is certain.
        distance = float(np.quantile(np.sort(d)[:, 400 - far_rows], 0.8, method="lower"))
        found = ps.distance_outliers(rows, far_rows / 400, distance, metric=metric)
        assert_array_equal(found, np.flatnonzero((d > distance).sum(axis=1) >= far_rows))


def test_angular_outliers(rng, anywhere):
    rows = rng.standard_normal((500, 3)) + 2
    expected = by_counting(rows, 495, 0.15, "angular")
    assert 0 < len(expected) < 250
    assert_array_equal(ps.distance_outliers(rows, 0.99, 0.15, metric="angular"), expected)


@pytest.mark.parametrize(
    ("fraction", "count"),
    [(0.07, 100), (np.float32(0.07), 100), (1 - 0.93, 100), (0.0701, 7), (1e-20, 100), (1, 0)],
)
def test_a_fraction_counts_rows_as_it_was_written(fraction, count):
    rows = np.repeat([[0.0], [10.0]], [93, 7], axis=0)
    assert math.ceil(0.07 * 100) == 8
    assert len(ps.distance_outliers(rows, fraction, 1.0)) == count


def test_a_row_exactly_at_the_distance_is_not_beyond_it():
    rows = np.array([[0.0], [1.0], [3.0]])
    assert_array_equal(ps.distance_outliers(rows, 2 / 3, 1.0), [2])
    assert_array_equal(ps.distance_outliers(rows, 2 / 3, 2.0), [])


def test_positions_count_skipped_rows_across_files(rng, tmp_path, anywhere):
    rows = rng.standard_normal((900, 2))
    rows[::9, 1] = np.nan
    for name, part in (("a", rows[:250]), ("b", rows[250:])):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file.create_dataset("X", data=part, compression="gzip")
    usable = np.flatnonzero(np.isfinite(rows).all(axis=1))
    table = ps.open_table(str(tmp_path / "*.h5"), missing="skip")
    expected = usable[by_counting(rows[usable], 792, 0.3)]
    assert_array_equal(ps.distance_outliers(table, 0.99, 0.3), expected)


@pytest.mark.parametrize(
    ("rows", "fraction", "distance", "cause"),
    [(5, 0, 1, "fraction"), (5, 99, 1, "fraction"), (5, 0.5, -1, "distance"), (0, 0.5, 1, "rows")],
)
def test_bad_input_is_refused(rows, fraction, distance, cause):
    with pytest.raises(ps.InputError, match=cause):
        ps.distance_outliers(np.ones((rows, 2)), fraction, distance)
