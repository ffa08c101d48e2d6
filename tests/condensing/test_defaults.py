"""What `condense` and `update` must get right when they are given no options."""

import numpy as np
import pandas as pd
import pytest
from fitting.plain import rejected
from numpy.testing import assert_array_equal

import pdd_stream as ps


def readings(rng, n):
    return pd.DataFrame(rng.standard_normal((n, 3)), columns=["temp", "hum", "load"])


@pytest.mark.parametrize("units", [[1, 1000, 700], [1e-6, 1, 1], [1, 1e9, 1e-3]])
def test_the_units_of_a_column_do_not_matter(rng, units):
    rows, fresh = readings(rng, 3000), readings(rng, 2000)
    plain, model = ps.condense(rows), ps.condense(rows * units)
    assert model.settings["scale"] == "auto"
    assert model.threshold == pytest.approx(plain.threshold, rel=0.05)
    assert rejected(model, fresh * units) < 0.03
    assert rejected(model, fresh.assign(temp=8.0) * units) > 0.99


@pytest.mark.parametrize("options", [{"scale": None}, {"theta": 900}])
def test_distances_stay_in_the_users_units_if_asked(rng, options):
    rows = 1000 * rng.standard_normal((1000, 2))
    model = ps.condense(rows, k=2, **options)
    training = np.delete(rows, [row for span in model.held_out for row in range(*span)], 0)
    assert model.settings["scale"] is None
    assert_array_equal(model.radii, ps.knn(training, model.prototypes, 2)[0][:, 1])


@pytest.mark.parametrize(("ceiling", "rate"), [(1, 0.05), (15, 0.05), (15, 0.2), (60, 0.02)])
def test_the_rate_is_kept_under_a_ceiling(rng, tmp_path, ceiling, rate):
    rows, fresh = rng.standard_normal((2, 20_000, 3))
    model = ps.condense(rows, max_prototypes=ceiling, false_alarm_rate=rate)
    assert model.threshold < model.theta
    assert rejected(model, fresh) == pytest.approx(rate, rel=0.4)
    assert ps.verify(model, rows).ok
    model.save(tmp_path / "model.h5")
    assert_array_equal(ps.load(tmp_path / "model.h5").predict(fresh), model.predict(fresh))


@pytest.mark.filterwarnings("ignore:The update keeps theta")
def test_an_update_keeps_the_rate_under_a_ceiling(rng):
    old, new, fresh = rng.standard_normal((3, 10_000, 3))
    model = ps.condense(old, max_prototypes=15, false_alarm_rate=0.05)
    assert rejected(ps.update(model, new, previous=old), fresh) == pytest.approx(0.05, rel=0.4)


@pytest.mark.parametrize("options", [{}, {"max_prototypes": 20}, {"k": 5, "method": "cpdd"}])
def test_a_small_table_is_cross_fitted(rng, options):
    rows, fresh = readings(rng, 120), readings(rng, 2000)
    model = ps.condense(rows, **options)
    assert (model.n_training, model.summary()["calibration"]["kind"]) == (120, "folds")
    assert rejected(model, fresh) < 0.05
    assert rejected(model, fresh.assign(temp=12.0)) > 0.99
    assert ps.verify(model, rows).ok


def test_small_tables_keep_the_rate_on_average(rng):
    fresh = rng.standard_normal((1000, 2))
    models = [ps.condense(rows, false_alarm_rate=0.05) for rows in rng.normal(size=(15, 60, 2))]
    assert 0.02 < np.mean([rejected(model, fresh) for model in models]) < 0.07


@pytest.mark.parametrize("n_rows", [2, 3, 7, 40])
def test_a_tiny_table_states_the_rate_that_it_can_give(rng, n_rows):
    with pytest.warns(ps.DataWarning, match="false-alarm rate of 0.01"):
        model = ps.condense(rng.standard_normal((n_rows, 2)))
    assert model.false_alarm_rate == 1 / (n_rows + 1)
    assert model.predict([1e4, 1e4]) == -1


@pytest.mark.parametrize(("constant", "changed"), [(0, 1), (0, 0.01), (230.1, 231), (1e6, 1.001e6)])
def test_a_change_in_a_constant_column_is_caught(rng, constant, changed):
    rows, fresh = (1000 * readings(rng, n) for n in (2000, 500))
    model = ps.condense(rows.assign(valve=constant))
    assert rejected(model, fresh.assign(valve=changed)) == 1
    assert rejected(model, fresh.assign(valve=constant).astype("float32")) < 0.04


def test_rarely_changing_columns_do_not_break_the_rate(rng):
    def draw(n):
        flags = rng.random((n, 400)) < 1 / 3000
        return np.column_stack([rng.standard_normal((n, 3)), flags])

    assert rejected(ps.condense(draw(2000)), draw(2000)) < 0.03


@pytest.mark.parametrize("with_previous", [False, True])
def test_an_update_learns_a_column_that_has_begun_to_vary(rng, with_previous):
    def draw(n):
        return readings(rng, n).assign(valve=rng.normal(50, 5, n))

    old, fresh = readings(rng, 2000).assign(valve=0.0), draw(1000)
    updated = ps.update(ps.condense(old), draw(2000), previous=old if with_previous else None)
    assert rejected(updated, fresh) < 0.05
    assert rejected(updated, old) < 0.05
    assert rejected(updated, fresh.assign(valve=200.0)) == 1


@pytest.fixture
def logs(rng, tmp_path):
    """Two files in which a twentieth of the rows are marked faults, eight deviations too warm."""
    for name in ("old.csv", "new.csv"):
        rows = readings(rng, 700).assign(fault=(rng.random(700) < 0.05).astype(int))
        rows.assign(temp=rows.temp + 8 * rows.fault).to_csv(tmp_path / name, index=False)
    return tmp_path / "old.csv", tmp_path / "new.csv"


@pytest.mark.parametrize("verb", [ps.fit, ps.condense])
def test_previous_without_the_models_filter_is_refused(logs, verb):
    old, new = logs
    model = verb(ps.open_table(old, where={"fault": 0}))
    with pytest.raises(ps.InputError, match=r"previous is not the data.*same filters"):
        ps.update(model, new, previous=old)


@pytest.mark.parametrize(
    ("verb", "with_previous"), [(ps.fit, True), (ps.condense, True), (ps.condense, False)]
)
def test_new_rows_get_the_models_filter(rng, logs, tmp_path, verb, with_previous):
    old, new, fresh = ps.open_table(logs[0], where={"fault": 0}), logs[1], readings(rng, 500)
    verb(old).save(tmp_path / "model.h5")
    model, previous = ps.load(tmp_path / "model.h5"), old if with_previous else None
    updated = ps.update(model, new, previous)
    filtered = ps.update(model, ps.open_table(new, where={"fault": 0}), previous)
    assert_array_equal(updated.rows, filtered.rows)
    assert rejected(updated, fresh.assign(temp=fresh.temp + 8)) > 0.95

    # A filter of their own wins, and rows that lack the column are all taken.
    both = ps.update(model, ps.open_table(new, where={"fault": [0, 1]}), previous)
    assert rejected(both, fresh.assign(temp=fresh.temp + 8)) < 0.5
    lacking = ps.update(model, pd.read_csv(new).drop(columns="fault"), previous)
    assert lacking.n_training == both.n_training


def test_a_filter_that_leaves_no_new_row_is_refused(rng):
    model = ps.condense(ps.open_table(readings(rng, 1000).assign(month=1), where={"month": 1}))
    with pytest.raises(ps.InputError, match=r"month.*where"):
        ps.update(model, readings(rng, 1000).assign(month=2))


@pytest.mark.parametrize(
    ("good", "bad"),
    [("ok", "bad"), (True, False), (np.int8(1), 2), (pd.Timestamp("2026-01-02"), pd.Timestamp(0))],
)
def test_a_filter_of_any_type_survives_the_model_file(rng, tmp_path, good, bad):
    old, new = (readings(rng, 200).assign(state=[good, bad] * 100) for _ in range(2))
    ps.condense(ps.open_table(old, where={"state": good}), k=2, theta=2).save(tmp_path / "model.h5")
    assert ps.update(ps.load(tmp_path / "model.h5"), new).n_training == 200


def test_a_filter_by_column_number_needs_rows_as_wide(rng):
    rows = np.column_stack([np.arange(200) % 2, rng.standard_normal((200, 2))])
    model = ps.condense(ps.open_table(rows, where={0: 0}), k=2, theta=2)
    assert ps.update(model, rows).n_training == 200
    assert ps.update(model, rows[:, 1:]).n_training == 300
