"""A job tells someone of its news, and loses none when that fails."""

import json
import sys

import pytest
from filelock import FileLock
from nightly.plant import Plant

MORNING = slice(30, 40)
# It keeps its arguments and its input, unless a file tells it to fail or to hang.
PAGER = """
import json, os, sys, time
if os.path.exists("hang"):
    time.sleep(600)
if os.path.exists("fail"):
    sys.exit("no route")
with open("told", "a") as file:
    print(json.dumps(json.load(sys.stdin) | {"arguments": sys.argv[1:]}), file=file)
"""
NOTIFY = [sys.executable, "-S", "-c", PAGER, "$(touch run); *"]


def told(job):
    path = job.root / "told"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def test_only_a_run_with_news_is_told_of_and_fails(fleet):
    fleet.configure(notify=NOTIFY, min_rows=5, fail_on_incident=True)
    fleet.log(6)
    assert (fleet.night("--quiet")["log"], told(fleet)) == ("", [])
    fleet.log(7, MORNING)
    record = fleet.night("--quiet")
    assert (record["status"], record["exit"]) == ("published", 1)
    assert record["incident_list"] in record["log"]
    assert told(fleet) == [fleet.last_record | {"arguments": ["$(touch run); *"]}]
    [sentence] = record["worst_incidents"]
    assert sentence.startswith("b: pressure too high") and "from 2024-03-07T05:00:00 to" in sentence
    assert (fleet.night()["exit"], len(told(fleet))) == (0, 1)


@pytest.mark.parametrize(("mishap", "cause"), [("fail", "no route"), ("hang", "did not end")])
def test_news_waits_for_a_command_that_fails_or_hangs(fleet, mishap, cause):
    fleet.configure(notify=NOTIFY, notify_timeout=0.2 if mishap == "hang" else 30)
    (fleet.root / mishap).touch()
    runs = []
    for day in (6, 7):
        before = fleet.model_bytes
        fleet.log(day, MORNING)
        record = fleet.night("--quiet")
        assert (record["status"], record["exit"]) == ("published", 2)
        assert cause in record["log"] and cause in fleet.last_record["notify_error"]
        assert fleet.model_bytes != before
        runs.append(record["run"])
    (fleet.root / mishap).unlink()
    fleet.configure(notify=NOTIFY)
    assert [fleet.night()["exit"] for _ in range(2)] == [0, 0]
    assert [record["run"] for record in told(fleet)] == runs


def test_a_command_that_does_not_exist_is_tried_again(fleet):
    fleet.configure(notify=[str(fleet.root / "no-such-pager")])
    fleet.log(6, MORNING)
    assert [fleet.night()["exit"] for _ in range(2)] == [2, 2]
    metrics = (fleet.out / "metrics.prom").read_text()
    assert 'exit_status{nightly_job="pump"} 2' in metrics and 'group="b"} 144' in metrics
    fleet.configure(notify=NOTIFY)
    assert (fleet.night()["exit"], len(told(fleet))) == (0, 1)


def test_ill_health_and_failures_are_news(fleet):
    fleet.configure(notify=NOTIFY, min_rows=50)
    fleet.log(6, frame=fleet.frame(6).query("machine != 'c'")), fleet.night()
    with FileLock(fleet.out / "lock"):
        fleet.night()
    (fleet.out / "state.json").write_text("[]")
    fleet.night()
    assert [record["status"] for record in told(fleet)] == ["unhealthy", "busy", "error"]


def test_a_job_that_condenses_takes_any_alarm_for_an_incident(tmp_path):
    plant = Plant(tmp_path, rows=400, notify=NOTIFY, fail_on_incident=True)
    plant.log(1), plant.night(), plant.log(2, [7])
    assert (plant.night()["exit"], len(told(plant))) == (1, 1)
