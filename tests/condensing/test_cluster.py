"""Dask runs the same tasks, so it gives the same model."""

import os
import signal

import h5py
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_array_equal

import pdd_stream as ps

MEMORY = "8MB"


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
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
        ((120_000, 3), {"k": 4, "theta": 0.12}),
        ((120_000, 3), {"k": 200, "theta": 0.9}),
        ((9000, 100), {"k": 3, "theta": 26}),
        ((60_000, 3), {"k": 3, "theta": 50, "method": "cpdd", "eta": 0.5}),
    ],
    ids=["regions", "counting", "in place", "cpdd"],
)
def test_the_model_is_the_local_one(client, tmp_path, rng, shape, options):
    data = written(tmp_path / "data.h5", rng.standard_normal(shape))
    before = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    remote = ps.condense(data, client=client, memory=MEMORY, **options)
    after = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    local = ps.condense(data, memory=MEMORY, **options)
    assert after - before == remote.stats["tasks"] > 10
    assert_array_equal(remote.rows, local.rows)
    assert_array_equal(remote.radii, local.radii)


def test_an_array_is_spooled_for_the_workers(client, rng):
    rows, options = rng.standard_normal((80_000, 3)), {"k": 4, "theta": 0.8, "memory": MEMORY}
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


def test_a_worker_is_killed_mid_run(client, tmp_path, rng):
    data = written(tmp_path / "data.h5", rng.standard_normal((120_000, 3)))
    options, victims = (
        {"k": 4, "theta": 0.12, "memory": MEMORY},
        [min(client.run(os.getpid).values())],
    )

    def kill(event):
        if event.phase == "building partitions" and event.done and victims:
            os.kill(victims.pop(), signal.SIGKILL)

    remote = ps.condense(data, client=client, progress=kill, **options)
    assert not victims
    assert_array_equal(remote.rows, ps.condense(data, **options).rows)
