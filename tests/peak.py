"""The one way that tests measure memory: by what a job adds to a fresh process's resident size."""

import ctypes
import pickle
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest

PREAMBLE = "import h5py, numpy as np, pdd_stream as ps"


def within(memory, job, warm, *, may_refuse=False, **names):
    """Assert that the code `job` adds at most `memory` bytes, and return the `result` it sets.

    The code sees `np`, `ps`, `memory` and `names`. Imports and kernels do not count, so `warm`
    runs first: other code, or a dict of names under which `job` is small. With `may_refuse` an
    InputError is fine if it comes before the memory is taken, and is then what is returned.
    """
    if sys.platform != "linux":
        pytest.skip("reads the peak from procfs")
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder) / "exchange"
        exchange.write_bytes(pickle.dumps((job, warm, names | {"memory": memory})))
        subprocess.run([sys.executable, __file__, exchange], check=True)
        added, result = pickle.loads(exchange.read_bytes())
    print(f"added {added / 1e6:.1f} MB of {memory / 1e6:g}")
    assert added <= memory, f"the job added {added / 1e6:.1f} MB, on a budget of {memory / 1e6:g}"
    if isinstance(result, Exception) and not may_refuse:
        raise result
    return result


def _size(field):
    return 1024 * int(re.search(field + r":\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _measure(job, warm, names):
    from pdd_stream import DataWarning, InputError

    warnings.simplefilter("ignore", DataWarning)
    exec(PREAMBLE, names)
    # Freeing this makes glibc hoard as it does in any program that has been at work for a while.
    bytes(30 * 2**20)
    if isinstance(warm, dict):
        exec(job, names | warm)
    else:
        exec(warm, names)
    # What the warm-up has freed would otherwise be there for the job to use unseen.
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _size("VmRSS")
    try:
        exec(job, names)
    except InputError as refusal:
        names["result"] = refusal
    return _size("VmHWM") - before, names.get("result")


if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    exchange.write_bytes(pickle.dumps(_measure(*pickle.loads(exchange.read_bytes()))))
