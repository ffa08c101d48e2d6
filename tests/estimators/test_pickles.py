"""Estimators that a release pickled open, and score the same to the last bit."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import oracle
import pytest
from estimators.freeze import as_input, readings
from numpy.testing import assert_array_equal

STORED = Path(__file__).parent / "second-release"
EXPECTED = dict(np.load(STORED / "expected.npz"))
FIRST_TABLES = Path(__file__).parents[1] / "released" / "0.1.0" / "tables"

pytestmark = pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")


def unpickle(path):
    return pickle.loads(path.read_bytes())


@pytest.mark.parametrize("name", EXPECTED)
def test_an_estimator_scores_as_it_did_and_can_be_pickled_again(name):
    rows, estimator = (
        as_input(readings(2, 20), name.split("-")[1]),
        unpickle(STORED / f"{name}.pickle"),
    )
    for opened in (estimator, pickle.loads(pickle.dumps(estimator))):
        assert_array_equal(opened.decision_function(rows), EXPECTED[name], strict=True)


def test_a_fresh_process_loads_scikit_learn_only_when_it_opens_an_estimator():
    """This one had scored before it was pickled, which made it name one more class."""
    code = (
        "import pickle, sys, pdd_stream; pdd_stream.condense; assert 'sklearn' not in sys.modules;"
        "print(pickle.load(open(sys.argv[1], 'rb')).n_features_in_)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, STORED / "used.pickle"]) == b"3\n"


def test_an_old_estimator_keeps_its_units_and_lists_its_columns_in_order():
    assert unpickle(STORED / "NNDD-array.pickle").scale is None
    names = unpickle(STORED / "BlendDetector-frame.pickle").feature_names_in_
    assert list(names) == ["mode", "heat", "pressure"]


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    "path",
    [
        *(FIRST_TABLES / f"{name}.pickle" for name in ("array", "sparse")),
        *(STORED / "large" / f"{name}.pickle" for name in ("array", "frame", "sparse")),
    ],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_an_nndd_that_kept_a_whole_table_in_memory_scores_as_it_did(path):
    """These were fitted with k=2, as if their 40 rows were beyond the budget."""
    rows = np.random.default_rng(0).normal(size=(40, 3)).round(2)
    if path == FIRST_TABLES / "array.pickle":
        rows = rows[rows[:, 0] > 0]
    points = 2 * np.random.default_rng(1).normal(size=(10, 3))
    assert_array_equal(unpickle(path).score_samples(points), -oracle.kth_distances(points, rows, 2))
