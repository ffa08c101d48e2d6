"""The table itself: options, positions, checks on values, and spools."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from saving import frame_of, hdf5, read, saved, values_of

import pdd_stream as ps
from pdd_stream.store.fingerprints import fingerprint
from pdd_stream.store.spools.spooling import spool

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
(block,) = pdd_stream.open_table(rows).matched(None, 3).blocks(10)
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
        ({"a": [1]}, {}, "dict cannot be read"),
        (np.ones((2, 2), complex), {}, "No numeric column"),
        ("nowhere.h5", {}, "does not exist"),
        ("nowhere*.h5", {}, "No file matches"),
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
    assert table.describe_row(9) == f"row 2 of {tmp_path / 'c.h5'}"
    with refuses("Position 200"):
        table.locate(200)


def test_any_range_and_any_positions_can_be_read_from_threads(shards, rng):
    table = pickle.loads(pickle.dumps(ps.open_table(shards, where={"y": 1}, index="id")))
    ranges = np.sort(rng.integers(0, 201, (100, 2))).tolist()
    with ThreadPoolExecutor(4) as pool:
        for (start, stop), block in zip(
            ranges, pool.map(lambda r: table.read(*r), ranges), strict=True
        ):
            assert_array_equal(block.values, ROWS[start:stop])
            assert_array_equal(block.index - 2**60, np.arange(start, stop))
    positions = rng.integers(0, 200, 300)
    values, index = table.take(positions)
    assert_array_equal(values, ROWS[positions])
    assert_array_equal(index - 2**60, positions)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's list of mappings")
def test_a_memmap_is_read_from_its_file_until_that_is_replaced(tmp_path, rng):
    rows = rng.random((70_000, 4))
    np.save(path := tmp_path / "a.npy", rows)
    own = np.load(path, mmap_mode="r")[5:]
    assert ps.open_table(own).portable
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
        table = ps.open_table(source).matched(["C02", "c00", "c01"], 3)
        assert_array_equal(values_of(table), ROWS[:, [2, 0, 1]])
    with refuses("lacks 'z' and also has 'c02'"):
        ps.open_table(frame).matched(["c00", "c01", "z"], 3)
    with refuses("3 columns in the array but 2 in the model"):
        ps.open_table(ROWS).matched(["a", "b"], 2)


def test_flat_chunks_are_one_column_with_a_warning():
    with pytest.warns(ps.DataWarning, match="1-D chunks are read as one column"):
        assert values_of(ps.open_table(iter(ROWS[:2]))).shape == (6, 1)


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
    assert list(ps.open_table(iter([])).matched(None, 3).blocks(5)) == []


@pytest.mark.parametrize("memory", [10**8, 4000])
def test_a_spool_widens_rather_than_rounds(tmp_path, memory):
    first = pd.DataFrame({"x": np.arange(500, dtype="i2"), "id": "a"})
    chunks = iter([first, pd.DataFrame({"x": [0.1, np.nan], "id": "longer"})])
    copy = spool(ps.open_table(chunks, index="id", missing="skip"), lambda: tmp_path, memory)
    assert copy.portable == (memory == 4000) == (copy.resident_bytes == 0)
    block = copy.read(499, 502)
    assert_array_equal(block.values, [[499], [0.1], [np.nan]])
    assert block.usable.tolist() == [True, True, False]
    assert block.index.tolist() == ["a", "longer", "longer"]
    assert (copy.feature_names, copy.index_name) == (["x"], "id")


def test_a_finished_spool_is_reused_until_the_input_changes(tmp_path, monkeypatch):
    paths = [saved(tmp_path, name, ROWS) for name in ("commas.csv", "tabs.tsv")]
    (work := tmp_path / "work").mkdir()

    def spooled():
        return spool(ps.open_table(paths), lambda: work, 10**8, to_disk=True)

    first = spooled()
    with monkeypatch.context() as patch:
        patch.setattr("pdd_stream.tables.formats.text.delimited.Csv.batches", None)
        again = pickle.loads(pickle.dumps(spooled()))
    assert fingerprint(again) == fingerprint(first)
    assert again.locate(203) == (str(paths[1]), 3)
    saved(tmp_path, "tabs.tsv", -ROWS)
    assert_array_equal(spooled().read(200, 400).values, -ROWS)


def test_a_failed_spool_leaves_nothing(tmp_path):
    with refuses("row 200"):
        spool(ps.open_table(iter([ROWS, ROWS * np.nan])), lambda: tmp_path, 1000)
    assert not list(tmp_path.iterdir())


def test_fingerprints_follow_rows_and_options(shards):
    def token(source, **options):
        return tuple(fingerprint(ps.open_table(source, **options)))

    assert token(ROWS) == token([ROWS[:9], ROWS[9:]])
    assert token(shards) == token(shards)
    options = [{}, {"exclude": 0}, {"where": {"y": 0}}, {"where": np.arange(200) > 3}]
    tokens = [token(ROWS), token(ROWS[::-1]), *(token(shards, **one) for one in options)]
    assert len(set(tokens)) == 6


@pytest.mark.parametrize("name", ["contiguous.h5", "row_chunks.h5", "rows.npy", "commas.csv"])
def test_a_file_that_changes_during_a_pass_is_an_error(tmp_path, name):
    path = saved(tmp_path, name, ROWS)
    blocks = ps.open_table(path).blocks(10)
    next(blocks)
    os.truncate(path, path.stat().st_size // 2)
    with refuses("changed while it was being read"):
        list(blocks)
