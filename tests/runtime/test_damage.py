"""A workdir is a cache: whatever is in it, and whatever has befallen it, the model is the same."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import h5py
import numpy as np
import oracle
import pytest
from numpy.testing import assert_array_equal

import pdd_stream as ps
from pdd_stream.runtime.cache import digest
from pdd_stream.search import external, quantize
from pdd_stream.tables import as_table
from pdd_stream.tables.cache import copy_table, fingerprint


def flip_a_bit(path, rng):
    data = bytearray(path.read_bytes())
    data[rng.integers(len(data))] ^= 1 << rng.integers(8)
    path.write_bytes(data)


def zero_a_page(path, rng):
    data = np.fromfile(path, np.uint8)
    data[rng.integers(len(data)) // 4096 * 4096 :][:4096] = 0
    data.tofile(path)


def cut(path, rng):
    os.truncate(path, rng.integers(path.stat().st_size))


def delete(path, rng):
    path.unlink()


def swap_with_a_neighbour(path, rng):
    others = sorted(set(path.parent.iterdir()) - {path})
    other = others[rng.integers(len(others))] if others else path
    mine, theirs = path.read_bytes(), other.read_bytes()
    path.write_bytes(theirs), other.write_bytes(mine)


DAMAGES = [flip_a_bit, zero_a_page, cut, delete, swap_with_a_neighbour]


def one_of_each_kind(workdir, rng):
    kinds = {}
    for path in sorted(workdir.rglob("*")):
        if path.is_file() and path.stat().st_size:
            kind = re.sub(r"[\da-f]{16,}|[\d.-]+", "", str(path.relative_to(workdir)))
            kinds.setdefault(kind, []).append(path)
    return [paths[rng.integers(len(paths))] for paths in kinds.values()]


def assert_same(model, other, note=""):
    assert_array_equal(model.prototypes, other.prototypes, note)
    assert_array_equal(model.rows, other.rows, note)
    assert_array_equal(model.radii, other.radii, note)
    assert model.threshold == other.threshold, note


def compressed(path, rows):
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=rows, chunks=(100, rows.shape[1]), compression="gzip")
    return path


class Stop(BaseException):
    pass


def stop_at_pruning(event):
    if event.phase == "pruning":
        raise Stop


def outcome(result):
    if isinstance(result, ps.Model):
        return result.rows, result.prototypes, result.radii, result.threshold
    return result


def damage_each_kind(job, folder, rng, expected):
    """Leave a workdir half done or finished, spoil each kind of file in each way, and go on."""
    right, work, intact = outcome(job()), folder / "work", folder / "intact"
    with suppress(Stop):  # one that is not pruned runs to its end
        job(workdir=work, progress=stop_at_pruning)
    shutil.copytree(work, intact)
    for damage in DAMAGES:
        victims = [path.relative_to(intact) for path in one_of_each_kind(intact, rng)]
        assert not [kind for kind in expected if not any(path.match(kind) for path in victims)]
        for victim in victims:
            shutil.rmtree(work)
            shutil.copytree(intact, work)
            damage(work / victim, rng)
            for found, wanted in zip(outcome(job(workdir=work)), right, strict=True):
                assert_array_equal(found, wanted, f"{damage.__name__} of {victim}")


@pytest.fixture
def everything_kept(monkeypatch):
    monkeypatch.setattr("pdd_stream.runtime.workdir.CHECKPOINT_SHARE", np.inf)
    monkeypatch.setattr(os, "fsync", lambda file: None)
    monkeypatch.setattr("pdd_stream.tables.cache.copy_table", copy_to_disk)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"k": 3, "theta": 0.9}, {"max_prototypes": 30}], ids=str)
def test_each_kind_of_file_that_condense_keeps(tmp_path, rng, anywhere, everything_kept, options):
    data = compressed(tmp_path / "rows.h5", rng.standard_normal((1500, 3)))
    kinds = ["*.part", "store-*/index", "*.checkpoint", "copy-*/index", "copy-*/values*"]
    damage_each_kind(partial(ps.condense, data, **options), tmp_path, rng, kinds)


@pytest.mark.slow
def test_each_kind_of_file_of_wide_rows(
    tmp_path, rng, tiny_partitions, everything_kept, monkeypatch
):
    monkeypatch.setattr(quantize, "MIN_ROWS", 2)
    monkeypatch.setattr(quantize, "MIN_VALUES", 0)
    monkeypatch.setattr(external, "rotated_queries_pay", lambda *_: True)
    rows = rng.standard_normal((700, 4)) @ rng.standard_normal((4, 100))
    kinds = ["*.codes", "codes-*/frame", "codes-*/index"]
    damage_each_kind(partial(ps.condense, rows, k=3, theta=20), tmp_path, rng, kinds)


@pytest.mark.slow
def test_each_kind_of_file_that_fit_keeps(tmp_path, rng, everything_kept, monkeypatch):
    monkeypatch.setattr("pdd_stream.training.sampling.MAX_SAMPLE_ROWS", 2000)
    np.save(data := tmp_path / "rows.npy", rng.standard_normal((12_000, 3)))
    job = partial(ps.fit, data, max_prototypes=40, false_alarm_rate=0.05)
    damage_each_kind(job, tmp_path, rng, ["sample.checkpoint", "rare rows.checkpoint"])


@pytest.mark.slow
def test_each_kind_of_file_that_coreset_keeps(tmp_path, rng, everything_kept):
    data = compressed(tmp_path / "rows.h5", rng.standard_normal((1500, 3)))
    kinds = ["sample.checkpoint", "coreset.checkpoint", "copy-*/values*"]
    damage_each_kind(partial(ps.coreset, data, 20), tmp_path, rng, kinds)


def copy_to_disk(table, folder, memory, to_disk):
    return copy_table(table, folder, memory, to_disk=True)


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_partition_is_rebuilt_for_another_job(tmp_path, rng, anywhere, damage):
    rows = rng.standard_normal((700, 3))
    ps.condense(rows, k=3, theta=2, workdir=tmp_path)
    damage(min(tmp_path.rglob("*.part")), rng)
    again = ps.condense(rows, k=4, theta=1, workdir=tmp_path)
    assert {"indexing the rows", "building partitions"} & set(again.stats["seconds"])
    assert_same(again, ps.condense(rows, k=4, theta=1))


def test_an_update_trusts_no_damaged_partition(tmp_path, rng, tiny_partitions):
    old, new = rng.standard_normal((2, 700, 3))
    np.save(tmp_path / "old.npy", old)
    model = ps.condense(tmp_path / "old.npy", k=3, theta=1, workdir=tmp_path)
    for path in tmp_path.rglob("*.part"):
        zero_a_page(path, rng)
    updated = ps.update(model, new, tmp_path / "old.npy", workdir=tmp_path)
    assert_same(updated, ps.update(model, new, old))
    assert_array_equal(updated.radii, oracle.kth_distances(updated.prototypes, [*old, *new], 3))


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_views_of_one_memmap_have_their_own_fingerprints(tmp_path, rng, mode):
    np.save(tmp_path / "rows.npy", rng.integers(2**20, size=(1024, 1024)).astype(np.float32))
    whole = np.load(tmp_path / "rows.npy", mmap_mode=mode)
    views = [whole, whole[:512], whole[512:], whole[1:513], whole.T, whole.reshape(512, -1)]
    views += [whole.view(np.int32), whole[::2], whole[1::2], whole[:, 1:], whole[::-1]]
    prints = [tuple(fingerprint(as_table(view))) for view in views]
    assert len(set(prints)) == len(views)
    assert prints == [tuple(fingerprint(as_table(view))) for view in views]


def test_writes_that_leave_size_and_time_alone_change_the_fingerprint(tmp_path, rng):
    path, rows = tmp_path / "rows.npy", rng.random((50_000, 4))
    np.save(path, rows)
    writable, made = np.load(path, mmap_mode="r+"), path.stat()
    writable += 1
    before = [fingerprint(as_table(data)) for data in (path, writable)]
    writable[12_345, 2] += 1
    assert fingerprint(as_table(writable)) != before[1]
    writable += 1
    assert fingerprint(as_table(path)) != before[0]
    del writable

    prints = []
    for value in (1, 2):
        rows[12_345, 2] = value
        np.save(path, rows)
        os.utime(path, ns=(made.st_atime_ns, made.st_mtime_ns))  # as cp -p does
        prints.append(fingerprint(as_table(path)))
    assert prints[0] != prints[1]


def test_a_copy_keeps_and_is_named_by_the_treatment_of_bad_rows(tmp_path):
    data = compressed(tmp_path / "rows.h5", np.vstack([np.ones((199, 2)), [[1, np.inf]]]))
    copies = [
        copy_to_disk(as_table(data, bad_rows=treatment), lambda: tmp_path, 10**8, True).read(0, 200)
        for treatment in ("skip", "keep")
    ]
    assert list(np.flatnonzero(~copies[0].usable)) == [199]
    assert copies[1].usable is None and copies[1].values[199, 1] == np.inf


def test_a_job_is_named_by_all_of_its_values():
    @dataclass
    class Job:
        scale: object

    ones, nearly = np.ones((2, 5000))
    nearly[2500] += 1e-12
    values = [ones, nearly, ones.reshape(2, -1), ones.view(np.int64), [[1], 2], [[1, 2]]]
    assert len({digest(Job({"a": [value]})) for value in values}) == len(values)
