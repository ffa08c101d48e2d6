"""A pump that logs one file a day, and the nightly job that watches it."""

import json
import os
from pathlib import Path

import numpy as np
import oracle
import pandas as pd
from cli.running import run

import pdd_stream as ps
from pdd_stream.model.fitted import as_fitted

SENSORS = ["flow", "pressure", "heat"]
FIRST_DAY = pd.Timestamp("2024-03-01")


class Plant:
    def __init__(self, root, rows=1000, **keys):
        self.root, self.rows, self.out = root, rows, root / "out"
        self.config = root / "jobs.toml"
        (root / "data").mkdir(exist_ok=True)
        self.configure(**keys)

    def configure(self, extra="", **keys):
        defaults = {"input": "data/*.parquet", "output": "out", "index": "time", "report": False}
        keys = {key: value for key, value in (defaults | keys).items() if value is not None}
        lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
        self.config.write_text("\n".join(["[jobs.pump]", *lines, extra]))

    def frame(self, day, fault=None):
        """A day's readings. In the rows `fault`, the pressure is far too high."""
        values = np.random.default_rng(day).normal(size=(self.rows, len(SENSORS)))
        if fault is not None:
            values[fault, 1] += 30
        frame = pd.DataFrame(values, columns=SENSORS)
        start = FIRST_DAY + pd.Timedelta(days=day - 1)
        return frame.assign(time=pd.date_range(start, periods=self.rows, freq="10s"))

    def log(self, day, fault=None, *, frame=None, cut=False, suffix="parquet"):
        path = self.root / "data" / f"day-{day}.{suffix}"
        frame = self.frame(day, fault) if frame is None else frame
        (frame.to_csv if suffix == "csv" else frame.to_parquet)(path, index=False)
        if cut:
            os.truncate(path, path.stat().st_size // 2)
        evening = (FIRST_DAY + pd.Timedelta(days=day)).timestamp()
        os.utime(path, (evening, evening))
        return path

    def night(self, *arguments):
        """Run the job, and return its record with the exit status and the log added."""
        done = run("nightly", self.config, "--json", *arguments)
        return done.json["jobs"][0] | {"exit": done.status, "log": done.err}

    @property
    def last_record(self):
        return json.loads((self.out / "last-run.json").read_text())

    @property
    def model(self):
        return ps.load(self.out / "model.h5")

    @property
    def model_bytes(self):
        return (self.out / "model.h5").read_bytes()

    def check_model(self, paths, without_alarms=True):
        """Test the published model by brute force on these files, less the rows in alarm lists."""
        model, frames = self.model, [read(path) for path in paths]
        lists = sorted((self.out / "alarms").glob("*.csv")) if without_alarms else []
        alarms = {time for path in lists for time in pd.read_csv(path, parse_dates=["time"]).time}
        table = pd.concat(frames, ignore_index=True)
        training = ~table.time.isin(list(alarms)).to_numpy()
        for start, stop in model.held_out:
            training[start:stop] = False
        rows = table[SENSORS].to_numpy()
        assert (model.n_rows, model.n_training) == (len(rows), training.sum())
        assert training[model.rows].all()
        np.testing.assert_array_equal(model.prototypes, rows[model.rows])
        points = as_fitted(model).transform.apply(rows)
        rows, prototypes = points[training], points[model.rows]
        assert (model.radii >= oracle.kth_distances(prototypes, rows, model.k)).all()
        rejected = rows[oracle.scores(rows, prototypes, model.radii) > model.theta]
        missed = oracle.kth_distances(rejected, rows, model.k) <= model.theta
        assert missed.sum() <= model.settings["tolerance"] * len(rows)


def read(path):
    if Path(path).suffix == ".csv":
        return pd.read_csv(path, parse_dates=["time"], float_precision="round_trip")
    return pd.read_parquet(path)
