"""The report's account of a job's earlier nights."""

import csv
import io
import re

import numpy as np
import pytest
from audit.pages import ODD, no_figures, page_of, text_of
from machines import fleet, opened

from pdd_stream.audit.trends import Trends

pytestmark = [pytest.mark.filterwarnings("error::RuntimeWarning"), no_figures]
CREEP = [{"group": ODD, "columns": ["<heat>", "flow"], "since": "2026-03-04"}]


def history(scores, step="D"):
    """The lines of a history file, given each machine's scores under its reference."""
    text = io.StringIO()
    names = "run time group rows alarms incidents median_score median_reference_score"
    lines = csv.writer(text)
    lines.writerow(names.split())
    for night, figures in enumerate(zip(*scores.values(), strict=True)):
        for name, score in zip(scores, figures, strict=True):
            day = np.datetime64("2026-03-01T02:00") + np.timedelta64(night, step)
            lines.writerow([f"{night + 1:06}_x", day, name, 100, 2, int(night == 1), 0.4, score])
    return csv.DictReader(io.StringIO(text.getvalue()))


def lanes_of(page):
    return re.findall(r'class="lane trend"><bdi.*?>(.*?)</bdi>(.*?)</div>', page)


@pytest.mark.parametrize("with_data", [False, True])
def test_machines_are_ranked_by_their_trend_and_creep_is_named(rng, tmp_path, with_data):
    scores = {
        "one bad night": [0.4, 0.4, 0.4, 0.45, 9],
        "warm": [0.4, 1, 2, 3, 4],
        ODD: [0.4, 0.5, 0.6, 0.9, 1.2],
        "new": [None] * 5,
    }
    data = opened(fleet(rng, 60)) if with_data else None
    page = page_of(tmp_path, data, trends=Trends(history(scores), CREEP))
    names, lanes = zip(*lanes_of(page), strict=True)
    assert names[0].startswith("&lt;i") and names[1:] == ("warm", "one bad night", "new")
    assert "0.40× to 3.00×" in lanes[1] and "2.0% alarms" in lanes[1]
    assert ["creeps" in lane for lane in lanes] == [True, False, False, False]
    reference = re.search(r'class="seen" d="(.*?)"', lanes[1])[1]
    assert reference == "M100 77.0h0L300 65.0L500 45.0L700 25.0L900 5.0"
    assert 'class="limit" d="M0 65.0H1000"' in lanes[1]
    assert "1 machine creeps" in re.search("<h1>(.*?)</h1>", page)[1]
    assert text_of(page, "creep").strip() == (
        f"{ODD} has crept away from its reference in <heat>, flow, since 2026-03-04."
    )
    assert "<i " not in page and "<heat>" not in page and ">2026-03-05<" in page


def test_a_long_history_of_many_machines_makes_a_bounded_page(tmp_path):
    scores = {f"pump {number}": [number / 100] * 130 for number in range(210)}
    page = page_of(tmp_path, None, trends=Trends(history(scores, step="m")))
    assert ">run 130<" in page, "the runs of one day are told apart by their numbers"
    assert [name for name, _ in lanes_of(page)] == list(scores)[:9:-1]
    assert "Trend over 120 nights" in page and "of 210 in all" in page and 'id="creep"' not in page


def test_a_job_with_one_night_or_none(tmp_path):
    assert not lanes_of(page_of(tmp_path, None, trends=Trends([])))
    page = page_of(tmp_path, None, trends=Trends(history({"": [np.inf]})))
    assert [name for name, _ in lanes_of(page)] == ["all rows"]
