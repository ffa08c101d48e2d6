"""Promise 6: a run that is cut short anywhere resumes to the identical model."""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pdd_stream as ps
from pdd_stream.runtime import workdir as workdirs


class Cut(BaseException):
    pass


def write(path, rows):
    with h5py.File(path, "w") as file:
        file["X"] = rows
    return path


def assert_same(model, other):
    assert_array_equal(model.rows, other.rows)
    assert_array_equal(model.radii, other.radii)


@pytest.fixture
def data(tmp_path, rng):
    return write(tmp_path / "data.h5", rng.standard_normal((2000, 3)).astype(np.float32))


@pytest.mark.parametrize(
    "options",
    [
        {"k": 3, "theta": 0.4, "rho": 0.9},
        {"k": 60, "theta": 1.0},
        {"k": 3, "theta": 3.0, "method": "cpdd", "eta": 0.9},
    ],
    ids=["regions", "counting", "cpdd"],
)
@pytest.mark.slow
def test_cut_short_again_and_again(data, tmp_path, options, anywhere, monkeypatch):
    monkeypatch.setattr(workdirs, "CHECKPOINT_SHARE", np.inf)
    monkeypatch.setattr(os, "fsync", lambda file: None)
    whole, cuts = ps.condense(data, **options), Counter()

    def cut_ever_later(event):
        seen[event.phase] += 1
        if cuts[event.phase] < 4 and seen[event.phase] == 2 + cuts[event.phase]:
            cuts[event.phase] += 1
            raise Cut

    while True:
        seen = Counter()
        try:
            model = ps.condense(data, workdir=tmp_path, progress=cut_ever_later, **options)
            break
        except Cut:
            continue
    assert cuts["choosing prototypes"] and cuts["pruning"]
    assert_same(model, whole)
    # The last run found the choosing done.
    assert not seen["choosing prototypes"]


# Each run is forked from one process, which saves loading the library again and again.
KILLED = """
import os, signal, sys
import pdd_stream as ps

def kill(event):
    if event.phase == phase and event.done:
        os.kill(os.getpid(), signal.SIGKILL)

data, workdir, *phases = sys.argv[1:]
ps.condense([[0.0]], k=1, theta=1, threads=1)
for phase in phases:
    if (child := os.fork()) == 0:
        ps.condense(data, k=4, theta=0.1, memory="8MB", workdir=workdir, progress=kill)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL, phase
"""
PHASES = [
    "checking the rows",
    "regrouping the rows",
    "building partitions",
    "choosing prototypes",
    "covering region by region",
    "pruning",
]


@pytest.mark.slow
def test_killed_in_each_phase(tmp_path, rng):
    data = write(tmp_path / "data.h5", rng.standard_normal((150_000, 3)).astype(np.float32))
    options = {"k": 4, "theta": 0.1, "memory": "8MB"}
    whole = ps.condense(data, **options)
    subprocess.run([sys.executable, "-c", KILLED, data, tmp_path, *PHASES], check=True)
    resumed = ps.condense(data, workdir=tmp_path, **options)
    assert_same(resumed, whole)
    assert resumed.stats["bytes_read"] < whole.stats["bytes_read"] / 2


FULL_DISK = """
import resource, sys
import pdd_stream as ps

ps.condense(sys.argv[1], k=4, theta=0.5, memory="8MB")  # any compiling writes files too
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
try:
    ps.condense(sys.argv[1], k=4, theta=0.5, memory="8MB", workdir=sys.argv[2])
except OSError:
    sys.exit(7)
"""


@pytest.mark.slow
def test_a_failed_write_is_an_error_and_the_run_resumes(tmp_path, rng):
    data = write(tmp_path / "data.h5", rng.standard_normal((50_000, 3)))
    assert subprocess.run([sys.executable, "-c", FULL_DISK, data, tmp_path]).returncode == 7
    options = {"k": 4, "theta": 0.5, "memory": "8MB"}
    assert_same(ps.condense(data, workdir=tmp_path, **options), ps.condense(data, **options))


def test_a_kept_store_serves_another_k_and_theta(data, tmp_path, anywhere):
    ps.condense(data, k=3, theta=0.9, workdir=tmp_path)
    again = ps.condense(data, k=8, theta=1.2, workdir=tmp_path)
    assert not {"indexing the rows", "building partitions"} & set(again.stats["seconds"])
    assert_same(again, ps.condense(data, k=8, theta=1.2))


def test_a_changed_input_is_not_answered_from_the_workdir(data, tmp_path, rng, anywhere):
    ps.condense(data, k=3, theta=0.9, workdir=tmp_path)
    write(data, rng.standard_normal((2000, 3)).astype(np.float32))
    assert_same(
        ps.condense(data, k=3, theta=0.9, workdir=tmp_path), ps.condense(data, k=3, theta=0.9)
    )


def test_a_damaged_store_is_rebuilt(data, tmp_path, tiny_partitions):
    ps.condense(data, k=3, theta=0.9, workdir=tmp_path)
    next(tmp_path.rglob("*.part")).write_bytes(b"")
    assert_same(
        ps.condense(data, k=4, theta=0.9, workdir=tmp_path), ps.condense(data, k=4, theta=0.9)
    )


def test_an_input_that_changes_during_the_run_is_an_error(data, anywhere):
    def touch(event):
        if event.phase == "pruning":
            os.utime(data, (0, 0))

    with pytest.raises(ps.InputError, match="changed while"):
        ps.condense(data, k=3, theta=0.9, progress=touch)


def test_two_runs_cannot_share_a_workdir(data, tmp_path):
    def start_another(event):
        ps.condense(data, k=3, theta=0.9, workdir=tmp_path)

    with pytest.raises(ps.InputError, match="in use by another run"):
        ps.condense(data, k=3, theta=0.9, workdir=tmp_path, progress=start_another)


def test_scratch_is_removed_with_that_of_killed_runs(data, tmp_path, tiny_partitions, monkeypatch):
    scratch = tmp_path / "scratch"
    orphan = scratch / f"{workdirs.TEMPORARY_PREFIX}old" / "lock"
    orphan.parent.mkdir(parents=True)
    orphan.touch()
    os.utime(orphan, (0, 0))
    monkeypatch.setattr(workdirs, "_folder_on_disk", lambda: str(scratch))
    assert ps.condense(data, k=3, theta=0.9).stats["partitions"] > 1
    assert not list(scratch.iterdir())


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a folder in RAM")
def test_scratch_does_not_default_to_ram(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    workdir = workdirs.Workdir(None)
    try:
        assert not workdir.root.is_relative_to("/dev/shm")
    finally:
        workdir.close()


def test_damaged_checkpoints_are_ignored(data, tmp_path):
    first = ps.condense(data, k=3, theta=0.9, workdir=tmp_path)
    checkpoints = list(tmp_path.rglob("*.checkpoint"))
    assert checkpoints
    for number, path in enumerate(checkpoints):
        os.truncate(path, number * 100)
    assert_same(ps.condense(data, k=3, theta=0.9, workdir=tmp_path), first)


def test_a_workdir_keeps_only_the_last_copy_of_its_input(tmp_path, rng):
    for rows in rng.standard_normal((3, 70_000, 2)):
        ps.condense(iter([rows]), k=3, theta=3, memory="8MB", workdir=tmp_path)
    assert len(list(tmp_path.rglob("values-*"))) == 1
