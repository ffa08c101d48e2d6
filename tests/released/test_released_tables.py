"""A released pickle of NNDD over a large table finds that table again, and scores the same."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from released.freeze_tables import NAMES, PROBE, thawed

import pdd_stream as ps

STORED = Path(__file__).parent / "0.1.0" / "tables"
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")


@pytest.mark.parametrize("name", NAMES)
def test_it_scores_as_it_did(name, tmp_path):
    estimator = thawed(shutil.copytree(STORED, tmp_path / "copy"), name)
    expected = dict(np.load(STORED / "expected.npz"))[name]
    assert_array_equal(estimator.score_samples(PROBE), expected, strict=True)
    assert_array_equal(pickle.loads(pickle.dumps(estimator)).score_samples(PROBE), expected)


def test_it_opens_without_its_file_and_then_says_so(tmp_path):
    shutil.copy(STORED / "csv.pickle", tmp_path)
    estimator = thawed(tmp_path, "csv")
    assert estimator.k_ == 2
    with pytest.raises(ps.InputError, match=r"rows\.csv"):
        estimator.score_samples(PROBE)
