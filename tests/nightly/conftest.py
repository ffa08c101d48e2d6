import shutil

import pytest
from nightly.fleet import Fleet


@pytest.fixture(scope="session")
def first_night(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("fleet"))
    for day in range(1, 6):
        fleet.log(day)
    record = fleet.night()
    assert record["status"] == "published", record["log"]
    return fleet.root


@pytest.fixture
def fleet(first_night, tmp_path):
    """A job that has published a model of its first five days."""
    return Fleet(shutil.copytree(first_night, tmp_path / "fleet"))
