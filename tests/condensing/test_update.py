"""Updates keep promise 1 always, and promise 2 with the previous data."""

import shutil

import h5py
import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import pdd_stream as ps
from pdd_stream.cpdd import cover
from pdd_stream.model.fitted import as_fitted
from pdd_stream.search import building


@pytest.fixture
def days(tmp_path, rng):
    """Four files whose rows drift, and those rows."""
    tables = [rng.standard_normal((n, 2)) + day / 2 for day, n in enumerate([900, 40, 500, 30])]
    for day, rows in enumerate(tables):
        with h5py.File(tmp_path / f"{day}.h5", "w") as file:
            file["X"] = rows
    return sorted(tmp_path.glob("*.h5")), tables


@pytest.mark.parametrize("kept", [False, True], ids=["no workdir", "workdir"])
@pytest.mark.parametrize("options", [{"k": 5, "rho": 0.8}, {"k": 60, "method": "cpdd"}])
@pytest.mark.slow
def test_promises_hold_on_all_rows(days, tmp_path, kept, options, route, anywhere, monkeypatch):
    monkeypatch.setattr(cover, "MAX_CHEAP_REMEASURING", 0)
    (paths, tables), workdir = days, tmp_path if kept else None
    model = ps.condense(paths[0], theta=0.6, tolerance=0, workdir=workdir, **options)
    for day in range(1, len(paths)):
        model = ps.update(model, paths[day], previous=paths[:day], workdir=workdir)
        rows = np.vstack(tables[: day + 1])
        radii = oracle.kth_distances(rows, rows, model.k)
        assert_array_equal(model.prototypes, rows[model.rows])
        assert (model.radii >= radii[model.rows]).all()
        assert not model.exact_radii or (model.radii == radii[model.rows]).all()
        assert (oracle.scores(rows[radii <= 0.6], model.prototypes, model.radii) <= 0.6).all()
    assert ps.verify(model, paths).ok


def test_new_files_join_a_kept_store(days, tmp_path, tiny_partitions):
    paths, _ = days
    model = ps.condense(paths[0], k=5, theta=0.6, workdir=tmp_path)
    for day in range(1, len(paths)):
        before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.part")}
        model = ps.update(model, paths[day], previous=paths[:day], workdir=tmp_path)
        after = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.part")}
        assert before.items() < after.items()


@pytest.mark.parametrize("max_segments", [3, 24])
def test_no_state_of_the_workdir_changes_an_update(
    days, tmp_path, anywhere, monkeypatch, max_segments
):
    monkeypatch.setattr(building, "MAX_SEGMENTS", max_segments)
    (paths, tables), work = days, tmp_path / "work"
    model = ps.condense(paths[0], k=5, theta=0.4, workdir=work)
    for day in range(1, len(paths)):
        others = [ps.update(model, paths[day], previous=np.vstack(tables[:day]))]
        for lost in range(len(list(work.glob("store-*")))):
            copy = shutil.copytree(work, tmp_path / f"copy-{day}-{lost}")
            shutil.rmtree(sorted(copy.glob("store-*"))[lost])
            others.append(ps.update(model, paths[day], previous=paths[:day], workdir=copy))
        model = ps.update(model, paths[day], previous=paths[:day], workdir=work)
        for other in others:
            assert_array_equal(other.rows, model.rows)
            assert_array_equal(other.radii, model.radii)


def test_an_old_outlier_becomes_an_inlier_only_with_history():
    old, new = np.array([[0.0], [10.0]]), np.array([[1.0]])
    with pytest.warns(ps.DataWarning):
        model = ps.condense(old, k=2, theta=1)
    with_history = ps.update(model, new, previous=old)
    assert_array_equal(with_history.predict(np.array([[0.0], [1.0], [10.0]])), [1, 1, -1])
    assert with_history.complete
    assert not ps.update(model, new).complete


def test_without_history_nothing_is_forgotten_and_radii_stay_sound(days, anywhere):
    _, tables = days
    model = ps.condense(tables[0], k=5, theta=0.6)
    updated, rows = ps.update(model, iter([tables[2]])), np.vstack([tables[0], tables[2]])
    assert set(updated.rows) > set(model.rows)
    assert_array_equal(updated.prototypes, rows[updated.rows])
    assert (updated.radii >= oracle.kth_distances(updated.prototypes, rows, 5)).all()


def test_scaling_and_ids_carry_over(rng):
    old, new = (
        np.column_stack([np.arange(n, n + 400), rng.random((400, 2)) + n / 800]) for n in (0, 400)
    )
    model = ps.condense(ps.open_table(old, index=0), k=4, theta=0.4, scale="standard")
    updated = ps.update(model, ps.open_table(new, index=0), ps.open_table(old, index=0))
    assert_array_equal(updated.ids, updated.rows)
    assert_array_equal(updated.prototypes, np.vstack([old, new])[updated.rows, 1:])
    assert_array_equal(as_fitted(updated).transform.divisor, as_fitted(model).transform.divisor)
    assert updated.rows.max() >= 400


def test_other_data_is_refused_as_previous(days):
    _, tables = days
    model = ps.condense(tables[0], k=5, theta=0.6)
    filtered = ps.open_table(tables[0], where=np.arange(900) > 3)
    for wrong in (tables[2], tables[0][::-1], filtered):
        with pytest.raises(ps.InputError, match="previous is not the data"):
            ps.update(model, tables[1], previous=wrong)


@pytest.mark.parametrize("calibration", ["random", "blocks"])
def test_held_out_new_rows_join_the_old_calibration(rng, calibration):
    old, new = rng.standard_normal((2, 3000, 3))
    model = ps.condense(old, false_alarm_rate=0.05, calibration=calibration)
    updated = ps.update(model, new, previous=old)
    held = np.concatenate([np.arange(*span) for span in updated.held_out if span[0] >= 3000])
    assert not np.isin(updated.rows, held).any()
    scores = as_fitted(updated).calibration.scores
    from_old = np.isin(scores, as_fitted(model).calibration.scores)
    assert np.isin(scores[~from_old], updated.anomaly_score(new[held - 3000])).all()
    assert from_old.mean() == pytest.approx(model.n_training / updated.n_training, abs=0.002)
    assert updated.false_alarm_rate == 0.05
    assert ps.verify(updated, np.vstack([old, new])).ok


def test_detection_survives_a_few_rows_of_a_new_state(rng):
    old, state = rng.standard_normal((40_000, 3)), rng.normal(30, 1, (250, 3))
    model = ps.condense(old, k=200)
    with pytest.warns(ps.DataWarning, match="too few to be learned.*200 rows"):
        updated = ps.update(model, state, previous=old)
    assert updated.threshold < 1.5 * model.threshold
    assert (updated.predict(old[:500] + np.array([10, 0, 0])) == -1).all()


@pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")
@pytest.mark.parametrize("new_rows", [1, 300])
def test_an_update_keeps_the_fill_of_max_prototypes(rng, new_rows):
    old, new = rng.standard_normal((4000, 3)), rng.normal(2, 1, (new_rows, 3))
    updated = ps.update(ps.condense(old, max_prototypes=800), new, previous=old)
    assert len(updated) == 800
    assert ps.verify(updated, np.vstack([old, new])).ok


def test_ids_of_another_type_are_kept_as_text(rng):
    frame = pd.DataFrame(rng.standard_normal((300, 2)), columns=["a", "b"])
    model = ps.condense(ps.open_table(frame.assign(id=range(300)), index="id"), k=3, theta=1)
    new = (frame + 9).assign(id=pd.date_range("2026-01-01", periods=300))
    updated = ps.update(model, new)
    names = [*map(str, range(300)), *new.id.dt.strftime("%Y-%m-%d")]
    assert updated.ids.tolist() == [names[row] for row in updated.rows]


def test_too_few_new_rows_let_the_rate_lapse(rng):
    old = rng.standard_normal((3000, 3))
    model = ps.condense(old)
    with pytest.warns(ps.DataWarning, match="lapsed"):
        updated = ps.update(model, old[:20] + 0.1, previous=old)
    assert updated.false_alarm_rate is None
    assert updated.threshold == model.threshold


def test_no_usable_new_row_changes_nothing_but_the_numbering(rng):
    model = ps.condense(rng.standard_normal((1000, 2)))
    updated = ps.update(model, ps.open_table(np.full((5, 2), np.nan), missing="skip"))
    assert (updated.n_rows, updated.complete, updated.false_alarm_rate) == (1005, True, 0.01)


def test_an_update_does_not_resume_that_of_another_metric(tmp_path):
    old, new = np.zeros((1, 2)), np.array([[100.0, 100], [103, 104]])
    for metric, size in (("chebyshev", 2), ("euclidean", 3)):
        model = ps.condense(old, k=1, theta=4.5, metric=metric)
        assert len(ps.update(model, new, old, workdir=tmp_path)) == size


def test_condense_does_not_adopt_the_layout_of_an_update(rng, tmp_path):
    rows, options = rng.standard_normal((25_000, 2)), {"k": 50, "theta": 0.3, "memory": "6MB"}
    model = ps.condense(rows, **options)
    ps.update(model, rows[:10], rows, memory="6MB", workdir=tmp_path)
    assert_array_equal(ps.condense(rows, workdir=tmp_path, **options).rows, model.rows)


def test_a_few_scattered_rows_cannot_lift_the_threshold(rng):
    old, scattered = rng.standard_normal((8000, 3)), rng.uniform(-90, 90, (300, 3))
    model = ps.condense(old)
    with pytest.warns(ps.DataWarning) as caught:
        updated = ps.update(model, scattered, previous=old)
    assert "would lift the threshold" in str(caught[0].message)
    assert (updated.threshold, updated.false_alarm_rate) == (model.threshold, None)
