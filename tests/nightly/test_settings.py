"""A setting that the configuration accepts means what it means to the job's verb."""

import numpy as np
import pandas as pd
import pytest
from nightly.plant import Plant


@pytest.mark.parametrize("metric", ["euclidean", "angular"])
def test_a_job_that_condenses_may_spell_out_the_default_scale(tmp_path, metric):
    plant = Plant(tmp_path, rows=600, scale="default", metric=metric)
    plant.log(1)
    record = plant.night()
    assert record["status"] == "published", record["log"]
    assert plant.model.settings["scale"] == "auto"


def test_a_summary_knows_repeats_after_a_wrong_by_was_corrected(tmp_path, rng):
    keys = {"model": "coreset", "extra": "size = { north = 5, south = 5 }"}
    plant = Plant(tmp_path, rows=300, by="kind", **keys)
    rows = plant.frame(1).assign(
        kind=rng.choice(["old", "new"], 300), site=rng.choice(["north", "south"], 300)
    )
    plant.log(1, frame=rows[:200])
    assert plant.night()["status"] == "error"
    plant.configure(by="site", **keys), plant.night()
    plant.log(2, frame=rows[100:]), plant.night()
    assert pd.read_parquet(plant.out / "coreset.parquet").weight.sum() == 300


def test_a_summary_takes_rows_of_zeros_once_it_no_longer_compares_angles(tmp_path):
    keys = {"model": "coreset", "by": "site"}
    plant = Plant(tmp_path, rows=100, metric="angular", size=1, **keys)
    rows = plant.frame(1).assign(site=np.repeat(["north", "south"], 50))
    rows.iloc[:10, :3] = 0
    plant.log(1, frame=rows)
    assert plant.night()["status"] == "error"
    plant.configure(size=10, **keys), plant.night()
    assert pd.read_parquet(plant.out / "coreset.parquet").weight.sum() == 100
