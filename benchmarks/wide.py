"""Races searches and scoring on wide rows against FAISS's flat index.

python benchmarks/wide.py FOLDER [TABLE ...]

FOLDER holds the tables that `wide_rows.py` makes. The Gaussian ones are made here.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import faiss
import h5py
import numpy as np
from race import race, seconds

import pdd_stream as ps

QUERIES, MAX_ROWS, PROTOTYPES = 5000, 100_000, 6000
GAUSSIAN = {"gaussian128": (100_000, 128), "gaussian768": (25_000, 768)}


def split_queries(folder, table):
    """Shuffled rows, and others to ask for."""
    rng = np.random.default_rng(1)
    if table in GAUSSIAN:
        n_rows, width = GAUSSIAN[table]
        return np.split(rng.standard_normal((n_rows + QUERIES, width), np.float32), [n_rows])
    with h5py.File(folder / f"{table}.h5") as file:
        rows = rng.permutation(file["X"][:])
    return rows[QUERIES:][:MAX_ROWS], rows[:QUERIES]


def tuned_faiss(rows, queries, k):
    """The flat search, with the size of block that is fastest on a tenth of the queries."""

    def search(some, block):
        faiss.cvar.distance_compute_blas_database_bs = block
        faiss.knn(some, rows, k)

    faiss.cvar.distance_compute_blas_threshold = 1
    few = queries[: len(queries) // 10]
    block = min((256, 1024, 4096), key=lambda block: seconds(partial(search, few, block)))
    return partial(search, queries, block)


def main(folder, tables):
    warnings.simplefilter("ignore", ps.DataWarning)
    print("| Job | Against | Ours (s) | Theirs (s) | Ratio |\n|---|---|--:|--:|--:|")
    for table in tables or [*(path.stem for path in sorted(folder.glob("*.h5"))), *GAUSSIAN]:
        rows, queries = split_queries(folder, table)
        name = f"10-NN in {table}, {len(rows):,} rows"
        race(name, partial(ps.knn, rows, queries, 10), tuned_faiss(rows, queries, 10), "FAISS")
        if table not in GAUSSIAN:
            model = ps.condense(rows, max_prototypes=PROTOTYPES, k=len(rows) // 1000, scale=None)
            name = f"scoring {table}, {len(model):,} prototypes"
            theirs = tuned_faiss(model.prototypes, queries, 1)
            race(name, partial(model.anomaly_score, queries), theirs, "FAISS")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
