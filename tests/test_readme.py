"""The README's examples run as they are printed, and the manual's links lead somewhere."""

import re
import shlex
from pathlib import Path

import h5py
import pytest

import pdd_stream as ps
from pdd_stream.cli import main

ROOT = Path(__file__).resolve().parent.parent
README = (ROOT / "README.md").read_text()


def test_the_python_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    names = {}
    exec(example, names)
    with h5py.File(names["data"] / "shuttle_test.h5") as file:
        rejected, normal = ps.load("model.h5").predict(file["X"][:]) == -1, file["y"][:] == 0
    assert rejected[normal].mean() < 0.02
    assert rejected[~normal].mean() > 0.5


def test_the_commands(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    for name, rows in (
        ("normal.h5", rng.standard_normal((2000, 3))),
        ("today.h5", [[0, 0, 0], [9, 9, 9]]),
    ):
        with h5py.File(name, "w") as file:
            file["X"] = rows
    for command in re.findall(r"^pdd-stream (.*)", README, re.MULTILINE):
        assert main(shlex.split(command)) == 0
    _, alarm = Path("alarms.csv").read_text().splitlines()
    assert alarm.startswith("1,")


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]


def test_the_example_of_fit():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/fit.md").read_text(), re.DOTALL)
    exec(example, {})  # it makes its own assertions
