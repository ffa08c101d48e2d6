"""scikit-learn's conventions, and input beyond arrays, for every detector."""

import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import pdd_stream as ps
from pdd_stream.estimators import CNNDD, CPDD, FSEOCC, NNDD, PDD, BlendDetector, FastCPDD

SINGLE = [CPDD, FastCPDD, PDD, NNDD, CNNDD]
each_detector = pytest.mark.parametrize("detector", [*SINGLE, FSEOCC, BlendDetector])
each_of_the_papers = pytest.mark.parametrize("detector", [*SINGLE, FSEOCC])
each_single = pytest.mark.parametrize("detector", SINGLE)


@each_detector
@pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")
@pytest.mark.slow
def test_scikit_learns_own_checks_pass(detector):
    # The checks fit dozens of tiny tables, and without theta each takes six covers. CPDD shares
    # that path with FastCPDD.
    estimator = detector(threads=1, **({"k": 3, "theta": 1.0} if detector is CPDD else {}))
    check_estimator(estimator, on_skip=None)
    check_dataframe_column_names_consistency(detector.__name__, estimator)


@each_single
def test_a_point_scoring_exactly_theta_is_accepted(detector):
    fitted = detector(k=1, theta=2.0).fit([[0.0]])
    points = [[0.0], [9.0], [2.0], [np.nextafter(2, 3)]]
    assert_array_equal(fitted.predict(points), [1, -1, 1, -1])
    assert_array_equal(fitted.score_samples(points[:3]), [0, -9, -2])
    assert_array_equal(fitted.decision_function(points[:3]), [2, -7, 0])


@each_detector
@pytest.mark.slow
def test_the_false_alarm_rate_holds_on_new_rows(detector):
    rates = []
    for seed in range(4):
        rows, fresh = np.random.default_rng(seed).standard_normal((2, 1500, 3))
        fitted = detector(false_alarm_rate=0.1, random_state=seed).fit(rows)
        rates.append(np.mean(fitted.predict(fresh) == -1))
        assert (fitted.predict(fresh + 8) == -1).all()
    assert 0.07 < np.mean(rates) < 0.125


@each_detector
def test_separate_rows_set_the_threshold(detector, rng):
    rows, other = rng.standard_normal((600, 2)), 2 * rng.standard_normal((199, 2))
    fitted = detector(false_alarm_rate=0.05, calibration=other).fit(rows)
    assert fitted.offset_ == np.sort(fitted.score_samples(other))[9]


@each_detector
def test_a_small_table_gets_the_rate_that_was_asked_or_the_nearest_with_a_warning(detector, rng):
    rows = rng.standard_normal((120, 2))
    assert detector(false_alarm_rate=0.01).fit(rows).false_alarm_rate_ == 0.01
    with pytest.warns(ps.DataWarning, match="takes 999 rows to calibrate on"):
        assert detector(false_alarm_rate=0.001).fit(rows).false_alarm_rate_ == 1 / 121


@pytest.mark.parametrize("detector", [PDD, NNDD, CNNDD, FSEOCC])
def test_a_small_table_raises_the_default_rate_and_says_so(detector, rng):
    with pytest.warns(ps.DataWarning, match="5.0% false alarms"):
        assert detector().fit(rng.standard_normal((200, 2))).false_alarm_rate_ == 0.05


@pytest.mark.parametrize("detector", [PDD, NNDD, CNNDD, FSEOCC])
@pytest.mark.parametrize(("size", "copies"), [(80, 1), (400, 2)])
@pytest.mark.slow
def test_the_rate_holds_for_small_tables_and_for_copied_rows(detector, size, copies):
    rates = []
    for seed in range(5):
        rows, fresh = np.split(np.random.default_rng(seed).standard_normal((3000, 3)), [size])
        fitted = detector(false_alarm_rate=0.05).fit(np.tile(rows, (copies, 1)))
        rates.append(np.mean(fitted.predict(fresh) == -1))
    assert 0.02 < np.mean(rates) < 0.08


@pytest.mark.parametrize("detector", [CNNDD, FastCPDD])
def test_the_threshold_is_the_calibrated_one_even_below_theta(detector, rng):
    rows, tighter = rng.standard_normal((600, 2)), 0.3 * rng.standard_normal((199, 2))
    fitted = detector(false_alarm_rate=0.05, calibration=tighter).fit(rows)
    assert fitted.threshold_ < fitted.theta_
    assert np.sum(fitted.predict(tighter) == -1) == 9


@each_of_the_papers
def test_columns_are_scaled_unless_a_distance_is_given(detector, rng):
    rows, fault = rng.standard_normal((700, 2)) * [1, 1000], [[9, 0]]
    assert detector().fit(rows).predict(fault) == -1
    assert detector(scale=None).fit(rows).predict(fault) == 1
    given = [detector(theta=20, **scale).fit(rows[:200]) for scale in ({}, {"scale": None})]
    assert_array_equal(*(fitted.score_samples(rows) for fitted in given))


@each_of_the_papers
def test_a_counter_among_the_columns_gets_a_warning_even_with_theta(detector, rng):
    with pytest.warns(ps.DataWarning, match="only rises"):
        detector(theta=9.0).fit(np.column_stack([rng.normal(0, 50, 200), np.arange(200)]))


@each_single
def test_k_is_lowered_to_the_rows_there_are(detector, rng):
    with pytest.warns(ps.DataWarning, match="k is lowered"):
        assert detector(k=20, theta=9.0).fit(rng.standard_normal((7, 2))).k_ == 7
    with pytest.warns(ps.DataWarning, match="k is lowered"):
        assert detector(k=50, false_alarm_rate=0.2).fit(rng.standard_normal((50, 2))).k_ < 50


@each_detector
@pytest.mark.slow
def test_files_and_iterators_give_what_arrays_do(detector, rng, tmp_path):
    rows, points = rng.standard_normal((2, 1100, 3))
    for name, values in (("rows", rows), ("points", points)):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file.create_dataset("X", data=values, compression="gzip")
    expected = detector(scale="standard", threads=1).fit(rows).decision_function(points)
    for source in (tmp_path / "rows.h5", iter(np.split(rows, 11))):
        fitted = detector(scale="standard", threads=3, workdir=tmp_path / "work").fit(source)
        fitted = pickle.loads(pickle.dumps(fitted))
        assert_array_equal(fitted.decision_function(tmp_path / "points.h5"), expected)
    assert_array_equal(fitted.decision_function(iter(np.split(points, [1, 20]))), expected)


@each_detector
def test_names_and_skipped_rows_come_from_a_table(detector, rng, tmp_path):
    frame = pd.DataFrame(rng.standard_normal((1100, 2)) * [1, 3], columns=["a", "b"])
    frame.loc[5, "a"] = np.nan
    frame.to_parquet(tmp_path / "rows.parquet")
    table = ps.open_table(tmp_path / "rows.parquet", missing="skip")
    fitted = detector().fit(table)
    assert_array_equal(fitted.feature_names_in_, ["a", "b"])
    swapped = ps.open_table(frame[["b", "a"]], missing="skip")
    scores = fitted.score_samples(swapped)
    assert_array_equal(scores, np.insert(fitted.score_samples(frame.dropna()), 5, np.nan))
    assert_array_equal(np.flatnonzero(fitted.predict(swapped) == 0), [5])
    with pytest.raises(ps.InputError, match="'c'"):
        fitted.predict(ps.open_table(frame.rename(columns={"b": "c"})))


@each_detector
def test_scale_makes_the_units_of_a_column_irrelevant(detector, rng):
    rows, points = rng.standard_normal((2, 1100, 2))
    plain = detector(scale="minmax").fit(rows).score_samples(points)
    stretched = detector(scale="minmax").fit(rows * [1, 1024])
    assert_array_equal(stretched.score_samples(points * [1, 1024]), plain)


@each_detector
def test_identical_rows_accept_only_their_like(detector):
    fitted = detector().fit(np.ones((1200, 2)))
    assert_array_equal(fitted.predict([[1, 1], [1, 1.001]]), [1, -1])


@each_of_the_papers
def test_a_failed_fit_leaves_no_stale_model(detector, rng):
    fitted = detector(theta=1.0).fit(rng.standard_normal((60, 2)))
    with pytest.raises(ps.InputError, match="cannot both be given"):
        fitted.set_params(false_alarm_rate=0.1).fit(rng.standard_normal((60, 3)))
    with pytest.raises(NotFittedError):
        fitted.predict(np.zeros((1, 3)))


def test_fit_predict_refuses_an_iterator_before_fitting(rng):
    with pytest.raises(ps.InputError, match="twice"):
        NNDD().fit_predict(iter(rng.standard_normal((2, 600, 2))))


@pytest.mark.parametrize(("detector", "method"), [(CPDD, "cpdd"), (FastCPDD, "fcpdd")])
@pytest.mark.parametrize("size", [150, 1500])
def test_the_model_is_that_of_condense(detector, method, size, rng):
    frame = pd.DataFrame(rng.standard_normal((size, 2)), columns=["a", "b"])
    options = {"k": 3, "rho": 0.9, "max_prototypes": 40, "metric": "manhattan"}
    fitted = detector(random_state=5, **options).fit(frame)
    model = ps.condense(frame, method=method, seed=5, **options)
    assert_array_equal(fitted.support_, model.rows)
    assert_array_equal(fitted.predict(frame), model.predict(frame))
    assert fitted.model_.feature_names == ["a", "b"]


def test_a_pipeline_is_tuned_by_grid_search(rng):
    def acceptance(pipeline, rows, y=None):
        return -abs(np.mean(pipeline.predict(rows) == 1) - 0.85)

    pipeline = make_pipeline(StandardScaler(), FastCPDD(k=4))
    search = GridSearchCV(pipeline, {"fastcpdd__theta": [0.1, 0.5, 20]}, scoring=acceptance, cv=3)
    assert search.fit(1000 * rng.standard_normal((900, 2))).best_params_ == {"fastcpdd__theta": 0.5}


@pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")
@pytest.mark.parametrize("detector", [FastCPDD, NNDD, BlendDetector])
def test_a_frame_gives_the_features_that_it_gives_the_verbs(rng, detector):
    frame = pd.DataFrame(rng.standard_normal((1200, 2)), columns=["a", "b"])
    frame = frame.assign(site=pd.Categorical([10, 20] * 600), state=["on", "off", "on"] * 400)
    fitted, mixed = detector().fit(frame), detector is BlendDetector
    assert list(fitted.feature_names_in_) == ["a", "b", "site", "state"][: 4 if mixed else 2]
    assert np.mean(fitted.predict(frame[frame.columns[::-1]]) == -1) < 0.03
    assert (fitted.predict(frame.assign(state="broken")) == -1).all() == mixed
    if mixed:
        assert_array_equal(-fitted.score_samples(frame), ps.fit(frame).anomaly_score(frame))


@pytest.mark.parametrize("levels", [[0, 1, 2], ["idle", "low", "high"]])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_an_array_has_the_columns_of_feature_names_in(rng, levels, place):
    frame = pd.DataFrame(rng.standard_normal((300, 2)), columns=["a", "b"])
    frame.insert(place, "mode", pd.Categorical(levels * 100))
    fitted = BlendDetector().fit(frame)
    assert list(fitted.feature_names_in_) == list(frame)
    assert_array_equal(fitted.score_samples(frame.to_numpy()), fitted.score_samples(frame))


@pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")
@pytest.mark.parametrize(
    ("cells", "dtype"),
    [
        ([None, "a", "b"], object),
        ([1.0, pd.NA, 1.5], object),
        ([pd.NA, 1, 2], "Int64"),
        ([pd.NA, True, False], "boolean"),
        ([None, 1.5, 2.5], "double[pyarrow]"),
        ([None, "2026-01-01", "2026-01-02"], "datetime64[ns]"),
    ],
)
def test_the_blend_takes_the_frames_that_fit_does(rng, cells, dtype):
    frame = pd.DataFrame(rng.standard_normal((150, 2)), columns=["a", "b"])
    frame["x"] = pd.Series(cells * 50, dtype=dtype)
    fitted = BlendDetector(anomaly_share=0).fit(frame)
    assert_array_equal(-fitted.score_samples(frame), ps.fit(frame).anomaly_score(frame))


@pytest.mark.parametrize("form", ["mixed labels", "records", "objects"])
def test_the_blend_takes_other_input_that_scikit_learn_would_refuse(rng, form):
    frame = pd.DataFrame(rng.standard_normal((150, 2)), columns=["a", "b"])
    data = {
        "mixed labels": frame.set_axis(["a", 7], axis=1),
        "records": frame.assign(state="on").to_dict("records"),
        "objects": frame.assign(state=["on", "off"] * 75).to_numpy(),
    }[form]
    fitted = BlendDetector(anomaly_share=0).fit(data)
    assert_array_equal(-fitted.score_samples(data), ps.fit(data).anomaly_score(data))


def test_the_blend_takes_conditions(rng):
    frame = pd.DataFrame(rng.standard_normal((500, 2)), columns=["ambient", "heat"])
    frame["heat"] += 5 * frame.ambient
    for data, conditions in ((frame, ["ambient"]), (frame.to_numpy(), [0])):
        detector = BlendDetector(conditions=conditions, anomaly_share=0)
        scores = -detector.fit(data).score_samples(data)
        assert_array_equal(scores, ps.fit(data, conditions=conditions).anomaly_score(data))


@pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")
def test_the_blend_scores_each_row_alone_unless_it_is_told_to_use_the_past(rng):
    waves = np.sin(np.arange(700)[:, None] / [20, 31]) + rng.normal(0, 0.01, (700, 2))
    frame = pd.DataFrame(waves, pd.date_range("2026-01-01", periods=700, freq="min", name="time"))
    frame = frame.add_prefix("x").drop(frame.index[300:400])
    table = ps.open_table(frame, index="time")
    assert not BlendDetector().fit(table).model_.temporal
    detector = BlendDetector(temporal=True, anomaly_share=0)
    for data in (table, frame, waves):
        expected = ps.fit(data, temporal=True).anomaly_score(data)
        assert_array_equal(-detector.fit(data).score_samples(data), expected)


def test_the_blend_finds_the_outliers_of_a_small_table(rng):
    rows = rng.standard_normal((400, 3))
    rows[:3] += [[7, 0, 0], [0, -7, 0], [5, 5, 5]]
    labels = BlendDetector().fit_predict(rows)
    assert (labels[:3] == -1).all()
    assert (labels == -1).sum() < 13


def test_a_frame_of_numbers_as_text_is_converted(rng):
    frame = pd.DataFrame(rng.standard_normal((50, 2)), columns=["a", "b"])
    as_text, right = (NNDD(k=2, theta=1).fit(rows) for rows in (frame.astype(str), frame))
    assert_array_equal(as_text.score_samples(frame), right.score_samples(frame))
