"""PDD, NNDD and CNNDD against brute force, and the paper's theorems about them."""

import os
import pickle
from functools import cache

import h5py
import numpy as np
import oracle
import pytest
from numpy.testing import assert_array_equal
from shapes import SHAPES

import pdd_stream as ps
from pdd_stream.estimators import CNNDD, CPDD, NNDD, PDD, FastCPDD

NORMS = [1, 2, np.inf]


def norms_of(distances, norm):
    total = np.zeros(len(distances))
    for column in distances.T:
        total = column if norm == np.inf else total + (column if norm == 1 else column * column)
    return np.maximum(np.sqrt(total), distances[:, -1]) if norm == 2 else total


def nndd_scores(points, rows, k, norm, metric):
    return norms_of(oracle.knn(points, rows, k, metric)[0], norm)


@cache
def draw_case(shape, norm, seed=0):
    """Rows and options. Theta is some row's own score, so a tie at the boundary is certain."""
    rng = np.random.default_rng([seed, list(SHAPES).index(shape), NORMS.index(norm)])
    rows = SHAPES[shape](rng, int(rng.integers(350, 600)), int(rng.choice([1, 2, 3, 12])))
    k, metric = int(rng.choice([1, 2, 5, 60])), str(rng.choice(["euclidean", "manhattan"]))
    scores = nndd_scores(rows, rows, max(k, 2), norm, metric)
    theta = float(np.quantile(scores, rng.choice([0.5, 0.9]), method="lower"))
    return rows, {"k": k, "theta": theta, "metric": metric}


@pytest.mark.parametrize("shape", ["normal", "grid", "offset", "heavy tails"])
@pytest.mark.parametrize("norm", NORMS)
def test_nndd_scores_are_the_norms_of_the_distances(shape, norm, anywhere):
    rows, options = draw_case(shape, norm)
    rows, points = rows[50:], rows[:80]
    expected = nndd_scores(points, rows, options["k"], norm, options["metric"])
    assert_array_equal(NNDD(norm=norm, **options).fit(rows).score_samples(points), -expected)


@pytest.mark.parametrize("shape", SHAPES)
def test_theorems_2_4_and_2_6(shape, route):
    """On the training rows, PDD over all inliers or over a consistent subset is NNDD."""
    rows, options = draw_case(shape, np.inf)
    radii = oracle.kth_distances(rows, rows, options["k"], options["metric"])
    verdicts = np.where(radii <= options["theta"], 1, -1)
    assert_array_equal(NNDD(**options).fit_predict(rows), verdicts)
    # The triangle inequality can fail by a rounding, for a row just beyond theta.
    clear = (verdicts == 1) | (radii > options["theta"] * (1 + 1e-12))
    for detector in (PDD(**options), CPDD(**options), FastCPDD(tolerance=0, **options)):
        assert_array_equal(detector.fit_predict(rows)[clear], verdicts[clear])


def test_section_2_3_rejects_the_rows_beyond_three_sigma(rng):
    n, mean, sigma = 100_000, 40.0, 5.0
    rows = rng.normal(mean, sigma, (n, 1))
    deviations = np.abs(rows[:, 0] - mean) / sigma
    detector = FastCPDD(k=round(0.0012 * n), theta=0.13 * sigma, tolerance=0)
    rejected = detector.fit_predict(rows) == -1
    assert rejected[deviations > 3.1].all()
    assert not rejected[deviations < 2.9].any()
    assert_array_equal(ps.distance_outliers(rows, 0.99881, 0.13 * sigma), np.flatnonzero(rejected))


def test_pdd_holds_every_inlier(anywhere):
    rows, options = draw_case("normal", np.inf, seed=1)
    radii = oracle.kth_distances(rows, rows, options["k"], options["metric"])
    inliers = np.flatnonzero(radii <= options["theta"])
    fitted = PDD(**options).fit(rows)
    assert_array_equal(fitted.support_, inliers)
    expected = oracle.scores(rows + 0.1, rows[inliers], radii[inliers], options["metric"])
    assert_array_equal(fitted.score_samples(rows + 0.1), -expected)


@pytest.mark.parametrize("size", [150, 900])
def test_the_model_of_pdd_keeps_its_promises(size, rng, tmp_path):
    rows = rng.standard_normal((size, 2))
    fitted = PDD(false_alarm_rate=0.01).fit(rows)
    fitted.model_.save(tmp_path / "model.h5")
    model = ps.load(tmp_path / "model.h5")
    assert_array_equal(model.predict(2 * rows), fitted.predict(2 * rows))
    assert ps.verify(model, rows).ok


def test_pdd_without_inliers_rejects_everything():
    with pytest.warns(ps.DataWarning, match="rejects everything"):
        assert_array_equal(PDD(k=2, theta=0.5).fit_predict([[0], [1], [3]]), [-1, -1, -1])


def test_pdd_takes_prototypes_and_radii_as_given():
    table = ps.open_table([[0.0, 0.0], [np.nan, 0.0], [10.0, 0.0]], missing="skip")
    fitted = PDD(theta=6).fit(table, radii=[1, np.nan, 4])
    points = [[3, 4], [7, 0], [10, 2], [0, -6]]
    assert_array_equal(fitted.score_samples(points), [-6, -7, -6, -7])
    assert_array_equal(fitted.predict(points), [1, -1, 1, -1])


@pytest.mark.parametrize(
    ("options", "radii", "cause"),
    [
        ({}, [1, 1], "need theta"),
        ({"theta": 1, "scale": "standard"}, [1, 1], "nor scale"),
        ({"theta": 1}, [1], "one for each row"),
        ({"theta": 1}, [1, -1], "negative"),
    ],
)
def test_unfit_radii_are_refused(options, radii, cause):
    with pytest.raises(ps.InputError, match=cause):
        PDD(**options).fit([[0], [1]], radii=radii)


def subset_by_hand(rows, k, theta, norm, metric):
    distances = oracle.distances(rows, rows, metric)

    def rejects(subset, row):
        return len(subset) < k or norms_of(np.sort(distances[row, subset])[None, :k], norm) > theta

    kept, everyone = [], np.arange(len(rows))
    for row in range(len(rows)):
        if rejects(kept, row):
            kept.append(row)
    wronged = [row for row in kept if rejects(kept, row) and not rejects(everyone, row)]
    return np.union1d(kept, np.argsort(distances[wronged], kind="stable")[:, :k])


@cache
def solve_by_hand(shape, norm):
    """The verdicts of NNDD on a case's rows, and the subset of CNNDD."""
    rows, options = draw_case(shape, norm)
    scores = nndd_scores(rows, rows, options["k"], norm, options["metric"])
    return np.where(scores <= options["theta"], 1, -1), subset_by_hand(rows, norm=norm, **options)


@pytest.mark.parametrize("shape", ["normal", "grid", "tenths", "duplicates", "vanishing"])
@pytest.mark.parametrize("norm", NORMS)
def test_cnndd_is_consistent_and_keeps_the_rows_of_its_two_passes(shape, norm, anywhere):
    rows, options = draw_case(shape, norm)
    fitted = CNNDD(norm=norm, **options).fit(rows)
    verdicts, subset = solve_by_hand(shape, norm)
    assert_array_equal(fitted.predict(rows), verdicts)
    assert_array_equal(fitted.support_, subset)


@pytest.mark.parametrize(("norm", "theta"), [(1, 24.0), (2, 4.0), (np.inf, 0.8)])
def test_cnndd_at_a_k_where_most_rows_are_accepted_without_a_search(norm, theta, rng):
    rows = rng.integers(-12, 13, (1500, 2)) / 10
    fitted = CNNDD(k=40, theta=theta, norm=norm).fit(rows)
    assert_array_equal(fitted.support_, subset_by_hand(rows, 40, theta, norm, "euclidean"))


def test_cnndd_on_a_subset_large_enough_for_several_indexes(rng):
    rows = rng.standard_normal((3000, 2))
    fitted = CNNDD(k=3, theta=0.07).fit(rows)
    assert 2000 < len(fitted.support_) < 2900
    assert_array_equal(fitted.support_, subset_by_hand(rows, 3, 0.07, np.inf, "euclidean"))


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_nndd_beyond_memory_remembers_the_file(compression, rng, tmp_path, tiny_partitions):
    rows, path = rng.standard_normal((2000, 4)), tmp_path / "rows.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=rows, compression=compression)
    saved = pickle.dumps(NNDD(k=3, theta=1.0, workdir=tmp_path / "work").fit(path))
    assert len(saved) < rows.nbytes / 10
    for _ in range(2):
        scores = pickle.loads(saved).score_samples(rows[:30] + 0.1)
        assert_array_equal(scores, -oracle.kth_distances(rows[:30] + 0.1, rows, 3))
    os.utime(path, (0, 0))
    with pytest.raises(ps.InputError, match="changed"):
        pickle.loads(saved).predict(rows[:1])


def test_nndd_refuses_an_iterator_that_it_could_not_read_again(rng, tiny_partitions):
    with pytest.raises(ps.InputError, match="write them to a file"):
        NNDD(theta=1.0).fit(iter(rng.standard_normal((3, 100, 2))))


def test_nndd_keeps_its_own_copy_of_small_data():
    rows = np.array([[0.0], [1.0]])
    fitted = NNDD(k=2, theta=1.0).fit(rows)
    rows += 50
    assert_array_equal(fitted.score_samples([[0.0]]), [-1])


@pytest.mark.parametrize("norm", [3, "inf", True])
def test_other_norms_are_refused(norm):
    with pytest.raises(ps.InputError, match="norm must be"):
        NNDD(norm=norm, theta=1.0).fit([[0.0]])
