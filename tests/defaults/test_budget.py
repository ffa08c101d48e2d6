"""Promise 5 for calls without theta, on tables twice the budget."""

import h5py
import numpy as np
import peak
import pytest

pytestmark = pytest.mark.slow

BUDGET = 10**7
JOB = "result = ps.condense(data, memory=memory, max_prototypes=50, **options)"


@pytest.mark.parametrize(
    ("width", "options"),
    [(10, {"scale": "robust", "calibration": "blocks"}), (128, {"scale": "standard"})],
)
def test_the_peak_stays_within_the_budget(rng, tmp_path, width, options):
    mixing, size = rng.standard_normal((2, width)), 2 * BUDGET // (4 * width)
    rows, path = (rng.standard_normal((size, 2)) @ mixing).astype(np.float32), tmp_path / "rows.h5"
    with h5py.File(path, "w") as file:
        file["X"] = rows
    model = peak.within(BUDGET, JOB, {"data": rows[: size // 5]}, data=path, options=options)
    path.unlink()
    assert model.stats["partitions"] > 1
    assert 40 <= len(model) <= 50
    assert np.mean(model.predict(rng.standard_normal((20_000, 2)) @ mixing) == -1) < 0.015
