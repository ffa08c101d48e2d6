"""A setting that the configuration accepts means what it means to the job's verb."""

import pytest
from nightly.plant import Plant


@pytest.mark.parametrize("metric", ["euclidean", "angular"])
def test_a_job_that_condenses_may_spell_out_the_default_scale(tmp_path, metric):
    plant = Plant(tmp_path, rows=600, scale="default", metric=metric)
    plant.log(1)
    record = plant.night()
    assert record["status"] == "published", record["log"]
    assert plant.model.settings["scale"] == "auto"
