"""The kernels give the oracle's bits on a processor without AVX2 or fused multiply-add too."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_searches_on_a_generic_processor():
    # Every kernel is compiled anew, so one job stands for all on each of the three traversals.
    files = [Path(__file__).with_name(name) for name in ("test_index.py", "test_quantize.py")]
    tests = [f"{file}::test_nearest_and_kth_distance" for file in files]
    command = [sys.executable, "-m", "pytest", "-q", *tests, "-k", "offset or tenths or heavy"]
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout
