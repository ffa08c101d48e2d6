import hashlib
import json
import pickle
import resource
import shutil
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import oracle
import pandas as pd
import pytest
from model.handmade import model_of, write_table
from numpy.testing import assert_array_equal, assert_equal

import pdd_stream as ps
from pdd_stream.model import Calibration
from pdd_stream.model.fitted import as_fitted
from pdd_stream.search.transform import Transform

# Written by version 0.1.0 from `pump()`. Never regenerate them: add files for a new format.
FROZEN = Path(__file__).parent / "frozen"
PUMP_ROWS = np.array([[20, 900], [21, 900], [30, 1200], [29, 1100], [19, 950]], np.int16)


def pump(**changes):
    fields = dict(  # noqa: C408
        prototypes=PUMP_ROWS[[0, 2]],
        radii=[0.5, 1.5],
        theta=2.0,
        transform=Transform("manhattan", np.array([25.0, 1000]), np.array([2.0, 100])),
        rows=[0, 2],
        ids=np.array(["pompe-é", "泵 2"]),
        k=2,
        feature_names=["heat °C", "pressure"],
        index_name="unit",
        n_rows=9,
        n_training=5,
        held_out=[[5, 9]],
        settings={"method": "cpdd", "scale": "robust", "tolerance": 0},
        stats={"bytes_read": 36},
        gains=[3, 2],
        calibration=Calibration([1.0, 2.5, 0.75, 3.0], 0.4, "blocks"),
    )
    return model_of(**fields | changes)


def assert_same(found, right):
    assert found.summary() == right.summary()
    for name in ("prototypes", "radii", "rows", "ids", "gains", "held_out"):
        assert_array_equal(getattr(found, name), getattr(right, name), strict=True)
    assert_equal(vars(as_fitted(found).transform), vars(as_fitted(right).transform))
    if as_fitted(right).calibration:
        assert_array_equal(as_fitted(found).calibration.scores, as_fitted(right).calibration.scores)


def contents(path):
    with h5py.File(path) as file:
        attributes = {name: value for name, value in file.attrs.items() if name != "written_by"}
        return attributes, {name: (x[...], x.dtype.str, dict(x.attrs)) for name, x in file.items()}


def test_the_frozen_model_loads_and_scores():
    model = ps.load(FROZEN / "model_v1.h5")
    assert_same(model, pump())
    rows = [[22, 1000], [30, 1000]]
    assert (model.threshold, model.anomaly_score(rows).tolist()) == (2.5, [2.5, 3.5])
    assert (model.predict(rows).tolist(), model.p_value(rows).tolist()) == ([1, -1], [0.6, 0.2])


def test_the_checksum_is_the_documented_one():
    attributes, arrays = contents(FROZEN / "model_v1.h5")
    stream = b"".join(
        f"{name} {dtype} {'x'.join(map(str, array.shape))}\n".encode() + array.tobytes()
        for name, (array, dtype, _) in sorted(arrays.items())
    )
    assert attributes["sha256"].decode() == hashlib.sha256(stream).hexdigest()


def test_files_are_still_written_as_the_frozen_ones(tmp_path):
    pump().save(tmp_path / "model_v1.h5")
    pump().export(tmp_path / "export_v1.h5", PUMP_ROWS)
    for name in ("model_v1.h5", "export_v1.h5"):
        assert_equal(contents(tmp_path / name), contents(FROZEN / name))


def test_the_frozen_export_opens_as_a_table():
    table = ps.open_table(FROZEN / "export_v1.h5")
    assert table.feature_names == ["heat °C", "pressure"]
    assert_array_equal(next(table.iter_chunks()), PUMP_ROWS[[0, 2]], strict=True)
    with h5py.File(FROZEN / "export_v1.h5") as file:
        assert file["ids"].asstr()[...].tolist() == ["pompe-é", "泵 2"]
        assert file["weights"][...].tolist() == [3, 2]


@pytest.mark.parametrize(
    "changes",
    [
        {"ids": None, "gains": None, "calibration": None, "feature_names": None, "held_out": []},
        {"ids": np.array(["2026-01-02T03:04:05.678", "NaT"], "M8[ms]"), "transform": Transform()},
        {"ids": np.array([2**63 + 1, 0], np.uint64), "complete": False, "exact_radii": False},
        {"ids": np.array(["", ""]), "calibration": Calibration([1.0], 0.5, "random", lapsed=True)},
        {"prototypes": np.eye(2, dtype=bool)},
        {"prototypes": np.eye(2, dtype=np.float16)},
        {
            "prototypes": np.eye(2, 9000),
            "feature_names": [f"gene {n}" for n in range(9000)],
            "transform": Transform(),
        },
        {"prototypes": np.empty((0, 2)), "radii": [], "rows": [], "ids": np.empty(0, "U1")},
    ],
)
def test_round_trip(tmp_path, changes):
    model = pump(**changes)
    model.save(tmp_path / "model.h5")
    assert_same(ps.load(tmp_path / "model.h5"), model)
    model.export(tmp_path / "export.h5", model.prototypes)
    assert contents(tmp_path / "export.h5")[1]["X"][1] == model.prototypes.dtype.str


def test_a_threshold_below_theta_takes_version_3_and_keeps_the_documented_arrays(tmp_path):
    model = pump(theta=9.0)
    model.save(tmp_path / "model.h5")
    attributes, arrays = contents(tmp_path / "model.h5")
    assert (attributes["format_version"], arrays["divisor"][0].tolist()) == (3, [2, 100])
    for again in (ps.load(tmp_path / "model.h5"), pickle.loads(pickle.dumps(model))):
        assert again.threshold == 2.5
        assert_same(again, model)


def test_an_earlier_version_keeps_its_threshold_at_theta(tmp_path):
    path = tmp_path / "model.h5"
    pump(theta=9.0).save(path)
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 1
    stored = ps.load(path)
    stored.save(path)
    assert contents(path)[0]["format_version"] == 1
    for model in (stored, ps.load(path), pickle.loads(pickle.dumps(stored))):
        assert (model.threshold, model.predict([[30, 1000]]).tolist()) == (9, [1])
        # None of the four calibration rows is above theta.
        assert model.false_alarm_interval == (0, pytest.approx(1 - 0.025 ** (1 / 4)))


def test_a_scaled_model_from_condense_has_its_divisor_in_every_version(rng, tmp_path):
    rows = rng.normal(0, [1, 100], (300, 2))
    model = ps.condense(ps.open_table(rows, na_values=-9999), theta=1, scale="standard")
    model.save(tmp_path / "model.h5")
    attributes, arrays = contents(tmp_path / "model.h5")
    assert attributes["format_version"] == 2
    distances = np.linalg.norm((rows[0] - arrays["prototypes"][0]) / arrays["divisor"][0], axis=1)
    assert (distances + arrays["radii"][0]).min() == pytest.approx(model.anomaly_score(rows[0])[0])


@pytest.mark.parametrize("name", ["a.parquet", "a.CSV", "a.csv.gz", "a.npy", "a.xlsx", "a.zarr"])
def test_nothing_is_written_under_the_name_of_a_table_format(tmp_path, name):
    with pytest.raises(ps.InputError, match=r"end it with \.h5"):
        pump().save(tmp_path / name)
    if name not in ("a.parquet", "a.CSV"):  # these get the original rows
        with pytest.raises(ps.InputError, match=r"end it with \.h5"):
            pump().export(tmp_path / name, PUMP_ROWS)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model", "model.hdf5", "model.v2", "from.csv.h5"])
def test_other_names_are_free(tmp_path, name):
    pump().save(tmp_path / name)
    assert_same(ps.load(tmp_path / name), pump())


def test_files_that_are_not_models(tmp_path):
    (tmp_path / "text").write_text("a,b\n1,2\n")
    (tmp_path / "empty").touch()
    data = write_table(tmp_path / "data.h5", PUMP_ROWS)
    for path in (tmp_path / "text", tmp_path / "empty", tmp_path, data, FROZEN / "export_v1.h5"):
        with pytest.raises(ps.InputError, match="not a pdd-stream model"):
            ps.load(path)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        ps.load(tmp_path / "absent.h5")


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    path = shutil.copy(FROZEN / "model_v1.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 4
    with pytest.raises(ps.InputError, match=r"format 4.*upgrade"):
        ps.load(path)


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    whole, path = (FROZEN / "model_v1.h5").read_bytes(), tmp_path / "damaged.h5"
    for size in (20, 1000, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ps.InputError, match="damaged or incomplete"):
            ps.load(path)
    path.write_bytes(whole.replace(np.array([0.5, 1.5]).tobytes(), np.array([0.5, 1.4]).tobytes()))
    with pytest.raises(ps.InputError, match="damaged"):
        ps.load(path)
    for place in range(8, len(whole), 23):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :])
        try:
            model = ps.load(path)
        except ps.InputError as error:
            assert "damaged or incomplete" in str(error), place
        else:
            assert_same(model, pump())  # the byte was padding


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "model.h5"
    pump().save(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            pump(theta=9).save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path]
    assert_same(ps.load(path), pump())


def test_weights_count_the_usable_rows_that_each_prototype_decides(rng, tmp_path):
    rows = rng.normal(size=(9000, 2)).astype(np.float32)
    model, keep = model_of(rows[:30], rng.random(30), 1), rng.random(9000) < 0.7
    path = write_table(tmp_path / "rows.h5", rows)
    model.export(tmp_path / "out.h5", ps.open_table(path, where=keep), memory="5MB")
    deciding = (oracle.distances(rows[keep], rows[:30]) + model.radii).argmin(axis=1)
    weights = contents(tmp_path / "out.h5")[1]["weights"][0]
    assert_array_equal(weights, np.bincount(deciding, minlength=30))
    with pytest.raises(ps.InputError, match="also an input"):
        model.export(path, path)
    assert_array_equal(contents(path)[1]["X"][0], rows)


def test_a_giant_array_is_refused_unread(tmp_path):
    path = shutil.copy(FROZEN / "model_v1.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        del file["prototypes"]
        file.create_dataset("prototypes", (10**13, 2), "f4", chunks=True)
    with pytest.raises(ps.InputError, match="damaged"):
        ps.load(path)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_any_bytes_give_the_model_or_a_refusal(rng, tmp_path, version):
    frozen, path = FROZEN / f"model_v{version}.h5", tmp_path / "model.h5"
    whole, right = np.fromfile(frozen, np.uint8), ps.load(frozen)
    for _ in range(100):
        damaged, start = whole.copy(), rng.integers(len(whole))
        span = damaged[start : start + rng.choice([1, 8, 600])]
        span[:] = rng.integers(256, size=len(span)) * rng.integers(2)
        damaged[: rng.choice([len(whole), rng.integers(len(whole))], p=[0.9, 0.1])].tofile(path)
        with suppress(ps.InputError):
            assert ps.load(path).summary() == right.summary()


def test_the_frozen_blend_model_loads_and_scores():
    """It has a detector for each of two pumps, rolling columns, a category and a filler."""
    model, expected = ps.load(FROZEN / "model_v2.h5"), np.load(FROZEN / "model_v2_scores.npy")
    assert (model.rule, model.groups, model.category_names) == ("blend", ["a", "b"], ["state"])
    assert_array_equal(model.anomaly_score(FROZEN / "model_v2_rows.csv"), expected, strict=True)
    assert_array_equal(next(ps.open_table(FROZEN / "export_v2.h5").iter_chunks()), model.prototypes)


@pytest.mark.parametrize("version", [2, 3])
def test_a_frozen_blend_model_is_saved_again_as_it_was(tmp_path, version):
    ps.load(FROZEN / f"model_v{version}.h5").save(tmp_path / "again.h5")
    found, right = contents(tmp_path / "again.h5"), contents(FROZEN / f"model_v{version}.h5")
    assert found[0]["format_version"] == version
    headers = [json.loads(arrays.pop("metadata")[0][0]) for _, arrays in (found, right)]
    assert_equal(found[1], right[1])
    # The recipe of version 2 gained keys before its release.
    recipes = [header.pop("recipe") for header in headers]
    assert headers[0] == headers[1]
    assert recipes[0].items() >= recipes[1].items()


def test_the_frozen_models_of_version_3_load_and_score():
    """The blend tolerates a blank, a changed constant and a category; the ball is below theta."""
    rows, expected = (
        FROZEN / "model_v3_rows.csv",
        pd.read_csv(FROZEN / "model_v3_scores.csv", float_precision="round_trip"),
    )
    blend = ps.load(FROZEN / "model_v3.h5")
    assert_array_equal(blend.anomaly_score(rows), expected.score)
    assert_array_equal(blend.predict(rows), expected.label)
    assert_same(ps.load(FROZEN / "model_v3_ball.h5"), pump(theta=9.0))


def test_the_frozen_temporal_model_loads_and_scores():
    """It has two pumps, a condition, a counter, gaps and a category. One sensor gets stuck."""
    model, rows = ps.load(FROZEN / "model_v3_temporal.h5"), FROZEN / "model_v3_temporal_rows.csv"
    assert (model.temporal, model.conditions, model.groups) == (True, ["s0"], ["a", "b"])
    # Logarithms may differ in their last digit from one system to another.
    expected = np.load(FROZEN / "model_v3_temporal_scores.npy")
    np.testing.assert_allclose(model.anomaly_score(rows), expected, rtol=1e-12)
    assert model.incidents(rows, once_in=200)[0].symptoms["s2"] == "stuck"
