"""The manual's examples run as they are printed, and its links and lists are right."""

import inspect
import re
import shlex
import typing
from pathlib import Path

import h5py
import pandas as pd
import pytest

import pdd_stream as ps
from pdd_stream.cli import commands, main

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def text_of(page):
    return PAGES[page].read_text("utf-8")


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """Run a page's Python and commands in order, in an empty folder, and return its variables.

    A `text` block is what the block before it must print.
    """
    monkeypatch.chdir(tmp_path)

    def run(page, **names):
        printed, blocks = "", FENCED.findall(text_of(page))
        assert blocks
        for language, code in blocks:
            if language == "text":
                assert printed == code
            elif language == "python":
                exec(code, names)
            elif language == "sh":
                for command in re.findall(r"^pdd-stream (.*)", code.replace("\\\n", ""), re.M):
                    assert main(shlex.split(command, comments=True)) == 0
            printed = capsys.readouterr().out
        return names

    return run


def test_the_readme(follow, rng):
    for name, rows in (
        ("normal.h5", rng.standard_normal((2000, 3))),
        ("today.h5", [[0, 0, 0], [9, 9, 9]]),
    ):
        with h5py.File(name, "w") as file:
            file["X"] = rows
    names = follow("README")
    with h5py.File(names["test"]) as file:
        rejected, normal = names["model"].predict(file["X"][:]) == -1, file["y"][:] == 0
    assert rejected[normal].mean() < 0.02
    assert rejected[~normal].mean() > 0.5
    _, alarm = Path("alarms.csv").read_text().splitlines()
    assert alarm.startswith("1,")


@pytest.mark.parametrize(
    "page", ["alarms", "dirty-data", "fit", "live", "estimators", "ensemble", "smaller"]
)
def test_a_page_gives_what_it_says(follow, page):
    follow(page)


def test_from_a_csv_to_incidents(follow):
    follow("incidents")
    assert pd.read_csv("incidents.csv")["group"].tolist()[:2] == ["west", "east"]
    assert (pd.read_csv("alarms.csv")["reason_1"] == "heat").sum() >= 31
    assert "east" in Path("report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_file_larger_than_the_budget(follow):
    model = follow("large-files")["model"]
    assert model.stats["sampled_rows"] < model.n_rows
    with h5py.File("alarms.h5") as file:
        assert 123_456 in file["position"][:]


def test_scoring_without_the_library(follow, rng):
    model = ps.condense(rng.standard_normal((500, 3)) * [1, 10, 100], scale="standard")
    model.save("model.h5")
    row = [3, -20, 50]
    assert follow("model-format", row=row)["score"] == pytest.approx(model.anomaly_score(row)[0])


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    links = re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', FENCED.sub("", text_of(page)))
    for path, anchor in links:
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists()
        if anchor:
            prose = FENCED.sub("", target.read_text("utf-8")).lower()
            headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]


def test_the_readme_leads_to_every_page():
    linked = {ROOT / path for path in re.findall(r"\]\((docs/[^)#]*)", text_of("README"))}
    assert linked >= set(DOCS.rglob("*.md"))


def test_the_code_names_pages_that_exist():
    for folder in ("pdd_stream", "benchmarks", "scripts"):
        for source in (ROOT / folder).rglob("*.py"):
            for path in re.findall(r"\bdocs/[\w/-]+\.md", source.read_text("utf-8")):
                assert (ROOT / path).exists(), source


@pytest.mark.parametrize("page", PAGES)
def test_a_page_names_modules_that_exist(page):
    for path in re.findall(r"`(\w+/[\w/]+\.py)`", text_of(page)):
        assert (ROOT / path).exists() or (ROOT / "pdd_stream" / path).exists(), path


def first_column(page, pattern):
    """What matches in the first column of a page's first table."""
    table = re.search(r"(^\|.*\n)+", text_of(page), re.MULTILINE)[0]
    cells = " ".join(line.split("|")[1] for line in table.splitlines()[2:])
    return sorted(re.findall(pattern, cells))


def test_the_reference_lists_exactly_the_public_names():
    assert first_column("reference", r"`(\w+)[`(]") == sorted(ps.__all__)


def test_every_command_is_listed():
    assert first_column("command-line", r"`(\w+)") == sorted(commands.commands)


def test_what_calls_return_is_public():
    public = [getattr(ps, name) for name in ps.__all__]
    calls = [one for one in public if inspect.isfunction(one)]
    for kind in (ps.Model, ps.ScoreChunk, ps.Explanation):
        calls += [one for name, one in vars(kind).items() if callable(one) and name[0] != "_"]
    for call in calls:
        returned = call.__annotations__["return"]
        if isinstance(returned, str):
            returned = eval(returned, call.__globals__)
        for kind in (returned, *typing.get_args(returned)):
            if getattr(kind, "__module__", "").startswith("pdd_stream"):
                assert kind in public, call
