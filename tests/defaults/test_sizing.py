"""`max_prototypes` is never passed and mostly used, with promises 1 and 2 intact."""

from functools import partial

import numpy as np
import oracle
import pytest
from numpy.testing import assert_array_equal

import pdd_stream as ps

pytestmark = pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")

# The oracle measures in the units of the rows.
condense = partial(ps.condense, scale=None)


def noisy(rng, n):
    """A cover of these shrinks as theta rises, and then swells as the noise turns into inliers."""
    return rng.permutation(np.vstack([rng.random((n - 40, 4)), rng.uniform(-50, 50, (40, 4))]))


def mostly_one_row(rng, n):
    return rng.standard_normal((n, 2)) * (rng.random((n, 1)) < 0.3)


TABLES = {
    "normal": lambda rng, n: rng.standard_normal((n, 5)),
    "heavy tails": lambda rng, n: rng.standard_cauchy((n, 2)),
    "grid": lambda rng, n: rng.integers(0, 7, (n, 3)),
    "noisy": noisy,
    "mostly one row": mostly_one_row,
}


def check(model, rows, metric="euclidean"):
    training = np.delete(rows, np.concatenate([np.arange(*span) for span in model.held_out]), 0)
    radii = oracle.kth_distances(training, training, model.k, metric)
    assert_array_equal(model.prototypes, rows[model.rows])
    assert_array_equal(
        model.radii, oracle.kth_distances(rows[model.rows], training, model.k, metric)
    )
    assert model.radii.max() <= model.theta
    scores = oracle.scores(training[radii <= model.theta], model.prototypes, model.radii, metric)
    assert (scores <= model.theta).all()
    assert len(np.unique(model.prototypes, axis=0)) == len(model)


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("ceiling", [1, 20, 200])
def test_the_ceiling_is_kept_and_used(rng, name, ceiling, anywhere):
    rows = TABLES[name](rng, 1100)
    model = condense(rows, max_prototypes=ceiling, tolerance=0)
    assert 0.8 * ceiling <= len(model) <= ceiling
    assert len(model.stats["trials"]) <= 8
    check(model, rows)


@pytest.mark.parametrize(
    "options",
    [{"method": "cpdd"}, {"rho": 0.7}, {"prune": False}, {"metric": "chebyshev", "k": 30}],
)
def test_with_other_options(rng, options, route):
    rows = rng.standard_normal((1200, 4))
    model = condense(rows, max_prototypes=40, tolerance=0, **options)
    assert 32 <= len(model) <= 40
    check(model, rows, options.get("metric", "euclidean"))


def test_room_for_every_row(rng, anywhere):
    rows = rng.standard_normal((700, 3))
    model = condense(rows, max_prototypes=5000, tolerance=0)
    assert len(model) >= 0.95 * model.n_training
    check(model, rows)


def test_rare_distinct_rows_are_found_among_copies(rng):
    rows = rng.standard_normal((100_000, 2)) * (rng.random((100_000, 1)) < 0.006)
    assert len(condense(rows, max_prototypes=200)) >= 160


def test_the_default_ceiling_holds_without_filling(rng, monkeypatch, anywhere):
    rows = rng.standard_normal((1500, 5))
    free = condense(rows, tolerance=0)
    monkeypatch.setattr("pdd_stream.cpdd.theta.DEFAULT_MAX_PROTOTYPES", len(free) // 5)
    model = condense(rows, tolerance=0)
    assert len(free) // 20 <= len(model) <= len(free) // 5
    assert model.theta > free.theta
    assert model.gains.min() >= 1
    check(model, rows)


def test_filling_lowers_the_scores_of_normal_rows(rng):
    rows, fresh = rng.standard_normal((2, 3000, 3))
    model = condense(rows, max_prototypes=2000)
    cover, full = model.gains > 0, oracle.scores(fresh, model.prototypes, model.radii)
    assert 0 < cover.sum() < len(model)
    assert full.mean() < oracle.scores(fresh, model.prototypes[cover], model.radii[cover]).mean()


def test_a_long_scan_is_announced(rng, monkeypatch):
    monkeypatch.setattr("pdd_stream.cpdd.cover.LONG_SECONDS", 0)
    for width, announced in ((2, False), (128, True)):
        events = []
        condense(rng.standard_normal((400, width)), progress=events.append)
        assert any("1,000 candidates" in event.message for event in events) == announced
