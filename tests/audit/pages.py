"""Rows with a past, writing a report, and reading its parts back."""

import re
from html import unescape

import pandas as pd
import pytest
from machines import MODEL
from scipy.signal import lfilter

import pdd_stream as ps

ODD = '<i id="odd">pump & {{ 7*7 }}</i>'
no_figures = pytest.mark.usefixtures("without_figures")


def drifting(rng, minutes=900, start="2026-03-01"):
    """Two pumps, whose load and flow wander slowly and whose heat follows the load."""
    times = pd.date_range(start, periods=minutes, freq="min")
    rows = pd.MultiIndex.from_product([times, ["east", "west"]], names=["time", "pump"])
    load, flow = lfilter([0.44], [1, -0.9], rng.normal(size=(2, minutes, 2)), axis=1).reshape(2, -1)
    heat = 60 + 5 * load + rng.normal(0, 0.2, len(load))
    return rows.to_frame(index=False).assign(load=load, heat=heat, flow=flow)


def page_of(tmp_path, table, model=MODEL, **options):
    ps.write_report(model, tmp_path / "report.html", table, **options)
    return (tmp_path / "report.html").read_text("utf-8")


def cells(page, name):
    body = page.partition(f'id="{name}"')[2].partition("<tbody>")[2].partition("</tbody>")[0]
    rows = [re.findall(r"<td.*?>(.*?)</td>", row, re.DOTALL) for row in body.split("<tr>")[1:]]
    return [[unescape(re.sub("<.*?>", " ", cell)).strip() for cell in row] for row in rows]


def text_of(page, name):
    """The first paragraph of the element with this id."""
    return unescape(re.sub("<.*?>", "", re.search(f'id="{name}">(.*?)</p>', page, re.DOTALL)[1]))
