"""What only a process of its own can show: imports, compiling, signals, limits and packaging."""

import resource
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import h5py
import numpy as np
import peak
import pytest
from cli.running import run
from model.handmade import model_of, write_table

import pdd_stream as ps

ROOT = Path(__file__).resolve().parents[2]
COMMAND = [sys.executable, "-m", "pdd_stream"]


def finished(*arguments, **options):
    return subprocess.run(arguments, capture_output=True, text=True, timeout=600, **options)


def test_help_imports_no_heavy_library():
    script = """
import sys
from pdd_stream.cli import commands, main
for name in commands.commands:
    assert main([name, "--help"]) == 0
assert main(["--help"]) == 0
sys.exit(", ".join({"numba", "numpy", "h5py", "dask"} & set(sys.modules)) or 0)
"""
    done = finished(sys.executable, "-c", script)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture
def scoring(tmp_path):
    """The arguments of the smallest job that needs a kernel."""
    model_of(np.zeros((1, 1), np.float32), [0.0], 1.0).save(tmp_path / "model.h5")
    write_table(tmp_path / "rows.h5", np.float32([[0], [5]]))
    return ["score", tmp_path / "model.h5", tmp_path / "rows.h5", "-o", tmp_path / "out.h5", "-q"]


@pytest.fixture
def read_only_install(tmp_path):
    """Options that run a copy of the package beside which nothing can be written."""
    package = tmp_path / "site" / "pdd_stream"
    shutil.copytree(ROOT / "pdd_stream", package, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not stop root, but nobody can make a folder where a file is in the way.
    for module in package.rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    return {"cwd": package.parent, "env": {"HOME": str(tmp_path / "home")}}


@pytest.mark.slow
def test_only_the_first_process_compiles_and_it_says_so(tmp_path, scoring, read_only_install):
    def cached():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("home/**/*.nb?")}

    first = finished(*COMMAND, *scoring, **read_only_install)
    assert (first.returncode, first.stderr.count("compiling")) == (0, 1)
    compiled = cached()
    second = finished(*COMMAND, *scoring, **read_only_install)
    assert (second.returncode, second.stderr) == (0, "")
    assert compiled
    assert cached() == compiled


def test_kernels_load_and_run_with_nowhere_at_all_to_cache(tmp_path, read_only_install):
    # A whole fit would spend half a minute compiling, and meet the same decorator.
    (tmp_path / "home").touch()
    (tmp_path / "site/pdd_stream/kernels/double.py").write_text(
        "from pdd_stream.kernels.jit import kernel\n@kernel\ndef double(x): return 2 * x"
    )
    script = "from pdd_stream import *; from pdd_stream.kernels.double import *; print(double(21))"
    done = finished(sys.executable, "-c", script, **read_only_install)
    assert done.stdout == "42\n", done.stderr
    assert not list(tmp_path.rglob("*.nbi"))


def test_a_full_disk_gets_one_sentence_and_leaves_no_output(tmp_path, scoring):
    run(*scoring)  # the limit would keep the kernels from being cached
    (tmp_path / "out.h5").unlink()

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    done = finished(*COMMAND, *scoring, preexec_fn=limit)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "File too large" in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.h5", "rows.h5"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_a_signal_unwinds_and_leaves_no_partial_output(tmp_path, scoring, number):
    run(*scoring)
    earlier = (tmp_path / "out.h5").read_bytes()
    with h5py.File(tmp_path / "rows.h5", "w") as file:  # far too long to finish, but sparse
        file.create_dataset("X", (10**9, 1), np.float32, fill_time="never")[-1] = 1

    with subprocess.Popen([*COMMAND, *scoring], stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(
            path.stat().st_size > 10**6 for path in tmp_path.glob(".*.partial")
        ):
            time.sleep(0.01)
        process.send_signal(number)
        assert (process.communicate()[1], process.returncode) == ("Stopped.\n", 128 + number)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.h5", "out.h5", "rows.h5"]
    assert (tmp_path / "out.h5").read_bytes() == earlier


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["h5", "csv", "parquet"])
def test_scoring_a_large_file_stays_within_the_budget(tmp_path, rng, suffix):
    block = rng.standard_normal((50_000, 40), np.float32)
    model_of(block[:3], [0.0] * 3, 9.0).save(tmp_path / "model.h5")
    write_table(tmp_path / "small.h5", block[:9])
    paths = [write_table(tmp_path / "rows.h5", block)] * 20
    job = """
from pdd_stream.cli import main
assert main(["score", str(model), *map(str, paths), "-q", f"--memory={memory}", f"-o{output}"]) == 0
"""
    warm = {"paths": [tmp_path / "small.h5"], "output": tmp_path / "warm.h5"}
    names = {"model": tmp_path / "model.h5", "output": tmp_path / f"out.{suffix}"}
    peak.within(110 * 10**6, job, warm, paths=paths, **names)
    (tmp_path / f"out.{suffix}").unlink()


def test_the_wheel_holds_the_whole_package_and_the_command(tmp_path):
    source = tmp_path / "source"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "pdd_stream", source / "pdd_stream", ignore=ignore)
    expected = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    done = finished(sys.executable, "-c", build, cwd=source)
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
        entry_points = wheel.read(f"pdd_stream-{ps.__version__}.dist-info/entry_points.txt")
    assert b"pdd-stream = pdd_stream.cli:main" in entry_points
