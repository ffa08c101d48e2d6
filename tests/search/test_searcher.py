"""Each job, on the tree and on the scan, gives the oracle's bits."""

import pickle

import numpy as np
import oracle
import pytest
from least import check_least
from numpy.testing import assert_array_equal
from shapes import SHAPES

from pdd_stream.runtime.parallel import Threads
from pdd_stream.search.bitmaps import all_rows, live_slots
from pdd_stream.search.index import Index
from pdd_stream.search.partitions import build_partition, build_scaled_partition
from pdd_stream.search.searcher import Searcher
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
    """For each size: a searcher, its rows, queries (one very far), and their distances."""
    found = []
    for n, width in SIZES:
        table = SHAPES[request.param](rng, n + 12, width)
        rows = np.ascontiguousarray(table[:n])
        queries = np.vstack([rows[:12], table[n:] * (1 + 1e-9), np.full((1, width), -1e60)])
        searcher = Searcher(build_partition(rows, 0, metric, boxes, Threads(2)), Threads(2), 10**6)
        found.append((searcher, rows, queries, oracle.distances(queries, rows, metric)))
    return found


@pytest.fixture(params=["grid", "offset", "tiny", "one far row"])
def copied(request, rng, metric, monkeypatch):
    """As `cases`, on rows of which a few have most of the copies and many have none."""
    monkeypatch.setattr("pdd_stream.search.duplicates.MIN_ROWS", 1000)
    kinds = SHAPES[request.param](rng, 200, 5)
    rows = rng.permutation(np.vstack([kinds, kinds[rng.geometric(0.1, 2300)]]))
    queries = np.vstack([kinds[::10], kinds[:5] * (1 + 1e-9)])
    one, three = (build_partition(rows, 0, metric, True, Threads(count)) for count in (1, 3))
    assert len(three.distinct[0]) == len(np.unique(rows, axis=0))
    assert_array_equal(one.tree.row_of, three.tree.row_of)
    searcher = Searcher(three, Threads(2), 10**6)
    return [(searcher, rows, queries, oracle.distances(queries, rows, metric))]


def test_rows_that_are_mostly_copies(copied, rng):
    test_nearest_and_kth_distance(copied)
    test_balls_hold_the_rows_that_pass_the_defining_test(copied, rng)


@pytest.mark.parametrize("shape", SHAPES)
def test_float32_rows_that_each_search_scales(shape, rng):
    with np.errstate(over="ignore"):
        values = np.nan_to_num(SHAPES[shape](rng, 712, 4).astype(np.float32))
    values[:, 3] = 7.5
    divisor = np.array([1e-3, 0.7, 30, 1e-9]) * max(float(np.median(np.abs(values[:, 0]))), 1e-6)
    transform = Transform("euclidean", values[5].astype(float) * 1.001, divisor)
    points = transform.apply(values)
    partition = build_scaled_partition(values[:700], 0, transform, Threads(1))
    plain = build_partition(points[:700], 0, "euclidean", True, Threads(1))
    assert_array_equal(partition.tree.row_of, plain.tree.row_of)
    assert_array_equal(partition.points_at(np.arange(700)), plain.points_at(np.arange(700)))
    assert_array_equal(partition.bounding_box(), plain.bounding_box())
    assert len(partition.tree.weights) or shape not in ("normal", "offset", "grid")
    queries = np.vstack([points[:12], points[700:] * (1 + 1e-9), np.full((1, 4), -1e60)])
    d = oracle.distances(queries, points[:700], "euclidean")
    cases = [(Searcher(partition, Threads(1), 10**6), points[:700], queries, d)]
    test_nearest_and_kth_distance(cases)
    test_balls_hold_the_rows_that_pass_the_defining_test(cases, rng)
    for room in (0, 2000):
        test_shell_counts_are_exact(cases, room)


def test_one_row_with_many_copies_does_not_make_the_rest_few(rng):
    rows = np.vstack([np.ones((30_000, 2)), rng.standard_normal((5000, 2))])
    for threads in (1, 3):
        assert build_partition(rows, 0, "euclidean", True, Threads(threads)).distinct is None


@pytest.mark.parametrize("width", [2, 128])
def test_searches_are_exact_around_where_far_rows_are_clipped(rng, width, boxes):
    rows = rng.standard_normal((3200, width))
    rows[1:201, 0] = rng.choice([-1, 1], 200) * 2.0 ** rng.uniform(72, 86, 200)
    rows[1, 0] = 1e36
    searcher = Searcher(build_partition(rows, 0, "euclidean", boxes, Threads(1)), Threads(1), 10**6)
    queries = rows[160:210]
    d = oracle.distances(queries, rows)
    for k in (3, 3050, 3150):
        assert_array_equal(searcher.kth_distance(queries, k), np.sort(d)[:, k - 1])
    for limit in 2.0 ** np.arange(74, 86):
        gains, _ = searcher.gains(queries, np.zeros(50), limit, all_rows(3200))
        assert_array_equal(gains, (d <= limit).sum(axis=1))


@pytest.mark.parametrize("width", [4, 128])
def test_fillers_do_not_shrink_the_other_rows_out_of_the_filters_sight(rng, width, boxes):
    rows = SHAPES["fillers"](rng, 4000, width)
    partition = build_partition(rows, 0, "euclidean", boxes, Threads(1))
    tree = Searcher(partition, Threads(1), 10**6).ready_for(1).tree
    assert tree.scale > 1e6 * width * 1e-18  # the margin that the filter keeps for underflow


@pytest.mark.parametrize("size", [0, 1, 64, 65, 700])
def test_a_shuffle_draws_each_live_slot_once(size):
    assert sorted(live_slots(all_rows(size), 1000)) == list(range(size))


def test_nearest_and_kth_distance(cases):
    for searcher, rows, queries, d in cases:
        order = np.argsort(d, axis=1, kind="stable")
        ranked = np.take_along_axis(d, order, axis=1)
        for k in {min(k, len(rows)) for k in (1, 5, 130, 2000)}:
            found, slots = searcher.nearest(queries, k)
            assert_array_equal(found, ranked[:, :k])
            assert_array_equal(searcher.partition.positions_at(slots), order[:, :k])
            kth = ranked[:, k - 1]
            assert_array_equal(searcher.kth_distance(queries, k), kth)
            bound = np.sort(kth)[len(kth) // 2]
            assert_array_equal(
                searcher.kth_distance(queries, k, bound), np.where(kth <= bound, kth, np.inf)
            )


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("count", [1, 33, 4097, 9000])
def test_threads_that_share_a_walk_answer_each_query_once(rng, threads, count):
    rows, asked = rng.standard_normal((400, 3)), rng.integers(400, size=count)
    partition = build_partition(rows, 0, "euclidean", True, Threads(1))
    searcher = Searcher(partition, Threads(threads), 10**6)
    slots = np.argsort(partition.positions_at(np.arange(400)))[asked]
    expected = oracle.kth_distances(rows, rows, 7)[asked]
    assert_array_equal(searcher.kth_distance(rows[asked], 7), expected)
    assert_array_equal(searcher.kth_distance(searcher.queries_at(slots), 7), expected)


def test_balls_hold_the_rows_that_pass_the_defining_test(cases, rng):
    for searcher, rows, queries, d in cases:
        radii = rng.random(len(queries)) * np.median(d)
        for limit in (0.0, (d + radii[:, None])[0, len(rows) // 3], np.median(d)):
            expected = (d + radii[:, None] <= limit)[:, searcher.partition.tree.row_of]
            found = np.zeros((len(queries), searcher.partition.leaves), np.int64)
            for batch in searcher.balls(queries, radii, limit, all_rows(len(rows))):
                owners = np.repeat(np.arange(len(queries))[batch.queries], np.diff(batch.starts))
                found[owners, batch.leaves] = batch.words
            bits = np.unpackbits(found.view(np.uint8), axis=1, bitorder="little")
            assert_array_equal(bits[:, : len(rows)], expected)
            assert not bits[:, len(rows) :].any()


@pytest.mark.parametrize("room", [0, 2000])
def test_shell_counts_are_exact(cases, room):
    for searcher, rows, queries, d in cases:
        shells = np.sort(d, axis=1)[:, [len(rows) // 4, len(rows) // 2]]
        rooms = np.full(len(queries), room)
        counts, histograms, collected = searcher.count_shells(queries, shells, rooms, 16, room > 0)
        inside = (d >= shells[:, :1]) & (d <= shells[:, 1:])
        assert_array_equal(counts["before"], (d < shells[:, :1]).sum(axis=1))
        assert_array_equal(counts["inside"], inside.sum(axis=1))
        if room:
            assert_array_equal(np.sort(collected), np.sort(d[inside]))
        else:
            assert_array_equal(histograms.sum(axis=1), inside.sum(axis=1))
            # The end of a bin, with the slack, is an upper bound on every row up to that bin.
            ends = np.linspace(*shells.T, 17)[1:].T * (1 + 1e-12) + counts["slack"][:, None]
            n_within = (inside[:, None] & (d[:, None] <= ends[..., None])).sum(axis=2)
            assert (n_within >= histograms.cumsum(axis=1)).all()


def test_least_score_and_its_earliest_prototype(cases, rng, metric, boxes, monkeypatch):
    monkeypatch.setattr("pdd_stream.search.index.boxes_prune", lambda *_: boxes)
    for _, rows, queries, d in cases:
        for radii in (np.zeros(len(rows)), rng.integers(0, 4, len(rows)) * np.median(d) / 4):
            check_least(Index(rows, metric, radii=radii), queries, d + radii)


def test_a_pickled_index_holds_its_points_and_radii_but_no_tree(rng):
    rows, queries, radii = rng.standard_normal((900, 4)), rng.random((50, 4)), rng.random(900)
    stored = pickle.dumps(Index(rows, "manhattan", Threads(1), radii=radii))
    assert len(stored) < rows.nbytes + radii.nbytes + 1000
    index, d = pickle.loads(stored), oracle.distances(queries, rows, "manhattan")
    check_least(index, queries, d + radii)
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
