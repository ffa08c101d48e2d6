"""The job carries each machine's recent past and its incidents from one night to the next."""

import errno
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from cli.running import run
from nightly.fleet import ROWS, Fleet
from nightly.plant import SENSORS
from nightly.test_notify import NOTIFY, told

from pdd_stream.nightly.state import State

LAST_HOUR, FIRST_HOUR = slice(ROWS - 6, None), slice(6)


def incidents(fleet):
    """The lines of all the lists that concern the fault of b."""
    lists = sorted(fleet.out.glob("incidents/*.csv"))
    lines = pd.concat(filter(len, map(pd.read_csv, lists)))
    return lines[(lines.group == "b") & (lines.peak > 3)]


def wandering(fleet, day):
    """Sensors that move slowly, so that each row says much about the next."""
    frame = fleet.frame(day)
    hours = (frame.time - pd.Timestamp("2024-03-01")) / pd.Timedelta("1h")
    frame[SENSORS] += 12 * np.sin(hours.to_numpy()[:, None] / [1.3, 1.9, 2.3])
    return frame


@pytest.mark.parametrize("keys", [{}, {"gap": 2}], ids=repr)
def test_an_incident_that_spans_midnight_is_one(fleet, keys):
    fleet.configure(**keys)
    fleet.log(6, LAST_HOUR), fleet.night()
    assert not fleet.knows_the_fault
    fleet.log(7, FIRST_HOUR), fleet.night()
    fleet.log(8), fleet.night()
    first, whole = incidents(fleet).itertuples()
    assert (first.ongoing, whole.ongoing, whole.start) == (True, False, first.start)
    assert whole.start[:16] <= "2024-03-06 23:00" and whole.end[:16] >= "2024-03-07 00:50"
    assert 12 <= whole.rows < 15 and not fleet.knows_the_fault


def test_an_incident_that_ends_with_its_file_is_not_listed_again(fleet):
    fleet.log(6, LAST_HOUR), fleet.night()
    fleet.log(7, frame=fleet.frame(7)[30:]), fleet.night()
    assert (len(incidents(fleet)), fleet.knows_the_fault) == (1, False)


@pytest.mark.parametrize("keys", [{}, {"model": None, "per_group": None}], ids=["fit", "condense"])
def test_a_run_of_rejected_rows_goes_on_past_midnight(fleet, keys):
    fleet.configure(min_run=5, **keys), fleet.night()
    fleet.log(6, slice(ROWS - 6, None)), fleet.night()
    fleet.log(7, [0, 1, 50, 51])
    alarms = pd.read_csv(fleet.night()["alarm_list"], parse_dates=["time"])
    assert list(alarms.time) == list(pd.date_range("2024-03-07", periods=2, freq="10min"))


def test_a_change_is_learned_once_it_has_lasted_six_hours_over_several_runs(fleet):
    changed = fleet.frame(6, slice(None))
    for number, hours in enumerate([(0, 4), (4, 8)]):
        fleet.log(6 + number, frame=changed[changed.time.dt.hour.between(*hours, "left")])
        record = fleet.night()
        assert (len(record["changes"]), fleet.knows_the_fault) == (number, bool(number))


@pytest.mark.slow
def test_a_stop_at_any_rename_neither_loses_nor_repeats_an_incident(fleet, tmp_path, monkeypatch):
    fleet.log(6, LAST_HOUR), fleet.night(), fleet.log(7, FIRST_HOUR)
    rename = os.replace

    def failing_rename(source, target):
        if "work" not in target.relative_to(copy.out).parts and next(renames) >= allowed:
            raise OSError(errno.ENOSPC, "")
        rename(source, target)

    results = set()
    for allowed in range(30):
        copy = Fleet(shutil.copytree(fleet.root, tmp_path / str(allowed)), window=1)
        renames = iter(range(99))
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", failing_rename)
            status = run("nightly", copy.config).status
        assert copy.night()["exit"] == 0
        history = pd.read_csv(copy.out / "history.csv").drop(columns=["run", "time"])
        results.add((incidents(copy).to_csv(), history.to_csv()))
        if status == 0:
            break
    assert allowed > 6 and len(results) == 1 and len(incidents(copy)) == 2


def test_a_night_s_first_rows_are_judged_with_the_past_of_the_night_before(tmp_path):
    fleet = Fleet(tmp_path, max_prototypes=None)
    frames = {day: wandering(fleet, day) for day in range(2, 6)}
    frames[5].loc[1, "heat"] += 40
    for day, frame in frames.items():
        fleet.log(day, frame=frame)
        model = fleet.model if day == 5 else None
        record = fleet.night() if day >= 3 else None
    assert model.temporal
    alarms = pd.read_csv(record["alarm_list"], float_precision="round_trip")
    scores = model.anomaly_score(pd.concat([frames[4], frames[5]]))[len(frames[4]) :]
    assert 1 in list(alarms.row)
    assert list(alarms.row) == list(np.flatnonzero(scores > model.threshold))
    assert list(alarms.score) == list(scores[alarms.row])


def test_a_job_that_turns_temporal_keeps_its_rate(tmp_path):
    fleet = Fleet(tmp_path, temporal=False)
    for day in range(3, 6):
        fleet.log(day, frame=wandering(fleet, day))
    fleet.night()
    assert not fleet.model.temporal
    fleet.configure()
    fleet.night()
    upgraded, rows = fleet.model, wandering(fleet, 6)
    shutil.rmtree(fleet.out), fleet.night()
    assert upgraded.temporal and (upgraded.predict(rows) < 0).mean() < 0.05
    np.testing.assert_array_equal(upgraded.anomaly_score(rows), fleet.model.anomaly_score(rows))


def test_once_in_leaves_only_the_fault(fleet):
    fleet.configure(false_alarm_rate=0.2, once_in="30d")
    fleet.night(), fleet.log(6, slice(30, 40))
    record = fleet.night()
    assert record["alarms"] > 15 and record["incidents"] <= 2 and len(incidents(fleet)) == 1


@pytest.mark.parametrize("order", [("--rollback", "1"), ("--accept-creep", "b")], ids=" ".join)
def test_a_run_with_an_order_that_is_killed_repeats_nothing(fleet, monkeypatch, order):
    fleet.log(6), fleet.night(), fleet.log(7, slice(30, 40))
    fleet.configure(notify=NOTIFY)
    save = State.save

    def kill_once_scored(state, path):
        if len(list(fleet.out.glob("incidents/*.csv"))) > 1:
            shutil.copytree(fleet.out, fleet.root / "killed")
            raise OSError
        save(state, path)

    with monkeypatch.context() as patch:
        patch.setattr(State, "save", kill_once_scored)
        fleet.night(*order)
    shutil.rmtree(fleet.out), (fleet.root / "told").unlink()
    (fleet.root / "killed").rename(fleet.out)
    record = fleet.night()
    assert (len(incidents(fleet)), len(pd.read_csv(fleet.out / "history.csv"))) == (1, 6)
    killed, last = told(fleet)
    assert (killed["status"], killed["incidents"]) == ("killed", None)
    assert last["incident_list"] == record["incident_list"]
    assert bool(record["pinned"]) == ("--rollback" in order)


def test_a_late_file_with_its_newest_row_first_is_scored(tmp_path):
    fleet = Fleet(tmp_path)
    for days in ((1, 2, 3), (5,), (4,)):
        for day in days:
            fleet.log(day, frame=wandering(fleet, day)[::-1])
        record = fleet.night()
    assert fleet.model.temporal and record["status"] == "published"
    assert record["alarms"] < 0.05 * 3 * ROWS


def test_late_rows_that_begin_an_ongoing_incident_are_listed_with_it(fleet):
    frame = fleet.frame(6, slice(ROWS - 12, None))
    fleet.log(6, frame=frame[-18:]), fleet.night()
    fleet.log(7, frame=frame[:-18]), fleet.night()
    first, whole = incidents(fleet).itertuples()
    assert (first.rows, whole.start[:16], whole.end) == (6, "2024-03-06 22:00", first.end)
