"""The commands that make a table smaller, and the tests of --where."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from cli.running import run_line as run
from pandas.testing import assert_frame_equal

import pdd_stream as ps

pytestmark = pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")


@pytest.fixture(autouse=True)
def frame(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(rng.normal(size=(300, 2)) * [1000, 1], columns=["a", "b"])
    frame["time"] = pd.date_range("2026-01-01", periods=300, freq="D")
    frame["income"] = np.where(np.arange(300) % 30, "<=50K", ">50K")
    frame.to_parquet("rows.parquet")
    return frame


def written(line):
    done = run(f"{line} -o out.parquet --index time --json")
    assert done.status == 0, done.err
    found = pd.read_parquet("out.parquet")
    assert done.json["size"] == len(found) and done.json["rows"] == found.weight.sum()
    return found


def test_a_coreset_holds_whole_rows_of_every_class_and_those_to_keep(frame):
    found = written("coreset rows.parquet --size 12 --by income --keep 7,8")
    assert_frame_equal(found[frame.columns], frame.loc[found.position].reset_index(drop=True))
    assert len(found) == 12 and {7, 8} <= set(found.position)
    assert found.groupby("income").weight.sum().to_dict() == {"<=50K": 290, ">50K": 10}

    Path("out.parquet").rename("labelled.parquet")
    Path("list.txt").write_text("".join(f"{position}\n" for position in found.position))
    for file in ("labelled.parquet", "list.txt"):
        assert set(found.position) < set(
            written(f"coreset rows.parquet --size 20 --keep {file}").position
        )


def test_each_class_may_have_its_own_size():
    found = written("coreset rows.parquet --by income --size '<=50K=8,>50K=0.5'")
    assert found.income.value_counts().to_dict() == {"<=50K": 8, ">50K": 5}


def test_a_running_summary_replaces_itself_and_keeps_the_total_weight(frame):
    written("coreset rows.parquet --size 0.1")
    frame[:70].to_parquet("today.parquet")
    found = written("coreset out.parquet today.parquet --size 30 --weights weight")
    assert list(found) == [*frame, "position", "weight"]
    assert (len(found), found.weight.sum()) == (30, 370)


def test_coreset_scales_unless_told_not_to(frame):
    chosen = {}
    for option, scale in (("", "auto"), ("--scale none", None)):
        chosen[scale] = list(
            written(f"coreset rows.parquet --size 20 --columns a,b {option}").position
        )
        assert chosen[scale] == list(ps.coreset(frame[["a", "b"]], 20, scale=scale)[0])
    assert chosen["auto"] != chosen[None]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ("", {0: 2, 1: 1, 2: 1, 4: 1, 5: 1}),
        ("--exclude site", {0: 3, 1: 1, 2: 1, 5: 1}),
        ("--distance 0.5 --by site", {0: 3, 2: 1, 4: 1, 5: 1}),
        ("--similarity 0.99", {0: 4, 4: 1, 5: 1}),
    ],
)
def test_deduplicate_writes_the_first_of_each_kind(options, weights):
    lines = ["id,site,x,y", "007,a,3,4", "1,a,3,4.25", "2,a,6,8", "3,a,3,4", "4,b,3,4", "5,a,4,-3"]
    Path("in.csv").write_text("\n".join(lines))
    done = run(f"deduplicate in.csv -o out.csv --index id {options}")
    assert done.out.startswith(f"Wrote {len(weights)} of 6 ("), done.err
    found = pd.read_csv("out.csv", dtype={"id": str})
    assert dict(zip(found.position, found.weight, strict=True)) == weights and found.id[0] == "007"


def test_an_hdf5_output_has_the_positions_and_weights(frame):
    assert run("coreset rows.parquet --size 0.1 -o out.h5 --index time").status == 0
    with h5py.File("out.h5") as file:
        found = [file["position"][:], file["weight"][:]]
    np.testing.assert_array_equal(found, ps.coreset(ps.open_table(frame, index="time"), 30))


def test_an_export_is_what_its_name_says(frame):
    run("condense rows.parquet -o model.h5 --index time")
    assert run("export model.h5 rows.parquet -o out.parquet").status == 0
    found = pd.read_parquet("out.parquet")
    assert list(found.position) == sorted(ps.load("model.h5").rows) and found.weight.sum() == 300
    assert_frame_equal(found[frame.columns], frame.loc[found.position].reset_index(drop=True))


@pytest.mark.parametrize(
    ("tests", "query"),
    [
        (["time<2026-02-01"], "time < '2026-02-01'"),
        (["time <= 2026-02-01", "time>2026-01-10"], "'2026-01-10' < time <= '2026-02-01'"),
        (["b>=-0.5", "income=>50K"], "b >= -0.5 and income == '>50K'"),
        (["income=<=50K,other", "a<1e2"], "income == '<=50K' and a < 100"),
    ],
)
def test_where_keeps_what_pandas_keeps(frame, tests, query):
    where = " ".join(f"--where '{test}'" for test in tests)
    assert list(written(f"deduplicate rows.parquet {where}").position) == list(
        frame.query(query).index
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--size 1,000", "without commas"),
        ("--size 0", "size"),
        ("--size 9 -o out.txt", ".parquet"),
        ("--size 9 -o -", "pipe"),
        ("--size many", "--size"),
        ("--size 1 --by income", "size"),
        ("--size 9 --by income --by a", "one column"),
        ("--size 9 --weights mass", "mass"),
        ("--size 9 --keep 300", "300"),
        ("--size 9 --keep rows.parquet", "position"),
        ("--size 9 --where 'a!=1'", "COLUMN=VALUE"),
        ("--size 9 --where 'a==1'", "COLUMN=VALUE"),
        ("--size 9 --where 'a<'", "COLUMN=VALUE"),
        ("--size 9 --where 'a<1' --where 'a<2'", "two limits"),
    ],
)
def test_bad_options_get_one_line(options, cause):
    done = run(f"coreset rows.parquet -o out.csv --index time -q {options}")
    assert (done.status, done.err.count("\n")) == (2, 1) and cause in done.err
    assert not Path("out.csv").exists()
