"""Ranges in `where`, against the same comparisons in pandas."""

import datetime

import numpy as np
import pandas as pd
import pytest
from saving import read

import pdd_stream as ps


def kept(source, wanted, **options):
    return np.flatnonzero(read(ps.open_table(source, where={"y": wanted}, **options))[1]).tolist()


def frame_with(column):
    return pd.DataFrame({"x": np.arange(len(column), dtype=float), "y": column})


DAYS = pd.to_datetime(["2026-01-31 23:59:59", "2026-02-01 00:00:00", None])


@pytest.mark.parametrize(
    ("column", "wanted", "rows"),
    [
        ([1, 2, 3], slice(1, 3), [0, 1]),
        ([1, 2, 3], slice(None), [0, 1, 2]),
        ([1, 2, 3], {">": "1.5", "<=": 2.5}, [1]),
        ([1, 2, 3], {">=": 2, "=": [1, 3]}, [2]),
        (np.array([0, 200, 255], "u1"), slice(-5, 1000), [0, 1, 2]),
        ([2**60, 2**60 + 1, 0], {">": str(2**60), "<": np.inf}, [1]),
        (np.array([0.1, 0.2, np.nan], "f4"), {"<=": 0.1, ">": -1e300}, [0]),
        (pd.array([0, None, 1], "Int64"), slice(None, 5), [0, 2]),
        (DAYS, slice("2026-01-01", "2026-02-01"), [0]),
        (DAYS, slice(datetime.date(2026, 2, 1), "9999-01-01"), [1]),
        (DAYS, {">": "2026-01-31 23:59:58.5", "<=": np.datetime64("2026-02")}, [0, 1]),
        (DAYS.tz_localize("Europe/Berlin"), slice("2026-02-01T00:00+01:00", None), [1]),
        (DAYS.tz_localize("UTC"), slice(None, pd.Timestamp("2026-02-01 09:00", tz="Japan")), [0]),
        (["2026-1-9", "2026-1-10", "2026-10-1"], slice("2026-01-10", None), [1, 2]),
        (pd.to_timedelta([1, 60, 61], "s"), slice(None, datetime.timedelta(minutes=1)), [0]),
    ],
)
def test_a_bound_is_read_as_its_column_is(column, wanted, rows):
    assert kept(frame_with(column), wanted) == rows


def test_ranges_in_a_text_file(tmp_path):
    (path := tmp_path / "a.csv").write_text("x,y\n1,9.50\n2,10.0\n3,\n4,-9999\n5,007\n")
    assert kept(path, slice(None, 10), na_values={"y": -9999}) == [0, 4]
    path.write_text("x,y\n1,31/01/2026 23:30\n2,01/02/2026 00:30\n")
    assert kept(path, {"<": "2026-02-01"}) == [0]
    assert kept(path, {"<": "2026-02-01"}, timezone="Europe/Berlin") == [0]
    assert kept(path, {"<": "2026-02-01T00:00Z"}, timezone="Europe/Berlin") == [0, 1]


@pytest.mark.parametrize(
    ("column", "wanted", "message"),
    [
        ([1, 2], slice(0, 9, 2), "step"),
        ([1, 2], {"!=": 1}, "operator"),
        ([1, 2], slice("low", None), "holds numbers"),
        ([1.0, 2], slice(np.nan, None), "holds numbers"),
        (["a", "b"], slice("a", "b"), "holds text"),
        (DAYS, slice(5, None), "holds dates"),
        (DAYS, slice("2026-01-01T00:00Z", None), "set timezone"),
    ],
)
def test_a_range_that_has_no_meaning_is_refused(column, wanted, message):
    with pytest.raises(ps.InputError, match=message):
        kept(frame_with(column), wanted)


def test_a_saved_model_filters_new_rows_by_its_range(tmp_path):
    old, new = np.split(np.arange(8), [4])
    old, new = (
        pd.DataFrame({"x": 10.0 * days, "y": DAYS[0] + pd.to_timedelta(days, "D")})
        for days in (old, new)
    )
    where = {"y": slice(DAYS[1], DAYS[1] + pd.Timedelta(days=5))}
    ps.condense(ps.open_table(old, where=where), k=1, theta=1.0).save(tmp_path / "model.h5")
    updated = ps.update(ps.load(tmp_path / "model.h5"), new)
    assert sorted(updated.prototypes.ravel()) == [10, 20, 30, 40, 50]
