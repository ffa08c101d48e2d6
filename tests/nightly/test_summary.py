"""A job with `model = "coreset"` counts each row once, and needs no file after merging it."""

import errno
import os
import shutil

import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
from cli.running import run
from nightly.plant import SENSORS, Plant

ROWS, SIZE = 300, 30


class Archive(Plant):
    def __init__(self, root, **keys):
        super().__init__(root, ROWS, **keys)

    def configure(self, extra="", **keys):
        super().configure(extra, **{"model": "coreset", "size": SIZE, "by": "kind"} | keys)

    def frame(self, day, fault=None):
        frame = super().frame(day, fault)
        return frame.assign(kind=np.where(frame.index % 50, "usual", "rare"))

    @property
    def summary(self):
        return pd.read_parquet(self.out / "coreset.parquet")

    def check(self, days, weight="weight"):
        """The summary has rows of these days as they were, and each kind has its full weight."""
        rows, summary = pd.concat(map(self.frame, days)), self.summary
        assert len(summary) == SIZE == len(summary.merge(rows[[*SENSORS, "kind"]]))
        assert summary.groupby("kind")[weight].sum().to_dict() == rows.kind.value_counts().to_dict()


def test_files_may_be_deleted_once_they_are_merged(tmp_path):
    job = Archive(tmp_path, keep=2)
    for day in (1, 2, 3):
        path = job.log(day)
        record = job.night()
        assert (record["status"], record["warnings"]) == ("published", []), record["log"]
        job.check(range(1, day + 1))
        path.unlink()
    assert job.night()["status"] == "unchanged"
    assert set(job.summary) == {*job.frame(1), "position", "weight"}
    assert len(list(job.out.glob("coresets/*"))) == 2


@pytest.mark.parametrize("index", ["time", "id", None])
def test_rows_that_come_again_count_once(tmp_path, index):
    job = Archive(tmp_path, index=index, exclude=[name for name in ("time", "id") if name != index])

    def deliver(name, *days, **options):
        for old in tmp_path.glob("data/*"):
            old.unlink()
        rows = pd.concat(job.frame(day).assign(id=ROWS * day + np.arange(ROWS)) for day in days)
        rows.to_parquet(tmp_path / f"data/{name}.parquet", index=False, **options)
        record = job.night()
        assert record["exit"] == 0, record["log"]

    deliver("a", 1), deliver("b", 2), deliver("same-bytes", 1)
    deliver("saved-again", 1, compression="gzip")
    job.check([1, 2])
    deliver("b", 2, 3)
    job.check([1, 2, 3])
    deliver("overlapping", *([3, 4] if index else [4]))
    job.check([1, 2, 3, 4])


def test_the_keys_for_reading_text_and_a_user_s_weights_do_not_disturb_the_merge(tmp_path):
    job = Archive(tmp_path)
    keys = {"input": "data/*.csv", "delimiter": ";", "decimal": ",", "time_format": "%d.%m.%Y %X"}
    job.configure('where = { time = { ">=" = "2024-03-02" } }', **keys)
    for day in (1, 2, 3):
        frame = job.frame(day).assign(weight=lambda rows: rows.flow.abs())
        options = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y %X"}
        frame.to_csv(tmp_path / f"data/{day}.csv", index=False, **options)
        record = job.night()
        assert record["exit"] == 0, record["log"]
    job.check([2, 3], "pdd_weight")


def test_a_share_is_of_all_the_rows_so_far(tmp_path):
    job = Archive(tmp_path, size=0.05)
    job.log(1), job.night(), job.log(2), job.night()
    job.check([1, 2])


def test_each_value_may_have_its_own_size_even_before_its_rows_come(tmp_path):
    job = Archive(tmp_path)
    job.configure("size = { usual = 20, rare = 3, new = 5 }", size=None)
    job.log(1), job.night()
    assert job.summary.kind.value_counts().to_dict() == {"usual": 20, "rare": 3}
    job.log(2, frame=job.frame(2).assign(kind="new")), job.night()
    assert job.summary.kind.value_counts().to_dict() == {"usual": 20, "rare": 3, "new": 5}
    assert job.summary.weight.sum() == 2 * ROWS


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_column_that_was_blank_may_come_to_hold_text(tmp_path, suffix):
    job = Archive(tmp_path, input=f"data/*.{suffix}")
    for day, note in enumerate([None, "worn", None], 1):
        job.log(day, frame=job.frame(day).assign(note=note), suffix=suffix)
        record = job.night()
        assert record["status"] == "published", record["log"]
    assert job.summary.weight.sum() == 3 * ROWS and "worn" in set(job.summary.note)


def test_labels_beside_a_matrix_are_carried_along(tmp_path):
    job = Archive(tmp_path, input="data/*.h5", index=None, by=None)
    for day in (1, 2, 3):
        with h5py.File(tmp_path / f"data/{day}.h5", "w") as file:
            file["X"], file["y"] = job.frame(day)[SENSORS].to_numpy(), np.full(ROWS, day)
        record = job.night()
        assert record["status"] == "published", record["log"]
    assert job.summary.weight.sum() == 3 * ROWS and set(job.summary.y) == {1, 2, 3}


@pytest.mark.parametrize("levels", [3, 20])
def test_rows_without_ids_that_are_equal_by_chance_all_count(tmp_path, levels):
    job = Archive(tmp_path, index=None, by=None, size=10)
    values = np.random.default_rng(0).integers(levels, size=(4, ROWS, len(SENSORS)))
    frames = [pd.DataFrame(day, columns=SENSORS) for day in values]
    job.log(0, frame=frames[0]), job.night()
    job.log(1, frame=frames[1]), job.log(2, frame=frames[2]), job.night()
    # Whole files are recognised even so, when they come again as one.
    job.log(3, frame=pd.concat([frames[2], frames[0], frames[3]])), job.night()
    assert job.summary.weight.sum() == 4 * ROWS


def test_a_bad_file_or_a_new_column_does_not_hold_up_the_others(tmp_path):
    job = Archive(tmp_path)
    job.log(1), job.night()
    job.log(2, cut=True), job.log(3, frame=job.frame(3).assign(speed=1.5))
    assert job.night()["status"] == "bad_file"
    job.check([1, 3])
    for day in (2, 4):
        job.log(day, frame=job.frame(day).assign(speed=1.5))
    record = job.night()
    assert record["status"] == "published", record["log"]
    job.check([1, 2, 3, 4])


def test_a_run_stopped_at_any_rename_counts_each_row_once(tmp_path, monkeypatch):
    (tmp_path / "start").mkdir()
    start, rename = Archive(tmp_path / "start", keep=1), os.replace
    first = start.log(1)
    start.night(), first.unlink(), start.log(2)

    def failing_rename(source, target):
        if next(renames) >= allowed:
            raise OSError(errno.ENOSPC, "")
        rename(source, target)

    for allowed in range(30):
        job, renames = (
            Archive(shutil.copytree(start.root, tmp_path / str(allowed))),
            iter(range(99)),
        )
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", failing_rename)
            status = run("nightly", job.config).status
        assert job.night()["exit"] == 0
        job.check([1, 2])
        if status == 0:
            break
    assert 4 < allowed < 20


def test_a_summary_is_not_overwritten_when_the_state_is_lost(tmp_path):
    job = Archive(tmp_path)
    job.log(1), job.night(), job.log(2)
    (job.out / "state.json").unlink()
    assert "restore" in job.night()["message"]
    job.check([1])


@pytest.mark.parametrize("model", ["coreset", "fit", "condense"])
def test_an_input_may_be_a_url(tmp_path, model):
    bucket, store = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    keys = {} if model == "coreset" else {"size": None, "by": None, "exclude": "kind"}
    job = Archive(tmp_path, model=model, input=f"{bucket}/*.parquet", **keys)
    for day in (1, 2):
        store.pipe(f"{bucket}/{day}.parquet", job.frame(day, [7] * (day - 1)).to_parquet())
        record = job.night()
        assert record["status"] == "published", record["log"]
        assert [file["path"] for file in record["new_files"]] == [f"{bucket}/{day}.parquet"]
    assert job.night()["status"] == "unchanged"
    store.rm(bucket, recursive=True)
    if model == "coreset":
        assert job.summary.weight.sum() == 2 * ROWS
    else:
        assert 7 in list(pd.read_csv(record["alarm_list"]).row)
