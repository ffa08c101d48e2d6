"""What users stored with a release opens, and scores the same to the last bit."""

import json
import os
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from cli.running import run
from numpy.testing import assert_array_equal
from released.freeze import ESTIMATORS, readings

import pdd_stream as ps

STORED = Path(__file__).parent / "0.1.0"
EXPECTED = dict(np.load(STORED / "expected.npz"))
PROBE = pd.read_csv(STORED / "probe.csv")[["heat", "pressure", "flow"]]


def unpickled(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("form", ["file", "pickle", "saved again", "pickled again"])
def test_the_model_scores_as_it_did(form, tmp_path):
    model = unpickled("model") if "pickle" in form else ps.load(STORED / "model.h5")
    if form == "saved again":
        model.save(tmp_path / "again.h5")
        with h5py.File(tmp_path / "again.h5") as file:
            assert file.attrs["format_version"] == 1
        model = ps.load(tmp_path / "again.h5")
    elif form == "pickled again":
        model = pickle.loads(pickle.dumps(model))
    assert_array_equal(model.anomaly_score(PROBE), EXPECTED["score"], strict=True)
    assert_array_equal(model.p_value(PROBE), EXPECTED["p_value"], strict=True)
    assert_array_equal(model.predict(PROBE), EXPECTED["label"], strict=True)
    assert_array_equal(model.explain(PROBE).share, EXPECTED["share"], strict=True)
    assert ps.verify(model, ps.open_table(STORED / "normal.csv", index="time", exclude="state"))


@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_scores_as_it_did(name):
    assert_array_equal(unpickled(name).decision_function(PROBE), EXPECTED[name], strict=True)


def test_the_export_holds_the_prototypes():
    table, model = ps.open_table(STORED / "export.h5"), ps.load(STORED / "model.h5")
    assert table.feature_names == list(PROBE)
    assert_array_equal(next(table.iter_chunks()), model.prototypes, strict=True)


def test_the_nightly_job_goes_on(tmp_path):
    shutil.copytree(STORED / "nightly", tmp_path, dirs_exist_ok=True)
    for day in (3, 4):
        os.utime(tmp_path / f"data/day-{day}.csv", (day * 86400, day * 86400))
    before = ps.load(tmp_path / "out/model.h5")
    assert_array_equal(before.anomaly_score(PROBE), EXPECTED["nightly"], strict=True)

    readings(5).to_csv(tmp_path / "data/day-5.csv", index=False)
    os.utime(tmp_path / "data/day-5.csv", (5 * 86400, 5 * 86400))
    assert run("nightly", tmp_path / "jobs.toml", "--quiet").status == 0
    after = ps.load(tmp_path / "out/model.h5")
    assert (after.n_rows, after.theta) == (before.n_rows + 240, before.theta)
    assert (after.feature_names, after.ids.dtype) == (before.feature_names, before.ids.dtype)
    assert json.loads((tmp_path / "out/state.json").read_text())["published"]["updates"] == 2
