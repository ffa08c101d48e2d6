"""The command and the estimators offer the functions' own defaults."""

import inspect
import re

import pytest

import pdd_stream as ps
from pdd_stream import estimators
from pdd_stream.cli import building, commands, options, reducing


def defaults_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


@pytest.mark.parametrize("name", commands.commands)
def test_the_help_explains_the_command_and_each_option_in_sentences(name):
    command = commands.commands[name]
    assert "\n\n" in command.help and command.get_short_help_str(80).endswith(".")
    for option in command.params:
        if option.param_type_name == "option":
            assert re.fullmatch(r"[A-Z].*\.(  \[default: .*\])?", option.help), option.name


@pytest.mark.parametrize("name", ["fit", "condense", "coreset", "deduplicate"])
def test_the_help_shows_the_defaults(name):
    command, defaults, checked = commands.commands[name], defaults_of(getattr(ps, name)), 0
    for option in command.params:
        shown = re.search(r"\[default: (.*)\]", getattr(option, "help", None) or "")
        default = defaults.get(option.name)
        # The scale of condense depends on theta, and has a test of its own.
        if shown and type(default) in (int, float, str) and default != "default":
            assert type(default)(shown[1]) == default, option.name
            checked += 1
    assert checked >= 3


@pytest.mark.parametrize(("name", "verb"), [("FastCPDD", ps.condense), ("BlendDetector", ps.fit)])
def test_an_estimator_has_the_defaults_of_its_function(name, verb):
    own, defaults = defaults_of(getattr(estimators, name)), defaults_of(verb)
    # scikit-learn expects an estimator to score each row alone, whatever their order.
    defaults |= {"temporal": False}
    shared = own.keys() & defaults.keys()
    assert len(shared) > 5
    assert {key: own[key] for key in shared} == {key: defaults[key] for key in shared}


@pytest.mark.parametrize(
    ("function", "passed_on"),
    [
        (ps.fit, building.FIT_OPTIONS),
        (ps.condense, building.CONDENSE_OPTIONS),
        (ps.coreset, (*reducing.CORESET_OPTIONS[1:], reducing.ROWS_OUTPUT)),
        (ps.deduplicate, (*reducing.DEDUPLICATE_OPTIONS, reducing.ROWS_OUTPUT)),
        (ps.open_table, options.READING),
    ],
)
def test_the_command_passes_on_every_option(function, passed_on):
    of_the_run = {"memory", "threads", "workdir", "client", "progress"}
    assert defaults_of(function).keys() - of_the_run == {option.name for option in passed_on}
