import numpy as np
import oracle
import pandas as pd
import pytest
from model.handmade import METRICS, model_of
from numpy.testing import assert_allclose, assert_array_equal

import pdd_stream as ps
from pdd_stream.search.transform import Transform


def plant(metric="euclidean"):
    return model_of(
        [[500.0, 500.0, 500.0], [20.0, 1000.0, 7.0]],
        [0.25, 0.5],
        2.0,
        transform=Transform(metric, np.array([10.0, 0, 0]), np.array([1.0, 100, 1])),
        feature_names=["heat", "pressure", "flow"],
        rows=[3, 17],
        ids=np.array(["mon", "tue"]),
    )


@pytest.mark.parametrize(
    ("metric", "distance", "share"),
    [
        ("euclidean", 5, [16 / 25, 9 / 25, 0]),
        ("manhattan", 7, [4 / 7, 3 / 7, 0]),
        ("chebyshev", 4, [1, 0, 0]),
    ],
)
def test_differences_are_in_original_units_and_shares_in_scaled_ones(metric, distance, share):
    found = plant(metric).explain(pd.DataFrame({"flow": [7], "heat": [16], "pressure": [1300]}))
    assert (found.prototype, found.position, found.id, found.label) == (1, 17, "tue", -1)
    assert (found.distance, found.radius, found.score) == (distance, 0.5, distance + 0.5)
    assert found.difference.tolist() == [[-4, 300, 0]]
    assert_allclose(found.share, [share])


def test_reasons_come_largest_first_and_leave_out_columns_that_agree():
    found = plant().explain([[23, 1400, 7], [20, 1000, 7]])
    reasons = found.top(5)
    assert reasons.name.tolist() == [["pressure", "heat", ""], ["", "", ""]]
    assert_array_equal(reasons.difference[0], [400, 3, np.nan])
    assert str(found).splitlines() == [
        "rejected, score 5.5, against training row 17 (tue): pressure +400 (64%), heat +3 (36%)",
        "accepted, score 0.5, against training row 17 (tue): no difference",
    ]


@pytest.mark.parametrize("metric", METRICS)
def test_explanations_add_up_to_the_scores(rng, metric):
    rows = rng.integers(1, 256, (300, 40)).astype(np.uint8)
    model = model_of(rows[:20], rng.random(20), 1, metric)
    found = model.explain(iter(np.split(rows[20:], 4)))
    assert_allclose(found.score, oracle.scores(rows[20:], rows[:20], model.radii, metric))
    assert_array_equal(found.distance + found.radius, found.score)
    assert_array_equal(rows[found.position] + found.difference, rows[20:])
    assert_allclose(found.share.sum(axis=1), 1)


def test_skipped_rows_stay_aligned():
    table = ps.open_table(np.array([[np.nan, 0, 0], [21, 1000, 7]]), missing="skip")
    found = plant().explain(table)
    assert (found.position.tolist(), found.id.tolist()) == ([-1, 17], ["", "tue"])
    assert found.top(1).name.tolist() == [[""], ["heat"]]
    chunk = next(plant().iter_scores(table))
    assert chunk.explain(chunk.label > 0).difference.tolist() == [[1, 0, 0]]
