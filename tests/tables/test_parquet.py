"""Parquet as its writers leave it: folders, notes from pandas, long footers and giant pages."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from peak import within
from saving import read, values_of

import pdd_stream as ps
from pdd_stream.tables import describe, open_mixed
from pdd_stream.tables.formats.columnar import parquet_layout

pytestmark = pytest.mark.filterwarnings("ignore::pdd_stream.runtime.errors.DataWarning")

ROWS = np.arange(1.0, 13).reshape(6, 2)
FRAME = pd.DataFrame(ROWS, columns=["a", "b"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.parquet"


@pytest.mark.parametrize(
    "keys",
    [[1, 1, 2, 2, 10, 10], ["007", "007", "7", "7", "8", "8"], ["a/b", "a/b", "é =", "z", "z", ""]],
)
@pytest.mark.parametrize("writer", ["pandas", "polars"])
def test_partition_keys_are_unaltered_columns(path, keys, writer):
    frame = FRAME.assign(site=[key or None for key in keys])
    if writer == "pandas":
        frame.to_parquet(path, partition_cols=["site"])
    else:
        pl.from_pandas(frame).write_parquet(path, partition_by="site")
    (path / "_SUCCESS").touch()
    for source in (path, path / "*" / "*.parquet"):
        values, _, index = read(ps.open_table(source, index="site"))
        order = values[:, 0].argsort()
        assert_array_equal(values[order], ROWS)
        assert index[order].tolist() == keys
        assert read(ps.open_table(source, where={"site": keys[0]}))[1].sum() == 2
    table = open_mixed(path)
    assert (table.feature_names, list(table.category_names)) == (["a", "b"], ["site"])
    assert describe(path)["rows"] == 6


@pytest.mark.parametrize(("name", "message"), [("b.csv", "is a folder"), ("_delta_log/0", "Delta")])
def test_a_folder_that_holds_more_than_its_parquet_files_is_refused(path, name, message):
    FRAME.to_parquet(path)
    (path.parent / name).parent.mkdir(exist_ok=True)
    (path.parent / name).write_text("a,b\n1,2\n")
    with pytest.raises(ps.InputError, match=message):
        ps.open_table(path.parent)


def test_what_pandas_notes_about_its_frame_is_followed(path):
    nested = pd.MultiIndex.from_tuples([("x", "mean"), ("x", "max")])
    pd.DataFrame(ROWS, pd.RangeIndex(10, 22, 2, name="id"), nested).to_parquet(path)
    for source in (path, pq.read_table(path)):
        table = ps.open_table(source, index="id")
        assert table.feature_names == ["x.mean", "x.max"]
        assert table.take([5, 0, 1])[1].tolist() == [20, 10, 12]


def test_row_numbers_are_no_feature_once_the_notes_are_lost(path):
    pq.write_table(pa.Table.from_pandas(FRAME.iloc[[5, 0, 3]]).replace_schema_metadata(), path)
    assert ps.open_table(path).feature_names == ["a", "b"]


def test_a_shard_with_a_column_of_no_type_has_gaps(path, tmp_path):
    FRAME.to_parquet(path)
    FRAME.assign(b=None).to_parquet(tmp_path / "blank")
    values = values_of(ps.open_table([tmp_path / "blank", path]))
    assert_array_equal(values[:, 1], [np.nan] * 6 + list(FRAME.b))
    assert ps.open_table(tmp_path / "blank").feature_names == ["a"]


def test_a_page_that_fails_its_checksum_is_refused(path):
    pq.write_table(pa.table(FRAME), path, write_page_checksum=True, compression="none")
    path.write_bytes(path.read_bytes().replace(ROWS[2, 0].tobytes(), bytes(8)))
    with pytest.raises(ps.InputError, match="checksum"):
        values_of(ps.open_table(path))


@pytest.mark.parametrize("piece", [1, 3000, 40_000])
@pytest.mark.parametrize("writer", ["arrow", "polars"])
def test_a_footer_read_in_pieces_gives_the_same_rows(path, rng, monkeypatch, piece, writer):
    rows, names = rng.random((400, 3)), [f"r{at}" for at in range(400)]
    table = pa.table({"a": rows[:, 0], "id": names, "v": rows[:, 1:].tolist()})
    if writer == "arrow":
        pq.write_table(table, path, row_group_size=2)
    else:
        pl.from_arrow(table).write_parquet(path, row_group_size=2)
    monkeypatch.setattr(parquet_layout, "FOOTER_PIECE", piece)
    table = ps.open_table(path, index="id")
    values, _, index = read(table, 33, table.least_memory)
    assert_array_equal(values, rows)
    assert index.tolist() == names


def test_a_damaged_footer_gives_rows_or_an_input_error(path, rng, monkeypatch):
    FRAME.to_parquet(path, row_group_size=2)
    monkeypatch.setattr(parquet_layout, "FOOTER_PIECE", 1)
    sound, refused = np.fromfile(path, np.uint8), 0
    for _ in range(150):
        damaged = sound.copy()
        damaged[rng.integers(4, len(sound), 2)] = rng.integers(256, size=2)
        damaged.tofile(path)
        try:
            list(ps.open_table(path).iter_chunks())
        except ps.InputError:
            refused += 1
    assert 0 < refused < 150


def test_a_giant_page_is_refused_without_being_loaded(path, rng):
    lists = pa.ListArray.from_arrays(np.arange(0, 2**21 + 1, 64), rng.random(2**21))
    pl.DataFrame({"v": lists}).write_parquet(path, compression="uncompressed", data_page_size=2**30)
    table = ps.open_table(path)
    assert table.shape == (2**15, 64)
    assert 2 * 2**24 < table.least_memory < 4 * 2**24
    with pytest.raises(ps.InputError, match="give at least"):
        table.blocks(10, memory=30 * 10**6)


@pytest.mark.slow
def test_thousands_of_row_groups_keep_the_budget(path, tmp_path, rng):
    table = pa.table({f"c{at}": rng.random(4000) for at in range(16)})
    pq.write_table(table, path, row_group_size=2)
    pq.write_table(table[:10], tmp_path / "small")
    job = "result = sum(len(block.values) for block in ps.open_table(path).blocks(1000, memory))"
    assert within(18 * 10**6, job, {"path": tmp_path / "small"}, path=path) == 4000
