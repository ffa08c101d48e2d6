import json
from datetime import timedelta

import machines
import numpy as np
import pandas as pd
import peak
import pytest
from cli.running import run
from machines import MODEL, SENSORS, fleet, opened, scored
from model.handmade import model_of

import pdd_stream as ps

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

HEADER = ["start", "end", "rows", "peak", "columns", "ongoing", "reason", "values", "expected"]


def facts(incidents):
    return [(item.group, item.start, item.end, item.rows, item.peak) for item in incidents]


@pytest.mark.filterwarnings("ignore:The rows are not in time order")
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("gap", [0, 1, 4, "0s", "6min"])
def test_incidents_are_those_of_pandas_in_any_chunks(rng, gap, shuffled):
    frame = fleet(rng, 200)
    frame = frame.sample(frac=1, random_state=0) if shuffled else frame
    found = MODEL.incidents(opened(frame), gap)
    assert facts(found) == machines.incidents(scored(frame), gap)
    assert MODEL.incidents(opened(frame, chunk=7), gap) == found


def test_the_default_gap_min_rows_and_other_spellings(rng):
    frame = fleet(rng, 300)
    table, rows = opened(frame), scored(frame)
    assert facts(MODEL.incidents(table, min_rows=3)) == machines.incidents(rows, 5, 3)
    assert MODEL.incidents(table, "2") == MODEL.incidents(table, 2)
    right = MODEL.incidents(table, "3min")
    for gap in (
        "180 s",
        "0.05H",
        timedelta(minutes=3),
        pd.Timedelta("3min"),
        np.timedelta64(3, "m"),
    ):
        assert MODEL.incidents(table, gap) == right


@pytest.mark.parametrize("gap", ["soon", "30m", "-5min", -1, 1.5, True, np.timedelta64(1, "M")])
def test_a_gap_that_is_unclear(rng, gap):
    with pytest.raises(ps.InputError, match="gap"):
        MODEL.incidents(opened(fleet(rng, 9)), gap)


@pytest.mark.parametrize(
    ("index", "cause"), [(None, "no index"), ("fault", "'fault' is not a time")]
)
def test_a_gap_in_time_needs_times(rng, index, cause):
    with pytest.raises(ps.InputError, match=cause):
        MODEL.incidents(opened(fleet(rng, 9), index=index), "30min")


def test_positions_blame_and_a_threshold_of_zero():
    rows = np.zeros((30, 3))
    rows[4:7], rows[20] = [[0, 9, 4], [0.1, 9, 4], [0, 0, 3]], [5, 0, 0]
    first, second = MODEL.incidents(rows)
    assert (first.group, first.start, first.end, first.peak_position) == (None, 4, 6, 5)
    assert (first.columns, second.columns, second.peak) == (["flow", "noise"], ["heat"], 2)
    exact = model_of(np.zeros((1, 3)), [0.0], 0.0)
    assert [(item.start, item.peak) for item in exact.incidents(rows)] == [
        (4, np.inf),
        (20, np.inf),
    ]
    (everything,) = model_of(rows[:0], [], 1.0).incidents(rows)
    assert (everything.rows, everything.columns) == (30, [])
    assert MODEL.incidents(rows[:0]) == MODEL.incidents(rows[:4]) == []


def test_zoned_and_blank_times(tmp_path):
    times = pd.to_datetime(["2026-03-01 12:00", None, "2026-03-01 12:01", None])
    frame = pd.DataFrame([[9, 0, 0], [8, 0, 0], [9, 0, 0], [7, 0, 0]], columns=SENSORS)
    table = opened(frame.assign(time=times.tz_localize("Asia/Tokyo")), group=None)
    timed, *blank = MODEL.incidents(table, "5min")
    assert (timed.start.isoformat(), timed.rows) == ("2026-03-01T03:00:00+00:00", 2)
    assert [np.isnat(item.start) for item in blank] == [True, True]
    (joined,) = MODEL.incidents(table)
    assert (joined.start, joined.end, joined.rows) == (timed.start, timed.end, 4)
    ps.write_scores(MODEL, table, tmp_path / "s.h5", incidents=tmp_path / "i.parquet", gap="5min")
    written = pd.read_parquet(tmp_path / "i.parquet")
    assert written.end[0] == timed.end and written.end.isna().tolist() == [False, True, True]


def test_each_image_is_one_incident():
    maps = np.zeros((4, 3, 6, 6))
    maps[1, 0, 0, 0], maps[1, 0, 5, 5], maps[2, 2, 0, 0] = 4, 5, 9
    model = model_of(np.zeros((1, 3)), [0.0], 1.0)
    found = model.incidents(ps.open_table(maps, channel_axis=1))
    assert [(item.group, item.rows, item.peak) for item in found] == [(2, 1, 9), (1, 2, 5)]


def test_a_fitted_model_names_plain_columns_and_the_pooled_detector(rng):
    frame = fleet(rng, 900, ["a", "b"]).dropna().assign(mode="auto").drop(columns="fault")
    model = ps.fit(ps.open_table(frame, index="time", group="machine"), per_group=True)
    night = frame[:2].assign(machine=["a", "new"], mode=["manual", "auto"], heat=[0, 50])
    with pytest.warns(ps.DataWarning, match="pooled"):
        found = {item.group: (item.columns[0], item.pooled) for item in model.incidents(night)}
    assert found == {"a": ("mode", False), "new": ("heat", True)}


@pytest.mark.parametrize("name", ["incidents.csv", "incidents.parquet"])
def test_the_command_joins_alarms_across_files(rng, tmp_path, name):
    frame, output = fleet(rng, machines=["=1+1", "b"]), tmp_path / name
    MODEL.save(tmp_path / "model.h5")
    frame[:250].to_csv(tmp_path / "day1.csv", index=False)
    frame[250:].to_csv(tmp_path / "day2.csv", index=False)
    options = "--index time --group machine --missing skip --exclude fault --json"
    options += " --gap 10min --min-rows 3 --min-run 2"
    files = (tmp_path / "model.h5", tmp_path / "day*.csv", "-o", tmp_path / "scores.h5")
    done = run("score", *files, "--incidents", output, *options.split())

    rows = scored(frame)
    runs = [item.index for item in machines.spells(rows, rows.alarm, 1) if len(item) >= 2]
    right = machines.incidents(rows.assign(alarm=rows.index.isin(np.concatenate(runs))), "10min", 3)
    if name.endswith("csv"):
        written = pd.read_csv(output, parse_dates=["start", "end"], float_precision="round_trip")
        right = [(group.replace("=", "'="), *rest) for group, *rest in right]
    else:
        written = pd.read_parquet(output)
    assert list(written) == ["group", *HEADER]
    assert facts(written.itertuples()) == right
    assert done.json["incidents"] == len(right) > 2
    alone = tmp_path / f"alone-{name}"
    assert run("score", *files[:2], "--incidents", alone, *options.split()).status == 0
    assert alone.read_bytes() == output.read_bytes()
    assert run("score", *files[:2]).status == 2


@pytest.mark.parametrize("time", ["2026-03-01 12:00:05", "2026-03-01 12:00:05.250"])
def test_times_in_csv_have_decimals_only_where_they_need_them(tmp_path, time):
    frame = pd.DataFrame([[9, 0, 0]], columns=SENSORS).assign(time=[np.datetime64(time, "ms")])
    path = tmp_path / "i.csv"
    ps.write_scores(MODEL, opened(frame, group=None), tmp_path / "s.h5", incidents=path)
    assert path.read_text().splitlines()[1].split(",")[0].rstrip("0") == time.rstrip("0")


@pytest.mark.filterwarnings("error::pdd_stream.DataWarning")
def test_whatever_counts_rows_warns_if_they_are_shuffled(rng, tmp_path):
    frame, path = fleet(rng, 150).fillna(0), tmp_path / "s.h5"
    for what, call in [
        ("a gap in rows", MODEL.incidents),
        ("a gap in rows", lambda table: ps.evaluate(MODEL, table)),
        ("min_run", lambda table: ps.write_scores(MODEL, table, path, min_run=2)),
    ]:
        call(opened(pd.concat([frame[75:], frame[:75]])[::-1]))
        with pytest.warns(ps.DataWarning, match=f"not in time order, but {what}"):
            call(opened(frame.sample(frac=1, random_state=0)))


def test_no_incidents_leave_a_header_and_failures_leave_nothing(tmp_path):
    rows, scores, incidents = np.zeros((5, 3)), tmp_path / "s.csv", tmp_path / "i.csv"
    for data, options, message in [
        (rows, {"incidents": scores}, "both"),
        (rows, {"incidents": tmp_path / "i.h5"}, "CSV or Parquet"),
        (rows, {"gap": 3}, "name a file"),
        (iter([rows + 9, rows * np.nan]), {"incidents": incidents}, "NaN"),
    ]:
        with pytest.raises(ps.InputError, match=message):
            ps.write_scores(MODEL, data, scores, **options)
    assert not list(tmp_path.iterdir())
    assert ps.write_scores(MODEL, rows, scores, incidents=incidents).incidents == 0
    assert incidents.read_text() == ",".join(f'"{name}"' for name in HEADER) + "\n"


@pytest.mark.slow
def test_many_incidents_stay_within_memory(tmp_path):
    rows = np.zeros((360_000, 3), np.float32)
    rows[::2] = np.random.default_rng(0).uniform(3, 9, (180_000, 3))
    job = "result = ps.write_scores(model, rows, scores, incidents=path, gap=1, memory=memory)"
    names = {"model": MODEL, "scores": tmp_path / "s.h5", "path": tmp_path / "i.csv"}
    assert peak.within(55 * 10**6, job, {"rows": rows[:9], "memory": "1GB"}, rows=rows, **names)
    peaks = pd.read_csv(tmp_path / "i.csv").peak
    assert len(peaks) == 180_000 and peaks.is_monotonic_decreasing


@pytest.mark.filterwarnings("ignore:.*too few to know")
def test_the_files_of_a_temporal_model_say_what_is_wrong(tmp_path, rng):
    frame = pd.DataFrame(rng.normal(size=(2600, 2)), columns=["heat", "flow"])
    frame.loc[2500:, "flow"] = 0.25
    model, new = ps.fit(frame[:2000], temporal=True), frame[2000:]
    scores, path = tmp_path / "scores.parquet", tmp_path / "incidents.csv"
    ps.write_scores(model, new, scores, incidents=path, once_in=100_000)
    found = pd.read_csv(path)
    assert len(found) == len(model.incidents(new, once_in=100_000)) < len(model.incidents(new))
    assert found.ongoing[0] and found.reason[0].startswith("flow stuck")
    assert json.loads(found["values"][0])["flow"] == 0.25
    assert "flow" in json.loads(found.expected[0])
    whole = pd.read_parquet(scores)
    assert whole[["reason_1", "symptom_1"]].iloc[-1].tolist() == ["flow", "stuck"]

    monitor = model.monitor()
    for part in new[:550], new[550:]:
        ps.write_scores(model, part, scores, monitor=monitor)
    assert pd.read_parquet(scores).score.tolist() == whole.score[550:].tolist()
