"""The input's own rows: `Table.take`, and the files of chosen rows, read back by pandas."""

import csv
import datetime
from decimal import Decimal

import h5py
import numpy as np
import pandas as pd
import peak
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal
from saving import frame_of, saved

import pdd_stream as ps
from pdd_stream.tables import as_table
from pdd_stream.tables.originals import RowWriter, find_weight_name

pytestmark = pytest.mark.filterwarnings("ignore:Columns .* left out")
CHOSEN = np.array([0, 3, 4, 11])


def mixed_frame():
    numbers = np.arange(12)
    return pd.DataFrame(
        {
            "km/h": numbers / 3,
            "id": [f"{number:03}" for number in numbers],
            "@note": ["=1+1", None, 'a "b",\nc', "-"] * 3,
            "time": pd.date_range("2026-03-28", periods=12, freq="7h1ns", tz="Europe/Berlin"),
            "day": [datetime.date(2026, 1, 1 + int(number)) for number in numbers],
            "price": [Decimal(f"{number}.10") for number in numbers],
            "count": pd.array([None, 3, 2**40] * 4, "Int64"),
            "ok": pd.array([True, None, False] * 4, "boolean"),
            "kind": pd.Categorical(list("abc") * 4),
            "tags": [["x"] * int(number % 3) for number in numbers],
            "emb": [[float(number), 0.5] for number in numbers],
        }
    )


def write(data, path, positions=CHOSEN, **options):
    """Write rows as a verb does, whose pass over the table uses an iterator up."""
    table = as_table(data, with_categories=True, **options)
    writer = RowWriter(table, path)
    list(table.blocks(5))
    positions = np.array(positions)
    writer.write(((part, part + 1) for part in np.array_split(positions, 3)), 10**7)
    return path


@pytest.mark.parametrize("kind", ["frame", "arrow", "parquet", "files", "iterator"])
def test_every_column_keeps_its_values_and_its_type(tmp_path, kind):
    frame = mixed_frame()
    frame.to_parquet(tmp_path / "all", row_group_size=5)
    frame[:4].to_parquet(tmp_path / "part1")
    frame[4:].to_parquet(tmp_path / "part2")

    def source():
        sources = {"frame": frame, "arrow": pa.table(frame), "parquet": tmp_path / "all"}
        sources |= {"files": tmp_path / "part*", "iterator": iter([frame[:4], frame[4:]])}
        return sources[kind]

    stored = pd.read_parquet(tmp_path / "all")
    assert_frame_equal(ps.open_table(source()).take([7, 0, 7, 11]), stored.iloc[[7, 0, 7, 11]])
    found = pd.read_parquet(write(source(), tmp_path / "out.parquet"))
    expected = stored.iloc[CHOSEN].assign(position=CHOSEN, weight=CHOSEN + 1)
    assert_frame_equal(found, expected.reset_index(drop=True))


def test_polars_frames_are_taken_from():
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame({"x": [1, 2], "text": ["a", "b"], "tags": [["c"], ["d", "e"]]})
    frame = frame.with_columns(kind=polars.col("text").cast(polars.Categorical))
    row = ps.open_table(frame).take([1]).iloc[0]
    assert (row.x, row.text, list(row.tags), row.kind) == (2, "b", ["d", "e"], "b")


ARROW_COLUMNS = {
    "list": pa.array([["a"], ["b", "c"]]),
    "struct": pa.array([{"n": "a"}, {"n": "b"}]),
    "dictionary": pa.array(["a", "b"]).dictionary_encode(),
    "decimal": pa.array([Decimal("1.10"), Decimal("2.20")]),
    "fixed bytes": pa.array([b"ab", b"cd"], pa.binary(2)),
    "run ends": pa.RunEndEncodedArray.from_arrays([1, 2], ["a", "b"]),
    "union": pa.UnionArray.from_sparse(
        pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])]
    ),
}


@pytest.mark.parametrize("name", ARROW_COLUMNS)
def test_columns_of_any_arrow_type_are_carried_along(tmp_path, name):
    table = pa.table({"x": [0.5, 1.5], "other": ARROW_COLUMNS[name]})
    expected = ARROW_COLUMNS[name][1].as_py()
    frames = [] if name in ("run ends", "union") else [table.to_pandas(types_mapper=pd.ArrowDtype)]
    for source in table, *frames:
        taken = ps.open_table(source, columns="x").take([1])
        written = pd.read_parquet(write(source, tmp_path / "out.parquet", [1], columns="x"))
        for cell in taken.other.iloc[0], written.other[0]:
            assert (list(cell) if name == "list" else cell) == expected


def test_categories_may_be_periods():
    months = pd.period_range("2026-01", periods=3, freq="M")
    frame = pd.DataFrame({"x": [0.5, 1, 2], "month": pd.Categorical(months)})
    assert ps.open_table(frame).take([2, 0]).month.tolist() == [months[2], months[0]]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_column_whose_name_is_empty_is_written(tmp_path, suffix):
    frame, path = pd.DataFrame({"x": [0.5, 2.5], "": ["a", "b"]}), tmp_path / f"out.{suffix}"
    read = getattr(pd, f"read_{suffix}")
    assert read(write(frame, path, [1])).iloc[0, :2].tolist() == [2.5, "b"]
    ps.write_scores(ps.condense([[0.0]], k=1, theta=1.0), ps.open_table(frame, index=""), path)
    assert read(path).iloc[:, 1].tolist() == ["a", "b"]


def test_a_frames_own_index_stays_its_index(tmp_path):
    frame = pd.DataFrame({"x": np.arange(12.0)}, pd.Index(np.arange(12) * 7, name="serial"))
    assert_frame_equal(ps.open_table(frame).take([5, 2]), frame.iloc[[5, 2]])
    path = write(frame, tmp_path / "out.parquet")
    assert pd.read_parquet(path).index.tolist() == list(CHOSEN * 7)
    assert as_table(path, weights="weight").feature_names == ["x"]


@pytest.mark.parametrize("name", ["contiguous.h5", "row_chunks.h5", "commas.csv", "groups.parquet"])
def test_take_gives_the_rows_in_the_order_asked(tmp_path, rng, name):
    rows, positions = rng.random((200, 3)), rng.integers(0, 400, 50)
    table = ps.open_table([saved(tmp_path, name, rows), -rows], where=np.zeros(400, bool))
    assert_array_equal(table.take(positions), np.vstack([rows, -rows])[positions])
    assert table.take([]).shape == (0, 3)
    for wrong in [400], [-1], [0.5]:
        with pytest.raises(ps.InputError, match="Position"):
            table.take(wrong)


def test_take_passes_over_the_rest_of_a_file_without_losing_count(tmp_path):
    rows = np.arange(600_000.0).reshape(-1, 2)
    frame_of(rows).to_parquet(path := tmp_path / "a.parquet")
    positions = [3, 600_001, 899_999]
    assert_array_equal(ps.open_table([path] * 3).take(positions), rows[[3, 1, 299_999]])


def test_the_cells_of_a_text_file_stay_as_they_were(tmp_path):
    lines = ["code,part,x,n,big,time", "007,7.10,1.50,1,12345678901234567890123,2026-01-01 10:00"]
    lines += ["123,8.5,2,,5,2026-01-02 10:00"]
    (path := tmp_path / "in.csv").write_text("\n".join(lines))
    options = {"index": "part", "exclude": "big"}
    taken = ps.open_table(path, **options).take([1]).iloc[0].tolist()
    assert taken == ["123", "8.5", 2.0, None, "5", "2026-01-02 10:00"]
    with write(path, tmp_path / "out.csv", [0, 1], **options).open() as file:
        assert [",".join(row[:-2]) for row in csv.reader(file)] == lines
    stored = pq.read_table(write(path, tmp_path / "out.parquet", [0], **options)).to_pylist()
    assert list(stored[0].values())[:4] == ["007", "7.10", 1.5, 1]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "h5"])
def test_a_summary_is_merged_into_itself_without_changing(tmp_path, suffix):
    frame, summary = mixed_frame(), tmp_path / f"summary.{suffix}"
    frame.to_parquet(today := tmp_path / "today.parquet")
    options = {"by": "@note", "exclude": ["id", "tags"]}
    write(today, summary, **options)
    first = ps.open_table(summary).take(range(4))
    for _ in range(2):
        table = as_table([summary, today], weights="weight", with_categories=True, **options)
        assert table.feature_names == ["km/h", "price", "count", "ok", "emb[0]", "emb[1]"]
        blocks = list(table.blocks(100))
        assert [len(block.weights) for block in blocks] == [4, 12] and all(blocks[1].weights == 1)
        assert_array_equal(blocks[0].values, blocks[1].values[CHOSEN])
        assert blocks[0].by.tolist() == blocks[1].by[CHOSEN].tolist() == ["=1+1", "-", "=1+1", "-"]
        write([summary, today], summary, [0, 1, 2, 3], weights="weight", **options)
    again = ps.open_table(summary).take(range(4))
    assert list(again) == list(first) and again.weight.tolist() == [1, 2, 3, 4]
    assert again.iloc[:, 2].tolist() == first.iloc[:, 2].tolist()
    assert again.id.tolist() == ["000", "003", "004", "011"]
    times = pd.to_datetime(again.time, utc=True)
    assert times.tolist() == frame.time[CHOSEN].tolist()
    assert sorted(tmp_path.iterdir()) == [summary, today]


def test_a_summary_and_a_plain_file_open_together_before_the_weights_are_named(tmp_path):
    frame = frame_of(np.arange(24.0).reshape(12, 2)).assign(serial=np.arange(12))
    table = ps.open_table([write(frame, tmp_path / "so_far.csv"), frame], index="serial")
    assert table.feature_names == ["c00", "c01"]
    assert ps.coreset(table, 3, weights="weight")[1].sum() == sum(CHOSEN + 1) + 12
    with pytest.warns(ps.DataWarning, match="counts once, whatever its 'weight'"):
        assert ps.coreset(table, 3)[1].sum() == 16


def test_the_categories_of_all_chunks_are_kept(tmp_path):
    names = np.arange(300).astype(str)
    frames = [pd.DataFrame({"x": 1.0, "kind": pd.Categorical(part)}) for part in np.split(names, 3)]
    assert list(pd.read_parquet(write(frames, tmp_path / "a.parquet", range(300))).kind) == [*names]
    assert list(ps.open_table(frames).take(range(300)).kind) == [*names]


def test_text_in_csv_cannot_run_as_a_formula(tmp_path):
    frame = pd.DataFrame({"x": [-1.0, 2], "=name": ["=cmd()", "-3"], "kind": ["@a", "+b"]})
    path = write(frame.astype({"kind": "category"}), tmp_path / "out.csv", [0, 1], index="=name")
    with path.open() as file:
        rows = [row[:3] for row in csv.reader(file)]
    assert rows == [["x", "'=name", "kind"], ["-1", "'=cmd()", "'@a"], ["2", "-3", "'+b"]]


@pytest.mark.parametrize("own", [["weight"], ["position"], ["position", "Weight"]])
def test_the_users_own_position_and_weight_are_kept(tmp_path, own):
    frame = pd.DataFrame({name: np.arange(12) / 2 for name in ["x", *own]})
    ours = ["pdd_" * (name in map(str.lower, own)) + name for name in ("position", "weight")]
    path = write(frame, tmp_path / "out.parquet")
    assert find_weight_name(as_table(path)) == ours[1]
    assert as_table([path, frame], weights=ours[1]).feature_names == list(frame)
    found = pd.read_parquet(write([path, frame], path, [1, 6], weights=ours[1]))
    assert list(found) == [*frame, *ours]
    assert found[own[0]].tolist() == [1.5, 1] and found[ours[0]].tolist() == [1, 6]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "h5"])
def test_a_summary_read_without_weights_has_only_the_original_features(tmp_path, suffix):
    frame = frame_of(np.random.default_rng(0).normal(size=(200, 2)))
    positions, _ = ps.coreset(frame, 40, output=(path := tmp_path / f"summary.{suffix}"))
    assert ps.open_table(path).feature_names == list(frame)
    assert ps.open_table(path, columns=["c00", "weight"]).feature_names == ["c00", "weight"]
    again, _ = ps.coreset(path, 6, output=tmp_path / "again.parquet")
    assert_array_equal(again, ps.coreset(frame.iloc[positions], 6)[0])
    assert_array_equal(pd.read_parquet(tmp_path / "again.parquet").position, positions[again])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_running_summary_starts_with_the_call_that_continues_it(tmp_path, suffix):
    frame, today = frame_of(np.arange(60.0).reshape(30, 2)), tmp_path / f"today.{suffix}"
    getattr(frame, f"to_{suffix}")(today, index=False)
    options = {"weights": "weight", "output": tmp_path / "so_far.parquet"}
    with pytest.warns(ps.DataWarning, match="each row weighs 1"):
        assert ps.coreset(tmp_path / "*", 5, **options)[1].sum() == 30
    assert ps.coreset(tmp_path / "*", 5, **options)[1].sum() == 60
    with pytest.raises(ps.InputError, match="no column 'wieght'"):
        ps.coreset(today, 5, weights="wieght")


def test_the_users_own_position_and_weight_are_features():
    frame = pd.DataFrame({"position": [1, 2, 3, 1, 2, 3], "weight": np.arange(6) + 70.5})
    assert ps.open_table(frame).feature_names == ["position", "weight"]


def test_the_users_own_weight_is_not_mistaken_for_that_of_a_summary(tmp_path):
    frame = pd.DataFrame({"x": np.arange(50.0), "weight": 70.5})
    ps.coreset(frame, 10, output=(path := tmp_path / "summary.parquet"))
    with pytest.raises(ps.InputError, match="give weights='pdd_weight'"):
        ps.coreset([path, frame], 10, weights="weight", output=path)
    for weights in "pdd_weight", "PDD_Weight", -1:
        assert ps.coreset(path, 10, weights=weights, output=path)[1].sum() == 50
        assert list(pd.read_parquet(path)) == ["x", "weight", "position", "pdd_weight"]


@pytest.mark.parametrize("by", [None, "y"])
def test_a_matrix_with_labels_beside_it_merges_with_its_summary(tmp_path, by):
    with h5py.File(today := tmp_path / "today.h5", "w") as file:
        file["X"], file["y"] = np.arange(60.0).reshape(30, 2), np.arange(30) % 3
    ps.coreset(today, 6, by=by, output=(path := tmp_path / "summary.parquet"))
    assert ps.coreset([path, today], 6, by=by, weights="weight", output=path)[1].sum() == 60
    found = pd.read_parquet(path)
    assert_array_equal(found.y, found.column0 // 2 % 3)


@pytest.mark.parametrize("form", ["pandas", "arrow", "parquet"])
def test_lists_of_many_lengths_are_carried_along_but_are_no_features(tmp_path, form):
    tokens = [list(range(1 + row % 3)) if row % 5 else None for row in range(40)]
    frame = pd.DataFrame({"x": np.arange(40.0), "tokens": tokens})
    frame.to_parquet(path := tmp_path / "in.parquet")
    source = {"pandas": frame, "arrow": pa.table(frame), "parquet": path}[form]
    assert ps.open_table(source).feature_names == ["x"]
    positions, _ = ps.coreset(source, 9, output=tmp_path / "out.parquet")
    found = pq.read_table(tmp_path / "out.parquet")["tokens"].to_pylist()
    assert found == [tokens[position] for position in positions]


def test_sources_may_differ_in_their_columns_and_types(tmp_path):
    first = pd.DataFrame({"x": np.array([1], "i2"), "id": [2**60 + 1], "note": [None]})
    second = pd.DataFrame({"id": [0.5], "x": [0.25], "note": ["worn"], "more": ["new"]})
    found = pq.read_table(write(iter([first, second]), tmp_path / "a.parquet", [0, 1], index="id"))
    assert found.drop_columns(["position", "weight"]).to_pydict() == {
        "x": [1, 0.25],
        "id": [str(2**60 + 1), "0.5"],
        "note": [None, "worn"],
        "more": [None, "new"],
    }


def test_an_array_and_its_labels_go_to_hdf5(tmp_path):
    rows = np.arange(36, dtype="f4").reshape(12, 3)
    np.savez(tmp_path / "in.npz", X=rows, y=np.arange(12, dtype="u1"))
    with h5py.File(write(tmp_path / "in.npz", tmp_path / "out.h5")) as file:
        assert (file["column2"].dtype, file["y"].dtype) == ("f4", "u1")
        assert_array_equal(file["column2"], rows[CHOSEN, 2])
        assert_array_equal([file["y"], file["position"], file["weight"][:] - 1], [CHOSEN] * 3)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_an_export_holds_the_prototypes_own_rows(tmp_path, rng, suffix):
    frame = frame_of(rng.normal(size=(300, 2))).assign(id=[f"{n:04}" for n in range(300)])
    model = ps.fit(ps.open_table(frame, index="id"), max_prototypes=20)
    model.export(path := tmp_path / f"out.{suffix}", iter([frame[:99], frame[99:]]))
    model.export(tmp_path / "out.h5", frame)
    found, order = ps.open_table(path, index="id").take(range(len(model))), np.argsort(model.rows)
    assert_array_equal(found.position, model.rows[order])
    assert_array_equal(found[list(frame)], frame.iloc[found.position])
    with h5py.File(tmp_path / "out.h5") as file:
        assert_array_equal(found.weight, file["weights"][:][order])
    for other in frame[::-1], frame[:3]:
        with pytest.raises(ps.InputError, match="give the data that the model was made from"):
            model.export(path, other)


def test_a_failure_leaves_the_input_that_was_to_be_replaced(tmp_path):
    frame_of(np.ones((5, 2))).to_parquet(path := tmp_path / "in.parquet")
    before = path.read_bytes()
    with pytest.raises(ps.InputError, match="Position 5"):
        write(path, path, [1, 5])
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, -2], "row 1 is -2"), ([1, None], "row 1 is missing"), (["a", "b"], "only numbers")],
)
def test_bad_weights_are_refused(weights, message):
    frame = pd.DataFrame({"x": [1.0, 2], "w": weights})
    with pytest.raises(ps.InputError, match=message):
        list(as_table(frame, weights="w").blocks(9))
    with pytest.raises(ps.InputError, match="no column 'weight'"):
        as_table([frame, frame], weights="weight")


def test_more_rows_than_memory_holds_are_written_from_an_iterator(tmp_path):
    job = """
import numpy as np
from pdd_stream.tables import as_table
from pdd_stream.tables.originals import RowWriter
starts = range(0, n_chunks * 20_000, 20_000)
table = as_table(np.random.default_rng(start).random((20_000, 8)) for start in starts)
writer = RowWriter(table, path)
for block in table.blocks(20_000):
    pass
writer.write(((np.arange(20_000) + start, np.ones(20_000)) for start in starts), memory)
result = True
"""
    path = tmp_path / "out.parquet"
    assert peak.within(40 * 10**6, job, {"n_chunks": 1}, n_chunks=40, path=path)
    assert pq.read_metadata(path).num_rows == 800_000
