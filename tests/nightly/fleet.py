"""Three pumps that log into one file a day, and a job with `model = "fit"` that watches them."""

import json

import numpy as np
import pandas as pd
from nightly.plant import FIRST_DAY, SENSORS, Plant

MACHINES, ROWS = ["a", "b", "c"], 144
KEYS = {"model": "fit", "group": "machine", "per_group": True, "window": 5, "max_prototypes": 40}


class Fleet(Plant):
    def configure(self, extra="", **keys):
        super().configure(extra, **KEYS | keys)

    def frame(self, day, fault=None):
        """A row from each machine every ten minutes. In the rows `fault` of b, pressure is high."""
        values = np.random.default_rng(day).normal(size=(ROWS, len(MACHINES), len(SENSORS)))
        values += 10 * np.arange(len(MACHINES))[:, None]
        if fault is not None:
            values[fault, 1, 1] += 30
        times = pd.date_range(FIRST_DAY + pd.Timedelta(days=day - 1), periods=ROWS, freq="10min")
        frame = pd.DataFrame(values.reshape(-1, len(SENSORS)), columns=SENSORS)
        return frame.assign(time=times.repeat(len(MACHINES)), machine=MACHINES * ROWS)

    def say(self, *lines):
        (self.out / "feedback.csv").write_text("\n".join(["group,from,to,verdict", *lines, ""]))

    @property
    def state(self):
        return json.loads((self.out / "state.json").read_text())

    @property
    def knows_the_fault(self):
        """Whether a row of b with high pressure is among the prototypes."""
        return bool((self.model.prototypes[:, 1] > 30).any())


def days(record):
    return [int(path.rpartition("-")[2].split(".")[0]) for path in record["training_files"]]
