"""A cluster that goes away ends the run with one line, and never with silence."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from distributed import Client, LocalCluster

import pdd_stream as ps
from pdd_stream.runtime import cluster as clusters
from pdd_stream.runtime.progress import Progress

pytestmark = pytest.mark.slow

LOCAL = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
LOCAL |= {"n_workers": 1, "processes": False, "dashboard_address": None, "protocol": "tcp"}
SERVER = f"""
from distributed import LocalCluster
cluster = LocalCluster(**{LOCAL})
print(cluster.scheduler_address, flush=True)
input()
"""
# The command, with less patience.
COMMAND = """
import sys
from pdd_stream.cli import main
from pdd_stream.runtime import cluster
cluster.ANSWER_SECONDS = 5
cluster.CLOSING_SECONDS = 1
sys.exit(main())
"""


@pytest.fixture
def data(tmp_path, rng):
    np.save(tmp_path / "rows.npy", rng.standard_normal((300_000, 3)))
    return tmp_path / "rows.npy"


def test_no_worker_is_left(data, monkeypatch):
    monkeypatch.setattr(clusters, "REPLACEMENT_SECONDS", 1)
    remarks = []

    def dismiss(event):
        remarks.append(event.message)
        if event.done:
            cluster.scale(0)
            while client.nthreads():
                time.sleep(0.05)

    with (
        LocalCluster(**LOCAL) as cluster,
        Client(cluster) as client,
        pytest.raises(ps.InputError, match="has no workers"),
    ):
        ps.condense(data, k=4, theta=1, memory="8MB", client=client, progress=dismiss)
    assert "Waiting up to 1 s for a dask worker." in remarks


def test_an_adaptive_cluster_is_given_work(tmp_path, rng):
    np.save(data := tmp_path / "rows.npy", rng.standard_normal((3000, 3)))
    with LocalCluster(**LOCAL | {"n_workers": 0}) as cluster, Client(cluster) as client:
        cluster.adapt(minimum=0, maximum=1, interval="100ms")
        model = ps.fit(data, client=client, workdir=tmp_path)
    assert list(model.rows) == list(ps.fit(data).rows)


def test_a_result_that_is_slow_to_arrive(monkeypatch):
    monkeypatch.setattr(clusters, "POLL_SECONDS", 0.001)
    with LocalCluster(**LOCAL) as cluster, Client(cluster) as client:
        executor = clusters.Cluster(client, 10**9, Progress())
        found = executor.map(lambda _, n: np.full(10**6, n), zip(range(20)), 1)
        assert [array[-1] for array in found] == list(range(20))


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
def test_the_scheduler_dies_or_freezes(data, fate):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, "-c", SERVER], **pipes)
    words = ["condense", data, "-o", data.with_name("model.h5"), "-k4", "--theta=0.1"]
    words += ["--memory=8MB", "--scheduler", server.stdout.readline().strip()]
    job = subprocess.Popen([sys.executable, "-c", COMMAND, *words], stderr=subprocess.PIPE, **pipes)
    with server, job:
        try:
            assert any(line.startswith("regrouping the rows") for line in job.stderr)
            server.send_signal(getattr(signal, fate))
            assert job.wait(60) == 2
            said = job.stderr.read()
        finally:
            server.kill(), job.kill()
    assert said.splitlines()[-1].startswith("error: The dask scheduler has gone")
    assert "Traceback" not in said and "distributed" not in said
