"""FS-EOCC: its clusters, its members, and their union."""

import pickle

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, OneClassSVM

import pdd_stream as ps
from pdd_stream.estimators import FSEOCC, NNDD, BlendDetector, FastCPDD
from pdd_stream.estimators.ensemble import count_clusters


class Recorder(BaseEstimator):
    """Accepts what lies within 1 of the mean of its positive rows, and remembers its input."""

    def fit(self, X, y=None):
        self.rows_, self.negatives_ = (X, None) if y is None else (X[y == 1], X[y == -1])
        return self

    def decision_function(self, X):
        return 1 - np.linalg.norm(X - self.rows_.mean(axis=0), axis=1)

    def predict(self, X):
        return np.where(self.decision_function(X) >= 0, 1, -1)


class OtherSigns(Recorder):
    """Scores outliers higher, and labels them 1 and the others 0, as PyOD does."""

    def decision_function(self, X):
        return -super().decision_function(X)

    def predict(self, X):
        return (self.decision_function(X) > 0).astype(int)


@pytest.mark.parametrize(
    ("rows", "complexity", "min_rows", "count"),
    [
        (10_000, 2, 1, 100),
        (10_000, 3, 1, 100),  # 585, but for the cap at the square root
        (10**6, 1.5, 1, 63),
        (10**6, 1, 1, 1),
        (10_000, 2, 500, 10),
        (30, 2, 50, 1),
    ],
)
def test_the_count_follows_the_cost_of_the_base_learner(rows, complexity, min_rows, count):
    assert count_clusters(rows, complexity, min_rows) == count


@pytest.mark.parametrize("unit", [1, 1e-12])
def test_the_second_round_covers_the_seams_of_the_first(unit):
    line = np.linspace(0, 12, 1200)[:, None] * unit
    fitted = FSEOCC(Recorder(), n_clusters=3, theta=0).fit(line)
    assert fitted.n_clusters_ == 3
    assert_allclose(np.sort(fitted.cluster_centers_[:3, 0]) / unit, [2, 6, 10], atol=0.3)
    assert_allclose(np.sort(fitted.cluster_centers_[3:, 0]) / unit, [3, 9], atol=0.3)


def test_each_round_shares_out_every_row_to_its_nearest_centre(rng, anywhere):
    rows = np.vstack([rng.standard_normal((1500, 2)), [[500, 500], [-500, 0]]])
    fitted = FSEOCC(Recorder(), n_clusters=8, theta=0).fit(rows)
    assert fitted.cluster_sizes_.min() >= 50
    for members in np.split(np.arange(len(fitted.estimators_)), [fitted.n_clusters_]):
        nearest = oracle.distances(rows, fitted.cluster_centers_[members]).argmin(axis=1)
        for number, member in enumerate(members):
            assert_array_equal(fitted.estimators_[member].rows_, rows[nearest == number])


@pytest.mark.parametrize(
    "base",
    [
        None,
        NNDD(norm=1),
        BlendDetector(),
        OneClassSVM(nu=0.1),
        LocalOutlierFactor(novelty=True),
        IsolationForest(n_estimators=5),
        make_pipeline(StandardScaler(), OneClassSVM(nu=0.1)),
    ],
    ids=lambda base: type(base).__name__,
)
def test_at_theta_0_a_row_is_accepted_if_any_member_accepts_it(base, rng):
    rows, points = rng.standard_normal((900, 2)), 2 * rng.standard_normal((300, 2))
    fitted = FSEOCC(base, n_clusters=3, theta=0).fit(rows)
    votes = np.array([member.predict(points) for member in fitted.estimators_])
    assert len(votes) == 5 and 0.1 < np.mean(votes.max(axis=0) == 1) < 0.9
    assert_array_equal(fitted.predict(points), votes.max(axis=0))
    again = FSEOCC(base, n_clusters=3, theta=0, threads=1).fit(rows)
    assert_array_equal(again.score_samples(points), fitted.score_samples(points))


@pytest.mark.parametrize("base", [FastCPDD(), OneClassSVM(nu=0.1)], ids=["ours", "svm"])
def test_a_dense_cluster_is_judged_on_its_own_scale(base, rng):
    rows = np.vstack([rng.normal(0, 0.01, (1500, 2)), rng.normal(30, 1, (1500, 2))])
    beside_the_dense = [[0.1, 0], [0, -0.1], [1e4, 0]]
    fitted = FSEOCC(base, n_clusters=4, false_alarm_rate=0.05).fit(rows)
    assert_array_equal(fitted.predict(beside_the_dense), [-1, -1, -1])
    assert_array_equal(fitted.predict([[0, 0], [30, 30]]), [1, 1])


def test_a_theta_of_the_base_learner_is_in_the_units_of_the_rows(rng):
    rows = 1000 * rng.standard_normal((900, 2))
    fitted = FSEOCC(NNDD(k=3, theta=300), n_clusters=2).fit(rows)
    assert np.abs(fitted.cluster_centers_).max() > 300
    assert_array_equal(fitted.predict([[0, 0], [9000, 0]]), [1, -1])


def test_a_negative_theta_narrows_the_union():
    fitted = FSEOCC(Recorder(), theta=-0.5).fit([[-1.0], [1.0]])
    assert_array_equal(fitted.predict([[0.0], [0.5], [0.6]]), [1, 1, -1])


def test_learners_that_take_negatives_get_the_other_rows(rng):
    rows = rng.standard_normal((600, 2))
    fitted = FSEOCC(Recorder(), n_clusters=3, negatives=True, theta=0).fit(rows)
    for member in fitted.estimators_:
        both = np.vstack([member.rows_, member.negatives_])
        assert_array_equal(np.sort(both, axis=0), np.sort(rows, axis=0))
    members = FSEOCC(SVC(), n_clusters=2, theta=0).fit(rows).estimators_
    assert [member.shape_fit_ for member in members] == [(600, 2)] * 2


@pytest.mark.parametrize("base", [None, NNDD(k=3)], ids=["FastCPDD", "NNDD"])
def test_members_outlive_their_scratch_files(base, rng, tmp_path, tiny_partitions):
    np.save(tmp_path / "rows.npy", rng.standard_normal((1200, 2)))
    detector = FSEOCC(base, n_clusters=2, workdir=tmp_path / "work").fit(tmp_path / "rows.npy")
    assert not list((tmp_path / "work").rglob("*.npy"))
    (tmp_path / "rows.npy").unlink()
    assert_array_equal(pickle.loads(pickle.dumps(detector)).predict([[0, 0], [9, 9]]), [1, -1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"estimator": OtherSigns()}, "signs"),
        ({"estimator": LocalOutlierFactor()}, "has no predict"),
        ({"estimator": SVC(), "n_clusters": 1}, "only one"),
        ({"negatives": True}, "no negatives"),
        ({"complexity": 0.5}, "complexity"),
        ({"n_clusters": 0}, "n_clusters"),
    ],
)
def test_unfit_options_are_refused(options, cause, rng):
    with pytest.raises(ps.InputError, match=cause):
        FSEOCC(theta=0, **options).fit(rng.standard_normal((300, 2)))
