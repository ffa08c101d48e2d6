"""Made-up machines whose rows follow each other in time."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import pdd_stream as ps


def plant(count, seed, width=4, memory=0.98, step="1min", start="2026-03-14"):
    """Sensors that wander slowly, with a little noise."""
    rng = np.random.default_rng(seed)
    values = lfilter(
        [np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=(count + 300, width)), 0
    )
    frame = pd.DataFrame(values[300:] + 0.05 * rng.normal(size=(count, width))).add_prefix("s")
    return frame.assign(time=pd.date_range(start, periods=count, freq=step))


def fleet(count, seed):
    """Two machines whose rows alternate, with gaps and a category."""
    rng = np.random.default_rng(seed)
    frame = pd.concat([plant(count, seed + n).assign(pump=name) for n, name in enumerate("ab")])
    frame = frame.sort_values("time", kind="stable", ignore_index=True)
    frame.loc[rng.random(len(frame)) < 0.05, "s3"] = np.nan
    return frame.assign(mode=rng.choice(["x", "y"], len(frame)))


def fit(frame, **options):
    group = "pump" if "pump" in frame else None
    return ps.fit(ps.open_table(frame, index="time", group=group), **options)
