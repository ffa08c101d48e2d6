"""The first run after installing: jobs with an empty cache of kernels, and with a full one.

python benchmarks/first_run.py [--checkout PATH] [--repeats N]

Each job is a process of its own, timed from its start in CPU seconds. With a checkout of an earlier
version, that runs the jobs too, and the last column compares the two first runs.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import workloads

START = "import numpy as np, pdd_stream as ps; rows = np.load('rows.npy'); "
JOBS = {
    "`fit` and `predict`": "model = ps.fit(rows); model.predict(rows); model.save('model.h5')",
    "`load` and `predict`": "ps.load('model.h5').predict(rows)",
}


def cpu_seconds(job, checkout, folder, cache):
    environment = os.environ | {"PYTHONPATH": str(checkout), "NUMBA_CACHE_DIR": cache}
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-c", START + job]
    subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def first_and_later(checkout):
    """The seconds of each job's first run and of its second, as an array of shape (jobs, 2)."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "rows.npy"), workloads.normal_rows("shuttle"))
        for job in JOBS.values():
            with tempfile.TemporaryDirectory() as cache:
                seconds.append([cpu_seconds(job, checkout, folder, cache) for _ in range(2)])
    return np.array(seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--checkout", type=Path)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    checkouts = [workloads.ROOT, *([arguments.checkout.resolve()] if arguments.checkout else [])]
    runs = [[first_and_later(path) for path in checkouts] for _ in range(arguments.repeats)]
    ours, *theirs = np.min(runs, axis=0)
    columns = ["Job on Shuttle", "First run (s)", "Later run (s)"]
    columns += ["Checkout's first run (s)", "Ratio"] if theirs else []
    print("|", " | ".join(columns), "|\n|---|" + "--:|" * (len(columns) - 1))
    for number, name in enumerate(JOBS):
        cells = [name, *(f"{seconds:.1f}" for seconds in ours[number])]
        for other in theirs:
            cells += [f"{other[number, 0]:.1f}", f"{ours[number, 0] / other[number, 0]:.2f}×"]
        print("|", " | ".join(cells), "|")
