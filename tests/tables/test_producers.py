"""One frame gives the same features, categories and ids, whichever library holds or wrote it."""

from datetime import date
from decimal import Decimal

import cftime
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_array_equal
from saving import read, values_of

import pdd_stream as ps
from pdd_stream.tables import as_table

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = np.arange(1.0, 13).reshape(6, 2)
FRAME = pd.DataFrame(
    {
        "a": ROWS[:, 0],
        "lot": ["007", "7.10", "7.1", "07", "7", "70"],
        "when": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(6), "ns"),
        "state": ["run", "idle", "run", None, "é", "run"],
        "b": np.arange(6),
    }
)


def written(write):
    return lambda frame, path: (write(frame, path), path)[1]


def as_xarray(frame):
    return xr.Dataset({name: ("row", column.to_numpy()) for name, column in frame.items()})


def filled(frame):
    return as_xarray(frame.fillna({"state": ""}))


TYPED = {
    "pandas": lambda frame, _: frame,
    "arrow": lambda frame, _: pa.Table.from_pandas(frame),
    "arrow-backed": lambda frame, _: pa.Table.from_pandas(frame).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "parquet": written(pd.DataFrame.to_parquet),
    "pandas table": written(lambda frame, path: frame.to_hdf(path, key="d", format="table")),
}
HOLDERS = TYPED | {
    "polars": lambda frame, _: pl.from_pandas(frame),
    "dict": lambda frame, _: {name: column.to_numpy() for name, column in frame.items()},
    "lazy polars": lambda frame, _: pl.from_pandas(frame).lazy(),
    "xarray": lambda frame, _: as_xarray(frame),
    "pandas fixed": written(lambda frame, path: frame.to_hdf(path, key="d")),
    "netcdf": written(lambda frame, path: filled(frame).to_netcdf(path)),
    "zarr 2": written(lambda frame, path: filled(frame).to_zarr(path, zarr_format=2)),
    "zarr 3": written(lambda frame, path: filled(frame).to_zarr(path, zarr_format=3)),
}


def ids(source, name):
    return read(ps.open_table(source, columns="a", index=name))[2]


def categories(table):
    return np.concatenate([block.categories for block in table.blocks(4)]).T.tolist()


@pytest.mark.parametrize("holder", HOLDERS)
def test_every_holder_agrees_on_what_each_column_is(tmp_path, holder):
    source = HOLDERS[holder](FRAME, tmp_path / "data")
    table = as_table(source, index="lot", with_categories=True)
    assert (table.feature_names, list(table.category_names)) == (["a", "b"], ["state"])
    assert categories(table) == [["run", "idle", "run", "", "é", "run"]]
    assert ids(source, "lot").tolist() == FRAME.lot.tolist()
    assert_array_equal(ids(source, "when"), FRAME.when.to_numpy())


@pytest.mark.parametrize("holder", TYPED)
def test_numeric_categories_and_zones_survive(tmp_path, holder):
    when = pd.date_range("2024-10-27", periods=6, freq="h", tz="Europe/Berlin")
    frame = FRAME[["a"]].assign(site=pd.Categorical([10, 20, None] * 2), when=when)
    source = TYPED[holder](frame, tmp_path / "data")
    table = as_table(source, index="when", with_categories=True)
    assert table.feature_names == ["a"] and categories(table) == [["10", "20", ""] * 2]
    assert table.times_in_utc
    assert_array_equal(ids(source, "when"), when.tz_convert(None))


@pytest.mark.parametrize("holder", ["pandas", "arrow", "arrow-backed", "parquet", "polars"])
def test_long_ids_are_exact_and_lists_go_by_name(tmp_path, holder):
    long = [10**37 + at for at in range(6)]
    frame = FRAME[["a"]].assign(
        long=list(map(Decimal, long)),
        gappy=pd.array([None, *range(2**62, 2**62 + 5)], "Int64"),
        emb=list(ROWS),
    )
    source = HOLDERS[holder](frame, tmp_path / "data")
    assert ids(source, "long").tolist() == list(map(str, long))
    assert ids(source, "gappy").tolist() == [None, *range(2**62, 2**62 + 5)]
    values, usable, _ = read(ps.open_table(source, columns=["emb"], where={"long": long[1]}))
    assert_array_equal(values, ROWS)
    assert np.flatnonzero(usable).tolist() == [1]


@pytest.mark.parametrize("cells", [[2**62 + 1, None], [2**70 + 1, 3], [400_001, "R7"]])
def test_ids_that_are_python_objects_are_not_rounded(cells):
    frame = pd.DataFrame({"a": [1.0, 2], "id": pd.Series(cells, dtype=object)})
    assert list(map(str, ids(frame, "id").tolist())) == list(map(str, cells))


def test_a_declared_filler_among_objects_is_a_gap():
    frame = pd.DataFrame({"a": [1.5, "ERR", 2]})
    assert_array_equal(values_of(ps.open_table(frame, na_values=["ERR"])).T, [[1.5, np.nan, 2]])


def test_far_dates_and_text_views_can_be_gathered():
    days = pd.Series([date(9999, 12, 31)] * 6, dtype="date32[pyarrow]")
    assert ids(FRAME.assign(day=days), "day").tolist() == days.tolist()
    names = [f"row {at}" for at in range(9000)]
    for kind in (pl.String, pl.Categorical):
        frame = pl.DataFrame({"a": np.arange(9000), "id": pl.Series(names, dtype=kind)})
        block = as_table(frame, index="id").gather([8999, 3, 5000])
        values, index = block.values, block.index
        assert values.ravel().tolist() == [8999, 3, 5000]
        assert index.tolist() == ["row 8999", "row 3", "row 5000"]


def test_a_series_of_any_library_is_one_column():
    for series in (pl.Series(ROWS[:, 0]), dd.from_pandas(FRAME.a, 2), xr.DataArray(ROWS[:, 0])):
        assert_array_equal(values_of(ps.open_table(series)), ROWS[:, :1])


def test_sparse_columns_read_as_pandas_expands_them(rng):
    dense = pd.DataFrame(rng.random((40, 6)) * (rng.random((40, 6)) < 0.3)).add_prefix("c")
    dense["c4"] = dense.c4.replace(0, np.nan)
    fills = {"c0": 0.0, "c1": 0.0, "c3": 0.0, "c4": np.nan, "c5": 1.0}
    frame = dense.astype({name: pd.SparseDtype(float, fill) for name, fill in fills.items()})
    table = ps.open_table(frame)
    assert_array_equal(values_of(table, 7), dense)
    assert_array_equal(as_table(table).gather([39, 2, 2]).values, dense.iloc[[39, 2, 2]])


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csc_matrix])
def test_an_anndata_object_reads_as_its_file(tmp_path, convert):
    anndata = pytest.importorskip("anndata")
    obs = pd.DataFrame({"kind": pd.Categorical(list("BTB") * 2)}, index=list("uvwxyz"))
    data = anndata.AnnData(convert(ROWS), obs, pd.DataFrame(index=["g", "h"]), obsm={"e": -ROWS})
    data.write_h5ad(tmp_path / "a.h5ad")
    for source in (data, tmp_path / "a.h5ad", anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")):
        table = ps.open_table(source, index="_index", where={"kind": "T"})
        values, usable, index = read(table)
        assert_array_equal(values, ROWS)
        assert (table.feature_names, index.tolist()) == (["g", "h"], list("uvwxyz"))
        assert np.flatnonzero(usable).tolist() == [1, 4]
        assert_array_equal(values_of(ps.open_table(source, dataset="obsm/e")), -ROWS)
        with pytest.raises(ps.InputError, match="'obsm/e'"):
            ps.open_table(source, dataset="nothing")


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(ROWS, requires_grad=True)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(tensor), batch_size=4)
    for source in (tensor, tensor.bfloat16(), list(tensor.bfloat16()), loader):
        assert_array_equal(values_of(ps.open_table(source)), ROWS)
    assert_array_equal(as_table(tensor.bfloat16()).gather([5, 0]).values, ROWS[[5, 0]])
    with pytest.raises(ps.InputError, match="several tensors"):
        ps.open_table(iter([[tensor, tensor[:, 0]]]))


@pytest.fixture(params=["object", "netcdf", "zarr 2", "zarr 3"])
def held(request, tmp_path):
    def hold(data, name="a"):
        if request.param == "netcdf":
            data.to_netcdf(tmp_path / name)
        elif request.param != "object":
            data.to_zarr(tmp_path / name, zarr_format=int(request.param[-1]))
        return data if request.param == "object" else tmp_path / name

    return hold


def test_coordinates_are_not_features_and_fills_are_gaps(held):
    gappy = np.where(ROWS == 3, np.nan, ROWS)
    series = {"a": ("row", gappy[:, 0]), "b": ("row", gappy[:, 1]), "cal": (("i", "j"), np.eye(2))}
    data = xr.Dataset(series, {"lat": ("row", ROWS[:, 0]), "grid": (("row", "k"), ROWS)})
    data.a.encoding["_FillValue"] = -9999.0
    table = ps.open_table(held(data))
    assert table.feature_names == ["a", "b"]
    assert_array_equal(values_of(table), gappy)


@pytest.mark.parametrize(("labels", "names"), [("pq", "p q"), ((7, 3), "sensor=7 sensor=3")])
def test_a_coordinate_names_the_columns_of_shards(held, labels, names):
    data = xr.Dataset({"v": (("time", "sensor"), ROWS)}, {"sensor": list(labels)})
    table = ps.open_table([held(data), held(data.isel(sensor=[1, 0]), "b")])
    assert table.feature_names == names.split()
    assert_array_equal(values_of(table), np.vstack([ROWS, ROWS]))


@pytest.mark.parametrize(
    "units",
    [
        "days since 1970-1-1",
        "hours since 1900-01-01 00:00:0.0",
        "seconds since 2024-02-29T06:30:15.25Z",
        "minutes since 2024-01-01 12:00:00 -05:30",
        "milliseconds since 2000-01-01",
        "seconds since 2026-03-01 00:00:00 UTC",
    ],
)
def test_times_are_decoded_as_xarray_decodes_them(tmp_path, units):
    counts = [0, 1.5, -3, 20_000, np.nan, 7.25]
    data = xr.Dataset({"a": ("row", ROWS[:, 0]), "t": ("row", counts, {"units": units})})
    data.to_netcdf(tmp_path / "a.nc")
    assert_array_equal(ids(tmp_path / "a.nc", "t"), xr.load_dataset(tmp_path / "a.nc").t)
    assert ps.open_table(tmp_path / "a.nc").feature_names == ["a"]


@pytest.mark.parametrize("records", [False, True])
def test_an_enum_is_a_category_of_its_names(tmp_path, records):
    rows = np.zeros(3, [("a", "f8"), ("state", h5py.enum_dtype({"idle": 0, "run": 4}, ">i2"))])
    rows["state"] = 4, 0, 4
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"log": rows} if records else {name: rows[name] for name in rows.dtype.names})
    table = as_table(tmp_path / "a.h5", with_categories=True)
    assert table.feature_names == ["a"] and categories(table) == [["run", "idle", "run"]]
    for wanted in ("run", 4):
        assert read(ps.open_table(tmp_path / "a.h5", where={"state": wanted}))[1].sum() == 2


def netcdf_times(path, counts, **attributes):
    xr.Dataset({"a": ("row", np.ones(len(counts))), "t": ("row", counts, attributes)}).to_netcdf(
        path
    )
    return ids(path, "t")


@pytest.mark.parametrize(
    ("units", "expected"),
    [
        ("seconds since 2026-03-02 00:00:00 0:00", "2026-03-02T00:00:02"),
        ("hrs since 2026-3-2 6:30 1:00", "2026-03-02T07:30"),
        ("ms since 2026-03-02T06:00:00-0530", "2026-03-02T11:30:00.002"),
        ("Weeks since 2026-03-02 00:00:00 GMT+2", "2026-03-15T22:00"),
        ("days since 2026-03", "2026-03-03"),
    ],
)
def test_an_origin_is_read_however_it_is_spelt(tmp_path, units, expected):
    assert netcdf_times(tmp_path / "a.nc", [2], units=units)[0] == np.datetime64(expected)


@pytest.mark.parametrize(
    ("units", "calendar", "first"),
    [
        ("hours since 1-1-1 00:00:0.0", "standard", 17_750_000),
        ("days since 1500-02-29", "gregorian", 190_000),
        ("days since 1850-03-01 12:00", "noleap", -400),
        ("days since 2023-01-31", "365_day", 0),
    ],
)
def test_old_origins_and_model_calendars_give_the_dates_of_cftime(tmp_path, units, calendar, first):
    counts = first + np.arange(0, 1500, 0.5)
    expected = [time.isoformat() for time in cftime.num2date(counts, units, calendar)]
    found = netcdf_times(tmp_path / "a.nc", counts, units=units, calendar=calendar)
    assert_array_equal(found, np.array(expected, "M8[s]"))


def test_counts_that_give_no_dates_keep_their_origin(tmp_path):
    found = netcdf_times(
        tmp_path / "a.nc", [0, 29], units="days since 2000-02-01", calendar="360_day"
    )
    assert found.tolist() == ["0 days since 2000-02-01", "29 days since 2000-02-01"]


@pytest.mark.parametrize(
    ("name", "attribute"), [("edges", "bounds"), ("edges", "climatology"), ("time_bnds", "note")]
)
def test_the_bounds_of_a_coordinate_are_not_the_table(held, name, attribute):
    days = np.arange(6.0)
    series = {"a": ("time", ROWS[:, 0]), "b": ("time", ROWS[:, 1])}
    series[name] = ("time", "ends"), np.c_[days, days + 1]
    data = xr.Dataset(series, {"time": ("time", days, {attribute: name})})
    assert_array_equal(values_of(ps.open_table(held(data))), ROWS)


@pytest.mark.parametrize("limit_type", ["i2", "f4"])
def test_the_limits_of_packed_values_are_not_applied_to_unpacked_ones(tmp_path, limit_type):
    attrs = {
        "scale_factor": 0.5,
        "add_offset": -50.0,
        "valid_range": np.array([0, 200], limit_type),
    }
    xr.Dataset({"v": ("t", np.int16([20, 110]), attrs)}).to_netcdf(tmp_path / "a.nc")
    data = xr.load_dataset(tmp_path / "a.nc")
    sources = [data, data.fillna(0), data.astype("f4"), data.v.where(data.v < 99)]
    sources.append(xr.load_dataset(tmp_path / "a.nc", mask_and_scale=False))
    if limit_type == "i2":
        data.fillna(0).to_netcdf(tmp_path / "unpacked.nc")
        sources.append(tmp_path / "unpacked.nc")
    for source in sources:
        assert values_of(ps.open_table(source)).tolist() == [[-40], [5]]


def test_an_xarray_object_has_the_gaps_of_its_file(tmp_path):
    data = xr.Dataset({"v": ("t", np.int16([5, -1, 99]), {"valid_max": np.int16(50)})})
    data["w"] = "t", np.float32([1, 9.969209968386869e36, 3])
    fills = {"v": {"_FillValue": -1}, "w": {"_FillValue": None}}
    data.to_netcdf(tmp_path / "a.nc", encoding=fills)
    for source in (tmp_path / "a.nc", xr.load_dataset(tmp_path / "a.nc")):
        assert_array_equal(values_of(ps.open_table(source)), [[5, 1], [np.nan] * 2, [np.nan, 3]])


def test_the_character_arrays_of_classic_netcdf_are_text(tmp_path):
    sites = ["north", "é", "", "up", "north", "x"]
    data = xr.Dataset({"a": ("t", ROWS[:, 0]), "b": ("t", ROWS[:, 1]), "site": ("t", sites)})
    data.to_netcdf(tmp_path / "a.nc", format="NETCDF4_CLASSIC")
    assert ids(tmp_path / "a.nc", "site").tolist() == sites
    data = xr.Dataset({"v": (("t", "sensor"), ROWS)}, {"sensor": ["wind", "rain"]})
    data.to_netcdf(tmp_path / "b.nc", format="NETCDF4_CLASSIC")
    assert ps.open_table(tmp_path / "b.nc").feature_names == ["wind", "rain"]


@pytest.mark.parametrize("holder", ["pandas", "arrow", "parquet", "pandas fixed", "pandas table"])
def test_periods_are_spelt_as_pandas_spells_them(tmp_path, holder):
    for frequency in ("Y", "Q-MAR", "M", "W", "W-WED", "B", "D", "h", "15min", "s", "ms"):
        periods = pd.period_range("1969-12-20", periods=6, freq=frequency, name="when")
        source = HOLDERS[holder](FRAME[["a"]].set_axis(periods), tmp_path / frequency)
        assert ids(source, "when").tolist() == list(map(str, periods)), frequency


def test_a_dask_frame_has_the_rows_that_it_computes(tmp_path, rng):
    frame = pd.DataFrame({"a": rng.random(240), "b": rng.random(240), "key": np.arange(240) % 50})
    lazy = dd.from_pandas(frame, 12)
    lazy.to_parquet(tmp_path)
    for derived in (
        lazy.groupby("key").mean(),
        lazy.random_split([0.8, 0.2], random_state=0)[0],
        dd.read_parquet(tmp_path)[["a"]].sort_values("a"),
    ):
        found = values_of(ps.open_table(derived))
        assert sorted(found.tolist()) == sorted(derived.compute().to_numpy().tolist())
