"""Chooses 1% of a wide table by `coreset`, by k-center greedy and at random, and compares them.

python benchmarks/wide_coreset.py FOLDER TABLE

FOLDER holds the tables that `wide_rows.py` makes. FAISS measures the distances, which are unscaled.
"""

import sys
import time
from pathlib import Path

import faiss
import h5py
import numpy as np
from quality import k_center

import pdd_stream as ps

SHARE = 0.01
METHODS = {
    "`coreset`": lambda rows, size: ps.coreset(rows, size, scale=None)[0],
    "k-center greedy": k_center,
    "a random sample": lambda rows, size: np.random.default_rng(0).permutation(len(rows))[:size],
}


def main(folder, table):
    with h5py.File(folder / f"{table}.h5") as file:
        rows = file["X"][:]
    size, found = round(SHARE * len(rows)), []
    ps.coreset(rows, size, scale=None)  # to compile or load the kernels
    for choose in METHODS.values():
        started, used = time.perf_counter(), time.process_time()
        chosen = choose(rows, size)
        seconds, used = time.perf_counter() - started, time.process_time() - used
        found.append((seconds, used, faiss.knn(rows, rows[chosen], 1)[0].mean(dtype=float)))
    print(f"| {size:,} of {len(rows):,} rows | Seconds | CPU seconds | Mean squared distance |")
    print("|---|--:|--:|--:|")
    for name, (seconds, used, squares) in zip(METHODS, found, strict=True):
        print(f"| {name} | {seconds:.2f} | {used:.2f} | {squares:.4g} |")
    ours, greedy, chance = found
    lower = 1 - ours[2] / min(greedy[2], chance[2])
    print(f"\n{greedy[0] / ours[0]:.1f}× as fast as k-center; {lower:.1%} below the better peer.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
