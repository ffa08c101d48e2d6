"""Times the same calls in this checkout and in another, to show that a change loses no speed.

python benchmarks/compare.py FOLDER CHECKOUT [WORD ...]     only the jobs that hold one of the words

FOLDER takes the generated tables, which are kept for the next run. Each checkout has one warm
process, and the two take turns. Options are given wherever the defaults have changed.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import h5py
import numpy as np
import pandas as pd
import workloads

# A single pair of a long job can be off by a tenth or more.
MIN_PAIRS, MAX_PAIRS, ENOUGH_SECONDS = 5, 41, 8


def gaussian(n, width, seed=0):
    return np.random.default_rng(seed).standard_normal((n, width), np.float32)


def written(folder, suffix):
    """A million rows of cover10 with times, as a Parquet or CSV file."""
    path = folder / f"timed.{suffix}"
    if not path.exists():
        frame = pd.DataFrame(workloads.table("cover10", 10**6)).add_prefix("x")
        frame["time"] = pd.date_range("2026-01-01", periods=len(frame), freq="s")
        getattr(frame, f"to_{suffix}")(path, index=False)
    return path


def list_jobs(ps, folder):
    """Each job's name, and a function that prepares it and returns the call to time."""
    lodgepole = cache(lambda: workloads.normal_rows("cover_lodgepole"))
    shuffled = cache(lambda: np.random.default_rng(0).permutation(lodgepole()))
    fashion = cache(lambda: workloads.fashion_mnist()[0][:30_000].astype(np.float32))
    large = partial(workloads.written, "cover10", 10**7, folder)
    exact = {"tolerance": 0, "prune": False}

    def condense(rows, **options):
        return lambda: partial(ps.condense, rows(), **options)

    def score(verb, rows, new, method="anomaly_score", **options):
        return lambda: partial(getattr(getattr(ps, verb)(rows(), **options), method), new())

    def knn(width):
        return lambda: partial(ps.knn, gaussian(100_000, width), gaussian(2000, width, 1), 10)

    def read(suffix):
        path = written(folder, suffix)
        return lambda: sum(map(len, ps.open_table(path, index="time").iter_chunks()))

    def score_few_columns():
        path = folder / "chunked.h5"
        if not path.exists():
            with h5py.File(path, "w") as file:
                file.create_dataset("X", data=gaussian(200_000, 500), chunks=(1024, 500))
        model = ps.condense(gaussian(5000, 3), k=5, theta=0.5)
        return lambda: model.predict(ps.open_table(path, columns=[0, 1, 7]))

    def score_row_by_row():
        model = ps.condense(gaussian(20_000, 384), k=1, theta=0, prune=False)
        return lambda: [model.anomaly_score(row[None]) for row in gaussian(300, 384, 1)]

    def update():
        model = ps.condense(shuffled()[:250_000], k=150, theta=390)
        return partial(ps.update, model, shuffled()[250_000:], shuffled()[:250_000])

    return {
        "condense normal2": condense(
            partial(workloads.table, "normal2", 10**6), k=1000, theta=0.68, **exact
        ),
        "condense Lodgepole": condense(lodgepole, k=150, theta=390, **exact),
        "condense donors": condense(
            partial(workloads.normal_rows, "donors"), k=200, theta=0.17, **exact
        ),
        "condense Lodgepole, no theta": condense(shuffled, scale="auto"),
        "condense Fashion-MNIST, no theta": condense(fashion, scale=None),
        "condense 10⁷ rows, 128MB": condense(large, k=10**4, theta=500, memory="128MB"),
        "condense 10⁷ rows, no theta": condense(large, scale="auto"),
        "update": update,
        "fit 5,000 rows": lambda: partial(ps.fit, shuffled()[:5000]),
        "fit Lodgepole": lambda: partial(ps.fit, shuffled()),
        "fit 10⁷ rows": lambda: partial(ps.fit, large()),
        "fit an iterator": lambda: lambda: ps.fit(ps.open_table(large()).iter_chunks()),
        "coreset Fashion-MNIST": lambda: partial(ps.coreset, fashion(), 600, scale=None),
        "knn, 16 columns": knn(16),
        "knn, 128 columns": knn(128),
        "knn, 768 columns": knn(768),
        "score a blend": score("fit", lambda: shuffled()[50_000:], lambda: shuffled()[:50_000]),
        "score balls": score("condense", lodgepole, shuffled, k=150, theta=390),
        "predict 10⁷ rows": score("condense", lodgepole, large, "predict", k=150, theta=390),
        "predict 3 of 500 chunked columns": score_few_columns,
        "score row by row": score_row_by_row,
        "read Parquet": partial(read, "parquet"),
        "read CSV": partial(read, "csv"),
    }


@cache
def jobs_of(checkout, folder):
    import pdd_stream

    assert Path(pdd_stream.__file__).is_relative_to(checkout)
    warnings.simplefilter("ignore")
    return list_jobs(pdd_stream, folder)


@cache
def prepare(checkout, folder, name):
    return jobs_of(checkout, folder)[name]()


def time_job(checkout, folder, name):
    """The seconds of one call that compiled nothing."""
    from numba.core import event

    job = prepare(checkout, folder, name)
    while True:
        with event.install_recorder("numba:compile") as compiled:
            started = time.perf_counter()
            job()
            seconds = time.perf_counter() - started
        if not compiled.buffer:
            return seconds


def start_process(checkout):
    # A spawned process takes over its parent's search path.
    with patch.object(sys, "path", [str(checkout), *sys.path]):
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        pool.submit(int).result()
    return pool


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("words", nargs="*")
    options = parser.parse_args()
    os.environ["TMPDIR"] = tempfile.tempdir = str(options.folder)
    sides = [(path, start_process(path)) for path in (workloads.ROOT, options.checkout.resolve())]
    print("| Job | Ours (s) | Theirs (s) | Our time as a share of theirs |\n|---|--:|--:|--:|")
    for name in list_jobs(None, options.folder):
        if any(word in name for word in options.words or [""]):
            pairs = []
            while len(pairs) < MIN_PAIRS or (
                len(pairs) < MAX_PAIRS and sum(map(sum, pairs)) < ENOUGH_SECONDS
            ):
                calls = (pool.submit(time_job, path, options.folder, name) for path, pool in sides)
                pairs.append([call.result() for call in calls])
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            share = statistics.median(mine / other for mine, other in pairs)
            print(f"| {name} | {ours:.3f} | {theirs:.3f} | {share:.2f} |", flush=True)


if __name__ == "__main__":
    main()
