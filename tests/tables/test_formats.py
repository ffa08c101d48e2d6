"""One table reads the same, and gives the same model, however it was saved."""

import gzip
import json
import pickle
import sys

import dask.array
import h5py
import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
import zarr
from numpy.testing import assert_array_equal
from saving import WRITERS, frame_of, hdf5, read, saved, values_of

import pdd_stream as ps
from pdd_stream.tables import as_table, describe

ROWS = np.random.default_rng(0).normal(size=(300, 4))
ROWS[::7, 1] = 0

OBJECTS = {
    "list of lists": ROWS.tolist,
    "strided": lambda: np.repeat(ROWS, 2, axis=1)[:, ::2],
    "objects": lambda: ROWS.astype(object),
    "list of chunks": lambda: [ROWS[:1], ROWS[1:1], ROWS[1:]],
    "iterator": lambda: iter(np.array_split(ROWS, 7)),
    "iterator of frames": lambda: (frame_of(ROWS[at : at + 90]) for at in range(0, 300, 90)),
    "frame": lambda: frame_of(ROWS),
    "dict": lambda: dict(frame_of(ROWS).items()),
    "nullable frame": lambda: frame_of(ROWS).astype("Float64"),
    "arrow": lambda: pa.Table.from_pandas(frame_of(ROWS)),
    "arrow stream": lambda: pa.Table.from_pandas(frame_of(ROWS)).to_reader(64),
    "arrow lists": lambda: pa.table({"embedding": ROWS.tolist()}),
    "dask": lambda: dask.array.from_array(ROWS, chunks=((1, 200, 99), (3, 1))),
    "zarr": lambda: zarr.array(ROWS, chunks=(70, 2)),
    "scipy": lambda: scipy.sparse.coo_array(ROWS),
}


def condensed(source):
    model = ps.condense(source, k=4, theta=1.5, seed=1)
    return model.rows.tolist(), model.prototypes.tolist(), model.radii.tolist()


@pytest.fixture(scope="module")
def reference():
    found = condensed(ROWS)
    assert len(found[0]) > 10
    return found


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows_and_model(tmp_path, name, reference):
    path = saved(tmp_path, name, ROWS)
    table = as_table(path)
    assert table.shape == ROWS.shape
    assert_array_equal(values_of(table), ROWS)
    for block in table.blocks(41, table.min_memory):
        assert 0 < len(block.values) <= 41
        assert block.values.flags.c_contiguous and block.values.flags.aligned
        assert block.values.dtype == np.float64
        assert_array_equal(block.values, ROWS[block.start : block.start + len(block.values)])
    assert_array_equal(table.gather([299, 0, 41, 0]).values, ROWS[[299, 0, 41, 0]])
    assert_array_equal(values_of(ps.open_table(path, columns=[3, "0"])), ROWS[:, [3, 0]])
    if table.portable and table.seekable:
        assert_array_equal(pickle.loads(pickle.dumps(table)).read(5, 90).values, ROWS[5:90])
    for stretch in table.split(70) if table.portable else ():
        assert_array_equal(values_of(pickle.loads(pickle.dumps(stretch))), ROWS[stretch.span])
    found = json.loads(json.dumps(describe(path)))
    assert (found["rows"], found["columns"], found["notes"]) == (300, 4, [])
    assert condensed(path) == reference


@pytest.mark.parametrize("name", OBJECTS)
def test_every_object_gives_the_same_rows_and_model(name, reference):
    assert_array_equal(values_of(ps.open_table(OBJECTS[name]())), ROWS)
    assert condensed(OBJECTS[name]()) == reference


def test_uneven_shards_give_the_model_of_their_concatenation(tmp_path, reference):
    for number, part in enumerate([ROWS[:17], ROWS[:0], ROWS[17:]]):
        hdf5(tmp_path / f"part{number}.h5", part)
    assert condensed(tmp_path / "part*.h5") == reference
    mixed = [saved(tmp_path, "commas.csv", ROWS[:100]), tmp_path / "turned.parquet", ROWS[250:]]
    frame_of(ROWS[100:250]).iloc[:, ::-1].to_parquet(mixed[1])
    assert condensed(mixed) == reference


@pytest.mark.parametrize("chunks", [(100, 8), (4000, 1), (1500, 3), (4000, 8)])
@pytest.mark.parametrize("spare", [0, 10**6])
def test_each_chunk_is_decoded_about_once_a_pass(tmp_path, rng, monkeypatch, chunks, spare):
    rows = rng.random((4000, 8))
    table = ps.open_table(hdf5(tmp_path / "a.h5", rows, chunks=chunks, compression="gzip"))
    touched, get = [], h5py.Dataset.__getitem__

    def counting(dataset, key):
        region = np.zeros(rows.shape, bool)
        region[key] = True
        touched.extend(str(chunk) for chunk in dataset.iter_chunks() if region[chunk].any())
        return get(dataset, key)

    monkeypatch.setattr(h5py.Dataset, "__getitem__", counting)
    assert_array_equal(read(table, 64, as_table(table).min_memory + spare)[0], rows)
    assert len(touched) == len(set(touched))


def test_a_chunk_beyond_the_budget_is_refused_before_any_reading(tmp_path):
    rows = np.zeros((100_000, 4))
    table = ps.open_table(hdf5(tmp_path / "a.h5", rows, chunks=rows.shape, compression="gzip"))
    with pytest.raises(ps.InputError, match=r"chunk of .*a\.h5; give at least 13MB"):
        as_table(table).blocks(10, memory=10**6)


def test_too_many_columns_are_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("X", (3, 10**9), "f4")
    with pytest.raises(ps.InputError, match="limit of 4,194,304"):
        ps.open_table(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.h5", b"", "is empty"),
        ("a.h5", b"a,b\n1,2\n", "not in the format"),
        ("a.nc", b"CDF\x01\0\0\0\0", "nccopy"),
        ("a.mat", b"MATLAB 5.0 MAT-file", r"-v7\.3"),
        ("a.xlsx", b"PK\x03\x04....", "save the table as CSV"),
        ("a.pkl", pickle.dumps([1]), "never loaded"),
        ("a.gz", gzip.compress(b"@relation r\n@attribute a real\n@data\n1\n", mtime=0), "is ARFF"),
        ("data", b"% iris\n\n@RELATION iris\n@ATTRIBUTE a REAL\n@DATA\n1\n", "ARFF"),
        ("data", b'{"a": 1, "b": 2}\n', "JSON"),
        ("data", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "spreadsheet other than .xlsx"),
        ("data", b"ARROW1\0\0", "Feather"),
        ("data", b"<!DOCTYPE html>\n", "HTML"),
        ("a.orc", b"ORC\x11\0\0", "ORC"),
        ("a.csv", b"version https://git-lfs.github.com/spec/v1\nsize 12\n", "LFS pointer"),
        ("a.bin", bytes(range(256)), "neither UTF-8 text"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ps.InputError, match=message):
        ps.open_table(tmp_path / name)


@pytest.mark.parametrize("name", ["contiguous.h5", "rows.npy", "groups.parquet", "packed.csv.gz"])
def test_a_truncated_file_is_refused(tmp_path, name):
    path = saved(tmp_path, name, ROWS)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(ps.InputError, match=name):
        values_of(ps.open_table(path))


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [
        ("commas.csv", "pyarrow", "csv"),
        ("groups.parquet", "pyarrow", "parquet"),
        ("array.zarr", "zarr", "zarr"),
    ],
)
def test_a_missing_package_names_its_extra(tmp_path, monkeypatch, name, package, extra):
    path = saved(tmp_path, name, ROWS)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ps.InputError, match=rf"\[{extra}\] extra"):
        ps.open_table(path)


@pytest.mark.filterwarnings("ignore::pdd_stream.runtime.errors.DataWarning")
def test_files_by_other_producers(real_data):
    records = json.loads((real_data / "foreign" / "manifest.json").read_text())
    assert records
    for record in records:
        table = ps.open_table(
            real_data / "foreign" / record["file"], dataset=record["path"], missing="skip"
        )
        values, usable, _ = read(table, 7)
        found = {
            "rows": table.shape[0],
            "features": table.shape[1],
            "sum": pytest.approx(np.nansum(values, dtype=float), rel=1e-12),
            "last_row_sum": pytest.approx(np.nansum(values[-1], dtype=float), rel=1e-12),
            "missing": np.isnan(values).sum(),
            "complete_rows": usable.sum(),
        }
        assert found == {key: record[key] for key in found}, record["file"]
        assert values.dtype == np.dtype(record["dtype"]).newbyteorder("=")
