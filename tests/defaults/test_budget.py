"""Promise 5 for calls without theta, on tables three times the budget."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pytest

import pdd_stream as ps

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from procfs")

BUDGET = 10**7
# The first call, on a part of the file, loads the kernels.
PROGRAM = """
import json, pathlib, sys
import pdd_stream as ps

def resident(field):
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))

source, target, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
table = ps.open_table(source)
ps.condense(next(table.iter_chunks(table.shape[0] // 8)).copy(), **options).save(target)
pathlib.Path("/proc/self/clear_refs").write_text("5")
start = resident("VmRSS")
ps.condense(table, **options).save(target)
print(resident("VmHWM") - start)
"""


@pytest.mark.parametrize(
    ("width", "options"),
    [(10, {"scale": "robust", "calibration": "blocks"}), (128, {"scale": "standard"})],
)
def test_the_peak_stays_within_the_budget(rng, tmp_path, width, options):
    mixing, size = rng.standard_normal((2, width)), 3 * BUDGET // (4 * width)
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["X"] = (rng.standard_normal((size, 2)) @ mixing).astype(np.float32)
    paths = [tmp_path / "rows.h5", tmp_path / "model.h5"]
    options = json.dumps(options | {"memory": BUDGET, "max_prototypes": 50})
    peak = int(subprocess.check_output([sys.executable, "-c", PROGRAM, *paths, options]))
    paths[0].unlink()
    model = ps.load(paths[1])
    assert peak <= BUDGET
    assert model.stats["partitions"] > 1
    assert 40 <= len(model) <= 50
    assert np.mean(model.predict(rng.standard_normal((20_000, 2)) @ mixing) == -1) < 0.015
