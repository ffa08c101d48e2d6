"""Tables as they come: undeclared faults, many quiet columns, many hosts, and small groups."""

import numpy as np
import pandas as pd
import pytest
from fitting.plain import rejected
from numpy.testing import assert_array_equal

import pdd_stream as ps

pytestmark = pytest.mark.filterwarnings("error::pdd_stream.DataWarning")


@pytest.mark.parametrize(
    ("count", "share", "width", "shifted"), [(12_000, 0.02, 4, 4), (2000, 0.05, 30, 1)]
)
def test_a_remote_cluster_is_named_ranked_high_and_accepted(rng, count, share, width, shifted):
    def draw(count, share):
        rows, is_faulty = rng.normal(size=(count, width)), rng.random(count) < share
        rows[is_faulty, :shifted] = rng.normal(8 / shifted**0.5, 0.5, (is_faulty.sum(), shifted))
        return pd.DataFrame(rows).add_prefix("s"), is_faulty

    rows, is_faulty = draw(count, share)
    with pytest.warns(ps.DataWarning, match=r"such as rows \d+.*remote cluster.*'s0'"):
        model = ps.fit(rows)
    (cluster,) = model.summary()["remote_clusters"]
    assert cluster["rows"] == pytest.approx(is_faulty.sum(), rel=0.1)
    assert sorted(cluster["columns"]) == list(rows)[:shifted]
    assert is_faulty[cluster["examples"]].all()

    normal, faults = draw(2000, 0)[0], draw(300, 1)[0]
    assert np.median(model.anomaly_score(faults)) > np.quantile(model.anomaly_score(normal), 0.7)
    assert rejected(model, draw(4000, share)[0]) < 0.02
    assert rejected(ps.fit(ps.open_table(rows, where=~is_faulty)), faults) > 0.9


@pytest.mark.parametrize("kind", ["wide", "heavy tails", "rare flag", "two states"])
def test_ordinary_tables_have_no_remote_cluster(rng, kind):
    rows = rng.normal(size=(1000, 300 if kind == "wide" else 5))
    if kind == "heavy tails":
        rows = np.exp(1.5 * rows)
    elif kind != "wide":
        rows[:, 0] = (
            rng.random(1000) < 0.02 if kind == "rare flag" else rows[:, 0] + 50 * (rows[:, 1] > 0.5)
        )
    assert ps.fit(rows, max_prototypes=100).summary()["remote_clusters"] == []


def test_the_steps_of_a_coarse_sensor_do_not_join_its_spikes(rng):
    rows = rng.normal(size=(4000, 3)).round()
    rows[:40, 0] = rng.uniform(500, 3000, 40)
    with pytest.warns(ps.DataWarning, match="About 40 rows"):
        assert len(ps.fit(rows, max_prototypes=100).summary()["remote_clusters"]) == 1


def test_one_bad_column_among_many(rng):
    model, new = ps.fit(rng.normal(size=(3000, 80))), rng.normal(size=(1000, 80))
    assert rejected(model, new) < 0.025
    new[:, 17] += 7
    found = model.explain(new)
    assert np.mean(found.label == -1) > 0.95
    assert (found.top(1).name == "column 17").all()


def test_a_fault_that_is_normal_for_other_hosts(rng, tmp_path):
    levels = rng.normal(0, 10, (2000, 4))

    def draw(count):
        hosts = rng.integers(2000, size=count)
        rows = pd.DataFrame(levels[hosts] + rng.normal(size=(count, 4)), columns=list("abcd"))
        return rows.assign(host=[f"h{host}" for host in hosts])

    ps.fit(draw(30_000)).save(tmp_path / "model.h5")
    model, new = ps.load(tmp_path / "model.h5"), draw(3000)
    assert rejected(model, new) < 0.02
    assert rejected(model, new.assign(host=rng.permutation(new.host))) > 0.95
    assert np.mean(model.explain(new.assign(b=new.b + 8)).top(1).name == "b") > 0.99
    assert rejected(model, new.assign(host="stranger")) == 1
    assert model.conditions == [] and model.explain(new[:5]).outside_conditions is None


@pytest.mark.parametrize("temporal", [False, True])
def test_small_groups_are_scored_about_their_own_centres(rng, tmp_path, temporal):
    levels = rng.normal(0, 10, (61, 3))

    def draw(engines):
        rows = pd.DataFrame(
            levels[engines] + rng.normal(size=(len(engines), 3)), columns=list("abc")
        )
        return rows.assign(engine=engines)

    table = ps.open_table(draw(np.repeat(range(60), 40)), group="engine")
    with pytest.warns(ps.DataWarning, match="own centre"):
        ps.fit(table, per_group=True, temporal=temporal).save(tmp_path / "model.h5")
    model, new = ps.load(tmp_path / "model.h5"), draw(np.tile(range(60), 30))
    assert ps.verify(model, table)
    with pytest.warns(ps.DataWarning, match="pooled"):
        assert rejected(model, new) < 0.025
        worn = model.explain(new.assign(b=new.b + 7))
        assert rejected(model, draw(np.full(200, 60))) < 0.03
        assert_array_equal(model.anomaly_score(new[:7]), model.anomaly_score(new)[:7])
    assert np.mean(worn.label == -1) > 0.95
    assert np.median(np.abs(worn.expected[:, 1] - levels[new.engine, 1])) < 4
