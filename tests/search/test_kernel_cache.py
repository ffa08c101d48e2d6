"""Compiled kernels are kept between runs, but never past a change of source or damage."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pdd_stream

CALLEE = "from pdd_stream.kernels.jit import routine\n@routine\ndef callee():\n    return {}\n"
CALLER = """from pdd_stream.kernels.callee import callee
from pdd_stream.kernels.jit import kernel
@kernel
def caller():
    return callee()
"""
SCRIPT = "from pdd_stream.kernels.caller import caller as c; print(c(), len(c.stats.cache_hits))"


@pytest.mark.slow
def test_an_upgrade_or_a_damaged_file_compiles_again(tmp_path):
    package = tmp_path / "pdd_stream"
    source = Path(pdd_stream.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "kernels/caller.py").write_text(CALLER)
    (package / "kernels/callee.py").write_text(CALLEE.format(1))

    def result_and_cache_hits():
        environment = os.environ | {"NUMBA_CACHE_DIR": "cache"}
        command = [sys.executable, "-c", SCRIPT]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    assert result_and_cache_hits() == ["1", "0"]
    assert result_and_cache_hits() == ["1", "1"]
    (package / "kernels/callee.py").write_text(CALLEE.format(22))
    assert result_and_cache_hits() == ["22", "0"]
    (stored,) = (tmp_path / "cache").rglob("*.nbc")
    stored.write_bytes(stored.read_bytes()[:-100])
    assert result_and_cache_hits() == ["22", "0"]
