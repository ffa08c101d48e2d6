"""The one way that tests measure memory: by what a job adds to its own process's resident size.

Each job's process is forked from a server that has only loaded the library, which saves every
test a second or two. The server runs no test's code, so no job inherits anything from another.
"""

import atexit
import ctypes
import functools
import mmap
import os
import pickle
import re
import subprocess
import sys
import tempfile
import traceback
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
        server = _start_server()
        print(exchange, os.getcwd(), sep="\n", file=server.stdin, flush=True)
        status = server.stdout.readline().strip()
        assert status == "0", f"the job's process ended with status {status}; see its stderr"
        added, result = pickle.loads(exchange.read_bytes())
    print(f"added {added / 1e6:.1f} MB of {memory / 1e6:g}")
    assert added <= memory, f"the job added {added / 1e6:.1f} MB, on a budget of {memory / 1e6:g}"
    if isinstance(result, Exception) and not may_refuse:
        raise result
    return result


@functools.cache
def _start_server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, __file__], **pipes)
    atexit.register(server.communicate)
    return server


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


def _list_resident_file_pages():
    """The addresses of the pages of libraries and other files that this process has touched."""
    addresses = []
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for line in Path("/proc/self/maps").read_text().splitlines():
            if mapping := re.match(r"(\w+)-(\w+) r.* /", line):
                pages = range(int(mapping[1], 16), int(mapping[2], 16), mmap.PAGESIZE)
                pagemap.seek(8 * (pages.start // mmap.PAGESIZE))
                entries = memoryview(pagemap.read(8 * len(pages))).cast("Q")
                addresses += [
                    page for page, entry in zip(pages, entries, strict=True) if entry >> 63
                ]
    return addresses


def _run_job(exchange, folder, file_pages):
    # A fork leaves these behind, and the job would be charged for code that was already loaded.
    for address in file_pages:
        ctypes.string_at(address, 1)
    os.chdir(folder)
    exchange.write_bytes(pickle.dumps(_measure(*pickle.loads(exchange.read_bytes()))))


def _serve():
    """Read a job's file and folder from two lines, and answer with its process's exit status."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Optional packages are left out, because some budgets must pay for importing them.
    names = {}
    exec(PREAMBLE, names)
    exec("ps.fit, ps.coreset, ps.condense(np.eye(3), k=1, theta=1, threads=1)", names)
    file_pages = _list_resident_file_pages()
    while exchange := sys.stdin.readline().rstrip("\n"):
        folder = sys.stdin.readline().rstrip("\n")
        if (child := os.fork()) == 0:
            try:
                _run_job(Path(exchange), folder, file_pages)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
