"""`fit` on rows that can be read only once."""

import pandas as pd
import pytest
from fitting import plain
from fitting.plain import rejected
from numpy.testing import assert_array_equal

import pdd_stream as ps
from pdd_stream.training import passes, rare_rows, sampling

OPTIONS = {"max_prototypes": 200, "false_alarm_rate": 0.02}


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_ROWS", 3500)
    monkeypatch.setattr(rare_rows, "ROUGH_PROTOTYPES", 200)


def chunks(rows, size):
    return (rows[start : start + size] for start in range(0, len(rows), size))


def test_one_pass_learns_a_rare_state_and_a_late_one(rng, tmp_path):
    rows = rng.normal(size=(60_000, 3))
    rows[45_000:, 2] += 8
    rows[rng.choice(25_000, 12, replace=False)] = rng.normal([9, 9, 0], 0.02, (12, 3))
    model = ps.fit(chunks(rows, 7001), workdir=tmp_path, calibration="random", **OPTIONS)
    assert (model.stats["bytes_read"], model.exact_radii) == (rows.nbytes, False)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 1000
    assert rejected(model, rng.normal([9, 9, 0], 0.02, (100, 3))) < 0.1
    assert rejected(model, rng.normal([9, -9, 0], 0.02, (100, 3))) == 1
    fresh = rng.normal(size=(8000, 3))
    fresh[6000:, 2] += 8
    assert 0.01 < rejected(model, fresh) < 0.035
    assert ps.verify(model, rows)


@pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")
@pytest.mark.parametrize("more", [{}, {"rolling": 3}, {"per_group": True}, {"contamination": 0.01}])
@pytest.mark.slow
def test_any_chunking_gives_one_model_with_its_ids_and_categories(rng, more):
    frame = pd.DataFrame(rng.normal(size=(count := 24_000, 2)), columns=["a", "b"]).assign(
        id=[f"r{row}" for row in range(count)],
        note=[f"n{row}" for row in range(count)],
        kind=rng.choice(["tcp", "udp"], count),
        site=rng.choice(["x", "y"], count),
        used=rng.random(count) < 0.9,
    )
    frame.loc[20_000, ["kind", "used"]] = "icmp", True
    reading = {"index": "id", "group": "site", "where": {"used": True}}
    first, second = (
        ps.fit(ps.open_table(chunks(frame, size), **reading), threads=threads, **OPTIONS, **more)
        for size, threads in ((1777, 1), (count, 2))
    )
    plain.assert_same_model(first, second)
    assert_array_equal(first.ids, frame.id.to_numpy()[first.rows])
    assert_array_equal(first.prototypes, frame[["a", "b"]].to_numpy()[first.rows])
    assert first.category_names == ["kind"]
    assert rejected(first, frame[:200].assign(kind="smtp")) == 1
    if not more:
        assert (first.anomaly_score(frame[:200].assign(kind="icmp")) < 5).all()
    assert ps.verify(first, ps.open_table(frame, **reading))


def test_a_stream_that_the_sample_holds_gives_the_model_of_its_rows(rng):
    rows = rng.normal(size=(1500, 3))
    plain.assert_same_model(ps.fit(chunks(rows, 700), **OPTIONS), ps.fit(rows, **OPTIONS))


def test_usable_rows_that_come_late_are_all_seen(rng):
    frame = pd.DataFrame(rng.normal(size=(55_000, 2)), columns=["a", "b"])
    frame["used"], frame["flag"] = frame.index >= 30_000, frame.index == 50_000
    model = ps.fit(ps.open_table(chunks(frame, 9000), where={"used": True}), **OPTIONS)
    assert (model.anomaly_score(frame[:100].assign(flag=True)) < 5).all()


def test_rows_that_the_flags_of_a_category_push_out_are_seen(rng, monkeypatch):
    monkeypatch.setattr(
        passes.TrainingData, "sample_room", lambda _, width: 3000 if width < 9 else 600
    )
    frame = pd.DataFrame({"a": rng.normal(size=2900), "kind": rng.choice(list("abcdefgh"), 2900)})
    frame.loc[:9, "kind"] = rare = list("qrstuvwxyz")
    model = ps.fit(chunks(frame, 1000), **OPTIONS)
    assert model.stats["sampled_rows"] == 600
    assert (model.anomaly_score(frame[:10].assign(kind=rare)) < 5).all()


@pytest.mark.parametrize("first_chunk", [2, 500, 5999])
def test_a_constant_that_starts_blank_is_judged_alike_in_any_chunks(rng, monkeypatch, first_chunk):
    monkeypatch.setattr(sampling, "MAX_TEMPORAL_ROWS", 600)
    frame = pd.DataFrame({"level": rng.normal(size=6000).cumsum(), "late": 7.0, "once": None})
    frame.loc[:499, "late"], frame["once"] = None, frame.level.where(frame.index == 3)
    source = iter([frame[:first_chunk], frame[first_chunk:]])
    table = ps.open_table(source, columns=list(frame))
    with pytest.warns(ps.DataWarning, match="blank in every row"):
        model = ps.fit(table, temporal=True, false_alarm_rate=0.1, max_prototypes=50)
    recent, shown = frame[-50:], frame.level[3]
    assert model.explain(recent.assign(late=7.5)).top(1).name[-1] == "late=7.5"
    known, novel = (
        model.anomaly_score(recent.assign(**cell))[-1] for cell in ({"once": shown}, {"late": 7.5})
    )
    assert known < 0.7 * novel
