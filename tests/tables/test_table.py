"""The table itself: options, positions, checks on values, and copies."""

import os
import pickle
import sqlite3
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from saving import frame_of, hdf5, read, saved, values_of

import pdd_stream as ps
from pdd_stream.tables import as_table
from pdd_stream.tables.cache import copy_table, fingerprint

ROWS = np.arange(600.0).reshape(200, 3)


def refuses(message):
    return pytest.raises(ps.InputError, match=message)


@pytest.fixture
def shards(tmp_path):
    for name, part in {"a": slice(0, 7), "b": slice(7, 7), "c": slice(7, 200)}.items():
        beside = {"y": np.arange(200)[part] % 2, "id": np.arange(200)[part] + 2**60}
        hdf5(tmp_path / f"{name}.h5", ROWS[part], beside=beside)
    return tmp_path / "*.h5"


def test_an_array_is_read_in_place_without_heavy_imports():
    code = """
import sys, numpy, pdd_stream
rows = numpy.ones((1, 3))
(block,) = pdd_stream.open_table(rows).blocks(10)
assert numpy.shares_memory(block.values, rows)
assert not {"h5py", "pandas", "dask", "pyarrow", "numba"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f2", "?", ">f4", ">i8", "g"])
def test_any_type_comes_out_native_and_unchanged(dtype):
    rows = np.array([[0, 255], [1, 7]]).astype(dtype)
    values = values_of(ps.open_table(rows))
    assert values.dtype.isnative and values.dtype.itemsize <= 8
    assert_array_equal(values, rows)


def test_one_axis_is_one_column():
    assert_array_equal(values_of(ps.open_table([3, 1, 2])), [[3], [1], [2]])


@pytest.mark.parametrize(
    "rows",
    [
        np.array([[0], [2**53 + 1]]),
        np.array([[2**64 - 1]], np.uint64),
        np.array([[2**63 - 1]]),
        [[0.5, 2**53 + 1]],
        [[1, 10**30 + 1]],
        pd.DataFrame({"a": [0.5], "b": [-(2**53) - 1]}),
    ],
)
def test_integers_that_would_be_rounded_are_refused(rows):
    with refuses("cannot hold exactly"):
        values_of(ps.open_table(rows))


def test_large_integers_that_are_exact_pass():
    rows = np.array([[2**60, -(2**63), 2**53]])
    assert_array_equal(values_of(ps.open_table(rows)), rows)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([[1, 2], [3]], {}, "differ in length"),
        ([[1, 2], [3, 4], [5, "x"]], {}, "'x' among its numbers"),
        (None, {}, "NoneType cannot be read"),
        ({1, 2}, {}, "set cannot be read"),
        (np.ones((2, 2), complex), {}, "No numeric column"),
        ("nowhere.h5", {}, "does not exist"),
        ("nowhere*.h5", {}, "No file matches"),
        ("nosuch://bucket/a.csv", {}, "is a URL"),
        (ROWS, {"timezone": "Mars/Olympus"}, "must name a zone"),
        (ROWS, {"time_format": "dd/mm/yyyy"}, "format of strptime"),
        (iter(ROWS), {}, r"1-D .*reshape\(1, -1\).*reshape\(-1, 1\)"),
        (iter(ROWS.tolist()), {}, "1-D"),
        (".", {}, "is a folder"),
        ([ROWS, ROWS[:, :2]], {}, "2 columns .* but 3"),
        (ROWS, {"columns": [3]}, "from 0 to 2"),
        (ROWS, {"columns": [0, "0"]}, "twice"),
        (ROWS, {"columns": [0.5]}, "names or numbers"),
        (ROWS, {"exclude": [0, 1, 2]}, "No numeric column"),
        (ROWS, {"missing": "drop"}, "error, skip"),
        (ROWS, {"where": [0, 1]}, "one bool for each row"),
        (ROWS, {"where": np.ones(5, bool)}, "5 values but the input has 200"),
        (iter([ROWS]), {"where": np.ones(500, bool)}, "500 values but the input has 200"),
        (ROWS, {"where": {0: "high"}}, "holds numbers"),
        (frame_of(ROWS), {"index": "when"}, "one of 'c00', 'c01'"),
    ],
)
def test_bad_input_names_its_cause(source, options, message):
    with refuses(message):
        values_of(ps.open_table(source, **options))


def test_positions_run_across_shards(shards, tmp_path):
    table = ps.open_table(shards, where={"y": "0"}, index="id")
    values, usable, index = read(table)
    assert_array_equal(values, ROWS)
    assert_array_equal(usable, np.arange(200) % 2 == 0)
    assert_array_equal(index, np.arange(200) + 2**60)
    assert table.locate([6, 7]) == [(str(tmp_path / "a.h5"), 6), (str(tmp_path / "c.h5"), 0)]
    assert as_table(table).describe_row(9) == f"row 2 of {tmp_path / 'c.h5'}"
    with refuses("Position 200"):
        table.locate(200)


@pytest.mark.filterwarnings("error")
def test_files_whose_numbers_are_out_of_order_are_pointed_out(tmp_path):
    paths = [tmp_path / f"part{number}.npy" for number in (1, 2, 10)]
    for number, path in enumerate(paths):
        np.save(path, [[number]])
    with pytest.warns(ps.DataWarning, match="part10.npy comes before .*part2.npy"):
        assert values_of(ps.open_table(tmp_path / "part*")).ravel().tolist() == [0, 2, 1]
    assert values_of(ps.open_table(paths)).ravel().tolist() == [0, 1, 2]
    assert ps.open_table(tmp_path / "part?.npy").shape == (2, 1)


def test_any_range_and_any_positions_can_be_read_from_threads(shards, rng):
    table = pickle.loads(pickle.dumps(ps.open_table(shards, where={"y": 1}, index="id")))
    table = as_table(table)
    ranges = np.sort(rng.integers(0, 201, (100, 2))).tolist()
    with ThreadPoolExecutor(4) as pool:
        for (start, stop), block in zip(
            ranges, pool.map(lambda r: table.read(*r), ranges), strict=True
        ):
            assert_array_equal(block.values, ROWS[start:stop])
            assert_array_equal(block.index - 2**60, np.arange(start, stop))
    positions = rng.integers(0, 200, 300)
    block = table.gather(positions)
    assert_array_equal(block.values, ROWS[positions])
    assert_array_equal(block.index - 2**60, positions)


@pytest.mark.parametrize("layout", [{}, {"chunks": (100, 500)}], ids=["flat", "chunked"])
def test_a_few_columns_of_wide_rows_are_read_without_holding_the_others(tmp_path, layout):
    rows = np.arange(4000 * 500.0).reshape(4000, 500)
    table = as_table(hdf5(tmp_path / "wide.h5", rows, **layout), columns=[7, 3])
    tracemalloc.start()
    try:
        streamed, gathered = read(table, 4000, 8 * 10**6)[0], table.gather(range(4000)).values
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < rows.nbytes / 2
    assert_array_equal([streamed, gathered], [rows[:, [7, 3]]] * 2)


@pytest.mark.skipif(sys.platform == "win32", reason="replaces a file that is mapped")
def test_a_memmap_keeps_its_rows_when_its_file_is_replaced(tmp_path, rng):
    rows = rng.random((70_000, 4))
    np.save(path := tmp_path / "a.npy", rows)
    own = np.load(path, mmap_mode="r")[5:]
    np.save(tmp_path / "b.npy", -rows)
    os.replace(tmp_path / "b.npy", path)
    assert_array_equal(values_of(ps.open_table(own), 9999), rows[5:])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["contiguous.h5", "row_chunks.h5", "commas.csv", "groups.parquet"])
def test_a_gap_in_the_last_chunk_is_found_or_skipped(tmp_path, name, bad):
    rows = ROWS.copy()
    rows[198, 2] = bad
    path = saved(tmp_path, name, rows)
    with refuses(rf"column (2|'c02'), row 198 of .*{name}"):
        read(ps.open_table([ROWS, path]), 64)
    values, usable, _ = read(ps.open_table(path, missing="skip"), 64)
    assert_array_equal(values, rows)
    assert np.flatnonzero(~usable).tolist() == [198]
    assert not read(ps.open_table(path, where=np.arange(200) != 198))[1][198]


def test_masked_values_are_missing():
    rows = np.ma.MaskedArray([[1, 2], [3, 4]], [[0, 0], [0, 1]])
    assert_array_equal(values_of(ps.open_table(rows)), [[1, 2], [3, np.nan]])


@pytest.mark.parametrize(
    ("column", "wanted", "kept"),
    [
        (np.array([0, 1, 255], "u1"), ["1.0", "-1", 0.5, 511], [1]),
        (np.array([0.1, 0.2, 0.1], "f4"), "0.1", [0, 2]),
        (np.array([2**60, 2**60 + 1, 0]), str(2**60 + 1), [1]),
        ([True, False, True], "False", [1]),
        (["ok", "okay", "1"], ["ok", 1], [0, 2]),
        (pd.Categorical([5, None, 0]), "0", [2]),
        (pd.array([0, None, 1], "Int64"), 0, [0]),
        (pd.date_range("2024-01-01", periods=3), "2024-01-02", [1]),
    ],
)
def test_where_reads_its_values_as_the_column_does(column, wanted, kept):
    table = ps.open_table(pd.DataFrame({"x": [1.0, 2, 3], "y": column}), where={"y": wanted})
    assert table.feature_names == ["x"]
    assert np.flatnonzero(read(table)[1]).tolist() == kept


def test_columns_are_matched_by_name():
    frame = frame_of(ROWS)
    for source in (frame, [frame[:5], ROWS[5:]], iter([frame[:5], frame[5:].iloc[:, ::-1]])):
        table = as_table(source).matched(["C02", "c00", "c01"], 3)
        assert_array_equal(values_of(table), ROWS[:, [2, 0, 1]])
    with refuses("lacks 'z' and also has 'c02'"):
        as_table(frame).matched(["c00", "c01", "z"], 3)
    with refuses("3 columns in the array but 2 in the model"):
        as_table(ROWS).matched(["a", "b"], 2)


def test_a_table_has_only_its_documented_members():
    table = ps.open_table(ROWS)
    assert isinstance(table, ps.Table) and ps.open_table(table) is table
    public = {name for name in dir(table) if not name.startswith("_")}
    assert public == {"shape", "feature_names", "locate", "take", "iter_chunks", "blocks"}
    assert [len(block.values) for block in table.blocks(150, "10MB")] == [150, 50]


def test_an_iterator_of_tuples_or_dicts_gives_rows():
    frame = frame_of(np.arange(18_000.0).reshape(-1, 3))

    def refilled():
        row = {}
        for record in frame.to_dict("records"):
            row.update(record)
            yield row

    with closing(sqlite3.connect(":memory:")) as database:
        frame.to_sql("t", database, index=False)
        for rows in database.execute("select * from t"), frame.itertuples(), refilled():
            table = ps.open_table(rows)
            assert table.feature_names == list(frame)
            assert_array_equal(values_of(table, 9999), frame)
    assert_array_equal(values_of(ps.open_table(map(tuple, ROWS))), ROWS)


def test_a_column_that_starts_empty_in_a_stream_is_what_it_later_holds():
    empty = pd.DataFrame({"a": [1.0], "b": None, "note": None})
    chunks = [empty, empty, empty.assign(b=2.0, note="worn")]
    with pytest.warns(ps.DataWarning, match="left out: 'note'"):
        table = ps.open_table(iter(chunks))
    assert_array_equal(values_of(table), [[1, np.nan], [1, np.nan], [1, 2]])
    with pytest.warns(ps.DataWarning):
        table = as_table(ps.open_table(iter(chunks)), with_categories=True)
    assert [block.categories.tolist() for block in table.blocks(9)] == [[[""]], [[""]], [["worn"]]]


@pytest.mark.filterwarnings("ignore:Columns .* left out")
def test_a_column_that_stays_empty_for_long_is_not_dropped_unsaid():
    empty = frame_of(np.ones((10_000, 54))).assign(a=1.0, b=None)
    chunks = [empty, empty, empty[:1].assign(b=2.0)]
    with refuses("'b' was left out .* name it in columns"):
        values_of(ps.open_table(iter(chunks)), 10**6)
    assert values_of(ps.open_table(iter(chunks), columns=["a", "b"]), 10**6)[-1, 1] == 2


@pytest.mark.parametrize("cell", ["ERR", "12.5x", "1,5", np.inf])
@pytest.mark.parametrize("kind", ["frame", "csv", "headerless", "parquet"])
def test_a_bad_cell_can_cost_only_its_row(tmp_path, kind, cell):
    frame = frame_of(ROWS).astype(object)
    frame.iloc[150, 1] = cell
    spec, path = as_table(frame_of(ROWS)).spec, tmp_path / "rows"
    if kind == "parquet":
        frame.astype(str).to_parquet(path)
    else:
        frame.to_csv(path, index=False, header=kind == "csv")
    source = frame if kind == "frame" else path
    with pytest.warns(ps.DataWarning, match="infinity or a word in column .* row 150"):
        table = as_table(source, like=spec, bad_rows="keep")
        (block,) = table.blocks(1000)
        (skipping,) = as_table(source, like=spec, bad_rows="skip").blocks(1000)
    assert block.usable is None and np.argwhere(np.isinf(block.values)).tolist() == [[150, 1]]
    assert_array_equal(block.values[skipping.usable], np.delete(ROWS, 150, axis=0))
    with pytest.raises(ps.InputError):
        list(as_table(source, like=spec, bad_rows="keep", missing="error").blocks(1000))


def test_an_iterator_is_lazy_and_read_once():
    given = []

    def chunks():
        while True:
            given.append(len(given))
            yield ROWS[:2]

    table = ps.open_table(chunks())
    blocks = table.blocks(1000)
    assert [next(blocks).start, next(blocks).start] == [0, 2]
    assert len(given) == 2 and table.shape == (None, 3)
    with refuses("only once"):
        next(table.blocks(1000))
    assert list(as_table(iter([])).matched(None, 3).blocks(5)) == []


@pytest.mark.parametrize("memory", [10**8, 4000])
def test_a_copy_widens_rather_than_rounds(tmp_path, memory):
    first = pd.DataFrame({"x": np.arange(500, dtype="i2"), "id": "a"})
    chunks = iter([first, pd.DataFrame({"x": [0.1, np.nan], "id": "longer"})])
    copy = copy_table(as_table(chunks, index="id", missing="skip"), lambda: tmp_path, memory)
    assert copy.portable == (memory == 4000) == (copy.resident_bytes == 0)
    block = copy.read(499, 502)
    assert_array_equal(block.values, [[499], [0.1], [np.nan]])
    assert block.usable.tolist() == [True, True, False]
    assert block.index.tolist() == ["a", "longer", "longer"]
    assert (copy.feature_names, copy.index_name) == (["x"], "id")


def test_a_finished_copy_is_reused_until_the_input_changes(tmp_path, monkeypatch):
    paths = [saved(tmp_path, name, ROWS) for name in ("commas.csv", "tabs.tsv")]
    (work := tmp_path / "work").mkdir()

    def copied():
        return copy_table(as_table(paths), lambda: work, 10**8, to_disk=True)

    first = copied()
    with monkeypatch.context() as patch:
        patch.setattr("pdd_stream.tables.readers.csv.CsvSource.batches", None)
        again = pickle.loads(pickle.dumps(copied()))
    assert fingerprint(again) == fingerprint(first)
    assert again.locate(203) == (str(paths[1]), 3)
    saved(tmp_path, "tabs.tsv", -ROWS)
    assert_array_equal(copied().read(200, 400).values, -ROWS)


def test_a_failed_copy_leaves_nothing(tmp_path):
    with refuses("row 200"):
        copy_table(as_table(iter([ROWS, ROWS * np.nan])), lambda: tmp_path, 1000)
    assert not list(tmp_path.iterdir())


def test_fingerprints_follow_rows_and_options(shards):
    def token(source, **options):
        return tuple(fingerprint(as_table(source, **options)))

    assert token(ROWS) == token([ROWS[:9], ROWS[9:]])
    assert token(shards) == token(shards)
    options = [{}, {"exclude": 0}, {"where": {"y": 0}}, {"where": np.arange(200) > 3}]
    tokens = [token(ROWS), token(ROWS[::-1]), *(token(shards, **item) for item in options)]
    assert len(set(tokens)) == 6


@pytest.mark.parametrize("name", ["contiguous.h5", "row_chunks.h5", "rows.npy", "commas.csv"])
def test_a_file_that_changes_during_a_pass_is_an_error(tmp_path, name):
    path = saved(tmp_path, name, ROWS)
    blocks = ps.open_table(path).blocks(10)
    next(blocks)
    os.truncate(path, path.stat().st_size // 2)
    with refuses("changed while it was being read"):
        list(blocks)
