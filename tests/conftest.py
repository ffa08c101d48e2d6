"""Settings and fixtures for the whole suite."""

import os
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parent.parent

# A job in the background of a shell starts with Ctrl-C ignored, and hands that to its children.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets named by PDD_STREAM_DATA."""
    folder = os.environ.get("PDD_STREAM_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set PDD_STREAM_DATA to the folder of real data sets")
    return Path(folder)


@pytest.fixture(params=["tree", "scan"])
def route(request, monkeypatch):
    """Force each kernel in turn, whatever the width of the rows."""
    from pdd_stream.search import layouts

    columns = 10**9 if request.param == "tree" else 0
    monkeypatch.setattr(layouts, "ALWAYS_BOXES", columns)
    monkeypatch.setattr(layouts, "NEVER_BOXES", columns)
    return request.param


@pytest.fixture
def tiny_partitions(monkeypatch):
    """Shrink the plan, so that a table small enough for the oracle is beyond memory."""
    from pdd_stream.cpdd import fast
    from pdd_stream.runtime.plan import Plan

    sizes = {"resident_rows": 100, "partition_rows": 300, "block_rows": 260}
    sizes |= {"sample_rows": 400, "batch_rows": 90, "scratch_bytes": 20_000, "merge_bytes": 60_000}
    for name, size in sizes.items():
        monkeypatch.setattr(Plan, name, size)
    monkeypatch.setattr(fast, "MIN_ROWS_PER_NEIGHBOUR", 20)
    monkeypatch.setattr(fast, "MIN_ROWS_PER_GAIN", 10)


@pytest.fixture(params=["in memory", "beyond memory"])
def anywhere(request):
    if request.param == "beyond memory":
        request.getfixturevalue("tiny_partitions")


@pytest.fixture(scope="session")
def closed_port():
    """A local port that refuses connections, since we hold it and never listen."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture(autouse=True)
def no_other_hosts(monkeypatch, closed_port):
    """Keep the clients of object stores from looking for credentials or servers anywhere else."""
    settings = {
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "ENDPOINT_URL": f"http://127.0.0.1:{closed_port}",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "MAX_ATTEMPTS": "1",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setitem(sys.modules, "gcsfs", None)
