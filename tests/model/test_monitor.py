"""A monitor gives what one call over all the rows would, however they come."""

import json
import pickle
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from model.handmade import model_of
from model.plants import fit, fleet, plant
from numpy.testing import assert_array_equal

import pdd_stream as ps


@pytest.fixture(scope="module")
def models():
    rows, small = fleet(400, 0), {"max_prototypes": 60}
    return {
        "temporal": fit(rows, **small),
        "per group": fit(rows, per_group=True, **small),
        "rolling": fit(rows, rolling=5, temporal=False, **small),
        "row by row": fit(rows, temporal=False, **small),
    }


@pytest.fixture(scope="module")
def new():
    rows = fleet(200, 7)
    rows.loc[100:160, "s0"] += 7
    rows.loc[380:, "s1"] -= 7
    # There is an outage, and some rows come twice.
    return rows.loc[[*range(130), 128, 129, *range(130, 220), *range(260, 400)]]


@pytest.mark.parametrize("gap", [None, "3min"])
@pytest.mark.parametrize("kind", ["temporal", "per group", "rolling", "row by row"])
def test_scores_and_incidents_do_not_depend_on_the_calls(models, new, rng, kind, gap):
    model = models[kind]
    monitor, scores = model.monitor(gap, min_rows=2), []
    cuts = [0, *np.sort(rng.choice(len(new), 9)), len(new)]
    for number, (start, stop) in enumerate(pairwise(cuts)):
        calls = new[start:stop].to_dict("records") if number % 3 else [new[start:stop]]
        chunks = [monitor.score(rows) for rows in calls]
        assert not chunks or chunks[0].start == start
        scores += [chunk.score for chunk in chunks]
        monitor = pickle.loads(pickle.dumps(monitor)) if number % 2 else monitor
    assert_array_equal(np.concatenate(scores), model.anomaly_score(new))
    expected = model.incidents(new, gap, min_rows=2)
    assert [own.to_dict() for own in monitor.incidents] == [own.to_dict() for own in expected]
    assert sum(own.ongoing for own in expected) == 2 and monitor.n_rows == len(new)


@pytest.fixture(scope="module", params=[None, "Asia/Tokyo"])
def zoned(request):
    """A model, and new rows for it, whose times have a zone or none."""
    old, new = (
        rows.assign(time=rows.time.dt.tz_localize(request.param))
        for rows in (plant(300, 0), plant(30, 1))
    )
    return fit(old, max_prototypes=50), new


@pytest.mark.parametrize(
    "spell",
    [pd.Timestamp.to_pydatetime, pd.Timestamp.to_datetime64, pd.Timestamp.isoformat, str],
)
def test_a_dict_may_spell_its_time_in_several_ways(zoned, spell):
    model, new = zoned
    monitor = model.monitor()
    rows = [row | {"time": spell(row["time"])} for row in new.to_dict("records")]
    assert_array_equal([monitor.score(row).score[0] for row in rows], model.anomaly_score(new))
    with pytest.raises(ps.InputError):
        monitor.score(rows[-1] | {"s0": "broken"})


def test_rows_that_come_again_disturb_nothing(models):
    model, new = models["temporal"], fleet(150, 7)
    monitor = model.monitor()
    monitor.score(new[:200])
    assert_array_equal(monitor.score(new[150:]).score[50:], model.anomaly_score(new)[200:])


def test_a_late_export_that_is_newest_first_gets_a_history_of_its_own(models):
    model, new = models["temporal"], fleet(150, 7)
    monitor = model.monitor()
    monitor.score(new[200:])
    assert_array_equal(monitor.score(new[:200][::-1]).score[::-1], model.anomaly_score(new[:200]))


def describe(incidents):
    return [(own.group, own.start, own.end, own.rows, own.ongoing) for own in incidents]


@pytest.mark.parametrize("direction", [1, -1])
def test_overlapping_polls_count_each_row_once(models, direction):
    model, new = models["temporal"], fleet(150, 7)
    new.loc[100:160, "s0"] += 7
    monitor = model.monitor()
    for start in range(0, 300, 30):
        monitor.score(new[max(start - 40, 0) : start + 30][::direction])
        monitor = pickle.loads(pickle.dumps(monitor))
    assert describe(monitor.incidents) == describe(model.incidents(new))


def test_a_late_alarm_that_is_no_repeat_counts(models):
    monitor, new = models["temporal"].monitor(), fleet(50, 7)
    monitor.score(new)
    monitor.score(new[20:21].assign(s0=90.0))
    assert monitor.incidents[0].values["s0"] == 90


def test_rows_without_a_time_keep_their_place(models):
    model, new = models["temporal"], fleet(150, 7)
    new.loc[100:160, "s0"] += 7
    new.loc[[0, 120, 131], "time"] = pd.NaT
    monitor = model.monitor()
    scores = [monitor.score(new[start : start + 25]).score for start in range(0, 300, 25)]
    assert_array_equal(np.concatenate(scores), model.anomaly_score(new))
    assert describe(monitor.incidents[:2]) == describe(model.incidents(new)[:2])


def test_a_call_that_fails_takes_no_row(models):
    model, new = models["temporal"], fleet(100, 7)
    broken, monitor = new.copy(), model.monitor()
    broken.loc[150, "s0"] = 1e300
    monitor.score(new[:100])
    with pytest.raises(ps.InputError):
        monitor.score(broken[100:])
    assert_array_equal(monitor.score(new[100:]).score, model.anomaly_score(new)[100:])


def test_a_refitted_model_goes_on_from_the_saved_state(models, new):
    first, second = models["temporal"].monitor("3min"), models["per group"].monitor("3min")
    first.score(new[:140])
    first.forget_ended()
    assert [own.ongoing for own in first.incidents] == [True, True]
    second.restore(first.to_json())
    scores = second.score(new[140:]).score
    assert_array_equal(scores, models["per group"].anomaly_score(new)[140:])
    assert sum(own.start_position < 140 < own.end_position for own in second.incidents) == 2
    with pytest.raises(ps.InputError, match="not the saved state"):
        second.restore("{}")


def test_a_run_of_alarms_goes_on_from_the_last_call_with_a_monitor(tmp_path):
    model = model_of([[0.0]], [0.0], 1)
    monitor, alarms = model.monitor(), []
    for rows in ([0, 9, 9], [9, 0, 9], [0, 9, 9]):
        ps.write_scores(model, rows, tmp_path / "scores.csv", min_run=3, monitor=monitor)
        alarms.append(pd.read_csv(tmp_path / "scores.csv").alarm.tolist())
        monitor = pickle.loads(pickle.dumps(monitor))
    assert alarms == [[False] * 3, [True, False, False], [False] * 3]


def test_incidents_are_bounded_in_number_and_the_worst_are_kept(rng):
    monitor = ps.fit(rng.normal(size=(300, 1))).monitor(gap=1)
    heights = rng.permutation(3000) + 10.0
    for part in np.split(heights, 10):
        monitor.score(np.column_stack([part, 0 * part]).reshape(-1, 1))
    found = [own.values["column 0"] for own in monitor.incidents]
    assert found == sorted(heights, reverse=True)[:1000]


def test_an_incident_converts_to_json(models, new):
    incident = models["temporal"].incidents(new)[0]
    plain = json.loads(incident.to_json(), parse_constant=pytest.fail)
    assert pd.Timestamp(plain["start"]) == incident.start and plain["group"] == incident.group
    assert (plain["values"], plain["symptoms"]) == (incident.values, incident.symptoms)
    assert plain["reason"] == incident.reason != ""
