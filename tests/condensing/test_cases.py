"""Small inputs with known answers, each standing for a kind of fault."""

import numpy as np
import oracle
import pytest
from numpy.testing import assert_array_equal

import pdd_stream as ps
from pdd_stream.runtime.parallel import Threads

both_methods = pytest.mark.parametrize("method", ["cpdd", "fcpdd"])


def column(*values):
    return np.array(values, float)[:, None]


@pytest.mark.parametrize(("k", "radii"), [(1, [0, 0, 0]), (2, [1, 1, 2])])
def test_a_row_is_its_own_first_neighbour(k, radii):
    rows = column(0, 1, 3)
    assert_array_equal(ps.knn(rows, rows, k)[0][:, -1], radii)
    model = ps.condense(rows, k=k, theta=max(radii), method="cpdd")
    assert_array_equal(model.radii, np.array(radii)[model.rows])
    assert 2 in model.rows


@both_methods
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (column(0.1, 0.3, 0.8), {"k": 3, "theta": 0.7}),
        (column(0.1, 0.3, 0.8, 0.9), {"k": 3, "theta": 0.6}),
        (column(4, 6), {"k": 2, "theta": 2, "rho": 0.5}),
        (column(5), {"k": 1, "theta": 0}),
    ],
)
def test_every_inlier_is_accepted_despite_rounding(rows, options, method, route):
    model = ps.condense(rows, method=method, **options)
    inliers = oracle.kth_distances(rows, rows, options["k"]) <= options["theta"]
    assert inliers.any()
    assert (model.predict(rows)[inliers] == 1).all()
    assert ps.verify(model, rows).ok


@pytest.mark.parametrize("width", [3, 200])
def test_an_offset_cancels_nothing(rng, width):
    rows = (1e4 + 0.01 * rng.standard_normal((400, width))).astype(np.float32)
    distances, positions = ps.knn(rows, rows, 3)
    assert_array_equal(distances, oracle.knn(rows, rows, 3)[0])
    assert_array_equal(positions, oracle.knn(rows, rows, 3)[1])
    assert not distances[:, 0].any()


@pytest.mark.parametrize(
    "rows",
    [
        1 + column(0, 1e-10, 2e-10),
        np.array([[2**40], [2**40 + 1], [2**40 + 2]]),
        np.array([[1e30], [-1e30], [3e38]], np.float32),
    ],
)
def test_wide_values_are_neither_merged_nor_overflowed(rows, route):
    model = ps.condense(rows, k=1, theta=0)
    assert_array_equal(np.sort(model.prototypes, axis=0), np.sort(rows, axis=0))
    assert_array_equal(ps.knn(rows, rows, 3)[0], oracle.knn(rows, rows, 3)[0])


def test_values_whose_distances_would_overflow_are_refused():
    with pytest.raises(ps.InputError, match="row 1 is beyond"):
        ps.condense(column(0, 1e200), k=1, theta=1)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f2", "?", ">f4", ">i8"])
def test_small_dtypes_give_the_model_of_their_float64_copies(rng, dtype, anywhere):
    rows = rng.choice([0, 1, 17, 255], (700, 4)).astype(dtype)
    narrow, wide = (ps.condense(x, k=9, theta=20) for x in (rows, rows.astype(np.float64)))
    assert_array_equal(narrow.rows, wide.rows)
    assert_array_equal(narrow.anomaly_score(rows), wide.anomaly_score(rows))


@both_methods
def test_a_constant_table_is_one_prototype(method, anywhere, route):
    model = ps.condense(np.full((800, 3), 0.1), k=100, theta=0, method=method)
    assert_array_equal(model.radii, [0])


@pytest.mark.parametrize("memory", ["1GB", "16MB"])
@pytest.mark.slow
def test_a_million_copies_of_five_rows(rng, memory):
    distinct = rng.standard_normal((5, 3))
    model = ps.condense(distinct[rng.integers(5, size=10**6)], k=1000, theta=0, memory=memory)
    assert_array_equal(np.sort(model.prototypes, axis=0), np.sort(distinct, axis=0))


@both_methods
def test_when_every_ball_holds_every_row(rng, method):
    rows = 1e-3 * rng.standard_normal((50_000, 3))
    assert len(ps.condense(rows, k=10, theta=100, method=method, memory="16MB")) == 1


@both_methods
def test_without_inliers_the_model_rejects_everything(rng, method, anywhere):
    rows = rng.standard_normal((500, 2))
    with pytest.warns(ps.DataWarning, match="rejects everything"):
        model = ps.condense(rows, k=3, theta=1e-9, method=method)
    assert (model.predict(rows) == -1).all()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"k": 4}, "k is 4"),
        ({"k": 0}, "k must be"),
        ({"k": 1.5}, "k must be"),
        ({"theta": -1}, "theta must be"),
        ({"theta": np.nan}, "theta must be"),
        ({"rho": 0}, "rho must be"),
        ({"eta": 1.1}, "eta must be"),
        ({"tolerance": 1}, "tolerance must be"),
        ({"sample_size": 0}, "sample_size must be"),
        ({"method": "pdd"}, "method must be"),
        ({"metric": "hamming"}, "metric must be"),
        ({"metric": "angular"}, "row 0 is all zeros"),
        ({"memory": "lots"}, "memory must be"),
        ({"memory": "1MB"}, "give at least"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_bad_options_are_refused(options, complaint):
    with pytest.raises(ps.InputError, match=complaint):
        ps.condense(column(0, 1, 3), **{"k": 1, "theta": 1} | options)


def test_no_rows_are_refused():
    with pytest.raises(ps.InputError, match="rows"):
        ps.condense(np.empty((0, 3)), k=1, theta=1)


@pytest.mark.slow
def test_the_least_budget_named_is_enough(rng):
    rows = rng.standard_normal((2000, 300))
    with pytest.raises(ps.InputError) as refusal:
        ps.condense(rows, k=3, theta=24, memory="1MB")
    least = str(refusal.value).split()[-1].rstrip(".")
    model = ps.condense(rows, k=3, theta=24, memory=least)
    assert model.stats["partitions"] > 1
    assert ps.verify(model, rows).ok


def test_positions_count_skipped_and_filtered_rows(rng, anywhere, route):
    rows, wanted = rng.standard_normal((1200, 2)), rng.random(1200) < 0.8
    rows[::7, 1], wanted[300:700] = np.nan, False
    model = ps.condense(ps.open_table(rows, missing="skip", where=wanted), k=4, theta=0.4)
    training = rows[wanted & ~np.isnan(rows[:, 1])]
    assert_array_equal(model.prototypes, rows[model.rows])
    assert_array_equal(model.radii, oracle.kth_distances(model.prototypes, training, 4))


def test_pruning_leaves_no_redundant_prototype(rng):
    rows = rng.standard_normal((3000, 2))
    full, pruned = (ps.condense(rows, k=5, theta=0.25, prune=prune) for prune in (False, True))
    covers = oracle.distances(pruned.prototypes, rows) + pruned.radii[:, None] <= 0.25
    assert set(pruned.rows) < set(full.rows)
    assert_array_equal(covers.any(axis=0), full.predict(rows) == 1)
    assert (covers & (covers.sum(axis=0) == 1)).any(axis=1).all()


def test_a_budget_too_small_to_track_the_partitions_is_refused_at_once():
    rows = np.broadcast_to(np.float32(1), (10**9, 2))
    with pytest.raises(ps.InputError, match="give at least"):
        ps.condense(rows, k=1, theta=1, memory="10MB")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("scale", [None, "robust"])
def test_a_gap_far_down_a_table_in_memory_is_refused(rng, dtype, scale):
    rows = rng.standard_normal((50_000, 2)).astype(dtype)
    rows[41_234, 1] = np.nan
    with pytest.raises(ps.InputError, match=r"41,?234"):
        ps.condense(rows, k=3, theta=1, scale=scale)


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_the_earliest_gap_is_named_whichever_thread_meets_one_first(rng, monkeypatch, threads):
    def last_first(self, work, items):
        return [work(item) for item in reversed(items)][::-1]

    monkeypatch.setattr(Threads, "map", last_first)
    rows = rng.standard_normal((50_000, 2)).astype("float16")
    rows[12_345:, 1] = np.nan
    with pytest.raises(ps.InputError, match=r"12,?345"):
        ps.condense(rows, k=3, theta=1, threads=threads)


def test_late_values_that_float32_cannot_hold_are_kept_whole():
    rows = np.vstack([np.zeros((100, 1)), np.full((2, 1), 5 + 1e-12)])
    assert sorted(ps.condense(rows, k=2, theta=1).prototypes[:, 0]) == [0, 5 + 1e-12]
