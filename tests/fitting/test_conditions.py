"""`conditions`: columns are judged given their causes, which are never blamed."""

import pickle
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
from fitting.plain import rejected
from numpy.testing import assert_allclose, assert_array_equal

import pdd_stream as ps
from pdd_stream.training import sampling

pytestmark = pytest.mark.filterwarnings("error::pdd_stream.DataWarning")

CAUSES = ["ambient", "load"]
RESPONSES = {
    "line": lambda ambient, load: 1.5 * ambient + 0.3 * load,
    "nearly a line": lambda ambient, load: 12 * np.sqrt(ambient + 10) + 0.3 * load,
    "fan law": lambda ambient, load: ambient + 1e-4 * load**3,
    "product": lambda ambient, load: 0.05 * ambient * load,
    "thermostat": lambda ambient, load: 4 * np.abs(ambient - 14) + 10 * np.sin(load / 8),
}


def pumps(count, seed=0, ambient=(5, 25), response="line"):
    """The bearing's noise has a deviation of 1."""
    rng = np.random.default_rng(seed)
    ambient, load = rng.uniform(*ambient, count), rng.uniform(20, 100, count)
    noise = rng.normal(size=(3, count))
    columns = {"ambient": ambient, "bearing": RESPONSES[response](ambient, load) + noise[0]}
    columns |= {"load": load, "oil": 0.8 * ambient + 0.5 * noise[1], "shake": noise[2]}
    return pd.DataFrame(columns)


def hot(rows, shift=6):
    return rows.assign(bearing=rows.bearing + shift)


@cache
def fit_pumps(response):
    return ps.fit(pumps(3000, response=response), conditions=CAUSES)


@pytest.fixture
def model():
    return fit_pumps("line")


@pytest.mark.parametrize("response", ["line", "nearly a line", "fan law", "product"])
def test_a_heat_wave_is_marked_but_is_no_alarm(response):
    model = fit_pumps(response)
    wave = pumps(3000, 1, (25, 35), response)
    found = model.explain(wave)
    assert np.mean(found.label == -1) < 0.03
    assert found.outside_conditions.mean() > 0.99
    assert rejected(model, hot(wave, 20 if response == "nearly a line" else 8)) > 0.95


@pytest.mark.parametrize("response", RESPONSES)
def test_a_fault_is_found_and_explained_whatever_the_response(response):
    model = fit_pumps(response)
    new = pumps(2000, 1, response=response)
    assert 0.002 < rejected(model, new) < 0.025
    found = model.explain(hot(new))
    assert np.mean(found.label == -1) > 0.93
    assert np.mean(found.top(1).name == "bearing") > 0.98
    assert not found.share[:, [0, 2]].any() and not found.difference[:, [0, 2]].any()
    assert np.median(np.abs(found.expected[:, 1] - RESPONSES[response](new.ambient, new.load))) < 4
    assert found.outside_conditions.mean() < 0.01


def test_it_is_as_good_as_a_regression_by_hand(model):
    old, new = pumps(3000), hot(pumps(3000, 1), 4)
    design = [np.column_stack([np.ones(3000), rows[CAUSES]]) for rows in (old, new)]
    symptoms = [rows.drop(columns=CAUSES).to_numpy() for rows in (old, new)]
    weights = np.linalg.lstsq(design[0], symptoms[0])[0]
    by_hand = ps.fit(symptoms[0] - design[0] @ weights)
    assert rejected(model, new) > rejected(by_hand, symptoms[1] - design[1] @ weights) - 0.03


def test_a_category_has_its_own_level_and_slope():
    def rows(seed):
        frame = pumps(3000, seed)
        mode = np.where(frame.load < 40, "idle", np.where(np.arange(3000) % 2, "run", "boost"))
        extra = np.select([mode == "idle", mode == "boost"], [-20, 2 * frame.ambient])
        return frame.assign(mode=mode, bearing=frame.bearing + extra)

    model, new = ps.fit(rows(0), conditions=[*CAUSES, "mode"]), rows(1)
    assert model.conditions == [*CAUSES, "mode"] == model.summary()["conditions"]
    assert rejected(model, new) < 0.025 and rejected(model, hot(new)) > 0.93
    unseen = model.explain(new.assign(mode="purge"))
    assert unseen.outside_conditions.all() and np.mean(unseen.label == -1) < 0.03
    assert not unseen.share[:, -1].any()


@pytest.mark.parametrize("gap", [np.nan, -9999])
def test_gaps_and_fillers_do_not_bend_the_regression(gap):
    warnings.filterwarnings("ignore", ".*remote cluster")
    old, new = pumps(3000), pumps(2000, 1)
    old.loc[::40, "ambient"] = old.loc[1::200, "bearing"] = gap
    model = ps.fit(old, conditions=CAUSES)
    assert rejected(model, pumps(2000, 2, (25, 35))) < 0.03 < 0.9 < rejected(model, hot(new, 7))
    unknown = model.explain(new.assign(ambient=gap))
    assert unknown.outside_conditions.all() and np.mean(unknown.label == -1) < 0.03
    assert rejected(model, new.assign(ambient=gap, shake=9.0)) > 0.95


def test_exact_and_constant_columns():
    def rows(*arguments):
        frame = pumps(1000, *arguments)
        return frame.assign(kelvin=frame.ambient + 273.15, trip=0, site=3)

    model = ps.fit(rows(0), conditions=[*CAUSES, "site"])
    assert rejected(model, rows(1, (25, 35)).assign(site=4)) < 0.03
    assert rejected(model, rows(1).assign(trip=1)) == 1
    assert rejected(model, rows(1).eval("kelvin = kelvin + 0.1")) == 1


def test_scores_survive_batches_files_and_updates(model, tmp_path):
    new = pumps(200, 1, (0, 35))
    scores = model.anomaly_score(new)
    assert_array_equal([model.anomaly_score(row)[0] for row in new.to_numpy()[:20]], scores[:20])
    model.save(tmp_path / "model.h5")
    for again in (ps.load(tmp_path / "model.h5"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(again.anomaly_score(new), scores)
    (chunk,) = again.iter_scores(new)
    assert_array_equal(chunk.outside_conditions, ~new.ambient.between(5.01, 24.99))
    assert ps.verify(again, pumps(3000))
    updated = ps.update(again, pumps(500, 2), pumps(3000))
    assert updated.conditions == CAUSES and rejected(updated, pumps(1000, 3, (25, 35))) < 0.03
    assert_allclose(rejected(model.calibrate(pumps(2000, 4), 0.05), pumps(2000, 5)), 0.05, 0.4)


def test_each_group_has_its_own_response():
    def rows(*arguments):
        frame, side = pumps(2000, *arguments), np.arange(2000) % 2
        return frame.assign(pump=side, bearing=frame.bearing + 3 * side * frame.ambient)

    model = ps.fit(ps.open_table(rows(0), group="pump"), per_group=True, conditions=CAUSES)
    wave = rows(1, (25, 35))
    assert rejected(model, wave) < 0.035 and rejected(model, hot(wave, 7)) > 0.93


@pytest.mark.parametrize("response", ["line", "fan law"])
def test_a_temporal_model_sees_through_a_heat_wave(response):
    def rows(count, seed, mean):
        rng, steps = np.random.default_rng(seed), np.arange(count)
        ambient = mean + 8 * np.sin(steps / 46) + rng.normal(0, 0.3, count)
        load = 60 + 30 * np.sin(steps / 17) + rng.normal(0, 2, count)
        bearing = RESPONSES[response](ambient, load) + rng.normal(size=count)
        oil = 0.8 * ambient + rng.normal(0, 0.5, count)
        time = pd.date_range(f"2026-0{seed + 1}-01", periods=count, freq="5min")
        columns = {"ambient": ambient, "load": load, "bearing": bearing, "oil": oil}
        return pd.DataFrame(columns | {"time": time})

    model = ps.fit(ps.open_table(rows(2500, 0, 15), index="time"), conditions=CAUSES)
    wave = rows(2000, 1, 23)
    assert model.temporal and rejected(model, wave) < 0.03
    found = model.explain(hot(wave))
    assert np.mean(found.label == -1) > 0.95 and not found.share[:, :2].any()
    assert np.median(np.abs(found.expected[:, 2] - wave.bearing)) < 4


@pytest.mark.parametrize("how", ["table", "iterator", "rolling"])
def test_beyond_the_sample(monkeypatch, how):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_ROWS", 3000)
    rows = pumps(12_000)
    source = (rows[start : start + 1000] for start in range(0, 12_000, 1000))
    options = {"false_alarm_rate": 0.02, "rolling": 5 if how == "rolling" else None}
    model = ps.fit(source if how == "iterator" else rows, conditions=CAUSES, **options)
    wave = pumps(2000, 1, (15, 35))
    assert rejected(model, wave) < 0.06 and rejected(model, hot(wave, 7)) > 0.93


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"conditions": "weather"}, "'weather' is not among.*'ambient'"),
        ({"conditions": list(pumps(1))}, "no numeric column to judge"),
        ({"conditions": [1.5]}, "names or numbers"),
        ({"conditions": "load", "metric": "angular"}, "euclidean"),
    ],
)
def test_bad_conditions_are_named(options, cause):
    with pytest.raises(ps.InputError, match=cause):
        ps.fit(pumps(100), **options)
