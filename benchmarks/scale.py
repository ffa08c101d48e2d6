"""Runs beyond memory: peak resident memory, bytes read and time, each in a process of its own.

python benchmarks/scale.py FOLDER [JOB ...]

FOLDER takes the generated tables, which are kept for the next run, and the scratch files.
"ram" must be named to run: it needs about 2.4 times this machine's memory in free disk.
"""

import argparse
import multiprocessing
import os
import re
import shutil
import tempfile
import time
import timeit
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import workloads

import pdd_stream as ps

FRESH_ROWS = 500_000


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
    warnings.simplefilter("ignore", ps.DataWarning)
    return ps.condense(path, **options)


def report(label, name, path, options):
    """Condense a file and print a line about it. Return the model, the seconds and the reads."""
    os.sync()
    cold = cold_read(path)
    model, seconds, peak = measured(_condense, path, options)
    reads = model.stats["bytes_read"] / path.stat().st_size
    alarms = np.mean(model.predict(workloads.table(name, FRESH_ROWS, seed=99)) == -1)
    print(
        f"| {label} | {len(model):,} | {model.theta:.4g} | {alarms:.3%} | {peak / 1e6:.0f} "
        f"| {reads:.1f} | {seconds:.1f} | {seconds / cold:.0f} |\n    {model.stats}",
        flush=True,
    )
    return model, seconds, reads


def fit(folder, name, n, **options):
    path = workloads.written(name, n, folder)
    label = ", ".join([name, f"{n:.1e} rows", *(f"{key} = {to}" for key, to in options.items())])
    return report(label, name, path, options)


def cold_read(path):
    """Seconds to read a file whose pages are not cached."""
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        started, buffer = time.perf_counter(), bytearray(2**22)
        while file.readinto(buffer):
            pass
    return time.perf_counter() - started


def budgets(folder):
    roomy, roomy_seconds, _ = fit(folder, "cover10", 10**7, k=10**4, theta=500, memory="4GB")
    tight, seconds, _ = fit(folder, "cover10", 10**7, k=10**4, theta=500, memory="128MB")
    print(f"128MB against 4GB: {len(tight) / len(roomy):.2f}× the prototypes,", end=" ")
    print(f"{seconds / roomy_seconds:.2f}× the time")


def wide_balls_1e8(folder):
    model, _, _ = fit(folder, "cover10", 10**8, k=10**5, theta=500, memory="1GB")
    model.save(folder / "wide_balls_1e8.h5")


def small_balls(folder):
    few, many = (
        fit(folder, "cover10", n, k=8, theta=120, memory="128MB") for n in (10**7, 4 * 10**7)
    )
    print(f"passes grow {many[2] / few[2]:.2f}×")


def embeddings(folder):
    fit(folder, "embed128", 4 * 10**6, k=100, theta=17, memory="256MB")


def default_1e7(folder):
    fit(folder, "cover10", 10**7)


def default_1e8(folder):
    fit(folder, "cover10", 10**8)


def _copies_and_distinct():
    rng, size = np.random.default_rng(0), 200_000
    rows = rng.standard_normal((size, 10), np.float32)
    bits = (rng.random((size, 12)) < 0.1).astype(np.float32)
    jittered = bits + rng.normal(0, 0.1, bits.shape).astype(np.float32)
    for name, job, tables in [
        ("condense, equal rows", partial(ps.condense, memory="8MB"), (0 * rows + 1, rows)),
        ("knn, binary columns", lambda x: ps.knn(x, x[:20_000], 10), (bits, jittered)),
    ]:
        warnings.simplefilter("ignore", ps.DataWarning)
        job(tables[0][:50_000])
        tied, distinct = (timeit.timeit(partial(job, table), number=1) for table in tables)
        print(f"{name}: {tied:.2f} s, {tied / distinct:.2f}× the time of distinct rows", flush=True)


def copies(folder):
    measured(_copies_and_distinct)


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


def _verify(model, path):
    return ps.verify(model, path, memory="1GB").summary()


def ram(folder):
    n = int(1.03 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 40)
    model, _, _ = fit(folder, "cover10", n, k=32, theta=1000, memory="2GB")
    path = workloads.written("cover10", n, folder)
    summary, seconds, _ = measured(_verify, model, path)
    print(f"{n:,} rows, {path.stat().st_size / 1e9:.1f} GB; verify in {seconds:.0f} s: {summary}")
    path.unlink()


JOBS = [default_1e7, default_1e8, wide_balls_1e8, budgets, small_balls, embeddings, copies]
JOBS += [updates, ram]

if __name__ == "__main__":
    named = {job.__name__: job for job in JOBS}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", help=", ".join(named))
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(named):
        parser.error(f"no job is named {', '.join(unknown)}; there are {', '.join(named)}")
    os.environ["TMPDIR"] = tempfile.tempdir = str(arguments.folder)
    print("| Run | Prototypes | θ | False alarms | Peak (MB) | Reads | Time (s) | Cold reads |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in arguments.jobs or [name for name in named if name != "ram"]:
        named[name](arguments.folder)
