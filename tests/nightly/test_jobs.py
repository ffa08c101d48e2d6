"""What an operator meets over months: faults, repairs, changes of mind and bad luck."""

import errno
import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from cli.running import run
from filelock import FileLock
from model.handmade import altered
from nightly.fleet import days
from nightly.plant import SENSORS, Plant

import pdd_stream as ps
from pdd_stream.search.building import SEGMENT_PREFIX


@pytest.fixture(scope="module")
def two_days(tmp_path_factory):
    plant = Plant(tmp_path_factory.mktemp("plant"))
    plant.log(1), plant.log(2)
    assert plant.night()["status"] == "published"
    return plant.root


@pytest.fixture
def plant(two_days, tmp_path):
    """A job that has published a model of its first two days."""
    plant = Plant(shutil.copytree(two_days, tmp_path / "plant"))
    plant.history = sorted(plant.root.glob("data/*"))
    return plant


@pytest.mark.parametrize("max_updates", [0, 30])
@pytest.mark.slow
def test_a_lasting_fault_below_the_drift_limit_never_becomes_normal(plant, max_updates):
    plant.configure(max_updates=max_updates)
    for day in range(3, 9):
        plant.history.append(plant.log(day, fault=slice(0, 20)))
        record = plant.night()
        assert record["status"] == "published"
        assert set(range(20)) <= set(pd.read_csv(record["alarm_list"]).row)
    plant.check_model(plant.history)


def test_alarms_are_learned_if_the_job_says_so(plant):
    plant.configure(learn_alarms=True, k=4)
    plant.history += [plant.log(3, fault=slice(0, 20))]
    assert plant.night()["alarms"] >= 20
    plant.check_model(plant.history, without_alarms=False)


def test_only_long_runs_are_alarms_under_min_run(plant):
    plant.configure(min_run=5)
    plant.history.append(plant.log(3, fault=[100, 101, *range(500, 510)]))
    record = plant.night()
    assert list(pd.read_csv(record["alarm_list"]).row) == list(range(500, 510))
    plant.check_model(plant.history)


@pytest.mark.parametrize("keys", [{"window": 3}, {"max_updates": 99}], ids=["afresh", "updated"])
@pytest.mark.slow
def test_leaving_alarms_out_does_not_drive_the_false_alarm_rate_up(tmp_path, keys):
    plant = Plant(tmp_path, false_alarm_rate=0.05, **keys)
    plant.log(1), plant.log(2)
    alarms = []
    for day in range(3, 19):
        plant.log(day)
        alarms.append(plant.night()["alarms"])
    assert 0.01 < np.mean(alarms[-6:]) / plant.rows < 0.075


def test_updates_add_to_the_store_in_the_workdir_despite_the_alarms_left_out(
    tiny_partitions, tmp_path
):
    plant = Plant(tmp_path)
    plant.log(1), plant.log(2), plant.night()

    def store():
        files = plant.out.glob(f"work/*/{SEGMENT_PREFIX}*/*")
        return {(path, path.stat().st_mtime_ns) for path in files}

    for day in (3, 4, 5):
        before = store()
        plant.log(day, fault=[day])
        assert plant.night()["training"] == "update"
        assert set() < before < store()


def test_a_quiet_day_does_not_lower_the_threshold(tmp_path):
    plant = Plant(tmp_path, rows=4000)
    plant.log(1), plant.night()
    before = plant.model
    assert before.threshold > before.theta
    quiet = plant.frame(2)
    quiet[SENSORS] /= 3
    plant.log(2, frame=quiet)
    assert plant.night()["training"] == "update"
    assert (plant.model.threshold, plant.model.false_alarm_rate) == (before.threshold, 0.01)


def test_max_prototypes_stays_a_ceiling(plant):
    plant.configure(max_prototypes=40)
    for day in (3, 4, 5):
        plant.history.append(plant.log(day))
        assert plant.night()["status"] == "published"
        assert len(plant.model) <= 40
    plant.check_model(plant.history)


def test_a_real_change_is_held_until_the_operator_accepts_it(plant):
    changed = plant.log(3, fault=slice(None))
    assert plant.night()["exit"] == 1
    record = plant.night()
    assert (record["exit"], record["status"]) == (0, "unchanged")
    assert "--accept" in record["log"]
    assert days(plant.night("--accept", changed)) == [1, 2, 3]
    plant.log(4, fault=slice(None))
    assert plant.night()["status"] == "published"
    done = run("nightly", plant.config, "--accept", plant.config)
    assert (done.status, "not an input of any job" in done.err) == (2, True)


def test_a_corrupt_file_fails_one_run_and_is_learned_once_repaired(plant):
    plant.log(3, cut=True)
    plant.log(4, fault=[7])
    record = plant.night()
    assert (record["exit"], record["model"]) == (2, None)
    assert 7 in list(pd.read_csv(record["alarm_list"]).row)
    record = plant.night()
    assert (record["exit"], days(record), record["alarm_list"]) == (0, [1, 2, 4], None)
    assert "day-3.parquet is still unreadable" in record["log"]
    plant.log(3)
    record = plant.night()
    assert (record["training"], days(record)) == ("update", [1, 2, 4, 3])
    plant.check_model(record["training_files"])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda frame: frame.assign(heat=frame.heat.where(frame.index < 999)), "row 999"),
        (lambda frame: frame.assign(heat=1e200), "overflow"),
        (lambda frame: frame.drop(columns="heat"), "lacks 'heat'"),
    ],
)
def test_a_file_that_cannot_be_scored_is_named_with_the_cause(plant, spoil, cause):
    before = plant.model_bytes
    plant.log(3, frame=spoil(plant.frame(3)))
    record = plant.night("--quiet")
    assert (record["status"], plant.model_bytes) == ("bad_file", before)
    assert cause in record["log"]
    assert plant.night("--quiet")["log"] == ""


def test_a_file_still_being_written_waits(plant):
    plant.configure(settle_seconds=600)
    os.utime(plant.log(3, cut=True))
    os.utime(plant.history[0])
    assert plant.night()["status"] == "unchanged"
    plant.log(1), plant.log(3)
    record = plant.night()
    assert (record["training"], days(record)) == ("update", [1, 2, 3])


def test_the_window_holds_the_newest_good_files(tmp_path):
    plant = Plant(tmp_path, window=3)
    plant.log(7, cut=True)
    for day in (8, 9, 10, 11):
        plant.log(day)
    assert sorted(days(plant.night())) == [9, 10, 11]
    plant.log(12, fault=slice(None))
    assert plant.night()["status"] == "drift"
    plant.log(13)
    record = plant.night()
    assert (record["training"], days(record)) == ("condense", [10, 11, 13])
    plant.check_model(record["training_files"])
    plant.configure(window=5)
    assert sorted(days(plant.night())) == [8, 9, 10, 11, 13]


def test_the_model_is_made_afresh_when_an_update_will_not_do(plant):
    plant.configure(max_updates=1)
    for day, training in [(3, "update"), (4, "condense"), (5, "update")]:
        plant.log(day)
        assert plant.night()["training"] == training
    plant.configure()
    plant.history[0].unlink()
    record = plant.night()
    assert (record["training"], days(record)) == ("condense", [2, 3, 4, 5])
    plant.log(2, frame=plant.frame(20)[:900])
    assert (plant.night()["training"], plant.model.n_rows) == ("condense", 3900)
    plant.configure(k=9)
    assert (plant.night()["training"], plant.model.k) == ("condense", 9)
    plant.configure(k=9, exclude=["heat"])
    plant.log(6)
    assert (days(plant.night()), plant.model.feature_names) == ([2, 3, 4, 5, 6], SENSORS[:2])


def test_a_filter_and_skipped_rows_combine_with_the_alarms(tmp_path):
    plant = Plant(tmp_path, rows=3000)
    plant.configure('where = { state = "on" }', missing="skip")
    for day, on in [(1, 2000), (2, 2000), (3, 0), (4, 2000)]:
        frame = plant.frame(day, fault=slice(1990, None) if day > 1 else None)
        frame.loc[5, "flow"] = np.nan
        plant.log(day, frame=frame.assign(state=np.where(frame.index < on, "on", "off")))
        record = plant.night()
        assert record["status"] == ("published" if on else "scored")
    assert (days(record), record["new_files"][0]["usable"]) == ([1, 2, 4], 1999)
    assert list(pd.read_csv(record["alarm_list"]).row[-10:]) == list(range(1990, 2000))
    assert plant.model.prototypes[:, 1].max() < 10


def test_a_model_that_fails_verification_is_not_published(plant, monkeypatch):
    def faulty_update(*arguments, update=ps.update, **options):
        model = update(*arguments, **options)
        return altered(model, radii=model.radii / 2)

    monkeypatch.setattr(ps, "update", faulty_update, raising=False)
    before = plant.model_bytes
    plant.log(3)
    record = plant.night()
    assert (record["exit"], record["status"]) == (1, "failed_verification")
    assert "radii checked are wrong" in record["log"]
    assert plant.model_bytes == before
    record = plant.night()
    assert (record["status"], record["training"]) == ("published", "condense")


def test_a_model_that_rejects_everything_is_not_published(plant):
    before = plant.model_bytes
    plant.configure(theta=0, k=4, drift_limit=0.5)
    assert (plant.night()["status"], plant.model_bytes) == ("failed_verification", before)


def test_an_overlapping_run_touches_nothing(plant):
    plant.log(3)
    before = (plant.out / "last-run.json").read_bytes()
    with FileLock(plant.out / "lock"):
        record = plant.night()
    assert (record["exit"], record["status"]) == (2, "busy")
    assert (plant.out / "last-run.json").read_bytes() == before


def test_one_failing_job_does_not_stop_the_next(plant):
    first = '[jobs.fan]\ninput = "unmounted/*.h5"\noutput = "fan"\n'
    plant.config.write_text(first + plant.config.read_text())
    plant.log(3)
    done = run("nightly", plant.config, "--json")
    assert (done.status, [job["status"] for job in done.json["jobs"]]) == (
        2,
        ["error", "published"],
    )
    assert "fan: error: No file matches unmounted/*.h5" in done.err
    assert run("nightly", plant.config, "--job", "pump").status == 0


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, ""), KeyboardInterrupt()], ids=repr)
@pytest.mark.slow
def test_a_run_stopped_at_any_rename_loses_nothing(tmp_path, monkeypatch, failure):
    (tmp_path / "start").mkdir()
    start = Plant(tmp_path / "start", rows=300, keep=1)
    start.log(1), start.log(2), start.night(), start.log(3, fault=[7])
    rename, renames = os.replace, []

    def failing_rename(source, target):
        if "work" not in target.relative_to(plant.out).parts:
            renames.append(target)
        if len(renames) > allowed:
            raise failure
        rename(source, target)

    for allowed in range(100):
        renames.clear()
        plant = Plant(shutil.copytree(start.root, tmp_path / str(allowed)), keep=1)
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", failing_rename)
            status = run("nightly", plant.config).status
        assert (status == 0) == (len(renames) <= allowed)
        assert plant.model.n_rows in (600, 900)
        assert plant.night()["exit"] == 0
        plant.check_model(sorted(plant.root.glob("data/*")))
        assert plant.model_bytes in [path.read_bytes() for path in plant.out.glob("models/*")]
        assert json.loads((plant.out / "last-run.json").read_text())["status"] != "running"
        if status == 0:
            break
    assert 5 < allowed < 20


def test_a_wide_pattern_does_not_match_the_job_s_own_files(tmp_path):
    plant = Plant(tmp_path, input="**/*.csv")
    for day in (1, 2, 3):
        plant.log(day, suffix="csv"), plant.log(0, suffix="csv")
        assert plant.night()["status"] == "published"
    assert plant.night()["status"] == "unchanged"
