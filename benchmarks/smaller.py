"""Making data smaller: `coreset` and `deduplicate`, each beside its peer in one run.

python benchmarks/smaller.py [PART ...] [--rows 100000000] [--embeddings FILE] [--threads N]

classifiers  models trained on 5% of real tables, against FAISS k-means and random samples
merges       ten daily merges against one coreset of all ten days
reads        how often a long file is read for a coreset of a thousandth of it, in 10 bytes a row
gaussian     `deduplicate` on Gaussian rows with near copies, against FAISS's flat range search
embeddings   the same on the rows X of an HDF5 file, such as `wide_rows.py` makes
beyond       `deduplicate` where the survivors are ten times the budget

The first two need PDD_STREAM_DATA. Reads and memory are taken from Linux's /proc.
"""

import argparse
import ctypes
import os
import re
import tempfile
import time
import warnings
from pathlib import Path

import faiss
import h5py
import numpy as np
import pandas as pd
import workloads
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

import pdd_stream as ps

LABELLED = ("satellite", "segmentation", "shuttle", "cover_sample20k", "isolet")
SHARE, MAX_TEST_ROWS, DAYS, SUMMARY_ROWS = 0.05, 5000, 10, 2000
# A flat search costs the same for every query, so FAISS is timed on no more than these.
MAX_FAISS_QUERIES = 10_000


def timed(job):
    start = time.perf_counter()
    result = job()
    return result, time.perf_counter() - start


def read_labelled(name):
    with h5py.File(Path(os.environ["PDD_STREAM_DATA"]) / f"{name}.h5") as file:
        return file["X"][:].astype(np.float32), file["y"][:]


def choose_by_faiss(rows, count, rng):
    k_means = faiss.Kmeans(rows.shape[1], count, seed=int(rng.integers(2**31)))
    k_means.cp.min_points_per_centroid = 1
    k_means.train(rows)
    return np.unique(faiss.knn(k_means.centroids, rows, 1)[1])


def choose_at_random(rows, count, rng):
    return rng.permutation(len(rows))[:count]


def choose_by_class(choose, X, y, counts, rng):
    members = [np.flatnonzero(y == label) for label in range(len(counts))]
    pairs = zip(members, counts.tolist(), strict=True)
    return np.concatenate([own[choose(X[own], count, rng)] for own, count in pairs if count])


def measure_accuracies(X, y, weights, X_test, y_test):
    models = (
        KNeighborsClassifier(1).fit(X, y),
        LogisticRegression(max_iter=300).fit(X, y, weights),
        RandomForestClassifier(50, random_state=0).fit(X, y, weights),
    )
    return [100 * model.score(X_test, y_test) for model in models]


def classifiers(options):
    """Every method chooses from the same standardised rows, and as many of each class."""
    results = []
    for name in LABELLED:
        for seed in range(options.seeds):
            X, X_test, y, y_test = train_test_split(*read_labelled(name), random_state=seed)
            scaler, rng = StandardScaler().fit(X), np.random.default_rng(seed)
            X, test = scaler.transform(X), scaler.transform(X_test[:MAX_TEST_ROWS])
            labelled = np.column_stack([X, y])
            ours, weights = ps.coreset(labelled, SHARE, by=X.shape[1], scale=None, seed=seed)
            counts = np.bincount(y[ours])
            subsets = {
                "coreset, weighted": (ours, weights),
                "FAISS k-means": (choose_by_class(choose_by_faiss, X, y, counts, rng), None),
                "random": (choose_by_class(choose_at_random, X, y, counts, rng), None),
                "random, 4x": (choose_by_class(choose_at_random, X, y, 4 * counts, rng), None),
            }
            for method, (rows, weights) in subsets.items():
                found = measure_accuracies(X[rows], y[rows], weights, test, y_test[: len(test)])
                results.append([name, method, *found, np.mean(found)])
    frame = pd.DataFrame(results, columns=["table", "rows", "1-NN", "logistic", "forest", "mean"])
    print(frame.pivot_table("mean", "rows", "table").round(2))
    print(frame.drop(columns="table").groupby("rows").mean().round(2))


def merges(options):
    rng = np.random.default_rng(0)
    tables = {
        "Gaussian, 8 columns": rng.standard_normal((200_000, 8)),
        "Covertype, in its order": read_labelled("cover_lodgepole")[0],
        "shuttle": read_labelled("shuttle")[0],
    }
    for name, rows in tables.items():
        rows = StandardScaler().fit_transform(rows).astype(np.float32)
        event = len(rows) // 4 + np.arange(len(rows) // 1000)
        rows[event] = 6 + 0.3 * rng.standard_normal((len(event), rows.shape[1]))
        frame = pd.DataFrame(rows).add_prefix("x")
        with tempfile.TemporaryDirectory() as folder:
            summary, today = Path(folder, "so_far.parquet"), Path(folder, "today.parquet")
            for day, part in enumerate(np.array_split(np.arange(len(rows)), DAYS)):
                frame.iloc[part].to_parquet(today, index=False)
                sources, column = ([summary, today], "weight") if day else (today, None)
                ps.coreset(sources, SUMMARY_ROWS, weights=column, output=summary, scale=None)
            merged = pd.read_parquet(summary)
        chosen = merged[frame.columns].to_numpy()
        at_once = rows[ps.coreset(rows, SUMMARY_ROWS, scale=None)[0]]
        ours, best = (faiss.knn(rows, some, 1)[0].mean() for some in (chosen, at_once))
        weight = merged.weight[(np.abs(chosen - 6) < 2).all(axis=1)].sum()
        print(
            f"{name}: mean squared distance {ours / best:.3f}x that of one coreset, "
            f"the event's weight {weight / len(event):.2f}x its rows"
        )


def read_proc(file, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self", file).read_text())[1])


def watched(job):
    """Return a job's result, its seconds, the bytes that it read and the memory that it added."""
    ctypes.CDLL(None).malloc_trim(0)  # or the job would use, unseen, what was freed before it
    Path("/proc/self/clear_refs").write_text("5")
    resident, read = read_proc("status", "VmRSS"), read_proc("io", "rchar")
    result, seconds = timed(job)
    added = 1024 * (read_proc("status", "VmHWM") - resident)
    return result, seconds, read_proc("io", "rchar") - read, added


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(path):
    with open(path, "rb", buffering=0) as file:
        while file.read(2**22):
            pass


def reads(options):
    size, memory = options.rows // 1000, max(10 * options.rows, 32 * 10**6)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "small.parquet")
        ps.coreset(workloads.table(options.workload, 30_000), 300, output=output)
        path = workloads.written(options.workload, options.rows, folder)
        evict(path)
        _, cold = timed(lambda: read_through(path))
        evict(path)
        _, seconds, read, added = watched(
            lambda: ps.coreset(path, size, output=output, memory=memory, threads=options.threads)
        )
        print(f"{options.rows:,} rows of {options.workload} to {size:,}:", end=" ")
        print(
            f"{read / path.stat().st_size:.2f} reads, "
            f"{added / 1e6:.0f} of {memory / 1e6:.0f} MB, {seconds:.1f} s, "
            f"which is {seconds / cold:.0f} cold reads' time"
        )


def with_near_copies(n_rows, width):
    """Gaussian rows, a fifth of which lie about a tenth of a deviation a column from another."""
    rng, n_copies = np.random.default_rng(0), n_rows // 5
    rows = rng.standard_normal((n_rows, width), np.float32)
    rows[:n_copies] = rows[rng.integers(n_copies, n_rows, n_copies)] + 0.1 * rows[:n_copies]
    return rng.permutation(rows), 0.2 * width**0.5


def race_faiss(rows, distance, options):
    ps.deduplicate(rows[:5000], distance)
    (positions, _), ours = timed(lambda: ps.deduplicate(rows, distance, threads=options.threads))
    index, queries = faiss.IndexFlatL2(rows.shape[1]), rows[:MAX_FAISS_QUERIES]
    index.add(rows)
    (ends, _, near), theirs = timed(lambda: index.range_search(queries, distance**2))
    theirs *= len(rows) / len(queries)
    kept = np.zeros(len(rows), bool)
    for row in range(len(queries)):
        kept[row] = not kept[near[ends[row] : ends[row + 1]]].any()
    differing = np.setxor1d(np.flatnonzero(kept), positions[positions < len(queries)])
    print(
        f"{len(rows):,} x {rows.shape[1]} to {len(positions):,}: {ours:.1f} s, "
        f"FAISS {theirs:.1f} s, {theirs / ours:.1f}x as fast; "
        f"{len(differing)} of the first {len(queries):,} differ"
    )


def gaussian(options):
    race_faiss(*with_near_copies(40_000, 384), options)


def embeddings(options):
    if options.embeddings is None:
        print("skipped; give --embeddings")
        return
    with h5py.File(options.embeddings) as file:
        rows = file["X"][:].astype(np.float32)
    faiss.normalize_L2(rows)
    race_faiss(rows, (2 - 2 * options.similarity) ** 0.5, options)


def beyond(options):
    memory = 16 * 10**6
    rows, distance = with_near_copies(int(12.5 * memory / (4 * options.width)), options.width)
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "rows.npy"), rows)
        ps.deduplicate(rows[:5000], distance, memory=memory)
        del rows
        found, seconds, read, added = watched(
            lambda: ps.deduplicate(path, distance, memory=memory, threads=options.threads)
        )
        expected, in_memory = timed(lambda: ps.deduplicate(path, distance, threads=options.threads))
        print(
            f"survivors {len(found[0]) * 4 * options.width / memory:.1f}x the budget, "
            f"the same as in memory: {np.array_equal(found, expected)}; "
            f"{(added - 16 * len(found[0])) / 1e6:.1f} of {memory / 1e6:.0f} MB beside the result, "
            f"{read / path.stat().st_size:.0f} reads, {seconds:.1f} s, "
            f"{in_memory / seconds:.2f} of the speed in memory"
        )


if __name__ == "__main__":
    parts = {
        job.__name__: job for job in (classifiers, merges, reads, gaussian, embeddings, beyond)
    }
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=10**8)
    parser.add_argument("--workload", default="cover10")
    parser.add_argument("--embeddings", type=Path)
    parser.add_argument("--similarity", type=float, default=0.995)
    parser.add_argument("--width", type=int, default=384, help="of the rows of beyond")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    faiss.omp_set_num_threads(arguments.threads)
    warnings.simplefilter("ignore")
    for part in arguments.parts:
        print(f"\n{part}", flush=True)
        parts[part](arguments)
