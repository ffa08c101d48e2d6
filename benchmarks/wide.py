"""Races wide rows against an earlier checkout and FAISS's flat index, and compares the results.

python benchmarks/wide.py FOLDER CHECKOUT [WORD ...] [--threads N] [--patience SECONDS]

FOLDER holds the tables that `wide_rows.py` makes. With words, only the jobs whose names hold one
of them are run. Each side runs warm, in a process of its own, building its index as it goes. A
short job is repeated, and the median taken.
The checkout is stopped when patience runs out, which leaves a bound on the ratio.
"""

import argparse
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import workloads  # isort: skip (sets Numba's cache folder before Numba is imported)

import h5py
import numpy as np

QUERIES = 20_000
WARMING_ROWS = 6000
# The default k for all of sift128. The default theta takes several times as many prototypes.
FROM_A_FILE = {"k": 920, "theta": 720}
MOST_RUNS, ENOUGH_SECONDS = 5, 8
# What is done, to which table, and to at most how many of its rows.
JOBS = {
    "condense fashion784": ("condense", "fashion784", None),
    "condense patch384": ("condense", "patch384", 100_000),
    "condense sift128": ("condense", "sift128", 300_000),
    "condense minilm384": ("condense", "minilm384", None),
    "10-NN fashion784": ("knn", "fashion784", None),
    "10-NN patch384": ("knn", "patch384", None),
    "scoring fashion784": ("score", "fashion784", None),
    "scoring patch384": ("score", "patch384", 100_000),
    "10-NN gaussian128": ("knn", "gaussian128", 100_000),
    "10-NN gaussian768": ("knn", "gaussian768", 25_000),
    "from a file, 128MB": ("file", "sift128", None),
}


def rows_and_queries(folder, verb, table, most):
    """Shuffled rows, and for a search others to ask for."""
    rng = np.random.default_rng(1)
    if table.startswith("gaussian"):
        shape = most + QUERIES, int(table.removeprefix("gaussian"))
        return np.split(rng.standard_normal(shape, np.float32), [most])
    with h5py.File(folder / f"{table}.h5") as file:
        rows = file["X"][:]
    order, asked = rng.permutation(len(rows)), QUERIES * (verb in ("knn", "score"))
    return rows[order[asked:][:most]], rows[order[:asked]]


def run_side(folder, name, threads, patience, model_path):
    """Time a job with whichever pdd_stream is on the path, and print what came of it."""
    from numba.core import event

    import pdd_stream as ps

    verb, table, most = JOBS[name]
    if verb == "file":
        with h5py.File(folder / f"{table}.h5") as file:
            rows = queries = file["X"][: 5 * WARMING_ROWS]
    else:
        rows, queries = rows_and_queries(folder, verb, table, most)

    def job(rows, queries, small="128MB"):
        if verb == "knn":
            return ps.knn(rows, queries, 10, threads=threads)
        if verb == "score":
            return [unused.pop().anomaly_score(queries, threads=threads)]
        options = FROM_A_FILE | {"memory": small} if verb == "file" else {}
        model = ps.condense(rows, threads=threads, **options)
        return model.rows, model.radii, np.array([model.theta, model.threshold])

    warnings.simplefilter("ignore")
    # A model indexes its prototypes when it first scores, so each run gets one of its own.
    unused = [ps.load(model_path) for _ in range(2 * MOST_RUNS)] if verb == "score" else []
    job(rows if verb == "file" else rows[:WARMING_ROWS], queries[:3000], small="40MB")
    clock, times = time.process_time if threads == 1 else time.perf_counter, []
    while len(times) < MOST_RUNS and sum(times) < ENOUGH_SECONDS:
        signal.alarm(patience)
        with event.install_recorder("numba:compile") as compiled:
            started = clock()
            results = job(folder / f"{table}.h5" if verb == "file" else rows, queries)
        times += [] if compiled.buffer else [clock() - started]
    checksum = hashlib.sha256(b"".join(array.tobytes() for array in results)).hexdigest()
    print(json.dumps([float(np.median(times)), checksum, len(results[0])]))


def side(checkout, options, name, model_path, patience=0):
    """The seconds, and the checksum and length of the result unless it was stopped."""
    command = [sys.executable, __file__, options.folder, checkout, name, "--side", model_path]
    command += ["--threads", str(options.threads), "--patience", str(patience)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE)
    if done.returncode == -signal.SIGALRM:
        return patience, None, None
    done.check_returncode()
    return json.loads(done.stdout)


def faiss_seconds(rows, queries, k, threads):
    """The flat index, with the size of block that is fastest on a tenth of the queries."""
    import faiss

    faiss.omp_set_num_threads(threads)
    clock = time.process_time if threads == 1 else time.perf_counter

    def search(some, block):
        faiss.cvar.distance_compute_blas_database_bs = block
        started = clock()
        index = faiss.IndexFlatL2(rows.shape[1])
        index.add(rows)
        index.search(some, k)
        return clock() - started

    faiss.cvar.distance_compute_blas_threshold = 1
    few = queries[: len(queries) // 10]
    return search(queries, min((256, 1024, 4096), key=lambda block: search(few, block)))


def race(options, name, model_path):
    verb, table, most = JOBS[name]
    peer, size = None, ""
    if verb in ("knn", "score"):
        rows, queries = rows_and_queries(options.folder, verb, table, most)
        size = f"{len(rows):,} rows"
    if verb == "score":
        import pdd_stream as ps

        model = ps.condense(rows, max_prototypes=6000, k=len(rows) // 1000)
        model.save(model_path)
        rows, size = model.prototypes, f"{len(model):,} prototypes"
    ours, found, count = side(workloads.ROOT, options, name, model_path)
    theirs, expected, _ = side(options.checkout, options, name, model_path, options.patience)
    if verb in ("knn", "score"):
        peer = faiss_seconds(rows, queries, 10 if verb == "knn" else 1, options.threads)
    if verb == "file" and expected:  # partitions differ between versions, and with them the draws
        found = expected = "other"
    over = "" if expected else "over "
    cells = [name, size or f"{count:,} prototypes", f"{ours:.2f}", f"{over}{theirs:.2f}"]
    cells += [f"{over}{theirs / ours:.1f}×", f"{peer / ours:.1f}×" if peer else ""]
    cells += [{found: "yes", None: "", "other": ""}.get(expected, "NO")]
    print(f"| {' | '.join(cells)} |", flush=True)
    return expected in (found, None)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="1 gives CPU times")
    parser.add_argument("--patience", type=int, default=0, help="with the checkout; 0 for no end")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        if options.checkout != workloads.ROOT:
            os.environ["NUMBA_CACHE_DIR"] = str(options.checkout / ".cache" / "n")
        limits = options.threads, options.patience
        return run_side(options.folder, options.words[0], *limits, options.side)
    print("| Job | Size | Ours (s) | Before (s) | Ratio | Against FAISS | Identical |")
    print("|---|---|--:|--:|--:|--:|---|")
    names = [name for name in JOBS if any(word in name for word in options.words or [""])]
    with tempfile.TemporaryDirectory() as scratch:
        identical = [race(options, name, str(Path(scratch) / "model.h5")) for name in names]
    return None if all(identical) else "Some results differ."


if __name__ == "__main__":
    sys.exit(main())
