"""Files that come twice, late or not at all, and data that goes wrong, under `model = "fit"`."""

import errno
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from nightly.fleet import MACHINES, Fleet, days
from nightly.plant import SENSORS, Plant


def test_the_same_bytes_change_nothing_under_any_name(fleet):
    before = fleet.model_bytes
    os.utime(fleet.root / "data/day-1.parquet")
    shutil.copy(fleet.root / "data/day-4.parquet", fleet.root / "data/again-9.parquet")
    record = fleet.night()
    assert (record["status"], fleet.model_bytes) == ("unchanged", before)
    fleet.log(6)
    record = fleet.night()
    assert (days(record), len(record["new_files"])) == ([2, 3, 4, 5, 6], 1)


def test_an_old_day_never_displaces_a_newer_one(fleet):
    before = fleet.model_bytes
    os.utime(fleet.log(0))
    record = fleet.night()
    assert (record["exit"], record["health"], fleet.model_bytes) == (0, [], before)
    os.utime(fleet.log(1, fault=[3]))
    fleet.log(6)
    assert days(fleet.night()) == [2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("spoil", "told"),
    [
        (lambda rows: rows[rows.machine != "c"], "'c' has been silent since 2024-03-05 23:50"),
        (lambda rows: rows[(rows.machine != "c") | (rows.time.dt.hour < 9)], "2024-03-06 08:50"),
        (lambda rows: rows.assign(heat=rows.heat.where(rows.machine != "a")), "blank for 'a'"),
        (lambda rows: rows[(rows.machine == "b") | (rows.time.dt.hour < 3)], "'a' has been silent"),
        (lambda rows: rows.assign(heat=np.nan), "'heat' has gone blank"),
    ],
)
def test_ill_health_exits_1_but_the_night_is_scored_and_published(fleet, spoil, told):
    fleet.log(6, frame=spoil(fleet.frame(6, slice(30, 40))))
    record = fleet.night()
    assert (record["exit"], record["status"], days(record)[-1]) == (1, "unhealthy", 6)
    assert told in " ".join(record["health"])
    assert record["alarms"] >= 10 and fleet.model.groups == MACHINES
    fleet.log(7)
    record = fleet.night()
    assert (record["exit"], record["health"]) == (0, []) and record["alarms"] < 20


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_an_empty_cell_and_a_new_column_stop_nothing(fleet, suffix):
    fleet.configure(input="data/*", window=2)
    for day in (6, 7):
        frame = fleet.frame(day).assign(speed=lambda rows: rows.flow % 1)
        frame.loc[7, "heat"] = np.nan
        fleet.log(day, frame=frame, suffix=suffix)
        record = fleet.night()
        assert (record["status"], days(record)) == ("published", [day - 1, day]), record["log"]
        assert ("speed" in fleet.model.feature_names) == (day == 7)


@pytest.mark.parametrize("keys", [{}, {"missing": "skip"}], ids=repr)
def test_a_sensor_that_is_blank_throughout_a_csv_is_named(fleet, keys):
    fleet.configure(input="data/*", **keys)
    fleet.log(6, frame=fleet.frame(6).assign(heat=np.nan), suffix="csv")
    record = fleet.night()
    assert record["exit"] == 1 and "'heat' has gone blank" in record["message"]


def test_a_column_that_is_gone_fails_until_it_is_excluded(fleet):
    fleet.log(6, frame=fleet.frame(6).drop(columns="heat"))
    record = fleet.night()
    assert record["status"] == "bad_file" and "lacks 'heat'" in record["message"]
    assert record["alarms"] > 0 and record["new_files"][0]["usable"] == len(fleet.frame(6))
    fleet.configure(exclude="heat")
    record = fleet.night()
    assert (record["exit"], days(record)) == (0, [2, 3, 4, 5, 6]), record["log"]


@pytest.mark.parametrize("cell", ["inf", "ERR", "1e200"])
@pytest.mark.parametrize("model", ["fit", "condense"])
def test_a_bad_cell_is_an_alarm_and_the_rest_of_its_file_is_scored(tmp_path, model, cell):
    plant = Plant(tmp_path, rows=400, model=model, input="data/*.csv")
    plant.log(1, suffix="csv"), plant.night()
    frame = plant.frame(2, [30, 31, 32]).astype({"heat": object})
    frame.loc[7, "heat"] = cell
    plant.log(2, frame=frame, suffix="csv")
    record = plant.night()
    assert {7, 30, 31, 32} <= set(pd.read_csv(record["alarm_list"]).row), record["log"]
    assert record["alarms"] < 15 and "column 'heat', row 7" in record["log"]
    assert record["log"].count("row 7") == 1
    assert record["status"] == ("published" if model == "fit" else "bad_file")
    plant.log(3, suffix="csv")
    assert (days(plant.night()), plant.model.feature_names) == ([1, 2, 3], SENSORS)
    assert abs(plant.model.prototypes).max() < 10


def test_a_folder_waits_while_anything_inside_it_is_fresh(tmp_path):
    plant = Plant(tmp_path, rows=400, input="data/*", settle_seconds=600)
    for day in (1, 2):
        (tmp_path / f"data/{day}/site=a").mkdir(parents=True)
        plant.frame(day).to_parquet(tmp_path / f"data/{day}/site=a/0.parquet")
    for path in (tmp_path / "data").rglob("*"):
        os.utime(path, (0, 0))
    os.utime(tmp_path / "data/2/site=a/0.parquet")
    assert plant.night()["training_files"] == [str(tmp_path / "data/1")]


def test_a_corrupt_file_fails_the_run_but_the_rest_is_published(fleet):
    fleet.log(6, cut=True), fleet.log(7)
    record = fleet.night()
    assert (record["status"], days(record)) == ("bad_file", [2, 3, 4, 5, 7])


def test_a_full_disk_does_not_condemn_the_file_that_is_being_read(fleet, monkeypatch):
    def rename_unless_hashes(source, target, rename=os.replace):
        if target.parent.name == "row-hashes":
            raise OSError(errno.ENOSPC, "")
        rename(source, target)

    before = fleet.state
    fleet.log(6)
    monkeypatch.setattr(os, "replace", rename_unless_hashes)
    record = fleet.night()
    assert (record["status"], record["left_out"], fleet.state) == ("error", [], before)


@pytest.mark.parametrize("per_group", [True, False])
def test_a_machine_is_still_known_when_its_folder_comes_back(tmp_path, per_group):
    fleet = Fleet(tmp_path, input="data/*/*.parquet", window="5d", per_group=per_group)

    def log(day, machines):
        for machine in machines:
            (folder := tmp_path / "data" / machine).mkdir(exist_ok=True)
            rows = fleet.frame(day).assign(mode=lambda rows: np.where(rows.index % 2, "hi", "lo"))
            rows.query("machine == @machine").to_parquet(folder / f"day-{day}.parquet")

    log(1, MACHINES), log(2, MACHINES), fleet.night()
    (tmp_path / "data/c").rename(tmp_path / "away")
    log(3, "ab")
    record = fleet.night()
    assert (record["exit"], days(record)[-1]) == (1, 3)
    assert fleet.model.groups == (MACHINES if per_group else None)
    assert "has vanished" in record["message"]
    (tmp_path / "away").rename(tmp_path / "data/c")
    log(4, MACHINES)
    record = fleet.night()
    assert (record["exit"], len(record["new_files"])) == (0, 3)
    assert (
        record["alarms"] < 20
    )  # without its earlier rows, all 144 of that machine would be alarms
    assert not (per_group and pd.read_csv(record["incident_list"]).pooled.any())


def test_with_every_input_away_the_model_stays(fleet):
    before = fleet.model_bytes
    (fleet.root / "data").rename(fleet.root / "away")
    assert (fleet.night()["exit"], fleet.model_bytes) == (1, before)
    (fleet.root / "away").rename(fleet.root / "data")
    assert fleet.night()["status"] == "unchanged"
