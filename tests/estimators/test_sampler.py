"""`CoresetSampler`, alone and in imbalanced-learn's Pipeline."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier

import pdd_stream as ps
from pdd_stream.estimators import CoresetSampler


@pytest.fixture
def labelled(rng):
    frame = pd.DataFrame(rng.standard_normal((600, 2)), columns=["a", "b"])
    return frame, pd.Series(np.where(frame.a * frame.b > 0.5, "high", "low"), name="kind")


@pytest.mark.parametrize(
    "convert", [pd.DataFrame, np.array, csr_array, lambda X: X.values.tolist()]
)
def test_it_gives_the_rows_of_coreset_in_their_own_type(labelled, convert):
    frame, labels = labelled
    positions, weights = ps.coreset(frame.assign(kind=labels), 0.1, by="kind", seed=3)
    sampler, given = CoresetSampler(random_state=3), convert(frame)
    X, y = sampler.fit_resample(given, labels)
    assert_array_equal((sampler.sample_indices_, sampler.sample_weights_), (positions, weights))
    assert type(X) is type(given) and list(frame) == ["a", "b"]
    assert_array_equal(X.toarray() if convert is csr_array else X, frame.loc[positions])
    pd.testing.assert_series_equal(y, labels[positions])


def test_a_size_for_each_label_balances_the_classes(labelled):
    frame, labels = labelled
    frame = frame.assign(mode=["on", "off"] * 300, a=frame.a.mask(frame.a > 2))
    X, y = CoresetSampler({0: 20, 1: 20}).fit_resample(frame, (labels == "high").astype(int))
    assert np.bincount(y).tolist() == [20, 20] and list(X) == ["a", "b", "mode"]


def test_it_is_tuned_in_a_pipeline(labelled):
    make_pipeline = pytest.importorskip("imblearn.pipeline").make_pipeline
    pipeline = make_pipeline(CoresetSampler(), KNeighborsClassifier(1))
    search = GridSearchCV(pipeline, {"coresetsampler__size": [2, 0.2]}, cv=2).fit(*labelled)
    assert search.best_params_ == {"coresetsampler__size": 0.2} and search.best_score_ > 0.9
    assert search.best_estimator_[-1].n_samples_fit_ == 120
