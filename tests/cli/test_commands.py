"""Real commands on small files."""

import io
import json
import os
import shutil
import socket
import sys
from contextlib import chdir
from pathlib import Path

import dask
import fsspec
import h5py
import numpy as np
import oracle
import pandas as pd
import pytest
from audit.pages import drifting
from cli.running import run_line as run
from model.handmade import altered, model_of, write_table

import pdd_stream as ps

ROWS = np.random.default_rng(0).normal(size=(400, 3))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    with chdir(folder):
        write_table("rows.h5", ROWS)
        done = run("condense rows.h5 -o model.h5 -k 4 --theta 1.5 --tolerance 0 -q")
    assert (done.status, done.out) == (0, ""), done.err
    return folder


@pytest.fixture(autouse=True)
def files(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_condense_then_score_agrees_with_brute_force():
    done = run("condense rows.h5 -o m.h5 --k 4 --theta 1.5 --method cpdd --no-prune --json")
    chosen = oracle.cpdd(ROWS, 4, 1.5)
    assert (done.status, done.json["prototypes"], done.json["output"]) == (0, len(chosen), "m.h5")
    assert sorted(ps.load("m.h5").rows) == sorted(chosen)

    write_table("new.h5", 2 * ROWS)
    done = run("score m.h5 new.h5 -o out.h5 --json --memory 64MB --threads 1")
    expected = oracle.scores(2 * ROWS, ROWS[chosen], oracle.kth_distances(ROWS[chosen], ROWS, 4))
    with h5py.File("out.h5") as file:
        np.testing.assert_array_equal(file["score"], expected)
    assert (done.status, done.json["rejected"]) == (0, (expected > 1.5).sum())


def test_every_setting_reaches_the_model():
    line = "-k 5 --theta 2 --rho 0.9 --eta 0.8 --sample-size 30 --tolerance none --no-prune "
    line += "--metric manhattan --scale robust --seed 3 --workdir work"
    found = run(f"condense rows.h5 -o m.h5 {line} --json").json
    expected = {"rho": 0.9, "eta": 0.8, "sample_size": 30, "tolerance": None, "prune": False}
    assert (expected | {"scale": "robust", "seed": 3}).items() <= found["settings"].items()
    assert (found["k"], found["theta"], found["metric"]) == (5, 2, "manhattan")
    assert any(Path("work").iterdir())


@pytest.mark.parametrize(
    ("options", "scale"), [("", "auto"), ("--scale none", None), ("--theta 1", None)]
)
def test_condense_scales_unless_it_is_given_a_distance(options, scale):
    assert run(f"condense rows.h5 -o m.h5 {options} --json").json["settings"]["scale"] == scale


def test_times_are_read_in_the_format_and_zone_given():
    Path("in.csv").write_text("time,a,b,c\n01/02/2026 12:00,0,0,0\n")
    line = "score model.h5 in.csv -o out.parquet --index time --timezone Europe/Berlin"
    for spelling, utc in (("%d/%m", "2026-02-01 11:00Z"), ("%m/%d", "2026-01-02 11:00Z")):
        done = run(f"{line} --time-format '{spelling}/%Y %H:%M'")
        assert done.status == 0, done.err
        assert list(pd.read_parquet("out.parquet").time) == [pd.Timestamp(utc)]


def test_calibration_may_be_a_file():
    write_table("other.h5", np.random.default_rng(1).normal(size=(500, 3)))
    line = "--calibration other.h5 --false-alarm-rate 0.1 --max-prototypes 20"
    found = run(f"condense rows.h5 -o m.h5 {line} --json").json
    assert (found["calibration"]["kind"], found["false_alarm_rate"]) == ("separate", 0.1)
    assert 0 < found["prototypes"] <= 20
    assert "set for 10%" in run("info m.h5").out


def test_reading_options_work_in_every_command():
    frame = pd.DataFrame(ROWS.copy(), columns=["a", "b, c", "junk"])
    frame.insert(0, "id", [f"r{row}" for row in range(400)])
    frame["y"] = np.arange(400) % 3
    frame.loc[0, "a"] = np.nan
    frame.to_csv("in.csv", index=False)
    options = """--columns 'a,"b, c"' --columns junk --exclude junk --index id --where y=0,1"""
    options += " --missing skip --json"
    kept = (frame.y < 2) & frame.a.notna()

    made = run(f"condense in.csv -o m.h5 -k 3 --theta 1 {options}").json
    assert (made["feature_names"], made["n_training"]) == (["a", "b, c"], kept.sum())
    assert run(f"info in.csv {options}").json["feature_names"] == ["a", "b, c"]
    assert run(f"verify m.h5 in.csv {options}").json["ok"]
    assert run(f"score m.h5 in.csv -o out.csv {options}").status == 0
    found = pd.read_csv("out.csv")
    assert (list(found.id), list(found.label != 0)) == (list(frame.id), list(kept))
    assert run(f"export m.h5 in.csv -o export.h5 {options}").status == 0
    with h5py.File("export.h5") as file:
        assert file["weights"][:].sum() == kept.sum()
    assert run(f"report m.h5 in.csv -o report.html {options}").status == 0
    assert "b, c" in Path("report.html").read_text()
    frame.to_csv("new.csv", index=False)
    updated = run(f"update m.h5 new.csv --previous in.csv -o m.h5 {options}").json
    assert (updated["n_rows"], updated["n_training"]) == (800, 2 * kept.sum())


def test_every_path_may_be_a_url():
    store = fsspec.filesystem("memory")
    store.put("rows.h5", "/commands/rows.h5")
    lines = [
        "condense @r*.h5 -o @m.h5 --calibration file://$/other.h5 --false-alarm-rate 0.1",
        "info @rows.h5",
        "verify @m.h5 @rows.h5",
        "score @m.h5 @rows.h5 -o @out.csv --incidents @incidents.csv",
        "score @m.h5 @rows.h5 --incidents @alone.csv --min-run 2",
        "report @m.h5 @rows.h5 -o @page.html",
        "export @m.h5 @rows.h5 -o @export.parquet",
        "coreset @rows.h5 --size 9 -o @small.parquet",
        "deduplicate @small.parquet --weights weight -o @small.parquet",
        "update @m.h5 other.h5 --previous @rows.h5 -o @m.h5",
        "info @m.h5 --json",
    ]
    write_table("other.h5", ROWS[:200] + 0.01)
    for line in lines:
        done = run(line.replace("@", "memory://commands/").replace("$", os.getcwd()))
        assert done.status == 0, (line, done.err)
    assert (done.json["type"], done.json["n_rows"]) == ("model", 600)
    assert len(pd.read_csv("memory://commands/out.csv")) == 400
    assert pd.read_parquet("memory://commands/small.parquet").weight.sum() == 400
    assert b"<dd>rows.h5</dd>" in store.cat("/commands/page.html")
    assert sorted(os.listdir()) == ["model.h5", "other.h5", "rows.h5"]
    store.rm("/commands", recursive=True)


def test_the_boundary_is_accepted_and_alarms_fail_only_on_request():
    model_of([[0.0]], [0.25], 1.0).save("m.h5")
    write_table("new.h5", np.array([[0.0], [9.0], [0.75]]))
    assert run("score m.h5 new.h5 -o out.csv").status == 0
    assert list(pd.read_csv("out.csv").label) == [1, -1, 1]
    assert run("score m.h5 new.h5 -o out.csv --fail-on-alarm --only-rejected").status == 1
    assert list(pd.read_csv("out.csv").position) == [1]
    assert run("score m.h5 new.h5 -o out.csv --fail-on-alarm --min-run 2").status == 0


class Log(io.RawIOBase):
    """A pipe that gives a line at each read, and notes how many lines had been written by then."""

    def __init__(self, lines):
        self.lines, self.written = iter(lines), []

    def readable(self):
        return True

    def readinto(self, buffer):
        self.written.append(sys.stdout.buffer.getvalue().count(b"\n"))
        line = next(self.lines, "").encode()
        buffer[: len(line)] = line
        return len(line)


def pipe_in(monkeypatch, lines):
    log = Log(lines)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(log)))
    return log


def test_each_alarm_from_a_pipe_is_written_before_the_next_row_is_read(monkeypatch):
    lines = ["id,a,b,c\n", "1,0,0,0\n", "2,9,0,0\n", "3,0,0,0\n", "=x,0,0,-9\n"]
    log = pipe_in(monkeypatch, lines)
    model_of(np.zeros((1, 3)), [0.0], 1.0, feature_names=[*"abc"]).save("m.h5")
    done = run("score m.h5 - -o - --index id --only-rejected --fail-on-alarm --json")
    assert (done.status, log.written[3:6]) == (1, [2, 2, 3]), done.err
    found = pd.read_csv(io.StringIO(done.out))
    assert found[["position", "id"]].to_numpy().tolist() == [[1, "2"], [3, "'=x"]]
    assert json.loads(done.err)["rows"] == 4


def test_a_pipe_carries_each_groups_past_and_waits_for_no_row(rng, monkeypatch):
    drifting(rng).to_csv("normal.csv", index=False)
    line = "fit normal.csv -o m.h5 --index time --group pump --conditions load --json"
    assert not run(f"{line} --temporal false").json["temporal"]
    assert run(line).json["temporal"] and ps.load("m.h5").conditions == ["load"]
    assert "recent past" in run("info m.h5").out

    night = drifting(rng, 40, "2026-03-02")
    night.loc[40:, "flow"] = 0.25
    night.to_csv("night.csv", index=False)
    log = pipe_in(monkeypatch, Path("night.csv").read_text().splitlines(keepends=True))
    done = run("score m.h5 - -o - --incidents incidents.csv --once-in 6h")
    assert log.written[2:82] == list(range(2, 82)), done.err
    found = pd.read_csv(io.StringIO(done.out), float_precision="round_trip")
    np.testing.assert_array_equal(found.score, ps.load("m.h5").anomaly_score("night.csv"))
    incidents = pd.read_csv("incidents.csv")
    assert sorted(incidents.group) == ["east", "west"]
    assert incidents.reason.str.startswith("flow stuck").all()


def test_a_pipe_at_either_end_gives_what_files_give(monkeypatch):
    pd.DataFrame(2 * ROWS[:30], columns=[*"abc"]).to_csv("in.csv", index=False)
    lines = Path("in.csv").read_text().splitlines(keepends=True)
    run("score model.h5 in.csv -o right.csv")
    right = Path("right.csv").read_text()
    assert run("score model.h5 in.csv -o -").out == right
    pipe_in(monkeypatch, lines)
    assert run("score model.h5 - -o -").out == right
    pipe_in(monkeypatch, lines)
    assert run("score model.h5 - -o out.csv").status == 0
    assert Path("out.csv").read_text() == right


def test_verify_fails_on_a_shrunken_radius():
    assert run("verify model.h5 rows.h5 -q") == (0, "", "")
    model = ps.load("model.h5")
    altered(model, radii=model.radii / 2).save("bad.h5")
    done = run("verify bad.h5 rows.h5 -q --max-distances inf")
    assert done.status == 1
    assert "radii checked are wrong" in done.out


def test_update_may_replace_its_model():
    write_table("old.h5", np.array([[0.0], [10.0]]))
    write_table("new.h5", np.array([[1.0]]))
    run("condense old.h5 -o m.h5 -k 2 --theta 1")
    assert "may reject training inliers" in run("update m.h5 new.h5 -o partial.h5").out
    assert run("update m.h5 new.h5 --previous old.h5 -o m.h5").status == 0
    assert list(ps.load("m.h5").predict(np.array([[0.0], [10.0], [1.0]]))) == [1, -1, 1]


def test_info_tells_a_model_from_data_and_lists_tables():
    assert run("info model.h5 --json").json["type"] == "model"
    assert run("info rows.h5 --json").json["rows"] == 400
    with h5py.File("rows.h5", "a") as file:
        file["other\x1b[2J"] = np.zeros((7, 2))
    done = run("info rows.h5")
    assert done.status == 0
    assert "(400, 3)" in done.out
    assert "other\\x1b[2J" in done.out


def test_a_usage_error_does_not_repeat_a_password():
    done = run("info model.h5 nosuch://ann:sesame@store/rows.csv")
    assert done.status == 2 and "store/rows.csv" in done.err and "sesame" not in done.err


def test_json_has_no_infinity():
    model_of([[0.0]], [0.0], 1.0, stats={"ratio": np.inf, "mean": np.nan}).save("m.h5")
    assert run("info m.h5 --json").json["stats"] == {"ratio": None, "mean": None}


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_plain_line():
    done = run("condense rows.h5 -o m.h5 -k 4 --theta 0 -q")
    assert done.status == 0
    assert done.err.startswith("warning: ")
    assert done.err.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("condense gone.h5 -o out.h5", "gone.h5 does not exist"),
        ("condense rows.h5 -o out.h5 --dataset Y", "'Y'"),
        ("condense nan.h5 -o out.h5 --theta 1", "row 399"),
        ("condense rows.h5 -o out.h5 --theta 1 -k 401", "400"),
        ("condense rows.h5 -o out.h5 --theta 1 --rho 2", "rho"),
        ("condense rows.h5 -o out.h5 --theta nan", "theta"),
        ("condense rows.h5 -o out.h5 --theta 1 --false-alarm-rate 0.1", "theta"),
        ("condense rows.h5 -o out.h5 --tolerance some", "--tolerance"),
        ("condense rows.h5 -o out.h5 --memory lots", "memory"),
        ("condense rows.h5 -o out.h5 --memory 1KB", "at least"),
        ("condense rows.h5 -o out.h5 --thetta 1", "--theta"),
        ("condense rows.h5", "--output"),
        ("condense nan.h5 -o nan.h5", "also an input"),
        ("condense rows.h5 -o nan.h5 --calibration nan.h5", "also an input"),
        ("condense nan.h5 -o nowhere/out.h5", "nowhere"),
        ("condense nan.h5 -o .", "folder"),
        ("condense nan.h5 -o pipe", "ordinary file"),
        # The bad row would be named instead, if these were refused only after the work.
        ("condense nan.h5 -o small.parquet", "small.parquet"),
        ("condense nan.h5 -o nosuch://bucket/out.h5", "URL"),
        ("fit rows.h5 -o small.csv --memory 1KB", "small.csv"),
        ("update model.h5 nan.h5 -o small.npy", "small.npy"),
        ("export model.h5 nan.h5 -o small.npy", "small.npy"),
        ("condense rows.h5 -o out.h5 --workdir nosuch://bucket/work", "URL"),
        ("score model.h5 rows.h5 -o nosuch://bucket/out.csv", "URL"),
        ("score nosuch://bucket/model.h5 rows.h5 -o out.csv", "URL"),
        ("score model.h5 nan.h5 -o out.h5", "row 399"),
        ("score model.h5 wide.h5 -o out.csv", "5 columns"),
        ("score model.h5 rows.h5 -o out.xlsx", ".parquet"),
        ("score model.h5 rows.h5 -o model.h5", "also an input"),
        ("score model.h5 'r*.h5' -o ./rows.h5", "also an input"),
        ("score cut.h5 rows.h5 -o out.h5", "damaged"),
        ("score rows.h5 model.h5 -o out.h5", "not a pdd-stream model"),
        ("score model.h5 rows.h5 -o out.h5 --min-run 0", "--min-run"),
        ("export model.h5 rows.h5 -o model.h5", "also an input"),
        ("report model.h5 -o model.h5", "also an input"),
        ("update model.h5 nan.h5 --previous rows.h5 -o rows.h5", "also an input"),
        ("score model.h5 rows.h5 - -o out.csv", "alone"),
        ("fit - -o out.h5", "MODEL"),
        ("report model.h5 -o -", "pipe"),
        ("info cut.h5", "cut.h5"),
        ("nightly gone.toml", "gone.toml"),
        ("condence", "condence"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(line, cause):
    write_table("nan.h5", np.vstack([ROWS[:-1], [0, np.nan, 0]]))
    write_table("wide.h5", np.zeros((4, 5)))
    Path("cut.h5").write_bytes(Path("model.h5").read_bytes()[:1500])
    os.mkfifo("pipe")

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().iterdir()}

    before = contents()
    done = run(f"{line} --quiet")
    assert (done.status, done.out) == (2, "")
    assert done.err.startswith("error: ")
    assert done.err.count("\n") == 1
    assert cause in done.err
    assert contents() == before


def test_a_scheduler_gives_the_local_model():
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with LocalCluster(n_workers=1, processes=False, **options) as cluster:
        line = f"-k 4 --theta 1.5 --tolerance 0 --scheduler {cluster.scheduler_address}"
        assert run(f"condense rows.h5 -o m.h5 {line} --workdir work").status == 0
    assert list(ps.load("m.h5").rows) == list(ps.load("model.h5").rows)


def test_a_scheduler_that_does_not_answer_is_bad_input():
    with socket.socket() as silent, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        done = run(f"condense rows.h5 -o m.h5 --scheduler {address}")
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert f"No dask scheduler answers at '{address}'" in done.err


def test_compile_names_the_folder_of_the_cache(monkeypatch):
    # Compiling everything would take minutes.
    monkeypatch.setattr("pdd_stream._compile.compile_kernels", lambda progress: Path("kernels"))
    assert run("compile --json").json["cache"] == "kernels" and "kernels" in run("compile").out


def test_the_demo_detects_anomalies_at_about_the_rate_it_asks_for():
    found = run("demo --json").json
    assert (found["normal_rows"], found["anomalous_rows"]) == (11_478, 3_022)
    assert 0 < found["prototypes"] < found["training_rows"] / 10
    assert found["false_alarms"] < 0.02 * found["normal_rows"]
    assert found["detections"] > 0.7 * found["anomalous_rows"]
