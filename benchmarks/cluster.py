"""Two one-thread dask workers against two local threads: the time, and whether the models agree.

python benchmarks/cluster.py FOLDER [SCALE]

FOLDER takes the generated tables, which are kept for the next run, and the scratch files. SCALE
multiplies the numbers of rows.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import workloads
from distributed import Client, LocalCluster

import pdd_stream as ps

SHARDS = 4
# The verb, the kind of file, the rows of cover10, and a budget that they do not fit in.
JOBS = [
    (ps.fit, "flat", 10**8, "1GB"),
    (ps.fit, "parquet", 10**7, "1GB"),
    (ps.condense, "flat", 10**7, "512MB"),
    (ps.condense, "gzip", 10**7, "512MB"),
]


def write_parquet(path, rows):
    pq.write_table(pa.table({f"x{at}": column for at, column in enumerate(rows.T)}), path)


def write_gzip(path, rows):
    with h5py.File(path, "w") as file:
        chunks = (min(2**15, len(rows)), rows.shape[1])
        file.create_dataset("X", data=rows, chunks=chunks, compression=1)


def files_of(kind, n, folder):
    flat = workloads.written("cover10", n, folder)
    if kind == "flat":
        return [flat]
    write, suffix = (write_parquet, "parquet") if kind == "parquet" else (write_gzip, "h5")
    paths = [folder / f"{flat.stem}-{kind}-{number}.{suffix}" for number in range(SHARDS)]
    with h5py.File(flat) as file:
        for number, path in enumerate(paths):
            if not path.exists():
                rows = file["X"][number * n // SHARDS : (number + 1) * n // SHARDS]
                write(path.with_suffix(".partial"), rows)
                path.with_suffix(".partial").rename(path)
    return paths


def timed(verb, paths, **options):
    started, spent = time.perf_counter(), time.process_time()
    model = verb(paths, threads=2, **options)
    return model, time.perf_counter() - started, time.process_time() - spent


def compare(verb, kind, n, memory, folder, client):
    few, paths = files_of(kind, 200_000, folder), files_of(kind, n, folder)
    # Kernels and readers are loaded, here and on the workers, and the files cached.
    size = {"memory": "100MB", "max_prototypes": 1000}
    if verb is ps.condense:
        size = {"memory": "32MB", "k": 100, "theta": 2000}
    for where in (None, client):
        verb(few, client=where, **size)
    for path in paths:
        with open(path, "rb") as file:
            while file.read(2**24):
                pass
    local, local_seconds, _ = timed(verb, paths, memory=memory)
    remote, seconds, in_client = timed(verb, paths, memory=memory, client=client)
    same = all(
        np.array_equal(getattr(remote, name), getattr(local, name))
        for name in ("rows", "radii", "threshold")
    )
    print(
        f"| `{verb.__name__}`, {n:.0e} rows, {kind}, {memory} | {local_seconds:.1f} "
        f"| {seconds:.1f} | {seconds / local_seconds:.2f} | {in_client:.1f} "
        f"| {remote.stats['tasks']:,} | {'yes' if same else 'NO'} |",
        flush=True,
    )
    print("   ", local.stats["seconds"], "\n   ", remote.stats["seconds"], file=sys.stderr)


if __name__ == "__main__":
    folder, scale = Path(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else 1.0
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    workers = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    loopback = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    print("| Job | Two threads (s) | Two workers (s) | Ratio | Client's CPU (s) | Tasks | Same |")
    print("|---|--:|--:|--:|--:|--:|---|")
    with LocalCluster(**workers, **loopback) as cluster, Client(cluster) as client:
        for verb, kind, n, memory in JOBS:
            compare(verb, kind, int(n * scale), memory, folder, client)
