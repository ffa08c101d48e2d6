"""Rows in time order: what a temporal model finds, and how it respects the clock."""

import pickle
import warnings

import numpy as np
import pandas as pd
import peak
import pytest
from model.plants import fit, fleet, plant
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import pdd_stream as ps
from pdd_stream.model.fitted import as_fitted


def rejected(model, frame):
    return np.mean(model.predict(frame) < 0)


@pytest.fixture(scope="module")
def model():
    return fit(plant(6000, 0), max_prototypes=400)


@pytest.fixture(scope="module")
def fleet_model():
    return fit(fleet(1500, 0), per_group=True, max_prototypes=150)


@pytest.fixture(scope="module")
def rolling_model():
    return fit(plant(1000, 0), rolling=10, temporal=False, max_prototypes=100)


@pytest.fixture(params=["model", "rolling_model"])
def with_history(request):
    return request.getfixturevalue(request.param)


def test_auto_needs_a_clock_and_rows_that_follow_from_each_other(model):
    rows, seconds = plant(250, 0), 1_770_000_000 + 60 * np.arange(250)
    assert model.temporal and model.summary()["temporal"] and model.settings["temporal"] is True
    assert ps.fit(ps.open_table(rows.drop(columns="time").assign(n=seconds), index="n")).temporal
    assert not ps.fit(
        ps.open_table(rows.drop(columns="time").assign(id=range(250)), index="id")
    ).temporal
    assert not fit(plant(250, 0, memory=0)).temporal
    assert not fit(rows, temporal=False).temporal
    assert not ps.fit(rows.drop(columns="time")).temporal
    assert ps.fit(rows.drop(columns="time").to_numpy(), temporal=True).temporal
    with pytest.raises(ps.InputError, match="temporal must be"):
        fit(rows, temporal="yes")


def test_machines_at_different_levels_do_not_make_independent_rows_temporal():
    parts = [
        plant(300, n, memory=0).assign(pump=n, s0=lambda rows, n=n: rows.s0 + 9 * n)
        for n in range(3)
    ]
    assert not fit(pd.concat(parts)).temporal


def test_scores_follow_the_stated_formula(model):
    """Without gaps or runs, the running means are pandas' own, once the start has faded."""
    detector, new = as_fitted(model).detectors[0], plant(1500, 1).drop(columns="time")
    rule, transform = detector.temporal, detector.preprocessor.transform

    def to_views(level, before, move):
        level, before = ((own - transform.centre) / transform.divisor for own in (level, before))
        activity = np.log(move / rule.usual_moves + 0.1)
        surprise = level - before @ rule.forecast
        surprise[(np.abs(before) > 2) & (before * surprise < 0)] = 0
        return np.hstack([level, surprise, activity]) / rule.units

    means = [(new, 4), (new.shift(), 4), (new.diff().abs(), 32)]
    views = to_views(
        *(own.ewm(alpha=1 / rows, adjust=False).mean().to_numpy() for own, rows in means)
    )
    prototypes = to_views(*np.split(detector.raw[:, 4:16], 3, axis=1))
    nearest = np.sort(cdist(views[1000:], prototypes, "sqeuclidean"), axis=1)[:, :10]
    new["time"] = pd.date_range("2026-05-01", periods=1500, freq="1min")
    alone = model.anomaly_score(
        new.assign(time=pd.date_range("2026-05-01", periods=1500, freq="1D"))
    )
    expected = np.maximum(np.sqrt(nearest.mean(axis=1)), rule.alone_weight * alone[1000:])
    assert_allclose(model.anomaly_score(new)[1000:], expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("symptom", "change"),
    [
        ("too high", lambda own, rng: own + 5),
        ("too high", lambda own, rng: own + 50),
        ("too low", lambda own, rng: own - np.linspace(2, 12, len(own))),
        ("stuck", lambda own, rng: own * 0 + own.iloc[0]),
        ("stuck", lambda own, rng: own.iloc[0] + rng.normal(0, 1e-3, len(own))),
        ("noisy", lambda own, rng: own + rng.normal(0, 1, len(own))),
        ("noisy", lambda own, rng: own + rng.normal(0, 30, len(own))),
    ],
)
def test_a_fault_is_found_and_put_in_words(model, rng, symptom, change):
    new = plant(900, 1)
    new.loc[300:499, "s1"] = change(new.s1[300:500], rng)
    assert np.mean(model.predict(new)[350:500] < 0) > 0.9
    worst = model.incidents(new)[0]
    assert (worst.columns[0], worst.symptoms["s1"]) == ("s1", symptom) and not worst.ongoing
    assert f"s1 {symptom}" in str(worst) and worst.values["s1"] == new.s1[worst.peak_position]
    explanation = model.explain(new[:460])
    assert np.mean(explanation.top_symptoms(1)[400:] == symptom) > 0.7
    assert f"s1 {symptom}" in str(model.monitor().score(new[:460]).explain(slice(450, None)))
    if symptom == "too high":
        assert worst.values["s1"] - worst.expected["s1"] > 2


def test_one_wild_reading_is_soon_forgotten(model):
    new = plant(600, 1)
    new.loc[200, "s2"] = 9999
    worst = model.incidents(new)[0]
    assert worst.reason == "s2 too high" and worst.rows < 120


def test_blame_follows_the_onset(model):
    new = plant(700, 1)
    new.loc[300:, "s2"] += 8
    new.loc[320:, "s0"] += 20
    worst = model.incidents(new)[0]
    assert worst.columns[:2] == ["s2", "s0"] and worst.ongoing


def test_a_sensor_that_rests_by_nature_is_stuck_only_elsewhere():
    def solar(count, seed):
        rows = plant(count, seed, step="10min")
        sun = np.maximum(np.sin(np.arange(count) * 2 * np.pi / 144), 0)
        return rows.assign(s0=(sun * (5 + rows.s0).clip(0.5)).round(3))

    model, new = fit(solar(4000, 0), max_prototypes=300), solar(2000, 1)
    assert rejected(model, new) < 0.04
    new.loc[650:760, "s0"] = 0.02
    assert np.mean(model.predict(new)[680:760] < 0) > 0.9
    assert model.incidents(new)[0].symptoms["s0"] == "stuck"


@pytest.mark.parametrize("direction", [1, -1])
def test_a_counter_is_judged_by_its_increments_and_a_reset_is_no_fault(direction):
    def draw(seed, start, pace=1):
        used = pace * np.random.default_rng(seed).uniform(2, 3, 1500)
        return plant(1500, seed, memory=0).assign(
            kwh=start + direction * used.cumsum(), row=np.arange(1500) + start
        )

    model, new = fit(draw(0, 0), max_prototypes=200), draw(1, 90_000)
    new.loc[700:, "kwh"] -= direction * 5000
    assert rejected(model, new) < 0.03 and (model.predict(new)[700:705] > 0).all()
    assert rejected(model, new.drop(new.index[::25])) < 0.03
    assert rejected(model, draw(1, 90_000, 2)) > 0.95
    assert (
        model.incidents(draw(1, 0, 2))[0].reason == f"kwh too {'high' if direction > 0 else 'low'}"
    )


def test_rows_in_any_order_get_the_scores_of_sorted_ones(with_history):
    new = plant(3000, 1)
    expected, shuffled = with_history.anomaly_score(new), new.sample(frac=1, random_state=0)
    assert_array_equal(with_history.anomaly_score(new[::-1]), expected[::-1])
    parts = (shuffled[start : start + 500] for start in range(0, 3000, 500))
    assert_array_equal(with_history.anomaly_score(parts), expected[shuffled.index])
    again = [*range(2000), *range(1900, 3000), *np.repeat(range(50), 4)]
    assert_array_equal(with_history.anomaly_score(new.loc[again]), expected[again])


def test_incidents_follow_the_clock_and_count_a_repeated_row_once(model):
    new = plant(1000, 1)
    new.loc[400:450, "s0"] += 6

    def list_incidents(rows):
        return [
            (found.start, found.end, found.rows, found.reason) for found in model.incidents(rows)
        ]

    untidy = pd.concat([new, new[380:430]]).sample(frac=1, random_state=0)
    assert list_incidents(untidy) == list_incidents(new)


def test_files_out_of_turn_give_the_incidents_of_sorted_rows(model, tmp_path):
    new, paths = plant(600, 1), [tmp_path / "later.parquet", tmp_path / "earlier.parquet"]
    new.loc[280:320, "s0"] += 8
    new[300:].to_parquet(paths[0], index=False)
    new[:300].to_parquet(paths[1], index=False)
    monitor = model.monitor(min_rows=8)
    monitor.score(paths)

    def describe(incidents):
        return [(found.start, found.end, found.rows, found.ongoing) for found in incidents]

    expected = describe(model.incidents(new, min_rows=8))
    assert expected[0][0] == new.time[280] and expected[0][2] > 40
    assert describe(model.incidents(paths, min_rows=8)) == describe(monitor.incidents) == expected


def test_numbers_in_place_of_times_are_noticed(model):
    with pytest.warns(ps.DataWarning, match="held times in training but holds numbers"):
        model.predict(plant(50, 1).assign(time=60.0 * np.arange(50)))


def test_a_meter_that_is_corrected_now_and_then_is_still_a_counter():
    def draw(seed, start, pace=1):
        used = pace * np.random.default_rng(seed).uniform(2, 3, 1500)
        corrections = 4 * (np.arange(1500) % 700 == 350)
        return plant(1500, seed, memory=0.8).assign(kwh=start + used.cumsum() - corrections)

    model = fit(draw(0, 0), max_prototypes=200)
    assert rejected(model, draw(1, 9000)) < 0.04 and rejected(model, draw(1, 9000, 3)) > 0.95


def test_unsorted_rows_beyond_memory_are_refused(with_history):
    with pytest.raises(ps.InputError, match="sort them"):
        with_history.anomaly_score(plant(60_000, 1)[::-1], memory="8MB")


def test_training_rows_may_be_shuffled_and_repeated():
    rows, new = plant(1000, 0), plant(300, 1)
    untidy = pd.concat([rows, rows[:400]]).sample(frac=1, random_state=0)
    model, other = fit(rows, max_prototypes=100), fit(untidy, max_prototypes=100)
    assert_allclose(other.anomaly_score(new), model.anomaly_score(new), rtol=1e-6)
    assert other.threshold == pytest.approx(model.threshold)


def test_a_row_without_a_past_is_judged_by_its_level_and_keeps_the_rate(model):
    new = plant(40_000, 1)
    scores = model.anomaly_score(new[::10])
    assert 0.002 < np.mean(scores > model.threshold) < 0.03
    assert model.anomaly_score(new.iloc[500].to_dict()) == scores[50]
    after_outage = model.anomaly_score(pd.concat([new[:300], new[500:600]]))[300]
    assert after_outage == scores[50]
    assert rejected(model, new[::10].assign(s0=8.0)) == 1
    assert rejected(model, new[np.arange(40_000) // 30 % 2 == 0]) < 0.03
    assert rejected(model, new.assign(time=pd.date_range("2026", periods=40_000, freq="1s"))) < 0.03


def test_rolling_starts_afresh_after_an_outage(rolling_model):
    new = plant(600, 1)
    broken = rolling_model.anomaly_score(pd.concat([new[:200], new[400:]]))
    assert_array_equal(broken[200:], rolling_model.anomaly_score(new[400:]))


def test_a_clock_that_is_put_back_raises_no_flood(model):
    new = plant(600, 1)
    new.loc[300:, "time"] -= pd.Timedelta("1h")
    assert np.mean(model.predict(new)[240:360] < 0) < 0.1


def test_unevenly_spaced_rows(rng):
    def draw(seed):
        return plant(20_000, seed, memory=0.995)[rng.random(20_000) < 0.2].reset_index(drop=True)

    model, new = fit(draw(0), max_prototypes=300), draw(1)
    assert model.temporal and rejected(model, new) < 0.04
    new.loc[1000:1200, "s0"] = new.s0[1000]
    assert np.mean(model.predict(new)[1030:1200] < 0) > 0.8


def test_predicting_row_after_row_names_the_monitor(model):
    model, row = pickle.loads(pickle.dumps(model)), plant(1, 1).iloc[0].to_dict()
    model.predict(row)
    with pytest.warns(ps.DataWarning, match="monitor"):
        model.predict(row)


def test_groups_gaps_and_categories(fleet_model, tmp_path):
    new = fleet(1000, 5)
    assert fleet_model.temporal and rejected(fleet_model, new) < 0.05
    new.loc[(new.pump == "b") & (new.index > 1500), "s3"] = 0.1
    new.loc[100, "mode"] = "z"
    fleet_model.save(tmp_path / "model.h5")
    loaded = ps.load(tmp_path / "model.h5")
    assert_array_equal(loaded.anomaly_score(new), fleet_model.anomaly_score(new))
    found = {
        (own.group, own.columns[0], own.symptoms[own.columns[0]])
        for own in loaded.incidents(new)[:2]
    }
    assert found == {("b", "s3", "stuck"), ("a", "mode", "unusual")}
    assert ps.verify(loaded, ps.open_table(fleet(1500, 0), index="time", group="pump")).ok


def test_beyond_memory_a_frame_and_an_iterator_give_one_model_in_one_read():
    rows = plant(36_000, 0).assign(mode="x")
    rows.loc[31_234, "mode"] = "rare"
    chunks = (rows[start : start + 777] for start in range(0, len(rows), 777))
    options = {"memory": "40MB", "max_prototypes": 100}
    first, second = (ps.fit(ps.open_table(own, index="time"), **options) for own in (rows, chunks))
    assert first.temporal and first.stats["sampled_rows"] < 20_000
    assert first.stats["bytes_read"] == 36_000 * 4 * 8
    assert_array_equal(first.rows, second.rows)
    assert_array_equal(first.ids, rows.time[first.rows])
    assert first.threshold == second.threshold
    new = plant(50, 1)
    seen, unseen = (first.anomaly_score(new.assign(mode=mode)) for mode in ("rare", "new"))
    assert (unseen**2 >= seen**2 + first.threshold**2).all()


def test_blank_times_and_repeats_leave_the_model_independent_of_the_chunks():
    rows = plant(40_000, 0, width=3)
    rows.loc[100::997, "time"] = pd.NaT
    rows = rows.loc[[*range(20_000), *range(19_900, 40_000)]].reset_index(drop=True)

    def fit_in_chunks(size):
        chunks = (rows[start : start + size] for start in range(0, len(rows), size))
        return ps.fit(ps.open_table(chunks, index="time"), memory="40MB", max_prototypes=100)

    first, second = fit_in_chunks(3000), fit_in_chunks(7001)
    assert first.temporal and first.threshold == second.threshold
    assert_array_equal(first.rows, second.rows)


def test_update_keeps_a_model_temporal():
    old, new = plant(800, 0), plant(800, 1, start="2026-04-01").eval("s0 = s0 + 8")
    model = fit(old, max_prototypes=200)
    updated = ps.update(model, new, previous=old)
    later = plant(400, 2, start="2026-05-01").eval("s0 = s0 + 8")
    assert updated.temporal and rejected(updated, later) < 0.15 < 0.9 < rejected(model, later)
    later.loc[100:, "s1"] = later.s1[100]
    assert updated.incidents(later)[0].symptoms["s1"] == "stuck"


def test_conditions_are_never_blamed():
    def draw(seed, warmth=0):
        rows = plant(2500, seed)
        return rows.assign(s0=rows.s0 + warmth, s1=3 * (rows.s0 + warmth) + 0.2 * rows.s1)

    model, new = fit(draw(0), conditions="s0", max_prototypes=200), draw(1, 2)
    assert model.temporal and rejected(model, new) < 0.05
    new.loc[500:600, "s1"] += 2
    assert model.incidents(new)[0].reason.startswith("s1 too high")


def pump(load, seed):
    """A bearing's heat and a meter follow the load, and the heat also the hours in service."""
    rng, count = np.random.default_rng(seed), len(load)
    hours = 2000 * seed + rng.uniform(0.5, 1, count).cumsum()
    return pd.DataFrame(
        {
            "time": pd.date_range("2026-03-14", periods=count, freq="1min"),
            "load": load,
            "hours": hours,
            "heat": 5 * load + hours / 100 + rng.normal(0, 0.3, count),
            "kwh": (30 + 3 * load + rng.normal(0, 0.5, count)).cumsum(),
        }
    )


@pytest.fixture(scope="module")
def pump_model():
    rows = pump(plant(3000, 0).s0.to_numpy(), 0)
    return fit(rows, conditions=["load", "hours"], max_prototypes=300)


@pytest.mark.parametrize(("centre", "wander", "jitter"), [(0, 0, 0), (0, 0.5, 0.8), (3.5, 0.5, 0)])
def test_a_steady_restless_or_high_condition_is_no_fault(pump_model, rng, centre, wander, jitter):
    new = pump(centre + wander * plant(1500, 1).s0.to_numpy() + rng.normal(0, jitter, 1500), 1)
    assert pump_model.temporal and rejected(pump_model, new) < 0.03
    assert rejected(pump_model, new.assign(heat=new.heat + 1.8)) > 0.95
    assert rejected(pump_model, new.assign(kwh=new.kwh + 3 * np.arange(1500))) > 0.95


@pytest.mark.parametrize("symptom", ["stuck", "noisy"])
def test_a_column_that_follows_conditions_can_be_stuck_or_noisy(pump_model, rng, symptom):
    new = pump(np.zeros(600), 1)
    heat = new.heat[300] if symptom == "stuck" else new.heat[300:] + rng.normal(0, 4, 300)
    new.loc[300:, "heat"] = heat
    assert pump_model.incidents(new)[0].symptoms["heat"] == symptom


@pytest.mark.parametrize("memory", [0, 0.9])
def test_once_in_sets_how_often_normal_rows_give_an_incident(memory):
    model, new = fit(plant(20_000, 0, 3, memory), max_prototypes=100), plant(15_000, 1, 3, memory)
    new.loc[500:520, "s0"] += 9
    found = model.incidents(new, once_in=720)
    assert model.temporal == bool(memory) and 500 <= found[0].peak_position < 530
    assert 1 / 2.5 < len(found) / (15_000 / 720) < 2.5
    assert model.incidents(new, once_in="12h") == found
    with pytest.warns(ps.DataWarning, match="too few"):
        assert model.incidents(new, once_in="365d")[0] == found[0]


def test_once_in_holds_after_calibrating_on_shuffled_rows(model):
    normal = plant(6000, 5)
    calibrated = model.calibrate(normal.sample(frac=1, random_state=0))
    assert 4 <= len(calibrated.incidents(normal, once_in=1000)) <= 7


def test_a_model_says_why_its_interval_lies_off_its_rate(model):
    assert model.summary()["calibration"]["note"] is None
    with warnings.catch_warnings(action="ignore"):
        dirty = fit(plant(500, 0), contamination=0.05)
    assert "anomalies" in dirty.summary()["calibration"]["note"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "call", ["ps.fit(ps.open_table(data, index='time'),", "model.incidents(data,"]
)
def test_the_memory_budget_holds(model, call):
    rows = plant(400_000, 1)
    peak.within(40 * 10**6, f"{call} memory=memory)", {"data": rows[:3000]}, data=rows, model=model)


@pytest.mark.parametrize("n_rows", [3, 40])
def test_a_tiny_table_may_be_temporal(n_rows):
    with pytest.warns(ps.DataWarning, match="rows to calibrate on"):
        model = fit(plant(n_rows, 0), temporal=True)
    assert rejected(model, plant(50, 1).assign(s0=99.0)) == 1


@pytest.mark.slow
def test_a_client_gives_the_same_model():
    from distributed import Client

    rows = plant(600, 0)
    local = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=1, **local) as client:
        model = fit(rows, client=client)
    assert model.temporal
    assert_array_equal(model.anomaly_score(rows), fit(rows).anomaly_score(rows))
