"""What `fit` learns, at what false-alarm rate, in memory and beyond it."""

import h5py
import numpy as np
import oracle
import pandas as pd
import pytest
from fitting import plain
from fitting.plain import rejected
from scipy.signal import lfilter

import pdd_stream as ps
from pdd_stream import _fit
from pdd_stream.model.fitted import as_fitted
from pdd_stream.training import kmeans, passes, sampling

pytestmark = pytest.mark.filterwarnings("error::pdd_stream.DataWarning")


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_ROWS", 3500)
    monkeypatch.setattr(passes, "BLOCK_BYTES", 300_000)


@pytest.mark.parametrize(("rows", "size"), [(600, None), (600, 20), (11_000, 20), (11_000, 300)])
def test_the_rate_holds_at_any_size(rng, rows, size):
    rates = [
        rejected(
            ps.fit(rng.gamma(4, size=(rows, 3)), max_prototypes=size, false_alarm_rate=0.05),
            rng.gamma(4, size=(2000, 3)),
        )
        for _ in range(8 if rows < 1000 else 3)
    ]
    assert 0.033 < np.mean(rates) < 0.062


def test_a_tiny_table_states_the_rate_that_it_can_keep(rng):
    with pytest.warns(ps.DataWarning, match="largest score, for about 9.09%"):
        model = ps.fit(rng.normal(size=(10, 2)))
    assert (len(model), model.threshold) == (10, as_fitted(model).calibration.scores.max())
    assert (model.false_alarm_rate, as_fitted(model).calibration.kind) == (1 / 11, "folds")


@pytest.mark.parametrize("verb", [ps.fit, ps.condense])
def test_a_share_of_the_rows_and_the_automatic_scale(rng, verb):
    rows = rng.normal(size=(2000, 3)) * [1, 1000, 1]
    model = verb(rows, max_prototypes=0.2, scale="auto")
    assert len(model) == model.n_training // 5
    assert rejected(model, rows[:99] + np.array([12, 0, 0])) == 1


@pytest.mark.parametrize("verb", [ps.fit, ps.condense])
@pytest.mark.parametrize("machines", [1, 4, 30])
def test_interleaved_machines_are_seen_to_be_ordered(rng, verb, machines):
    walks = lfilter([0.2], [1, -0.98], rng.normal(size=(12_000 // machines, machines, 8)), axis=0)
    rows = (walks + 3 * rng.normal(size=(machines, 8))).reshape(-1, 8)
    assert verb(rows, max_prototypes=100).stats["held_out_as"] == "blocks"
    assert verb(rng.permutation(rows), max_prototypes=100).stats["held_out_as"] == "random"


def test_declared_anomalies_are_not_learned(rng):
    rows, faults = rng.normal(size=(3000, 4)), rng.normal(6, 0.3, (300, 4))
    dirty = rng.permutation(np.vstack([rows, faults[:150]]))
    with pytest.warns(ps.DataWarning, match="remote cluster"):
        assert rejected(ps.fit(dirty), faults[150:]) < 0.5
    model = ps.fit(dirty, contamination=0.05)
    assert rejected(model, faults[150:]) == 1
    low, high = model.false_alarm_interval
    assert low < 0.01 < 0.06 < high
    assert low < rejected(model, rng.normal(size=(4000, 4))) < high
    assert "1% to 6%" in repr(model)
    assert ps.verify(model, dirty)


@pytest.mark.parametrize("seed", range(4))  # some samples hold one of its rows, and some none
def test_a_rare_state_outside_the_sample_is_learned(rng, small_sample, seed):
    rows = rng.normal(size=(120_000, 3))
    rows[rng.choice(len(rows), 12, replace=False)] = rng.normal([9, 9, 0], 0.02, (12, 3))
    model = ps.fit(rows, max_prototypes=200, false_alarm_rate=0.02, seed=seed)
    assert (model.stats["sampled_rows"], model.exact_radii) == (3500, False)
    assert model.stats["bytes_read"] == 2 * rows.nbytes
    assert rejected(model, rng.normal([9, 9, 0], 0.02, (100, 3))) < 0.1
    assert rejected(model, rng.normal([9, -9, 0], 0.02, (100, 3))) == 1
    assert ps.verify(model, rows)
    points = plain.scaled(model, rows)
    assert (model.radii[-20:] >= oracle.kth_distances(points[model.rows[-20:]], points, 5)).all()


def test_a_low_rate_gets_a_pass_of_its_own(rng, small_sample):
    rows = rng.normal(size=(150_000, 2))
    model = ps.fit(rows, false_alarm_rate=1e-3, max_prototypes=50)
    assert len(as_fitted(model).calibration.scores) == len(rows) - model.n_training >= 19_999
    assert 0.5e-3 < rejected(model, rng.normal(size=(100_000, 2))) < 2e-3
    assert ps.verify(model, rows)


def test_a_low_rate_holds_out_only_rows_that_pass_the_filter(rng, small_sample):
    rows, keep = rng.normal(size=(200_000, 2)), rng.random(200_000) < 0.75
    rows[~keep] += 50
    model = ps.fit(ps.open_table(rows, where=keep), false_alarm_rate=1e-3, max_prototypes=50)
    n_held_out = sum(keep[start:stop].sum() for start, stop in model.held_out)
    assert n_held_out == keep.sum() - model.n_training >= 19_999
    assert 0.5e-3 < rejected(model, rng.normal(size=(100_000, 2))) < 2e-3


@pytest.mark.parametrize("beyond", [False, True])
def test_one_model_whatever_the_threads_format_or_chunks(rng, tmp_path, request, beyond):
    if beyond:
        request.getfixturevalue("small_sample")
    rows, keep = rng.integers(500, size=(26_000, 3)).astype(np.int16), rng.random(26_000) < 0.45
    pd.DataFrame(rows, columns=list("abc")).to_csv(tmp_path / "rows.csv", index=False)
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["X"] = rows.astype(np.float32)
    options = {"max_prototypes": 100, "false_alarm_rate": 0.02}
    right = ps.fit(ps.open_table(rows, where=keep), threads=1, **options)
    for source in (tmp_path / "rows.csv", tmp_path / "rows.h5", np.split(rows, [7, 9000])):
        found = ps.fit(ps.open_table(source, where=keep), threads=3, **options)
        plain.assert_same_model(found, right)


def test_a_run_resumes_from_its_workdir(rng, tmp_path, small_sample, monkeypatch):
    np.save(path := tmp_path / "rows.npy", rng.normal(size=(20_000, 3)))
    options = {"max_prototypes": 100, "false_alarm_rate": 0.02}
    right = ps.fit(path, **options)
    with monkeypatch.context() as patch:
        patch.setattr(_fit, "_join_thresholds", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ps.fit(path, workdir=tmp_path / "work", **options)
    resumed = ps.fit(path, workdir=tmp_path / "work", **options)
    plain.assert_same_model(resumed, right)
    assert resumed.stats["bytes_read"] == 0


@pytest.mark.slow
def test_a_cluster_makes_the_same_model(rng, tmp_path, small_sample):
    distributed = pytest.importorskip("distributed")
    np.save(path := tmp_path / "rows.npy", rng.normal(size=(60_000, 3)))
    options = {"max_prototypes": 100, "false_alarm_rate": 0.005}
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(host="127.0.0.1", **settings) as client:
        found = ps.fit(path, client=client, workdir=tmp_path / "work", **options)
        ran = client.run(lambda dask_worker: dask_worker.state.executed_count)
    plain.assert_same_model(found, ps.fit(path, **options))
    assert sum(ran.values()) == found.stats["tasks"] > 0


def test_an_update_fits_again(rng):
    old, new = rng.normal(size=(900, 3)), rng.normal(9, 1, (700, 3))
    model = ps.fit(old, max_prototypes=80, seed=3)
    with pytest.raises(ps.InputError, match="needs previous"):
        ps.update(model, new)
    with pytest.raises(ps.InputError, match="previous is not the data"):
        ps.update(model, new, old[::-1])
    updated = ps.update(model, new, old)
    plain.assert_same_model(updated, ps.fit([old, new], max_prototypes=80, seed=3))
    assert rejected(updated, rng.normal(9, 1, (500, 3))) < 0.1
    assert rejected(updated, rng.normal([9, 0, -9], 1, (500, 3))) == 1


def test_an_update_with_a_far_state_does_not_blind_its_column(rng):
    old, new = rng.normal(size=(900, 3)), rng.normal([0, 300, 0], 1, (250, 3))
    updated = ps.update(ps.fit(old), new, old)
    for level in (8, 308):
        assert rejected(updated, rng.normal([0, level, 0], 1, (200, 3))) > 0.95


@pytest.mark.parametrize("margin", [1.5, 0.5], ids=["a safe guess", "a guess that is too high"])
def test_stopping_searches_early_changes_no_rare_row(rng, monkeypatch, margin):
    rows, options = rng.standard_t(3, (12_000, 3)), {"max_prototypes": 100}
    right = ps.fit(rows, **options)
    monkeypatch.setattr(kmeans, "TRIAL_POINTS", 500)
    monkeypatch.setattr(kmeans, "MIN_POINTS_FOR_TRIAL", 5001)
    monkeypatch.setattr(kmeans, "TRIAL_MARGIN", margin)
    plain.assert_same_model(ps.fit(rows, **options), right)
