"""Outputs replace what was there faithfully, and faults of files and disks are one clear error."""

import errno
import os
import pickle
import stat
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from cli.running import run
from numpy.testing import assert_array_equal

import pdd_stream as ps
from pdd_stream.runtime.files import atomic_path
from pdd_stream.tables import as_table

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs modes, links and flock")


def write(path, text):
    with atomic_path(path) as partial:
        partial.write_text(text)
        return stat.S_IMODE(partial.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_an_output_keeps_its_mode_and_is_private_meanwhile(tmp_path, mode):
    write(path := tmp_path / "out", "old")
    path.chmod(mode)
    assert write(path, "new") == 0o600
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)


def test_an_output_is_written_through_its_link(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (link := tmp_path / "link").symlink_to("elsewhere/real")
    for text in ("while the link dangles", "and once it does not"):
        write(link, text)
        assert link.is_symlink() and (tmp_path / "elsewhere" / "real").read_text() == text
    with pytest.raises(ps.InputError, match="also an input"):
        atomic_path(link, [tmp_path / "elsewhere" / "real"]).__enter__()


def test_an_output_may_have_the_longest_name(tmp_path):
    write(path := tmp_path / ("é" * 127), "text")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "url", ["memory://bucket/a", Path("s3://bucket/a"), "file:///a", "simplecache::gs://bucket/a"]
)
def test_a_url_is_no_local_path(tmp_path, monkeypatch, rng, url):
    monkeypatch.chdir(tmp_path)
    rows = rng.random((300, 2))
    with pytest.raises(ps.InputError, match=r"workdir .* is a URL"):
        ps.condense(rows, k=3, theta=1, workdir=url)
    assert not os.listdir()


def test_a_colon_alone_makes_no_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(Path("run:12.h5"), "text")
    assert os.listdir() == ["run:12.h5"]


WRITER = """
import sys
from pdd_stream.runtime.files import atomic_path
with atomic_path(sys.argv[1]) as partial:
    partial.write_text("half")
    print(partial, flush=True)
    input()
"""


def test_an_unfinished_file_is_removed_once_its_writer_is_dead(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path / "monday"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        partial = writer.stdout.readline().strip()
        write(tmp_path / "monday", "whole")
        assert os.path.exists(partial)
        writer.kill()
    write(tmp_path / "tuesday", "whole")
    assert sorted(os.listdir(tmp_path)) == ["monday", "tuesday"]


def test_an_unfinished_file_from_another_machine_is_removed_once_it_is_old(tmp_path):
    fresh, old = (f".out.00000000-999999999-0000000{last}.partial" for last in "01")
    for name in (fresh, old, ".mine.partial"):
        (tmp_path / name).touch()
    for name in (old, ".mine.partial"):
        os.utime(tmp_path / name, (0, 0))
    write(tmp_path / "out", "whole")
    assert sorted(os.listdir(tmp_path)) == [".mine.partial", fresh, "out"]


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(tmp_path, rng, tiny_partitions, monkeypatch, number):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", refuse)
    np.save(data := tmp_path / "rows.npy", rng.random((700, 2)))
    assert ps.condense(data, k=3, theta=1).stats["partitions"] > 1
    with pytest.raises(ps.InputError, match="has no locks"):
        ps.condense(data, k=3, theta=1, workdir=tmp_path)
    (tmp_path / "jobs.toml").write_text('[jobs.a]\ninput = "*.npy"\noutput = "out"')
    done = run("nightly", tmp_path / "jobs.toml", "--json")
    assert done.status == 2 and "has no locks" in done.json["jobs"][0]["message"]


@pytest.mark.parametrize("kind", ["npy", "h5", "r", "r+", "c"])
def test_an_input_that_is_cut_short_under_a_reader(tmp_path, rng, kind):
    rows, path = rng.random((100_000, 4)), tmp_path / ("rows.h5" if kind == "h5" else "rows.npy")
    if kind == "h5":
        with h5py.File(path, "w") as file:
            file["X"] = rows
    else:
        np.save(path, rows)
    table = ps.open_table(path if kind in ("npy", "h5") else np.load(path, mmap_mode=kind))
    chunks = table.iter_chunks(50_000)
    first = next(chunks)
    os.truncate(path, 0)
    assert_array_equal(first, rows[:50_000])
    with pytest.raises(ps.InputError, match=r"rows\.\w+ changed while"):
        next(chunks)


@pytest.mark.parametrize("mode", ["r+", "c"])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-3], np.s_[7:, 1::2]], ids=str)
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_memmap_is_read_with_its_changes_and_keeps_them(tmp_path, rng, mode, view, order):
    rows = np.asarray(rng.random((60_000, 8)), order=order)
    np.save(tmp_path / "rows.npy", rows)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode=mode)
    mapped[::1000] = rows[::1000] = -1
    table, some = ps.open_table(mapped[view]), np.array([0, 5, 6, 19_000])
    for reader in (table, pickle.loads(pickle.dumps(table))):
        assert_array_equal(np.concatenate(list(reader.iter_chunks(25_000))), rows[view])
        assert_array_equal(as_table(reader).gather(some).values, rows[view][some])
    assert_array_equal(mapped, rows)
