"""Races pdd_stream against its peers, warm and on all cores, and prints median ratios.

python benchmarks/race.py [WORD ...]     only the races whose names hold one of the words
"""

import statistics
import sys
import time
from functools import partial

import baseline
import faiss
import numpy as np
import workloads
from quality import k_center
from scipy.spatial import cKDTree

import pdd_stream as ps
from pdd_stream.runtime.run import Run
from pdd_stream.search.building import build_index
from pdd_stream.search.radii import RadiusFinder
from pdd_stream.search.rows import TrainingRows
from pdd_stream.search.transform import Transform
from pdd_stream.tables import as_table

REPEATS, SLOW_SECONDS = 3, 3
# A run on every core feels whatever else the host does, so it varies most.
THREAD_REPEATS = 21


def seconds(job):
    # BLAS and OpenMP threads spin for a while after their work, which would slow the next runner.
    time.sleep(0.2)
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def race(name, ours, theirs, peer, repeats=REPEATS):
    ours()
    pairs = [(seconds(ours), seconds(theirs))]
    # A peer that takes long varies little, and is run once.
    slow = pairs[0][1] > SLOW_SECONDS
    pairs += [(seconds(ours), pairs[0][1] if slow else seconds(theirs)) for _ in range(repeats - 1)]
    mine, other = (statistics.median(times) for times in zip(*pairs, strict=True))
    ratio = statistics.median(b / a for a, b in pairs)
    print(f"| {name} | {peer} | {mine:.3f} | {other:.3f} | {ratio:.2f}× |", flush=True)


def gaussian(n, width, seed=0):
    return np.random.default_rng(seed).standard_normal((n, width), np.float32)


def condensing():
    for name, k, theta in [
        ("normal2", 1000, 0.68),
        ("cover_lodgepole", 150, 390),
        ("cover_lodgepole", 1500, 970),
        ("http", 200, 0.13),
        ("donors", 200, 0.17),
    ]:
        rows = workloads.table(name, 10**6) if name == "normal2" else workloads.normal_rows(name)
        race(
            f"condense {name}, k = {k}",
            lambda x=rows, k=k, t=theta: ps.condense(x, k=k, theta=t, tolerance=0, prune=False),
            lambda x=rows, k=k, t=theta: baseline.fast_cpdd(x, k, t),
            "SciPy baseline",
        )


def neighbours():
    for width in (16, 32, 128, 768):
        rows, queries = gaussian(100_000, width), gaussian(2000, width, 1)

        def ours(rows=rows, queries=queries):
            ps.knn(rows, queries, 10)

        def products(rows=rows, queries=queries):
            out = np.empty((len(queries), 5000), np.float32)
            for block in np.split(rows, 20):
                np.matmul(queries, block.T, out=out)

        name = f"knn, {width} columns"
        race(name, ours, lambda x=rows, q=queries: faiss.knn(q, x, 10), "faiss.knn")
        if width >= 128:
            race(name, ours, products, "sgemm alone")


def kth_distance():
    rows, queries = gaussian(100_000, 128), gaussian(2000, 128, 1)

    def ours():
        with Run("1GB") as run:
            store = build_index(TrainingRows(as_table(rows), Transform()), run)
            RadiusFinder(store, 1000)(queries)

    race("1000th distance, 128 columns", ours, lambda: faiss.knn(queries, rows, 1000), "faiss.knn")


def scoring():
    rows = np.random.default_rng(0).permutation(workloads.normal_rows("cover_lodgepole"))
    new, rows = rows[:28_330], rows[28_330:]
    model, tree = ps.condense(rows, k=150, theta=390), cKDTree(rows)
    race(
        "scoring Lodgepole rows",
        lambda: model.anomaly_score(new),
        lambda: tree.query(new, [150], workers=-1),
        "SciPy 150-NN",
    )
    rows, new = gaussian(20_000, 384), gaussian(4000, 384, 1)
    # With theta 0 and k = 1, every row is a prototype.
    model, index = ps.condense(rows, k=1, theta=0, prune=False), faiss.IndexFlatL2(384)
    index.add(rows)
    name, peer = f"scoring against {len(model):,} × 384", "flat FAISS index"
    race(f"{name}, batch", lambda: model.anomaly_score(new), lambda: index.search(new, 1), peer)
    race(
        f"{name}, row by row",
        lambda: [model.anomaly_score(row[None]) for row in new[:300]],
        lambda: [index.search(row[None], 1) for row in new[:300]],
        peer,
    )


def memory_bank():
    rows = workloads.fashion_mnist()[0].astype(np.float32)
    race(
        "max_prototypes = 2000, Fashion-MNIST",
        lambda: ps.condense(rows, max_prototypes=2000, scale=None),
        lambda: k_center(rows, 2000),
        "k-center greedy",
    )


def threads():
    lodgepole, cover10 = workloads.normal_rows("cover_lodgepole"), workloads.table("cover10", 10**6)
    rows, queries = gaussian(100_000, 128), gaussian(2000, 128, 1)
    for name, job in {
        "condense cover10, 10⁶ rows": lambda n: ps.condense(cover10, k=1000, theta=500, threads=n),
        "condense cover_lodgepole": lambda n: ps.condense(lodgepole, k=150, theta=390, threads=n),
        "knn, 128 columns": lambda n: ps.knn(rows, queries, 10, threads=n),
    }.items():
        two, one = partial(job, 2), partial(job, 1)
        race(f"{name}, two threads", two, one, "one thread", THREAD_REPEATS)


if __name__ == "__main__":
    print("| Job | Against | Ours (s) | Theirs (s) | Ratio |\n|---|---|--:|--:|--:|")
    for group in (condensing, neighbours, kth_distance, scoring, memory_bank, threads):
        if not sys.argv[1:] or any(word in group.__name__ for word in sys.argv[1:]):
            group()
