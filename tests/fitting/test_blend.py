"""The blend score against its definition, and what a model from `fit` can do."""

import pickle

import dask.array
import h5py
import numpy as np
import oracle
import pandas as pd
import pytest
from fitting import plain
from model.handmade import altered
from numpy.testing import assert_allclose, assert_array_equal

import pdd_stream as ps
from pdd_stream.model.fitted import as_fitted

pytestmark = pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(1)
    return rng.normal(size=(12_000, 2)) @ rng.normal(size=(2, 5)) + rng.normal(5, 0.1, (12_000, 5))


@pytest.fixture(scope="module")
def model(rows):
    return ps.fit(rows, max_prototypes=300)


@pytest.mark.parametrize(
    ("width", "size"), [(1, 40), (3, 1), (3, 2), (3, 9), (7, 200), (17, 30), (40, 150), (300, 60)]
)
@pytest.mark.parametrize("scale", ["auto", None])
def test_scores_and_expected_rows_match_the_definition(rng, width, size, scale):
    rows = rng.normal(size=(260, width)) * rng.uniform(1, 9, width) + 100
    model = ps.fit(rows[:220], max_prototypes=size, scale=scale)
    queries = np.vstack([rows[200:], model.prototypes[:3], 3 * rows[:3]])
    scores, expected = plain.blend(
        plain.scaled(model, queries),
        plain.scaled(model, model.prototypes),
        as_fitted(model).detectors[0].rule,
    )
    assert 0 < len(model) <= size
    assert_allclose(model.anomaly_score(queries), scores, rtol=1e-9)
    found = model.explain(queries)
    assert_allclose(plain.scaled(model, found.expected), expected, atol=1e-8)
    assert_allclose(found.distance, scores, rtol=1e-9)


@pytest.mark.parametrize(
    "rows",
    [
        np.ones((50, 3)),
        np.zeros((10, 1), np.int8),
        np.arange(10.0)[:, None],
        np.repeat(np.eye(3), 400, axis=0),
        np.random.default_rng(0).integers(2, size=(1200, 4)).astype(bool),
        np.random.default_rng(0).normal(size=(200, 2)) * 1e-170,
        np.random.default_rng(0).normal(size=(200, 2)) * 1e140,
        np.random.default_rng(0).normal(size=(12, 500)),
    ],
)
@pytest.mark.parametrize("scale", ["auto", "robust", None])
def test_odd_tables_give_finite_scores(rows, scale):
    model = ps.fit(rows, scale=scale)
    queries = np.vstack([rows[:5], rows[:5] + 100 * (np.ptp(rows.astype(float)) or 1)])
    found = model.explain(queries)
    assert np.isfinite([found.expected, found.share]).all()
    assert np.isfinite(found.score).all()
    assert (found.label[:5] == 1).any()
    if scale or np.abs(rows).max() > 1e-100:  # else the squares vanish
        assert (found.label[5:] == -1).all()
    assert ps.verify(model, rows)


@pytest.mark.parametrize(
    ("open_at", "noise", "others"),
    [(100, 0.3, 2), (1, 0, 3), (-4000, 20, 1), (100, 0, 10), (100, 0, 79)],
)
def test_a_row_midway_between_two_states_is_rejected_and_explained(rng, open_at, noise, others):
    rows = pd.DataFrame(rng.normal(size=(1300, others))).add_prefix("sensor ")
    rows["valve"] = open_at * (rng.random(1300) < 0.5) + rng.normal(0, noise, 1300)
    model, new = ps.fit(rows[:1000], max_prototypes=400), rows[1000:]
    assert np.mean(model.predict(new) < 0) < 0.03
    jammed = model.explain(new.assign(valve=open_at / 2))
    assert np.mean(jammed.label < 0) > 0.9
    reasons = jammed.top(1)
    assert np.mean(reasons.name == "valve") > 0.95
    assert_allclose(np.median(np.abs(reasons.difference)), abs(open_at) / 2, rtol=0.05)


def test_a_score_does_not_depend_on_its_batch(model, rows):
    whole = model.anomaly_score(rows[:700], threads=2)
    assert_array_equal([model.anomaly_score(row)[0] for row in rows[:30]], whole[:30])
    chunks = model.iter_scores(iter(np.split(rows[:700], [1, 50, 333])), threads=1)
    assert_array_equal(np.concatenate([chunk.score for chunk in chunks]), whole)
    lazy = model.anomaly_score(dask.array.from_array(rows[:700], chunks=(90, 2)))
    assert_array_equal(lazy.compute(), whole)


def test_prototypes_are_training_rows_with_exact_radii(model, rows):
    training = np.ones(len(rows), bool)
    for start, stop in model.held_out:
        training[start:stop] = False
    assert (model.rule, model.n_training, model.exact_radii) == ("blend", training.sum(), True)
    assert training[model.rows].all()
    assert_array_equal(model.prototypes, rows[model.rows])
    points = plain.scaled(model, rows)
    assert_allclose(model.radii, oracle.kth_distances(points[model.rows], points[training], 5))
    held = np.sort(model.anomaly_score(rows[~training]))
    assert_array_equal(held, as_fitted(model).calibration.scores)


def test_verify_finds_what_is_wrong(model, rows):
    assert ps.verify(model, rows).exhaustive
    assert ps.verify(altered(model, radii=model.radii * 0.99), rows).bad_radii == len(model)
    assert ps.verify(altered(model, rows=model.rows[::-1]), rows).bad_prototypes >= len(model) - 1
    assert not ps.verify(model, rows[:-1])
    assert ps.verify(model, rows, max_distances=10 * model.n_training).radii_checked == 10


def test_an_explanation_points_to_the_broken_column(model, rows):
    broken = rows[:200] + np.array([0, 0, 0, 4, 0])
    found = model.explain(broken)
    assert (found.label == -1).mean() > 0.95
    assert (found.top(1).name == "column 3").mean() > 0.9
    assert_allclose(found.expected + found.difference, broken)
    assert_allclose(found.share.sum(axis=1), 1)


def test_files_and_pickles_keep_every_digit(model, rows, tmp_path):
    model.save(tmp_path / "model.h5")
    for again in (ps.load(tmp_path / "model.h5"), pickle.loads(pickle.dumps(model))):
        assert again.summary() == model.summary()
        assert_array_equal(again.p_value(rows[:300]), model.p_value(rows[:300]))
        assert_array_equal(again.anomaly_score(rows[:300]), model.anomaly_score(rows[:300]))
    with h5py.File(tmp_path / "model.h5") as file:
        assert file.attrs["format_version"] == 3


def test_the_export_weighs_each_prototype_by_its_nearest_rows(model, rows, tmp_path):
    model.export(tmp_path / "export.h5", rows[:900])
    points = (plain.scaled(model, values) for values in (rows[:900], model.prototypes))
    nearest = oracle.distances(*points).argmin(axis=1)
    with h5py.File(tmp_path / "export.h5") as file:
        assert_array_equal(file["weights"], np.bincount(nearest, minlength=len(model)))
    assert_array_equal(next(ps.open_table(tmp_path / "export.h5").iter_chunks()), model.prototypes)


def test_calibrating_again(model, rows, rng):
    noisy = rows[:1999] + rng.normal(0, 0.2, (1999, 5))
    again = model.calibrate(noisy, 0.05)
    assert again.threshold == np.sort(model.anomaly_score(noisy))[-100]
    direct = ps.fit(rows, calibration=noisy, false_alarm_rate=0.05, max_prototypes=50)
    assert direct.threshold == np.sort(direct.anomaly_score(noisy))[-100]
    assert direct.n_training == len(rows)


def test_angles_ignore_length(rng):
    rows = rng.normal(2, 1, (400, 6))
    model = ps.fit(rows, metric="cosine")
    assert (model.metric, as_fitted(model).transform.divisor) == ("angular", None)
    assert_allclose(model.anomaly_score(64 * rows[:9] + 1), model.anomaly_score(rows[:9] + 1 / 64))
    assert_allclose(model.explain(64 * rows[:9]).expected, 64 * model.explain(rows[:9]).expected)
    rows[7] = 0
    for verb in (ps.fit, ps.condense):
        table = ps.open_table(rows, missing="skip")
        assert verb(table, metric="cosine").predict(table)[7] == 0
        with pytest.raises(ps.InputError, match=r"row 7 is all zeros.*skip"):
            verb(rows, metric="cosine")


def test_the_report_describes_the_blend(model, rows, tmp_path):
    from pdd_stream.audit.report import write_report

    write_report(model, tmp_path / "page.html", rows[:500])
    page = (tmp_path / "page.html").read_text()
    assert "blend of the nearest" in page
    assert "θ" not in page


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metric": "manhattan"}, "condense has the others"),
        ({"contamination": 0.5}, "contamination must"),
        ({"max_prototypes": 1.5}, "share below 1"),
        ({"max_prototypes": 0}, "share below 1"),
        ({"false_alarm_rate": 1e-320}, "at least 1e-12"),
        ({"rolling": 1}, "rolling must"),
        ({"per_group": True}, "needs a group column"),
        ({"per_group": "yes"}, "true or false"),
        ({"scale": "log"}, "scale must"),
        ({"calibration": "blokcs"}, "calibration must"),
        ({"memory": "1MB"}, "give at least"),
    ],
)
def test_bad_options_are_named(rows, options, cause):
    with pytest.raises(ps.InputError, match=cause):
        ps.fit(rows[:100], **options)
