"""The examples of the manual and of the docstrings run as printed, and its links and lists hold."""

import doctest
import inspect
import re
import shlex
import typing
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import pdd_stream as ps
from pdd_stream import estimators
from pdd_stream.cli import commands, main

ROOT = Path(__file__).resolve().parent.parent
PAGES = {
    path.relative_to(ROOT).as_posix().removeprefix("docs/").removesuffix(".md"): path
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# A block in any other language is refused, so that no example goes unrun by a slip of its label.
DATA_LANGUAGES = {"", "crontab", "csv", "json", "toml"}

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (ps, estimators)
    for name in module.__all__
}
METHODS = {
    method.__qualname__: method
    for kind in filter(inspect.isclass, PUBLIC.values())
    for name, method in inspect.getmembers(kind, inspect.isfunction)
    if method.__module__.startswith("pdd_stream") and not name.startswith("_")
}


def text_of(page):
    return PAGES[page].read_text("utf-8")


def blocks_of(page):
    return FENCED.findall(text_of(page))


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """Run a page's Python and commands in order, in an empty folder, and return its variables.

    A `text` block is what the block before it must print, and a whole job is saved as jobs.toml.
    """
    monkeypatch.chdir(tmp_path)

    def run(page, blocks=slice(None)):
        printed, names = "", {}
        for language, code in blocks_of(page)[blocks]:
            if language == "text":
                assert printed == code
            elif language == "python":
                exec(code, names)
            elif language == "sh":
                for command in re.findall(r"^pdd-stream (.*)", code.replace("\\\n", ""), re.M):
                    assert main(shlex.split(command, comments=True)) == 0
            elif code.startswith("[jobs."):
                Path("jobs.toml").write_text(code)
            else:
                assert language in DATA_LANGUAGES
            printed = capsys.readouterr().out
        return names

    return run


# These pages need some input or have more to check, so each has a test of its own below.
TESTED_APART = {
    "README",
    "reference/model-format",
    "tasks/embeddings",
    "tasks/incidents",
    "tasks/large-files",
    "tasks/nightly",
    "tasks/wear",
}


@pytest.mark.parametrize("page", [page for page in PAGES if page not in TESTED_APART])
def test_a_page_gives_what_it_says(follow, page):
    follow(page)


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


def test_from_a_csv_to_incidents(follow):
    follow("tasks/incidents")
    incidents, alarms = pd.read_csv("incidents.csv"), pd.read_csv("alarms.csv")
    assert incidents["group"].tolist()[:2] == ["west", "east"]
    assert (alarms["reason_1"] == "heat").sum() >= 31
    assert "east" in Path("report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_file_larger_than_the_budget(follow):
    model = follow("tasks/large-files")["model"]
    assert model.stats["sampled_rows"] < model.n_rows
    with h5py.File("alarms.h5") as file:
        assert 123_456 in file["position"][:]


def test_scoring_without_the_library(follow, rng):
    model = ps.condense(rng.standard_normal((500, 3)) * [1, 10, 100], scale="standard")
    model.save("model.h5")
    names = follow("reference/model-format")
    assert names["score"] == pytest.approx(model.anomaly_score(names["row"])[0])


@pytest.mark.slow
def test_a_fleet_every_night(follow, capsys):
    languages = [language for language, _ in blocks_of("tasks/nightly")]
    first_of = dict(reversed(blocks_of("tasks/nightly")))
    after_feedback = languages.index("csv") + 1

    follow("tasks/nightly", slice(languages.index("sh")))
    backtest, nightly = (line.split()[1:] for line in first_of["sh"].splitlines())
    assert main(backtest) == 0
    assert "1 of 1" in capsys.readouterr().out
    assert main(nightly) == 0
    assert Path("out/report.html").exists()
    assert ps.load("out/model.h5").prototypes[:, 1].max() > 15

    capsys.readouterr()
    Path("out/feedback.csv").write_text(first_of["csv"])
    command, _, *options = first_of["crontab"].split()[6:]
    assert main([command, "jobs.toml", *options]) == 0
    assert capsys.readouterr() == ("", "")
    assert ps.load("out/model.h5").prototypes[:, 1].max() < 15

    follow("tasks/wear")
    follow("tasks/nightly", slice(after_feedback, None))
    assert pd.read_parquet("summary/coreset.parquet").weight.sum() == 6 * 288


@pytest.mark.slow
def test_off_topic_sentences(follow):
    pytest.importorskip("onnxruntime")
    errors = pytest.importorskip("huggingface_hub.errors")
    try:
        names = follow("tasks/embeddings", slice(-1))
    except errors.LocalEntryNotFoundError:
        pytest.skip("the encoder cannot be downloaded")
    others = ["The ferry leaves at dawn.", "She won the final in three sets.", "My knee hurts."]
    assert (names["model"].predict(np.array([*map(names["embed"], others)])) == -1).all()


def test_a_memory_bank_of_patches(follow, rng):
    textures = rng.standard_normal((6, 24))
    patches = textures[rng.integers(6, size=(206, 7, 9))] + rng.normal(0, 0.1, (206, 7, 9, 24))
    patches[204, 2, 5] += 3
    patches[201, 6, 0] += 1
    good, today = np.split(np.moveaxis(patches, -1, 1), [200])
    np.save("good.npy", good)
    np.save("today.npy", today)
    names = follow("tasks/embeddings", slice(-1, None))
    heat = names["heat"]
    assert np.unravel_index(heat.argmax(), heat.shape) == (4, 2, 5)
    assert [image for image, _ in names["ranking"][:2]] == [4, 1]
    assert not (names["model"].held_out % 63).any()
    assert (len(names["positions"]), names["weights"].sum()) == (126, 200 * 63)


@pytest.mark.parametrize("name", [*PUBLIC, *METHODS])
def test_a_docstring_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect.cleandoc((PUBLIC | METHODS)[name].__doc__)
    assert "\nExamples\n--------\n" in text
    assert not re.search(r"^(Args|Attributes|Raises|Returns|Warns):$", text, re.MULTILINE)
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted and not failed


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isfunction(PUBLIC[name])])
def test_a_function_s_docstring_has_all_its_parameters(name):
    section = inspect.getdoc(PUBLIC[name]).partition("Parameters\n----------\n")[2]
    headings = re.findall(r"^(\w[\w, ]*?)(?: :|$)", section.partition("\n\n")[0], re.MULTILINE)
    documented = ", ".join(headings).split(", ")
    assert sorted(documented) == sorted(inspect.signature(PUBLIC[name]).parameters)


def anchors_of(path):
    """The anchors of a page's headings, and of the names whose docstrings the site shows there."""
    prose = FENCED.sub("", path.read_text("utf-8"))
    headings = re.findall(r"^#+ (.*)", prose.lower(), re.MULTILINE)
    anchors = {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}
    for name in re.findall(r"^::: (pdd_stream.*)", prose, re.MULTILINE):
        anchors |= {name, *(f"{name}.{member}" for member in dir(PUBLIC[name]))}
    return anchors


@pytest.mark.parametrize("page", PAGES)
def test_a_page_names_files_that_exist(page):
    prose = FENCED.sub("", text_of(page))
    for path, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', prose):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)
    for path in re.findall(r"`(\w+/[\w/]+\.py)`", prose):
        assert (ROOT / path).exists() or (ROOT / "pdd_stream" / path).exists(), path


def test_the_front_page_leads_to_every_page():
    linked = re.findall(r"\]\(([^)#]*)\.md", text_of("index"))
    assert set(linked) == set(PAGES) - {"README", "CHANGELOG", "index"}


def test_the_code_names_pages_that_exist():
    for folder in ("pdd_stream", "benchmarks", "scripts"):
        for source in (ROOT / folder).rglob("*.py"):
            for path in re.findall(r"\bdocs/[\w/-]+\.md", source.read_text("utf-8")):
                assert (ROOT / path).exists(), source


def test_the_reference_lists_exactly_the_public_names():
    text = "".join(text_of(page) for page in PAGES if page.startswith("api/"))
    assert sorted(re.findall(r"^::: (pdd_stream.*)", text, re.MULTILINE)) == sorted(PUBLIC)


def test_the_json_of_every_command_is_described():
    table = re.search(r"(^\|.*\n)+", text_of("reference/command-line"), re.MULTILINE)[0]
    cells = " ".join(line.split("|")[1] for line in table.splitlines()[2:])
    assert sorted(re.findall(r"`(\w+)", cells)) == sorted(commands.commands)


def test_what_calls_return_is_public():
    calls = list(filter(inspect.isfunction, PUBLIC.values()))
    for kind in (ps.Model, ps.Monitor, ps.ScoreChunk, ps.Explanation):
        calls += [call for name, call in METHODS.items() if name.startswith(f"{kind.__name__}.")]
    for call in calls:
        returned = call.__annotations__["return"]
        if isinstance(returned, str):
            returned = eval(returned, call.__globals__ | {"Monitor": ps.Monitor})
        for kind in (returned, *typing.get_args(returned)):
            if getattr(kind, "__module__", "").startswith("pdd_stream"):
                assert kind in PUBLIC.values(), call
