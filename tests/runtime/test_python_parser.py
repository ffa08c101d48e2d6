"""Threads that read NumPy's files at once, switched in the middle of each other's headers."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pdd_stream as ps


@pytest.fixture
def switching():
    def let_another_thread_run(phase, _):
        time.sleep(1e-5)

    thresholds = gc.get_threshold()
    gc.callbacks.append(let_another_thread_run)
    gc.set_threshold(5, 10**6, 10**6)
    yield
    gc.set_threshold(*thresholds)
    gc.callbacks.remove(let_another_thread_run)


@pytest.mark.parametrize("kind", ["rows.npy", "rows.npz"])
def test_threads_read_at_once(tmp_path, kind, switching):
    rows = np.arange(6.0).reshape(3, 2)
    np.save(tmp_path / "rows.npy", rows)
    np.savez(tmp_path / "rows.npz", X=rows)

    def read(_):
        return next(ps.open_table(tmp_path / kind).iter_chunks())

    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(read, range(40)):
            assert_array_equal(found, rows)
