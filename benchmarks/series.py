"""Detection on rows in time order beside three common detectors, the monitor's speed, and reads.

    python benchmarks/series.py quality DATA/series_*.parquet DATA/fleet_*.parquet
    python benchmarks/series.py monitor
    python benchmarks/series.py reads --rows 1e8

Each detector learns once from a machine's history, and sets its threshold for 1% of false alarms.
There is no point adjustment: a row counts only if it raised an alarm itself.
"""

import argparse
import resource
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.signal import lfilter
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

import pdd_stream as ps

# Where the history ends in files that have no column `train`.
FIRST_NIGHT = pd.Timestamp("2026-02-01")
RATE = 0.01
# Is given the training and the test rows, and returns the test scores in thresholds.
Method = Callable[[pd.DataFrame, pd.DataFrame], np.ndarray]


def score_by_library(train: pd.DataFrame, test: pd.DataFrame, **options: Any) -> np.ndarray:
    model = ps.fit(ps.open_table(train, index="time"), **options)
    scores = model.anomaly_score(pd.concat([train[-100:], test]))[-len(test) :]
    return scores / max(model.threshold, 1e-12)


def score_by_peer(learn: Callable[..., Any], train: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
    """Learn from the first four fifths, and set the threshold on the last."""
    old, new = (rows.drop(columns="time").to_numpy() for rows in (train, test))
    learned, held_out = np.split(old, [4 * len(old) // 5])
    scaler = StandardScaler().fit(learned)
    score = learn(scaler.transform(learned))
    threshold = np.quantile(score(scaler.transform(held_out)), 1 - RATE)
    return score(scaler.transform(new)) / max(threshold, 1e-12)


def learn_pca(rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Hotelling's T² and the squared residual Q, each over its own limit; the larger counts."""
    pca = PCA(0.9, whiten=True).fit(rows)

    def measure(new: np.ndarray) -> np.ndarray:
        components = pca.transform(new)
        residuals = new - pca.inverse_transform(components)
        return np.column_stack([np.square(own).sum(axis=1) for own in (components, residuals)])

    limits = np.maximum(np.quantile(measure(rows), 1 - RATE, axis=0), 1e-12)
    return lambda new: (measure(new) / limits).max(axis=1)


def learn_neighbours(rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    search = NearestNeighbors(n_neighbors=5, algorithm="brute").fit(rows)
    return lambda new: search.kneighbors(new)[0][:, -1]


def learn_forest(rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    forest = IsolationForest(random_state=0).fit(rows)
    return lambda new: -forest.score_samples(new)


METHODS: dict[str, Method] = {
    "fit": score_by_library,
    "fit, temporal=False": partial(score_by_library, temporal=False),
    "PCA": partial(score_by_peer, learn_pca),
    "5-NN": partial(score_by_peer, learn_neighbours),
    "IsolationForest": partial(score_by_peer, learn_forest),
}


def find_overlaps(flags: np.ndarray, max_gap: float, others: np.ndarray) -> np.ndarray:
    """Join flagged rows into episodes, and tell for each whether it has a row of `others`."""
    rows = np.flatnonzero(flags)
    episodes = np.split(rows, np.flatnonzero(np.diff(rows) > max_gap) + 1) if len(rows) else []
    return np.array([others[episode].any() for episode in episodes], bool)


def judge_machine(method: Method, rows: pd.DataFrame) -> dict[str, float]:
    is_history = rows["train"] if "train" in rows else rows["time"] < FIRST_NIGHT
    readings, fault = rows.filter(regex=r"^(time|s\d+)$"), rows["fault"][~is_history].to_numpy()
    scores = method(readings[is_history], readings[~is_history])
    alarm, max_gap = (
        scores > 1,
        np.clip(pd.Timedelta("30min") / rows["time"].diff().median(), 5, 30),
    )
    faults = find_overlaps(fault, 1, alarm)
    return {
        "AUROC": 100 * roc_auc_score(fault, scores),
        "AP": 100 * average_precision_score(fault, scores),
        "caught": faults.sum(),
        "faults": len(faults),
        "false incidents": np.sum(~find_overlaps(alarm, max_gap, fault)),
        "false rows": np.sum(alarm & ~fault),
        "normal rows": np.sum(~fault),
    }


def print_quality(paths: list[str], names: list[str]) -> None:
    means, sums = ["AUROC", "AP", "false rows %"], ["caught", "faults", "false incidents"]
    for name in names:
        lines = {}
        for path in paths:
            machines = pd.read_parquet(path).groupby("machine")
            each = pd.DataFrame([judge_machine(METHODS[name], rows) for _, rows in machines])
            each["false rows %"] = 100 * each["false rows"].sum() / each["normal rows"].sum()
            lines[Path(path).stem] = pd.concat([each[means].mean(), each[sums].sum()])
        table = pd.DataFrame(lines).T
        table.loc["all"] = pd.concat([table[means].mean(), table[sums].sum()])
        print(name, table.round(1).to_string(), "", sep="\n", flush=True)


def make_plant(n_rows: int, width: int, part_rows: int = 10**6) -> Iterator[pd.DataFrame]:
    """Yield the rows of sensors that wander, one a second."""
    rng, state = np.random.default_rng(0), np.zeros((1, width))
    for start in range(0, n_rows, part_rows):
        shocks = rng.normal(size=(min(part_rows, n_rows - start), width))
        values, state = lfilter([0.2], [1, -0.98], shocks, axis=0, zi=state)
        times = np.datetime64("2026-01-01", "s") + start + np.arange(len(values))
        yield pd.DataFrame(values, dtype=np.float32).add_prefix("s").assign(time=times)


def time_calls(call: Callable[[Any], Any], items: Any) -> float:
    """Return the mean microseconds of a call."""
    start = time.perf_counter()
    for item in items:
        call(item)
    return 1e6 * (time.perf_counter() - start) / len(items)


def print_monitor_speed(n_calls: int) -> None:
    [rows] = make_plant(20_000 + 6 * n_calls, 20)
    model, new = ps.fit(ps.open_table(rows[:20_000], index="time")), rows[20_000:]
    monitor, search = model.monitor(), NearestNeighbors().fit(model.prototypes)
    dicts, arrays = new.to_dict("records"), new.drop(columns="time").to_numpy()[:, None]
    rounds = [slice(start, start + n_calls) for start in range(0, len(new), n_calls)]
    times = [
        (time_calls(monitor.score, dicts[own]), time_calls(search.kneighbors, arrays[own]))
        for own in rounds
    ]
    ours, theirs = np.median(times[1:], axis=0)
    print(f"monitor.score {ours:.0f} µs, kneighbors {theirs:.0f} µs: {theirs / ours:.2f}× as fast")


def print_reads(n_rows: int, width: int, memory: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for number, part in enumerate(make_plant(n_rows, width)):
            pq.write_table(pa.Table.from_pandas(part), Path(folder, f"{number:05}.parquet"))
        start = time.perf_counter()
        model = ps.fit(ps.open_table(f"{folder}/*.parquet", index="time"), memory=memory)
    reads = model.stats["bytes_read"] / (4 * width * n_rows)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(
        f"temporal={model.temporal}: {reads:.2f} reads of {n_rows:,} rows in "
        f"{time.perf_counter() - start:.0f} s; the whole process peaked at {peak:,.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["quality", "monitor", "reads"])
    parser.add_argument("paths", nargs="*")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--rows", type=float, default=1e8)
    parser.add_argument("--width", type=int, default=4)
    parser.add_argument("--memory", default="1GB")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.what == "quality":
        print_quality(options.paths, options.methods)
    elif options.what == "monitor":
        print_monitor_speed(options.calls)
    else:
        print_reads(int(options.rows), options.width, options.memory)


if __name__ == "__main__":
    main()
