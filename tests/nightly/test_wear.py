"""Creep, each machine's history, and going back to an earlier model."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli.running import run
from nightly.fleet import MACHINES, ROWS, Fleet
from prometheus_client.parser import text_string_to_metric_families

import pdd_stream as ps


def cycling(fleet, day, creep=0.0):
    """The load follows the time of day, and falls at weekends. The heat of b has crept."""
    frame = fleet.frame(day)
    load = 4 * np.sin(2 * np.pi * frame.time.dt.hour / 24) - 5 * (frame.time.dt.day_of_week > 4)
    frame["flow"] += load
    frame["heat"] += load / 2 + creep * (frame.machine == "b")
    return frame


def deliver(fleet, frames):
    """Deliver some days at once, and run the job."""
    for day, frame in frames.items():
        fleet.log(day, frame=frame)
    record = fleet.night()
    assert record["exit"] == 0, record["log"]
    return record


@pytest.mark.parametrize("per_group", [True, None], ids=["own detectors", "one detector"])
def test_creep_is_named_within_twelve_nights_until_it_is_accepted(tmp_path, per_group):
    fleet = Fleet(tmp_path, per_group=per_group, window=2)
    deliver(fleet, {day: cycling(fleet, day) for day in (1, 2)})
    for nights in ((1, 2, 3), (4, 5, 6), (7, 8, 9), (10, 11, 12)):
        record = deliver(fleet, {2 + n: cycling(fleet, 2 + n, n / 2) for n in nights})
    [creep] = record["creep"]
    assert (creep["group"], creep["columns"]) == ("b", ["heat"])
    assert "2024-03-03" <= creep["since"] <= "2024-03-08"
    assert "'b' has crept away from its reference in 'heat'" in record["log"]
    history = pd.read_csv(fleet.out / "history.csv").groupby("group").median_reference_score
    assert (history.last() / history.first()).idxmax() == "b"

    assert run("nightly", fleet.config, "--accept-creep", "z").status == 2
    assert fleet.night("--accept-creep", "b")["creep"] == []
    assert deliver(fleet, {day: cycling(fleet, day, 6) for day in range(15, 25)})["creep"] == []
    record = deliver(fleet, {day: cycling(fleet, day, 0) for day in range(25, 32)})
    assert [creep["group"] for creep in record["creep"]] == ["b"]


@pytest.mark.slow
def test_a_healthy_fleet_with_cycles_and_a_few_faults_reports_no_creep(tmp_path):
    fleet = Fleet(tmp_path, window=2)
    for day in range(1, 32):
        frame = cycling(fleet, day)
        frame.loc[200:230, "pressure"] += 1000 * (day % 4 == 0)
        assert deliver(fleet, {day: frame})["creep"] == []


@pytest.mark.parametrize(("conditions", "expected"), [(["ambient"], []), (None, MACHINES)])
def test_weather_is_no_creep_if_it_is_named_as_a_condition(tmp_path, conditions, expected):
    fleet = Fleet(tmp_path, conditions=conditions, per_group=bool(conditions))

    def weather(day):
        frame = fleet.frame(day)
        ambient = 3 * np.sin(2 * np.pi * frame.time.dt.hour / 24) + min(max(day - 7, 0), 3)
        return frame.assign(ambient=ambient, heat=frame.heat + 3 * ambient)

    deliver(fleet, {day: weather(day) for day in range(1, 8)})
    record = deliver(fleet, {day: weather(day) for day in range(8, 20)})
    assert [creep["group"] for creep in record["creep"]] == expected


def test_a_job_without_times_counts_runs_as_days(tmp_path):
    fleet = Fleet(
        tmp_path, group=None, per_group=None, index=None, columns=["flow", "heat"], window=2
    )
    for night in range(13):
        record = deliver(
            fleet, {night + 1: cycling(fleet, night, night / 2).query("machine == 'b'")}
        )
    assert [(creep["group"], creep["columns"]) for creep in record["creep"]] == [(None, ["heat"])]


def test_a_state_of_format_2_takes_its_reference_from_its_model(tmp_path):
    shutil.copytree(Path(__file__).with_name("frozen") / "state-2", tmp_path, dirs_exist_ok=True)
    fleet = Fleet(tmp_path)
    old = fleet.model
    frames = {
        day: fleet.frame(day).eval("heat = heat + 3 * (machine == 'c')") for day in range(5, 13)
    }
    record = deliver(fleet, frames)
    assert [(creep["group"], creep["columns"]) for creep in record["creep"]] == [("c", ["heat"])]
    median = np.median(old.anomaly_score(pd.concat(frames.values()).query("machine == 'c'")))
    expected = pytest.approx(median / old.threshold, rel=0.02)
    assert record["machines"][2]["median_reference_score"] == expected


def test_the_history_and_the_metrics_have_each_machine_s_figures(tmp_path):
    names = {"a": 'pump "1"\\n', "b": "=2+2,\nÜ}", "c": "007"}
    fleet = Fleet(tmp_path)
    frames = {d: fleet.frame(d, slice(30, 40)).replace({"machine": names}) for d in (2, 3)}
    deliver(fleet, {1: fleet.frame(1).replace({"machine": names})})
    first = fleet.model
    deliver(fleet, {2: frames[2]})
    second, record = fleet.model, deliver(fleet, {3: frames[3]})

    history = pd.read_csv(fleet.out / "history.csv", dtype={"group": str})
    assert list(history.group) == ["007", "'=2+2,\nÜ}", 'pump "1"\\n'] * 2
    last = history[history.run == record["run"]].set_axis(sorted(names.values()))
    assert (last.alarms.sum(), last.incidents.sum()) == (record["alarms"], record["incidents"])
    assert set(last.rows) == {ROWS} and last.alarms.idxmax() == names["b"]
    for column, model in (("median_score", second), ("median_reference_score", first)):
        scores = frames[3].assign(score=model.anomaly_score(frames[3]) / model.threshold)
        np.testing.assert_allclose(last[column], scores.groupby("machine").score.median(), 0.05)

    text = (fleet.out / "metrics.prom").read_text(encoding="utf-8")
    metrics = {family.name: family.samples for family in text_string_to_metric_families(text)}
    alarms = {sample.labels["group"]: sample.value for sample in metrics["pdd_stream_alarms"]}
    assert alarms == last.alarms.to_dict()
    assert metrics["pdd_stream_status"][0].labels == {"nightly_job": "pump", "status": "published"}


def test_a_model_that_is_rolled_back_to_scores_every_night_until_the_job_resumes(fleet):
    good, first = fleet.model_bytes, fleet.last_record["run"]
    fleet.log(6, slice(72, None)), fleet.night()
    assert fleet.knows_the_fault
    record = fleet.night("--rollback", first)
    assert (record["exit"], record["pinned"], fleet.model_bytes) == (0, first, good)

    fleet.configure(keep=1)
    fleet.log(7, slice(None))
    for status in ("scored", "unchanged"):
        record = fleet.night()
        assert (record["status"], record["pinned"], fleet.model_bytes) == (status, first, good)
        assert "pinned" in record["log"] and "learned;" not in record["log"]
    assert fleet.last_record["alarms"] >= ROWS

    record = fleet.night("--resume")
    assert (record["status"], record["pinned"], fleet.knows_the_fault) == ("published", None, True)
    assert ps.load(fleet.out / f"models/{record['run']}.h5").n_rows == fleet.model.n_rows


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--rollback", "7"], "those kept are 000001_"),
        (["--rollback", "1", "--resume"], "only one"),
    ],
)
def test_a_rollback_that_cannot_be_made_changes_nothing(fleet, arguments, cause):
    before = fleet.state
    done = run("nightly", fleet.config, *arguments)
    assert (done.status, cause in done.err, fleet.state) == (2, True, before)


def test_the_night_of_a_resume_says_what_it_learns(fleet):
    fleet.night("--rollback", "1"), fleet.log(6, slice(72, None))
    assert (len(fleet.night("--resume")["changes"]), fleet.knows_the_fault) == (1, True)


def test_a_night_that_learns_nothing_has_its_report_and_claims_no_change(fleet):
    fleet.configure(report=True)
    fleet.log(6), fleet.night()
    # This is how a spreadsheet may save the two files.
    history = fleet.out / "history.csv"
    history.write_bytes(b"\xef\xbb\xbf" + history.read_bytes().rstrip())
    (fleet.out / "feedback.csv").write_text("group,from,to,verdict", encoding="utf-16")
    fleet.log(7, slice(72, None))
    record = fleet.night()
    assert (record["status"], record["changes"], fleet.knows_the_fault) == ("bad_file", [], False)
    page = Path(record["report"]).read_text(encoding="utf-8")
    assert "2024-03-07 12:00" in page and "Trend over 2 nights" in page
    assert list(pd.read_csv(history).group) == MACHINES * 2


def test_references_start_afresh_when_the_job_loses_its_index(fleet):
    fleet.log(6), fleet.night()
    fleet.configure(index=None, exclude=["time"])
    fleet.night(), fleet.log(7)
    assert "Creep is judged afresh" in fleet.night()["log"]
