"""Writing a report, and reading its parts back."""

import re
from html import unescape

import pytest
from machines import MODEL

import pdd_stream as ps

ODD = '<i id="odd">pump & {{ 7*7 }}</i>'
no_figures = pytest.mark.usefixtures("without_figures")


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
