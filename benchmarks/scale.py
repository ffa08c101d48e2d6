"""Runs beyond memory: peak resident memory, bytes read and time, each in a process of its own.

python benchmarks/scale.py FOLDER [WORD ...]     only the groups whose names hold one of the words

FOLDER takes the generated tables, which are kept for the next run, and the scratch files.
"ram" must be named to run: it needs about 2.4 times this machine's memory in free disk.
"""

import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import workloads  # isort: skip (sets Numba's cache folder before Numba is imported)

import numpy as np

import pdd_stream as ps
from pdd_stream.cli import main as command


def status(name):
    return 1024 * int(re.search(name + r":\s+(\d+)", Path("/proc/self/status").read_text())[1])


def warm_up():
    """Load the kernels, and whatever else is imported on first use."""
    for name, rows, theta in (("cover10", 100_000, 2000), ("embed128", 8000, 20)):
        few = workloads.table(name, rows)
        for k, memory in ((100, "8MB"), (4, "1GB")):
            ps.condense(few, k=k, theta=theta, memory=memory).predict(few)


def _measure(job, arguments):
    warm_up()
    Path("/proc/self/clear_refs").write_text("5")
    before, started = status("VmRSS"), time.perf_counter()
    result = job(*arguments)
    return result, time.perf_counter() - started, status("VmHWM") - before


def measured(job, *arguments):
    """The job's result, its seconds, and its peak resident memory above the warmed-up process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, job, arguments).result()


def _condense(path, options):
    return ps.condense(path, **options)


def fit(folder, name, n, **options):
    path = workloads.written(name, n, folder)
    os.sync()
    model, seconds, peak = measured(_condense, path, options)
    reads = model.stats["bytes_read"] / path.stat().st_size
    shown = ", ".join(f"{key} = {value}" for key, value in options.items())
    print(
        f"| {name}, {n:.1e} rows, {shown} | {len(model):,} | {peak / 1e6:.0f} | {reads:.1f} "
        f"| {seconds:.1f} |\n    {model.stats}",
        flush=True,
    )
    return model, seconds, reads


def cold_read(path):
    """Seconds to read a file whose pages are not cached."""
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        started, buffer = time.perf_counter(), bytearray(2**22)
        while file.readinto(buffer):
            pass
    return time.perf_counter() - started


def _score(model, data, output):
    arguments = ["score", model, data, "-o", output, "--memory", "128MB", "--quiet"]
    if command(list(map(str, arguments))):
        raise RuntimeError("scoring failed")


def wide_balls(folder):
    roomy, roomy_seconds, _ = fit(folder, "cover10", 10**7, k=10**4, theta=500, memory="4GB")
    tight, seconds, _ = fit(folder, "cover10", 10**7, k=10**4, theta=500, memory="128MB")
    print(f"128MB against 4GB: {len(tight) / len(roomy):.2f}× the prototypes,", end=" ")
    print(f"{seconds / roomy_seconds:.2f}× the time")
    model, long, _ = fit(folder, "cover10", 10**8, k=10**5, theta=500, memory="512MB")
    data = workloads.written("cover10", 10**8, folder)
    print(
        f"1e8 rows: {long / seconds:.1f}× the time of 1e7, {long / cold_read(data):.0f} cold reads"
    )
    model.save(folder / "model.h5")
    _, seconds, peak = measured(_score, folder / "model.h5", data, folder / "scores.h5")
    (folder / "scores.h5").unlink()
    print(f"| scoring those rows, file to file, 128MB | | {peak / 1e6:.0f} | 1.0 | {seconds:.1f} |")


def small_balls(folder):
    few, many = (
        fit(folder, "cover10", n, k=8, theta=120, memory="128MB") for n in (10**7, 4 * 10**7)
    )
    print(f"passes grow {many[2] / few[2]:.2f}×")


def embeddings(folder):
    fit(folder, "embed128", 4 * 10**6, k=100, theta=17, memory="256MB")


def default_call(folder):
    fit(folder, "cover10", 10**7)


def updates(folder):
    options, files = {"k": 10**4, "theta": 500}, [workloads.written("cover10", 10**7, folder)]
    warm_up()
    workdir, started = folder / "workdir", time.perf_counter()
    model = ps.condense(files, workdir=workdir, **options)
    fresh_seconds, times = time.perf_counter() - started, []
    for day in range(1, 11):
        new, started = workloads.written("cover10", 10**5, folder, seed=day), time.perf_counter()
        model = ps.update(model, new, previous=files, workdir=workdir)
        times.append(time.perf_counter() - started)
        files.append(new)
        print(f"    {len(model):,} {times[-1]:.1f} {model.stats}", flush=True)
    shutil.rmtree(workdir)
    fresh = ps.condense(files, **options)
    print(
        f"A fresh fit takes {fresh_seconds:.1f} s and the median update {np.median(times):.1f} s "
        f"({np.median(times) / fresh_seconds:.2f}×). After ten: {len(model):,} prototypes against "
        f"{len(fresh):,} ({len(model) / len(fresh):.2f}×); verify: {ps.verify(model, files).ok}"
    )


def cluster(folder):
    from distributed import Client, LocalCluster

    path = workloads.written("cover10", 4 * 10**7, folder)
    options = {"k": 4 * 10**4, "theta": 700, "memory": "512MB"}
    local, local_seconds, _ = fit(folder, "cover10", 4 * 10**7, threads=2, **options)
    workers = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    loopback = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(**workers, **loopback) as running, Client(running) as client:
        few = workloads.written("cover10", 10**6, folder)
        ps.condense(few, k=1000, theta=700, memory="16MB", client=client, threads=1)
        started, spent = time.perf_counter(), time.thread_time()
        remote = ps.condense(path, client=client, threads=1, **options)
        seconds, serial = time.perf_counter() - started, time.thread_time() - spent
    print(
        f"Two workers: {seconds:.1f} s ({seconds / local_seconds:.2f}×), of which {serial:.1f} s "
        f"in the client; same model: {np.array_equal(remote.rows, local.rows)}\n    {remote.stats}"
    )


def _verify(model, path):
    return ps.verify(model, path, memory="1GB").summary()


def ram(folder):
    n = int(1.03 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 40)
    model, _, _ = fit(folder, "cover10", n, k=32, theta=1000, memory="2GB")
    path = workloads.written("cover10", n, folder)
    summary, seconds, _ = measured(_verify, model, path)
    print(f"{n:,} rows, {path.stat().st_size / 1e9:.1f} GB; verify in {seconds:.0f} s: {summary}")
    path.unlink()


if __name__ == "__main__":
    os.environ["TMPDIR"] = tempfile.tempdir = sys.argv[1]
    print("| Run | Prototypes | Peak (MB) | Reads (× file) | Time (s) |\n|---|--:|--:|--:|--:|")
    for group in (wide_balls, small_balls, embeddings, default_call, updates, cluster, ram):
        words = sys.argv[2:]
        if any(word in group.__name__ for word in words) if words else group is not ram:
            group(Path(sys.argv[1]))
