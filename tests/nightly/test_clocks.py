"""Machines whose clocks are wrong, and fleets that fall silent, under `model = "fit"`."""

import os
import shutil
import time

import pandas as pd
import pytest
from nightly.fleet import MACHINES, ROWS, Fleet, days

DAY = pd.Timedelta(days=1)
MORNING = slice(30, 40)


def misdated(frame, offset, machine="c"):
    return frame.assign(time=frame.time.where(frame.machine != machine, frame.time + offset * DAY))


def log_by_machine(fleet, day, frame):
    for machine, rows in frame.groupby("machine"):
        rows.to_parquet(fleet.root / f"data/{machine}-{day}.parquet")


def learned_days(fleet):
    """For each machine, the days of its files in the window."""
    names = [os.path.basename(path) for path in fleet.last_record["training_files"]]
    return [sorted(int(name[2:-8]) for name in names if name[0] == own) for own in MACHINES]


@pytest.fixture(scope="module")
def two_days(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("clocks"), window=9)
    for day in (1, 2):
        log_by_machine(fleet, day, fleet.frame(day))
    fleet.night()
    return fleet.root


@pytest.mark.parametrize(
    ("offset", "window"),
    [(3, "3d"), (36_500, "3d"), (-19_000, "3d"), (20, 9), (-20, 9)],
)
@pytest.mark.slow
def test_a_wrong_clock_changes_neither_the_window_nor_the_health(
    two_days, tmp_path, offset, window
):
    fleet = Fleet(shutil.copytree(two_days, tmp_path / "fleet"), window=window)
    # The clock is wrong on three nights, and then right again.
    for day in (3, 4, 5, 6):
        log_by_machine(fleet, day, misdated(fleet.frame(day), offset * (day < 6)))
        record = fleet.night()
        assert (record["status"], record["health"]) == ("published", []), record["log"]
        assert ("The clock of 'c' may be wrong" in str(record["warnings"])) == (day < 6)
        assert learned_days(fleet) == [[day - 2, day - 1, day]] * len(MACHINES)
        assert fleet.model.groups == MACHINES
        assert fleet.model.n_training > 0.99 * 3 * ROWS * len(MACHINES)


@pytest.mark.parametrize(("offset", "from_hour"), [(20, 0), (365, 15), (-20, 15), (-19_000, 0)])
def test_a_wrong_clock_in_a_shared_file_leaves_the_window_alone(fleet, offset, from_hour):
    fleet.configure(window="3d")
    frame = fleet.frame(6)
    is_wrong = frame.time.dt.hour >= from_hour
    fleet.log(6, frame=pd.concat([frame[~is_wrong], misdated(frame[is_wrong], offset)]))
    assert days(fleet.night()) == [4, 5, 6]
    fleet.log(7)
    record = fleet.night()
    assert (record["status"], days(record), fleet.model.groups) == (
        "published",
        [5, 6, 7],
        MACHINES,
    )


def test_a_history_in_which_a_clock_jumped_is_learned_whole(tmp_path):
    fleet = Fleet(tmp_path, window="3d")
    for day in (1, 2, 3, 4):
        log_by_machine(fleet, day, misdated(fleet.frame(day), 20 * (day > 2)))
    assert fleet.night()["status"] == "published"
    assert learned_days(fleet) == [[2, 3, 4]] * len(MACHINES)


@pytest.mark.parametrize(("offset", "learned"), [(36_500, [4, 5, 6]), (-9000, [3, 5, 6])])
def test_a_job_goes_on_learning_when_its_only_clock_goes_wrong(tmp_path, offset, learned):
    fleet = Fleet(tmp_path, window=3, group=None, per_group=None, exclude="machine")
    for day in range(1, 7):
        frame = misdated(fleet.frame(day), offset * (day > 3)).query("machine == 'c'")
        fleet.log(day, frame=frame)
        record = fleet.night() if day >= 3 else None
    # The first day that lies in the past cannot be told from a late file.
    assert days(record) == learned


def test_late_files_are_not_taken_for_a_clock_that_was_reset(tmp_path):
    fleet = Fleet(tmp_path, window=2)
    for delivery in ((1, 4, 5), (2,), (3,)):
        for day in delivery:
            fleet.log(day)
        record = fleet.night()
    assert (record["status"], record["warnings"]) == ("scored", [])


@pytest.mark.parametrize("keys", [{}, {"gap": 5}], ids=repr)
def test_one_stray_time_does_not_turn_a_fault_into_a_change(fleet, keys):
    fleet.configure(**keys)
    frame = fleet.frame(6, MORNING)
    frame.loc[100, "time"] = pd.Timestamp("1970-01-01")
    fleet.log(6, frame=frame)
    record = fleet.night()
    assert (record["status"], record["changes"], fleet.knows_the_fault) == ("published", [], False)


@pytest.mark.parametrize("model", ["fit", "condense"])
def test_a_night_on_which_every_machine_is_silent_is_unhealthy(tmp_path, monkeypatch, model):
    fleet, now = Fleet(tmp_path, model=model, per_group=None, max_prototypes=None), time.time()
    fleet.log(1), fleet.log(2), fleet.night()
    for hours, status in [(20, "unchanged"), (26, "unhealthy"), (100, "unhealthy")]:
        monkeypatch.setattr(time, "time", lambda hours=hours: now + 3600 * hours)
        record = fleet.night()
        assert (record["status"], record["exit"]) == (status, status == "unhealthy")
    assert "Every machine is silent" in record["health"][0]
    fleet.log(0, frame=fleet.frame(2)[100:])
    assert fleet.night()["status"] == "unhealthy"  # old rows again are no sign of life
    fleet.log(3)
    assert [fleet.night()["status"] for _ in range(2)] == ["published", "unchanged"]


def test_files_that_come_weekly_are_not_missed_after_a_day(tmp_path, monkeypatch):
    fleet, now = Fleet(tmp_path), time.time()
    fleet.log(1), fleet.log(8), fleet.night()
    for later, status in [(6, "unchanged"), (8, "unhealthy")]:
        monkeypatch.setattr(time, "time", lambda later=later: now + 86_400 * later)
        assert fleet.night()["status"] == status


def test_a_long_file_that_stops_growing_is_missed_after_a_day(tmp_path, monkeypatch):
    fleet, now = Fleet(tmp_path), time.time()
    for later, last_day, status in [
        (0, 4, "published"),
        (1, 5, "published"),
        (2.1, 5, "unhealthy"),
    ]:
        monkeypatch.setattr(time, "time", lambda later=later: now + 86_400 * later)
        fleet.log(1, frame=pd.concat(map(fleet.frame, range(1, last_day + 1))))
        assert fleet.night()["status"] == status


def test_time_format_and_timezone_serve_the_data_and_the_feedback(tmp_path):
    keys = {"time_format": "%m/%d/%Y %H:%M", "timezone": "Asia/Tokyo", "window": "3d"}
    fleet = Fleet(tmp_path, input="data/*.csv", **keys)
    for day in (1, 2, 3):
        frame = fleet.frame(day, MORNING if day == 3 else None)
        fleet.log(
            day, frame=frame.assign(time=frame.time.dt.strftime("%m/%d/%Y %H:%M")), suffix="csv"
        )
        record = fleet.night() if day > 1 else None
    worst = pd.read_csv(record["incident_list"], parse_dates=["start"]).iloc[0]
    assert abs(worst.start - pd.Timestamp("2024-03-03 05:00", tz="Asia/Tokyo")) < DAY / 24
    assert not fleet.knows_the_fault
    for line in ("b,03/03/2024 05:00,03/03/2024 06:30", "b,2024-03-02T20:00Z,2024-03-03 06:30"):
        fleet.say(f"{line},normal")
        assert (fleet.night()["exit"], fleet.knows_the_fault) == (0, True)
