"""The command and the estimators offer the functions' own defaults."""

import inspect
import re

import pytest

import pdd_stream as ps
from pdd_stream import estimators
from pdd_stream.cli import building, coresets, options


def defaults_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {one.name: one.default for one in parameters if one.default is not one.empty}


@pytest.mark.parametrize("command", [building.fit, building.condense, coresets.coreset])
def test_the_help_shows_the_defaults(command):
    defaults, checked = defaults_of(getattr(ps, command.name)), 0
    for option in command.params:
        shown = re.search(r"\[default: (.*)\]", getattr(option, "help", None) or "")
        if shown and type(default := defaults.get(option.name)) in (int, float, str):
            assert type(default)(shown[1]) == default, option.name
            checked += 1
    assert checked >= 3


@pytest.mark.parametrize(("name", "verb"), [("FastCPDD", ps.condense), ("BlendDetector", ps.fit)])
def test_an_estimator_has_the_defaults_of_its_function(name, verb):
    own, defaults = defaults_of(getattr(estimators, name)), defaults_of(verb)
    shared = own.keys() & defaults.keys()
    assert len(shared) > 5
    assert {one: own[one] for one in shared} == {one: defaults[one] for one in shared}


@pytest.mark.parametrize(
    ("function", "passed_on"),
    [
        (ps.fit, (*building._SHARED, *building._OF_FIT)),
        (ps.condense, (*building._SHARED, *building._OF_CONDENSE, "tolerance")),
        (ps.open_table, options._TABLE),
    ],
)
def test_the_command_passes_on_every_option(function, passed_on):
    of_the_run = {"memory", "threads", "workdir", "client", "progress"}
    assert defaults_of(function).keys() - of_the_run == set(passed_on)
