"""`fit` and labelling on up to 10⁹ rows of cover10, beside one cold read of the same file.

python benchmarks/billion.py FOLDER JOB ...

"fit_1e9" needs 40 GB in FOLDER. "labels" takes the model that `scale.py FOLDER wide_balls_1e8`
leaves there.
"""

import argparse
import os
import warnings
from pathlib import Path

import h5py
import numpy as np
import workloads
from scale import cold_read, measured

import pdd_stream as ps
from pdd_stream.cli import main as command

JITTER, POOL_ROWS = 0.05, 4_000_000
MODES, MODE_SHARE, MODE_DISTANCE = 10, 1e-6, 6


def modes_of(real):
    """Centres that lie some deviations away from real rows, each in a direction of its own."""
    rng = np.random.default_rng(1)
    directions = rng.standard_normal((MODES, real.shape[1]))
    directions *= MODE_DISTANCE / np.linalg.norm(directions, axis=1, keepdims=True)
    return (rng.choice(real, MODES) + directions * real.std(axis=0)).astype(np.float32)


def blocks(n, seed, share=0.0):
    """cover10, with a `share` of the rows from each mode. For speed, jitter comes from a pool."""
    real, rng = workloads.normal_rows("cover_lodgepole"), np.random.default_rng(seed)
    pool = JITTER * real.std(axis=0) * rng.standard_normal((POOL_ROWS, real.shape[1]))
    modes, real, pool = modes_of(real), real.astype(np.float32), pool.astype(np.float32)
    for start in range(0, n, workloads.BLOCK_ROWS):
        size = min(workloads.BLOCK_ROWS, n - start)
        rows, first = (
            real.take(rng.integers(len(real), size=size), 0),
            rng.integers(POOL_ROWS - size),
        )
        planted = rng.choice(size, rng.binomial(size, share * MODES), replace=False)
        rows[planted] = rng.choice(modes, len(planted))
        rows += pool[first : first + size]
        yield rows


def written(folder, n, share=0.0):
    path = folder / f"pooled-{n}-{share:g}.h5"
    if not path.exists():
        with h5py.File(path.with_suffix(".partial"), "w") as file:
            data = file.create_dataset("X", (n, 10), np.float32)
            for number, block in enumerate(blocks(n, 0, share)):
                start = number * workloads.BLOCK_ROWS
                data[start : start + len(block)] = block
        path.with_suffix(".partial").rename(path)
    return path


def rejected(model, chunks):
    return np.mean(model.predict(chunks) == -1)


def _fit(path, options):
    return ps.fit(path, **options)


def _fit_stream(path, options):
    return ps.fit(ps.open_table(path).iter_chunks(), **options)


def fit(label, path, job=_fit, fresh=10**6, share=0.0, **options):
    os.sync()
    cold = cold_read(path)
    model, seconds, peak = measured(job, path, options)
    alarms = rejected(model, blocks(fresh, 99, share))
    print(
        f"| {label} | {model.stats['bytes_read'] / path.stat().st_size:.1f} | {seconds:.0f} "
        f"| {seconds / cold:.1f} | {peak / 1e6:.0f} | {100 * alarms:.3g}% |\n    cold {cold:.1f} s",
        flush=True,
    )
    return model


def fit_1e8(folder):
    fit("`fit`, 10⁸ rows", workloads.written("cover10", 10**8, folder))


def stream_1e8(folder):
    fit("the same as a stream", workloads.written("cover10", 10**8, folder), _fit_stream)


def fit_1e9(folder):
    fit("`fit`, 10⁹ rows", written(folder, 10**9))


def modes(folder):
    path, rate, fresh = written(folder, 10**8, MODE_SHARE), 1e-5, 5 * 10**6
    whole = fit("rare modes", path, fresh=fresh, share=MODE_SHARE, false_alarm_rate=rate)
    with h5py.File(path) as file:
        sampled = ps.fit(file["X"][: 10**6], false_alarm_rate=rate)
    rare = next(blocks(10_000, 98, 1 / MODES))
    print(
        f"\nAccepted rows of the modes: {1 - rejected(whole, rare):.1%}, and from a 1% sample "
        f"{1 - rejected(sampled, rare):.1%}"
    )


def _predict(model, data):
    return np.count_nonzero(ps.load(model).predict(data) == -1)


def _score(model, data):
    output = model.with_name("alarms.h5")
    if command(list(map(str, ["score", model, data, "-o", output, "--only-rejected", "--quiet"]))):
        raise RuntimeError("scoring failed")
    with h5py.File(output) as file:
        return len(file["score"])


def labels(folder):
    model, data = folder / "wide_balls_1e8.h5", workloads.written("cover10", 10**8, folder)
    cold = cold_read(data)
    print("| Job | Time (s) | Cold reads | Peak (MB) | Rejected |\n|---|" + "--:|" * 4)
    for name, job in (("predict", _predict), ("score --only-rejected", _score)):
        alarms, seconds, peak = measured(job, model, data)
        cells = f"{seconds:.1f} | {seconds / cold:.1f} | {peak / 1e6:.0f} | {alarms:,}"
        print(f"| `{name}` | {cells} |", flush=True)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (fit_1e8, stream_1e8, fit_1e9, modes, labels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="+", choices=jobs)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ps.DataWarning)
    if arguments.jobs != ["labels"]:
        print("| Run | Reads | Time (s) | Cold reads | Peak (MB) | False alarms |")
        print("|---|" + "--:|" * 5)
    for name in arguments.jobs:
        jobs[name](arguments.folder)
