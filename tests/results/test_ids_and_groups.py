"""Ids and groups in score files, and runs of alarms within each group."""

import itertools
import os
import sys
from dataclasses import dataclass
from decimal import Decimal

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli.running import run
from model.handmade import model_of

import pdd_stream as ps
from pdd_stream.results import write_scores
from pdd_stream.results.runs import with_alarms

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
        found = [one or None for one in pd.read_csv(path, dtype=str, na_filter=False).id]
    elif suffix == "parquet":
        found = pq.read_table(path)["id"].to_pylist()
    else:
        with h5py.File(path) as file:
            found, attrs = file["index"][:].tolist(), dict(file["index"].attrs)
        found = [one.decode() if isinstance(one, bytes) else one for one in found]
        found = [None if one == -(2**63) else one for one in found]
        if kind == "zoned":
            found = [pd.Timestamp(one, tz=attrs["timezone"].decode()) for one in found]
    if kind == "zoned":
        assert [pd.Timestamp(one) for one in found] == [NANOSECOND] * 3
    else:
        assert list(map(str, found)) == list(map(str, IDS[kind]))


@dataclass
class Chunk:
    start: int
    label: np.ndarray
    group: np.ndarray
    index: None = None

    def __len__(self):
        return len(self.label)


@pytest.mark.parametrize("seed", range(60))
def test_runs_are_counted_within_each_group(tmp_path, seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice([1, -1, 0], 150, p=rng.dirichlet([1, 3, 1]))
    groups = rng.choice(["a", "b", "c", "d"], 150, p=rng.dirichlet([0.5] * 4))
    groups, min_run = np.sort(groups) if seed % 3 == 0 else groups, int(rng.integers(2, 7))
    expected = []
    for name in "abcd":
        scored = np.flatnonzero((groups == name) & (labels != 0))
        runs = [list(rows) for _, rows in itertools.groupby(scored, labels.__getitem__)]
        long = [rows for rows in runs if labels[rows[0]] < 0 and len(rows) >= min_run]
        expected += itertools.chain(*long)
    edges = np.unique([0, 150, *rng.integers(1, 150, rng.integers(0, 60))])
    chunks = (Chunk(a, labels[a:b], groups[a:b]) for a, b in itertools.pairwise(edges))

    found = list(with_alarms(chunks, min_run, tmp_path))

    rows = [chunk.start + row for chunk, _ in found for row in range(len(chunk))]
    assert rows == list(range(150))
    alarms = np.concatenate([alarm for _, alarm in found])
    assert np.flatnonzero(alarms).tolist() == sorted(expected)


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
