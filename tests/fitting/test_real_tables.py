"""Categories, gaps, fillers, groups and rolling windows, from fitting to the reasons."""

import json
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
from cli.running import run
from fitting import plain
from fitting.plain import rejected
from numpy.testing import assert_allclose, assert_array_equal

import pdd_stream as ps
from pdd_stream.model.features import History
from pdd_stream.model.history import RawFeatureReader
from pdd_stream.tables import as_table
from pdd_stream.training import sampling

pytestmark = pytest.mark.filterwarnings("error::pdd_stream.DataWarning")


def readings(count, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(20, 2, (count, 12)), columns=list("abcdefghijkl"))
    return frame.assign(trip=0, protocol=rng.choice(["tcp", "udp", "icmp"], count))


@pytest.fixture(scope="module")
def model():
    return ps.fit(readings(1000))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"protocol": "gre"}, "protocol=gre"),
        ({"protocol": ""}, "protocol=blank"),
        ({"trip": 1}, "trip=1"),
        ({"c": np.nan}, "c=blank"),
    ],
)
def test_what_training_never_showed_is_novel_and_named(model, change, reason):
    found = model.explain(readings(200, 1).assign(**change))
    assert (found.label == -1).all()
    assert (found.top(1).name == reason).all()
    assert reason in str(found)
    assert rejected(model, readings(1000, 1)) < 0.03


def test_a_known_category_in_the_wrong_company_is_caught(rng):
    def rows(count):
        busy = rng.random(count) < 0.5
        return pd.DataFrame({"load": rng.normal(50 * busy), "mode": np.where(busy, "run", "idle")})

    model, swapped = ps.fit(rows(1000)), rows(100)
    assert (
        rejected(model, swapped.assign(mode=swapped["mode"].map({"run": "idle", "idle": "run"})))
        == 1
    )


@pytest.mark.slow
def test_common_surprises_are_not_novel(rng):
    def rows(seed):
        frame = readings(3000, seed).assign(user=[f"u{n}" for n in rng.zipf(1.6, 3000)])
        return frame.assign(b=frame.b.mask(rng.random(3000) < 0.2))

    model = ps.fit(rows(0), max_prototypes=200)
    assert rejected(model, rows(1)) < 0.025
    assert rejected(model, rows(1).assign(protocol="gre")) == 1
    assert rejected(model, rows(1).assign(a=45.0)) > 0.95


def test_what_only_unsampled_rows_showed_is_known(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_ROWS", 700)
    frame, options = readings(20_000), {"false_alarm_rate": 0.1, "max_prototypes": 50}
    frame.loc[[77, 12_345], ["protocol", "trip"]] = ["gre", 1]
    model = ps.fit(frame, **options)
    assert model.stats["sampled_rows"] == 700
    probe = readings(20, 1)
    known, unknown = (
        model.anomaly_score(probe.assign(protocol=one, trip=1)) for one in ("gre", "x")
    )
    assert 4 * known.max() < unknown.min()


def test_names_are_left_out_unless_declared():
    frame = readings(400).assign(note=[f"ticket {n}" for n in range(400)])
    with pytest.warns(ps.DataWarning, match="nearly every row was left out: 'note'"):
        model = ps.fit(frame)
    assert model.category_names == ["protocol"]
    assert rejected(model, frame.assign(note="other")) < 0.03
    declared = ps.fit(ps.open_table(frame, categories=["note", "protocol"]))
    assert sorted(declared.category_names) == ["note", "protocol"]


def test_a_table_of_categories_alone(rng):
    colours = rng.choice(["red", "green"], 300)
    frame = pd.DataFrame({"colour": colours, "fruit": np.where(colours == "red", "cherry", "lime")})
    said = []
    model = ps.fit(frame, progress=lambda event: said.append(event.message))
    assert "threshold is 0" in "".join(said)
    with pytest.warns(ps.DataWarning, match="threshold is 0"):
        ps.fit(frame.assign(weight=0.3))
    events = [{"colour": "red", "fruit": "cherry"}, {"colour": "red", "fruit": "lime"}]
    assert model.predict(events).tolist() == [1, -1]


@pytest.mark.parametrize("verb", [ps.fit, ps.condense])
def test_a_filler_is_noticed_or_declared(rng, verb, tmp_path):
    frame = readings(700).iloc[:, :3]
    frame.loc[rng.random(700) < 0.03, "b"] = -9999
    with pytest.warns(ps.DataWarning, match=r"'b' is -9999.*na_values"):
        verb(frame, scale="standard")
    missing = {} if verb is ps.fit else {"missing": "skip"}
    verb(ps.open_table(frame, na_values=[-9999], **missing), scale="standard").save(tmp_path / "m")
    model = ps.load(tmp_path / "m")
    assert rejected(model, frame.assign(b=60.0)) == 1
    if verb is ps.fit:
        assert_array_equal(
            model.anomaly_score(frame), model.anomaly_score(frame.replace(-9999, np.nan))
        )


@pytest.mark.parametrize(("verb", "scale"), [(ps.fit, "standard"), (ps.condense, "auto")])
def test_rounding_is_not_a_spread(verb, scale):
    point = np.where(np.arange(1000) % 2, 0.3, 0.1 + 0.2)
    model = verb(readings(1000).iloc[:, :3].assign(point=point), scale=scale)
    assert rejected(model, readings(1000, 1).iloc[:, :3].assign(point=point).astype("f4")) < 0.04


def test_condense_says_that_a_constant_has_no_scale():
    with pytest.warns(ps.DataWarning, match=r"never change.*'trip'.*fit"):
        ps.condense(readings(500).drop(columns="protocol"), scale="standard")


def test_one_event_is_matched_by_name(model):
    frame = readings(1, 5)
    event, score = dict(reversed(frame.iloc[0].to_dict().items())), model.anomaly_score(frame)
    assert_array_equal(model.anomaly_score(event), score)
    assert_array_equal(model.anomaly_score(namedtuple("Event", event)(**event)), score)
    with pytest.warns(ps.DataWarning, match="'new'"):
        assert_array_equal(model.anomaly_score(event | {"new": 3}), score)
    with pytest.raises(ps.InputError, match="protocol"):
        model.anomaly_score(frame.drop(columns="protocol"))
    with pytest.raises(ps.InputError, match=r"protocol|columns"):
        model.anomaly_score(frame.drop(columns="protocol").to_numpy())


def test_from_a_csv_file_to_alarms_with_no_option_repeated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, frame in ("history", readings(900)), ("today", readings(50, 1)):
        frame.loc[7, "protocol"] = "tcp" if name == "history" else "=gre"
        frame.loc[::9, "d"] = -99
        frame = frame.assign(lot=[f"{n:03}" for n in range(len(frame))], batch=len(frame))
        frame.to_csv(f"{name}.csv", sep=";", index=False)
    options = ("--index", "lot", "--exclude", "batch", "--na-values=-99")
    assert run("fit", "history.csv", "-o", "model.h5", "-q", *options).status == 0
    assert run("score", "model.h5", "today.csv", "-o", "out.csv", "--only-rejected").status == 0
    alarms = pd.read_csv("out.csv", dtype=str).set_index("lot")
    assert len(alarms) < 5
    assert alarms.reason_1["007"] == "protocol==gre"
    assert run("verify", "model.h5", "history.csv").status == 0
    assert run("export", "model.h5", "history.csv", "-o", "export.h5").status == 0
    assert ps.open_table("export.h5").shape == (len(ps.load("model.h5")), 13)
    assert run("report", "model.h5", "today.csv", "-o", "page.html").status == 0
    facts = json.loads(run("info", "model.h5", "--json").out)
    assert (facts["rule"], facts["category_names"]) == ("blend", ["protocol"])
    assert "measured, not proven" in run("info", "model.h5").out


def fleet(count, seed=0, machines=("a", "b", "c")):
    rng = np.random.default_rng(seed)
    which = rng.integers(len(machines), size=count)
    values = rng.normal(size=(count, 2)) * 3.0 ** which[:, None] + 100 * which[:, None]
    return pd.DataFrame(values, columns=["x", "y"]).assign(machine=np.array(list(machines))[which])


def test_rolling_columns_follow_each_group_whatever_the_blocks():
    frame = fleet(300)
    frame.loc[::7, "x"] = np.nan
    keep = np.arange(300) % 11 > 0
    table = as_table(frame, group="machine", where=keep, with_categories=True)
    windows = frame[keep].groupby("machine")[["x", "y"]].rolling(4, min_periods=1)
    right = pd.concat([windows.mean(), windows.std(ddof=0)], axis=1).droplevel(0).sort_index()
    found = []
    for size in (1, 13, 300):
        reader = RawFeatureReader(History(4))
        found.append(np.vstack([reader.read(block) for block in table.blocks(size)])[keep])
        assert_array_equal(found[-1], found[0])
    assert_allclose(found[0][:, 2:6], right, atol=1e-6)


def test_rolling_catches_a_stuck_sensor(tmp_path):
    table = ps.open_table(fleet(1500, machines=["a"]), group="machine")
    ps.fit(table, rolling=30).save(tmp_path / "model.h5")
    model, stuck = ps.load(tmp_path / "model.h5"), fleet(200, 1, ["a"]).assign(y=0.1)
    found = model.explain(stuck)
    assert (found.label[30:] == -1).mean() > 0.9 > 0.1 > rejected(ps.fit(table), stuck)
    assert (found.top(1).name[30:] == "y").mean() > 0.9
    chunks = (stuck[start : start + 7] for start in range(0, 200, 7))
    assert_array_equal(model.anomaly_score(chunks), found.score)
    assert ps.verify(model, table)


@pytest.mark.parametrize("beyond", [False, True])
def test_each_group_gets_its_own_detector(tmp_path, monkeypatch, beyond):
    if beyond:
        monkeypatch.setattr(sampling, "MAX_SAMPLE_ROWS", 1300)
    frame = pd.concat([fleet(6000), fleet(30, 1, ["tiny"])], ignore_index=True)
    table = ps.open_table(frame, group="machine")
    options = {"per_group": True, "max_prototypes": 60, "false_alarm_rate": 0.05}
    with pytest.warns(ps.DataWarning, match="'tiny'.*pooled"):
        made = ps.fit(table, **options, threads=1)
        plain.assert_same_model(ps.fit(table, **options, threads=3), made)
    made.save(tmp_path / "model.h5")
    model, new = ps.load(tmp_path / "model.h5"), fleet(6000, 2)
    assert (model.threshold, model.groups, len(model)) == (1, ["a", "b", "c"], 240)
    assert model.stats["bytes_read"] == (1 + beyond) * 16 * len(frame)
    assert ps.verify(model, table)
    alarms = pd.Series(model.predict(new) < 0).groupby(new.machine).mean()
    assert alarms.between(0.02, 0.09).all()
    assert rejected(model, new[new.machine == "b"].assign(machine="a")) == 1
    assert abs((model.p_value(new) <= 0.2).mean() - 0.2) < 0.05

    with pytest.warns(ps.DataWarning, match="'unseen'.*pooled"):
        (chunk,) = model.iter_scores(new[:4].assign(machine=["a", "unseen", "c", "tiny"]))
    assert chunk.pooled.tolist() == [False, True, False, True]
    assert chunk.group.tolist() == ["a", "unseen", "c", "tiny"]

    again = model.calibrate(new, 0.2)
    alarms = pd.Series(again.predict(new) < 0).groupby(new.machine).mean()
    assert_allclose(alarms, 0.2, atol=0.002)


@pytest.mark.parametrize("verb", [ps.fit, ps.condense])
def test_every_machine_has_blocks_held_out(rng, verb):
    walks = rng.normal(size=(40, 300, 3)).cumsum(axis=1).reshape(-1, 3)
    frame = pd.DataFrame(walks, columns=list("xyz")).assign(machine=np.repeat(range(40), 300))
    model = verb(ps.open_table(frame, group="machine"), calibration="blocks", max_prototypes=100)
    held = np.concatenate([np.arange(*span) for span in model.held_out])
    assert np.bincount(held // 300, minlength=40).min() >= 40


@pytest.mark.parametrize("verb", [ps.fit, ps.condense])
def test_images_are_held_out_whole(rng, verb):
    maps = rng.normal(size=(110, 10, 10, 4))
    model = verb(ps.open_table(maps, channel_axis=-1), max_prototypes=100)
    assert len(model.held_out) and not (model.held_out % 100).any()
    assert model.anomaly_score(maps[:3]).shape == (300,)


@pytest.mark.parametrize("verb", [ps.fit, ps.condense])
def test_many_small_images_are_held_out_from_all_over(rng, verb):
    table = ps.open_table(rng.normal(size=(750, 4, 4, 2)), channel_axis=-1)
    held = verb(table, max_prototypes=100).held_out
    assert np.diff(held).sum() < 12_000 / 3 and held.min() < 2000 and held.max() > 10_000


def test_one_image_is_not_taken_for_a_stack_of_them(rng, tmp_path):
    maps = rng.normal(size=(20, 6, 6, 6))
    model = ps.fit(ps.open_table(maps, channel_axis=1))
    model.save(tmp_path / "model.h5")
    scores = ps.load(tmp_path / "model.h5").anomaly_score(maps[3] + 1)
    assert scores.tolist() == model.anomaly_score((maps[3] + 1).reshape(6, 36).T).tolist()
    np.save(tmp_path / "image.npy", maps[3])
    with pytest.raises(ps.InputError, match=r"image\[None\]"):
        model.anomaly_score(tmp_path / "image.npy")


def test_an_image_may_have_one_label(rng):
    model = ps.fit(ps.open_table(rng.normal(size=(40, 4, 4, 3)), channel_axis=-1))
    maps, faulty = rng.normal(size=(6, 4, 4, 3)), np.array([0, 1, 0, 0, 1, 0])
    found = ps.evaluate(model, maps + 30 * faulty[:, None, None, None], label=faulty)
    assert (found.auroc, found.faults, found.faults_caught) == (1, 2, 2)


def test_the_first_rows_of_a_call_are_not_alarms_for_their_short_window():
    names = [f"m{number}" for number in range(150)]
    model = ps.fit(ps.open_table(fleet(2500, machines=["a"]), group="machine"), rolling=10)
    starts = fleet(900, 1, ["a"]).assign(machine=np.repeat(names, 6))
    assert (model.predict(starts) < 0).reshape(-1, 6).mean(axis=0).max() < 0.06
    assert rejected(model, starts.assign(x=9.0)) == 1
    with pytest.warns(ps.DataWarning, match="no group column 'machine'"):
        model.predict(starts.drop(columns="machine"))


def test_one_rare_value_does_not_make_new_ones_common():
    frame = readings(120)
    frame.loc[5, "protocol"] = "sctp"
    model = ps.fit(frame)
    assert rejected(model, readings(50, 1).assign(protocol="gre")) == 1
    assert rejected(model, readings(50, 1).assign(a=60.0)) == 1


def test_what_is_novel_stays_above_a_high_threshold(rng):
    frame = pd.DataFrame({"size": rng.pareto(0.7, 3000), "protocol": "tcp"})
    model = ps.fit(frame, false_alarm_rate=0.0004, max_prototypes=50)
    assert rejected(model, frame.assign(protocol="gre")) == 1


def test_groups_that_separate_rows_lack_keep_a_threshold_of_their_own():
    table, other = ps.open_table(fleet(400, machines="ab"), group="machine"), fleet(400, 1, "ab")
    options = {"per_group": True, "max_prototypes": 40, "false_alarm_rate": 0.05}
    with pytest.warns(ps.DataWarning, match="1 groups, such as 'a'"):
        model = ps.fit(table, calibration=other[other.machine != "a"], **options)
    own, absent = ps.fit(table, **options), other[other.machine == "a"]
    assert_array_equal(model.anomaly_score(absent), own.anomaly_score(absent))
    with pytest.warns(ps.DataWarning), pytest.raises(ps.InputError, match="with their groups"):
        model.calibrate(other.drop(columns="machine"))
    with pytest.warns(ps.DataWarning, match="set on separate rows"):
        ps.update(model, other, table)
