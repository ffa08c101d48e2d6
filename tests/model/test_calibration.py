import math
import pickle
import re
from fractions import Fraction
from functools import partial

import numpy as np
import pandas as pd
import pytest
from model.handmade import cover, model_of, write_table
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import pdd_stream as ps
from pdd_stream.model import Calibration, rows_needed
from pdd_stream.model.calibration import order_quantile, threshold_rank
from pdd_stream.model.fitted import as_fitted


def ruler(theta=0.0, calibration=None):
    """A model whose score is the row's one value."""
    return model_of([[0.0]], [0.0], theta, calibration=calibration)


def test_the_rank_is_that_of_exact_arithmetic():
    rates = [Fraction(n, 1000) for n in range(1, 400, 3)] + [Fraction(1, n) for n in range(2, 120)]
    for rate in [*rates, Fraction(29, 100)]:
        assert rows_needed(float(rate)) == math.ceil(1 / rate) - 1
        for count in (0, 2, 48, 98, 99, 100, 299, 999, 99_999):
            assert threshold_rank(float(rate), count) == math.floor(rate * (count + 1))


def test_threshold_and_p_values():
    model = ruler().calibrate(np.arange(1.0, 100), 0.29)
    assert model.threshold == 71
    assert model.predict([71, 71.5]).tolist() == [1, -1]
    assert model.p_value([0, 71, 71.5, 99, 1000]).tolist() == [1, 0.3, 0.29, 0.02, 0.01]
    assert "threshold=71 for 29% false alarms" in repr(model)


def test_the_rate_is_given_even_below_theta(rng, tmp_path):
    rows = rng.normal(size=(60_000, 2))
    model = model_of(rows[:40], rng.random(40) / 9, theta=80).calibrate(rows[40:2040], 0.2)
    new = rows[2040:]
    rejected = model.anomaly_score(new) > model.threshold
    assert 0.17 < rejected.mean() < 0.23
    # These two stop at the first ball that accepts a row.
    assert_array_equal(model.predict(new) < 0, rejected)
    tally = ps.write_scores(model, new, tmp_path / "alarms.h5", only_rejected=True)
    assert tally.rejected == rejected.sum()


def test_skipped_rows_neither_calibrate_nor_get_a_p_value():
    table = ps.open_table(np.array([1, np.nan, 2, 3]), missing="skip")
    model = ruler().calibrate(table, 0.25)
    assert_array_equal(next(model.iter_scores(table)).p_value, [1, np.nan, 0.75, 0.5])


def test_refusals():
    with pytest.raises(ps.InputError, match="at least 99 calibration rows, but there are 98"):
        ruler().calibrate(np.arange(98.0))
    with pytest.raises(ps.InputError, match="there are 0"):
        ruler().calibrate(np.empty((0, 1)))
    for rate in (0, 1, 5, math.nan, "0.1"):
        with pytest.raises(ps.InputError, match="false_alarm_rate"):
            ruler().calibrate(np.arange(999.0), rate)
    with pytest.raises(ps.InputError, match="not calibrated"):
        ruler().p_value([1.0])
    with pytest.raises(ps.InputError, match="without prototypes"):
        model_of(np.empty((0, 1)), [], 1).calibrate(np.arange(999.0))


def test_calibrating_on_the_training_rows_warns(rng):
    rows = rng.normal(size=(200, 2))
    with pytest.warns(ps.DataWarning, match="made from"):
        cover(rows, 4, 1.0).calibrate(rows)


def test_huge_data_is_thinned_the_same_way_in_any_layout(rng, tmp_path):
    rows = np.sort(rng.random(450_001))[:, None]
    model = ruler().calibrate(rows)
    shards = [
        write_table(tmp_path / f"{n}.h5", x) for n, x in enumerate(np.split(rows, [7, 99_998]))
    ]
    scores = as_fitted(model).calibration.scores
    assert_array_equal(
        as_fitted(ruler().calibrate(shards, memory="14MB")).calibration.scores, scores
    )
    assert len(scores) == 100_000
    assert stats.kstest(scores, "uniform").pvalue > 0.001


@pytest.mark.parametrize(
    ("rank", "trials"), [(1, 1), (1, 99), (20, 1999), (99, 99), (50_000, 10**5), (3, 10**9)]
)
def test_the_beta_law_matches_scipy(rank, trials):
    for level in (0.025, 0.975):
        right = stats.beta.ppf(level, rank, trials + 1 - rank)
        assert_allclose(order_quantile(rank, trials, level), right, rtol=1e-7)


@pytest.mark.parametrize(
    ("fixed", "grid"), [(None, 2**40), (0.97, 2**40), (0.95, 2**40), (None, 15)]
)
def test_the_rate_is_kept_and_the_interval_holds_it(rng, fixed, grid):
    """Scores are uniform on a grid, so the true rate of any threshold is known."""
    rates, inside = [], []
    for _ in range(200):
        calibration = Calibration(
            np.ceil(rng.random(399) * grid) / grid, 0.05, "random", fixed=fixed
        )
        model = ruler(calibration=calibration)
        low, high = model.false_alarm_interval
        rates.append(1 - math.floor(model.threshold * grid) / grid)
        inside.append(low <= rates[-1] <= high)
    assert np.mean(rates) <= 0.052
    assert np.mean(inside) >= 0.92


def test_the_interval_in_plain_cases():
    scores = np.arange(1.0, 2000)
    assert_allclose(
        ruler().calibrate(scores).false_alarm_interval, stats.beta.interval(0.95, 20, 1980)
    )
    assert_allclose(
        ruler(calibration=Calibration(scores, 0.01, "random", fixed=5000)).false_alarm_interval,
        (0, 1 - 0.025 ** (1 / 1999)),
    )
    assert ruler().false_alarm_interval is None


def test_a_lapsed_calibration_keeps_its_threshold_but_promises_no_rate():
    model = ruler(calibration=Calibration(np.arange(99.0), 0.01, "random", lapsed=True))
    assert (model.threshold, model.false_alarm_rate, model.false_alarm_interval) == (98, None, None)


def readings(count, seed):
    """Flow follows load, so a blank in one of them cannot be filled with its mean."""
    rng = np.random.default_rng(seed)
    load, noise = rng.normal(size=count), rng.normal(size=(3, count))
    columns = {"load": load, "flow": load + noise[0] / 10, "heat": noise[1], "hum": noise[2]}
    return pd.DataFrame(columns).assign(setting=5.0, mode=rng.choice(["auto", "hand"], count))


@pytest.fixture(scope="module")
def fitted():
    return ps.fit(readings(2000, 0), max_prototypes=300)


def share_rejected(model, rows):
    return np.mean(model.predict(rows) < 0)


def with_some(rows, share, columns, value):
    rng = np.random.default_rng(len(rows))
    rows = rows.copy()
    for column in columns:
        chosen = rng.random(len(rows)) < share
        rows.loc[chosen, column] = value(chosen.sum()) if callable(value) else value
    return rows


def unique_names(count):
    return [f"job {number} of {count}" for number in range(count)]


@pytest.mark.parametrize(
    ("share", "columns", "value", "still_novel"),
    [
        (0.02, ["hum"], np.nan, {"load": np.nan}),
        (1, ["flow"], np.nan, {"hum": np.nan}),
        (0.03, ["load", "hum"], np.nan, {"setting": 6.0}),
        (0.05, ["setting"], 900.0, {"setting": 9000.0}),
        (0.05, ["mode"], "eco", {"mode": "off"}),
        (0.1, ["mode"], unique_names, {"hum": np.nan}),
    ],
)
def test_what_is_common_among_calibration_rows_blinds_no_other_column(
    fitted, share, columns, value, still_novel
):
    model = fitted.calibrate(with_some(readings(3000, 1), share, columns, value))
    model = pickle.loads(pickle.dumps(model))
    new = with_some(readings(4000, 2), share, columns, value)
    assert 0.004 < share_rejected(model, new) < 0.02
    fault = model.explain(new[:500].assign(heat=new.heat + 8))
    assert np.mean(fault.label < 0) > 0.99
    assert np.mean(fault.top(1).name == "heat") > 0.99
    assert share_rejected(model, new[:500].assign(**still_novel)) == 1


def test_what_is_rare_among_calibration_rows_stays_novel(fitted):
    rows = readings(3000, 1)
    rows.loc[:2, "hum"] = np.nan
    model = fitted.calibrate(rows)
    assert model.predict(rows[:3]).tolist() == [-1] * 3
    assert model.threshold < 1.5 * fitted.threshold


def test_the_budget_that_a_refusal_names_is_enough_for_novel_rows(fitted):
    rows = readings(3000, 1).assign(hum=np.nan)
    with pytest.raises(ps.InputError, match="give at least") as refusal:
        fitted.calibrate(rows, memory="1MB")
    model = fitted.calibrate(rows, memory=re.search(r"at least (\w+)", str(refusal.value))[1])
    assert share_rejected(model, rows) < 0.03


def test_more_novel_calibration_rows_than_the_budget_holds(fitted):
    model = fitted.calibrate(readings(20_000, 1).assign(hum=np.nan), memory="12MB")
    assert 1000 < model.summary()["calibration"]["rows"] < 20_000
    assert 0.004 < share_rejected(model, readings(4000, 2).assign(hum=np.nan)) < 0.02


@pytest.mark.filterwarnings("ignore:Columns that are not numeric")
def test_each_group_tolerates_its_own_blanks():
    def two_pumps(seed):
        return readings(1600, seed).assign(pump=["a", "b"] * 800)

    rows, new = two_pumps(1), two_pumps(2)
    rows.loc[:399:2, "hum"] = np.nan
    fitted = ps.fit(ps.open_table(two_pumps(0), group="pump"), per_group=True, max_prototypes=60)
    model = fitted.calibrate(rows)
    assert share_rejected(model, new.assign(heat=new.heat + 8)) > 0.99
    blank = new.assign(hum=np.nan)
    assert share_rejected(model, blank[::2]) < 0.03
    assert share_rejected(model, blank[1::2]) == 1


@pytest.mark.parametrize("n_new", [0, 200, 3000])
def test_training_rows_among_the_calibration_rows_do_not_raise_the_rate(fitted, n_new):
    model = fitted.calibrate(pd.concat([readings(2000, 0), readings(n_new, 1)]), 0.02)
    assert 0.01 < share_rejected(model, readings(5000, 2)) < 0.03


def test_rows_that_repeat_by_nature_all_count(rng):
    rows = rng.poisson(3, (3000, 3))
    model = ps.fit(rows[:1000]).calibrate(rows[1000:2999], 0.05)
    assert model.threshold == np.sort(model.anomaly_score(rows[1000:2999]))[-100]


@pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")
@pytest.mark.parametrize("verb", [ps.condense, partial(ps.fit, rolling=3, max_prototypes=200)])
def test_a_constant_that_changes_often_blinds_no_other_rule(verb):
    def draw(count, seed, share):
        return with_some(readings(count, seed).drop(columns="mode"), share, ["setting"], 900.0)

    model = verb(draw(2000, 0, 0)).calibrate(draw(3000, 1, 0.05))
    new = draw(4000, 2, 0.05)
    assert 0.004 < share_rejected(model, new) < 0.02
    assert share_rejected(model, new.assign(heat=new.heat + 8)) > 0.99
    assert ps.verify(model, draw(2000, 0, 0))
