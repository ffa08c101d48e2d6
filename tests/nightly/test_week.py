"""A week in the life of one job. Two of its runs go through scripts/nightly.py."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from cli.running import run
from nightly.plant import Plant

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "nightly.py"


@pytest.mark.slow
def test_a_week_with_a_corrupt_file_a_sensor_fault_and_a_kill(tmp_path):
    plant = Plant(tmp_path, rows=2000, input="data/*", report=True, keep=2, tolerance=0)
    command = [sys.executable, SCRIPT, plant.config]

    def night():
        done = run("nightly", plant.config)
        assert "Traceback" not in done.err
        return done.status, done.err, plant.last_record

    def contents():
        files = [path for path in plant.out.rglob("*") if path.is_file() and path.name != "lock"]
        return {path: path.stat().st_mtime_ns for path in files}

    # Monday: the history so far is condensed.
    good = [plant.log(1, suffix="csv"), plant.log(2, suffix="csv")]
    status, log, record = night()
    assert (status, record["status"], record["training"]) == (0, "published", "condense"), log
    plant.check_model(good)

    # Tuesday: a normal day.
    good.append(plant.log(3, suffix="csv"))
    status, log, record = night()
    assert (status, record["training"], record["verification"]["ok"]) == (0, "update", True), log
    assert 0 < record["alarms"] == len(pd.read_csv(record["alarm_list"])) < 60
    assert "pressure" in (plant.out / "report.html").read_text()
    plant.check_model(good)
    tuesday, before = plant.model_bytes, contents()

    # Wednesday: nothing new.
    status, log, _ = night()
    assert (status, contents()) == (0, before)
    assert "nothing new" in log

    # Thursday: a file is cut short, and stays so.
    corrupt = plant.log(4, cut=True)
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    status = plant.last_record["status"]
    assert (done.returncode, status, plant.model_bytes) == (2, "bad_file", tuesday)
    assert f"{corrupt} is unreadable" in done.stderr and "Traceback" not in done.stderr

    # Friday: the pressure sensor fails for over an hour.
    faulty = plant.log(5, fault=slice(700, 1100), suffix="csv")
    status, log, record = night()
    assert (status, record["status"], plant.model_bytes) == (1, "drift", tuesday)
    assert f"{faulty} is held" in log
    alarms = pd.read_csv(record["alarm_list"], parse_dates=["time"])
    fault = alarms[alarms.difference_1.abs() > 15]
    assert list(fault.time) == list(pd.date_range("2024-03-05 01:56:40", periods=400, freq="10s"))
    assert (set(fault.reason_1), set(fault.file)) == ({"pressure"}, {str(faulty)})
    assert list(fault.row) == list(range(700, 1100))
    assert len(alarms) - len(fault) < 60

    # Saturday: a normal day, but the run is killed as it trains.
    good.append(plant.log(6, suffix="csv"))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "adding 1 file" in line)
        process.kill()
    assert (process.returncode, plant.model_bytes) == (-signal.SIGKILL, tuesday)

    # Sunday: both normal days are learned, and neither bad one.
    good.append(plant.log(7, suffix="csv"))
    status, log, record = night()
    assert (status, record["training_files"]) == (0, [str(path) for path in good]), log
    assert [file["path"] for file in record["new_files"]] == [str(good[-1])]
    assert {file["path"] for file in record["left_out"]} == {str(corrupt), str(faulty)}
    plant.check_model(good)
    assert (plant.model.predict(plant.frame(8, slice(None)).drop(columns="time")) == -1).all()

    runs = [json.loads(path.read_text()) for path in sorted(plant.out.glob("runs/*"))]
    statuses = ["published", "published", "bad_file", "drift", "killed", "published"]
    assert [record["status"] for record in runs] == statuses
    kept = [path.stem for path in sorted(plant.out.glob("models/*"))]
    assert kept == [runs[1]["run"], runs[5]["run"]]
    assert not list(plant.out.rglob("*.partial"))
