"""After `compile` no default job needs another kernel, and compiling is in no estimate."""

import subprocess
import sys

import pytest

from pdd_stream.kernels.jit import kernel
from pdd_stream.runtime import progress

# A process looks in the cache once for each kernel and set of types, whether it is there or not.
SCRIPT = """
import warnings, numpy as np, pandas as pd, pdd_stream as ps
from pdd_stream._compile import compile_kernels
from pdd_stream.audit.report import write_report
from pdd_stream.kernels.jit import _CacheFiles

warnings.simplefilter("ignore")
assert any(compile_kernels().rglob("*.nbc"))
load = _CacheFiles.load
_CacheFiles.load = lambda files, key: print(files.prefix.name, key[0]) or load(files, key)

rng = np.random.default_rng(1)
tables = [rng.integers(3, size=(40_000, 2)), rng.random((300, 1)).astype("f2")]
for dtype in ("f4", "f8"):
    tables += [rng.normal(size=(1500, width)).astype(dtype) for width in (5, 40)]
    tables += [(rng.normal(size=(3500, 4)) @ rng.normal(size=(4, 150))).astype(dtype)]
for rows in tables:
    for verb in (ps.fit, ps.condense):
        model = verb(rows)
        model.predict(rows), model.explain(rows[:5]), model.incidents(rows[:500])
    ps.update(model, rows[:400], previous=rows), ps.verify(model, rows)
    ps.coreset(rows, 20), ps.deduplicate(rows), ps.deduplicate(rows[:900], 0.5)
    ps.knn(rows, rows[:300], 3), ps.distance_outliers(rows, 0.9, 1.0)
for dtype in ("f4", "f8"):
    ps.condense(rng.normal(size=(90_000, 2)).astype(dtype), memory="5MB")

frame = pd.DataFrame(rng.normal(size=(3000, 3)).cumsum(axis=0) % 9, columns=["a", "b", "c"])
frame["time"] = pd.date_range("2026-01-01", periods=len(frame), freq="min")
frame["kind"], frame.loc[::50, "a"] = rng.choice(["x", "y"], len(frame)), np.nan
table = ps.open_table(frame, index="time")
write_report(ps.fit(table), "report.html", table)
"""


@pytest.mark.slow
def test_after_compile_no_default_job_needs_another_kernel(tmp_path):
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_estimates_leave_compiling_out(monkeypatch):
    clock, events = [0.0], []
    monkeypatch.setattr(progress.time, "perf_counter", lambda: clock[0])

    def slow_to_compile():
        return 1

    slow_to_compile.__module__ = "pdd_stream.kernels.jit"
    compiled = kernel(slow_to_compile)

    def compile_for_a_minute(*arguments, compile=compiled._compiler.compile):
        clock[0] += 60
        return compile(*arguments)

    monkeypatch.setattr(compiled._compiler, "compile", compile_for_a_minute)
    monkeypatch.setattr(compiled._cache, "_enabled", False)
    with progress.Progress(events.append).phase("searching", 10) as reach:
        compiled()
        clock[0] += 2
        reach(1)
    assert (clock[0], events[-1].seconds_left) == (62, 18)
