"""HDF5 and Zarr as their producers write them, and the ways they read as zeros without a word."""

import errno
import pickle
import subprocess
import sys
from zoneinfo import ZoneInfo

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tables as pytables
import zarr
from numpy.testing import assert_array_equal
from saving import hdf5, matlab, read, saved, values_of

import pdd_stream as ps
from pdd_stream.tables import as_table, describe
from pdd_stream.tables.readers.pandas_stores import Placeholder, load_literals

ROWS = np.arange(1.0, 241.0).reshape(60, 4)
LABELS = np.arange(60) % 3

pytestmark = pytest.mark.filterwarnings("error::pdd_stream.runtime.errors.DataWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


def test_several_matrices_are_listed(path):
    hdf5(path, ROWS, beside={"more/Y": -ROWS, "y": LABELS})
    with pytest.raises(ps.InputError, match="set dataset to one of 'X', 'more/Y'"):
        ps.open_table(path)
    with pytest.raises(ps.InputError, match=r"no data set 'Z'.*'X'"):
        ps.open_table(path, dataset="Z")
    assert_array_equal(values_of(ps.open_table(path, dataset="/more")), -ROWS)
    assert ps.open_table(path, dataset="y").shape == (60, 1)
    found = describe(path)
    assert [entry["name"] for entry in found["contents"]] == ["X", "more/Y", "y"]
    assert found["rows"] is None and "several tables" in found["notes"][0]
    found = describe(path, dataset="X")
    assert (found["access"], found["other_columns"]) == ("memory-mapped", ["y"])


@pytest.mark.parametrize("holder", ["/", "X"])
def test_names_and_labels_beside_a_matrix(path, holder):
    tags = np.array([f"é{label}" for label in LABELS], h5py.string_dtype())
    hdf5(path, ROWS, beside={"y": LABELS[:, None], "tag": tags, "classes": [1, 2]})
    with h5py.File(path, "r+") as file:
        file[holder].attrs["feature_names"] = list("abcd")
    table = ps.open_table(path, exclude="b", where={"y": "2"}, index="tag")
    values, usable, index = read(table)
    assert table.feature_names == ["a", "c", "d"]
    assert_array_equal(values, ROWS[:, [0, 2, 3]])
    assert_array_equal(usable, LABELS == 2)
    assert index.dtype.kind == "U" and index.tolist() == tags.tolist()


def test_a_column_of_another_length_is_reported(path):
    with h5py.File(path, "w") as file:
        file.update(a=ROWS[:, 0], b=ROWS[:, 1], c=ROWS[1:, 2])
    with pytest.warns(ps.DataWarning, match="without 60 rows were left out: 'c'"):
        assert ps.open_table(path).feature_names == ["a", "b"]


def test_records_with_text_arrays_and_nesting(path):
    rows = np.zeros(2, [("id", "S3"), ("v", ">f4", 2), ("at", [("x", "i1"), ("y", "<f8")])])
    rows[1] = b"two", (1, 2), (3, 4.5)
    with pytest.warns(ps.DataWarning, match="left out: 'id'"):
        table = ps.open_table(hdf5(path, rows))
    assert table.feature_names == ["v[0]", "v[1]", "at.x", "at.y"]
    assert values_of(table)[1].tolist() == [1, 2, 3, 4.5]
    assert read(ps.open_table(path, index="id"))[2].tolist() == ["", "two"]


def test_types_and_places_that_would_map_wrongly(path, tmp_path):
    narrow = h5py.h5t.STD_I16LE.copy()
    narrow.set_precision(12)
    with h5py.File(path, "w", userblock_size=512) as file:
        file["odd"] = np.ones(3, "u1")
        file["unaligned"] = np.tile(ROWS, (1000, 1))
        h5py.h5d.create(file.id, b"narrow", narrow, h5py.h5s.create_simple(ROWS.shape))
        file["narrow"][:] = -ROWS
        file["linked"] = h5py.ExternalLink(hdf5(tmp_path / "other.h5", 2 * ROWS).name, "X")
        file["dangling"] = h5py.ExternalLink("gone.h5", "X")
        file["loop"] = file
    assert_array_equal(values_of(ps.open_table(path, dataset="narrow")), -ROWS)
    assert_array_equal(values_of(ps.open_table(path, dataset="linked")), 2 * ROWS)
    values = as_table(path, dataset="unaligned").read(0, 60_000).values
    assert values.flags.aligned and values[-1].tolist() == ROWS[-1].tolist()
    with pytest.raises(ps.InputError, match="link leads nowhere"):
        ps.open_table(path, dataset="dangling")


def test_the_callers_own_handle_is_read_as_it_stands(path, tmp_path):
    with h5py.File(hdf5(path, ROWS), "r+") as file:
        file["X"][0] = 0
        for source in (file["X"], file, path):
            assert values_of(ps.open_table(source))[0].tolist() == [0] * 4
    with h5py.File(path) as file:
        hdf5(tmp_path / "new.h5", -ROWS).replace(path)
        assert_array_equal(values_of(ps.open_table(file["X"]))[1:], ROWS[1:])
    with pytest.raises(ps.InputError, match="closed"):
        ps.open_table(file)


def test_a_data_set_that_shrinks_under_its_handle_is_refused(path):
    with h5py.File(hdf5(path, ROWS, maxshape=ROWS.shape), "r+") as file:
        table = ps.open_table(file["X"])
        file["X"].resize(50, axis=0)
        with pytest.raises(ps.InputError, match="changed"):
            values_of(table)


def test_pytables_booleans_are_read_beside_its_times(path):
    kinds = [pytables.Time64Col(pos=0), pytables.BoolCol(pos=1), pytables.Float32Col(pos=2)]
    with pytables.open_file(path, "w") as file:
        log = file.create_table("/", "log", dict(zip(["t", "on", "a"], kinds, strict=True)))
        log.append([(1e9, True, 1.5), (2e9, False, 2.5)])
    assert values_of(ps.open_table(path)).tolist() == [[1, 1.5], [0, 2.5]]


@pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning")
def test_a_pickled_array_of_pandas_can_be_excluded(path):
    pd.DataFrame({"a": [1.0, 2], "s": pd.Series(["x", 1], dtype=object)}).to_hdf(path, key="d")
    with h5py.File(path, "r+") as file:
        pickled = pickle.dumps(pd.arrays.SparseArray(["x", None]))
        file["d/block1_values"][0] = np.frombuffer(pickled, np.uint8)
    assert values_of(ps.open_table(path, exclude="s")).tolist() == [[1], [2]]
    with pytest.raises(ps.InputError, match="never loaded; exclude it"):
        read(ps.open_table(path, index="s"))


def test_a_file_held_by_a_writer_is_refused_and_intact(path):
    hdf5(path, ROWS)
    code = "import h5py, sys; file = h5py.File(sys.argv[1], 'r+'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as writer:
        writer.stdout.readline()
        with pytest.raises(ps.InputError, match="locked by a program that is writing"):
            ps.open_table(path)
        writer.communicate(b"\n")
    assert_array_equal(values_of(ps.open_table(path)), ROWS)


@pytest.mark.parametrize("fault", ["file", "data set", "rows"])
def test_a_virtual_data_set_needs_all_its_sources(tmp_path, fault):
    path, source = saved(tmp_path, "virtual.h5", ROWS), tmp_path / "source1.h5"
    assert str(source) in as_table(path).paths
    source.unlink()
    if fault != "file":
        with h5py.File(source, "w") as file:
            file["X" if fault == "rows" else "other"] = ROWS[:3]
    with pytest.raises(ps.InputError, match=r"source1\.h5, which is missing"):
        ps.open_table(path)


def test_a_short_external_file_is_refused(tmp_path):
    path = saved(tmp_path, "external.h5", ROWS)
    path.with_suffix(".raw").write_bytes(b"short")
    with pytest.raises(ps.InputError, match="missing or too short"):
        ps.open_table(path)


def test_values_that_were_never_written_are_reported(path, tmp_path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("chunks", ROWS.shape, "f8", chunks=(10, 4))[:20] = 1
        file.create_dataset("flat", ROWS.shape, "f8")
        file["X"] = ROWS
        layout = h5py.VirtualLayout((70, 4), "f8")
        layout[:60] = h5py.VirtualSource(file["X"])
        file.create_virtual_dataset("gap", layout)
    messages = {"chunks": "4 of the 6 chunks", "flat": "never written", "gap": "have no source"}
    for name, message in messages.items():
        with pytest.warns(ps.DataWarning, match=message):
            assert not values_of(ps.open_table(path, dataset=name))[-1].any()
    zarr.create_array(tmp_path / "a.zarr", shape=(60, 4), dtype="f8", chunks=(10, 4))[:20] = 1
    with pytest.warns(ps.DataWarning, match="4 of the 6 chunks"):
        ps.open_table(tmp_path / "a.zarr")


@pytest.mark.parametrize("writer", ["h5py", "pandas"])
def test_plugin_compression_loads_its_package_or_names_it(tmp_path, monkeypatch, writer):
    path = saved(tmp_path, "zstd.h5", ROWS)
    if writer == "pandas":  # which compresses the column names too
        frame = pd.DataFrame(ROWS.reshape(2, -1)).add_prefix("sensor_")
        frame.to_hdf(path, key="d", mode="w", complevel=9, complib="blosc")
    monkeypatch.delenv("HDF5_PLUGIN_PATH", raising=False)  # importing netCDF4 sets it
    code = """
import sys, pdd_stream
sys.modules["hdf5plugin"] = None
try:
    pdd_stream.open_table(sys.argv[1])
except pdd_stream.InputError as error:
    print(error)
del sys.modules["hdf5plugin"]
print(next(pdd_stream.open_table(sys.argv[1]).iter_chunks()).sum())
"""
    output = subprocess.check_output([sys.executable, "-c", code, path])
    assert b"[plugins] extra" in output and float(output.split()[-1]) == ROWS.sum()


@pytest.mark.parametrize("layout", [{}, {"compression": "gzip"}])
def test_matlab_variables(path, layout):
    cube = ROWS.reshape(60, 2, 2)
    matlab(path, {"X": cube, "lying": LABELS, "standing": LABELS[:, None], "note": "hi"}, **layout)
    values, usable, index = read(ps.open_table(path, where={"lying": 0}, index="standing"))
    assert_array_equal(values, ROWS)
    assert_array_equal(usable, LABELS == 0)
    assert_array_equal(index, LABELS)


def test_matlab_structs_and_sparse_matrices(path):
    matlab(path, {"log/a": ROWS[:, :1], "log/b": ROWS[:, 1]})
    assert_array_equal(values_of(ps.open_table(path)), ROWS[:, :2])
    matrix = scipy.sparse.csc_matrix(ROWS * (ROWS % 5 == 0))
    with h5py.File(path, "r+") as file:
        group = file.create_group("S")
        group.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(60))
        group.update(
            data=matrix.data, ir=matrix.indices.astype("u8"), jc=matrix.indptr.astype("u8")
        )
    assert_array_equal(values_of(ps.open_table(path, dataset="S")), matrix.toarray())


@pytest.mark.parametrize(
    ("dtype", "fill", "attributes"),
    [
        ("i2", -1, {"scale_factor": np.float32(0.25), "add_offset": np.float32(10)}),
        ("i2", None, {"scale_factor": 0.1}),
        ("i1", -1, {"_Unsigned": "true"}),
        ("f4", None, {}),
        ("i4", None, {}),
        ("f4", -9.9, {"missing_value": np.float32(5), "valid_range": np.float32([2, 200])}),
    ],
)
def test_netcdf_reads_as_its_own_library_reads_it(path, dtype, fill, attributes):
    with netCDF4.Dataset(path, "w") as file:
        for name, size in {"time": 60, "sensor": 4, "ends": 2}.items():
            file.createDimension(name, size)
        file.createVariable("time", "i8", "time")[:] = np.arange(60)
        file["time"].bounds = "time_bounds"
        file.createVariable("time_bounds", "f8", ("time", "ends"))[:] = 0
        variable = file.createVariable("level", dtype, ("time", "sensor"), fill_value=fill)
        variable.setncatts(attributes)
        variable[:59] = ROWS[:59]
    with netCDF4.Dataset(path) as file:
        expected = file["level"][:].astype(float).filled(np.nan)
    values, usable, index = read(ps.open_table(path, index="time", missing="skip"))
    assert_array_equal(values, expected)
    assert usable[30] and not usable[59]
    assert index.dtype == np.int64 and index.tolist() == list(range(60))


def test_netcdf_series_share_a_coordinate(path):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", 60)
        for name, column in zip(["time", "wind", "rain"], ROWS.T, strict=False):
            file.createVariable(name, "f8", "time")[:] = column
    table = ps.open_table(path)
    assert table.feature_names == ["wind", "rain"]
    assert_array_equal(values_of(table), ROWS[:, 1:3])


@pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning")
@pytest.mark.parametrize("layout", [{}, {"format": "table", "data_columns": ["n"]}])
def test_pandas_stores_keep_their_column_order(path, monkeypatch, layout):
    when = pd.date_range("2024-01-01", periods=3, tz="UTC", name="when")
    columns = {"z": [1.5, 2, 3], "n": [4, 5, 6], "site": list("abc"), "é": [7.0, 8, 9], "t": when}
    frame = pd.DataFrame(columns | {"on": [True, False, True]}, index=when)
    frame.to_hdf(path, key="frame", **layout)
    frame["z"].to_hdf(path, key="series", format=layout.get("format"))
    frame[["z", "n"]].set_axis([7, "x"], axis=1).to_hdf(path, key="mixed")
    frame.set_index(["site", "n"])[["z"]].to_hdf(path, key="levels", format=layout.get("format"))
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    with pytest.warns(ps.DataWarning, match="left out: 'site', 't'"):
        table = ps.open_table(path, dataset="frame", index="when")
    values, _, index = read(table)
    assert table.feature_names == ["z", "n", "é", "on"]
    assert_array_equal(values, frame[table.feature_names].astype(float))
    assert_array_equal(index, when.tz_localize(None))
    assert values_of(ps.open_table(path, dataset="series")).tolist() == [[1.5], [2], [3]]
    assert ps.open_table(path, dataset="mixed").feature_names == ["7", "x"]
    table = ps.open_table(path, dataset="levels", index="site")
    assert table.feature_names == ["z"] and read(table)[2].tolist() == list("abc")


def test_pandas_categories_are_labels_and_empty_frames_have_no_rows(path, tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2, 3], "state": pd.Categorical(["run", None, "idle"])})
    frame.to_hdf(path, key="df", format="table")
    frame[["x"]][:0].to_hdf(tmp_path / "empty.h5", key="df")
    table = ps.open_table([tmp_path / "empty.h5", path], where={"state": "run"})
    assert read(table)[1].tolist() == [True, False, False]


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_is_read_without_running_it(tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    plain = {"a": [1, -2.5, None, True, ("é", 2**70), (), (1, 2, 3, 4)]}
    found = load_literals(pickle.dumps([plain, Trap(), plain], protocol))
    assert found[0] == found[2] == plain and isinstance(found[1], Placeholder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:Writing zarr v2")
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
@pytest.mark.parametrize("writer", ["write_h5ad", "write_zarr"])
def test_anndata_annotations(tmp_path, convert, writer):
    anndata = pytest.importorskip("anndata")
    cells = [f"cell{number}" for number in range(60)]
    kinds = pd.Categorical.from_codes(LABELS, ["B", "T", "NK"])
    depth = pd.array([None, *range(1, 60)], "Int64")
    data = anndata.AnnData(
        convert(ROWS * (ROWS % 3 == 0)),
        obs=pd.DataFrame({"kind": kinds, "depth": depth}, index=cells),
        var=pd.DataFrame(index=list("abcd")),
        obsm={"X_pca": ROWS[:, :2]},
    )
    getattr(data, writer)(tmp_path / "cells")
    table = ps.open_table(tmp_path / "cells", where={"kind": "T"}, index="_index")
    values, usable, index = read(table)
    assert_array_equal(values, ROWS * (ROWS % 3 == 0))
    assert_array_equal(usable, LABELS == 1)
    assert (table.feature_names, index.tolist()) == (list("abcd"), cells)
    table = ps.open_table(tmp_path / "cells", dataset="obsm/X_pca", where={"depth": [0, 5]})
    assert np.flatnonzero(read(table)[1]).tolist() == [5]


def test_odd_names_are_columns_and_a_broken_link_is_reported(path):
    with h5py.File(path, "w") as file:
        file["#hits"], file["a"], file["°C".encode("latin-1")] = ROWS.T[:3]
        file["lost"] = h5py.ExternalLink("gone.h5", "/c")
    with pytest.warns(ps.DataWarning, match="lead nowhere, and were left out: 'lost'"):
        assert_array_equal(values_of(ps.open_table(path)), ROWS[:, :3])


def test_virtual_sources_are_found_through_a_link_and_after_a_move(tmp_path, monkeypatch):
    for name in ("real", "elsewhere"):
        (tmp_path / name).mkdir()
    path = saved(tmp_path / "real", "virtual.h5", ROWS)
    (tmp_path / "latest.h5").symlink_to(path)
    assert_array_equal(values_of(ps.open_table(tmp_path / "latest.h5")), ROWS)
    monkeypatch.chdir(tmp_path / "real")
    table = ps.open_table(path.rename(tmp_path / "moved.h5"))
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert_array_equal(values_of(table), ROWS)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_read(path, monkeypatch, code):
    hdf5(path, ROWS, compression="gzip")
    real = h5py.h5f.open

    def without_locks(name, flags, fapl):
        if fapl.get_file_locking()[0]:
            raise OSError(code, "unable to lock file")
        return real(name, flags, fapl=fapl)

    monkeypatch.setattr(h5py.h5f, "open", without_locks)
    assert_array_equal(values_of(ps.open_table(path)), ROWS)


def test_netcdf_short_variables_and_float_limits_on_packed_values(path):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", None)
        for name, rows in {"a": 5, "b": 7, "c": 6}.items():
            file.createVariable(name, "i2", "time")[:rows] = 4000 * np.arange(rows)
        file["c"].setncatts({"scale_factor": 0.5, "valid_range": np.float32([0, 10_000])})
    with netCDF4.Dataset(path) as file:
        expected = [file[name][:].astype(float).filled(np.nan) for name in "abc"]
    assert_array_equal(values_of(ps.open_table(path), 2).T, expected)


def test_a_pandas_table_with_numpy_names_and_a_type_that_h5py_lacks(path):
    days = pd.date_range("2024", periods=60).date
    pd.DataFrame(ROWS, days, list(np.array(list("abcé")))).to_hdf(path, key="d", format="table")
    table = ps.open_table(path)
    assert table.feature_names == list("abcé")
    assert_array_equal(values_of(table), ROWS)


def test_a_relative_zarr_path_is_read_from_another_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    zarr.open_group("a.zarr").create_array("X", data=ROWS)
    tables = ps.open_table("a.zarr"), ps.open_table(zarr.open("a.zarr")["X"])
    monkeypatch.chdir(tmp_path.parent)
    for table in tables:
        assert_array_equal(values_of(table), ROWS)


def test_a_field_of_a_matlab_struct_array(path):
    matlab(path, {"#refs#/a": ROWS, "#refs#/b": -ROWS, "#refs#/c": LABELS, "main": 2 * ROWS})
    with h5py.File(path, "r+") as file:
        file.create_group("trials").attrs["MATLAB_class"] = np.bytes_("struct")
        references = [[file[f"#refs#/{name}"].ref] for name in "ab"]
        file["trials"].create_dataset("X", data=references, dtype=h5py.ref_dtype)
    assert_array_equal(values_of(ps.open_table(path)), 2 * ROWS)
    for name in ("trials/X/1", "#refs#/b"):
        assert_array_equal(values_of(ps.open_table(path, dataset=name)), -ROWS)
    with pytest.raises(ps.InputError, match="one of 'trials/X/0', 'trials/X/1'"):
        ps.open_table(path, dataset="trials/X")
    with h5py.File(path) as file:
        assert_array_equal(values_of(ps.open_table(file[file["trials/X"][1, 0]])), -ROWS)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_netcdf_masked_cells_are_gaps_in_no_fill_mode(path, dtype):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("t", 3)
        variable = file.createVariable("v", dtype, "t", fill_value=False)
        variable[:] = np.ma.array([1, 2, 3], mask=[0, 1, 0])
    assert_array_equal(values_of(ps.open_table(path)).ravel(), [1, np.nan, 3])


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_a_pandas_store_with_a_zoneinfo_index_and_compressed_text(path, layout):
    when = pd.date_range("2020-01-01", periods=60, tz=ZoneInfo("Europe/Berlin"))
    frame = pd.DataFrame({"a": ROWS[:, 0], "site": ["north", "south"] * 30}, when)
    frame.to_hdf(path, key="d", format=layout, complevel=9)
    table = ps.open_table(path, index="index", where={"site": "south"})
    values, usable, index = read(table, memory=10**7)
    assert_array_equal(values, ROWS[:, :1])
    assert_array_equal(index, when.tz_convert(None))
    assert usable.tolist() == [False, True] * 30


@pytest.mark.skipif(pd.__version__ < "3.1", reason="older versions cannot store such an index")
@pytest.mark.parametrize("layout", ["fixed", "table"])
@pytest.mark.parametrize("labels", [["pump", "fan", "pump"], [30, 10, 30]])
def test_a_categorical_index_keeps_its_labels(path, layout, labels):
    index = pd.CategoricalIndex(labels, name="machine")
    pd.DataFrame(ROWS[:3], index).to_hdf(path, key="d", format=layout)
    assert read(ps.open_table(path, index="machine"))[2].tolist() == labels


@pytest.mark.skipif(not hasattr(zarr.Array, "read_chunk_sizes"), reason="needs a newer Zarr")
def test_zarr_chunks_may_differ_in_size(tmp_path):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        chunks = [[10, 35, 15], [1, 3]]
        zarr.create_array(tmp_path / "a", shape=ROWS.shape, chunks=chunks, dtype="f8")[:] = ROWS
        assert_array_equal(values_of(ps.open_table(tmp_path / "a")), ROWS)
