"""What a job with `model = "fit"` reports and learns, and what operators can tell it."""

import numpy as np
import pandas as pd
import pytest
from nightly.fleet import MACHINES, ROWS, Fleet, days
from nightly.plant import SENSORS

# The rows of 05:00 to 06:30, and those from noon on.
MORNING, FROM_NOON = slice(30, 40), slice(72, None)


def test_a_severe_incident_is_listed_first_and_not_learned(fleet):
    fleet.log(6, MORNING)
    record = fleet.night()
    assert (record["exit"], days(record)) == (0, [2, 3, 4, 5, 6])
    worst = pd.read_csv(record["incident_list"], parse_dates=["start", "end"]).iloc[0]
    assert (worst.group, worst["columns"].split(",")[0]) == ("b", "pressure")
    assert (
        worst.start
        <= pd.Timestamp("2024-03-06 05:00")
        < pd.Timestamp("2024-03-06 06:30")
        <= worst.end
    )
    alarms = pd.read_csv(record["alarm_list"], parse_dates=["time"]).query("machine == 'b'")
    assert set(pd.date_range("2024-03-06 05:00", periods=10, freq="10min")) <= set(alarms.time)
    assert (fleet.knows_the_fault, fleet.model.groups) == (False, MACHINES)


def test_a_change_that_lasts_is_told_once_and_learned(fleet):
    fleet.log(6, FROM_NOON)
    record = fleet.night()
    assert record["exit"] == 0 and record["alarms"] >= ROWS // 2
    assert "pressure" in record["changes"][0] and "'b'" in record["changes"][0]
    fleet.log(7, slice(None))
    assert fleet.night()["alarms"] < 20


def test_a_marked_fault_is_forgotten_until_its_line_is_deleted(fleet):
    fleet.log(6, FROM_NOON), fleet.night()
    before = fleet.model
    assert fleet.knows_the_fault
    fleet.say("b,2024-03-06 12:00,2024-03-06,fault")
    assert (fleet.night()["status"], fleet.knows_the_fault) == ("published", False)
    assert fleet.model.n_training == before.n_training - ROWS // 2
    assert fleet.night()["status"] == "unchanged"
    fleet.say()
    fleet.night()
    np.testing.assert_array_equal(fleet.model.prototypes, before.prototypes)
    rows = fleet.frame(7)
    np.testing.assert_array_equal(fleet.model.anomaly_score(rows), before.anomaly_score(rows))


@pytest.mark.parametrize("rows", [FROM_NOON, slice(ROWS - 10, None)], ids=["lasting", "last"])
def test_a_fault_that_is_marked_already_is_not_called_learned(fleet, rows):
    fleet.say("b,2024-03-06 12:00,,fault")
    fleet.log(6, rows)
    record = fleet.night()
    assert (record["changes"], "learned" in record["log"]) == ([], False)
    assert record["incidents"] and not fleet.knows_the_fault


@pytest.mark.parametrize(
    "text",
    [
        "b,2024-03-06 05:00,2024-03-06 06:30,normal",
        "group,from,to,verdict\n'b,2024-03-06 05:00:00,,10,9.5,pressure,false,normal",
        "\ufeffMachine;From;To;Verdict;Note\r\nb;06.03.2024 05:00;06.03.2024 06:30;Normal;a, b\r\n",
        "# a test run\ngroup,from,to,label\n,2024-03-06T06:00+01:00,2024-03-06T06:30:00Z,normal\n",
    ],
)
def test_an_incident_that_is_marked_normal_is_learned(fleet, text):
    fleet.log(6, MORNING)
    (fleet.out / "feedback.csv").write_bytes(text.encode())
    record = fleet.night()
    assert (record["exit"], fleet.knows_the_fault) == (0, True), record["log"]


def test_a_group_is_matched_as_the_incident_list_spells_it(tmp_path):
    fleet = Fleet(tmp_path)
    for day in (1, 2, 3):
        frame = fleet.frame(day, MORNING if day == 3 else None)
        fleet.log(day, frame=frame.replace({"machine": {"b": "=x;=2+2"}}))
        record = fleet.night() if day > 1 else None
    worst = pd.read_csv(record["incident_list"], dtype=str).iloc[0]
    assert (worst.group, fleet.knows_the_fault) == ("'=x;'=2+2", False)
    fleet.say(f"{worst.group},{worst.start},{worst.end},normal")
    warnings = [line for line in fleet.night()["warnings"] if "remote cluster" not in line]
    assert (warnings, fleet.knows_the_fault) == ([], True)


def test_bad_lines_of_feedback_are_named_and_the_rest_are_used(fleet):
    fleet.log(6, FROM_NOON)
    bad = [
        "b,2024-03-06,2024-03-06,falt",
        "b,noon,2024-03-06,fault",
        "b,2024-03-07,2024-03-06,fault",
    ]
    bad += ["b,03/06/2024,03/06/2024,fault", "b,,2024-03-06,fault"]
    fleet.say(*bad, "b,2024-03-06,2024-03-06,fault", "z,2024-03-06,2024-03-06,fault")
    record = fleet.night()
    assert (record["exit"], days(record)[-1], fleet.knows_the_fault) == (2, 6, False)
    assert [f"Line {line} " in record["message"] for line in range(2, 8)] == [True] * 5 + [False]
    assert "'z', which no input has" in record["log"]


@pytest.mark.parametrize(
    "text",
    ["b,2024-03-06,,fault".encode("utf-16"), b"from,to,verdict,pump\n2024-03-06,,fault,b"],
)
def test_feedback_that_cannot_be_read_at_all_keeps_the_model(fleet, text):
    before = fleet.model_bytes
    fleet.log(6, FROM_NOON)
    (fleet.out / "feedback.csv").write_bytes(text)
    record = fleet.night()
    assert (record["exit"], fleet.model_bytes, record["alarms"] > 50) == (2, before, True)


def test_feedback_names_rows_by_an_index_of_numbers(tmp_path):
    fleet = Fleet(tmp_path, index="cycle")
    for day in (1, 2):
        frame = fleet.frame(day, FROM_NOON if day == 2 else None).drop(columns="time")
        fleet.log(day, frame=frame.assign(cycle=frame.index // 3 + 144 * (day - 1)))
    assert fleet.night()["exit"] == 0 and fleet.knows_the_fault
    fleet.say("b,144,287,fault")
    assert fleet.night()["exit"] == 0 and not fleet.knows_the_fault
    fleet.say("b,144,noon,fault")
    assert "'noon' where a number" in fleet.night()["message"]


def test_a_stray_time_or_a_few_rows_after_a_pause_do_not_empty_the_window(fleet):
    fleet.configure(window="3d")
    frame = fleet.frame(6)
    frame.loc[7, "time"] += pd.Timedelta(days=30)
    fleet.log(6, frame=frame)
    assert days(fleet.night()) == [4, 5, 6]
    fleet.log(20, frame=fleet.frame(20)[:30])
    assert days(fleet.night()) == [4, 5, 6, 20]
    fleet.log(21)
    assert days(fleet.night()) == [20, 21]


def test_a_window_of_time_cuts_through_files(fleet):
    fleet.configure(window="36h")
    record = fleet.night()
    assert (days(record), fleet.model.n_training) == ([4, 5], 3 * ROWS * 3 // 2)
    assert fleet.model.ids.min() >= np.datetime64("2024-03-04T12:00")


def test_a_window_of_time_needs_times(tmp_path):
    fleet = Fleet(tmp_path, window="2d")
    fleet.log(1, frame=fleet.frame(1).assign(time=range(3 * ROWS)))
    record = fleet.night()
    assert record["exit"] == 2 and "does not hold times" in record["log"]


def test_thresholds_follow_drift_that_a_hold_out_cannot_see(tmp_path):
    """Every day has a level of its own, and so is unlike the days before it."""
    fleet, alarms = Fleet(tmp_path, window=3, false_alarm_rate=0.05, calibration="random"), []
    for day in range(1, 11):
        frame = fleet.frame(day)
        frame["heat"] += 4 * day
        fleet.log(day, frame=frame)
        alarms += [fleet.night()["alarms"]] if day >= 8 else []
    assert np.mean(alarms[1:]) / (3 * ROWS) < 0.08


def test_days_with_faults_do_not_raise_the_threshold_to_their_height(fleet):
    for day in (6, 7, 8):
        fleet.log(day, MORNING)
        assert fleet.night()["alarms"] >= 10
    mild = fleet.frame(9, MORNING)
    mild["pressure"] -= 20 * (mild.pressure > 30)
    assert (fleet.model.predict(mild.query("machine == 'b'"))[MORNING] == -1).all()


def test_a_machine_that_gets_rougher_for_good_is_soon_quiet_again(fleet):
    for day in (6, 7, 8, 9):
        frame = fleet.frame(day)
        frame.loc[frame.machine == "a", SENSORS] *= 20
        fleet.log(day, frame=frame)
        record = fleet.night()
    assert record["alarms"] < 15


def test_a_new_machine_is_scored_by_the_pooled_detector_and_then_gets_its_own(fleet):
    frame = fleet.frame(6)
    added = frame.query("machine == 'c'").assign(machine="d", flow=lambda rows: rows.flow + 50)
    fleet.log(6, frame=pd.concat([frame, added]))
    record = fleet.night()
    assert record["exit"] == 0 and "pooled" in record["log"]
    assert fleet.model.groups == [*MACHINES, "d"]


@pytest.mark.parametrize(
    "keys",
    [
        {"per_group": None},
        {"rolling": 4, "min_run": 2, "gap": "1h", "min_rows": 3},
        {"group": None, "per_group": None, "index": None, "columns": SENSORS},
    ],
    ids=["one detector", "rolling", "no times"],
)
@pytest.mark.slow
def test_other_keys_start_the_thresholds_again(fleet, keys):
    fleet.configure(window=3, **keys)
    assert fleet.night()["status"] == "published"
    fleet.log(6, MORNING)
    record = fleet.night()
    assert (record["status"], fleet.knows_the_fault) == ("published", False), record["log"]
    assert 10 <= record["alarms"] < 30 and pd.read_csv(record["incident_list"]).rows[0] >= 10


def test_a_job_can_change_its_kind_of_model_and_back(fleet):
    kinds = [({"model": None, "per_group": None, "max_prototypes": None}, "ball"), ({}, "blend")]
    for day, (keys, rule) in enumerate(kinds, 6):
        fleet.configure(**keys)
        fleet.log(day, MORNING)
        record = fleet.night()
        assert (record["exit"], fleet.model.rule) == (0, rule), record["log"]
        assert record["alarms"] >= 10


def test_the_report_tells_the_night_with_the_model_that_scored_it(fleet):
    fleet.configure(report=True)
    fleet.log(6, FROM_NOON)
    assert fleet.night()["report"] is not None
    assert "2024-03-06 12:00" in (fleet.out / "report.html").read_text(encoding="utf-8")


def test_a_fleet_large_enough_to_hold_rows_out_passes_verification(tmp_path):
    fleet, count = Fleet(tmp_path), 12_000
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(count, 3)), columns=SENSORS)
    times = pd.date_range("2024-03-01", periods=count, freq="s")
    fleet.log(1, frame=frame.assign(time=times, machine=["a", "b"] * (count // 2)))
    assert (fleet.night()["status"], fleet.model.n_training) == ("published", count)
