import json
import math
import re
import subprocess
import sys
from importlib.resources import files

import h5py
import numpy as np
import oracle
import peak
import pytest
from audit.pages import drifting
from model.handmade import METRICS, altered, cover, model_of, write_table
from numpy.testing import assert_array_equal
from shapes import SHAPES

import pdd_stream as ps
from pdd_stream.audit.brute_force import Points
from pdd_stream.runtime.parallel import Threads


def without(model, dropped):
    kept = np.delete(np.arange(len(model)), dropped)
    parts = {name: getattr(model, name)[kept] for name in ("prototypes", "radii", "rows")}
    return altered(model, **parts)


def with_radius(model, radius):
    return altered(model, radii=[radius, *model.radii[1:]])


def missed_by(model, rows):
    inlier = oracle.kth_distances(rows, rows, model.k, model.metric) <= model.theta
    scores = oracle.scores(rows, model.prototypes, model.radii, model.metric)
    return np.count_nonzero(inlier & (scores > model.theta))


@pytest.fixture(scope="module")
def rows():
    return np.random.default_rng(1).normal(size=(1500, 2))


@pytest.fixture(scope="module")
def model(rows):
    return cover(rows, 6, 0.3)


@pytest.mark.parametrize("metric", METRICS[:3])
@pytest.mark.parametrize("shape", SHAPES)
def test_plain_counts_are_exact_at_ties(rng, shape, metric):
    for width in (3, 130):
        points = SHAPES[shape](rng, 300, width)
        distances = oracle.distances(points[:40], points, metric)
        reach = np.column_stack([distances[:, 7], np.nextafter(distances[:, 7], -np.inf)])
        counts = Points(points, metric).count_within(points[:40], reach, Threads(2))
        assert_array_equal(counts, (distances[:, None, :] <= reach[:, :, None]).sum(axis=2))


@pytest.mark.parametrize("metric", METRICS[:3])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_right_model_passes_and_any_fault_in_it_is_counted(rng, metric, scaled):
    rows = rng.integers(0, 12, (400, 3)).astype(np.int16)
    model = cover(rows, 5, 0.7 if scaled else 2, metric, scaled=scaled)
    result = ps.verify(model, rows)
    assert result.ok and result.exhaustive and result.confidence == 1
    assert (result.rows_checked, result.radii_checked) == (400, len(model))
    for dropped in range(0, len(model), 9):
        result = ps.verify(without(model, dropped), rows)
        assert not result.ok and result.missed_inliers > 0
        assert scaled or result.missed_inliers == missed_by(without(model, dropped), rows)
    for direction in (0, np.inf):
        result = ps.verify(with_radius(model, np.nextafter(model.radii[0], direction)), rows)
        assert (result.ok, result.bad_radii) == (False, 1)


def test_a_condensed_shuttle_is_checked_exhaustively_by_default():
    with h5py.File(files("pdd_stream") / "data" / "shuttle.h5") as file:
        rows = file["X"][...][file["y"][...] == 0]
    model = ps.condense(rows, k=8, theta=20, tolerance=0)
    result = ps.verify(model, rows)
    assert result.ok and result.exhaustive
    assert not ps.verify(without(model, len(model) - 1), rows).ok
    assert not ps.verify(with_radius(model, 0.999 * model.radii[0]), rows).ok


def test_angular(rng):
    rows = rng.normal(size=(400, 3))
    model = cover(rows, 5, 0.3, "angular")
    assert ps.verify(model, rows).ok
    assert (
        ps.verify(without(model, 0), rows).missed_inliers == missed_by(without(model, 0), rows) > 0
    )


def test_rounding():
    rows = np.array([[0.1], [0.3], [0.8]])
    model = model_of([[0.3]], [0.5], 0.7, rows=[1], k=3, n_rows=3, n_training=3)
    assert model.predict(rows)[0] == 1 and oracle.kth_distances(rows, rows, 3)[0] > 0.7
    assert ps.verify(model, rows).ok
    rows = np.array([[0.1], [0.3], [0.8], [0.9]])
    model = cover(rows, 3, 0.6)
    assert ps.verify(model, rows).ok
    assert not ps.verify(without(model, 0), rows).ok


def test_zero_theta_one_row_and_no_prototypes():
    assert ps.verify(cover([[1.0, 2.0]], 1, 0), np.array([[1.0, 2.0]])).ok
    rows = np.repeat(np.eye(3), [4, 4, 1], axis=0)
    assert ps.verify(cover(rows, 4, 0), rows).rejected_rows == 1
    empty = cover(rows, 5, 0.5)
    assert len(empty) == 0 and ps.verify(empty, rows).ok
    assert ps.verify(altered(empty, k=4), rows).missed_inliers == 8


def test_held_out_and_unusable_rows_are_no_neighbours(rng):
    rows, position = rng.normal(size=(900, 2)), np.arange(900)
    rows[::50], keep = np.nan, position % 7 > 0
    held = (position < 100) | ((position >= 450) & (position < 777))
    training = keep & ~held & (position % 50 > 0)
    model = cover(rows, 4, 0.5, training=training, held_out=[[0, 100], [450, 777]])

    def chunks():
        return iter(np.array_split(rows, 13))

    assert ps.verify(model, ps.open_table(chunks(), where=keep, missing="skip")).ok
    result = ps.verify(model, ps.open_table(chunks(), missing="skip"))
    assert result.bad_radii and "same filters" in result.problems[0]


def test_prototypes_must_be_the_rows_they_claim(model, rows):
    swapped = altered(model, rows=[*model.rows[1::-1], *model.rows[2:]])
    assert ps.verify(swapped, rows).bad_prototypes == 2
    assert ps.verify(altered(model, rows=[5000, *model.rows[1:]]), rows).bad_prototypes == 1
    held = altered(model, held_out=[[model.rows[0], model.rows[0] + 1]])
    assert ps.verify(held, rows).bad_prototypes == 1
    assert not ps.verify(model, rows[:0])


def test_upper_bounds_pass_only_when_the_model_says_that_they_are_bounds(model, rows):
    loose = altered(model, exact_radii=False, complete=False)
    assert ps.verify(with_radius(loose, 1.1 * model.radii[0]), rows).ok
    assert ps.verify(with_radius(loose, 0.9 * model.radii[0]), rows).bad_radii == 1


def test_tolerance_and_completeness(model, rows):
    thinned = without(model, [0, 1, 2])
    missed = missed_by(thinned, rows)
    assert ps.verify(altered(thinned, settings={"tolerance": missed / 1500}), rows).ok
    assert not ps.verify(altered(thinned, settings={"tolerance": (missed - 0.5) / 1500}), rows).ok
    result = ps.verify(altered(thinned, complete=False), rows)
    assert (result.ok, result.missed_inliers) == (True, missed)


def test_inliers_are_judged_at_theta_even_when_calibrated(model, rows, rng):
    calibrated = without(model, 0).calibrate(9 * rng.normal(size=(99, 2)))
    assert ps.verify(calibrated, rows).missed_inliers == missed_by(calibrated, rows) > 0


def test_inliers_between_a_low_threshold_and_theta_are_not_missed(model, rows):
    calibrated = model.calibrate(rows[np.argsort(model.anomaly_score(rows))[:200]])
    assert calibrated.threshold < calibrated.theta
    assert np.mean(calibrated.predict(rows) < 0) > 0.5
    assert ps.verify(calibrated, rows) == ps.verify(model, rows)


@pytest.mark.parametrize("verb", [ps.condense, ps.fit])
@pytest.mark.parametrize(("size", "copies"), [(120, 1), (120, 2), (700, 3)])
def test_models_of_small_tables_and_of_copied_rows_pass(rows, verb, size, copies):
    table = np.tile(rows[:size], (copies, 1))
    result = ps.verify(verb(table), table)
    assert result.ok and result.exhaustive


def in_chunks(frame):
    chunks = [frame[at : at + 500] for at in range(0, len(frame), 500)]
    return ps.open_table(chunks, index="time", group="pump")


@pytest.mark.parametrize("options", [{}, {"conditions": "load", "per_group": True}])
def test_a_temporal_model_is_checked_with_the_past_of_its_prototypes(rng, options):
    frame = drifting(rng)
    model = ps.fit(in_chunks(frame), max_prototypes=40, **options)
    result = ps.verify(model, in_chunks(frame))
    assert model.temporal and result.ok and result.exhaustive

    # Every prototype still has its own values, but the rows before them are others.
    changed = frame.assign(heat=frame.heat + 0.01 * ~np.isin(frame.index, model.rows))
    assert ps.verify(model, in_chunks(changed)).bad_prototypes == len(model)


@pytest.mark.parametrize("flaw", ["late rows", "blank times"])
def test_rows_out_of_order_fail_no_model_whether_or_not_they_can_be_sorted_in_memory(rng, flaw):
    frame = drifting(rng, 6000)
    if flaw == "late rows":
        frame = frame.iloc[np.r_[6000:12_000, :6500]].reset_index(drop=True)
    else:
        frame.loc[::97, "time"] = None
    model = ps.fit(in_chunks(frame), max_prototypes=40)
    assert model.temporal
    assert ps.verify(model, in_chunks(frame)) and ps.verify(model, in_chunks(frame), memory="16MB")
    frame.loc[model.rows[0], "heat"] += 1
    assert ps.verify(model, in_chunks(frame)).bad_prototypes == 1


def test_radii_under_conditions_are_those_of_the_residuals(rng):
    frame = drifting(rng)[["load", "heat", "flow"]]
    model = ps.fit(frame, conditions="load", max_prototypes=40)
    assert ps.verify(model, frame).ok
    # Under other loads the same readings are far from what is expected, and so from each other.
    loads = np.where(np.isin(frame.index, model.rows), frame.load, rng.permutation(frame.load))
    result = ps.verify(model, frame.assign(load=loads))
    assert result.bad_prototypes == 0 and result.bad_radii > len(model) / 2


def test_samples_bound_the_misses_and_never_fail_a_model_within_tolerance(model, rows):
    thinned = without(model, range(0, len(model), 4))
    share = missed_by(thinned, rows) / 1500
    honest = altered(thinned, settings={"tolerance": share})
    results = [ps.verify(honest, rows, max_distances=150_000, seed=seed) for seed in range(60)]
    assert all(
        result.ok and not result.exhaustive and result.confidence == 0.99 for result in results
    )
    assert sum(result.missed_share_at_most >= share for result in results) >= 58
    found = np.mean([result.missed_inliers / result.rows_checked for result in results])
    assert found == pytest.approx(share, rel=0.1)
    for result in results:
        assert (result.rejected_rows + result.radii_checked) * 1500 <= 150_000
    assert "99% confidence" in str(results[0])
    assert not ps.verify(
        altered(thinned, settings={"tolerance": 1e-4}), rows, max_distances=150_000
    )
    assert not ps.verify(altered(model, radii=model.radii * 0.99), rows, max_distances=1)


@pytest.mark.parametrize("max_distances", [400_000, math.inf])
def test_the_result_is_the_same_for_any_layout_budget_and_threads(
    model, rows, tmp_path, max_distances
):
    thinned = without(model, range(0, len(model), 2))
    right = ps.verify(thinned, rows, max_distances=max_distances, threads=1)
    shards = [
        write_table(tmp_path / f"{n}.h5", x) for n, x in enumerate(np.split(rows, [3, 3, 998]))
    ]
    events = []
    options = {"max_distances": max_distances, "threads": 3, "progress": events.append}
    assert ps.verify(thinned, shards, memory=4_030_000, **options) == right
    assert sum(event.done == 0 for event in events) > 2, "so small a budget needs extra rounds"
    assert json.loads(json.dumps(right.summary()))["missed_inliers"] == right.missed_inliers


@pytest.mark.slow
def test_a_stream_larger_than_the_budget_is_checked_within_it(model, rows):
    copies = 1500
    large = altered(model, k=6 * copies, n_rows=1500 * copies, n_training=1500 * copies)
    job = """
chunks = (np.tile(rows, (10, 1)) for _ in range(150))
result = ps.verify(large, chunks, memory=memory, max_distances=1e8)
"""
    warm = "ps.verify(model, iter([rows]))"
    result = peak.within(12 * 10**6, job, warm, model=model, large=large, rows=rows)
    assert result.ok and result.radii_checked >= 10 and result.rejected_rows >= 10


def test_bad_options(model, rows):
    with pytest.raises(ps.InputError, match="give at least") as refusal:
        ps.verify(model, iter([rows]), memory="1MB")
    assert ps.verify(model, iter([rows]), memory=re.search(r"least (\w+)", str(refusal.value))[1])
    with pytest.raises(ps.InputError, match="max_distances"):
        ps.verify(model, rows, max_distances=0)
    with pytest.raises(ps.InputError, match="needs a Model"):
        ps.verify("model.h5", rows)


@pytest.mark.slow
def test_verify_never_loads_the_search_code(model, rows, tmp_path):
    model.save(tmp_path / "model.h5")
    write_table(tmp_path / "rows.h5", rows)
    script = (
        "import sys, pdd_stream as ps; assert ps.verify(ps.load('model.h5'), 'rows.h5').ok;"
        "print(*sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    loaded = re.findall(r"pdd_stream\.((?:search|kernels)\.\S+)", printed)
    assert sorted(loaded) == ["kernels.jit", "search.transform"]  # the model's scale


def test_cpdd_is_allowed_no_tolerance(rng):
    rows = rng.standard_normal((300, 2))
    model = ps.condense(rows, k=4, theta=0.5, method="cpdd", tolerance=0.2)
    assert ps.verify(model, rows).tolerance == 0
