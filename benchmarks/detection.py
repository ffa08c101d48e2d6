"""How well and how fast `fit` detects anomalies, beside other detectors, as Markdown tables.

python benchmarks/detection.py                           every section, every method
python benchmarks/detection.py tables alarms -m fit      some sections, one method
python benchmarks/detection.py tables --each             a row for each data set, too

PDD_STREAM_DATA names a folder that holds cover_lodgepole.h5, and ADBench's .npz files (`X`, and `y`
with 1 for an anomaly) under adbench/ and embeddings/. No option is set for a single data set.
"""

import argparse
import os
import statistics
import warnings
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import workloads  # isort: skip (sets Numba's cache folder before Numba is imported)

import numpy as np
import pandas as pd
import plain_detector
from quality import timed
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from sklearn.preprocessing import StandardScaler

import pdd_stream as ps

# These have enough rows to measure 0.1% false alarms, and anomalies that show at that rate.
LARGE = ("cover", "donors", "http", "shuttle", "skin", "smtp")
MEASURES = ("AUROC", "Average precision", "Found at 1%", "Found at 0.1%")
RACE_ROWS, RACE_QUERIES, REPEATS = 230_000, 50_000, 3


class Case(NamedTuple):
    title: str
    folder: str = "adbench"
    size: int | None = None
    dirt: float = 0.0  # the share of the training rows that are anomalies
    declared: bool = False
    whole: bool = False


CASES = {
    "tables": [Case("Tables")],
    "small": [Case("Tables, 100 prototypes", size=100)],
    "large": [Case("Large tables, whole", whole=True)],
    "embeddings": [Case("Embeddings", folder="embeddings")],
    "dirt": [
        Case("1% anomalies in training, not declared", dirt=0.01),
        Case("5% anomalies in training, not declared", dirt=0.05),
        Case("1% anomalies in training, declared", dirt=0.01, declared=True),
        Case("5% anomalies in training, declared", dirt=0.05, declared=True),
    ],
}


def data_sets(case):
    if "PDD_STREAM_DATA" not in os.environ:
        raise SystemExit(f"Set PDD_STREAM_DATA to the folder that holds {case.folder}/.")
    folder = Path(os.environ["PDD_STREAM_DATA"], case.folder)
    paths = [path for path in sorted(folder.glob("*.npz")) if path.stem in LARGE or not case.whole]
    if not paths:
        raise SystemExit(f"{folder} holds no .npz file for the section {case.title!r}.")
    return paths


@cache
def labelled(path):
    with np.load(path) as file:
        return file["X"].astype(np.float64), file["y"].ravel() == 1


def splits(path, case):
    """Yield training rows, normal test rows, anomalies, and the anomalies' odds before the caps.

    Half the normal rows train, and none is copied: ADBench's own loader resamples small sets
    before it splits them, which leaks. Small sets are noisy, so they get more splits.
    """
    rows, odd = labelled(path)
    trained, tested, sought = (len(rows), 60_000, 3000) if case.whole else (20_000, 8000, 2000)
    for seed in range(5 if len(rows) < 2000 else 2):
        rng = np.random.default_rng(seed)
        good, bad = (rng.permutation(np.flatnonzero(mask)) for mask in (~odd, odd))
        train, test = np.split(good, [len(good) // 2])
        odds, train = len(bad) / len(test), train[:trained]
        planted = min(round(case.dirt * len(train)), len(bad) // 2)
        if planted:
            train = rng.permutation(np.concatenate([train[planted:], bad[:planted]]))
        yield rows[train], rows[test[:tested]], rows[bad[planted:][:sought]], odds


def measure(good, bad, odds):
    """MEASURES in percent, from the scores of normal rows and of anomalies."""
    truth = np.repeat([False, True], [len(good), len(bad)])
    ranks = np.unique(np.concatenate([good, bad]), return_inverse=True)[1]  # scores may be infinite
    weights = np.where(truth, odds / len(bad), 1 / len(good))
    false, found, _ = roc_curve(truth, ranks, drop_intermediate=False)
    precision = average_precision_score(truth, ranks, sample_weight=weights)
    at_rates = [found[false <= rate].max() for rate in (0.01, 0.001)]
    return 100 * np.array([roc_auc_score(truth, ranks), precision, *at_rates])


def fit(train, case):
    contamination = case.dirt if case.declared else 0.0
    return ps.fit(train, max_prototypes=case.size, contamination=contamination).anomaly_score


def condense(train, case):
    return ps.condense(train, max_prototypes=case.size).anomaly_score


def neighbours(train, case, size=None):
    """The mean distance to the five nearest standardised rows, among the first `size`."""
    scale = StandardScaler().fit(train).transform
    kept = scale(train[:size])
    return lambda rows: ps.knn(kept, scale(rows), 5)[0].mean(axis=1)


def default_size(rows):
    return int(np.clip(round(0.02 * rows), 1000, 16_384))


def subsample(train, case):
    """5-NN on as many random rows as `fit` may keep."""
    return neighbours(train, case, case.size or default_size(len(train)))


def forest(train, case):
    model = IsolationForest(random_state=0).fit(train)
    return lambda rows: -model.score_samples(rows)


def lof(train, case):
    scale = StandardScaler().fit(train).transform
    model = LocalOutlierFactor(novelty=True, n_jobs=-1).fit(scale(train))
    return lambda rows: -model.score_samples(scale(rows))


METHODS = {
    "fit": fit,
    "condense": condense,
    "5-NN": neighbours,
    "subsample": subsample,
    "IsolationForest": forest,
    "LOF": lof,
}


def print_header(title, *columns):
    print(f"\n{title}\n\n| |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))


def print_row(name, figures, digits=1):
    print(f"| {name} |", " | ".join(f"{figure:.{digits}f}" for figure in figures), "|", flush=True)


def judge(method, path, case):
    """The mean of MEASURES over a data set's splits, or None if the method refuses the set."""
    figures = []
    for train, good, bad, odds in splits(path, case):
        try:
            score = method(train, case)
        except ValueError:
            if method is not condense:  # which alone may refuse: it holds rows out to calibrate
                raise
            return None
        figures.append(measure(score(good), score(bad), odds))
    return np.mean(figures, axis=0)


def compare(case, methods, each):
    paths = data_sets(case)
    print_header(f"{case.title} (% over {len(paths)} sets)", *MEASURES)
    for name in methods:
        judged = {path.stem: judge(METHODS[name], path, case) for path in paths}
        taken = {stem: figures for stem, figures in judged.items() if figures is not None}
        for stem in taken if each else ():
            print_row(f"{name}, {stem}", taken[stem])
        label = name if len(taken) == len(paths) else f"{name} (accepts {len(taken)} of the sets)"
        print_row(label, np.mean(list(taken.values()), axis=0) if taken else (), digits=2)


def false_alarms(each):
    case, sizes = Case("False alarms"), (20, 300, None)
    print_header("False alarms of `fit` for 1% asked (%)", "20 prototypes", "300", "Default")
    rates = []
    for path in data_sets(case):
        alarms = [
            [np.mean(ps.fit(train, max_prototypes=size).predict(good) == -1) for size in sizes]
            for train, good, *_ in splits(path, case)
        ]
        rates.append(100 * np.mean(alarms, axis=0))
        if each:
            print_row(path.stem, rates[-1], digits=2)
    print_row("mean", np.mean(rates, axis=0), digits=2)
    print_row("highest", np.max(rates, axis=0), digits=2)


def caught(model, rows):
    return 100 * np.mean(model.predict(rows) == -1)


def made_up():
    """Faults that real tables have no labels for."""
    rng = np.random.default_rng(0)
    print_header("Made-up tables, 1% asked (%)", "False alarms", "Caught")
    model, new = ps.fit(rng.normal(size=(5000, 80))), rng.normal(size=(5000, 80))
    faulty = new + 7 * np.eye(80)[rng.integers(80, size=5000)]
    print_row("7 deviations in one of 80 columns", [caught(model, new), caught(model, faulty)])
    for n_hosts in (200, 2000):
        hosts = rng.integers(n_hosts, size=45_000)
        values = rng.normal(0, 5, (n_hosts, 4))[hosts] + rng.normal(size=(len(hosts), 4))
        rows = pd.DataFrame(values).add_prefix("x").assign(host=[f"h{host}" for host in hosts])
        model, new = ps.fit(rows[:40_000]), rows[40_000:]
        faulty = new.assign(host=rng.permutation(new.host))
        title = f"a row of another of {n_hosts:,} hosts"
        print_row(title, [caught(model, new), caught(model, faulty)])


def connections(seed):
    """Like NSL-KDD: 3 categories beside 38 heavy-tailed numbers that depend on the service.

    Return training rows, normal rows, rows with 3 high numbers, and rows with a wrong service.
    """
    rng = np.random.default_rng(seed)
    services, flags = (np.arange(1.0, count + 1) ** -power for count, power in [(66, 1.6), (11, 3)])
    kind_of, protocol_of = rng.integers(6, size=66), rng.integers(3, size=66)
    means, loadings = rng.normal(size=(6, 38)), rng.normal(0, 0.5, (4, 38))
    activity = rng.uniform(0.02, 1, (6, 38)) ** 2

    def draw(count, fault=None):
        service = rng.choice(66, count, p=services / services.sum())
        logs = means[kind_of[service]] + rng.normal(size=(count, 4)) @ loadings
        sizes = np.exp(logs + rng.normal(0, 0.3, logs.shape))
        values = sizes * (rng.random((count, 1)) < activity[kind_of[service]])
        if fault == "numbers":
            values += 4.5 * sizes * (rng.random(sizes.shape).argsort() < 3)
        if fault == "service":
            service = rng.integers(66, size=count)
        flag = rng.choice(11, count, p=flags / flags.sum())
        texts = pd.DataFrame({"service": service, "protocol": protocol_of[service], "flag": flag})
        return pd.DataFrame(values).add_prefix("x").join("v" + texts.astype(str))

    return draw(10_000), draw(2000), draw(400, "numbers"), draw(400, "service")


def categories():
    print_header("Made-up connections (AUROC, %)", "High numbers", "Wrong service")
    ways = {
        "all columns": lambda rows: rows,
        "without the categories": lambda rows: rows.filter(like="x"),
        "all columns, log(1 + x)": lambda rows: rows.assign(**np.log1p(rows.filter(like="x"))),
    }
    for name, prepare in ways.items():
        figures = []
        for seed in range(2):
            train, *tests = map(prepare, connections(seed))
            good, *faults = map(ps.fit(train).anomaly_score, tests)
            figures.append([measure(good, bad, 1)[0] for bad in faults])
        print_row(name, np.mean(figures, axis=0))


def race(name, ours, theirs):
    """Take turns, so that a busy machine slows both alike."""
    pairs = np.array([(timed(ours)[1], timed(theirs)[1]) for _ in range(REPEATS)])
    ratio = statistics.median(pairs[:, 1] / pairs[:, 0])
    print_row(name, [*np.median(pairs, axis=0), ratio], digits=2)


def speed():
    rows = np.random.default_rng(0).permutation(workloads.normal_rows("cover_lodgepole"))
    train, queries = np.split(rows[: RACE_ROWS + RACE_QUERIES].astype(np.float64), [RACE_ROWS])
    scale = StandardScaler().fit(train).transform
    search = NearestNeighbors(n_neighbors=5, n_jobs=-1).fit(scale(train))
    trees = IsolationForest(random_state=0, n_jobs=-1).fit(train)
    plain = partial(plain_detector.select, train, default_size(len(train)))
    score = partial(ps.fit(train).anomaly_score, queries)
    score(), plain_detector.select(train[:5000], 100)  # load the kernels
    title = f"Speed on Lodgepole: {len(train):,} rows to fit, {len(queries):,} to score"
    print_header(title, "Ours (s)", "Theirs (s)", "Times as fast")
    race("`fit` against plain NumPy", partial(ps.fit, train), plain)
    race("`anomaly_score` against IsolationForest", score, partial(trees.score_samples, queries))
    race("`anomaly_score` against 5-NN", score, lambda: search.kneighbors(scale(queries)))


if __name__ == "__main__":
    sections = [*CASES, "alarms", "made-up", "categories", "speed"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    parser.add_argument("-m", "--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--each", action="store_true", help="add a row for each data set")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.sections) - set(sections)):
        parser.error(f"no section {unknown[0]!r}; choose from {', '.join(sections)}")
    warnings.simplefilter("ignore", ps.DataWarning)
    warnings.filterwarnings("ignore", "Duplicate values")  # LOF's, on most large tables
    for section in arguments.sections or sections:
        if section == "alarms":
            false_alarms(arguments.each)
        elif section == "made-up":
            made_up()
        elif section == "categories":
            categories()
        elif section == "speed":
            speed()
        else:
            for case in CASES[section]:
                compare(case, arguments.methods, arguments.each)
