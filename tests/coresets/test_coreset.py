"""`coreset` and its command, against distances measured by brute force."""

import numpy as np
import oracle
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal

import pdd_stream as ps
from pdd_stream.training import subsets
from pdd_stream.training.passes import TrainingData


@pytest.fixture(params=["whole", "sampled", "sampled on disk"])
def room(request, monkeypatch):
    """Shrink the sample and the blocks, so that a table fit for the oracle is beyond memory."""
    if request.param != "whole":
        monkeypatch.setattr(TrainingData, "sample_room", lambda self, dimensions: 200)
        monkeypatch.setattr(TrainingData, "block_rows", lambda self, dimensions: 450)
    if request.param == "sampled on disk":
        monkeypatch.setattr(subsets, "RESIDENT_SHARE", 0)


def nearest_counts(rows, positions, metric="euclidean"):
    owners = oracle.distances(rows, rows[positions], metric).argmin(axis=1)
    return np.bincount(owners, minlength=len(positions))


def mean_square(rows, positions):
    return np.square(oracle.distances(rows, rows[positions]).min(axis=1)).mean()


@pytest.mark.parametrize(("size", "count"), [(1, 1), (2, 2), (0.02, 30), (450, 450)])
def test_weights_count_the_nearest_rows_and_ties_go_to_the_earlier(rng, room, size, count):
    rows = rng.integers(12, size=(1500, 3))
    positions, weights = ps.coreset(rows, size, scale=None)
    assert len(np.unique(rows[positions], axis=0)) == len(positions) == count
    assert (np.diff(positions) > 0).all()
    assert_array_equal(weights, nearest_counts(rows, positions))


@pytest.mark.parametrize("metric", ["manhattan", "chebyshev", "cosine"])
def test_other_metrics(rng, room, metric):
    rows = rng.standard_normal((900, 4)) * rng.lognormal(size=(900, 1))
    positions, weights = ps.coreset(rows, 40, metric=metric, scale=None)
    name = metric.replace("cosine", "angular")
    assert_array_equal(weights, nearest_counts(rows, positions, name))


def test_columns_are_scaled_as_asked(rng, room):
    rows = rng.standard_normal((900, 3)) * [1, 50, 2000]
    for scale, points in ((None, rows), ("standard", rows / rows.std(axis=0))):
        positions, weights = ps.coreset(rows, 20, scale=scale)
        assert_array_equal(weights, nearest_counts(points, positions))


def test_by_default_the_units_of_a_column_do_not_matter(rng, room):
    rows = rng.standard_normal((900, 3))
    assert_array_equal(ps.coreset(rows * [1, 64, 2.0**-20], 20), ps.coreset(rows, 20))


@pytest.mark.parametrize("size", [20, 300])
def test_it_serves_better_than_a_random_sample(rng, room, size):
    rows = rng.standard_normal((3000, 3))
    chance = np.mean([mean_square(rows, rng.permutation(3000)[:size]) for _ in range(5)])
    assert mean_square(rows, ps.coreset(rows, size)[0]) < 0.9 * chance


def test_wide_rows_are_served_well_and_weighed_exactly(rng, room):
    rows = rng.standard_normal((1500, 3)) @ rng.standard_normal((3, 90))
    positions, weights = ps.coreset(rows, 60, scale=None)
    assert len(positions) == 60
    assert_array_equal(weights, nearest_counts(rows, positions))
    chance = np.mean([mean_square(rows, rng.permutation(1500)[:60]) for _ in range(5)])
    assert mean_square(rows, positions) < 0.9 * chance


def test_wide_rows_that_no_sketch_tells_apart_are_all_chosen(room):
    rows = np.zeros((40, 90))
    rows[:, 0], rows[:, 32] = 1e30, np.arange(40) % 20
    assert_array_equal(ps.coreset(rows, 25, scale=None), [np.arange(20), np.full(20, 2)])


@pytest.mark.parametrize("width", [2, 70])
def test_a_few_remote_rows_are_found_outside_the_sample(rng, room, width):
    rows = rng.standard_normal((6000, width))
    rows[[17, 5999], -1] += 1000 * width**0.5
    for seed in range(3):
        positions, weights = ps.coreset(rows, 5, seed=seed)
        assert weights[np.isin(positions, [17, 5999])].tolist() == [2]


@pytest.mark.parametrize("distinct", [1, 7, 400])
@pytest.mark.parametrize("spare", [0, 1, 10**12])
def test_room_for_every_distinct_row_gives_the_first_copies(rng, room, distinct, spare):
    kinds = np.concatenate([rng.zipf(1.5, 700) % distinct, np.arange(distinct)])
    _, firsts, counts = np.unique(kinds, return_index=True, return_counts=True)
    positions, weights = ps.coreset(rng.standard_normal((distinct, 2))[kinds], distinct + spare)
    assert_array_equal(positions, np.sort(firsts))
    assert_array_equal(weights, counts[np.argsort(firsts)])


def test_skipped_rows_keep_their_positions_and_weigh_nothing(rng, room):
    rows, kept = rng.standard_normal((2000, 3)), np.arange(2000) >= 950
    rows[1000:1025], rows[1500:1525, 1] = 0, np.nan
    usable = np.flatnonzero(kept & rows.any(axis=1) & ~np.isnan(rows).any(axis=1))
    table = ps.open_table(rows, where=kept, missing="skip")
    positions, weights = ps.coreset(table, 0.05, metric="cosine")
    assert len(positions) == 50
    assert np.isin(positions, usable).all()
    own = np.searchsorted(usable, positions)
    assert_array_equal(weights, nearest_counts(rows[usable], own, "angular"))


def classes_of(rng, counts):
    frame = pd.DataFrame(rng.standard_normal((sum(counts.values()), 2)), columns=["a", "b"])
    return frame.assign(kind=rng.permutation(np.repeat(list(counts), list(counts.values()))))


def assert_weighed_within_classes(frame, positions, weights):
    for _, own in frame.groupby("kind"):
        chosen = np.isin(positions, own.index)
        rows, given = own[["a", "b"]].to_numpy(), own.get("stands for")
        nearest = oracle.distances(rows, frame[["a", "b"]].to_numpy()[positions[chosen]])
        assert_allclose(weights[chosen], np.bincount(nearest.argmin(axis=1), given))


@pytest.mark.parametrize(
    ("size", "counts"),
    [
        (3, [1, 1, 1]),
        (41, [30, 10, 1]),
        (0.25, [299, 100, 1]),
        ({"common": 5, "other": 0.5, "rare": 9}, [5, 200, 2]),
    ],
)
def test_each_class_gets_its_share_and_stands_only_for_itself(rng, room, size, counts):
    frame = classes_of(rng, {"common": 1198, "other": 400, "rare": 2})
    positions, weights = ps.coreset(frame, size, by="kind", scale=None)
    assert frame.kind[positions].value_counts().sort_index().tolist() == counts
    assert_weighed_within_classes(frame, positions, weights)


def test_a_small_group_apart_is_found_within_a_class(rng, room):
    frame = classes_of(rng, {"x": 3000, "y": 1000})
    apart = frame.index[frame.kind == "x"][:4]
    frame.loc[apart, "a"] += 40
    positions, weights = ps.coreset(frame, 60, by="kind", scale=None)
    assert weights[np.isin(positions, apart)].sum() == 4


def test_what_a_class_of_copies_cannot_take_goes_to_the_others(rng, room):
    frame = classes_of(rng, {0: 900, 1: 300})
    frame.loc[frame.kind == 0, ["a", "b"]] = rng.integers(2, size=(900, 2))
    positions, weights = ps.coreset(frame, 40, by="kind", scale=None)
    assert np.bincount(frame.kind[positions]).tolist() == [4, 36]
    assert_weighed_within_classes(frame, positions, weights)


def test_weights_decide_the_choice_and_are_passed_on(rng, room):
    frame = classes_of(rng, {"x": 600, "y": 600})
    is_heavy = (frame.kind == "x") & (frame.a > 0)
    frame["stands for"] = np.where(is_heavy, 1000.5, rng.integers(2, size=1200))
    positions, weights = ps.coreset(frame, 30, by="kind", weights="stands for", scale=None)
    assert (frame.kind[positions] == "y").sum() == 1 and is_heavy[positions].sum() > 24
    assert_weighed_within_classes(frame, positions, weights)


@pytest.mark.parametrize("size", [21, 22, 150])
def test_kept_rows_count_and_the_others_fill_their_gaps(rng, room, size):
    rows = rng.standard_normal((1500, 2))
    rows[1400:] += 30
    keep = [*range(1000, 1020), 7, 7]
    positions, weights = ps.coreset(rows, size, keep=keep, scale=None)
    assert len(positions) == size and np.isin(keep, positions).all()
    assert (positions[-1] >= 1400) == (size > 21)
    assert_array_equal(weights, nearest_counts(rows, positions))


def test_kept_copies_each_stand_for_themselves(room):
    positions, weights = ps.coreset(np.array([[1], [1], [1], [1], [5], [5]]), 9, keep=[1, 3])
    assert (positions.tolist(), weights.tolist()) == ([1, 3, 4], [3, 1, 2])


def test_kept_rows_count_towards_their_class(rng, room):
    frame = classes_of(rng, {"x": 900, "y": 100})
    keep = frame.index[frame.kind == "y"][:6]
    positions, weights = ps.coreset(frame, 10, by="kind", keep=keep, scale=None)
    assert_array_equal(positions[frame.kind[positions] == "y"], keep)
    assert len(positions) == 10
    assert_weighed_within_classes(frame, positions, weights)


def test_categories_and_missing_values_set_rows_apart(rng, room):
    frame = pd.DataFrame({"heat": rng.normal(0, 0.01, 1500), "mode": "run"})
    frame.loc[100:199, "mode"], frame.loc[700:749, "heat"] = "idle", np.nan
    frame["note"] = [f"reading {number}" for number in range(1500)]
    with pytest.warns(ps.DataWarning, match="differs in nearly every row"):
        positions, weights = ps.coreset(frame, 3, scale=None)
    chosen = frame.loc[positions].assign(weight=weights).sort_values("weight")
    assert chosen.weight.tolist() == [50, 100, 1350]
    assert chosen.heat.isna().tolist() == [True, False, False] and chosen["mode"].iloc[1] == "idle"


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_file_with_every_kind_of_column_gives_what_its_frame_gives(rng, tmp_path, suffix):
    frame = classes_of(rng, {"x": 200, "y": 100}).round(3)
    frame = frame.assign(note=[f"no. {n}" for n in range(300)], mode=["on", "off"] * 150, mass=0.5)
    frame.loc[::9, "a"] = np.nan
    getattr(frame, f"to_{suffix}")(path := tmp_path / f"rows.{suffix}", index=False)
    options = {"by": "kind", "weights": "mass", "keep": [5, 250]}
    with pytest.warns(ps.DataWarning, match="'note'"):
        found = [ps.coreset(data, 20, output=path, **options) for data in (path, frame)]
    assert_array_equal(*found)
    assert found[0][1].sum() == 150


def test_a_long_table_is_read_twice(rng, monkeypatch):
    monkeypatch.setattr("pdd_stream.training.sampling.MIN_ROWS_TO_SKIM", 1000)
    monkeypatch.setattr("pdd_stream.training.sampling.SKIMMED_RUNS", 20)
    rows, events = rng.standard_normal((30_000, 2)), []
    rows[12_345] = 1000
    positions, weights = ps.coreset(rows, 0.001, scale=None, progress=events.append)
    assert len(positions) == 30 and 12_345 in positions
    assert_array_equal(weights, nearest_counts(rows, positions))
    phases = {event.phase for event in events} - {"choosing rows"}
    assert phases == {"drawing candidates", "weighing the rows"}


@pytest.mark.filterwarnings("ignore:Columns that are not numeric")
def test_ten_merges_are_about_as_good_as_one_coreset(rng, tmp_path):
    days = rng.standard_normal((10, 2000, 3))
    days[3, :20] += 15
    summary, sources = tmp_path / "so_far.parquet", []
    for number, day in enumerate(days):
        today = tmp_path / "today.parquet"
        pd.DataFrame(day, columns=list("abc")).assign(day=np.datetime64(number, "s")).to_parquet(
            today
        )
        column = "weight" if sources else None
        ps.coreset([*sources, today], 200, weights=column, output=summary, scale=None)
        sources = [summary]
    merged, rows = pd.read_parquet(summary), np.concatenate(days)
    assert list(merged) == ["a", "b", "c", "day", "position", "weight"]
    assert (len(merged), merged.weight.sum()) == (200, 20_000)
    assert merged.weight[merged.a > 8].sum() == 20
    error = np.square(oracle.kth_distances(rows, merged[list("abc")].to_numpy(), 1)).mean()
    assert error < 1.1 * mean_square(rows, ps.coreset(rows, 200, scale=None)[0])


def test_the_output_of_an_iterator_holds_its_rows(rng, tmp_path):
    frame = classes_of(rng, {"x": 200, "y": 100})
    chunks = (frame[start : start + 70] for start in range(0, 300, 70))
    positions, weights = ps.coreset(chunks, 12, by="kind", output=tmp_path / "small.parquet")
    expected = frame.loc[positions].assign(position=positions, weight=weights)
    written = pd.read_parquet(tmp_path / "small.parquet")
    assert written.to_dict("list") == expected.to_dict("list")


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (2, {"by": "kind"}, "each of the 3 values"),
        (0.1, {"by": "kind"}, "give at least 3"),
        (2, {"by": "sort"}, "'sort'"),
        (2, {"weights": "mass"}, "'mass'"),
        (2, {"weights": "signed"}, "negative"),
        (2, {"weights": "partly"}, "missing"),
        (2, {"keep": [0, 1, 2]}, "keep names 3"),
        (3, {"keep": [0, 3], "by": "kind"}, "give at least 4"),
        (2, {"keep": [6]}, "not in the input"),
        (2, {"keep": [5]}, "filtered or skipped"),
        (2, {"keep": [0.5]}, "whole numbers"),
        ({"x": 1}, {}, "needs by"),
        ({"x": 1, "y": 1}, {"by": "kind"}, "no entry for 'z'"),
        ({"x": 1, "y": 1, "z": 1, "w": 1}, {"by": "kind"}, "names 'w'"),
        ({"x": 1, "y": 1, "z": 0}, {"by": "kind"}, "size of 'z' must be"),
        ({"x": 1, "y": 1, "z": 1}, {"by": "kind", "keep": [0, 3]}, "keep names 2"),
    ],
)
@pytest.mark.filterwarnings("ignore:Columns that are not numeric")
def test_what_cannot_be_done_is_refused_before_rows_are_chosen(size, options, message):
    columns = {"kind": list("xyzxyz"), "signed": [1, -1] * 3, "partly": [1, None] * 3}
    table, events = ps.open_table(pd.DataFrame(columns), where=np.arange(6) < 5), []
    with pytest.raises(ps.InputError, match=message):
        ps.coreset(table, size, progress=events.append, **options)
    assert "drawing candidates" not in {event.phase for event in events}


def test_only_the_seed_changes_the_result(rng, room, tmp_path):
    rows = rng.standard_normal((1200, 3)).astype(np.float32)
    np.save(tmp_path / "rows.npy", rows)
    np.savetxt(tmp_path / "rows.csv", rows, delimiter=",")
    expected = ps.coreset(rows, 0.06, threads=1)
    for data in (tmp_path / "rows.npy", tmp_path / "rows.csv", iter(np.array_split(rows, 7))):
        assert_array_equal(ps.coreset(data, 0.06, threads=3), expected)
    assert not np.array_equal(ps.coreset(rows, 0.06, seed=1), expected)


def test_a_workdir_keeps_the_result_of_the_same_call_only(rng, room, tmp_path):
    rows, events = rng.standard_normal((900, 3)), []
    for size in (10, 60):
        expected = ps.coreset(rows, size)
        assert_array_equal(ps.coreset(rows, size, workdir=tmp_path), expected)
    assert_array_equal(ps.coreset(rows, 60, workdir=tmp_path, progress=events.append), expected)
    assert not events
    assert not list(tmp_path.glob("*/assignment*"))


@pytest.mark.slow
def test_a_cluster_gives_the_same(rng):
    rows = rng.standard_normal((30_000, 6))
    options = {"host": "127.0.0.1", "n_workers": 1, "dashboard_address": None}
    quiet = {"dashboard_address": "127.0.0.1:0"}
    with LocalCluster(scheduler_kwargs=quiet, **options) as cluster, Client(cluster) as client:
        remote = ps.coreset(rows, 2000, memory="16MB", client=client)
    assert_array_equal(remote, ps.coreset(rows, 2000, memory="16MB"))


@pytest.mark.parametrize("size", [0, -3, 1.0, 2.5, np.nan, np.inf, True, "10", None])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ps.InputError, match="size must be a whole number"):
        ps.coreset(np.eye(3), size)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (np.empty((0, 3)), {}, "no .*rows"),
        (ps.open_table([[1, 2], [np.nan, 3]], missing="error"), {}, "missing value .* row 1"),
        ([[1, 2], [0, 0]], {"metric": "cosine"}, "row 1 is all zeros"),
        (np.eye(3), {"scale": "unit"}, "scale must be"),
        (np.eye(3), {"seed": -1}, "seed must be"),
        (np.eye(3), {"memory": "1MB"}, "give at least"),
    ],
)
def test_other_refusals(rows, options, message):
    with pytest.raises(ps.InputError, match=message):
        ps.coreset(rows, 1, **options)


@pytest.mark.parametrize(
    "values",
    [
        [1.0, np.nan],
        pd.to_datetime(["2026-01-01 00:00", "2026-01-01 06:30"]),
        pd.to_datetime(["2026-01-01", None]).tz_localize("Asia/Tokyo"),
    ],
)
def test_sizes_are_given_by_the_values_that_pandas_shows(values):
    frame = pd.DataFrame({"x": np.arange(40.0), "y": list(values) * 20})
    for sizes in dict(zip(values, [3, 5], strict=True)), pd.Series([3, 5], values):
        positions, _ = ps.coreset(frame, sizes, by="y")
        assert np.bincount(positions % 2).tolist() == [3, 5]
