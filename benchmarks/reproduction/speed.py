"""Section 6.5: Fast CPDD against CPDD and CNNDD. Times are CPU seconds on one thread."""

import os
import time
from pathlib import Path

import h5py
import numpy as np
import workloads

import pdd_stream as ps
from reproduction.curves import METHODS
from reproduction.figures import COLOURS, panels, save, table

# For each theta: prototypes, seconds, training rows rejected (%), anomalies rejected (%).
PAPER_SHUTTLE = {
    "CPDD": {10: (911, 123.4, 0.9, 92.2), 20: (106, 163.1, 0.6, 82.6), 30: (57, 204.9, 0.5, 68.6)},
    "Fast CPDD": {10: (1160, 10.2, 0.9, 92.9), 20: (90, 3.5, 0.7, 81.3), 30: (59, 2.9, 0.5, 69.5)},
}
NORMAL_THETA = {"normal1": 0.13, "normal2": 0.68}
# Rows kept and seconds, at a million rows.
PAPER_NORMAL = {
    ("normal1", "Fast CPDD"): "57 in 86.5 s",
    ("normal2", "Fast CPDD"): "431 in 188.4 s",
    ("normal1", "CNNDD"): "32,015 in 5,282.8 s",
    ("normal2", "CNNDD"): "43,704 in 4,856.3 s",
}
PAPER_COVERTYPE_SECONDS = {150: 540.1, 300: 480.3, 600: 186.4, 1500: 92.7}


def timed(method, rows, **options):
    METHODS[method](**options | {"k": 2}).fit(rows[:500])  # loads the kernels
    started = time.process_time()
    model = METHODS[method](**options).fit(rows)
    return model, time.process_time() - started


def percent_rejected(model, rows):
    return 100 * np.mean(model.predict(rows) == -1)


def shuttle():
    rows, normal = workloads.labelled("shuttle")
    results = []
    for method, by_theta in PAPER_SHUTTLE.items():
        for theta, paper in by_theta.items():
            runs = []
            for seed in range(1 if method == "CPDD" else 10):
                model, seconds = timed(method, rows[normal], k=8, theta=theta, random_state=seed)
                rejected = [percent_rejected(model, rows[which]) for which in (normal, ~normal)]
                runs.append([len(model.support_), seconds, *rejected])
            cells = zip(paper, np.mean(runs, axis=0), (0, 2, 1, 1), strict=True)
            results.append([method, theta, *(f"{p:,} / {o:,.{d}f}" for p, o, d in cells)])
    header = ["Paper / ours", "θ", "Prototypes", "Seconds", "Training rows rejected, %", "TNR, %"]
    return table(header, results)


def scaling():
    counts, results = [10**4, 10**5, 10**6], []
    figure, axes = panels(1, 4)
    for (name, theta), pair in zip(NORMAL_THETA.items(), axes.reshape(2, 2), strict=True):
        for method in METHODS:
            found = []
            # CPDD is quadratic: a million rows would take longer than all the rest together.
            for n in counts[: 2 if method == "CPDD" else 3]:
                model, seconds = timed(method, workloads.table(name, n), k=n // 1000, theta=theta)
                found.append((len(model.support_), seconds))
            cells = [f"{size:,} in {seconds:.2f} s" for size, seconds in found] + ["not run"]
            paper = PAPER_NORMAL.get((name, method), "not given")
            results.append([name, method, *cells[:3], paper])
            for panel, values in zip(pair, zip(*found, strict=True), strict=True):
                panel.loglog(counts[: len(found)], values, "o-", c=COLOURS[method], label=method)
        for panel, label in zip(pair, ("rows kept", "seconds"), strict=True):
            panel.set(title=f"{name}: {label}", xlabel="rows")
    axes[0].legend(frameon=False, fontsize="small")
    save(figure, "scaling")
    return table(["Data", "Method", "10⁴ rows", "10⁵ rows", "10⁶ rows", "Paper, 10⁶ rows"], results)


def covertype():
    rows, normal = workloads.labelled("cover_lodgepole")
    train, test = np.split(np.random.default_rng(0).permutation(rows[normal]), [254_971])
    with h5py.File(Path(os.environ["PDD_STREAM_DATA"]) / "cover_sample20k.h5") as file:
        krummholz = file["X"][:][file["y"][:] == list(file.attrs["class_names"]).index("Krummholz")]
    results = []
    for k, paper_seconds in PAPER_COVERTYPE_SECONDS.items():
        # The paper sets theta to reject about 0.3% of the training rows.
        radii = [ps.knn(train, part, k, threads=1)[0][:, -1] for part in np.split(train[:8000], 8)]
        theta = np.quantile(radii, 0.997)
        model, seconds = timed("Fast CPDD", train, k=k, theta=theta)
        size = f"{len(model.support_):,} ({len(model.support_) / len(train):.1%})"
        parts = (train, test, rows[~normal], krummholz)
        rejected = [f"{percent_rejected(model, part):.1f}" for part in parts]
        results.append([k, f"{theta:.0f}", size, f"{paper_seconds} / {seconds:.1f}", *rejected])
    header = ["k", "θ", "Prototypes", "Seconds, paper / ours", "Rejected, %: training", "Test"]
    return table([*header, "Cottonwood/Willow", "Krummholz"], results)
