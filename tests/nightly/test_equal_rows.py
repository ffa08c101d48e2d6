"""A summary without an index counts the new rows that happen to equal old ones."""

import numpy as np
import pandas as pd
import pytest
from nightly.plant import Plant

# No day of these has a row twice, or hardly ever, although the days have many rows in common.
DAYS = {
    "each hour": lambda rng: {"hour": range(24), "heat": rng.normal(20, 2, 24).round()},
    "each machine": lambda rng: {"machine": list("abcdefgh"), "starts": rng.poisson(2, 8)},
    "few rows": lambda rng: {"flow": rng.integers(9, size=4), "heat": rng.integers(9, size=4)},
}


@pytest.mark.parametrize("kind", DAYS)
def test_every_row_of_small_files_with_coarse_values_counts(tmp_path, rng, kind):
    job = Plant(tmp_path, model="coreset", size=10, index=None)
    frames = [pd.DataFrame(DAYS[kind](rng)) for _ in range(12)]
    for night in np.split(np.arange(12), 3):
        for day in night:
            job.log(day, frame=frames[day])
        assert job.night()["status"] == "published"
    assert pd.read_parquet(job.out / "coreset.parquet").weight.sum() == sum(map(len, frames))
