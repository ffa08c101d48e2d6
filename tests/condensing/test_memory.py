"""Promise 5, with 1, 2 and 4, on tables ten times the budget."""

import json
import subprocess
import sys

import h5py
import numpy as np
import oracle
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial import cKDTree

import pdd_stream as ps

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from procfs")

BUDGET = 10**7
MEASURED = """
import json, re, sys
import numpy as np
import pdd_stream as ps

def status(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

path, output, job, options = sys.argv[1:4] + [json.loads(sys.argv[4])]
few = next(ps.open_table(path).iter_chunks(options.pop("warm_up"))).copy()

def work(data):
    if job == "knn":
        return ps.knn(data, few[:300], **options)
    ps.condense(data, **options).save(output)

work(few)  # loads the kernels and whatever else the job imports
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
work(path)
print(status("VmHWM") - before)
"""


def peak_of(job, path, **options):
    output = path.with_suffix(".model")
    arguments = [path, output, job, json.dumps({"memory": BUDGET} | options)]
    run = subprocess.run(
        [sys.executable, "-c", MEASURED, *arguments], stdout=subprocess.PIPE, check=True
    )
    return int(run.stdout), output


def sheet(folder, n, width):
    """Rows on a plane in `width` columns, sorted, and the file that holds them."""
    rng = np.random.default_rng(width)
    plane = rng.standard_normal((n, 2))
    rows = (plane[np.argsort(plane[:, 0])] @ rng.standard_normal((2, width))).astype(np.float32)
    with h5py.File(folder / "rows.h5", "w") as file:
        file["X"] = rows
    return rows, folder / "rows.h5"


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    rows, path = sheet(tmp_path_factory.mktemp("narrow"), 2_500_000, 10)
    assert rows.nbytes >= 10 * BUDGET
    yield rows, path
    path.unlink()


@pytest.mark.parametrize(("k", "theta"), [(5, 0.3), (2500, 2.0)])
def test_narrow_rows(narrow, k, theta):
    rows, path = narrow
    peak, output = peak_of("condense", path, k=k, theta=theta, tolerance=0, warm_up=100_000)
    assert peak <= BUDGET
    model, tree = ps.load(output), cKDTree(rows, balanced_tree=False, compact_nodes=False)
    np.testing.assert_allclose(model.radii, tree.query(model.prototypes, [k])[0][:, 0], rtol=1e-12)
    rejected = rows[model.predict(rows) == -1]
    assert (tree.query_ball_point(rejected, theta, return_length=True) < k).all()
    again = ps.condense(rows, k=k, theta=theta, tolerance=0, memory=BUDGET, threads=3)
    assert_array_equal(again.rows, model.rows)


def test_knn(narrow):
    assert peak_of("knn", narrow[1], k=10, warm_up=100_000)[0] <= BUDGET


def test_wide_rows_are_scanned_in_place(tmp_path):
    rows, path = sheet(tmp_path, 200_000, 128)
    peak, output = peak_of("condense", path, k=20, theta=12, warm_up=8000)
    path.unlink()
    model = ps.load(output)
    assert peak <= BUDGET
    assert "regrouping the rows" not in model.stats["seconds"]
    assert_array_equal(model.radii[:5], oracle.kth_distances(model.prototypes[:5], rows, 20))


def test_cpdd_with_wide_balls(tmp_path):
    _, path = sheet(tmp_path, 60_000, 10)
    peak, output = peak_of("condense", path, k=5, theta=40, method="cpdd", warm_up=45_000)
    assert peak <= BUDGET
    assert ps.load(output).stats["partitions"] > 1
