"""Parquet as its writers leave it: folders, notes from pandas, long footers and giant pages."""

import errno
import json
from datetime import datetime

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
from pdd_stream.tables import as_table, describe
from pdd_stream.tables.readers import parquet, parquet_layout

pytestmark = pytest.mark.filterwarnings("ignore::pdd_stream.runtime.errors.DataWarning")

ROWS = np.arange(1.0, 13).reshape(6, 2)
FRAME = pd.DataFrame(ROWS, columns=["a", "b"])
COUNT_ROWS = """
from pdd_stream.tables import as_table
result = sum(len(block.values) for block in as_table(path).blocks(1000, memory))
"""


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
    table = as_table(path, with_categories=True)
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
        assert as_table(table).gather([5, 0, 1]).index.tolist() == [20, 10, 12]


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


# The last case has so many row groups in a piece that their number takes two bytes.
@pytest.mark.parametrize(("piece", "count"), [(1, 20), (3000, 70), (40_000, 400)])
@pytest.mark.parametrize("writer", ["arrow", "polars"])
def test_a_footer_read_in_pieces_gives_the_same_rows(path, rng, monkeypatch, piece, count, writer):
    rows, names = rng.random((count, 3)), [f"r{at}" for at in range(count)]
    table = pa.table({"a": rows[:, 0], "id": names, "v": rows[:, 1:].tolist()})
    if writer == "arrow":
        pq.write_table(table, path, row_group_size=2)
    else:
        pl.from_arrow(table).write_parquet(path, row_group_size=2)
    monkeypatch.setattr(parquet_layout, "MAX_FOOTER_PIECE", piece)
    table = ps.open_table(path, index="id")
    values, _, index = read(table, 33, as_table(table).min_memory)
    assert_array_equal(values, rows)
    assert index.tolist() == names


def test_a_damaged_footer_gives_rows_or_an_input_error(path, rng, monkeypatch):
    FRAME.to_parquet(path, row_group_size=2)
    monkeypatch.setattr(parquet_layout, "MAX_FOOTER_PIECE", 1)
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
    assert 2 * 2**24 < as_table(table).min_memory < 4 * 2**24
    with pytest.raises(ps.InputError, match="give at least"):
        as_table(table).blocks(10, memory=30 * 10**6)


@pytest.mark.slow
def test_thousands_of_row_groups_keep_the_budget(path, tmp_path, rng):
    table = pa.table({f"c{at}": rng.random(4000) for at in range(16)})
    pq.write_table(table, path, row_group_size=2)
    pq.write_table(table[:10], tmp_path / "small")
    assert within(18 * 10**6, COUNT_ROWS, {"path": tmp_path / "small"}, path=path) == 4000


@pytest.mark.parametrize("spare", [0, 20_000, 10**6])
def test_columns_that_do_not_fit_side_by_side_read_alike(path, rng, spare):
    frame = pd.DataFrame(rng.random((500, 6))).add_prefix("c")
    frame["gappy"] = pd.array([None, *range(499)], "Int64")
    frame.assign(id=[f"r{n}" for n in range(500)]).to_parquet(path, row_group_size=170)
    for name, last in (("id", "r499"), ("c0", frame.c0[499])):
        table = ps.open_table(path, index=name, missing="skip")
        values, usable, index = read(table, 64, as_table(table).min_memory + spare)
        assert_array_equal(values, frame[table.feature_names].to_numpy(float, na_value=np.nan))
        assert usable.sum() == 499 and index[-1] == last


def test_a_full_disk_is_not_blamed_on_the_file(path, monkeypatch):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    FRAME.to_parquet(path)
    monkeypatch.setattr(parquet, "TemporaryFile", fail)
    table = as_table(path)
    with pytest.raises(OSError, match="No space") as caught:
        read(table, memory=table.min_memory)
    assert not isinstance(caught.value, ps.InputError)


@pytest.mark.parametrize(
    ("texts", "wanted"),
    [
        (["true", "false"], True),
        (["True", "False"], "true"),
        (["1", "2.5"], 1.0),
        (["1.0E-7", "2.0"], 1e-7),
        (["01", "02"], 1),
        (["01", "x"], "01"),
        (["7.10", "7.1"], "7.10"),
        (["2024-01-31", "2024-02-01"], "2024-01-31"),
        (["2024-01-31 06%3A00%3A00.000000", "2024-01-31 07%3A00%3A00"], datetime(2024, 1, 31, 6)),
    ],
)
def test_where_matches_a_key_by_its_value(tmp_path, texts, wanted):
    for text, rows in zip([*texts, "NULL"], (1, 2, 3), strict=True):
        (tmp_path / f"key={text}").mkdir()
        FRAME[:rows].to_parquet(tmp_path / f"key={text}" / "0.parquet")
    assert read(ps.open_table(tmp_path, where={"key": wanted}))[1].sum() == 1
    if not texts[0].startswith("2024"):
        assert set(read(ps.open_table(tmp_path, index="key"))[2].tolist()) == {*texts, ""}


@pytest.mark.parametrize("checkpoint", [False, True])
def test_only_the_current_files_of_a_delta_table_are_read(tmp_path, checkpoint):
    log, site = tmp_path / "_delta_log", tmp_path / "site=a b"
    log.mkdir()
    site.mkdir()
    files = {name: {"path": f"site=a%20b/{name}.parquet"} for name in ("old", "kept", "struck")}
    for name in files:
        FRAME.to_parquet(site / f"{name}.parquet")
    first = [{"add": file} for file in files.values()]
    second = [{"add": files["struck"] | {"deletionVector": {"cardinality": 1}}}]
    second += [{"remove": files["struck"]}, {"remove": files["old"]}]
    if checkpoint:
        pq.write_table(pa.Table.from_pylist(first), log / f"{0:020}.checkpoint.parquet")
    else:
        (log / f"{0:020}.json").write_text("\n".join(map(json.dumps, first)))
    assert ps.open_table(site).shape == (18, 2)
    (log / f"{1:020}.json").write_text("\n".join(map(json.dumps, second)))
    for source in (tmp_path, site, tmp_path / "**" / "old.parquet", site / "struck.parquet"):
        with pytest.raises(ps.InputError, match="not in the current version of the Delta table"):
            ps.open_table(source)
    assert_array_equal(values_of(ps.open_table([site / "kept.parquet"])), ROWS)


@pytest.mark.parametrize("mark", [".hoodie/hoodie.properties", "metadata/v1.metadata.json"])
def test_the_files_of_hudi_and_iceberg_tables_are_refused(tmp_path, mark):
    for name in (mark, "data/0.parquet"):
        (tmp_path / name).parent.mkdir()
        FRAME.to_parquet(tmp_path / name)
    with pytest.raises(ps.InputError, match="Hudi or Iceberg"):
        ps.open_table(tmp_path / "data" / "*.parquet")


@pytest.mark.parametrize("time", ["9999-12-31T00:00:00.000001", "2024-01-31T00:00:00.000000001"])
def test_int96_times_keep_far_dates_and_nanoseconds(path, time):
    times = np.array([np.datetime64("1960-01-01"), np.datetime64("NaT"), np.datetime64(time)])
    table = pa.table({"a": ROWS[:3, 0], "t": times})
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)
    _, usable, index = read(ps.open_table(path, index="t", where={"t": time}))
    assert index.astype(str).tolist() == times.astype(str).tolist()
    assert usable.tolist() == [False, False, True]


def test_a_list_is_not_confused_with_a_dotted_name(path):
    pq.write_table(pa.table({"e.n": [1, 2, 3], "e": [[1, 2], None, [3, 4]]}), path)
    assert_array_equal(values_of(ps.open_table(path)), [[1, 1, 2], [2, np.nan, np.nan], [3, 3, 4]])


@pytest.mark.parametrize("writer", ["pandas", "polars"])
def test_a_new_month_is_not_novel(tmp_path, rng, writer):
    frame = pd.DataFrame({"a": rng.random(900), "month": np.arange(900) // 300 + 1, "site": 7})
    for name, part in {"old": frame[:600], "new": frame[600:]}.items():
        if writer == "pandas":
            part.to_parquet(tmp_path / name, partition_cols=["month", "site"])
        else:
            pl.from_pandas(part).write_parquet(tmp_path / name, partition_by=["month", "site"])
    assert (ps.fit(tmp_path / "old").predict(tmp_path / "new") == -1).mean() < 0.1
    assert read(ps.open_table(tmp_path / "old", where={"month": 2}))[1].sum() == 300


@pytest.mark.slow
def test_more_columns_than_the_budget_has_pages_for_keep_it(path, tmp_path, rng):
    table = pa.table({f"c{at}": rng.random(150_000) for at in range(24)})
    pq.write_table(table, path)
    pq.write_table(table[:10], tmp_path / "small")
    assert within(30 * 10**6, COUNT_ROWS, {"path": tmp_path / "small"}, path=path) == 150_000
