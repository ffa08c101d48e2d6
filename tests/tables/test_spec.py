"""Reading new data the way that other data was read."""

import json
from collections import namedtuple
from datetime import UTC, datetime
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from saving import values_of

import pdd_stream as ps
from pdd_stream.tables import ReadSpec, as_table
from pdd_stream.tables.cache import fingerprint

open_for_fit = partial(as_table, with_categories=True)

HISTORY = pd.DataFrame(
    {"id": [1, 2], "a": [1.0, 2], "kind": ["p", "q"], "b": [3.0, -1], "spare": [0, 0], "unit": "u"}
)
Event = namedtuple("Event", "b kind a")


def stored(table):
    return ReadSpec.from_json(json.loads(json.dumps(table.spec.to_json(), allow_nan=False)))


@pytest.fixture
def spec():
    options = {"index": "id", "group": "unit", "exclude": "spare", "na_values": {"b": [-1]}}
    return stored(open_for_fit(HISTORY, **options))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "data",
    [
        HISTORY[1:].iloc[:, ::-1],
        HISTORY.iloc[1],
        {"b": -1, "kind": "q", "a": 2, "spare": "anything"},
        {"B": None, "kind": "q", "a": "2"},
        Event(-1, "q", 2.0),
        [Event(-1, "q", 2.0)],
        [{"b": -1, "kind": "q", "a": 2}],
        iter([{"b": -1, "kind": "q", "a": 2}]),
        np.array([[2, "q", -1]], object),
        [2, "q", -1],
    ],
)
def test_any_form_of_a_row_is_read_alike(spec, data):
    (block,) = as_table(data, like=spec).blocks(10)
    assert_array_equal(block.values, [[2, np.nan]])
    assert block.categories.tolist() == [["q"]]


def test_an_open_table_keeps_its_filter_and_gains_the_rest(spec):
    with pytest.warns(ps.DataWarning, match="fit, coreset and deduplicate still use"):
        table = ps.open_table(HISTORY, where={"id": 2})
    (block,) = as_table(table, like=spec, label="spare").blocks(10)
    assert (block.usable.tolist(), block.index.tolist()) == ([False, True], [1, 2])
    assert (block.group.tolist(), block.label.tolist()) == (["u", "u"], [0, 0])
    assert_array_equal(block.values, [[1, 3], [2, np.nan]])


def test_new_columns_are_announced_and_lost_ones_refused(spec):
    with pytest.warns(ps.DataWarning, match="does not have were left out: 'c'"):
        assert as_table(HISTORY.assign(c=1), like=spec).feature_names == ["a", "b"]
    with pytest.raises(ps.InputError, match="lacks 'kind'"):
        as_table(HISTORY.drop(columns="kind"), like=spec)
    with pytest.raises(ps.InputError, match="'a' holds 'hot'"):
        values_of(as_table({"a": "hot", "b": 1, "kind": "p"}, like=spec))


def test_an_event_may_hold_a_vector_and_a_time():
    noon = datetime(2024, 1, 1, 12, tzinfo=UTC)
    spec = stored(as_table(pd.DataFrame({"emb": [[1.0, 2]], "t": [noon]}), index="t"))
    assert values_of(as_table({"emb": [3, 4]}, like=spec)).tolist() == [[3, 4]]
    table = as_table({"emb": np.array([3, 4]), "t": noon}, like=spec)
    assert table.times_in_utc and table.read(0, 1).index[0] == np.datetime64("2024-01-01T12")


def test_columns_without_names_are_found_by_place_or_taken_as_they_are():
    rows = np.array([[9.0, 1, 2, 3]])
    spec = stored(as_table(rows, index=0, columns=[3, 1]))
    block = as_table(rows, like=spec).read(0, 1)
    assert (block.values.tolist(), block.index.tolist()) == ([[3, 1]], [9])
    assert values_of(as_table(rows[:, :2], like=spec)).tolist() == [[9, 1]]
    assert values_of(as_table(rows, like=spec, exclude=[1, 3])).tolist() == [[9, 2]]
    with pytest.raises(ps.InputError, match=r"3 columns .* but 2"):
        as_table(rows[:, :3], like=spec)


def test_a_named_tuple_whose_names_mean_nothing_is_a_vector():
    spec = ReadSpec.of_names(["x", "y", "z"], 3)
    assert values_of(as_table(Event(1, 2, 3), like=spec)).tolist() == [[1, 2, 3]]


def test_a_released_model_keeps_its_columns_and_its_type_of_id(tmp_path):
    frame = pd.DataFrame({"lot": ["7.10"], "Unnamed: 0": [4], "site": pd.Categorical([2])})
    frame.to_csv(tmp_path / "a.csv", index=False)
    spec = ReadSpec.of_names(["Unnamed: 0", "site"], 2, "lot", "<f8")
    assert not spec.changes_values
    assert values_of(as_table(frame, like=spec)).tolist() == [[4, 2]]
    assert next(as_table(tmp_path / "a.csv", like=spec).blocks(1)).index.tolist() == [7.1]
    unnamed = as_table(np.array([[9, 1, 2]]), like=ReadSpec.of_names(None, 2, "0")).read(0, 1)
    assert (unnamed.values.tolist(), unnamed.index.tolist()) == ([[1, 2]], [9])


def test_the_fingerprint_is_the_same_however_the_reading_was_asked_for(tmp_path):
    HISTORY.to_parquet(path := tmp_path / "a.parquet")
    table = open_for_fit(path, index="id", exclude="spare", na_values={"b": -1})
    assert fingerprint(as_table(path, like=stored(table))) == fingerprint(table)
    assert fingerprint(as_table(path, like=stored(table), na_values=[])) != fingerprint(table)


@pytest.mark.parametrize("record", [[], {}, {"columns": 3}, {"columns": [[1]]}, {"colour": 1}])
def test_a_damaged_spec_is_refused(record):
    with pytest.raises(ps.InputError, match="damaged"):
        ReadSpec.from_json(record)


def test_the_stored_keys_are_those_of_the_released_formats(spec):
    released = "columns categories index group left_out blank file_width category_slots mixed"
    released += " na_values channel_axis map_axes text_options guesses ids_dtype"
    assert set(spec.to_json()) == set(released.split())
    zoned = as_table(HISTORY.assign(id="2024-01-31"), index="id", timezone="UTC", announce=False)
    assert zoned.spec.to_json()["timezone"] == "UTC" and stored(zoned) == zoned.spec


def test_a_column_that_a_file_lacks_can_be_read_as_missing(spec, tmp_path):
    HISTORY[["id", "a"]].to_csv(tmp_path / "a.csv", index=False)
    table = as_table(tmp_path / "a.csv", like=spec, fills_absent=True)
    (block,) = table.blocks(9)
    assert_array_equal(block.values, [[1, np.nan], [2, np.nan]])
    assert (block.categories.tolist(), table.absent_columns) == ([[""], [""]], ["b", "kind"])
    with pytest.raises(ps.InputError, match="lacks 'a', 'b', 'kind'"):
        as_table(HISTORY[["id"]], like=spec, fills_absent=True)
