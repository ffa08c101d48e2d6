"""Reading new data the way that other data was read."""

import json
from collections import namedtuple
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from saving import values_of

import pdd_stream as ps
from pdd_stream.store.fingerprints import fingerprint
from pdd_stream.tables import Recipe, open_like, open_mixed

HISTORY = pd.DataFrame(
    {"id": [1, 2], "a": [1.0, 2], "kind": ["p", "q"], "b": [3.0, -1], "spare": [0, 0], "unit": "u"}
)
Event = namedtuple("Event", "b kind a")


def stored(table):
    return Recipe.from_json(json.loads(json.dumps(table.recipe.to_json(), allow_nan=False)))


@pytest.fixture
def recipe():
    options = {"index": "id", "group": "unit", "exclude": "spare", "na_values": {"b": [-1]}}
    return stored(open_mixed(HISTORY, **options))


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
def test_any_form_of_a_row_is_read_alike(recipe, data):
    (block,) = open_like(data, recipe).blocks(10)
    assert_array_equal(block.values, [[2, np.nan]])
    assert block.categories.tolist() == [["q"]]


def test_an_open_table_keeps_its_filter_and_gains_the_rest(recipe):
    with pytest.warns(ps.DataWarning, match="fit still uses"):
        table = ps.open_table(HISTORY, where={"id": 2})
    (block,) = open_like(table, recipe, label="spare").blocks(10)
    assert (block.usable.tolist(), block.index.tolist()) == ([False, True], [1, 2])
    assert (block.group.tolist(), block.label.tolist()) == (["u", "u"], [0, 0])
    assert_array_equal(block.values, [[1, 3], [2, np.nan]])


def test_new_columns_are_announced_and_lost_ones_refused(recipe):
    with pytest.warns(ps.DataWarning, match="does not have were left out: 'c'"):
        assert open_like(HISTORY.assign(c=1), recipe).feature_names == ["a", "b"]
    with pytest.raises(ps.InputError, match="lacks 'kind'"):
        open_like(HISTORY.drop(columns="kind"), recipe)
    with pytest.raises(ps.InputError, match="'a' holds 'hot'"):
        values_of(open_like({"a": "hot", "b": 1, "kind": "p"}, recipe))


def test_an_event_may_hold_a_vector_and_a_time():
    noon = datetime(2024, 1, 1, 12, tzinfo=UTC)
    recipe = stored(ps.open_table(pd.DataFrame({"emb": [[1.0, 2]], "t": [noon]}), index="t"))
    assert values_of(open_like({"emb": [3, 4]}, recipe)).tolist() == [[3, 4]]
    table = open_like({"emb": np.array([3, 4]), "t": noon}, recipe)
    assert table.times_in_utc and table.read(0, 1).index[0] == np.datetime64("2024-01-01T12")


def test_columns_without_names_are_found_by_place_or_taken_as_they_are():
    rows = np.array([[9.0, 1, 2, 3]])
    recipe = stored(ps.open_table(rows, index=0, columns=[3, 1]))
    block = open_like(rows, recipe).read(0, 1)
    assert (block.values.tolist(), block.index.tolist()) == ([[3, 1]], [9])
    assert values_of(open_like(rows[:, :2], recipe)).tolist() == [[9, 1]]
    assert values_of(open_like(rows, recipe, exclude=[1, 3])).tolist() == [[9, 2]]
    with pytest.raises(ps.InputError, match=r"3 columns .* but 2"):
        open_like(rows[:, :3], recipe)


def test_a_named_tuple_whose_names_mean_nothing_is_a_vector():
    recipe = Recipe.of_release(["x", "y", "z"], 3)
    assert values_of(open_like(Event(1, 2, 3), recipe)).tolist() == [[1, 2, 3]]


def test_a_released_model_keeps_its_columns_and_its_type_of_id(tmp_path):
    frame = pd.DataFrame({"lot": ["7.10"], "Unnamed: 0": [4], "site": pd.Categorical([2])})
    frame.to_csv(tmp_path / "a.csv", index=False)
    recipe = Recipe.of_release(["Unnamed: 0", "site"], 2, "lot", "<f8")
    assert not recipe.changes_values
    assert values_of(open_like(frame, recipe)).tolist() == [[4, 2]]
    assert next(open_like(tmp_path / "a.csv", recipe).blocks(1)).index.tolist() == [7.1]
    unnamed = open_like(np.array([[9, 1, 2]]), Recipe.of_release(None, 2, "0")).read(0, 1)
    assert (unnamed.values.tolist(), unnamed.index.tolist()) == ([[1, 2]], [9])


def test_the_fingerprint_is_the_same_however_the_reading_was_asked_for(tmp_path):
    HISTORY.to_parquet(path := tmp_path / "a.parquet")
    table = open_mixed(path, index="id", exclude="spare", na_values={"b": -1})
    assert fingerprint(open_like(path, stored(table))) == fingerprint(table)
    assert fingerprint(open_like(path, stored(table), na_values=[])) != fingerprint(table)


@pytest.mark.parametrize("record", [[], {}, {"columns": 3}, {"columns": [[1]]}, {"colour": 1}])
def test_a_damaged_recipe_is_refused(record):
    with pytest.raises(ps.InputError, match="damaged"):
        Recipe.from_json(record)
