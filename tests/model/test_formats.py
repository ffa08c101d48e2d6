import hashlib
import resource
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import oracle
import pytest
from model.handmade import model_of, write_table
from numpy.testing import assert_array_equal, assert_equal

import pdd_stream as ps
from pdd_stream.model import Calibration
from pdd_stream.store.transform import Transform

# Written by version 0.1.0 from `pump()`. Never regenerate them: add files for a new format.
FROZEN = Path(__file__).parent / "frozen"
PUMP_ROWS = np.array([[20, 900], [21, 900], [30, 1200], [29, 1100], [19, 950]], np.int16)


def pump():
    return model_of(
        PUMP_ROWS[[0, 2]],
        [0.5, 1.5],
        2.0,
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


def assert_same(found, right):
    assert found.summary() == right.summary()
    for name in ("prototypes", "radii", "rows", "ids", "gains", "held_out"):
        assert_array_equal(getattr(found, name), getattr(right, name), strict=True)
    assert_equal(vars(found.transform), vars(right.transform))
    if right.calibration:
        assert_array_equal(found.calibration.scores, right.calibration.scores)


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
    model = replace(pump(), **changes)
    model.save(tmp_path / "model.h5")
    assert_same(ps.load(tmp_path / "model.h5"), model)
    model.export(tmp_path / "export.h5", model.prototypes)
    assert contents(tmp_path / "export.h5")[1]["X"][1] == model.prototypes.dtype.str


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
        file.attrs["format_version"] = 3
    with pytest.raises(ps.InputError, match=r"format 3.*upgrade"):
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
            replace(pump(), theta=9).save(path)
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


@pytest.mark.parametrize("version", [1, 2])
def test_any_bytes_give_the_model_or_a_refusal(rng, tmp_path, version):
    frozen, path = FROZEN / f"model_v{version}.h5", tmp_path / "model.h5"
    whole, right = np.fromfile(frozen, np.uint8), ps.load(frozen)
    for _ in range(150):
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
