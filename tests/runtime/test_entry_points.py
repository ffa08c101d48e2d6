"""Promise 5 at every way in: each job reads a table several times its budget."""

import re

import h5py
import numpy as np
import pandas as pd
import peak
import pytest
from model.handmade import altered, model_of

import pdd_stream as ps
from pdd_stream.search.transform import Transform

pytestmark = pytest.mark.slow

MB = 10**6
COMMAND = "from pdd_stream.cli import main; assert main(f'{} -q --memory={{memory}}'.split()) == 0"
# Each job's budget in MB, and its code. Arrays that are returned whole must fit in it here.
JOBS = {
    "condense": (12, "ps.condense(data, max_prototypes=40, memory=memory)"),
    "condense on 16 threads": (16, "ps.condense(data, k=5, theta=4, memory=memory, threads=16)"),
    "condense in a workdir": (12, "ps.condense(data, k=5, theta=4, memory=memory, workdir=out)"),
    "fit": (32, "ps.fit(data, max_prototypes=500, memory=memory)"),
    "fit with rolling": (32, "ps.fit(data, max_prototypes=200, rolling=50, memory=memory)"),
    "update": (12, "ps.update(model, data, memory=memory)"),
    "predict": (12, "model.predict(data, memory=memory)"),
    "anomaly_score": (12, "model.anomaly_score(data, memory=memory, threads=16)"),
    "iter_scores": (8, "[len(part.explain()) for part in model.iter_scores(data, memory=memory)]"),
    "calibrate": (16, "model.calibrate(data, 0.01, memory=memory)"),
    "incidents": (16, "model.incidents(data, memory=memory)"),
    "evaluate": (24, "ps.evaluate(model, data, label=faults, memory=memory)"),
    "verify": (12, "ps.verify(model, data, max_distances=1e7, memory=memory, threads=2)"),
    "coreset": (24, "ps.coreset(data, 500, scale='standard', memory=memory, threads=16)"),
    "coreset beyond the sample": (16, "ps.coreset(data, 0.02, memory=memory)"),
    "knn": (12, "ps.knn(data, model.prototypes, 10, memory=memory, threads=2)"),
    "distance_outliers": (12, "ps.distance_outliers(data, 0.99999, 4, memory=memory)"),
    "score": (32, COMMAND.format("score {saved} {data} -o {out}.h5")),
    "report": (40, COMMAND.format("report {saved} {data} -o {out}.html")),
}

LATE_HELPERS = """
import queue, time
from pdd_stream.runtime.parallel import shared_pool

class Late(queue.SimpleQueue):
    def get(self):
        call = super().get()
        time.sleep(0.03)
        return call

if type(shared_pool()._calls) is queue.SimpleQueue:
    shared_pool()._calls = Late()
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("entry"), np.random.default_rng(0)
    rows = rng.standard_normal((600_000, 2)) @ rng.standard_normal((2, 20))
    np.save(folder / "large.npy", rows)
    np.save(folder / "small.npy", rows[:60_000])
    ps.condense(rows[:20_000], max_prototypes=40).save(folder / "model.h5")
    yield folder
    (folder / "large.npy").unlink()


def check_budget(files, tmp_path, budget, job):
    names = {"saved": files / "model.h5", "model": ps.load(files / "model.h5")}
    names["faults"] = np.arange(600_000) % 5000 < 50
    warm = {"data": files / "small.npy", "out": tmp_path / "warm"}
    warm["faults"] = names["faults"][:60_000]
    peak.within(budget * MB, job, warm, data=files / "large.npy", out=tmp_path / "out", **names)


@pytest.mark.parametrize("name", JOBS)
def test_each_entry_point(files, tmp_path, name):
    check_budget(files, tmp_path, *JOBS[name])


@pytest.mark.parametrize("name", ["condense on 16 threads", "verify", "knn"])
def test_on_a_machine_so_busy_that_helper_threads_come_late(files, tmp_path, name):
    budget, job = JOBS[name]
    check_budget(files, tmp_path, budget, LATE_HELPERS + job)


def test_a_nightly_job(files, tmp_path):
    for name in ("small", "large"):
        keys = f'input = "{files / name}.npy"\noutput = "{name}"\nmemory = "16MB"\nreport = false'
        (tmp_path / name).with_suffix(".toml").write_text(f"[jobs.a]\n{keys}\nmax_prototypes = 40")
    job = "from pdd_stream.cli import main; assert main(['nightly', f'{config}.toml', '-q']) == 0"
    peak.within(16 * MB, job, {"config": tmp_path / "small"}, config=tmp_path / "large")


@pytest.mark.parametrize(
    ("mode", "view"),
    [
        ("r+", "rows"),
        ("c", "rows"),
        ("r", "np.asarray(rows)[::2, 1:]"),
        ("r+", "rows.T[:, ::50].T"),
    ],
)
def test_a_memmap(files, mode, view):
    job = f"""
rows = np.load(data, mmap_mode=mode)
ps.condense({view}, k=5, theta=4, memory=memory)
"""
    peak.within(16 * MB, job, {"data": files / "small.npy"}, data=files / "large.npy", mode=mode)


def with_ids(path, rows, length):
    frame = pd.DataFrame(np.random.default_rng(0).standard_normal((rows, 2)), columns=["a", "b"])
    frame["id"] = [str(row).rjust(length, "x") for row in range(rows)]
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    else:
        with h5py.File(path, "w") as file:
            file["X"], file["id"] = frame[["a", "b"]].to_numpy(), frame["id"].to_numpy(object)
    return path


@pytest.mark.parametrize(
    ("name", "budget", "rows", "length"),
    [("a.h5", 24, 300_000, 60), ("a.h5", 24, 30_000, 1500), ("a.parquet", 128, 100_000, 1000)],
)
def test_many_long_ids(tmp_path, name, budget, rows, length):
    job = """
table = ps.open_table(data, index="id")
ps.condense(table, k=5, theta=4, memory=memory)
model = ps.fit(table, max_prototypes=50, memory=memory)
result = sum(len(chunk.label) for chunk in model.iter_scores(table, memory=memory))
"""
    warm = {"data": with_ids(tmp_path / f"few-{name}", 12_000, 70)}
    data = with_ids(tmp_path / name, rows, length)
    assert peak.within(budget * MB, job, warm, data=data) == rows
    data.unlink()


def find_min_budget(job, **names):
    """The first budget that `job` accepts, if each refusal is answered with what it asks for."""
    memory = MB
    while True:
        try:
            exec(job, {"ps": ps, "memory": memory} | names)
            return memory
        except ps.InputError as refusal:
            asked = int(re.search(r"at least (\d+)MB", str(refusal))[1]) * MB
            assert asked > memory
            memory = asked


@pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")
@pytest.mark.parametrize("verb", ["condense(data, k=2, theta=99,", "fit(data, max_prototypes=9,"])
def test_a_wide_csv_on_the_least_budget(tmp_path, rng, verb):
    for name, shape in (("few.csv", (250, 100)), ("wide.csv", (250, 4000))):
        np.savetxt(tmp_path / name, rng.integers(3, size=shape), "%d.5", ",")
    job, data = f"ps.{verb} memory=memory)", tmp_path / "wide.csv"
    peak.within(find_min_budget(job, data=data), job, {"data": tmp_path / "few.csv"}, data=data)


@pytest.mark.parametrize(
    ("budget", "job"),
    [
        (24, "ps.fit(data, max_prototypes=50,"),
        (25, "ps.condense(data, max_prototypes=200,"),
        (125, "model.calibrate(data,"),
    ],
)
def test_a_very_low_false_alarm_rate(tmp_path, rng, budget, job):
    rows = rng.standard_normal((1_500_000, 2), np.float32)
    np.save(data := tmp_path / "rows.npy", rows)
    model, warm = model_of(rows[:9], np.zeros(9), 1.0), {"data": rows[:150_000], "rate": 1e-3}
    job = f"{job} false_alarm_rate=rate, memory=memory)"
    peak.within(budget * MB, job, warm, data=data, model=model, rate=1e-5)


@pytest.fixture(scope="module")
def large_model():
    """Forty thousand scaled prototypes: 16 MB as they are stored, and twice that as points."""
    rows = np.random.default_rng(0).standard_normal((40_000, 100), np.float32)
    scaling = Transform("euclidean", np.zeros(100), np.full(100, 2.0))
    return model_of(rows, np.zeros(len(rows)), 1.0, transform=scaling)


def test_verifying_a_large_model(large_model):
    job = "result = ps.verify(model, model.prototypes, max_distances=2e7, memory=memory)"
    warm = "ps.verify(ps.condense(model.prototypes[:99], k=1, theta=1, scale='standard'), rows)"
    found = peak.within(12 * MB, job, warm, model=large_model, rows=large_model.prototypes[:99])
    assert found.radii_checked and not (found.bad_radii or found.bad_prototypes)
    assert found.rows_checked and not found.rejected_rows


def test_updating_a_large_model(large_model):
    model, new = altered(large_model, n_rows=len(large_model)), large_model.prototypes[:50] + 1
    with pytest.raises(ps.InputError, match="updating 40,000 prototypes") as refusal:
        ps.update(model, new, memory="12MB")
    budget = int(re.search(r"at least (\d+)MB", str(refusal.value))[1]) * MB
    few = {name: getattr(model, name)[:5000] for name in ("prototypes", "radii", "rows")}
    job = "result = len(ps.update(model, new, memory=budget))"
    bound, warm = budget + 3 * model.prototypes.nbytes, {"model": altered(model, **few)}
    assert peak.within(bound, job, warm, model=model, new=new, budget=budget) == 40_050


@pytest.mark.parametrize(
    "job", ["ps.condense(table, k=5, theta=4,", "ps.knn(table, np.zeros((9, 3)), 5,"]
)
def test_few_columns_of_a_wide_file(tmp_path, rng, job):
    rows = rng.standard_normal((20_000, 1000), np.float32)
    np.save(data := tmp_path / "rows.npy", rows)
    job = f"table = ps.open_table(data, columns=[0, 1, 7]); {job} memory=memory)"
    peak.within(16 * MB, job, {"data": rows[:3000, :8].copy()}, data=data)
    data.unlink()
