import inspect
import itertools
import json
import multiprocessing
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import oracle
import pandas as pd
import peak
import pytest
from model.handmade import METRICS, altered, model_of, write_table
from numpy.testing import assert_allclose, assert_array_equal

import pdd_stream as ps
from pdd_stream.model.fitted import as_fitted
from pdd_stream.search.transform import Transform


@pytest.fixture
def model(rng):
    return model_of(rng.normal(size=(90, 3)), rng.random(90), 1.2, feature_names=list("abc"))


def expected(model, rows):
    return oracle.scores(rows, model.prototypes, model.radii, model.metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("width", [1, 3, 200])
def test_scores_match_brute_force_and_never_depend_on_the_batch(rng, metric, width):
    centre, divisor = rng.normal(size=width), 1 + rng.random(width)
    prototypes, radii, rows = (
        rng.normal(size=(70, width)),
        rng.random(70),
        rng.normal(size=(1100, width)),
    )
    model = model_of(prototypes, radii, 1, transform=Transform(metric, centre, divisor))
    whole = model.anomaly_score(rows)
    right = oracle.scores((rows - centre) / divisor, (prototypes - centre) / divisor, radii, metric)
    assert_allclose(whole, right, rtol=1e-13 if metric == "angular" else 0)
    for size in (1, 19, 20, 1024):
        parts = [rows[start : start + size] for start in range(0, min(len(rows), 60 * size), size)]
        direct = np.concatenate([model.anomaly_score(part) for part in parts])
        assert_array_equal(direct, whole[: len(direct)])
        assert_array_equal(model.anomaly_score(iter(parts)), direct)
    assert_array_equal(model.anomaly_score(np.asfortranarray(rows)), whole)


def test_boundary_and_sign():
    model = model_of([[0.0, 0.0]], [1.0], 6.0)
    rows = np.array([[0.0, 0.0], [50.0, 0.0], [3.0, 4.0], [3.0, 4.00000001]])
    assert model.anomaly_score(rows)[:3].tolist() == [1, 51, 6]
    assert model.predict(rows).tolist() == [1, -1, 1, -1]
    assert next(model.iter_scores(rows)).label.tolist() == [1, -1, 1, -1]


@pytest.mark.parametrize("dtype", ["u1", "i2", "f2", "?", ">f4", ">i4", "i8"])
def test_small_dtypes_score_as_their_float64_copies(rng, dtype):
    rows = rng.choice([0, 1, 255], (40, 3)).astype(dtype)
    model = model_of(rows[:5].astype(rows.dtype.newbyteorder("=")), np.arange(5.0), 9)
    assert_array_equal(model.anomaly_score(rows), expected(model, rows))


@pytest.mark.parametrize("width", [3, 200])
def test_a_large_offset_cancels_exactly(rng, width):
    rows = (1e4 + 0.01 * rng.normal(size=(120, width))).astype(np.float32)
    model = model_of(rows[:60], np.zeros(60), 0)
    scores = model.anomaly_score(rows)
    assert_array_equal(scores, expected(model, rows))
    assert not scores[:60].any()


def test_a_vector_is_one_row_unless_the_model_has_one_column(model):
    right = expected(model, [[1, 2, 3]])
    row = pd.Series({"c": 3.0, "a": 1.0, "b": 2.0})
    for form in (np.array([1.0, 2, 3]), np.array([1, 2, 3]), [1, 2, 3], (1.0, 2, 3), row):
        assert_array_equal(model.anomaly_score(form), right)
    assert_array_equal(model.anomaly_score(iter([np.array([1.0, 2, 3])] * 2)), [*right, *right])
    column = model_of([[0.0]], [0.0], 1)
    assert column.anomaly_score(np.array([1.0, -2, 3])).tolist() == [1, 2, 3]
    assert column.anomaly_score([4.0]).tolist() == [4]


def test_columns_are_matched_by_name(model, rng):
    frame = pd.DataFrame(rng.normal(size=(30, 3)), columns=list("abc"))
    assert_array_equal(model.anomaly_score(frame[list("cab")]), expected(model, frame))
    with pytest.raises(ps.InputError, match="other"):
        model.anomaly_score(frame.rename(columns={"b": "other"}))


@pytest.mark.parametrize("shape", [(5, 2), (5, 4), (4,), (0, 2)])
def test_the_wrong_width_is_refused(model, shape):
    with pytest.raises(ps.InputError, match="column"):
        model.predict(np.zeros(shape))


def test_no_rows_give_no_results(model):
    for nothing in (np.empty((0, 3)), iter([])):
        assert model.predict(nothing).shape == (0,)
    for nothing in (np.empty((0, 3)), iter([])):
        assert len(model.explain(nothing)) == 0


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_missing_value_is_refused_or_skipped(model, rng, tmp_path, bad):
    rows = rng.normal(size=(5003, 3))
    right = expected(model, rows)
    rows[5001, 1], right[5001] = bad, np.nan
    path = write_table(tmp_path / "gap.h5", rows)
    with pytest.raises(ps.InputError, match=r"column 1, row 5001 of .*gap.h5"):
        model.anomaly_score(path, memory="5MB")
    with pytest.raises(ps.InputError, match="column 1, row 0"):
        model.anomaly_score(rows[5001])
    chunks = list(model.iter_scores(ps.open_table(path, missing="skip"), memory="5MB"))
    assert (
        [chunk.start for chunk in chunks[1:]] == np.cumsum([*map(len, chunks)])[:-1].tolist() != []
    )
    assert_array_equal(np.concatenate([chunk.score for chunk in chunks]), right)
    assert (chunks[-1].label[-2], chunks[-1].prototype[-2]) == (0, -1)


def test_a_zero_row_under_angular_is_named_by_its_position():
    model = model_of([[1.0, 0.0]], [0.0], 1, "angular")
    rows = np.array([[np.nan, 1], [1, 1], [0, 0]])
    with pytest.raises(ps.InputError, match="row 2 is all zeros"):
        model.predict(ps.open_table(rows, where=np.array([False, True, True])))
    assert model.predict(ps.open_table(rows, missing="skip")).tolist() == [0, 1, 0]


def test_an_empty_model_rejects_everything():
    model = model_of(np.empty((0, 2)), [], 1.0)
    chunk = next(model.iter_scores(np.zeros((2, 2))))
    assert (chunk.score.tolist(), chunk.label.tolist()) == ([np.inf] * 2, [-1, -1])
    assert "no prototypes" in str(model.explain([0, 0]))


def test_an_endless_iterator_is_read_only_as_far_as_asked(model):
    taken = []

    def endless():
        for number in itertools.count():
            taken.append(number)
            yield np.full((2, 3), float(number))

    chunks = list(itertools.islice(model.iter_scores(endless()), 3))
    assert taken == [0, 1, 2]
    assert [chunk.start for chunk in chunks] == [0, 2, 4]
    assert chunks[0].p_value is None


def test_chunks_carry_the_index_and_the_deciding_prototype():
    model = model_of([[0.0], [10.0], [0.0]], [1, 1, 1], 3, feature_names=["x"])
    frame = pd.DataFrame({"id": ["p", "q", "r"], "x": [9.0, 5.0, 0.0]})
    (chunk,) = model.iter_scores(ps.open_table(frame, index="id"))
    assert (chunk.index.tolist(), chunk.prototype.tolist()) == (["p", "q", "r"], [1, 0, 0])


def test_kept_chunks_do_not_keep_the_file_locked(model, rng, tmp_path):
    path = write_table(tmp_path / "rows.h5", rng.normal(size=(100_000, 3)))
    chunks = list(model.iter_scores(path))
    with h5py.File(path, "a") as file:
        file["label"] = chunks[0].label
    with pytest.raises(ps.InputError, match="before taking the next chunk"):
        chunks[0].explain()


def test_a_small_budget_is_refused_at_once_and_the_one_named_works(model):
    with pytest.raises(ps.InputError, match="give at least") as refusal:
        model.iter_scores(np.zeros((9, 3)), memory="1kB")
    least = re.search(r"at least (\w+)", str(refusal.value))[1]
    assert len(model.predict(np.zeros((9, 3)), memory=least)) == 9


@pytest.mark.slow
@pytest.mark.parametrize("width", [2, 300])
def test_scoring_allocates_less_than_its_budget(rng, width):
    scaling = Transform("angular", np.zeros(width), np.ones(width))
    model = model_of(rng.normal(size=(8, width)), np.zeros(8), 1, transform=scaling)
    rows = rng.normal(size=(3_000_000 // width, width))
    job = """
table = ps.open_table(rows, where=wanted[: len(rows)])
result = sum(len(chunk) for chunk in model.iter_scores(table, memory=memory))
"""
    names = {"model": model, "rows": rows, "wanted": np.arange(len(rows)) % 100 > 0}
    assert peak.within(8 * 10**6, job, {"rows": rows[:50]}, **names) == len(rows)


def test_progress_reaches_the_last_row(model):
    events = []
    model.predict(np.zeros((50, 3)), progress=events.append)
    assert (events[-1].phase, events[-1].done, events[-1].total) == ("scoring", 50, 50)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_and_forked_processes_agree(model, rng):
    batches = list(rng.normal(size=(16, 3000, 3)))
    right = [expected(model, batch) for batch in batches]
    with ThreadPoolExecutor(8) as threads:
        assert_array_equal(list(threads.map(model.anomaly_score, batches)), right)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert_array_equal(pool.map_async(model.anomaly_score, batches).get(120), right)


def test_a_pickle_leaves_out_the_search_index(model):
    before = pickle.dumps(model)
    scores = model.anomaly_score(np.eye(3))
    assert pickle.dumps(model) == before
    assert_array_equal(pickle.loads(before).anomaly_score(np.eye(3)), scores)


def test_a_model_cannot_be_changed_behind_its_scorer():
    prototypes = np.zeros((1, 2))
    model = model_of(prototypes, [1.0], 2)
    prototypes += 5
    assert model.anomaly_score([0, 0]) == 1
    assert altered(model, radii=[3.0]).anomaly_score([0, 0]) == 3
    with pytest.raises(ValueError, match="read-only"):
        pickle.loads(pickle.dumps(model)).radii[0] = 0
    with pytest.raises(AttributeError, match="theta"):
        model.theta = 9


def test_summary_is_json(model):
    model = altered(model, held_out=[[0, 5], [9, 11]], stats={"bytes_read": np.int64(7)})
    summary = json.loads(json.dumps(model.summary(), allow_nan=False))
    assert (summary["prototypes"], summary["columns"], summary["n_held_out"]) == (90, 3, 7)
    assert (summary["stats"], summary["calibration"]) == ({"bytes_read": 7}, None)
    assert "90 prototypes of 1,000 rows" in repr(model)


PUBLIC_NAMES = """
    anomaly_score predict p_value iter_scores explain incidents monitor calibrate export save
    summary rule threshold false_alarm_rate false_alarm_interval prototypes radii rows ids gains k
    theta metric feature_names category_names index_name group_name groups n_rows n_training
    held_out complete exact_radii temporal conditions settings stats
"""


def test_the_public_names_are_those_of_the_manual(model):
    assert {name for name in dir(model) if not name.startswith("_")} == set(PUBLIC_NAMES.split())
    listed = ", ".join(re.findall(r"^([a-z_, ]+)\n    \w", inspect.getdoc(ps.Model), re.MULTILINE))
    for name in PUBLIC_NAMES.split():
        assert name in listed.split(", ") or getattr(ps.Model, name).__doc__


@pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")
@pytest.mark.parametrize(("cell", "quoted"), [("inf", "inf"), ("ERR", "inf"), ("1e200", "1e+200")])
@pytest.mark.parametrize("rolling", [None, 3])
def test_a_kept_bad_row_is_rejected_and_leaves_the_others_alone(
    model, rng, tmp_path, cell, quoted, rolling
):
    frame = pd.DataFrame(rng.normal(size=(200, 3)).round(3), columns=list("abc"))
    model = ps.fit(frame, rolling=rolling) if rolling else model
    written = frame.astype(str)
    written.loc[7, "b"] = cell
    written.to_csv(tmp_path / "night.csv", index=False)
    table = as_fitted(model).open(tmp_path / "night.csv", bad_rows="keep")
    tally = ps.write_scores(model, table, tmp_path / "scores.parquet")
    found = pd.read_parquet(tmp_path / "scores.parquet")
    assert (tally.skipped, found.score[7], found.reason_1[7]) == (0, np.inf, f"b={quoted}")
    assert_array_equal(found.score.drop(7), model.anomaly_score(frame.drop(7)))
    assert model.incidents(table, gap=0)[0].columns == ["b"]
