"""Dask runs the same tasks, so it gives the same model."""

import os
import signal

import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_array_equal

import pdd_stream as ps
from pdd_stream.model.fitted import as_fitted
from pdd_stream.runtime.run import Run
from pdd_stream.search.rows import TrainingRows, summarise_rows
from pdd_stream.search.transform import Transform
from pdd_stream.tables import as_table, cache
from pdd_stream.tables.readers.parquet import ParquetSource
from pdd_stream.tables.source import Source
from pdd_stream.training import sampling

MEMORY = "8MB"


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            host="127.0.0.1", scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **options
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def written(path, rows):
    with h5py.File(path, "w") as file:
        file["X"] = rows.astype(np.float32)
    return path


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((64_000, 3), {"k": 4, "theta": 0.15}),
        ((64_000, 3), {"k": 200, "theta": 1.2}),
        ((66_000, 3), {"max_prototypes": 100}),
        ((4400, 100), {"k": 3, "theta": 26}),
        ((60_000, 3), {"k": 3, "theta": 50, "method": "cpdd", "eta": 0.5}),
    ],
    ids=["regions", "counting", "theta chosen", "in place", "cpdd"],
)
@pytest.mark.slow
def test_the_model_is_the_local_one(client, tmp_path, rng, shape, options):
    data = written(tmp_path / "data.h5", rng.standard_normal(shape))
    before = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    remote = ps.condense(data, client=client, memory=MEMORY, **options)
    after = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    local = ps.condense(data, memory=MEMORY, **options)
    assert remote.stats["partitions"] > 1
    assert after - before == remote.stats["tasks"] > 10
    assert_array_equal(remote.rows, local.rows)
    assert_array_equal(remote.radii, local.radii)


@pytest.mark.slow
def test_short_stripes_are_sent_to_a_worker_together(client, tmp_path, rng):
    # Rows that may be skipped have to be counted in a pass.
    table = as_table(written(tmp_path / "data.h5", rng.random((200_000, 2))), missing="skip")
    rows = TrainingRows(table, Transform())
    tasks = {}
    for local in (False, True):
        with Run(MEMORY, client=client) as run:
            assert summarise_rows(rows, 1000, 0.0, run, local=local).size == 200_000
            tasks[local] = run.tasks
    assert tasks[False] == 1
    assert tasks[True] > 10


@pytest.fixture(scope="module", params=["parquet", "hdf5"])
def shards(request, tmp_path_factory):
    """Files that have to be decoded, and the options that they are opened with."""
    folder = tmp_path_factory.mktemp(request.param)
    for number, size in enumerate([50_000, 1, 70_000]):
        rows = np.random.default_rng(number).standard_normal((size, 3)).astype(np.float32)
        if request.param == "parquet":
            frame = pd.DataFrame(rows).add_prefix("c")
            frame["id"] = [f"{number}-{row}" for row in range(size)]
            frame["state"] = np.where(rows[:, 0] > 1, "on", "off")
            frame["y"] = np.arange(size) < 99 * number
            frame.to_parquet(folder / f"{number}.parquet", row_group_size=9000)
        else:
            codec = hdf5plugin.Zstd() if number else {"compression": "gzip"}
            with h5py.File(folder / f"{number}.h5", "w") as file:
                file.create_dataset("X", data=rows, chunks=(min(size, 7000), 3), **codec)
    return folder / "*", {
        "index": "id",
        "where": {"y": False},
    } if request.param == "parquet" else {}


@pytest.fixture
def only_workers_decode(monkeypatch):
    """Call this to cut small tables finely, and to fail any decoding in this process."""

    batches = Source.batches

    def only_of_a_copy(source, *arguments, **options):
        assert source.kind == "input"
        return batches(source, *arguments, **options)

    def forbid():
        monkeypatch.setattr(cache, "MIN_TASK_BYTES", 200_000)
        monkeypatch.setattr(Source, "batches", only_of_a_copy)
        monkeypatch.setattr(ParquetSource, "batches", None)

    return forbid


def assert_same(remote, local):
    for name in ("rows", "prototypes", "radii", "ids", "threshold", "held_out", "n_training"):
        assert_array_equal(getattr(remote, name), getattr(local, name), name)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*left out")
def test_workers_decode_shards_for_fit(client, shards, tmp_path, only_workers_decode, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_ROWS", 5000)
    options = {"max_prototypes": 100, "false_alarm_rate": 0.02}
    table = as_table(shards[0], with_categories=True, **shards[1])
    local = ps.fit(table, **options)
    only_workers_decode()
    remote = ps.fit(table, client=client, workdir=tmp_path, **options)
    assert_same(remote, local)
    assert_array_equal(as_fitted(remote).calibration.scores, as_fitted(local).calibration.scores)
    assert remote.stats["tasks"] > 10
    assert not list(tmp_path.rglob("table-*"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*left out")
def test_workers_decode_shards_for_condense(client, shards, tmp_path, only_workers_decode):
    table = ps.open_table(shards[0], **shards[1])
    options = {"memory": "80MB"}
    local = ps.condense(table, **options)
    only_workers_decode()
    assert_same(ps.condense(table, client=client, workdir=tmp_path, **options), local)

    options |= {"k": 50, "theta": 2, "client": client}
    spoilt, *sound = sorted(tmp_path.rglob("values-*"))
    spoilt.write_bytes(bytes(spoilt.stat().st_size))
    written_at = [path.stat().st_mtime_ns for path in sound]
    assert_same(ps.condense(table, workdir=tmp_path, **options), ps.condense(table, **options))
    assert written_at == [path.stat().st_mtime_ns for path in sound] != []


@pytest.mark.slow
def test_an_array_is_copied_for_the_workers(client, rng):
    rows, options = rng.standard_normal((50_000, 3)), {"k": 4, "theta": 0.8, "memory": MEMORY}
    assert_array_equal(
        ps.condense(rows, client=client, **options).rows, ps.condense(rows, **options).rows
    )


def test_bad_input_on_a_worker_is_reported_as_such(client, tmp_path, rng):
    rows = rng.standard_normal((120_000, 3))
    rows[-1, 2] = np.nan
    with pytest.raises(ps.InputError, match="row 119999"):
        ps.condense(written(tmp_path / "data.h5", rows), k=4, theta=1, client=client, memory=MEMORY)


def test_a_path_that_workers_cannot_see_is_reported_first(client, tmp_path, rng):
    data = written(tmp_path / "data.h5", rng.standard_normal((100, 3)))
    table = ps.open_table(data)
    data.unlink()  # as if it were on this machine only
    with pytest.raises(ps.InputError, match=r"cannot see .*data\.h5"):
        ps.condense(table, k=4, theta=1, client=client)


@pytest.mark.slow
def test_a_worker_is_killed_mid_run(client, tmp_path, rng):
    data = written(tmp_path / "data.h5", rng.standard_normal((64_000, 3)))
    options = {"k": 4, "theta": 0.15, "memory": MEMORY}
    victims = [min(client.run(os.getpid).values())]

    def kill(event):
        if event.phase == "building partitions" and event.done and victims:
            os.kill(victims.pop(), signal.SIGKILL)

    remote = ps.condense(data, client=client, progress=kill, **options)
    assert not victims
    assert_array_equal(remote.rows, ps.condense(data, **options).rows)
