"""Ids and groups in score files, and runs of alarms within each group."""

import itertools
import os
import sys
from decimal import Decimal

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from cli.running import run
from model.handmade import model_of

import pdd_stream as ps
from pdd_stream import write_scores

NANOSECOND = pd.Timestamp("2024-10-27 01:30:00.000000001", tz="Europe/Berlin")
IDS = {
    "text": ["007", "7.10", "x" * 300],
    "decimal": [Decimal(10**37 + 1), Decimal(10**37 + 2), Decimal(3)],
    "gap": [2**62 + 1, None, 5],
    "zoned": pa.array([NANOSECOND] * 3, pa.timestamp("ns", "Europe/Berlin")),
}


def model():
    return model_of([[0.0]], [0.0], 1.0)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "h5"])
@pytest.mark.parametrize("kind", IDS)
def test_ids_reach_a_score_file_unaltered(tmp_path, kind, suffix):
    pq.write_table(pa.table({"x": [0.0, 5, 0], "id": IDS[kind]}), tmp_path / "in.parquet")
    path = tmp_path / f"out.{suffix}"
    write_scores(model(), ps.open_table(tmp_path / "in.parquet", index="id"), path)
    if suffix == "csv":
        found = [value or None for value in pd.read_csv(path, dtype=str, na_filter=False).id]
    elif suffix == "parquet":
        found = pq.read_table(path)["id"].to_pylist()
    else:
        with h5py.File(path) as file:
            found, attrs = file["index"][:].tolist(), dict(file["index"].attrs)
        found = [value.decode() if isinstance(value, bytes) else value for value in found]
        found = [None if value == -(2**63) else value for value in found]
        if kind == "zoned":
            found = [pd.Timestamp(value, tz=attrs["timezone"].decode()) for value in found]
    if kind == "zoned":
        assert [pd.Timestamp(value) for value in found] == [NANOSECOND] * 3
    else:
        assert list(map(str, found)) == list(map(str, IDS[kind]))


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("group", ["pump", None])
def test_runs_span_chunks_and_skipped_rows_within_each_group(tmp_path, group, seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice([1, -1, 0], 100, p=rng.dirichlet([1, 3, 1]))
    groups = rng.choice(list("abcd" if group else "aaaa"), 100, p=rng.dirichlet([0.5] * 4))
    groups = np.sort(groups) if seed % 3 == 0 else groups
    min_run, only = int(rng.integers(1, 8)), seed % 2 == 0
    expected = []
    for name in "abcd":
        scored = np.flatnonzero((groups == name) & (labels != 0))
        runs = [list(rows) for _, rows in itertools.groupby(scored, labels.__getitem__)]
        long = [rows for rows in runs if labels[rows[0]] < 0 and len(rows) >= min_run]
        expected += itertools.chain(*long)
    values = np.select([labels > 0, labels < 0], [0.0, 2 + np.arange(100.0)], np.nan)
    parts = np.split(np.arange(100), np.sort(rng.integers(1, 100, rng.integers(0, 40))))
    chunks = ({"x": values[part], "pump": groups[part]} for part in parts)
    table = ps.open_table(chunks, columns="x", group=group, missing="skip")

    path = tmp_path / "out.parquet"
    tally = write_scores(model(), table, path, min_run=min_run, only_rejected=only)

    found = pd.read_parquet(path)
    assert tally.alarms == len(expected)
    if not only:
        assert (list(found.position), list(found.label)) == (list(range(100)), list(labels))
        found = found[found.alarm if min_run > 1 else found.label < 0]
    assert list(found.position) == sorted(expected)
    assert list(found.difference_1) == [2 + row for row in sorted(expected)]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "h5"])
def test_a_nul_in_an_id_is_written_in_every_format(tmp_path, suffix):
    table = ps.open_table(pa.table({"x": [0.0, 5], "id": ["a\0b", "c"]}), index="id")
    write_scores(model(), table, path := tmp_path / f"out.{suffix}")
    if suffix == "h5":
        with h5py.File(path) as file:
            assert list(file["index"].asstr()) == ["a\ufffdb", "c"]
    else:
        written = pyarrow.csv.read_csv(path) if suffix == "csv" else pq.read_table(path)
        assert written["id"].to_pylist() == ["a\0b", "c"]


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_only_times_that_had_a_zone_are_written_as_utc(tmp_path, zone):
    frame = pd.DataFrame({"x": [5.0], "time": [pd.Timestamp("2026-03-01 12:00", tz=zone)]})
    table = ps.open_table(frame, index="time")
    write_scores(model(), table, tmp_path / "s.csv", incidents=tmp_path / "i.parquet")
    write_scores(model(), table, tmp_path / "s.h5")
    assert pd.Timestamp(pd.read_csv(tmp_path / "s.csv").time[0]) == frame.time[0]
    assert pd.read_parquet(tmp_path / "i.parquet").start[0] == frame.time[0]
    with h5py.File(tmp_path / "s.h5") as file:
        assert file["index"].attrs.get("timezone") == (zone and b"UTC")


@pytest.mark.parametrize("suffix", ["csv", "parquet", "h5"])
def test_the_group_is_written_and_its_runs_span_files(tmp_path, suffix):
    frame = pd.DataFrame({"x": [5.0, 0, 5, 5], "label": ["p", "q", "p", "q"]})
    table = ps.open_table([frame[:2], frame[2:]], group="label")
    write_scores(model(), table, path := tmp_path / f"out.{suffix}", min_run=2, only_rejected=True)
    if suffix == "h5":
        with h5py.File(path) as file:
            assert file["group"].attrs["name"] == "label"
            found = list(zip(file["position"], file["group"].asstr(), strict=True))
    else:
        written = pd.read_csv(path) if suffix == "csv" else pd.read_parquet(path)
        found = list(zip(written.position, written.group_label, strict=True))
    assert found == [(0, "p"), (2, "p")]


def test_a_second_index_is_refused_in_favour_of_group():
    status, _, said = run("info", "a.csv", "--index", "time", "--index", "host")
    assert status == 2 and "--group" in said


@pytest.mark.skipif(sys.platform != "linux", reason="others refuse such names")
def test_a_file_name_need_not_be_utf8(tmp_path):
    np.save(source := tmp_path / os.fsdecode(b"caf\xe9.npy"), np.zeros((2, 1)))
    write_scores(model(), source, tmp_path / "out.csv", locate=True)
    assert pd.read_csv(tmp_path / "out.csv").file[0].endswith(r"caf\xe9.npy")
