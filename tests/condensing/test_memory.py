"""Promise 5, with 1, 2 and 4, on tables up to ten times the budget."""

import h5py
import numpy as np
import oracle
import peak
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial import cKDTree

import pdd_stream as ps

pytestmark = pytest.mark.slow

BUDGET = 10**7


def write(path, rows):
    with h5py.File(path, "w") as file:
        file["X"] = rows
    return path


def condensed(path, few, warm_theta=None, **options):
    """Warm up on a file of a `few` rows, so that the code of its reader is loaded too."""
    few = write(path.with_name("few.h5"), few)
    job = "result = ps.condense(data, memory=memory, **options)"
    warm = {"data": few, "options": options | ({"theta": warm_theta} if warm_theta else {})}
    return peak.within(BUDGET, job, warm, data=path, options=options)


def sheet(folder, n, width):
    """Rows on a plane in `width` columns, sorted, and the file that holds them."""
    rng = np.random.default_rng(width)
    plane = rng.standard_normal((n, 2))
    rows = (plane[np.argsort(plane[:, 0])] @ rng.standard_normal((2, width))).astype(np.float32)
    return rows, write(folder / "rows.h5", rows)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    rows, path = sheet(tmp_path_factory.mktemp("narrow"), 2_500_000, 10)
    assert rows.nbytes >= 10 * BUDGET
    yield rows, path
    path.unlink()


@pytest.mark.parametrize(("k", "theta"), [(5, 0.3), (2500, 2.0)])
def test_narrow_rows(narrow, k, theta):
    rows, path = narrow
    model = condensed(path, rows[:100_000], k=k, theta=theta, tolerance=0)
    tree = cKDTree(rows, balanced_tree=False, compact_nodes=False)
    np.testing.assert_allclose(model.radii, tree.query(model.prototypes, [k])[0][:, 0], rtol=1e-12)
    rejected = rows[model.predict(rows) == -1]
    assert (tree.query_ball_point(rejected, theta, return_length=True) < k).all()


@pytest.mark.parametrize(("k", "theta"), [(5, 0.5), (300, 2.0)])
def test_a_file_and_an_array_give_one_model(tmp_path, k, theta):
    rows, path = sheet(tmp_path, 100_000, 10)
    options = {"k": k, "theta": theta, "tolerance": 0, "memory": BUDGET}
    from_file, from_array = ps.condense(path, **options), ps.condense(rows, threads=3, **options)
    assert from_file.stats["partitions"] > 1
    assert_array_equal(from_file.rows, from_array.rows)


def test_theta_is_found_on_samples(narrow):
    rows, path = narrow
    model = condensed(path, rows[:100_000], k=2500, max_prototypes=300, calibration="random")
    assert 240 <= len(model) <= 300
    assert np.mean(model.predict(rows[::10]) == -1) < 0.015


def test_knn(narrow):
    rows, path = narrow
    job = "ps.knn(data, queries, k=10, memory=memory)"
    peak.within(BUDGET, job, {"data": rows[:100_000]}, data=path, queries=rows[:300])


def test_wide_rows_are_scanned_in_place(tmp_path):
    rows, path = sheet(tmp_path, 40_000, 128)
    model = condensed(path, rows[:8000], k=20, theta=12)
    path.unlink()
    assert "regrouping the rows" not in model.stats["seconds"]
    assert_array_equal(model.radii[:5], oracle.kth_distances(model.prototypes[:5], rows, 20))


@pytest.mark.parametrize(
    ("job", "n", "width", "memory"),
    [
        ("ps.condense(data, k=20, theta=12, memory=memory)", 150_000, 128, 100 * 10**6),
        ("ps.condense(data, memory=memory)", 4300, 128, BUDGET),
        ("ps.condense(data, memory=memory, metric='angular')", 10_800, 384, 60 * 10**6),
        ("ps.knn(data, queries, 10, memory=memory)", 40_000, 256, 50 * 10**6),
    ],
)
def test_coded_rows(tmp_path, job, n, width, memory):
    rows, path = sheet(tmp_path, n, width)
    peak.within(memory, job, {"data": path}, data=path, queries=rows[:4000])
    path.unlink()


def test_cpdd_with_wide_balls(tmp_path):
    rows, path = sheet(tmp_path, 60_000, 10)
    model = condensed(path, rows[:45_000], warm_theta=0.01, k=5, theta=40, method="cpdd")
    assert model.stats["partitions"] > 1
