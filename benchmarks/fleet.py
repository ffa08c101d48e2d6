"""Fleets replayed night by night through the real job, beside two detectors fitted each night.

    python benchmarks/fleet.py [asd smd FILE.parquet:DAYS ...] [-m fit knn forest] [--set KEY=VALUE]

A fleet is a Parquet file with the columns machine, time and fault, and one for each sensor. The
named ones are fleet_NAME.parquet in the folder $PDD_STREAM_DATA. Rows before --start are history.
The figures come from the job's own alarm lists, and are counted here without the library.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from pdd_stream.cli import main as command

WINDOWS = {"asd": 30, "smd": 14}
RATE, QUIET = 0.01, pd.Timedelta("30min")
JOB = """[jobs.fleet]
model = "fit"
input = "data/*.parquet"
output = "out"
index = "time"
group = "machine"
per_group = true
report = false
"""


def job_alarms(fleet, start, window, keys):
    days, crept = fleet.time.dt.normalize(), {}
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "data").mkdir()
        (root / "jobs.toml").write_text(JOB + "\n".join([f"window = {window}", *keys]))
        for day, rows in fleet.drop(columns="fault").groupby(days):
            rows.to_parquet(root / f"data/{day.date()}.parquet", index=False)
            if day + pd.Timedelta(days=1) >= start:
                command(["nightly", str(root / "jobs.toml"), "--quiet"])
                record = json.loads((root / "out/last-run.json").read_text())
                assert record["status"] in ("published", "unhealthy"), record["message"]
                for creep in record["creep"]:
                    crept.setdefault(creep["group"], f"{day.date()} {creep['columns'][:5]}")
        for machine, first in crept.items():
            print(f"{machine} creeps, first reported on {first}", file=sys.stderr)
        lists = [pd.read_csv(path, parse_dates=["time"]) for path in root.glob("out/alarms/*")]
    alarms = pd.concat(rows for rows in lists if len(rows)).astype({"machine": fleet.machine.dtype})
    sides = ["machine", "time"]
    return pd.MultiIndex.from_frame(fleet[sides]).isin(pd.MultiIndex.from_frame(alarms[sides]))


def knn(rows):
    from sklearn.neighbors import NearestNeighbors

    unit = np.where(rows.std(axis=0) > 0, rows.std(axis=0), 1)
    index = NearestNeighbors(n_neighbors=5, algorithm="brute").fit(rows / unit)
    return lambda new: index.kneighbors(new / unit)[0][:, -1]


def forest(rows):
    from sklearn.ensemble import IsolationForest

    model = IsolationForest(random_state=0).fit(rows)
    return lambda new: -model.score_samples(new)


def rival_alarms(fleet, start, window, fit):
    """Each machine's detector learns its whole window, and its threshold is the upper quartile of
    what would have given the rate on each of the last seven days."""
    alarm, nights = np.zeros(len(fleet), bool), (fleet.time - start).dt.days.to_numpy()
    values = fleet.drop(columns=["machine", "time", "fault"]).to_numpy()
    for own in fleet.groupby("machine").indices.values():
        tails = []
        for night in range(-7, nights[own].max() + 1):
            today = own[nights[own] == night]
            before = own[(night - window <= nights[own]) & (nights[own] < night)]
            if len(today) and len(before):
                scores = fit(values[before])(values[today])
                alarm[today] = scores > (np.quantile(tails[-7:], 0.75) if tails else np.inf)
                tails.append(np.quantile(scores, 1 - RATE))
    return alarm


def judge(rows):
    faults, incidents = [], []
    for _, own in rows.groupby("machine"):
        for flag, other, quiet, found in (
            (own.fault, own.alarm, own.time.diff().min(), faults),
            (own.alarm, own.fault, QUIET, incidents),
        ):
            found += list(other[flag].groupby((own.time[flag].diff() > quiet).cumsum()).any())
    false, found = (rows.alarm[rows.fault == kind].mean() for kind in (False, True))
    return (
        f"{false:.2%} | {found:.1%} | {sum(faults)} of {len(faults)} | "
        f"{incidents.count(False)} of {len(incidents)}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("fleets", nargs="*", default=list(WINDOWS))
    methods = ["fit", "knn", "forest"]
    parser.add_argument("-m", "--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--set", action="append", default=[], help="a key of the job: rolling=10")
    parser.add_argument("--start", type=pd.Timestamp, default="2026-02-01")
    given = parser.parse_args()
    print(
        "| Fleet | Method | False rows | Fault rows found | Faults caught | False incidents | CPU |"
    )
    print("|---" * 7 + "|")
    for name in given.fleets:
        path, _, window = name.rpartition(":")
        if name in WINDOWS:
            folder = Path(os.environ.get("PDD_STREAM_DATA", "."))
            path, window = folder / f"fleet_{name}.parquet", WINDOWS[name]
        fleet = pd.read_parquet(path).astype({"fault": bool})
        for method in given.methods:
            started, replay = time.process_time(), (fleet, given.start, int(window))
            if method == "fit":
                alarm = job_alarms(*replay, given.set)
            else:
                alarm = rival_alarms(*replay, {"knn": knn, "forest": forest}[method])
            figures = judge(fleet.assign(alarm=alarm)[fleet.time >= given.start])
            seconds = time.process_time() - started
            print(f"| {name} | {method} | {figures} | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
