"""Copies of rows and of queries are searched once, and change no result."""

import numpy as np
import oracle
import pytest
from numpy.testing import assert_array_equal

import pdd_stream as ps
from pdd_stream.runtime.run import Run
from pdd_stream.search import duplicates
from pdd_stream.search.building import build_index
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.search.rows import TrainingRows
from pdd_stream.search.transform import Transform
from pdd_stream.tables import as_table


@pytest.fixture(params=["hashed", "colliding"])
def binary(request, rng, monkeypatch):
    if request.param == "colliding":
        monkeypatch.setattr(duplicates, "_hash_weights", lambda count: np.zeros(count, np.uint64))
    return (rng.random((1300, 12)) < 0.08).astype(np.float32)


@pytest.mark.parametrize("k", [1, 10, 600])
def test_knn_gives_ties_to_the_earliest_copies(binary, k, anywhere):
    rows, queries = binary[:1000], binary[1000:]
    for ours, theirs in zip(ps.knn(rows, queries, k), oracle.knn(queries, rows, k), strict=True):
        assert_array_equal(ours, theirs)


def test_equal_queries_keep_their_own_bounds(binary, rng, anywhere):
    rows, queries, bounds = binary[:1000], binary[1000:], 2 * rng.random(300)
    with Run("1GB") as run:
        index = build_index(TrainingRows(as_table(rows), Transform()), run)
        radii = oracle.kth_distances(queries, rows, 40)
        found = RadiusFinder(index, 40)(queries, bounds)
        assert_array_equal(found, np.where(radii <= bounds, radii, np.inf))
        assert_array_equal(index.nearest(queries, 3)[1], oracle.knn(queries, rows, 3)[1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_copy_is_found(dtype, rng):
    points = (rng.random((5000, 12)) < 0.08).astype(dtype)
    _, firsts, counts = np.unique(points, axis=0, return_index=True, return_counts=True)
    originals, which = duplicates.find_distinct(points)
    assert_array_equal(originals, np.sort(firsts))
    assert_array_equal(points[originals][which], points)
    assert len(duplicates.keep_first_copies(which, 7)) == np.minimum(counts, 7).sum()
    assert duplicates.find_distinct(points[originals]) is None
