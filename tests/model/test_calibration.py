import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from model.handmade import cover, model_of, write_table
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import pdd_stream as ps
from pdd_stream.model import Calibration, rows_needed
from pdd_stream.model.calibration import threshold_rank
from pdd_stream.model.order_statistics import chance_of_at_least, order_quantile


def ruler(theta=0.0):
    """A model whose score is the row's one value."""
    return model_of([[0.0]], [0.0], theta)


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
    assert ruler(80).calibrate(np.arange(1.0, 100), 0.29).threshold == 80
    assert "threshold=71 for 29% false alarms" in repr(model)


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
    scores = model.calibration.scores
    assert_array_equal(ruler().calibrate(shards, memory="14MB").calibration.scores, scores)
    assert len(scores) == 100_000
    assert stats.kstest(scores, "uniform").pvalue > 0.001


@pytest.mark.parametrize(
    ("rank", "trials"), [(1, 1), (1, 99), (20, 1999), (99, 99), (50_000, 10**5), (3, 10**9)]
)
def test_the_beta_law_matches_scipy(rank, trials):
    for level in (0.025, 0.975):
        right = stats.beta.ppf(level, rank, trials + 1 - rank)
        assert_allclose(order_quantile(rank, trials, level), right, rtol=1e-7)
    assert_allclose(chance_of_at_least(9, 1000, 5e-4), stats.binom.sf(8, 1000, 5e-4))


@pytest.mark.parametrize(("theta", "grid"), [(0, 2**40), (0.97, 2**40), (0.95, 2**40), (0, 15)])
def test_the_rate_is_kept_and_the_interval_holds_it(rng, theta, grid):
    """Scores are uniform on a grid, so the true rate of any threshold is known."""
    rates, inside = [], []
    for _ in range(200):
        calibration = Calibration(np.ceil(rng.random(399) * grid) / grid, 0.05, "random")
        model = replace(ruler(theta), calibration=calibration)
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
        ruler(5000).calibrate(scores).false_alarm_interval, (0, 1 - 0.025 ** (1 / 1999))
    )
    assert ruler().false_alarm_interval is None


def test_a_lapsed_calibration_keeps_its_threshold_but_promises_no_rate():
    model = replace(ruler(), calibration=Calibration(np.arange(99.0), 0.01, "random", lapsed=True))
    assert (model.threshold, model.false_alarm_rate, model.false_alarm_interval) == (98, None, None)
