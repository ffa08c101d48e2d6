"""The kernels give the oracle's bits on a processor without AVX2 or fused multiply-add too."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_searches_on_a_generic_processor():
    names = "test_searcher.py::test_nearest_and_kth_distance", "test_quantize.py"
    tests = [f"{Path(__file__).parent / name}" for name in names]
    command = [sys.executable, "-m", "pytest", "-q", *tests, "-k", "offset or tenths or heavy"]
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout
