from dataclasses import asdict

import numpy as np
import pandas as pd
import peak
import pytest
from cli.running import run
from machines import MODEL, SENSORS, THRESHOLD, fleet, measures, opened, scored
from sklearn.metrics import average_precision_score, roc_auc_score

import pdd_stream as ps
from pdd_stream.audit.evaluate import Evaluator, Ranking
from pdd_stream.model.intervals import Gap

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def right(frame, gap):
    rows = scored(frame)
    return pytest.approx(measures(rows, gap) | {"skipped": len(frame) - len(rows)}, rel=1e-12)


@pytest.mark.parametrize("gap", [1, 5, "8min"])
def test_the_measures_are_those_of_pandas_and_scikit_learn(rng, gap):
    frame = fleet(rng, 250)
    expected = right(frame, gap)
    for chunk in (None, 11):
        by_column = ps.evaluate(MODEL, opened(frame, chunk), gap=gap)
        assert asdict(by_column) == expected
        assert ps.evaluate(MODEL, opened(frame, chunk), -2.5 * frame.fault, gap=gap) == by_column


def test_faults_are_counted_in_time_whatever_the_order_of_the_rows(rng):
    frame = fleet(rng, 400).sample(frac=1, random_state=0)
    assert asdict(ps.evaluate(MODEL, opened(frame), gap="8min")) == right(frame, "8min")


def test_faults_are_counted_in_time_whatever_the_order_of_the_files(rng):
    frame = fleet(rng, 400)
    frame = pd.concat(frame[at : at + 20] for at in rng.permutation(range(0, 400, 20)))
    assert asdict(ps.evaluate(MODEL, opened(frame, 20), gap="8min")) == right(frame, "8min")


def test_a_silence_ends_a_fault():
    times = pd.to_datetime(["2026-03-01 23:58", "2026-03-01 23:59", "2026-03-05 00:00"])
    frame = pd.DataFrame(np.eye(3), columns=SENSORS).assign(time=times, fault=1)
    with pytest.warns(ps.DataWarning, match="Every label is nonzero"):
        assert ps.evaluate(MODEL, opened(frame, group=None), gap="30min").faults == 2


def test_nights_with_their_own_thresholds_add_up(rng):
    frame = fleet(rng).dropna()
    evaluator, rows = Evaluator(Gap.parse("8min")), scored(frame)
    for night in (rows[:200], rows[200:]):
        columns = (night.score / THRESHOLD, night.alarm, night.fault > 0, night.machine, night.time)
        evaluator.add(*(column.to_numpy() for column in columns))
    assert asdict(evaluator.result()) == right(frame, "8min")


@pytest.mark.parametrize("memory", [2000, 50_000])
def test_beyond_memory_the_error_is_within_the_stated_one(rng, memory):
    fault = rng.random(20_000) < 0.05
    score = rng.lognormal(size=20_000) + 3 * fault
    score[:9] = [0, np.inf, 1e300] * 3
    found = set()
    for chunk in (300, 20_000):
        ranking = Ranking(memory)
        for at in range(0, len(score), chunk):
            ranking.add(score[at : at + chunk], fault[at : at + chunk])
        found.add(ranking.measure())
    ((auroc, precision, error),), finite = found, np.minimum(score, 1e301)
    assert abs(auroc - roc_auc_score(fault, finite)) <= error
    assert abs(precision - average_precision_score(fault, finite)) <= error
    assert 0 < error < (0.02 if memory > 2000 else 1)


@pytest.mark.parametrize("spelling", [["False", "TRUE"], ["0.0", "2"], [False, True], [0.0, -1.0]])
def test_labels_as_they_are_saved(rng, tmp_path, spelling):
    frame = fleet(rng, 200)
    frame.assign(fault=np.take(spelling, frame.fault)).to_csv(tmp_path / "rows.csv", index=False)
    assert asdict(ps.evaluate(MODEL, opened(tmp_path / "rows.csv"))) == right(frame, 5)


@pytest.mark.parametrize(
    ("label", "said"), [(None, "blank"), ("normal", "'normal'"), (" ", "blank")]
)
def test_an_unclear_label_is_refused_unless_its_row_is_skipped(rng, tmp_path, label, said):
    frame = fleet(rng, 200).fillna(0).astype({"fault": object})
    frame.loc[150, "fault"] = label
    frame.to_csv(tmp_path / "rows.csv", index=False)
    for data, labels in [(frame, "fault"), (tmp_path / "rows.csv", "fault"), (frame, frame.fault)]:
        with pytest.raises(ps.InputError, match=f"row 150.* is {said}"):
            ps.evaluate(MODEL, opened(data), labels)
    frame.loc[150, "heat"] = np.nan
    assert ps.evaluate(MODEL, opened(frame)).skipped == 1


def test_labels_that_do_not_fit(rng):
    frame = fleet(rng, 50)
    for label, chunk, message in [
        ("heat", None, "learned from the column 'heat'"),
        ("truth", None, "truth"),
        (np.zeros(49), None, "49 labels for 50 rows"),
        (np.zeros(49), 20, "49 labels for at least 50 rows"),
        (np.zeros(51), 20, "51 labels for 50 rows"),
        (np.zeros((25, 2)), None, "a value for each row"),
        (np.ma.masked_all(50), None, "blank"),
    ]:
        with pytest.raises(ps.InputError, match=message):
            ps.evaluate(MODEL, opened(frame, chunk), label)


def test_the_command(rng, tmp_path):
    frame, files = fleet(rng), (tmp_path / "model.h5", tmp_path / "rows.parquet")
    MODEL.save(files[0])
    frame.rename(columns={"fault": "y"}).to_parquet(files[1])
    options = ("--index", "time", "--group", "machine", "--missing", "skip", "--label", "y")
    assert run("evaluate", *files, *options, "--gap", "8min", "--json").json == right(frame, "8min")
    healthy = run("evaluate", *files, *options, "--where", "y=0")
    assert healthy.status == 0 and "no fault rows" in healthy.out and "nan" not in healthy.out
    assert run("evaluate", *files, "--label", "heat").status == 2


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.01, 0.99])
def test_any_number_of_scores_stays_within_memory(rng, share):
    rows, fault = rng.normal(0, 0.6, (1_500_000, 3)), np.arange(1_500_000) % 1000 < 1000 * share
    rows[fault] *= 1.2
    job = "result = ps.evaluate(model, rows, fault, memory=memory)"
    small = {"rows": rows[:999], "fault": fault[:999]}
    found = peak.within(36 * 10**6, job, small, model=MODEL, rows=rows, fault=fault)
    exact = roc_auc_score(fault, np.linalg.norm(rows, axis=1))
    assert abs(found.auroc - exact) <= found.ranking_error < 1e-3
