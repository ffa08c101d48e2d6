"""A small fleet with faults, and its incidents and measures by pandas and scikit-learn."""

import numpy as np
import pandas as pd
from model.handmade import model_of
from sklearn.metrics import average_precision_score, roc_auc_score

import pdd_stream as ps

SENSORS = ["heat", "flow", "noise"]
THRESHOLD = 2.5
# Its score is the length of a row.
MODEL = model_of(np.zeros((1, 3)), [0.0], THRESHOLD, feature_names=SENSORS)


def fleet(rng, rows=600, machines=("a", "b", "c")):
    """Machines interleaved at random, a minute between rows, with tied scores and some blanks."""
    frame = pd.DataFrame(rng.normal(size=(rows, 3)).round(), columns=SENSORS)
    frame["machine"] = rng.choice(machines, rows)
    number = frame.groupby("machine").cumcount()
    frame["time"] = pd.Timestamp("2026-03-01") + pd.to_timedelta(number, "min")
    frame["fault"] = (number % 40 > 33).astype(int)
    frame["flow"] += frame.fault * rng.integers(0, 4, rows)
    frame.loc[(rng.random(rows) < 0.03) & (frame.fault == 0), "noise"] = np.nan
    return frame


def opened(frame, chunk=None, **options):
    source = (
        frame if chunk is None else (frame[at : at + chunk] for at in range(0, len(frame), chunk))
    )
    usual = {"index": "time", "group": "machine", "missing": "skip", "columns": SENSORS}
    return ps.open_table(source, **usual | options)


def scored(frame):
    rows = frame.reset_index(drop=True).dropna(subset=SENSORS)
    rows = rows.assign(score=np.linalg.norm(rows[SENSORS], axis=1))
    return rows.assign(alarm=rows.score > THRESHOLD, number=rows.groupby("machine").cumcount())


def spells(rows, flags, gap):
    clock, gap = ("time", pd.Timedelta(gap)) if isinstance(gap, str) else ("number", gap)
    for _, own in rows[flags].sort_values(clock).groupby("machine"):
        yield from (spell for _, spell in own.groupby((own[clock].diff() > gap).cumsum()))


def incidents(rows, gap, min_rows=1):
    """(group, start, end, rows, peak), worst first."""
    found = [
        spell.sort_index() for spell in spells(rows, rows.alarm, gap) if len(spell) >= min_rows
    ]
    found.sort(key=lambda spell: (-spell.score.max(), spell.score.idxmax()))
    return [
        (
            spell.machine.iloc[0],
            spell.time.min(),
            spell.time.max(),
            len(spell),
            spell.score.max() / THRESHOLD,
        )
        for spell in found
    ]


def measures(rows, gap):
    fault = rows.fault != 0
    caught = [spell.alarm.any() for spell in spells(rows, fault, "1min")]
    real = [spell.fault.any() for spell in spells(rows, rows.alarm, gap)]
    return {
        "auroc": roc_auc_score(fault, rows.score),
        "average_precision": average_precision_score(fault, rows.score),
        "false_alarm_rate": rows.alarm[~fault].mean(),
        "detection_rate": rows.alarm[fault].mean(),
        "faults": len(caught),
        "faults_caught": sum(caught),
        "incidents": len(real),
        "false_incidents": len(real) - sum(real),
        "rows": len(rows),
        "fault_rows": fault.sum(),
        "ranking_error": 0,
    }
