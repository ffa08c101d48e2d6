"""What a column is, in every format; ids that are never altered; fillers; feature maps."""

import json
from decimal import Decimal
from functools import partial

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from saving import hdf5, read, values_of

import pdd_stream as ps
from pdd_stream.tables import as_table, describe, no_rows_error
from pdd_stream.tables.cache import copy_table
from pdd_stream.tables.ids import join_ids, pack_ids, spell_ids, unpack_ids

pytestmark = pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")

open_for_fit = partial(as_table, with_categories=True)

PLANT = pd.DataFrame(
    {
        "when": pd.date_range("2024-01-13", periods=6, freq="h"),
        "heat": [20.5, np.nan, 21.5, -9999, 22.5, 23.5],
        "protocol": ["tcp", "udp", "", "tcp", "gre", "tcp"],
        "port": [80.0, 443, np.nan, 80, 80, 22],
        "count": [1, 2, 3, 4, 5, 6],
        "lot": ["7.1", "7.10", "007", "7", "7.2", "7.20"],
    }
)


def in_format(kind, frame, folder):
    path = folder / f"plant.{kind}"
    if kind == "frame":
        return frame
    if kind == "arrow":
        return pa.table(frame)
    if kind == "csv":
        frame.to_csv(path, index=False)
    elif kind == "parquet":
        frame.to_parquet(path)
    elif kind == "h5":
        with h5py.File(path, "w", track_order=True) as file:
            for name, column in frame.items():
                text = column.dtype.kind not in "if"
                file[name] = column.astype(str).tolist() if text else column.to_numpy()
    else:
        data = pytest.importorskip("xarray").Dataset(
            {
                name: ("row", item.to_numpy(None if item.dtype.kind in "ifM" else object))
                for name, item in frame.items()
            }
        )
        data.to_netcdf(path) if kind == "nc" else data.to_zarr(path, consolidated=False)
    return path


@pytest.mark.parametrize("kind", ["frame", "arrow", "csv", "parquet", "h5", "nc", "zarr"])
def test_one_frame_gives_the_same_features_from_every_format(kind, tmp_path):
    source = in_format(kind, PLANT, tmp_path)
    options = {"index": "lot", "categories": "port", "na_values": -9999}
    assert sorted(ps.open_table(source, **options).feature_names) == ["count", "heat"]
    with pytest.warns(ps.DataWarning, match="left out: 'when'.$"):
        table = open_for_fit(source, **options)
    (block,) = table.blocks(100)
    numbers = dict(zip(table.feature_names, block.values.T, strict=True))
    assert_array_equal(numbers["heat"], [20.5, np.nan, 21.5, np.nan, 22.5, 23.5])
    assert dict(zip(table.category_names, block.categories.T.tolist(), strict=True)) == {
        "protocol": ["tcp", "udp", "", "tcp", "gre", "tcp"],
        "port": ["80", "443", "", "80", "80", "22"],
    }
    assert block.index.tolist() == PLANT.lot.tolist()
    for lot, row in ("7.1", 0), ("7.10", 1), ("007", 2), ("7", 3):
        table = ps.open_table(source, columns="count", where={"lot": lot})
        assert np.flatnonzero(read(table)[1]).tolist() == [row]


def test_info_lists_the_schema(tmp_path):
    path = in_format("parquet", PLANT, tmp_path)
    found = describe(path, index="lot", group="protocol", categories="port")
    assert [(item["column"], item["kind"], item["use"]) for item in found["schema"]] == [
        ("when", "time", "left out"),
        ("heat", "number", "feature"),
        ("protocol", "text", "group"),
        ("port", "category", "category, for fit"),
        ("count", "number", "feature"),
        ("lot", "text", "index"),
    ]
    json.dumps(found)


def test_a_table_for_fit_takes_gaps_unless_told_otherwise():
    rows = np.array([[1.0, np.nan], [2, 3]])
    assert read(open_for_fit(rows))[1].all()
    assert read(open_for_fit(rows, missing="skip"))[1].tolist() == [False, True]
    with pytest.raises(ps.InputError, match="NaN"):
        read(open_for_fit(ps.open_table(rows, missing="error")))
    with pytest.raises(ps.InputError, match="infinity in column 1"):
        read(open_for_fit(np.array([[np.nan, np.inf]])))


def test_a_blank_column_takes_its_kind_from_another_shard():
    shards = [pd.DataFrame({"a": [1.0], "note": [note]}) for note in (None, "worn")]
    table = open_for_fit(shards)
    assert table.feature_names == ["a"]
    assert table.read(0, 2).categories.tolist() == [[""], ["worn"]]
    assert table.without_categories(["note"]).read(0, 2).categories is None


def test_messages_count_columns_as_exclude_does():
    rows = np.array([[0, 1, 2, np.nan]])
    with pytest.raises(ps.InputError, match="column 3,"):
        read(ps.open_table(rows, index=0, exclude=1))
    table = as_table(rows, index=0, missing="skip")
    assert list(table.column_labels) == [1, 2, 3]
    assert "value in '3'" in str(no_rows_error(table))


def test_a_list_column_is_chosen_by_its_name():
    table = pa.table({"a": [1.0], "emb": [[2.0, 3.0]]})
    assert values_of(ps.open_table(table, columns=["emb"])).tolist() == [[2, 3]]
    assert values_of(ps.open_table(table, exclude="emb")).tolist() == [[1]]


@pytest.mark.parametrize(
    ("column", "fillers"),
    [
        (np.array([1, -9999.9, 3], "f4"), -9999.9),
        (np.array([1, 2**63 - 1, 3]), {"x": [2**63 - 1]}),
        (np.array([1, 255, 3], "u1"), ["255", -1, 0.5, "inf"]),
        ([1, np.inf, 3], np.inf),
        (["1", "ERR", "3"], "ERR"),
        ([1, "ERR", 3.0], "ERR"),
    ],
)
def test_fillers_are_gaps(column, fillers):
    table = ps.open_table(pd.DataFrame({"x": column}), na_values=fillers)
    assert_array_equal(values_of(table)[:, 0], [1, np.nan, 3])


def test_a_columns_fillers_leave_the_others_alone():
    rows = np.array([[0.0, 0], [-1, -1]])
    assert_array_equal(values_of(ps.open_table(rows, na_values={1: 0})), [[0, np.nan], [-1, -1]])
    assert rows[0, 1] == 0
    with pytest.raises(ps.InputError, match="no column 'z'"):
        ps.open_table(rows, na_values={"z": 0})


IDS = [
    np.array([2**60 + 1, 2]),
    np.array([2**60 + 1, None], object),
    np.array(["007", "é"]),
    np.array(["x" * 100, ""], np.dtypes.StringDType()),
    np.array(["2024-01-01T00:00:00.000000001", "NaT"], "M8[ns]"),
    np.array([0.1, 2.5], "f4"),
]


@pytest.mark.parametrize("ids", IDS)
def test_ids_are_packed_exactly(ids):
    assert_array_equal(unpack_ids(pack_ids(ids)), ids, strict=True)


def test_ids_are_joined_and_spelled_without_rounding():
    assert join_ids([IDS[0], np.array([np.nan, 3])]).tolist() == [2**60 + 1, 2, None, 3]
    assert join_ids([IDS[0], IDS[2]]).tolist() == [str(2**60 + 1), "2", "007", "é"]
    for ones in [1], [1.0], ["1"], ["1.00"], np.array([Decimal(1)]):
        assert spell_ids(np.array(ones)).tolist() == ["1"]


def test_where_counts_nanoseconds():
    times = pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(np.arange(3), "ns")
    frame = pd.DataFrame({"a": [1.0, 2, 3], "t": times})
    for wanted in times[1], "2024-01-01T01:00:00.000000001+01:00":
        assert read(ps.open_table(frame, where={"t": wanted}))[1].tolist() == [False, True, False]


@pytest.mark.parametrize("to_disk", [False, True])
def test_a_copy_keeps_ids_and_categories_and_one_long_id_widens_no_other(tmp_path, to_disk):
    ids = [f"id{row}" if row != 2500 else "x" * 5000 for row in range(5000)]
    units = pd.array([None if row == 7 else 2**60 + row for row in range(5000)], "Int64")
    frame = pd.DataFrame({"a": 1.0, "id": ids, "unit": units, "kind": ["p", "q"] * 2500})
    chunks = (frame[start : start + 700] for start in range(0, 5000, 700))
    copy = copy_table(
        open_for_fit(chunks, index="id", group="unit"), lambda: tmp_path, 10**8, to_disk
    )
    block = copy.gather([4999, 7, 2500])
    assert block.index.tolist() == [ids[4999], "id7", ids[2500]]
    assert block.group.tolist() == [2**60 + 4999, None, 2**60 + 2500]
    assert block.categories.tolist() == [["q"], ["q"], ["p"]]
    assert copy.read(0, 5000).index.tolist() == ids
    assert (copy.group_name, copy.spec.categories) == ("unit", ("kind",))
    assert copy.resident_bytes + sum(item.stat().st_size for item in tmp_path.rglob("*")) < 500_000


@pytest.mark.parametrize("named", [True, False])
def test_a_copy_without_a_category_still_tells_how_its_original_was_read(tmp_path, named):
    frame = PLANT[["count", "heat", "lot", "protocol"]].assign(lot=list("uvwxyz"))
    table = open_for_fit(frame if named else frame.to_numpy(), index=0, na_values=-9999)
    copy = copy_table(table, lambda: tmp_path, 10**8)
    wanted, found = (item.without_categories(table.spec.categories[:1]) for item in (table, copy))
    assert found.spec == wanted.spec and found.column_labels == wanted.column_labels
    assert found.read(0, 6).categories.ravel().tolist() == PLANT.protocol.tolist()


@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_a_damaged_copy_is_made_again(tmp_path, damage):
    path, work = in_format("parquet", PLANT, tmp_path), tmp_path / "work"
    work.mkdir()

    def copied():
        table = as_table(path, index="lot", missing="skip")
        return read(copy_table(table, lambda: work, 10**8, to_disk=True))

    expected = copied()
    for file in sorted(work.glob("*/*")):
        data = file.read_bytes()
        file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]) * (damage == "flip"))
        if damage == "delete":
            file.unlink()
        for found, wanted in zip(copied(), expected, strict=True):
            assert_array_equal(found, wanted)


@pytest.mark.parametrize("axis", [1, 2, -1])
@pytest.mark.parametrize("kind", ["array", "npy", "chunked", "shards", "iterator"])
def test_each_position_of_a_feature_map_is_a_row(tmp_path, rng, axis, kind):
    maps = rng.random((5, 2, 3, 4))
    np.save(tmp_path / "maps.npy", maps)
    source = {
        "array": maps,
        "npy": tmp_path / "maps.npy",
        "chunked": hdf5(tmp_path / "maps.h5", maps, chunks=(2, 2, 3, 2)),
        "shards": [maps[:2], maps[2:]],
        "iterator": iter([maps[:2], maps[2:]]),
    }[kind]
    table = ps.open_table(source, channel_axis=axis)
    rows = np.moveaxis(maps, axis, -1).reshape(-1, maps.shape[axis])
    blocks = list(table.blocks(5))
    assert_array_equal(np.concatenate([block.values for block in blocks]), rows)
    images = np.repeat(range(5), len(rows) // 5)
    assert_array_equal(np.concatenate([block.group for block in blocks]), images)
    if kind != "iterator":
        assert_array_equal(as_table(table).gather([29, 0, 13]).values, rows[[29, 0, 13]])


def test_feature_maps_are_filtered_and_named_by_what_lies_beside_them(tmp_path):
    path = hdf5(tmp_path / "a.h5", np.ones((2, 3, 4)), beside={"y": [0, 1], "name": ["p", "q"]})
    _, block, _ = ps.open_table(path, channel_axis=-1, where={"y": 1}, group="name").blocks(2)
    assert (block.usable.tolist(), block.group.tolist()) == ([False, True], ["p", "q"])
    with pytest.raises(ps.InputError, match="does not suit"):
        ps.open_table(np.ones((2, 3)), channel_axis=1)
    with pytest.raises(ps.InputError, match="set channel_axis"):
        ps.open_table(np.broadcast_to(0.0, (2, 64, 64, 2048)))


@pytest.mark.filterwarnings("ignore:Columns .* left out")
def test_no_values_months_and_durations_are_alike_in_every_format(tmp_path):
    frame = pd.DataFrame({"a": [1.5, 2.5], "none": None, "took": pd.to_timedelta([1, 90], "h")})
    frame["month"] = pd.period_range("2024-01", periods=2, freq="M")
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_csv(tmp_path / "t.csv", index=False)
    for source in (frame, tmp_path / "t.parquet", tmp_path / "t.csv"):
        table = open_for_fit(source)
        assert (table.feature_names, table.category_names) == (["a", "none"], [])
    for source in (frame, tmp_path / "t.parquet"):
        assert ps.open_table(source).feature_names == ["a"]
