"""How well, and at what cost, models of a given size detect anomalies. See docs/quality.md.

python benchmarks/quality.py detection   AUC and detection beside four other methods
python benchmarks/quality.py defaults    the same figures for other values of k and theta
python benchmarks/quality.py sizes       how much of max_prototypes is used, and how fast
"""

import argparse
import time
import warnings
from collections import defaultdict
from functools import cache, partial
from unittest.mock import patch

import numpy as np
import workloads
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

import pdd_stream as ps
from pdd_stream.runtime.parallel import Threads

NAMES = ("shuttle", "cover_lodgepole", "http", "donors", "aloi", "satellite", "fashion")
TRAINING_ROWS, TEST_ROWS, ANOMALIES = 50_000, 4000, 1500
SIZES = (100, 1000)
# On one core, CPU time says the same as wall time, and other programs disturb it less.
CLOCK = time.process_time if Threads().count == 1 else time.perf_counter


@cache
def _labelled(name):
    return workloads.fashion_mnist() if name == "fashion" else workloads.labelled(name)


def split(name, seed, most=TRAINING_ROWS, tested=TEST_ROWS):
    """Shuffled training rows, other normal rows, and anomalies.

    On Fashion-MNIST one class is normal, and which one changes with the seed.
    """
    rows, labels = _labelled(name)
    normal = labels == seed % 10 if name == "fashion" else labels
    rng = np.random.default_rng(seed)
    good, bad = (rng.permutation(np.flatnonzero(mask)) for mask in (normal, ~normal))
    tested = min(len(good) // 4, tested)
    parts = good[tested : tested + most], good[:tested], bad[:ANOMALIES]
    return [rows[part].astype(np.float64) for part in parts]


def with_noise(rows, seed):
    """Replace 1% of the rows by points spread evenly over the bounding box."""
    rng, rows = np.random.default_rng([seed, 1]), rows.copy()
    which = rng.choice(len(rows), len(rows) // 100, replace=False)
    rows[which] = rng.uniform(rows.min(axis=0), rows.max(axis=0), rows[which].shape)
    return rows


def k_center(rows, size):
    """Farthest-first traversal, with one float32 matrix-vector product for each centre."""
    rows = rows.astype(np.float32)
    rows -= rows.mean(axis=0)
    norms, gaps, centres = np.einsum("ij,ij->i", rows, rows), np.inf, [0]
    while len(centres) < min(size, len(rows)):
        gaps = np.minimum(gaps, norms - 2 * (rows @ rows[centres[-1]]) + norms[centres[-1]])
        centres.append(int(gaps.argmax()))
    return centres


def kth_distance(rows, k=1):
    search = NearestNeighbors(n_neighbors=k).fit(rows)
    return lambda queries: search.kneighbors(queries)[0][:, -1]


def rivals(rows, seed):
    """Yield each method's name and its scoring function."""
    centres = k_center(rows, max(SIZES))
    for size in SIZES:
        yield f"pdd_stream, {size}", ps.condense(rows, max_prototypes=size, seed=seed).anomaly_score
        yield f"random, {size}", kth_distance(rows[:size])
        yield f"k-center, {size}", kth_distance(rows[centres[:size]])
    yield "pdd_stream, default", ps.condense(rows, seed=seed).anomaly_score
    yield "full 5-NN", kth_distance(rows, 5)
    forest = IsolationForest(random_state=seed).fit(rows)
    yield "IsolationForest", lambda queries: -forest.score_samples(queries)


def variants(rows, seed):
    fit = partial(ps.condense, rows, seed=seed)
    for size in SIZES:
        for k in (2, 3, 10, 50):
            yield f"{size} prototypes, k = {k}", fit(max_prototypes=size, k=k).anomaly_score
    yield "default call, k = 4", fit(k=4).anomaly_score
    for share in (0.02, 0.05, 0.2):
        with patch("pdd_stream.cpdd.theta.SHARE_ABOVE_THETA", share):
            yield f"default call, theta at {1 - share:.0%}", fit().anomaly_score


def compare(methods, seeds):
    for noisy in (False, True):
        found = defaultdict(lambda: np.zeros((len(NAMES), 2)))
        for column, name in enumerate(NAMES):
            for seed in seeds:
                rows, normal, anomalies = split(name, seed)
                for method, score in methods(with_noise(rows, seed) if noisy else rows, seed):
                    good, bad = score(normal), score(anomalies)
                    truth = np.arange(len(good) + len(bad)) >= len(good)
                    auc = roc_auc_score(truth, np.concatenate([good, bad]))
                    caught = np.mean(bad > np.quantile(good, 0.99, method="higher"))
                    found[method][column] += np.array([auc, caught]) / len(seeds)
        print("\nWith 1% noise" if noisy else "Clean", "(AUC / % caught at 1% false alarms)\n")
        print("| |", " | ".join(NAMES), "| mean |\n" + "|---" * (len(NAMES) + 2) + "|")
        for method, figures in found.items():
            cells = [f"{a:.3f} / {100 * b:.0f}" for a, b in [*figures, figures.mean(axis=0)]]
            print(f"| {method} |", " | ".join(cells), "|", flush=True)


def timed(work, repeats=1):
    """The result, and the least time on CLOCK."""
    times = []
    for _ in range(repeats):
        started = CLOCK()
        result = work()
        times.append(CLOCK() - started)
    return result, min(times)


def sizes():
    print("Prototypes, time as a multiple of one fit at the theta found, and false alarms\n")
    print("| | 20 | 200 | 2,000 |\n|---|---|---|---|")
    for name in NAMES:
        (rows, normal, _), cells = split(name, 0, most=10**6, tested=20_000), []
        for size in (20, 200, 2000):
            model, whole = timed(partial(ps.condense, rows, max_prototypes=size), 3)
            _, one = timed(partial(ps.condense, rows, k=model.k, theta=model.theta), 3)
            alarms = np.mean(model.predict(normal) == -1)
            cells.append(f"{len(model):,}, {whole / one:.1f}×, {alarms:.2%}")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["detection", "defaults", "sizes"])
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ps.DataWarning)
    seeds = range(1, arguments.seeds + 1)
    {
        "detection": partial(compare, rivals, seeds),
        "defaults": partial(compare, variants, seeds),
        "sizes": sizes,
    }[arguments.part]()
