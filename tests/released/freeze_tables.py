"""Pickle NNDD over tables that it does not copy, so that the pickles describe those tables.

Run it with the release installed: python freeze_tables.py FOLDER. The folder's path is left out of
the pickles, and `thawed` puts in that of a copy.
"""

import os
import pickle
import sys
import warnings
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pandas as pd
import scipy.sparse

import pdd_stream as ps
from pdd_stream.estimators import NNDD

ROWS = np.random.default_rng(0).normal(size=(40, 3)).round(2)
PROBE = 2 * np.random.default_rng(1).normal(size=(10, 3))
NAMES = ("csv", "parquet", "hdf5", "npy", "array", "sparse")


def backdate(folder):
    for path in folder.glob("rows.*"):
        os.utime(path, (86400, 86400))


def thawed(folder, name):
    class Reader(pickle.Unpickler):
        def persistent_load(self, name):
            return str(folder / name)

    backdate(folder)
    with open(folder / f"{name}.pickle", "rb") as file:
        return Reader(file).load()


def freeze(folder):
    class Writer(pickle.Pickler):
        def persistent_id(self, one):
            return Path(one).name if isinstance(one, str) and str(folder) in one else None

    frame = pd.DataFrame(ROWS, columns=list("abc")).assign(id=range(40), state=["on", "off"] * 20)
    # A later version takes this column for row numbers, and `site` for a category.
    frame.rename(columns={"c": "Unnamed: 0"}).to_csv(folder / "rows.csv", index=False)
    frame.assign(c=pd.Categorical([1, 2] * 20)).rename(columns={"c": "site"}).to_parquet(
        folder / "rows.parquet"
    )
    with h5py.File(folder / "rows.h5", "w") as file:
        file.create_dataset("X", data=ROWS, chunks=(8, 3))
        file["y"] = np.arange(40) % 3
    np.save(folder / "rows.npy", ROWS)
    backdate(folder)
    tables = (
        ps.open_table(folder / "rows.csv", index="id", where={"state": "on"}),
        ps.open_table(folder / "rows.parquet", index="id", missing="skip"),
        ps.open_table(folder / "rows.h5", where={"y": [0, 1]}),
        ps.open_table(folder / "rows.npy", columns=[2, 0, 1]),
        ps.open_table(ROWS, where=ROWS[:, 0] > 0),
        ps.open_table(scipy.sparse.csr_matrix(ROWS)),
    )
    expected = {}
    for name, table in zip(NAMES, tables, strict=True):
        with mock.patch("pdd_stream.estimators.training.Training.size", return_value=10**12):
            estimator = NNDD(k=2, theta=1.0).fit(table)
        expected[name] = estimator.score_samples(PROBE)
        with open(folder / f"{name}.pickle", "wb") as file:
            Writer(file).dump(estimator)
    np.savez(folder / "expected.npz", **expected)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with warnings.catch_warnings(action="ignore"):
        freeze(Path(sys.argv[1]).resolve())
