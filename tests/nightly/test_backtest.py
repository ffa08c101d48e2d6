"""A backtest gives the figures that running the job night by night would have given."""

import pandas as pd
import pytest
from cli.running import run
from nightly.fleet import Fleet


def labelled(fleet, day):
    frame = fleet.frame(day, slice(30, 40) if day == 4 else None)
    unseen = (frame.machine == "a") & (frame.time.dt.hour == 3) & (day == 5)
    return frame.assign(fault=((frame.machine == "b") & (frame.pressure > 30) | unseen) * 1)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("live"), window="3d", exclude="fault")
    records = []
    for day in range(1, 6):
        fleet.log(day, frame=labelled(fleet, day))
        records += [fleet.night()] if day >= 3 else []
    rows = pd.concat(labelled(fleet, day) for day in (4, 5)).set_index(["machine", "time"])
    lists = [pd.read_csv(own["alarm_list"], parse_dates=["time"]) for own in records[1:]]
    alarm = rows.index.isin(pd.concat(lists).set_index(["machine", "time"]).index)
    return {
        "false_alarm_rate": pytest.approx(alarm[rows.fault == 0].mean()),
        "detection_rate": pytest.approx(alarm[rows.fault == 1].mean()),
        "faults": 2,
        "rows": len(rows),
        "nights": 2,
    }


@pytest.mark.parametrize("is_one_file", [False, True])
@pytest.mark.slow
def test_a_backtest_is_the_job_and_leaves_its_folder_alone(tmp_path, expected, is_one_file):
    fleet = Fleet(tmp_path, window="3d")
    frames = [labelled(fleet, day) for day in range(1, 6)]
    for day, frame in enumerate([pd.concat(frames)] if is_one_file else frames, 1):
        fleet.log(day, frame=frame)
    done = run("backtest", fleet.config, "--label", "fault", "--json")
    assert done.status == 0, done.err
    assert {key: done.json[key] for key in expected} == expected
    assert not fleet.out.exists()


def test_a_job_that_condenses_can_be_replayed(tmp_path):
    fleet = Fleet(tmp_path, model=None, per_group=None, max_prototypes=None, window=3)
    for day in range(1, 5):
        fleet.log(day, frame=labelled(fleet, day), suffix="parquet")
    done = run("backtest", fleet.config, "--label", "fault", "--history", 3, "--json")
    assert (done.json["faults_caught"], done.json["detection_rate"]) == (1, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--label", "flaut"], "flaut"),
        (["--label", "machine"], "cannot judge"),
        (["--label", "fault", "--history", 2], "leaves none to score"),
    ],
)
def test_a_backtest_that_cannot_be_made_says_why(tmp_path, arguments, cause):
    fleet = Fleet(tmp_path)
    for day in (1, 2):
        fleet.log(day, frame=labelled(fleet, day))
    done = run("backtest", fleet.config, "-q", *arguments)
    assert done.status == 2 and cause in done.err
