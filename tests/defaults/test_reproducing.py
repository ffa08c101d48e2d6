"""Promises 4 and 6 for calls without theta."""

import os
from collections import Counter

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pdd_stream as ps
from pdd_stream.model.fitted import as_fitted

OPTIONS = [
    {"scale": "standard"},
    {"scale": "robust", "calibration": "blocks", "max_prototypes": 60},
]


class Cut(BaseException):
    pass


def assert_same(model, other):
    for name in ("rows", "radii", "held_out", "theta", "threshold"):
        assert_array_equal(getattr(model, name), getattr(other, name))
    assert_array_equal(as_fitted(model).calibration.scores, as_fitted(other).calibration.scores)


@pytest.fixture
def rows(rng):
    return rng.binomial(40, 0.5, (1500, 3)).astype(np.int16)


@pytest.mark.parametrize("options", OPTIONS)
def test_threads_files_and_dtype_change_nothing(rows, options, tmp_path, anywhere):
    for number, shard in enumerate(np.split(rows, [100, 100, 977])):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["X"] = shard.astype(">f8")
    first = ps.condense(rows, threads=1, **options)
    assert_same(ps.condense(str(tmp_path / "*.h5"), threads=8, **options), first)
    assert_same(ps.condense(iter(np.array_split(rows.astype("f4"), 7)), **options), first)
    assert not np.array_equal(ps.condense(rows, seed=1, **options).held_out, first.held_out)


@pytest.mark.parametrize("options", OPTIONS)
def test_resuming_in_every_phase(rows, options, tmp_path, anywhere, monkeypatch):
    monkeypatch.setattr("pdd_stream.runtime.workdir.CHECKPOINT_SHARE", np.inf)
    monkeypatch.setattr(os, "fsync", lambda file: None)
    cuts, model = Counter(), None

    def cut_thrice(event):
        seen[event.phase] += 1
        if cuts[event.phase] < 3 and seen[event.phase] == 1 + 3 * cuts[event.phase]:
            cuts[event.phase] += 1
            raise Cut

    while model is None:
        seen = Counter()
        try:
            model = ps.condense(rows, workdir=tmp_path, progress=cut_thrice, **options)
        except Cut:
            continue
    assert cuts["choosing theta"] and cuts["choosing prototypes"] and cuts["calibrating"]
    assert not {"sampling the rows", "choosing theta", "choosing prototypes"} & set(seen)
    assert_same(model, ps.condense(rows, **options))


def test_a_workdir_never_answers_for_other_options(rows, tmp_path):
    options = {}
    for change in (
        {},
        {"false_alarm_rate": 0.1},
        {"calibration": "blocks"},
        {"scale": "minmax"},
        {"max_prototypes": 30},
        {"calibration": rows[:200] + 1},
        {"calibration": rows[:200] + 2},
        {"k": 9},
        {"metric": "manhattan"},
        {"seed": 1},
    ):
        options |= change
        assert_same(ps.condense(rows, workdir=tmp_path, **options), ps.condense(rows, **options))
