"""What must not matter to a default model's detection and rate."""

import numpy as np
import pandas as pd
import pytest
from fitting.plain import rejected
from scipy.signal import lfilter

import pdd_stream as ps
from pdd_stream.training import sampling

verbs = pytest.mark.parametrize("verb", [ps.fit, ps.condense])


def readings(rng, count):
    values = rng.normal([20, 50, 100], [1, 2, 3], (count, 3))
    return pd.DataFrame(values, columns=["heat", "flow", "load"])


def wandering(rng, count, width=8):
    return lfilter([0.3], [1, -0.95], rng.normal(size=(count + 200, width)), axis=0)[200:]


def assert_sees_a_fault(model, normal, shift=8):
    assert rejected(model, normal) < 0.03
    assert rejected(model, normal.assign(heat=normal.heat + shift)) > 0.95


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_ROWS", 6000)


@verbs
@pytest.mark.parametrize("seed", range(3))
def test_the_units_of_a_column(verb, seed):
    rng = np.random.default_rng(seed)
    units, zeros = 10.0 ** rng.uniform(-6, 6, 3), rng.normal(0, 100, 3)
    normal, new = readings(rng, 1000), readings(rng, 1000)
    model = verb((normal + zeros) * units)
    assert_sees_a_fault(model, (new + zeros) * units, 8 * units[0])
    assert np.mean(model.predict((new + zeros) * units) == verb(normal).predict(new)) > 0.99


@pytest.mark.filterwarnings("ignore:Column .* only rises")
@verbs
@pytest.mark.parametrize("count", [3000, 12_000])
@pytest.mark.parametrize("key", ["heat", "site"])
def test_the_order_of_independent_rows(rng, verb, count, key):
    def draw(count):
        site = rng.integers(8, size=count)
        return (readings(rng, count) + np.outer(site, [0, 9, -14])).assign(site=site)

    model = verb(draw(count).sort_values(key).drop(columns="site"))
    new = draw(5000).drop(columns="site")
    assert_sees_a_fault(model, new)
    assert rejected(model, new) > 0.003


@pytest.mark.parametrize("is_smooth", [False, True])
def test_rows_sorted_by_a_category(rng, is_smooth):
    offsets = rng.normal(0, 6, (40, 3))

    def draw(each):
        site = np.repeat(np.arange(40), each)
        values = wandering(rng, len(site), 3) if is_smooth else rng.normal(size=(len(site), 3))
        frame = pd.DataFrame(values + offsets[site], columns=["heat", "flow", "load"])
        return frame.assign(site=[f"s{number}" for number in site])

    model, new = ps.fit(draw(150)), draw(50)
    assert_sees_a_fault(model, new, 12)
    assert rejected(model, new.assign(site="new")) == 1


@verbs
@pytest.mark.parametrize("count", [2000, 12_000])
@pytest.mark.parametrize("how", ["copied file", "shuffled", "uneven join"])
def test_copies_of_rows(rng, verb, count, how):
    rows, new = rng.normal(size=(count, 6)), rng.normal(size=(5000, 6))
    copied = {
        "copied file": np.tile(rows, (3, 1)),
        "shuffled": rng.permutation(np.tile(rows, (3, 1))),
        "uneven join": np.repeat(rows, rng.integers(1, 6, count), axis=0),
    }[how]
    model = verb(copied, false_alarm_rate=0.05)
    assert 0.025 < rejected(model, new) < 0.08  # as for the rows alone, 599 of which set it
    assert ps.verify(model, copied)


@pytest.mark.parametrize("shape", [(1300, 4), (200, 70)])
def test_a_copied_file_gives_the_scores_of_the_file(rng, shape):
    rows, new = rng.normal(size=shape), rng.normal(size=(100, shape[1]))
    twice = ps.fit(np.tile(rows, (2, 1)))
    assert twice.anomaly_score(new).tolist() == ps.fit(rows).anomaly_score(new).tolist()


@verbs
@pytest.mark.parametrize("is_smooth", [False, True])
def test_copies_beyond_the_sample(rng, small_sample, verb, is_smooth):
    def draw(count):
        return wandering(rng, count) if is_smooth else rng.normal(size=(count, 8))

    copied = np.tile(draw(8000), (3, 1))
    model = verb(copied, false_alarm_rate=0.05)
    assert 0.01 < rejected(model, draw(10_000)) < (0.12 if is_smooth else 0.08)
    assert ps.verify(model, copied)


def test_copies_in_an_iterator(rng, small_sample):
    rows = rng.normal(size=(8000, 8))
    model = ps.fit(iter([rows] * 3), false_alarm_rate=0.05)
    assert 0.03 < rejected(model, rng.normal(size=(10_000, 8))) < 0.08


@verbs
@pytest.mark.parametrize("kind", ["coarse", "often idle"])
def test_natural_repeats_keep_the_rate(rng, verb, kind):
    def draw(count):
        rows = rng.normal(size=(count, 5))
        return rows.round() if kind == "coarse" else rows * (rng.random((count, 1)) < 0.2)

    model = verb(draw(20_000), false_alarm_rate=0.05)
    assert 0.025 < rejected(model, draw(10_000)) < 0.07


WILD = {
    "spikes": lambda rng, count: rng.uniform(500, 3000, count),
    "one filler": lambda rng, count: np.full(count, -9999.0),
    "two fillers": lambda rng, count: rng.choice([-9999.0, 1e30], count),
    "of any size": lambda rng, count: rng.choice([-1, 1], count) * 10 ** rng.uniform(2, 9, count),
}


@verbs
@pytest.mark.parametrize("kind", WILD)
@pytest.mark.parametrize("digits", [0, 6])
def test_a_few_wild_cells(rng, verb, kind, digits):
    normal = readings(rng, 5000).round(digits)
    normal.loc[rng.choice(5000, 15, replace=False), "heat"] = WILD[kind](rng, 15)
    assert_sees_a_fault(verb(normal), readings(rng, 500).round(digits))


@verbs
@pytest.mark.parametrize("levels", [[0, 0, 300], [0, 300], [0, 200, 900, 5000]])
def test_states_far_apart(rng, verb, levels):
    def draw(count):
        rows = readings(rng, count)
        return rows.assign(heat=rows.heat + rng.choice(levels, count))

    assert_sees_a_fault(verb(draw(2500)), draw(1000))


def test_declared_gross_faults(rng):
    dirty = readings(rng, 5000)
    dirty.loc[::100, "heat"] = rng.normal(1000, 100, 50)
    assert_sees_a_fault(ps.fit(dirty, contamination=0.01), readings(rng, 1000))


@verbs
@pytest.mark.parametrize("has_group", [False, True])
def test_many_interleaved_machines(rng, verb, has_group):
    levels = rng.normal(size=(800, 8))
    rows = (0.1 * rng.normal(size=(20, 800, 8)).cumsum(axis=0) + levels).reshape(-1, 8)
    frame = pd.DataFrame(rows).add_prefix("s")
    if has_group:
        frame = ps.open_table(frame.assign(unit=np.tile(range(800), 20)), group="unit")
    assert verb(frame, max_prototypes=100).stats["held_out_as"] == "blocks"


@verbs
@pytest.mark.parametrize("machines", [1, 4])
def test_a_counter_is_left_out(rng, verb, machines):
    def draw(count, start):
        unit = np.arange(count) % machines
        hours = start + np.arange(count) // machines + 500 * unit
        return readings(rng, count).assign(unit=unit, hours=hours)

    with pytest.warns(ps.DataWarning, match="'hours' only rises.*left out"):
        model = verb(ps.open_table(draw(1200, 0), group="unit"))
    assert_sees_a_fault(model, draw(1000, 50_000))


def test_text_that_names_a_period_is_left_out(rng):
    def draw(start):
        times = pd.date_range(start, periods=3000, freq="10min")
        return readings(rng, 3000).assign(time=times, batch=times.strftime("day %j"))

    with pytest.warns(ps.DataWarning, match="never returns.*'batch'"):
        model = ps.fit(ps.open_table(draw("2026-03-01"), index="time"))
    assert_sees_a_fault(model, draw("2026-06-01"))
