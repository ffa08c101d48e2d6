"""`knn`, and the k-th distance over an index."""

from itertools import product

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from shapes import SHAPES

import pdd_stream as ps
from pdd_stream.runtime.run import Run
from pdd_stream.search import radii
from pdd_stream.search.building import build_index
from pdd_stream.search.rows import TrainingRows
from pdd_stream.search.transform import Transform
from pdd_stream.tables import as_table


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
@pytest.mark.parametrize("k", [1, 7, 700])
def test_knn_is_exact_with_ties_to_the_earlier_row(rng, metric, k, route, anywhere):
    rows, queries = rng.integers(0, 5, (1500, 3)), rng.integers(-1, 6, (300, 3))
    found = ps.knn(iter(np.array_split(rows, 4)), queries, k, metric=metric)
    for ours, expected in zip(found, oracle.knn(queries, rows, k, metric), strict=True):
        assert_array_equal(ours, expected)


def test_knn_by_angle(rng):
    rows, queries = rng.standard_normal((2, 200, 30))
    distances, positions = ps.knn(rows, 1e-200 * queries, 4, metric="angular")
    assert_allclose(distances, oracle.knn(queries, rows, 4, "angular")[0], rtol=1e-12)
    assert_array_equal(positions, oracle.knn(queries, rows, 4, "angular")[1])


def test_knn_keeps_positions_and_results_aligned_around_skipped_rows():
    rows = ps.open_table(np.array([[0.0], [np.nan], [2.0]]), missing="skip")
    distances, positions = ps.knn(rows, rows, 2)
    assert_array_equal(distances, [[0, 2], [np.nan, np.nan], [0, 2]])
    assert_array_equal(positions, [[0, 2], [-1, -1], [2, 0]])
    with pytest.raises(ps.InputError, match="only 2 usable rows"):
        ps.knn(rows, rows, 3)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_kth_distance_by_counting(rng, shape, route, tiny_partitions, monkeypatch):
    rows = SHAPES[shape](rng, 2500, 3)
    queries = rows[:20]
    with Run("1GB", threads=1) as run:
        index = build_index(TrainingRows(as_table(rows), Transform()), run)
        assert_array_equal(index.nearest(queries, 5)[1], oracle.knn(queries, rows, 5)[1])
        for k in (500, 2500):
            expected, find = oracle.kth_distances(queries, rows, k), radii.RadiusFinder(index, k)
            # Without any allowance for chance, many of the first shells miss.
            for deviations, bound in product((3.5, 0.0), (np.inf, np.sort(expected)[10])):
                monkeypatch.setattr(radii, "DEVIATIONS", deviations)
                within = np.where(expected <= bound, expected, np.inf)
                assert_array_equal(find(queries, bound), within)


def test_a_million_neighbours_are_counted_in_a_small_budget(rng):
    rows = rng.standard_normal((1_500_000, 2)).astype(np.float32)
    with Run("16MB") as run:
        index = build_index(TrainingRows(as_table(rows), Transform()), run)
        found = radii.RadiusFinder(index, 10**6)(rows[:5])
    assert_array_equal(found, oracle.kth_distances(rows[:5], rows, 10**6))
