"""The false alarms that the default call really raises on fresh rows. See docs/quality.md."""

import argparse
import warnings

import numpy as np
from quality import NAMES, split
from scipy.signal import lfilter

import pdd_stream as ps

RATES = (0.01, 0.05)
SERIES_ROWS = 21_600


def mean_and_error(rates):
    return f"{100 * np.mean(rates):.2f} ± {100 * np.std(rates, ddof=1) / len(rates) ** 0.5:.2f}%"


def shuffled(seeds):
    print("| | 1% asked | 5% asked | prototypes at 1% | runs with a warning |")
    print("|---|---|---|---|---|")
    for name in NAMES:
        rates, sizes, warned = {rate: [] for rate in RATES}, [], 0
        for seed in seeds:
            rows, fresh, _ = split(name, seed, tested=20_000)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", ps.DataWarning)
                models = [ps.condense(rows, false_alarm_rate=rate, seed=seed) for rate in RATES]
            for rate, model in zip(RATES, models, strict=True):
                rates[rate].append(np.mean(model.predict(fresh) == -1))
            sizes.append(len(models[0]))
            warned += bool(caught)
        cells = [*map(mean_and_error, rates.values()), f"{np.mean(sizes):,.0f} of {len(rows):,}"]
        print(f"| {name} |", " | ".join(cells), f"| {warned} of {len(seeds)} |", flush=True)


def ordered(seeds):
    print("\n| calibration | mean on the rows that follow | worst |\n|---|---|---|")
    for calibration in ("auto", "random"):
        rates = []
        for seed in seeds:
            shocks = np.random.default_rng(seed).standard_normal((1000 + 2 * SERIES_ROWS, 8))
            rows, later = np.split(lfilter([1], [1, -0.99], shocks, axis=0)[1000:], 2)
            model = ps.condense(rows, calibration=calibration, seed=seed)
            rates.append(np.mean(model.predict(later) == -1))
        print(f"| {calibration} | {mean_and_error(rates)} | {max(rates):.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    seeds = range(parser.parse_args().seeds)
    shuffled(seeds)
    ordered(seeds)
