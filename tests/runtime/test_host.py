"""The library leaves its host program alone, and runs wherever that does."""

import os
import platform
import subprocess
import sys

import pytest


def printed(code, folder=None, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=folder, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip() or done.stderr


HOARDING = """
import numpy as np, pdd_stream as ps
ps.condense(np.random.default_rng(0).random((1500, 2)), memory="200MB", threads=2)
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
before = resident()
arrays = [np.ones(300_000) for _ in range(40)]
last = np.ones(300_000)
del arrays
print(resident() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tests glibc's settings")
def test_the_allocator_keeps_its_settings():
    # Dask sets this for its workers, so that what they free leaves them.
    assert int(printed(HOARDING, MALLOC_TRIM_THRESHOLD_="65536")) < 10e6


REUSING = """
import resource, numpy as np
from pdd_stream.runtime.allocator import reusing_freed_memory
def count_faults(length):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(200):
        np.ones(length)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
# Any small block may keep the gap open afterwards, so the settings show only in longer arrays.
small, large = count_faults(100_000), count_faults(400_000)
with reusing_freed_memory(2**26):
    within = count_faults(100_000)
print(within / small, count_faults(400_000) / large)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tests glibc's settings")
def test_a_task_reuses_freed_memory_under_the_settings_of_dask_and_leaves_them():
    within, after = map(float, printed(REUSING, MALLOC_TRIM_THRESHOLD_="65536").split())
    assert within < 1 / 10
    assert after > 1 / 2


OUTLIVING = """
import threading, numpy as np, pdd_stream as ps
rows = np.random.default_rng(0).random((100_000, 3))
def serve():
    threading.main_thread().join()
    model = ps.condense(rows, k=3, theta=0.5, memory="8MB", threads=2)
    from pdd_stream.results import write_scores
    write_scores(model, rows, "scores.h5", threads=2)
    print(len(model.predict(rows, threads=2)))
threading.Thread(target=serve).start()
"""


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one(tmp_path):
    assert printed(OUTLIVING, tmp_path) == "100000"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="sets the affinity")
def test_default_threads_are_the_cores_that_the_process_may_use():
    code = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from pdd_stream.runtime.parallel import Threads
print(Threads().count)
"""
    assert printed(code) == "1"


# Other packages are loaded first, since they know the real platform by other signs.
LIKE_WINDOWS = """
import errno, fcntl, mmap, os, signal, sys, tempfile
import click, dask.system, dask.utils, filelock, h5py, numba, numpy as np, psutil, pyarrow.csv
import threadpoolctl
numba.njit(lambda: 0)()

def fsync(descriptor):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Bad file descriptor")

def only_if_closed(act):
    def checked(*paths, **options):
        named = {os.path.abspath(path) for path in paths}
        if named & {file.path for file in psutil.Process().open_files()}:
            raise PermissionError(errno.EACCES, "The file is in use", paths[0])
        act(*paths, **options)
    return checked

os.fsync, os.replace = fsync, only_if_closed(os.replace)
for name in "register_at_fork getuid chown sched_getaffinity posix_fadvise posix_fallocate".split():
    delattr(os, name)
del signal.SIGPIPE, signal.SIGKILL, mmap.MADV_DONTNEED
sys.modules["fcntl"] = sys.modules["resource"] = None
import platform
platform.libc_ver = lambda: ("", "")
sys.platform = "win32"

from pdd_stream.cli import main
tempfile.tempdir = os.getcwd()
os.mkdir("pdd-stream-scratch-old")
open("pdd-stream-scratch-old/lock", "w").close()
os.utime("pdd-stream-scratch-old/lock", (0, 0))
np.save("rows.npy", np.random.default_rng(0).random((100_000, 3)))
open("jobs.toml", "w").write('[jobs.a]\\ninput = "*.npy"\\noutput = "out"\\nreport = false\\n')
condense = "condense rows.npy -o model.h5 -k 3 --theta 0.5 --memory 8MB -q"
for words in (
    condense, f"{condense} --workdir work", f"{condense} --workdir work",
    "score model.h5 rows.npy -o scores.csv -q", "verify model.h5 rows.npy -q", "nightly jobs.toml",
):
    assert main(words.split()) == 0, words

def write(text):
    raise BrokenPipeError
sys.stdout.write = write
assert main(["info", "model.h5"]) == 141
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="imitates Windows from Linux")
def test_without_what_windows_lacks(tmp_path):
    printed(LIKE_WINDOWS, tmp_path)
    assert (tmp_path / "out" / "model.h5").exists()
