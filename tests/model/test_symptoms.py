"""A symptom never contradicts the numbers that are shown beside it."""

import re

import numpy as np
import pytest
from model.handmade import model_of
from model.plants import fit, plant

import pdd_stream as ps


@pytest.mark.parametrize(("sign", "symptom"), [(1, "too high"), (-1, "too low")])
def test_a_peak_on_the_other_side_is_not_shown_in_the_report(sign, symptom, tmp_path):
    model, rows = model_of([[0.0]], [0.0], 1), sign * np.array([[3.0], [3], [3], [-4]])
    [mixed] = model.incidents(rows)
    assert (mixed.reason, mixed.values) == (f"column 0 {symptom}", {"column 0": -4 * sign})
    assert mixed.expected == {"column 0": 0}
    [steady] = model.incidents(rows[:3])
    assert (steady.reason, steady.expected) == (mixed.reason, {"column 0": 0})

    ps.write_report(model, tmp_path / "page.html", rows, incidents=[mixed, steady])
    shown = re.findall(
        rf"{symptom}(<small>.*?</small>)?</div>", (tmp_path / "page.html").read_text("utf-8")
    )
    assert shown == ["", f"<small>: {3 * sign}, expected 0</small>"]


def test_a_temporal_model_calls_no_row_too_high_that_lies_below_what_is_expected():
    model, new = fit(plant(800, 0), max_prototypes=60), plant(600, 1)
    new.loc[300:400, "s1"] += 4
    found = model.explain(new)
    assert found.difference[found.symptoms == "too high"].min() >= 0
    assert found.difference[found.symptoms == "too low"].max() <= 0
