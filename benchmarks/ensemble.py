"""FS-EOCC against its own base learner. docs/quality.md gets the SVM's table.

PDD_STREAM_DATA=folder python benchmarks/ensemble.py [quality] [svm] [memory]
"""

import argparse
import pickle
import re
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import workloads  # first, because it sets Numba's cache folder
from pages import fill
from reproduction.figures import table
from sklearn.metrics import roc_auc_score
from sklearn.svm import OneClassSVM

import pdd_stream as ps
from pdd_stream.estimators import FSEOCC, FastCPDD

REAL = "ionosphere segmentation satellite isolet shuttle cover_lodgepole http donors aloi"
MOST_TRAINING, MOST_TEST = 10_000, 1500
BUDGET = 24 * 10**6


def uneven_clusters():
    """Three Gaussian clusters of spread 0.02, 0.3 and 3, each with anomalies 5.5 spreads away."""
    rng = np.random.default_rng(0)
    centres, spreads = np.diag([0, 6, 30, 0])[:3, None], np.array([0.02, 0.3, 3])[:, None, None]
    normal, away = rng.standard_normal((3, 4000, 4)), rng.standard_normal((3, 300, 4))
    away *= 5.5 / np.linalg.norm(away, axis=2, keepdims=True)
    rows = [(centres + spreads * part).reshape(-1, 4) for part in (normal, away)]
    return np.concatenate(rows), np.arange(12_900) < 12_000


def split(rows, normal, most_training):
    """Two thirds of the normal rows for training; then test rows, and which of them are normal."""
    rng = np.random.default_rng(0)
    good, bad = rng.permutation(rows[normal]), rng.permutation(rows[~normal])[:MOST_TEST]
    train, test = np.split(good, [min(2 * len(good) // 3, most_training)])
    points = np.concatenate([test[:MOST_TEST], bad])
    return train, points, np.arange(len(points)) < len(points) - len(bad)


def measured(detector, train, points, normal):
    """The AUC, and the CPU seconds to fit and to score."""
    started = time.process_time()
    detector.fit(train)
    fitted = time.process_time()
    scores = detector.decision_function(points)
    return roc_auc_score(normal, scores), fitted - started, time.process_time() - fitted


def quality():
    detectors = {
        "FastCPDD": FastCPDD(scale=None, threads=1),
        "FSEOCC over it": FSEOCC(scale=None, threads=1),
        "with `complexity=2`": FSEOCC(complexity=2, scale=None, threads=1),
        "OneClassSVM": OneClassSVM(nu=0.1),
        "FSEOCC over that": FSEOCC(OneClassSVM(nu=0.1), scale=None, threads=1),
    }
    FSEOCC(scale=None, threads=1).fit(workloads.normal_rows("satellite"))  # loads the kernels
    results = []
    for name in ["uneven clusters", *REAL.split()]:
        rows = uneven_clusters() if name == "uneven clusters" else workloads.labelled(name)
        data = split(*rows, MOST_TRAINING)
        cells = ["{:.3f}, {:.2f} s".format(*measured(one, *data)) for one in detectors.values()]
        results.append([name, f"{len(data[0]):,}", *cells])
    return table(["AUC, time to fit", "Rows", *detectors], results)


def svm():
    data, results = split(*workloads.labelled("cover_lodgepole"), 50_000), []
    base = OneClassSVM(nu=0.1)
    for name, detector in (
        ("OneClassSVM", base),
        ("FSEOCC over it", FSEOCC(base, scale=None, threads=1)),
    ):
        auc, fitting, scoring = measured(detector, *data)
        results.append([name, f"{auc:.3f}", f"{fitting:.1f} s", f"{scoring:.1f} s"])
    return table(["", "AUC", "Fitting 50,000 rows", f"Scoring {len(data[1]):,}"], results)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def memory():
    """Linux only. It runs first, since memory that other parts freed would hide some growth."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        options = {"memory": BUDGET, "threads": 2}
        FSEOCC(n_clusters=2, **options).fit(workloads.written("cover10", 100_000, folder))
        path = workloads.written("cover10", 10 * BUDGET // (10 * 4), folder)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, started = resident("VmRSS"), time.process_time()
        detector = FSEOCC(**options).fit(path)
        seconds, growth = time.process_time() - started, resident("VmHWM") - before
        sizes = [path.stat().st_size, BUDGET, growth, len(pickle.dumps(detector))]
    cells = [f"{size / 1e6:.0f} MB" for size in sizes]
    header = [
        "Table",
        "Budget",
        "Peak growth, model included",
        "Model, pickled",
        "Members",
        "CPU time",
    ]
    return table(header, [[*cells, len(detector.estimators_), f"{seconds:.0f} s"]])


def main():
    parts = {"memory": memory, "quality": quality, "svm": svm}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(parts)}; by default all")
    names = parser.parse_args().names or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    warnings.simplefilter("ignore", ps.DataWarning)
    for name in sorted(names):
        print(result := parts[name](), flush=True)
        if name == "svm":
            fill(workloads.ROOT / "docs" / "quality.md", name, result)


if __name__ == "__main__":
    main()
