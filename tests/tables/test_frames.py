"""Typed columns: pandas, Arrow and Parquet."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from saving import read, values_of

import pdd_stream as ps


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
    assert_array_equal(table.take([2, 0])[0], values[[2, 0]])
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


def test_parquet_reads_alike_with_the_least_memory(tmp_path, rng):
    frame = pd.DataFrame({"a": rng.random(500), "b": pd.array([None, *range(499)], "Int64")})
    frame.assign(id=[f"r{n}" for n in range(500)]).to_parquet(tmp_path / "a", row_group_size=170)
    table = ps.open_table(tmp_path / "a", index="id", missing="skip")
    values, usable, index = read(table, 64, table.least_memory)
    assert_array_equal(values, frame.to_numpy(float, na_value=np.nan))
    assert usable.sum() == 499 and index[-1] == "r499"
