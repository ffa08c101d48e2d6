"""The promises where covers are made from samples, on tables shrunk to suit the oracle."""

import os
import re
from collections import Counter
from functools import partial

import numpy as np
import oracle
import pytest
from numpy.testing import assert_array_equal
from shapes import SHAPES

import pdd_stream as ps
from pdd_stream.cpdd import cover, sampled
from pdd_stream.runtime.plan import Plan
from pdd_stream.search.radii import RadiusFinder

pytestmark = pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")

# The oracle measures in the units of the rows.
condense = partial(ps.condense, scale=None)

K = 60


class Cut(BaseException):
    pass


@pytest.fixture(autouse=True)
def steps(tiny_partitions, monkeypatch):
    """Cover small tables by sampling too, and list the steps that this takes."""
    made, step = [], sampled._take_step
    monkeypatch.setattr(Plan, "partition_rows", 1000)
    monkeypatch.setattr(Plan, "scratch_bytes", 200_000)
    monkeypatch.setattr(Plan, "merge_bytes", 600_000)
    monkeypatch.setattr(sampled, "MIN_ROWS", 0)
    monkeypatch.setattr(sampled, "LAST_STEP_ROWS", 200)
    monkeypatch.setattr(sampled, "_take_step", lambda *given: made.append(given[0]) or step(*given))
    return made


def missed_inliers(model, rows, metric="euclidean"):
    """Check the radii, and count the training inliers that score above theta."""
    held = [position for span in model.held_out for position in range(*span)]
    training = np.delete(rows, held, 0)
    assert_array_equal(model.prototypes, rows[model.rows])
    assert_array_equal(model.radii, oracle.kth_distances(model.prototypes, training, K, metric))
    assert model.radii.max() <= model.theta
    assert len(set(model.rows)) == len(model)
    scores = oracle.scores(training, model.prototypes, model.radii, metric)
    rejected = training[scores > model.theta]
    radii = oracle.kth_distances(rejected, training, K, metric) if len(rejected) else np.empty(0)
    return np.count_nonzero(radii <= model.theta)


@pytest.mark.parametrize("shape", ["normal", "grid", "tenths", "duplicates", "offset"])
def test_sound_and_complete(shape, steps):
    rng = np.random.default_rng(list(SHAPES).index(shape))
    rows, metric = SHAPES[shape](rng, 1500, 3), str(rng.choice(["euclidean", "manhattan"]))
    radii = oracle.kth_distances(rows[:300], rows, K, metric)
    theta = float(np.quantile(radii, rng.choice([0.5, 0.95]), method="lower"))
    model = condense(rows, k=K, theta=theta, metric=metric, tolerance=0)
    assert steps
    assert missed_inliers(model, rows, metric) == 0


@pytest.mark.parametrize("factor", [0.3, 3])
def test_bad_estimates_break_no_promise(rng, monkeypatch, factor):
    rows, estimate = rng.standard_normal((1500, 2)), RadiusFinder.estimate
    monkeypatch.setattr(RadiusFinder, "estimate", lambda *given: factor * estimate(*given))
    assert missed_inliers(condense(rows, k=K, theta=0.9, tolerance=0), rows) == 0


def test_a_tolerance_is_kept_and_saves_prototypes(rng):
    rows = rng.standard_normal((3000, 2))
    loose, strict = (condense(rows, k=K, theta=0.7, tolerance=share) for share in (0.01, 0))
    assert 0 < missed_inliers(loose, rows) <= 30
    assert len(loose) < len(strict)


@pytest.mark.parametrize("ceiling", [1, 12, 60])
@pytest.mark.parametrize("prune", [True, False])
def test_theta_is_raised_under_a_ceiling(rng, steps, ceiling, prune):
    rows = rng.standard_normal((3000, 3))
    model = condense(rows, k=K, max_prototypes=ceiling, tolerance=0, prune=prune)
    assert steps
    assert 0.8 * ceiling <= len(model) <= ceiling
    assert missed_inliers(model, rows) == 0


def test_the_default_ceiling_raises_theta_only_if_it_must(rng, monkeypatch):
    rows = rng.standard_normal((4000, 3))
    free = condense(rows, k=K, tolerance=0)
    monkeypatch.setattr("pdd_stream.cpdd.theta.DEFAULT_MAX_PROTOTYPES", len(free) // 3)
    model = condense(rows, k=K, tolerance=0)
    assert len(free) // 6 <= len(model) <= len(free) // 3
    assert model.theta > free.theta
    assert missed_inliers(model, rows) == missed_inliers(free, rows) == 0


def test_a_cover_that_ends_too_large_is_made_again(rng, monkeypatch):
    monkeypatch.setattr(cover, "MIN_PRUNED_SHARE", 0.6)
    rows = rng.standard_normal((3000, 3))
    model = condense(rows, k=K, max_prototypes=50, tolerance=0)
    assert model.stats["trials"][0]["prototypes"] > 50 >= len(model)
    assert missed_inliers(model, rows) == 0


def test_equal_rows_take_one_prototype():
    model = condense(np.ones((3000, 2)), k=K)
    assert (len(model), model.theta) == (1, 0)


def test_threads_chunks_and_interruptions_change_nothing(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: None)
    monkeypatch.setattr("pdd_stream.cpdd.theta.DEFAULT_MAX_PROTOTYPES", 60)
    rows, cuts, resumed = rng.binomial(400, 0.5, (3000, 3)), Counter(), None

    def cut_once_at_each_point(event):
        cuts[event.phase, event.done] += 1
        if event.phase in ("choosing prototypes", "pruning") and cuts[event.phase, event.done] == 1:
            raise Cut

    while resumed is None:
        try:
            resumed = condense(rows, k=K, workdir=tmp_path, progress=cut_once_at_each_point)
        except Cut:
            continue
    assert sum(phase == "choosing prototypes" for phase, _ in cuts) > 1
    first = condense(rows, k=K, threads=1)
    for other in (resumed, condense(iter(np.array_split(rows.astype("f4"), 7)), k=K, threads=5)):
        assert_array_equal(other.rows, first.rows)
        assert (other.theta, other.threshold) == (first.theta, first.threshold)


@pytest.mark.parametrize("options", [{}, {"theta": 1.2}, {"scale": "standard"}, {"scale": None}])
def test_the_reads_announced_are_true_to_a_factor_of_two(rng, options):
    rows, events = rng.standard_normal((4000, 3)).astype(np.float32), []
    model = ps.condense(rows, k=K, progress=events.append, **options)
    (said,) = re.findall(r"about (\d+) reads", " ".join(event.message for event in events))
    assert 0.5 < model.stats["bytes_read"] / rows.nbytes / int(said) < 2


@pytest.mark.slow
def test_a_default_run_reads_scaled_rows_only_a_few_times(rng, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(sampled, "MIN_ROWS", 0)
    # These limits and the memory are in proportion to the defaults for 10**8 rows.
    monkeypatch.setattr(sampled, "LAST_STEP_ROWS", 100)
    monkeypatch.setattr("pdd_stream.cpdd.theta.DEFAULT_MAX_PROTOTYPES", 1000)
    rows = rng.standard_normal((10**6, 10), np.float32) * np.arange(1, 11, dtype=np.float32)
    model = ps.condense(rows, memory="12MB")
    assert model.stats["partitions"] > 10
    assert model.stats["bytes_read"] <= 17 * rows.nbytes


def test_scaled_rows_give_one_model_however_they_are_stored(rng):
    rows = (rng.standard_normal((3000, 3)) * [1, 50, 1e-3] + 9).astype(np.float32)
    narrow, wide = (
        ps.condense(rows.astype(dtype), k=K, theta=0.2, scale="minmax", tolerance=0)
        for dtype in (np.float32, np.float64)
    )
    assert_array_equal(narrow.rows, wide.rows)
    assert_array_equal(narrow.radii, wide.radii)
    assert narrow.stats["bytes_read"] < 0.7 * wide.stats["bytes_read"]
    low, high = rows.min(axis=0).astype(float), rows.max(axis=0).astype(float)
    points = (rows - low) / (high - low)
    assert_array_equal(narrow.radii, oracle.kth_distances(points[narrow.rows], points, K))
