"""The cache gives back exactly what it was given, or nothing."""

import os
import pickle
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pdd_stream as ps
from pdd_stream.runtime.cache import ArrayCache
from pdd_stream.runtime.parallel import Threads

PADDED = np.dtype([("flag", "?"), ("point", "f8", (2,))], align=True)
ARRAYS = {
    "scalar": np.array(2.5),
    "empty": np.empty((0, 3), np.float32),
    "columns": np.asfortranarray(np.arange(6).reshape(2, 3)),
    "strided": np.arange(10)[::3],
    "text": np.array(["pump", "é"]),
    "times": np.array(["2026-01-01"], "M8[s]"),
    "records": np.array([(True, (1, 2)), (False, (3, 4))], PADDED),
}


@pytest.fixture
def cache(tmp_path):
    return ArrayCache(tmp_path)


def test_arrays_come_back_as_they_were(cache):
    file = pickle.loads(pickle.dumps(cache.save("a", ARRAYS, {"scale": 0.1})))
    assert cache.open("a").metadata == {"scale": 0.1}
    for found, writeable in ((cache.load("a"), True), (file.map(), False)):
        assert list(found) == list(ARRAYS)
        for name, array in ARRAYS.items():
            assert_array_equal(found[name], array, strict=True)
            assert found[name].flags.writeable == writeable
        assert np.isfortran(found["columns"])


def test_any_changed_or_missing_byte_is_noticed(cache):
    cache.save("a", {"rows": np.arange(3)})
    path = cache.folder / "a"
    whole = path.read_bytes()
    for place, byte in enumerate(whole):
        for damaged in (whole[:place], whole[:place] + bytes([byte ^ 1]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            assert cache.load("a") is None


def test_a_file_under_another_name_is_not_used(cache):
    shutil.copy(cache.save("a", ARRAYS).path, cache.folder / "b")
    assert cache.load("b") is None


def test_a_file_that_is_cut_short_later_is_an_error(cache):
    file = cache.save("a", {"rows": np.arange(3)})
    os.truncate(file.path, 8)
    for read in (file.map, file.load, file.read):
        with pytest.raises(ps.InputError, match="cut short"):
            read()


def test_rows_are_appended_and_read_by_range(cache, rng):
    rows = rng.random((9, 2))
    with cache.writer("a") as writer:
        writer.add("rows", rows[:2])
        writer.append(rows[2:])
        writer.finish()
        assert cache.open("a") is None
    assert_array_equal(cache.open("a").read(1, 5), rows[1:5])


def test_tasks_fill_a_reserved_file(cache, rng):
    rows, file = rng.random((12, 2)), cache.reserve("a", float, (12, 2))
    Threads(2).map(lambda start: file.write(start, rows[start : start + 3]), [9, 0, 6, 3])
    assert_array_equal(cache.open("a", verify=False).read(), rows)


def test_a_set_of_files_is_reopened_whole_or_not_at_all(cache):
    files = [cache.save(name, {"rows": np.arange(3)}) for name in "ba"]
    assert cache.reopen() is None
    cache.commit(files, [1, 2])
    found, metadata = cache.reopen()
    assert ([file.path for file in found], metadata) == ([file.path for file in files], [1, 2])
    cache.save("a", {"rows": np.arange(4)})
    assert cache.reopen() is None
