"""Fitting and scoring from a file ten times the budget."""

import subprocess
import sys

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from procfs")

BUDGET = 16 * 10**6
MEASURED = """
import re, sys
import numpy as np
from pdd_stream.estimators import *

def status(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

detector = eval(sys.argv[2]).set_params(memory=int(sys.argv[3]), threads=2)
few = np.load(sys.argv[1], mmap_mode="r")[:40_000].copy()
points = np.vstack([few[:500], few[:500] + 100])
detector.fit(few).predict(points)  # loads the kernels and whatever else the job imports
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
labels = detector.fit(sys.argv[1]).predict(points)
print(status("VmHWM") - before, np.mean(labels[:500] == 1), np.mean(labels[500:] == 1))
"""


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("large") / "rows.npy"
    np.save(path, rng.standard_normal((500_000, 1)) @ rng.standard_normal((1, 40)))
    assert path.stat().st_size >= 10 * BUDGET
    yield path
    path.unlink()


@pytest.mark.parametrize(
    "detector",
    [
        "FSEOCC(FastCPDD(k=5, theta=2), n_clusters=2)",
        "NNDD(k=20, norm=1, theta=9)",
        "CNNDD(theta=3)",
    ],
)
def test_the_process_stays_within_the_budget(detector, large_file):
    command = [sys.executable, "-c", MEASURED, large_file, detector, str(BUDGET)]
    growth, near, far = map(float, subprocess.check_output(command).split())
    assert growth <= BUDGET
    assert near > 0.95 and far == 0
