"""Score files, read back by other libraries and compared with brute force."""

import csv
import errno
import io
import resource
from contextlib import contextmanager

import h5py
import numpy as np
import oracle
import pandas as pd
import pytest
from model.handmade import model_of, write_table

import pdd_stream as ps
from pdd_stream import results, write_scores
from pdd_stream.model import Calibration
from pdd_stream.tables.values import unescape_formulas

FORMATS = ["h5", "csv", "parquet"]


def read_back(path):
    if path.suffix == ".csv":
        return pd.read_csv(path, float_precision="round_trip")
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    with h5py.File(path) as file:
        return pd.DataFrame({name: file[name][:] for name in file})


def line_model(**fields):
    """Accepts a single column within 1 of 0."""
    return model_of([[0.0]], [0.0], 1.0, **fields)


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_input_row_gets_its_score_label_and_p_value(tmp_path, rng, suffix, monkeypatch):
    monkeypatch.setattr(results, "BATCH_BYTES", 20_000)
    prototypes, radii, held = rng.normal(size=(9, 3)), rng.random(9), 3 * rng.random(199)
    model = model_of(prototypes, radii, 1.0, calibration=Calibration(held, 0.3, "random"))
    rows = rng.normal(size=(700, 3))
    expected = oracle.scores(rows, prototypes, radii)
    rows[[0, 350, 699], 1] = expected[[0, 350, 699]] = np.nan
    table = ps.open_table([rows[:301], rows[301:]], missing="skip")

    tally = write_scores(model, table, path := tmp_path / f"out.{suffix}")

    found = read_back(path)
    label = np.where(np.isnan(expected), 0, np.where(expected <= model.threshold, 1, -1))
    p_value = (1 + (held >= expected[:, None]).sum(axis=1)) / 200
    np.testing.assert_array_equal(found.score, expected)
    np.testing.assert_array_equal(found.label, label)
    np.testing.assert_array_equal(found.p_value, np.where(label, p_value, np.nan))
    nearest = (oracle.distances(np.nan_to_num(rows), prototypes) + radii).argmin(axis=1)
    np.testing.assert_array_equal(found.prototype, np.where(label, nearest, -1))
    assert (tally.rows, tally.skipped, tally.alarms) == (700, 3, (label < 0).sum())
    if suffix != "h5":
        assert list(found.position) == list(range(700))
        gaps = (rows - prototypes[nearest])[label < 0]
        worst = np.abs(gaps).argmax(axis=1)
        assert list(found.reason_1[label < 0]) == [f"column {column}" for column in worst]
        assert list(found.difference_1[label < 0]) == list(gaps[np.arange(len(gaps)), worst])
        assert found.reason_1[label >= 0].isna().all()


def test_a_run_survives_more_skipped_rows_than_memory_holds(tmp_path):
    gap = [np.full((100_000, 1), np.nan)] * 4
    table = ps.open_table(iter([np.full((2, 1), 5.0), *gap, np.full((1, 1), 5.0)]), missing="skip")
    write_scores(line_model(), table, tmp_path / "out.h5", min_run=3)
    assert list(np.flatnonzero(read_back(tmp_path / "out.h5").alarm)) == [0, 1, 400_002]
    assert [path.name for path in tmp_path.iterdir()] == ["out.h5"]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("rows", [0, 5])
def test_a_file_with_no_alarm_still_has_its_columns(tmp_path, suffix, rows):
    path = tmp_path / f"out.{suffix}"
    write_scores(line_model(), np.zeros((rows, 1)), path, only_rejected=True)
    found = read_back(path)
    assert len(found) == 0
    assert {"position", "score", "label"} <= set(found)
    assert "p_value" not in found


@pytest.mark.parametrize("suffix", FORMATS)
def test_an_empty_model_rejects_every_row(tmp_path, suffix):
    model = model_of(np.empty((0, 2)), [], 1.0)
    write_scores(model, np.zeros((3, 2)), path := tmp_path / f"out.{suffix}")
    assert read_back(path)[["score", "label"]].to_numpy().tolist() == [[np.inf, -1]] * 3


def test_rows_are_located_in_their_files(tmp_path):
    parts = {"a.h5": [0, 5, 0], "empty.h5": [], "b.h5": [5, 0, 0, 5]}
    paths = [write_table(tmp_path / n, np.reshape(v, (-1, 1)) * 1.0) for n, v in parts.items()]
    write_scores(line_model(), paths, tmp_path / "out.csv", only_rejected=True, locate=True)
    found = read_back(tmp_path / "out.csv")[["position", "file", "row"]].to_numpy().tolist()
    assert found == [[1, str(paths[0]), 1], [3, str(paths[2]), 0], [6, str(paths[2]), 3]]


def indexed(*indexes, name="id"):
    frames = [pd.DataFrame({name: index, "x": 5.0}) for index in indexes]
    return ps.open_table(frames, index=name)


def test_times_in_different_units_are_all_kept_exactly(tmp_path):
    seconds = np.array(["2024-03-01T10:00:00"], "M8[s]")
    finer = np.array(["2024-03-02T10:00:00.123456789"], "M8[ns]")
    expected = np.concatenate([seconds, finer])
    for suffix in FORMATS:
        write_scores(line_model(), indexed(seconds, finer), tmp_path / f"out.{suffix}")
    assert list(read_back(tmp_path / "out.parquet").id) == list(expected)
    assert list(pd.to_datetime(read_back(tmp_path / "out.csv").id)) == list(expected)
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["index"].attrs["name"] == "id"
        assert list(file["index"][:].view(file["index"].attrs["dtype"].decode())) == list(expected)


@pytest.mark.parametrize("suffix", FORMATS)
def test_ids_that_are_numbers_in_one_file_and_text_in_another_become_text(tmp_path, suffix):
    write_scores(line_model(), indexed([7, 8], ["é9"]), path := tmp_path / f"out.{suffix}")
    found = read_back(path)
    ids = [text.decode() for text in found["index"]] if suffix == "h5" else list(found.id)
    assert ids == ["7", "8", "é9"]


def test_a_missing_id_is_an_empty_cell(tmp_path):
    (tmp_path / "in.csv").write_text("id,x\n1,5\n,6\n3,7\n")
    write_scores(line_model(), ps.open_table(tmp_path / "in.csv", index="id"), tmp_path / "o.csv")
    with open(tmp_path / "o.csv", newline="") as file:
        assert [row["id"] for row in csv.DictReader(file)] == ["1", "", "3"]


def test_an_index_named_like_a_result_hides_neither(tmp_path):
    write_scores(line_model(), indexed(["a"], name="label"), tmp_path / "out.csv")
    assert read_back(tmp_path / "out.csv").loc[0, ["index_label", "label"]].tolist() == ["a", -1]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_text_in_a_csv_file_is_never_a_formula(tmp_path, separator):
    ids = ["=1+1", "+A1", "-A1", "@SUM(1)", " =1", "\t=1", "\r=1", "a;=1", 'a;"=1', "a\n=1", "-1+1"]
    frame = pd.DataFrame({"=id": [*ids, 'a",=1', "-5", "pump-7"], "@x": -5.0})
    model = line_model(feature_names=["@x"])
    write_scores(model, ps.open_table(frame, index="=id"), tmp_path / "out.csv")
    with open(tmp_path / "out.csv", newline="") as file:
        rows = list(csv.reader(file, delimiter=separator))
    starts = {cell for row in rows for cell in row if cell.strip()[:1] in tuple("=+-@")}
    assert starts <= {"-1", "-5"}
    found = read_back(tmp_path / "out.csv")
    assert list(found["'=id"][:2]) + list(found["'=id"][-2:]) == ["'=1+1", "'+A1", "-5", "pump-7"]
    assert [unescape_formulas(text) for text in found["'=id"]] == list(frame["=id"])
    assert (set(found.reason_1), set(found.difference_1)) == ({"'@x"}, {-5})


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_failure_leaves_the_earlier_output_and_nothing_else(tmp_path, rng, suffix):
    rows, path = rng.normal(size=(300_000, 1)), tmp_path / f"out.{suffix}"
    write_scores(line_model(), rows[:10], path)
    earlier = path.read_bytes()
    with file_size_limit(1_000_000), pytest.raises(OSError) as caught:
        write_scores(line_model(), rows, path, reasons=0)
    assert caught.value.errno == errno.EFBIG
    rows[-1] = np.nan
    with pytest.raises(ps.InputError, match="row 299999"):
        write_scores(line_model(), rows, path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == earlier


def test_the_budget_that_a_refusal_names_is_enough(tmp_path):
    with pytest.raises(ps.InputError, match="give at least") as caught:
        write_scores(line_model(), np.zeros((9, 1)), tmp_path / "out.csv", memory="1MB")
    least = str(caught.value).split()[-1].rstrip(".")
    assert (
        write_scores(line_model(), np.zeros((9, 1)), tmp_path / "out.csv", memory=least).rows == 9
    )


def test_a_stream_is_answered_while_its_next_row_is_awaited():
    out = io.BytesIO()

    def arrivals():
        for serial, value in [(7, 0.5), ("A7", 3.0)]:
            yield {"serial": serial, "x": value}
            assert f'"{serial}"'.encode() in out.getvalue()

    model = ps.condense(ps.open_table({"serial": [1], "x": [0.0]}, index="serial"), k=1, theta=1.0)
    write_scores(model, arrivals(), out)
    found = pd.read_csv(io.BytesIO(out.getvalue()))
    assert (list(found.serial), list(found.score)) == (["7", "A7"], [0.5, 3])


@pytest.mark.parametrize("suffix", FORMATS)
def test_rows_outside_the_trained_conditions_are_marked(tmp_path, rng, suffix):
    ambient = rng.uniform(0, 20, 400)
    frame = pd.DataFrame({"ambient": ambient, "heat": ambient + rng.normal(size=400)})
    model = ps.fit(frame, conditions=["ambient"])
    new = pd.DataFrame({"ambient": [10.0, 45.0], "heat": [10.0, 45.0]})
    write_scores(model, new, path := tmp_path / f"out.{suffix}")
    assert read_back(path).outside_conditions.tolist() == [False, True]
