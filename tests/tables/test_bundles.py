"""MATLAB v5, .npz, safetensors and Excel."""

import json
import pickle
from datetime import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import scipy.io
import scipy.sparse
from safetensors.numpy import save_file
from saving import read, values_of

import pdd_stream as ps
from pdd_stream.tables import as_table
from pdd_stream.tables.description import describe

X = np.random.default_rng(0).normal(size=(3000, 4))
Y = np.arange(3000) % 2
WRITERS = {
    "a.mat": lambda path: scipy.io.savemat(path, {"X": X, "y": Y, "by": "rig", "rate": 50}),
    "packed.mat": lambda path: scipy.io.savemat(
        path, {"X": scipy.sparse.csc_matrix(X), "y": Y[:, None]}, do_compression=True
    ),
    "a.npz": lambda path: np.savez(path, X=np.asfortranarray(X), y=Y, rate=50),
    "packed.npz": lambda path: np.savez_compressed(path, X=X, y=Y),
    "a.safetensors": lambda path: save_file({"X": X, "y": Y}, path, metadata={"by": "rig"}),
}


@pytest.fixture(params=WRITERS)
def path(request, tmp_path):
    WRITERS[request.param](tmp_path / request.param)
    return tmp_path / request.param


def test_the_matrix_is_read_with_the_labels_beside_it(path):
    table = pickle.loads(pickle.dumps(ps.open_table(path, where={"y": 0})))
    values, usable, _ = read(table, 1000)
    assert (values == X).all() and (usable == (Y == 0)).all()
    assert [3000, 4] in [entry["shape"] for entry in describe(path)["contents"]]


def test_what_does_not_fit_the_budget_is_refused_unread(path):
    if path.suffix == ".safetensors":  # which is streamed
        assert len(list(as_table(path).blocks(1000, X.nbytes))) == 3
        return
    with pytest.raises(ps.InputError, match=r"budget .* too small"):
        as_table(path).blocks(10, X.nbytes)


def test_a_file_cut_short_is_refused(path):
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ps.InputError, match=path.name):
        values_of(ps.open_table(path))


def test_bfloat16_is_widened(tmp_path):
    tensor = {"shape": [2, 2], "dtype": "BF16", "data_offsets": [0, 8]}
    header = json.dumps({"emb": tensor}).encode()
    cells = np.array([0x3F80, 0xC000, 0x3E20, 0], "<u2").tobytes()
    (tmp_path / "a").write_bytes(len(header).to_bytes(8, "little") + header + cells)
    assert values_of(ps.open_table(tmp_path / "a")).tolist() == [[1, -2], [0.15625, 0]]


@pytest.mark.parametrize("write_only", [False, True])
def test_a_sheet_is_read_as_its_csv_would_be(tmp_path, write_only):
    book, times = openpyxl.Workbook(write_only), [datetime(2024, 1, 2, 3), datetime(2024, 1, 3)]
    sheet = book.create_sheet("log")
    for row in (["Boiler 3"], [], ["time", "id", "a", "b"], [times[0], "007", 0.1, True]):
        sheet.append(row)
    sheet.append([times[1], "a,\nb", 1e-7])
    book.create_sheet("other").append([1, 2])
    book.save(path := tmp_path / "a.xlsx")
    with pytest.warns(ps.DataWarning, match="first sheet .* 'log', 'other'"):
        values, _, index = read(ps.open_table(path, index="time", exclude="id", missing="skip"))
    np.testing.assert_array_equal(values, [[0.1, 1], [1e-7, np.nan]])
    assert index.tolist() == times
    table = ps.open_table(path, dataset="log", index="id", columns="a")
    assert read(table)[2].tolist() == ["007", "a,\nb"]


def test_the_parts_of_a_sparse_matrix_are_not_taken_for_columns(tmp_path):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_matrix(X))
    with pytest.raises(ps.InputError, match="load_npz"):
        ps.open_table(tmp_path / "a.npz")


def test_a_matlab_matrix_is_read_beside_an_object(tmp_path):
    def element(kind, data):
        return np.uint32([kind, len(data)]).tobytes() + data + bytes(-len(data) % 8)

    def numbers(kind, *values):
        return element(kind, np.uint32(values).tobytes())

    # This is how MATLAB stores a string, a datetime or a table.
    handle = numbers(6, 13, 0) + numbers(5, 6, 1) + element(1, b"")
    handle += numbers(6, 0xDD000000, 2, 1, 1, 1, 1)
    names = b"".join(element(1, name) for name in (b"note", b"MCOS", b"string"))
    scipy.io.savemat(path := tmp_path / "a.mat", {"X": X})
    plain = path.read_bytes()
    string = element(14, numbers(6, 17, 0) + names + element(14, handle))
    path.write_bytes(plain[:128] + string + plain[128:] + string)
    assert (values_of(ps.open_table(path), 1000) == X).all()


def test_the_workspace_of_matlab_functions_is_not_a_table():
    path = Path(scipy.io.__file__).parent / "matlab/tests/data/some_functions.mat"
    if not path.exists():
        pytest.skip("SciPy was installed without its tests")
    assert ps.open_table(path).feature_names == ["a", "b", "c"]
