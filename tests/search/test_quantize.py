"""The staged scan gives the oracle's bits, plain or rotated, and its margins hold."""

from functools import partial

import numpy as np
import oracle
import pytest
from numpy.testing import assert_array_equal
from searches import (
    check_balls,
    check_min_score,
    check_nearest,
    check_shells,
    find_members,
    make_index,
)
from shapes import SHAPES

import pdd_stream as ps
from pdd_stream.runtime.parallel import Threads
from pdd_stream.runtime.plan import Plan
from pdd_stream.runtime.run import Run
from pdd_stream.search import external, layouts, neighbours, quantize
from pdd_stream.search.balls import BallCache, Balls, all_rows
from pdd_stream.search.building import build_index
from pdd_stream.search.index import Index
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.search.rows import TrainingRows
from pdd_stream.search.transform import Transform
from pdd_stream.tables import as_table


def sheet(rng, n, width, rank=5, noise=0.0):
    flat = rng.standard_normal((n, rank)) @ rng.standard_normal((rank, width))
    return flat + noise * rng.standard_normal((n, width))


def far_row_that_no_sample_sees(rng, n, width):
    rows = sheet(rng, n, width)
    rows[1] = 1e30
    return rows


WIDE_SHAPES = SHAPES | {
    "rank deficient": sheet,
    "binary": lambda rng, n, w: (rng.random((n, w)) < 0.05).astype(np.float32),
    "one value": lambda rng, n, w: np.full((n, w), 3.0),
    "one hot": lambda rng, n, w: np.eye(w)[rng.integers(0, w, n)],
    "signs": lambda rng, n, w: rng.choice([-1.0, 1.0], (n, 1)) * np.ones(w),
    "far clusters": lambda rng, n, w: 1e5 * sheet(rng, 3, w)[np.arange(n) % 3] + sheet(rng, n, w),
    "every size": lambda rng, n, w: sheet(rng, n, w) * 10.0 ** rng.integers(-30, 30, (n, 1)),
    "largest": lambda rng, n, w: 1e148 * sheet(rng, n, w),
    "uneven columns": lambda rng, n, w: rng.standard_normal((n, w)) * np.linspace(0, 3, w) ** 2,
    "unseen far row": far_row_that_no_sample_sees,
}
SIZES = [(3, 48), (1100, 50), (130, 300)]


@pytest.fixture(params=["plain", "rotated"])
def staged(request, monkeypatch):
    """Take the staged scan however few the rows are, and whatever it gains."""
    monkeypatch.setattr(quantize, "MIN_ROWS", 2)
    monkeypatch.setattr(quantize, "MIN_VALUES", 0)
    monkeypatch.setattr(quantize, "principal_bytes", lambda width: 0)
    monkeypatch.setattr(quantize, "MAX_SHARE_LEFT", 1)
    monkeypatch.setattr(external, "rotated_queries_pay", lambda *_: request.param == "rotated")
    monkeypatch.setattr(layouts, "NEVER_BOXES", 0)
    for module in (quantize, neighbours):
        monkeypatch.setattr(module, "rotation_pays", lambda *_: request.param == "rotated")
    return request.param


def check_cached_balls(index, d):
    """`d` holds the distances from the first rows of the index."""
    k, slots = min(9, len(index)), np.arange(len(d))
    cache, kth = BallCache(index, k), np.sort(d, axis=1)[:, k - 1]
    for limit in (np.sort(d + kth[:, None])[0, k // 2], 2 * kth[1], 1.7 * np.median(kth)):
        radii = cache.find_radii(slots, limit)
        assert_array_equal(radii, np.where(kth <= limit, kth, np.inf))
        found = find_members(Balls(slots, radii, limit, cache), index, all_rows(len(index)))
        assert_array_equal(found, d + radii[:, None] <= limit)


@pytest.fixture(params=WIDE_SHAPES)
def cases(request, staged, rng):
    """For each size: an index, its rows, queries that start with some of those, and distances."""
    found = []
    for n, width in SIZES:
        table = WIDE_SHAPES[request.param](rng, n + 9, width)
        rows = np.ascontiguousarray(table[:n])
        queries = np.vstack([rows[:11], table[n:] * (1 + 1e-9), np.full((1, width), -1e60)])
        index = make_index(rows, boxes=False)
        assert (index.prepare(1).coded.frame.axes is not None) == (staged == "rotated")
        found.append((index, rows, queries, oracle.distances(queries, rows)))
    return found


def test_nearest_and_kth_distance(cases):
    for index, _, queries, d in cases:
        check_nearest(index, queries, d, ks=(1, 7, 120))


def test_every_other_job_gives_the_defining_result(cases, rng):
    for index, rows, queries, d in cases:
        check_balls(index, queries, d, rng)
        check_shells(index, queries, d)
        check_cached_balls(index, d[: min(len(rows), 11)])
        radii = rng.integers(0, 4, len(rows)) * np.median(d) / 4
        check_min_score(Index(rows, radii=radii), queries, d + radii)


@pytest.mark.parametrize(
    "shape", ["normal", "rank deficient", "one hot", "signs", "heavy tails", "uneven columns"]
)
def test_coding_moves_no_row_farther_than_its_margin(staged, shape, rng):
    rows = WIDE_SHAPES[shape](rng, 128, 300)
    tree, codes, frame = make_index(rows, boxes=False).prepare(1).coded
    exact = np.pad((rows[tree.row_of] - frame.origin) * frame.scale, [(0, 0), (0, 4)])
    if frame.axes is not None:
        exact = exact[:, :300] @ np.hstack(frame.axes)
    elif frame.columns is not None:
        exact = exact[:, frame.columns]
    pairs = codes.words.view(np.int16).reshape(8, -1, 16, 2)
    steps = np.repeat(codes.factors[:, :, 0] / -2, np.diff(codes.ends), axis=1)
    decoded = pairs.transpose(0, 2, 1, 3).reshape(128, -1) * np.hstack(steps).T.astype(float)
    errors = np.linalg.norm(decoded - exact, axis=1)
    assert (errors <= tree.coding_error * np.linalg.norm(exact, axis=1) + 1e-18).all()
    np.testing.assert_allclose(tree.norms, np.square(decoded).sum(axis=1), rtol=23 * 2.0**-24)


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i4", "i8", "f2", "f4", ">f4", "f8"])
def test_knn_of_any_dtype_in_pieces(staged, dtype, rng, tiny_partitions):
    rows = sheet(rng, 1300, 100, noise=0.2)
    rows = (rows > 0 if dtype == "?" else 8 * np.abs(rows)).astype(dtype)
    found = ps.knn(rows[:1200], rows[1150:], 5, memory="7MB")
    for ours, theirs in zip(found, oracle.knn(rows[1150:], rows[:1200], 5), strict=True):
        assert_array_equal(ours, theirs)


@pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")
@pytest.mark.parametrize(
    "options",
    [{}, {"max_prototypes": 40}, {"k": 6, "theta": 20, "rho": 0.8}, {"metric": "angular"}],
    ids=str,
)
@pytest.mark.slow
def test_the_model_is_the_plain_scans(staged, options, rng, monkeypatch, anywhere):
    rows = sheet(rng, 1000, 50, noise=0.1).astype(np.float32)
    model = ps.condense(rows, **options)
    monkeypatch.setattr(quantize, "MIN_ROWS", 10**9)
    plain = ps.condense(rows, **options)
    assert (model.theta, model.threshold) == (plain.theta, plain.threshold)
    assert_array_equal(model.rows, plain.rows)
    assert_array_equal(model.radii, plain.radii)


def test_radii_beyond_memory_are_found_once(staged, tiny_partitions, rng):
    rows = sheet(rng, 1000, 50)
    expected, slots = oracle.kth_distances(rows, rows, 5), rng.permutation(1000)
    low, high = np.quantile(expected, [0.3, 0.8])
    some = make_index(rows, boxes=False)
    with Run("1GB") as run:
        finder = RadiusFinder(build_index(TrainingRows(as_table(rows), Transform()), run), 5)
        for asked, limit in ((slots[:300], low), (slots[100:600], np.inf), (slots[150:500], high)):
            before, wanted = run.tasks, np.where(expected <= limit, expected, np.inf)
            assert_array_equal(finder.of_rows(some, asked, limit), wanted[asked])
            assert (run.tasks == before) == (limit == high)


def test_rows_are_rotated_once_their_queries_pay_and_only_if_that_prunes(rng):
    threads = Threads(1)
    for rows, prunes in (
        (sheet(rng, 4000, 100, noise=0.1), True),
        (rng.random((4000, 100)), False),
    ):
        points = Index(rows, "euclidean", threads)
        first = points.nearest(rows[:70], 3, threads)
        assert points.prepare(1).coded.frame.axes is None
        assert (points.prepare(10**5).coded.frame.axes is not None) == prunes
        assert_array_equal(points.nearest(rows[:70], 3, threads), first)


def test_a_scorers_radii_follow_its_rows_into_their_new_order(rng):
    rows, radii = sheet(rng, 4000, 100, noise=0.1), 10 * rng.random(4000)
    scorer, expected = Index(rows, radii=radii), oracle.scores(rows[:20], rows, radii)
    for count in (20, 4000, 20):
        assert_array_equal(scorer.min_score(rows[:count], Threads(2))[0][:20], expected)


@pytest.mark.parametrize("dtype", ["i1", "f2", "f4"])
def test_angular_rows_stay_in_memory_as_long_as_euclidean_ones(dtype, rng, monkeypatch):
    rows = (8 * sheet(rng, 4400, 100, noise=0.1)).astype(dtype)
    rows[:50] *= dtype == "i1" or 10.0 ** rng.integers(-2, 2, (50, 1))
    options = {"k": 5, "theta": 0.8, "metric": "angular"}
    model = ps.condense(rows, memory="9MB", **options)
    assert model.stats["partitions"] == 1
    monkeypatch.setattr(quantize, "MIN_ROWS", 10**9)
    assert ps.condense(rows, memory="9MB", **options | {"theta": 9}).stats["partitions"] > 1
    monkeypatch.setattr(Plan, "resident_rows", len(rows))
    plain = ps.condense(rows, memory="9MB", **options)
    assert_array_equal(model.rows, plain.rows)
    assert_array_equal(model.radii, plain.radii)


@pytest.mark.parametrize("staged", ["rotated"], indirect=True)
def test_codes_in_a_workdir_are_reused_unless_damaged(staged, tiny_partitions, rng, tmp_path):
    rows = sheet(rng, 900, 50, noise=0.1)
    rows[400] = 1e30  # one part needs a scale of its own

    def run(theta):
        model = ps.condense(rows, k=4, theta=theta, workdir=tmp_path)
        assert_array_equal(model.radii, oracle.kth_distances(model.prototypes, rows, 4))
        return "indexing the rows" in model.stats["seconds"]

    assert run(20)
    assert not run(21)
    file = next(tmp_path.rglob("1.codes"))
    file.write_bytes(bytes(file.stat().st_size))
    assert run(22)


@pytest.mark.parametrize("staged", ["rotated"], indirect=True)
def test_a_short_disk_gets_no_codes(staged, tiny_partitions, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(external, "CODE_BYTES_PER_VALUE", 1e15)
    rows = sheet(rng, 600, 50, noise=0.1)
    model = ps.condense(rows, k=4, theta=20, workdir=tmp_path)
    assert_array_equal(model.radii, oracle.kth_distances(model.prototypes, rows, 4))
    assert not list(tmp_path.rglob("*.codes"))


def test_the_default_condense_codes_its_rows_once(rng, monkeypatch):
    coded, encode_rows = [], quantize.encode_rows

    def noting(tree, frame, *others):
        coded.append((tree.size, frame.axes is not None))
        return encode_rows(tree, frame, *others)

    monkeypatch.setattr(quantize, "encode_rows", noting)
    model = ps.condense(sheet(rng, 9000, 200, noise=0.1).astype(np.float32))
    assert [rotated for size, rotated in coded if size == model.n_training] == [True]


@pytest.mark.parametrize(
    "job",
    [
        ps.fit,
        ps.condense,
        partial(ps.coreset, size=2),
        lambda x, memory: ps.knn(x, x, 1, memory=memory),
    ],
)
def test_feature_maps_that_are_too_wide_are_told_of_channel_axis(job):
    with pytest.raises(ps.InputError, match="set channel_axis"):
        job(np.ones((40, 14, 14, 256), np.float32), memory="16MB")
