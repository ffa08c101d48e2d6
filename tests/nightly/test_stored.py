"""The configuration and the state file."""

import json
import os
import re
import shutil
from inspect import signature
from pathlib import Path

import msgspec
import pandas as pd
import pytest
from cli.running import run
from nightly.fleet import Fleet, days
from nightly.plant import Plant

import pdd_stream as ps
from pdd_stream.nightly import config, read_config
from pdd_stream.nightly.state import load_state

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
FROZEN = Path(__file__).with_name("frozen") / "state-1"
JOB = '[jobs.a]\ninput = "*.h5"\noutput = "out"\n'
FIT = JOB + 'model = "fit"\n'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (JOB + "windwo = 3", "did you mean 'window'"),
        (JOB + '[jobs.b]\ninput = "x"\noutput = "y"\nzzz = 1', "'zzz' is unknown"),
        ("keep = 3\n" + JOB, "unknown key 'keep'"),
        ('[job.a]\ninput = "x"', "unknown key 'job'"),
        ('[jobs]\ninput = "x"', "names no job"),
        ("", "names no job"),
        ("[jobs.a]\ninput = *.h5", "line 2"),
        ('[jobs.a]\ninput = "x"', "'output' is missing"),
        ('[jobs.a]\ninput = []\noutput = "y"', "input must be text"),
        ('[jobs.a]\ninput = "x"\noutput = "nosuch://bucket/out"', "is a URL"),
        (JOB + 'workdir = "file:///scratch"', "is a URL"),
        ('[jobs.a]\ninput = "x"\noutput = 3', "output must be a path"),
        (JOB + 'timezone = "Mars"', "timezone must name a zone"),
        (JOB + 'model = "forest"', "model must be"),
        (JOB + "keep = 0", "keep must be"),
        (JOB + 'learn_alarms = "false"', "true or false"),
        (JOB + "drift_limit = 5", "drift_limit must be"),
        (JOB + 'memory = "lots"', "memory must be"),
        (JOB + 'where = "y=0"', "where must be a table"),
        (JOB + 'missing = "drop"', "missing must be"),
        (JOB + "theta = 2", "set drift_limit"),
        (JOB + "theta = 2\nfalse_alarm_rate = 0.1", "exclude each other"),
        (JOB + 'prune = "false"', "true or false"),
        (JOB + "rho = 2", "rho must be"),
        (JOB + 'calibration = "held.csv"', "calibration must be"),
        (JOB + 'notify = "mail me"', "notify must be a command and its arguments"),
        (JOB + "size = 5", 'needs model = "coreset"'),
        (JOB + 'model = "coreset"', "'size' is missing"),
        (JOB + 'model = "coreset"\nsize = 0', "size must be"),
        (JOB + 'model = "coreset"\nsize = 9\nwindow = 3', 'is not for model = "coreset"'),
        (JOB + "rolling = 5", 'needs model = "fit"'),
        (JOB + 'window = "14d"\nindex = "time"', 'needs model = "fit"'),
        (FIT + "drift_limit = 0.1", 'is not for model = "fit"'),
        (FIT + "rolling = 1", "rolling must be"),
        (FIT + "per_group = true", "needs the key group"),
        (FIT + 'window = "14d"', "an index of times"),
        (FIT + 'window = "14"', "a count without quotes"),
        (FIT + 'gap = "soon"', "gap must be"),
        (JOB + JOB.replace(".a", ".b").replace('"out"', '"./out/"'), "twice"),
    ],
)
def test_a_bad_configuration_is_refused_before_any_job_runs(tmp_path, text, cause):
    (tmp_path / "jobs.toml").write_text(text)
    done = run("nightly", tmp_path / "jobs.toml")
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert cause in done.err
    assert os.listdir(tmp_path) == ["jobs.toml"]


def test_a_configuration_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "plain.toml").write_text(JOB)
    (tmp_path / "windows.toml").write_text(JOB, encoding="utf-8-sig", newline="\r\n")
    assert read_config(tmp_path / "windows.toml") == read_config(tmp_path / "plain.toml")


def test_the_example_is_valid_and_the_job_s_own_keys_are_documented():
    assert len(read_config(DOCS / "nightly.example.toml")) == 3
    documented = set(re.findall(r"`(\w+)`", (DOCS / "reference/nightly.md").read_text("utf-8")))
    passed_on = {
        key for verb in (ps.open_table, ps.fit, ps.condense) for key in signature(verb).parameters
    }
    assert set(config.KEYS) - passed_on <= documented
    assert passed_on - set(config.KEYS) == {"source", "data", "client", "progress"}


def test_the_keys_on_the_page_about_wear_are_valid(tmp_path):
    blocks = re.findall(r"```toml\n(.*?)```", (DOCS / "tasks/wear.md").read_text(), re.DOTALL)
    for keys in blocks:
        (tmp_path / "jobs.toml").write_text(FIT + keys)
        assert read_config(tmp_path / "jobs.toml")
    assert blocks


@pytest.fixture
def frozen(tmp_path):
    """A folder that format 1 left after two good days, a held one and an unreadable one."""
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)
    for name, entry in json.loads((tmp_path / "out/state.json").read_text())["files"].items():
        modified = int(entry["stamps"][name].partition(":")[2])
        os.utime(tmp_path / "out" / name, ns=(modified, modified))
    return Plant(tmp_path, rows=120, k=3, theta=2.0, drift_limit=0.5)


def test_a_state_in_format_1_is_carried_on(frozen):
    record = frozen.night()
    assert record["status"] == "unchanged"
    assert [file["status"] for file in record["left_out"]] == ["held", "unreadable"]
    frozen.log(5)
    record = frozen.night()
    assert (record["run"][:6], record["training"]) == ("000005", "update")
    frozen.check_model([frozen.root / f"data/day-{day}.parquet" for day in (1, 2, 5)])


@pytest.fixture
def frozen_fleet(tmp_path):
    """A folder that format 2 left after four days, the last with a severe incident."""
    shutil.copytree(FROZEN.with_name("state-2"), tmp_path, dirs_exist_ok=True)
    return Fleet(tmp_path)


def test_a_state_in_format_2_is_carried_on(frozen_fleet):
    fleet = frozen_fleet
    assert fleet.night()["status"] == "unchanged"
    fleet.log(5)
    record = fleet.night()
    assert (record["run"][:6], days(record), len(record["new_files"])) == (
        "000003",
        [1, 2, 3, 4, 5],
        1,
    )
    assert not fleet.knows_the_fault


def test_the_lower_scores_in_a_state_of_format_2_give_the_threshold_of_a_new_job(frozen_fleet):
    rows = frozen_fleet.frame(6).query("machine != 'b'")
    frozen_fleet.log(5), frozen_fleet.night()
    upgraded = frozen_fleet.model.anomaly_score(rows)
    shutil.rmtree(frozen_fleet.out)
    frozen_fleet.night()
    assert upgraded.mean() == pytest.approx(frozen_fleet.model.anomaly_score(rows).mean(), rel=0.08)


@pytest.mark.parametrize("number", [1, 2])
def test_an_old_state_is_migrated_whole(number):
    path = FROZEN.with_name(f"state-{number}") / "out/state.json"
    old, new = json.loads(path.read_text()), json.loads(msgspec.json.encode(load_state(path)))
    for name, entry in old.pop("files").items():
        migrated, contents = new["files"][name], entry.pop("contents", {})
        assert migrated["excluded_bits"] == contents.pop("severe_bits", entry["alarm_bits"])
        for group, stats in contents.pop("groups", {}).items():
            span = {key: stats[key] for key in ("first", "last", "rows")}
            expected = {"rows": 144, "spans": [span], "step": 600 * 10**6, "blank": []}
            assert migrated["groups"][group] == expected
        assert (entry | contents).items() <= migrated.items()
    del old["format"], old["format_version"]
    assert old.items() <= new.items()


def test_a_state_in_format_3_keeps_its_keys_and_is_carried_on(tmp_path):
    """After four days, the last with an incident that ended and one that had not."""
    shutil.copytree(FROZEN.with_name("state-3"), tmp_path, dirs_exist_ok=True)
    fleet = Fleet(tmp_path)
    load_state(fleet.out / "state.json").save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == fleet.state
    fleet.log(5, slice(6))
    record = fleet.night()
    assert (record["run"][:6], days(record)) == ("000003", [1, 2, 3, 4, 5])
    assert pd.read_csv(record["incident_list"]).start[0] < "2024-03-05"
    assert record["warnings"] == [] and record["machines"][0]["median_reference_score"] < 1
    assert (len(record["new_files"]), fleet.knows_the_fault) == (1, False)


@pytest.mark.parametrize("key", ["counts", "severe_bits", "low", "checksum"])
def test_a_damaged_state_in_format_2_ends_in_one_line(frozen_fleet, key):
    state = frozen_fleet.out / "state.json"
    state.write_text(re.sub(f'"{key}": ("e|-?[0-9]+|"[0-9a-f]+")', _spoilt, state.read_text()))
    done = run("nightly", frozen_fleet.config)
    assert (done.status, done.err.count("\n")) == (2, 1) and f"{state} is damaged" in done.err


def _spoilt(found):
    return found[0].replace(found[1], '"f' if found[1] == '"e' else "[]")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"rows": 120', '"rows": "120"'), "damaged"),
        (lambda text: text.replace('"rows": 120', '"rows": 20'), "damaged"),
        (lambda text: text.replace('"good"', '"goof"'), "damaged"),
        (lambda text: text.replace('"alarm_bits": "e', '"alarm_bits": "f'), "damaged"),
        (lambda text: re.sub(r'"run": ".*"', '"run": null', text), "damaged"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 4'), "upgrade"),
    ],
)
def test_a_state_that_cannot_be_read_is_left_alone(frozen, spoil, cause):
    state, before = frozen.out / "state.json", frozen.model_bytes
    state.write_text(text := spoil(state.read_text()))
    frozen.log(5)
    record = frozen.night()
    assert (record["exit"], state.read_text(), frozen.model_bytes) == (2, text, before)
    assert cause in record["message"]


@pytest.mark.parametrize("kept_bytes", [0, 1000])
def test_a_damaged_current_model_is_named_and_never_published(frozen, kept_bytes):
    current, before = max((frozen.out / "models").iterdir()), frozen.model_bytes
    os.truncate(current, kept_bytes)
    frozen.log(5)
    record = frozen.night()
    assert (record["exit"], frozen.model_bytes) == (2, before)
    assert f"{current} is damaged; restore it" in record["message"]
    shutil.copy(frozen.out / "model.h5", current)
    assert frozen.night()["status"] == "published"


@pytest.mark.parametrize("text", ["", "[]", '{"status": "running"}'])
def test_a_damaged_run_record_stops_nothing(frozen, text):
    (frozen.out / "runs").mkdir(exist_ok=True)
    (frozen.out / "runs" / "000004_2024-03-05.json").write_text(text)
    assert frozen.night()["status"] == "unchanged"
