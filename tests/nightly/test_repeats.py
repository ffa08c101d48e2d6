"""Rows that are delivered twice are scored once and learned once."""

import shutil

import pandas as pd
import pytest
from nightly.fleet import MACHINES, ROWS, Fleet
from nightly.plant import Plant

FAULT = slice(30, 36)


def export(job, first, last):
    return pd.concat(job.frame(day, FAULT if day == 3 else None) for day in range(first, last + 1))


@pytest.mark.parametrize("name", ["day-{}", "latest"], ids=["new names", "overwritten"])
@pytest.mark.parametrize("model", ["fit", "condense"])
def test_exports_that_overlap_list_a_fault_once_and_never_learn_it(tmp_path, model, name):
    job = Plant(tmp_path, rows=400, model=model)
    lists = []
    for day in (2, 3, 4, 5):
        export(job, max(day - 2, 1), day).to_parquet(tmp_path / f"data/{name.format(day)}.parquet")
        record = job.night()
        assert record["status"] == "published", record["log"]
        assert job.model.prototypes[:, 1].max() < 10
        lists += [pd.read_csv(record["alarm_list"], parse_dates=["time"])] if day > 2 else []
    for day, alarms in enumerate(lists, 3):
        assert all(time.day == day for time in alarms.time)
    assert set(job.frame(3).time[FAULT]) <= set(lists[0].time)
    assert job.model.n_training <= 400 * (3 if name == "latest" else 5)


def test_rows_that_only_share_their_times_are_all_scored(fleet):
    """As with a corrected file, or two loggers that are not told apart."""
    frame = fleet.frame(5, FAULT)
    frame.to_parquet(fleet.root / "data/again-5.parquet")
    alarms = pd.read_csv(fleet.night()["alarm_list"], parse_dates=["time"])
    assert list(alarms.time) == list(frame.query("machine == 'b'").time[FAULT])


def test_hashes_that_exceed_the_budget_are_compared_in_parts(fleet, monkeypatch):
    monkeypatch.setattr("pdd_stream.nightly.repeats.BYTES_PER_HASH", 2**22)
    monkeypatch.setattr("pdd_stream.nightly.repeats.PIECE_ROWS", 100)
    fleet.log(6, FAULT), fleet.night()
    fleet.log(7, frame=pd.concat([fleet.frame(6, FAULT)[50:], fleet.frame(7)]))
    (fleet.root / "data/day-6.parquet").unlink()
    assert f"{ROWS * len(MACHINES) - 50} rows were delivered before" in fleet.night()["log"]
    assert not fleet.knows_the_fault


def test_lost_hashes_are_worked_out_again(fleet):
    shutil.rmtree(fleet.out / "row-hashes")
    pd.concat([fleet.frame(5), fleet.frame(6)]).to_parquet(fleet.root / "data/day-6.parquet")
    assert f"{ROWS * len(MACHINES)} rows were delivered before" in fleet.night()["log"]


def test_a_machine_that_stops_is_silent_although_its_old_rows_keep_coming(tmp_path):
    fleet = Fleet(tmp_path)
    fleet.log(3, frame=export(fleet, 1, 3)), fleet.night()
    frame = export(fleet, 2, 4)
    fleet.log(4, frame=frame[(frame.machine != "c") | (frame.time.dt.day < 4)])
    assert fleet.night()["health"] == ["'c' has been silent since 2024-03-03 23:50:00."]


def test_a_job_that_condenses_passes_over_a_copied_file(tmp_path):
    plant = Plant(tmp_path, rows=400)
    first = plant.log(1)
    plant.night()
    shutil.copy(first, first.with_name("copy.parquet"))
    assert plant.night()["status"] == "unchanged"
