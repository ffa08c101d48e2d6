"""Each job, on the tree and on the scan, gives the oracle's bits."""

import pickle

import numpy as np
import oracle
import pytest
from numpy.testing import assert_array_equal
from searches import check_balls, check_min_score, check_nearest, check_shells, make_index
from shapes import SHAPES

from pdd_stream.runtime.parallel import Threads
from pdd_stream.search.balls import Balls, all_rows, draw_live, shuffle_keys
from pdd_stream.search.external import bounding_box
from pdd_stream.search.index import Index
from pdd_stream.search.layouts import lay_out_unscaled
from pdd_stream.search.transform import Transform

SIZES = [(1, 1), (70, 2), (1500, 3), (700, 40)]


@pytest.fixture(params=[True, False], ids=["tree", "scan"])
def boxes(request):
    return request.param


@pytest.fixture(params=["euclidean", "manhattan", "chebyshev"])
def metric(request):
    return request.param


@pytest.fixture(params=SHAPES)
def cases(request, rng, metric, boxes):
    """For each size: an index, its rows, queries (one very far), and their distances."""
    found = []
    for n, width in SIZES:
        table = SHAPES[request.param](rng, n + 12, width)
        rows = np.ascontiguousarray(table[:n])
        queries = np.vstack([rows[:12], table[n:] * (1 + 1e-9), np.full((1, width), -1e60)])
        d = oracle.distances(queries, rows, metric)
        found.append((make_index(rows, boxes, metric), rows, queries, d))
    return found


def test_nearest_and_kth_distance(cases):
    for index, _, queries, d in cases:
        check_nearest(index, queries, d)


def test_every_other_job_gives_the_defining_result(cases, rng, metric, boxes, monkeypatch):
    monkeypatch.setattr("pdd_stream.search.index.boxes_prune", lambda *_: boxes)
    for index, rows, queries, d in cases:
        check_balls(index, queries, d, rng)
        check_shells(index, queries, d)
        for radii in (np.zeros(len(rows)), rng.integers(0, 4, len(rows)) * np.median(d) / 4):
            check_min_score(Index(rows, metric, radii=radii), queries, d + radii)


@pytest.mark.parametrize("shape", ["grid", "offset", "tiny", "one far row"])
def test_rows_that_are_mostly_copies(shape, rng, metric, monkeypatch):
    monkeypatch.setattr("pdd_stream.search.duplicates.MIN_ROWS", 1000)
    kinds = SHAPES[shape](rng, 200, 5)
    # A few rows have most of the copies, and many have none.
    rows = rng.permutation(np.vstack([kinds, kinds[rng.geometric(0.1, 2300)]]))
    queries = np.vstack([kinds[::10], kinds[:5] * (1 + 1e-9)])
    serial, index = (make_index(rows, True, metric, threads) for threads in (1, 3))
    assert len(index.layout.distinct[0]) == len(np.unique(rows, axis=0))
    assert_array_equal(serial.layout.tree.row_of, index.layout.tree.row_of)
    d = oracle.distances(queries, rows, metric)
    check_nearest(index, queries, d)
    check_balls(index, queries, d, rng)


@pytest.mark.parametrize("shape", SHAPES)
def test_float32_rows_that_each_search_scales(shape, rng):
    with np.errstate(over="ignore"):
        values = np.nan_to_num(SHAPES[shape](rng, 712, 4).astype(np.float32))
    values[:, 3] = 7.5
    divisor = np.array([1e-3, 0.7, 30, 1e-9]) * max(float(np.median(np.abs(values[:, 0]))), 1e-6)
    transform = Transform("euclidean", values[5].astype(float) * 1.001, divisor)
    points = transform.apply(values)
    index = Index(lay_out_unscaled(values[:700], 0, transform, Threads(1)))
    tree, plain = index.layout.tree, make_index(points[:700], True).layout.tree
    assert_array_equal(tree.row_of, plain.row_of)
    assert_array_equal(index.points, points[:700])
    assert_array_equal(bounding_box(tree), bounding_box(plain))
    assert len(tree.weights) or shape not in ("normal", "offset", "grid")
    queries = np.vstack([points[:12], points[700:] * (1 + 1e-9), np.full((1, 4), -1e60)])
    d = oracle.distances(queries, points[:700], "euclidean")
    check_nearest(index, queries, d)
    check_balls(index, queries, d, rng)
    check_shells(index, queries, d)


def test_one_row_with_many_copies_does_not_make_the_rest_few(rng):
    rows = np.vstack([np.ones((30_000, 2)), rng.standard_normal((5000, 2))])
    assert make_index(rows, True).layout.distinct is None


@pytest.mark.parametrize("width", [2, 128])
def test_searches_are_exact_around_where_far_rows_are_clipped(rng, width, boxes):
    rows = rng.standard_normal((3200, width))
    rows[1:201, 0] = rng.choice([-1, 1], 200) * 2.0 ** rng.uniform(72, 86, 200)
    rows[1, 0] = 1e36
    index, queries = make_index(rows, boxes), rows[160:210]
    d = oracle.distances(queries, rows)
    for k in (3, 3050, 3150):
        assert_array_equal(index.kth_distance(queries, k), np.sort(d)[:, k - 1])
    for limit in 2.0 ** np.arange(74, 86):
        gains, _ = Balls(queries, np.zeros(50), limit).count(index, all_rows(3200))
        assert_array_equal(gains, (d <= limit).sum(axis=1))


@pytest.mark.parametrize("width", [4, 128])
def test_fillers_do_not_shrink_the_other_rows_out_of_the_filters_sight(rng, width, boxes):
    tree = make_index(SHAPES["fillers"](rng, 4000, width), boxes).prepare(1).tree
    assert tree.scale > 1e6 * width * 1e-18  # the margin that the filter keeps for underflow


@pytest.mark.parametrize("size", [0, 1, 64, 65, 700])
def test_a_shuffle_draws_each_live_slot_once(size):
    slots = draw_live(all_rows(size), 1000, shuffle_keys(0), np.zeros(1, np.int64))
    assert sorted(slots) == list(range(size))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("count", [1, 33, 4097, 9000])
def test_threads_that_share_a_walk_answer_each_query_once(rng, threads, count):
    rows, asked = rng.standard_normal((400, 3)), rng.integers(400, size=count)
    index = make_index(rows, True, threads=threads)
    expected = oracle.kth_distances(rows, rows, 7)[asked]
    assert_array_equal(index.kth_distance(rows[asked], 7), expected)
    assert_array_equal(index.kth_distance(index.find_slots(asked), 7), expected)


def test_a_pickled_index_holds_its_points_and_radii_but_no_tree(rng):
    rows, queries, radii = rng.standard_normal((900, 4)), rng.random((50, 4)), rng.random(900)
    stored = pickle.dumps(Index(rows, "manhattan", Threads(1), radii=radii))
    assert len(stored) < rows.nbytes + radii.nbytes + 1000
    index, d = pickle.loads(stored), oracle.distances(queries, rows, "manhattan")
    check_min_score(index, queries, d + radii)
    assert_array_equal(index.kth_distance(queries, 1, Threads(1)), d.min(axis=1))


def test_gaps_are_exact_beyond_the_reach(rng):
    rows, queries = np.split(rng.standard_normal((2000, 4)), 2)
    gaps = oracle.kth_distances(queries, rows, 1)
    for reach in (-np.inf, 0.0, np.sort(gaps)[900], np.inf):
        found = Index(rows, "euclidean", Threads(1)).min_score(queries, Threads(2), reach)[0]
        assert_array_equal(np.maximum(found, reach), np.maximum(gaps, reach))


@pytest.mark.parametrize("bound", [np.inf, 0.5])
def test_the_one_nearest_point_is_the_earliest(rng, bound):
    rows, queries = np.split(rng.integers(0, 6, (1200, 4)) * 1.0, [900])
    distances, numbers = oracle.knn(queries, rows, 1)
    found = Index(rows, "euclidean", Threads(1)).nearest(queries, 1, Threads(2), bound)
    assert_array_equal(found[0], np.where(distances <= bound, distances, np.inf))
    assert_array_equal(found[1], np.where(distances <= bound, numbers, -1))
