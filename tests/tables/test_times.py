"""Times in the index keep their instant, however they are spelt and whatever the clocks did."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import pdd_stream as ps

pytestmark = pytest.mark.filterwarnings("error::pdd_stream.DataWarning")

BERLIN = "Europe/Berlin"
FORTNIGHT = pd.date_range("2026-03-14", periods=14 * 24, freq="h")
# The clocks in Berlin are set back at 03:00 on this day.
AUTUMN = pd.date_range("2026-10-24 22:00", "2026-10-25 07:00", freq="20min", tz=BERLIN)


def frame_with(times, **others):
    return pd.DataFrame({"time": times, "a": np.arange(len(times), dtype=float), **others})


def times_of(source, **options):
    blocks = ps.open_table(source, index="time", **options).blocks(7)
    return np.concatenate([block.index for block in blocks])


def assert_times(found, expected):
    assert found.dtype.kind == "M"
    assert_array_equal(found, (expected.tz_convert(None) if expected.tz else expected).to_numpy())


@pytest.fixture
def csv(tmp_path):
    def write(times, name="a.csv", **others):
        frame_with(times, **others).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2024-01-05 10:00:00.123456789", "2024-01-05T10:00:00.123456789"),
        ("2024-01-05T10:00:00+02:00", "2024-01-05T08:00"),
        ("22/12/2015 12:00:01 AM", "2015-12-22T00:00:01"),
        ("Sep 5, 1999 12:30 pm", "1999-09-05T12:30"),
        ("2024-02-29 24:00", "2024-03-01"),
        ("31.12.2024 24:00:00", "2025-01-01"),
        ("2024-07-01 12:00:00,5 CEST", "2024-07-01T10:00:00.5"),
        ("Sat, 14 Mar 2026 10:00:00 GMT+1", "2026-03-14T09:00"),
        ("14/Mar/2026:10:00:00 -0330", "2026-03-14T13:30"),
        ("20260314T101500Z", "2026-03-14T10:15"),
    ],
)
def test_spellings(csv, cell, expected):
    assert times_of(csv([cell]))[0] == np.datetime64(expected)


@pytest.mark.parametrize("date", ["%y/%m/%d", "%y.%m.%d", "%y-%m-%d", "%d/%m/%y", "%m/%d/%Y"])
@pytest.mark.parametrize("start", ["2026-03-01", "2026-03-14"])
def test_consecutive_days_tell_the_order_of_a_date(csv, tmp_path, date, start):
    times = pd.date_range(start, periods=72, freq="h")
    assert_times(times_of(csv(times.strftime(f"{date} %H:%M"))), times)
    for day in range(3):
        csv(times[24 * day : 24 * day + 24].strftime(f"{date} %H:%M"), f"day{day}.csv")
    assert_times(times_of(tmp_path / "day*.csv"), times)


def test_a_year_that_could_be_first_or_last_needs_time_format(csv):
    path = csv(FORTNIGHT[:24].strftime("%y/%m/%d %H:%M"))
    with pytest.raises(ps.InputError, match="first or last; set time_format"):
        times_of(path)
    assert_times(times_of(path, time_format="%y/%m/%d %H:%M"), FORTNIGHT[:24])
    with pytest.raises(ps.InputError, match="do not fit"):
        times_of(path, time_format="%Y-%m-%d")
    with pytest.warns(ps.DataWarning, match="year was taken to come last"):
        found = times_of(csv(["13/1/24 9:05:01.000000007"]))
    assert found[0] == np.datetime64("2024-01-13T09:05:01.000000007")


def test_monthly_dates_are_not_taken_for_daily_ones(csv):
    months = pd.date_range("2024-01-01", periods=12, freq="MS")
    path = csv(months.strftime("%d/%m/%Y"))
    with pytest.warns(ps.DataWarning, match="day could be the month; set time_format"):
        assert times_of(path)[1] == "01/02/2024"
    assert_times(times_of(path, time_format="%d/%m/%Y"), months)


@pytest.mark.parametrize(
    "spelling", ["%Y%m%d%H%M", "%Y年%m月%d日 %H時", "%Y-%j %H", "%I%p %b %d %y"]
)
def test_time_format_serves_every_format(csv, spelling):
    texts = FORTNIGHT.strftime(spelling)
    for source in csv(texts), frame_with(texts):
        assert_times(times_of(source, time_format=spelling), FORTNIGHT)


def test_seconds_since_1970_are_times_on_request():
    seconds = FORTNIGHT.to_numpy("M8[s]").astype(int)
    assert_times(times_of(frame_with(seconds), time_format="%s"), FORTNIGHT)


def test_a_cell_that_is_no_time_is_named(csv):
    texts = [*FORTNIGHT.strftime("%Y-%m-%d %H:%M"), "2026-02-30 00:00"]
    with pytest.warns(ps.DataWarning, match="kept as text, since '2026-02-30 00:00'"):
        assert times_of(csv(texts)).tolist() == texts
    with pytest.raises(ps.InputError, match="'2026-02-30 00:00' in row 336"):
        times_of(csv(texts), time_format="%Y-%m-%d %H:%M")


def test_an_abbreviation_is_read_only_where_it_names_one_zone(csv):
    for zone, start in (BERLIN, "2026-10-24"), ("America/Chicago", "2026-03-05"):
        times = pd.date_range(start, periods=99, freq="h", tz=zone)
        assert_times(times_of(csv(times.strftime("%Y-%m-%d %H:%M %Z"))), times)
    times = FORTNIGHT.tz_localize("Asia/Shanghai")
    path = csv(times.strftime("%Y-%m-%d %H:%M %Z"))
    with pytest.warns(ps.DataWarning, match="CST does not name one zone; set timezone"):
        assert times_of(path).dtype.kind == "U"
    assert_times(times_of(path, timezone="Asia/Shanghai"), times)


@pytest.mark.parametrize("kind", ["csv", "frames", "iterator", "one column"])
def test_local_times_beside_zoned_ones_need_timezone(csv, kind):
    times = FORTNIGHT.tz_localize("Asia/Tokyo")
    halves = times[:100], times[100:].tz_localize(None)

    def source():
        if kind == "csv":
            return [csv(halves[0]), csv(halves[1], "b.csv")]
        if kind == "one column":
            return csv([*halves[0].astype(str), *halves[1].astype(str)])
        frames = list(map(frame_with, halves))
        return frames if kind == "frames" else iter(frames)

    with pytest.raises(ps.InputError, match="set timezone"):
        times_of(source())
    assert_times(times_of(source(), timezone="Asia/Tokyo"), times)


@pytest.mark.parametrize("times", [AUTUMN, AUTUMN[::3], AUTUMN[::-1], AUTUMN.repeat(3)])
@pytest.mark.parametrize("kind", ["csv", "frame", "shards"])
def test_the_order_of_rows_tells_which_repeated_hour_is_meant(csv, kind, times):
    frame = frame_with(times.tz_localize(None))
    middle = len(times) // 2
    sources = {"csv": csv(frame.time), "frame": frame, "shards": [frame[:middle], frame[middle:]]}
    assert_times(times_of(sources[kind], timezone=BERLIN), times)


def test_a_stream_remembers_that_the_clock_was_set_back():
    rows = frame_with(AUTUMN.tz_localize(None))
    chunks = (rows[start : start + 2] for start in range(0, len(rows), 2))
    assert_times(times_of(chunks, timezone=BERLIN), AUTUMN)


def test_each_machine_passes_through_the_repeated_hour_by_itself():
    times = AUTUMN.append(AUTUMN + pd.Timedelta("7min")).sort_values()
    frame = frame_with(times.tz_localize(None), pump=["p", "q"] * len(AUTUMN))
    for rows in frame, frame.sort_values("pump", kind="stable"):
        assert_times(times_of(rows, group="pump", timezone=BERLIN), times[rows.index])


def test_a_repeated_hour_that_shows_once_is_the_first_with_a_warning():
    with pytest.warns(ps.DataWarning, match="02:00:00 twice"):
        found = times_of(frame_with(AUTUMN[:15].tz_localize(None)), timezone=BERLIN)
    assert_times(found, AUTUMN[:15])


def test_a_time_that_the_clocks_skipped_is_refused():
    spring = pd.date_range("2026-03-29", periods=9, freq="30min", tz=BERLIN)
    assert_times(times_of(frame_with(spring.tz_localize(None)), timezone=BERLIN), spring)
    with pytest.raises(ps.InputError, match=r"02:30.* in row 0 .* skipped; check timezone"):
        times_of(frame_with(["2026-03-29 02:30"]), timezone=BERLIN)


def test_where_reads_its_times_in_the_same_zone(csv):
    path = csv(FORTNIGHT.strftime("%d.%m.%Y %H:%M"))
    for wanted in "2026-03-14 02:00", "14.03.2026 02:00", "2026-03-14T01:00Z":
        table = ps.open_table(path, index="time", timezone=BERLIN, where={"time": wanted})
        assert np.flatnonzero(next(table.blocks()).usable).tolist() == [2]


@pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")
def test_a_saved_model_remembers_the_format_and_the_zone(csv, tmp_path, rng):
    spelling = "%y/%m/%d %H:%M"
    path = csv(FORTNIGHT.strftime(spelling), a=rng.normal(size=len(FORTNIGHT)))
    table = ps.open_table(path, index="time", time_format=spelling, timezone=BERLIN)
    ps.fit(table).save(tmp_path / "model.h5")
    (chunk,) = ps.load(tmp_path / "model.h5").iter_scores(csv(["26/04/05 12:00"], "today.csv"))
    assert chunk.index[0] == np.datetime64("2026-04-05T10:00")
