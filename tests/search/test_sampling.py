"""Bottom-k samples are those that sorting all the keys would give."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pdd_stream.cpdd.coverage import sample_index
from pdd_stream.runtime.run import Run
from pdd_stream.runtime.sampling import BottomK
from pdd_stream.search.building import build_index
from pdd_stream.search.rows import TrainingRows
from pdd_stream.search.transform import Transform
from pdd_stream.tables import as_table


@pytest.mark.parametrize("size", [0, 1, 70, 2000])
@pytest.mark.parametrize("blocks", [1, 7, 500])
@pytest.mark.parametrize("offset", [0.0, 2**62], ids=["floats", "integers beyond float64"])
def test_the_lowest_keys_are_kept_and_ties_go_to_the_earliest(rng, size, blocks, offset):
    keys, lowest = offset + rng.integers(200, size=1000), BottomK(size)
    for numbers in np.array_split(np.arange(1000), blocks):
        lowest.offer(keys[numbers], numbers)
    expected = np.argsort(keys, kind="stable")[:size]
    assert_array_equal(lowest.result(), (keys[expected], expected))


def test_a_sample_of_an_index_is_the_start_of_any_larger_one(rng, route, anywhere):
    rows = rng.standard_normal((1500, 3))
    with Run("1GB") as run:
        index = build_index(TrainingRows(as_table(rows), Transform()), run)
        small, whole = sample_index(index, 40, seed=1), sample_index(index, 2000, seed=1)
    assert_array_equal(np.sort(whole.positions), np.arange(1500))
    assert_array_equal(small.positions, whole.positions[:40])
    assert_array_equal(small.points, rows[small.positions])
