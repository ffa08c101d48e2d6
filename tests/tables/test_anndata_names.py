"""The names of an AnnData file's features, however its index of variables is stored."""

import h5py
import numpy as np

import pdd_stream as ps


def test_a_categorical_index_gives_its_categories_and_not_its_codes(tmp_path):
    with h5py.File(tmp_path / "cells.h5ad", "w") as file:
        file["X"] = np.ones((5, 2))
        file.create_group("var").attrs["_index"] = "gene"
        file.create_group("var/gene").attrs["encoding-type"] = "categorical"
        file["var/gene/codes"] = np.array([1, 0], np.int8)
        file["var/gene/categories"] = np.array(["ACTB", "TP53"], "S")
    assert ps.open_table(tmp_path / "cells.h5ad", dataset="X").feature_names == ["TP53", "ACTB"]
