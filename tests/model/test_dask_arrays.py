import dask
import dask.array as da
import numpy as np
import oracle
import pytest
from model.handmade import model_of
from numpy.testing import assert_array_equal

import pdd_stream as ps


@pytest.fixture
def model(rng):
    """Its threshold is 6, the score of the row (3, 4)."""
    normal = np.vstack([rng.random((98, 2)), [3, 4]])
    return model_of([[0.0, 0.0], [-9.0, -9.0]], [1.0, 2.0], 2.0).calibrate(normal)


@pytest.fixture(params=["threads", "processes", "distributed"])
def scheduler(request):
    if request.param != "distributed":
        with dask.config.set(
            scheduler=request.param, num_workers=2 if request.param == "threads" else 1
        ):
            yield
        return
    distributed = pytest.importorskip("distributed")
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster,
        distributed.Client(cluster),
    ):
        yield


def test_every_scheduler_gives_the_local_results(model, rng, scheduler):
    rows = np.vstack([[[0, 0], [50, 0], [3, 4]], 5 * rng.normal(size=(97, 2))])
    array = da.from_array(rows, chunks=((40, 0, 60), 1))
    lazy = model.anomaly_score(array), model.predict(array), model.p_value(array)
    assert [(part.chunks, part.dtype) for part in lazy] == [(((40, 0, 60),), t) for t in "dbd"]
    score, label, p_value = dask.compute(*lazy)
    assert_array_equal(score, oracle.scores(rows, model.prototypes, model.radii))
    assert label[:3].tolist() == [1, -1, 1]
    assert_array_equal(p_value, model.p_value(rows))


def test_nothing_is_computed_until_asked(model):
    def broken():
        raise RuntimeError("computed")

    lazy = model.predict(da.from_delayed(dask.delayed(broken)(), (5, 2), float))
    with pytest.raises(RuntimeError, match="computed"):
        lazy.compute()


def test_unknown_chunk_sizes_vectors_and_images(model, rng):
    rows = rng.normal(size=(30, 2))
    array, right = da.from_array(rows, chunks=7), model.anomaly_score(rows)
    assert_array_equal(model.anomaly_score(array[array[:, 0] > 0]).compute(), right[rows[:, 0] > 0])
    assert_array_equal(model.anomaly_score(array[3]).compute(), right[3:4])
    assert_array_equal(model.anomaly_score(array[:, None, :]).compute(), right)
    column = model_of([[0.0]], [0.0], 1)
    assert_array_equal(column.anomaly_score(array[:, 0]).compute(), np.abs(rows[:, 0]))


def test_bad_arrays_are_refused(model):
    with pytest.raises(ps.InputError, match="2 columns but the dask array has 3"):
        model.predict(da.zeros((4, 3)))
    rows = np.zeros((30, 2))
    rows[23, 1] = np.nan
    with pytest.raises(ps.InputError, match=r"row 20 of the whole.*column 1, row 3"):
        model.predict(da.from_array(rows, chunks=10)).compute()
