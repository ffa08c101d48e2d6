"""Settings and fixtures for the whole suite."""

import hashlib
import os
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parent.parent

# Numba does not notice an edited callee in another file, so any edit gets a new cache.
_sources = b"".join(path.read_bytes() for path in sorted(ROOT.glob("pdd_stream/kernels/*.py")))
os.environ["NUMBA_CACHE_DIR"] = str(ROOT / ".cache" / hashlib.sha256(_sources).hexdigest()[:16])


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
