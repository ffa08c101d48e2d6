"""Store what users store, with its scores, so that later versions can be held to it.

Run it once for each release, with that release installed: python freeze.py FOLDER
"""

import os
import pickle
import shutil
import sys
import warnings
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd

import pdd_stream as ps
from pdd_stream import estimators
from pdd_stream.cli import main

ESTIMATORS = ("PDD", "CPDD", "FastCPDD", "NNDD", "CNNDD", "FSEOCC")
JOB = """[jobs.pump]
input = "data/*.csv"
output = "out"
index = "time"
scale = "standard"
false_alarm_rate = 0.05
report = false
"""


def readings(day, rows=240):
    values = np.random.default_rng(day).normal([20, 900, 3], [2, 100, 0.1], (rows, 3))
    frame = pd.DataFrame(values.round(3), columns=["heat", "pressure", "flow"])
    times = pd.date_range(f"2024-03-{day:02}", periods=rows, freq="min")
    return frame.assign(time=times, state=["on", "off"] * (rows // 2))


def freeze():
    normal, probe = readings(1, 400), readings(2, 40)
    probe.loc[::5, "pressure"] += 700
    normal.to_csv("normal.csv", index=False)
    probe.to_csv("probe.csv", index=False)
    table = ps.open_table("normal.csv", index="time", exclude="state")
    model = ps.condense(table, scale="standard", false_alarm_rate=0.05)
    model.save("model.h5")
    model.export("export.h5", table)
    Path("model.pickle").write_bytes(pickle.dumps(model))
    rows = probe[model.feature_names]
    expected = {"score": model.anomaly_score(rows), "p_value": model.p_value(rows)}
    expected |= {"label": model.predict(rows), "share": model.explain(rows).share}
    for name in ESTIMATORS:
        estimator = getattr(estimators, name)(scale="standard", false_alarm_rate=0.05)
        Path(f"{name}.pickle").write_bytes(pickle.dumps(estimator.fit(normal[list(rows)])))
        expected[name] = estimator.decision_function(rows)

    Path("nightly/data").mkdir(parents=True)
    Path("nightly/jobs.toml").write_text(JOB)
    for day in (3, 4):
        readings(day).to_csv(path := f"nightly/data/day-{day}.csv", index=False)
        os.utime(path, (day * 86400, day * 86400))
        assert main(["nightly", "nightly/jobs.toml", "--quiet"]) == 0
    expected["nightly"] = ps.load("nightly/out/model.h5").anomaly_score(rows)
    # These are caches, or hold the paths of the machine that wrote them.
    for name in ("work", "runs"):
        shutil.rmtree(f"nightly/out/{name}", ignore_errors=True)
    for pattern in ("last-run.json", "*lock*", ".*lock*"):
        for path in Path("nightly/out").glob(pattern):
            path.unlink()
    for path in Path("nightly/out/alarms").iterdir():
        path.write_text(path.read_text().replace(f"{Path.cwd()}/nightly/", ""))
    np.savez("expected.npz", **expected)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with chdir(sys.argv[1]), warnings.catch_warnings(action="ignore"):
        freeze()
