"""Pickle fitted estimators with their scores, so that later versions can be held to them.

Run it once for each release, with that release installed: python freeze.py FOLDER
"""

import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import pdd_stream as ps
from pdd_stream import estimators

NAMES = ("BlendDetector", "CNNDD", "CPDD", "FSEOCC", "FastCPDD", "NNDD", "PDD")
# An estimator remembers how its input was read only if that was more than a plain array or frame.
INPUTS = ("array", "frame", "table")


def readings(seed, rows):
    values = np.random.default_rng(seed).normal([20, 900], [2, 100], (rows, 2)).round(1)
    frame = pd.DataFrame(values, columns=["heat", "pressure"])
    frame.insert(0, "mode", pd.Categorical(np.arange(rows) % 2))
    return frame.assign(id=np.arange(rows))


def as_input(frame, kind):
    if kind == "table":
        frame.loc[3, "heat"] = -9999
        return ps.open_table(frame, index="id", na_values=[-9999], missing="skip")
    return frame.drop(columns="id") if kind == "frame" else frame[["heat", "pressure"]].to_numpy()


def freeze(folder):
    options = {"array": {}, "frame": {"scale": "standard"}, "table": {"scale": "robust"}}
    fitted = {}
    for name in NAMES:
        for kind in INPUTS:
            estimator = getattr(estimators, name)(false_alarm_rate=0.1, **options[kind])
            fitted[f"{name}-{kind}"] = estimator.fit(as_input(readings(1, 60), kind))
    rows = as_input(readings(1, 60), "array")
    fitted["radii-array"] = estimators.PDD(theta=50).fit(rows, radii=np.arange(60))
    fitted["angular-array"] = estimators.NNDD(norm=1, metric="angular", theta=0.01).fit(rows)
    ensemble = estimators.FSEOCC(estimators.PDD(), n_clusters=2, min_cluster_size=20, theta=0)
    fitted["members-array"] = ensemble.fit(rows)
    expected = {}
    for name, estimator in fitted.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(estimator))
        expected[name] = estimator.decision_function(as_input(readings(2, 20), name.split("-")[1]))
    np.savez(folder / "expected.npz", **expected)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with warnings.catch_warnings(action="ignore"):
        freeze(Path(sys.argv[1]))
