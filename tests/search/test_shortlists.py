"""Stopping at the first ball that accepts a row changes no label, and no rejected row's score."""

import h5py
import numpy as np
import oracle
import pytest
from numpy.testing import assert_array_equal

import pdd_stream as ps
from pdd_stream.runtime.parallel import Threads
from pdd_stream.search import index


@pytest.fixture
def settled(monkeypatch):
    """Lists are made at once. Records the share of each call's rows that they settle."""
    shares, score_by_shortlists = [], index._score_by_shortlists

    def counting(*arguments):
        scores, winners = score_by_shortlists(*arguments)
        shares.append((winners >= 0).mean())
        return scores, winners

    monkeypatch.setattr(index, "QUERIES_PER_CELL", 0)
    monkeypatch.setattr(index, "_score_by_shortlists", counting)
    return shares


@pytest.mark.parametrize(("offset", "size"), [(0, 1), (1e9, 1), (0, 1e-30), (0, 1e100)])
@pytest.mark.parametrize("on_a_grid", [False, True])
def test_a_score_is_the_least_or_low_enough(rng, settled, offset, size, on_a_grid):
    rows, radii = 4 * rng.normal(size=(2700, 3)), rng.random(700)
    if on_a_grid:  # many scores then equal the limit
        rows, radii = rows.round(), radii.round()
    rows, radii, limit = offset + size * rows, size * radii, 2.0 * size
    balls, queries = rows[:700], rows[700:]
    scores, winners = index.Index(balls, radii=radii).min_score(queries, Threads(2), limit)
    every = oracle.distances(queries, balls) + radii
    least = every.min(axis=1)
    assert_array_equal(scores, every[np.arange(2000), winners])
    assert_array_equal(scores <= limit, least <= limit)
    assert_array_equal(scores[least > limit], least[least > limit])
    assert 0.7 * (least <= limit).mean() < settled[0] < 1


@pytest.mark.parametrize("metric", ["euclidean", "angular"])
def test_labels_and_alarms_are_those_of_full_scores(rng, settled, tmp_path, metric):
    rows = rng.normal(size=(6000, 4))
    model, new = ps.condense(rows, metric=metric, max_prototypes=400), rng.normal(size=(9000, 4))
    scores = model.anomaly_score(new)
    rejected = np.flatnonzero(scores > model.threshold)
    assert not settled
    assert_array_equal(np.flatnonzero(model.predict(new) == -1), rejected)
    ps.write_scores(model, new, tmp_path / "alarms.h5", only_rejected=True)
    with h5py.File(tmp_path / "alarms.h5") as file:
        assert_array_equal(file["position"], rejected)
        assert_array_equal(file["score"], scores[rejected])
    assert len(settled) == 2
