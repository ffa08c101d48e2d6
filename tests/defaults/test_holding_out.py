"""Promise 3, and the rows that are held out to keep it."""

import numpy as np
import oracle
import pytest
from numpy.testing import assert_array_equal
from scipy.signal import lfilter
from shapes import SHAPES

import pdd_stream as ps
from pdd_stream.model.fitted import as_fitted


def held_mask(model):
    mask = np.zeros(model.n_rows, bool)
    for start, stop in model.held_out:
        mask[start:stop] = True
    return mask


def series(seed, n):
    shocks = np.random.default_rng(seed).standard_normal((n + 500, 8))
    return lfilter([1], [1, -0.99], shocks, axis=0)[500:]


@pytest.mark.parametrize(("n", "rate"), [(20, 0.1), (250, 0.01), (3000, 0.01), (1000, 0.05)])
@pytest.mark.slow
def test_fresh_rows_raise_the_rate_asked_for(n, rate):
    rates = []
    for seed in range(60):
        rows = np.random.default_rng([seed, n]).standard_normal((n + 3000, 3))
        model = ps.condense(rows[:n], false_alarm_rate=rate, seed=seed)
        rates.append(np.mean(model.predict(rows[n:]) == -1))
    assert rate / 2 <= np.mean(rates) <= rate + 3 * np.std(rates) / len(rates) ** 0.5


@pytest.mark.parametrize("calibration", ["random", "blocks"])
@pytest.mark.parametrize("kept", [1.0, 0.5, 0.03])
def test_held_out_names_exactly_the_rows_not_trained_on(rng, calibration, kept, anywhere):
    rows = rng.standard_normal((int(800 / kept), 3))
    usable = rng.random(len(rows)) < kept
    skipped = ~usable & (rng.random(len(rows)) < 0.5)
    rows[skipped, 1] = np.nan
    table = ps.open_table(rows, where=usable | skipped, missing="skip")
    options = {"calibration": calibration, "false_alarm_rate": 0.05, "tolerance": 0}
    model = ps.condense(table, scale=None, **options)

    assert (np.diff(model.held_out.ravel()) > 0).all()
    training, held = rows[usable & ~held_mask(model)], rows[usable & held_mask(model)]
    assert model.n_training == len(training) > 0.65 * usable.sum()
    assert_array_equal(model.radii, oracle.kth_distances(rows[model.rows], training, model.k))
    inliers = training[oracle.kth_distances(training, training, model.k) <= model.theta]
    assert (oracle.scores(inliers, model.prototypes, model.radii) <= model.theta).all()
    scores = as_fitted(model).calibration.scores
    assert np.isin(scores, oracle.scores(held, model.prototypes, model.radii)).all()
    assert len(set(scores)) == len(scores) == len(held) - usable.sum() // 10
    assert model.threshold == scores[-((len(scores) + 1) // 20)]
    assert as_fitted(model).calibration.kind == model.stats["held_out_as"] == calibration


def test_filtered_rows_might_as_well_be_absent(rng):
    rows, usable = rng.standard_normal((3000, 3)), rng.random(3000) < 0.3
    model, plain = ps.condense(ps.open_table(rows, where=usable)), ps.condense(rows[usable])
    assert_array_equal(model.prototypes, plain.prototypes)
    assert model.threshold == plain.threshold


def test_ordered_rows_are_held_out_in_blocks():
    rates = {"auto": [], "random": []}
    for seed in range(3):
        rows, later = np.split(series(seed, 43_200), 2)
        for calibration, found in rates.items():
            events = []
            model = ps.condense(rows, calibration=calibration, progress=events.append)
            found.append(np.mean(model.predict(later) == -1))
            assert any("blocks" in event.message for event in events) == (calibration == "auto")
    assert max(rates["auto"]) <= 0.05
    assert min(rates["random"]) > 0.5


@pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")
@pytest.mark.parametrize("shape", SHAPES)
def test_hard_values_are_calibrated_and_not_taken_for_ordered(rng, shape):
    rows = SHAPES[shape](rng, 3000, 3)
    for options in ({}, {"scale": "standard", "max_prototypes": 30}):
        model = ps.condense(rows[:1500], **options)
        assert as_fitted(model).calibration.kind == "random"
        assert np.mean(model.predict(rows[1500:]) == -1) < 0.04


def test_order_is_judged_after_scaling(rng):
    rows = np.column_stack([1e4 * rng.standard_normal(3000), series(0, 3000)])
    assert as_fitted(ps.condense(rows, scale="standard")).calibration.kind == "blocks"


def test_separate_rows_set_the_threshold(rng, anywhere):
    rows, others = rng.standard_normal((600, 3)), 1.2 * rng.standard_normal((299, 3))
    model = ps.condense(rows, calibration=iter(np.array_split(others, 3)), scale=None)
    assert (model.n_training, len(model.held_out), as_fitted(model).calibration.kind) == (
        600,
        0,
        "separate",
    )
    assert model.threshold == np.sort(oracle.scores(others, model.prototypes, model.radii))[-3]
    # A row that counted as its own neighbour would give a theta among the plain radii.
    assert model.theta > np.quantile(oracle.kth_distances(rows, rows, model.k), 0.95)


def test_unfit_separate_rows_are_refused_before_the_work(rng):
    rows, events = rng.standard_normal((500, 3)), []
    for others, message in ((rows[:98], "at least 99"), (rows[:, :2], "columns")):
        with pytest.raises(ps.InputError, match=message):
            ps.condense(rows, calibration=others, progress=events.append)
    assert "choosing prototypes" not in {event.phase for event in events}
    with pytest.raises(ps.InputError, match="auto, random, blocks"):
        ps.condense(rows, calibration="block")


@pytest.mark.parametrize("calibration", ["auto", "blocks"])
@pytest.mark.parametrize(("rate", "needed"), [(0.01, 99), (0.03, 33), (0.1, 9)])
def test_the_warning_names_the_rows_needed(rng, rate, needed, calibration):
    rows, options = rng.random((needed, 2)), {"false_alarm_rate": rate, "calibration": calibration}
    with pytest.warns(ps.DataWarning, match=f"takes {needed} rows"):
        assert ps.condense(rows[1:], **options).false_alarm_rate == 1 / needed
    assert ps.condense(rows, **options).false_alarm_rate == rate


@pytest.mark.parametrize("distinct", [1, 5])
@pytest.mark.parametrize("most", [None, 50])
def test_copies_give_theta_zero(rng, distinct, most, anywhere):
    values = rng.standard_normal((distinct, 3))
    model = ps.condense(values[rng.integers(distinct, size=1500)], max_prototypes=most)
    assert (len(model), model.theta, model.threshold) == (distinct, 0, 0)
    assert_array_equal(model.predict(np.vstack([values[0], values[0] + 1e-9])), [1, -1])


@pytest.mark.parametrize(("n", "most", "k"), [(300, None, 4), (30_000, None, 27), (30_000, 100, 3)])
def test_the_default_k(rng, n, most, k):
    assert ps.condense(rng.random((n, 2)), max_prototypes=most).k == k


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"theta": 1, "false_alarm_rate": 0.01}, "theta and false_alarm_rate"),
        ({"theta": 0, "max_prototypes": 5}, "theta and max_prototypes"),
        ({"theta": 1, "calibration": "random"}, "theta and calibration"),
        ({"theta": 1, "calibration": np.zeros((200, 2))}, "theta and calibration"),
        ({"false_alarm_rate": 0}, "false_alarm_rate must"),
        ({"false_alarm_rate": 5}, "false_alarm_rate must"),
        ({"max_prototypes": 0}, "max_prototypes must"),
        ({"calibration": None}, "calibration must"),
        ({"calibration": 0.2}, "calibration must"),
        ({"scale": True}, "scale must"),
        ({"k": 301}, "300 training rows"),
    ],
)
def test_bad_options(rng, options, message):
    with pytest.raises(ps.InputError, match=message):
        ps.condense(rng.random((300, 2)), **options)
