import re

import machines
import numpy as np
import pandas as pd
import peak
import pytest
from audit.pages import ODD, cells, drifting, no_figures, page_of, text_of
from machines import MODEL, SENSORS, fleet, opened, scored

import pdd_stream as ps
from pdd_stream.audit.axis import DAY, HOUR, Axis, format_index
from pdd_stream.tables import as_table

pytestmark = [pytest.mark.filterwarnings("error::RuntimeWarning"), no_figures]


def test_the_page_opens_with_the_incidents_and_each_has_one_highest_row(rng, tmp_path):
    frame = fleet(rng, machines=[ODD, "b", "c"])
    page, right = (
        page_of(tmp_path, opened(frame), gap="5min"),
        machines.incidents(scored(frame), "5min"),
    )
    assert re.search("<h1>(.*?)</h1>", page)[1].startswith(f"{len(right)} incidents")
    assert [
        [cell.removesuffix("  ongoing") for cell in row[1:6]] for row in cells(page, "incidents")
    ] == [
        [group, f"{start:%Y-%m-%d %H:%M}", f"{end:%Y-%m-%d %H:%M}", str(rows), f"{top:.2f}×"]
        for group, start, end, rows, top in right[:8]
    ]
    highest = cells(page, "worst")
    assert len(highest) == 20
    for row, (group, start, end, _, _) in zip(highest, right, strict=False):
        assert row[0].endswith(group) and start <= pd.Timestamp(row[1]) <= end
    assert page.count('class="lane timeline"') == 3 and "<i " not in page and "<script" not in page
    assert set(re.findall(r'(?:src|href)="(\w*)', page)) == {"data"}
    assert page_of(tmp_path, opened(frame, chunk=50), gap="5min") == page


def test_timelines_and_traces_show_what_happened(tmp_path):
    frame = pd.DataFrame(0.0, range(241), SENSORS)
    frame["time"] = pd.date_range("2026-03-01", periods=241, freq="min", tz="UTC")
    frame.loc[[100, 101, 102], "flow"] = [5, 10, 5]
    page = page_of(tmp_path, opened(frame.drop(range(180, 210)), group=None))
    paths = dict(re.findall(r'<path class="(\w+)" d="(.*?)"', page))
    assert paths["rows"] == "M0 12v-12H180V12zM210 12v-12H240V12z"
    assert paths["level3"] == "M100 12v-12H103V12z"
    seen, expected = (re.findall(r" ([\d.]+)", paths[name]) for name in ("seen", "expected"))
    assert [height for height in seen if height != "95.0"] == ["50.0", "5.0", "50.0"]
    assert set(expected) == {"95.0"}
    assert "2026-03-01 00:00 to 2026-03-01 04:00 UTC" in page and "01:40 for 2 min" in page


def calm(machines):
    times = pd.date_range("2026-03-01", periods=241, freq="min")
    rows = pd.MultiIndex.from_product([times, range(machines)], names=["time", "machine"])
    frame = rows.to_frame(index=False).assign(**dict.fromkeys(SENSORS, 0.0))
    return frame, frame.index // machines


def test_a_large_fleet_shows_who_fell_silent_and_what_struck_many_at_once(tmp_path):
    frame, minute = calm(40)
    frame.loc[(minute == 60) & (frame.machine < 20), "heat"] = 3
    frame.loc[(minute > 235) & (frame.machine == 5), "flow"] = 10
    holiday, dead = (minute > 100) & (minute < 150), (frame.machine == 33) & (minute >= 180)
    page = page_of(tmp_path, opened(frame[~holiday & ~dead]))
    assert text_of(page, "silent") == "Silent for part of the time: 33 (25%)."
    assert "1 severe" in page and "20 are a single alarm" in page
    assert "up to 20 in an incident at once" in page
    assert ["ongoing" in row[3] for row in cells(page, "incidents")] == [True] + [False] * 7


@pytest.mark.parametrize("per_row", [1, 0.25])
def test_an_index_of_numbers_has_the_timelines_and_traces_that_times_have(tmp_path, per_row):
    frame, minute = calm(2)
    frame.loc[minute.isin([100, 101, 102]) & (frame.machine == 1), "flow"] = [5, 10, 5]
    frame = frame[(minute < 180) | (minute >= 210)]
    cycles = frame.assign(cycle=frame.index // 2 * per_row)
    timed, counted = (
        page_of(tmp_path, opened(frame)),
        page_of(tmp_path, opened(cycles, index="cycle")),
    )
    paths = re.findall(r"<path .*?>", counted)
    assert len(paths) == 6 and paths == re.findall(r"<path .*?>", timed)
    assert cells(counted, "incidents")[0][1:4] == ["1", f"{100 * per_row:g}", f"{102 * per_row:g}"]
    assert f"cycle</bdi> 0 to {240 * per_row:g}<" in counted
    assert f'left: 83.33%">{200 * per_row:g}<' in counted


def test_numbers_in_no_order_are_ids_and_make_no_incidents(rng, tmp_path):
    frame = fleet(rng).assign(customer=rng.permutation(600))
    page = page_of(tmp_path, opened(frame, index="customer"))
    assert "<h1>Model report" in page and "timeline" not in page.partition("</style>")[2]


def test_the_incidents_given_are_listed_in_place_of_those_found(tmp_path):
    frame, minute = calm(1)
    frame["time"] = frame.time.dt.tz_localize("UTC")
    frame.loc[(minute >= 110) & (minute < 130), "heat"] = 4.0
    known = MODEL.incidents(opened(frame))
    page = page_of(tmp_path, opened(frame[120:]), incidents=known)
    assert cells(page, "incidents")[0][2:5] == ["2026-03-01 01:50", "2026-03-01 02:09", "20"]
    assert "1 severe" in page and [row[1] for row in cells(page, "worst")] == ["2026-03-01 02:00"]


def test_a_clock_that_was_reset_does_not_squash_the_night(tmp_path):
    frame, _ = calm(1)
    frame.loc[7, ["time", "heat"]] = pd.Timestamp("1970-01-01"), 9
    page = page_of(tmp_path, opened(frame))
    assert "2026-03-01 00:00 to 2026-03-01 04:00" in page and "Not drawn: 1 row " in page
    assert cells(page, "incidents")[0][2] == "1970-01-01 00:00"


def test_a_quiet_night_and_one_without_times_or_rows(tmp_path):
    frame = pd.DataFrame(np.eye(3), columns=SENSORS).assign(machine=[1, 2, 2])
    frame["time"] = pd.to_datetime(["2026-03-01", None, "2026-03-01"])
    page = page_of(tmp_path, opened(frame))
    assert "<h1>No incidents" in page and len(cells(page, "worst")) == 3
    assert (
        cells(page_of(tmp_path, opened(frame[1:2].assign(heat=9))), "incidents")[0][2] == "no time"
    )
    assert "no usable rows" in page_of(tmp_path, opened(frame[:0]))
    assert "<h1>No incidents" in page_of(tmp_path, np.eye(3)[:1] * 9, min_run=2)


def test_incidents_say_in_words_what_is_wrong_and_what_was_expected(rng, tmp_path):
    model = ps.fit(ps.open_table(drifting(rng), index="time", group="pump"), conditions="load")
    night = drifting(rng, 300, "2026-03-02")
    minute, east = night.index // 2, night.pump == "east"
    night.loc[east & (minute >= 100) & (minute < 130), "heat"] += 20
    night.loc[~east & (minute >= 240), "flow"] = 0.25
    page = page_of(tmp_path, night, model, min_rows=5, once_in="6h")
    listed = {row[1]: row for row in reversed(cells(page, "incidents"))}
    hot = re.match(r"heat +too high : ([\d.]+), expected ([\d.]+)", listed["east"][-1])
    assert float(hot[1]) - float(hot[2]) == pytest.approx(20, abs=2)
    assert re.match(r"flow +stuck : 0.25,", listed["west"][-1])
    assert ["ongoing" in listed[pump][3] for pump in ("east", "west")] == [False, True]
    assert "once in 6h" in page and "judged given <b><bdi>load" in page
    outside = model.explain(night).outside_conditions.sum()
    assert outside and text_of(page, "outside").startswith(f"In {outside} of the rows")


def test_a_fitted_model_with_gaps_categories_and_rolling(rng, tmp_path):
    frame = fleet(rng, 900).assign(mode="auto").drop(columns="fault")
    model = ps.fit(ps.open_table(frame, index="time", group="machine"), per_group=True, rolling=3)
    frame.loc[400, "mode"], frame.loc[700, "heat"] = "<manual>", 60
    assert text_of(page_of(tmp_path, frame[frame.machine != "b"], model), "unheard").endswith(" b.")
    page = page_of(tmp_path, frame, model)
    assert {row[-1].split()[0] for row in cells(page, "incidents")[:2]} == {"mode", "heat"}
    assert "mode=&lt;manual&gt;" in page and "No number is to blame" in page


@pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")
@pytest.mark.parametrize("verb", [ps.fit, ps.condense])
@pytest.mark.parametrize("width", [1, 2, 3])
def test_rows_that_cannot_be_measured_are_listed_but_not_drawn(rng, tmp_path, verb, width):
    frame, _ = calm(1)
    frame[SENSORS] = rng.normal(size=(len(frame), 3))
    options = {"index": "time", "columns": SENSORS[:width]}
    model = verb(ps.open_table(frame, **options), false_alarm_rate=0.05)
    frame.loc[[50, 150], "heat"] = np.inf, 1e200
    page = page_of(tmp_path, as_table(frame, bad_rows="keep", **options), model)
    assert [(row[0], row[2]) for row in cells(page, "worst")[:2]] == [
        ("row 50", "inf"),
        ("row 150", "inf"),
    ]


def test_times_as_people_write_them():
    time = np.datetime64("2026-03-01T14:05:07.250000000")
    assert (format_index(time), format_index(time, True)) == (
        "2026-03-01 14:05:07",
        "2026-03-01 14:05:07.250",
    )
    assert format_index(np.datetime64("2026-03-01", "ns")) == "2026-03-01 00:00"
    assert format_index(np.timedelta64(3725, "s")) == "1 h 2 min 5 s"
    ticks = Axis(DAY - 6 * HOUR, DAY + 6 * HOUR, "M").make_ticks(4)
    assert ticks == [(0, "18:00"), (0.5, "1970-01-02"), (1, "06:00")]


@pytest.mark.slow
def test_thousands_of_machines_make_a_bounded_page_in_bounded_memory(rng, tmp_path):
    frame, path = fleet(rng, 300_000, np.arange(5000)), tmp_path / "report.html"
    frame[:500].to_parquet(tmp_path / "few.parquet")
    frame.to_parquet(tmp_path / "all.parquet")
    job = "ps.write_report(model, path, ps.open_table(data, **options), memory=memory)"
    options = {"index": "time", "group": "machine", "missing": "skip", "columns": SENSORS}
    names = {"model": MODEL, "path": path, "options": options, "data": tmp_path / "all.parquet"}
    peak.within(100 * 10**6, job, {"data": tmp_path / "few.parquet"}, **names)
    assert path.read_text("utf-8").count('class="lane timeline"') == 1000
    assert path.stat().st_size < 1.5e6
