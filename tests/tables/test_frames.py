"""Typed columns: pandas, Arrow and Parquet."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from saving import read, values_of

import pdd_stream as ps
from pdd_stream.tables import as_table


@pytest.fixture(params=["pandas", "arrow", "parquet"])
def stored(request, tmp_path):
    def store(frame):
        if request.param == "parquet":
            frame.to_parquet(tmp_path / "a.parquet")
            return tmp_path / "a.parquet"
        return frame if request.param == "pandas" else pa.Table.from_pandas(frame)

    return store


def test_numbers_of_every_kind_are_features_and_the_rest_is_reported(stored):
    when = pd.date_range("2024-01-01", periods=3, tz="Europe/Oslo")
    columns = {
        "count": pd.array([1, None, 3], "Int32"),
        "site": ["a", None, "c"],
        "price": [Decimal("0.1"), Decimal("2.3"), None],
        "when": when,
        "on": [True, False, True],
        "vector": [np.array([1.0, 2]), None, np.array([5.0, 6])],
        "state": pd.Categorical(["x", "y", "x"]),
    }
    source = stored(pd.DataFrame(columns, index=pd.Index([2**60 + 1, 5, 9], name="id")))
    with pytest.warns(ps.DataWarning, match="left out: 'site', 'when', 'state'"):
        table = ps.open_table(source, index="id", missing="skip")
    values, usable, index = read(table)
    assert table.feature_names == ["count", "price", "on", "vector[0]", "vector[1]"]
    nan = np.nan
    assert_array_equal(values, [[1, 0.1, 1, 1, 2], [nan, 2.3, 0, nan, nan], [3, nan, 1, 5, 6]])
    assert usable.tolist() == [True, False, False]
    assert index.tolist() == [2**60 + 1, 5, 9]
    assert_array_equal(as_table(table).gather([2, 0]).values, values[[2, 0]])
    table = ps.open_table(source, columns="on", index="when", where={"state": "x"})
    _, usable, index = read(table)
    assert usable.tolist() == [True, False, True]
    assert_array_equal(index, when.tz_convert(None))
    assert read(ps.open_table(source, columns="on", index="site"))[2].tolist() == ["a", "", "c"]


def test_a_stray_word_does_not_cost_a_column(stored):
    source = stored(pd.DataFrame({"a": [1.0, 2, 3], "b": ["1.5", "ERR", "2.5"]}))
    with pytest.raises(ps.InputError, match=r"Column 'b' .* 'ERR' among its numbers"):
        ps.open_table(source)
    assert ps.open_table(source, exclude="b").feature_names == ["a"]


def test_lists_of_unequal_length_are_refused(stored):
    source = stored(pd.DataFrame({"v": [[1.0, 2], [3.0], [4.0, 5, 6]]}))
    with pytest.raises(ps.InputError, match="differ in length"):
        values_of(ps.open_table(source))


@pytest.mark.parametrize("in_file", [False, True])
def test_tensors_list_views_and_byte_booleans_are_features(tmp_path, in_file):
    rows = np.arange(12.0).reshape(3, 4)
    table = pa.table(
        {
            "emb": pa.FixedShapeTensorArray.from_numpy_ndarray(rows.reshape(3, 2, 2)),
            "on": pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 1, 7], pa.int8())),
        }
    )
    expected = np.c_[rows, [0, 1, 1]]
    if in_file:
        pq.write_table(table, tmp_path / "a")
    else:
        view = pa.ListViewArray.from_arrays([4, 0, 2], [2, 2, 2], np.arange(6.0))
        table, expected = table.append_column("v", view), np.c_[expected, [[4, 5], [0, 1], [2, 3]]]
    assert_array_equal(values_of(ps.open_table(tmp_path / "a" if in_file else table), 2), expected)


def test_a_dict_takes_columns_of_any_library():
    columns = {
        "list": [1, None, 2.5],
        "matrix": np.eye(3)[:, :2],
        "series": pd.Series([4, None, 6], dtype="Int8"),
        "arrow": pa.array([7, 8, None]),
        "id": ["007", "x", "y"],
    }
    table = ps.open_table(columns, index="id", missing="skip")
    values, _, index = read(table)
    assert table.feature_names == ["list", "matrix[0]", "matrix[1]", "series", "arrow"]
    nan = np.nan
    assert_array_equal(values, [[1, 1, 0, 4, 7], [nan, 0, 1, nan, 8], [2.5, 0, 0, 6, nan]])
    assert index.tolist() == columns["id"]
    with pytest.raises(ps.InputError, match="differ in length"):
        ps.open_table({"a": [1, 2], "b": [1]})
    with pytest.raises(ps.InputError, match="differ in their index"):
        ps.open_table({"a": pd.Series([1, 2]), "b": pd.Series([1, 2], [1, 0])})


def test_columns_that_arrow_refuses_are_taken_all_the_same():
    frame = pd.DataFrame([[1.5, 1, "x"], [2.5, "a", "y"]], [7, "b"], ["a", "mixed", "mixed"])
    frame["sparse"] = pd.arrays.SparseArray([0, 3])
    taken = ps.open_table(frame, columns="a").take([1, 0])
    assert taken.index.tolist() == ["b", "7"]
    assert taken.to_numpy().tolist() == [[2.5, "a", "y", 3], [1.5, "1", "x", 0]]
    swapped = {"a": np.array([1.5, 2.5], ">f8")}
    assert ps.open_table(swapped).take([1]).a.tolist() == [2.5]


def test_an_arrow_table_may_have_an_empty_chunk():
    chunked = pa.chunked_array([[1, 2], [], [None, 4]], pa.int64())
    table = ps.open_table(pa.table({"a": np.arange(4.0), "b": chunked}), missing="skip")
    assert_array_equal(values_of(table).T, [[0, 1, 2, 3], [1, 2, np.nan, 4]])


def test_a_list_of_numpy_booleans_can_be_ids():
    table = ps.open_table({"a": [1.0, 2], "on": list(np.array([True, False]))}, index="on")
    assert read(table)[2].tolist() == [True, False]
