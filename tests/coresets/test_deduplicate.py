"""`deduplicate`, against a plain loop over the rows."""

import numpy as np
import oracle
import pandas as pd
import peak
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from shapes import SHAPES

import pdd_stream as ps
from pdd_stream import _deduplicate
from pdd_stream.training import subsets


@pytest.fixture(params=["in memory", "beyond memory"])
def room(request, monkeypatch):
    """Shrink the shares of the default budget to a few hundred narrow rows."""
    if request.param == "beyond memory":
        monkeypatch.setattr(_deduplicate, "HELD_PARTS", 20_000)
        monkeypatch.setattr(_deduplicate, "BLOCK_PARTS", 10_000)
        monkeypatch.setattr(subsets, "RESIDENT_SHARE", 0)


def by_hand(rows, distance, metric="euclidean", keys=None, weights=None):
    distances = oracle.distances(rows, rows, metric)
    if keys is not None:
        distances[keys[:, None] != keys] = np.inf
    kept, owners = [], []
    for row in range(len(rows)):
        near = distances[row, kept]
        if near.min(initial=np.inf) <= distance:
            owners.append(near.argmin())
        else:
            owners.append(len(kept))
            kept.append(row)
    return np.array(kept), np.bincount(owners, weights)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
def test_it_keeps_what_a_loop_keeps_even_at_a_tie(rng, room, shape, metric):
    rows = SHAPES[shape](rng, 560, 3)
    distance = np.quantile(oracle.kth_distances(rows, rows, 3, metric), 0.6, method="lower")
    distance = distance or 1e-300
    assert_array_equal(
        ps.deduplicate(rows, distance, metric=metric), by_hand(rows, distance, metric)
    )


def test_a_slow_drift_is_thinned_and_not_chained_into_one_row(room):
    positions, weights = ps.deduplicate(np.arange(2000)[:, None], 9)
    assert_array_equal(positions, np.arange(0, 2000, 10))
    assert_array_equal(weights, np.full(200, 10), strict=True)


def test_wide_rows_by_their_cosine(rng):
    rows = (rng.standard_normal((2600, 12)) @ rng.standard_normal((12, 400))).astype(np.float32)
    rows[::5] = 3 * rows[rng.integers(2600, size=520)] + rng.standard_normal((520, 400))
    directions = rows / np.linalg.norm(rows.astype(float), axis=1, keepdims=True)
    cosines, kept = directions @ directions.T, []
    for row in range(len(rows)):
        if not (cosines[row, kept] >= 0.95).any():
            kept.append(row)
    assert 2000 < len(kept) < 2500
    assert_array_equal(ps.deduplicate(rows, similarity=0.95)[0], kept)


def test_a_similarity_of_1_joins_rows_of_one_direction(rng):
    rows = rng.standard_normal((50, 7))
    assert_array_equal(ps.deduplicate(np.vstack([rows, 3 * rows]), similarity=1)[1], np.full(50, 2))


def mixed_rows(rng, size=1200):
    frame = pd.DataFrame(rng.integers(12, size=(size, 2)) / 2, columns=["a", "b"])
    frame = frame.mask(rng.random((size, 2)) < 0.1)
    return frame.assign(mode=rng.choice(["on", "off", None], size, p=[0.8, 0.15, 0.05]))


def test_by_default_it_drops_what_pandas_drops(rng, room):
    frame = mixed_rows(rng).assign(name=[f"part {n}" for n in rng.integers(2000, size=1200)])
    for columns in (["a", "b", "mode"], ["a", "name"], ["name"]):
        expected = frame[columns].drop_duplicates().index
        assert_array_equal(ps.deduplicate(frame[columns])[0], expected)


@pytest.mark.parametrize("n_sites", [1, 3, 200])
def test_classes_categories_and_gaps_must_be_equal(rng, room, n_sites):
    frame = mixed_rows(rng).assign(site=rng.integers(n_sites, size=1200), mass=rng.random(1200))
    equal = frame.assign(a=frame.a.isna(), b=frame.b.isna()).drop(columns="mass")
    keys = equal.groupby(list(equal), dropna=False).ngroup().to_numpy()
    expected = by_hand(frame[["a", "b"]].fillna(0), 0.5, keys=keys, weights=frame.mass)
    positions, weights = ps.deduplicate(frame, 0.5, by="site", weights="mass")
    assert_array_equal(positions, expected[0])
    assert_allclose(weights, expected[1])


def test_nearly_unique_text_does_not_keep_near_rows_apart(rng):
    frame = pd.DataFrame({"a": np.arange(100) // 2, "text": [f"line {n}" for n in range(100)]})
    with pytest.warns(ps.DataWarning, match="'text'"):
        assert_array_equal(ps.deduplicate(frame, 0.1)[0], np.arange(0, 100, 2))


def test_distances_are_in_the_units_of_the_rows_unless_a_scale_is_given(rng):
    rows = rng.standard_normal((500, 2)) * [1, 100]
    assert_array_equal(ps.deduplicate(rows, 0.3), by_hand(rows, 0.3))
    assert_array_equal(
        ps.deduplicate(rows, 0.3, scale="standard"), by_hand(rows / rows.std(0), 0.3)
    )


def test_skipped_rows_keep_their_positions_and_drop_no_others(rng, room):
    rows, wanted = rng.standard_normal((1500, 2)), np.arange(1500) >= 700
    rows[900:950, 0] = np.nan
    usable = np.flatnonzero(wanted & ~np.isnan(rows[:, 0]))
    kept, weights = by_hand(rows[usable], 0.1)
    found = ps.deduplicate(ps.open_table(rows, where=wanted, missing="skip"), 0.1)
    assert_array_equal(found, (usable[kept], weights))


def test_files_iterators_and_workdirs_change_nothing(rng, room, tmp_path):
    rows, events = rng.standard_normal((1500, 2)).astype(np.float32), []
    np.savetxt(tmp_path / "rows.csv", rows, delimiter=",")
    expected = by_hand(rows, 0.1)
    for data in (iter(np.array_split(rows, 7)), tmp_path / "rows.csv", rows):
        found = ps.deduplicate(data, 0.1, threads=3, workdir=tmp_path / "work")
        assert_array_equal(found, expected)
    again = ps.deduplicate(rows, 0.1, workdir=tmp_path / "work", progress=events.append)
    assert_array_equal(again, found)
    assert not events and not list(tmp_path.glob("work/*/assignment*"))


def test_the_output_may_replace_the_input(rng, tmp_path):
    frame, path = mixed_rows(rng, 300), tmp_path / "rows.parquet"
    frame.to_parquet(path)
    positions, weights = ps.deduplicate(path, output=path)
    expected = frame.drop_duplicates().assign(position=positions, weight=weights)
    pd.testing.assert_frame_equal(pd.read_parquet(path), expected.reset_index(drop=True))
    assert_array_equal(ps.deduplicate([path, path], weights="weight")[1], 2 * weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distance": -1}, "distance must be"),
        ({"distance": np.nan}, "distance must be"),
        ({"similarity": 1.5}, "similarity must be"),
        ({"similarity": 0.9, "distance": 1}, "give only one"),
        ({"similarity": 0.9, "metric": "manhattan"}, "give only one"),
        ({"by": "sort"}, "'sort'"),
        ({"weights": "b"}, "negative"),
        ({"memory": "1MB"}, "give at least"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ps.InputError, match=message):
        ps.deduplicate(pd.DataFrame({"a": [1.0, 2.0], "b": [1, -1]}), **options)


@pytest.mark.slow
def test_a_cluster_gives_the_same(rng):
    rows = rng.standard_normal((40_000, 6))
    options = {"host": "127.0.0.1", "n_workers": 1, "dashboard_address": None}
    quiet = {"dashboard_address": "127.0.0.1:0"}
    with LocalCluster(scheduler_kwargs=quiet, **options) as cluster, Client(cluster) as client:
        remote = ps.deduplicate(rows, 0.4, memory="16MB", client=client)
    assert_array_equal(remote, ps.deduplicate(rows, 0.4))


@pytest.mark.slow
@pytest.mark.parametrize("distance", [0, 0.01])
def test_survivors_several_times_the_budget(rng, tmp_path, distance):
    rows = rng.standard_normal((100_000, 2)) @ rng.standard_normal((2, 40)) * 1000
    rows[-5000:] = rows[:50_000:10] + distance / 10
    np.save(tmp_path / "rows.npy", rows)
    np.save(tmp_path / "few.npy", rows[:20_000])
    job = "result = ps.deduplicate(data, distance, memory=memory - 1_600_000, threads=2)"
    names = {"data": tmp_path / "rows.npy", "distance": distance}
    positions, weights = peak.within(11_600_000, job, {"data": tmp_path / "few.npy"}, **names)
    assert_array_equal(positions, np.arange(95_000))
    assert_array_equal(np.flatnonzero(weights == 2), np.arange(0, 50_000, 10))


def test_multiples_in_float32_have_a_similarity_of_one():
    rows = np.random.default_rng(0).normal(size=(2000, 3)).astype(np.float32)
    positions, _ = ps.deduplicate(np.concatenate([rows, 3 * rows]), similarity=1)
    assert positions.tolist() == list(range(2000))
