"""A job without `model = "fit"` neither hides a mishap nor fails for ever after it."""

import numpy as np
import pytest
from cli.running import run
from nightly.fleet import days
from nightly.plant import SENSORS, Plant


def started(root, **keys):
    plant = Plant(root, rows=400, **keys)
    plant.log(1), plant.log(2)
    assert plant.night()["status"] == "published"
    return plant


def test_a_day_lost_to_a_blank_column_is_no_success(tmp_path):
    plant = started(tmp_path, missing="skip")
    plant.log(3, frame=plant.frame(3).assign(heat=np.nan))
    record = plant.night()
    assert record["status"] == "bad_file" and "heat" in record["message"]


def test_a_corrected_filter_reads_the_files_again(tmp_path):
    plant = Plant(tmp_path, rows=400)
    plant.configure('where = { state = "On" }')
    plant.log(1, frame=plant.frame(1).assign(state="on"))
    assert plant.night()["exit"] == 2
    plant.configure('where = { state = "on" }')
    assert days(plant.night()) == [1]


@pytest.mark.parametrize("keys", [{}, {"exclude": ["speed"]}], ids=repr)
def test_a_new_column_can_be_excluded_although_old_files_lack_it(tmp_path, keys):
    plant = started(tmp_path)
    plant.log(3, frame=plant.frame(3).assign(speed=lambda rows: rows.flow % 1))
    plant.night()
    plant.configure(**keys)
    plant.log(4, frame=plant.frame(4).assign(speed=lambda rows: rows.flow % 1))
    assert (sorted(days(plant.night())), plant.model.feature_names) == ([1, 2, 3, 4], SENSORS)


def test_a_small_file_of_only_alarms_is_scored(tmp_path):
    plant = started(tmp_path)
    plant.log(3, frame=plant.frame(3, slice(None))[:5])
    record = plant.night()
    assert (record["exit"], record["alarms"]) == (0, 5)


def test_a_window_of_only_alarms_says_so(tmp_path):
    plant = started(tmp_path, window=1, drift_limit=1)
    before = plant.model_bytes
    path = plant.log(3, fault=slice(None))
    record = plant.night()
    assert (record["exit"], plant.model_bytes) == (1, before)
    assert "Every row in the window is an alarm" in record["message"]
    assert days(plant.night("--accept", path)) == [3]


def test_a_folder_that_is_away_for_a_night_does_not_shrink_the_model(tmp_path):
    plant = started(tmp_path, input=["data/*.parquet", "more/*.parquet"])
    (more := tmp_path / "more").mkdir()
    plant.log(3).rename(more / "day-3.parquet"), plant.night()
    before = plant.model_bytes
    more.rename(tmp_path / "away"), plant.log(4)
    record = plant.night()
    assert (record["exit"], plant.model_bytes, len(record["new_files"])) == (1, before, 1)
    (tmp_path / "away").rename(more)
    record = plant.night()
    assert (sorted(days(record)), record["new_files"]) == ([1, 2, 3, 4], [])


def test_a_folder_that_the_job_no_longer_names_is_not_missed(tmp_path):
    plant = started(tmp_path, input=["data/*.parquet", "more/**/day-[0-9].parquet"])
    (more := tmp_path / "more").mkdir()
    plant.log(3).rename(more / "day-3.parquet"), plant.night()
    more.rename(tmp_path / "away")
    assert plant.night()["status"] == "unhealthy"
    plant.configure()
    assert days(plant.night()) == [1, 2]


@pytest.mark.parametrize(("window", "is_told"), [(None, True), (5, True), (2, False)])
def test_files_that_are_removed_from_the_window_are_named(tmp_path, window, is_told):
    plant = started(tmp_path, **({"window": window} if window else {}))
    plant.log(3), plant.night()
    for day in (1, 2):
        (tmp_path / f"data/day-{day}.parquet").unlink()
    plant.log(4)
    record = plant.night()
    assert days(record) == [3, 4]
    assert ("day-2.parquet" in str(record["warnings"])) == is_told


@pytest.mark.parametrize(("keys", "is_caught"), [({}, True), ({"scale": "none"}, False)])
def test_columns_are_scaled_unless_the_job_says_otherwise(tmp_path, keys, is_caught):
    plant = Plant(tmp_path, **keys)
    plant.log(1, frame=plant.frame(1).eval("flow = flow * 10_000")), plant.night()
    fault = plant.frame(2, slice(None)).eval("flow = flow * 10_000").drop(columns="time")
    assert ((plant.model.predict(fault) == -1).mean() > 0.5) == is_caught


def test_a_threshold_that_more_than_triples_gets_a_warning(tmp_path):
    plant = started(tmp_path, window=1)
    wild = plant.frame(3)
    wild[SENSORS] *= 10
    record = plant.night("--accept", plant.log(3, frame=wild))
    assert "more than tripled" in record["log"] and "more than tripled" in str(record["warnings"])


@pytest.mark.parametrize("model", ["condense", "fit"])
def test_a_signal_while_a_csv_is_opened_does_not_condemn_it(tmp_path, model):
    plant = Plant(tmp_path, rows=400, input="data/*.csv", model=model)
    plant.log(1, suffix="csv"), plant.night(), plant.log(2, suffix="csv")

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pyarrow.csv.open_csv", interrupt)
        assert run("nightly", plant.config).status == 130
    record = plant.night()
    assert (record["exit"], days(record), record["left_out"]) == (0, [1, 2], [])
